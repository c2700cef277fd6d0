"""Comparing the paired cells of one column, a batch at a time.

Lists and structs are taken apart down to flat arrays, which the numeric kernel or Arrow judges at once:

    expected  [[1.0, 2.0], null, [3.0],      [4.0]]
    actual    [[1.0, 2.5], [],   [3.0, 0.0], [4.0]]

The second row fails on its null and the third on its length. The others give [1.0, 2.0, 4.0] against
[1.0, 2.5, 4.0], and a `_Place` leads from the failing element back to `[1]` of the first row.
"""

import math
import sys
from collections import defaultdict
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from json_regress_table.compare.columns import ColumnPair
from json_regress_table.compare.findings import Sample, shown_pair
from json_regress_table.compare.numbers import TextNumbers, canonical
from json_regress_table.model.arrays import Cells, from_numpy, lengths_of, mask_of, numbers_of, offsets_of
from json_regress_table.model.types import UNIT_DIGITS
from json_regress_tensor.api import (
    Array,
    Task,
    Tolerances,
    WorstError,
    errors_of,
    measure_rows,
    passing_relative,
    spell,
)

_EXACT_DOUBLES = 2.0**53
RowNumbers = range | Array
"""Where in its table each row of a batch lies, counted from 0."""


class Tally(msgspec.Struct):
    """What was found in one column. It does not depend on how the rows were cut into batches."""

    max_samples: int
    measures_size: bool = False
    """Whether to find the size of the values too, which only calibration needs."""
    mismatched: int = 0
    samples: list[Sample] = msgspec.field(default_factory=list)
    worst: Sample | None = None
    passing_absolute: float = 0.0
    """Infinite once something differs that no such tolerance passes."""
    passing_relative: float = 0.0
    relative_l2: float = 0.0
    respelled: int = 0
    errors: dict[tuple[str, str], WorstError] = msgspec.field(default_factory=dict)
    """By leaf, and `float64` or `int64`. Passing cells count."""

    def fresh(self) -> "Tally":
        return Tally(self.max_samples, self.measures_size)

    def add(self, other: "Tally") -> None:
        self.mismatched += other.mismatched
        self.respelled += other.respelled
        self.samples = sorted(self.samples + other.samples, key=lambda each: each.row)[: self.max_samples]
        self.passing_absolute = max(self.passing_absolute, other.passing_absolute)
        self.passing_relative = max(self.passing_relative, other.passing_relative)
        self.relative_l2 = max(self.relative_l2, other.relative_l2)
        if other.worst:
            self.note_worst(other.worst)
        for leaf, error in other.errors.items():
            self.note_error(leaf, error)

    def note_worst(self, sample: Sample) -> None:
        def badness(each: Sample) -> tuple[float, int]:
            return math.inf if each.absolute_error == "Infinity" else each.absolute_error, -each.row

        if self.worst is None or badness(sample) > badness(self.worst):
            self.worst = sample

    def note_error(self, leaf: tuple[str, str], error: WorstError) -> None:
        self.errors[leaf] = error.merged(self.errors.get(leaf))


class _Place(NamedTuple):
    """How some values were reached from those of `parent`: by a field, a choice among them, or flattening."""

    parent: "_Place | None" = None
    field: str | None = None
    picks: Array | None = None
    offsets: Array | None = None

    def in_parent(self, indices: Array) -> Array:
        if self.offsets is not None:
            return np.searchsorted(self.offsets, indices, "right") - 1
        return indices if self.picks is None else self.picks[indices]

    def rows(self, indices: Array) -> Array:
        return indices if self.parent is None else self.parent.rows(self.in_parent(indices))

    def path(self, index: int) -> str:
        if self.parent is None:
            return ""
        above = int(self.in_parent(np.array([index]))[0])
        if self.offsets is not None:
            return f"{self.parent.path(above)}[{index - self.offsets[above]}]"
        return self.parent.path(above) + ("" if self.field is None else f".{self.field}")


