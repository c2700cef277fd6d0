"""Records a training run: each parameter's gradient before every optimizer step, and its value after."""

import contextlib
import fnmatch
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from json_regress.outputs import check_new
from json_regress_checkpoints.digests import digest
from json_regress_checkpoints.format.manifest import GRAD_NORM
from json_regress_checkpoints.recorder import Recorder
from json_regress_checkpoints.torch.clipping import ClippedNorm, held_by
from json_regress_checkpoints.torch.models import describe, weights_digest
from json_regress_checkpoints.torch.recording import as_globs
from json_regress_checkpoints.torch.values import LayerNames

_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


@contextlib.contextmanager
def record_training(
    model: "torch.nn.Module",
    optimizer: "torch.optim.Optimizer",
    path: str | Path,
    *,
    parameters: str | Iterable[str] = "*",
    **metadata: Any,
) -> Iterator[Recorder]:
    """Record the layers `grad/NAME` and `weight/NAME` at each step of `optimizer` inside the block.

    The gradients are those that the optimizer gets, after accumulation and clipping. So two runs match
    however they split a batch. A step that was clipped also has `(grad norm)`, from before the clipping,
    and a buffer that training has changed is `buffer/NAME`.

    Args:
        model: Its `named_parameters()` give the names. A frozen parameter is left out.
        optimizer: A torch optimizer, or accelerate's wrapper of one.
        path: The new `.safetensors` file, which appears when the block ends well.
        parameters: Globs of the parameters to record. All of them take twice the model's size at each step.
        **metadata: Fields to add to those that are worked out here, or to replace them.

    Yields:
        The recorder, to add values of your own, such as the loss.

    Example:
        with record_training(model, optimizer, "run.safetensors"):
            for batch in batches:
                model(**batch).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
    """
    check_new(path)
    while isinstance(model, _PARALLEL) or hasattr(model, "_orig_mod"):
        model = model.module if isinstance(model, _PARALLEL) else model._orig_mod
    while isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = inner
    chosen = _choose_parameters(model, optimizer, as_globs(parameters))
    # The batches are not hashed, since a step may take them in any split. Other data shows in the gradients.
    worked_out: dict[str, Any] = describe(model) | {"input_sha256": digest(), "randomness": "training mode"}
    if "weights_sha256" not in metadata:
        worked_out["weights_sha256"] = weights_digest(model)
    with _LoopRecorder(path, **worked_out | metadata) as recorder:
        hooks = _StepHooks(model, optimizer, chosen, as_globs(parameters), recorder)
        with (
            # In a compiled step the hooks would be compiled too, and use up its allowance of recompilations.
            optimizer.register_step_pre_hook(torch.compiler.disable(hooks.before)),
            optimizer.register_step_post_hook(torch.compiler.disable(hooks.after)),
            hooks.clipped.attached(),
        ):
            yield recorder
        if hooks.unfinished_steps:
            raise RuntimeError(f"a step of the optimizer did not finish, so {path} is not written")
        if not hooks.steps:
            raise RuntimeError(f"the optimizer took no step, so {path} is not written")


def _choose_parameters(
    model: "torch.nn.Module", optimizer: "torch.optim.Optimizer", globs: list[str]
) -> "dict[str, torch.nn.Parameter]":
    named = {name.replace("_orig_mod.", ""): parameter for name, parameter in model.named_parameters()}
    if foreign := held_by(optimizer) - set(map(id, named.values())):
        raise ValueError(
            f"{len(foreign)} of the optimizer's parameters are not the model's, and would go unrecorded: "
            "pass a module that holds them all, such as a torch.nn.ModuleDict"
        )
    for glob in globs:
        if not any(fnmatch.fnmatchcase(name, glob) for name in named):
            raise ValueError(f"no parameter matches {glob!r}; the names begin {', '.join(list(named)[:6])}")
    return {name: named[name] for name in named if any(fnmatch.fnmatchcase(name, glob) for glob in globs)}


class _LoopRecorder(Recorder):
    """Names a layer's second value in a step `name#2`.

    A loop may come round several times in one step, as it accumulates or when a `GradScaler` skips a batch.
    """

    _named_step: tuple[str, int] | None = None
    _names: LayerNames

    def add(self, layer: str, values: object, **padding: Any) -> Any:
        if self._named_step != (self.episode_id, self.step):
            self._named_step, self._names = (self.episode_id, self.step), LayerNames()
        return super().add(self._names.next_call(layer), values, **padding)


class _StepHooks:
    def __init__(
        self,
        model: "torch.nn.Module",
        optimizer: "torch.optim.Optimizer",
        parameters: "dict[str, torch.nn.Parameter]",
        globs: list[str],
        recorder: Recorder,
    ) -> None:
        self.steps = 0
        self.unfinished_steps = 0
        """More than one while an optimizer's `step` calls that of its base class."""
        self._parameters = parameters
        self._recorder = recorder
        self._model = model
        self._optimizer = optimizer
        self._globs = globs
        self._first_buffers = {name: digest(buffer) for name, buffer in self._buffers()}
        self.clipped = ClippedNorm(model.parameters(), optimizer)

    def before(self, optimizer: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.unfinished_steps += 1
        if self.unfinished_steps > 1:
            return None
        # With a closure, as for L-BFGS and in Lightning, the gradients are made inside the step.
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._recording(kwargs["closure"], optimizer)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._recording(args[1], optimizer), *args[2:]), kwargs
        self._add_gradients(optimizer)
        return None

    def after(self, *_: object) -> None:
        self.unfinished_steps -= 1
        if self.unfinished_steps:
            return
        self.clipped.take()  # A closure may have run backward again.
        for name, parameter in self._parameters.items():
            if parameter.requires_grad or parameter.grad is not None:
                self._recorder.add(f"weight/{name}", parameter)
        for name, buffer in self._buffers():
            if digest(buffer) != self._first_buffers.get(name):
                self._recorder.add(f"buffer/{name}", buffer)
        self._recorder.next_step()
        self.steps += 1

    def _buffers(self) -> "Iterator[tuple[str, torch.Tensor]]":
        """Those that are saved with the model, such as the statistics of a batch norm."""
        for name, buffer in self._model.named_buffers():
            module, _, own_name = name.rpartition(".")
            is_saved = own_name not in self._model.get_submodule(module)._non_persistent_buffers_set
            name = name.replace("_orig_mod.", "")
            if is_saved and any(fnmatch.fnmatchcase(name, glob) for glob in self._globs):
                yield name, buffer

    def _recording(self, closure: Callable[[], Any], optimizer: object) -> Callable[[], Any]:
        """The closure, with the gradients recorded after its first call."""
        is_first = True

        def call() -> Any:
            nonlocal is_first
            loss = closure()
            if is_first:
                self._add_gradients(optimizer)
                is_first = False
            return loss

        return call

    def _add_gradients(self, optimizer: object) -> None:
        # A `GradScaler` leaves it to a fused optimizer to take the loss's scale out of the gradients.
        scale = getattr(optimizer, "grad_scale", None)
        norm = self.clipped.take()
        held = held_by(self._optimizer)  # The other gradients are another optimizer's, or are left over.
        for name, parameter in self._parameters.items():
            if parameter.grad is not None and id(parameter) in held:
                self._recorder.add(
                    f"grad/{name}", parameter.grad if scale is None else parameter.grad / scale
                )
        if norm is not None:
            self._recorder.add(GRAD_NORM, norm if scale is None else norm / scale.cpu())
