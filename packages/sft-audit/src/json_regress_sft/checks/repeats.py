"""Sources that occur twice, in the dataset or in it and the evaluation set."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from json_regress_sft.batch import Batch
from json_regress_sft.batch.digests import DIGEST, Digests, digest_slices
from json_regress_sft.checks.base import Check, Code, Found, Overview
from json_regress_sft.checks.hits import NO_TOKEN, Hits
from json_regress_sft.plan import Plan
from json_regress_sft.runs import Ints, changes, changes_next

_SOURCE = np.dtype([("row", np.int64), ("index", np.int32), ("digest", DIGEST)])
"""A source: its row, its first token's index (NO_TOKEN if it is the row's only one), its tokens' digest."""


class Repeats(Check):
    on_raw = True
    DUPLICATE_SAMPLE = Code(
        "warning", "an earlier source has the same tokens", fix="deduplicate after concatenating datasets"
    )
    EVAL_OVERLAP = Code(
        "warning", "the evaluation set has a source with the same tokens", fix="deduplicate before splitting"
    )

    def note(self, batch: Batch, plan: Plan) -> NDArray[Any] | None:
        if not (plan.options.duplicates or plan.has_evaluation):
            return None
        starts, ends, rows = batch.sources
        sources = np.empty(len(rows), _SOURCE)
        alone = changes(rows) & changes_next(rows)
        sources["row"] = rows
        sources["index"] = np.where(alone, NO_TOKEN, starts - batch.tokens.starts[rows])
        sources["digest"] = digest_slices(batch.tokens.ids, starts, ends)
        return sources

    def in_dataset(self, dataset: Overview) -> Found:
        sources = self._sources(dataset)
        if dataset.plan.options.duplicates:
            repeats = sources[first_places(sources["digest"]) < np.arange(len(sources))]
            yield self.DUPLICATE_SAMPLE, Hits.at_indices(repeats["row"], repeats["index"])
        if dataset.evaluation:
            held_out = self._sources(dataset.evaluation)["digest"]
            places = first_places(np.append(held_out, sources["digest"]))[len(held_out) :]
            shared = sources[places < len(held_out)]
            yield self.EVAL_OVERLAP, Hits.at_indices(shared["row"], shared["index"])

    def _sources(self, dataset: Overview) -> NDArray[Any]:
        """Every source, with its row counted from the dataset's first."""
        notes = dataset.notes_of(self)
        sources = np.concatenate([np.empty(0, _SOURCE), *(note for _, note in notes)])
        firsts = np.array([first for first, _ in notes], np.int64)
        sources["row"] += np.repeat(firsts, [len(note) for _, note in notes])
        return sources


def first_places(digests: Digests) -> Ints:
    """For each digest, the index at which it first occurs."""
    # Two integers sort much faster than sixteen bytes, and the sort is stable.
    halves = np.ascontiguousarray(digests).view("<u8").reshape(-1, 2)
    order = np.lexsort(halves.T)
    is_new = changes(halves[order, 0]) | changes(halves[order, 1])
    first = np.empty(len(order), np.int64)
    first[order] = order[is_new][np.cumsum(is_new) - 1]
    return first
