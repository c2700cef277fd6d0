"""Checking JSON syntax, and saying where and why it is wrong."""

import re

import msgspec

from json_regress.errors import Failure
from json_regress.jsontext.limits import MAX_DEPTH, TOO_DEEP, check_limits, check_utf8, nesting, too_deep_at
from json_regress.jsontext.scanning import failure_at, mask_escapes
from json_regress.source import Source

skip_value = msgspec.json.Decoder(msgspec.Raw).decode

# What people write by mistake, by the text at the place where the parser stopped.
_MISTAKES = (
    (rb"(?:NaN|Infinity|inf|(?<=n)an)\b", "NaN and Infinity are not JSON"),
    (rb"//|/\*|#", "comments are not JSON"),
    (rb"'", "strings need double quotes"),
    (rb"(?:True|False|None)\b", "Python's True, False and None are true, false and null in JSON"),
    (rb"\xef\xbb\xbf", "a byte-order mark in the middle of the text"),
    (rb"\A(?:version https://git-lfs)", "this is a Git LFS pointer; fetch the file with `git lfs pull`"),
    (rb"```", "a Markdown code fence is not JSON; remove it"),
    (rb"<<<<<<<", "an unresolved merge conflict"),
)
_ESCAPE = rb"\\(?:u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|(u[dD][89a-fA-F][0-9a-fA-F]{2})|.)"


def check_json(text: bytes, source: Source, first_line: int = 1) -> None:
    """Refuse anything but one JSON value in UTF-8, within the limits of depth and number range."""
    check_syntax(text, source, first_line)
    check_limits(text, source, first_line)


def check_syntax(text: bytes, source: Source, first_line: int = 1) -> None:
    """The first half of `check_json`; `check_limits` is the second."""
    try:
        skip_value(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise _failure(error, text, source, first_line) from None


def _failure(error: Exception, text: bytes, source: Source, first_line: int) -> Failure:
    """The failure for what msgspec raised while decoding the whole of `text`."""
    check_utf8(text, source, first_line)
    overflowed = isinstance(error, RecursionError)
    offset, cause = (len(text), TOO_DEEP) if overflowed else _diagnose(str(error), text)
    # How deep msgspec goes before it gives up depends on the Python version; the report must not.
    too_deep = too_deep_at(text[:offset]) if nesting(text[:offset]) > MAX_DEPTH else 0
    if overflowed or too_deep:
        return failure_at(source, "invalid_input", TOO_DEEP, text, too_deep, first_line)
    return failure_at(source, "invalid_json", cause, text, offset, first_line)


def _diagnose(message: str, text: bytes) -> tuple[int, str]:
    if not text.strip():
        return 0, "there is no JSON value: the input is empty"
    stated = re.fullmatch(r"JSON is malformed: (.*) \(byte (\d+)\)", message)
    offset, cause = (
        (int(stated[2]), stated[1]) if stated else (len(text), "the text ends before the value does")
    )
    for escape in re.finditer(_ESCAPE, text):
        if escape.start() >= offset:
            break
        if escape[1]:  # msgspec has several messages for it, some of them misleading
            return escape.start(), "a \\u escape is half of a surrogate pair, which is not a character"
    if cause == "trailing characters":
        offset -= 1  # msgspec has stepped over the first of them
    if mask_escapes(text[:offset]).count(b'"') % 2:
        if cause == "invalid character":
            cause = "a string holds a raw control character or line break"
        return offset, cause
    for pattern, mistake in _MISTAKES:
        if re.compile(pattern).match(text, offset):
            return offset, mistake
    if cause == "trailing characters":
        cause = "text follows the JSON value"
        if text[:offset].endswith(b"\r"):
            cause += ", after a carriage return alone; end each line with a line feed"
        elif text[:offset].rstrip(b" \t").endswith(b"\n") and text[offset : offset + 1] in b"[{":
            cause += "; a file of JSON Lines needs a name that ends in .jsonl or .ndjson"
    return offset, cause
