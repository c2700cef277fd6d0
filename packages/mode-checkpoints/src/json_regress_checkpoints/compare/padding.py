"""Leaves padding out of a comparison, by reading each finite value there as zero on both sides.

    expected    [0.5, 1.5 | 7.0, 2.0]     reads as    [0.5, 1.5, 0, 0]
    actual      [0.5, 1.5 | -3.0, NaN]    reads as    [0.5, 1.5, 0, NaN]

NaN and infinity stay and are judged as anywhere else, since a masked mean multiplies them by zero
and still gets NaN.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from json_regress_checkpoints.format.padding import zeroed
from json_regress_tensor.api import Array, ArrayTensor, Tensor
from json_regress_tensor.model.files import OpenFiles
from json_regress_tensor.model.tensors import TextTensor


class Unpadded(NamedTuple):
    expected: Tensor
    actual: Tensor
    left_out: int
    """How many of each tensor's values lie at padding."""


def without_padding(
    expected: Tensor, actual: Tensor, expected_padding: Array | None, actual_padding: Array | None
) -> Unpadded:
    """Where both sides note padding, only what both call so is left out.

    The note of `expected` is enough alone, since `actual` may come from a runtime in which no token axis
    could be found. But the side under test must not excuse its own values. So its note counts alone only if
    `expected` has zeros at all those places, as `blank_padding` leaves them.
    """
    noted = [padding for padding in (expected_padding, actual_padding) if padding is not None]
    if not noted or expected.shape != actual.shape or not expected.size:
        return Unpadded(expected, actual, 0)
    positions = noted[0] & noted[-1]
    if expected_padding is None and not _is_blank(expected, positions):
        return Unpadded(expected, actual, 0)
    left_out = int(positions.sum()) * (expected.size // positions.size)
    return Unpadded(_zeroed(expected, positions), _zeroed(actual, positions), left_out)


def _is_blank(tensor: Tensor, positions: Array) -> bool:
    """Whether every finite value at these positions is zero already."""
    places = ArrayTensor(np.broadcast_to(positions, tensor.shape))
    with OpenFiles() as files:
        blocks = zip(tensor.blocks(0, tensor.size, files), places.blocks(0, tensor.size, files), strict=True)
        return not any(((block != 0) & (zeroed(block, at) == 0)).any() for block, at in blocks)


def _zeroed(tensor: Tensor, positions: Array) -> Tensor:
    if isinstance(tensor, TextTensor):  # It must stay one, to be rounded against a binary tensor.
        return TextTensor(zeroed(tensor.array.reshape(tensor.shape), positions), tensor.shape, tensor.dtype)
    return _ZeroedTensor(tensor, positions)


class _ZeroedTensor(Tensor):
    """Still read a block at a time, so that padding costs no memory."""

    __slots__ = ("_positions", "_tensor")

    def __init__(self, tensor: Tensor, positions: Array) -> None:
        super().__init__(tensor.shape, tensor.dtype)
        self._tensor = tensor
        self._positions = ArrayTensor(np.broadcast_to(positions, tensor.shape))

    @property
    def can_split(self) -> bool:
        return self._tensor.can_split

    def blocks(self, start: int, stop: int, files: OpenFiles) -> Iterator[Array]:
        return map(
            zeroed, self._tensor.blocks(start, stop, files), self._positions.blocks(start, stop, files)
        )

    def read(self, start: int, stop: int, files: OpenFiles) -> Array:
        return zeroed(self._tensor.read(start, stop, files), self._positions.read(start, stop, files))
