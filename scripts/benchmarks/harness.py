"""Timing whole processes side by side, with their verdicts checked.

A module `<area>_rows.py` has `CASES`, a list of `Case`. A case writes its inputs into an empty folder,
at a scale (1 is the size in its name), and yields the rows to time on them.
"""

import json
import os
import statistics
import subprocess
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Program:
    """A process that runs in the case's folder. Any other exit code, or missing text, stops the benchmark."""

    name: str
    argv: Sequence[str]
    exit_code: int = 0
    prints: str = ""
    creates: Sequence[str] = ()
    """Files or folders to remove before each run."""
    once: bool = False
    """For a program so slow that one run must do."""
    shared_run: list["Timing"] | None = None
    """For such a program in several rows on the same inputs: a list, in which its one run is kept."""


@dataclass(frozen=True)
class Row:
    """The ratio is the fastest peer's time over ours. For "at most 2x its time" the target is 1 / 2."""

    name: str
    ours: Program
    peers: Sequence[Program] = ()
    target: float | None = None
    max_mib: float | None = None
    max_memory_share: float | None = None
    """Of the fastest peer's peak memory."""


Case = Callable[[Path, float], Iterator[Row]]


@dataclass(frozen=True)
class Timing:
    seconds: float
    peak_mib: float
    """Of the largest single process."""


def command(*arguments: str, exit_code: int = 0, prints: str = "", creates: Sequence[str] = ()) -> Program:
    """Our command line."""
    return Program(
        "json-regress", [sys.executable, "-m", "json_regress", *arguments], exit_code, prints, creates
    )


def script(name: str, code: str, creates: Sequence[str] = (), once: bool = False) -> Program:
    """A whole Python process. The code asserts its own verdict."""
    return Program(name, [sys.executable, "-c", textwrap.dedent(code)], creates=creates, once=once)


def in_process(name: str, setup: str, timed: str, repeat: int = 3, after: str = "") -> Program:
    """Time only `timed`, which asserts its own verdict: the median of `repeat` runs, after one to warm up.

    `after` is a statement that tidies up after each run, and is not timed.
    """
    code = _IN_PROCESS.format(
        setup=textwrap.dedent(setup),
        timed=textwrap.indent(textwrap.dedent(timed), "    "),
        repeat=repeat,
        after=after,
    )
    return Program(name, [sys.executable, "-c", code], once=True)


_IN_PROCESS = """\
import statistics as _statistics, time as _time
{setup}
_seconds = []
for _ in range({repeat} + 1):
    _start = _time.perf_counter()
{timed}
    _seconds.append(_time.perf_counter() - _start)
    {after}
print("\\nin-process seconds:", _statistics.median(_seconds[1:]))
"""

# A child's peak memory starts at its parent's, so a small process starts it and reports on it.
_LAUNCHER = """\
import json, os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
mib = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
print("\\n" + json.dumps([time.perf_counter() - start, mib, os.waitstatus_to_exitcode(status)]))
"""


def measure(programs: Sequence[Program], folder: Path, runs: int) -> list[Timing]:
    """Median times, with the programs taking turns. Quick ones get more runs, since they vary more."""
    timings = [[_first_run(program, folder)] for program in programs]
    quick = max(first.seconds for (first,) in timings) < 0.5
    for _ in range(runs * (4 if quick else 1) - 1):
        for program, taken in zip(programs, timings, strict=True):
            if not program.once:
                taken.append(_run(program, folder))
    return [
        Timing(statistics.median(run.seconds for run in taken), max(run.peak_mib for run in taken))
        for taken in timings
    ]


def _first_run(program: Program, folder: Path) -> Timing:
    kept = [] if program.shared_run is None else program.shared_run
    if not kept:
        kept.append(_run(program, folder))
    return kept[0]


def _run(program: Program, folder: Path) -> Timing:
    subprocess.run(["rm", "-rf", "--", *program.creates], cwd=folder, check=True)
    launcher = [sys.executable, "-S", "-c", _LAUNCHER, *program.argv]
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    done = subprocess.run(launcher, cwd=folder, capture_output=True, text=True, check=True, env=environment)
    output, _, measured = done.stdout.rstrip().rpartition("\n")
    seconds, mib, exit_code = json.loads(measured)
    if exit_code != program.exit_code or program.prints not in output:
        wanted = f"exit code {program.exit_code} and {program.prints!r}"
        raise RuntimeError(
            f"{program.name}: wanted {wanted}, got {exit_code}\n{output[:2000]}\n{done.stderr}"
        )
    _, marker, inner = output.rpartition("\nin-process seconds:")
    return Timing(float(inner) if marker else seconds, mib)
