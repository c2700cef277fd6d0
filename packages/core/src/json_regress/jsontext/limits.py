"""The checks that msgspec leaves out when it skips a value: UTF-8, nesting and number range."""

import re
from itertools import accumulate

from json_regress.jsontext.numbers import range_fault
from json_regress.jsontext.scanning import chunks, failure_at, mask_escapes, punctuation
from json_regress.source import Source

MAX_DEPTH = 128
TOO_DEEP = f"containers are nested more than {MAX_DEPTH} deep"

_ONE_KIND_OF_BRACKET = bytes.maketrans(b"{}", b"[]")
_DEPTH_STEP = {ord("["): 1, ord("]"): -1}

# A number can leave a double's range only with an exponent of three digits or a run of 200 digits.
_NUMBER_SHAPE = bytes.maketrans(b"123456789E]} \t\r\n", b"000000000e,,,,,,")
_LONG_RUN = b"0" * 200
_LONG_EXPONENT = rb"e000+(?:,|\Z)"
_SUSPECT_NUMBER = (
    rb"(?<![^\s,:\[])-?(?=\d)"
    rb"(?:\d++(?:\.\d++)?+[eE][-+]?\d{3,}+|(?=[\d.]{200})\d++(?:\.\d++)?+(?:[eE][-+]?\d++)?+)"
)


def check_limits(text: bytes, source: Source, first_line: int = 1, *, depth: int = 0) -> None:
    """Refuse text that is not UTF-8, nests too deep or holds a number beyond a double.

    The syntax must be valid already. `text` may be several documents, one on each line, or
    values that lie `depth` containers down in a document.
    """
    check_utf8(text, source, first_line)
    if depth + nesting(text) > MAX_DEPTH:
        raise failure_at(source, "invalid_input", TOO_DEEP, text, too_deep_at(text), first_line)
    _check_numbers(text, source, first_line)


def check_utf8(text: bytes, source: Source, first_line: int) -> None:
    if text.isascii():
        return
    for start, chunk in chunks(text):
        try:
            chunk.decode()
        except UnicodeDecodeError as error:
            cause = "the text is not valid UTF-8; save the file as UTF-8"
            raise failure_at(source, "invalid_json", cause, text, start + error.start, first_line) from None


def too_deep_at(text: bytes) -> int:
    """The offset of the first bracket past the limit, or 0 if there is none."""
    depth = 0
    for token in re.finditer(rb'"[^"]*+"|([\[{])|([\]}])', mask_escapes(text)):
        depth += bool(token[1]) - bool(token[2])
        if depth > MAX_DEPTH:
            return token.start()
    return 0


def nesting(text: bytes) -> int:
    """How deep the containers of valid JSON text go."""
    # Peel off the innermost while that shrinks the text fast, then count through what is left.
    brackets = punctuation(text, b"[]{}").translate(_ONE_KIND_OF_BRACKET)
    peeled = 0
    while brackets:
        size = len(brackets)
        brackets = brackets.replace(b"[]", b"")
        peeled += 1
        if len(brackets) > 0.9 * size:
            break
    return peeled + max(accumulate(map(_DEPTH_STEP.__getitem__, brackets)), default=0)


def _check_numbers(text: bytes, source: Source, first_line: int) -> None:
    quotes = counted_to = 0
    for start, chunk in chunks(text):
        shape = chunk.translate(_NUMBER_SHAPE, b"+-")
        if _LONG_RUN not in shape and not re.search(_LONG_EXPONENT, shape):
            continue
        for suspect in re.finditer(_SUSPECT_NUMBER, chunk):
            if fault := range_fault(suspect[0]):
                offset = start + suspect.start()
                quotes += mask_escapes(text[counted_to:offset]).count(b'"')
                counted_to = offset
                if quotes % 2 == 0:
                    raise failure_at(source, "invalid_input", fault, text, offset, first_line)
