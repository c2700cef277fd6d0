"""One side of a comparison: a file, a folder or a value in memory. And the check that a file held still."""

import contextlib
import functools
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any, BinaryIO, Self

import msgspec

from json_regress import values
from json_regress.errors import ErrorCode, Failure

JSON_LINES = (".jsonl", ".ndjson")
"""The suffixes of JSON Lines, in every mode."""
COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")
"""The suffixes that may follow that of a text format."""


class Source(msgspec.Struct, frozen=True, dict=True):
    """What a mode reads. A file source can be read many times, and sent to a worker.

    source = Source.from_path("expected", "golden.bin")
    if source.head(4) != b"GGUF":
        raise source.failure("invalid_input", "this is not a GGUF file")
    """

    side: str
    """`expected` or `actual`; `rules`, `bundle` or a command's own word for other inputs."""
    name: str
    """What the user called it. For messages only: in a replay nothing is there."""
    path: Path | None = None
    """The absolute path of a regular file or a folder, or None for a value in memory."""
    value: Any = None
    member: str = ""
    """Its relative path, if it is one file among those of a directory."""
    is_listed_file: bool = False
    """Whether its directory's listing showed a regular file, which spares asking again for each mode."""
    fetch: Callable[[str, Path], None] | None = None
    """For a file that came from a URL, what downloads a `sibling` to the given path."""

    @classmethod
    def from_path(cls, side: str, path: str | Path) -> "Source":
        """A file or a folder. A relative path is resolved now, against the working directory."""
        return cls(side, str(path), Path(path).absolute())

    @classmethod
    def from_value(cls, side: str, value: object) -> "Source":
        """A Python value, which is held and not copied."""
        return cls(side, f"the {side} value", None, value)

    @property
    def in_memory(self) -> bool:
        return self.path is None

    @functools.cached_property
    def tree(self) -> values.Tree:
        """The value in memory, walked once however many modes ask."""
        return values.walk(self.value)

    @property
    def is_folder(self) -> bool:
        return not self.is_listed_file and self.path is not None and self.path.is_dir()

    def has_suffix(self, *suffixes: str) -> bool:
        """Whether this is a path that ends in one of these lower-case suffixes, in any case."""
        return self._lower_names[0].endswith(suffixes)

    def has_text_suffix(self, *suffixes: str) -> bool:
        """As `has_suffix`, but `.jsonl` also stands for `.jsonl.gz`. Read such a file with `open_text`."""
        return self._lower_names[1].endswith(suffixes)

    @functools.cached_property
    def _lower_names(self) -> tuple[str, str]:
        """The file's name, with and without the suffix of a compression. Every mode asks, for every file."""
        name = self.path.name.lower() if self.path else ""
        return name, name.rpartition(".")[0] if name.endswith(COMPRESSED) else name

    def open(self) -> BinaryIO:
        """The file's bytes as they are stored. For text, `open_text` also handles the encoding."""
        path = self._real_path()
        try:
            # Opening a named pipe would wait for ever.
            if not stat.S_ISREG(path.stat().st_mode):
                raise self.failure("io_error", "is not a regular file")
            return path.open("rb")
        except OSError as error:
            raise self.failure("io_error", error.strerror or str(error)) from error

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read()

    def head(self, size: int = 8) -> bytes:
        """The first `size` bytes, by which a format is known, or fewer if the file is shorter."""
        with self.open() as file:
            return file.read(size)

    def chunks(self, size: int = 1 << 20) -> Iterator[bytes]:
        """The file's bytes, `size` at a time."""
        with self.open() as file:
            while chunk := file.read(size):
                yield chunk

    def size(self) -> int:
        return self._real_path().stat().st_size

    def child(self, relative: str) -> "Source":
        """A file in this folder."""
        child = self._below(self.name, self._real_path(), relative)
        return msgspec.structs.replace(child, member=relative)

    def sibling(self, relative: str) -> "Source":
        """A file that this one names, such as a shard. It must lie in or below the same folder."""
        sibling = self._below(os.path.dirname(self.name), self._real_path().parent, relative)
        if self.fetch and not sibling._real_path().exists():
            self.fetch(relative, sibling._real_path())
        return sibling

    def failure(self, code: ErrorCode, message: str, **location: Any) -> Failure:
        """An error that names this source. `location` adds to the side: a line, a row, a path."""
        return Failure(code, f"{self.name}: {message}", {"side": self.side, **location})

    def changed(self) -> Failure:
        """The error for a file that was written to meanwhile, as when a read comes up short."""
        return self.failure("io_error", "changed while it was being read")

    def _below(self, name: str, folder: Path, relative: str) -> "Source":
        if not stays_inside(relative):
            raise self.failure("invalid_input", f"the file name {relative!r} leads out of its folder")
        return Source(self.side, os.path.join(name, relative), folder / relative)

    def _real_path(self) -> Path:
        if self.path is None:
            raise self.failure("invalid_input", "this mode reads files, not values in memory")
        return self.path


def stays_inside(relative: str) -> bool:
    """Whether a name from untrusted input stays below the folder that it is joined to."""
    path = PurePath(relative)
    return bool(path.parts) and not path.anchor and ".." not in path.parts and "\0" not in relative


def fingerprint(source: Source) -> tuple[int, ...]:
    """A file's inode, size and time, which change when it is written to. A folder or a value has none.

    It fails for anything else, so it also serves to check that an input exists.
    """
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


class Snapshot:
    """A file as it was at one moment. What is read across a write may be half of each version.

    A reader that comes back to a file takes a snapshot before it first reads. Each `with` block
    then fails at its end if the file has changed since:

        snapshot = Snapshot(source)
        header = read_header(source)
        with snapshot:
            body = read_body(source, header)
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self._fingerprint = fingerprint(source)
        self._sent_to_worker = False

    @property
    def size(self) -> int:
        """How many bytes the file had."""
        return self._fingerprint[1]

    def check(self) -> None:
        """Raise a `Failure` if the file has changed."""
        now = fingerprint(self.source)
        if now == self._fingerprint:
            return
        # Another machine may see other inodes and times for the same file, so a worker goes by the
        # size. The process that sent it the work still checks the rest.
        if self._sent_to_worker and now and now[1] == self.size:
            return
        raise self.source.changed()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _sent_to_worker=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        # A file that was being rewritten often looks damaged too, and the change is the real cause.
        if error is None or isinstance(error, Failure):
            self.check()


@contextlib.contextmanager
def unchanged(*sources: Source) -> Iterator[None]:
    """Fail if any of these files is written to during the block: `with unchanged(expected, actual)`."""
    snapshots = [Snapshot(source) for source in sources if source.path is not None]
    try:
        yield
    except Failure:
        # As for a `Snapshot`, a change is the real cause of what looks like damage.
        _check_all(snapshots)
        raise
    _check_all(snapshots)


def _check_all(snapshots: list[Snapshot]) -> None:
    for snapshot in snapshots:
        snapshot.check()
