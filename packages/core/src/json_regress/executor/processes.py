"""Worker processes on this machine, each with a pipe for tasks and a pipe for results.

A forked copy of a process has only the thread that forked. A lock that another thread held stays
locked for ever, and a thread pool such as torch's waits for threads that are gone. So a worker is
forked only from a process that has exactly one thread, as the command line does. Otherwise it is
a new interpreter, which takes about a tenth of a second longer to start.

`multiprocessing` is not used, because its other ways to start a worker run the caller's script again.
"""

import contextlib
import os
import pickle
import queue
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any, NamedTuple, NoReturn

from json_regress.errors import Failure
from json_regress.executor.forks import can_fork, start_copy

_DIED = "a worker process died, perhaps for lack of memory; --jobs 1 uses the least"
_BOOT = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as w; w.serve_standard_streams()"


class _Worker(NamedTuple):
    tasks: IO[bytes]
    results: IO[bytes]
    kill: Callable[[], object]
    wait: Callable[[], object]


class _Reply(NamedTuple):
    result: Any = None
    error: BaseException | None = None
    understood: bool = True
    """False if the worker could not load the task, as when it is defined in the caller's script."""


class _Job(NamedTuple):
    task: Callable[[Any], Any]
    item: Any
    reply: Future[bytes]


class Processes:
    """A pool of `size` workers. One thread here waits on each, so there is no limit of 61 on Windows."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._workers: list[_Worker] = []
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        # Its threads start with the first task, which is after every worker has been forked.
        self._threads = ThreadPoolExecutor(size)
        try:
            for _ in range(size):
                self._workers.append(_fork(self._workers) if can_fork() else _spawn())
                self._idle.put(self._workers[-1])
        except BaseException as error:
            self.close()
            if not isinstance(error, OSError):
                raise
            cause = f"{size} workers cannot be started: {error.strerror or error}; use fewer --jobs"
            raise Failure("io_error", cause) from error

    def submit(self, task: Callable[[Any], Any], item: Any) -> _Job:
        return _Job(task, item, self._threads.submit(self._ask_a_worker, pickle.dumps((task, item))))

    def result(self, job: _Job) -> Any:
        reply: _Reply = pickle.loads(job.reply.result())
        if not reply.understood:
            return job.task(job.item)
        if reply.error is not None:
            raise reply.error
        return reply.result

    def close(self) -> None:
        """Stop at once. Any task that still runs has a result that nobody will ask for."""
        for worker in self._workers:
            with contextlib.suppress(OSError):
                worker.kill()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            for release in (worker.tasks.close, worker.results.close, worker.wait):
                with contextlib.suppress(OSError):
                    release()

    def _ask_a_worker(self, message: bytes) -> bytes:
        worker = self._idle.get()
        try:
            _send(worker.tasks, message)
            return _receive(worker.results)
        except (OSError, EOFError) as error:
            raise Failure("internal_error", _DIED) from error
        finally:
            self._idle.put(worker)


def _fork(siblings: Sequence[_Worker]) -> _Worker:
    # Text that is still buffered would be printed once by each process.
    _flush_output()
    with contextlib.ExitStack() as on_error:
        their_tasks, tasks = _pipe(on_error)
        results, their_results = _pipe(on_error)

        def serve() -> NoReturn:
            # A worker sees its parent end only if no other process holds that pipe open.
            for worker in siblings:
                worker.tasks.close()
                worker.results.close()
            tasks.close()
            results.close()
            _serve(their_tasks, their_results)

        pid = start_copy(serve)
        on_error.pop_all()
    their_tasks.close()
    their_results.close()
    return _Worker(tasks, results, lambda: os.kill(pid, signal.SIGKILL), lambda: os.waitpid(pid, 0))


def _pipe(cleanup: contextlib.ExitStack) -> tuple[IO[bytes], IO[bytes]]:
    reading, writing = os.pipe()
    return cleanup.enter_context(os.fdopen(reading, "rb")), cleanup.enter_context(os.fdopen(writing, "wb"))


def _spawn() -> _Worker:
    import subprocess

    process = subprocess.Popen(
        [sys.executable, "-c", _BOOT, *map(str, sys.path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=None if sys.__stderr__ else subprocess.DEVNULL,
    )
    assert process.stdin is not None and process.stdout is not None
    return _Worker(process.stdin, process.stdout, process.kill, process.wait)


def serve_standard_streams() -> NoReturn:
    """Run a new interpreter as a worker. What a task prints goes to standard error."""
    tasks, results = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    _serve(tasks, results)


def _serve(tasks: IO[bytes], results: IO[bytes]) -> NoReturn:
    # The parent reports an interrupt, so a worker ends in silence.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        """The pipe closes when the parent ends, even if it was killed, and even in mid-task."""
        try:
            while True:
                inbox.put(_receive(tasks))
        finally:
            os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    try:
        while True:
            reply = _run(inbox.get())
            _flush_output()
            _send(results, reply)
    finally:
        os._exit(1)


def _run(message: bytes) -> bytes:
    try:
        task, item = pickle.loads(message)
    except (ImportError, AttributeError):
        return pickle.dumps(_Reply(understood=False))
    try:
        return pickle.dumps(_Reply(task(item)))
    except BaseException as error:
        try:
            return pickle.dumps(_Reply(error=error))
        except Exception:
            return pickle.dumps(_Reply(error=RuntimeError(f"{type(error).__name__}: {error}")))


def _send(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(len(message).to_bytes(8))
    pipe.write(message)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> bytes:
    header = pipe.read(8)
    length = int.from_bytes(header)
    if len(header) < 8 or len(message := pipe.read(length)) < length:
        raise EOFError
    return message


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
