"""Starting a walk: at the roots of two whole documents, or at one part of two streams of JSON Lines."""

from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

import msgspec
from msgspec import Raw

from json_regress import jsontext
from json_regress.jsontext import nonfinite
from json_regress.plugin import Source
from json_regress_json.compare import children, raw
from json_regress_json.compare.batch import ACTUAL, EXPECTED, Pairs
from json_regress_json.compare.context import Context
from json_regress_json.compare.inputs import Document
from json_regress_json.compare.leaves import NO_LEAVES, Leaves
from json_regress_json.compare.unused import Search
from json_regress_json.compare.walk import Observer, Walk
from json_regress_json.rules.scopes import Scope

_skip_value = msgspec.json.Decoder(Raw).decode


def walk_documents(
    sources: tuple[Source, Source],
    documents: tuple[Document, Document],
    scope: Scope,
    observer: Observer,
    leaves: Leaves = NO_LEAVES,
    watched: Set[str] = frozenset(),
) -> set[str]:
    """Make the checks of JSON text that the walk does not, and walk the two documents.

    Returns those of the `watched` rule paths that select nothing on either side.
    """
    # NaN and infinity get their stand-ins once a parser trips over one. That happens in the checks, or else
    # when the roots are opened, before the observer has heard of anything.
    try:
        _check(sources, documents, scope)
    except msgspec.DecodeError:
        documents = _with_stand_ins(documents)
        _check(sources, documents, scope)
    try:
        used_paths = _walk(sources, documents, scope, observer, leaves)
    except msgspec.DecodeError:
        documents = _with_stand_ins(documents)
        used_paths = _walk(sources, documents, scope, observer, leaves)
    if watched <= used_paths:
        return set()
    search = Search(watched - used_paths, leaves)
    for document in (
        documents[:1] if search.unfound and documents[EXPECTED] == documents[ACTUAL] else documents
    ):
        search.in_document(raw.trimmed(document.text))
    return search.unfound


def _with_stand_ins(documents: tuple[Document, Document]) -> tuple[Document, Document]:
    expected, actual = documents
    texts = [nonfinite.with_stand_ins(expected.text)]
    texts.append(texts[EXPECTED] if actual.text == expected.text else nonfinite.with_stand_ins(actual.text))
    return expected._replace(text=texts[EXPECTED]), actual._replace(text=texts[ACTUAL])


def _check(sources: tuple[Source, Source], documents: tuple[Document, Document], scope: Scope) -> None:
    expected, actual = (raw.trimmed(document.text) for document in documents)
    # Opening a container checks its syntax, so two that are sure to be opened need no pass for it.
    are_alike_containers = raw.kinds(list(filter(None, (expected, actual)))) in (b"{{", b"[[")
    if not are_alike_containers or expected == actual or scope.ignored or scope.matchers:
        _skip_value(documents[EXPECTED].text)
        if expected != actual:
            _skip_value(documents[ACTUAL].text)
    # The walk relies on expected being within the limits, as measured from its own root. The array of JSON
    # Lines is no level of nesting, so beside such a file, actual has to be checked by itself too.
    from_lines = any(document.lines is not None for document in documents)
    for side in (EXPECTED, ACTUAL) if from_lines else (EXPECTED,):
        if documents[side].lines is None:
            jsontext.check_limits(documents[side].text, sources[side])


def _walk(
    sources: tuple[Source, Source],
    documents: tuple[Document, Document],
    scope: Scope,
    observer: Observer,
    leaves: Leaves,
) -> set[str]:
    """Returns the paths of the rules that the walk came to."""
    expected, actual = (raw.trimmed(document.text) for document in documents)
    from_lines = any(document.lines is not None for document in documents)
    context = Context(sources, len(expected) + len(actual), leaves)
    Walk(context, observer, checked=from_lines).compare([Pairs([expected], [actual], scope)])
    return context.used_paths


class Part(NamedTuple):
    """Records that face each other. Only at the end of the shorter file does a side have none."""

    first: int
    """The index of its first record."""
    texts: tuple[bytes, bytes]
    """Each side's records, one on each line."""
    lines: tuple[Sequence[int], Sequence[int]]


class _Records:
    """One side's records, read a batch at a time and handed out in any portions."""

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
    """Cut two files of JSON Lines at the same records, wherever either one's batch ends."""
    expected, actual = map(_Records, sources)
    first = 0
    while count := min(filter(None, (expected.waiting(), actual.waiting())), default=0):
        expected_text, expected_lines = expected.take(count)
        actual_text, actual_lines = actual.take(count)
        yield Part(first, (expected_text, actual_text), (expected_lines, actual_lines))
        first += count


def walk_part(
    sources: tuple[Source, Source], part: Part, scope: Scope, observer: Observer, watched: Set[str]
) -> set[str]:
    """Walk a part's records as elements of the root, whose scope is `scope`. Returns as `walk_documents`."""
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
    search = Search(watched - walk.context.used_paths, NO_LEAVES)
    for records in [expected] if actual is expected else [expected, actual]:
        search.in_records(records, part.first)
    return search.unfound


def _split(text: bytes) -> list[Raw]:
    try:
        return list(map(_skip_value, text.split(b"\n"))) if text else []
    except msgspec.DecodeError:
        return list(map(_skip_value, nonfinite.with_stand_ins(text).split(b"\n")))
