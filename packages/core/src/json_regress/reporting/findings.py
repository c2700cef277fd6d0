"""The collector that counts every finding and keeps only the first few."""

from typing import Any

import msgspec

from json_regress.errors import Failure


class Finding(msgspec.Struct, frozen=True):
    code: str
    location: dict[str, Any]
    details: dict[str, Any]


class Findings:
    """Add findings in the order in which the report should list them.

    Locations and details hold JSON values: dicts, lists, tuples, text, bools, None, integers of any
    size, finite floats and `Decimal`.
    """

    def __init__(self, max_findings: int) -> None:
        self.max_findings = max_findings
        self.total = 0
        # One is kept even at a bound of zero, for the report's `first_difference`.
        self._capacity = max(max_findings, 1)
        self._errors: list[Finding] = []
        self._differences: list[Finding] = []

    @property
    def room(self) -> int:
        """How many more findings will be kept. At zero, `count` saves building their details."""
        return self._capacity - len(self._differences)

    @property
    def has_error(self) -> bool:
        return bool(self._errors)

    @property
    def kept(self) -> list[Finding]:
        """Errors come first, so that no bound hides why a run gave no verdict."""
        return [*self._errors, *self._differences][: self._capacity]

    def add(self, code: str, location: dict[str, Any], details: dict[str, Any]) -> None:
        """Record a difference, which makes the result a mismatch."""
        self._keep(self._differences, Finding(code, location, details))

    def count(self, more: int = 1) -> None:
        """Count differences for which there is no `room`."""
        if more < 0 or (more and self.room):
            raise ValueError("only findings past the bound may be counted without being added")
        self.total += more

    def add_error(self, code: str, location: dict[str, Any], details: dict[str, Any]) -> None:
        """Record a reason why the inputs are not comparable, which makes the result an error."""
        self._keep(self._errors, Finding(code, location, details))

    def add_failure(self, failure: Failure) -> None:
        self.add_error(failure.code, failure.location, {**failure.details, "message": failure.message})

    def extend(self, other: "Findings", **location: Any) -> None:
        """Append the findings of a part that was compared under the same bound, adding to each location."""
        total = self.total + other.total
        for ours, theirs in ((self._errors, other._errors), (self._differences, other._differences)):
            for finding in theirs:
                self._keep(ours, Finding(finding.code, {**finding.location, **location}, finding.details))
        self.total = total

    def _keep(self, kept: list[Finding], finding: Finding) -> None:
        self.total += 1
        if len(kept) < self._capacity:
            kept.append(finding)
