"""Comparing two files of JSON Lines, record by record, a part at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
from msgspec import Raw

from json_regress import jsontext
from json_regress.plugin import Source
from json_regress_json.compare import children
from json_regress_json.compare.batch import EXPECTED, Pairs
from json_regress_json.compare.context import Context
from json_regress_json.compare.walk import Observer, Walk
from json_regress_json.rules.scopes import Scope

_record = msgspec.json.Decoder(Raw).decode


class Part(NamedTuple):
    """Records that face each other. Only at the end of the shorter file does a side have none."""

    first: int
    """The index of its first record."""
    texts: tuple[bytes, bytes]
    """Each side's records, one on each line."""
    lines: tuple[Sequence[int], Sequence[int]]


class _Records:
    def __init__(self, source: Source) -> None:
        self._batches = jsontext.read_lines(source)
        self._lines: Sequence[int] = ()
        self._records: list[bytes] = []

    def waiting(self) -> int:
        if not self._records and (batch := next(self._batches, None)):
            self._lines, self._records = batch.records()
        return len(self._records)

    def take(self, count: int) -> tuple[bytes, Sequence[int]]:
        taken = b"\n".join(self._records[:count]), self._lines[:count]
        self._lines, self._records = self._lines[count:], self._records[count:]
        return taken


def parts(sources: tuple[Source, Source]) -> Iterator[Part]:
    expected, actual = map(_Records, sources)
    first = 0
    while count := min(filter(None, (expected.waiting(), actual.waiting())), default=0):
        (old, old_lines), (new, new_lines) = expected.take(count), actual.take(count)
        yield Part(first, (old, new), (old_lines, new_lines))
        first += count


def walk_part(sources: tuple[Source, Source], part: Part, scope: Scope, observer: Observer) -> None:
    expected = actual = _split(part.texts[0])
    jsontext.check_limits(part.texts[0], sources[EXPECTED])
    if part.texts[0] != part.texts[1]:
        actual = _split(part.texts[1])
    root = Pairs([Raw(b"[]")], [Raw(b"[]")], scope)
    root.depth = -1  # the array is ours, and does not count towards a record's nesting
    if part.texts[0] != part.texts[1] and len(expected) == len(actual):
        observer.compared_by_index(root, [expected], [actual])
    walk = Walk(Context(sources, sum(map(len, part.texts))), observer)
    walk.compare(children.elements_by_index(root, [expected], [actual], part.first))


def _split(text: bytes) -> list[Raw]:
    return list(map(_record, text.split(b"\n"))) if text else []
