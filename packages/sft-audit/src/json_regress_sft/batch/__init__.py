"""Reads rows in any trainer's layout as the one `Batch` that the checks work on.

A batch lays its rows end to end, and a *position* is an index into that. A *source* is one conversation
or document in a row. Two rows, of which the second packs two sources and a pad:

    input_ids      [7 8 2] [7 9 2 5 2 0]
    position_ids   [0 1 2] [0 1 2 0 1 0]
    position        0 1 2   3 4 5 6 7 8      sources: [0, 3), [3, 6) and [6, 8); padding: [8, 9)
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from json_regress_sft.batch.boundaries import Boundaries, read_columns, resolve_boundaries
from json_regress_sft.batch.conversations import Conversations, read_conversations
from json_regress_sft.batch.tokens import Tokens, align_labels, in_bounds
from json_regress_sft.contract import ROLES, TEXT, UNKNOWN
from json_regress_sft.data.rows import MASK, Intervals, Rows
from json_regress_sft.plan import Plan
from json_regress_sft.runs import NO_INTS, NO_RUNS, Bools, Ints, Runs, changes, flags
from json_regress_sft.templates.compare import Structure, compare_joints
from json_regress_sft.templates.grammar import Grammar
from json_regress_sft.templates.scan import Turns, scan


class Spans(NamedTuple):
    """Intervals of positions. A role that is not one of `ROLES` is UNKNOWN."""

    starts: Ints
    ends: Ints
    roles: Ints


class Declared(NamedTuple):
    """Declared spans or segments, in the audited rows."""

    given: Bools
    """The rows that declare any, valid or not."""
    valid: Intervals
    """With positions for indices."""
    invalid_rows: Ints
    """A row for each interval that covers nothing."""


class PackedSequences(NamedTuple):
    """The rows, cut wherever a source is known to start, without their padding. None is empty."""

    starts: Ints
    ends: Ints
    rows: Ints


@dataclass(frozen=True)
class Batch:
    """Some rows, with all that the checks know of them. *Derived* evidence is what no row declared."""

    rows: Rows
    tokens: Tokens
    spans: Declared
    segments: Declared
    boundaries: Boundaries
    derived_starts: Ints
    """The starts of the sources that columns give, in rows that declare no segments."""
    sources: PackedSequences
    pad_runs: tuple[Ints, Ints]
    """The starts and ends of the attended pad ids before each source's first turn and after its last."""
    turns: Turns | None
    single: Bools
    """The rows that are one source for want of other evidence: by `--unpacked`, or as one conversation."""
    conversations: Conversations | None
    """Known wherever `turns` is, and there is a source."""
    is_text: Bools
    """For each source: it has no turn, and its trainer takes plain text, so its role is `text`."""
    grammar: Grammar | None

    @cached_property
    def is_derived(self) -> Bools:
        """For each source: its row declares no spans. One that does is judged by the contract alone."""
        derived: Bools = ~self.spans.given[self.sources.rows]
        return derived

    def source_of(self, positions: Ints) -> Ints:
        """The index of the last source that starts at or before each position."""
        return self.sources.starts.searchsorted(positions, "right") - 1

    @cached_property
    def structure(self) -> Structure | None:
        """How the turns compare with what the template writes, in the rows that declare no spans."""
        if self.turns is None or self.grammar is None or self.grammar.joints is None:
            return None
        sources = self.sources
        # A source that is taken to be empty has no messages.
        ends = np.where(self.is_derived, sources.ends, sources.starts)
        structure = compare_joints(self.tokens.ids, self.turns.messages, sources.starts, ends, self.grammar)
        return structure if len(structure.contents) else None

    @cached_property
    def spelled(self) -> tuple[Ints, Ints]:
        """Where the rows that declare no spans have a text of `Joints.spelled`, and the index of each."""
        sources, own = self.sources, self.is_derived
        if self.grammar is None or self.grammar.joints is None or not own.any():
            return NO_INTS, NO_INTS
        at, found = self.grammar.joints.spelled.search(
            self.tokens.ids, sources.starts[own], sources.ends[own]
        )
        return at, found.which

    @cached_property
    def padding(self) -> Runs:
        """The tokens that the mask, the boundary columns or their pad id show to be padding."""
        return self.tokens.unattended | self.boundaries.padding | Runs.cover(*self.pad_runs)

    @cached_property
    def invalid_mask(self) -> Runs:
        """Where the mask is neither 0 nor 1, in rows in which it does not number the sources."""
        numbered = self.boundaries.given.get(MASK)
        return self.tokens.odd_mask - (NO_RUNS if numbered is None else self.tokens.whole(numbered))

    @cached_property
    def has_derived_sources(self) -> Bools:
        """For each row: it declares no segments, and its sources are known all the same."""
        given = np.any([self.single, *self.boundaries.given.values()], axis=0)
        derived: Bools = given & ~self.boundaries.broken & ~self.segments.given
        return derived

    @cached_property
    def role_spans(self) -> Spans:
        """The declared spans, and the template's in rows that declare none."""
        valid = self.spans.valid
        declared = Spans(valid.starts, valid.ends, valid.by_name(_role_number))
        text = Runs.cover(self.sources.starts[self.is_text], self.sources.ends[self.is_text])
        if text:
            roles = np.full(len(text.starts), TEXT)
            declared = Spans(*map(np.append, declared, (text.starts, text.ends, roles)))
        if self.turns is None:
            return declared
        known = (self.turns.roles != UNKNOWN) & (self.turns.starts < self.turns.ends)
        if text:
            known &= ~text.holds(self.turns.starts)
        if self.spans.given.any():
            known &= ~self.tokens.whole(self.spans.given).holds(self.turns.starts)
        derived = (self.turns.starts, self.turns.ends, self.turns.roles)
        return Spans(
            *(np.append(given, found[known]) for given, found in zip(declared, derived, strict=True))
        )

    @cached_property
    def roleless(self) -> Runs:
        everything = self.tokens.whole(self.tokens.audited)
        return everything - Runs.cover(self.role_spans.starts, self.role_spans.ends)

    @cached_property
    def role_overlap(self) -> Runs:
        return Runs.cover(self.spans.valid.starts, self.spans.valid.ends, times=2)

    @cached_property
    def targets(self) -> Runs:
        """The labels that the loss counts, apart from `Tokens.last_labels`."""
        firsts = self.tokens.starts[self.tokens.audited]
        return self.tokens.supervised - Runs.at(firsts[self.tokens.supervised.holds(firsts)])

    def source_intervals(self, row: int) -> tuple[Ints, Ints, Ints, Sequence[str]]:
        """The starts, ends, tags and names of a row's sources. Derived ones include the padding."""
        tokens, valid = self.tokens, self.segments.valid
        if not self.has_derived_sources[row]:
            valid = valid.only(valid.rows == row)
            return valid.starts, valid.ends, valid.tags, valid.names
        later = self.derived_starts[tokens.row_of(self.derived_starts) == row][1:]
        edges = np.concatenate([tokens.starts[row : row + 1], later, tokens.ends[row : row + 1]])
        return (
            edges[:-1],
            edges[1:],
            np.arange(len(later) + 1),
            [f"source-{n + 1}" for n in range(len(later) + 1)],
        )


