"""Checks of where each token came from: its role, and its source."""

import numpy as np

from json_regress_sft.batch import Batch
from json_regress_sft.checks.base import Check, Code, Found, Overview
from json_regress_sft.checks.hits import WHOLE_DOCUMENT, Hits
from json_regress_sft.checks.stopping import is_followed_by_eos
from json_regress_sft.contract import ROLES, UNKNOWN, USER
from json_regress_sft.plan import Plan
from json_regress_sft.runs import NO_RUNS, Bools, Runs, changes

_ROLES = ", ".join(ROLES)
_AFTER_TRUNCATION = "compute the intervals after truncation and padding, as token indices [start, end)"


class DeclaredSpans(Check):
    SPAN_OUT_OF_BOUNDS = Code("error", "a span is not 0 <= start < end <= length", fix=_AFTER_TRUNCATION)
    UNKNOWN_ROLE = Code("error", "the span that starts here has no valid role", fix=f"use {_ROLES}")
    ROLE_OVERLAP = Code("error", "the token is in more than one span", fix="end each span before the next")

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        spans = batch.role_spans
        yield self.SPAN_OUT_OF_BOUNDS, Hits.in_rows(batch.spans.invalid_rows)
        yield self.UNKNOWN_ROLE, Hits.at(batch.tokens, spans.starts[spans.roles == UNKNOWN])
        yield self.ROLE_OVERLAP, Hits.on(batch.tokens, batch.role_overlap)


class SourceBoundaries(Check):
    SEGMENT_INVALID = Code(
        "error",
        "a segment is out of bounds or has no source_id, or the columns disagree on the boundaries",
        fix=_AFTER_TRUNCATION,
    )
    SOURCE_OVERLAP = Code(
        "error", "the token is in more than one segment", fix="end each segment before the next"
    )

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        segments = batch.segments.valid
        broken = np.flatnonzero(batch.boundaries.broken & ~batch.segments.given)
        yield self.SEGMENT_INVALID, Hits.in_rows(np.append(batch.segments.invalid_rows, broken))
        yield self.SOURCE_OVERLAP, Hits.on(batch.tokens, Runs.cover(segments.starts, segments.ends, times=2))


class RolePolicy(Check):
    ROLE_POLICY_VIOLATION = Code(
        "error",
        "the token is supervised in a role that the policy excludes",
        fix="mask it, and use a collator that keeps the mask (TRL: assistant_only_loss=True, or "
        "completion_only_loss=True for prompts and completions); if it is meant to be trained, widen --roles",
    )
    ROLE_PROVENANCE_MISSING = Code(
        "unknown",
        "some token has no known role",
        fix="pass the --tokenizer and --chat-template that made the data, or declare spans; "
        "rows that start mid-turn or end inside a header have it too",
    )

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        tokens, spans = batch.tokens, batch.role_spans

        def supervised_in(chosen: Bools) -> Runs:
            return (
                tokens.supervised & Runs.cover(spans.starts[chosen], spans.ends[chosen])
            ) - batch.role_overlap

        # By a role's number. The last is UNKNOWN, which no policy allows.
        allowed = np.array([role in plan.roles for role in ROLES] + [False])
        yield self.ROLE_POLICY_VIOLATION, Hits.on(tokens, supervised_in(~allowed[spans.roles]))
        if not plan.needs_roles:
            return
        unknown, grammar = batch.roleless, plan.grammar
        if grammar or plan.trainer.takes_plain_text:
            declared = tokens.whole(batch.spans.given)
            # Declared spans must cover the padding, but a template has no role for it.
            unknown -= batch.padding - declared
            if grammar and (not grammar.ends_answers or plan.special_ids.bos == plan.special_ids.eos):
                unknown -= _eos_after_last_answers(batch, plan)
            if grammar and allowed[USER] and not allowed[list(grammar.inside_user)].all():
                # The template's user turns may hold the text of a role that the policy excludes.
                unknown |= supervised_in(spans.roles == USER) - declared
        lacks_role = tokens.per_row(unknown) > 0
        if plan.trainer.lost_mask:
            # Plain text needs no roles here: the lost mask is an error by itself, which `in_dataset` reports.
            lacks_role &= tokens.per_row(Runs.cover(spans.starts, spans.ends)) > 0
        yield self.ROLE_PROVENANCE_MISSING, Hits.in_rows(lacks_role)

    def in_dataset(self, dataset: Overview) -> Found:
        # Plain text has no roles, but its mask has shown that the prompts are not meant to be trained.
        if dataset.plan.trainer.lost_mask and self.ROLE_POLICY_VIOLATION.name not in dataset.codes:
            yield self.ROLE_POLICY_VIOLATION, WHOLE_DOCUMENT

    def message(self, code: Code, dataset: Overview, about_document: bool) -> str:
        if code is self.ROLE_POLICY_VIOLATION and dataset.plan.trainer.lost_mask:
            return f"the prompts are trained: {dataset.plan.trainer.lost_mask}"
        if code is self.ROLE_PROVENANCE_MISSING and dataset.template_problem:
            return f"{code.message}: {dataset.template_problem}"
        return code.message


def _eos_after_last_answers(batch: Batch, plan: Plan) -> Runs:
    """The EOS that a trainer adds. It gets no role if no terminator precedes it, or it looks like a BOS."""
    if batch.turns is None or batch.conversations is None:
        return NO_RUNS
    answers = batch.turns.answers
    is_last_token = answers.ends + 1 == batch.sources.ends[batch.conversations.answer_sources]
    return Runs.at(answers.ends[is_last_token & is_followed_by_eos(batch, plan, answers)])


class Packing(Check):
    PACKING_CROSS_SOURCE_TARGET = Code(
        "error",
        "a packed source's first token is a target, so it is predicted from another source",
        fix="set the label of each source's first token to -100",
    )
    SOURCE_PROVENANCE_MISSING = Code(
        "unknown",
        "some token has no known source",
        fix="pass --unpacked if each row is one source; otherwise keep seq_lengths or position_ids",
    )

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        tokens, segments, derived = batch.tokens, batch.segments.valid, batch.derived_starts
        # The starts of all sources but each row's first.
        inner = np.append(
            segments.starts[segments.starts > tokens.starts[segments.rows]],
            derived[~changes(tokens.row_of(derived))],
        )
        yield self.PACKING_CROSS_SOURCE_TARGET, Hits.on(tokens, Runs.at(inner[tokens.has_label[inner]]))
        uncovered = tokens.per_row(Runs.cover(segments.starts, segments.ends)) < tokens.lengths
        yield self.SOURCE_PROVENANCE_MISSING, Hits.in_rows(uncovered & ~batch.has_derived_sources)

    def in_dataset(self, dataset: Overview) -> Found:
        # A row of the evaluation set may hold several sources, which no one source of the data would equal.
        name = self.SOURCE_PROVENANCE_MISSING.name
        if dataset.evaluation and name in dataset.evaluation.codes and name not in dataset.codes:
            yield self.SOURCE_PROVENANCE_MISSING, WHOLE_DOCUMENT

    def message(self, code: Code, dataset: Overview, about_document: bool) -> str:
        if about_document:
            return "the evaluation set has rows with no known sources, in which an overlap could be missed"
        return code.message
