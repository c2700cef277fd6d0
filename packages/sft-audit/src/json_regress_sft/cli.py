"""The `sft` commands. The audit itself is imported only once the arguments have parsed."""

import contextlib
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from json_regress import canonical
from json_regress.inputs import open_inputs
from json_regress.outputs import Chunks, check_new, write_new
from json_regress.plugin import Executor, Source
from json_regress.progress import show_progress
from json_regress.terminal import emit, output_to_stderr, printable, use_colour

if TYPE_CHECKING:
    from json_regress_sft.api import Report
    from json_regress_sft.plan import Options

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    help="Audit tokenized fine-tuning data. Exit codes: 0 pass, 1 fail, 2 bad input, 3 review.",
)


def _option(name: str, metavar: str | None, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help, show_default=False)


Roles = Annotated[
    str | None, _option("--roles", "ROLES", "Roles that may be trained: assistant (default), a list, or all.")
]
Tokenizer = Annotated[str | None, _option("--tokenizer", "NAME|DIR", "Derive roles from its chat template.")]
Template = Annotated[
    str | None, _option("--chat-template", "FILE", "A Jinja template in place of the tokenizer's.")
]
Contract = Annotated[
    str | None, _option("--contract", "NAME", "causal-lm-shifted-v1 if the labels are shifted.")
]
Unpacked = Annotated[bool, _option("--unpacked", None, "A row with no boundaries is one source.")]
MaskSegments = Annotated[bool, _option("--mask-segments", None, "The attention mask numbers packed sources.")]
VocabSize = Annotated[
    int | None, _option("--vocab-size", "N", "By default, that of the model's config.json.")
]
Duplicates = Annotated[bool, _option("--duplicates", None, "Find sources that occur twice.")]
Overlap = Annotated[str | None, _option("--overlap", "EVAL", "Find sources that this dataset has too.")]
Accept = Annotated[
    list[str] | None, _option("--accept", "CODE", "Keep a warning out of the status. May be repeated.")
]
Limits = Annotated[
    Literal["default", "interactive"], _option("--limits", None, "interactive is for untrusted uploads.")
]
MaxFindings = Annotated[
    int, _option("--max-findings", "N", "How many to list (1000). Counts are always complete.")
]
Jobs = Annotated[
    int | None, _option("--jobs", "N", "Processes to use. By default all cores, for large inputs.")
]
Dask = Annotated[str | None, _option("--dask", "ADDRESS", "Use a Dask cluster that shares this file system.")]
Format = Annotated[Literal["text", "json"], _option("--format", None, "What standard output holds.")]
ReportPath = Annotated[str | None, _option("--report", "NEW", "Write the JSON report.")]
HtmlPath = Annotated[str | None, _option("--html", "NEW", "Write a page that works offline.")]

_READING = (
    "roles",
    "tokenizer",
    "chat_template",
    "contract",
    "unpacked",
    "mask_segments",
    "vocab_size",
    "limits",
)
"""The options that all three commands take. A command reads its options from the context, by name."""


@app.command()
def audit(
    context: typer.Context,
    data: Annotated[
        list[str], typer.Argument(metavar="DATA...", help="A document, shards or a dataset's folder.")
    ],
    roles: Roles = None,
    tokenizer: Tokenizer = None,
    chat_template: Template = None,
    contract: Contract = None,
    unpacked: Unpacked = False,
    mask_segments: MaskSegments = False,
    vocab_size: VocabSize = None,
    duplicates: Duplicates = False,
    overlap: Overlap = None,
    accept: Accept = None,
    limits: Limits = "default",
    max_findings: MaxFindings = 1000,
    jobs: Jobs = None,
    dask: Dask = None,
    format: Format = "text",
    report: ReportPath = None,
    html: HtmlPath = None,
) -> int:
    """Check every row of a dataset for label bugs."""
    from json_regress_sft import api, plan
    from json_regress_sft.auditing import engine

    with _working(context, data) as (sources, options), Executor(jobs, dask) as executor:
        done = engine.run_audit(sources, options, plan.load_vocabulary(options), executor)
        result = api.Report.of_audit(done, with_excerpts=format == "text")

        def page() -> str:
            from json_regress_sft.render.page import audit_page

            more = f" and {len(data) - 1:,} more" * (len(data) > 1)
            return audit_page(done, result, f"Audit of {data[0]}{more}")

        _write(result, report, html, page)
    named = (example["sample_id"] for examples in result["examples"].values() for example in examples)
    return _print(result, context, data, next(filter(None, named), None))


