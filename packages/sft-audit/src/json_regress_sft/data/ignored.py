"""What the rules `ignore` and `ignore_paths` of mode `sft` leave out of each row.

    ignore = ["made_at"], ignore_paths = ["$..token"]

    {"made_at": "09:00", "calls": [{"token": "sk-1", "tool": "add"}]}  ->  {"calls": [{"tool": "add"}]}

As in a table, a field is named `column.field`, and a path may start at a row or at the list of all rows.
"""

import fnmatch
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from json_regress.plugin import Failure
from json_regress.values import Segment, hidden_text, parse_path, paths_in_text

Steps = tuple[str | None, ...]
"""The keys that lead from a row to a part of it. None stands for any element of a list."""
_ROOTS: tuple[Steps, ...] = ((), (None,), ("samples", None))
"""What may lead to a row: nothing, the list of rows, or a document's."""
_CONTAINERS = frozenset((dict, list, tuple))
_MAY_HOLD_MEMBERS = _CONTAINERS | {str, bytes}


class Ignored(NamedTuple):
    names: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.names or self.paths)

    def selects(self, *steps: str | None) -> bool:
        return bool(self) and _selects(self, steps)

    def redacted(self, value: Any, *steps: str | None) -> Any:
        """The value at these steps, without its ignored members. An ignored element becomes None."""
        if type(value) is dict and value.keys() == {"$bytes"}:
            # This is how bytes are compared, so the key is no step of the user's.
            return {"$bytes": self.redacted(value["$bytes"], *steps)}
        if type(value) is dict:
            kept = (key for key in value if not self.selects(*steps, key))
            return {key: self.redacted(value[key], *steps, key) for key in kept}
        if type(value) is str:
            return self._showable(value, steps)
        if type(value) is bytes:
            text = value.decode(errors="surrogateescape")
            return self._showable(text, steps).encode(errors="surrogateescape")
        if type(value) not in _CONTAINERS:
            return value
        if self.selects(*steps, None):
            return [None] * len(value)
        if _MAY_HOLD_MEMBERS.isdisjoint(map(type, value)):
            return value
        if all(map(_is_entry, value)):
            return self._kept_entries(value, steps)
        return [self.redacted(element, *steps, None) for element in value]

    def _kept_entries(self, entries: Sequence[Any], steps: Steps) -> list[tuple[str, Any]]:
        """Arrow gives a map as a list of (key, value), and a baseline stores it so.

        Plain pairs, such as Alpaca's `history`, look the same. A rule that selects more of them as lists
        than as a map is refused: to follow it could hide a change, and to pass it over could store a secret.
        """
        kept = [
            (self._showable(key, (*steps, None, None)), self.redacted(member, *steps, key))
            for key, member in entries
            if not self.selects(*steps, key)
        ]
        if any(self.redacted(list(entry), *steps, None) != list(entry) for entry in kept):
            raise Failure(
                "invalid_rules",
                f"the rules select inside the pairs of {_name(steps)!r}, which mode sft reads as the keys "
                "and values of a map; ignore all of it, or write the path as $..NAME",
            )
        return kept

    def _showable(self, text: str, steps: Steps) -> str:
        """Text that holds JSON with an ignored member, as a tool call's arguments may, becomes a digest."""
        inside = ((step if isinstance(step, str) else None for step in path) for path in paths_in_text(text))
        return hidden_text(text) if any(self.selects(*steps, *path) for path in inside) else text


def _is_entry(value: Any) -> bool:
    return type(value) in (list, tuple) and len(value) == 2 and type(value[0]) is str


def _name(steps: Steps) -> str:
    return ".".join(step for step in steps if step is not None)


@functools.lru_cache(maxsize=4096)
def _selects(ignored: Ignored, steps: Steps) -> bool:
    name = _name(steps)
    if any(fnmatch.fnmatchcase(name, glob) for glob in ignored.names):
        return True
    for path in ignored.paths:
        segments = parse_path(path)
        if any(_reaches(segments, root + steps, by_position=False) for root in _ROOTS):
            return True
        if any(_reaches(segments, root + steps, by_position=True) for root in _ROOTS):
            # To leave out all of them could hide a change, and to keep them all could store a secret.
            raise Failure(
                "invalid_rules",
                f"ignore_paths: {path!r} selects a part of {name!r} by its position, and mode sft can "
                "only leave it out of every row and element; write * for the number",
            )
    return False


def _reaches(segments: Sequence[Segment], steps: Steps, by_position: bool) -> bool:
    """Whether a path leads to these steps, or to a part that holds them."""
    if not segments or not steps:
        return not segments
    segment, step = segments[0], steps[0]
    if not segment.is_literal:
        fits = True
    elif step is None:
        fits = by_position and segment.position is not None
    else:
        fits = step == segment.name
    if fits and _reaches(segments[1:], steps[1:], by_position):
        return True
    return segment.descends and _reaches(segments, steps[1:], by_position)