def _role_number(name: str) -> int:
    return ROLES.index(name) if name in ROLES else UNKNOWN


def build_batch(rows: Rows, plan: Plan) -> Batch:
    """Align the labels, cut the rows into sources, and find the turns of each."""
    tokens = align_labels(rows, plan)
    columns = read_columns(rows, tokens)
    if "seq_lengths" in columns:
        # These rows have not been through TRL's collator, which masks the first label of each source.
        lengths = columns["seq_lengths"]
        tokens = tokens.without_labels(
            lengths.starts[lengths.starts < lengths.ends[tokens.row_of(lengths.starts)]]
        )
    boundaries = resolve_boundaries(rows, tokens, columns, plan.options.mask_segments)
    spans = _declared(rows.spans, tokens, named=False)
    segments = _declared(rows.segments, tokens, named=True)
    derived_starts = boundaries.starts[~segments.given[tokens.row_of(boundaries.starts)]]
    sources = _cut_into_sources(tokens, np.append(derived_starts, segments.valid.starts), boundaries.padding)
    outer_starts = sources.starts
    sources = sources._replace(starts=_text_starts(tokens, sources, plan))
    turns, text_ends = _scan(tokens, sources, plan)

    pad_runs = np.append(outer_starts, text_ends), np.append(sources.starts, sources.ends)
    has_text = sources.starts < text_ends
    sources = PackedSequences(sources.starts[has_text], text_ends[has_text], sources.rows[has_text])

    single = np.full(len(rows), plan.options.unpacked)
    is_text = plan.trainer.takes_plain_text & ~spans.given[sources.rows]
    conversations = None
    if turns is not None and plan.grammar is not None and len(sources.starts):
        conversations = read_conversations(tokens, sources.starts, sources.ends, turns, plan.grammar)
        is_text &= ~conversations.is_chat
        starts_with_turn = flags(len(rows), sources.rows[conversations.first_roles != UNKNOWN])
        single |= starts_with_turn & ~flags(len(rows), tokens.row_of(conversations.restarts))
    single &= tokens.audited & ~np.any([segments.given, *boundaries.given.values()], axis=0)
    return Batch(
        rows=rows,
        tokens=tokens,
        spans=spans,
        segments=segments,
        boundaries=boundaries,
        derived_starts=derived_starts,
        sources=sources,
        pad_runs=pad_runs,
        turns=turns,
        single=single,
        conversations=conversations,
        is_text=is_text,
        grammar=plan.grammar,
    )