class _Values(NamedTuple):
    """Equally many values of one type from each side."""

    expected: Cells
    actual: Cells
    name: str
    place: _Place

    def where(self, mask: Array) -> "_Values":
        if mask.all():
            return self
        picks = np.flatnonzero(mask)
        chosen = from_numpy(picks)
        place = _Place(self.place, picks=picks)
        return _Values(self.expected.take(chosen), self.actual.take(chosen), self.name, place)

    def unequal(self) -> "_Values":
        return self.where(mask_of(pc.not_equal(self.expected, self.actual)))


class _Failed(NamedTuple):
    """Those of `values` that fail. Their errors, if they have any, are counted in `unit`."""

    values: _Values
    indices: Array
    errors: Array | None = None
    unit: Fraction = Fraction(1)


def compare_cells(
    pair: ColumnPair, expected: Cells, actual: Cells, rows: RowNumbers, actual_rows: RowNumbers, tally: Tally
) -> None:
    """Add to `tally` what differs between two batches of a column. `rows` must be rising."""
    if not expected.equals(actual):
        batch = _Batch(pair, tally.fresh())
        batch.compare(_Values(expected, actual, pair.name, _Place()))
        tally.add(batch.finish(rows, actual_rows))


def failing_rows(pair: ColumnPair, expected: Cells, actual: Cells) -> Array:
    """A mask of the pairs of cells that fail."""
    batch = _Batch(pair, Tally(0))
    batch.compare(_Values(expected, actual, pair.name, _Place()))
    return batch.failing(len(expected))


