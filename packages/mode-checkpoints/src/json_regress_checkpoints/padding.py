"""Blanks the padding positions of an activation, which correct kernels are free to fill differently."""

import numpy as np

from json_regress_tensor.api import Array, as_array


def blank_padding(values: object, attention_mask: object) -> Array:
    """Return `values` with zeros where the (batch, tokens) `attention_mask` is zero.

    The shape says where the tokens are: (batch * tokens, features), or (batch, ..., tokens, ...,
    features). Any other shape is returned as it is. Where two axes could be the tokens, as with 12
    heads and 12 tokens, only what is padding on both readings is blanked: a false alarm is better
    than a hidden difference. The last of three axes could be the tokens of a convolution, and an
    axis of one could be the new token of a cached step.
    """
    return blanked(as_array(values), padding_of(attention_mask))


def blanked(array: Array, padding: Array) -> Array:
    batch, tokens = padding.shape
    if array.ndim == 2 and len(array) == padding.size:
        blank = padding.reshape(-1, 1)
    elif array.shape[:1] == (batch,) and tokens in array.shape[1:-1] and 1 not in array.shape[1:-1]:
        blank = np.ones((), bool)
        for axis in range(1, 3 if array.ndim == 3 else array.ndim - 1):
            if array.shape[axis] == tokens:
                blank = blank & padding.reshape(
                    batch, *(-1 if a == axis else 1 for a in range(1, array.ndim))
                )
    else:
        return array
    return np.where(blank, np.zeros((), array.dtype), array) if blank.any() else array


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
