"""The hooks of a reference that follows a port. See `json_regress_checkpoints.following` for the idea.

Each call of the model runs up to four times, from the same state and the same arguments:

    1. following the port                            the expected value of each layer
    2. following the port, in the yardstick's dtype  the limit of each layer
    3. following nothing                             the expected output, end to end
    4. following nothing, in the yardstick's dtype   its limit

The last two catch what following hides: errors that are each within their limit, and add up.
Runs 2 and 4 can only widen a limit, so they are left out if every checkpoint has passed already.

A module's input is followed as well as its output. In `o_proj(softmax(q @ k * scale) @ v)` a wrong scale
shows in the input of `o_proj`, and so is put down to the attention module that computed that input.
"""

import contextlib
import glob
from typing import Any, NamedTuple

import torch

from json_regress_checkpoints.following.follower import Follower
from json_regress_checkpoints.following.limits import yardstick_dtype
from json_regress_checkpoints.format.manifest import END_TO_END, FLOAT32_BUFFERS, IDENTITIES, INPUT, OUTPUT
from json_regress_checkpoints.format.reading import Recording
from json_regress_checkpoints.recorder import Recorder
from json_regress_checkpoints.torch.caches import cached_tensors
from json_regress_checkpoints.torch.capture import Capture, Options
from json_regress_checkpoints.torch.models import compute_dtype
from json_regress_checkpoints.torch.state import State, cast, copied, eager, undisturbed, unfused_attention
from json_regress_checkpoints.torch.values import (
    as_arrays,
    is_plain_tensor,
    named_leaves,
    tensor_like,
    with_tensors_replaced,
)


class _Running(NamedTuple):
    """A module whose call has begun."""

    name: str
    given: "torch.Tensor | None" = None
    """The input that its caller passed, if it got the port's instead."""
    stand_in: "torch.Tensor | None" = None
    version: int = 0