class _Batch:
    def __init__(self, pair: ColumnPair, tally: Tally) -> None:
        self._pair, self._tally = pair, tally
        self._failed: list[_Failed] = []

    @np.errstate(all="ignore")
    def compare(self, values: _Values) -> None:
        kind = values.expected.type
        if values.expected.null_count or values.actual.null_count:
            has_expected, has_actual = mask_of(values.expected.is_valid()), mask_of(values.actual.is_valid())
            self._fail(values, has_expected != has_actual)
            values = values.where(has_expected & has_actual)
        if not len(values.expected):
            return
        if types.is_struct(kind):
            for name, expected, actual in zip(
                kind.names, values.expected.flatten(), values.actual.flatten(), strict=True
            ):
                self.compare(_Values(expected, actual, f"{values.name}.{name}", _Place(values.place, name)))
        elif types.is_large_list(kind):
            self._lists(values)
        elif types.is_floating(kind):
            tolerances = self._pair.tolerances[values.name]
            self._judge(values, numbers_of(values.expected), numbers_of(values.actual), tolerances)
        elif len((values := values.unequal()).expected):
            if types.is_integer(kind) or types.is_temporal(kind) or types.is_decimal(kind):
                expected, actual = _whole_numbers(values.expected), _whole_numbers(values.actual)
                self._judge(values, expected, actual, self._pair.tolerances[values.name], _unit(kind))
            elif self._pair.numbers and self._pair.is_numeric_text():
                self._written_numbers(values, self._pair.numbers)
            else:
                self._fail(values, np.ones(len(values.expected), bool))

    def _fail(self, values: _Values, mask: Array) -> None:
        """Note differences that have no error, and that no tolerance passes."""
        if mask.any():
            self._failed.append(_Failed(values, np.flatnonzero(mask)))
            self._tally.passing_absolute = self._tally.passing_relative = math.inf

    def _lists(self, values: _Values) -> None:
        is_as_long = lengths_of(values.expected) == lengths_of(values.actual)
        self._fail(values, ~is_as_long)
        values = values.where(is_as_long)
        if types.is_floating(values.expected.type.value_type):
            tolerances = self._pair.tolerances[values.name]
            if tolerances.relative_l2 or tolerances.row_relative_l2:
                values = values.where(~self._pass_as_vectors(values, tolerances))
        place = _Place(values.place, offsets=offsets_of(lengths_of(values.expected)))
        self.compare(_Values(values.expected.flatten(), values.actual.flatten(), values.name, place))

    def _pass_as_vectors(self, values: _Values, tolerances: Tolerances) -> Array:
        """Which lists of floats pass when each is judged as a tensor. One that holds a null does not."""
        lengths = lengths_of(values.expected)
        passed, is_whole = np.zeros(len(lengths), bool), np.ones(len(lengths), bool)
        for lists in (values.expected, values.actual):
            if (elements := lists.flatten()).null_count:
                is_whole[np.repeat(np.arange(len(lengths)), lengths)[mask_of(elements.is_null())]] = False
        for length in np.unique(lengths[is_whole & (lengths > 0)]):
            chosen = is_whole & (lengths == length)
            group = values.where(chosen)
            expected = numbers_of(group.expected.flatten()).reshape(-1, length)
            actual = numbers_of(group.actual.flatten()).reshape(-1, length)
            measures = measure_rows(expected, actual, Task(tolerances, equal_nan=True))
            passed[chosen] = measures.passed(tolerances)
            self._tally.note_error((values.name, "float64"), WorstError(float(measures.max_error.max())))
            worst = measures.relative_l2[~passed[chosen]].max(initial=0)
            self._tally.relative_l2 = max(self._tally.relative_l2, float(worst))
        return passed

    def _written_numbers(self, values: _Values, numbers: TextNumbers) -> None:
        """Numbers whose texts differ. Doubles decide, unless they have lost the digits that matter."""
        tolerances, is_whole = numbers.tolerances(), numbers.dtype() == "int64"
        expected = numbers_of(values.expected.cast(pa.float64()))
        actual = numbers_of(values.actual.cast(pa.float64()))
        is_close = expected == actual
        if is_whole:
            is_close |= np.maximum(np.abs(expected), np.abs(actual)) >= _EXACT_DOUBLES
        if not is_close.all():
            is_apart, dtype = ~is_close, numbers.dtype()
            expected, actual = expected[is_apart].astype(dtype), actual[is_apart].astype(dtype)
            self._judge(values.where(is_apart), expected, actual, tolerances)
        if not is_close.any():
            return
        close = values.where(is_close)
        is_respelled = mask_of(pc.equal(canonical(close.expected), canonical(close.actual)))
        self._tally.respelled += int(is_respelled.sum())
        self._long_numbers(close.where(~is_respelled), tolerances)

    def _long_numbers(self, values: _Values, tolerances: Tolerances) -> None:
        """Each pair as two integers, in units of the last digit that either has."""
        texts = zip(values.expected.to_pylist(), values.actual.to_pylist(), strict=True)
        pairs = [(Decimal(expected), Decimal(actual)) for expected, actual in texts]
        by_exponent = defaultdict(list)
        for index, pair in enumerate(pairs):
            by_exponent[min(int(number.as_tuple().exponent) for number in pair)].append(index)
        for exponent, indices in by_exponent.items():
            unit = Fraction(10) ** exponent
            whole = np.array(
                [[int(Fraction(number) / unit) for number in pairs[at]] for at in indices], object
            )
            chosen = np.zeros(len(pairs), bool)
            chosen[indices] = True
            self._judge(values.where(chosen), whole[:, 0], whole[:, 1], tolerances, unit)

    def _judge(
        self,
        values: _Values,
        expected: Array,
        actual: Array,
        tolerances: Tolerances,
        unit: Fraction = Fraction(1),
    ) -> None:
        """Hand numbers to the kernel: floats, or whole numbers that count in `unit`."""
        tally, is_floating = self._tally, expected.dtype.kind == "f"
        errors = errors_of(expected, actual, equal_nan=True)
        # The tolerance counts as it was written: 1.10 against 1.11 in a decimal column passes at 0.01.
        absolute: Any = tolerances.absolute if is_floating else Fraction(repr(tolerances.absolute)) / unit
        outside = errors.outside(absolute, tolerances.relative)
        if errors.broken is not None:
            self._fail(values, errors.broken)
        is_moment = types.is_temporal(values.expected.type) and not types.is_duration(values.expected.type)
        size = _typical(expected, unit) if tally.measures_size and not is_moment else 0.0
        largest = WorstError(_tolerance_for(errors.error.max(), unit), size=size)
        tally.note_error((values.name, "float64" if is_floating else "int64"), largest)
        if outside.any():
            indices = np.flatnonzero(outside)
            failing = errors_of(expected[indices], actual[indices], equal_nan=True)
            self._failed.append(_Failed(values, indices, failing.error, unit))
            tally.passing_absolute = max(tally.passing_absolute, _tolerance_for(failing.error.max(), unit))
            relative = math.inf if is_moment else passing_relative(failing, 0.0)
            tally.passing_relative = max(tally.passing_relative, relative)

    def failing(self, rows: int) -> Array:
        fails = np.zeros(rows, bool)
        for failed in self._failed:
            fails[failed.values.place.rows(failed.indices)] = True
        return fails

    def finish(self, rows: RowNumbers, actual_rows: RowNumbers) -> Tally:
        tally = self._tally

        def sample(failed: _Failed, which: int) -> Sample:
            values, index = failed.values, int(failed.indices[which])
            row = values.place.rows(failed.indices[which : which + 1])[0]
            expected, actual = shown_pair(
                values.expected[index : index + 1],
                values.actual[index : index + 1],
                values.name,
                self._pair.secrets,
            )
            return Sample(
                row=int(rows[row]) + 1,
                actual_row=int(actual_rows[row]) + 1,
                at=values.place.path(index),
                expected=expected,
                actual=actual,
                absolute_error=None
                if failed.errors is None
                else _shown_error(failed.errors[which], failed.unit),
            )

        firsts: dict[int, tuple[_Failed, int]] = {}
        for failed in self._failed:
            in_rows = failed.values.place.rows(failed.indices)
            for which in np.flatnonzero(np.diff(in_rows, prepend=-1))[: tally.max_samples].tolist():
                firsts.setdefault(int(in_rows[which]), (failed, which))
            if failed.errors is not None:
                tally.note_worst(sample(failed, int(failed.errors.argmax())))
        tally.mismatched = int(self.failing(len(rows)).sum())
        tally.samples = [sample(*firsts[row]) for row in sorted(firsts)[: tally.max_samples]]
        return tally


