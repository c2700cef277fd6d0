"""Runs an audit.

input -> pieces -> (in workers) rows -> batch -> checks -> summary -> merged in order -> dataset checks
"""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from json_regress.executor import keep_scratch_memory
from json_regress.inputs import unchanged
from json_regress.plugin import Executor, Failure
from json_regress.progress import progress
from json_regress_sft.auditing.index import SampleIndex, record_batch
from json_regress_sft.auditing.spool import SPOOLED_BATCH_TOKENS
from json_regress_sft.auditing.summary import Summary
from json_regress_sft.batch import build_batch
from json_regress_sft.batch.tokens import align_labels
from json_regress_sft.checks import check_batch, check_dataset
from json_regress_sft.checks.base import Overview
from json_regress_sft.checks.hits import DOCUMENT, Hits
from json_regress_sft.contract import LIMITS, UNSHIFTED
from json_regress_sft.data import Dataset, open_dataset
from json_regress_sft.data.rows import IDS, TOKENS_ONLY, TRAINING, Piece
from json_regress_sft.options import Options
from json_regress_sft.plan import NO_TRAINER, Keep, Plan, TrainerSetup, Vocabulary, make_plan

_MAX_UNTRUSTED_VALUES = 1 << 24
"""Under a budget, a compressed block that says it holds more values than this is not expanded."""
_TEMPLATE_BATCH_SCALE = 4
"""Checking a batch against a template takes thousands of numpy calls, so there larger batches pay."""
_UNREADABLE = (
    "LENGTH_MISMATCH",
    "RESOURCE_LIMIT",
    "SEGMENT_INVALID",
    "MALFORMED_ROW",
    "MIXED_FORMATS",
    "TEMPLATE_REFUSED",
)
"""A row with one of these findings gives no sources, so an overlap with it would go unseen."""


@dataclass
class Audit:
    """The result of reading one dataset, from which the report, the summary and the page are made."""

    dataset: Dataset
    vocabulary: Vocabulary
    plan: Plan
    summary: Summary
    piece_firsts: list[int]
    """The ordinal of each piece's first sample."""
    over_budget: bool
    evaluation: Overview | None
    overall: dict[str, Hits] = field(default_factory=dict)
    """The findings that no one batch could see, with ordinals for rows."""

    @functools.cached_property
    def index(self) -> SampleIndex:
        return SampleIndex(self.summary.records, self.dataset.prefixes)

    @functools.cached_property
    def overview(self) -> Overview:
        return Overview(
            plan=self.plan,
            sample_count=self.summary.sample_count,
            over_budget=self.over_budget,
            codes=list(self.summary.examples),
            notes=self.index.notes(),
            bad_ids=self.index.bad_names,
            template_problem=self.template_problem,
            evaluation=self.evaluation,
            found_no_answer=self.found_no_answer,
            tokenizer=self.vocabulary.tokenizer,
            counts=self.summary.counts,
            gathered=self.summary.gathered,
        )

    @property
    def found_no_answer(self) -> bool:
        return bool(self.summary.counts["total", "text"]) and not self.summary.counts["total", "answers"]

    @property
    def template_problem(self) -> str | None:
        if self.plan.layout is not None and self.plan.layout.form == "messages":
            return self.vocabulary.problem
        if self.plan.trainer.takes_plain_text or self.plan.is_raw:
            return None
        # Rows that have the template's prompts, and no answer, are in its format. They were cut short.
        if self.plan.grammar and self.found_no_answer and not self.summary.counts["total", "turns"]:
            question = "did another tokenizer or template make the data?"
            return f"no row has this template's assistant marker; {question}"
        return self.vocabulary.problem

    def name(self, ordinal: int) -> str:
        return "" if ordinal == DOCUMENT else self.index.name(ordinal)


