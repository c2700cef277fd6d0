"""Workers of an existing Dask cluster. Dask schedules, and reruns the tasks of a worker that dies."""

import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

from json_regress.errors import Failure

_CONNECT_SECONDS = 5
# How long a cluster may have no worker at all, which is time enough for one to be restarted.
_WORKERLESS_SECONDS = 8


class Cluster:
    def __init__(self, address: str) -> None:
        try:
            import distributed
        except ImportError as error:
            message = "--dask needs the 'dask' extra: in a clone, run pip install '.[dask]'"
            raise Failure("usage_error", message) from error
        if not address:
            # Dask would start a cluster of its own, listening on this machine.
            raise Failure("usage_error", "--dask needs a scheduler's address")
        self._address = address
        try:
            self._client = _within(
                _CONNECT_SECONDS + 1,
                lambda: distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False),
            )
        except (OSError, ValueError) as error:
            raise self._failure(f"cannot be reached: {error}") from error
        try:
            self._need_a_worker()
            self.size = max(sum(self._client.nthreads().values()), 1)
        except BaseException:
            self.close()
            raise

    def submit(self, task: Callable[[Any], Any], item: Any) -> Any:
        self._need_the_scheduler()
        # Bound into one callable, since Dask reads tuples and lists among arguments as graphs.
        return self._client.submit(functools.partial(_attempt, task, item), pure=False)

    def result(self, future: Any) -> Any:
        while True:
            try:
                result, error = future.result(timeout=1)
                break
            except TimeoutError:
                self._need_a_worker()
            except (Exception, concurrent.futures.CancelledError) as lost:
                raise self._failure(f"lost a task: {type(lost).__name__}: {lost}") from lost
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        with contextlib.suppress(OSError):
            _within(_CONNECT_SECONDS, self._client.close)

    def _need_the_scheduler(self) -> None:
        if self._client.status != "running":
            raise self._failure("was lost")

    def _need_a_worker(self) -> None:
        self._need_the_scheduler()
        try:
            _within(_WORKERLESS_SECONDS, lambda: self._client.wait_for_workers(1, _WORKERLESS_SECONDS))
        except OSError as error:
            raise self._failure("has no workers, or has stopped answering") from error

    def _failure(self, what: str) -> Failure:
        return Failure("io_error", f"the Dask cluster at {self._address} {what}")


def _within(seconds: float, call: Callable[[], Any]) -> Any:
    """Dask's own time-outs do not cover a peer that accepts a connection and then says nothing."""
    answer: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def run() -> None:
        try:
            answer.set_result(call())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    if not concurrent.futures.wait([answer], seconds).done:
        raise TimeoutError(f"no answer in {seconds} s")
    return answer.result()


def _attempt(task: Callable[[Any], Any], item: Any) -> tuple[Any, BaseException | None]:
    """Return a task's exception, so that it is told apart from the cluster's own."""
    try:
        return task(item), None
    except (Exception, SystemExit) as error:
        return None, error
