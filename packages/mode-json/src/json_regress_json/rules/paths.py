"""Rule paths as this mode derives and writes them. Core parses them, since every mode has `ignore_paths`."""

import re
from collections.abc import Iterable

import msgspec

from json_regress.values import PLAIN_NAME, Segment, Step, is_pattern, parse_path

__all__ = ["Segment", "Step", "at_any_depth", "format_pattern", "is_pattern", "name_selector", "parse_path"]


def at_any_depth(segments: tuple[Segment, ...]) -> tuple[Segment, ...]:
    """The path from its last key on, at any depth, or nothing if it has no key.

    So `/user/token` gives `$..token`, and `$.user.pins[1]` gives `$..pins[1]`.
    """
    for at in reversed(range(len(segments))):
        if segments[at].is_key:
            return segments[at]._replace(descends=True), *segments[at + 1 :]
    return ()


def format_pattern(segments: Iterable[Segment]) -> str:
    text = "$"
    for name, position, descends in segments:
        selector = f"[{'*' if position is None else position}]" if name is None else name_selector(name)
        text += ".." + selector.removeprefix(".") if descends else selector
    return text


def name_selector(name: str) -> str:
    """The segment of a pattern that selects this key."""
    if re.fullmatch(PLAIN_NAME, name) and name.isprintable():
        return f".{name}"
    escaped = msgspec.json.encode(name).decode()[1:-1]
    return "['" + escaped.replace('\\"', '"').replace("'", "\\'") + "']"