def _whole_numbers(cells: Cells) -> Array:
    """Integers, times in their own unit, or decimals without their point."""
    if not types.is_decimal(cells.type):
        return numbers_of(cells)
    width = cells.type.byte_width
    words = np.frombuffer(cells.buffers()[1], "<i8", len(cells) * width // 8, cells.offset * width)
    words = words.reshape(len(cells), -1)
    if (words[:, 1:] == words[:, :1] >> 63).all():
        return words[:, 0]
    return np.array([int.from_bytes(number.tobytes(), "little", signed=True) for number in words], object)


def _unit(kind: Any) -> Fraction:
    """What 1 stands for in `_whole_numbers`. Times are in seconds."""
    if types.is_date(kind):
        return Fraction(86_400)
    if types.is_temporal(kind):
        return Fraction(10) ** -UNIT_DIGITS[kind.unit]
    return Fraction(10) ** -kind.scale if types.is_decimal(kind) else Fraction(1)


def _shown_error(error: Any, unit: Fraction) -> Any:
    if isinstance(error, float):
        return spell(float(error))
    exact = int(error) * unit
    return spell(int(exact) if exact.denominator == 1 else float(exact))


def _tolerance_for(error: Any, unit: Fraction) -> float:
    """The least `absolute` that passes an error."""
    if isinstance(error, float):
        return float(error)
    exact = int(error) * unit
    if exact >= sys.float_info.max:
        return math.inf
    nearest = float(exact)
    return nearest if Fraction(repr(nearest)) >= exact else math.nextafter(nearest, math.inf)


def _typical(numbers: Array, unit: Fraction) -> float:
    doubles = numbers.astype(np.float64)[None]
    typical = measure_rows(doubles, doubles, Task(Tolerances(), equal_nan=True, norms=True)).typical[0]
    return float(np.nan_to_num(typical)) * float(min(unit, Fraction(sys.float_info.max)))
