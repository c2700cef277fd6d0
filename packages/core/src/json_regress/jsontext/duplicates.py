"""Finding a repeated key, which msgspec would silently resolve to its last value."""

import re

import msgspec

from json_regress.jsontext.gc_pause import paused_gc
from json_regress.jsontext.scanning import all_bytes_but, failure_at, mask_escapes, punctuation
from json_regress.source import Source

# With fewer bytes than this for each member, decoding everything is quicker than visiting each key.
_DENSE_BYTES = 100


def count_members(text: bytes) -> int:
    """How many members the objects in valid JSON text have in all, repeated keys included."""
    return len(punctuation(text, b":"))


def check_unique_keys(
    text: bytes, source: Source, first_line: int = 1, *, members: int | None = None, name_key: bool = True
) -> None:
    """Refuse a repeated key in any object of text that has passed `check_json`.

    `text` may be several documents, one on each line. A caller that has decoded it can pass how
    many `members` it got, which settles the matter with one count if that is all of them. Too
    low a figure only costs time; too high a one could hide a duplicate. Where keys may be
    secret, `name_key=False` leaves the key out of the message.
    """
    colons = text.count(b":")
    if colons < 2 or colons == members or (members is not None and count_members(text) == members):
        return
    if len(text) < colons * _DENSE_BYTES:
        with paused_gc():
            rewritten = msgspec.json.encode(msgspec.json.Decoder().decode_lines(text))
        if count_members(rewritten) == count_members(text):
            return
    if repeat := _first_repeat(text):
        offset, key = repeat
        subject = f"the key {msgspec.json.encode(key[:80]).decode()}" if name_key else "a key"
        cause = f"{subject} is repeated in one object"
        raise failure_at(source, "invalid_input", cause, text, offset, first_line)


def _first_repeat(text: bytes) -> tuple[int, str] | None:
    masked = mask_escapes(text)
    not_braces = all_bytes_but(b"{}")
    colon_follows = re.compile(rb"\s*:").match
    open_objects: list[set[str]] = []
    end = 0
    while (start := masked.find(b'"', end)) >= 0:
        for brace in masked[end:start].translate(None, not_braces):
            if brace == ord("{"):
                open_objects.append(set())
            else:
                open_objects.pop()
        end = masked.index(b'"', start + 1) + 1
        if colon_follows(masked, end):
            key = msgspec.json.decode(text[start:end], type=str)
            if key in open_objects[-1]:
                return start, key
            open_objects[-1].add(key)
    return None
