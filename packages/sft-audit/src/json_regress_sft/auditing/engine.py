"""Runs an audit: each piece through layout and checks to a summary, then the checks across samples."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from json_regress.inputs import unchanged
from json_regress.plugin import Executor, Failure
from json_regress.progress import progress
from json_regress_sft.auditing.ledger import Digests, Ledger, enter, repeated
from json_regress_sft.auditing.summary import Summary
from json_regress_sft.batch import lay_out
from json_regress_sft.batch.tokens import line_up
from json_regress_sft.checks import run_checks
from json_regress_sft.checks.hits import NO_TOKEN, Hits
from json_regress_sft.contract import CONTRACTS, LIMITS, ROLES, UNSHIFTED
from json_regress_sft.data import Dataset, open_dataset
from json_regress_sft.data.rows import IDS, TOKENS_ONLY, Piece
from json_regress_sft.plan import Options, Plan, Vocabulary, make_plan

DOCUMENT = -1
"""The ordinal of findings about the whole document."""
_WHOLE_DOCUMENT = Hits.at_indices(np.array([DOCUMENT]), np.array([NO_TOKEN]))
_MAX_UNTRUSTED_VALUES = 1 << 24
_LARGE_BLOCK = 31 << 20


@dataclass
class Audit:
    dataset: Dataset
    options: Options
    vocabulary: Vocabulary
    plan: Plan
    summary: Summary
    piece_firsts: list[int] = field(default_factory=list)
    """The ordinal of each piece's first sample."""
    overall: dict[str, Hits] = field(default_factory=dict)
    """The findings that no one batch could see, with ordinals for rows."""
    over_budget: bool = False

    @functools.cached_property
    def ledger(self) -> Ledger:
        return Ledger(self.summary.entries, self.dataset.prefixes)

    def name(self, ordinal: int) -> str:
        return "" if ordinal == DOCUMENT else self.ledger.name(ordinal)


class _Evaluation(NamedTuple):
    digests: Digests
    """Of its sources, cut and unpadded as the training data's are."""
    lacks_boundaries: bool
    """Whether some row may hold several sources, which no one source of the data would then equal."""


def run_audit(
    source: Any, options: Options, vocabulary: Vocabulary, executor: Executor, **keep: bool
) -> Audit:
    """`keep` sets the plan's `keep_samples` and `keep_content`."""
    dataset = open_dataset(source, LIMITS[options.limits])
    plan = dataclasses.replace(make_plan(options, dataset.header, vocabulary), **keep)  # type: ignore[arg-type]
    evaluation = None if options.overlap is None else _read_evaluation(options.overlap, plan, executor)
    audit = Audit(dataset, options, vocabulary, plan, Summary(plan.max_findings))
    if (seen := _past_budget(dataset, plan)) is not None:
        audit.over_budget = True
        audit.summary.counts.update({("total", key): count for key, count in seen.items()})
    else:
        for part in _summaries(dataset, plan, executor):
            audit.piece_firsts.append(audit.summary.sample_count)
            audit.summary.extend(part)
    audit.overall = {code: hits for code, hits in _across_samples(audit, evaluation) if hits}
    for code, hits in audit.overall.items():
        audit.summary.flag(code, hits)
    return audit


def summarise(plan: Plan, piece: Piece) -> Summary:
    """A worker's task."""
    # Once glibc has seen so large a block freed, it keeps each batch's memory for the next,
    # instead of returning it to the system and faulting it in again.
    np.empty(_LARGE_BLOCK, np.uint8)
    summary = Summary(plan.max_findings)
    for rows in piece.read(plan.batch_tokens):
        batch = lay_out(rows, plan)
        hits = run_checks(batch, plan)
        summary.add(batch, hits, enter(piece.shard, batch, hits, plan), plan)
    return summary


