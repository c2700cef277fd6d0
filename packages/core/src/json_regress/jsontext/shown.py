"""One side of a finding, as every mode's report shows a value."""

from typing import Any

import msgspec

from json_regress.jsontext import nonfinite
from json_regress.jsontext.numbers import parse_number
from json_regress.jsontext.values import encode_sorted
from json_regress.textdiff import excerpts

MAX_SHOWN_BYTES = 4096
REDACTED = "<ignored>"
"""What stands for a part that the rules ignore."""
_PREVIEW_BYTES = 1024


def shown_value(text: bytes | None) -> dict[str, Any]:
    """From the value's JSON, which may be cut short once it is past the bound; None if it is absent.

    A report is standard JSON, so `value` has NaN and infinity as strings, and `text` tells them apart:

    >>> shown_value(b"[NaN]")
    {'present': True, 'value': ['NaN'], 'text': '[NaN]'}
    """
    if text is None:
        return {"present": False}
    text = nonfinite.with_words(text)
    if len(text) > MAX_SHOWN_BYTES:
        return {"present": True, "truncated": True, "preview": text[:_PREVIEW_BYTES].decode(errors="ignore")}
    standard = nonfinite.with_quoted_words(nonfinite.with_stand_ins(text))
    shown = {"present": True, "value": msgspec.json.Decoder(float_hook=parse_number).decode(standard)}
    return shown if standard == text else {**shown, "text": text.decode()}


def shown_briefly(side: dict[str, Any], width: int) -> str:
    """What `shown_value` gave, in about `width` characters of a summary."""
    if not side["present"]:
        return "(absent)"
    text = side.get("preview") or side.get("text") or encode_sorted(side["value"]).decode()
    return text[:width] + "..." if len(text) > width or "preview" in side else text


def shown_apart(expected: dict[str, Any], actual: dict[str, Any], width: int) -> tuple[str, str]:
    """Both sides as `shown_briefly` gives them, but from shortly before where they start to differ."""
    texts = shown_briefly(expected, MAX_SHOWN_BYTES), shown_briefly(actual, MAX_SHOWN_BYTES)
    return excerpts(*texts, width)
