"""Running a mode on one pair of inputs."""

from typing import Any

import msgspec

from json_regress.config.rules import Rules
from json_regress.executor import Executor
from json_regress.inputs import Source, unchanged
from json_regress.plugins.manager import Plugin
from json_regress.reporting.findings import Findings, to_plain

Result = tuple[Findings, dict[str, Any]]
"""The findings and the statistics."""


def compare_pair(
    plugin: Plugin, expected: Source, actual: Source, rules: Rules, executor: Executor
) -> Result:
    findings = Findings(rules.max_findings)
    with unchanged(expected, actual):
        statistics = plugin.call(
            "compare",
            (dict, msgspec.Struct),
            expected=expected,
            actual=actual,
            rules=rules,
            findings=findings,
            executor=executor,
        )
    with plugin.guard():
        return findings, to_plain(statistics or {})