@app.command()
def compare(
    context: typer.Context,
    before: Annotated[str, typer.Argument(metavar="BEFORE")],
    after: Annotated[str, typer.Argument(metavar="AFTER")],
    roles: Roles = None,
    tokenizer: Tokenizer = None,
    chat_template: Template = None,
    contract: Contract = None,
    unpacked: Unpacked = False,
    mask_segments: MaskSegments = False,
    vocab_size: VocabSize = None,
    duplicates: Duplicates = False,
    overlap: Overlap = None,
    accept: Accept = None,
    limits: Limits = "default",
    max_findings: MaxFindings = 1000,
    jobs: Jobs = None,
    dask: Dask = None,
    format: Format = "text",
    report: ReportPath = None,
    html: HtmlPath = None,
) -> int:
    """Audit two versions of a dataset. Exit 1 on a new finding, and otherwise 3 on a removed sample."""
    from json_regress_sft import api
    from json_regress_sft.auditing import comparison

    with _working(context, [before, after]) as (sources, options), Executor(jobs, dask) as executor:
        done = comparison.run_comparison({"BEFORE": sources[0], "AFTER": sources[1]}, options, executor)
        result = api.Report.of_comparison(done, with_excerpts=format == "text")

        def page() -> str:
            from json_regress_sft.render.page import comparison_page

            return comparison_page(done, result, f"{before} against {after}")

        _write(result, report, html, page)
    named = (example["sample_id"] for example in result["new_examples"].values())
    return _print(result, context, [after], next(filter(None, named), None))


@app.command()
def show(
    context: typer.Context,
    data: Annotated[list[str], typer.Argument(metavar="DATA...")],
    sample_id: Annotated[
        str, typer.Argument(metavar="SAMPLE_ID", help="As the audit names it, such as row-7.")
    ],
    roles: Roles = None,
    tokenizer: Tokenizer = None,
    chat_template: Template = None,
    contract: Contract = None,
    unpacked: Unpacked = False,
    mask_segments: MaskSegments = False,
    vocab_size: VocabSize = None,
    limits: Limits = "default",
    format: Format = "text",
) -> int:
    """Print one sample token by token, with each token's label, role and source."""
    import msgspec

    from json_regress_sft.render import text, views

    with _working(context, data) as (sources, options):
        viewer = views.find(sources, options, sample_id)
        sample = viewer.sample()
    if format == "json":
        tokens = [msgspec.structs.asdict(token) for token in sample.tokens]
        emit(
            canonical.dumps(
                {"ok": True, "sample": {"id": sample.id, "findings": viewer.sample_codes, "tokens": tokens}}
            )
        )
    else:
        emit(text.render(text.sample_lines(sample), use_colour()))
    return 0


@contextlib.contextmanager
def _working(context: typer.Context, paths: Sequence[str]) -> Iterator[tuple[list[Source], "Options"]]:
    """Check the options and the outputs, open the inputs, and keep standard output clear meanwhile."""
    from json_regress_sft.plan import Options

    given = context.params
    check_new(given.get("report"), given.get("html"))
    chosen = {name: given[name] for name in Options.__dataclass_fields__ if given.get(name) is not None}
    named = [("data", path) for path in paths] + [("evaluation", chosen.get("overlap", ""))] * (
        "overlap" in chosen
    )
    with output_to_stderr(), show_progress(), open_inputs(named) as sources:
        if "overlap" in chosen:
            chosen["overlap"] = sources.pop()
        yield sources, Options(**chosen)


def _write(result: "Report", report: str | None, html: str | None, page: Callable[[], str]) -> None:
    makers = ((report, result.to_json), (html, page))
    files: dict[str | Path, Chunks] = {path: [make().encode()] for path, make in makers if path}
    write_new(files)


def _print(result: "Report", context: typer.Context, data: Sequence[str], sample_id: str | None) -> int:
    given = context.params
    if given["format"] == "json":
        emit(result.to_json())
        return result.exit_code
    steps = [f"see it: open {shlex.quote(given['html'])}"] if given["html"] else []
    if sample_id and len(sample_id) < 200 and len(data) < 4:
        words = []
        for name in _READING:
            if given[name] not in (None, False, "default"):
                words += [f"--{name.replace('_', '-')}", *[str(given[name])] * (given[name] is not True)]
        named = [*data, sample_id]
        words = [*words, "--", *named] if any(word.startswith("-") for word in named) else named + words
        steps.append(f"look closer: json-regress sft show {shlex.join(words)}")
    emit(result.summary(use_colour()) + "".join(printable(step) + "\n" for step in steps))
    return result.exit_code
