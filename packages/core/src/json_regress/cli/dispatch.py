"""Running a Typer app without the habits that would pass for a verdict.

Typer's own entry point exits 1 on an abort or a broken pipe, and keeps the last of a repeated option.
"""

import collections
import contextlib
import functools
import re
from collections.abc import Callable
from typing import Annotated, Any

import typer
import typer.main

from json_regress import __version__
from json_regress.cli import about, comparing
from json_regress.cli.conversion import convert_lazily
from json_regress.errors import Failure, suggestion
from json_regress.inputs import is_url, shown_name
from json_regress.plugins.hooks import COMMANDS, Command
from json_regress.terminal import emit, output_to_stderr

PROGRAM = "json-regress"
_BUILT_IN: dict[str, Callable[..., int]] = {
    "compare": comparing.compare,
    "replay": comparing.replay,
    "calibrate": comparing.calibrate,
    "plugins": about.plugins,
    "schema": about.schema,
}


def find_command(arguments: list[str]) -> tuple[Command, list[str]]:
    """Build only the command that was asked for. Also returns the words that named it."""
    name = arguments[0] if arguments else "-"
    if name.startswith("-"):
        return Command(_root()), []
    if name in _BUILT_IN:
        app = _new_app()
        app.command(name)(_BUILT_IN[name])
        return Command(app), [name]
    if name not in COMMANDS.names():
        known = [*_BUILT_IN, *COMMANDS.names()]
        name = shown_name(name)
        raise Failure("usage_error", f"no command '{name}' is installed{suggestion(name, known)}")
    with output_to_stderr():
        command = COMMANDS.load(name).call("command", Command)
    if command is None:
        raise Failure("plugin_error", f"the plugin '{name}' gave no command")
    return command, [name]


def invoke(command: Command, prefix: list[str], arguments: list[str]) -> int:
    """Run a command that `find_command` gave, with the arguments after its name, and give its exit code."""
    program = " ".join([PROGRAM, *prefix])
    is_plugin = prefix and prefix[0] not in _BUILT_IN
    with COMMANDS.load(prefix[0]).guard() if is_plugin else contextlib.nullcontext():
        try:
            runnable = typer.main.get_command(command.app)
            _adapt(runnable)
            settings: dict[str, Any] = {"help_option_names": ["-h", "--help"]}
            with runnable.make_context(program, list(arguments), **settings) as context:
                code = runnable.invoke(context)
        except typer.Exit as stop:
            code = stop.exit_code
        except typer.TyperException as error:
            message = error.format_message().rstrip(".") or "a command is needed"
            message = _without_secrets(message, arguments)
            raise Failure("usage_error", f"{message}. See {program} --help") from error
        if type(code) is not int or not 0 <= code <= 255:
            raise TypeError(f"{program} returned {code!r:.40}, not an exit code")
        return code


def _without_secrets(message: str, arguments: list[str]) -> str:
    """Typer quotes an argument that it did not expect, which may be a signed URL."""
    for argument in sorted(filter(is_url, arguments), key=len, reverse=True):
        url = argument.partition("=")[2] if argument.startswith("--") else argument
        message = message.replace(url, shown_name(url)) if url else message
    return message


def _new_app() -> typer.Typer:
    return typer.Typer(add_completion=False, rich_markup_mode=None)


def _root() -> typer.Typer:
    """The app behind `--help` and `--version`."""
    app = _new_app()

    def print_version(wanted: bool) -> None:
        if wanted:
            emit(f"{PROGRAM} {__version__}\n")
            raise typer.Exit

    @app.callback()
    def root(
        version: Annotated[
            bool, typer.Option("--version", callback=print_version, is_eager=True, help="Show the version.")
        ] = False,
    ) -> None:
        """A regression gate for JSON, tables, tensors, trajectories, checkpoints and fine-tuning data.

        Exit codes: 0 match, 1 mismatch, 2 error.

        \b
        Examples:
          json-regress compare baseline/ outputs/ --rule absolute=1e-6
          json-regress sft audit chats.jsonl --tokenizer NAME
        """
        raise Failure("usage_error", f"the command must come first. See {PROGRAM} --help")

    for name, function in _BUILT_IN.items():
        app.command(name)(function)
    for name in sorted(set(COMMANDS.names()) - _BUILT_IN.keys()):
        app.add_typer(_new_app(), name=name, help=f"From a plugin: see {PROGRAM} {name} --help.")
    return app


def _adapt(command: Any) -> None:
    _refuse_repeated_options(command)
    convert_lazily(command)
    get_help = command.get_help
    command.get_help = lambda context: _without_python_notation(get_help(context))
    for subcommand in getattr(command, "commands", {}).values():
        _adapt(subcommand)


def _without_python_notation(help_text: str) -> str:
    """Typer writes `{EXPECTED}` for what must be given, and `<list[str]>` after its name."""
    help_text = re.sub(r"\{([A-Z][A-Z_. ]*)\}", r"\1", help_text)
    return re.sub(r"<(str|list\[str\])>", lambda found: " " * len(found[0]), help_text)


def _refuse_repeated_options(command: Any) -> None:
    """Make the command refuse `--report a --report b`, where Typer would drop `a`.

    Typer's parser lists each parameter as often as it met it. Only that list is looked at, so what counts
    as an option is exactly what Typer takes for one.
    """
    make_parser = command.make_parser

    def make_strict_parser(context: typer.Context) -> Any:
        parser = make_parser(context)
        parser.parse_args = functools.partial(_parse_strictly, parser.parse_args)
        return parser

    command.make_parser = make_strict_parser


def _parse_strictly(parse: Callable[..., Any], args: list[str]) -> Any:
    values, leftover, parameters = parse(args=args)
    for parameter, times in collections.Counter(parameters).items():
        if times > 1 and not (parameter.multiple or parameter.count):
            raise Failure("usage_error", f"{parameter.opts[0]} is given more than once")
    return values, leftover, parameters
