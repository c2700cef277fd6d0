"""Checks of the columns that mask the loss, and of the attention mask."""

import numpy as np

from json_regress_sft.batch import Batch
from json_regress_sft.checks.base import Check, Code, Found, Place
from json_regress_sft.checks.hits import Hits
from json_regress_sft.contract import IGNORE
from json_regress_sft.data.rows import ASSISTANT_MASK, COMPLETION_MASK, LABELS, LOSS_MASK, MASK
from json_regress_sft.plan import Plan
from json_regress_sft.runs import NO_INTS, Ints, Runs, changes


class LossMasks(Check):
    LOSS_MASK_MISMATCH = Code(
        "error",
        "loss_mask disagrees with the labels: it should be 1 where there is a label, and 0 where it is -100",
        fix="build one from the other; if the trainer applies both, pass --loss-mask loss_mask",
    )
    LOSS_MASK_MISSING = Code(
        "error",
        "the row lacks the column that --loss-mask names",
        fix="keep that column in every row, or name the one that the trainer applies",
    )
    LOSS_MASK_UNDECLARED = Code(
        "unknown",
        "only completion_mask masks the prompt. By default TRL ignores it on tokenized rows",
        fix="set completion_only_loss=True, then pass --loss-mask completion_mask",
    )

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        tokens, columns, declared = batch.tokens, batch.rows.arrays, plan.options.loss_mask
        judged, having = tokens.audited & ~batch.spans.given, batch.rows.having

        def zeros(name: str) -> Runs:
            return Runs.where(columns[name].only(tokens.audited).spread(tokens.lengths, 1) == 0)

        if declared is not None:
            yield self.LOSS_MASK_MISSING, Hits.in_rows(tokens.audited & ~having(declared))
        elif (doubted := judged & having(COMPLETION_MASK) & ~having(LABELS)).any():
            only_there = zeros(COMPLETION_MASK)
            for other in columns.keys() & {ASSISTANT_MASK, LOSS_MASK}:
                only_there -= zeros(other)
            yield self.LOSS_MASK_UNDECLARED, Hits.in_rows(doubted & (tokens.per_row(only_there) > 0))

        if declared != LOSS_MASK and (both := judged & having(LOSS_MASK) & having(LABELS)).any():
            # Both columns are taken as they were written, before any shift or masking.
            ignored = Runs.where(
                columns[LABELS].only(tokens.audited).spread(tokens.lengths, IGNORE) == IGNORE
            )
            masked = zeros(LOSS_MASK)
            fits = columns[LOSS_MASK].lengths == tokens.lengths
            differ = ((ignored - masked) | (masked - ignored)) & tokens.whole(both & fits)
            differ |= Runs.at(tokens.ends[both & ~fits] - 1)
            yield self.LOSS_MASK_MISMATCH, Hits.on(tokens, differ)

    def detail(self, code: Code, place: Place) -> str | None:
        if code is not self.LOSS_MASK_MISMATCH:
            return None
        mask, labels = (place.batch.rows.arrays[name].row(place.row) for name in (LOSS_MASK, LABELS))
        if len(mask) != len(labels):
            return f"loss_mask has {len(mask):,} values, and should have {len(labels):,}"
        index = place.position - place.batch.tokens.starts[place.row]
        token = place.text(place.position, place.position + 1)
        return f"{token} has the label {labels[index]} and the loss_mask {mask[index]}"


class HiddenTokens(Check):
    ATTENTION_HIDES_TEXT = Code(
        "error",
        "the attention mask is 0 on a token that is not padding, so later tokens cannot see it",
        fix="give 1 to every real token. Build the mask from the length, not from the pad id or the labels",
    )

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        tokens = batch.tokens
        if not tokens.unattended:
            return
        starts, ends = tokens.unattended.split(tokens.offsets)
        rows = tokens.row_of(starts)
        # No token follows the zeros at the end of a row, so they hide nothing.
        kept = (ends < tokens.ends[rows]) & ~batch.spans.given[rows]
        starts, ends, rows = starts[kept], ends[kept], rows[kept]
        if not len(starts):
            return
        is_one_id = Runs.where(~changes(tokens.ids)).skip(starts + 1) >= ends
        is_padding = is_one_id & ((starts == tokens.starts[rows]) | np.isin(ends, batch.sources.starts))
        yield self.ATTENTION_HIDES_TEXT, Hits.on(tokens, Runs.cover(starts[~is_padding], ends[~is_padding]))

    def detail(self, code: Code, place: Place) -> str | None:
        end = int(place.batch.tokens.unattended.skip(np.array([place.position]))[0])
        return f"{place.text(place.position, end)} has the mask 0, and should have 1"


class Isolation(Check):
    """With no boundary column at all, several conversations are SOURCE_PROVENANCE_MISSING instead."""

    SOURCES_NOT_ISOLATED = Code(
        "warning",
        "the conversation that starts here can attend to the one before it",
        fix="restart position_ids at each conversation and give no attention_mask, as TRL's packing does "
        "(LLaMA-Factory: neat_packing: true)",
    )

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        exposed = np.append(_not_cut(batch), _under_one_mask(batch))
        rows = batch.tokens.row_of(exposed)
        judged = batch.has_derived_sources & ~batch.spans.given
        yield self.SOURCES_NOT_ISOLATED, Hits.at(batch.tokens, exposed[judged[rows]])

    def detail(self, code: Code, place: Place) -> str | None:
        batch, row = place.batch, place.row
        if place.position in _under_one_mask(batch):
            return (
                "position_ids restart here, but attention_mask is 1 on both sides. "
                "transformers separates them by position only where there is no mask"
            )
        positions = batch.rows.arrays.get("position_ids")
        if positions is None or not positions.present[row]:
            return "no column marks a boundary here, and position_ids should restart at 0"
        index = place.position - batch.tokens.starts[row]
        return f"its position is {positions.row(row)[index]}, and should be 0"


def _not_cut(batch: Batch) -> Ints:
    """The starts of conversations at which the columns start no source."""
    if batch.conversations is None:
        return NO_INTS
    restarts = batch.conversations.restarts
    rows = batch.tokens.row_of(restarts)
    # What may be a system message within a conversation is one, if the row is known to be cut rightly.
    is_trusted = batch.single | (np.bincount(batch.sources.rows, minlength=len(batch.single)) > 1)
    return restarts[batch.conversations.is_sure | ~is_trusted[rows]]


def _under_one_mask(batch: Batch) -> Ints:
    """The starts of later sources, in rows whose positions restart under a mask of ones."""
    given, sources = batch.boundaries.given, batch.sources
    if "position_ids" not in given or MASK not in batch.rows.arrays:
        return NO_INTS
    rows = given["position_ids"] & batch.rows.arrays[MASK].present
    if MASK in given:
        rows &= ~given[MASK]
    rows &= batch.tokens.per_row(batch.tokens.odd_mask) == 0
    return sources.starts[rows[sources.rows] & ~changes(sources.rows)]
