"""Text that holds JSON, as the arguments of a tool call do, and what stands in for it if it has a secret.

Text is compared whole, so no rule can leave a part of it out. But with `$..token` ignored, the text
`{"n": 1, "token": "sk-1"}` must not be shown or stored. `<ignored text 9b3f...>` is shown in its place,
which differs wherever the texts do.
"""

import json
from collections.abc import Iterator

from json_regress.values.paths import MAX_DEPTH, ValuePath


def paths_in_text(text: str) -> Iterator[ValuePath]:
    """The path to each member of each object in JSON text. Other text has none.

    >>> list(paths_in_text('[{"user": {"id": 1}}]'))
    [(0, 'user'), (0, 'user', 'id')]
    """
    return _paths_in(text, ())


def _paths_in(value: object, path: ValuePath) -> Iterator[ValuePath]:
    if type(value) is str and '"' in value and value.lstrip().startswith(("{", "[", '"')):
        try:
            # Objects are kept as pairs, so that a repeated key hides nothing.
            value = json.loads(value, strict=False, object_pairs_hook=tuple, parse_int=float)
        except (ValueError, RecursionError):
            return
        yield from _paths_in(value, path)
    elif type(value) is tuple and len(path) < MAX_DEPTH:
        for key, member in value:
            yield (*path, key)
            yield from _paths_in(member, (*path, key))
    elif type(value) is list and len(path) < MAX_DEPTH:
        for index, element in enumerate(value):
            yield from _paths_in(element, (*path, index))


def hidden_text(text: str) -> str:
    """The placeholder for text that holds something ignored. Equal texts, and only those, get the same."""
    return f"<ignored text {digest(text)[:32]}>"


def digest(text: str) -> str:
    import hashlib

    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
