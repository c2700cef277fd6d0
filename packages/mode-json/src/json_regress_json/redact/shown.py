"""A value as a finding shows it: bounded, and without what may be a secret.

What the rules ignore is hidden by its path. But a finding often means that something has moved: with
`/user/token` ignored, the token is at `/user/0/token` once `user` has become a list. So inside a shown
value, every member is hidden that has the name of an ignored or a matched member.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Raw

from json_regress.jsontext import MAX_SHOWN_BYTES, REDACTED, nonfinite, shown_value
from json_regress.values import hidden_text, paths_in_text
from json_regress_json.compare import raw
from json_regress_json.compare.batch import ACTUAL, Pairs
from json_regress_json.rules import JsonRules
from json_regress_json.rules.paths import Step, at_any_depth, parse_path
from json_regress_json.rules.scopes import Scope, ignoring, root_scope

_NOTHING = ignoring([])


class Secrets:
    """Says what to hide in a value, as a list of scopes: whatever any of them ignores."""

    def __init__(self, rules: JsonRules) -> None:
        self._by_path = root_scope(rules)
        self._by_name = _names_scope(rules)
        self._ignores_an_index = "ignore_paths" in self._by_path.fields_with_indices

    def by_name(self, steps: Sequence[Step]) -> Scope:
        """Hides the node at these steps if it has a secret's name, and such members inside it."""
        return functools.reduce(Scope.child, steps, self._by_name)

    def hides_moved(self, pairs: Pairs) -> bool:
        """Whether one of these compared values of actual has moved to a path that is ignored."""
        if not (self._ignores_an_index and pairs.may_have_moved):
            return False
        return any(self._by_path.follow(pairs.steps_to(at, ACTUAL)).ignored for at in range(len(pairs)))

    def of_finding(
        self, code: str, expected_steps: Sequence[Step], actual_steps: Sequence[Step]
    ) -> tuple[list[Scope], list[Scope]]:
        """The scopes for a finding's expected value, and those for its actual value."""
        by_name = self.by_name(actual_steps if code == "unexpected" else expected_steps)
        if code == "value_mismatch":
            by_name = _NOTHING  # Nothing has moved into two texts that are compared.
        elif code not in ("missing", "unexpected"):
            # Both sides have this member and the rules compare it, so it is not one that has moved.
            by_name = by_name.contents
        expected = [by_name, self._by_path.follow(expected_steps)]
        # In a re-paired array the actual value has two paths, its own and its partner's.
        actual = [*expected, self._by_path.follow(actual_steps)]
        if code == "unexpected" and isinstance(actual_steps[-1], int):
            # Left over in a re-paired array, it may be any element of expected, moved and changed.
            arrays = [self._by_path.follow(steps[:-1]) for steps in (expected_steps, actual_steps)]
            actual += [array.child(index) for array in arrays if array.arrays for index in array.indices]
        return expected, actual


@functools.lru_cache(maxsize=4)
def _names_scope(rules: JsonRules) -> Scope:
    paths = [*rules.ignore_paths, *(rule.path for rule in rules.matchers)]
    last_names = [glob.rpartition(".")[2] for glob in rules.ignore]
    return ignoring(
        filter(None, (at_any_depth(parse_path(path)) for path in paths)),
        globs=[f"{above}{name}" for name in last_names if name.strip("*?0123456789") for above in ("", "*.")],
    )


def shown(value: Raw | None, scopes: list[Scope]) -> dict[str, Any]:
    """One side of a finding's details, with a placeholder for whatever any of the scopes ignores."""
    if value is None:
        return shown_value(None)
    text = b""
    for piece in _redacted(value, scopes):
        text += nonfinite.with_words(piece)
        if len(text) > MAX_SHOWN_BYTES:
            break
    return shown_value(text)


def holds_ignored(text: str, scopes: list[Scope]) -> bool:
    """Whether a string is JSON text itself, with a member that any of the scopes at the string ignores."""
    return any(scope.follow(path).ignored for path in paths_in_text(text) for scope in scopes)


def _redacted(value: Raw, scopes: list[Scope]) -> Iterator[bytes]:
    """Compact text in pieces, so that no more of a large value is opened than is shown."""
    kind = raw.kind(value)
    may_hide = any(scope.ignored_keys for scope in scopes)
    if any(scope.ignored for scope in scopes):
        yield raw.encode(REDACTED)
    elif kind == raw.OBJECT and may_hide:
        yield b"{"
        for count, (name, member) in enumerate(raw.open_object(value).items()):
            yield (b"," if count else b"") + raw.encode(name) + b":"
            yield from _redacted(member, [scope.child(name) for scope in scopes])
        yield b"}"
    elif kind == raw.ARRAY and may_hide:
        yield b"["
        for index, element in enumerate(raw.open_array(value)):
            yield b"," if index else b""
            yield from _redacted(element, [scope.child(index) for scope in scopes])
        yield b"]"
    elif kind == raw.STRING:
        text = raw.decode(value)
        yield raw.encode(hidden_text(text) if may_hide and holds_ignored(text, scopes) else text)
    else:
        yield msgspec.json.format(value, indent=-1)
