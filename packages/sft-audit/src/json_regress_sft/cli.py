"""The `sft` commands. The audit itself is imported only once the arguments have parsed."""

import contextlib
import importlib.util
import inspect
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import msgspec
import typer

from json_regress import canonical
from json_regress.inputs import open_inputs, shown_name
from json_regress.outputs import Chunks, check_new, write_new
from json_regress.plugin import Executor, Failure, Report, Source
from json_regress.progress import show_progress
from json_regress.terminal import emit, output_to_stderr, printable, use_colour
from json_regress_sft.options import Option, Options, declared

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    help="""Audit fine-tuning data. Exit codes: 0 pass, 1 fail, 2 bad input, 3 review.

    \b
    Example:
      json-regress sft audit train.parquet --tokenizer NAME
    """,
)


def _option(name: str, metavar: str | None, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help, show_default=False)


Format = Annotated[Literal["text", "json"], _option("--format", None, "What standard output holds.")]
SummaryFormat = Annotated[
    Literal["text", "json", "markdown"], _option("--format", None, "What standard output holds.")
]
ReportPath = Annotated[str | None, _option("--report", "NEW", "Write the JSON report.")]
HtmlPath = Annotated[str | None, _option("--html", "NEW", "Write a page that works offline.")]

_Command = TypeVar("_Command", bound=Callable[..., int])
_READING = [option for option in declared().values() if option.about.in_show]


def _takes(options: Iterable[Option]) -> Callable[[_Command], _Command]:
    """Show typer a flag for each of these options, in place of the command's `**given`."""

    def add_flags(command: _Command) -> _Command:
        signature = inspect.signature(command)
        own = list(signature.parameters.values())
        arguments = [each for each in own if each.kind is each.POSITIONAL_OR_KEYWORD]
        outputs = [each for each in own if each.kind is each.KEYWORD_ONLY]
        parameters = [*arguments, *map(_parameter, options), *outputs]
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return add_flags


