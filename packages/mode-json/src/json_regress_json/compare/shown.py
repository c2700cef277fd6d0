"""A value as a finding shows it: bounded, and without what the rules ignore."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw

from json_regress.jsontext import MAX_SHOWN_BYTES, REDACTED, shown_value
from json_regress_json.compare import raw
from json_regress_json.rules.scopes import Scope


def shown(value: Raw | None, scopes: list[Scope]) -> dict[str, Any]:
    """In a re-paired array a value has two paths, and is redacted by the scopes of both."""
    if value is None:
        return shown_value(None)
    text = b""
    for piece in _redacted(value, scopes):
        text += piece
        if len(text) > MAX_SHOWN_BYTES:
            break
    return shown_value(text)


def _redacted(value: Raw, scopes: list[Scope]) -> Iterator[bytes]:
    """Compact text in pieces, so that no more of a large value is opened than is shown."""
    (kind,) = raw.kinds([value])
    if any(scope.ignored for scope in scopes):
        yield raw.encode(REDACTED)
    elif kind == raw.OBJECT and _may_hide(scopes):
        yield b"{"
        for count, (name, member) in enumerate(raw.open_object(value).items()):
            yield (b"," if count else b"") + raw.encode(name) + b":"
            yield from _redacted(member, [scope.child(name) for scope in scopes])
        yield b"}"
    elif kind == raw.ARRAY and _may_hide(scopes):
        yield b"["
        for index, element in enumerate(raw.open_array(value)):
            yield b"," if index else b""
            yield from _redacted(element, [scope.child(index) for scope in scopes])
        yield b"]"
    elif kind == raw.STRING:
        yield raw.encode(raw.decode(value))
    else:
        yield msgspec.json.format(value, indent=-1)


def _may_hide(scopes: list[Scope]) -> bool:
    return any("ignore_paths" in scope.fields for scope in scopes)
