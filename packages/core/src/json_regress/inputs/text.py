"""Opening a text file as UTF-8, whatever encoding and compression it was saved with."""

import codecs
import contextlib
import io
import json
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, BinaryIO

from json_regress.inputs.source import Source

if TYPE_CHECKING:
    from concurrent.futures import Executor

_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    # Plain text can start with "BZh", so the block size and the start of the next marker count too.
    **{b"BZh%d%b" % (level, marker): "bz2" for level in range(1, 10) for marker in (b"1", b"\x17")},
    b"\xfd7zXZ\0": "xz",
    b"(\xb5/\xfd": "zstd",
    b"P*M\x18": "zstd",  # This is a skippable frame, with which pzstd starts its files.
}
_MAGICS = tuple(_COMPRESSIONS)
_BUFFER_BYTES = 1 << 16
_INPUT_BYTES = 1 << 20
_BLOCK_BYTES = 8 << 20
MAX_EXPANSION = 500
"""How many times its own size a file may expand to. Data that is not one thing repeated stays far below."""
FREE_BYTES = 64 << 20
"""Any file may expand to this much."""


def compression_of(head: bytes) -> str | None:
    """`gzip`, `bz2`, `xz`, `zstd` or None, for a file that starts so: `compression_of(source.head())`."""
    if not head.startswith(_MAGICS):
        return None
    return next(name for magic, name in _COMPRESSIONS.items() if head.startswith(magic))


def is_plain_utf8(head: bytes) -> bool:
    """Whether a file that starts so is its own UTF-8 text, so that a reader can start in the middle."""
    return not compression_of(head) and json.detect_encoding(head[:4]).startswith("utf-8")


@contextlib.contextmanager
def open_expanded(source: Source, free_bytes: int = FREE_BYTES) -> Iterator[io.BufferedReader]:
    """Give a stream of the file's bytes. A compressed file is expanded as it is read, a few MiB at a time.

    A stream that is cut or damaged is a `Failure`, and so is one that expands to more than `free_bytes`
    and to more than `MAX_EXPANSION` times its size.
    """
    with source.open() as file, contextlib.ExitStack() as cleanup:
        stream: Any = file
        if compression := compression_of(stream.peek(8)):
            stream = _as_stream(_decompressed(source, file, compression, free_bytes), cleanup)
        yield stream


@contextlib.contextmanager
def open_text(source: Source, free_bytes: int = FREE_BYTES) -> Iterator[io.BufferedReader]:
    """As `open_expanded`, but give the file's text as UTF-8 bytes, from after any byte-order mark.

    UTF-16 and UTF-32 are converted. Bytes that are not valid UTF-8 pass through, so that the parser
    can name their line.

        with open_text(source) as text:
            header = text.readline(1000)
    """
    with open_expanded(source, free_bytes) as text, contextlib.ExitStack() as cleanup:
        encoding = json.detect_encoding(text.peek(4)[:4])
        if encoding == "utf-8-sig":
            text.read(len(codecs.BOM_UTF8))
        elif encoding != "utf-8":
            text = _as_stream(_converted(source, text, encoding), cleanup)
        try:
            yield text
        except OSError as error:
            raise source.failure("io_error", error.strerror or str(error)) from None


def as_utf8(data: bytes, source: Source) -> bytes:
    """What `open_text` would give for these bytes of `source`. Plain UTF-8 is not copied."""
    encoding = json.detect_encoding(data[:4])
    if encoding.startswith("utf-8"):
        return data.removeprefix(codecs.BOM_UTF8)
    return b"".join(_converted(source, io.BytesIO(data), encoding))


def _converted(source: Source, file: BinaryIO, encoding: str) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)()
    offset = 0
    while True:
        block = file.read(1 << 20)
        offset += len(block)
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            # The error's bytes end where the block does, but may begin in the block before.
            at = offset - len(error.object) + error.start
            raise source.failure("invalid_json", f"byte {at}: the text is not valid {encoding}") from None
        except UnicodeError:
            raise source.failure("invalid_json", f"the text is not valid {encoding}") from None
        if text:
            yield text.encode()
        if not block:
            return


def _decompressed(source: Source, file: BinaryIO, compression: str, free_bytes: int) -> Iterator[bytes]:
    """Expand every stream of the file, since compressed files that were joined are one valid file.

    `bz2.open` and `lzma.open` end in silence at a later stream that is damaged, which loses rows.
    """
    new_stream, codec_error = _codec(compression)
    expanded = 0

    def read() -> bytes:
        # The limit grows with what has been read, so the first pieces are small.
        return file.read(min(max(file.tell(), _BUFFER_BYTES), _INPUT_BYTES))

    try:
        data = b""
        while data or (data := read()):
            # In xz, zero bytes may pad the gap between two streams.
            if compression == "xz" and not (data := data.lstrip(b"\0")):
                continue
            stream = new_stream()
            while not stream.eof:
                if stream.needs_input and not data and not (data := read()):
                    raise EOFError("it ends before its end marker")
                if block := stream.decompress(data, _BLOCK_BYTES):
                    expanded += len(block)
                    if expanded > max(free_bytes, MAX_EXPANSION * file.tell()):
                        cause = f"it expands to over {MAX_EXPANSION} times its size"
                        raise source.failure("invalid_input", f"{cause}: if that is meant, unpack it first")
                    yield block
                data = b""
            data = stream.unused_data
    except (EOFError, codec_error) as error:
        cause = f"the {compression} stream is cut or damaged: {error}"
        raise source.failure("invalid_input", cause) from None


def _codec(compression: str) -> tuple[Callable[[], Any], Any]:
    """What makes a decompressor for one stream, and the class of the error that it raises."""
    if compression == "gzip":
        # ISA-L is twice as fast as zlib, and expands a whole block without the interpreter lock.
        from isal import igzip_lib

        return lambda: igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP), igzip_lib.IsalError
    if compression == "bz2":
        import bz2

        return bz2.BZ2Decompressor, OSError
    if compression == "xz":
        import lzma

        return lzma.LZMADecompressor, lzma.LZMAError
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd.ZstdDecompressor, zstd.ZstdError


def _as_stream(blocks: Iterator[bytes], cleanup: contextlib.ExitStack) -> io.BufferedReader:
    from concurrent.futures import ThreadPoolExecutor

    background = ThreadPoolExecutor(1)

    @cleanup.push
    def stop(kind: type[BaseException] | None, *_: object) -> None:
        # A reader that was abandoned is closed by the garbage collector, in any thread and under any lock,
        # even the one that joining a thread needs. To wait there could be to wait for ever.
        background.shutdown(wait=kind is not GeneratorExit)

    return io.BufferedReader(_ReadAhead(blocks, background), _BUFFER_BYTES)


class _ReadAhead(io.RawIOBase):
    """A stream of these blocks. It makes the next one on another core while this one is parsed."""

    def __init__(self, blocks: Iterator[bytes], background: "Executor") -> None:
        self._blocks = blocks
        self._background = background
        self._current = io.BytesIO()
        self._next = background.submit(next, blocks, b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        """Fill the buffer even from tiny blocks, so that one `peek` sees a whole byte-order mark."""
        filled = self._current.readinto(buffer)
        while filled < len(buffer) and (block := self._next.result()):
            self._next = self._background.submit(next, self._blocks, b"")
            self._current = io.BytesIO(block)
            filled += self._current.readinto(memoryview(buffer)[filled:])
        return filled
