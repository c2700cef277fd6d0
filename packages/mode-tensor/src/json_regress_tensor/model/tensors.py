"""A tensor whose values are read only when they are compared, a block at a time.

A reader gives the shape and the dtype at once, from a file's header. The comparison then asks for ranges
of the values in row-major order, whatever their order in memory or in the file. For the 2 by 3 tensor
[[0, 1, 2], [3, 4, 5]], `read(2, 5)` is [2, 3, 4]. Each subclass answers that for one way of storing values.
"""

import math
from collections.abc import Iterator

import msgspec
import numpy as np

from json_regress_tensor.model.dtypes import LABELS, Array, dtype_of, is_whole, label_of
from json_regress_tensor.model.files import OpenFiles, Storage

MAX_AXES = 64

BLOCK = 1 << 17
"""Values in one call of the exact test: few enough to stay in the processor's cache as doubles."""
LONG_BLOCK = 4 * BLOCK
"""Values in one call of the screen. On fewer, its threads would mostly wait for the interpreter lock."""
SPAN = 32 * BLOCK
"""Values in one thread's turn, unless the tensor is very large."""
_PANEL_BYTES = 32 << 20
_STRIP = 32

Shape = tuple[int, ...]
SettingValue = str | list[None] | dict[str, None] | None


class Tensor:
    """A shape, a dtype label, and a way to read the values. A subclass implements `read`."""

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
        """The same range, in pieces of `LONG_BLOCK` values. Both sides are cut at the same places."""
        for first in range(start, stop, LONG_BLOCK):
            yield self.read(first, min(first + LONG_BLOCK, stop), files)


Tensors = Tensor | dict[str, Tensor]
"""A lone tensor, or several by name."""


class ArrayTensor(Tensor):
    """An array in memory, with any strides."""

    __slots__ = ("array",)

    def __init__(self, array: Array, shape: Shape | None = None, dtype: str | None = None) -> None:
        super().__init__(array.shape if shape is None else shape, dtype or label_of(array.dtype))
        self.array = array

    def read(self, start: int, stop: int, files: OpenFiles) -> Array:
        return _native(_flat_range(self.array, start, stop))

    def flat(self) -> Array:
        """All the values, as `read` gives them."""
        return _native(self.array.ravel())

    def blocks(self, start: int, stop: int, files: OpenFiles) -> Iterator[Array]:
        # A transposed array is gathered far more quickly in large pieces.
        for first in range(start, stop, SPAN):
            span = self.read(first, min(first + SPAN, stop), files)
            yield from (span[at : at + LONG_BLOCK] for at in range(0, span.size, LONG_BLOCK))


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
    """Column-major values in a file, put in row-major order a panel of rows at a time.

    The file holds [[0, 1, 2], [3, 4, 5]] as 0 3 1 4 2 5. A panel of rows takes one short run from each
    column, so a file is never held whole.
    """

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
        step = max(panel_bytes // self.element.itemsize, width) // LONG_BLOCK * LONG_BLOCK + LONG_BLOCK
        for first in range(start, stop, step):
            last = min(first + step, stop)
            top = first // width
            panel = ArrayTensor(self._rows(top, -(-last // width), files))
            yield from panel.blocks(first - top * width, last - top * width, files)

    def _rows(self, top: int, bottom: int, files: OpenFiles) -> Array:
        height = self.shape[0]
        columns = np.empty((self.size // height, bottom - top), dtype_of(self.dtype))
        # A tall column is worth a read of its own. Short ones are read whole, many at a time.
        if height >= 4096:
            for index, column in enumerate(columns):
                column[:] = super().read(index * height + top, index * height + bottom, files)
        else:
            step = BLOCK // height
            for index in range(0, len(columns), step):
                whole = super().read(index * height, min((index + step) * height, self.size), files)
                columns[index : index + step] = whole.reshape(-1, height)[:, top:bottom]
        return columns.reshape(*self.shape[:0:-1], bottom - top).T


class StridedTensor(StoredTensor):
    """A view of values in a file, such as a transposed or sliced tensor that torch saved.

    The part of the file that the view covers is read whole, once for each pass.
    """

    __slots__ = ("is_conjugated", "is_negated", "strides")

    def __init__(
        self, shape: Shape, element: np.dtype, storage: Storage, offset: int, strides: Shape
    ) -> None:
        """`strides` count values, not bytes."""
        super().__init__(shape, element, storage, offset)
        self.strides = strides
        self.is_conjugated = False
        self.is_negated = False

    @property
    def can_split(self) -> bool:
        return False

    def read(self, start: int, stop: int, files: OpenFiles) -> Array:
        return self._loaded(files).read(start, stop, files)

    def blocks(self, start: int, stop: int, files: OpenFiles) -> Iterator[Array]:
        return self._loaded(files).blocks(start, stop, files)

    def _loaded(self, files: OpenFiles) -> ArrayTensor:
        values = super().read(0, extent(self.shape, self.strides), files)
        if self.is_conjugated:
            values = values.conj()
        if self.is_negated:
            values = -values
        byte_strides = [stride * values.itemsize for stride in self.strides]
        # Unlike `as_strided`, this constructor checks that the view lies inside the buffer.
        return ArrayTensor(np.ndarray(self.shape, values.dtype, values.view(np.uint8), 0, byte_strides))


def extent(shape: Shape, strides: Shape) -> int:
    """How many values of its storage a view covers, from its first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))


class Setting(Tensor):
    """Text, `None`, an empty container or a file's metadata, held as JSON. No tolerance applies to it."""

    __slots__ = ("json",)

    def __init__(self, value: SettingValue | msgspec.Raw) -> None:
        super().__init__((), "setting")
        self.size = 0
        self.json = msgspec.json.encode(str.__str__(value) if isinstance(value, str) else value)


class Unreadable(Tensor):
    """An entry that holds no numbers. It is an error unless the rules ignore it."""

    __slots__ = ("cause",)

    def __init__(self, cause: str) -> None:
        super().__init__((), "")
        self.cause = cause


PLACEHOLDER = ArrayTensor(np.empty(0, np.uint8))
"""What a redacted file holds for an ignored tensor. Its name stays, so that a report counts it alike."""


def stored_bytes(tensor: Tensor) -> Iterator[memoryview]:
    """A tensor's values as every format that we write holds them, a block at a time."""
    if tensor.size:
        with OpenFiles() as files:
            yield from map(little_endian_bytes, tensor.blocks(0, tensor.size, files))


def little_endian_bytes(array: Array) -> memoryview:
    """An array's bytes, little-endian and row-major."""
    is_little = array.dtype.byteorder == "<" or array.dtype.isnative == np.little_endian
    little = array if is_little else array.astype(array.dtype.newbyteorder("<"))
    return np.ascontiguousarray(little).reshape(-1).view(np.uint8).data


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
