"""The result of auditing some consecutive samples. Summaries merge, so the split never shows.

A worker numbers its samples from 0. Merging adds the counts, moves the later summary's findings past the
earlier one's samples, and keeps only the first few of each list:

    earlier    3 samples    NO_SUPERVISION in sample 1
    later      2 samples    NO_SUPERVISION in sample 0
    merged     5 samples    NO_SUPERVISION in samples 1 and 3
"""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from json_regress_sft.auditing.index import BatchRecord
from json_regress_sft.batch import Batch
from json_regress_sft.checks import CHECKS, CODE_NAMES, CODES, RANK, running
from json_regress_sft.checks.base import Check
from json_regress_sft.checks.hits import Hits
from json_regress_sft.contract import ROLES, UNKNOWN
from json_regress_sft.data.rows import IDS, LABELS, LOSS_MASKS, MASK
from json_regress_sft.plan import Plan
from json_regress_sft.runs import Bools, Ints

MAX_SAMPLES = 200
MAX_EXAMPLES = 3
MAX_RUNS = 200
"""How many runs of each code are kept for a page to list."""


class Finding(NamedTuple):
    """Findings sort in the order of the report. The sample is -1 for the whole document."""

    sample: int
    token: int
    rank: int
    """Its code's place among all codes."""

    @property
    def code(self) -> str:
        return CODE_NAMES[self.rank]


class FindingRun(NamedTuple):
    """The findings of one code on consecutive tokens, which a reader sees as one fault."""

    first: Finding
    length: int


def first_runs(code: str, hits: Hits, base: int = 0) -> list[FindingRun]:
    """The first `MAX_RUNS` runs of these hits, with `base` added to their rows."""
    hits = hits.joined()
    runs = zip(*(part[:MAX_RUNS].tolist() for part in (hits.rows, hits.starts, hits.stops)), strict=True)
    return [FindingRun(Finding(row + base, start, RANK[code]), stop - start) for row, start, stop in runs]


class SampleCounts(NamedTuple):
    tokens: int
    labels: int
    targets: int
    """Negative if it cannot be computed."""


@dataclass
class Summary:
    max_findings: int
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    """Everything that adds up, by (topic, key): `("total", "tokens")`, or `("findings", CODE)`."""
    findings: list[Finding] = field(default_factory=list)
    examples: dict[str, list[Finding]] = field(default_factory=dict)
    runs: dict[str, list[FindingRun]] = field(default_factory=dict)
    samples: list[SampleCounts] = field(default_factory=list)
    records: list[BatchRecord] = field(default_factory=list)
    gathered: dict[str, Any] = field(default_factory=dict)
    """By the name of the check that gathered it."""

    @property
    def sample_count(self) -> int:
        return self.counts["total", "samples"]

    @property
    def first_examples(self) -> dict[str, Finding]:
        return {code: self.examples[code][0] for code in RANK if code in self.examples}

    def topic(self, name: str) -> dict[str, int]:
        return {key: count for (topic, key), count in sorted(self.counts.items()) if topic == name and count}

    def flag(self, code: str, hits: Hits, base: int = 0) -> None:
        """Add findings, with `base` added to their rows. No row is flagged twice with one code."""
        if not hits:
            return
        firsts = hits.firsts
        self.counts["findings", code] += hits.total
        self.counts["samples", code] += int((hits.rows[firsts] + base >= 0).sum())
        kept = self.runs.get(code, [])
        if len(kept) < MAX_RUNS or hits.rows[0] + base < kept[-1].first.sample:
            self.runs[code] = sorted(kept + first_runs(code, hits, base))[:MAX_RUNS]
        rank = RANK[code]
        examples = [
            Finding(int(hits.rows[at]) + base, int(hits.starts[at]), rank) for at in firsts[:MAX_EXAMPLES]
        ]
        self._keep_examples(code, examples)
        has_room = len(self.findings) < self.max_findings
        if has_room or (self.findings and examples[0] < self.findings[-1]):
            found = (Finding(row + base, token, rank) for row, token in hits.head(self.max_findings))
            self.findings = list(itertools.islice(heapq.merge(self.findings, found), self.max_findings))

    def add(self, batch: Batch, hits: dict[str, Hits], record: BatchRecord, plan: Plan) -> None:
        """Append a batch."""
        for code in hits:
            self.flag(code, hits[code], self.sample_count)
        for check in running(plan):
            self.counts.update({(check.name, key): int(n) for key, n in check.count(batch, plan).items()})
            self._merge(check, check.gather(batch, plan))
        lengths, labels = batch.rows.arrays[IDS].lengths, batch.tokens.label_counts
        targets = _count_targets(batch, hits)
        room = MAX_SAMPLES - len(self.samples)
        self.samples += map(SampleCounts, *(part[:room].tolist() for part in (lengths, labels, targets)))
        totals = {"tokens": lengths, "labels": labels, "targets": targets, "uncounted": targets < 0}
        self.counts.update({("total", key): int(values.sum()) for key, values in totals.items()})
        self.counts["total", "samples"] += len(lengths)
        # Lengths are counted by their number of bits, which gives bins of 1, 2 to 3, 4 to 7 and so on.
        sizes = np.bincount(np.frexp(lengths)[1])
        self.counts.update({("length", str(bits)): count for bits, count in enumerate(sizes.tolist())})
        self.counts.update(
            {(topic, key): int(rows.sum()) for topic, key, rows in _ways_of_reading(batch, plan)}
        )
        self.counts.update(_by_role(batch))
        self.records.append(record)

    def extend(self, later: "Summary") -> None:
        """Append the summary of the samples that come next."""
        base = self.sample_count

        def moved(findings: list[Finding]) -> Iterator[Finding]:
            return (Finding(sample + base, token, rank) for sample, token, rank in findings)

        self.findings += itertools.islice(moved(later.findings), self.max_findings - len(self.findings))
        for code, examples in later.examples.items():
            self._keep_examples(code, list(moved(examples)))
        for code, runs in later.runs.items():
            kept = self.runs.setdefault(code, [])
            for first, length in runs[: MAX_RUNS - len(kept)]:
                kept.append(FindingRun(first._replace(sample=first.sample + base), length))
        self.samples += later.samples[: MAX_SAMPLES - len(self.samples)]
        for check in CHECKS:
            self._merge(check, later.gathered.get(check.name))
        self.counts.update(later.counts)
        self.records += later.records

    def _merge(self, check: Check, later: Any) -> None:
        if later is not None:
            self.gathered[check.name] = check.merge(self.gathered.get(check.name), later, self.sample_count)

    def _keep_examples(self, code: str, examples: list[Finding]) -> None:
        self.examples[code] = sorted(self.examples.get(code, []) + examples)[:MAX_EXAMPLES]


