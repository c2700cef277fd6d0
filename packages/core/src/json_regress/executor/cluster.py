"""Workers of an existing Dask cluster. Dask schedules, and reruns the tasks of a worker that dies."""

import concurrent.futures
import contextlib
import functools
import threading
import time
from collections.abc import Callable
from typing import Any

from json_regress.errors import Failure

_CONNECT_SECONDS = 5
# How long a cluster may have no worker at all, which is time enough for one to be restarted.
_WORKERLESS_SECONDS = 8
# An adaptive cluster asks for its first worker only once it has tasks, and may have to queue for it.
_SCALING_SECONDS = 600
# Even one thread is sent two tasks, so that it has the next at hand and a cluster can grow from none.
_LEAST_SIZE = 2


class Cluster:
    """A pool made of the cluster whose scheduler is at `address`."""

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
        self._workerless_since: float | None = None
        try:
            self._count_workers()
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
                self._count_workers()
            except (Exception, concurrent.futures.CancelledError) as lost:
                raise self._failure(f"lost a task: {type(lost).__name__}: {lost}") from lost
        self._workerless_since = None
        if time.monotonic() - self._counted_at > 1:
            self._count_workers()
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        with contextlib.suppress(OSError):
            _within(_CONNECT_SECONDS, self._client.close)

    def _need_the_scheduler(self) -> None:
        if self._client.status != "running":
            raise self._failure("was lost")

    def _count_workers(self) -> None:
        """Follow the cluster's size, which may change, and fail if it has had no worker for too long."""
        self._need_the_scheduler()
        try:
            threads = sum(_within(_WORKERLESS_SECONDS, self._client.nthreads).values())
        except OSError as error:
            raise self._failure("has stopped answering") from error
        self.size = max(threads, _LEAST_SIZE)
        self._counted_at = time.monotonic()
        if threads:
            self._workerless_since = None
        elif self._workerless_since is None:
            self._workerless_since = self._counted_at
        else:
            waited = self._counted_at - self._workerless_since
            if waited > _SCALING_SECONDS or (waited > _WORKERLESS_SECONDS and not self._is_adaptive()):
                raise self._failure(f"has no workers, after {waited:.0f} s")

    def _is_adaptive(self) -> bool:
        """Dask has no call for this, but its scheduler counts who asks it how many workers it wants."""

        def was_asked(dask_scheduler: Any) -> bool:
            return bool(dask_scheduler.counters["op"].components[0].get("adaptive_target"))

        try:
            return bool(_within(_CONNECT_SECONDS, lambda: self._client.run_on_scheduler(was_asked)))
        except Exception:
            return False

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
