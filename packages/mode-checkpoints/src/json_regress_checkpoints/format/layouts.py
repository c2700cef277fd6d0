"""Where a layer's values lie in a recording that has other names or another layout.

A port with a fused projection `qkv` of shape (2, 9, 96) holds the reference's `key`, of shape (2, 9, 32), as

    Partner(("qkv",), shape=(2, 9, 32), axis=2, span=(32, 64))

and a port in NHWC holds a convolution's output as

    Partner(("conv",), shape=(1, 8, 7, 7), axes=(0, 3, 1, 2))

The values are rearranged only when they are read, so that no more than one layer is in memory at a time.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Literal

import msgspec
import numpy as np

from json_regress_tensor.api import Array, ArrayTensor, Tensor
from json_regress_tensor.model.files import OpenFiles
from json_regress_tensor.model.tensors import Shape, TextTensor

_Index = Annotated[int, msgspec.Meta(ge=0)]


class Partner(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The steps from the actual layers to the expected one: join or cut, split, transpose, and reshape."""

    layers: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    """Several are joined along `axis`, as a query, key and value are to give a fused projection."""
    shape: tuple[_Index, ...] | None = None
    """The expected shape. None if only the name differs."""
    axis: _Index = 0
    span: tuple[_Index, _Index] | None = None
    """The part of `axis` to take."""
    split: tuple[_Index, ...] | None = None
    """A shape to take before transposing, such as one with an axis for the heads."""
    axes: tuple[_Index, ...] | None = None
    by: Literal["name", "value", "analogy", "position"] = "name"
    """How the pair was found."""

    def arrange(self, arrays: Sequence[Array]) -> Array:
        """The values of `layers` in the expected layout. Raises ValueError if they do not fit."""
        values = arrays[0] if len(arrays) == 1 else np.concatenate(arrays, self.axis)
        if self.span:
            values = np.split(values, self.span, self.axis)[1]
        if self.split is not None:
            values = values.reshape(self.split)
        if self.axes is not None:
            values = values.transpose(self.axes)
        return values if self.shape is None else values.reshape(self.shape)

    def fits(self, shapes: Sequence[Shape]) -> bool:
        """Whether layers of these shapes can be arranged so."""
        try:
            # An element of no bytes makes even a copy free.
            self.arrange([np.empty(shape, []) for shape in shapes])
        except (ValueError, IndexError):
            return False
        return self.shape is not None or self == Partner(self.layers[:1], by=self.by)

    def layout(self) -> str:
        """In words, such as `[32:64] of axis 2`. Empty if the values lie as they do in the expected layer."""
        steps = []
        if len(self.layers) > 1:
            steps.append(f"joined on axis {self.axis}")
        if self.span:
            steps.append(f"[{self.span[0]}:{self.span[1]}] of axis {self.axis}")
        if self.split is not None:
            steps.append(f"split as {list(self.split)}")
        if self.axes is not None:
            steps.append(f"axes {list(self.axes)}")
        if self.shape is not None and not steps:
            steps.append(f"reshaped to {list(self.shape)}")
        return ", ".join(steps)


def arranged_tensor(tensors: Sequence[Tensor], partner: Partner) -> Tensor:
    """The tensors of `partner.layers` as one tensor in the expected layout. They must fit."""
    if partner.shape is None:
        return tensors[0]
    return derived(tensors[0], partner.shape, functools.partial(_arranged, tensors, partner))


def derived(original: Tensor, shape: Shape, load: Callable[[OpenFiles], Array]) -> Tensor:
    """A tensor whose values `load` makes from those of `original`, each time that they are read."""
    if isinstance(original, TextTensor):  # It must stay one, to be rounded against a binary tensor.
        with OpenFiles() as files:
            return TextTensor(load(files), shape, original.dtype)
    return _DerivedTensor(shape, original.dtype, load)


def values_of(tensor: Tensor, files: OpenFiles) -> Array:
    """All of a tensor's values, in its shape."""
    if not tensor.size:
        return np.empty(tensor.shape)
    return tensor.read(0, tensor.size, files).reshape(tensor.shape)


def _arranged(tensors: Sequence[Tensor], partner: Partner, files: OpenFiles) -> Array:
    return partner.arrange([values_of(tensor, files) for tensor in tensors])


class _DerivedTensor(Tensor):
    __slots__ = ("_load",)

    def __init__(self, shape: Shape, dtype: str, load: Callable[[OpenFiles], Array]) -> None:
        super().__init__(shape, dtype)
        self._load = load

    @property
    def can_split(self) -> bool:
        return False

    def read(self, start: int, stop: int, files: OpenFiles) -> Array:
        return ArrayTensor(self._load(files)).read(start, stop, files)

    def blocks(self, start: int, stop: int, files: OpenFiles) -> Iterator[Array]:
        return ArrayTensor(self._load(files)).blocks(start, stop, files)
