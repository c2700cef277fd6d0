"""Axes: where a value lies, and which values to label."""

import math
from collections.abc import Iterable, Sequence

from json_regress.page.markup import number

Tick = tuple[float, str]
"""A position from 0 to 1, and its label."""


class LinearScale:
    def __init__(self, values: Iterable[float], whole: bool = False, rounded: bool = True) -> None:
        # Halved, so that the span between the extremes of a double is finite.
        finite = [value / 2 for value in values if math.isfinite(value)]
        self._low, self._high = min(finite, default=0), max(finite, default=0)
        if self._high - self._low <= max(abs(self._high) * 1e-9, 1e-300):
            pad = max(abs(self._high) / 1e3, 0.5)
            self._low, self._high = self._low - (pad if self._low else 0), self._high + pad
        rough = max((self._high - self._low) / 2.5, 1 if whole else 0)
        power = 10.0 ** math.floor(math.log10(rough))
        self._step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * 0.999) / 2
        if rounded and max(-self._low, self._high) < 1e306:
            self._low = math.floor(self._low / self._step) * self._step
            self._high = math.ceil(self._high / self._step) * self._step

    def position(self, value: float) -> float:
        return min(max((value / 2 - self._low) / (self._high - self._low), 0), 1)

    def ticks(self) -> list[Tick]:
        first, last = math.ceil(self._low / self._step - 1e-9), math.floor(self._high / self._step + 1e-9)
        values = [count * self._step * 2 for count in range(first, last + 1)]
        return [(self.position(value), number(value)) for value in values]


class LogScale:
    """Whole decades, above a floor of its own for zero where there is one."""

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
