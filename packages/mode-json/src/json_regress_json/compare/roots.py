"""Starting a walk at the roots of two whole documents."""

from collections.abc import Set

import msgspec

from json_regress import jsontext
from json_regress.jsontext import nonfinite
from json_regress.plugin import Source
from json_regress_json.compare import raw
from json_regress_json.compare.batch import ACTUAL, EXPECTED, Pairs
from json_regress_json.compare.context import Context
from json_regress_json.compare.inputs import Document
from json_regress_json.compare.leaves import NO_LEAVES, Leaves
from json_regress_json.compare.unused import Search
from json_regress_json.compare.walk import Observer, Walk
from json_regress_json.rules.scopes import Scope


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
        raw.skip_value(documents[EXPECTED].text)
        if expected != actual:
            raw.skip_value(documents[ACTUAL].text)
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
