"""Looking at JSON text in bulk, without parsing it.

A loop over bytes in Python is slow, and `translate`, `replace` and `count` are fast. So a question
about structure is answered by deleting all that does not bear on it. To find how deep this nests:

    {"a": ["]\\"", [1]]}    the text
    {"a": ["]__", [1]]}    mask_escapes: now each quote opens or closes a string
    {""["]"[]]}            only quotes and brackets are kept
    {[[]]}                 punctuation: what stood between quotes is dropped
    3                      nesting: `[]` is peeled off three times
"""

import contextlib
import functools
import gc
from collections.abc import Iterator
from itertools import accumulate

_CHUNK_BYTES = 1 << 17
_ONE_KIND_OF_BRACKET = bytes.maketrans(b"{}", b"[]")
_AS_SIGNED_STEPS = bytes.maketrans(b"[]", b"\x01\xff")


def chunks(text: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield `(offset, piece)` with pieces that stay in cache.

    Each piece ends after a comma, so no number, escape or UTF-8 sequence is ever cut.
    """
    start = 0
    while start < len(text):
        end = text.find(b",", start + _CHUNK_BYTES) + 1 or len(text)
        yield start, text[start:end]
        start = end


@functools.cache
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
            pieces.append(unquoted)  # No string holds a mark.
            continue
        # Dropping two adjacent quotes moves no mark into or out of a string, and leaves few to split on.
        parts = kept.replace(b'""', b"").split(b'"')
        outside = parts[1::2] if in_string else parts[::2]
        pieces.append(b"".join(outside))
        if len(parts) % 2 == 0:
            in_string = not in_string
    return b"".join(pieces)


def nesting(text: bytes) -> int:
    """How deep the containers of valid JSON text go: `nesting(b'{"a": [1]}')` is 2."""
    # Peel off the innermost while that shrinks the text fast, then count through what is left.
    brackets = punctuation(text, b"[]{}").translate(_ONE_KIND_OF_BRACKET)
    peeled = 0
    while brackets:
        size = len(brackets)
        brackets = brackets.replace(b"[]", b"")
        peeled += 1
        if len(brackets) > 0.9 * size:
            break
    steps = memoryview(brackets.translate(_AS_SIGNED_STEPS)).cast("b")
    return peeled + max(accumulate(steps), default=0)


def count_members(text: bytes) -> int:
    """How many members the objects in valid JSON text have in all, repeated keys included.

    >>> count_members(b'{"a": "x:y", "a": {"b": 1}}')
    3
    """
    return len(punctuation(text, b":"))


@contextlib.contextmanager
def paused_gc() -> Iterator[None]:
    """Pause the garbage collector, which would otherwise take most of the time of a large decode.

    Decoded JSON has no cycles, so there is nothing for the collector to find in it.
    """
    if not gc.isenabled():
        # Whoever disabled it, perhaps in another thread, will enable it again.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
