"""A tensor whose values are read only when they are compared, a block at a time."""

import math
from collections.abc import Iterator

import msgspec
import numpy as np

from json_regress_tensor.model.dtypes import LABELS, Array, dtype_of, is_whole, label_of
from json_regress_tensor.model.files import OpenFiles, Storage

MAX_AXES = 64

BLOCK = 1 << 17
"""Values in one call of the kernel: few enough to stay in the processor's cache."""
SPAN = 32 * BLOCK
"""Values in one thread's turn."""
_PANEL_BYTES = 32 << 20
_STRIP = 32

Shape = tuple[int, ...]
SettingValue = str | list[None] | dict[str, None] | None


class Tensor:
    __slots__ = ("dtype", "shape", "size")

    is_text = False
    """Whether the values are as a JSON file spelled them, not rounded to `dtype`."""

    def __init__(self, shape: Shape, dtype: str) -> None:
        self.shape = shape
        self.dtype = dtype
        self.size = math.prod(shape)

    @property
    def can_split(self) -> bool:
        """Whether reading from the middle costs no more than reading from the start."""
        return True

    def read(self, start: int, stop: int, files: OpenFiles) -> Array:
        """A range of the row-major values: flat, contiguous, and in this machine's byte order."""
        raise NotImplementedError

    def blocks(self, start: int, stop: int, files: OpenFiles) -> Iterator[Array]:
        for first in range(start, stop, BLOCK):
            yield self.read(first, min(first + BLOCK, stop), files)


class ArrayTensor(Tensor):
    """An array in memory, with any strides."""

    __slots__ = ("array",)

    def __init__(self, array: Array, shape: Shape | None = None, dtype: str | None = None) -> None:
        super().__init__(array.shape if shape is None else shape, dtype or label_of(array.dtype))
        self.array = array

    def read(self, start: int, stop: int, files: OpenFiles) -> Array:
        return _native(_flat_range(self.array, start, stop))

    def blocks(self, start: int, stop: int, files: OpenFiles) -> Iterator[Array]:
        # A transposed array is gathered far more quickly in large pieces.
        for first in range(start, stop, SPAN):
            span = self.read(first, min(first + SPAN, stop), files)
            yield from (span[at : at + BLOCK] for at in range(0, span.size, BLOCK))


class TextTensor(ArrayTensor):
    """Numbers from JSON: doubles, or exact integers under the label of a whole dtype."""

    __slots__ = ()
    is_text = True

    def rounded(self) -> Tensor:
        """The values as their label would store them, for comparing with a binary tensor."""
        if is_whole(self.dtype) or self.dtype not in LABELS:
            return self
        with np.errstate(all="ignore"):
            stored = self.array.astype(dtype_of(self.dtype))
        if not (fits := np.isfinite(stored)).all():
            # A finite number that overflows its label must not come to equal an infinity.
            stored = np.where(fits, stored.astype(np.result_type(stored, np.float64)), self.array)
        return ArrayTensor(stored, self.shape, self.dtype)


class StoredTensor(Tensor):
    """Row-major values at an offset in a file."""

    __slots__ = ("element", "offset", "storage")

    def __init__(self, shape: Shape, element: np.dtype, storage: Storage, offset: int) -> None:
        super().__init__(shape, label_of(element))
        self.element = element
        self.storage = storage
        self.offset = offset

    @property
    def can_split(self) -> bool:
        return self.storage.can_seek

    def read(self, start: int, stop: int, files: OpenFiles) -> Array:
        width = self.element.itemsize
        data = files.read(self.storage, self.offset + start * width, (stop - start) * width)
        return _native(np.frombuffer(data, self.element))


class FortranTensor(StoredTensor):
    """Column-major values in a file, put in row-major order a panel of rows at a time."""

    __slots__ = ()

    @property
    def can_split(self) -> bool:
        return False

    def read(self, start: int, stop: int, files: OpenFiles) -> Array:
        return _flat_range(super().read(0, self.size, files).reshape(self.shape[::-1]).T, start, stop)

    def blocks(self, start: int, stop: int, files: OpenFiles) -> Iterator[Array]:
        width = self.size // self.shape[0]
        # Each panel costs a pass over the file, so a very large file gets larger panels.
        panel_bytes = max(_PANEL_BYTES, self.size * self.element.itemsize // 32)
        step = max(panel_bytes // self.element.itemsize, width) // BLOCK * BLOCK + BLOCK
        for first in range(start, stop, step):
            last = min(first + step, stop)
            top = first // width
            panel = ArrayTensor(self._rows(top, -(-last // width), files))
            yield from panel.blocks(first - top * width, last - top * width, files)

    def _rows(self, top: int, bottom: int, files: OpenFiles) -> Array:
        height = self.shape[0]
        columns = np.empty((self.size // height, bottom - top), dtype_of(self.dtype))
        if height >= 4096:
            for index, column in enumerate(columns):
                column[:] = super().read(index * height + top, index * height + bottom, files)
        else:
            for index in range(0, len(columns), step := BLOCK // height):
                whole = super().read(index * height, min((index + step) * height, self.size), files)
                columns[index : index + step] = whole.reshape(-1, height)[:, top:bottom]
        return columns.reshape(*self.shape[:0:-1], bottom - top).T


class Setting(Tensor):
    """Text, `None` or an empty container, as a training checkpoint has. No tolerance applies to it."""

    __slots__ = ("json",)

    def __init__(self, value: SettingValue) -> None:
        super().__init__((), "setting")
        self.size = 0
        self.json = msgspec.json.encode(str.__str__(value) if isinstance(value, str) else value)


class Unreadable(Tensor):
    """An entry that holds no numbers. It is an error unless the rules ignore it."""

    __slots__ = ("cause",)

    def __init__(self, cause: str) -> None:
        super().__init__((), "")
        self.cause = cause


def _native(values: Array) -> Array:
    return values if values.dtype.isnative else values.astype(values.dtype.newbyteorder("="))


def _flat_range(array: Array, start: int, stop: int) -> Array:
    """`array.ravel()[start:stop]`, copying little more than that range."""
    if array.flags.c_contiguous or array.ndim == 1:
        return np.ascontiguousarray(array.reshape(-1)[start:stop])
    width = array.size // len(array)
    rows = range(start // width, -(-stop // width))
    if width <= stop - start:
        skipped = rows.start * width
        return _row_major(array[rows.start : rows.stop])[start - skipped : stop - skipped]
    return np.concatenate(
        [_flat_range(array[row], max(start - row * width, 0), min(stop - row * width, width)) for row in rows]
    )


def _row_major(array: Array) -> Array:
    """`array.ravel()`. A transposed array is copied in strips, so that what is read stays in cache."""
    if array.size < _STRIP * array.shape[-1] or abs(array.strides[-1]) <= _STRIP * array.itemsize:
        return array.ravel()
    copy = np.empty(array.shape, array.dtype)
    for column in range(0, array.shape[-1], _STRIP):
        copy[..., column : column + _STRIP] = array[..., column : column + _STRIP]
    return copy.reshape(-1)
