"""Comparing two inputs that are held whole."""

from json_regress.jsontext import check_limits, check_syntax
from json_regress.plugin import Source
from json_regress_json.compare import raw
from json_regress_json.compare.batch import ACTUAL, EXPECTED, Pairs
from json_regress_json.compare.context import Context
from json_regress_json.compare.inputs import Document, compact, is_lines, read_document
from json_regress_json.compare.leaves import NO_LEAVES, Leaves
from json_regress_json.compare.walk import Observer, Walk
from json_regress_json.rules.scopes import Scope


def read_both(sources: tuple[Source, Source]) -> tuple[Document, Document]:
    expected, actual = sources
    first = read_document(expected, is_lines(expected, actual))
    first = first._replace(text=compact(first.text))
    second = read_document(actual, is_lines(actual, expected))
    return first, second._replace(text=compact(second.text))


def walk_documents(
    sources: tuple[Source, Source],
    documents: tuple[Document, Document],
    scope: Scope,
    observer: Observer,
    leaves: Leaves = NO_LEAVES,
) -> None:
    roots = [raw.trimmed(document.text) for document in documents]
    # Opening a container checks its syntax, so two that are sure to be opened need no pass for it.
    kinds = raw.kinds(list(filter(None, roots)))
    opened = (
        kinds in (b"{{", b"[[") and roots[EXPECTED] != roots[ACTUAL] and not (scope.ignored or scope.matchers)
    )
    for source, document in zip(sources, documents, strict=True):
        if not opened and (source is sources[EXPECTED] or roots[EXPECTED] != roots[ACTUAL]):
            check_syntax(document.text, source)
    # The walk relies on expected being within the limits, as measured from its own root.
    from_lines = any(document.lines is not None for document in documents)
    for side in (EXPECTED, ACTUAL) if from_lines else (EXPECTED,):
        if documents[side].lines is None:
            check_limits(documents[side].text, sources[side])
    context = Context(sources, sum(map(len, roots)), leaves)
    Walk(context, observer, checked=from_lines).compare([Pairs(roots[:1], roots[1:], scope)])
