"""What a plugin imports."""

from json_regress.config.modes import register_mode, unregister_mode
from json_regress.config.rules import Bound, ExactTolerance, Rules, Strict, Tolerance
from json_regress.errors import Failure
from json_regress.executor import Executor
from json_regress.inputs import JSON_LINES, Source
from json_regress.plugins.hooks import Calibration, Claim, Command, Stored, Summary
from json_regress.plugins.manager import Plugin, PluginGroup, hookimpl, hookspec
from json_regress.reporting.findings import Findings, listed_findings
from json_regress.reporting.report import Report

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
    "Plugin",
    "PluginGroup",
    "Report",
    "Rules",
    "Source",
    "Stored",
    "Strict",
    "Summary",
    "Tolerance",
    "hookimpl",
    "hookspec",
    "listed_findings",
    "register_mode",
    "unregister_mode",
]
