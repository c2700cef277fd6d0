"""Turning the paths that users give, pipes among them, into sources that can be read again."""

import contextlib
import os
import stat
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from json_regress.errors import Failure
from json_regress.source import JSON_LINES, Source

MAX_PIPE_BYTES = 8 << 30


@contextlib.contextmanager
def open_inputs(named: Sequence[tuple[str, str]]) -> Iterator[list[Source]]:
    """A source for each (side, path). Pipes are copied to files that last as long as the block."""
    if sum(name == "-" for _, name in named) > 1:
        raise Failure("usage_error", "only one input can be '-', standard input")
    if not all(name for _, name in named):
        raise Failure("usage_error", "an input's path is empty")
    pipes = {name for _, name in named if name == "-" or _is_pipe(name)}
    # A pipe has no suffix to name its format, so it takes the other side's. `-` is always JSON text.
    suffixes = [Path(name).suffix for side, name in named if side != "rules" and name not in pipes]
    suffix = suffixes[0] if suffixes else ""
    with contextlib.ExitStack() as cleanup:
        sources = []
        for side, name in named:
            if name not in pipes:
                sources.append(Source.from_path(side, name))
                continue
            own = Path(name).suffix or ("" if name == "-" and suffix.lower() not in JSON_LINES else suffix)
            copy = Source(side, name, cleanup.enter_context(scratch_folder()) / f"piped{own}")
            sources.append(_spool(copy))
        yield sources


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A private folder that is removed afterwards."""
    import tempfile

    with tempfile.TemporaryDirectory(prefix="json-regress-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def fingerprint(source: Source) -> tuple[int, ...]:
    """Something that changes when the file is written to. Fails unless it is a file or a folder."""
    if source.path is None:
        return ()
    try:
        info = source.path.stat()
    except OSError as error:
        raise source.failure("io_error", error.strerror or str(error)) from error
    if stat.S_ISDIR(info.st_mode):
        return ()
    if not stat.S_ISREG(info.st_mode):
        raise source.failure("io_error", "is not a regular file")
    return info.st_ino, info.st_size, info.st_mtime_ns


@contextlib.contextmanager
def unchanged(*sources: Source) -> Iterator[None]:
    """Fail if a file was written to during the block, since what was read may be half of each."""
    before = [fingerprint(source) for source in sources]
    yield
    for source, was in zip(sources, before, strict=True):
        if fingerprint(source) != was:
            raise source.failure("io_error", "changed while it was being read")


def _is_pipe(name: str) -> bool:
    return os.path.exists(name) and not os.path.isfile(name) and not os.path.isdir(name)


def _spool(copy: Source) -> Source:
    assert copy.path is not None
    try:
        with (
            open(
                sys.stdin.fileno() if copy.name == "-" else copy.name, "rb", closefd=copy.name != "-"
            ) as pipe,
            copy.path.open("xb") as file,
        ):
            while chunk := pipe.read(1 << 20):
                if file.tell() + len(chunk) > MAX_PIPE_BYTES:
                    raise copy.failure("io_error", f"a pipe may carry at most {MAX_PIPE_BYTES >> 30} GiB")
                file.write(chunk)
    except OSError as error:
        raise copy.failure("io_error", f"cannot be copied to a temporary file: {error.strerror}") from error
    return copy
