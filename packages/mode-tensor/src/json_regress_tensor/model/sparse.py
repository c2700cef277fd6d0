"""Sparse tensors, which are never made dense as a whole.

Only the stored values are kept, sorted by their row-major position. The matrix

    [[0, 7, 0],
     [5, 0, 0]]

becomes the positions [1, 3] and the values [7, 5]. Reading the range 2 to 5 takes three zeros and puts
the 5 among them. So a sparse tensor compares with a dense one, and a stored zero equals an absent one.
"""

import math

import numpy as np

from json_regress_tensor.model.dtypes import Array, label_of
from json_regress_tensor.model.files import OpenFiles
from json_regress_tensor.model.tensors import Shape, Tensor

MAX_SPARSE_VALUES = 1 << 32
"""Zeros included. They cost no memory, but each is looked at, so they cost time."""


class SparseTensor(Tensor):
    __slots__ = ("positions", "values")

    def __init__(self, shape: Shape, positions: Array, values: Array) -> None:
        """`positions` must be sorted and distinct."""
        super().__init__(shape, label_of(values.dtype))
        self.positions = positions
        self.values = values

    @classmethod
    def from_coordinates(cls, shape: Shape, coordinates: Array, values: Array) -> "SparseTensor":
        """A tensor from the coordinate (COO) form. Values at one place add up, as in torch and scipy.

        Args:
            shape: The shape of the dense tensor.
            coordinates: A row for each sparse axis, and a column for each stored value.
            values: The stored values. Any further axes are the tensor's last, dense ones.

        Raises:
            ValueError: The parts do not fit together, or the tensor is too large.

        Example:
            >>> SparseTensor.from_coordinates((2, 3), np.array([[1, 0], [0, 1]]), np.array([5, 7])).positions
            array([1, 3])
        """
        if math.prod(shape) > MAX_SPARSE_VALUES:
            raise ValueError(
                f"it is a sparse tensor of shape {list(shape)}, and the limit is {MAX_SPARSE_VALUES:,} "
                "values, zeros included: compare its indices and its values as two arrays"
            )
        sparse_axes, count = coordinates.shape
        if values.shape != (count, *shape[sparse_axes:]):
            raise ValueError("its sparse indices and values do not fit its shape")
        positions = np.zeros(count, np.int64)
        for along_axis, length in zip(coordinates.astype(np.int64), shape[:sparse_axes], strict=True):
            if count and not 0 <= along_axis.min() <= along_axis.max() < length:
                raise ValueError("a sparse index lies outside its shape")
            positions = positions * length + along_axis
        dense_size = math.prod(shape[sparse_axes:])
        if count:
            positions = (positions[:, None] * dense_size + np.arange(dense_size)).ravel()
        distinct, which = np.unique(positions, return_inverse=True)
        sums = np.zeros(len(distinct), values.dtype.newbyteorder("="))
        with np.errstate(all="ignore"):
            np.add.at(sums, which, values.ravel())
        return cls(shape, distinct, sums)

    def read(self, start: int, stop: int, files: OpenFiles) -> Array:
        first, last = self.positions.searchsorted([start, stop])
        block = np.zeros(stop - start, self.values.dtype)
        block[self.positions[first:last] - start] = self.values[first:last]
        return block
