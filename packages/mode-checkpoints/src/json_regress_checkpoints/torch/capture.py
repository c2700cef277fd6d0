"""The hooks that pass each module's output to a recorder, and that make each call of the model a step."""

import collections
import contextlib
import fnmatch
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from json_regress.values import is_array
from json_regress_checkpoints.digests import digest
from json_regress_checkpoints.following.follower import Follower
from json_regress_checkpoints.format.manifest import ARGUMENTS, END_TO_END, EPSILON, INPUT, OUTPUT
from json_regress_checkpoints.format.padding import Padding, padding_of
from json_regress_checkpoints.recorder import Recorder
from json_regress_checkpoints.torch.caches import cached_tensors, cached_tokens, makes_cache
from json_regress_checkpoints.torch.methods import generated, hooked_generator, hooked_methods
from json_regress_checkpoints.torch.models import compiled_parts, epsilon_of, has_encoder_and_decoder
from json_regress_checkpoints.torch.token_axes import TokenAxes, find_token_axes
from json_regress_checkpoints.torch.trials import TOKEN_ARGUMENTS, Call, TrialFailed
from json_regress_checkpoints.torch.values import (
    LayerNames,
    arrays,
    as_arrays,
    first_floating,
    named_arguments,
)
from json_regress_tensor.api import Array

_Layers = Iterator[tuple[str, Any]]
"""Values to record, each under the name of its layer."""


class Masks:
    """Gives the padding of each call, from `record`'s `attention_mask`: a tensor, or an argument's name."""

    def __init__(self, model: "torch.nn.Module", attention_mask: "torch.Tensor | str") -> None:
        if has_encoder_and_decoder(model):
            raise ValueError(
                "one attention mask cannot be both an encoder's and a decoder's: record each alone"
            )
        parameters = inspect.signature(model.forward).parameters
        self.parameters = list(parameters)
        if isinstance(attention_mask, str):
            self.name, self.tensor = attention_mask, None
            if self.name.endswith("padding_mask"):
                raise ValueError(f"{self.name!r} is true at padding: give its inverse, as a tensor")
            takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
            if self.name not in parameters and not takes_any:
                raise ValueError(f"the model has no argument {self.name!r}")
        else:
            self.name, self.tensor = "attention_mask", attention_mask
            padding_of(attention_mask)  # A bad mask is refused before the run.

    def padding(self, call: Call) -> Array | None:
        """Where the tokens that this call computes are padding. None unless some are and some are not."""
        arguments = call.named()
        mask = arguments.get(self.name) if self.tensor is None else self.tensor
        if mask is None:
            return None
        is_padding = padding_of(mask)
        fed = [arguments[name] for name in TOKEN_ARGUMENTS if arguments.get(name) is not None]
        if fed and fed[0].shape[1] != is_padding.shape[1]:
            if self.tensor is not None:  # It is the prompt's mask, and this is a later step.
                return None
            # With a cache, the mask also covers the earlier tokens, which this call does not compute.
            is_padding = is_padding[:, -fed[0].shape[1] :]
        return is_padding if is_padding.any() and not is_padding.all() else None


class Options(NamedTuple):
    """What to record of a model."""

    modules: "dict[str, torch.nn.Module]"
    skip: list[str]
    masks: Masks | None = None
    module_inputs: bool = False
    follower: Follower | None = None
    is_temporary: bool = False


class Origin(NamedTuple):
    """Where a tensor was last recorded, by which a later module's input is known not to be new."""

    version: int
    module: str
    checkpoint: int | None


