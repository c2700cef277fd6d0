"""The relative L2 error, `norm(e - a) / max(norm(e), norm(a))`, such that huge values hide nothing.

Take `expected = [-1e9, 3, 4]` and `actual = [-1e9, 3, 0]`. The plain quotient is 4e-9, although the 4 is
lost altogether. Leaving out the -1e9 as a mask would be a guess, and would pass a change to it. Instead
the pairs are summed in bands, by the smaller of their two magnitudes:

    band 0    below 1024          the pairs (3, 3) and (4, 0)    error 4 / 5
    band 30   2**29 to 2**30      the pair (-1e9, -1e9)          error 0

Going up, a band starts a new group if it lies `_APART` times above the root mean square of the group
before it. Otherwise it joins that group, so a tensor whose values are all large is still judged as one.
The result is the worst error of any group and of the whole, here 0.8. Grouping can only raise it.

Band 0 is never divided. If it were, the rounding noise around the ones of an identity matrix would be
judged against itself, and would always fail.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from json_regress_tensor.kernel.elementwise import Errors, as_doubles
from json_regress_tensor.model.dtypes import Array

HUGE = 1024.0
"""Where band 0 ends."""
_APART = 32

_SAFE_SUM = 2.0**400
"""Between this and its inverse, a sum of squares needs no scaling."""
_NO_EXPONENT = -10_000
_MAX_CELLS = 1 << 17

# The terms that are summed: e², a², (e-a)², e·a, and the square of the smaller magnitude.
_EXPECTED, _ACTUAL, _ERROR, _PRODUCT, _SMALLER = range(5)


class Sums(NamedTuple):
    """Sums over sets of pairs. A sum is `terms[term] * 4**exponent`, so that no square overflows."""

    terms: Array
    exponent: Array
    pairs: Array

    def plus(self, other: "Sums") -> "Sums":
        top = np.maximum(self.exponent, other.exponent)
        return Sums(self.scaled_to(top) + other.scaled_to(top), top, self.pairs + other.pairs)

    def scaled_to(self, exponent: Array) -> Array:
        terms: Array = np.ldexp(self.terms, 2 * (self.exponent - exponent))
        return terms

    def quotient(self) -> Array:
        """The plain relative L2 error, or NaN where both sides are all zeros."""
        larger = np.maximum(self.terms[_EXPECTED], self.terms[_ACTUAL])
        quotient: Array = np.sqrt(self.terms[_ERROR]) / np.sqrt(larger)
        return quotient

    def root_mean_square(self, term: int) -> Array:
        mean: Array = np.ldexp(np.sqrt(self.terms[term] / self.pairs), self.exponent)
        return mean


class Norms(NamedTuple):
    """One entry for each row that was summed."""

    relative_l2: Array
    """NaN where both sides are all zeros."""
    cosine: Array
    """NaN where either side is all zeros."""
    typical: Array
    """The root mean square of the lowest group of `expected`. It is zero only if all of `expected` is."""
    lowest_band: Array
    """The number of the lowest band that holds more than zeros."""


class Bands(NamedTuple):
    """The sums of some rows: a matrix with a row for each, and a column for each band that occurs."""

    numbers: Array
    """Rising. Band `n` above 0 holds magnitudes from `2**(n - 1)` up to `2**n`."""
    sums: Sums

    @classmethod
    def ordinary(cls, sums: Array, pairs: int) -> "Bands":
        """From the first four terms, unscaled, of rows that lie in band 0 alone."""
        # By the triangle inequality, the norm of the smaller magnitudes is at least this. Too high a figure
        # would let huge values join the group, and drown it.
        smaller = np.sqrt(np.maximum(sums[_EXPECTED], sums[_ACTUAL])) - np.sqrt(sums[_ERROR])
        terms = np.vstack([sums, np.maximum(smaller, 0) ** 2])[:, :, None]
        exponent = np.where(terms[_EXPECTED] + terms[_ACTUAL] > 0, 0, _NO_EXPONENT).astype(np.intc)
        return cls(np.zeros(1, np.intc), Sums(terms, exponent, np.full(exponent.shape, pairs)))

    def norms(self) -> Norms:
        whole = group = lowest = self._column(0)
        worst = np.full(len(whole.pairs), np.nan)
        is_lowest = np.ones(len(whole.pairs), bool)
        for column in range(1, len(self.numbers)):
            band = self._column(column)
            starts_at = 2.0 ** (int(self.numbers[column]) - 1)
            apart = (band.pairs > 0) & (group.root_mean_square(_SMALLER) <= starts_at / _APART)
            worst = np.where(apart, np.fmax(worst, group.quotient()), worst)
            group = _choose(apart, band, group.plus(band))
            is_lowest &= ~apart
            lowest = _choose(is_lowest, group, lowest)
            whole = whole.plus(band)
        expected, actual = np.sqrt(whole.terms[[_EXPECTED, _ACTUAL]])
        typical = np.fmax(lowest.root_mean_square(_EXPECTED), np.finfo(np.float64).smallest_subnormal)
        return Norms(
            np.fmax(worst, np.fmax(group.quotient(), whole.quotient())),
            whole.terms[_PRODUCT] / expected / actual,
            np.where(expected > 0, typical, 0.0),
            self.numbers[(self.sums.terms[_EXPECTED] + self.sums.terms[_ACTUAL] > 0).argmax(axis=1)],
        )

    def _column(self, column: int) -> Sums:
        return Sums(*(field[..., column] for field in self.sums))


def add_up(parts: Sequence[Bands]) -> Bands:
    """All the rows of all the parts, as one row."""
    if len(parts) == 1 and len(parts[0].sums.pairs) == 1:
        return parts[0]
    # Not `np.unique`, whose first call imports all of `numpy.ma`.
    numbers = np.flatnonzero(np.bincount(np.concatenate([part.numbers for part in parts])))
    column = np.concatenate([np.tile(numbers.searchsorted(p.numbers), len(p.sums.pairs)) for p in parts])
    cells = Sums(
        np.hstack([part.sums.terms.reshape(len(part.sums.terms), -1) for part in parts]),
        np.concatenate([part.sums.exponent.ravel() for part in parts]),
        np.concatenate([part.sums.pairs.ravel() for part in parts]),
    )
    top = np.full(len(numbers), _NO_EXPONENT, np.intc)
    np.maximum.at(top, column, cells.exponent)
    terms = np.array([np.bincount(column, term) for term in cells.scaled_to(top[column])])
    return Bands(numbers, Sums(terms[:, None], top[None], np.bincount(column, cells.pairs)[None]))


def row_norms(errors: Errors, length: int, totals: list[Bands] | None = None) -> Norms:
    """The norms of each run of `length` pairs. The sums of all the pairs are appended to `totals`."""
    norms = np.empty((len(Norms._fields), errors.error.size // length))
    for rows, bands in _sum_rows(errors, length):
        norms[:, rows] = bands.norms()
        if totals is not None:
            totals.append(add_up([bands]))
    return Norms(*norms)


def sum_all(errors: Errors, with_cosine: bool = True) -> Bands:
    """The sums of all the pairs. Leaving out the cosine saves a quarter of the work, and makes it NaN."""
    ((_, bands),) = _sum_rows(errors, errors.error.size, with_cosine)
    return bands


def _sum_rows(errors: Errors, length: int, with_cosine: bool = True) -> Iterator[tuple[Array, Bands]]:
    """The indices of some of the rows, and their sums, until every row has been given."""
    expected, actual, error = (
        as_doubles(values).reshape(-1, length) for values in (errors.expected, errors.actual, errors.error)
    )
    if expected.dtype.kind == "c":
        expected, actual = expected.view(np.float64), actual.view(np.float64)
        error = expected - actual
    products = _dot(expected, actual) if with_cosine else np.full(len(expected), np.nan)
    sums = [_dot(expected, expected), _dot(actual, actual), _dot(error, error), products]
    special = _needs_bands(expected, actual, sums[_EXPECTED], sums[_ACTUAL])
    if len(rows := np.flatnonzero(~special)):
        yield rows, Bands.ordinary(np.array(sums)[:, rows], expected.shape[1])
    if len(rows := np.flatnonzero(special)):
        for chosen, bands in _sum_bands(expected[rows], actual[rows], error[rows]):
            yield rows[chosen], bands


def _needs_bands(expected: Array, actual: Array, expected_sums: Array, actual_sums: Array) -> Array:
    """Which rows hold a huge pair, or have squares near the ends of a double's range."""
    larger = np.maximum(expected_sums, actual_sums)
    needs: Array = larger > _SAFE_SUM
    if (tiny := larger < 1 / _SAFE_SUM).any():
        needs[tiny] = expected[tiny].any(axis=1) | actual[tiny].any(axis=1)
    if (np.minimum(expected_sums, actual_sums) >= HUGE**2).any() and holds_huge(expected):
        needs |= ((np.abs(expected) >= HUGE) & (np.abs(actual) >= HUGE)).any(axis=1)
    return needs


