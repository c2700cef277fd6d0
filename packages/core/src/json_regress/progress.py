"""A progress bar on standard error, for commands that take over a second in a terminal."""

import contextlib
import os
import time
from collections.abc import Iterator

from json_regress.terminal import printable

_DELAY = 1.0
_INTERVAL = 0.1
_WIDTH = 24
_ERASE = "\r\x1b[K"


class Progress:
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
    """Track `total` units of work. Of nested ones the outermost is shown; outside a command, none."""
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

    started = time.monotonic()
    finished = threading.Event()

    def draw() -> None:
        if finished.wait(_DELAY):
            return
        with contextlib.suppress(OSError):
            while not finished.is_set():
                line = _line(time.monotonic() - started)[: (os.get_terminal_size(2).columns or 80) - 1]
                os.write(2, (_ERASE + line).encode())
                finished.wait(_INTERVAL)
            os.write(2, _ERASE.encode())

    painter = threading.Thread(target=draw, daemon=True)
    _showing = True
    painter.start()
    try:
        yield
    finally:
        _showing = False
        finished.set()
        painter.join()


def _line(elapsed: float) -> str:
    for bar in _running[:1]:
        share = min(bar.done / bar.total, 1) if bar.total else 0
        filled = ("#" * round(share * _WIDTH)).ljust(_WIDTH)
        return f"[{filled}] {share:4.0%} {elapsed:.0f} s  {printable(bar.label)}"
    sweep = (" " * (int(elapsed / _INTERVAL) % (_WIDTH - 2)) + "###").ljust(_WIDTH)
    return f"[{sweep}] {elapsed:.0f} s  working"
