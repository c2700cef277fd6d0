"""Finds the axes that hold the tokens in each output of a model, by trial calls on a copy of it.

An axis of length 4 may hold 4 tokens or 4 heads, so the size is no evidence. The first trial's rows are
copies of the batch's longest row and of its shortest, each with one more position that is padding. One twin
of the longest has another token at the new position, and one of the shortest has others at its old padding.

                            inputs     hidden states    (batch, heads, features)
    the recorded call       (8, 6)     (8, 6, 64)       (8, 6, 16)
    the first trial         (5, 7)     (5, 7, 64)       (5, 6, 16)
                                       tokens on axis 1     no token axis

An axis holds the tokens if it passes four tests. An output that fails one is compared whole.

1. Its length follows theirs.
2. The copies of a row agree at every real token. They do not where padding leaks into the tokens.
3. The new position shows its own token, or all padding is blank. Otherwise it holds something of the real
   tokens, as in a shifted sequence or a spectrum.
4. Every position that would be left out holds padding. The order of the rows can depend on their number
   and their values, so this takes two more trials of the real batch: as it is, and with other tokens at all
   its padding. What changes between the two is padding, wherever the model has put it:

    the mask        changed, in order      changed, with the rows swapped
    1 1 1 0         . . . x                . x x x
    1 0 0 0         . x x x                . . . x     two real tokens would be left out

   One position in a row may fail this test, and is then compared. Under a sliding window, one padded query
   sees a single real token, and gets that token's value whatever it holds itself. In a row that has only
   one token, every query whose window reaches it does so, and any number may fail.
"""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from json_regress_checkpoints.format.manifest import END_TO_END, NEW_TOKENS
from json_regress_checkpoints.format.padding import Padding
from json_regress_checkpoints.torch.caches import cache_padding
from json_regress_checkpoints.torch.state import eager, undisturbed
from json_regress_checkpoints.torch.trials import Batch, Call, TrialFailed, Trials
from json_regress_checkpoints.torch.values import arrays
from json_regress_tensor.api import Array

_AGREEMENT = 0.1
"""The relative error up to which two rows agree at a token: above any rounding, far below another token."""
_LONGEST, _SHORTEST, _TWIN, _REPEAT, _SHORT_TWIN = range(5)
"""The rows of the first trial. Any more are short."""
_SKETCH_SIZE = 8
"""Of the features at each position, so many random sums are kept from one trial to the next."""


class _Reading(NamedTuple):
    """One way in which the axes of an output may hold the tokens and the batch."""

    token: int
    batch: int | None
    blanks: Collection[Array] = ()
    """The sketches of the first trial's padding, at the start and at the end of a row."""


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


class TokenAxes(NamedTuple):
    """What the trials showed about the outputs of one call."""

    is_padding: Array
    seen: dict[str, _Seen]
    proven: dict[str, Array]
    """For each layer that passed the fourth test, the positions that were shown to hold padding."""

    def padding(self, layer: str, shape: tuple[int, ...]) -> Padding | None:
        """None if the output has no token axis, or if its padding is not where the mask says."""
        layer = layer.removesuffix(NEW_TOKENS) if layer.startswith(END_TO_END) else layer
        padding, _ = self._supposed(layer, shape)
        if padding is None or padding.batch_axis is None:
            return padding
        return padding._replace(is_padding=self.proven[layer]) if layer in self.proven else None

    def sketch(self, layer: str, values: Array) -> _Sketch | None:
        padding, blanks = self._supposed(layer, values.shape)
        if padding is None or padding.batch_axis is None or not values.size:
            return None
        rows = _batch_first(values, padding.token_axis, padding.batch_axis)
        rows = rows.reshape(*padding.is_padding.shape, -1)
        if rows.dtype.kind not in "biu":
            # A query that may see no token weighs all alike, so this blank depends on the length.
            even_weights = np.full((1, rows.shape[-1]), 1 / rows.shape[1], rows.dtype)
            blanks = [*blanks, *_sketch(even_weights)]
        return _Sketch(padding, _sketch(rows), blanks)

    def _supposed(self, layer: str, shape: tuple[int, ...]) -> tuple[Padding | None, Collection[Array]]:
        if layer.startswith(END_TO_END):  # The axes of a cache are known.
            return cache_padding(layer, shape, self.is_padding), ()
        if layer in self.seen:
            for padding, reading in self.seen[layer].fitting(self.is_padding, shape):
                return padding, reading.blanks
        return None, ()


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
            Batch(rows, is_padding, lambda tensor: _with_other_padding(tensor, is_padding)), axes.sketch
        )
    proven = {layer: _proven_padding(sketch, changed.get(layer)) for layer, sketch in as_given.items()}
    return axes._replace(proven={layer: found for layer, found in proven.items() if found is not None})


