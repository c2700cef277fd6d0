"""A progress bar on standard error, for commands that take over a second in a terminal.

The work only adds to a counter. A thread that the command starts does all of the drawing.
"""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from json_regress.terminal import printable

if TYPE_CHECKING:
    from threading import Event

_DELAY_SECONDS = 1.0
_REDRAW_SECONDS = 0.1


class Progress:
    """How much of a piece of work is `done`, in any unit."""

    def __init__(self, label: str, total: float) -> None:
        self.label = label
        self.total = total
        self.done: float = 0

    def advance(self, amount: float = 1) -> None:
        self.done += amount


_running: list[Progress] = []
_showing = False


@contextlib.contextmanager
def progress(label: str, total: float) -> Iterator[Progress]:
    """Track `total` units of work. Of nested ones the outermost is shown; outside a command, none.

    with progress("comparing files", len(files)) as bar:
        for file in files:
            bar.advance()
    """
    bar = Progress(label, total)
    if not _showing:
        yield bar
        return
    _running.append(bar)
    try:
        yield bar
    finally:
        _running.remove(bar)


@contextlib.contextmanager
def show_progress() -> Iterator[None]:
    """Draw the bar while a command works. Leave this block before printing the result."""
    global _showing
    if _showing or not os.isatty(2) or os.environ.get("TERM") == "dumb":
        yield
        return
    import threading

    finished = threading.Event()
    painter = threading.Thread(target=_draw_until, args=[finished], daemon=True)
    _showing = True
    painter.start()
    try:
        yield
    finally:
        _showing = False
        finished.set()
        painter.join()


def _draw_until(finished: "Event") -> None:
    started = time.monotonic()
    if finished.wait(_DELAY_SECONDS):
        return
    import rich.console
    import rich.progress

    display = rich.progress.Progress(
        rich.progress.BarColumn(24),
        rich.progress.TaskProgressColumn(),
        rich.progress.TextColumn("{task.fields[seconds]:.0f} s  {task.description}", markup=False),
        console=rich.console.Console(stderr=True),
        auto_refresh=False,
        transient=True,
        # The work goes on in other threads, whose streams must stay as they are.
        redirect_stdout=False,
        redirect_stderr=False,
    )
    # Work that has no total is drawn as a pulse.
    unmeasured = display.add_task("working", total=None, seconds=_DELAY_SECONDS)
    measured = display.add_task("", visible=False, seconds=_DELAY_SECONDS)
    with contextlib.suppress(OSError), display:
        while not finished.is_set():
            seconds = time.monotonic() - started
            bar = next(iter(_running[:1]), None)
            display.update(unmeasured, visible=bar is None, seconds=seconds)
            display.update(measured, visible=bar is not None, seconds=seconds)
            if bar is not None:
                display.update(
                    measured, description=printable(bar.label), total=bar.total, completed=bar.done
                )
            display.refresh()
            finished.wait(_REDRAW_SECONDS)
