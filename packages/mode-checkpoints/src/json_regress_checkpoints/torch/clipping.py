"""Hears the norm of the gradients before they are clipped, since clipping hides a wrong scale of the loss.

Torch has no hook for that. But `clip_grad_norm_` looks up `clip_grads_with_norm_` at each call, however it
was itself imported, so that function is replaced for as long as any recording listens.

A hook on each gradient would see all clipping, but it is too early to know the norm that counts. It runs
before a `GradScaler` takes out its scale, before processes average their gradients, and before a loop
divides the accumulated ones by its number of batches or tokens. Each would make two right runs differ.
"""

import contextlib
import math
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn.utils import clip_grad

_PLACES = ((clip_grad, "_clip_grads_with_norm_"), (torch.nn.utils, "clip_grads_with_norm_"))
_torchs_own = clip_grad._clip_grads_with_norm_
_listeners: "list[ClippedNorms]" = []
_lock = threading.Lock()


class ClippedNorms:
    """The norms of those groups of some parameters that were scaled down since the last step."""

    def __init__(self, parameters: "Iterable[torch.Tensor]") -> None:
        self._chosen = set(map(id, parameters))
        self._groups: dict[int, float] = {}
        """By the first parameter of each."""

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Such blocks may end in any order, as those of two threads or two callbacks do."""
        with _lock:
            _listeners.append(self)
            _replace(_torchs_own, _clip_and_tell)
        try:
            yield
        finally:
            with _lock:
                _listeners.remove(self)
                if not _listeners:
                    _replace(_clip_and_tell, _torchs_own)

    def note(self, parameters: "list[torch.Tensor]", norm: "torch.Tensor", max_norm: float) -> None:
        first = next((key for key in map(id, parameters) if key in self._chosen), None)
        # A norm that is not finite is from a step that a `GradScaler` will skip. Of gradients that are
        # clipped twice, the larger norm is the one from before.
        if first is not None and max_norm < norm < math.inf:
            self._groups[first] = max(float(norm), self._groups.get(first, 0.0))

    def take(self) -> list[float]:
        groups, self._groups = self._groups, {}
        return list(groups.values())


def _clip_and_tell(
    parameters: Any, max_norm: float, total_norm: "torch.Tensor", *args: Any, **kwargs: Any
) -> None:
    parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    _torchs_own(parameters, max_norm, total_norm, *args, **kwargs)
    for listener in tuple(_listeners):
        listener.note(parameters, total_norm, max_norm)


def _replace(old: object, new: object) -> None:
    for module, name in _PLACES:
        if getattr(module, name) is old:
            setattr(module, name, new)
