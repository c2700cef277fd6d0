"""Making checks on several cores at once, in forked copies of this process.

A copy sees all that is in memory here, and answers with its exit status alone. So nothing is pickled, and
it pays for a few hundredths of a second of work, where a pool of workers would not.
"""

import contextlib
import gc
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


def start_copy(work: Callable[[], bool]) -> int:
    """Fork a copy that does `work` and ends, with status 0 only if that returns True. Gives its id."""
    # An interrupt that came before the copy was ready would send it on through the caller's code.
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        if pid := os.fork():
            return pid
        try:
            _leave_the_program()
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
            os._exit(0 if work() else 1)
        finally:
            os._exit(1)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _leave_the_program() -> None:
    """Keep a copy from running the calling program's finalisers and signal handlers.

    They would run once in each process, and may delete a folder, save a checkpoint or exit with status 0.
    """
    gc.freeze()
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            ends_the_copy = number in (signal.SIGINT, signal.SIGTERM)
            signal.signal(number, signal.SIG_DFL if ends_the_copy else lambda *_: None)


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
            running.extend(map(start_copy, checks[1:]))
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


def _succeeded(pid: int) -> bool:
    try:
        return os.waitpid(pid, 0)[1] == 0
    except ChildProcessError:  # the program ignores SIGCHLD, so the status is lost
        return False