def _try_another_length(trials: Trials, is_padding: Array) -> dict[str, _Seen]:
    tokens = is_padding.shape[1]
    failures = []
    # A shorter call is the last resort, for a batch that is as long as the model allows.
    for length in (tokens + 1, tokens - 1) if tokens > 2 else (tokens + 1,):
        twins = _Twins(is_padding, length)
        try:
            return trials.run(twins.batch(), twins.describe)
        except TrialFailed as failure:
            failures.append(failure)
    raise failures[0]


class _Twins:
    """The rows of the first trial, and the first three tests."""

    def __init__(self, is_padding: Array, length: int) -> None:
        self._length = length
        batch, tokens = is_padding.shape
        # Each size must differ from the real call's, and the batch from the length.
        self._batch = next(
            size
            for size in itertools.count(_SHORT_TWIN + 1)
            if size not in (batch, length) and size * length != batch * tokens
        )
        kept = is_padding[:, : length - 1]
        longest_first = kept.sum(axis=1).argsort(kind="stable").tolist()
        # A shorter trial may leave a row without a token.
        by_length = [row for row in longest_first if not kept[row].all()] or longest_first
        self._originals = [
            _LONGEST if row in (_LONGEST, _TWIN, _REPEAT) else _SHORTEST for row in range(self._batch)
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

    def _if_it_holds_tokens(self, values: Array, token_axis: int, batch_axis: int) -> Iterator[_Reading]:
        if not values.size:
            return
        rows = _batch_first(values, token_axis, batch_axis).reshape(self._batch, self._length, -1)
        if self._holds_tokens(rows):
            ends = np.flatnonzero(self._is_padding[_SHORTEST])[[0, -1]]
            yield _Reading(token_axis, batch_axis, _sketch(rows[_SHORTEST, ends]))

    @np.errstate(all="ignore")
    def _holds_tokens(self, rows: Array) -> bool:
        """The second and third tests, for values of shape (batch, tokens, features)."""
        longest, shortest, twin = rows[_LONGEST], rows[_SHORTEST], rows[_TWIN]
        rounding = 0.0
        for row in range(_TWIN, self._batch):
            is_token = ~self._is_padding[row]
            original, repeated = rows[self._originals[row]][is_token], rows[row][is_token]
            if not np.array_equal(original, repeated):
                if not _agree(original, repeated):
                    return False
                rounding = max(rounding, _errors(original, repeated).max())
        # Under a large bias all rows agree. Copies must then be far closer than other rows are.
        is_one_row = self._rows[_LONGEST] == self._rows[_SHORTEST]
        if rounding and not is_one_row and _errors(longest, shortest).max() < 2 * rounding:
            return False
        if _errors(longest[-1], twin[-1]) > rounding:
            return True
        # Some kernels write one constant at all padding. Integers that do so are a mask, which is data.
        if rows.dtype.kind in "biu" or np.array_equal(longest, shortest):
            return False
        spread = _errors(longest[-1], rows[self._is_padding]).max()
        return bool(spread <= _AGREEMENT * _errors(longest, shortest).max())

    def _lengthened(self, tensor: "torch.Tensor") -> "torch.Tensor":
        """The trial's rows, in which the twins get their other tokens."""
        columns = [*range(self._length - 1), -1]
        rows = tensor[self._rows][:, columns]
        rows[_TWIN, -1] = _another_token(tensor, rows[_LONGEST, -1])
        if old_padding := np.flatnonzero(self._is_padding[_SHORTEST, :-1]).tolist():
            rows[_SHORT_TWIN, old_padding] = _another_token(tensor, rows[_SHORTEST, old_padding[0]])
        return rows


@np.errstate(all="ignore")
def _proven_padding(as_given: _Sketch | None, changed: _Sketch | None) -> Array | None:
    """The positions of padding that changed more than any real token did, or are blank.

    None if the output fails the fourth test.
    """
    if as_given is None or changed is None or as_given.values.shape != changed.values.shape:
        return None
    is_padding = as_given.padding.is_padding
    change = _errors(as_given.values, changed.values)
    holds_padding = change > 2 * change[~is_padding].max()
    for blank in as_given.blanks:
        # If a real token has this value too, then the value does not show where the padding went.
        distance = _errors(as_given.values, blank)
        holds_padding |= distance < _AGREEMENT * distance[~is_padding].min()
    unproven = (is_padding & ~holds_padding).sum(axis=1)
    has_several_tokens = (~is_padding).sum(axis=1) > 1
    if (unproven[has_several_tokens] > 1).any():
        return None
    proven: Array = is_padding & holds_padding
    return proven


def _with_other_padding(tensor: "torch.Tensor", is_padding: Array) -> "torch.Tensor":
    """A copy of an input in which each position of padding has another token, if the input has two."""
    at_padding = torch.from_numpy(is_padding.copy()).to(tensor.device)
    padding = tensor[at_padding]
    first = padding[0].clone()
    equals_first = (padding == first).reshape(len(padding), -1).all(dim=1)
    padding[equals_first], padding[~equals_first] = _another_token(tensor, first), first
    return tensor.clone().index_put_((at_padding,), padding)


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
