"""JSON Lines whose records are paired by key, or in any order, without holding the records.

1. Each file is checked and indexed once: see `records.py`.
2. The code that pairs the elements of an array pairs the records, from their keys or digests. Only
   unordered records that have no equal are read for that, one at a time.
3. A pair with equal digests needs no look, unless a rule may break even equal values. The other pairs, and
   the lone records, are read again, and walked by the workers in parts of about a megabyte a side.

So two files of a million records, of which ten differ, are read once, and twenty lines are read twice.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from msgspec import DecodeError, Raw

from json_regress.jsontext import nonfinite
from json_regress.plugin import Executor, Source
from json_regress.progress import progress
from json_regress_json.arrays.keyed import pair_by_key
from json_regress_json.arrays.pairing import within_work_limit
from json_regress_json.arrays.unordered import Pair, UnorderedPairing
from json_regress_json.compare import children, raw
from json_regress_json.compare.batch import ACTUAL, EXPECTED, Pairs
from json_regress_json.compare.children import Couple, Pairing
from json_regress_json.compare.context import Context
from json_regress_json.compare.inputs import compact, deep_recursion
from json_regress_json.compare.leaves import NO_LEAVES
from json_regress_json.compare.outcome import LineNumbers, Outcome, merged, outcome_of
from json_regress_json.compare.tally import Tally
from json_regress_json.compare.unused import Search, watched_paths
from json_regress_json.compare.walk import FailedElements, Observer, Walk
from json_regress_json.redact.shown import Secrets
from json_regress_json.rules import JsonRules
from json_regress_json.rules.scopes import root_scope
from json_regress_json.streams import blocks
from json_regress_json.streams.records import Records, indexed

Result = TypeVar("Result")


class _Part(NamedTuple):
    """Some pairs and lone records, for a worker to walk."""

    pairing: Pairing
    texts: tuple[bytes, bytes]
    """For each side, its records in the order of the pairing, as a JSON array."""
    lines: LineNumbers
    expected_length: int
    """How many records expected has in all."""


def compare_paired(
    sources: tuple[Source, Source], rules: JsonRules, room: int, executor: Executor
) -> Outcome:
    """Compare under the root's one `arrays` rule. `room` is how many findings to keep."""
    (rule,) = root_scope(rules).arrays
    size = sum(source.size() for source in sources)
    executor.start(size)
    with (
        progress("comparing records", 2 * size) as bar,
        indexed(sources[EXPECTED], rule.keys, executor, bar) as expected,
        indexed(sources[ACTUAL], rule.keys, executor, bar) as actual,
    ):
        files = _Files(sources, expected, actual, rules, executor, bar.advance)
        pairing = files.by_key() if rule.match == "key" else files.unordered()
        outcome = merged(
            files.map(functools.partial(_compare_part, sources, rules, room), pairing), rules, room
        )
    return outcome._replace(unused_paths=_unfound(sources, outcome.unused_paths))


