"""JSON Lines whose records face each other in the order of the files.

This process reads both files, and cuts them at the same records. Most parts are equal text, and for those
a worker is told only where expected has them: it still has to check them, and to apply the matchers.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from json_regress import jsontext
from json_regress.plugin import Executor, Source
from json_regress.progress import progress
from json_regress_json.compare import children
from json_regress_json.compare.batch import ACTUAL, EXPECTED
from json_regress_json.compare.context import Context
from json_regress_json.compare.inputs import deep_recursion, may_be_empty
from json_regress_json.compare.leaves import NO_LEAVES
from json_regress_json.compare.outcome import LineNumbers, Outcome, merged, outcome_of
from json_regress_json.compare.statistics import end_alike
from json_regress_json.compare.tally import Tally
from json_regress_json.compare.unused import Search, watched_paths
from json_regress_json.compare.walk import Walk
from json_regress_json.redact.shown import Secrets
from json_regress_json.rules import JsonRules
from json_regress_json.rules.scopes import root_scope
from json_regress_json.streams.blocks import (
    Block,
    blocks,
    lines_of,
    no_record,
    read_block,
    root_array,
    values_of,
)


class _Part(NamedTuple):
    """Records that face each other. Only at the end of the shorter file does a side have none."""

    first: int
    """The index of its first record."""
    expected: Block
    actual: bytes | None
    """None if it is the same text."""
    lines: tuple[Sequence[int], Sequence[int]]


class _Reader:
    """One side's records, read a block at a time and handed out in any portions."""

    def __init__(self, source: Source, all_blocks: Iterator[Block]) -> None:
        self.waiting: list[bytes] = []
        self.whole_block: Block | None = None
        """The block whose records are waiting, if that is all of them and no others."""
        self.taken = 0
        self.last_record = b""
        self.bytes_read = 0
        self._source = source
        self._blocks = all_blocks
        self._lines: Sequence[int] = ()
        self._next_line = 1

    def fill(self, wanted: int) -> None:
        """Read on if fewer records are waiting. So that little is held, it adds one block at most."""
        if len(self.waiting) >= wanted:
            return
        for block in self._blocks:
            text = read_block(self._source, block)
            lines = lines_of(text)
            numbers = _shifted(lines.positions, self._next_line)
            self._next_line += len(lines.all)
            self.bytes_read += len(text)
            if lines.records:
                self.whole_block = None if self.waiting else block
                self._lines = _joined(self._lines, numbers)
                self.waiting += lines.records
                self.last_record = lines.records[-1]
                return
        if not (self.last_record or may_be_empty(self._source)):
            raise no_record(self._source)

    def take(self, count: int) -> tuple[list[bytes], Sequence[int]]:
        records, lines = self.waiting[:count], self._lines[:count]
        self.waiting, self._lines = self.waiting[count:], self._lines[count:]
        self.whole_block = None
        self.taken += len(records)
        return records, lines


def _shifted(positions: Sequence[int], by: int) -> Sequence[int]:
    """A range stays one, since it costs nothing to build or to send."""
    return range(by, by + len(positions)) if isinstance(positions, range) else [at + by for at in positions]


def _joined(lines: Sequence[int], following: Sequence[int]) -> Sequence[int]:
    first, last = (lines or following)[0], following[-1]
    has_no_gap = last - first + 1 == len(lines) + len(following)
    return range(first, last + 1) if has_no_gap else [*lines, *following]


def compare_in_order(
    sources: tuple[Source, Source], rules: JsonRules, room: int, executor: Executor
) -> Outcome:
    """Compare the first records with each other, and so on. `room` is how many findings to keep."""
    size = sum(source.size() for source in sources)
    task = functools.partial(_compare_part, sources, rules, room)
    with blocks(sources[EXPECTED]) as expected_blocks, blocks(sources[ACTUAL]) as actual_blocks:
        expected, actual = map(_Reader, sources, (expected_blocks, actual_blocks))
        outcome = merged(executor.map(task, _parts(expected, actual, size), size), rules, room)
    # No part sees the ends of both files, if their lengths differ.
    if expected.taken and actual.taken and expected.taken != actual.taken:
        ends = values_of(expected.last_record), values_of(actual.last_record)
        if end_alike(*ends, root_scope(rules)):
            outcome.groups.note_moved("$", "shifted")
    return outcome


def _parts(expected: _Reader, actual: _Reader, size: int) -> Iterator[_Part]:
    """A part ends where a block of expected does, or sooner if the records of actual are much longer."""
    with progress("comparing records", size) as bar:
        while True:
            expected.fill(1)
            actual.fill(len(expected.waiting) or 1)
            bar.done = expected.bytes_read + actual.bytes_read
            count = min(filter(None, (len(expected.waiting), len(actual.waiting))), default=0)
            if not count:
                return
            first = max(expected.taken, actual.taken)
            block = expected.whole_block if count == len(expected.waiting) else None
            (records, lines), (actual_records, actual_lines) = expected.take(count), actual.take(count)
            actual_text = None if records == actual_records else b"".join(actual_records)
            yield _Part(first, block or b"".join(records), actual_text, (lines, actual_lines))


def _compare_part(sources: tuple[Source, Source], rules: JsonRules, room: int, part: _Part) -> Outcome:
    lines = LineNumbers(part.lines, part.first)
    tally = Tally(room, Secrets(rules), rules.max_findings)
    root = root_array(root_scope(rules))
    text = read_block(sources[EXPECTED], part.expected)
    with deep_recursion(), lines.added_to_failures():
        expected = actual = values_of(text)
        if len(expected) != len(part.lines[EXPECTED]):
            raise sources[EXPECTED].changed()
        jsontext.check_line_limits(text, sources[EXPECTED])
        if part.actual is not None:
            actual = values_of(part.actual)
            if len(expected) == len(actual):
                tally.compared_by_index(root, [expected], [actual])
        context = Context(sources, len(text) + len(text if part.actual is None else part.actual))
        if part.actual is not None or root.scope.demands:
            Walk(context, tally).compare(children.elements_by_index(root, [expected], [actual], part.first))
        search = Search(watched_paths(rules) - context.used_paths, NO_LEAVES)
        for records in [expected] if actual is expected else [expected, actual]:
            search.in_records(records, part.first)
        return outcome_of(tally, NO_LEAVES, lines, search.unfound)