def _summaries(dataset: Dataset, plan: Plan, executor: Executor) -> Iterator[Summary]:
    size = sum(piece.size for piece in dataset.pieces)
    task = functools.partial(summarise, plan)
    if not dataset.files:
        executor = Executor(1)
    with progress("auditing", size) as bar, unchanged(*dataset.files):
        parts = executor.map(task, dataset.pieces, size if len(dataset.pieces) > 1 else 0)
        for piece, part in zip(dataset.pieces, parts, strict=True):
            bar.advance(piece.size)
            yield part


def _past_budget(dataset: Dataset, plan: Plan) -> Counter[str] | None:
    """The totals up to the row that exceeds the budget, if one does. No later row is read."""
    if plan.limits.budget is None:
        return None
    most_samples, most_tokens = plan.limits.budget
    seen: Counter[str] = Counter()
    for piece in dataset.pieces:
        if piece.peak_values > _MAX_UNTRUSTED_VALUES:
            return seen
        for rows in piece.read(1):
            for length, labels in zip(
                rows.arrays[IDS].lengths, line_up(rows, plan).label_counts, strict=True
            ):
                seen.update(samples=1, tokens=int(length), labels=int(labels))
                if seen["samples"] > most_samples or seen["tokens"] > most_tokens:
                    return seen
    return None


def _across_samples(audit: Audit, evaluation: _Evaluation | None) -> Iterator[tuple[str, Hits]]:
    plan = audit.plan
    faults = {
        "UNSUPPORTED_CONTRACT": plan.contract not in CONTRACTS,
        "EMPTY_POLICY": not plan.roles,
        "INVALID_POLICY_ROLE": not set(plan.roles) <= set(ROLES),
        "EMPTY_DATASET": not (audit.summary.sample_count or audit.over_budget),
        "RESOURCE_LIMIT": audit.over_budget,
    }
    yield from ((code, _WHOLE_DOCUMENT) for code, found in faults.items() if found)
    if plan.contract not in CONTRACTS:
        return
    yield "INVALID_SAMPLE_ID", audit.ledger.bad_names()
    if audit.summary.counts["findings", "PADDING_SUPERVISED"]:
        yield "PADDING_SUPERVISED", audit.ledger.lone_eos()
    sources = audit.ledger.sources()
    if audit.options.duplicates:
        repeats = sources[repeated(sources["digest"])]
        yield "DUPLICATE_SAMPLE", Hits.at_indices(repeats["row"], repeats["index"])
    if evaluation is not None:
        count = len(evaluation.digests)
        shared = sources[repeated(np.append(evaluation.digests, sources["digest"]), count)[count:]]
        yield "EVAL_OVERLAP", Hits.at_indices(shared["row"], shared["index"])
        if evaluation.lacks_boundaries and "SOURCE_PROVENANCE_MISSING" not in audit.summary.examples:
            yield "SOURCE_PROVENANCE_MISSING", _WHOLE_DOCUMENT


def _read_evaluation(source: Any, plan: Plan, executor: Executor) -> _Evaluation:
    plan = dataclasses.replace(plan, contract=UNSHIFTED, max_findings=0, keep_samples=False)
    summary = Summary(0)
    try:
        dataset = open_dataset(source, plan.limits, TOKENS_ONLY)
        if _past_budget(dataset, plan) is not None:
            raise Failure("invalid_input", "it exceeds the limit on samples or tokens")
        for part in _summaries(dataset, plan, executor):
            summary.extend(part)
    except Failure as failure:
        raise Failure(failure.code, f"the evaluation set: {failure.message}", failure.location) from None
    ledger = Ledger(summary.entries, dataset.prefixes)
    for code in ("LENGTH_MISMATCH", "RESOURCE_LIMIT", "SEGMENT_INVALID"):
        for example in summary.examples.get(code, ()):
            raise Failure("invalid_input", f"the evaluation set has {code} in {ledger.name(example.sample)}")
    digests = ledger.sources()["digest"]
    if not len(digests):
        raise Failure("invalid_input", "the evaluation set has no tokens, so overlap cannot be checked")
    return _Evaluation(digests, "SOURCE_PROVENANCE_MISSING" in summary.examples)
