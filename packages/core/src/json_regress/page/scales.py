"""Axes: where a value lies, and which values to label."""

import math
from collections.abc import Iterable, Sequence

from json_regress.page.markup import number

Tick = tuple[float, str]
"""A position from 0 to 1, and its label."""


class LinearScale:
    """An even axis with about five ticks, a step of 1, 2 or 5 times a power of ten apart.

    For the values 3 and 47 the step is 10, the axis runs from 0 to 50, and 47 is at position 0.94.

    Args:
        values: What the axis must cover. Any that are not finite are passed over.
        whole: Whether the ticks must be integers.
        rounded: Whether the ends move outward to the next tick.
    """

    def __init__(self, values: Iterable[float], whole: bool = False, rounded: bool = True) -> None:
        # The ends and the step are kept halved, so that the span between the extremes of a double is finite.
        halves = [value / 2 for value in values if math.isfinite(value)]
        self._low, self._high = min(halves, default=0), max(halves, default=0)
        if self._high - self._low <= max(abs(self._high) * 1e-9, 1e-300):
            # The values are all but equal, so the axis is widened around them. Zero stays at its end.
            padding = max(abs(self._high) / 1e3, 0.5)
            self._high += padding
            if self._low:
                self._low -= padding
        fifth_of_span = (self._high - self._low) / 2.5
        self._step = _round_step(max(fifth_of_span, 1) if whole else fifth_of_span) / 2
        if rounded and max(-self._low, self._high) < 1e306:
            self._low = math.floor(self._low / self._step) * self._step
            self._high = math.ceil(self._high / self._step) * self._step

    def position(self, value: float) -> float:
        """Where `value` lies, from 0 to 1. One beyond the axis lies at its end."""
        return min(max((value / 2 - self._low) / (self._high - self._low), 0), 1)

    def ticks(self) -> list[Tick]:
        # The slack keeps a tick that rounding has put just outside an end.
        first, last = math.ceil(self._low / self._step - 1e-9), math.floor(self._high / self._step + 1e-9)
        values = [count * self._step * 2 for count in range(first, last + 1)]
        # With too few digits, 1.0001 and 1.0002 would both read 1, and 1.0005 might read 1.001.
        magnitude = max(-self._low, self._high) / self._step
        digits = max(math.floor(math.log10(magnitude)) + 2, 4)
        return [(self.position(value), number(value, digits)) for value in values]


def _round_step(rough: float) -> float:
    """The least of 1, 2, 5, 10, 20, ..., or of their tenths and so on, that is about `rough` or more."""
    power = 10.0 ** math.floor(math.log10(rough))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * 0.999)


class LogScale:
    """Whole decades, above a floor of its own for zero where there is one.

    For the values 0, 0.02 and 30, the ticks are 0, 1e-2, 1e-1, 1, 10 and 100.
    """

    def __init__(self, values: Sequence[float]) -> None:
        exponents = [math.log10(value) for value in values if 0 < value < math.inf]
        self._low = math.floor(min(exponents, default=0))
        self._high = max(math.ceil(max(exponents, default=0)), self._low + 1)
        self._floor = 0.1 if any(value <= 0 for value in values) else 0

    def position(self, value: float) -> float:
        return 0 if value <= 0 else min(self._decade(math.log10(value)), 1)

    def ticks(self) -> list[Tick]:
        decades = range(self._low, self._high + 1, math.ceil((self._high - self._low) / 7))
        ticks = [(self._decade(e), f"{10**e:,}" if 0 <= e <= 4 else f"1e{e}") for e in decades]
        return [(0, "0"), *ticks] if self._floor else ticks

    def _decade(self, exponent: float) -> float:
        return self._floor + (1 - self._floor) * (exponent - self._low) / (self._high - self._low)


def named_ticks(names: Sequence[str], most: int) -> list[Tick]:
    """Labels for evenly spaced things, thinned to at most `most`."""
    indices = range(0, len(names), math.ceil(len(names) / most) or 1)
    return [((index + 0.5) / len(names), names[index]) for index in indices]
