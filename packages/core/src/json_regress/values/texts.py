"""Text that holds JSON, as the arguments of a tool call do, and what stands in for it if it has a secret.

Text is compared whole, so no rule can leave a part of it out. But with `$..token` ignored, the text
`{"n": 1, "token": "sk-1"}` must not be shown or stored. `<ignored text 9b3f...>` is shown in its place,
which differs wherever the texts do.
"""

import binascii
import contextlib
import json
import re
from collections.abc import Iterator

from json_regress.values.paths import MAX_DEPTH, ValuePath

_NEXT_DOCUMENT = re.compile(r'\A[\s\ufeff]*+(?=["\[])|(?=\{\s*+"|\[\s*+\{)')
_MOST_FAILURES = 64
"""Each try that fails may have read all the text."""
_KEY = re.compile(r"""[{,](?:\s|\\+n|data:)*+u?\\*+["']++([^"'\\]++)\\*+["']++\s*+:""")
"""A key as JSON or Python writes it, also inside a string, where its quotation marks are escaped."""
# Objects are kept as pairs, so that a repeated key hides nothing.
_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=tuple, parse_int=float)


def paths_in_text(text: str) -> Iterator[ValuePath]:
    """The path to each member of each object in JSON text or JSON Lines.

    JSON counts wherever it lies, as in a line of a log. Bytes count as their text.

    >>> list(paths_in_text('[{"user": {"id": 1}}]'))
    [(0, 'user'), (0, 'user', 'id')]
    """
    return _paths_in(text, ())


def _paths_in(value: object, path: ValuePath) -> Iterator[ValuePath]:
    if type(value) is str:
        for document in _documents_in(value):
            yield from _paths_in(document, path)
    elif type(value) is tuple and len(path) < MAX_DEPTH:
        for key, member in value:
            yield (*path, key)
            yield from _paths_in(member, (*path, key))
    elif type(value) is list and len(path) < MAX_DEPTH:
        for index, element in enumerate(value):
            yield from _paths_in(element, (*path, index))


def _documents_in(text: str) -> Iterator[object]:
    """The JSON values in a text, and then an object with all the keys that lie outside them.

    Those may be in JSON that was cut, or in a dict as Python prints it.
    """
    if text.startswith("base64:"):
        with contextlib.suppress(ValueError):
            text = binascii.a2b_base64(text.removeprefix("base64:")).decode(errors="replace")
    if "{" not in text:
        return
    outside, parsed_to, at, failures = [], 0, 0, 0
    while failures < _MOST_FAILURES and (start := _NEXT_DOCUMENT.search(text, at)):
        try:
            document, at = _DECODER.raw_decode(text, start.end())
        except (ValueError, RecursionError):
            at, failures = start.end() + 1, failures + 1
            continue
        outside.append(text[parsed_to : start.end()])
        parsed_to = at
        yield document
    keys = _KEY.findall("".join([*outside, text[parsed_to:]]))
    yield tuple((key, None) for key in dict.fromkeys(keys))


def hidden_text(text: str) -> str:
    """The placeholder for text that holds something ignored. Equal texts, and only those, get the same."""
    return f"<ignored text {digest(text)[:32]}>"


def is_hidden_text(value: object) -> bool:
    """Whether it is such a placeholder already, as in a baseline, and so must not be digested again."""
    return isinstance(value, str) and value.startswith("<ignored text ")


def digest(text: str) -> str:
    import hashlib

    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
