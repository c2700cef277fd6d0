"""Where the screen's blocks lie: in numpy arrays on the host, or in torch tensors on a device.

numpy and torch spell most arithmetic alike, so the screen calls `place.library.subtract` and the like. The
few steps that they spell differently are methods here. Whatever leaves a place is a numpy array.
"""

from typing import Any

import numpy as np

from json_regress_tensor.model.dtypes import Array, dtype_of, widen

Values = Any
"""A numpy array or a torch tensor."""
_LINE_BYTES = 64


class Host:
    """For numpy arrays."""

    library: Any = np

    def dtype(self, values: Values) -> np.dtype[Any]:
        dtype: np.dtype[Any] = values.dtype
        return dtype

    def empty(self, size: int, dtype: np.dtype[Any]) -> Values:
        """It starts on a cache line, so that no vector instruction has to reach across two."""
        spare = np.empty(size * dtype.itemsize + _LINE_BYTES, np.uint8)
        start = -spare.__array_interface__["data"][0] % _LINE_BYTES
        return spare[start : start + size * dtype.itemsize].view(dtype)

    def widen(self, values: Values, to: np.dtype[Any]) -> Values:
        return widen(values, to)

    def bits(self, values: Values) -> Values:
        """The same memory, read as signed integers."""
        return values.view(getattr(self.library, f"int{8 * values.itemsize}"))

    def largest_number(self, magnitudes: Values) -> float:
        """The maximum, with any NaN left out."""
        return float(np.fmax.reduce(magnitudes))

    def indices(self, mask: Values, most: int) -> Values | None:
        """Where a mask is true, or None if that is in more than `most` places."""
        if len(mask) % 8 == 0:
            # Most masks are nearly empty, and are searched twice as quickly eight flags at a time.
            words = mask.view(np.uint64)
            if len(set_words := (words != 0).nonzero()[0]) <= most // 8:
                word, flag = np.divmod(words[set_words].view(bool).nonzero()[0], 8)
                return set_words[word] * 8 + flag
        return mask.nonzero()[0] if np.count_nonzero(mask) <= most else None

    def squares(self, values: Values) -> Values:
        """The sums of the squares along the last axis."""
        return np.vecdot(values, values)

    def fetch(self, values: Values, where: Any = ...) -> Array:
        """`values[where]` as a numpy array."""
        fetched: Array = values[where]
        return fetched


class Device(Host):
    """For torch tensors on `device`. The host waits for the device whenever a value is asked for."""

    def __init__(self, torch: Any, device: Any) -> None:
        self.library = torch
        self._device = device

    def dtype(self, values: Values) -> np.dtype[Any]:
        return dtype_of(str(values.dtype).removeprefix("torch."))

    def empty(self, size: int, dtype: np.dtype[Any]) -> Values:
        return self.library.empty(size, dtype=getattr(self.library, dtype.name), device=self._device)

    def widen(self, values: Values, to: np.dtype[Any]) -> Values:
        return values.to(getattr(self.library, to.name))

    def largest_number(self, magnitudes: Values) -> float:
        return float(magnitudes.nan_to_num(nan=0, posinf=np.inf).max())

    def indices(self, mask: Values, most: int) -> Values | None:
        count = int(self.library.count_nonzero(mask))
        if not count:
            return ()
        return self.library.where(mask)[0] if count <= most else None

    def squares(self, values: Values) -> Values:
        # A dot product could run in TF32, or in 16 bits under autocast. These two steps never do.
        return (values * values).sum(-1)

    def fetch(self, values: Values, where: Any = ...) -> Array:
        # As integers, since torch can neither index every narrow dtype nor hand it to numpy.
        fetched: Array = self.bits(values)[where].cpu().numpy().view(self.dtype(values))
        return fetched

    def keeps_subnormals(self) -> bool:
        """Whether the device computes with the smallest numbers, which some flush to zero.

        One that flushes them would find no difference between two such numbers.
        """
        torch = self.library
        # Made from their bits, they cannot be flushed on the way there.
        bits = torch.arange(1, 65, dtype=torch.int32, device=self._device)
        small = bits.view(torch.float32)
        halves = [bits.to(torch.int16).view(dtype).float() for dtype in (torch.float16, torch.bfloat16)]
        results = torch.cat([(small - 2 * small).abs(), *halves])
        return bool((results > 0).all())


HOST = Host()
