"""Opening containers one level, without scanning a large value again for each container around it.

Decoding a container scans everything in it, so a payload that is wrapped 100 deep would be scanned 100
times. The brackets near the two ends of a large value suggest where its wrappers start and stop. Each
is then decoded with a stand-in for its one large child, and only the innermost is scanned.

In `{"v":1,"page":{"items":[ ... ],"n":2}}`, three brackets are still open at the end of the first few
kilobytes, and three are not yet opened at the start of the last few. If the innermost pair decodes as one
array, the others are opened from the short texts `{"items":STAND_IN,"n":2}` and `{"v":1,"page":STAND_IN}`.
"""

import os
import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from msgspec import DecodeError, Raw

from json_regress.jsontext import mask_escapes
from json_regress_json.compare import raw

_LARGE_BYTES = 1 << 18
_END_BYTES = 1 << 13
_GRID_START_BYTES = 256
_STAND_IN = Raw(b'"\\u0000large"')

RUN_MARK = b'"x%b ' % os.urandom(8).hex().encode()
"""Starts a string that stands for a run of records, and that ends in their number: see `abridging.py`."""
LEFT_OUT = Raw(b"{}")
"""Stands for each of those records, on both sides."""

Container = dict[str, Raw] | list[Raw]


class Opener:
    """Opens a batch of containers. It opens the wrappers inside a large one too, and keeps them."""

    def __init__(self, is_abridged: bool = False) -> None:
        self._is_abridged = is_abridged
        # By the id of their text, which each entry keeps alive.
        self._opened_ahead: dict[int, tuple[Raw, Container]] = {}

    def open_ahead(self, root: Raw) -> bool:
        """Open a container now, which checks its syntax, and keep it for the walk. Returns whether it did."""
        if _starts_as_grid(memoryview(root)):
            return False
        (opened,) = self._arrays([root]) if raw.kind(root) == raw.ARRAY else self.objects([root])
        self._keep([(root, opened)])
        return True

    def objects(self, values: Sequence[Raw]) -> list[dict[str, Raw]]:
        if opened := self._large(values):
            return opened
        objects = list(map(raw.open_object, values))
        if not raw.keeps_members(values, objects):
            raise raw.RepeatedKey
        return objects

    def arrays(self, values: Sequence[Raw]) -> list[list[Raw]]:
        arrays = self._arrays(values)
        if self._is_abridged and RUN_MARK in raw.encode(values):
            return list(map(_at_full_length, arrays))
        return arrays

    def _arrays(self, values: Sequence[Raw]) -> list[list[Raw]]:
        return self._large(values) or list(map(raw.open_array, values))

    def _large(self, values: Sequence[Raw]) -> list[Any]:
        """The batch opened, if it is one value that was opened ahead or is large and wrapped."""
        if len(values) > 1:
            return []
        if len(values[0]) >= _LARGE_BYTES and id(values[0]) not in self._opened_ahead:
            self._keep(_open_wrappers(values[0]))
        entry = self._opened_ahead.pop(id(values[0]), None)
        return [entry[1]] if entry else []

    def _keep(self, containers: list[tuple[Raw, Container]]) -> None:
        self._opened_ahead |= {id(text): (text, opened) for text, opened in containers}


def _at_full_length(elements: list[Raw]) -> list[Raw]:
    full = []
    for element in elements:
        if (text := bytes(element)).startswith(RUN_MARK):
            full += [LEFT_OUT] * int(text[:-1].split()[-1])
        else:
            full.append(element)
    return full


def _starts_as_grid(text: memoryview) -> bool:
    """An array of numbers is most often settled without being opened: see `grids.py`."""
    return not bytes(text[:_GRID_START_BYTES]).translate(None, b"[], \t\r\n0123456789+-.eE")


def _open_wrappers(value: Raw) -> list[tuple[Raw, Container]]:
    """The value and the nested containers that hold all but its ends. Decoding proves each guess."""
    view = memoryview(value)
    starts = _left_open(mask_escapes(bytes(view[:_END_BYTES])), b"[{")
    ends = [len(view) - back for back in _left_open(mask_escapes(bytes(view[-_END_BYTES:]))[::-1], b"]}")]
    spans = list(
        takewhile(lambda span: not _starts_as_grid(view[span[0] :]), zip(starts, ends, strict=False))
    )
    # A start and an end belong together down to some depth, and below it to different children.
    # Bisection finds that depth.
    chain: list[tuple[Raw, Container]] = []
    proven, refuted = 0, len(spans)
    while refuted - proven > 1:
        depth = (proven + refuted) // 2
        text = Raw(view[slice(*spans[depth])])
        if (opened := _try_open(text)) is None:
            refuted = depth
        else:
            proven, chain = depth, [(text, opened)]
    for depth in reversed(range(proven)):
        (start, end), (child_start, child_end) = spans[depth : depth + 2]
        wrapper = _around(chain[-1][0], view[start:child_start], view[child_end:end])
        if wrapper is None:
            return []
        chain.append((Raw(view[start:end]) if depth else value, wrapper))
    return chain if spans[:1] == [(0, len(view))] else []


def _left_open(text: bytes, opening: bytes) -> list[int]:
    """The offsets of the brackets that are still open at the end of the text."""
    stack = []
    for token in re.finditer(rb'"[^"]*+"?|([\[\]{}])', text):
        if token[1] and token[1] in opening:
            stack.append(token.start())
        elif token[1]:
            del stack[-1:]
    return stack


def _around(child: Raw, before: memoryview, after: memoryview) -> Container | None:
    stub = b"".join((before, _STAND_IN, after))
    wrapper = _try_open(Raw(stub)) if stub.count(_STAND_IN) == 1 else None
    if isinstance(wrapper, dict) and _STAND_IN in wrapper.values():
        return {name: child if value == _STAND_IN else value for name, value in wrapper.items()}
    if isinstance(wrapper, list) and _STAND_IN in wrapper:
        return [child if value == _STAND_IN else value for value in wrapper]
    return None


def _try_open(text: Raw) -> Container | None:
    try:
        if raw.kinds([text]) == b"[":
            return raw.open_array(text)
        members = raw.open_object(text)
    except DecodeError:
        return None
    return members if raw.keeps_members([text], [members]) else None
