"""Opening a text file, which may be compressed, as UTF-8."""

import codecs
import contextlib
import io
import json
import os
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from json_regress.plugin import Source

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "xz", b"(\xb5/\xfd": "zstd"}
_BUFFER = 1 << 20


def head(source: Source) -> bytes:
    with source.open() as file:
        return file.read(8)


def compression(first_bytes: bytes) -> str | None:
    return next((name for magic, name in _COMPRESSIONS.items() if first_bytes.startswith(magic)), None)


def is_plain(first_bytes: bytes) -> bool:
    """Whether the file's bytes are its UTF-8 text, so that a reader can start in the middle."""
    return not compression(first_bytes) and json.detect_encoding(first_bytes[:4]).startswith("utf-8")


def check_size(source: Source, file: BinaryIO, size: int) -> None:
    """Refuse a file that no longer has the size that it had when the audit began."""
    now = os.fstat(file.fileno()).st_size
    if now != size:
        raise source.failure("io_error", f"the file {'shrank' if now < size else 'grew'} while it was read")


@contextlib.contextmanager
def open_text(source: Source, size: int) -> Iterator[io.BufferedReader]:
    """The text as UTF-8, from after any byte-order mark. A damaged stream is a `Failure`."""
    with source.open() as file:
        kind = compression(file.read(8))
        file.seek(0)
        stream, own_errors = _decompressed(file, kind)
        errors: tuple[type[Exception], ...] = (OSError, EOFError, *own_errors)
        try:
            reader = io.BufferedReader(stream, _BUFFER)
            encoding = json.detect_encoding(reader.peek(4)[:4])
            if encoding == "utf-8-sig":
                reader.read(len(codecs.BOM_UTF8))
            elif encoding != "utf-8":
                reader = io.BufferedReader(_AsUtf8(reader, encoding), _BUFFER)
            yield reader
        except UnicodeError:
            raise source.failure("invalid_json", f"the text is not valid {encoding}") from None
        except errors as error:
            cause = f"the {kind} stream is cut or damaged: {error}" if kind else str(error)
            raise source.failure("io_error", cause) from None
        check_size(source, file, size)


def _decompressed(file: BinaryIO, kind: str | None) -> tuple[Any, tuple[type[Exception], ...]]:
    """The stream, and what it raises when damaged beside OSError and EOFError."""
    if kind == "gzip":
        import gzip

        return gzip.open(file), (zlib.error,)
    if kind == "bz2":
        import bz2

        return bz2.open(file), ()
    if kind == "xz":
        import lzma

        return lzma.open(file), (lzma.LZMAError,)
    if kind == "zstd":
        import pyarrow

        return pyarrow.CompressedInputStream(file, kind), (pyarrow.ArrowException,)
    return file, ()


class _AsUtf8(io.RawIOBase):
    def __init__(self, stream: io.BufferedReader, encoding: str) -> None:
        self._text = io.TextIOWrapper(stream, encoding, newline="")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._text.read(len(buffer) // 4 or 1).encode()
        buffer[: len(data)] = data
        return len(data)


def count_units(source: Source, most: int) -> int:
    """The file's length in UTF-16 code units. Reading stops soon after `most`."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    units = 0
    with open_text(source, source.size()) as text:
        while units <= most and (block := text.read(1 << 16)):
            units += utf16_length(decoder.decode(block))
    return units


def utf16_length(text: str) -> int:
    return len(text.encode("utf-16-le", "surrogatepass")) // 2