def _count_targets(batch: Batch, hits: dict[str, Hits]) -> Ints:
    """The terms that each row adds to the loss, or -1 where that cannot be computed."""
    tokens = batch.tokens
    targets = np.where(tokens.audited, tokens.per_row(batch.targets) + tokens.has_last_label, -1)
    for code, found in hits.items():
        if CODES[code].spoils_count:
            targets[found.rows] = -1
    return targets


def _ways_of_reading(batch: Batch, plan: Plan) -> Iterator[tuple[str, str, Bools]]:
    """For each (topic, way), the rows that were read that way."""
    rows, audited, having = batch.rows, batch.tokens.audited, batch.rows.having
    named = np.array([name is not None for name in rows.names]) if rows.names else np.zeros(len(rows), bool)
    yield "ids", "given", named
    yield "ids", "generated", ~named
    yield "labels", LABELS, having(LABELS)
    for column in LOSS_MASKS:
        yield "labels", column, having(column) & (~having(LABELS) | (column == plan.options.loss_mask))
    yield "attention", MASK, having(MASK)
    yield "attention", "assumed", ~having(MASK)
    yield "attention", "padded_by_boundaries", batch.tokens.per_row(batch.boundaries.padding) > 0
    yield "roles", "declared", batch.spans.given
    yield "roles", "template" if plan.grammar else "none", audited & ~batch.spans.given
    yield "sources", "declared", batch.segments.given
    for column, given in batch.boundaries.given.items():
        yield "sources", column, given & (~batch.segments.given | (column == "seq_lengths"))
    yield "sources", "unpacked" if plan.options.unpacked else "opening", batch.single
    yield "sources", "none", audited & ~batch.segments.given & ~batch.has_derived_sources


def _by_role(batch: Batch) -> dict[tuple[str, str], int]:
    spans, tokens = batch.role_spans, batch.tokens
    targets = (batch.targets - batch.role_overlap).count(spans.starts, spans.ends)
    per_role = np.bincount(spans.roles, targets, UNKNOWN + 1)
    counts = {role: int(count) for role, count in zip(ROLES, per_role, strict=False)}
    counts["padding"] = (batch.targets & batch.padding & batch.roleless).total
    counts["unknown"] = batch.targets.total + int(tokens.has_last_label.sum()) - sum(counts.values())
    answers = 0 if batch.turns is None else len(batch.turns.answers.starts)
    return {
        **{("targets", role): count for role, count in counts.items()},
        ("total", "text"): len(tokens.ids) - batch.padding.total,
        ("total", "roleless"): (batch.roleless - batch.padding).total,
        ("total", "answers"): answers,
        ("total", "turns"): 0 if batch.turns is None else int((batch.turns.roles != UNKNOWN).sum()),
    }
