"""The hooks that pass each module's output to a recorder, and that make each call of the model a step."""

import collections
import contextlib
import fnmatch
import functools
import inspect
import warnings
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from json_regress.values import is_array
from json_regress_checkpoints.digests import digest
from json_regress_checkpoints.following.follower import Follower
from json_regress_checkpoints.format.manifest import ARGUMENTS, END_TO_END, EPSILON, INPUT, OUTPUT
from json_regress_checkpoints.format.padding import Padding
from json_regress_checkpoints.recorder import Recorder
from json_regress_checkpoints.torch.caches import cached_tensors, cached_tokens, owes_cache
from json_regress_checkpoints.torch.masks import Masks
from json_regress_checkpoints.torch.methods import (
    generated,
    has_own_call,
    hooked_async_generator,
    hooked_call,
    hooked_generator,
    hooked_methods,
    replaced_forward,
)
from json_regress_checkpoints.torch.models import compiled_parts, epsilon_of
from json_regress_checkpoints.torch.token_axes import TokenAxes, find_token_axes
from json_regress_checkpoints.torch.trials import Call, TrialFailed
from json_regress_checkpoints.torch.values import (
    LayerNames,
    arrays,
    as_arrays,
    first_floating,
    named_arguments,
    named_leaves,
)

_Layers = Iterator[tuple[str, Any]]
"""Values to record, each under the name of its layer."""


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
        self._last_token_axes: TokenAxes | None = None
        self._module_inputs = options.module_inputs
        self._calls = 0
        """How often the model or any of its modules has run, which tells whether a method ran them."""
        self._has_own_call = has_own_call(model)
        self._output: list[tuple[str, str]] | None = None
        """What the present call's `forward` returned, if the model has a `__call__` of its own."""
        self._in_trial = False
        self._in_method = False
        self._is_attached = False
        self._use_cache: object = None
        """That argument of the present call."""
        self._cached_tokens: list[int] = []
        self._input_digests: dict[str, str] = {}
        self._argument_digests: dict[str, list[str]] = collections.defaultdict(list)
        self._step = (recorder.episode_id, recorder.step)
        self._forget_step()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a model cannot be copied or pickled while it is recorded, since its hooks would be: "
            "copy it first, or save its state_dict()"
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
                if self._has_own_call:
                    hooks.enter_context(hooked_call(model, self._note_call))
                if unrecorded := set(model.modules()).difference(self._modules.values()):
                    for module in unrecorded - compiled_parts(model):
                        hooks.enter_context(module.register_forward_hook(self._count_call))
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
        calls_before, checkpoints_before = self._calls, self._recorder.checkpoints

        def note(result: Any, results_of: Callable[[str, object], _Layers] = self._returned) -> Any:
            is_to_come = (
                inspect.isgenerator(result) or inspect.iscoroutine(result) or inspect.isasyncgen(result)
            )
            has_run = self._calls > calls_before and self._is_attached
            if has_run and result is not self._model and not is_to_come:
                self._add_result(results_of(name, result), self._recorder.checkpoints > checkpoints_before)
            return result

        def heard(part: Callable[[], Any], results_of: Callable[[str, object], _Layers]) -> Any:
            if self._in_method or self._in_trial or self.unfinished_calls:
                return part()
            self._in_method = True
            self._cached_tokens, self._last_token_axes = [], None  # Those were of an earlier call.
            try:
                with self._hearing_compiled_model():
                    result = part()
            finally:
                self._in_method = False
            return note(result, results_of)

        async def awaited(part: Awaitable[Any]) -> Any:
            # Other tasks run while it waits, so a method that they call is not taken to be within it.
            with self._hearing_compiled_model():
                result = await part
            return note(result)

        result = heard(call, self._generated if name == "generate" else self._returned)
        if inspect.isgenerator(result):
            return hooked_generator(result, lambda resume: heard(resume, self._returned))
        if inspect.iscoroutine(result):
            return awaited(result)
        if inspect.isasyncgen(result):
            return hooked_async_generator(result, awaited)
        return result

    @contextlib.contextmanager
    def _hearing_compiled_model(self) -> Iterator[None]:
        """Count the first call of a module in the block, if the model is compiled whole and so has no hooks.

        Its methods run it uncompiled. These hooks go at that first call, before compiled code can meet them.
        """
        inner = getattr(self._model, "_orig_mod", None)
        with contextlib.ExitStack() as hooks:
            if inner is not None and self._is_attached:
                notice = functools.partial(self._count_first_call, hooks)
                for module in set(self._model.modules()) - compiled_parts(inner):
                    hooks.enter_context(module.register_forward_pre_hook(notice))
                # `self.forward(x)` skips hooks. Only one block at a time may replace it.
                if "forward" not in vars(inner):
                    forward = functools.partial(_call_after, notice, inner.forward)
                    hooks.enter_context(replaced_forward(inner, functools.wraps(inner.forward)(forward)))
            yield

    def _count_first_call(self, hooks: contextlib.ExitStack, *_: object) -> None:
        self._count_call()
        if not torch.compiler.is_compiling():
            hooks.close()

    def _add_result(self, layers: _Layers, has_own_step: bool) -> None:
        """A method's result goes into the last step that the method recorded, if there is one."""
        recorder = self._recorder
        now = recorder.episode_id, recorder.step
        if has_own_step:
            recorder.episode_id, recorder.step = recorder.last_step
        for layer, values in layers:
            self.heard.add(OUTPUT)
            axes = self._last_token_axes if layer.startswith(f"{END_TO_END}:cache:") else None
            recorder.add_with_padding(layer, values, axes.padding(layer, np.shape(values)) if axes else None)
        recorder.episode_id, recorder.step = now

    def _note_call(self, result: object) -> None:
        """Record what the model's own `__call__` returned, unless it only passed on the step's output."""
        if not (self._in_trial or self.unfinished_calls) and _contents(result) != self._output:
            layers = self._outputs_of(f"{OUTPUT}:__call__", result)
            self._add_result(layers, has_own_step=self._output is not None and self._recorder.checkpoints > 0)
        self._output = None

    def _count_call(self, *_: object) -> None:
        self._calls += 1

    def _generated(self, _method: str, result: object) -> _Layers:
        # What is named "end to end" may be on one side only, so `generate` still matches a decoding loop.
        for name, part in generated(result):
            yield from self._outputs_of(f"{END_TO_END}:{name}", part)
        # No step has read what the last one added to a cache that is handed on.
        for layer, tensor in cached_tensors(result, self._cached_tokens):
            yield from as_arrays(layer, tensor, self._skip)

    def _returned(self, method: str, result: object) -> _Layers:
        yield from self._outputs_of(f"{OUTPUT}:{method}", result)
        prefix = self._names.next_call(f"{END_TO_END}:{method}")
        for layer, tensor in cached_tensors(result, prefix=prefix, is_due=self._owes_cache(result, None)):
            yield from as_arrays(layer, tensor, self._skip)

    def _hooked_forward(self, hashes_inputs: bool) -> contextlib.AbstractContextManager[None]:
        """`model.forward(x)` skips hooks, so the model's own output would go unrecorded. This runs ours."""
        model, forward = self._model, self._forward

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
            self._end_step(model, args, output)
            return output

        return replaced_forward(model, hooked)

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
        self._use_cache = kwargs.get("use_cache")
        if self._masks:
            self._token_axes = self._find_token_axes(self._masks, Call(args, kwargs, self._masks.parameters))

    def _end_step(self, _model: object, _args: object, output: object) -> None:
        if not self._in_trial:
            self._output = _contents(output) if self._has_own_call else None
            self.unfinished_calls -= 1
            self._last_token_axes, self._token_axes = self._token_axes, None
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
        is_due = self._recorder.checkpoints > 0 and self._owes_cache(output, self._use_cache)
        for name, tensor in cached_tensors(output, self._cached_tokens, is_due=is_due):
            for layer, values in as_arrays(name, tensor, self._skip):
                self._recorder.add_with_padding(layer, values, self._padding(layer, values))

    def _owes_cache(self, output: object, use_cache: object) -> bool:
        return owes_cache(self._model, output, use_cache, is_port=self._module_inputs)

    def _outputs_of(self, name: str, output: object) -> _Layers:
        self._notice_new_step()
        self._count_call()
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


def _call_after(first: Callable[[], None], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    first()
    return function(*args, **kwargs)


def _contents(value: object) -> list[tuple[str, str]]:
    """A form in which two results are equal if the same would be recorded of them."""
    return [(name, digest(leaf) if is_array(leaf) else repr(leaf)) for name, leaf in named_leaves(value, "")]


def _in_sequence(digests: list[str]) -> str:
    return digests[0] if len(digests) == 1 else digest(list("".join(digests).encode()))


def _before_other_hooks(module: "torch.nn.Module", hook: Callable[..., Any]) -> Any:
    """What the user's own hooks do to a module's arguments then counts as part of that module."""
    return module.register_forward_pre_hook(hook, with_kwargs=True, prepend=True)
