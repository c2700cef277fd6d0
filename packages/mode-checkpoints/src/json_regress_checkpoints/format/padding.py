"""Which values of a tensor lie at padding, where two correct kernels are free to differ.

A recording keeps every value as it was computed. Beside a tensor it may note an attention mask and
the axes that the mask applies to:

    mask    [[1, 1, 0],       shape (2, 4, 3, 8), batch_axis 0, token_axis 2
             [1, 0, 0]]       padding is [0, :, 2, :], [1, :, 1, :] and [1, :, 2, :]

The axes are always stated and never inferred from the shape, since 4 heads look just like 4 tokens.
"""

from typing import NamedTuple

import numpy as np

from json_regress_tensor.api import Array, as_array


class Padding(NamedTuple):
    is_padding: Array
    """Of shape (batch, tokens), and true at padding."""
    token_axis: int
    batch_axis: int | None
    """The same as `token_axis` if batch and tokens are flattened into one axis, batch first. None if
    the tensor is shared by all rows, so that only what is padding in every row counts."""

    def positions(self, shape: tuple[int, ...]) -> Array:
        """An array that broadcasts to `shape` and is true at padding. Raises ValueError if none does."""
        if self.batch_axis is None:
            flags, axes = self.is_padding.all(axis=0), [self.token_axis]
        elif self.batch_axis % max(len(shape), 1) == self.token_axis % max(len(shape), 1):
            flags, axes = self.is_padding.reshape(-1), [self.token_axis]
        else:
            flags, axes = self.is_padding, [self.batch_axis, self.token_axis]
        in_range = all(-len(shape) <= axis < len(shape) for axis in (*axes, self.batch_axis or 0))
        if not in_range or tuple(shape[axis] for axis in axes) != flags.shape:
            raise ValueError(
                f"an attention mask of shape {self.is_padding.shape} does not fit the shape {tuple(shape)} "
                f"with token_axis={self.token_axis} and batch_axis={self.batch_axis}"
            )
        with_all_axes: Array = np.reshape(flags, flags.shape + (1,) * (len(shape) - flags.ndim))
        return np.moveaxis(with_all_axes, range(flags.ndim), axes)


def blank_padding(
    values: object, attention_mask: object, token_axis: int | None = None, batch_axis: int | None = 0
) -> Array:
    """Set the values at padding to zero. NaN and infinity stay, since they spread through any later sum.

    Prefer to give the mask to `Recorder.add`, which keeps the values and counts what is left out.

    Args:
        values: An array or a tensor. It is not changed.
        attention_mask: Of shape (batch, tokens), with 1 at tokens and 0 at padding.
        token_axis: The axis of `values` that runs over the tokens. It must be given.
        batch_axis: The axis that runs over the batch. The same axis as `token_axis` means that the
            two are flattened into one, and None that all rows share the tensor.

    Returns:
        A numpy array of the same shape and dtype.

    Example:
        >>> blank_padding([[5, 6, 7]], [[1, 1, 0]], token_axis=1).tolist()
        [[5, 6, 0]]
    """
    array = as_array(values)
    return zeroed(array, stated_padding(attention_mask, token_axis, batch_axis).positions(array.shape))


def stated_padding(attention_mask: object, token_axis: int | None, batch_axis: int | None) -> Padding:
    """The padding that a caller describes."""
    is_padding = padding_of(attention_mask)
    if token_axis is None:
        raise TypeError(
            "an attention mask needs token_axis, since a shape cannot tell which axis holds the tokens: "
            "for (batch, tokens, features), give token_axis=1"
        )
    return Padding(is_padding, token_axis, batch_axis)


def padding_of(attention_mask: object) -> Array:
    """Where a mask marks padding.

    One whose zeros mark the tokens is refused: an additive mask by its sign, and an inverted one by
    its longest row, which then has no token.
    """
    mask = as_array(attention_mask)
    if mask.ndim != 2 or (mask < 0).any() or not mask.any(axis=1).all():
        raise ValueError(
            "an attention mask has the shape (batch, tokens), with 1 at tokens and 0 at padding, "
            "and a token in every row"
        )
    return ~mask.astype(bool)


def zeroed(values: Array, positions: Array) -> Array:
    """A copy with zero for each finite value at these positions."""
    if values.dtype != object:  # Integers from JSON that fit no dtype are objects, and are all finite.
        positions = positions & np.isfinite(values)
    return np.where(positions, np.zeros((), values.dtype), values)
