"""One comparison, from two sources and the caller's rules to a report."""

import itertools
from typing import Any

from json_regress.config.checks import check_rules, mode_named, read_rules
from json_regress.config.modes import load_mode, pick_mode
from json_regress.config.rules import MAX_FINDINGS, Rules
from json_regress.engine.listing import list_folder, takes
from json_regress.engine.pair import Result as Found
from json_regress.engine.pair import compare_pair
from json_regress.errors import Failure, as_failure
from json_regress.executor import Executor
from json_regress.inputs import Source, fingerprint
from json_regress.plugins.manager import Plugin
from json_regress.reporting.findings import Findings
from json_regress.reporting.result import Result


class Setup:
    """The rules in effect and their mode, filled in as far as they turn out to be valid."""

    def __init__(self, source: Source | None = None, overrides: dict[str, Any] | None = None) -> None:
        self.source = source
        self.overrides = overrides or {}
        self.given: dict[str, Any] | None = None
        self.plugin: Plugin | None = None
        self.rules: Rules | None = None

    def settle(self, inputs: list[Source]) -> tuple[Plugin, Rules]:
        """Check the rules in full. The inputs are looked at only when no rules name a mode."""
        if self.source is not None:
            fingerprint(self.source)
            self.given = read_rules(self.source) | self.overrides
        else:
            mode = self.overrides["mode"] if "mode" in self.overrides else self._pick_mode(inputs)
            self.given = {"schema_version": 1, "mode": mode} | self.overrides
        self.plugin = load_mode(mode_named(self.given))
        self.rules = check_rules(self.given, self.plugin, self._rules_name())
        return self.plugin, self.rules

    def result(self, findings: Findings, statistics: dict[str, Any] | None = None) -> Result:
        return Result(findings, self.plugin.name if self.plugin else "unknown", self.given, statistics or {})

    def failed(self, failure: Failure) -> Result:
        findings = Findings(self.rules.max_findings if self.rules else MAX_FINDINGS)
        findings.add_failure(failure)
        return self.result(findings)

    def _rules_name(self) -> str:
        if self.source is not None:
            return self.source.name
        return "rules" if "mode" in self.overrides else "rules (without `mode`, the inputs pick one)"

    def _pick_mode(self, inputs: list[Source]) -> str:
        candidates = list(inputs)
        for source in inputs:
            fingerprint(source)
            if source.is_folder:
                globs = self.overrides.get("ignore_files")
                ignore = [str(glob) for glob in globs] if isinstance(globs, list) else []
                files = list_folder(source, ignore).files.values()
                candidates += [file for file in files if file.path and file.path.is_file()]
        return pick_mode(
            list(itertools.zip_longest(candidates, inputs[::-1])), frozenset(self.overrides)
        ).mode


class Comparison:
    """Runs when it is made, and keeps what bundles and pages need. Every fault ends in `report`."""

    def __init__(self, expected: Source, actual: Source, setup: Setup, executor: Executor) -> None:
        self.expected = expected
        self.actual = actual
        self.setup = setup
        self.by_file = False
        try:
            plugin, rules = setup.settle([expected, actual])
            findings, statistics = self._compare(plugin, rules, executor)
            # A value that cannot be written as JSON is the plugin's fault.
            with plugin.guard():
                self.result = setup.result(findings, statistics)
                self.report = self.result.to_report()
        except Exception as error:
            self.result = setup.failed(as_failure(error))
            self.report = self.result.to_report()

    def _compare(self, plugin: Plugin, rules: Rules, executor: Executor) -> Found:
        sides = (self.expected, self.actual)
        folders = [side for side in sides if side.is_folder and not takes(plugin, rules, side)]
        if not folders:
            return compare_pair(plugin, *sides, rules, executor)
        for side in sides:
            fingerprint(side)
            if not side.is_folder:
                raise Failure("usage_error", f"{folders[0].name} is a directory, but {side.name} is not")
        from json_regress.engine.directories import compare_directories

        self.by_file = True
        return compare_directories(plugin, *sides, rules, executor)
