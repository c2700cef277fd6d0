"""Finds the axes that hold the tokens in each output of a model, by trial calls on a copy of it.

An axis of length 4 may hold 4 tokens or 4 heads, so the size is no evidence. The first trial's rows are
copies of the batch's longest row and of its shortest, each with one more position that is padding.

                            inputs     hidden states    (batch, heads, features)
    the recorded call       (8, 6)     (8, 6, 64)       (8, 6, 16)
    the first trial         (5, 7)     (5, 7, 64)       (5, 6, 16)
                                       tokens on axis 1     no token axis

An axis holds the tokens if its length follows theirs, and if the copies of a row agree at every real token,
whatever their padding holds. An output that has no such axis is compared whole.

A model may move its tokens, so the mask alone does not say where an output's padding is. Each position that
the mask calls padding is left out only if it is shown to hold no real token, in one of two ways:

- It changes with the padding. Two more trials run the real batch: as it is, and with other tokens at all
  its padding.
- It is blank, as where a kernel writes zeros. One copy in the first trial has other tokens throughout. A
  blank is a value at its padding that stays the same, while that of every real token changes.

Every other position is compared:

    the mask      changes      left out
    1 1 0 0 0     . . x x x    . . x x x    in order
    1 1 0 0 0     . . . x x    . . . x x    shifted, so that the third position holds a real token
    1 1 0 0 0     . . . x x    . . . x x    under a sliding window, where the third sees one real token only

Rounding changes real tokens too, as when other padding fills the experts of a mixture differently. So a
change must be twice that of any real token. That is a fair measure only if the real tokens are all where
the mask says. If that is in doubt, or the output has none, the change must also be far above any rounding.

Some models read their padding, as one does that pools its last position. Other tokens at padding then
change the model's output at a real token, or in a pooled part, such as a loss. A fault at padding would
reach that output too, so nothing is left out in any layer.
"""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from json_regress_checkpoints.format.manifest import END_TO_END, NEW_TOKENS, is_result
from json_regress_checkpoints.format.padding import Padding
from json_regress_checkpoints.torch.caches import cache_padding
from json_regress_checkpoints.torch.state import eager, undisturbed
from json_regress_checkpoints.torch.trials import Batch, Call, TrialFailed, Trials
from json_regress_checkpoints.torch.values import arrays
from json_regress_tensor.api import Array

_AGREEMENT = 0.1
"""The relative error up to which two rows agree at a token: above any rounding, far below another token."""
_FINE_AGREEMENT = 1e-4
"""The same for a model's output, if no rounding to 16 bits can have changed it."""
_LONGEST, _SHORTEST, _REPEAT, _OTHER_PADDING, _OTHER_TOKENS = range(5)
"""The rows of the first trial. `_REPEAT` is a copy of the longest, and all later ones are of the shortest."""
_SKETCH_ROUNDING = 1e-5
"""The relative error up to which two sketches are of the very same value."""
_SKETCH_SIZE = 8
"""Of the features at each position, so many random sums are kept from one trial to the next."""


class _Reading(NamedTuple):
    """One way in which the axes of an output may hold the tokens and the batch."""

    token: int
    batch: int | None
    blanks: Collection[Array] = ()
    """The sketches of the values that the first trial showed to be blank."""
    has_constant_token: bool = False
    """Whether a position that the mask calls real kept its value under other tokens, as a filler does."""


class _Seen(NamedTuple):
    """One output of the first trial."""

    shape: tuple[int, ...]
    readings: list[_Reading]

    def fitting(self, is_padding: Array, shape: tuple[int, ...]) -> Iterator[tuple[Padding, _Reading]]:
        """The readings that fit the real shape too. Of attention weights, the first is the queries."""
        if len(self.shape) != len(shape):
            return
        changed_sizes = {size for size, real in zip(self.shape, shape, strict=True) if size != real}
        for reading in self.readings:
            # All rows share an output only if none of its axes follows the batch.
            if reading.batch is None and changed_sizes != {self.shape[reading.token]}:
                continue
            padding = Padding(is_padding, reading.token, reading.batch)
            with contextlib.suppress(ValueError):
                padding.positions(shape)
                yield padding, reading


