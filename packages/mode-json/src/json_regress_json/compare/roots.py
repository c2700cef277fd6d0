"""Starting a walk at the roots of two whole documents."""

from collections.abc import Set

import msgspec

from json_regress import jsontext
from json_regress.executor import all_hold
from json_regress.jsontext import nonfinite
from json_regress.plugin import Source
from json_regress_json.compare import raw
from json_regress_json.compare.batch import ACTUAL, EXPECTED, Pairs
from json_regress_json.compare.context import Context
from json_regress_json.compare.fastpaths.opening import Opener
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
    cores: int = 1,
) -> set[str]:
    """Make the checks of JSON text that the walk does not, and walk the two documents.

    Returns those of the `watched` rule paths that select nothing on either side. More than one of
    `cores` is worth having only for large documents, in a process that can fork.
    """
    # NaN and infinity get their stand-ins once a parser trips over one.
    try:
        roots, opener = _checked_roots(sources, documents, scope, cores)
    except msgspec.DecodeError:
        documents = _with_stand_ins(documents)
        roots, opener = _checked_roots(sources, documents, scope, cores)
    context = Context(sources, roots.size(), leaves, cores)
    Walk(context, observer, _has_lines(documents), opener).compare([roots])
    used_paths = context.used_paths
    if watched <= used_paths:
        return set()
    search = Search(watched - used_paths, leaves)
    search.in_document(raw.trimmed(documents[EXPECTED].text))
    if search.unfound and documents[EXPECTED] != documents[ACTUAL]:
        search.in_document(raw.trimmed(documents[ACTUAL].text))
    return search.unfound


def _with_stand_ins(documents: tuple[Document, Document]) -> tuple[Document, Document]:
    expected, actual = documents
    texts = [nonfinite.with_stand_ins(expected.text)]
    texts.append(texts[EXPECTED] if actual.text == expected.text else nonfinite.with_stand_ins(actual.text))
    return expected._replace(text=texts[EXPECTED]), actual._replace(text=texts[ACTUAL])


def _has_lines(documents: tuple[Document, Document]) -> bool:
    return any(document.lines is not None for document in documents)


def _checked_roots(
    sources: tuple[Source, Source], documents: tuple[Document, Document], scope: Scope, cores: int
) -> tuple[Pairs, Opener]:
    """The batch of the two roots, and an opener that holds what checking their syntax has opened."""
    expected, actual = (raw.trimmed(document.text) for document in documents)
    opener = Opener(documents[EXPECTED].is_abridged)

    def check_syntax() -> bool:
        # Opening a container checks its syntax, so two that are sure to be opened need no pass for it.
        are_alike_containers = raw.kinds(list(filter(None, (expected, actual)))) in (b"{{", b"[[")
        will_be_opened = are_alike_containers and not (scope.ignored or scope.matchers)
        if expected == actual:
            raw.skip_value(documents[EXPECTED].text)
            return True
        for document, root in zip(documents, (expected, actual), strict=True):
            if not (will_be_opened and opener.open_ahead(root)):
                raw.skip_value(document.text)
        return True

    def check_limits() -> bool:
        # The walk relies on expected being within the limits, as measured from its own root. The array of
        # JSON Lines is no level of nesting, so beside such a file, actual has to be checked by itself too.
        for side in (EXPECTED, ACTUAL) if _has_lines(documents) else (EXPECTED,):
            if documents[side].lines is None:
                jsontext.check_limits(documents[side].text, sources[side])
        return True

    # The two take about as long as each other. If the limits are broken, a check here says where.
    if cores == 1:
        check_syntax()
        check_limits()
    elif not all_hold([check_syntax, check_limits]):
        check_limits()
    return Pairs([expected], [actual], scope), opener
