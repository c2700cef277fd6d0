"""The report: one envelope for every match, mismatch and error."""

import json
from typing import Any, Literal

from json_regress import __version__, canonical
from json_regress.config.rules import MAX_FINDINGS
from json_regress.errors import Failure
from json_regress.jsontext import parse_number
from json_regress.reporting.findings import Findings

Status = Literal["match", "mismatch", "error"]
_EXIT_CODES = {"match": 0, "mismatch": 1, "error": 2}


class Report:
    """The result of a comparison. It is true only for a match, so `assert compare(a, b)` is sound."""

    def __init__(
        self,
        findings: Findings,
        mode: str = "unknown",
        rules: dict[str, Any] | None = None,
        statistics: dict[str, Any] | None = None,
    ) -> None:
        self.status: Status = "error" if findings.has_error else "mismatch" if findings.total else "match"
        self.exit_code = _EXIT_CODES[self.status]
        self.mode = mode
        self._findings = findings
        kept = [{"code": f.code, "location": f.location, "details": f.details} for f in findings.kept]
        self.fields: dict[str, Any] = {
            "schema_version": 1,
            "tool_version": __version__,
            "mode": mode,
            "status": self.status,
            "exit_code": self.exit_code,
            "rules": rules,
            "findings_total": findings.total,
            "findings": kept[: findings.max_findings],
            "findings_truncated": findings.total > findings.max_findings,
            "first_difference": kept[0] if kept else None,
            "statistics": statistics or {},
        }
        self._text = canonical.dumps(self.fields)

    @classmethod
    def of_failure(cls, failure: Failure) -> "Report":
        return cls(Findings(MAX_FINDINGS)).with_failure(failure)

    def with_failure(self, failure: Failure) -> "Report":
        """This report, turned into an error by something that went wrong after the comparison."""
        findings = Findings(self._findings.max_findings)
        findings.add_failure(failure)
        findings.extend(self._findings)
        return Report(findings, self.mode, self.fields["rules"], self.fields["statistics"])

    def to_json(self) -> str:
        """The exact text that `--format json` prints."""
        return self._text

    def to_dict(self) -> dict[str, Any]:
        """What `json.loads` makes of that text."""
        parsed: dict[str, Any] = json.loads(self._text)
        return parsed

    def to_exact_dict(self) -> dict[str, Any]:
        """The same, with a `Decimal` for each number that a float would round."""
        parsed: dict[str, Any] = json.loads(self._text, parse_float=parse_number)
        return parsed

    def __bool__(self) -> bool:
        return self.status == "match"

    def __repr__(self) -> str:
        return f"<Report {self.status}, mode {self.mode}, {self._findings.total} findings>"


def listed_findings(report: dict[str, Any]) -> list[dict[str, Any]]:
    """The findings that can be shown. Even at `max_findings: 0` there is the first."""
    return list(report["findings"] or filter(None, [report["first_difference"]]))
