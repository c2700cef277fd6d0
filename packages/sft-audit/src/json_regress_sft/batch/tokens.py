"""Ids, labels and mask, lined up token by token as the model will get them."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from json_regress_sft.contract import CONTRACTS, IGNORE, SHIFTED, ResourceLimits
from json_regress_sft.data.rows import ASSISTANT_MASK, IDS, LABELS, LOSS_MASKS, MASK, Intervals, Ragged, Rows
from json_regress_sft.plan import Plan
from json_regress_sft.runs import NO_RUNS, Bools, Ints, Runs, offsets_of


@dataclass(frozen=True)
class Tokens:
    """Flat arrays. A position is an index into them, and a row that is not audited has none."""

    offsets: Ints
    ids: Ints
    labels: Ints
    mask: Ints | None
    last_labels: Ints
    """For each row, the shifted label of the token that would follow its last; else -100."""
    audited: Bools
    """The rows that have positions. The others are empty, `uneven` or `oversized`."""
    uneven: Bools
    """The rows whose columns differ in length."""
    oversized: Bools
    given_labels: Ragged
    """Every row's labels, audited or not, before any shift."""

    @property
    def starts(self) -> Ints:
        return self.offsets[:-1]

    @property
    def ends(self) -> Ints:
        return self.offsets[1:]

    @cached_property
    def lengths(self) -> Ints:
        return np.diff(self.offsets)

    @cached_property
    def has_label(self) -> Bools:
        labelled: Bools = self.labels != IGNORE
        return labelled

    @cached_property
    def has_last_label(self) -> Bools:
        labelled: Bools = self.last_labels != IGNORE
        return labelled

    @cached_property
    def supervised(self) -> Runs:
        return Runs.where(self.has_label)

    @cached_property
    def unattended(self) -> Runs:
        """Where the mask is 0."""
        return NO_RUNS if self.mask is None else Runs.where(self.mask == 0)

    @cached_property
    def odd_mask(self) -> Runs:
        """Where the mask is neither 0 nor 1."""
        if self.mask is None or not len(self.mask):
            return NO_RUNS
        unsigned = self.mask.view(f"u{self.mask.itemsize}")
        return Runs.where(unsigned > 1) if unsigned.max() > 1 else NO_RUNS

    @cached_property
    def label_counts(self) -> Ints:
        """The declared labels of each row."""
        counts = self.per_row(self.supervised) + self.has_last_label
        if self.audited.all():
            return counts
        given = self.given_labels
        return np.where(
            self.audited, counts, np.diff(Runs.where(given.values != IGNORE).before(given.offsets))
        )

    def per_row(self, runs: Runs) -> Ints:
        return np.diff(runs.before(self.offsets))

    def row_of(self, positions: Ints) -> Ints:
        return self.offsets.searchsorted(positions, "right") - 1

    def whole(self, rows: Bools) -> Runs:
        """Every token of these rows."""
        return Runs.cover(self.starts[rows], self.ends[rows])

    def without_labels(self, positions: Ints) -> "Tokens":
        if (self.labels[positions] == IGNORE).all():
            return self
        labels = self.labels.astype(np.int64)
        labels[positions] = IGNORE
        return dataclasses.replace(self, labels=labels)


def align_labels(rows: Rows, plan: Plan) -> Tokens:
    """The tokens of the rows that can be audited, each with its own label under either contract."""
    ids = rows.arrays[IDS]
    labels, uneven = _labels(rows, plan.options.loss_mask)
    mask = rows.arrays.get(MASK)
    uneven |= _misfits(rows, MASK)
    oversized = _oversized(rows, plan.limits)
    audited = ~uneven & ~oversized & (ids.lengths > 0) & (plan.contract in CONTRACTS)
    ids = ids.only(audited)
    tokens = Tokens(
        offsets=ids.offsets,
        ids=ids.values,
        labels=labels.only(audited).values,
        mask=None if mask is None else mask.only(audited).spread(ids.lengths, 1),
        last_labels=np.full(len(rows), IGNORE),
        audited=audited,
        uneven=uneven,
        oversized=oversized,
        given_labels=labels,
    )
    if plan.contract == SHIFTED and LABELS in rows.arrays:
        return _unshift(tokens, audited & rows.arrays[LABELS].present, plan)
    return tokens


