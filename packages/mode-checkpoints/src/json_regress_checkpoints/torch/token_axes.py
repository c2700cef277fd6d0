"""Finds the axes that hold the tokens in each output of a model, by a trial call on a copy of it.

An axis of length 4 may hold 4 tokens or 4 heads, so the size is no evidence. The trial's rows are copies
of the batch's longest row and of its shortest, each with one more position that is padding. One twin of the
longest has another token at the new position, and one of the shortest has other tokens at its old padding.

                            inputs     hidden states    (batch, heads, features)
    the recorded call       (8, 6)     (8, 6, 64)       (8, 6, 16)
    the trial               (5, 7)     (5, 7, 64)       (5, 6, 16)
                                       tokens on axis 1     no token axis

An axis holds the tokens if it passes three tests. An output that fails one is compared whole.

1. Its length follows theirs.
2. The copies of a row agree at every real token. They do not where padding leaks into the tokens, or
   where the tokens or the rows are in another order, as when rows are reversed or sorted by length.
3. The new position shows its own token, or all padding is blank. Otherwise it holds something of the real
   tokens, as in a shifted sequence or a spectrum.

The trial gets no cache and leaves the random state alone, so the user's run goes on as it would have.
"""

import collections
import contextlib
import copy
import functools
import itertools
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from json_regress.values import is_array
from json_regress_checkpoints.format.manifest import INPUT, OUTPUT
from json_regress_checkpoints.format.padding import Padding
from json_regress_checkpoints.torch.state import eager, undisturbed
from json_regress_checkpoints.torch.values import LayerNames, arrays, first_floating, is_transformers_cache
from json_regress_tensor.api import Array, as_array

TOKEN_ARGUMENTS = ("inputs_embeds", "input_ids")
"""The names under which transformers takes the tokens that a mask is for."""
_PER_TOKEN_ARGUMENTS = (*TOKEN_ARGUMENTS, "position_ids", "token_type_ids")
_CACHE_ARGUMENTS = ("past_key_values", "past_key_value", "cache_position")
_MAX_OPEN_INPUTS = 4
"""Of the inputs that have the tokens' shape under an unknown name, each subset of so many is tried."""
_AGREEMENT = 0.1
"""The relative error up to which two rows agree at a token: above any rounding, far below another token."""
_LONGEST, _SHORTEST, _TWIN, _REPEAT, _SHORT_TWIN = range(5)
"""The rows of a trial, in an order that no reversing, rotating or sorting keeps. Any more are short."""


