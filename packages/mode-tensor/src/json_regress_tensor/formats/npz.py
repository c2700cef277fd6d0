"""The npz format: a zip archive of npy files. Members are streamed, and their checksums verified."""

import contextlib
import io
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO

from json_regress.plugin import Source
from json_regress_tensor.formats.npy import npy_tensor
from json_regress_tensor.formats.signs import ZIP, hint
from json_regress_tensor.model.tensors import Tensor, Unreadable

MAX_INFLATED_BYTES = 16 << 30
"""For one compressed member. A stored one has no limit."""
_MAX_DEFLATE_RATIO = 1032
_KEPT_BYTES = 1024
"""A member this small is read once and kept: opening it again would cost more."""

_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    ValueError,
    NotImplementedError,
    OverflowError,
)


def read_npz(source: Source) -> dict[str, Tensor]:
    archive = open_archive(source)
    tensors: dict[str, Tensor] = {}
    for info in archive.infolist():
        if info.filename.endswith("/") and not info.file_size:
            continue
        name = info.filename.removesuffix(".npy")
        if name in tensors:
            raise source.failure("invalid_input", f"the archive holds {name!r} twice", tensor=name)
        if name == info.filename:
            tensors[name] = Unreadable("it is not an npy file")
            continue
        member = _Member(source, archive, info)
        with member.open() as stream, member.refusing_damage():
            tensors[name] = npy_tensor(stream.read, member, info.file_size)
    return tensors


def open_archive(source: Source) -> zipfile.ZipFile:
    """A zip file whose members claim no more than it can hold. It closes when it is let go."""
    with source.open() as stream:
        start = stream.read(64)
    if not start.startswith(ZIP):
        raise source.failure("invalid_input", "it is not a zip archive" + hint(start))
    try:
        archive = zipfile.ZipFile(str(source.path))
    except (*_DAMAGE, OSError) as error:
        raise source.failure("invalid_input", f"the archive is cut short or damaged: {error}") from None
    room = source.size()
    for info in archive.infolist():
        room -= info.compress_size
        if cause := _fault(info, room):
            raise source.failure("invalid_input", f"the member {info.filename!r} {cause}")
    return archive


def _fault(info: zipfile.ZipInfo, room: int) -> str | None:
    is_stored = info.compress_type == zipfile.ZIP_STORED
    if info.flag_bits & 1:
        return "is encrypted"
    if not is_stored and info.compress_type != zipfile.ZIP_DEFLATED:
        return "is compressed by a method other than deflate"
    most = info.compress_size * (1 if is_stored else _MAX_DEFLATE_RATIO)
    if room < 0 or info.header_offset < 0 or info.file_size > most:
        return f"claims {info.file_size:,} bytes, more than the archive can hold"
    if is_stored and info.file_size < info.compress_size:
        return "holds more bytes than it declares"
    if not is_stored and info.file_size > MAX_INFLATED_BYTES:
        return f"inflates to more than {MAX_INFLATED_BYTES >> 30} GiB; save it without compression"
    return None


class _Member:
    __slots__ = ("archive", "info", "kept", "source")
    can_seek = False

    def __init__(self, source: Source, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> None:
        self.source = source
        self.archive = archive
        self.info = info
        self.kept: bytes | None = None

    def open(self) -> IO[bytes]:
        if self.kept is None:
            with self.refusing_damage():
                if self.info.file_size > _KEPT_BYTES:
                    return self.archive.open(self.info)
                with self.archive.open(self.info) as stream:
                    self.kept = stream.read(_KEPT_BYTES + 1)
        return io.BytesIO(self.kept)

    def read(self, stream: IO[bytes], offset: int, length: int) -> bytes:
        with self.refusing_damage():
            if offset < stream.tell():
                stream.seek(0)
            # Seeking forward would turn the checksum off.
            while (gap := offset - stream.tell()) and stream.read(min(gap, 1 << 20)):
                pass
            data = stream.read(length)
            if len(data) < length:
                raise EOFError
            return data

    @contextlib.contextmanager
    def refusing_damage(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            cause = f"the member {self.info.filename!r}: {str(error) or 'it is cut short'}"
            raise self.source.failure("invalid_input", cause) from None
