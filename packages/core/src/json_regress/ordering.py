"""Sort keys for names, which are the same on every machine."""

import functools
import re

_DIGITS = re.compile(r"([0-9]+)")


def utf16_order(text: str) -> bytes:
    """A sort key that orders text by UTF-16 code unit, not by code point, as canonical JSON does.

    >>> sorted(["\\uff41", "\\U0001f600"], key=utf16_order) == ["\\U0001f600", "\\uff41"]
    True
    """
    return text.encode("utf-16-be", "surrogatepass")


def natural_order(name: str) -> tuple[str, str]:
    """A sort key that puts `h.2` before `h.10`: `sorted(names, key=natural_order)`."""
    parts = _DIGITS.split(name)
    parts[1::2] = map(_sortable_number, parts[1::2])
    return "".join(parts), name


@functools.lru_cache(4096)
def _sortable_number(digits: str) -> str:
    """The digits behind their count, so that comparing as text puts a shorter number first."""
    number = digits.lstrip("0")
    return f"0{len(number):09}{number}"
