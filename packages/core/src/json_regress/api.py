"""The Python API. A bad input gives a report whose status is `error`, as on the command line."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from json_regress.config import reuse
from json_regress.config.checks import read_rules
from json_regress.config.project import Project, find_project, read_project
from json_regress.config.resolve import Resolver
from json_regress.config.rules import Rules
from json_regress.engine.comparison import Comparison
from json_regress.errors import Failure
from json_regress.executor import Executor
from json_regress.inputs import Source, is_url, open_inputs, shown_name
from json_regress.reporting.report import Report
from json_regress.reporting.result import failure_report

__all__ = [
    "GivenRules",
    "RegressionError",
    "Report",
    "assert_matches",
    "check_rules",
    "compare",
    "compare_files",
    "failure_report",
]

FilePath = str | os.PathLike[str]
GivenRules = Mapping[str, Any] | FilePath | None


class RegressionError(AssertionError):
    """The values did not match, or could not be compared. It has the text `summary`, and the `report`."""

    def __init__(self, summary: str, report: Report) -> None:
        super().__init__(summary)
        self.summary = summary
        self.report = report

    def __reduce__(self) -> tuple[type, tuple[str, Report]]:
        return type(self), (self.summary, self.report)


def compare(
    expected: object,
    actual: object,
    rules: GivenRules = None,
    *,
    jobs: int | None = None,
    project_file: FilePath | bool = False,
    **overrides: Any,
) -> Report:
    """Compare two values in memory.

    Args:
        expected: The baseline. A `pathlib.Path`, on either side, stands for that file.
        actual: The candidate.
        rules: A dict, or the path of a rules file. Without a mode, the values pick one.
        jobs: How many cores to use. By default large inputs get up to eight.
        project_file: True to apply the rules of the nearest `pyproject.toml`, or the path of one.
        overrides: Each sets one top-level rule over `rules`, as `--rule` does.

    Returns:
        The report, which is true only for a match. Nothing is raised for a bad input or rule.

    >>> report = compare({"n": 1, "at": "09:00"}, {"n": 2, "at": "09:05"}, ignore_paths=["/at"])
    >>> report.status, report["first_difference"]["location"]
    ('mismatch', {'path': '/n'})
    """
    return _run(
        _source("expected", expected), _source("actual", actual), rules, overrides, jobs, project_file
    )


def compare_files(
    expected: FilePath,
    actual: FilePath,
    rules: GivenRules = None,
    *,
    jobs: int | None = None,
    project_file: FilePath | bool = False,
    **overrides: Any,
) -> Report:
    """Compare two files or two directories, as `json-regress compare` does.

    `expected` and `actual` are paths or URLs. The other arguments, and the result, are as for `compare`.

        report = compare_files("golden/", "outputs/", ignore_files=["*.log"], jobs=4)
    """
    try:
        with open_inputs([("expected", os.fspath(expected)), ("actual", os.fspath(actual))]) as sources:
            return _run(sources[0], sources[1], rules, overrides, jobs, project_file)
    except Failure as failure:
        return failure_report(failure)


def assert_matches(
    expected: object,
    actual: object,
    rules: GivenRules = None,
    *,
    jobs: int | None = None,
    project_file: FilePath | bool = False,
    **overrides: Any,
) -> Report:
    """Like `compare`, but raise `RegressionError`, an `AssertionError`, unless the result is a match.

    >>> assert_matches({"n": 1}, {"n": 1.0}).status
    'match'
    """
    __tracebackhide__ = True
    report = _run(
        _source("expected", expected), _source("actual", actual), rules, overrides, jobs, project_file
    )
    if not report:
        raise RegressionError(report.summary().rstrip("\n"), report)
    return report


def check_rules(rules: GivenRules, **overrides: Any) -> Rules:
    """The rules of a call as the struct of the mode that they name, for a function that wraps `compare`.

    The arguments are those of `compare`. Bad rules raise `Failure`, which `failure_report` makes a report.

    Example:
        check_rules("rules.json", mode="tensor", absolute=1e-5).absolute
    """
    return resolver_from(rules, overrides).plan([]).whole.rules


def resolver_from(
    rules: GivenRules, overrides: Mapping[str, Any], project: Project | None = None, label: str = ""
) -> Resolver:
    """The resolver for the `rules` and keywords of a call in Python."""
    source = None
    if isinstance(rules, str | os.PathLike):
        if is_url(path := os.fspath(rules)):
            raise Failure("usage_error", f"{shown_name(path)}: in Python, rules cannot be a URL")
        source = Source.from_path("rules", path)
    elif rules is not None:
        source = Source("rules", "rules", None, rules)
    fields = read_rules(Source("rules", "rules", None, overrides)) if overrides else {}
    return Resolver(source, fields, project, label=label)


def _project(project_file: FilePath | bool) -> Project | None:
    if isinstance(project_file, bool):
        return find_project(Path.cwd()) if project_file else None
    return read_project(Path(project_file))


def _source(side: str, value: object) -> Source:
    if isinstance(value, os.PathLike):
        return Source.from_path(side, os.fspath(value))
    return Source.from_value(side, value)


def _run(
    expected: Source,
    actual: Source,
    rules: GivenRules,
    overrides: Mapping[str, Any],
    jobs: int | None,
    project_file: FilePath | bool,
) -> Report:
    try:
        key = reuse.key_of(expected, actual, rules, overrides) if project_file is False else None
        kept = reuse.recall(key)
        resolver = kept or resolver_from(rules, overrides, _project(project_file))
        with Executor(jobs) as executor:
            comparison = Comparison(expected, actual, resolver, executor)
    except Failure as failure:
        return failure_report(failure)
    if not kept and comparison.result.status != "error":
        reuse.keep(key, resolver)
    return comparison.report
