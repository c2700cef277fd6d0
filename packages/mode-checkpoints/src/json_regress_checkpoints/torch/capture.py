"""The hooks that pass each module's output to a recorder, and that make each call of the model a step.

For a model whose `predict` calls it once, and which has one module `fc`:

    the user's code      hook           recorded, in step 0
    model.predict(x)
      model(x)           _begin_step
        fc(x)            _add_input     fc:(input), with `module_inputs`
        fc returns       _add_output    fc
      model returns      _add_output    (output)
                         _end_step
    predict returns      add_result     (output):predict

Torch's hooks miss two things. For a call such as `model.forward(x)`, see `Capture._hook_entries`, and for
the results of methods, `results`.
"""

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
from json_regress_checkpoints.format.padding import Padding
from json_regress_checkpoints.recorder import Recorder
from json_regress_checkpoints.torch.caches import cached_tensors, cached_tokens, owes_cache
from json_regress_checkpoints.torch.masks import Masks
from json_regress_checkpoints.torch.methods import call_again, generated, hooked_entries
from json_regress_checkpoints.torch.models import (
    compiled_parts,
    epsilon_of,
    is_compiled_in_place,
    names_around,
    wrapped_models,
)
from json_regress_checkpoints.torch.results import MethodResults
from json_regress_checkpoints.torch.state import uncompiled
from json_regress_checkpoints.torch.token_axes import TokenAxes, find_token_axes
from json_regress_checkpoints.torch.trials import Call, TrialFailed
from json_regress_checkpoints.torch.values import (
    LayerNames,
    arrays,
    as_arrays,
    first_floating,
    named_arguments,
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


class InputDigests:
    """The digests of the arguments of each episode's first call, for the metadata."""

    def __init__(self, masks: Masks | None) -> None:
        self.by_episode: dict[str, str] = {}
        self._by_argument: dict[str, list[str]] = collections.defaultdict(list)
        self._mask = masks.tensor if masks else None

    def add(
        self, episode: str, module: "torch.nn.Module", args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if self._mask is not None and "attention_mask" in kwargs:
            # With a static cache the call has another form of it, which depends on the kernel.
            kwargs = kwargs | {"attention_mask": self._mask}
        self.by_episode[episode] = digest(*arrays((args, kwargs)))
        for name, values in named_arguments(module, args, kwargs):
            self._by_argument[name].append(digest(values))

    def metadata(self) -> dict[str, object]:
        metadata: dict[str, object] = {"input_sha256": self._in_sequence(list(self.by_episode.values()))}
        if len(self._by_argument) > 1:
            metadata[ARGUMENTS] = {name: self._in_sequence(each) for name, each in self._by_argument.items()}
        return metadata

    @staticmethod
    def _in_sequence(digests: list[str]) -> str:
        """One digest for several. Unlike in `digest`, their order counts."""
        return digests[0] if len(digests) == 1 else digest(list("".join(digests).encode()))


class Capture:
    """Hooks on one model, which leave its own values alone.

    With `module_inputs` they also record each module's first floating argument.
    """

    def __init__(self, model: "torch.nn.Module", recorder: Recorder, options: Options) -> None:
        self.unfinished_calls = 0
        self.recorded_modules: set[str] = set()
        """The names of the modules that have returned something to record."""
        self.has_recorded_output = False
        self._model = model
        self._recorder = recorder
        self._modules = options.modules
        self._skip = options.skip
        self._masks = options.masks
        self._module_inputs = options.module_inputs
        self._compiled_parts = compiled_parts(model)
        self._results = MethodResults(self, model, recorder, bool(self._compiled_parts))
        self._inputs: InputDigests | None = None
        self._output_layers = {
            inner: [name for name in names_around(model, inner) if name in options.modules]
            for inner in (model, *wrapped_models(model))
        }
        """What an inner model returns counts as the output of each wrapper that its call passed by."""
        self._has_hooks = not is_compiled_in_place(model)
        """Whether the model itself can take hooks."""
        self._entries = contextlib.ExitStack()
        """Takes off what `_hook_entries` put on."""
        self._is_attached = False
        self._is_paused = False
        """Whether the model is running for the recorder's own ends, so that the hooks must do nothing."""

        # The rest is about the present call of the model.
        self._entry: _Entry | None = None
        """How it began, unless that was with the model's hooks."""
        self._token_axes: TokenAxes | None = None
        self._last_token_axes: TokenAxes | None = None
        """Those of the call that has ended, for a cache that a method goes on to return."""
        self._use_cache: object = None
        self._cached_tokens: list[int] = []
        self._step = (recorder.episode_id, recorder.step)
        self._forget_step()

    @property
    def is_busy(self) -> bool:
        """Whether the model is running, so that a method which is called now is only a part of it."""
        return self._is_paused or self.unfinished_calls > 0

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a model cannot be copied or pickled while it is recorded, since its hooks would be: "
            "copy it first, or save its state_dict()"
        )

    @contextlib.contextmanager
    def attached(self, inputs: InputDigests | None) -> Iterator[None]:
        """Keep the hooks on the model for the length of the block. `inputs` gets the calls' arguments."""
        model, self._inputs = self._model, inputs
        add_input, add_output = uncompiled(self._add_input), uncompiled(self._add_output)
        hookable = set(model.modules()) - self._compiled_parts
        if not self._has_hooks:
            hookable.remove(model)
        with contextlib.ExitStack() as hooks:
            if inputs is not None:
                # On every module, since `generate` and `encode` may start with any of them.
                note = functools.partial(self._if_first_call, uncompiled(inputs.add))
                for module in hookable:
                    hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
            if self._has_hooks:
                begin = uncompiled(self._begin_step)
                hooks.enter_context(model.register_forward_pre_hook(begin, with_kwargs=True))
                hooks.enter_context(_before_other_hooks(model, uncompiled(self._before_call)))
            for name, module in self._modules.items():
                if self._module_inputs and name != OUTPUT:
                    before = functools.partial(self._hook, add_input, name)
                    hooks.enter_context(_before_other_hooks(module, before))
                if self._has_hooks or name != OUTPUT:
                    after = functools.partial(self._hook, add_output, name)
                    hooks.enter_context(module.register_forward_hook(after))
            if self._has_hooks:
                hooks.enter_context(model.register_forward_hook(uncompiled(self._end_step)))
            if OUTPUT in self._modules:
                hooks.enter_context(self._results.attached(hookable.difference(self._modules.values())))
            hooks.enter_context(self._entries)
            self._hook_entries()
            self._is_attached = True
            try:
                yield
            finally:
                self._is_attached = False  # The caller may have kept the hooked `forward`.

    def _hook(self, hook: Callable[..., Any], *args: Any) -> Any:
        """Through this method a copy of any hooked module reaches `__reduce__`, and is refused."""
        return hook(*args)

    def begin_method(self) -> None:
        """Forget the cache and the padding of an earlier call, which say nothing of this method's result."""
        self._cached_tokens, self._last_token_axes = [], None

    def add_result(self, method: str, result: object, *, has_own_step: bool, is_item: bool = False) -> None:
        """Record what a method returned, or with `is_item`, what it yielded or came to when awaited.

        If the method `has_own_step`, the result goes into the last step that it recorded.
        """
        if method == "__call__":
            layers = self._outputs_of(f"{OUTPUT}:__call__", result)
        elif method == "generate" and not is_item:
            layers = self._generated(result)
        else:
            layers = self._returned(method, result)
        recorder = self._recorder
        now = recorder.episode_id, recorder.step
        if has_own_step:
            recorder.episode_id, recorder.step = recorder.last_step
        for layer, values in layers:
            self.recorded_modules.add(OUTPUT)
            axes = self._last_token_axes if layer.startswith(f"{END_TO_END}:cache:") else None
            recorder.add_with_padding(layer, values, axes.padding(layer, np.shape(values)) if axes else None)
        recorder.episode_id, recorder.step = now

    def _generated(self, result: object) -> _Layers:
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
        """Make a step of each way to run the model that its hooks miss.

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
        if self._inputs is not None:
            self._if_first_call(self._inputs.add, module, args, kwargs)
        self._before_call(module, args, kwargs)
        self._begin_step(module, args, kwargs)

    def _call_model(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the model in the way that the present step does, and record its output."""
        if self._entry is None:
            return call_again(self._model, args, kwargs)
        output = self._entry.function(*args, **kwargs)
        for name in self._entry.layers:
            output = uncompiled(self._add_output)(name, None, args, output)
        return output

    def _if_first_call(self, hook: Callable[..., None], *args: Any) -> None:
        """Only an episode's first call is digested. Later ones may be fed the outputs under comparison."""
        episode = self._recorder.episode_id
        if self._inputs is not None and episode not in self._inputs.by_episode:
            hook(episode, *args)

    def _before_call(self, _model: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """For a subclass: the model's arguments, before any other hook has seen them."""

    def _begin_step(self, model: "torch.nn.Module", args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._is_paused:
            return
        self.unfinished_calls += 1
        self._results.begin_step()
        self._entries.close()
        self._cached_tokens = cached_tokens((*args, *kwargs.values()))
        self._use_cache = kwargs.get("use_cache")
        if self._masks:
            self._token_axes = self._find_token_axes(self._masks, model.forward, args, kwargs)

    def _end_step(self, _model: object, _args: object, output: object) -> None:
        if not self._is_paused:
            self._results.end_step(output)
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
        self._is_paused = True
        try:
            return find_token_axes(self._model, forward, self._modules, call, is_padding, masks.name)
        except TrialFailed as failure:
            warnings.warn(f"padding will be compared too, as no token axis is known: {failure}", stacklevel=2)
            return None
        finally:
            self._is_paused = False

    def _forget_step(self) -> None:
        self._names, self._input_names = LayerNames(), LayerNames()
        self._origins = WeakIdKeyDictionary()

    def _notice_new_step(self) -> None:
        if self._step != (step := (self._recorder.episode_id, self._recorder.step)):
            self._step = step
            self._forget_step()

    def _add_input(
        self, name: str, module: "torch.nn.Module", args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self._is_paused or (found := self._input_of(name, args, kwargs)) is None:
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

    def _add_output(self, name: str, _module: object, _args: object, output: object) -> Any:
        """Write the values now, before an in-place operation can change them."""
        if not self._is_paused:
            for layer, values in self._outputs_of(name, output):
                self._record(name, layer, values)
            # Within a method, its next step shows a fault in the cache.
            if name == OUTPUT and not self._results.in_method:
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
        self._results.count_call()
        # What is no array may be passed over only if a fault in it would show in the model's own output.
        output_follows = name != OUTPUT and OUTPUT in self._modules and self.unfinished_calls > 0
        for layer, leaf in self._names.of(name, output):
            if is_array(leaf) or not output_follows:
                self.recorded_modules.add(name)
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


def _before_other_hooks(module: "torch.nn.Module", hook: Callable[..., Any]) -> Any:
    """What the user's own hooks do to a module's arguments then counts as part of that module."""
    return module.register_forward_pre_hook(hook, with_kwargs=True, prepend=True)
