"""Rows as every reader gives them: columns of flat values with offsets, not yet interpreted."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from json_regress_sft.data.ignored import Ignored
from json_regress_sft.runs import NO_INTS, Bools, Ints, offsets_of

IDS = "input_ids"
IDS_ALIAS = "tokens"
LABELS = "labels"
MASK = "attention_mask"
ASSISTANT_MASK, COMPLETION_MASK, LOSS_MASK = LOSS_MASKS = ("assistant_masks", "completion_mask", "loss_mask")
BOUNDARIES = ("position_ids", "seq_idx", "cu_seq_lens_q", "seq_lengths", "input_pos", "seq_lens")
ARRAYS = (IDS, LABELS, MASK, *LOSS_MASKS, *BOUNDARIES)
INTERVALS = {"spans": "role", "segments": "source_id"}
"""Each column of intervals, and the field that names one."""
BASELINE = "original_supervised_tokens"
NAME = "id"
COLUMNS = frozenset((*ARRAYS, *INTERVALS, BASELINE, NAME))
"""All that the checks read."""
SIDES = (None, "chosen", "rejected", "desirable", "undesirable")
NO_SIDE, CHOSEN, REJECTED, DESIRABLE, UNDESIRABLE = range(5)
"""A sample's side in preference data, as its place in `SIDES`."""


class Needs(NamedTuple):
    """What a reader is asked for."""

    groups: Sequence[Sequence[str]]
    """A row must have one column of each group."""
    others: bool = False
    """Whether to give the columns that no check reads too."""
    ignored: Ignored = Ignored()
    """What to leave out of those."""


TOKENS_ONLY = Needs([(IDS, IDS_ALIAS)])
TRAINING = Needs([(IDS, IDS_ALIAS), (LABELS, *LOSS_MASKS)])
EVERY_COLUMN = Needs(TRAINING.groups, others=True)
DOCUMENT_SAMPLE = Needs([(NAME,), (IDS,), (LABELS,), (MASK,)])
_RAW_ADVICE = (
    "; tokenize the data first, or give every row the columns of one raw format: "
    "messages, conversations, instruction and output, prompt and completion, or chosen and rejected"
)


def missing_column(needs: Needs, columns: Sequence[str]) -> str | None:
    """Why a row with these columns cannot be audited, if it cannot."""
    for group in needs.groups:
        if not any(column in columns for column in group):
            found = ", ".join(str(column)[:60] for column in columns[:30]) or "none"
            advice = _RAW_ADVICE if IDS in group else ""
            if LOSS_MASKS[0] in group:
                advice = "; if a collator makes the labels, use audit_trainer"
            return f"there is no {' or '.join(group)} (columns found: {found}){advice}"
    return None


@dataclass(frozen=True)
class Ragged:
    """A list of integers for each row. `[[7, 8], [9]]` has the values 7, 8, 9 and the offsets 0, 2, 3."""

    values: Ints
    offsets: Ints
    present: Bools
    """A row that lacks the column has no values."""

    @cached_property
    def lengths(self) -> Ints:
        return np.diff(self.offsets)

    def row(self, index: int) -> Ints:
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    def only(self, rows: Bools) -> "Ragged":
        """The column as if the other rows lacked it."""
        if not (self.present & ~rows).any():
            return self
        values = self.values[np.repeat(rows, self.lengths)]
        return Ragged(values, offsets_of(np.where(rows, self.lengths, 0)), self.present & rows)

    def spread(self, lengths: Ints, fill: int) -> Ints:
        """One value for each token of rows of these lengths: `fill` where a row has none that fits."""
        fits = self.lengths == lengths
        if fits.all():
            return self.values
        values = np.full(lengths.sum(), fill, np.int64)
        values[np.repeat(fits, lengths)] = self.only(fits).values
        return values


@dataclass(frozen=True)
class Intervals:
    """Declared spans or segments in row order, with indices that count from the row's start."""

    rows: Ints
    starts: Ints
    ends: Ints
    tags: Ints
    """Each interval's role or source id, as an index into `names`."""
    names: Sequence[str]

    def only(self, chosen: Bools) -> "Intervals":
        rows, starts, ends, tags = (part[chosen] for part in (self.rows, self.starts, self.ends, self.tags))
        return Intervals(rows, starts, ends, tags, self.names)

    def by_row(self) -> dict[int, list[tuple[int, int, str]]]:
        """The (start, end, name) of the intervals of each row that has any."""
        listed: dict[int, list[tuple[int, int, str]]] = {}
        columns = (part.tolist() for part in (self.rows, self.starts, self.ends, self.tags))
        for row, start, end, tag in zip(*columns, strict=True):
            listed.setdefault(row, []).append((start, end, self.names[tag]))
        return listed

    def by_name(self, value_of: Callable[[str], int]) -> Ints:
        return np.array([value_of(name) for name in self.names], np.int64)[self.tags]


NO_INTERVALS = Intervals(NO_INTS, NO_INTS, NO_INTS, NO_INTS, ())


@dataclass(frozen=True)
class Rows:
    """One batch of consecutive rows."""

    arrays: dict[str, Ragged]
    """Those of `ARRAYS` that some row has, always with `IDS`; and `BASELINE`, as lists of one."""
    spans: Intervals
    segments: Intervals
    names: list[str | None] | None
    """The ids that the rows give themselves, if any does."""
    line_count: int
    """How many physical lines or rows were read, blank ones included."""
    lines: Ints | None = None
    """Which of those lines, from 0, hold the rows. None if all do."""
    sides: Ints | None = None
    """In preference data, each sample's side. A pair is two samples in a row, with one line and one name."""
    remarks: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    """What was found wrong with raw rows before they were tokens: by code and then by sample, in words."""
    others: Sequence[Mapping[str, bytes]] = ()
    """If asked for, and any row has some: each row's columns that no check reads, as JSON text."""

    def __len__(self) -> int:
        return len(self.arrays[IDS].present)

    def having(self, column: str) -> Bools:
        """Which rows have this one of the `arrays`."""
        return self.arrays[column].present if column in self.arrays else np.zeros(len(self), bool)


ARROW_DISCOUNT = 8
"""How many bytes of Arrow are as much work as one byte of JSON, in which a `Piece` is measured."""


@dataclass(frozen=True)
class Piece:
    """Consecutive rows of one shard: what one worker reads."""

    shard: int
    size: int
    """About how many bytes of work it is."""
    read: Callable[[int], Iterator[Rows]]
    """Reads it in batches of about the given number of tokens."""
    peak_values: int = 0
    """The most values that one compressed block says it holds."""
