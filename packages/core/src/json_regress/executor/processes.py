"""Worker processes on this machine."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from typing import Any

from json_regress.errors import Failure

_DIED = "a worker process died, perhaps for lack of memory; --jobs 1 uses the least"


class Processes:
    def __init__(self, size: int) -> None:
        self.size = size
        context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        self._pool = ProcessPoolExecutor(size, context, _tie_to_parent)

    def submit(self, task: Callable[[Any], Any], item: Any) -> Future[Any]:
        try:
            return self._pool.submit(task, item)
        except BrokenExecutor as error:
            raise Failure("internal_error", _DIED) from error

    def result(self, future: Future[Any]) -> Any:
        try:
            return future.result()
        except BrokenExecutor as error:
            raise Failure("internal_error", _DIED) from error

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def _tie_to_parent() -> None:
    """End quietly on a signal, and do not outlive a parent that was killed."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if parent := multiprocessing.parent_process():

        def watch() -> None:
            parent.join()
            os._exit(1)

        threading.Thread(target=watch, daemon=True).start()
