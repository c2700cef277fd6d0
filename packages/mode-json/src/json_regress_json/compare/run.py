"""From two sources to the findings and statistics of a report.

Two files of JSON Lines are compared a part at a time, on every core. Anything else is held whole.
"""

from json_regress.executor import can_fork
from json_regress.jsontext import MAX_DOCUMENT_BYTES, check_limits, read_json
from json_regress.plugin import JSON_LINES, Executor, Findings, Source
from json_regress_json.compare.batch import ACTUAL, EXPECTED
from json_regress_json.compare.findings import Statistics
from json_regress_json.compare.inputs import (
    Document,
    compact,
    deep_recursion,
    is_lines,
    locating_faults,
    read_both,
)
from json_regress_json.compare.leaves import NO_LEAVES, Leaves
from json_regress_json.compare.outcome import LineNumbers, Outcome, outcome_of
from json_regress_json.compare.roots import walk_documents
from json_regress_json.compare.tally import Tally
from json_regress_json.compare.unused import watched_paths
from json_regress_json.redact.shown import Secrets
from json_regress_json.rules import JsonRules
from json_regress_json.rules.paths import parse_path
from json_regress_json.rules.scopes import FIELDS, Scope, root_scope

_WORTH_FORKING = 4 << 20
WORTH_ABRIDGING = 4 << 20


def compare(
    expected: Source, actual: Source, rules: JsonRules, findings: Findings, executor: Executor
) -> Statistics:
    """Add what differs under the rules to `findings`, and return the statistics."""
    if _are_the_same_value(expected, actual) and not any(getattr(rules, field) for field in FIELDS):
        # Only a rule for a path can fail equal values, or go unused. Setting up the walk would take most of
        # the time of a small assert.
        check_limits(read_json(expected), expected)
        return Statistics()
    sources = expected, actual
    scope = root_scope(rules)
    with locating_faults(sources, rules), deep_recursion():
        if not (is_lines(expected, actual) and is_lines(actual, expected) and _can_stream(scope)):
            documents = _read_whole(sources, rules, executor)
            cores = _cores_for(len(documents[EXPECTED].text), executor)
            outcome = _compare_documents(sources, documents, rules, findings.room, NO_LEAVES, cores)
        elif scope.arrays:
            from json_regress_json.streams.paired import compare_paired

            outcome = compare_paired(sources, rules, findings.room, executor)
        else:
            from json_regress_json.streams.in_order import compare_in_order

            outcome = compare_in_order(sources, rules, findings.room, executor)
    return outcome.report_to(findings, rules)


def _read_whole(
    sources: tuple[Source, Source], rules: JsonRules, executor: Executor
) -> tuple[Document, Document]:
    if _can_abridge(sources, rules):
        from json_regress_json.compare.fastpaths.abridging import abridged

        if documents := abridged(sources, _cores_for(sources[EXPECTED].size(), executor)):
            return documents
    return read_both(sources)


def _cores_for(size: int, executor: Executor) -> int:
    return executor.threads if size >= _WORTH_FORKING and can_fork() else 1


def _can_abridge(sources: tuple[Source, Source], rules: JsonRules) -> bool:
    """Matchers look at equal records too, `arrays` may pair them, and a pointer may be sought in one."""
    if any(source.in_memory or source.has_text_suffix(*JSON_LINES) for source in sources):
        return False
    if not all(WORTH_ABRIDGING <= source.size() <= MAX_DOCUMENT_BYTES for source in sources):
        return False
    segments = [segment for path in watched_paths(rules) for segment in parse_path(path)]
    return not (rules.matchers or rules.arrays or any(segment.position is not None for segment in segments))


def _are_the_same_value(expected: Source, actual: Source) -> bool:
    """Whether both are plain JSON in memory, with one text."""
    if not (expected.in_memory and actual.in_memory):
        return False
    return expected.tree.text is not None and expected.tree.text == actual.tree.text


def _can_stream(root: Scope) -> bool:
    """Aligning needs all the records at once, and so does a rule that judges the root whole."""
    if root.matchers or root.ignored or len(root.arrays) > 1:
        return False
    return not root.arrays or root.arrays[0].match != "aligned"


def compare_texts(
    sources: tuple[Source, Source],
    texts: tuple[bytes, bytes],
    rules: JsonRules,
    findings: Findings,
    leaves: Leaves,
) -> Statistics:
    """As `compare`, for the sources' JSON texts, in which tokens stand for the `leaves`."""
    documents = Document(compact(texts[EXPECTED])), Document(compact(texts[ACTUAL]))
    # Text that was made from a value is valid, so only a file can be at fault.
    files = [source for source in sources if not source.in_memory]
    with locating_faults(files, rules), deep_recursion():
        outcome = _compare_documents(sources, documents, rules, findings.room, leaves)
    return outcome.report_to(findings, rules)


def _compare_documents(
    sources: tuple[Source, Source],
    documents: tuple[Document, Document],
    rules: JsonRules,
    room: int,
    leaves: Leaves,
    cores: int = 1,
) -> Outcome:
    lines = LineNumbers([document.lines for document in documents])
    tally = Tally(room, Secrets(rules), rules.max_findings)
    with lines.added_to_failures():
        unused = walk_documents(
            sources, documents, root_scope(rules), tally, leaves, watched_paths(rules), cores
        )
    return outcome_of(tally, leaves, lines, unused)
