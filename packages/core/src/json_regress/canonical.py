"""Canonical JSON: the same value always gives the same ASCII text."""

import math
import re
from collections.abc import Mapping
from decimal import Decimal
from json.encoder import encode_basestring_ascii

from json_regress.ordering import utf16_order

# Azure Pipelines, GitHub Actions and TeamCity obey `##word[` anywhere in a line of a log.
LOG_COMMAND = re.compile(r"#(?=#\w*\[)")


def dumps(value: object) -> str:
    """Indented JSON with sorted keys and a final newline. Large integers and `Decimal` stay exact.

    >>> print(dumps({"b": [1, 2], "a": Decimal("0.10")}), end="")
    {
      "a": 0.10,
      "b": [1, 2]
    }
    """
    return LOG_COMMAND.sub(r"\\u0023", _encode(value, "\n")) + "\n"


def dumps_line(value: object) -> str:
    """The same on one line, with no newline: `dumps_line({"b": 1, "a": 2})` is `{"a": 2, "b": 1}`."""
    return LOG_COMMAND.sub(r"\\u0023", _encode(value, ""))


def _encode(value: object, margin: str) -> str:
    """`margin` is the line break and the indent before this value's last bracket, or "" for one line."""
    inner = margin + "  " if margin else ""
    if isinstance(value, Mapping):
        keys = sorted(value, key=utf16_order)
        items = [f"{encode_basestring_ascii(key)}: {_encode(value[key], inner)}" for key in keys]
        return _enclose("{}", items, margin)
    if isinstance(value, list | tuple):
        # A list that holds no text and no container, such as a shape, stays on one line.
        flat = not any(isinstance(item, Mapping | list | tuple | str) for item in value)
        return _enclose("[]", [_encode(item, inner) for item in value], "" if flat else margin)
    return _scalar(value)


def _enclose(brackets: str, items: list[str], margin: str) -> str:
    if not margin or not items:
        return brackets[0] + ", ".join(items) + brackets[1]
    return f"{brackets[0]}{margin}  " + f",{margin}  ".join(items) + margin + brackets[1]


def _scalar(value: object) -> str:
    if isinstance(value, str):
        return encode_basestring_ascii(value)
    if value is None:
        return "null"
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int):
        return int.__repr__(value)
    if isinstance(value, float) and math.isfinite(value):
        return float.__repr__(value)
    if isinstance(value, Decimal) and value.is_finite():
        return str(value)
    raise TypeError(f"{value!r:.60} of type {type(value).__name__} cannot be written as JSON")
