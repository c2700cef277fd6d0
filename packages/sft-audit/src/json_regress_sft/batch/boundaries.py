"""Where packed sources start, from whichever columns a trainer left in the rows.

Each of these says that a row of five tokens has sources that start at 0 and at 3:

    position_ids  0 1 2 0 1      seq_lengths    3 2        attention_mask  1 1 1 2 2
    seq_idx       0 0 0 1 1      cu_seq_lens_q  0 3 5

Every column that a row has is read, and the row is `broken` if they disagree.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from json_regress_sft.batch.tokens import Tokens
from json_regress_sft.contract import IGNORE
from json_regress_sft.data.rows import BOUNDARIES, MASK, Ragged, Rows
from json_regress_sft.runs import (
    NO_INTS,
    NO_RUNS,
    Bools,
    Ints,
    Runs,
    changes,
    changes_next,
    flags,
    offsets_of,
)


class ColumnReading(NamedTuple):
    """What one column says."""

    given: Bools
    """The rows that have the column."""
    sound: Bools
    """Those in which it makes sense."""
    starts: Ints
    """The positions at which sources start in the sound rows, in any order."""
    ends: Ints
    """For each row, the position up to which the column accounts for the tokens."""


@dataclass(frozen=True)
class Boundaries:
    starts: Ints
    """The first token of every source that has any beside padding, in rows whose columns agree."""
    given: dict[str, Bools]
    """For each column that is evidence, the rows in which it is."""
    broken: Bools
    padding: Runs
    """Tokens after a row's last source that the columns set apart as padding."""


def read_columns(rows: Rows, tokens: Tokens) -> dict[str, ColumnReading]:
    """What each boundary column says, by its name."""
    columns = {name: rows.arrays[name].only(tokens.audited) for name in BOUNDARIES if name in rows.arrays}
    if columns.keys() >= {"cu_seq_lens_q", "position_ids"}:
        totals = columns["cu_seq_lens_q"]
        columns["cu_seq_lens_q"] = totals.only(
            ~(columns["position_ids"].present & _of_a_batch(totals, tokens))
        )
    return {name: _READERS[name](column, tokens) for name, column in columns.items()}


def _of_a_batch(totals: Ragged, tokens: Tokens) -> Bools:
    """The rows whose totals index a batch of such rows laid end to end. They do not say which row this is."""
    rows = np.repeat(np.arange(len(totals.present)), totals.lengths)
    values, lengths = totals.values, tokens.lengths[rows]
    ends_a_later_row = changes_next(rows) & (values > lengths) & (values % lengths == 0)
    count = len(totals.present)
    return flags(count, rows[ends_a_later_row]) & flags(count, rows[values == lengths])


def _from_breaks(column: Ragged, tokens: Tokens, step: int) -> ColumnReading:
    """A column with a value for each token, which rises by `step` within a source."""
    sound = column.present & (column.lengths == tokens.lengths)
    fitting = column.only(sound)
    breaks = np.flatnonzero(np.diff(fitting.values) != step) + 1
    rows = fitting.offsets.searchsorted(breaks, "right") - 1
    starts = np.append(tokens.starts[sound], breaks - fitting.offsets[rows] + tokens.starts[rows])
    return ColumnReading(column.present, sound, starts, tokens.ends)


def _from_positions(column: Ragged, tokens: Tokens) -> ColumnReading:
    return _from_breaks(column, tokens, 1)


def _from_indices(column: Ragged, tokens: Tokens) -> ColumnReading:
    return _from_breaks(column, tokens, 0)


def _from_lengths(column: Ragged, tokens: Tokens) -> ColumnReading:
    rows = np.repeat(np.arange(len(column.present)), column.lengths)
    lengths = np.clip(column.values.astype(np.int64), -1, tokens.lengths[rows] + 1)
    passed = offsets_of(lengths)
    totals = np.diff(passed[column.offsets])
    sound = column.present & (totals <= tokens.lengths) & ~flags(len(totals), rows[lengths < 0])
    starts = passed[:-1] - passed[column.offsets[rows]] + tokens.starts[rows]
    ends = tokens.starts + totals
    rest = ends[sound & (ends < tokens.ends)]
    return ColumnReading(column.present, sound, np.append(starts[sound[rows] & (lengths > 0)], rest), ends)


def _from_totals(column: Ragged, tokens: Tokens) -> ColumnReading:
    """A column of running totals, which must start at 0. Their differences are the lengths."""
    totals = np.clip(column.values.astype(np.int64), -1, len(tokens.ids) + 1)
    lengths = np.diff(totals, prepend=0)
    firsts = column.offsets[:-1][column.lengths > 0]
    lengths[firsts] = np.where(totals[firsts] == 0, 0, -1)
    return _from_lengths(Ragged(lengths, column.offsets, column.present), tokens)


