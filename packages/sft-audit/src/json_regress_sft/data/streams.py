"""Opening a text file, which may be compressed, as UTF-8."""

import codecs
import contextlib
import io
import json
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

from json_regress.plugin import Source

_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bz2",
    b"\xfd7zXZ\0": "xz",
    b"(\xb5/\xfd": "zstd",
    b"P*M\x18": "zstd",  # a skippable frame, with which pzstd starts
}
_BUFFER = 1 << 20
_BLOCK = 8 << 20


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
    kind = compression(head(source))
    with source.open() as file, contextlib.ExitStack() as cleanup:
        stream: Any = _ReadAhead(_decompress(source, file, kind, cleanup), cleanup) if kind else file
        reader = io.BufferedReader(stream, _BUFFER)
        encoding = json.detect_encoding(reader.peek(4)[:4])
        if encoding == "utf-8-sig":
            reader.read(len(codecs.BOM_UTF8))
        elif encoding != "utf-8":
            text = io.TextIOWrapper(reader, encoding, newline="")
            reader = io.BufferedReader(_ReadAhead(lambda: text.read(_BUFFER).encode(), cleanup), _BUFFER)
        try:
            yield reader
        except UnicodeError:
            raise source.failure("invalid_json", f"the text is not valid {encoding}") from None
        except OSError as error:
            raise source.failure("io_error", error.strerror or str(error)) from None
        finally:
            check_size(source, file, size)


def _decompress(
    source: Source, file: BinaryIO, kind: str, cleanup: contextlib.ExitStack
) -> Callable[[], bytes]:
    """Arrow inflates a whole block without the interpreter lock. It has no xz."""
    import pyarrow

    if kind == "xz":
        blocks = _xz_blocks(file)
    else:
        stream = cleanup.enter_context(pyarrow.input_stream(str(source.path), compression=kind))
        blocks = iter(lambda: bytes(stream.read(_BLOCK)), b"")

    def read_block() -> bytes:
        try:
            return next(blocks, b"")
        except (OSError, EOFError, pyarrow.ArrowException) as error:
            raise source.failure("invalid_input", f"the {kind} stream is cut or damaged: {error}") from None

    return read_block


def _xz_blocks(file: BinaryIO) -> Iterator[bytes]:
    """Every stream of the file. `lzma.open` ends in silence at padding, or at a damaged later stream."""
    import lzma

    decompressor = None
    data = b""
    while (decompressor and not decompressor.needs_input) or (data := data or file.read(_BUFFER)):
        if decompressor is None and not (data := data.lstrip(b"\0")):
            continue
        decompressor = decompressor or lzma.LZMADecompressor(lzma.FORMAT_XZ)
        try:
            block, data = decompressor.decompress(data, _BLOCK), b""
        except lzma.LZMAError as error:
            raise OSError(str(error)) from None
        if decompressor.eof:
            data, decompressor = decompressor.unused_data, None
        if block:
            yield block
    if decompressor:
        raise EOFError("it ends before its end marker")


class _ReadAhead(io.RawIOBase):
    """Reads the next block on another core while this one is parsed."""

    def __init__(self, read_block: Callable[[], bytes], cleanup: contextlib.ExitStack) -> None:
        self._background = cleanup.enter_context(ThreadPoolExecutor(1))
        self._read_block = read_block
        self._next = self._background.submit(read_block)
        self._block = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._block.readinto(buffer):
            return count
        self._block = io.BytesIO(self._next.result())
        self._next = self._background.submit(self._read_block)
        return self._block.readinto(buffer)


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
