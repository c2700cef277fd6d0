"""Checks of where each token came from: its role, and its source."""

import numpy as np

from json_regress_sft.batch import Batch
from json_regress_sft.checks.hits import Found, Hits
from json_regress_sft.contract import ROLES, UNKNOWN, USER
from json_regress_sft.plan import Plan
from json_regress_sft.runs import NO_RUNS, Bools, Runs, changes


def roles(batch: Batch, plan: Plan) -> Found:
    tokens, spans = batch.tokens, batch.role_spans
    yield "SPAN_OUT_OF_BOUNDS", Hits.in_rows(batch.spans.invalid_rows)
    yield "UNKNOWN_ROLE", Hits.at(tokens, spans.starts[spans.roles == UNKNOWN])
    yield "ROLE_OVERLAP", Hits.on(tokens, batch.role_overlap)

    def supervised_in(chosen: Bools) -> Runs:
        return (tokens.supervised & Runs.cover(spans.starts[chosen], spans.ends[chosen])) - batch.role_overlap

    allowed = np.array([role in plan.roles for role in ROLES] + [False])
    yield "ROLE_POLICY_VIOLATION", Hits.on(tokens, supervised_in(~allowed[spans.roles]))
    undecided = NO_RUNS
    if plan.grammar and allowed[USER] and not allowed[list(plan.grammar.inside_user)].all():
        # The template's user turns may hold the text of a role that the policy excludes.
        undecided = supervised_in(spans.roles == USER) - tokens.whole(batch.spans.given)
    if plan.needs_roles:
        excused = batch.padding - tokens.whole(batch.spans.given) if plan.grammar else NO_RUNS
        yield (
            "ROLE_PROVENANCE_MISSING",
            Hits.in_rows(tokens.per_row((batch.roleless - excused) | undecided) > 0),
        )


def sources(batch: Batch, plan: Plan) -> Found:
    tokens, segments = batch.tokens, batch.segments.valid
    broken = np.flatnonzero(batch.boundaries.broken & ~batch.segments.given)
    yield "SEGMENT_INVALID", Hits.in_rows(np.append(batch.segments.invalid_rows, broken))
    yield "SOURCE_OVERLAP", Hits.on(tokens, Runs.cover(segments.starts, segments.ends, times=2))

    starts = batch.derived_starts
    rows = tokens.row_of(starts)
    first, last = changes(rows), changes(rows[::-1])[::-1]
    inner = np.append(segments.starts[segments.starts > tokens.starts[segments.rows]], starts[~first])
    yield "PACKING_CROSS_SOURCE_TARGET", Hits.on(tokens, Runs.at(inner[tokens.has_label[inner]]))

    ends = np.where(last, tokens.ends[rows], np.roll(starts, -1))
    untrained = batch.targets.first_from(starts) >= ends
    untrained &= ~(first & last) & ~(last & tokens.has_last_label[rows]) & (batch.padding.skip(starts) < ends)
    yield "SOURCE_NOT_SUPERVISED", Hits.at(tokens, starts[untrained])

    uncovered = tokens.per_row(Runs.cover(segments.starts, segments.ends)) < tokens.lengths
    yield "SOURCE_PROVENANCE_MISSING", Hits.in_rows(uncovered & ~batch.has_derived_sources)
