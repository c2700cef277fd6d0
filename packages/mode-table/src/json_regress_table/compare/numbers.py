"""Numbers that are written as text, as in CSV.

A column is numeric only if every cell on both sides is a plain number, which is one as JSON writes it:

    1.50   -3   2e-5        numeric, so `1.50` equals `1.5`
    1.50   007              text, since `007` may be a code: `1.50` differs from `1.5`
"""

import contextlib
import itertools
import math
import re
import threading
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from json_regress.executor import on_threads
from json_regress_table.compare.findings import Cell
from json_regress_table.model.arrays import (
    Cells,
    from_numpy,
    from_texts,
    mask_of,
    numbers_of,
    repeated,
    text_of,
)
from json_regress_table.model.table import Table, common_spans, same_cells
from json_regress_table.model.types import UNIT_DIGITS, Type, convert, is_number
from json_regress_tensor.api import Array, Tolerances

# The bounds are about those of a double. They keep exact arithmetic on any two such numbers cheap.
_WHOLE = r"-?(0|[1-9]\d{0,79})"
_PLAIN = _WHOLE + r"(\.\d{1,80})?([eE][+-]?(\d{1,2}|[0-2]\d\d|3[0-2]\d))?"
_FLOATING = _PLAIN + "|(?i:nan|-?inf|-?infinity)"


def _misfits(cells: Cells, pattern: str) -> Array:
    """The cells that one of the three patterns does not match, by index. A null is none of them."""
    unsure = np.flatnonzero(~_is_usual(cells, points=0 if pattern == _WHOLE else 1))
    if not len(unsure):
        return unsure
    is_misfit = pc.invert(pc.match_substring_regex(cells.take(from_numpy(unsure)), f"^({pattern})$"))
    return unsure[mask_of(is_misfit)]


def _is_usual(cells: Cells, points: int) -> Array:
    """Which cells are like `-12.5`, with at most so many points. It takes a third of a pattern's time.

    A digit weighs nothing, a point 1 and any other byte 2. So a cell's weight tells what it holds.
    """
    offsets, text = text_of(cells)
    if not len(text):
        return np.zeros(len(cells), bool)
    starts, ends = offsets[:-1], offsets[1:]
    # The spare weight at the end is for the empty cells there.
    weights = np.zeros(len(text) + 1, np.uint8)
    np.greater(text - np.uint8(ord("0")), 9, out=weights[:-1].view(bool))
    weights += weights
    weights[:-1] -= text == ord(".")
    is_negative = text.take(starts, mode="clip") == ord("-")
    first = starts + is_negative
    is_usual: Array = (first < ends) & (ends - starts <= 80)
    is_usual &= np.add.reduceat(weights, starts, dtype=np.uint8) <= np.where(is_negative, 2 + points, points)
    is_usual &= (weights.take(first, mode="clip") == 0) & (weights[ends - 1] == 0)
    starts_with_zero = text.take(first, mode="clip") == ord("0")
    is_usual &= ~starts_with_zero | (first + 1 == ends) | (weights.take(first + 1, mode="clip") == 1)
    return is_usual


def canonical(cells: Cells) -> Cells:
    """Plain numbers, each in the one spelling of its value: `1.50` and `15e-1` both become `1.5`."""
    has_exponent = from_numpy(mask_of(pc.match_substring_regex(cells, "[eE]")))
    if has_exponent.true_count:
        in_full = from_texts(format(Decimal(text), "f") for text in cells.filter(has_exponent).to_pylist())
        cells = pc.replace_with_mask(cells, has_exponent, in_full)
    cells = pc.replace_substring_regex(cells, r"(\.\d*[1-9])0+$|\.0+$", r"\1", max_replacements=1)
    return pc.replace_substring_regex(cells, "^-0$", "0", max_replacements=1)


def parse(cells: Cells, to: Type) -> Cells:
    """Text as the type that the other side has. It raises `pa.ArrowException` if a cell is not of it."""
    if is_number(to) or pa.types.is_temporal(to) or pa.types.is_boolean(to):
        # R writes a null as `NA`. Only in a column of text could that be a value.
        is_missing = pc.equal(cells, repeated("NA", 1)[0])
        if is_missing.true_count:
            cells = pc.if_else(is_missing, repeated(None, 1)[0], cells)
    if cells.null_count == len(cells):
        return pa.nulls(len(cells), to)
    if pa.types.is_floating(to):
        return _parse_floats(cells, to)
    if is_number(to) and len(_misfits(cells, _WHOLE)):
        if len(_misfits(cells, _PLAIN)):
            raise pa.ArrowInvalid("not a plain number")
        cells = canonical(cells)
    if pa.types.is_decimal(to):
        # pyarrow lets a number that is too long wrap around.
        fitting = rf"^-?(0|\d{{0,{max(to.precision - to.scale, 0)}}})(\.\d{{0,{max(to.scale, 0)}}})?$"
        if pc.match_substring_regex(cells, fitting).false_count:
            raise pa.ArrowInvalid("a number that the type cannot hold")
    elif pa.types.is_timestamp(to):
        with contextlib.suppress(pa.ArrowInvalid):
            return cells.cast(to)
        # pyarrow refuses more digits than the unit has, even if they are zeros.
        cells = pc.replace_substring_regex(cells, rf"(\.\d{{{UNIT_DIGITS[to.unit]}}})0+(\D|$)", r"\1\2")
    elif pa.types.is_time(to):
        on_a_day = pc.replace_substring_regex(cells, "^", "1970-01-01 ", max_replacements=1)
        return on_a_day.cast(pa.timestamp("ns")).cast(to)
    elif pa.types.is_nested(to) or pa.types.is_duration(to):
        raise pa.ArrowInvalid("text has no one way to write this type")
    return convert(cells, to)


