"""Running a Typer app without the habits that would pass for a verdict.

Typer's own entry point exits 1 on an abort or a broken pipe, and keeps the last of a repeated option.
"""

import contextlib
from collections.abc import Callable
from typing import Annotated, Any

import typer
import typer.main

from json_regress import __version__
from json_regress.cli import about, comparing
from json_regress.errors import Failure
from json_regress.plugins.hooks import Command
from json_regress.plugins.manager import COMMANDS, installed, load
from json_regress.spelling import suggestion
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
    if name not in installed(COMMANDS):
        known = [*_BUILT_IN, *installed(COMMANDS)]
        raise Failure("usage_error", f"no command '{name}' is installed{suggestion(name, known)}")
    with output_to_stderr():
        command = load(COMMANDS, name).call("command", Command)
    if command is None:
        raise Failure("plugin_error", f"the plugin '{name}' gave no command")
    return command, [name]


def invoke(command: Command, prefix: list[str], arguments: list[str]) -> int:
    program = " ".join([PROGRAM, *prefix])
    is_plugin = prefix and prefix[0] not in _BUILT_IN
    with load(COMMANDS, prefix[0]).guard() if is_plugin else contextlib.nullcontext():
        try:
            runnable = typer.main.get_command(command.app)
            _refuse_repeats(runnable, arguments)
            settings: dict[str, Any] = {"help_option_names": ["-h", "--help"]}
            with runnable.make_context(program, list(arguments), **settings) as context:
                code = runnable.invoke(context)
        except typer.Exit as stop:
            code = stop.exit_code
        except typer.TyperException as error:
            message = error.format_message().rstrip(".") or "a command is needed"
            raise Failure("usage_error", f"{message}. See {program} --help") from error
        if type(code) is not int or not 0 <= code <= 255:
            raise TypeError(f"{program} returned {code!r:.40}, not an exit code")
        return code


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
        """A regression gate for JSON, tensors, trajectories, checkpoints and fine-tuning data.

        Exit codes: 0 match, 1 mismatch, 2 error.
        """
        raise Failure("usage_error", f"the command must come first. See {PROGRAM} --help")

    for name, function in _BUILT_IN.items():
        app.command(name)(function)
    for name in installed(COMMANDS).keys() - _BUILT_IN.keys():
        app.add_typer(_new_app(), name=name, help=f"From a plugin: see {PROGRAM} {name} --help.")
    return app


def _refuse_repeats(runnable: Any, arguments: list[str]) -> None:
    seen = set()
    words = iter(arguments)
    for word in words:
        if word == "--":
            return
        spelling, equals, _ = word.partition("=")
        option = next((p for p in runnable.params if spelling in (*p.opts, *p.secondary_opts)), None)
        if option is None or not word.startswith("-"):
            runnable = getattr(runnable, "commands", {}).get(word, runnable)
            continue
        if option in seen and not (option.multiple or option.count):
            raise Failure("usage_error", f"{spelling} is given more than once")
        seen.add(option)
        if not (option.is_flag or option.count or equals):
            next(words, None)
