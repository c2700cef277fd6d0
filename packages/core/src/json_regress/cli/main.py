"""The host: it finds the command, runs it, and turns every way of failing into exit code 2."""

import gc
import itertools
import os
import signal
import sys
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from json_regress.plugins.hooks import Command


def main() -> NoReturn:
    """Run the command that `sys.argv` names, and exit with its code."""
    # BLAS threads would only compete with our own, and a process that has none can fork its workers,
    # which is quicker than starting new ones.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Importing pyarrow would start a thread too, for an allocator that it does not use by default.
    os.environ.setdefault("JE_ARROW_MALLOC_CONF", "background_thread:false")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # What is imported lives until the end, so the collector need not look at it, now or on exit.
    gc.disable()
    code = _run(sys.argv[1:])
    gc.freeze()
    sys.exit(code)


def _run(arguments: list[str]) -> int:
    command = None
    try:
        if _is_compare_without_options(arguments):
            from json_regress.cli.running import run_comparison

            _collect_from_here()
            return run_comparison(*arguments[1:])
        from json_regress.cli import dispatch

        command, prefix = dispatch.find_command(arguments)
        _collect_from_here()
        return dispatch.invoke(command, prefix, arguments[len(prefix) :])
    except BaseException as error:
        # The exit code holds even if the report cannot be printed, or a second interrupt arrives.
        try:
            _print_failure(error, command, arguments)
        except ImportError as broken:
            print(f"json-regress: the installation is broken: {broken}", file=sys.stderr)
        except BaseException:
            pass
        return 2


def _is_compare_without_options(arguments: list[str]) -> bool:
    """Whether this is `compare EXPECTED ACTUAL [RULES]`, which leaves Typer nothing to parse.

    Loading Typer would add a third to the start-up.
    """
    has_options = any(argument.startswith("-") for argument in arguments)
    return len(arguments) in (3, 4) and arguments[0] == "compare" and not has_options


def _collect_from_here() -> None:
    gc.freeze()
    gc.enable()


def _print_failure(error: BaseException, command: "Command | None", arguments: list[str]) -> None:
    from json_regress import canonical
    from json_regress.cli.writer import render
    from json_regress.errors import as_failure
    from json_regress.reporting.result import failure_report
    from json_regress.terminal import emit, use_colour

    failure = as_failure(error)
    report = failure_report(failure)
    # The failure may be that the arguments did not parse, and a caller that asked for JSON still needs it.
    asked = {value for option, value in itertools.pairwise(arguments) if option == "--format"}
    asked |= {
        argument.removeprefix("--format=") for argument in arguments if argument.startswith("--format=")
    }
    if "json" not in asked:
        emit(render(report, "markdown" if "markdown" in asked else "text", use_colour()))
    elif command is not None and command.error_json is not None:
        emit(canonical.dumps(command.error_json(failure.message)))
    else:
        emit(report.to_json())
