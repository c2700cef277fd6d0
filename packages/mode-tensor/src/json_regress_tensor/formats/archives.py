"""Zip archives, which hold both npz and torch files. Every byte must belong to a member.

    [header 1][data 1][header 2][data 2][directory of the members][end record]

A zip reader starts from the end record, so it passes over anything that the directory does not list.
After two saves into one open file it sees only the second archive. So the members are checked to lie
back to back, from the first byte to the directory.
"""

import contextlib
import io
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from typing import IO

from json_regress.plugin import Source
from json_regress_tensor.formats.signs import ZIP, hint

MAX_INFLATED_BYTES = 16 << 30
"""For one compressed member. A stored one has no limit."""
_MAX_DEFLATE_RATIO = 1032
_KEPT_BYTES = 1024
"""A member this small is read once and kept: opening it again would cost more."""

_HEADER = struct.Struct("<4s22xHH")
"""What precedes a member's data: a signature, and the lengths of the name and the extra field after it."""
_END_RECORD_BYTES = 22
_IS_ENCRYPTED = 1 << 0
_HAS_DESCRIPTOR = 1 << 3
_DESCRIPTOR_BYTES = (12, 16, 20, 24)
"""A writer that cannot seek puts a member's checksum and sizes after its data, in one of these lengths."""
SAVED_TWICE = "was more than one value saved into the file?"

_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    ValueError,
    NotImplementedError,
    OverflowError,
)


class Archive:
    """A zip file whose members claim no more than it can hold. It closes when it is let go."""

    def __init__(self, source: Source) -> None:
        self.source = source
        with source.open() as stream:
            start = stream.read(64)
            if not start.startswith(ZIP):
                raise source.failure("invalid_input", "it is not a zip archive" + hint(start))
            try:
                self.file = zipfile.ZipFile(str(source.path))
                self._check_members()
                self.data_offsets = self._check_layout(stream)
            except (*_DAMAGE, OSError) as error:
                cause = f"the archive is cut short or damaged: {error}"
                raise source.failure("invalid_input", cause) from None

    def members(self) -> list[zipfile.ZipInfo]:
        """All but the entries for folders."""
        return [info for info in self.file.infolist() if info.file_size or not info.filename.endswith("/")]

    def _check_members(self) -> None:
        room = self.source.size()
        for info in self.file.infolist():
            room -= info.compress_size
            if cause := _fault(info, room):
                raise self.source.failure("invalid_input", f"the member {info.filename!r} {cause}")

    def _check_layout(self, stream: IO[bytes]) -> dict[str, int]:
        """Check that no byte lies outside the members, and return where the data of each starts."""
        data_offsets = {}
        reached = 0
        allowed_gaps: tuple[int, ...] = (0,)
        for info in sorted(self.file.infolist(), key=lambda info: info.header_offset):
            self._check_gap(info.header_offset - reached, allowed_gaps, f"the member {info.filename!r}")
            stream.seek(info.header_offset)
            signature, name_bytes, extra_bytes = _HEADER.unpack(stream.read(_HEADER.size))
            if signature != ZIP[0]:
                raise zipfile.BadZipFile(f"the member {info.filename!r} has no header")
            data_offsets[info.filename] = info.header_offset + _HEADER.size + name_bytes + extra_bytes
            reached = data_offsets[info.filename] + info.compress_size
            allowed_gaps = _DESCRIPTOR_BYTES if info.flag_bits & _HAS_DESCRIPTOR else (0,)
        self._check_gap(self.file.start_dir - reached, allowed_gaps, "the archive's directory")
        stream.seek(-_END_RECORD_BYTES - len(self.file.comment), io.SEEK_END)
        if stream.read(4) != ZIP[1]:
            raise self.source.failure("invalid_input", f"something follows the archive; {SAVED_TWICE}")
        return data_offsets

    def _check_gap(self, gap: int, allowed: tuple[int, ...], place: str) -> None:
        if gap < min(allowed):
            raise zipfile.BadZipFile(f"{place} overlaps the member before it")
        if gap not in allowed:
            cause = f"{gap:,} bytes before {place} belong to no member; {SAVED_TWICE}"
            raise self.source.failure("invalid_input", cause)


def write_archive(members: Iterable[tuple[str, Iterable[bytes | memoryview]]]) -> bytes:
    """An archive of these (name, pieces), not compressed. The same members always give the same bytes."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, pieces in members:
            archive.writestr(zipfile.ZipInfo(name), b"".join(pieces))
    return content.getvalue()


def _fault(info: zipfile.ZipInfo, room: int) -> str | None:
    is_stored = info.compress_type == zipfile.ZIP_STORED
    if info.flag_bits & _IS_ENCRYPTED:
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


class Member:
    """A member as the storage of tensors. It is streamed, and its checksum is verified at its end."""

    __slots__ = ("archive", "info", "kept", "source")
    can_seek = False

    def __init__(self, archive: Archive, info: zipfile.ZipInfo) -> None:
        self.source = archive.source
        self.archive = archive.file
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
