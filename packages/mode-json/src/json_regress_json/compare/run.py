"""From two sources to the findings and statistics of a report."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec import Raw

from json_regress.plugin import Executor, Failure, Findings, Source
from json_regress.progress import progress
from json_regress_json.compare.documents import read_both, walk_documents
from json_regress_json.compare.groups import Groups
from json_regress_json.compare.inputs import Document, compact, deep_recursion, is_lines, locating_faults
from json_regress_json.compare.leaves import NO_LEAVES, Leaves
from json_regress_json.compare.streams import Part, parts, walk_part
from json_regress_json.compare.tally import Tally, looks_shifted
from json_regress_json.redact.shown import Secrets
from json_regress_json.rules import JsonRules
from json_regress_json.rules.scopes import root_scope

Lines = Sequence[Sequence[int] | None]
"""For each side that is JSON Lines, the line of each record."""


class _Outcome(NamedTuple):
    """Of a whole comparison, or of one part of a stream."""

    first: list[tuple[tuple[bytes, str], dict[str, Any], dict[str, Any]]]
    """The findings that sort first: (order and code, location, details)."""
    groups: Groups


def compare(
    expected: Source, actual: Source, rules: JsonRules, findings: Findings, executor: Executor
) -> dict[str, Any]:
    sources = expected, actual
    scope = root_scope(rules)
    root_is_plain = not (scope.arrays or scope.matchers or scope.ignored)
    with locating_faults(sources, rules), deep_recursion():
        if root_is_plain and is_lines(expected, actual) and is_lines(actual, expected):
            outcome = _compare_streams(sources, rules, findings.room, executor)
        else:
            outcome = _compare_documents(sources, read_both(sources), rules, findings.room)
    return _report(outcome, findings)


def compare_texts(
    sources: tuple[Source, Source],
    texts: tuple[bytes, bytes],
    rules: JsonRules,
    findings: Findings,
    leaves: Leaves,
) -> dict[str, Any]:
    """As `compare`, for the sources' JSON texts, in which tokens stand for the `leaves`."""
    documents = Document(compact(texts[0])), Document(compact(texts[1]))
    files = [source for source in sources if not source.in_memory]
    with (
        locating_faults((files[0], files[-1]), rules) if files else contextlib.nullcontext(),
        deep_recursion(),
    ):
        outcome = _compare_documents(sources, documents, rules, findings.room, leaves)
    return _report(outcome, findings)


def _report(outcome: _Outcome, findings: Findings) -> dict[str, Any]:
    for (_, code), location, details in outcome.first:
        findings.add(code, location, details)
    findings.count(outcome.groups.total - len(outcome.first))
    return outcome.groups.statistics()


def _compare_documents(
    sources: tuple[Source, Source],
    documents: tuple[Document, Document],
    rules: JsonRules,
    room: int,
    leaves: Leaves = NO_LEAVES,
) -> _Outcome:
    lines = [document.lines for document in documents]
    tally = Tally(room)
    with _adding_line(lines, 0):
        walk_documents(sources, documents, root_scope(rules), tally, leaves)
    return _outcome(tally, Secrets(rules), lines, 0, leaves)


def _compare_streams(
    sources: tuple[Source, Source], rules: JsonRules, room: int, executor: Executor
) -> _Outcome:
    size = sum(source.size() for source in sources)
    counts = [0, 0]
    last_records = [b"", b""]

    def tracked_parts() -> Iterator[Part]:
        with progress("comparing records", size) as bar:
            for part in parts(sources):
                for side, text in enumerate(part.texts):
                    counts[side] += len(part.lines[side])
                    last_records[side] = text[text.rfind(b"\n") + 1 :] or last_records[side]
                    bar.advance(len(text))
                yield part

    merged = _Outcome([], Groups())
    for outcome in executor.map(
        functools.partial(_compare_part, sources, rules, room), tracked_parts(), size
    ):
        merged.first[:] = sorted(merged.first + outcome.first, key=lambda finding: finding[0])[:room]
        merged.groups.merge(outcome.groups)
    if counts[0] != counts[1] and looks_shifted([Raw(last_records[0])], [Raw(last_records[1])]):
        merged.groups.note_moved("$", "shifted")
    return merged


def _compare_part(sources: tuple[Source, Source], rules: JsonRules, room: int, part: Part) -> _Outcome:
    scope = root_scope(rules)
    tally = Tally(room)
    with deep_recursion(), _adding_line(part.lines, part.first):
        walk_part(sources, part, scope, tally)
        return _outcome(tally, Secrets(rules), part.lines, part.first)


def _outcome(
    tally: Tally, secrets: Secrets, lines: Lines, first: int, leaves: Leaves = NO_LEAVES
) -> _Outcome:
    described = [
        (
            finding.order,
            _with_line(finding.location(), lines[finding.side], first),
            finding.details(secrets, leaves),
        )
        for finding in tally.first
    ]
    return _Outcome(described, tally.groups)


@contextlib.contextmanager
def _adding_line(lines: Lines, first: int) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        _with_line(failure.location, lines[failure.location.get("side") == "actual"], first)
        raise


def _with_line(location: dict[str, Any], lines: Sequence[int] | None, first: int) -> dict[str, Any]:
    if lines and location.get("path"):
        location["line"] = lines[int(location["path"].split("/")[1]) - first]
    return location