class _Files(NamedTuple):
    """The two sides, indexed."""

    sources: tuple[Source, Source]
    expected: Records
    actual: Records
    rules: JsonRules
    executor: Executor
    advance: Callable[[int], None]
    """Tells the progress bar of bytes that have been read again."""

    def by_key(self) -> Iterable[Couple]:
        """The pairs and lone records that the walk has to look at."""
        scope = root_scope(self.rules)
        with LineNumbers([self.expected.lines, self.actual.lines]).added_to_failures():
            keys = self.expected.keys, self.actual.keys
            pairing = pair_by_key(keys, blocks.root_array(scope), 0, self.sources)
        if scope.child().demands:
            return pairing
        return self.expected.without_equal(self.actual, pairing, set(scope.indices))

    def unordered(self) -> Iterable[Couple]:
        """As `by_key`. The pairs that match have been walked by then, in trials."""
        scope = root_scope(self.rules)
        if scope.child().ignored:
            return ()

        def failing(pairs: list[Pair]) -> set[Pair]:
            return set[Pair]().union(*self.map(functools.partial(_try_part, self.sources, self.rules), pairs))

        context = Context(self.sources, self.expected.size + self.actual.size)
        search = UnorderedPairing(self.expected, self.actual, scope, context)
        with within_work_limit(blocks.root_array(scope)):
            for i, j in failing(search.suggest((self.expected.digest, self.actual.digest))):
                search.reject(i, j)
            return search.complete(failing)

    def map(self, task: Callable[[_Part], Result], pairing: Iterable[Couple]) -> Iterator[Result]:
        """Run the task on each part of the pairing."""
        return self.executor.map(task, self._parts(pairing), self.expected.size + self.actual.size)

    def _parts(self, pairing: Iterable[Couple]) -> Iterator[_Part]:
        couples: list[Couple] = []
        expected: list[bytes] = []
        actual: list[bytes] = []
        size = 0
        for i, j in pairing:
            couples.append((i, j))
            if i is not None:
                expected.append(self.expected.text(i))
                size += len(expected[-1])
            if j is not None:
                actual.append(self.actual.text(j))
                size += len(actual[-1])
            if size >= 2 * blocks.BLOCK_BYTES:
                self.advance(size)
                yield self._part(couples, expected, actual)
                couples, expected, actual, size = [], [], [], 0
        if couples:
            yield self._part(couples, expected, actual)

    def _part(self, pairing: Pairing, expected: list[bytes], actual: list[bytes]) -> _Part:
        expected_lines = {i: self.expected.lines[i] for i, _ in pairing if i is not None}
        actual_lines = {j: self.actual.lines[j] for _, j in pairing if j is not None}
        texts = b"[%b]" % b",".join(expected), b"[%b]" % b",".join(actual)
        return _Part(pairing, texts, LineNumbers([expected_lines, actual_lines]), len(self.expected))


def _compare_part(sources: tuple[Source, Source], rules: JsonRules, room: int, part: _Part) -> Outcome:
    tally = Tally(room, Secrets(rules), rules.max_findings)
    with deep_recursion():
        used_paths = _walk(sources, blocks.root_array(root_scope(rules)), part, tally)
        return outcome_of(tally, NO_LEAVES, part.lines, watched_paths(rules) - used_paths)


def _try_part(sources: tuple[Source, Source], rules: JsonRules, part: _Part) -> set[Pair]:
    """The pairs that do not match."""
    root = blocks.root_array(root_scope(rules))
    failed = FailedElements(root)
    with deep_recursion():
        _walk(sources, root, part, failed)
    return {(i, j) for _, i, j in failed.pairs}


def _walk(sources: tuple[Source, Source], root: Pairs, part: _Part, observer: Observer) -> set[str]:
    """Returns the paths of the rules that the walk came to."""
    expected_values, actual_values = (iter(_opened(text)) for text in part.texts)
    expected: list[Any] = [None if i is None else next(expected_values) for i, _ in part.pairing]
    actual: list[Any] = [None if j is None else next(actual_values) for _, j in part.pairing]
    # The walk opens only records that have a partner, but a repeated key may be why these have none.
    raw.refuse_repeated_keys([x or y for x, y in zip(expected, actual, strict=True) if not (x and y)])
    steps = children.steps_as_paired(part.pairing, part.expected_length)
    records = Pairs(expected, actual, root.scope.child(), root, bytes(len(expected)), *steps)
    context = Context(sources, sum(map(len, part.texts)))
    with part.lines.added_to_failures():
        Walk(context, observer, checked=True).compare(records.by_scope())
    return context.used_paths


def _opened(text: bytes) -> list[Raw]:
    try:
        return raw.open_array(compact(text))
    except DecodeError:
        return raw.open_array(compact(nonfinite.with_stand_ins(text)))


def _unfound(sources: tuple[Source, Source], paths: set[str]) -> set[str]:
    """Those of the paths that select nothing. The first block settles it for most that do select."""
    search = Search(paths, NO_LEAVES)
    search.in_records([], 0)
    for source in sources:
        first = 0
        with blocks.blocks(source) as all_blocks:
            while search.unfound and (block := next(all_blocks, None)):
                records = blocks.values_of(blocks.read_block(source, block))
                search.in_records(records, first)
                first += len(records)
    return search.unfound
