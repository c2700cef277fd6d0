"""Checks of preference data. A pair is two samples, and a finding about both is on its chosen side."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from json_regress.terminal import counted
from json_regress_sft.batch import Batch
from json_regress_sft.batch.digests import DIGEST, digest_slices
from json_regress_sft.checks.base import Check, Code, Found, Overview, Place
from json_regress_sft.checks.conversations import Remarked
from json_regress_sft.checks.hits import Hits
from json_regress_sft.checks.repeats import first_places
from json_regress_sft.contract import SYSTEM, USER
from json_regress_sft.data.layouts import HAS_MEDIA, UNKNOWN_PROMPT
from json_regress_sft.data.rows import CHOSEN, DESIRABLE, NO_SIDE
from json_regress_sft.plan import Plan
from json_regress_sft.runs import NO_INTS, Ints, Runs, shared_length

_PREFERENCE = np.dtype([("row", np.int64), ("better", DIGEST), ("worse", DIGEST)])
"""What a row prefers to what. A labelled completion is set against nothing, whose digest is all zeros."""
_QUOTED = 8


def _extents(batch: Batch) -> tuple[Ints, Ints]:
    """Where each sample starts and ends, without a collator's padding."""
    tokens = batch.tokens
    starts = np.minimum(tokens.unattended.skip(tokens.starts), tokens.ends)
    return starts, np.maximum(tokens.unattended.skip_back(tokens.ends), starts)


def _chosen_rows(batch: Batch) -> Ints:
    """The first sample of each pair whose sides both have tokens."""
    sides, audited = batch.rows.sides, batch.tokens.audited
    rows = np.flatnonzero(sides == CHOSEN) if sides is not None else NO_INTS
    whole: Ints = rows[audited[rows] & audited[rows + 1]]
    return whole


def _compared(batch: Batch) -> Iterator[tuple[int, int, int, int]]:
    """For each pair: its chosen row, how many tokens its sides share, and the length of each."""
    starts, ends = (edges.tolist() for edges in _extents(batch))
    for row in _chosen_rows(batch).tolist():
        chosen, rejected = (batch.tokens.ids[starts[at] : ends[at]] for at in (row, row + 1))
        yield row, shared_length(chosen, rejected), len(chosen), len(rejected)


class EqualSides(Check):
    on_raw = True
    SIDES_EQUAL = Code(
        "error", "chosen and rejected have the same tokens, so the pair teaches nothing", fix="drop the pair"
    )
    SIDES_EQUAL_AFTER_CUT = Code(
        "error",
        "chosen and rejected have the same tokens up to the length limit, so the pair teaches nothing",
        fix="raise max_length, or drop the pair",
    )

    def can_run(self, plan: Plan) -> bool:
        return plan.layout is not None and plan.layout.sides == "pair"

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        limit = plan.options.max_length
        equal, equal_after_cut = [], []
        for row, shared, *lengths in _compared(batch):
            if shared == max(lengths):
                equal.append(row)
            elif limit is not None and shared >= limit:
                equal_after_cut.append(row)
        yield self.SIDES_EQUAL, Hits.in_rows(np.array(equal, np.int64))
        yield self.SIDES_EQUAL_AFTER_CUT, Hits.in_rows(np.array(equal_after_cut, np.int64))

    def detail(self, code: Code, place: Place) -> str | None:
        if code is self.SIDES_EQUAL:
            return None
        shared = next(shared for row, shared, _, _ in _compared(place.batch) if row == place.row)
        return f"the sides first differ at token {shared:,}"


