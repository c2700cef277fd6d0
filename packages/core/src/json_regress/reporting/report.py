"""The report that every comparison and every audit returns."""

import functools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from json_regress import canonical
from json_regress.errors import Failure
from json_regress.jsontext import parse_number


class Report(Mapping[str, Any]):
    """A read-only mapping of a report's fields. It is true only for a match or a pass.

        report = compare({"n": 1}, {"n": 2})
        assert not report
        assert (report.status, report.exit_code, report["findings_total"]) == ("mismatch", 1, 1)
        print(report.summary())

    Args:
        fields: JSON values, with a `status` among them.
        exit_code: What the command exits with.
        summary: Gives the text for people, in colour if it is passed True. It must pickle.
        document: What `to_json` writes, if that is an envelope around the fields.
    """

    def __init__(
        self,
        fields: Mapping[str, Any],
        exit_code: int,
        summary: Callable[[bool], str],
        document: Mapping[str, Any] | None = None,
    ) -> None:
        self._fields = fields
        self._exit_code = exit_code
        self._summary = summary
        self._document = document

    @property
    def status(self) -> str:
        """`match`, `mismatch` or `error` for a comparison; `pass`, `fail` or `review` for an audit."""
        return str(self._fields["status"])

    @property
    def exit_code(self) -> int:
        """What the command would exit with."""
        return self._exit_code

    @property
    def mode(self) -> str | None:
        """The mode of a comparison, or None for an audit."""
        return self._fields.get("mode")

    def summary(self, colour: bool = False) -> str:
        """The text that the command prints by default, with terminal colours if `colour` is true."""
        return self._summary(colour)

    def to_markdown(self, title: str = "") -> str:
        """The summary for a pull-request comment, as `--format markdown` prints it, under this `title`."""
        from json_regress.reporting.markdown import render_markdown

        return render_markdown(self.status, title, self.summary())

    def to_json(self) -> str:
        """The exact text that the command prints with `--format json`."""
        return self._fields_text if self._document is None else canonical.dumps(self._document)

    def to_dict(self) -> dict[str, Any]:
        """A copy of the fields as `json.loads` gives them, so with long decimals rounded to floats."""
        parsed: dict[str, Any] = json.loads(self._fields_text)
        return parsed

    def to_exact_dict(self) -> dict[str, Any]:
        """Like `to_dict`, but with a `Decimal` for each number that a float would round."""
        parsed: dict[str, Any] = json.loads(self._fields_text, parse_float=parse_number)
        return parsed

    @functools.cached_property
    def _fields_text(self) -> str:
        return canonical.dumps(self._fields)

    def __getitem__(self, field: str) -> Any:
        return self._fields[field]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __bool__(self) -> bool:
        return self.status in ("match", "pass")

    def __repr__(self) -> str:
        # A notebook, and a failed `assert report` in pytest, show this.
        try:
            return self.summary().rstrip("\n")
        except Failure as failure:
            return f"<Report {self.status}, with no summary: {failure.message}>"