class _Sketch(NamedTuple):
    """One output for the real batch, with its supposed padding."""

    padding: Padding
    values: Array
    """Of shape (batch, tokens, `_SKETCH_SIZE`)."""
    blanks: Collection[Array]
    has_constant_token: bool
    is_16_bit: bool


class TokenAxes(NamedTuple):
    """What the trials showed about the outputs of one call."""

    is_padding: Array
    seen: dict[str, _Seen]
    proven: dict[str, Array]
    """For each layer, the positions that were shown to hold padding."""

    def padding(self, layer: str, shape: tuple[int, ...]) -> Padding | None:
        """None if the output has no token axis, or if its padding is not where the mask says."""
        if layer.startswith(END_TO_END):
            layer = layer.removesuffix(NEW_TOKENS)
            if layer in self.proven and len(shape) == 4 and shape[2] > self.is_padding.shape[1]:
                return self._after_earlier_tokens(layer, shape)
        padding, _ = self._supposed(layer, shape)
        if padding is None or padding.batch_axis is None:
            return padding
        proven = self.proven.get(layer)
        # A trial makes its own cache, which may keep another number of tokens than the caller's does.
        if proven is None or proven.shape != padding.is_padding.shape:
            return None
        return padding._replace(is_padding=proven)

    def _after_earlier_tokens(self, layer: str, shape: tuple[int, ...]) -> Padding | None:
        """The padding of a cache that ends with this call's tokens. Those of earlier calls are compared."""
        proven = self.proven[layer]
        if proven.shape != self.is_padding.shape:
            return None
        return cache_padding(layer, shape, np.pad(proven, ((0, 0), (shape[2] - proven.shape[1], 0))))

    def sketch(self, layer: str, values: Array) -> _Sketch | None:
        if not values.size:
            return None
        is_16_bit = values.itemsize == 2
        padding, reading = self._supposed(layer, values.shape)
        if padding is None or reading is None or padding.batch_axis is None:
            # A slice of the tokens, such as the last few logits, may have padding of its own.
            may_be_slice = values.ndim > 2 and self.is_padding.shape[1] not in values.shape
            if not is_result(layer) or may_be_slice:
                return None
            # It counts as one row of real tokens, none of which may change with the padding.
            row = values.reshape(1, -1, values.shape[-1] if values.ndim else 1)
            return _Sketch(Padding(np.zeros(row.shape[:2], bool), 1, 0), _sketch(row), (), False, is_16_bit)
        rows = _batch_first(values, padding.token_axis, padding.batch_axis)
        rows = rows.reshape(*padding.is_padding.shape, -1)
        blanks = reading.blanks
        if rows.dtype.kind not in "biu":
            # A query that may see no token weighs all alike, so this blank depends on the length.
            even_weights = np.full((1, rows.shape[-1]), 1 / rows.shape[1], rows.dtype)
            blanks = [*blanks, *_sketch(even_weights)]
        return _Sketch(padding, _sketch(rows), blanks, reading.has_constant_token, is_16_bit)

    def _supposed(self, layer: str, shape: tuple[int, ...]) -> tuple[Padding | None, _Reading | None]:
        if layer.startswith(END_TO_END):  # The axes of a cache are known.
            padding = cache_padding(layer, shape, self.is_padding)
            return padding, padding and _Reading(padding.token_axis, padding.batch_axis)
        if layer in self.seen:
            return next(self.seen[layer].fitting(self.is_padding, shape), (None, None))
        return None, None


