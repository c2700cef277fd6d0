"""The values of the tensor fields: each a tensor, or objects and arrays that nest tensors.

Values are taken apart a whole column at a time, since nearly all of them have the same layout.
"""

import operator
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw

from json_regress.jsontext import MAX_DEPTH, escape_key
from json_regress_tensor.library import (
    Array,
    BadTensor,
    JsonTensor,
    Kind,
    Numbering,
    TensorColumn,
    natural_order,
    parse_tensors,
)

_tensor = msgspec.json.Decoder(JsonTensor).decode
_container = msgspec.json.Decoder(dict[str, Raw] | list[Raw]).decode
_nests_objects = re.compile(rb"[\[\s]*\{").match
_kind = operator.attrgetter("shape", "dtype")
# The array of steps, the step, the tensor and its data take four levels.
_MAX_BRANCH_DEPTH = MAX_DEPTH - 4


class Branch(msgspec.Struct, frozen=True, cache_hash=True):
    """An object, or an array with its indices as keys."""

    is_array: bool
    keys: tuple[str, ...]
    members: tuple["Layout", ...]


Layout = Kind | Branch
"""All that a value holds but its numbers."""


class BadTree(Exception):
    def __init__(self, index: int, path: str, cause: str, is_tensor: bool) -> None:
        self.index = index
        self.path = path
        self.cause = cause
        self.is_tensor = is_tensor
        """Whether it is a tensor that is malformed, not something else in a tensor's place."""


class Trees(msgspec.Struct):
    layouts: list[Layout]
    layout_of: Array
    first_leaf: Array
    """For each value, where its tensors start in `leaves`. They follow in the order of `walk`."""
    leaves: Array
    """Indices in `column`."""
    column: TensorColumn

    def layout(self, tree: int) -> Layout:
        layout: Layout = self.layouts[self.layout_of[tree]]
        return layout

    def tensors(self, trees: Any, leaf: int) -> Any:
        """The index in `column` of one leaf of each of these values."""
        return self.leaves[self.first_leaf[trees] + leaf]

    @classmethod
    def join(cls, parts: Sequence["Trees"]) -> "Trees":
        layouts = Numbering()
        layout_of = [layouts.of(part.layouts)[part.layout_of] for part in parts]
        before = np.cumsum([0, *(len(part.leaves) for part in parts[:-1])])
        return cls(
            list(layouts),
            np.concatenate(layout_of),
            np.concatenate([part.first_leaf + shift for part, shift in zip(parts, before, strict=True)]),
            np.concatenate([part.leaves + shift for part, shift in zip(parts, before, strict=True)]),
            TensorColumn.join([part.column for part in parts]),
        )


def walk(layout: Layout, path: str) -> Iterator[tuple[str, Kind]]:
    """The path and the kind of each tensor in a layout."""
    if isinstance(layout, Branch):
        for key, member in zip(layout.keys, layout.members, strict=True):
            yield from walk(member, below(path, key))
    else:
        yield path, layout


def leaf_count(layout: Layout) -> int:
    return sum(map(leaf_count, layout.members)) if isinstance(layout, Branch) else 1


def below(path: str, key: str) -> str:
    return f"{path}/{escape_key(key)}"


def parse_trees(texts: list[Raw]) -> tuple[Trees, Array]:
    """Parse values of valid JSON. Also returns how many object members were read in each."""
    splitter = _Splitter(len(texts))
    layouts = Numbering()
    layout_of = layouts.of(splitter.split(texts, np.arange(len(texts)), "", 1))
    owners = np.concatenate(splitter.owners)
    try:
        column = parse_tensors(splitter.tensors)
    except BadTensor as bad:
        run = np.searchsorted(np.cumsum(list(map(len, splitter.owners))), bad.index, side="right")
        raise BadTree(int(owners[bad.index]), splitter.paths[run], bad.cause, True) from None
    counts = np.bincount(owners, minlength=len(texts))
    trees = Trees(
        list(layouts), layout_of, np.cumsum(counts) - counts, np.argsort(owners, kind="stable"), column
    )
    return trees, splitter.members + 3 * counts


class _Splitter:
    def __init__(self, size: int) -> None:
        self.members = np.zeros(size, np.int64)
        self.tensors: list[JsonTensor] = []
        # For each run of tensors: the values that they belong to, and their path in those.
        self.owners = [np.empty(0, np.int64)]
        self.paths = [""]

    def split(self, texts: list[Raw], owners: Array, path: str, depth: int) -> list[Layout]:
        """The layout of each text. All stand at one path, each in another value."""
        try:
            tensors = list(map(_tensor, texts))
        except msgspec.ValidationError:
            return self._split_by_keys(texts, owners, path, depth)
        self.tensors += tensors
        self.owners.append(owners)
        self.paths.append(path)
        return list(map(_kind, tensors))

    def _split_by_keys(self, texts: list[Raw], owners: Array, path: str, depth: int) -> list[Layout]:
        opened = _open_all(texts, owners, path)
        alike: dict[tuple[str, ...] | int | None, list[int]] = defaultdict(list)
        for index, value in enumerate(opened):
            alike[None if value is None else len(value) if type(value) is list else tuple(value)].append(
                index
            )
        layouts: list[Any] = [None] * len(texts)
        for form, indices in alike.items():
            if form is None:
                found = self.split([texts[index] for index in indices], owners[indices], path, depth)
            else:
                found = self._branches([opened[index] for index in indices], owners[indices], path, depth)
            for index, layout in zip(indices, found, strict=True):
                layouts[index] = layout
        return layouts

    def _branches(self, values: list[Any], owners: Array, path: str, depth: int) -> list[Layout]:
        """The layouts of objects that have the same keys, or of arrays of one length."""
        if depth > _MAX_BRANCH_DEPTH:
            raise BadTree(int(owners[0]), path, f"tensors nest more than {_MAX_BRANCH_DEPTH} deep", True)
        is_array = isinstance(values[0], list)
        keys = range(len(values[0])) if is_array else sorted(values[0], key=natural_order)
        self.members[owners] += 0 if is_array else len(keys)
        columns = [
            self.split([value[key] for value in values], owners, below(path, str(key)), depth + 1)
            for key in keys
        ]
        members = list(zip(*columns, strict=True)) if columns else [()] * len(values)
        names = tuple(map(str, keys))
        branches = {layouts: Branch(is_array, names, layouts) for layouts in set(members)}
        return list(map(branches.__getitem__, members))


def _open_all(texts: list[Raw], owners: Array, path: str) -> list[Any]:
    """The members of each container of tensors, and None for each tensor."""
    opened: list[Any] = []
    try:
        opened.extend(map(_container, texts))
    except msgspec.ValidationError:
        cause = 'expected a tensor, such as {"shape": [], "dtype": "int64", "data": [1]}'
        raise BadTree(int(owners[len(opened)]), path, cause, False) from None
    for index, value in enumerate(opened):
        if type(value) is dict and ("data" in value or "dtype" in value) and _is_meant_as_tensor(value):
            try:
                _tensor(texts[index])
            except msgspec.ValidationError as error:
                cause = f"it is not a tensor of shape, dtype and data: {error}"
                raise BadTree(int(owners[index]), path, cause, True) from None
            opened[index] = None
    return opened


def _is_meant_as_tensor(value: dict[str, Raw]) -> bool:
    """An observation may have parts named like a tensor's members, but those then hold objects."""
    present = [value[key] for key in ("shape", "dtype", "data") if key in value]
    return len(present) > 1 and not all(map(_nests_objects, present))