def _parse_floats(cells: Cells, to: Type) -> Cells:
    """A fraction is rounded to the nearest float. An integer is not, and no number becomes 0 or infinite.

    But an integer may be a float as it is printed: pyarrow writes the float32 123456792 as `123456790`.
    """
    if len(_misfits(cells, _FLOATING)):
        raise pa.ArrowInvalid("not a plain number")
    floats = cells.cast(to)
    numbers = numbers_of(floats)
    zeros = cells.filter(from_numpy(numbers == 0))
    if pc.match_substring_regex(zeros, "^[^eE]*[1-9]").true_count:
        raise pa.ArrowInvalid("a number that the type cannot hold")
    is_large = np.abs(numbers) >= 2 ** (np.finfo(numbers.dtype).nmant + 1)
    if is_large.any():
        is_large &= mask_of(floats.is_valid())
        for text, number in zip(
            cells.filter(from_numpy(is_large)).to_pylist(), numbers[is_large], strict=True
        ):
            if not text.lstrip("-").isdigit() and not math.isinf(number):
                continue
            if Decimal(text) not in (float(number), Decimal(np.format_float_scientific(number))):
                raise pa.ArrowInvalid("a number that the type cannot hold")
    return floats


def is_below_one(table: Table, name: str, row: int) -> bool:
    """Whether a cell is a plain number between -1 and 1. A float refuses one only for being too small."""
    (text,) = (text for cells in table.read(name, range(row, row + 1)) for text in cells.to_pylist())
    return bool(re.fullmatch(_PLAIN, text)) and abs(float(text)) < 1


def first_unparsed(table: Table, name: str, to: Type) -> int | None:
    """The first row of a text column that `parse` refuses, counted from 0."""

    def is_refused(cells: Cells) -> bool:
        try:
            parse(cells, to)
        except pa.ArrowException:
            return True
        return False

    start = 0
    for cells in table.read(name):
        if is_refused(cells):
            while len(cells) > 1:
                half = len(cells) // 2
                start, cells = (
                    (start, cells[:half]) if is_refused(cells[:half]) else (start + half, cells[half:])
                )
            return start
        start += len(cells)
    return None


def _has_fractions(cells: Cells) -> bool:
    """An exponent counts as one. `7.0` does not, since pandas writes integers so if a null is among them."""
    text = text_of(cells)[1]
    if not any((text == sign).any() for sign in b".eE"):
        return False
    # The pattern is slow, and a floating column mostly shows in its first cells.
    return any(pc.match_substring_regex(some, r"[eE]|\.0*[1-9]").true_count for some in (cells[:64], cells))


class _Seen(NamedTuple):
    """What some rows of a column hold, up to the first cell that is not a number."""

    has_numbers: bool
    has_fractions: bool
    stray: Cell | None


class TextNumbers:
    """Whether a column that is text on both sides is numeric.

    Finding out takes a pass over both sides, and matters only where the text differs. So it is put off
    until someone asks.
    """

    def __init__(
        self, tables: tuple[Table, Table], name: str, whole: Tolerances, floating: Tolerances, threads: int
    ) -> None:
        self._tables, self._name, self._threads = tables, name, threads
        self._tolerances = {"int64": whole, "float64": floating}
        self._lock = threading.Lock()
        self._dtype = ""
        self.stray: Cell | None = None
        """The first cell that is not a number, if it was looked for and the column starts with numbers."""

    def dtype(self) -> str:
        """`int64` if every cell is an integer, of any size, `float64` if a number, and else `string`."""
        with self._lock:
            self._dtype = self._dtype or self._classify()
            return self._dtype

    def tolerances(self) -> Tolerances:
        return self._tolerances.get(self.dtype(), Tolerances())

    def _spans(self) -> Iterator[tuple[Table, range]]:
        """Every row of both sides, a chunk or so at a time, but only once those that the two share."""
        expected, actual = self._tables
        for start, stop in itertools.pairwise(expected.starts):
            yield expected, range(start, stop)
        for span in common_spans(expected, actual):
            if not same_cells(expected, actual, self._name, span):
                yield actual, span
        yield actual, range(expected.rows, actual.rows)

    def _classify(self) -> str:
        # A column of text shows in its first rows, so those are read before any thread is started.
        first, *others = self._spans()
        has_numbers = has_fractions = False
        with contextlib.closing(on_threads(self._look, others, self._threads)) as later:  # type: ignore[type-var]
            for seen in itertools.chain([self._look(first)], later):
                has_numbers |= seen.has_numbers
                has_fractions |= seen.has_fractions
                if seen.stray:
                    self.stray = seen.stray if has_numbers else None
                    return "string"
        return "float64" if has_fractions else "int64"

    def _look(self, part: tuple[Table, range]) -> _Seen:
        table, span = part
        start, has_numbers, has_fractions = span.start, False, False
        for cells in table.read(self._name, span):
            if len(misfits := _misfits(cells, _PLAIN)):
                first = int(misfits[0])
                has_numbers |= cells[:first].null_count < first
                return _Seen(has_numbers, has_fractions, Cell(table.source.side, start + first + 1))
            has_numbers |= cells.null_count < len(cells)
            has_fractions = has_fractions or _has_fractions(cells)
            start += len(cells)
        return _Seen(has_numbers, has_fractions, None)