_READERS = {
    "position_ids": _from_positions,
    "seq_idx": _from_indices,
    "cu_seq_lens_q": _from_totals,
    "seq_lengths": _from_lengths,
    # These two are torchtune's. Its padding is a last length, through which the positions count on.
    "input_pos": _from_positions,
    "seq_lens": _from_lengths,
}


def _from_mask(rows: Rows, tokens: Tokens, wanted: Bools) -> ColumnReading:
    """A mask of runs 1, 2, 3, ... with zeros only at the row's ends."""
    column = rows.arrays[MASK].only(wanted & tokens.audited)
    reading = _from_indices(column, tokens)
    starts = np.unique(reading.starts)
    owners, values = tokens.row_of(starts), column.spread(tokens.lengths, 0)[starts].astype(np.int64)
    first, last = changes(owners), changes_next(owners)
    before = np.where(first, 0, np.roll(values, 1))
    inner_zero = (values == 0) & ~first & ~last
    wrong = inner_zero | ((values != 0) & (values != before + 1))
    sound = reading.sound & ~flags(len(rows), owners[wrong])
    return ColumnReading(sound, sound, starts[sound[owners]], tokens.ends)


def resolve_boundaries(
    rows: Rows, tokens: Tokens, columns: dict[str, ColumnReading], mask_segments: bool
) -> Boundaries:
    """Drop the sources that are only padding, and hold the columns to one another."""
    ends_padding = _trailing_padding(rows, tokens, columns)
    padding = tokens.unattended | ends_padding
    columns = {name: _without_padding(reading, tokens, padding) for name, reading in columns.items()}
    if MASK in rows.arrays and (mask_segments or (tokens.odd_mask and "position_ids" in columns)):
        numbered = mask_segments | (tokens.per_row(tokens.odd_mask) > 0)
        mask = _without_padding(_from_mask(rows, tokens, numbered), tokens, padding)
        if not mask_segments:
            positions = columns["position_ids"]
            _, disagree = _agreement(tokens, [mask, positions])
            agreed = mask.sound & positions.sound & ~disagree
            mask = ColumnReading(agreed, agreed, mask.starts[agreed[tokens.row_of(mask.starts)]], mask.ends)
        columns[MASK] = mask
    starts, broken = _agreement(tokens, list(columns.values()))
    given = {name: reading.given for name, reading in columns.items()}
    return Boundaries(starts[~broken[tokens.row_of(starts)]], given, broken, ends_padding)


def _trailing_padding(rows: Rows, tokens: Tokens, columns: dict[str, ColumnReading]) -> Runs:
    """Where no mask tells: last sources that hold one id over and over, with no label."""
    if not columns:
        return NO_RUNS
    starts = np.concatenate([reading.starts for reading in columns.values()])
    owners = tokens.row_of(starts)
    lasts = tokens.ends[owners] - 1
    alike = (starts > tokens.starts[owners]) & (tokens.ids[starts] == tokens.ids[lasts])
    if MASK in rows.arrays:
        # LLaMA-Factory attends to its pads, and gives each of them the position 0.
        declared = flags(len(rows), rows.spans.rows)
        marks_padding = tokens.unattended.holds(lasts) | declared[owners]
        alike &= ~(rows.arrays[MASK].present[owners] & marks_padding)
    if "seq_lengths" in columns:
        # A listed source of one token lost its label to the collator, and is no sign of padding.
        alike &= (
            (starts < lasts)
            | (columns["seq_lengths"].ends[owners] <= lasts)
            | ~columns["seq_lengths"].given[owners]
        )
    starts, lasts = (part[alike & (tokens.labels[lasts] == IGNORE)] for part in (starts, lasts))
    if not len(starts):
        return NO_RUNS
    repeats = Runs.where(~changes(tokens.ids))
    uniform = (repeats.skip(starts + 1) > lasts) & (tokens.supervised.first_from(starts) > lasts)
    return Runs.cover(starts[uniform], lasts[uniform] + 1)


def _without_padding(reading: ColumnReading, tokens: Tokens, padding: Runs) -> ColumnReading:
    starts = padding.skip(reading.starts)
    starts = np.sort(starts[starts < tokens.ends[tokens.row_of(reading.starts)]], kind="stable")
    complete = padding.skip(reading.ends) >= tokens.ends
    return ColumnReading(reading.given, reading.sound & complete, starts[changes(starts)], reading.ends)


def _agreement(tokens: Tokens, columns: list[ColumnReading]) -> tuple[Ints, Bools]:
    """The starts that any column gives, and the rows in which a column is unsound or gives others."""
    broken = np.zeros(len(tokens.audited), bool)
    if not columns:
        return NO_INTS, broken
    voters = np.zeros(len(broken), np.int64)
    for reading in columns:
        broken |= reading.given & ~reading.sound
        voters += reading.given
    starts, votes = np.unique(np.concatenate([reading.starts for reading in columns]), return_counts=True)
    rows = tokens.row_of(starts)
    broken[rows[votes != voters[rows]]] = True
    return starts, broken
