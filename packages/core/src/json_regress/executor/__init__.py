"""One interface for running independent tasks: here, in local processes, or on a Dask cluster."""

import collections
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, Self, TypeVar

from json_regress.errors import Failure

Item = TypeVar("Item")
Result = TypeVar("Result")

# Below this many bytes of input, starting processes costs more than they save.
WORTH_PROCESSES = 24 << 20
MAX_JOBS = 256


class Pool(Protocol):
    size: int

    def submit(self, task: Callable[[Any], Any], item: Any) -> Any: ...
    def result(self, future: Any) -> Any: ...
    def close(self) -> None: ...


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def batched(items: Iterable[Item], weight: int, weigh: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Consecutive items in lists, each of which ends once it has reached `weight`."""
    batch: list[Item] = []
    held = 0
    for item in items:
        batch.append(item)
        if (held := held + weigh(item)) >= weight:
            yield batch
            batch, held = [], 0
    if batch:
        yield batch


class Executor:
    """Use as `with Executor(jobs, dask) as executor`. `Executor(1)` needs no closing.

    `jobs=None` uses the cores where the work is large enough, and where processes can be forked:
    other ways to start one import the caller's script again, which is the caller's choice to make.
    """

    def __init__(self, jobs: int | None = None, dask: str | None = None) -> None:
        if jobs is not None and dask is not None:
            raise Failure("usage_error", "--jobs and --dask exclude each other")
        if jobs is not None and not 1 <= jobs <= MAX_JOBS:
            raise Failure("usage_error", f"--jobs must be from 1 to {MAX_JOBS}")
        self._jobs = jobs
        self._pool: Pool | None = None
        if dask is not None:
            from json_regress.executor.cluster import Cluster

            self._pool = Cluster(dask)

    @property
    def threads(self) -> int:
        """How many threads a task that releases the interpreter lock may use here."""
        return self._jobs or min(usable_cores(), 8)

    def workers(self, size: int) -> int:
        """How many tasks `map` would run at once for `size` bytes of input."""
        if self._pool is not None:
            return self._pool.size
        if self._jobs is not None:
            return self._jobs
        if size < WORTH_PROCESSES or sys.platform != "linux":
            return 1
        import multiprocessing

        return 1 if multiprocessing.current_process().daemon else self.threads

    def map(self, task: Callable[[Item], Result], items: Iterable[Item], size: int) -> Iterator[Result]:
        """Yield `task(item)` in order, taking only a few items ahead.

        `size` is about how many bytes all the tasks read. Tasks, items and results must pickle, and
        paths in them must be absolute. A task's exception is raised here, in its turn.
        """
        if self._pool is None and (workers := self.workers(size)) > 1:
            from json_regress.executor.processes import Processes

            self._pool = Processes(workers)
        if self._pool is None:
            yield from map(task, items)
            return
        pending: collections.deque[Any] = collections.deque()
        for item in items:
            pending.append(self._pool.submit(task, item))
            if len(pending) > 2 * self._pool.size:
                yield self._pool.result(pending.popleft())
        while pending:
            yield self._pool.result(pending.popleft())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool is not None:
            self._pool.close()
            self._pool = None
