"""Looking at JSON text in bulk, without parsing it, and naming a place in it."""

from collections.abc import Iterator

from json_regress.errors import ErrorCode, Failure
from json_regress.source import Source

_CHUNK_BYTES = 1 << 17


def chunks(text: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield `(offset, piece)` with pieces that stay in cache.

    Each piece ends after a comma, so no number, escape or UTF-8 sequence is ever cut.
    """
    start = 0
    while start < len(text):
        end = text.find(b",", start + _CHUNK_BYTES) + 1 or len(text)
        yield start, text[start:end]
        start = end


def all_bytes_but(kept: bytes) -> bytes:
    """The `delete` argument of `bytes.translate` that leaves only `kept`."""
    return bytes(range(256)).translate(None, kept)


def mask_escapes(text: bytes) -> bytes:
    """Text of the same length in which every quote opens or closes a string."""
    if b"\\" not in text:
        return text
    return text.replace(b"\\\\", b"__").replace(b'\\"', b"__")


def punctuation(text: bytes, marks: bytes) -> bytes:
    """The bytes of `marks` that stand outside the strings of valid JSON text, in order."""
    others = all_bytes_but(marks + b'"')
    pieces = []
    in_string = False
    for _, chunk in chunks(text):
        kept = mask_escapes(chunk).translate(None, others)
        unquoted = kept.translate(None, b'"')
        if not in_string and 2 * kept.count(b'""') == len(kept) - len(unquoted):
            pieces.append(unquoted)  # no string holds a mark
            continue
        # Dropping two adjacent quotes moves no mark into or out of a string, and leaves few to split on.
        parts = kept.replace(b'""', b"").split(b'"')
        pieces.append(b"".join(parts[in_string::2]))
        in_string ^= len(parts) % 2 == 0
    return b"".join(pieces)


def failure_at(
    source: Source, code: ErrorCode, cause: str, text: bytes, offset: int, first_line: int
) -> Failure:
    """A failure located at a byte of `text`. Columns count characters, as editors do."""
    if source.in_memory:
        return source.failure(code, cause)
    line = first_line + text.count(b"\n", 0, offset)
    before = text[text.rfind(b"\n", 0, offset) + 1 : offset]
    column = len(before.translate(None, bytes(range(0x80, 0xC0)))) + 1
    return source.failure(code, f"line {line}, column {column}: {cause}", line=line, column=column)