class Call(NamedTuple):
    """The arguments of one call of a model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    parameters: list[str]
    """The names of the parameters of `forward`, in order."""

    def named(self) -> dict[str, Any]:
        return dict(zip(self.parameters, self.args, strict=False)) | self.kwargs


class Axes(NamedTuple):
    token: int
    batch: int | None


class _Seen(NamedTuple):
    """One output of the trial."""

    shape: tuple[int, ...]
    readings: list[Axes]
    """Each way in which its axes may hold the tokens and the batch."""


class TokenAxes(NamedTuple):
    """What a trial showed about the outputs of one call."""

    is_padding: Array
    by_layer: dict[str, _Seen]

    def padding(self, layer: str, shape: tuple[int, ...]) -> Padding | None:
        """The first reading that fits the real output too. Of attention weights, that is the queries."""
        seen = self.by_layer.get(layer)
        if seen is None or len(seen.shape) != len(shape):
            return None
        changed_sizes = {size for size, real in zip(seen.shape, shape, strict=True) if size != real}
        for axes in seen.readings:
            # All rows share an output only if none of its axes follows the batch.
            if axes.batch is None and changed_sizes != {seen.shape[axes.token]}:
                continue
            padding = Padding(self.is_padding, axes.token, axes.batch)
            with contextlib.suppress(ValueError):
                padding.positions(shape)
                return padding
        return None


class TrialFailed(Exception):
    """The model cannot be called at another length, so nothing is known of its axes."""


def find_token_axes(
    model: "torch.nn.Module",
    forward: Callable[..., Any],
    layers: Collection[str],
    call: Call,
    is_padding: Array,
    mask_name: str,
) -> TokenAxes:
    """Try `call` at another length, on a copy of `model` whose `forward` is as given.

    `layers` are the names of the modules to look at, and `mask_name` that of the mask's argument.
    """
    if not any(np.shape(given)[:2] == is_padding.shape for given in arrays((call.args, call.kwargs))):
        raise TrialFailed(f"the shape of no input starts with the mask's, {is_padding.shape}")
    tokens = is_padding.shape[1]
    with undisturbed(model), eager(), warnings.catch_warnings(action="ignore"):
        try:
            twin, twin_forward = _copy_of(model, forward)
        except Exception as error:
            raise TrialFailed(f"the model cannot be copied ({error})") from error
        # A shorter call is the last resort, for a batch that is as long as the model allows.
        failures = []
        for length in (tokens + 1, tokens - 1) if tokens > 2 else (tokens + 1,):
            trial = _Trial(is_padding, length, mask_name)
            try:
                return TokenAxes(is_padding, trial.run(twin, twin_forward, layers, call))
            except TrialFailed as failure:
                failures.append(failure)
    raise failures[0]


class _Trial:
    """A call at one other length."""

    def __init__(self, is_padding: Array, length: int, mask_name: str) -> None:
        self._real_padding = torch.from_numpy(is_padding.copy())
        self._mask_name = mask_name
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

    def run(
        self, model: "torch.nn.Module", forward: Callable[..., Any], layers: Collection[str], call: Call
    ) -> dict[str, _Seen]:
        """Lengthen as few inputs as the model accepts, since the others only share the tokens' shape.

        So a decoder's `encoder_hidden_states` keep their length, and so do the keys made from them.
        """
        open_inputs: list[int] = []
        try:
            self._arguments(call, lambda tensor: open_inputs.append(id(tensor)))
        except Exception as error:
            raise TrialFailed(f"an argument cannot be copied ({error})") from error
        open_inputs = list(dict.fromkeys(open_inputs))[:_MAX_OPEN_INPUTS]
        has_tokens = any(call.named().get(name) is not None for name in TOKEN_ARGUMENTS)
        cause = ""
        for count in range(0 if has_tokens or not open_inputs else 1, len(open_inputs) + 1):
            results = []
            for chosen in itertools.combinations(open_inputs, count):
                try:
                    results.append(self._observe(model, forward, layers, call, chosen))
                except Exception as error:  # Whatever the model raises, it does not take these inputs.
                    cause = f"{type(error).__name__}: {error}"
            if len(results) > 1:
                raise TrialFailed("the mask could be for any of several inputs")
            if results:
                return results[0]
        raise TrialFailed(f"a call with {self._length} tokens failed ({cause})")

    def _observe(
        self,
        model: "torch.nn.Module",
        forward: Callable[..., Any],
        layers: Collection[str],
        call: Call,
        chosen: Collection[int],
    ) -> dict[str, _Seen]:
        found = {}
        names, input_names = LayerNames(), LayerNames()

        def note(layer: str, leaf: object) -> None:
            if is_array(leaf):
                with contextlib.suppress(ValueError):  # The real call reports what cannot be read.
                    values = as_array(leaf)
                    found[layer] = _Seen(values.shape, list(self._readings(values)))

        def look(name: str, _module: object, _args: object, output: object) -> None:
            for layer, leaf in names.of(name, output):
                note(layer, leaf)

        def look_at_input(name: str, _module: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            note(input_names.next_call(name) + INPUT, first_floating(args, kwargs))

        args, kwargs = self._arguments(call, lambda tensor: id(tensor) in chosen)
        with contextlib.ExitStack() as hooks:
            for name, module in model.named_modules():
                if name in layers:
                    before = functools.partial(look_at_input, name)
                    hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(functools.partial(look, name)))
            look(OUTPUT, model, args, forward(*args, **kwargs))
        return found

    def _readings(self, values: Array) -> Iterator[Axes]:
        shape = values.shape
        batch_axes = [axis for axis, size in enumerate(shape) if size == self._batch]
        for axis, size in enumerate(shape):
            if size == self._batch * self._length and self._holds_tokens(np.moveaxis(values, axis, 0)):
                yield Axes(axis, axis)
            elif size == self._length:
                agreeing = [
                    b for b in batch_axes if self._holds_tokens(np.moveaxis(values, (b, axis), (0, 1)))
                ]
                yield from (Axes(axis, batch_axis) for batch_axis in agreeing)
                yield Axes(axis, None)

    @np.errstate(all="ignore")
    def _holds_tokens(self, batch_first: Array) -> bool:
        """The second and third tests, for values whose batch and token axes come first."""
        if not batch_first.size:
            return False
        rows = batch_first.reshape(self._batch, self._length, -1)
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

    def _arguments(
        self, call: Call, lengthens: Callable[["torch.Tensor"], object]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Copies of the arguments. `lengthens` decides for each tensor that has the tokens' shape."""

        def resized(name: object, value: Any) -> Any:
            if name in _CACHE_ARGUMENTS or is_transformers_cache(value):
                return None
            if name == self._mask_name and value is not None:
                # With a cache, the call has a longer mask than the tokens need, or another form of it.
                is_plain = isinstance(value, torch.Tensor) and value.ndim == 2
                mask = torch.from_numpy(~self._is_padding)
                return mask.to(value) if is_plain else mask.long().to(_device_of(call))
            if isinstance(value, torch.Tensor):
                return self._resized_tensor(name, value.detach(), lambda: lengthens(value))
            if isinstance(value, dict | collections.UserDict):
                mapping = copy.copy(value)
                for key, member in value.items():
                    mapping[key] = resized(key, member)
                return mapping
            if type(value) in (list, tuple):
                return type(value)(resized(name, member) for member in value)
            return copy.deepcopy(value)

        names = itertools.chain(call.parameters, itertools.repeat(None))
        return list(map(resized, names, call.args)), resized(None, call.kwargs)

    def _resized_tensor(
        self, name: object, tensor: "torch.Tensor", lengthens: Callable[[], object]
    ) -> "torch.Tensor":
        batch, tokens = self._real_padding.shape
        if name in _PER_TOKEN_ARGUMENTS and tensor.shape[:2] == (1, tokens):
            tensor = tensor.expand(batch, *tensor.shape[1:])
        if tensor.shape[:1] != (batch,):
            return tensor.clone()
        if tensor.shape[1:2] == (tokens,):
            if name not in _PER_TOKEN_ARGUMENTS and (mask := self._as_mask(tensor)) is not None:
                return mask
            if name in _PER_TOKEN_ARGUMENTS or lengthens():
                return self._lengthened(tensor)
        return tensor[self._rows]

    def _lengthened(self, tensor: "torch.Tensor") -> "torch.Tensor":
        """The trial's rows, in which the twins get their other tokens."""
        columns = [*range(self._length - 1), -1]
        rows = tensor[self._rows][:, columns]
        rows[_TWIN, -1] = _another_token(tensor, rows[_LONGEST, -1])
        if old_padding := np.flatnonzero(self._is_padding[_SHORTEST, :-1]).tolist():
            rows[_SHORT_TWIN, old_padding] = _another_token(tensor, rows[_SHORTEST, old_padding[0]])
        return rows

    def _as_mask(self, tensor: "torch.Tensor") -> "torch.Tensor | None":
        """The trial's mask, if this is the real one in any form: one value at padding, another at tokens."""
        if tensor.ndim != 2:
            return None
        at_padding, at_tokens = tensor[self._real_padding].unique(), tensor[~self._real_padding].unique()
        if len(at_padding) != 1 or len(at_tokens) != 1 or at_padding == at_tokens:
            return None
        is_padding = torch.from_numpy(self._is_padding).to(tensor.device)
        return torch.where(is_padding, at_padding, at_tokens)


