"""The steps of `json-regress compare`, once its arguments are known. Nothing here needs Typer."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from json_regress.cli.writer import Format, OutputPaths, ReportWriter
from json_regress.config.checks import parse_overrides
from json_regress.config.project import find_project
from json_regress.config.resolve import Resolver
from json_regress.engine.comparison import Comparison
from json_regress.executor import Executor
from json_regress.inputs import open_inputs, shown_name
from json_regress.progress import show_progress
from json_regress.terminal import output_to_stderr


def run_comparison(
    expected: str,
    actual: str,
    rules: str | None = None,
    *,
    overrides: list[str] | None = None,
    no_config: bool = False,
    as_suffix: str | None = None,
    format: Format = "text",
    in_full: bool = False,
    paths: OutputPaths | None = None,
    jobs: int | None = None,
    dask: str | None = None,
) -> int:
    """Compare, write the files, print the result and give the exit code.

    The arguments are those of the command, which `comparing.compare` declares and describes.
    """
    title = f"{shown_name(expected)} against {shown_name(actual)}"
    writer = ReportWriter(title, format, paths or OutputPaths(), in_full)
    named = [("expected", expected), ("actual", actual), *([] if rules is None else [("rules", rules)])]
    with working(), writer.reporting_failures():
        fields = parse_overrides(overrides or [])
        project = None if no_config else find_project(Path.cwd())
        with open_inputs(named, as_suffix) as sources:
            resolver = Resolver(None if rules is None else sources[2], fields, project)
            with Executor(jobs, dask) as executor:
                comparison = Comparison(sources[0], sources[1], resolver, executor)
            writer.write(comparison.result, comparison)
    return writer.print(suggest_repro=True)


@contextlib.contextmanager
def working() -> Iterator[None]:
    """While plugins run, nothing reaches standard output."""
    with output_to_stderr(), show_progress():
        yield
