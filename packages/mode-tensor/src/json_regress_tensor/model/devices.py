"""A torch tensor that stays on its GPU, where the screen can look at it. Nothing here imports torch."""

from collections.abc import Callable, Iterator
from typing import Any

from json_regress.plugin import Failure
from json_regress_tensor.model.dtypes import Array
from json_regress_tensor.model.files import OpenFiles
from json_regress_tensor.model.tensors import ArrayTensor, Tensor

PIECE = 1 << 25
"""Values in one call of the screen: enough that waiting for the device costs little beside the work."""


class DeviceTensor(Tensor):
    """Reading any of it copies all of it to the host, by `as_array`, once."""

    __slots__ = ("_as_array", "_on_host", "values")

    def __init__(self, values: Any, dtype: str, as_array: Callable[[Any], Array]) -> None:
        super().__init__(tuple(values.shape), dtype)
        self.values = values.detach()
        self._as_array = as_array
        self._on_host: ArrayTensor | None = None

    def on_host(self) -> ArrayTensor:
        """Call this on the user's thread, whose stream may still be computing the values."""
        if self._on_host is None:
            try:
                self._on_host = ArrayTensor(self._as_array(self.values))
            except ValueError as error:
                # A GPU reports a fault in the user's earlier work only when a result is asked for.
                raise Failure("invalid_input", f"a tensor on {self.values.device}: {error}") from None
        return self._on_host

    def read(self, start: int, stop: int, files: OpenFiles) -> Array:
        return self.on_host().read(start, stop, files)

    def pieces(self) -> Iterator[Any]:
        """The row-major values in flat tensors on the device, each whole rows or a part of one row."""
        return _pieces(self.values)


def _pieces(values: Any) -> Iterator[Any]:
    """Only a piece at a time is made contiguous, since a view may be far larger than its memory."""
    at_once = PIECE // (values.numel() // len(values))
    if at_once:
        for part in values.split(at_once):
            yield part.contiguous().view(-1)
    else:
        for part in values:
            yield from _pieces(part)
