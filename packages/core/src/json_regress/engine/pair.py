"""Comparing one pair of inputs by their mode."""

from typing import Any

import msgspec

from json_regress.config.plan import Resolution
from json_regress.executor import Executor
from json_regress.inputs import Source, unchanged
from json_regress.reporting.findings import Findings, to_plain
from json_regress.reporting.result import Result


def compare_pair(
    expected: Source, actual: Source, resolution: Resolution, executor: Executor, max_findings: int
) -> Result:
    """Run the resolution's mode on two files or values. Raises `Failure` if it gives no verdict."""
    mode = resolution.mode
    findings = Findings(max_findings)

    def run() -> Any:
        return mode.call(
            "compare",
            (dict, msgspec.Struct),
            expected=expected,
            actual=actual,
            rules=resolution.rules,
            findings=findings,
            executor=executor,
        )

    if expected.path is None and actual.path is None:
        statistics = run()
    else:
        parts = [part for side in (expected, actual) for part in resolution.parts_of(side).values()]
        # A part that is missing is for the mode to report, which knows what named it.
        with unchanged(expected, actual, *(part for part in parts if part.path and part.path.is_file())):
            statistics = run()
    if findings.total and (resolution.unapplied or expected.in_memory or actual.in_memory):
        from json_regress.engine.unapplied import refuse_misspelt_header, refuse_unapplied

        for source in (expected, actual):
            refuse_misspelt_header(source, resolution)
            refuse_unapplied(source, resolution)
    with mode.guard():
        return Result(findings, mode.name, resolution.given, to_plain(statistics or {}), resolution.doubt)
