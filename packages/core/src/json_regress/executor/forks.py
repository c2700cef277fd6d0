"""Making checks on several cores at once, in forked copies of this process.

A copy sees all that is in memory here, and answers with its exit status alone. So nothing is pickled, and
it pays for a few hundredths of a second of work, where a pool of workers would not.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Sequence


def can_fork() -> bool:
    """Whether this process provably has one thread. Linux lists the threads of native code too."""
    if sys.platform != "linux" or "torch" in sys.modules:
        return False
    try:
        return len(os.listdir("/proc/self/task")) == 1
    except OSError:
        return False


def all_hold(checks: Sequence[Callable[[], bool]]) -> bool:
    """Whether every check is shown to hold. The first runs here, and each other in a copy if it can.

    False says nothing, since a copy may have raised an exception or been killed: the caller has to find out
    the slow way. Only the first check can count on its side effects.

    >>> all_hold([lambda: 1 < 2, lambda: 2 < 3])
    True
    """
    if len(checks) < 2 or not can_fork():
        return all(check() for check in checks)
    running: list[int] = []
    try:
        try:
            running.extend(map(_start, checks[1:]))
        except OSError:
            return all(check() for check in checks)
        holds = checks[0]()
        while holds and running:
            holds = _succeeded(running[-1])
            running.pop()
        return holds
    finally:
        for pid in running:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
            _succeeded(pid)


def _start(check: Callable[[], bool]) -> int:
    if pid := os.fork():
        return pid
    try:
        os._exit(0 if check() else 1)
    finally:
        os._exit(1)


def _succeeded(pid: int) -> bool:
    try:
        return os.waitpid(pid, 0)[1] == 0
    except ChildProcessError:  # the program ignores SIGCHLD, so the status is lost
        return False