def _declared(intervals: Intervals, tokens: Tokens, named: bool) -> Declared:
    intervals = intervals.only(tokens.audited[intervals.rows])
    sound = in_bounds(intervals, tokens.lengths)
    if named:
        sound &= intervals.by_name(len) > 0
    valid = intervals.only(sound)
    base = tokens.starts[valid.rows]
    placed = Intervals(valid.rows, valid.starts + base, valid.ends + base, valid.tags, valid.names)
    return Declared(flags(len(tokens.audited), intervals.rows), placed, intervals.rows[~sound])


def _cut_into_sources(tokens: Tokens, cuts: Ints, end_padding: Runs) -> PackedSequences:
    edges = np.sort(np.append(tokens.offsets, cuts), kind="stable")
    edges = edges[changes(edges)]
    padding = tokens.unattended | end_padding
    starts, ends = padding.skip(edges[:-1]), padding.skip_back(edges[1:])
    filled = starts < ends
    return PackedSequences(starts[filled], ends[filled], tokens.row_of(starts[filled]))


def _text_starts(tokens: Tokens, sources: PackedSequences, plan: Plan) -> Ints:
    """Pass the pad ids that a chat starts with. One alone may be a terminator that a cut left there."""
    pad, starts = plan.special_ids.pad, sources.starts
    if plan.grammar is None or pad in (None, plan.special_ids.bos) or not (tokens.ids[starts] == pad).any():
        return starts
    after = Runs.where(tokens.ids == pad).skip(starts)
    least = 2 if pad in plan.grammar.terminators else 1
    return np.where((after < sources.ends) & (after - starts >= least), after, starts)


def _scan(tokens: Tokens, sources: PackedSequences, plan: Plan) -> tuple[Turns | None, Ints]:
    """The turns, and where each source's text ends and its trailing pad ids begin."""
    grammar, closers = plan.grammar, plan.closers
    lasts = tokens.ids[sources.ends - 1]
    repeated = (sources.ends - sources.starts > 1) & (lasts == tokens.ids.take(sources.ends - 2, mode="clip"))
    ends, may_close = sources.ends, np.zeros(len(lasts), bool)
    # A saved tokenizer does not show a script's `pad_token = eos_token`, so a run of those counts too.
    for id in {plan.special_ids.pad, plan.special_ids.eos, *closers} - {None}:
        if (padded := (lasts == id) & (repeated | (id == plan.special_ids.pad))).any():
            first = np.maximum(Runs.where(tokens.ids == id).skip_back(sources.ends), sources.starts)
            ends = np.where(padded, first, ends)
            may_close |= padded & (id in closers)
    if grammar is None or not len(ends):
        return None, ends + may_close
    turns = scan(tokens.ids, tokens.labels, sources.starts, ends + may_close, grammar)
    if may_close.any():
        # The first of the pad ids is part of the text if it closes a turn.
        ends = np.where(may_close & np.isin(ends, turns.terminators), ends + 1, ends)
    return turns, ends
