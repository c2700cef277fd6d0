"""JSON tensors, `{shape, dtype, data}`, parsed many at a time.

A trajectory has millions of tiny tensors, so they are kept as one column and not as an object each.
Three float32 tensors with the data [1, 2], [3] and [4, 5] become

    kinds    [((2,), "float32"), ((1,), "float32")]
    kind_of  [0, 1, 0]
    starts   [0, 2, 3]
    values   {"float32": [1, 2, 3, 4, 5]}
"""

import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Annotated, TypeVar

import msgspec
import numpy as np

from json_regress import canonical
from json_regress.jsontext import canonical_number, check_json, check_limits, check_unique_keys, nonfinite
from json_regress.plugin import Failure, Source
from json_regress_tensor.formats.json_numbers import parse_numbers
from json_regress_tensor.model.dtypes import Array, is_floating
from json_regress_tensor.model.numbering import Numbering
from json_regress_tensor.model.tensors import MAX_AXES, Shape, TextTensor

Decoded = TypeVar("Decoded")
Kind = tuple[Shape, str]
"""A shape and a dtype label."""

_WORTH_SKIPPING = 1024
# Some programs write every number with a point. A zero with one might be a number that was too small.
_Length = Annotated[int, msgspec.Meta(ge=0)] | Annotated[float, msgspec.Meta(ge=1)]


class JsonTensor(msgspec.Struct, gc=False):
    """A tensor whose data is still text. It passes over other members: see `other_members`."""

    shape: Annotated[tuple[_Length, ...], msgspec.Meta(max_length=MAX_AXES)]
    dtype: Annotated[str, msgspec.Meta(min_length=1)]
    data: msgspec.Raw


class BareJsonTensor(JsonTensor, forbid_unknown_fields=True, gc=False):
    """The same, but its decoder raises `msgspec.ValidationError` if there is any other member."""


_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_exact_value = msgspec.json.Decoder(float_hook=canonical_number).decode


def other_members(text: bytes | msgspec.Raw) -> dict[str, str]:
    """The members beside a tensor's shape, dtype and data.

    Args:
        text: One JSON object, which has passed `check_json`.

    Returns:
        Each member's value as canonical JSON, so that equal values have equal text.

    Example:
        >>> other_members(b'{"shape": [], "dtype": "int8", "data": [3], "scale": 0.50}')
        {'scale': '0.5'}
    """
    return {
        name: nonfinite.with_words(canonical.dumps_line(_exact_value(value)).encode()).decode()
        for name, value in sorted(_members(text).items())
        if name not in JsonTensor.__struct_fields__
    }


