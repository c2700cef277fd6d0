"""Notes the norm of the gradients before they are clipped, since clipping hides a wrong scale of the loss.

The norm that backward leaves is too early: a `GradScaler` has yet to take out its scale, and a loop may yet
divide by its number of batches. But no code can clip gradients without looking at their values. So the norm
is taken at the first look, and is recorded if the gradients change after that:

    the loop                    the gradients' norm
    loss.backward()             4096
    scaler.unscale_(optimizer)  8       linear, so a wrong scale would still show
    grad /= 4                   2       linear
    norm = grad.norm()          2       the first look
    grad *= 1 / norm            1       a change after the look, so `grad_norm` is 2

To hear of these calls, each gradient has the class `_Watched` from the end of backward until the step. Its
memory and its values stay as they are, and the model's own code never meets that class.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

_DIVISIONS = {"div", "divide", "true_divide", "truediv", "itruediv", "idiv"}
_UNSCALE = "amp_foreach_non_finite_check_and_unscale"
_HANDLES = {"get", "set", "detach"}
_LINEAR = {
    *(*_HANDLES, "clone", "contiguous", "to", "cpu", "float", "coalesce", "values", "copy", "zero"),
    *("view", "view_as", "reshape", "flatten", "cat", "split", "getitem"),
    *("flatten_dense_tensors", "unflatten_dense_tensors", "all_reduce"),
    *("add", "iadd", "mul", "imul", "rmul", *_DIVISIONS, _UNSCALE),
}
"""Calls that only move, add or scale gradients. One that is missing here counts as a look, which is safe."""
_ABOUT_FORM = {"size", "dim", "numel", "is_floating_point", "is_complex", "isfinite", "isnan", "isinf"}
"""Calls that learn nothing of a gradient's scale."""

_watchers = WeakIdKeyDictionary()
"""The `ClippedNorm`s of each gradient, and of what linear calls have made from it."""


class ClippedNorm:
    """Watches the gradients of some parameters, from each backward pass until `take`."""

    def __init__(self, parameters: "Iterable[torch.Tensor]") -> None:
        self._parameters = [each for each in parameters if each.is_floating_point() or each.is_complex()]
        self._returned: dict[int, weakref.ref[torch.Tensor]] = {}
        """By the id of its parameter, a gradient that `torch.autograd.grad` returned and did not store."""
        self._at_look: torch.Tensor | None = None
        """The norm of each gradient when the loop first looked."""
        self._is_outdated = False
        """Whether the gradients were divided after that look, and nothing else has been done to them."""
        self._is_clipped = False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Keep the hooks on the parameters for the length of the block."""
        with contextlib.ExitStack() as hooks:
            hooks.callback(self.take)
            for parameter in self._parameters:
                is_trained = parameter.requires_grad
                parameter.requires_grad_()  # A frozen one takes no hook, and may be thawed later.
                hooks.enter_context(parameter.register_hook(functools.partial(self._computed, parameter)))
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(self._forget_look))
                parameter.requires_grad_(is_trained)
            yield

    def take(self) -> "torch.Tensor | None":
        """The norm from before the clipping, if there was any. The gradients are plain tensors again."""
        for tensor, watchers in list(_watchers.items()):
            watchers.discard(self)
            if not watchers:
                tensor.__class__ = torch.Tensor
                del _watchers[tensor]
        norms = self._at_look if self._has_changed() else None
        self._forget_look()
        self._returned.clear()
        return None if norms is None else torch.linalg.vector_norm(norms).float().reshape(1)

    def before_call(self, name: str, operands: list[object]) -> None:
        """A watched tensor is about to be among the operands of a function of this name."""
        if self._at_look is None:
            if name not in _LINEAR:
                self._at_look = self._norms()
        elif name == _UNSCALE or (name in _DIVISIONS and _is_count(operands[-1])):
            # Neither divisor is made from what the loop saw. The norm that counts is the one after this.
            self._is_outdated = self._is_outdated or not self._has_changed()
        elif self._is_outdated and name not in _HANDLES:
            self._at_look, self._is_outdated = self._norms(), False

    def _computed(self, parameter: "torch.Tensor", gradient: "torch.Tensor | None") -> None:
        if gradient is None:
            return
        returned = self._returned[id(parameter)] = weakref.ref(gradient)
        # Until backward ends, `DistributedDataParallel` may still put another tensor in the gradient's place.
        engine = torch.autograd.Variable._execution_engine
        engine.queue_callback(lambda: _watch([parameter.grad, returned()], {self}))

    def _forget_look(self, *_: object) -> None:
        self._at_look, self._is_outdated, self._is_clipped = None, False, False

    def _has_changed(self) -> bool:
        if self._at_look is not None and not (self._is_clipped or self._is_outdated):
            self._is_clipped = not torch.equal(self._at_look.nan_to_num(), self._norms().nan_to_num())
        return self._is_clipped

    def _norms(self) -> "torch.Tensor":
        gradients = [each for each in map(self._gradient, self._parameters) if each is not None]
        with _unwatched(gradients), torch.no_grad():
            dense = (each.coalesce().values() if each.is_sparse else each for each in gradients)
            norms = [torch.linalg.vector_norm(each) for each in dense]
        return torch.stack([norm.cpu() for norm in norms]) if norms else torch.zeros(0)

    def _gradient(self, parameter: "torch.Tensor") -> "torch.Tensor | None":
        returned = self._returned.get(id(parameter))
        return returned() if parameter.grad is None and returned else parameter.grad


class _Watched(torch.Tensor):  # type: ignore[misc]
    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "").strip("_").removeprefix("foreach_")
        operands = list(_flattened([args, list((kwargs or {}).values())]))
        with _unwatched(operands) as watched:
            watchers = {watcher for tensor in watched for watcher in _watchers.get(tensor, ())}
            if name not in _ABOUT_FORM:
                for watcher in watchers:
                    watcher.before_call(name, operands)
            result = function(*args, **(kwargs or {}))
        if name in _LINEAR:
            _watch(_flattened(result), watchers)
        return result


def _watch(values: Iterable[object], watchers: set[ClippedNorm]) -> None:
    for value in values:
        if watchers and type(value) in (torch.Tensor, _Watched):
            value.__class__ = _Watched
            _watchers.setdefault(value, set()).update(watchers)


@contextlib.contextmanager
def _unwatched(values: Iterable[object]) -> Iterator[list[Any]]:
    """A block in which the watched ones among some values are plain tensors. It yields those."""
    watched: list[Any] = [value for value in values if type(value) is _Watched]
    for tensor in watched:
        tensor.__class__ = torch.Tensor
    try:
        yield watched
    finally:
        for tensor in watched:
            tensor.__class__ = _Watched


def _flattened(value: object) -> Iterator[object]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _flattened(item)
    else:
        yield value


def _is_count(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return not (value.is_floating_point() or value.is_complex())
    return isinstance(value, int)
