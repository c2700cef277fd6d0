"""The path to a part of a value, and the ways to write it.

A path is a tuple of steps: an `int` for an index, and a `str` for a key. Only the path tells places
apart. Its renderings are for people, rules and files, and two paths may share one:

    value           path          pointer   dotted   json_path
    {"a": [x]}      ("a", 0)      /a/0      a.0      $.a[0]
    {"a": {0: x}}   ("a", "0")    /a/0      a.0      $.a["0"]
    {"a.0": x}      ("a.0",)      /a.0      a.0      $["a.0"]
"""

import json
from collections.abc import Iterable

MAX_DEPTH = 128
"""How deep containers may be nested, in a value and in JSON text."""

Step = str | int
ValuePath = tuple[Step, ...]


class Key(str):
    """A key as JSON spells it, whose `name` in a dotted path is different: `true` is named `True`.

    A key with no name stands for its parent, as the data of a masked array does.
    """

    name: str | None

    def __new__(cls, text: str, name: str | None) -> "Key":
        key = super().__new__(cls, text)
        key.name = name
        return key


class Field(int):
    """An index of a named tuple, which knows the `name` of its field."""

    name: str

    def __new__(cls, index: int, name: str) -> "Field":
        field = super().__new__(cls, index)
        field.name = name
        return field


def names(path: Iterable[Step], *, fields: bool = False) -> list[str]:
    """The steps as Python prints them. With `fields`, a named tuple's indices go by their names.

    >>> ":".join(names(("attn", Field(0, "weights")), fields=True))
    'attn:weights'
    """
    named = (Key, Field) if fields else (Key,)
    parts = (step.name if isinstance(step, named) else str(step) for step in path)
    return [part for part in parts if part is not None]


def dotted(path: Iterable[Step]) -> str:
    """The name of a tensor at this path, as a flat file has it: `optimizer.state.0.exp_avg`."""
    path = tuple(path)
    return ".".join(names(path) if Key in map(type, path) else map(str, path))


def json_path(path: Iterable[Step]) -> str:
    """The JSONPath of exactly this place: `$.a[0]`. No other path has the same one."""
    text = "$"
    for step in path:
        if isinstance(step, str) and step.isidentifier():
            text += f".{step}"
        else:
            text += f"[{json.dumps(step, ensure_ascii=False)}]"
    return text


def escape_key(key: str) -> str:
    """An object key as one segment of a pointer."""
    return key.replace("~", "~0").replace("/", "~1")


def pointer(path: Iterable[Step]) -> str:
    """The RFC 6901 pointer to this path: `/a/0`."""
    return "".join(f"/{escape_key(str(step))}" for step in path)


def pointer_steps(text: str) -> list[str]:
    """The keys of a valid pointer. An index stays text."""
    return [step.replace("~1", "/").replace("~0", "~") for step in text.split("/")[1:]]