def run_audit(
    source: Any,
    options: Options,
    vocabulary: Vocabulary,
    executor: Executor,
    keep: Keep = "nothing",
    trainer: TrainerSetup = NO_TRAINER,
    spool: Path | None = None,
) -> Audit:
    """Audit anything that `open_dataset` takes. With a `spool`, every batch is also saved in that folder."""
    dataset = open_dataset(source, LIMITS[options.limits], TRAINING, executor)
    plan = make_plan(options, dataset.header, vocabulary, keep, trainer)
    evaluation = None
    if options.overlap is not None:
        evaluation = _read_evaluation(options.overlap, vocabulary, plan, executor)
    dataset, plan = prepare(dataset, plan, vocabulary)
    if spool is not None:
        plan = dataclasses.replace(plan, spool=spool, batch_tokens=SPOOLED_BATCH_TOKENS)
    audit = _check_batches(dataset, vocabulary, plan, executor, evaluation)
    audit.overall = check_dataset(audit.overview)
    for code, hits in audit.overall.items():
        audit.summary.flag(code, hits)
    return audit


def prepare(dataset: Dataset, plan: Plan, vocabulary: Vocabulary) -> tuple[Dataset, Plan]:
    """Raw conversations and preference data get their tokens here. Any other dataset has them."""
    if dataset.layout is None:
        if plan.grammar is not None and dataset.files:
            plan = dataclasses.replace(plan, batch_tokens=plan.batch_tokens * _TEMPLATE_BATCH_SCALE)
        return dataset, plan
    from json_regress_sft import raw

    plan = raw.plan_for(dataset.layout, plan, vocabulary.tokenizer)
    return raw.with_tokens(dataset, plan, vocabulary.tokenizer), plan


def _check_batches(
    dataset: Dataset, vocabulary: Vocabulary, plan: Plan, executor: Executor, evaluation: Overview | None
) -> Audit:
    summary = Summary(plan.options.max_findings)
    piece_firsts = []
    seen = _past_budget(dataset, plan)
    if seen is not None:
        summary.counts.update({("total", key): count for key, count in seen.items()})
    else:
        for part in _summaries(dataset, plan, executor):
            piece_firsts.append(summary.sample_count)
            summary.extend(part)
    return Audit(dataset, vocabulary, plan, summary, piece_firsts, seen is not None, evaluation)


def summarise(plan: Plan, piece: Piece) -> Summary:
    """A worker's task."""
    keep_scratch_memory(mib=31)
    summary = Summary(plan.options.max_findings)
    for rows in piece.read(plan.batch_tokens):
        batch = build_batch(rows, plan)
        hits = check_batch(batch, plan)
        summary.add(batch, hits, record_batch(piece.shard, batch, hits, plan), plan)
        # The next batch is read into the memory that this frees.
        del rows, batch
    return summary


def _summaries(dataset: Dataset, plan: Plan, executor: Executor) -> Iterator[Summary]:
    size = sum(piece.size for piece in dataset.pieces)
    task = functools.partial(summarise, plan)
    if not dataset.files:
        # Rows in memory would cost more to send to a worker than to audit.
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
            label_counts = align_labels(rows, plan).label_counts
            for length, labels in zip(rows.arrays[IDS].lengths, label_counts, strict=True):
                seen.update(samples=1, tokens=int(length), labels=int(labels))
                if seen["samples"] > most_samples or seen["tokens"] > most_tokens:
                    return seen
    return None


def _read_evaluation(source: Any, vocabulary: Vocabulary, plan: Plan, executor: Executor) -> Overview:
    """Cut and unpad the evaluation set's sources as the training data's are. It needs no labels."""
    options = msgspec.structs.replace(plan.options, max_findings=0)
    plan = dataclasses.replace(plan, options=options, contract=UNSHIFTED, keep="nothing")
    try:
        dataset = open_dataset(source, plan.limits, TOKENS_ONLY, executor)
        dataset, plan = prepare(dataset, plan, vocabulary)
        audit = _check_batches(dataset, vocabulary, plan, executor, None)
        if audit.over_budget:
            raise Failure("invalid_input", "it exceeds the limit on samples or tokens")
    except Failure as failure:
        raise Failure(failure.code, f"the evaluation set: {failure.message}", failure.location) from None
    for code in _UNREADABLE:
        if example := audit.summary.first_examples.get(code):
            raise Failure("invalid_input", f"the evaluation set has {code} in {audit.name(example.sample)}")
    if not audit.summary.counts["total", "text"]:
        raise Failure("invalid_input", "the evaluation set has no tokens, so overlap cannot be checked")
    return audit.overview
