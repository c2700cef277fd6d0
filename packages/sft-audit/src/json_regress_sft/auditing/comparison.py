"""Two audits side by side: which samples changed, and which findings are new or resolved.

Samples are paired by id, and a finding is known by its code, its sample and its token:

    before    a: PADDING_SUPERVISED on tokens 5, 6    b: no finding
    after     b: NO_SUPERVISION                       a: PADDING_SUPERVISED on tokens 6, 7
    new       a, token 7, and b's finding             resolved: a, token 5

Once both sides number their samples alike, each (sample, token) is one integer. The new findings of a
code are then one set of `Runs` minus another.
"""

import heapq
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from json_regress.plugin import Executor, Failure
from json_regress_sft.auditing.engine import Audit, run_audit
from json_regress_sft.auditing.index import ComparedSamples
from json_regress_sft.auditing.report import describe, not_run_because, status_of
from json_regress_sft.auditing.summary import MAX_SAMPLES, Finding
from json_regress_sft.batch.digests import DIGEST, Digests
from json_regress_sft.checks import RANK, not_run
from json_regress_sft.checks.hits import DOCUMENT, NO_HITS, Hits
from json_regress_sft.contract import LIMITS
from json_regress_sft.options import Options
from json_regress_sft.plan import Keep, load_vocabulary
from json_regress_sft.runs import NO_INTS, Bools, Ints, Runs

SCHEMA = "supervision-audit/comparison/v1"
CHANGES = ("stable", "changed", "added", "removed")
STABLE, CHANGED, ADDED, REMOVED = range(4)
_ABSENT = -2
_STRIDE = 2 * max(limits.sample_tokens for limits in LIMITS.values())
"""Room for every token index of one sample, so that a (sample, token) is one number."""


class AuditedVersion:
    """One audit, with what it kept of each sample joined up."""

    def __init__(self, label: str, audit: Audit) -> None:
        for code in ("UNSUPPORTED_CONTRACT", "RESOURCE_LIMIT", "INVALID_SAMPLE_ID"):
            if example := audit.summary.first_examples.get(code):
                found = describe(audit, example)
                where = "" if example.sample == DOCUMENT else f" in sample {found['sample_id']!r:.100}"
                message = f"{label} cannot be compared: {code}{where}: {found['message']}"
                raise Failure("invalid_input", message, {"side": label})
        self.audit = audit
        self.status = status_of(list(audit.summary.topic("findings")), audit.plan.options.accept)
        records = zip(audit.index.firsts, audit.index.records, strict=False)
        self._parts: list[tuple[int, ComparedSamples]] = [
            (first, record.samples) for first, record in records if record.samples
        ]
        self.lengths = np.concatenate([NO_INTS, *(part.lengths for _, part in self._parts)])
        self.labels = np.concatenate([NO_INTS, *(part.label_counts for _, part in self._parts)])

    @property
    def columns(self) -> set[str]:
        """The columns that some sample has, if their digests were kept."""
        return {name for _, part in self._parts for name in part.columns}

    def digests(self, column: str) -> Digests:
        """A digest of each sample's value in this column. It is zero where the sample has none."""
        digests = np.zeros(len(self.lengths), DIGEST)
        for first, part in self._parts:
            if column in part.columns:
                digests[first : first + len(part.lengths)] = part.columns[column]
        return digests

    def findings(self, code: str, ordinals: Ints | None = None) -> Runs:
        """The identities of one code's findings, with the samples renumbered by `ordinals` if given."""
        parts = [(first, part.hits[code]) for first, part in self._parts if code in part.hits]
        hits = Hits.join([*parts, (0, self.audit.overall.get(code, NO_HITS))])
        rows = hits.rows if ordinals is None else np.append(ordinals, DOCUMENT)[hits.rows]
        kept = rows != _ABSENT
        # One is added because a finding about a whole sample has the token index -1.
        bases = rows[kept] * _STRIDE + 1
        return Runs.cover(bases + hits.starts[kept], bases + hits.stops[kept])

    def findings_not_in(self, other: "AuditedVersion", ordinals_here: Ints) -> dict[str, Hits]:
        """The findings that `other` lacks. `ordinals_here` has its samples' ordinals on this side."""
        extra = {}
        for code in self.audit.summary.topic("findings"):
            if runs := self.findings(code) - other.findings(code, ordinals_here):
                rows = runs.starts // _STRIDE
                extra[code] = Hits(rows, runs.starts - rows * _STRIDE - 1, runs.ends - rows * _STRIDE - 1)
        return extra


def first_findings(hits: dict[str, Hits], count: int) -> list[Finding]:
    def listed(code: str) -> Iterator[Finding]:
        return (Finding(row, token, RANK[code]) for row, token in hits[code].head(count))

    return list(itertools.islice(heapq.merge(*map(listed, hits)), count))


def examples(hits: dict[str, Hits]) -> dict[str, Finding]:
    """The first finding of each code."""
    return {code: first_findings({code: found}, 1)[0] for code, found in hits.items()}


