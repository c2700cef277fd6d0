"""Checks of how much of each sample, and of each packed source, is trained."""

from collections.abc import Iterator

import numpy as np

from json_regress.terminal import counted
from json_regress_sft.batch import Batch
from json_regress_sft.checks.base import Check, Code, Found, Overview
from json_regress_sft.checks.hits import WHOLE_DOCUMENT, Hits
from json_regress_sft.contract import IGNORE
from json_regress_sft.data.rows import BASELINE
from json_regress_sft.plan import Plan
from json_regress_sft.runs import changes, changes_next


class LabelsBeforeTruncation(Check):
    INVALID_BASELINE = Code(
        "error",
        "original_supervised_tokens is negative, or below the present count",
        fix="record the number of labels before truncation",
    )
    SUPERVISION_REDUCED = Code(
        "warning",
        "the sample has fewer labels than original_supervised_tokens",
        fix="if truncation removed them, raise max_length",
    )

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        if BASELINE in batch.rows.arrays:
            baseline = batch.rows.arrays[BASELINE].only(batch.tokens.audited)
            rows = np.flatnonzero(baseline.present)
            counts = batch.tokens.label_counts[rows]
            yield self.INVALID_BASELINE, Hits.in_rows(rows[baseline.values < counts])
            yield self.SUPERVISION_REDUCED, Hits.in_rows(rows[baseline.values > counts])


class UntrainedSamples(Check):
    NO_SUPERVISION = Code(
        "warning",
        "every label is -100",
        fix="check that the response marker is the template's own, and that max_length reaches the answer",
    )
    NO_PREDICTION_TARGETS = Code(
        "warning",
        "only position 0 has a label, so the sample adds nothing to the loss",
        fix="drop the sample",
    )
    FIRST_TOKEN_NOT_PREDICTED = Code(
        "warning",
        "position 0 has a label, which the shift drops",
        fix="mask it; if every token is meant to be trained, pass --roles all, or accept this code",
    )

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        tokens = batch.tokens
        counts = tokens.label_counts
        first_has_label = np.zeros(len(counts), bool)
        first_has_label[tokens.audited] = tokens.labels[tokens.starts[tokens.audited]] != IGNORE
        yield self.NO_SUPERVISION, Hits.in_rows(tokens.audited & (counts == 0))
        yield self.NO_PREDICTION_TARGETS, Hits.in_rows(first_has_label & (counts == 1))
        if plan.options.roles == ("all",):
            first_has_label &= batch.spans.given
        yield self.FIRST_TOKEN_NOT_PREDICTED, Hits.at(tokens, tokens.starts[first_has_label])


class UntrainedSources(Check):
    SOURCE_NOT_SUPERVISED = Code(
        "warning", "a packed source has no target", fix="drop sources with no labels before packing"
    )

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        tokens, starts = batch.tokens, batch.derived_starts
        rows = tokens.row_of(starts)
        is_first, is_last = changes(rows), changes_next(rows)
        ends = np.where(is_last, tokens.ends[rows], np.roll(starts, -1))
        has_target = (batch.targets.first_from(starts) < ends) | (is_last & tokens.has_last_label[rows])
        has_text = batch.padding.skip(starts) < ends
        # A row of one source gets NO_SUPERVISION instead.
        is_packed = ~(is_first & is_last)
        yield self.SOURCE_NOT_SUPERVISED, Hits.at(tokens, starts[is_packed & has_text & ~has_target])


def _limit(plan: Plan) -> int | None:
    """The length past which a source is too long."""
    length, context = plan.options.max_length, plan.trainer.context_length
    if plan.layout is None or not length:
        return length or context
    # `LengthLimit` says more exactly what `max_length` does to these rows. What it leaves must fit the model.
    return context if context and context < length else None


class LongSources(Check):
    SOURCE_TOO_LONG = Code(
        "warning",
        "the source goes on past the length limit",
        fix="shorten or drop such samples, or raise the limit",
    )
    ROW_TOO_LONG = Code(
        "warning",
        "each source fits the length limit, but its packed or left-padded row does not, and will be cut here",
        fix="pack or pad to at most max_length; if the trainer does not cut such rows, accept this code",
    )
    ROWS_DROPPED = Code(
        "warning",
        "the trainer dropped rows in which max_length left no label",
        fix="raise max_length, or filter those rows out yourself",
    )

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        if limit := _limit(plan):
            starts, ends, rows = batch.sources
            too_long = ends - starts > limit
            yield self.SOURCE_TOO_LONG, Hits.at(batch.tokens, starts[too_long] + limit)
            if limit == plan.options.max_length and not plan.trainer.is_collated:
                cuts = batch.tokens.starts[rows] + limit
                is_cut = changes_next(rows) & (ends > cuts) & ~np.isin(rows, rows[too_long])
                # Only a collator writes this column, when it lays a whole batch end to end.
                is_cut &= ~batch.rows.having("cu_seq_lens_q")[rows]
                yield self.ROW_TOO_LONG, Hits.at(batch.tokens, cuts[is_cut])

    def not_run(self, dataset: Overview) -> Iterator[tuple[Code, str]]:
        if dataset.plan.trainer.dropped_rows is None:
            yield (
                self.ROWS_DROPPED,
                "the trainer keeps no trace of rows that it drops for max_length; "
                "audit the raw data with that --max-length",
            )

    def in_dataset(self, dataset: Overview) -> Found:
        if dataset.plan.trainer.dropped_rows:
            yield self.ROWS_DROPPED, WHOLE_DOCUMENT

    def message(self, code: Code, dataset: Overview, about_document: bool) -> str:
        plan = dataset.plan
        if code is self.ROWS_DROPPED:
            rows = counted(plan.trainer.dropped_rows or 0, "row")
            if plan.layout is not None:
                return f"the trainer dropped {rows} for exceeding max_length"
            return f"the trainer dropped {rows} in which max_length left no label"
        if code is self.ROW_TOO_LONG:
            return code.message
        if _limit(plan) == plan.options.max_length:
            return f"the source has over {plan.options.max_length:,} tokens, so the trainer will cut it here"
        return f"the source has more tokens than the model's context of {plan.trainer.context_length:,}"