def find_token_axes(
    model: "torch.nn.Module",
    forward: Callable[..., Any],
    layers: Collection[str],
    call: Call,
    is_padding: Array,
    mask_name: str,
) -> TokenAxes:
    """Try `call` on a copy of `model`. The arguments are those of `Trials`. Raises TrialFailed."""
    if not any(np.shape(given)[:2] == is_padding.shape for given in arrays((call.args, call.kwargs))):
        raise TrialFailed(f"the shape of no input starts with the mask's, {is_padding.shape}")
    with undisturbed(model), eager(), warnings.catch_warnings(action="ignore"):
        trials = Trials(model, forward, layers, call, is_padding, mask_name)
        axes = TokenAxes(is_padding, _try_another_length(trials, is_padding), {})
        rows = list(range(len(is_padding)))
        as_given = trials.run(Batch(rows, is_padding, torch.clone), axes.sketch)
        changed = trials.run(
            Batch(rows, is_padding, lambda tensor: _with_other_tokens(tensor, is_padding)), axes.sketch
        )
    if not _pools_by_pad_id(model) and _reads_padding(as_given, changed):
        warnings.warn("padding will be compared too, as the model's output depends on it", stacklevel=2)
        return TokenAxes(is_padding, {}, {})
    proven = {layer: _proven_padding(sketch, changed.get(layer)) for layer, sketch in as_given.items()}
    return axes._replace(proven={layer: found for layer, found in proven.items() if found is not None})


def _try_another_length(trials: Trials, is_padding: Array) -> dict[str, _Seen]:
    tokens = is_padding.shape[1]
    failures = []
    # A shorter call is the last resort, for a batch that is as long as the model allows.
    lengths = (tokens + 1, tokens - 1) if tokens > 2 else (tokens + 1,)
    # A model that counts its special tokens, such as those for an image, takes only their order changed.
    for length, change_tokens in itertools.product(lengths, (_with_other_tokens, _with_tokens_rotated)):
        twins = _Twins(is_padding, length, change_tokens)
        try:
            return trials.run(twins.batch(), twins.describe)
        except TrialFailed as failure:
            failures.append(failure)
    raise failures[0]


class _Twins:
    """The rows of the first trial, and what they show."""

    def __init__(
        self, is_padding: Array, length: int, change_tokens: Callable[["torch.Tensor", Array], "torch.Tensor"]
    ) -> None:
        self._length = length
        self._change_tokens = change_tokens
        batch, tokens = is_padding.shape
        # Each size must differ from the real call's, and the batch from the length.
        self._batch = next(
            size
            for size in itertools.count(_OTHER_TOKENS + 1)
            if size not in (batch, length) and size * length != batch * tokens
        )
        kept = is_padding[:, : length - 1]
        longest_first = kept.sum(axis=1).argsort(kind="stable").tolist()
        # A shorter trial may leave a row without a token.
        by_length = [row for row in longest_first if not kept[row].all()] or longest_first
        self._originals = [
            _LONGEST if row in (_LONGEST, _REPEAT) else _SHORTEST for row in range(self._batch)
        ]
        self._rows = [by_length[0 if original == _LONGEST else -1] for original in self._originals]
        self._is_padding = np.pad(kept[self._rows], ((0, 0), (0, 1)), constant_values=True)

    def batch(self) -> Batch:
        return Batch(self._rows, self._is_padding, self._lengthened)

    def describe(self, _layer: str, values: Array) -> _Seen:
        return _Seen(values.shape, list(self._readings(values)))

    def _readings(self, values: Array) -> Iterator[_Reading]:
        batch_axes = [axis for axis, size in enumerate(values.shape) if size == self._batch]
        for axis, size in enumerate(values.shape):
            if size == self._batch * self._length:
                yield from self._if_it_holds_tokens(values, axis, axis)
            elif size == self._length:
                for batch_axis in batch_axes:
                    yield from self._if_it_holds_tokens(values, axis, batch_axis)
                yield _Reading(axis, None)

    @np.errstate(all="ignore")
    def _if_it_holds_tokens(self, values: Array, token_axis: int, batch_axis: int) -> Iterator[_Reading]:
        if not values.size:
            return
        rows = _batch_first(values, token_axis, batch_axis).reshape(self._batch, self._length, -1)
        if self._holds_tokens(rows):
            change = _errors(rows[_SHORTEST], rows[_OTHER_TOKENS])
            least_change = _least(change[~self._is_padding[_SHORTEST]])
            blanks = self._blanks(rows[_SHORTEST], change < _AGREEMENT * least_change)
            yield _Reading(token_axis, batch_axis, blanks, has_constant_token=least_change == 0)

    @np.errstate(all="ignore")
    def _holds_tokens(self, rows: Array) -> bool:
        """Whether the copies of a row agree at its real tokens. `rows` is (batch, tokens, features)."""
        rounding = 0.0
        for row in range(_REPEAT, self._batch):
            if row == _OTHER_TOKENS:
                continue
            is_token = ~self._is_padding[row]
            original, repeated = rows[self._originals[row]][is_token], rows[row][is_token]
            if not np.array_equal(original, repeated):
                if not _agree(original, repeated):
                    return False
                rounding = max(rounding, _errors(original, repeated).max())
        # Under a large bias all rows agree. Copies must then be far closer than other rows are.
        is_one_row = self._rows[_LONGEST] == self._rows[_SHORTEST]
        if not rounding or is_one_row:
            return True
        return bool(_errors(rows[_LONGEST], rows[_SHORTEST]).max() >= 2 * rounding)

    def _blanks(self, shortest: Array, is_blank: Array) -> Collection[Array]:
        """The sketches of the blanks at either end of the shortest row's padding."""
        if shortest.dtype.kind in "biu":
            return ()  # Integers that are constant at padding are a mask, which is data.
        ends = np.flatnonzero(self._is_padding[_SHORTEST])[[0, -1]]
        return list(_sketch(shortest[ends])[is_blank[ends]])

    def _lengthened(self, tensor: "torch.Tensor") -> "torch.Tensor":
        """The trial's rows, two of which get their other tokens."""
        columns = [*range(self._length - 1), -1]
        rows = tensor[self._rows][:, columns]
        is_padding = self._is_padding[_SHORTEST]
        row_numbers = np.arange(self._batch)[:, None]
        rows = _with_other_tokens(rows, np.isin(row_numbers, (_OTHER_PADDING, _OTHER_TOKENS)) & is_padding)
        return self._change_tokens(rows, (row_numbers == _OTHER_TOKENS) & ~is_padding)


