"""One whole comparison, from two sources and the user's rules to a report."""

import os

import msgspec

from json_regress.config.plan import Plan, Resolution
from json_regress.config.resolve import Resolver
from json_regress.config.rules import MAX_FINDINGS
from json_regress.engine.pair import compare_pair
from json_regress.engine.pairing import FilePair, indexes_of_ignored, pair_files
from json_regress.engine.partitions import (
    ignored_partitions,
    with_partitions_hidden,
    without_partition_values,
)
from json_regress.errors import Failure, as_failure
from json_regress.executor import Executor
from json_regress.inputs import Source
from json_regress.plugins.hooks import MODES
from json_regress.plugins.manager import Blame
from json_regress.reporting.findings import Findings, UnusedRule, listed_statistic
from json_regress.reporting.result import Result
from json_regress.reporting.summary import NO_MODE, UNUSED_RULES


class Comparison:
    """Runs when it is made, and keeps what bundles and pages need. Every fault ends in `report`.

        report = Comparison(expected, actual, Resolver(rules_file), Executor(1)).report

    Attributes:
        plan: None if the rules were invalid.
        by_file: Whether the inputs were compared as directories.
        files: If so, their files by name.
        hides_folders: Whether those names differ from the real ones, which spell an ignored value.
    """

    def __init__(self, expected: Source, actual: Source, resolver: Resolver, executor: Executor) -> None:
        self.expected = expected
        self.actual = actual
        self.resolver = resolver
        self.plan: Plan | None = None
        self.by_file = self.hides_folders = False
        self.files: dict[str, FilePair] = {}
        try:
            self.plan = resolver.plan([expected, actual])
            self.result = self._compare(self.plan, executor)
            if self.result.doubt and self.result.status == "match":
                raise self.result.doubt
            self.report = self._noting_project().to_report()
            # Hardly anyone reads the report of an assert that passed, and its text takes long to write.
            if not (expected.in_memory and self.report and MODES.is_built_in(self.result.mode)):
                # A value that cannot be written as JSON is the mode's fault, which can still be reported.
                with Blame(self.result.mode):
                    self.report.to_json()
        except Exception as error:
            failure = self._naming_missing_baseline(as_failure(error))
            if self.plan and self.plan.ignores_values:
                failure = without_partition_values(failure, expected, actual)
            self.result = self.failed(failure)
            self.report = self._noting_project().to_report()

    def resolution_of(self, expected: Source | None, actual: Source | None) -> Resolution | None:
        """The mode and rules of the two inputs, or of one file of theirs if they are directories."""
        if self.plan is None:
            return None
        return self.plan.for_files(expected, actual) if self.by_file else self.plan.of_inputs

    def sides_of(self, name: str) -> tuple[Source, Source]:
        """The two files that a report on directories knows by this name. Both must exist."""
        expected, actual = self.files[name].sides
        return expected, actual

    def failed(self, failure: Failure) -> Result:
        """A result that holds only this failure, with as much of the mode and rules as was valid."""
        findings = Findings(self.plan.max_findings if self.plan else MAX_FINDINGS)
        findings.add_failure(failure)
        return Result(findings, self.resolver.mode_name or NO_MODE, self.resolver.given)

    def _naming_missing_baseline(self, failure: Failure) -> Failure:
        """The first run of a new gate has no EXPECTED yet, which deserves better words than the system's."""
        is_about_expected = failure.code == "io_error" and failure.location.get("side") == "expected"
        if not is_about_expected or self.expected.path is None or os.path.lexists(self.expected.path):
            return failure
        message = (
            f"{failure.message}. There is no baseline: to start one, copy an output that you trust there"
        )
        return Failure(failure.code, message, failure.location, failure.details)

    def _noting_project(self) -> Result:
        if project := self.resolver.project:
            self.result = msgspec.structs.replace(self.result, project_file=project.name)
        return self.result

    def _compare(self, plan: Plan, executor: Executor) -> Result:
        expected, actual = self.expected, self.actual
        resolution = plan.for_inputs(expected, actual)
        if resolution is not None:
            try:
                result = compare_pair(expected, actual, resolution, executor, plan.max_findings)
            except Failure as failure:
                from json_regress.engine.other_files import naming_format

                raise naming_format(failure, expected, actual) from failure
            if plan.dropped:
                hint = f"mode '{result.mode}' has no such rule"
                notices = listed_statistic(result.statistics, UNUSED_RULES, UnusedRule)
                dropped = [{"rule": rule, "entry": entry, "hint": hint} for rule, entry in plan.dropped]
                result.statistics[UNUSED_RULES] = notices + dropped
            return result
        from json_regress.engine.directories import compare_directories

        self.by_file = True
        pairs, ignored = pair_files(expected, actual, plan)
        if indexes := indexes_of_ignored(pairs, plan):
            self.plan = plan = self.resolver.also_ignoring(indexes)
            pairs, ignored = pair_files(expected, actual, plan)
        if keys := ignored_partitions((side for pair in pairs for side in pair.sides), plan):
            pairs, self.hides_folders = with_partitions_hidden(pairs, keys), True
        self.files = {pair.name: pair for pair in pairs}
        return compare_directories(pairs, ignored, plan, executor)
