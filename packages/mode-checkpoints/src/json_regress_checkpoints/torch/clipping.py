"""Notes the norm of the gradients before they are clipped, since clipping hides a wrong scale of the loss.

The norm that backward leaves is too early: a `GradScaler` has yet to take out its scale, and a loop may yet
divide by its number of batches. But no code can clip gradients without reading their values. So the norm is
taken at the first read, and is recorded if the gradients change after that:

    the loop                    the gradients' norm
    loss.backward()             4096
    scaler.unscale_(optimizer)  8       linear, so a wrong scale would still show
    grad /= 4                   2       linear
    norm = grad.norm()          2       the first read
    grad *= 1 / norm            1       a change after the read, so `(grad norm)` is 2

To intercept these calls, each gradient has the class `_Watched` from the end of backward until the step. Its
memory and its values stay as they are, and the model's own code never meets that class. Two cases need more:

- A loop logs the norm, and only then unscales or divides by a count. That is no clipping, so the read is
  outdated, and the norm is taken again at the next call.
- Compiled code, and code that works on a buffer of which the gradients are views, makes no call that can be
  intercepted. So the norm is also taken after backward and after unscaling. It is recorded if the gradients
  have changed by the step, though no call was seen to compute with them.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils._foreach_utils import _foreach_supported_types
from torch.utils.weak import WeakIdKeyDictionary

# Torch's functions, by their names without `foreach_` and without underscores at the ends.
_UNSCALE = "amp_foreach_non_finite_check_and_unscale"
_DIVISIONS = {"div", "divide", "true_divide", "truediv", "itruediv", "idiv"}
_ARITHMETIC = {"add", "iadd", "mul", "imul", "rmul", "zero", "all_reduce", _UNSCALE} | _DIVISIONS
_COPIES = {"clone", "contiguous", "to", "cpu", "float", "coalesce", "values", "copy"}
_RESHAPES = {"view", "view_as", "reshape", "flatten", "cat", "split", "getitem"}
_BUCKETS = {"flatten_dense_tensors", "unflatten_dense_tensors"}
_ACCESSORS = {"get", "set", "detach"}
"""These only hand out the same values, as `grad.data` does."""
_LINEAR = _ARITHMETIC | _COPIES | _RESHAPES | _BUCKETS | _ACCESSORS
"""Calls that only move, add or scale gradients. One that is missing here counts as a read, which is safe."""
_SCALE_BLIND = {"size", "dim", "numel", "is_floating_point", "is_complex", "isfinite", "isnan", "isinf"}
"""Calls that learn nothing of a gradient's scale, and so are no read."""

_Norms = dict[int, "torch.Tensor"]
"""The norm of each gradient, by the id of its parameter."""

_watchers = WeakIdKeyDictionary()
"""The `ClippedNorm`s of each gradient, and of what linear calls have made from it."""