def _pools_by_pad_id(model: "torch.nn.Module") -> bool:
    """transformers' classifiers on a decoder pool the last token that is not the pad id.

    Other tokens at padding move that place, although the model reads no padding in a real call.
    """
    return any(
        type(module).__name__.endswith("ForSequenceClassification") and hasattr(module, "score")
        for module in model.modules()
    )


def _reads_padding(as_given: dict[str, _Sketch | None], changed: dict[str, _Sketch | None]) -> bool:
    """Whether other tokens at padding changed what the model returns, anywhere but at that padding."""
    agreement, largest_change = _FINE_AGREEMENT, 0.0
    for layer, sketch in as_given.items():
        if sketch is None:
            continue
        change = _change_at_real_tokens(sketch, changed.get(layer))
        if is_result(layer):
            largest_change = max(largest_change, change)
        # Most models compute their real tokens bit for bit alike, but a mixture of experts does not.
        if change and sketch.is_16_bit and sketch.padding.is_padding.any():
            agreement = _AGREEMENT
    return largest_change > agreement


@np.errstate(all="ignore")
def _change_at_real_tokens(as_given: _Sketch, changed: _Sketch | None) -> float:
    """The largest change of a real token, relative to their mean size."""
    if changed is None or as_given.values.shape != changed.values.shape:
        return np.inf
    is_token = ~as_given.padding.is_padding
    change = _errors(as_given.values, changed.values)[is_token]
    if not change.any():
        return 0.0
    return float(change.max() / _errors(as_given.values, np.zeros(()))[is_token].mean())


