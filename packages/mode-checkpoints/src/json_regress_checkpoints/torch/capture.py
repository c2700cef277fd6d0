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
    call_again,
    generated,
    has_own_call,
    hooked_async_generator,
    hooked_call,
    hooked_entries,
    hooked_generator,
    hooked_methods,
)
from json_regress_checkpoints.torch.models import (
    compiled_parts,
    epsilon_of,
    is_compiled_in_place,
    names_around,
    wrapped_models,
)
from json_regress_checkpoints.torch.state import uncompiled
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


class _Entry(NamedTuple):
    """A function whose call is a step, and the layers under which its result is recorded."""

    function: Callable[..., Any]
    layers: list[str]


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
        self._output_layers = {
            inner: [name for name in names_around(model, inner) if name in options.modules]
            for inner in (model, *wrapped_models(model))
        }
        """What an inner model returns counts as the output of each wrapper that its call passed by."""
        self._has_hooks = not is_compiled_in_place(model)
        """Whether the model itself can take hooks."""
        self._compiled_parts = compiled_parts(model)
        self._hashes_inputs = False
        self._entries = contextlib.ExitStack()
        """Takes off what `_hook_entries` put on."""
        self._listeners = contextlib.ExitStack()
        """Takes off what `_listening` put on."""
        self._running_methods = 0
        self._entry: _Entry | None = None
        """How the present step began, unless it was with the model's hooks."""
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
        model, self._hashes_inputs = self._model, hashes_inputs
        add, enter = uncompiled(self._add), uncompiled(self._enter)
        hookable = set(model.modules()) - self._compiled_parts
        if not self._has_hooks:
            hookable.remove(model)
        with contextlib.ExitStack() as hooks:
            if hashes_inputs:
                # On every module, since `generate` and `encode` may start with any of them.
                note = functools.partial(self._if_first_call, uncompiled(self._note_inputs))
                for module in hookable:
                    hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
            if self._has_hooks:
                begin = uncompiled(self._begin_step)
                hooks.enter_context(model.register_forward_pre_hook(begin, with_kwargs=True))
                hooks.enter_context(_before_other_hooks(model, uncompiled(self._before_call)))
            for name, module in self._modules.items():
                if self._module_inputs and name != OUTPUT:
                    hooks.enter_context(
                        _before_other_hooks(module, functools.partial(self._hook, enter, name))
                    )
                if self._has_hooks or name != OUTPUT:
                    hooks.enter_context(
                        module.register_forward_hook(functools.partial(self._hook, add, name))
                    )
            if self._has_hooks:
                hooks.enter_context(model.register_forward_hook(uncompiled(self._end_step)))
            if OUTPUT in self._modules:
                hooks.enter_context(hooked_methods(model, self._call_method))
                if self._has_own_call:
                    hooks.enter_context(hooked_call(model, self._note_call))
                for module in hookable.difference(self._modules.values()):
                    hooks.enter_context(module.register_forward_hook(self._count_call))
            hooks.enter_context(self._entries)
            hooks.enter_context(self._listeners)
            self._hook_entries()
            self._is_attached = True
            try:
                yield
            finally:
                self._is_attached = False  # A generator may outlive the block.

    def _hook(self, hook: Callable[..., Any], *args: Any) -> Any:
        """Through this method a copy of any hooked module reaches `__reduce__`, and is refused."""
        return hook(*args)

    def input_metadata(self) -> dict[str, object]:
        metadata: dict[str, object] = {"input_sha256": _in_sequence(list(self._input_digests.values()))}
        if len(self._argument_digests) > 1:
            metadata[ARGUMENTS] = {name: _in_sequence(each) for name, each in self._argument_digests.items()}
        return metadata

    def _call_method(self, name: str, call: Callable[[], Any], is_compiled: bool) -> Any:
        """Record the result of a method that ran the model or its modules, or all that it then yields."""
        calls_before, checkpoints_before = self._calls, self._recorder.checkpoints

        def note(result: Any, results_of: Callable[[str, object], _Layers] = self._returned) -> Any:
            is_to_come = (
                inspect.isgenerator(result) or inspect.iscoroutine(result) or inspect.isasyncgen(result)
            )
            # Code that was compiled earlier skips our hooks, so it is taken to have run the model.
            has_run = (is_compiled or self._calls > calls_before) and self._is_attached
            if has_run and result is not self._model and not is_to_come:
                self._add_result(results_of(name, result), self._recorder.checkpoints > checkpoints_before)
            return result

        def heard(part: Callable[[], Any], results_of: Callable[[str, object], _Layers]) -> Any:
            if self._in_method or self._in_trial or self.unfinished_calls:
                return part()
            self._in_method = True
            self._cached_tokens, self._last_token_axes = [], None  # Those were of an earlier call.
            try:
                with contextlib.nullcontext() if is_compiled else self._listening():
                    result = part()
            finally:
                self._in_method = False
            return note(result, results_of)

        async def awaited(part: Awaitable[Any]) -> Any:
            # Other tasks run while it waits, so a method that they call is not taken to be within it.
            with self._listening():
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
    def _listening(self) -> Iterator[None]:
        """Count the first call of any module in the block, if some are compiled and so have no hooks.

        A method may call those directly. The listeners go at that call, before compiled code can meet them.
        """
        if self._compiled_parts and self._is_attached:
            for module in self._model.modules():
                self._listeners.enter_context(hooked_entries(module, self._first_call))
        self._running_methods += 1
        try:
            yield
        finally:
            self._running_methods -= 1
            if not self._running_methods:
                self._listeners.close()

    def _first_call(self, _module: object, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._count_call()
        if not torch.compiler.is_compiling():
            self._listeners.close()
        return function(*args, **kwargs)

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

    def _hook_entries(self) -> None:
        """Make a step of each way to run the model that its hooks do not hear.

        Those are `model.forward(x)`, any call after `model.compile()`, and a call of the model inside a
        wrapper, as PEFT's `generate` makes. A step takes these off, so its compiled code never meets them.
        """
        for module in self._output_layers:
            with_call = module is not self._model or not self._has_hooks
            self._entries.enter_context(hooked_entries(module, self._call_as_step, with_call=with_call))

    def _call_as_step(
        self, module: "torch.nn.Module", function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self.unfinished_calls or not self._is_attached:
            return function(*args, **kwargs)
        uncompiled(self._begin_entry)(module, function, args, kwargs)
        output = self._call_model(args, kwargs)
        uncompiled(self._end_step)(module, args, output)
        self._entry = None
        return output

    def _begin_entry(
        self,
        module: "torch.nn.Module",
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self._entry = _Entry(function, self._output_layers[module])
        if self._hashes_inputs:
            self._if_first_call(self._note_inputs, module, args, kwargs)
        self._before_call(module, args, kwargs)
        self._begin_step(module, args, kwargs)

    def _call_model(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the model in the way that the present step does, and record its output."""
        if self._entry is None:
            return call_again(self._model, args, kwargs)
        output = self._entry.function(*args, **kwargs)
        for name in self._entry.layers:
            output = uncompiled(self._add)(name, None, args, output)
        return output

    def _if_first_call(self, hook: Callable[..., None], *args: Any) -> None:
        """Only an episode's first call is digested. Later ones may be fed the outputs under comparison."""
        if self._recorder.episode_id not in self._input_digests:
            hook(*args)

    def _note_inputs(self, module: "torch.nn.Module", args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._masks and self._masks.tensor is not None and "attention_mask" in kwargs:
            # With a static cache the call has another form of it, which depends on the kernel.
            kwargs = kwargs | {"attention_mask": self._masks.tensor}
        self._input_digests[self._recorder.episode_id] = digest(*arrays((args, kwargs)))
        for name, values in named_arguments(module, args, kwargs):
            self._argument_digests[name].append(digest(values))

    def _before_call(self, _model: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """For a subclass: the model's arguments, before any other hook has seen them."""

    def _begin_step(self, model: "torch.nn.Module", args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._in_trial:
            return
        self.unfinished_calls += 1
        self._count_call()
        self._listeners.close()
        self._entries.close()
        self._cached_tokens = cached_tokens((*args, *kwargs.values()))
        self._use_cache = kwargs.get("use_cache")
        if self._masks:
            self._token_axes = self._find_token_axes(self._masks, model.forward, args, kwargs)

    def _end_step(self, _model: object, _args: object, output: object) -> None:
        if not self._in_trial:
            self._output = _contents(output) if self._has_own_call else None
            self.unfinished_calls -= 1
            self._last_token_axes, self._token_axes = self._token_axes, None
            self._recorder.next_step()
            if not self.unfinished_calls:
                self._hook_entries()

    def _find_token_axes(
        self, masks: Masks, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> TokenAxes | None:
        call = Call(args, kwargs, list(inspect.signature(forward).parameters))
        is_padding = masks.padding(call)
        if is_padding is None:
            return None
        # A `forward` that was patched with a closure leads from the trial's copy back into this model.
        self._in_trial = True
        try:
            return find_token_axes(self._model, forward, self._modules, call, is_padding, masks.name)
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


def _contents(value: object) -> list[tuple[str, str]]:
    """A form in which two results are equal if the same would be recorded of them."""
    return [(name, digest(leaf) if is_array(leaf) else repr(leaf)) for name, leaf in named_leaves(value, "")]


def _in_sequence(digests: list[str]) -> str:
    return digests[0] if len(digests) == 1 else digest(list("".join(digests).encode()))


def _before_other_hooks(module: "torch.nn.Module", hook: Callable[..., Any]) -> Any:
    """What the user's own hooks do to a module's arguments then counts as part of that module."""
    return module.register_forward_pre_hook(hook, with_kwargs=True, prepend=True)