class Capture:
    """Hooks on one model, which leave its own values alone.

    With `module_inputs` they also record each module's first floating argument.
    """

    def __init__(self, model: "torch.nn.Module", recorder: Recorder, options: Options) -> None:
        self.unfinished_calls = 0
        self.heard: set[str] = set()
        """The names of the modules that have returned something to record."""
        self.has_recorded_output = False
        self._model = model
        self._forward = model.forward
        self._modules = options.modules
        self._recorder = recorder
        self._skip = options.skip
        self._masks = options.masks
        self._token_axes: TokenAxes | None = None
        self._module_inputs = options.module_inputs
        self._in_trial = False
        self._in_method = False
        self._is_attached = False
        # A port may wrap a model just to leave its cache out, as for an export.
        self._makes_caches = any(map(makes_cache, [model] if options.module_inputs else model.modules()))
        self._is_cache_due = False
        self._cached_tokens: list[int] = []
        self._input_digests: dict[str, str] = {}
        self._argument_digests: dict[str, list[str]] = collections.defaultdict(list)
        self._step = (recorder.episode_id, recorder.step)
        self._forget_step()

    def __deepcopy__(self, _memo: object) -> NoReturn:
        raise TypeError(
            "a model cannot be copied while it is recorded, since its hooks would be: copy it first"
        )

    @contextlib.contextmanager
    def attached(self, hashes_inputs: bool) -> Iterator[None]:
        """Keep the hooks on the model for the length of the block."""
        model = self._model
        with contextlib.ExitStack() as hooks:
            if hashes_inputs:
                # On every module, since `generate` and `encode` may start with any of them.
                for module in set(model.modules()) - compiled_parts(model):
                    hooks.enter_context(module.register_forward_pre_hook(self._note_inputs, with_kwargs=True))
            hooks.enter_context(model.register_forward_pre_hook(self._begin_step, with_kwargs=True))
            hooks.enter_context(_before_other_hooks(model, self._before_call))
            for name, module in self._modules.items():
                if self._module_inputs and name != OUTPUT:
                    hooks.enter_context(_before_other_hooks(module, functools.partial(self._enter, name)))
                hooks.enter_context(module.register_forward_hook(functools.partial(self._add, name)))
            hooks.enter_context(model.register_forward_hook(self._end_step))
            hooks.enter_context(self._hooked_forward(hashes_inputs))
            if OUTPUT in self._modules:
                hooks.enter_context(hooked_methods(model, self._call_method))
            self._is_attached = True
            try:
                yield
            finally:
                self._is_attached = False  # A generator may outlive the block.

    def input_metadata(self) -> dict[str, object]:
        metadata: dict[str, object] = {"input_sha256": _in_sequence(list(self._input_digests.values()))}
        if len(self._argument_digests) > 1:
            metadata[ARGUMENTS] = {name: _in_sequence(each) for name, each in self._argument_digests.items()}
        return metadata

    def _call_method(self, name: str, call: Callable[[], Any]) -> Any:
        """Record the result of a method that ran the model or its modules, or all that it then yields."""
        has_run = False

        def heard(part: Callable[[], Any], results_of: Callable[[str, object], _Layers]) -> Any:
            nonlocal has_run
            if self._in_method or self._in_trial or self.unfinished_calls or not self._is_attached:
                return part()
            before, self._in_method = self._recorder.checkpoints, True
            try:
                result = part()
            finally:
                self._in_method = False
            has_run = has_run or self._recorder.checkpoints > before
            if has_run and result is not self._model and not inspect.isgenerator(result):
                self._add_to_last_step(results_of(name, result))
            return result

        result = heard(call, self._generated if name == "generate" else self._returned)
        if inspect.isgenerator(result):
            return hooked_generator(result, lambda resume: heard(resume, self._returned))
        return result

    def _add_to_last_step(self, layers: _Layers) -> None:
        recorder = self._recorder
        now = recorder.episode_id, recorder.step
        recorder.episode_id, recorder.step = recorder.last_step
        for layer, values in layers:
            self.heard.add(OUTPUT)
            recorder.add(layer, values)
        recorder.episode_id, recorder.step = now

    def _generated(self, _method: str, result: object) -> _Layers:
        # What is named "end to end" needs no partner, so `generate` still matches a decoding loop.
        for name, part in generated(result):
            yield from self._outputs_of(f"{END_TO_END}:{name}", part)

    def _returned(self, method: str, result: object) -> _Layers:
        yield from self._outputs_of(f"{OUTPUT}:{method}", result)
        prefix = self._names.next_call(f"{END_TO_END}:{method}")
        for layer, tensor in cached_tensors(result, prefix=prefix, is_due=self._makes_caches):
            yield from as_arrays(layer, tensor, self._skip)

    @contextlib.contextmanager
    def _hooked_forward(self, hashes_inputs: bool) -> Iterator[None]:
        """`model.forward(x)` skips hooks, so the model's own output would go unrecorded. This runs ours."""
        model, forward = self._model, self._forward
        own = vars(model).get("forward")

        @functools.wraps(forward)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            if self.unfinished_calls:
                return forward(*args, **kwargs)
            if hashes_inputs:
                self._note_inputs(model, args, kwargs)
            self._before_call(model, args, kwargs)
            self._begin_step(model, args, kwargs)
            output = forward(*args, **kwargs)
            if OUTPUT in self._modules:
                output = self._add(OUTPUT, model, args, output)
            self._end_step()
            return output

        vars(model)["forward"] = hooked
        try:
            yield
        finally:
            del vars(model)["forward"]
            if own is not None:
                vars(model)["forward"] = own

    def _note_inputs(self, module: "torch.nn.Module", args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Digest an episode's first call. Later ones may be fed the very outputs under comparison."""
        if self._recorder.episode_id not in self._input_digests:
            if self._masks and self._masks.tensor is not None and "attention_mask" in kwargs:
                # With a static cache the call has another form of it, which depends on the kernel.
                kwargs = kwargs | {"attention_mask": self._masks.tensor}
            self._input_digests[self._recorder.episode_id] = digest(*arrays((args, kwargs)))
            for name, values in named_arguments(module, args, kwargs):
                self._argument_digests[name].append(digest(values))

    def _before_call(self, _model: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """For a subclass: the model's arguments, before any other hook has seen them."""

    def _begin_step(self, _model: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._in_trial:
            return
        self.unfinished_calls += 1
        self._cached_tokens = cached_tokens((*args, *kwargs.values()))
        self._is_cache_due = self._makes_caches and kwargs.get("use_cache") is not False
        if self._masks:
            self._token_axes = self._find_token_axes(self._masks, Call(args, kwargs, self._masks.parameters))

    def _end_step(self, *_: object) -> None:
        if not self._in_trial:
            self.unfinished_calls -= 1
            self._token_axes = None
            self._recorder.next_step()

    def _find_token_axes(self, masks: Masks, call: Call) -> TokenAxes | None:
        is_padding = masks.padding(call)
        if is_padding is None:
            return None
        # A `forward` that was patched with a closure leads from the trial's copy back into this model.
        self._in_trial = True
        try:
            return find_token_axes(self._model, self._forward, self._modules, call, is_padding, masks.name)
        except TrialFailed as failure:
            warnings.warn(f"padding will be compared too, as no token axis is known: {failure}", stacklevel=2)
            return None
        finally:
            self._in_trial = False

    def _forget_step(self) -> None:
        self._names, self._input_names = LayerNames(), LayerNames()
        self._origins = WeakIdKeyDictionary()

    def _notice_new_step(self) -> None:
        if self._step != (step := (self._recorder.episode_id, self._recorder.step)):
            self._step = step
            self._forget_step()

    def _enter(
        self, name: str, module: "torch.nn.Module", args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self._in_trial or (found := self._input_of(name, args, kwargs)) is None:
            return
        layer, tensor = found
        self._add_epsilon(layer, module)
        origin = self._origin(tensor)
        if origin is not None and origin.checkpoint is not None:
            self._recorder.note_input(layer, origin.checkpoint)
        else:
            self._record(name, layer, tensor)

    def _add_epsilon(self, input_layer: str, module: "torch.nn.Module") -> None:
        """A wrong epsilon often changes less than rounding does, so it is compared as a number."""
        if (epsilon := epsilon_of(module)) is not None:
            for layer, value in as_arrays(input_layer.removesuffix(INPUT) + EPSILON, epsilon, self._skip):
                self._recorder.add_with_padding(layer, value, None)

    def _input_of(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> "tuple[str, torch.Tensor] | None":
        """The layer name and the tensor of this call's input, if it has one to record."""
        self._notice_new_step()
        layer = self._input_names.next_call(name) + INPUT
        tensor = first_floating(args, kwargs)
        if tensor is None or any(fnmatch.fnmatchcase(layer, glob) for glob in self._skip):
            return None
        return layer, tensor

    def _add(self, name: str, _module: object, _args: object, output: object) -> Any:
        """Write the values now, before an in-place operation can change them."""
        if not self._in_trial:
            for layer, values in self._outputs_of(name, output):
                self._record(name, layer, values)
            if name == OUTPUT and not self._in_method:  # A method's next step shows a fault in its cache.
                self._add_cache(output)
        return output

    def _add_cache(self, output: object) -> None:
        # An empty count must not be all that a recording holds, since any two such would match.
        is_due = self._is_cache_due and self._recorder.checkpoints > 0
        for name, tensor in cached_tensors(output, self._cached_tokens, is_due=is_due):
            for layer, values in as_arrays(name, tensor, self._skip):
                self._recorder.add_with_padding(layer, values, self._padding(layer, values))

    def _outputs_of(self, name: str, output: object) -> _Layers:
        self._notice_new_step()
        # What is no array may be passed over only if a fault in it would show in the model's own output.
        output_follows = name != OUTPUT and OUTPUT in self._modules and self.unfinished_calls > 0
        for layer, leaf in self._names.of(name, output):
            if is_array(leaf) or not output_follows:
                self.heard.add(name)
                for part, values in as_arrays(layer, leaf, self._skip):
                    if name == OUTPUT and 0 not in np.shape(values):
                        self.has_recorded_output = True
                    yield part, values

    def _record(self, module: str, layer: str, values: Any) -> None:
        self._recorder.add_with_padding(layer, values, self._padding(layer, values))
        if self._module_inputs:
            self._note_origin(values, module, self._recorder.checkpoints - 1)

    def _padding(self, layer: str, values: Any) -> Padding | None:
        return self._token_axes.padding(layer, tuple(np.shape(values))) if self._token_axes else None

    def _note_origin(self, values: object, module: str, checkpoint: int | None) -> None:
        # A tensor that was made in inference mode does not count its in-place changes.
        if isinstance(values, torch.Tensor) and not values.is_inference():
            self._origins[values] = Origin(values._version, module, checkpoint)

    def _origin(self, tensor: "torch.Tensor") -> Origin | None:
        """None if the tensor is new, or was changed in place since it was recorded."""
        origin: Origin | None = self._origins.get(tensor)
        return origin if origin is not None and origin.version == tensor._version else None


def _in_sequence(digests: list[str]) -> str:
    return digests[0] if len(digests) == 1 else digest(list("".join(digests).encode()))


def _before_other_hooks(module: "torch.nn.Module", hook: Callable[..., Any]) -> Any:
    """What the user's own hooks do to a module's arguments then counts as part of that module."""
    return module.register_forward_pre_hook(hook, with_kwargs=True, prepend=True)
