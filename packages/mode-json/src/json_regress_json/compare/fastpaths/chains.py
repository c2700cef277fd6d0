"""Opening many records that are wrapped alike, through all their levels at once.

Opening an object scans all that it holds, so records that are 100 deep would be scanned 100 times. If the
first of a batch is `{"n":1,"next":{"n":2,"next":{"n":3,"next":7}}}`, it has a chain of three links, each of
which holds most of its text in the member `next`. Nested structs decode that chain of every record in one
pass. The walk then gets the batches that it would have made itself: `n`, `next.n`, `next.next.n` and
`next.next.next`. If actual has the same text around the end of each chain, it gets only the last.
"""

import functools
from collections.abc import Callable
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
# No JSON text has this byte.
_HOLE = b"\0"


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

    def opened(self, objects: Pairs) -> list[Pairs]:
        """The batches below the objects, or none unless they all have one long chain."""
        # It is tried where records start, and not again at each level of a chain that did not fit.
        if isinstance(objects.steps, str) or len(objects.expected[0]) > 2 * SLICE_BYTES:
            return []
        kind = objects.pattern(), objects.scope
        if kind not in self._known:
            self._known[kind] = _chain_of(objects.expected[0], objects.actual[0], objects.scope)
        chain = self._known[kind]
        if len(chain) < _LONG:
            return []
        try:
            batches = _ends_only(objects, chain) or _every_member(objects, chain)
        except (msgspec.DecodeError, ValueError):  # other keys, or one that cannot name a field
            batches = []
        if not batches:
            self._known[kind] = ()
        return batches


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


def _ends_only(objects: Pairs, chain: _Chain) -> list[Pairs]:
    """The batch of the chains' ends, if the sides have one text around them. Only expected is decoded."""
    if objects.scope.demands:  # even equal values can break such a rule
        return []
    decode = _decoder(chain)
    last_link_of = attrgetter(".".join(["inner"] * (len(chain) - 1)))
    expected_ends, actual_ends = [], []
    for expected, actual in zip(objects.expected, map(bytes, objects.actual), strict=True):
        record = decode(expected)
        link = last_link_of(record)
        end, link.inner = link.inner, Raw(_HOLE)
        before, after = raw.encode(record).split(_HOLE)
        # Text of the same length has lost no repeated key.
        if len(before) + len(end) + len(after) != len(expected):
            return []
        if not (actual.startswith(before) and actual.endswith(after)):
            return []
        expected_ends.append(end)
        # This fails unless what lies between is one value.
        actual_ends.append(raw.skip_value(actual[len(before) : -len(after)]))
    pairs = objects
    for link in chain:
        pairs = _below(pairs, link)
    return [pairs.with_values(expected_ends, actual_ends)]


def _every_member(objects: Pairs, chain: _Chain) -> list[Pairs]:
    """There are none if a record repeats a key. The walk then decides whether that counts."""
    decode = _decoder(chain)
    expected, actual = list(map(decode, objects.expected)), list(map(decode, objects.actual))
    if not (raw.keeps_members(objects.expected, expected) and raw.keeps_members(objects.actual, actual)):
        return []
    batches: list[Pairs] = []
    pairs = objects
    for link in chain:
        columns = {
            name: (list(map(getter, expected)), list(map(getter, actual)))
            for name, getter in zip(link.names, map(attrgetter, _fields(*link)), strict=True)
        }
        expected, actual = columns.pop(link.inner)
        batches += children.by_column(pairs, [(name, *columns[name]) for name in sorted(columns)])
        pairs = _below(pairs, link)
    return [*batches, pairs.with_values(expected, actual)]


def _below(pairs: Pairs, link: _Link) -> Pairs:
    """The batch one link down, as a way back to the root. Its values are still those of the records."""
    scope = pairs.scope.child(link.inner)
    return Pairs(pairs.expected, pairs.actual, scope, pairs, range(len(pairs)), link.inner)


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
