"""Opening many records that are wrapped alike, through all their levels at once.

Opening an object scans all that it holds, so records that are 100 deep would be scanned 100 times. If the
first of a batch is `{"n":1,"next":{"n":2,"next":{"n":3,"next":7}}}`, it has a chain of three links, each of
which holds most of its text in the member `next`. Nested structs decode that chain of every record in one
pass. The walk then gets the batches that it would have made itself: `n`, `next.n`, `next.next.n` and
`next.next.next`. If the records are equal but for the end of the chain, it gets only the last.
"""

import functools
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from json_regress_json.compare import children, raw
from json_regress_json.compare.batch import SLICE_BYTES, Pairs
from json_regress_json.compare.children import FEW_NAMES
from json_regress_json.rules.scopes import Scope

# Enough links to pay for defining a struct for each.
_LONG = 8


class _Link(NamedTuple):
    names: tuple[str, ...]
    """Its members."""
    inner: str
    """The member that holds the next link, or the end of the chain."""


_Chain = tuple[_Link, ...]


class Chains:
    """Looks for a chain once for each kind of record, which comes in many slices."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, Scope], _Chain] = {}

    def opened(self, objects: Pairs) -> Iterator[Pairs] | None:
        """The batches below the objects, or None unless they all have one long chain."""
        # It is tried where records start, and not again at each level of a chain that did not fit.
        if isinstance(objects.steps, str) or len(objects.expected[0]) > 2 * SLICE_BYTES:
            return None
        kind = objects.pattern(), objects.scope
        if kind not in self._known:
            self._known[kind] = _chain_of(objects.expected[0], objects.actual[0], objects.scope)
        chain = self._known[kind]
        if len(chain) < _LONG:
            return None
        if (expected := _decoded(objects.expected, chain)) and (actual := _decoded(objects.actual, chain)):
            return _batches(objects, chain, expected, actual)
        self._known[kind] = ()
        return None


def _chain_of(expected: Raw, actual: Raw, scope: Scope) -> _Chain:
    """It goes on while the walk would do no more than open the largest member that differs."""
    links = []
    while True:
        members, actual_members = raw.open_object(expected), raw.open_object(actual)
        if not 0 < len(members) <= FEW_NAMES or members.keys() != actual_members.keys():
            break
        differing = [name for name in members if members[name] != actual_members[name]]
        inner = max(differing or members, key=lambda name: len(members[name]))
        links.append(_Link(tuple(members), inner))
        expected, actual, scope = members[inner], actual_members[inner], scope.child(inner)
        if expected == actual or raw.kinds([expected, actual]) != b"{{":
            break
        if scope.skipped or scope.matchers or scope.waived:
            break
    return tuple(links)


def _decoded(values: list[Raw], chain: _Chain) -> list[Any] | None:
    """None if a record has another chain, or repeats a key in it. The walk then decides what that means."""
    try:
        records = list(map(_decoder(chain), values))
    except (msgspec.ValidationError, ValueError):  # other keys, or one that cannot name a field
        return None
    return records if raw.keeps_members(values, records) else None


def _batches(objects: Pairs, chain: _Chain, expected: list[Any], actual: list[Any]) -> Iterator[Pairs]:
    ends = _cut_ends(expected, chain), _cut_ends(actual, chain)
    needs_a_look = bool(objects.scope.demands) or expected != actual
    everyone = range(len(objects))
    # The batch of a link is only the way back to the root. Nothing reads its values.
    unread = [None] * len(objects)
    pairs = objects
    for names, inner in chain:
        if needs_a_look:
            columns = {
                name: (list(map(getter, expected)), list(map(getter, actual)))
                for name, getter in zip(names, map(attrgetter, _fields(names, inner)), strict=True)
            }
            expected, actual = columns.pop(inner)
            yield from children.by_column(pairs, [(name, *columns[name]) for name in sorted(columns)])
        pairs = Pairs(unread, unread, pairs.scope.child(inner), pairs, everyone, inner)
    yield pairs.with_values(*ends)


def _cut_ends(records: list[Any], chain: _Chain) -> list[Raw]:
    """Take out the value at the end of each record's chain, so that the rest can be compared at once."""
    last_links = list(map(attrgetter(".".join(["inner"] * (len(chain) - 1))), records))
    ends = [link.inner for link in last_links]
    for link in last_links:
        link.inner = None
    return ends


def _fields(names: tuple[str, ...], inner: str) -> list[str]:
    return ["inner" if name == inner else f"field{number}" for number, name in enumerate(names)]


@functools.lru_cache(maxsize=32)
def _decoder(chain: _Chain) -> Callable[[Raw], Any]:
    below: Any = Raw
    for names, inner in reversed(chain):
        fields = [
            (field, below if name == inner else Raw, msgspec.field(name=name))
            for field, name in zip(_fields(names, inner), names, strict=True)
        ]
        below = msgspec.defstruct("Link", fields, forbid_unknown_fields=True, gc=False)
    return msgspec.json.Decoder(below).decode