def _misfits(rows: Rows, name: str) -> Bools:
    """The rows that have this column, but not one value in it for each token."""
    if name not in rows.arrays:
        return np.zeros(len(rows), bool)
    misfits: Bools = rows.having(name) & (rows.arrays[name].lengths != rows.arrays[IDS].lengths)
    return misfits


def _labels(rows: Rows, declared: str | None) -> tuple[Ragged, Bools]:
    """Each row's labels, from its loss masks if it has none; and the rows whose lengths disagree.

    `declared` is the mask that the trainer is known to apply, to given labels too.
    """
    ids, given = rows.arrays[IDS], rows.arrays.get(LABELS)
    labelled, uneven = rows.having(LABELS), _misfits(rows, LABELS)
    labels = given
    if labels is None or not labelled.all():
        built = ids.values.astype(np.int64)
        for name in rows.arrays.keys() & set(LOSS_MASKS):
            uneven |= ~labelled & _misfits(rows, name)
            if declared not in rows.arrays or name in (declared, ASSISTANT_MASK):
                np.putmask(built, rows.arrays[name].spread(ids.lengths, 1) == 0, IGNORE)
        if given is None:
            return Ragged(built, ids.offsets, ids.present), uneven
        lengths = np.where(labelled, given.lengths, ids.lengths)
        values = given.spread(lengths, IGNORE).astype(np.int64)
        values[np.repeat(~labelled, lengths)] = built[np.repeat(~labelled, ids.lengths)]
        labels = Ragged(values, offsets_of(lengths), ids.present)
    if declared in rows.arrays:
        mask = rows.arrays[declared]
        uneven |= _misfits(rows, declared)
        values = np.where(mask.spread(labels.lengths, 1) == 0, IGNORE, labels.values.astype(np.int64))
        labels = Ragged(values, labels.offsets, labels.present)
    return labels, uneven


def in_bounds(intervals: Intervals, lengths: Ints) -> Bools:
    return (
        (intervals.starts >= 0)
        & (intervals.starts < intervals.ends)
        & (intervals.ends <= lengths[intervals.rows])
    )


def _oversized(rows: Rows, limits: ResourceLimits) -> Bools:
    lengths = rows.arrays[IDS].lengths
    over = lengths > limits.sample_tokens
    covered = np.zeros(len(rows))
    for intervals in (rows.spans, rows.segments):
        over |= np.bincount(intervals.rows, minlength=len(rows)) > limits.sample_intervals
        valid = intervals.only(in_bounds(intervals, lengths))
        covered += np.bincount(valid.rows, valid.ends - valid.starts, len(rows))
    return over | (covered > limits.sample_interval_tokens)


def _unshift(tokens: Tokens, shifted: Bools, plan: Plan) -> Tokens:
    """Move labels one place right, so that each lies on the token that it predicts.

    ids        7    8    9
    given      8    9    2
    moved    -100   8    9      and 2 is the row's entry in `last_labels`
    """
    labels = np.roll(tokens.labels, 1).astype(np.int64, copy=False)
    if not shifted[tokens.audited].all():
        labels = np.where(np.repeat(shifted, tokens.lengths), labels, tokens.labels)
    starts, ends = tokens.starts[shifted], tokens.ends[shifted]
    labels[starts] = IGNORE
    last = tokens.labels[ends - 1].astype(np.int64)
    # Rows that were shifted and then padded have their last label before the padding.
    padding = np.clip(tokens.unattended.skip_back(ends), starts, ends - 1)
    # One that is the pad id is trained padding, unless that id ends turns and no label follows.
    ends_turn = np.isin(labels[padding], list(plan.closers)) & (tokens.labels[padding] == IGNORE)
    is_padding = (labels[padding] == tokens.ids[padding]) & ~ends_turn
    early = (last == IGNORE) & tokens.unattended.holds(padding) & ~is_padding
    last[early] = labels[padding[early]]
    labels[padding[early]] = IGNORE
    last_labels = tokens.last_labels.copy()
    last_labels[shifted] = last
    return dataclasses.replace(tokens, labels=labels, last_labels=last_labels)
