"""What a comparison found, and the fields of the report that says so."""

import functools
from typing import Any, Literal

import msgspec

from json_regress import __version__
from json_regress.config.rules import MAX_FINDINGS
from json_regress.errors import Failure
from json_regress.reporting.findings import Findings, to_plain
from json_regress.reporting.report import Report
from json_regress.reporting.summary import NO_MODE, summarise
from json_regress.terminal import printable

Status = Literal["match", "mismatch", "error"]
_EXIT_CODES = {"match": 0, "mismatch": 1, "error": 2}


class Result(msgspec.Struct, frozen=True):
    """The outcome for one pair of inputs, or for two directories. Workers send these back."""

    findings: Findings
    mode: str = NO_MODE
    rules: dict[str, Any] | None = None
    """The rules in effect, as they were written."""
    statistics: dict[str, Any] = {}
    doubt: Failure | None = None
    """Why this must not be reported as a match, if a broken mode might have compared more."""
    project_file: str | None = None
    """The one that applied. Only the summary names it, since a report does not depend on paths."""
    files: "dict[str, Result]" = {}
    """For directories, each file's own result. One file may use up all the findings that the report
    lists, so the summary, the page and JUnit draw on these."""

    @property
    def status(self) -> Status:
        if self.findings.has_error:
            return "error"
        return "mismatch" if self.findings.total else "match"

    @property
    def exit_code(self) -> int:
        return _EXIT_CODES[self.status]

    def with_failure(self, failure: Failure) -> "Result":
        """This result, turned into an error that keeps the findings."""
        findings = Findings(self.findings.max_findings)
        findings.add_failure(failure)
        findings.extend(self.findings)
        return msgspec.structs.replace(self, findings=findings)

    def fields(self) -> dict[str, Any]:
        """The fields of the report."""
        findings, status = self.findings, self.status
        kept = [msgspec.structs.asdict(finding) for finding in findings.kept] if findings.total else []
        return {
            "schema_version": 1,
            "tool_version": __version__,
            "mode": self.mode,
            "status": status,
            "exit_code": _EXIT_CODES[status],
            # Later comparisons may share the rules, so a report gets a copy.
            "rules": to_plain(self.rules),
            "findings_total": findings.total,
            "findings": kept[: findings.max_findings],
            "findings_truncated": findings.total > findings.max_findings,
            "first_difference": kept[0] if kept else None,
            "statistics": self.statistics,
        }

    def differing_files(self) -> dict[str, "Result"]:
        """The files that do not match, those with an error first."""
        differing = [(name, file) for name, file in self.files.items() if file.status != "match"]
        return dict(sorted(differing, key=lambda entry: entry[1].status != "error"))

    def summary(self, colour: bool = False, in_full: bool = False) -> str:
        """The text for people. `in_full` lists every finding that the report has."""
        files = {name: file.fields() for name, file in self.differing_files().items()}
        lines = summarise(self.fields(), files if self.files else None, colour, in_full)
        if self.project_file:
            lines.append(printable(f"  with the rules of {self.project_file}"))
        return "".join(f"{line}\n" for line in lines)

    def to_report(self, in_full: bool = False) -> Report:
        """The report. Its `to_json` raises TypeError if a finding or a statistic has no JSON form."""
        fields = self.fields()
        return Report(fields, fields["exit_code"], functools.partial(self.summary, in_full=in_full))


def failure_report(failure: Failure) -> Report:
    """The report of a run that failed before it had a mode."""
    return Result(Findings(MAX_FINDINGS)).with_failure(failure).to_report()