class FollowingCapture(Capture):
    """Records each module's own output, and hands on the port's."""

    def __init__(
        self, model: "torch.nn.Module", recorder: Recorder, options: Options, follower: Follower
    ) -> None:
        skip = [*options.skip, *map(glob.escape, _fused_away(model, follower.port))]
        super().__init__(model, recorder, options._replace(module_inputs=True, skip=skip))
        self._follower = follower
        self._running: list[_Running] = []
        self._is_rerun = False
        self._start: tuple[State, Any]

    def _before_call(self, _model: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not (self._is_rerun or self._is_paused):
            self._start = State(self._model), copied((args, kwargs))
            self._running = []

    def _begin_step(self, model: "torch.nn.Module", args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._is_rerun:
            super()._begin_step(model, args, kwargs)

    def _end_step(self, model: object, args: object, output: object) -> None:
        if self._is_rerun or self._is_paused:
            return
        self._is_rerun = True
        try:
            with undisturbed(self._model), eager():
                self._rerun()
        finally:
            self._is_rerun = False
        super()._end_step(model, args, output)

    def _rerun(self) -> None:
        """Runs 2 to 4 of the call that has just ended."""
        model, recorder = self._model, self._recorder
        state, arguments = self._start
        place = recorder.episode_id, recorder.step
        own_dtype = compute_dtype(model, arguments)
        dtype = getattr(torch, yardstick_dtype(str(own_dtype).removeprefix("torch."), self._follower.dtype))

        if OUTPUT in self._modules:
            state.restore()
            self._run_freely(copied(arguments))
        for_layers = self._follower.needs_yardstick(*place, end_to_end=False)
        for_output = self._follower.needs_yardstick(*place, end_to_end=True)
        if not (for_layers or for_output):
            return
        with recorder.yardstick():
            recorder.episode_id, recorder.step = place
            state.restore()
            with cast(model, dtype, self._kept_buffers(dtype)), self._attention_like_the_ports(dtype):
                cast_state = State(model)
                try:
                    if for_layers:
                        self._forget_step()
                        args, kwargs = copied(arguments, {own_dtype: dtype})
                        self._call_model(args, kwargs)
                    if for_output:
                        cast_state.restore()
                        self._run_freely(copied(arguments, {own_dtype: dtype}))
                except RuntimeError as error:
                    cause = f"the limits come from running the reference in {dtype}, and that failed"
                    raise RuntimeError(f"{cause}: {error}") from error

    def _run_freely(self, arguments: Any) -> None:
        args, kwargs = arguments
        self._is_paused = True
        try:
            output = self._call_model(args, kwargs)
        finally:
            self._is_paused = False
        for layer, leaf in named_leaves(output, END_TO_END):
            as_output = layer.replace(END_TO_END, OUTPUT, 1)
            if not isinstance(leaf, torch.Tensor) or not self._follower.is_paired((*self._step, as_output)):
                continue
            # Whole numbers, such as an argmax, may rightly differ between two free runs. They were judged
            # as the output already, unless the port has others end to end.
            if leaf.is_floating_point() or self._follower.has_end_to_end((*self._step, layer)):
                self._recorder.add_with_padding(layer, leaf, self._padding(as_output, leaf))
        if self._results.in_method:
            return  # The cache is then the method's own, and the port has not recorded it.
        # A port could return the right logits and a wrong cache, which only its next call would show.
        cache = {(*self._step, layer): tensor for layer, tensor in cached_tensors(output)}
        if any(self._cached_tokens):  # A port that `record` recorded has only the call's own tokens.
            new = {(*self._step, layer): part for layer, part in cached_tensors(output, self._cached_tokens)}
            cache = new if any(map(self._follower.has_end_to_end, new.keys() - cache.keys())) else cache
        self._follower.find_cache(list(cache), is_asked_for=bool(self._use_cache) or any(self._cached_tokens))
        for place, tensor in cache.items():
            for layer, values in as_arrays(place[2], tensor, self._skip):
                self._recorder.add_with_padding(layer, values, self._padding(layer, values))

    def _attention_like_the_ports(self, dtype: "torch.dtype") -> contextlib.AbstractContextManager[None]:
        """A fused kernel keeps the scores in float32. Honest plain code in 16 bits errs far more."""
        backend = str(self._follower.port.metadata["backend"])
        if dtype.itemsize > 2 or any(kernel in backend for kernel in ("sdpa", "flash", "flex")):
            return contextlib.nullcontext()
        return unfused_attention()

    def _kept_buffers(self, dtype: "torch.dtype") -> frozenset[str]:
        """A 16-bit port may keep buffers in float32, such as rotary frequencies. Its yardstick then does."""
        kept = self._follower.port.metadata.get(FLOAT32_BUFFERS)
        if dtype.itemsize > 2 or not isinstance(kept, list):
            return frozenset()
        return frozenset(name for name, _ in self._model.named_buffers() if name.rpartition(".")[2] in kept)

    def _add_input(
        self, name: str, entered: "torch.nn.Module", args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self._is_paused:
            return None
        caller = self._running[-1].name if self._running else OUTPUT
        self._running.append(_Running(name))
        if (own := self._input_of(name, args, kwargs)) is None:
            return None
        layer, given = own
        self._add_epsilon(layer, entered)
        found, origin = self._follower.find((*self._step, layer), given), self._origin(given)
        # An input of another shape is the port's own affair, as long as the module's output agrees.
        if found is None or found.tensor.shape != given.shape:
            return None
        if origin and origin.checkpoint in found.indices:  # It is the port's value already.
            return None
        # A module that the port never ran answers for its own output. All else is the caller's doing.
        module = origin.module if origin and origin.checkpoint is None else caller
        followed = self._recorder.add_with_padding(layer, given, self._padding(layer, given), module)
        if followed is None:
            return None
        with torch.inference_mode(False):  # So that it counts its in-place changes.
            stand_in = tensor_like(given.detach(), followed.values)
        self._note_origin(stand_in, module, followed.checkpoint)
        self._running[-1] = _Running(name, given, stand_in, stand_in._version)
        args = tuple(stand_in if value is given else value for value in args)
        return args, {key: stand_in if value is given else value for key, value in kwargs.items()}

    def _add_output(self, name: str, _module: object, _args: object, output: object) -> Any:
        if self._is_paused:
            return output
        replacements = {}
        for layer, values in self._outputs_of(name, output):
            followed = self._recorder.add_with_padding(layer, values, self._padding(layer, values))
            if followed is None:
                self._note_origin(values, name, None)
            elif is_plain_tensor(values):
                replacements[id(values)] = tensor_like(values, followed.values)
                self._note_origin(replacements[id(values)], name, followed.checkpoint)
        if name != OUTPUT:
            self._leave(name)
        return with_tensors_replaced(output, replacements) if replacements else output

    def _leave(self, name: str) -> None:
        """A module that changed its input in place must seem to have changed the tensor of its caller."""
        while self._running:
            running = self._running.pop()  # More than one, if a module raised and its caller went on.
            if running.name == name:
                _, given, stand_in, version = running
                if given is not None and stand_in is not None and stand_in._version != version:
                    given.copy_(stand_in)
                return


def _fused_away(reference: "torch.nn.Module", port: Recording) -> set[str]:
    """The layers that lie within a fused module of the port, where it has no value of the reference's.

    Fusing `conv`, `norm` and `relu` leaves all the work in `conv`, and an `nn.Identity` for each of the
    others. Only what leaves the last one is the same on both sides, so the three are judged as `relu`.
    """
    stated = port.metadata.get(IDENTITIES)
    emptied = {
        name
        for name, module in reference.named_modules()
        if isinstance(stated, list) and name in stated and _is_one_operation(module)
    }
    layers = set()
    for position in port.positions:
        fed = [layer for layer in position.feeds if layer.removesuffix(INPUT).partition("#")[0] in emptied]
        if fed:
            layers.update([position.layer, *fed])
    return layers


def _is_one_operation(module: "torch.nn.Module") -> bool:
    does_nothing = isinstance(module, torch.nn.Identity | torch.nn.modules.dropout._DropoutNd)
    return not does_nothing and not any(True for _ in module.children())
