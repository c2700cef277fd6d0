"""What a plugin imports. docs/plugins.md shows how the pieces fit."""

import re

from json_regress import __version__
from json_regress.config.modes import register_mode, unregister_mode
from json_regress.config.rules import Bound, ExactTolerance, Rules, Strict, Tolerance
from json_regress.errors import Failure
from json_regress.executor import Executor
from json_regress.inputs import JSON_LINES, Source
from json_regress.plugins.hooks import Calibration, Claim, Command, Stored, Summary
from json_regress.plugins.manager import Plugin, PluginGroup, hookimpl, hookspec
from json_regress.reporting.findings import FindingGroup, Findings, UnusedRule, listed_findings
from json_regress.reporting.report import Report
from json_regress.reporting.shares import (
    Share,
    examples_for_each,
    left_out_lines,
    left_out_note,
    shares,
)

__all__ = [
    "JSON_LINES",
    "Bound",
    "Calibration",
    "Claim",
    "Command",
    "ExactTolerance",
    "Executor",
    "Failure",
    "FindingGroup",
    "Findings",
    "Plugin",
    "PluginGroup",
    "Report",
    "Rules",
    "Share",
    "Source",
    "Stored",
    "Strict",
    "Summary",
    "Tolerance",
    "UnusedRule",
    "examples_for_each",
    "hookimpl",
    "hookspec",
    "left_out_lines",
    "left_out_note",
    "listed_findings",
    "register_mode",
    "require_core",
    "shares",
    "unregister_mode",
]


def require_core(minimum: str) -> None:
    """Refuse to load a plugin under a json-regress older than `minimum`, as in `require_core("0.2")`.

    Call it at the top of the plugin's module. It takes the place of a lower bound in `pyproject.toml`,
    which an installer could satisfy with a stranger's package of the same name.
    """
    if _release(__version__) < _release(minimum):
        raise ImportError(f"it needs json-regress {minimum} or later, but this is {__version__}")


def _release(version: str) -> list[int]:
    """The numbers of a version, such that `0.2` and `0.2.0` are equal."""
    match = re.match(r"\d+(\.\d+)*", version)
    if match is None:
        raise ValueError(f"{version!r} is not a version such as '0.2'")
    numbers = [int(number) for number in match[0].split(".")]
    return numbers + [0] * (3 - len(numbers))