class ClippedNorm:
    """Watches the gradients of some parameters, from each backward pass until `take`.

    The norm is of those that the optimizer holds, which may become more as it runs.
    """

    def __init__(self, parameters: "Iterable[torch.Tensor]", optimizer: "torch.optim.Optimizer") -> None:
        self._optimizer = optimizer
        self._parameters = [each for each in parameters if each.is_floating_point() or each.is_complex()]
        self._returned: dict[int, weakref.ref[torch.Tensor]] = {}
        """By the id of its parameter, a gradient that `torch.autograd.grad` returned and did not store."""
        self._has_new_gradients = False
        """Whether a backward pass is under way whose norms are yet to be taken."""
        self._after_backward: _Norms | None = None
        """The norms that backward or unscaling left, until a call is seen that may change them."""
        self._at_read: _Norms | None = None
        """The norms when the loop first read the gradients."""
        self._is_read_outdated = False
        """Whether the gradients were divided after that read, and nothing else has been done to them."""
        self._is_clipped = False
        """Whether they are known to have changed after that read. No later division outdates it then."""

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """Keep the hooks on the parameters for the length of the block."""
        with contextlib.ExitStack() as hooks:
            hooks.callback(self.take)
            for parameter in self._parameters:
                is_trained = parameter.requires_grad
                parameter.requires_grad_()  # A frozen one takes no hook, and may be thawed later.
                hooks.enter_context(parameter.register_hook(functools.partial(self._on_computed, parameter)))
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(self._on_accumulated))
                parameter.requires_grad_(is_trained)
            yield

    def take(self) -> "torch.Tensor | None":
        """The norm from before the clipping, if there was any. The gradients are plain tensors again."""
        for tensor, watchers in list(_watchers.items()):
            watchers.discard(self)
            if not watchers:
                tensor.__class__ = torch.Tensor
                del _watchers[tensor]
        norms = self._at_read if self._has_changed_since_read() else self._if_changed(self._after_backward)
        self._reset()
        self._returned.clear()
        if norms is None:
            return None
        return torch.linalg.vector_norm(torch.stack(list(norms.values()))).float().reshape(1)

    def before_call(self, name: str, operands: list[object]) -> None:
        """A watched tensor is about to be among the operands of a function of this name."""
        if name in _LINEAR and name not in _ACCESSORS:
            self._after_backward = None
        if self._at_read is None:
            if name not in _LINEAR:
                self._at_read = self._norms()
        elif name == _UNSCALE or (name in _DIVISIONS and _is_count(operands[-1])):
            # Neither divisor is made from what the loop read. The norm that counts is the one after this.
            if not self._has_changed_since_read():
                self._is_read_outdated = True
        elif self._is_read_outdated and name not in _ACCESSORS:
            self._at_read, self._is_read_outdated = self._norms(), False

    def after_call(self, name: str) -> None:
        if name == _UNSCALE:
            self._after_backward = self._norms()

    def _on_computed(self, parameter: "torch.Tensor", gradient: "torch.Tensor | None") -> None:
        """Backward has a parameter's gradient. If `torch.autograd.grad` asked for it, it is not stored."""
        if torch.compiler.is_compiling() or gradient is None:  # Compiled autograd takes no callbacks.
            return
        returned = self._returned[id(parameter)] = weakref.ref(gradient)
        _when_backward_ends(lambda: _watch([parameter.grad, returned()], {self}))
        if parameter.grad is None:  # Otherwise `torch.autograd.grad` leaves the older gradient in place.
            self._has_new_gradients = True
            _when_backward_ends(self._on_backward_end)

    def _on_accumulated(self, _parameter: object) -> None:
        """Backward has added to a parameter's `grad`, so whatever the loop read before is void."""
        if torch.compiler.is_compiling():
            return
        self._reset()
        self._has_new_gradients = True
        _when_backward_ends(self._on_backward_end)

    def _on_backward_end(self) -> None:
        # Reentrant checkpointing runs a backward pass within another, which may yet change the gradients.
        if self._has_new_gradients and torch._C._current_autograd_node() is None:
            self._after_backward, self._has_new_gradients = self._norms(), False

    def _reset(self) -> None:
        self._after_backward = self._at_read = None
        self._is_read_outdated = self._is_clipped = False

    def _has_changed_since_read(self) -> bool:
        if not (self._is_clipped or self._is_read_outdated):
            self._is_clipped = self._if_changed(self._at_read) is not None
        return self._is_clipped

    def _if_changed(self, earlier: _Norms | None) -> _Norms | None:
        """Earlier norms, unless they still hold. A gradient that was dropped since then takes no part."""
        if not earlier:
            return None
        now = self._norms()
        then = {key: norm for key, norm in earlier.items() if key in now}
        return then if any(then[key].nan_to_num() != now[key].nan_to_num() for key in then) else None

    def _norms(self) -> _Norms:
        held = held_by(self._optimizer)
        found = {id(each): self._gradient(each) for each in self._parameters if id(each) in held}
        gradients = {key: gradient for key, gradient in found.items() if gradient is not None}
        with _unwatched(gradients.values()), torch.no_grad():
            dense = (each.coalesce().values() if each.is_sparse else each for each in gradients.values())
            norms = [torch.linalg.vector_norm(each) for each in dense]
        return {key: norm.cpu() for key, norm in zip(gradients, norms, strict=True)}

    def _gradient(self, parameter: "torch.Tensor") -> "torch.Tensor | None":
        returned = self._returned.get(id(parameter))
        return returned() if parameter.grad is None and returned else parameter.grad


class _Watched(torch.Tensor):  # type: ignore[misc]
    """A tensor that tells its watchers of each call. The result of a linear call is watched too."""

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_compiling():  # The compiler must get the graph that it would get without us.
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "").strip("_").removeprefix("foreach_")
        operands = list(_flattened([args, list((kwargs or {}).values())]))
        with _unwatched(operands) as watched:
            watchers = {watcher for tensor in watched for watcher in _watchers.get(tensor, ())}
            if name not in _SCALE_BLIND:
                for watcher in watchers:
                    watcher.before_call(name, operands)
            result = function(*args, **(kwargs or {}))
            for watcher in watchers:
                watcher.after_call(name)
        if name in _LINEAR:
            _watch(_flattened(result), watchers)
        return result


# Torch clips a class that is not listed here with other kernels, which round otherwise on a GPU.
_foreach_supported_types.append(_Watched)


def held_by(optimizer: "torch.optim.Optimizer") -> set[int]:
    """The ids of its parameters."""
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def _when_backward_ends(callback: Callable[[], None]) -> None:
    """Queued twice, it comes after the callback in which `DistributedDataParallel` averages the gradients."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))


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
    """Whether it is a whole number, as a count of batches or tokens is and a norm is not."""
    if isinstance(value, torch.Tensor):
        return not (value.is_floating_point() or value.is_complex())
    return isinstance(value, int)
