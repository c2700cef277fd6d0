"""Reading ranges of files. Nothing is memory-mapped: a mapped file that shrinks kills the process."""

from typing import IO, Protocol, Self

from json_regress.inputs import Snapshot, Source

_MAX_OPEN = 16


class Storage(Protocol):
    """Bytes that tensors lie in: a file, or a member of an archive."""

    can_seek: bool

    def open(self) -> IO[bytes]: ...

    def read(self, stream: IO[bytes], offset: int, length: int) -> bytes:
        """Exactly `length` bytes, or a `Failure`."""


class PlainFile:
    """A file as it was when its header was read. It can be sent to a worker."""

    can_seek = True

    def __init__(self, source: Source) -> None:
        """Make this before the header is read."""
        self.source = source
        self._snapshot = Snapshot(source)
        self.size = self._snapshot.size

    def open(self) -> IO[bytes]:
        self._snapshot.check()
        return self.source.open()

    def read(self, stream: IO[bytes], offset: int, length: int) -> bytes:
        stream.seek(offset)
        data = stream.read(length)
        if len(data) < length:
            raise self.source.changed()
        return data


class OpenFiles:
    """The streams that one thread has open, so that many small reads share them."""

    def __init__(self) -> None:
        self._streams: dict[Storage, IO[bytes]] = {}

    def read(self, storage: Storage, offset: int, length: int) -> bytes:
        if storage not in self._streams:
            if len(self._streams) == _MAX_OPEN:
                self._streams.pop(next(iter(self._streams))).close()
            self._streams[storage] = storage.open()
        return storage.read(self._streams[storage], offset, length)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for stream in self._streams.values():
            stream.close()