class SharedPrompts(Remarked):
    PROMPTS_DIFFER = Code(
        "warning",
        "chosen and rejected answer different prompts",
        fix="give both sides the same messages before their answers",
    )

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        if plan.is_raw:
            yield from super().in_batch(batch, plan)
            return
        spans, (starts, _) = batch.role_spans, _extents(batch)
        asks = np.isin(spans.roles, (SYSTEM, USER))
        prompts = Runs.cover(spans.starts[asks], spans.ends[asks])
        differing = [(row, shared) for row, shared, *lengths in _compared(batch) if shared < min(lengths)]
        rows, shared = np.array(differing, np.int64).reshape(-1, 2).T
        in_prompt = prompts.holds(starts[rows] + shared) & prompts.holds(starts[rows + 1] + shared)
        yield self.PROMPTS_DIFFER, Hits.at(batch.tokens, (starts[rows] + shared)[in_prompt])

    def count(self, batch: Batch, plan: Plan) -> Mapping[str, int]:
        return {"unknown": len(batch.rows.remarks.get(UNKNOWN_PROMPT, ()))}

    def not_run(self, dataset: Overview) -> Iterator[tuple[Code, str]]:
        if count := dataset.counts_of(self)["unknown"]:
            if dataset.plan.is_raw:
                lack = "plain text with no prompt column"
            else:
                lack = "tokens that no chat template marks"
            yield (
                self.PROMPTS_DIFFER,
                f"nothing shows where the prompt ends in {counted(count, 'pair')} of {lack}",
            )

    def detail(self, code: Code, place: Place) -> str | None:
        starts, ends = _extents(place.batch)
        other = place.position - starts[place.row] + starts[place.row + 1]
        chosen = place.text(place.position, min(place.position + _QUOTED, ends[place.row]))
        rejected = place.text(other, min(other + _QUOTED, ends[place.row + 1]))
        return f"chosen has {chosen}, and rejected {rejected}"


class Contradictions(Check):
    on_raw = True
    PAIR_REVERSED = Code(
        "warning",
        "an earlier row has the same answers with the opposite preference",
        fix="keep the one that is right, or drop both",
    )

    def can_run(self, plan: Plan) -> bool:
        return plan.layout is not None and plan.layout.sides != "none"

    def note(self, batch: Batch, plan: Plan) -> NDArray[Any] | None:
        if batch.rows.sides is None or plan.layout is None:
            return None
        digests = digest_slices(batch.tokens.ids, *_extents(batch))
        is_paired, has_side = plan.layout.sides == "pair", batch.rows.sides != NO_SIDE
        rows = _chosen_rows(batch) if is_paired else np.flatnonzero(batch.tokens.audited & has_side)
        # The same words may rightly be judged the other way round for another image.
        rows = rows[~np.isin(rows, list(batch.rows.remarks.get(HAS_MEDIA, ())))]
        preferences = np.zeros(len(rows), _PREFERENCE)
        preferences["row"] = rows
        if is_paired:
            preferences["better"], preferences["worse"] = digests[rows], digests[rows + 1]
        else:
            desirable = batch.rows.sides[rows] == DESIRABLE
            preferences["better"][desirable] = digests[rows[desirable]]
            preferences["worse"][~desirable] = digests[rows[~desirable]]
        kept: NDArray[Any] = preferences[preferences["better"] != preferences["worse"]]
        return kept

    def count(self, batch: Batch, plan: Plan) -> Mapping[str, int]:
        return {"media": len(batch.rows.remarks.get(HAS_MEDIA, ()))}

    def not_run(self, dataset: Overview) -> Iterator[tuple[Code, str]]:
        if count := dataset.counts_of(self)["media"]:
            yield (
                self.PAIR_REVERSED,
                f"media are not read, and they are part of the prompt in {counted(count, 'sample')}",
            )

    def in_dataset(self, dataset: Overview) -> Found:
        notes = dataset.notes_of(self)
        if not notes:
            return
        rows = np.concatenate([note["row"] + first for first, note in notes])
        digests = np.concatenate([note[name] for name in ("better", "worse") for _, note in notes])
        # Each side is known by the place at which it first occurs, so that a pair is one number.
        better, worse = np.split(first_places(digests), 2)
        pairs, firsts = np.unique(better * len(digests) + worse, return_index=True)
        opposites = worse * len(digests) + better
        at = pairs.searchsorted(opposites).clip(max=len(pairs) - 1)
        is_reversed = (pairs[at] == opposites) & (firsts[at] < np.arange(len(rows)))
        yield self.PAIR_REVERSED, Hits.in_rows(rows[is_reversed])
