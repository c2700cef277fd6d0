"""Calls a copy of a model with the arguments of a real call, but with other rows or other tokens.

A trial gets no cache, runs none of the user's hooks and leaves the random state alone, so the user's run
goes on as it would have.
"""

import collections
import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Collection, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

import torch

from json_regress.values import is_array
from json_regress_checkpoints.format.manifest import INPUT, OUTPUT
from json_regress_checkpoints.torch.caches import cached_tensors
from json_regress_checkpoints.torch.state import undisturbed
from json_regress_checkpoints.torch.values import LayerNames, first_floating, is_transformers_cache
from json_regress_tensor.api import Array, as_array

TOKEN_ARGUMENTS = ("inputs_embeds", "input_ids")
"""The names under which transformers takes the tokens that a mask is for."""
_PER_TOKEN_ARGUMENTS = (*TOKEN_ARGUMENTS, "position_ids", "token_type_ids")
_CACHE_ARGUMENTS = ("past_key_values", "past_key_value", "cache_position")
_MAX_OPEN_INPUTS = 4
"""Of the inputs that have the tokens' shape under an unknown name, each subset of so many is tried."""
_Description = TypeVar("_Description")


class Call(NamedTuple):
    """The arguments of one call of a model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    parameters: list[str]
    """The names of the parameters of `forward`, in order."""

    def named(self) -> dict[str, Any]:
        return dict(zip(self.parameters, self.args, strict=False)) | self.kwargs


class Batch(NamedTuple):
    """What a trial gets in place of the real call's batch."""

    rows: list[int]
    """The real row that each of its rows is a copy of."""
    is_padding: Array
    tokens: Callable[["torch.Tensor"], "torch.Tensor"]
    """Makes its own from a real input that holds something for each token."""


class TrialFailed(Exception):
    """The model does not take the trial's inputs, so nothing is known of its axes."""


