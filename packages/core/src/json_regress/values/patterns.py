"""Rule paths: RFC 6901 pointers, and the subset of RFC 9535 JSONPath with names, indices, `*` and `..`."""

import re
from typing import NamedTuple

import msgspec

from json_regress.values.paths import pointer_steps

PLAIN_NAME = r"[^\x00-@\[-^`{-\x7f][^\x00-/:-@\[-^`{-\x7f]*"
"""A key that a pattern can spell without quotation marks."""
_INDEX = r"0|[1-9][0-9]{0,15}"
_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_BLANK = r"[ \t\r\n]*"


class Segment(NamedTuple):
    """What one step of a rule path selects. With neither a name nor an index, it is every child."""

    name: str | None = None
    position: int | None = None
    descends: bool = False
    """Whether any number of steps may come first, as with `..`."""

    @property
    def is_literal(self) -> bool:
        return self.name is not None or self.position is not None

    @property
    def is_key(self) -> bool:
        """Whether it selects only a member of an object. The `0` of a pointer selects an element too."""
        return self.name is not None and self.position is None


def is_pattern(path: str) -> bool:
    return path.startswith("$")


def parse_path(path: str) -> tuple[Segment, ...]:
    """Raise ValueError, with the position, for anything that is neither a pointer nor a pattern."""
    return _parse_pattern(path) if is_pattern(path) else _parse_pointer(path)


def _parse_pointer(path: str) -> tuple[Segment, ...]:
    if path and not path.startswith("/"):
        raise _bad(path, 0, "a pointer starts with '/' and a pattern with '$'")
    if escape := re.search("~(?![01])", path):
        raise _bad(path, escape.start(), "write '~' as '~0', and '/' in a key as '~1'")
    names = pointer_steps(path)
    return tuple(Segment(name, int(name) if re.fullmatch(_INDEX, name) else None) for name in names)


def _parse_pattern(path: str) -> tuple[Segment, ...]:
    segment = re.compile(
        rf"{_BLANK}(?:(?P<dots>\.\.?)(?:\*|(?P<name>{PLAIN_NAME}))"
        rf"|(?P<descent>\.\.)?\[{_BLANK}(?:\*|(?P<index>{_INDEX})|(?P<quoted>{_QUOTED})){_BLANK}\])"
    )
    segments = []
    position = 1
    while position < len(path):
        match = segment.match(path, position)
        if not match:
            raise _bad(path, position, _advice(path[position:]))
        name = _unquote(path, match.start("quoted"), match["quoted"]) if match["quoted"] else match["name"]
        index = int(match["index"]) if match["index"] else None
        segments.append(Segment(name, index, ".." in (match["dots"], match["descent"])))
        position = match.end()
    return tuple(segments)


def _unquote(path: str, position: int, quoted: str) -> str:
    if quoted[0] == "'":
        # Respell it as a JSON string. `\"` is no escape between single quotes, so it must stay an error.
        respelled = {"\\'": "'", '"': '\\"', '\\"': "\\x"}
        quoted = '"' + re.sub(r'\\.|"', lambda found: respelled.get(found[0], found[0]), quoted[1:-1]) + '"'
    try:
        return msgspec.json.decode(quoted, type=str)
    except msgspec.DecodeError:
        raise _bad(path, position, "the quoted name has a bad escape or a control character") from None


def _advice(rest: str) -> str:
    if rest.lstrip(". ").startswith("["):
        return "brackets hold one quoted name, one index from 0 or '*'; there are no filters, slices or lists"
    return "expected .name, .*, [0], [*] or '..' before one of them; quote other names, as in ['first-name']"


def _bad(path: str, offset: int, advice: str) -> ValueError:
    return ValueError(f"the path {path!r} is wrong at position {offset + 1}: {advice}")
