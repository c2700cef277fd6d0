"""One side of a comparison: a file, a folder or a value in memory."""

import stat
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any, BinaryIO

import msgspec

from json_regress.errors import ErrorCode, Failure

JSON_LINES = (".jsonl", ".ndjson")
"""The suffixes of JSON Lines, in every mode."""


class Source(msgspec.Struct, frozen=True):
    """What a mode reads. A file source can be read many times, and sent to a worker."""

    side: str
    """`expected` or `actual`; `rules`, `bundle` or a command's own word for other inputs."""
    name: str
    """What the user called it. For messages only: in a replay nothing is there."""
    path: Path | None = None
    """The absolute path of a regular file or a folder, or None for a value in memory."""
    value: Any = None
    member: str = ""
    """Its relative path, if it is one file among those of a directory."""

    @classmethod
    def from_path(cls, side: str, path: str | Path) -> "Source":
        return cls(side, str(path), Path(path).absolute())

    @classmethod
    def from_value(cls, side: str, value: object) -> "Source":
        return cls(side, f"the {side} value", None, value)

    @property
    def in_memory(self) -> bool:
        return self.path is None

    @property
    def is_folder(self) -> bool:
        return self.path is not None and self.path.is_dir()

    def has_suffix(self, *suffixes: str) -> bool:
        """Whether this is a path that ends in one of these lower-case suffixes, in any case."""
        return self.path is not None and self.path.name.lower().endswith(suffixes)

    def open(self) -> BinaryIO:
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

    def chunks(self, size: int = 1 << 20) -> Iterator[bytes]:
        with self.open() as file:
            while chunk := file.read(size):
                yield chunk

    def size(self) -> int:
        return self._real_path().stat().st_size

    def child(self, relative: str) -> "Source":
        """A file in this folder."""
        child = self._below(Path(self.name), self._real_path(), relative)
        return msgspec.structs.replace(child, member=relative)

    def sibling(self, relative: str) -> "Source":
        """A file that this one names, such as a shard. It must lie in or below the same folder."""
        return self._below(Path(self.name).parent, self._real_path().parent, relative)

    def failure(self, code: ErrorCode, message: str, **location: Any) -> Failure:
        """An error that names this source. `location` adds to the side: a line, a row, a path."""
        return Failure(code, f"{self.name}: {message}", {"side": self.side, **location})

    def _below(self, name: Path, folder: Path, relative: str) -> "Source":
        if not stays_inside(relative):
            raise self.failure("invalid_input", f"the file name {relative!r} leads out of its folder")
        return Source(self.side, str(name / relative), folder / relative)

    def _real_path(self) -> Path:
        if self.path is None:
            raise self.failure("invalid_input", "this mode reads files, not values in memory")
        return self.path


def stays_inside(relative: str) -> bool:
    """Whether a name from untrusted input stays below the folder that it is joined to."""
    path = PurePath(relative)
    return bool(path.parts) and not path.anchor and ".." not in path.parts and "\0" not in relative
