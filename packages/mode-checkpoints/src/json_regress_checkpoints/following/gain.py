"""Tells a wrong gain from rounding noise, in a 16-bit layer whose error is within its limit.

Rounding errs up as often as down, and a weight that is 1% too large errs the same way at every token. A
bias can hide that from the layer's relative error, but it drops out of the difference between two tokens:

                  token 1    token 2    difference
    reference     101        99         2
    port          101.01     98.99      2.02          the error is 0.01%, and the gain is 1%

Each pair of rows gives one estimate of the gain, and their spread shows how much of it is noise.
"""

import numpy as np

from json_regress_checkpoints.following.limits import HALF_PRECISION, PRECISIONS, have_known_precision
from json_regress_tensor.api import Array
from json_regress_tensor.model.dtypes import widen

_LEAST_PAIRS, _MOST_PAIRS = 6, 16
_MOST_COLUMNS = 2048
_STANDARD_ERRORS = 4
_HONEST_GAIN = 0.75
"""In epsilons. A port may round a constant that the reference does not, which gives up to half of one."""


@np.errstate(all="ignore")
def has_wrong_gain(
    expected: Array, yardstick: Array, actual: Array, padding: Array | None, dtype: str
) -> bool:
    """Whether the port's values vary more, or less, than the reference's, beyond all doubt.

    With `expected` for the yardstick, it says whether a yardstick could make it true.
    """
    if dtype not in HALF_PRECISION or expected.ndim < 2 or not expected.size:
        return False
    if not have_known_precision(expected, yardstick, actual):
        return False
    rows = np.arange(expected.size // expected.shape[-1])
    if padding is not None:
        rows = rows[~np.broadcast_to(padding.any(-1), expected.shape[:-1]).reshape(-1)]
    pairs = min(len(rows) // 2, _MOST_PAIRS)
    if pairs < _LEAST_PAIRS:
        return False
    chosen = np.unravel_index(rows[np.arange(2 * pairs) * len(rows) // (2 * pairs)], expected.shape[:-1])

    def differences(values: Array) -> Array:
        taken = widen(values[..., :_MOST_COLUMNS][chosen], np.dtype(np.float32))
        return taken[:pairs] - taken[pairs:]

    expected_differences = differences(expected)
    gains = _gains(expected_differences, differences(actual))
    if len(gains) < _LEAST_PAIRS:
        return False
    doubt = _STANDARD_ERRORS * gains.std(ddof=1) / np.sqrt(len(gains))
    excess = abs(gains.mean()) - doubt - _HONEST_GAIN * PRECISIONS[dtype].epsilon
    # Rounding has a gain of its own where it flattens a variation that is smaller than its step.
    return bool(excess > 0 and excess > 2 * abs(_gains(expected_differences, differences(yardstick)).mean()))


def _gains(expected: Array, actual: Array) -> Array:
    """The least-squares slope of each row, less 1. A row of zeros has none."""
    squares = np.einsum("ij,ij->i", expected, expected)
    gains: Array = np.einsum("ij,ij->i", actual - expected, expected) / squares
    return gains[np.isfinite(gains)]
