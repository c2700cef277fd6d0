"""What a plugin imports."""

from json_regress.config.rules import Bound, ExactTolerance, Rules, Strict, Tolerance
from json_regress.errors import Failure
from json_regress.executor import Executor
from json_regress.plugins.hooks import Calibration, Claim, Command, Stored, Summary, hookimpl
from json_regress.reporting.findings import Findings, listed_findings
from json_regress.reporting.report import Report
from json_regress.source import JSON_LINES, Source

__all__ = [
    "JSON_LINES",
    "Bound",
    "Calibration",
    "Claim",
    "Command",
    "ExactTolerance",
    "Executor",
    "Failure",
    "Findings",
    "Report",
    "Rules",
    "Source",
    "Stored",
    "Strict",
    "Summary",
    "Tolerance",
    "hookimpl",
    "listed_findings",
]
