"""Getting a report to standard output and to the files that were asked for, so that they all agree."""

import contextlib
import shlex
from collections.abc import Iterator
from pathlib import Path

from json_regress.config.rules import MAX_FINDINGS
from json_regress.engine.comparison import Comparison
from json_regress.errors import Failure, as_failure
from json_regress.outputs import Chunks, check_new, write_new
from json_regress.reporting.findings import Findings
from json_regress.reporting.report import Report
from json_regress.reporting.result import Result
from json_regress.reporting.summary import summarise
from json_regress.terminal import emit, paint, printable, use_colour


class Delivery:
    def __init__(
        self,
        title: str,
        format: str,
        report: str | None,
        html: str | None,
        junit: str | None = None,
        repro: str | None = None,
    ) -> None:
        check_new(report, html, junit, repro)
        self._title = title
        self._as_json = format == "json"
        self._report_path, self._html, self._junit, self._repro = report, html, junit, repro
        self._colour = use_colour()
        self._report: Report | None = None
        self._result = Result(Findings(MAX_FINDINGS))
        self._text = ""
        self._written: dict[str | Path, Chunks] = {}

    def write(self, result: Result, comparison: Comparison | None = None) -> None:
        """Write all the files, or none. `comparison` supplies the bundle's inputs and the page's charts."""
        self._result = result
        self._report = report = result.to_report()
        self._text = report.to_json() if self._as_json else "\n".join(summarise(report, self._colour)) + "\n"
        files: dict[str | Path, Chunks] = {}
        if self._repro and comparison:
            from json_regress.replay.pack import can_bundle, pack

            if can_bundle(comparison):
                files[self._repro] = pack(comparison)
        if self._html:
            from json_regress.page.comparison import comparison_page

            files[self._html] = [comparison_page(report, self._title, comparison).encode()]
        if self._junit:
            from json_regress.reporting.junit import render_junit

            files[self._junit] = [render_junit(report, self._title, summarise(report))]
        if self._report_path:
            files[self._report_path] = [report.to_json().encode()]
        write_new(files)
        self._written = files

    @contextlib.contextmanager
    def reporting_failures(self) -> Iterator[None]:
        """Make a failure in the block the result, beside any findings so far, and try the files again."""
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            result = self._result.with_failure(as_failure(error))
            try:
                self.write(result)
            except Exception:
                # What failed once may well fail again. Standard output names the first cause regardless.
                self._html = self._junit = None
                with contextlib.suppress(Failure):
                    self.write(result)

    def print(self, suggest_repro: bool = False) -> int:
        assert self._report is not None
        hints = [] if self._as_json else self._next_steps(suggest_repro and self._report.status == "mismatch")
        styles = ("dim",) if self._colour else ()
        emit(self._text + "".join(paint(printable(hint), *styles) + "\n" for hint in hints))
        return self._report.exit_code

    def _next_steps(self, suggest_repro: bool) -> list[str]:
        steps = []
        if self._html in self._written:
            steps.append(f"see it: open {shlex.quote(self._html)}")
        if self._repro in self._written:
            steps.append(f"replay it: json-regress replay {shlex.quote(self._repro)}")
        elif suggest_repro:
            steps.append("keep this failure: add --repro failure.json")
        return steps