class Trials:
    """The trials of one call, on a copy of `model` whose `forward` is as given.

    `layers` are the names of the modules to look at, and `mask_name` that of the mask's argument.
    """

    def __init__(
        self,
        model: "torch.nn.Module",
        forward: Callable[..., Any],
        layers: Collection[str],
        call: Call,
        is_padding: Array,
        mask_name: str,
    ) -> None:
        try:
            self._model, self._forward = _copy_of(model, forward)
        except Exception as error:
            raise TrialFailed(f"the model cannot be copied ({error})") from error
        self._layers = layers
        self._call = call
        self._real_padding = torch.from_numpy(is_padding.copy())
        self._mask_name = mask_name
        self._token_inputs: Collection[int] | None = None
        """The ids of the inputs that hold tokens under an unknown name, once a trial has shown which."""

    def run(self, batch: Batch, describe: Callable[[str, Array], _Description]) -> dict[str, _Description]:
        """What `describe` says of each layer's values, which are not kept.

        The first trial changes the tokens of as few inputs as the model accepts, since the others only
        share their shape. So a decoder's `encoder_hidden_states` keep their length.
        """
        cause = ""
        for choices in self._choices(batch):
            results = []
            for chosen in choices:
                try:
                    results.append((chosen, self._observe(batch, chosen, describe)))
                except Exception as error:  # Whatever the model raises, it does not take these inputs.
                    cause = f"{type(error).__name__}: {error}"
            if len(results) > 1:
                raise TrialFailed("the mask could be for any of several inputs")
            if results:
                self._token_inputs, described = results[0]
                return described
        raise TrialFailed(f"a call with {batch.is_padding.shape[1]} tokens failed ({cause})")

    def _choices(self, batch: Batch) -> list[list[Collection[int]]]:
        """The sets of inputs that may hold the tokens, grouped by size, the smallest first."""
        if self._token_inputs is not None:
            return [[self._token_inputs]]
        open_inputs: list[int] = []
        try:
            self._arguments(batch, lambda tensor: open_inputs.append(id(tensor)))
        except Exception as error:
            raise TrialFailed(f"an argument cannot be copied ({error})") from error
        open_inputs = list(dict.fromkeys(open_inputs))[:_MAX_OPEN_INPUTS]
        has_tokens = any(self._call.named().get(name) is not None for name in TOKEN_ARGUMENTS)
        sizes = range(0 if has_tokens or not open_inputs else 1, len(open_inputs) + 1)
        return [list(itertools.combinations(open_inputs, size)) for size in sizes]

    def _observe(
        self, batch: Batch, chosen: Collection[int], describe: Callable[[str, Array], _Description]
    ) -> dict[str, _Description]:
        found = {}
        names, input_names = LayerNames(), LayerNames()

        def note(layer: str, leaf: object) -> None:
            if is_array(leaf):
                with contextlib.suppress(ValueError):  # The real call reports what cannot be read.
                    found[layer] = describe(layer, as_array(leaf))

        def look(name: str, _module: object, _args: object, output: object) -> None:
            for layer, leaf in names.of(name, output):
                note(layer, leaf)

        def look_at_input(name: str, _module: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            note(input_names.next_call(name) + INPUT, first_floating(args, kwargs))

        args, kwargs = self._arguments(batch, lambda tensor: id(tensor) in chosen)
        # Each trial starts from the state that the real call will have.
        with undisturbed(self._model), contextlib.ExitStack() as hooks:
            for name, module in self._model.named_modules():
                if name in self._layers:
                    before = functools.partial(look_at_input, name)
                    hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(functools.partial(look, name)))
            output = self._forward(*args, **kwargs)
            look(OUTPUT, self._model, args, output)
            for layer, tensor in cached_tensors(output):
                note(layer, tensor)
        return found

    def _arguments(
        self, batch: Batch, holds_tokens: Callable[["torch.Tensor"], object]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Copies of the arguments. `holds_tokens` decides for each tensor of the tokens' shape."""
        call = self._call

        def resized(name: object, value: Any) -> Any:
            if name in _CACHE_ARGUMENTS or is_transformers_cache(value):
                return None
            if name == self._mask_name and value is not None:
                # With a cache, the call has a longer mask than the tokens need, or another form of it.
                is_plain = isinstance(value, torch.Tensor) and value.ndim == 2
                mask = torch.from_numpy(~batch.is_padding)
                return mask.to(value) if is_plain else mask.long().to(_device_of(call))
            if isinstance(value, torch.Tensor):
                return self._resized_tensor(batch, name, value.detach(), lambda: holds_tokens(value))
            if isinstance(value, dict | collections.UserDict):
                mapping = copy.copy(value)
                for key, member in value.items():
                    mapping[key] = resized(key, member)
                return mapping
            if isinstance(value, MappingProxyType):
                return MappingProxyType(resized(name, dict(value)))
            if type(value) in (list, tuple):
                return type(value)(resized(name, member) for member in value)
            return copy.deepcopy(value)

        names = itertools.chain(call.parameters, itertools.repeat(None))
        return list(map(resized, names, call.args)), resized(None, call.kwargs)

    def _resized_tensor(
        self, batch: Batch, name: object, tensor: "torch.Tensor", holds_tokens: Callable[[], object]
    ) -> "torch.Tensor":
        rows, tokens = self._real_padding.shape
        if name in _PER_TOKEN_ARGUMENTS and tensor.shape[:2] == (1, tokens):
            tensor = tensor.expand(rows, *tensor.shape[1:])
        if tensor.shape[:1] != (rows,):
            return tensor.clone()
        # Other labels at padding would make a loss count positions that the real call leaves out.
        if name == "labels" and batch.is_padding.shape == (rows, tokens):
            return tensor[batch.rows]
        if tensor.shape[1:2] == (tokens,):
            if name not in _PER_TOKEN_ARGUMENTS and (mask := self._as_mask(batch, tensor)) is not None:
                return mask
            if name in _PER_TOKEN_ARGUMENTS or holds_tokens():
                return batch.tokens(tensor)
        return tensor[batch.rows]

    def _as_mask(self, batch: Batch, tensor: "torch.Tensor") -> "torch.Tensor | None":
        """The trial's mask, if this is the real one in any form: one value at padding, another at tokens."""
        if tensor.ndim != 2:
            return None
        at_padding, at_tokens = tensor[self._real_padding].unique(), tensor[~self._real_padding].unique()
        if len(at_padding) != 1 or len(at_tokens) != 1 or at_padding == at_tokens:
            return None
        is_padding = torch.from_numpy(batch.is_padding).to(tensor.device)
        return torch.where(is_padding, at_padding, at_tokens)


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
