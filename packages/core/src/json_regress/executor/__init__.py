"""One interface for running independent tasks: here, in local processes, or on a Dask cluster."""

import collections
import functools
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, Protocol, Self, TypeVar

from json_regress.errors import Failure
from json_regress.executor.forks import all_hold as all_hold
from json_regress.executor.forks import can_fork as can_fork

Item = TypeVar("Item")
Result = TypeVar("Result")

# Below this many bytes of input, starting processes costs more than they save.
WORTH_PROCESSES = 24 << 20
MAX_JOBS = 256
_MAX_DEFAULT_JOBS = 8
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


class Pool(Protocol):
    """Workers of either kind. `size` is how many tasks they run at once."""

    size: int

    def submit(self, task: Callable[[Any], Any], item: Any) -> Any: ...
    def result(self, future: Any) -> Any: ...
    def close(self) -> None: ...


def on_threads(work: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    """`map` on several threads, for work that releases the interpreter lock, as numpy and Arrow do.

    >>> list(on_threads(abs, [-1, 2], threads=2))
    [1, 2]
    """
    items = list(items)
    if min(threads, len(items)) < 2:
        yield from map(work, items)
        return
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(threads)
    is_abandoned = False
    try:
        yield from pool.map(work, items)
    except GeneratorExit:
        # The garbage collector may close this while a thread is being started, and a wait would never end.
        is_abandoned = True
        raise
    finally:
        pool.shutdown(wait=not is_abandoned, cancel_futures=True)


class Executor:
    """Runs tasks on `jobs` local processes, or on the Dask cluster at the address `dask`.

    With neither, it uses the cores where the work is large enough. It may be used from any thread,
    and in a script that has no `__main__` guard. `Executor(1)` needs no closing.

        with Executor(jobs=2) as executor:
            sizes = list(executor.map(os.path.getsize, paths, size=1 << 30))
    """

    def __init__(self, jobs: int | None = None, dask: str | None = None) -> None:
        if jobs is not None and dask is not None:
            raise Failure("usage_error", "--jobs and --dask exclude each other")
        if jobs is not None and not (isinstance(jobs, int) and 1 <= jobs <= MAX_JOBS):
            raise Failure("usage_error", f"--jobs must be from 1 to {MAX_JOBS}")
        self._jobs = jobs
        self._pool: Pool | None = None
        if dask is not None:
            from json_regress.executor.cluster import Cluster

            self._pool = Cluster(dask)

    @property
    def threads(self) -> int:
        """How many threads a task that releases the interpreter lock may use here."""
        return self._jobs or min(usable_cores(), _MAX_DEFAULT_JOBS)

    def workers(self, size: int) -> int:
        """How many tasks `map` would run at once for `size` bytes of input."""
        if self._pool is not None:
            return self._pool.size
        if self._jobs is not None:
            return self._jobs
        # In a frozen or an embedded program, there may be no Python to start.
        has_python = os.path.basename(sys.executable or "").lower().startswith(("python", "pypy"))
        return self.threads if size >= WORTH_PROCESSES and has_python else 1

    def start(self, size: int) -> None:
        """Start the workers for `size` bytes of input, if it deserves any. `map` does so by itself.

        Workers start quickest from a process that has no threads yet. So call this before using a
        library that starts some, as pyarrow does.
        """
        if self._pool is None and (workers := self.workers(size)) > 1:
            from json_regress.executor.processes import Processes

            self._pool = Processes(workers)

    def map(self, task: Callable[[Item], Result], items: Iterable[Item], size: int) -> Iterator[Result]:
        """Yield `task(item)` in order, taking only a few items ahead.

        `size` is about how many bytes all the tasks read. Tasks, items and results must pickle, and
        paths in them must be absolute. A task's exception is raised here, in its turn.
        """
        self.start(size)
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

    def __reduce__(self) -> tuple[type[Self], tuple[int]]:
        # A worker is already one of several, so an executor that is sent to it does its tasks there.
        return type(self), (1,)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool is not None:
            self._pool.close()
            self._pool = None


def batched(items: Iterable[Item], weight: int, weigh: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Put consecutive items in lists, each of which ends once `weigh` has summed to `weight` over it.

    >>> list(batched(["ab", "c", "defg", "h"], 3, len))
    [['ab', 'c'], ['defg'], ['h']]
    """
    batch: list[Item] = []
    held = 0
    for item in items:
        batch.append(item)
        held += weigh(item)
        if held >= weight:
            yield batch
            batch, held = [], 0
    if batch:
        yield batch


@functools.cache
def keep_scratch_memory(mib: int = 16) -> None:
    """Let glibc reuse buffers of up to `mib` MiB, which is at most 31, instead of faulting each one in anew.

    It does so once it has seen a larger block freed (mallopt(3), "dynamic mmap threshold"), as it would
    after any numpy arithmetic on large arrays. This block is never written to, so it costs little.
    """
    bytes(mib << 20)


def usable_cores() -> int:
    """How many cores this process can keep busy, given its affinity and its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *_cpu_quotas(_CGROUPS)])


@functools.cache
def _cpu_quotas(root: Path) -> list[int]:
    """The quota, in cores, of this process's control group and of each group above it that has one."""
    try:
        memberships = _OWN_CGROUPS.read_text().splitlines()
    except OSError:
        return []
    quotas = []
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if not controllers:
            mount, names = root, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, names = root / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        relative = PurePosixPath(group.lstrip("/"))
        for folder in (relative, *relative.parents):
            try:
                quota, period = map(int, " ".join((mount / folder / n).read_text() for n in names).split())
            except (OSError, ValueError):
                continue  # The group is not visible from here, or its quota is "max".
            if quota > 0:
                quotas.append(math.ceil(quota / period))
    return quotas