def _parameter(option: Option) -> inspect.Parameter:
    """Typer only turns the words into values. They are checked as Python's keywords are."""
    # Look inside `X | None`, and then inside `Annotated[X, Meta(...)]`.
    kind = get_args(option.type)[0] if type(None) in get_args(option.type) else option.type
    if get_origin(kind) is Annotated:
        kind = get_args(kind)[0]
    if option.about.commas or kind is Any:
        kind = str
    elif option.is_list:
        kind = list[str]
    flag = _option(option.flag, option.about.metavar, option.about.help)
    annotation = Annotated[kind | None, flag]  # type: ignore[valid-type]
    return inspect.Parameter(option.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


@app.command()
@_takes(declared().values())
def audit(
    data: Annotated[
        list[str], typer.Argument(metavar="DATA...", help="A document, shards or a dataset's folder.")
    ],
    *,
    format: SummaryFormat = "text",
    report: ReportPath = None,
    html: HtmlPath = None,
    **given: Any,
) -> int:
    """Check every row of a dataset for label bugs.

    \b
    Examples:
      json-regress sft audit train.parquet --tokenizer NAME --html page.html
      json-regress sft audit chats.jsonl --tokenizer NAME --max-length 4096
    """
    from json_regress_sft import api, plan
    from json_regress_sft.auditing import engine

    check_new(report, html)
    with _quiet_inputs(data, given) as (sources, options), Executor(options.jobs, options.dask) as executor:
        done = engine.run_audit(sources, options, plan.load_vocabulary(options), executor)
        result = api.audit_report(done, with_excerpts=format != "json")

        def page() -> str:
            from json_regress_sft.render.page import audit_page

            return audit_page(done, result, _title(data))

        _write(result, report, html, page)
    examples = [example for examples in result["examples"].values() for example in examples]
    return _print(result, format, _title(data), html, _show_command(data, examples, given))


@app.command()
@_takes(declared().values())
def compare(
    before: Annotated[str, typer.Argument(metavar="BEFORE")],
    after: Annotated[str, typer.Argument(metavar="AFTER")],
    *,
    format: SummaryFormat = "text",
    report: ReportPath = None,
    html: HtmlPath = None,
    **given: Any,
) -> int:
    """Audit two versions of a dataset. Exit 1 on a new finding, and otherwise 3 on a removed sample.

    \b
    Example:
      json-regress sft compare old.jsonl new.jsonl --tokenizer NAME --format markdown
    """
    from json_regress_sft import api
    from json_regress_sft.auditing import comparison

    check_new(report, html)
    title = f"{shown_name(before)} against {shown_name(after)}"
    with (
        _quiet_inputs([before, after], given) as (sources, options),
        Executor(options.jobs, options.dask) as executor,
    ):
        done = comparison.run_comparison({"BEFORE": sources[0], "AFTER": sources[1]}, options, executor)
        result = api.comparison_report(done, with_excerpts=format != "json")

        def page() -> str:
            from json_regress_sft.render.page import comparison_page

            return comparison_page(done, result, title)

        _write(result, report, html, page)
    return _print(result, format, title, html, _show_command([after], result["new_examples"].values(), given))


@app.command()
@_takes(_READING)
def show(
    data: Annotated[list[str], typer.Argument(metavar="DATA...")],
    sample_id: Annotated[
        str, typer.Argument(metavar="SAMPLE_ID", help="As the audit names it, such as row-7.")
    ],
    *,
    format: Format = "text",
    **given: Any,
) -> int:
    """Print one sample token by token, with each token's label, role and source.

    \b
    Example:
      json-regress sft show train.parquet row-7 --tokenizer NAME
    """
    from json_regress_sft.render import text, views

    with _quiet_inputs(data, given) as (sources, options):
        view = views.find(sources, options, sample_id)
        sample = view.sample()
    if format == "json":
        tokens = [msgspec.structs.asdict(token) for token in sample.tokens]
        shown = {"id": sample.id, "findings": view.sample_codes, "tokens": tokens}
        emit(canonical.dumps({"ok": True, "sample": shown}))
    else:
        emit(text.render(text.sample_lines(sample), use_colour()))
    return 0


@app.command()
@_takes(declared().values())
def serve(
    data: Annotated[
        list[str] | None, typer.Argument(metavar="[DATA...]", help="With none, the page takes a file.")
    ] = None,
    *,
    port: Annotated[
        int, typer.Option("--port", metavar="N", min=0, max=65535, help="By default, any free one.")
    ] = 0,
    **given: Any,
) -> int:
    """Look through a whole dataset in the browser, on a page that only this computer can open.

    \b
    Examples:
      json-regress sft serve train.parquet --tokenizer NAME
      json-regress sft serve
    """
    if not all(map(importlib.util.find_spec, ("starlette", "uvicorn"))):
        raise Failure("usage_error", "sft serve needs its extra: in a clone, run pip install '.[serve]'")
    from json_regress_sft.plan import load_vocabulary
    from json_regress_sft.serve import server
    from json_regress_sft.serve.app import App
    from json_regress_sft.serve.samples import ServedAudit

    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(server.hang_up_interrupts())
        listener = cleanup.enter_context(server.reserve(port))
        sources, options = cleanup.enter_context(_inputs(data or [], given))
        with output_to_stderr(), show_progress():
            vocabulary, served = load_vocabulary(options), None
            if data:
                with Executor(options.jobs, options.dask) as executor:
                    served = ServedAudit(_title(data), sources, options, vocabulary, executor)
        pages = cleanup.enter_context(contextlib.closing(App(options, vocabulary, served)))
        running = server.Server(listener, pages.routes())
        if served:
            emit(served.report.summary(use_colour()) + "\n")
        emit(f"Open {running.url}\nWhoever has this address can read the data. Ctrl+C stops the server.\n")
        running.run()
    return served.report.exit_code if served else 0


@contextlib.contextmanager
def _quiet_inputs(paths: Sequence[str], given: Mapping[str, Any]) -> Iterator[tuple[list[Source], Options]]:
    """`_inputs`, with standard output kept clear meanwhile."""
    with output_to_stderr(), show_progress(), _inputs(paths, given) as opened:
        yield opened


@contextlib.contextmanager
def _inputs(paths: Sequence[str], given: Mapping[str, Any]) -> Iterator[tuple[list[Source], Options]]:
    """Check the options, and open the inputs."""
    from json_regress_sft.api import read_options

    options = read_options(given)
    named = [("data", path) for path in paths]
    if options.overlap is not None:
        named.append(("evaluation", options.overlap))
    with open_inputs(named) as sources:
        if options.overlap is not None:
            options = msgspec.structs.replace(options, overlap=sources.pop())
        yield sources, options


def _title(data: Sequence[str]) -> str:
    more = f" and {len(data) - 1:,} more" if len(data) > 1 else ""
    return f"Audit of {shown_name(data[0])}{more}"


def _write(result: Report, report: str | None, html: str | None, page: Callable[[], str]) -> None:
    makers = ((report, result.to_json), (html, page))
    files: dict[str | Path, Chunks] = {path: [make().encode()] for path, make in makers if path}
    write_new(files)


def _show_command(
    data: Sequence[str], examples: Iterable[Mapping[str, Any]], given: Mapping[str, Any]
) -> str | None:
    """The command that shows the first example's sample, if it is short enough to print."""
    sample_id = next((example["sample_id"] for example in examples if example["sample_id"]), None)
    if sample_id is None or len(sample_id) >= 200 or len(data) > 3:
        return None
    flags = []
    for option in _READING:
        value = given[option.name]
        if value is True:
            flags.append(option.flag)
        elif value not in (None, option.default):
            flags += [option.flag, shown_name(str(value))]
    arguments = [*map(shown_name, data), sample_id]
    needs_dashes = any(word.startswith("-") for word in arguments)
    words = [*flags, "--", *arguments] if needs_dashes else [*arguments, *flags]
    return f"json-regress sft show {shlex.join(words)}"


def _print(result: Report, format: str, title: str, html: str | None, show_command: str | None) -> int:
    if format != "text":
        emit(result.to_json() if format == "json" else result.to_markdown(title))
        return result.exit_code
    steps = []
    if html:
        steps.append(f"see it: open {shlex.quote(html)}")
    if show_command:
        steps.append(f"look closer: {show_command}")
    emit(result.summary(use_colour()) + "".join(printable(step) + "\n" for step in steps))
    return result.exit_code