@np.errstate(all="ignore")
def _proven_padding(as_given: _Sketch | None, changed: _Sketch | None) -> Array | None:
    """The positions of padding that changed by more than rounding, or are blank. None if there are none."""
    if as_given is None or changed is None or as_given.values.shape != changed.values.shape:
        return None
    is_padding = as_given.padding.is_padding
    change = _errors(as_given.values, changed.values)
    size = _errors(as_given.values, np.zeros(()))
    # The cache of a sliding window may hold nothing but padding.
    is_in_doubt = as_given.has_constant_token or bool(is_padding.all())
    is_blank = np.zeros_like(is_padding)
    for blank in as_given.blanks:
        # If a real token has this value too, or changes with the padding, the value shows nothing.
        distance = _errors(as_given.values, blank)
        if (change < _AGREEMENT * distance)[~is_padding].all():
            is_blank |= distance < _AGREEMENT * _least(distance[~is_padding])
        is_in_doubt |= bool((distance <= _SKETCH_ROUNDING * size)[~is_padding].any())
    has_changed = change > 2 * change[~is_padding].max(initial=0)
    if is_in_doubt:
        has_changed &= change > _AGREEMENT * size
    proven: Array = is_padding & (has_changed | is_blank)
    return proven if proven.any() else None


def _least(at_real_tokens: Array) -> float:
    """The least of some distances. With no real token it is 0, so that nothing counts as blank."""
    return float(at_real_tokens.min()) if at_real_tokens.size else 0.0


def _with_other_tokens(tensor: "torch.Tensor", positions: Array) -> "torch.Tensor":
    """A copy of an input in which each of these positions has another token, if the input has two."""
    if not positions.any():
        return tensor
    at = torch.from_numpy(positions.copy()).to(tensor.device)
    tokens = tensor[at]
    first = tokens[0].clone()
    equals_first = (tokens == first).reshape(len(tokens), -1).all(dim=1)
    tokens[equals_first], tokens[~equals_first] = _another_token(tensor, first), first
    return tensor.clone().index_put_((at,), tokens)


def _with_tokens_rotated(tensor: "torch.Tensor", positions: Array) -> "torch.Tensor":
    """A copy of an input in which each of these positions has the token of the one before it."""
    at = torch.from_numpy(positions).to(tensor.device)
    return tensor.clone().index_put_((at,), tensor[at].roll(1, dims=0))


def _another_token(tensor: "torch.Tensor", token: "torch.Tensor") -> "torch.Tensor":
    """One that the input holds, since the model may refuse any other."""
    every_token = tensor.flatten(0, 1)
    differs = (every_token != token).reshape(len(every_token), -1).any(dim=1)
    if not differs.any() and tensor.is_floating_point():
        return token + 1
    return every_token[differs.int().argmax()]


def _batch_first(values: Array, token_axis: int, batch_axis: int) -> Array:
    if token_axis == batch_axis:
        return np.moveaxis(values, token_axis, 0)
    return np.moveaxis(values, (batch_axis, token_axis), (0, 1))


@np.errstate(all="ignore")
def _sketch(rows: Array) -> Array:
    """Random sums of the last axis, in which two values differ about as much as they do in full."""
    weights = np.random.default_rng(0).standard_normal((rows.shape[-1], _SKETCH_SIZE))
    if rows.dtype == np.float32 or rows.dtype.itemsize == 2:
        # Float64 is far slower, and numpy's threads would contend with torch's.
        with torch.autocast("cpu", enabled=False):
            quick = torch.from_numpy(rows.astype(np.float32)) @ torch.from_numpy(weights).float()
        if quick.isfinite().all():
            return np.asarray(quick.double())
    return np.stack([_finite(row) @ weights for row in rows])


def _errors(first: Array, second: Array) -> Array:
    """The distance between the two at each token, whose features lie along the last axis."""
    errors: Array = np.linalg.norm(_finite(first) - _finite(second), axis=-1)
    return errors


def _agree(first: Array, second: Array) -> bool:
    return bool((_errors(first, second) <= _AGREEMENT * np.linalg.norm(_finite(first), axis=-1)).all())


def _finite(values: Array) -> Array:
    wide = np.complex128 if np.iscomplexobj(values) else np.float64
    return np.nan_to_num(values.astype(wide), posinf=0, neginf=0)
