"""From two sources to the findings and statistics of a report.

Two files of JSON Lines are compared a part at a time, on every core. Anything else is held whole.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import Raw

from json_regress.jsontext import nonfinite
from json_regress.plugin import Executor, Failure, FindingGroup, Findings, Source, examples_for_each
from json_regress.progress import progress
from json_regress_json.compare.batch import ACTUAL, EXPECTED
from json_regress_json.compare.findings import Finding, Statistics
from json_regress_json.compare.inputs import (
    Document,
    compact,
    deep_recursion,
    is_lines,
    locating_faults,
    read_both,
)
from json_regress_json.compare.leaves import NO_LEAVES, Leaves
from json_regress_json.compare.roots import Part, parts, walk_documents, walk_part
from json_regress_json.compare.statistics import Groups, end_alike
from json_regress_json.compare.tally import GroupKey, Tally, report_order, side_of
from json_regress_json.compare.unused import unused_rules, watched_paths
from json_regress_json.redact.shown import Secrets
from json_regress_json.rules import JsonRules
from json_regress_json.rules.scopes import root_scope

_GROUPS_WITH_EXAMPLES = 200


class _Outcome(NamedTuple):
    """Of a whole comparison, or of one part of a stream."""

    first_findings: list[Finding]
    groups: Groups
    unused_paths: set[str]
    examples: dict[GroupKey, list[Finding]]

    def report_to(self, findings: Findings, rules: JsonRules) -> Statistics:
        for finding in self.first_findings:
            findings.add(finding.code, finding.location, finding.details)
        findings.count(self.groups.total - len(self.first_findings))
        statistics = self.groups.statistics()
        if self.unused_paths:
            statistics.unused_rules = unused_rules(rules, self.unused_paths)
        if self.groups.total > len(self.first_findings):
            statistics.finding_groups = list(self._finding_groups(rules.max_findings))
        return statistics

    def _finding_groups(self, max_findings: int) -> Iterator[FindingGroup]:
        listed = {_order(finding) for finding in self.first_findings}
        count = examples_for_each(len(self.groups), max_findings)
        for group in self.groups.largest_first()[:_GROUPS_WITH_EXAMPLES]:
            first = self.examples.get((group.pattern, group.code), [])[:count]
            examples = [finding for finding in first if _order(finding) not in listed]
            yield FindingGroup(group.code, group.pattern, group.count, examples)


def _outcome(tally: Tally, leaves: Leaves, lines: "_LineNumbers", unused: set[str]) -> _Outcome:
    examples = {key: lines.added_to(first) for key, first in tally.examples(leaves).items()}
    return _Outcome(lines.added_to(tally.first_findings(leaves)), tally.groups, unused, examples)


def _order(finding: Finding) -> tuple[bytes, str]:
    return report_order(finding.location.path, finding.code)


def compare(
    expected: Source, actual: Source, rules: JsonRules, findings: Findings, executor: Executor
) -> Statistics:
    """Add what differs under the rules to `findings`, and return the statistics."""
    sources = expected, actual
    scope = root_scope(rules)
    # A rule on the root needs all the records at once.
    root_is_plain = not (scope.arrays or scope.matchers or scope.ignored)
    with locating_faults(sources, rules), deep_recursion():
        if root_is_plain and is_lines(expected, actual) and is_lines(actual, expected):
            outcome = _compare_streams(sources, rules, findings.room, executor)
        else:
            outcome = _compare_documents(sources, read_both(sources), rules, findings.room, NO_LEAVES)
    return outcome.report_to(findings, rules)


def compare_texts(
    sources: tuple[Source, Source],
    texts: tuple[bytes, bytes],
    rules: JsonRules,
    findings: Findings,
    leaves: Leaves,
) -> Statistics:
    """As `compare`, for the sources' JSON texts, in which tokens stand for the `leaves`."""
    documents = Document(compact(texts[EXPECTED])), Document(compact(texts[ACTUAL]))
    # Text that was made from a value is valid, so only a file can be at fault.
    files = [source for source in sources if not source.in_memory]
    with locating_faults(files, rules), deep_recursion():
        outcome = _compare_documents(sources, documents, rules, findings.room, leaves)
    return outcome.report_to(findings, rules)


def _compare_documents(
    sources: tuple[Source, Source],
    documents: tuple[Document, Document],
    rules: JsonRules,
    room: int,
    leaves: Leaves,
) -> _Outcome:
    lines = _LineNumbers([document.lines for document in documents], 0)
    tally = Tally(room, Secrets(rules), rules.max_findings)
    with lines.added_to_failures():
        unused = walk_documents(sources, documents, root_scope(rules), tally, leaves, watched_paths(rules))
    return _outcome(tally, leaves, lines, unused)


def _compare_streams(
    sources: tuple[Source, Source], rules: JsonRules, room: int, executor: Executor
) -> _Outcome:
    size = sum(source.size() for source in sources)
    counts = [0, 0]
    last_records = [b"", b""]

    def tracked_parts() -> Iterator[Part]:
        with progress("comparing records", size) as bar:
            for part in parts(sources):
                for side, text in enumerate(part.texts):
                    counts[side] += len(part.lines[side])
                    last_records[side] = text[text.rfind(b"\n") + 1 :] or last_records[side]
                    bar.advance(len(text))
                yield part

    first_findings: list[Finding] = []
    examples: dict[GroupKey, list[Finding]] = {}
    groups = Groups()
    unused = watched_paths(rules)
    task = functools.partial(_compare_part, sources, rules, room)
    for outcome in executor.map(task, tracked_parts(), size):
        first_findings += outcome.first_findings
        first_findings.sort(key=_order)
        del first_findings[room:]
        groups.merge(outcome.groups)
        count = examples_for_each(len(groups), rules.max_findings)
        for key in filter(groups.__contains__, outcome.examples):
            examples[key] = sorted(examples.get(key, []) + outcome.examples[key], key=_order)[:count]
        unused &= outcome.unused_paths
    # No part sees the ends of both files, if their lengths differ.
    expected_end, actual_end = ([Raw(nonfinite.with_stand_ins(record))] for record in last_records)
    if counts[EXPECTED] != counts[ACTUAL] and end_alike(expected_end, actual_end, root_scope(rules)):
        groups.note_moved("$", "shifted")
    return _Outcome(first_findings, groups, unused, examples)


def _compare_part(sources: tuple[Source, Source], rules: JsonRules, room: int, part: Part) -> _Outcome:
    lines = _LineNumbers(part.lines, part.first)
    tally = Tally(room, Secrets(rules), rules.max_findings)
    with deep_recursion(), lines.added_to_failures():
        unused = walk_part(sources, part, root_scope(rules), tally, watched_paths(rules))
        return _outcome(tally, NO_LEAVES, lines, unused)


class _LineNumbers(NamedTuple):
    """Where the records of JSON Lines stand in their files."""

    by_side: Sequence[Sequence[int] | None]
    """For each side that is JSON Lines, the line of each record."""
    first: int
    """The index of the first of these records."""

    def added_to(self, findings: list[Finding]) -> list[Finding]:
        for finding in findings:
            if line := self._line(side_of(finding.code), finding.location.path):
                finding.location.line = line
        return findings

    @contextlib.contextmanager
    def added_to_failures(self) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            side = ACTUAL if failure.location.get("side") == "actual" else EXPECTED
            if line := self._line(side, failure.location.get("path", "")):
                failure.location["line"] = line
            raise

    def _line(self, side: int, path: str) -> int | None:
        lines = self.by_side[side]
        if not lines or not path:
            return None
        return lines[int(path.split("/")[1]) - self.first]
