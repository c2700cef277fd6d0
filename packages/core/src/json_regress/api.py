"""The Python API. A bad input gives a report whose status is `error`, as on the command line."""

import os
from collections.abc import Mapping
from typing import Any

from json_regress.config.checks import read_rules
from json_regress.engine.comparison import Comparison, Setup
from json_regress.errors import Failure
from json_regress.executor import Executor
from json_regress.inputs import Source, open_inputs
from json_regress.reporting.report import Report
from json_regress.reporting.result import failure_report

__all__ = ["RegressionError", "Report", "assert_matches", "compare", "compare_files"]

FilePath = str | os.PathLike[str]
GivenRules = Mapping[str, Any] | FilePath | None


class RegressionError(AssertionError):
    """The values did not match, or could not be compared."""

    def __init__(self, summary: str, report: Report) -> None:
        super().__init__(summary)
        self.summary = summary
        self.report = report

    def __reduce__(self) -> tuple[type, tuple[str, Report]]:
        return type(self), (self.summary, self.report)


def compare(expected: object, actual: object, rules: GivenRules = None, **overrides: Any) -> Report:
    """Compare two values in memory. A `pathlib.Path` on either side stands for that file.

    `rules` is a dict or the path of a rules file. Each keyword sets one top-level rule over them, as
    `--rule` does. Without a mode, the values' types pick one.
    """
    return _run([_source("expected", expected), _source("actual", actual)], rules, overrides)


def compare_files(expected: FilePath, actual: FilePath, rules: GivenRules = None, **overrides: Any) -> Report:
    """Compare two files or two directories, as `json-regress compare` does."""
    try:
        with open_inputs([("expected", os.fspath(expected)), ("actual", os.fspath(actual))]) as sources:
            return _run(sources, rules, overrides)
    except Failure as failure:
        return failure_report(failure)


def assert_matches(expected: object, actual: object, rules: GivenRules = None, **overrides: Any) -> Report:
    """Like `compare`, but raise `RegressionError`, an `AssertionError`, unless the result is a match."""
    __tracebackhide__ = True
    report = compare(expected, actual, rules, **overrides)
    if not report:
        raise RegressionError(report.summary().rstrip("\n"), report)
    return report


def setup_from(rules: GivenRules, overrides: Mapping[str, Any]) -> Setup:
    source = None
    if isinstance(rules, str | os.PathLike):
        source = Source.from_path("rules", os.fspath(rules))
    elif rules is not None:
        source = Source("rules", "rules", None, rules)
    return Setup(source, read_rules(Source("rules", "rules", None, overrides)) if overrides else {})


def _source(side: str, value: object) -> Source:
    if isinstance(value, os.PathLike):
        return Source.from_path(side, os.fspath(value))
    return Source.from_value(side, value)


def _run(sources: list[Source], rules: GivenRules, overrides: Mapping[str, Any]) -> Report:
    try:
        setup = setup_from(rules, overrides)
    except Failure as failure:
        return failure_report(failure)
    with Executor() as executor:
        return Comparison(sources[0], sources[1], setup, executor).report
