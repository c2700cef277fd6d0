"""The Python interface."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec

from json_regress import canonical
from json_regress.errors import as_failure
from json_regress.plugin import Executor, Failure
from json_regress_sft.auditing.comparison import Comparison, examples, run_comparison
from json_regress_sft.auditing.engine import Audit, run_audit
from json_regress_sft.auditing.report import EXIT_CODES, build_report
from json_regress_sft.contract import INTERACTIVE_TEXT_UNITS, LIMITS
from json_regress_sft.data import open_text
from json_regress_sft.data.export import as_document
from json_regress_sft.plan import Options, load_vocabulary
from json_regress_sft.render import text


class Report(Mapping[str, Any]):
    """The report of an audit or a comparison. Index it by field; it is true only on a pass."""

    def __init__(self, kind: str, fields: dict[str, Any], lines: Callable[[], Iterator[text.Line]]) -> None:
        self._kind = kind
        self._fields = fields
        self._lines = lines

    @staticmethod
    def of_audit(audit: Audit, with_excerpts: bool = True) -> "Report":
        fields = build_report(audit)
        excerpts = text.excerpts(audit, audit.summary.first_examples) if with_excerpts else {}
        return Report("report", fields, functools.partial(text.audit_lines, fields, excerpts))

    @staticmethod
    def of_comparison(comparison: Comparison, with_excerpts: bool = True) -> "Report":
        fields = comparison.to_report()
        excerpts = text.excerpts(comparison.after.audit, examples(comparison.new)) if with_excerpts else {}
        return Report("comparison", fields, functools.partial(text.comparison_lines, fields, excerpts))

    @property
    def status(self) -> str:
        """`pass`, `fail` or `review`."""
        return str(self._fields["status"])

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.status]

    def to_dict(self) -> dict[str, Any]:
        """The report's fields, without the envelope."""
        return copy.deepcopy(self._fields)

    def to_json(self) -> str:
        """What the command prints with `--format json`."""
        return canonical.dumps({"ok": True, self._kind: self._fields})

    def summary(self, colour: bool = False) -> str:
        """What the command prints by default."""
        return text.render(self._lines(), colour)

    def __getitem__(self, field: str) -> Any:
        return self._fields[field]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __bool__(self) -> bool:
        return self.status == "pass"

    def __repr__(self) -> str:
        return self.summary().rstrip("\n")


@contextlib.contextmanager
def _executor(jobs: int | None, dask: str | None) -> Iterator[Executor]:
    try:
        with Executor(jobs, dask) as executor:
            yield executor
    except OSError as error:
        raise as_failure(error) from error


def audit(source: Any, *, jobs: int | None = None, dask: str | None = None, **options: Any) -> Report:
    """Audit a document, a path or several, rows, an Arrow table or a `datasets.Dataset`.

    The keywords are the command's options. `tokenizer` may also be a transformers tokenizer, and
    `overlap` anything that `source` may be. A bad input or option raises `Failure`.
    """
    chosen = Options(**options)
    with _executor(jobs, dask) as executor:
        return Report.of_audit(run_audit(source, chosen, load_vocabulary(chosen), executor))


def compare(
    before: Any, after: Any, *, jobs: int | None = None, dask: str | None = None, **options: Any
) -> Report:
    """Audit two versions of a dataset as `audit` does, and report the findings that came and went."""
    chosen = Options(**options)
    with _executor(jobs, dask) as executor:
        return Report.of_comparison(run_comparison({"before": before, "after": after}, chosen, executor))


def audit_jsonl(text: str, policy_text: str, limits: str = "interactive") -> dict[str, Any]:
    """Audit an upload of JSON Lines under a JSON array of roles.

    Returns `{"ok": True, "document": ..., "report": ...}`, or `{"ok": False, "error": ...}`.
    """
    try:
        options = Options(roles=_parse_policy(policy_text), limits=limits)
        result = run_audit(open_text(text, LIMITS[limits]), options, load_vocabulary(options), Executor(1))
    except Failure as failure:
        return {"ok": False, "error": failure.message}
    return {"ok": True, "document": as_document(result), "report": build_report(result)}


def _parse_policy(text: str) -> list[str]:
    if len(text) > INTERACTIVE_TEXT_UNITS:
        raise Failure("invalid_input", f"the policy exceeds {INTERACTIVE_TEXT_UNITS:,} characters")
    try:
        return msgspec.json.decode(text, type=list[str])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Failure("invalid_input", f"the policy must be a JSON array of roles: {error}") from None


def input_limit_utf16() -> int:
    """The most text that the interactive limits take, as JavaScript's `length` counts it."""
    return INTERACTIVE_TEXT_UNITS
