"""`NaN`, `Infinity` and `-Infinity`, as Python's `json.dump` writes them.

They are not JSON, and msgspec refuses them. So on the way in each gets a stand-in, which is a string that
starts with a mark, and on the way out it gets its word back:

    {"loss": NaN, "note": "NaN"}             the file
    {"loss": "<mark>nan", "note": "NaN"}     with_stand_ins
    {"loss": NaN, "note": "NaN"}             with_words

The mark is drawn when the process starts, so no text of the user's can pass for a stand-in. For the same
reason, a stand-in must never be written out, or be sent to another process.
"""

import math
import os
import re
from collections.abc import Iterable
from itertools import accumulate, compress, count, repeat
from operator import and_

from json_regress.jsontext.scanning import all_bytes_but, mask_escapes

_MARK = os.urandom(5).hex()
_START = f'"{_MARK}'.encode()
_WORDS = {"nan": b"NaN", "inf": b"Infinity", "-inf": b"-Infinity"}
_STAND_INS = {word: _START + name.encode() + b'"' for name, word in _WORDS.items()}
_DECODED = {_MARK + name for name in _WORDS}
_COLON = re.compile(rb"\s*:")
_WORD_AND_COLON = re.compile(rb"\w*\s*:")
# This byte marks where a word was. Valid JSON never holds it.
_SPOT = b"\x01"
_SPOT_AND_COLON = re.compile(rb"\x01\s*:")
_ALL_BUT_QUOTES_AND_SPOTS = all_bytes_but(b'"' + _SPOT)
_WORDS_BY_STAND_IN = {stand_in: word for word, stand_in in _STAND_INS.items()}


def with_stand_ins(text: bytes) -> bytes:
    """The text with a stand-in for each of the three words that stands outside a string.

    Text that is wrong in any other way stays wrong. Text without the words is returned as it is.
    """
    text = _replace_outside_strings(text, b"NaN")
    marked = _replace_outside_strings(text, b"Infinity")
    if marked is text:
        return text
    return marked.replace(b"-" + _STAND_INS[b"Infinity"], _STAND_INS[b"-Infinity"])


def _replace_outside_strings(text: bytes, word: bytes) -> bytes:
    # Looking for one byte is many times quicker, and most text of numbers has no capital letter.
    first, last = text.find(word[:1]), text.rfind(word[:1])
    if first < 0:
        return text
    stand_in = _STAND_INS[word]
    is_one_run = text.find(b'"', first, last) < 0 and text.find(b":", first, last) < 0
    if is_one_run and not _WORD_AND_COLON.match(text, last):
        is_in_string = mask_escapes(text[:first]).count(b'"') % 2
        return text if is_in_string else text.replace(word, stand_in)
    if _SPOT not in text:
        spotted = text.replace(word, _SPOT)
        if len(spotted) == len(text):
            return text
        if _are_all_values(spotted):
            return spotted.replace(_SPOT, stand_in)
    pieces = text.split(word)
    if len(pieces) == 1:
        return text
    # After an odd number of quotes, the word is only part of a string.
    before = map(mask_escapes, pieces[:-1]) if b"\\" in text else pieces[:-1]
    stays = list(map(and_, accumulate(map(bytes.count, before, repeat(b'"'))), repeat(1)))
    # A word before a colon stays too, since its stand-in would pass for a key.
    for at in compress(count(), map(_COLON.match, pieces[1:])):
        stays[at] = 1
    if not any(stays):
        return stand_in.join(pieces)
    joined = [stand_in] * (2 * len(pieces) - 1)
    joined[::2] = pieces
    joined[1::2] = [word if is_kept else stand_in for is_kept in stays]
    return b"".join(joined)


def _are_all_values(spotted: bytes) -> bool:
    """Whether no spot is in a string or before a colon. This spares a look at each, and is the usual case."""
    kept = mask_escapes(spotted).translate(None, _ALL_BUT_QUOTES_AND_SPOTS)
    # With all else gone, a string that holds no spot is two quotes side by side.
    return 2 * kept.count(b'""') == kept.count(b'"') and not _SPOT_AND_COLON.search(spotted)


def with_words(text: bytes) -> bytes:
    """The text with each stand-in as the word that it stands for."""
    if has_stand_in(text):
        for word, stand_in in _STAND_INS.items():
            text = text.replace(stand_in, word)
    return text


def with_quoted_words(text: bytes) -> bytes:
    """Standard JSON, in which each stand-in has become a string such as `"NaN"`."""
    for word, stand_in in _STAND_INS.items():
        text = text.replace(stand_in, b'"%b"' % word)
    return text


def with_quoted_floats(text: bytes) -> bytes | None:
    """With `"nan"`, `"inf"` and `"-inf"`, which a lax decoder reads as floats. None if it has any string."""
    quoted = text.replace(_START, b'"')
    stand_ins = (len(text) - len(quoted)) // len(_MARK)
    return quoted if 2 * stand_ins == quoted.count(b'"') else None


def has_stand_in(text: bytes) -> bool:
    return _START in text


def word_of(token: bytes) -> bytes | None:
    """The word that the text of one value stands for, or None if it is no stand-in."""
    return _WORDS_BY_STAND_IN.get(token)


def stand_in_for(number: float) -> str:
    """The decoded stand-in of a float that is not finite, for an encoder to write."""
    return _MARK + repr(float(number))


def writable(numbers: Iterable[float]) -> list[float | str]:
    """The numbers for an encoder, which would write NaN and infinity as null. See `with_words`."""
    return [number if math.isfinite(number) else stand_in_for(number) for number in numbers]


def is_stand_in(decoded: object) -> bool:
    return type(decoded) is str and decoded in _DECODED


def number_of(decoded: str) -> float:
    """The float for which a decoded stand-in stands."""
    return float(decoded.removeprefix(_MARK))