def holds_huge(values: Array) -> bool:
    return bool(values.max() >= HUGE or values.min() <= -HUGE)


def _sum_bands(expected: Array, actual: Array, error: Array) -> Iterator[tuple[slice, Bands]]:
    """The slower, general way: each pair is added to the cell for its row and its band."""
    smaller = np.minimum(np.abs(expected), np.abs(actual))
    number = np.frexp(smaller)[1].astype(np.intp)
    np.copyto(number, 0, where=smaller < HUGE)
    occurs = np.bincount(number.ravel()) > 0
    numbers, column = np.flatnonzero(occurs), (np.cumsum(occurs) - 1)[number]
    # Many short rows with many bands would make a very large matrix, so it is made in pieces.
    step = _MAX_CELLS // len(numbers)
    for start in range(0, len(expected), step):
        rows = slice(start, start + step)
        shape = len(column[rows]), len(numbers)
        cell = (column[rows] + np.arange(shape[0])[:, None] * shape[1]).ravel()
        values = (side[rows].ravel() for side in (expected, actual, error, smaller))
        yield rows, Bands(numbers, _sum_cells(cell, shape, *values))


def _sum_cells(
    cell: Array, shape: tuple[int, int], expected: Array, actual: Array, error: Array, smaller: Array
) -> Sums:
    cells = shape[0] * shape[1]
    exponent = np.zeros(cells, np.intc)
    larger = np.maximum(np.abs(expected), np.abs(actual))
    if larger.max() > _SAFE_SUM**0.5 or ((larger < _SAFE_SUM**-0.5) & (larger > 0)).any():
        # Dividing by a power of two changes no digit. A difference that overflowed is taken again.
        peak = np.zeros(cells)
        np.maximum.at(peak, cell, larger)
        exponent = np.frexp(peak)[1]
        shift = -exponent[cell]
        expected, actual, error, smaller = (np.ldexp(v, shift) for v in (expected, actual, error, smaller))
        error = np.where(np.isinf(error), expected - actual, error)
    factors = (expected, expected), (actual, actual), (error, error), (expected, actual), (smaller, smaller)
    terms = np.array([np.bincount(cell, one * other, cells) for one, other in factors])
    exponent[terms[_EXPECTED] + terms[_ACTUAL] == 0] = _NO_EXPONENT
    pairs = np.bincount(cell, minlength=cells)
    return Sums(terms.reshape(-1, *shape), exponent.reshape(shape), pairs.reshape(shape))


def _choose(condition: Array, chosen: Sums, otherwise: Sums) -> Sums:
    return Sums(*(np.where(condition, one, other) for one, other in zip(chosen, otherwise, strict=True)))


def _dot(left: Array, right: Array) -> Array:
    """Of each row. Not `np.dot`, whose order of summing depends on how many threads BLAS has."""
    sums: Array = np.einsum("ij,ij->i", left, right)
    return sums
