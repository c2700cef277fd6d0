"""Getting a report to standard output and to the files that were asked for, so that they all agree."""

import contextlib
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec

from json_regress.config.rules import MAX_FINDINGS
from json_regress.engine.comparison import Comparison
from json_regress.errors import Failure, as_failure
from json_regress.outputs import Chunks, check_new, write_new
from json_regress.reporting.findings import Findings
from json_regress.reporting.report import Report
from json_regress.reporting.result import Result
from json_regress.terminal import emit, paint, printable, use_colour, warn

Format = Literal["text", "json", "markdown"]


def render(report: Report, format: Format, colour: bool, title: str = "") -> str:
    """What standard output holds."""
    if format == "json":
        return report.to_json()
    if format == "markdown":
        return report.to_markdown(title)
    return report.summary(colour)


class OutputPaths(msgspec.Struct, frozen=True):
    """The files that the options ask for."""

    report: str | None = None
    html: str | None = None
    junit: str | None = None
    repro: str | None = None


class ReportWriter:
    """Writes the files first and prints last, because a file that cannot be written changes the result.

    writer = ReportWriter("a against b", "text", paths=OutputPaths(html="page.html"))
    with writer.reporting_failures():
        writer.write(comparison.result, comparison)
    exit_code = writer.print()
    """

    def __init__(self, title: str, format: Format, paths: OutputPaths, in_full: bool = False) -> None:
        check_new(paths.report, paths.html, paths.junit, paths.repro)
        self._title = title
        self._format = format
        self._paths = paths
        self._in_full = in_full
        self._colour = use_colour()
        self._result: Result | None = None
        self._text = ""
        self._written: set[str | Path] = set()
        self._why_no_bundle = ""

    def write(self, result: Result, comparison: Comparison | None = None) -> None:
        """Write all the files, or none. `comparison` supplies the bundle's inputs and the page's charts."""
        self._result = result
        report, paths = result.to_report(self._in_full), self._paths
        self._text = render(report, self._format, self._colour, self._title)
        files: dict[str | Path, Chunks] = {}
        if paths.repro and comparison:
            from json_regress.replay.pack import NoBundle, can_bundle, pack

            try:
                if can_bundle(comparison):
                    files[paths.repro] = pack(comparison)
            except NoBundle as refusal:
                self._why_no_bundle = f"no bundle: {refusal.message}"
        if paths.html:
            from json_regress.page.comparison import comparison_page

            files[paths.html] = [comparison_page(result, self._title, comparison).encode()]
        if paths.junit:
            from json_regress.reporting.junit import render_junit

            files[paths.junit] = [render_junit(result, self._title)]
        if paths.report:
            files[paths.report] = [report.to_json().encode()]
        write_new(files)
        self._written = set(files)

    @contextlib.contextmanager
    def reporting_failures(self) -> Iterator[None]:
        """Make a failure in the block the result, beside any findings so far, and try the files again."""
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            result = (self._result or Result(Findings(MAX_FINDINGS))).with_failure(as_failure(error))
            try:
                self.write(result)
            except Exception:
                # What failed once may well fail again. Standard output names the first cause regardless.
                self._paths = OutputPaths(report=self._paths.report)
                with contextlib.suppress(Failure):
                    self.write(result)

    def print(self, suggest_repro: bool = False) -> int:
        """Print what was last written, with the next commands to run, and give the exit code."""
        assert self._result is not None
        text = self._text
        if self._format == "text":
            styles = ["dim"] if self._colour else []
            for step in self._next_steps(suggest_repro and self._result.status == "mismatch"):
                text += paint(printable(step), *styles) + "\n"
        elif self._why_no_bundle:
            warn(self._why_no_bundle)
        emit(text)
        return self._result.exit_code

    def _next_steps(self, suggest_repro: bool) -> list[str]:
        html, repro = self._paths.html, self._paths.repro
        steps = []
        if html in self._written:
            steps.append(f"see it: open {shlex.quote(html)}")
        if repro in self._written:
            steps.append(f"replay it: json-regress replay {shlex.quote(repro)}")
        elif self._why_no_bundle:
            steps.append(self._why_no_bundle)
        elif suggest_repro:
            steps.append("keep this failure: add --repro failure.json")
        return steps
