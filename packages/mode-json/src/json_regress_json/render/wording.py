"""A finding's values in words, for the summary and the page."""

import unicodedata
from decimal import Decimal
from itertools import takewhile
from operator import eq
from typing import Any

from json_regress.jsontext import shown_briefly
from json_regress_json.compare.raw import encode, type_name


def describe_values(details: dict[str, Any], width: int) -> tuple[str, str]:
    """Both values in about `width` characters each. Of long strings, the part where they start to differ."""
    sides = details["expected"], details["actual"]
    old, new = (side.get("value") for side in sides)
    if isinstance(old, str) and isinstance(new, str):
        same = _shared_start(old, new)
        start = same - width // 4 if same > width // 2 and max(len(old), len(new)) > width else 0
        return _excerpt(old, start, width), _excerpt(new, start, width)
    return shown_briefly(sides[0], width), shown_briefly(sides[1], width)


def describe_difference(details: dict[str, Any]) -> str:
    """What the two values do not show at a glance: the size of an error, or characters that look alike."""
    old, new = details["expected"].get("value"), details["actual"].get("value")
    if type_name(old) == type_name(new) == "number":
        error = abs(Decimal(str(old)) - Decimal(str(new)))
        return f"error {float(error):.6g}"
    if isinstance(old, str) and isinstance(new, str):
        return _lookalikes(old, new)
    return ""


def _shared_start(old: str, new: str) -> int:
    return sum(takewhile(bool, map(eq, old, new)))


def _excerpt(text: str, start: int, width: int) -> str:
    quoted = encode(text[start : start + width]).decode()
    return ("..." if start else "") + quoted + ("..." if start + width < len(text) else "")


def _lookalikes(old: str, new: str) -> str:
    start = _shared_start(old, new)
    end = _shared_start(old[start:][::-1], new[start:][::-1])
    parts = old[start : len(old) - end], new[start : len(new) - end]
    both = "".join(parts)
    same_to_read = unicodedata.normalize("NFKC", old) == unicodedata.normalize("NFKC", new)
    if not (same_to_read or both.isspace() or (len(both) <= 3 and not both.isascii())):
        return ""
    spelled = (" ".join(f"U+{ord(character):04X}" for character in part[:3]) or "nothing" for part in parts)
    return "at character {}: {} against {}".format(start + 1, *spelled)
