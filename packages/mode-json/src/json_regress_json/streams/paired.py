"""JSON Lines whose records are paired by key, or in any order, without holding the records.

1. Each file is checked and indexed once: see `records.py`.
2. The code that pairs the elements of an array pairs the records, from their keys or digests. Only
   unordered records that have no equal are read for that.
3. A pair with equal digests needs no look, unless a rule may break even equal values. The other pairs, and
   the lone records, are read again and walked by the workers, in parts of about a megabyte a side.

So two files of a million records, of which ten differ, are read once, and twenty lines are read twice.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from json_regress.executor import batched
from json_regress.plugin import Executor, Source
from json_regress.progress import progress
from json_regress_json.arrays.keyed import pair_by_key
from json_regress_json.arrays.pairing import within_work_limit
from json_regress_json.arrays.unordered import Pair, UnorderedPairing
from json_regress_json.compare import children, raw
from json_regress_json.compare.batch import ACTUAL, EXPECTED, Pairs
from json_regress_json.compare.children import Couple, Pairing
from json_regress_json.compare.context import Context
from json_regress_json.compare.inputs import deep_recursion
from json_regress_json.compare.leaves import NO_LEAVES
from json_regress_json.compare.outcome import LineNumbers, Outcome, merged, outcome_of
from json_regress_json.compare.tally import Tally
from json_regress_json.compare.unused import Search, watched_paths
from json_regress_json.compare.walk import FailedElements, Observer, Walk
from json_regress_json.redact.shown import Secrets
from json_regress_json.rules import JsonRules
from json_regress_json.rules.scopes import Scope, root_scope
from json_regress_json.streams import blocks
from json_regress_json.streams.joining import join
from json_regress_json.streams.records import Excerpt, Records, indexed, values_in

Result = TypeVar("Result")


class _Part(NamedTuple):
    """Some pairs and lone records, for a worker to walk."""

    pairing: Pairing
    excerpts: tuple[Excerpt, Excerpt]
    """For each side, its records in the order of the pairing."""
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
        indexed(sources[ACTUAL], rule.keys, executor, bar, not _walk_checks_limits(rules)) as actual,
    ):
        files = _Files(sources, expected, actual, rules, executor, bar.advance)
        lines = LineNumbers([expected.lines, actual.lines])
        with lines.added_to_failures():
            pairing = files.by_key() if rule.match == "key" else files.unordered()
            parts = files.map(functools.partial(_compare_part, sources, rules, room), pairing)
            outcome = merged(parts, rules, room)
    for findings in (outcome.first_findings, *outcome.examples.values()):
        lines.added_to(findings)
    return outcome._replace(unused_paths=_unfound(sources, outcome.unused_paths))


def _walk_checks_limits(rules: JsonRules) -> bool:
    """Whether each record of actual is either walked, or the same text as one of expected."""
    scope = root_scope(rules)
    return scope.arrays[0].match == "key" and not _ignores_records(scope)


def _ignores_records(scope: Scope) -> bool:
    return bool(scope.ignored_indices or scope.child().ignored)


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
        # Equal text needs no look, unless a rule that even equal values can break may apply in it.
        kept = range(len(self.expected)) if scope.child().demands else set(scope.indices)
        if not _ignores_records(scope):
            size = self.expected.size + self.actual.size
            if (pairing := join(self.expected.keys, self.actual.keys, kept, self.executor, size)) is not None:
                return pairing
        keys = self.expected.keys.in_order(), self.actual.keys.in_order()
        return (
            (i, j)
            for i, j in pair_by_key(keys, blocks.root_array(scope), 0, self.sources)
            if i is None or j is None or i in kept or self.expected.digest(i) != self.actual.digest(j)
        )

    def unordered(self) -> Iterable[Couple]:
        """As `by_key`. The pairs that match have been walked by then, in trials."""
        scope = root_scope(self.rules)
        if scope.child().ignored:
            return ()

        def failing(pairs: Iterable[Pair]) -> set[Pair]:
            return set[Pair]().union(*self.map(functools.partial(_try_part, self.sources, self.rules), pairs))

        context = Context(self.sources, self.expected.size + self.actual.size)
        search = UnorderedPairing(self.expected, self.actual, scope, context)
        with within_work_limit(blocks.root_array(scope)):
            for i, j in failing(search.suggest()):
                search.reject(i, j)
            return search.complete(failing)

    def map(self, task: Callable[[_Part], Result], pairing: Iterable[Couple]) -> Iterator[Result]:
        """Run the task on each part of the pairing."""
        return self.executor.map(task, self._parts(pairing), self.expected.size + self.actual.size)

    def _parts(self, pairing: Iterable[Couple]) -> Iterator[_Part]:
        expected_lengths, actual_lengths = self.expected.lengths, self.actual.lengths

        def size_of(couple: Couple) -> int:
            i, j = couple
            return (0 if i is None else expected_lengths[i]) + (0 if j is None else actual_lengths[j])

        for couples in batched(pairing, 2 * blocks.BLOCK_BYTES, size_of):
            expected = self.expected.excerpt([i for i, _ in couples if i is not None])
            actual = self.actual.excerpt([j for _, j in couples if j is not None])
            self.advance(2 * blocks.BLOCK_BYTES)
            yield _Part(couples, (expected, actual), len(self.expected))


def _compare_part(sources: tuple[Source, Source], rules: JsonRules, room: int, part: _Part) -> Outcome:
    tally = Tally(room, Secrets(rules), rules.max_findings)
    with deep_recursion():
        root = blocks.root_array(root_scope(rules))
        used_paths = _walk(sources, root, part, tally, checked=not _walk_checks_limits(rules))
        return outcome_of(tally, NO_LEAVES, LineNumbers([None, None]), watched_paths(rules) - used_paths)


def _try_part(sources: tuple[Source, Source], rules: JsonRules, part: _Part) -> set[Pair]:
    """The pairs that do not match."""
    root = blocks.root_array(root_scope(rules))
    failed = FailedElements(root)
    with deep_recursion():
        _walk(sources, root, part, failed, checked=True)
    return {(i, j) for _, i, j in failed.pairs}


def _walk(
    sources: tuple[Source, Source], root: Pairs, part: _Part, observer: Observer, checked: bool
) -> set[str]:
    """Returns the paths of the rules that the walk came to."""
    values = list(map(values_in, sources, part.excerpts))
    expected_values, actual_values = map(iter, values)
    expected: list[Any] = [None if i is None else next(expected_values) for i, _ in part.pairing]
    actual: list[Any] = [None if j is None else next(actual_values) for _, j in part.pairing]
    # The walk opens only records that have a partner, but a repeated key may be why these have none.
    raw.refuse_repeated_keys([x or y for x, y in zip(expected, actual, strict=True) if not (x and y)])
    steps = children.steps_as_paired(part.pairing, part.expected_length)
    records = Pairs(expected, actual, root.scope.child(), root, bytes(len(expected)), *steps)
    context = Context(sources, sum(sum(map(len, side)) for side in values))
    Walk(context, observer, checked).compare(records.by_scope())
    return context.used_paths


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