@dataclass(frozen=True)
class Comparison:
    before: AuditedVersion
    after: AuditedVersion
    in_after: Ints
    """For each sample of `before`, its ordinal in `after`. It is negative if the sample is not there."""
    in_before: Ints
    """The same for each sample of `after`."""
    new: dict[str, Hits]
    resolved: dict[str, Hits]

    @cached_property
    def added(self) -> Ints:
        """The ordinals of the samples that only `after` has."""
        return np.flatnonzero(self.in_before < 0)

    @property
    def ids_generated(self) -> bool:
        return any(side.audit.summary.counts["ids", "generated"] for side in (self.before, self.after))

    def to_report(self) -> dict[str, Any]:
        changes = self._changes()
        # Samples that differ are listed in preference to stable ones.
        listed = np.sort(np.argsort(changes == STABLE, kind="stable")[:MAX_SAMPLES])
        counts = dict(zip(CHANGES, np.bincount(changes, minlength=len(CHANGES)).tolist(), strict=True))
        options = self.after.audit.plan.options
        is_worse = not self.new.keys() <= set(options.accept)
        report = {
            "schema_version": SCHEMA,
            "contract": self.after.audit.plan.contract,
            "allowed_roles": list(self.after.audit.plan.roles),
            "status": "fail" if is_worse else "review" if counts["removed"] else "pass",
            "accepted": sorted(set(options.accept)),
            "before_status": self.before.status,
            "after_status": self.after.status,
            "ids_generated": self.ids_generated,
            "before_supervised": int(self.before.labels.sum()),
            "after_supervised": int(self.after.labels.sum()),
            "sample_counts": counts,
            "samples": [self._sample(index, CHANGES[changes[index]]) for index in listed.tolist()],
            "samples_truncated": len(changes) > len(listed),
            "new_examples": {
                code: describe(self.after.audit, first) for code, first in examples(self.new).items()
            },
            "checks_not_run": list(not_run(self.after.audit.overview)),
            "not_run_because": not_run_because(self.after.audit),
        }
        for kind, side, hits in (("new", self.after, self.new), ("resolved", self.before, self.resolved)):
            findings = first_findings(hits, options.max_findings)
            total = sum(found.total for found in hits.values())
            report |= {
                f"{kind}_findings": [describe(side.audit, finding) for finding in findings],
                f"{kind}_findings_total": total,
                f"{kind}_findings_truncated": total > len(findings),
                f"{kind}_finding_counts": {
                    code: {"findings": found.total, "samples": int((found.rows[found.firsts] >= 0).sum())}
                    for code, found in hits.items()
                },
            }
        return report

    def changed_columns(self) -> dict[str, Bools]:
        """For each column of either side, the samples of `before` whose partner has another value or none."""
        paired = self.in_after >= 0
        partners = self.in_after[paired]
        changed = {}
        for name in sorted(self.before.columns | self.after.columns):
            changed[name] = np.zeros(len(paired), bool)
            changed[name][paired] = self.before.digests(name)[paired] != self.after.digests(name)[partners]
        return changed

    def differing(self) -> list[tuple[int, int]]:
        """The first samples that differ, as ordinals before and after. An absent one is negative."""
        differs = self._changes() != STABLE
        for changed in self.changed_columns().values():
            differs[: len(changed)] |= changed
        before = np.append(np.arange(len(self.in_after)), np.full(len(self.added), _ABSENT))
        after = np.append(self.in_after, self.added)
        listed = np.flatnonzero(differs)[:MAX_SAMPLES]
        return list(zip(before[listed].tolist(), after[listed].tolist(), strict=True))

    def _changes(self) -> Ints:
        """For each sample of `before`, and then each added one."""
        changes = np.full(len(self.in_after), REMOVED)
        kept = self.in_after >= 0
        partners = self.in_after[kept]
        same = (self.before.lengths[kept] == self.after.lengths[partners]) & (
            self.before.labels[kept] == self.after.labels[partners]
        )
        changes[kept] = np.where(same, STABLE, CHANGED)
        return np.append(changes, np.full(len(self.added), ADDED))

    def _sample(self, index: int, change: str) -> dict[str, Any]:
        is_added = change == "added"
        partner = int(self.added[index - len(self.in_after)] if is_added else self.in_after[index])
        before = 0 if is_added else int(self.before.labels[index])
        after = 0 if partner < 0 else int(self.after.labels[partner])
        return {
            "sample_id": self.after.audit.name(partner) if is_added else self.before.audit.name(index),
            "change": change,
            "before_supervised": before,
            "after_supervised": after,
            "supervised_delta": after - before,
        }


def run_comparison(
    sources: dict[str, Any], options: Options, executor: Executor, keep: Keep = "findings"
) -> Comparison:
    """`sources` has the earlier dataset and then the later, each under what messages call it."""
    vocabulary = load_vocabulary(options)
    if isinstance(options.overlap, Iterator):  # Both audits read it.
        options = msgspec.structs.replace(options, overlap=list(options.overlap))
    before, after = (
        AuditedVersion(label, run_audit(source, options, vocabulary, executor, keep))
        for label, source in sources.items()
    )
    for field, earlier, later in (
        ("contract", before.audit.plan.contract, after.audit.plan.contract),
        ("allowed_roles", before.audit.plan.roles, after.audit.plan.roles),
    ):
        if earlier != later:
            cause = f"{field} is {earlier!r:.200}, then {later!r:.200}"
            raise Failure("invalid_input", f"the datasets cannot be compared: {cause}")
    ordinals = {name: ordinal for ordinal, name in enumerate(after.audit.index.names())}
    in_after = np.array([ordinals.get(name, _ABSENT) for name in before.audit.index.names()], np.int64)
    in_before = np.full(len(ordinals), _ABSENT)
    in_before[in_after[in_after >= 0]] = np.flatnonzero(in_after >= 0)
    new, resolved = after.findings_not_in(before, in_after), before.findings_not_in(after, in_before)
    return Comparison(before, after, in_after, in_before, new, resolved)
