"""What a comparison has found, and how the parts of a streamed one add up."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from json_regress.plugin import Failure, FindingGroup, Findings, examples_for_each
from json_regress_json.compare.batch import ACTUAL, EXPECTED
from json_regress_json.compare.findings import Finding, Statistics
from json_regress_json.compare.leaves import Leaves
from json_regress_json.compare.statistics import Groups
from json_regress_json.compare.tally import GroupKey, Tally, report_order, side_of
from json_regress_json.compare.unused import unused_rules, watched_paths
from json_regress_json.rules import JsonRules

_GROUPS_WITH_EXAMPLES = 200


class Outcome(NamedTuple):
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


def outcome_of(tally: Tally, leaves: Leaves, lines: "LineNumbers", unused: set[str]) -> Outcome:
    examples = {key: lines.added_to(first) for key, first in tally.examples(leaves).items()}
    return Outcome(lines.added_to(tally.first_findings(leaves)), tally.groups, unused, examples)


def _order(finding: Finding) -> tuple[bytes, str]:
    return report_order(finding.location.path, finding.code)


def merged(outcomes: Iterable[Outcome], rules: JsonRules, room: int) -> Outcome:
    """The outcome of all these parts together, with the first `room` findings."""
    first_findings: list[Finding] = []
    examples: dict[GroupKey, list[Finding]] = {}
    groups = Groups()
    unused = watched_paths(rules)
    for outcome in outcomes:
        first_findings += outcome.first_findings
        first_findings.sort(key=_order)
        del first_findings[room:]
        groups.merge(outcome.groups)
        count = examples_for_each(len(groups), rules.max_findings)
        for key in filter(groups.__contains__, outcome.examples):
            examples[key] = sorted(examples.get(key, []) + outcome.examples[key], key=_order)[:count]
        unused &= outcome.unused_paths
    return Outcome(first_findings, groups, unused, examples)


class LineNumbers(NamedTuple):
    """Where the records of JSON Lines stand in their files."""

    by_side: Sequence[Sequence[int] | None]
    """For each side that is JSON Lines, the line of each record."""
    first: int = 0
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