def _another_token(tensor: "torch.Tensor", token: "torch.Tensor") -> "torch.Tensor":
    """One that the input holds, since the model may refuse any other."""
    every_token = tensor.flatten(0, 1)
    differs = (every_token != token).reshape(len(every_token), -1).any(dim=1)
    if not differs.any() and tensor.is_floating_point():
        return token + 1
    return every_token[differs.int().argmax()]


def _errors(first: Array, second: Array) -> Array:
    """The distance between the two at each token, whose features lie along the last axis."""
    errors: Array = np.linalg.norm(_finite(first) - _finite(second), axis=-1)
    return errors


def _agree(first: Array, second: Array) -> bool:
    return bool((_errors(first, second) <= _AGREEMENT * np.linalg.norm(_finite(first), axis=-1)).all())


def _finite(values: Array) -> Array:
    wide = np.complex128 if np.iscomplexobj(values) else np.float64
    return np.nan_to_num(values.astype(wide), posinf=0, neginf=0)


def _device_of(call: Call) -> "torch.device":
    tensors = [value for value in call.named().values() if isinstance(value, torch.Tensor)]
    return tensors[0].device if tensors else torch.device("cpu")


def _copy_of(
    model: "torch.nn.Module", forward: Callable[..., Any]
) -> tuple["torch.nn.Module", Callable[..., Any]]:
    """A model that shares the parameters, and has its own buffers and attributes for the trial to change."""
    # `deepcopy` takes what this holds for an object in place of copying that object.
    ready: dict[int, Any] = {id(parameter): parameter for parameter in model.parameters()}
    for module in model.modules():
        for hooks in (module._forward_hooks, module._forward_pre_hooks):
            ready[id(hooks)] = _library_hooks(hooks)
        for value in (*vars(module).values(), *module.buffers(recurse=False)):
            if isinstance(value, torch.Tensor) and not value.is_leaf:  # `deepcopy` refuses these.
                ready[id(value)] = value.detach().clone()
    twin, twin_forward = copy.deepcopy((model, forward), ready)
    return twin.eval(), twin_forward


def _library_hooks(hooks: Mapping[int, Any]) -> "collections.OrderedDict[int, Any]":
    """The hooks that are part of the model, as for weight norm. The user's own must not see the trial."""
    return collections.OrderedDict(
        (key, hook)
        for key, hook in hooks.items()
        if str(getattr(hook, "__module__", "")).startswith(("torch.", "transformers."))
    )
