"""The commands that compare: their arguments, and the order of their steps."""

from pathlib import Path
from typing import Annotated

import typer

from json_regress import canonical
from json_regress.cli.running import run_comparison, working
from json_regress.cli.writer import Format, OutputPaths, ReportWriter
from json_regress.config.checks import parse_overrides
from json_regress.config.project import find_project
from json_regress.config.resolve import Resolver
from json_regress.engine.comparison import Comparison
from json_regress.errors import Failure
from json_regress.executor import Executor
from json_regress.inputs import open_inputs, scratch_folder, shown_name
from json_regress.outputs import check_new, write_new
from json_regress.reporting.summary import MIXED_MODES
from json_regress.terminal import emit, printable

FormatOption = Annotated[
    Format, typer.Option("--format", metavar="FORMAT", help="Print text, json or markdown.")
]
Rule = Annotated[
    list[str] | None,
    typer.Option("--rule", metavar="KEY=VALUE", help="Set one top-level rule. May be repeated."),
]
ReportPath = Annotated[str | None, typer.Option("--report", metavar="NEW", help="Write the JSON report.")]
NoConfig = Annotated[bool, typer.Option("--no-config", help="Leave out the rules in pyproject.toml.")]
As = Annotated[
    str | None,
    typer.Option("--as", metavar="SUFFIX", help="What the inputs hold, such as .jsonl, for pipes."),
]
All = Annotated[bool, typer.Option("--all", help="Print every finding that the report has.")]
HtmlPath = Annotated[
    str | None, typer.Option("--html", metavar="NEW", help="Write a page that works offline.")
]


def compare(
    expected: Annotated[str, typer.Argument(metavar="EXPECTED", help="The baseline file or directory.")],
    actual: Annotated[
        str, typer.Argument(metavar="ACTUAL", help="The candidate. Either may be a URL, a pipe or -.")
    ],
    rules: Annotated[str | None, typer.Argument(metavar="RULES", help="Without rules, exact.")] = None,
    rule: Rule = None,
    no_config: NoConfig = False,
    as_suffix: As = None,
    format: FormatOption = "text",
    in_full: All = False,
    report: ReportPath = None,
    repro: Annotated[
        str | None, typer.Option(metavar="NEW", help="On a failure, write a bundle that anyone can replay.")
    ] = None,
    html: HtmlPath = None,
    junit: Annotated[str | None, typer.Option(metavar="NEW", help="Write JUnit XML.")] = None,
    jobs: Annotated[
        int | None, typer.Option(metavar="N", help="Cores to use. By default all, for large inputs.")
    ] = None,
    dask: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Use a Dask cluster that shares this file system.")
    ] = None,
) -> int:
    """Compare two files or directories. Exit codes: 0 match, 1 mismatch, 2 error.

    \b
    Examples:
      json-regress compare baseline.json output.json
      json-regress compare baseline/ outputs/ --rule absolute=1e-6 --html page.html
      json-regress compare baseline/ outputs/ rules.json --repro failure.json
    """
    return run_comparison(
        expected,
        actual,
        rules,
        overrides=rule,
        no_config=no_config,
        as_suffix=as_suffix,
        format=format,
        in_full=in_full,
        paths=OutputPaths(report, html, junit, repro),
        jobs=jobs,
        dask=dask,
    )


def replay(
    repro: Annotated[str, typer.Argument(metavar="REPRO", help="A bundle written by compare --repro.")],
    format: FormatOption = "text",
    in_full: All = False,
    report: ReportPath = None,
    html: HtmlPath = None,
) -> int:
    """Compare a bundle's inputs again, and check that the result is the recorded one.

    \b
    Example:
      json-regress replay failure.json --html page.html
    """
    from json_regress.replay.drift import find_drift
    from json_regress.replay.unpack import unpack

    writer = ReportWriter(f"replay of {shown_name(repro)}", format, OutputPaths(report, html), in_full)
    with (
        working(),
        writer.reporting_failures(),
        open_inputs([("bundle", repro)]) as (bundle,),
        scratch_folder() as folder,
    ):
        unpacked = unpack(bundle, folder)
        resolver = Resolver(unpacked.rules, one_mode=unpacked.one_mode)
        with Executor() as executor:
            comparison = Comparison(unpacked.expected, unpacked.actual, resolver, executor)
        if drift := find_drift(unpacked.recorded_report, comparison.report):
            writer.write(comparison.failed(drift))
        else:
            writer.write(comparison.result, comparison)
    return writer.print()


def calibrate(
    files: Annotated[
        list[str], typer.Argument(metavar="PAIRS", help="EXPECTED ACTUAL, once or several times.")
    ],
    out: Annotated[str, typer.Option(metavar="NEW", help="The rules file to write.")],
    rules: Annotated[str | None, typer.Option(metavar="BASE", help="Rules to start from.")] = None,
    rule: Rule = None,
    no_config: NoConfig = False,
    as_suffix: As = None,
    margin: Annotated[
        float, typer.Option(metavar="N", help="Each limit is this many times the worst error seen.")
    ] = 2,
) -> int:
    """Propose rules from pairs that are known to be good. They are written for review, not applied.

    \b
    Example:
      json-regress calibrate cpu-runs/ gpu-runs/ --out rules.json
    """
    from json_regress.engine import calibration

    if len(files) % 2:
        raise Failure("usage_error", f"calibrate takes pairs of EXPECTED ACTUAL, not {len(files)} paths")
    check_new(out)
    named = [("actual" if index % 2 else "expected", name) for index, name in enumerate(files)]
    project = None if no_config else find_project(Path.cwd())
    with (
        working(),
        open_inputs(named if rules is None else [*named, ("rules", rules)], as_suffix) as sources,
    ):
        resolver = Resolver(None if rules is None else sources.pop(), parse_overrides(rule or []), project)
        proposal = calibration.calibrate(
            list(zip(sources[::2], sources[1::2], strict=True)), resolver, margin
        )
        write_new({out: [canonical.dumps(proposal.rules).encode()]})
    lines = [
        f"CALIBRATED  {proposal.rules.get('mode', MIXED_MODES)}",
        *(f"  {note}" for note in proposal.notes),
        *([f"  with the rules of {project.name}"] if project else []),
        f"review {out}, then: json-regress compare EXPECTED ACTUAL {out}",
    ]
    emit("".join(printable(line) + "\n" for line in lines))
    return 0