class BadTensor(Exception):
    """The tensor at `index`, among those given to `parse_tensors`, is malformed."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(index, cause)
        self.index = index
        self.cause = cause


class TensorColumn(msgspec.Struct):
    """Many tensors with their values end to end, so that none needs an object of its own."""

    kinds: list[Kind]
    kind_of: Array
    """For each tensor, its index in `kinds`."""
    starts: Array
    """For each tensor, where it starts in the values of its label."""
    values: dict[str, Array]

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> TextTensor:
        shape, label = self.kinds[self.kind_of[index]]
        start = int(self.starts[index])
        return TextTensor(self.values[label][start : start + math.prod(shape)], shape, label)

    def rows(self, indices: Array) -> Array:
        """Tensors of one kind, as the rows of a matrix."""
        shape, label = self.kinds[self.kind_of[indices[0]]]
        windows = np.lib.stride_tricks.sliding_window_view(self.values[label], math.prod(shape))
        return np.ascontiguousarray(windows[self.starts[indices]])

    @classmethod
    def join(cls, columns: Sequence["TensorColumn"]) -> "TensorColumn":
        """The tensors of one or more columns, in order."""
        kinds = Numbering()
        kind_of, starts = [], []
        pieces: dict[str, list[Array]] = defaultdict(list)
        filled: dict[str, int] = defaultdict(int)
        for column in columns:
            kind_of.append(kinds.of(column.kinds)[column.kind_of])
            shifts = np.array([filled[label] for _, label in column.kinds], np.int64)
            starts.append(column.starts + shifts[column.kind_of])
            for label, values in column.values.items():
                pieces[label].append(values)
                filled[label] += values.size
        joined = {label: np.concatenate(values) for label, values in pieces.items()}
        return cls(list(kinds), np.concatenate(kind_of), np.concatenate(starts), joined)


def parse_tensors(tensors: Sequence[JsonTensor]) -> TensorColumn:
    """Check and parse every tensor's data.

    Args:
        tensors: Decoded tensors, of any shapes and labels.

    Returns:
        A column that holds them in order. Raises `BadTensor` for the first that is wrong.

    Example:
        >>> parse_tensors([JsonTensor((2,), "int64", msgspec.Raw(b"[4, 5]"))])[0].shape
        (2,)
    """
    try:
        return _column(tensors)
    except ValueError as error:
        if len(tensors) == 1:
            raise BadTensor(0, str(error)) from None
    # Halving finds the tensor at fault, with no bookkeeping on the path where all are good.
    half = len(tensors) // 2
    parse_tensors(tensors[:half])
    try:
        return parse_tensors(tensors[half:])
    except BadTensor as bad:
        raise BadTensor(half + bad.index, bad.cause) from None


def _column(tensors: Sequence[JsonTensor]) -> TensorColumn:
    written_kinds = Numbering()
    kind_of = written_kinds.of(map(operator.attrgetter("shape", "dtype"), tensors))
    kinds = [(tuple(map(_length, shape)), label) for shape, label in written_kinds]
    if any(nonfinite.is_stand_in(label) for _, label in kinds):
        raise ValueError("dtype must be a string")
    labels = Numbering()
    label_of = labels.of(label for _, label in kinds)[kind_of]
    # No text could hold a larger count, so clipping changes no verdict.
    sizes = np.array([min(math.prod(shape), 2**62) for shape, _ in kinds], np.int64)[kind_of]
    column = TensorColumn(kinds, kind_of, np.zeros(len(tensors), np.int64), {})
    by_label = np.split(np.argsort(label_of, kind="stable"), np.cumsum(np.bincount(label_of)))
    for label, indices in zip(labels, by_label, strict=False):
        pieces, lengths = parse_numbers([tensors[index].data for index in indices.tolist()], label)
        if not np.array_equal(lengths, sizes[indices]):
            shape = list(kinds[kind_of[indices[0]]][0])
            raise ValueError(f"the shape {shape} does not fit the {lengths[0]:,} values of data")
        column.values[label] = np.concatenate(pieces, dtype=np.float64 if is_floating(label) else None)
        column.starts[indices] = np.cumsum(sizes[indices]) - sizes[indices]
    return column


def _length(written: float) -> int:
    if written >= 2**63 or written != int(written):
        raise ValueError("shape must hold whole numbers below 2^63")
    return int(written)


def decode_json(text: bytes, decoder: "msgspec.json.Decoder[Decoded]", source: Source) -> Decoded:
    """Decode a document. A `ValidationError` comes through only if the text is good JSON."""
    try:
        return decoder.decode(text)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        check_json(text, source)
        raise


def check_around(text: bytes, tensors: Iterable[JsonTensor], source: Source) -> None:
    """Check the limits and the keys of a decoded document, given its tensors in order.

    Large data is passed over, since `parse_tensors` checks it and it is nearly all of the text.
    """
    kept = []
    reached = 0
    for tensor in tensors:
        if len(tensor.data) > _WORTH_SKIPPING:
            data = memoryview(tensor.data)
            start = text.find(data[:_WORTH_SKIPPING], reached)
            if start < 0 or data[0] != ord("[") or not text.startswith(data, start):
                break
            kept.append(text[reached : start + 1])
            reached = start + len(data) - 1
    try:
        _check(b"".join([*kept, text[reached:]]), source)
    except (Failure, msgspec.DecodeError):
        _check(text, source)  # for the right line and column
        raise


def _check(text: bytes, source: Source) -> None:
    check_limits(text, source)
    check_unique_keys(text, source)
