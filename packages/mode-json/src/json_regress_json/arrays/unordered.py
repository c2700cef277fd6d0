"""Pairing as many unordered elements as can be paired.

Take expected `[10.4, 10.0, "a"]` and actual `["a", 10.3, 10.8]`, with a tolerance of 0.5.

1. `suggest` pairs equal text, here "a". For the rest it guesses from an id or a fingerprint. Say that it
   gives 10.3 to 10.4. That leaves 10.0 and 10.8, which are too far apart.
2. The walk tries all the guesses at once, and `reject` undoes those that do not hold.
3. `complete` searches from each unpaired element of actual for a chain of swaps. 10.8 could have 10.4,
   whose partner 10.3 could have 10.0, which is free. Making those swaps pairs one more element.

Such a chain is an augmenting path, and a pairing that has none is a maximum one (Berge's theorem).

Throughout, `i` is an index in expected, and `j` one in actual.
"""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from itertools import chain

from msgspec import Raw

from json_regress_json.arrays.candidates import Candidates, StoredElements, pair_by_id
from json_regress_json.arrays.fingerprints import Fingerprinter
from json_regress_json.compare.children import Pairing
from json_regress_json.compare.context import Context
from json_regress_json.rules.scopes import Scope

Pair = tuple[int, int]
PairTester = Callable[[list[Pair]], set[Pair]]
"""Compares pairs of elements under the rules, and returns those that do not match."""

_SAMPLES = 8
# What a trial walk, each pair in it, and each element that a search visits count towards the work limit.
_TRIAL_STEPS = 500
_PAIR_STEPS = 30
_VISIT_STEPS = 20


class UnorderedPairing:
    """The pairing of one array's elements, built by `suggest`, `reject` and `complete` in that order."""

    def __init__(
        self, expected: Sequence[Raw], actual: Sequence[Raw], scope: Scope, context: Context
    ) -> None:
        self._expected, self._actual = expected, actual
        self._scope = scope.child()
        self._context = context
        self._singled_out = set(scope.indices)

        # Expected has three kinds of element. An ignored one stands for any one element of actual, or none.
        # One with rules of its own has no comparable fingerprint, so it is a candidate for every element.
        ignored = scope.ignored_indices
        self._ignored_indices = {i for i in ignored if i < len(expected)}
        self._with_own_rules = [i for i in scope.indices if i < len(expected) and i not in ignored]
        indices = list(range(max(len(expected), len(actual))))  # so that each number is held only once
        self._ordinary = [i for i in indices[: len(expected)] if i not in self._singled_out]
        # Actual has two. An element needs no partner if its index is ignored and past the end of expected.
        self._optional = sorted(j for j in ignored if len(expected) <= j < len(actual))
        self._required = [j for j in indices[: len(actual)] if j < len(expected) or j not in ignored]

        self._partners: dict[int, int] = {}
        """For each paired `i`, its `j`."""
        self._verdicts: dict[Pair, bool] = {}
        """Whether they match, for the guesses that failed and the pairs that the search has tried."""
        self._known_matches: dict[int, list[int]] = {}
        """For a `j` that has been tried with all of its candidates, those that it matches."""
        self._without_equal: list[int] = []
        """The ordinary `i` that found no element with the same text."""
        self._last_indexed: tuple[list[int], Candidates] | None = None

    def suggest(self) -> list[Pair]:
        """Pair greedily, and return the pairs that have yet to be tried."""
        self._pair_equal_texts()
        self._without_equal = self._free()
        # Equal text needs no trial, unless there is a rule that even equal values can break.
        untried = list(self._partners.items()) if self._scope.demands else []
        for guess in (self._guess_cheaply, self._guess_by_fingerprint):
            free, unpaired = self._free(), self._unpaired(self._required)
            if not (free and unpaired):
                break
            guesses = guess(free, unpaired)
            self._partners.update(guesses)
            untried += guesses
        return untried

    def reject(self, i: int, j: int) -> None:
        """Undo a suggested pair that does not match."""
        del self._partners[i]
        self._verdicts[i, j] = False

    def complete(self, test: PairTester) -> Pairing:
        """Finish the pairing, and return the elements that it leaves out.

        Pairs in which a rule singles out an index are returned too, since redaction has to follow those.
        """
        self._maximise(test)
        missing = sorted(i for i in chain(self._ordinary, self._with_own_rules) if i not in self._partners)
        # Ignored elements of expected take what is left over, and first what is at their own indices.
        left_over = sorted(self._unpaired(self._required), key=lambda j: j not in self._ignored_indices)
        pairing: list[tuple[int | None, int | None]] = [(i, None) for i in missing]
        pairing += [(None, j) for j in left_over[len(self._ignored_indices) :]]
        if self._singled_out:
            pairing += zip(sorted(self._ignored_indices), left_over, strict=False)
            pairing += [pair for pair in self._partners.items() if not self._singled_out.isdisjoint(pair)]
        return pairing

    def _free(self) -> list[int]:
        """The ordinary elements of expected that have no partner."""
        return [i for i in self._ordinary if i not in self._partners]

    def _unpaired(self, indices: list[int]) -> list[int]:
        """Those of these elements of actual that have no partner."""
        paired = set(self._partners.values())
        return [j for j in indices if j not in paired]

    def _candidates(self, indices: list[int]) -> Candidates:
        """Fingerprints are the costly part, so a search reuses those of the guesses if it can."""
        if self._last_indexed is None or self._last_indexed[0] != indices:
            candidates = Candidates(self._expected, self._actual, indices, self._scope, self._context)
            self._last_indexed = indices, candidates
        return self._last_indexed[1]

    def _pair_equal_texts(self) -> None:
        """Equal texts pair in order. A list for each text would take most of the memory of a large file."""
        expected_text, actual_text = _text_getter(self._expected), _text_getter(self._actual)
        first: dict[bytes, int | None] = {}
        # For each `i`, the next one with the same text.
        following: list[int | None] = [None] * len(self._expected)
        for index in reversed(self._ordinary):
            text = expected_text(index)
            following[index] = first.get(text)
            first[text] = index
        for j in self._required:
            text = actual_text(j)
            if (i := first.get(text)) is not None:
                first[text] = following[i]
                self._partners[i] = j

    def _guess_cheaply(self, free: list[int], unpaired: list[int]) -> list[Pair]:
        """The partners that can be guessed without a fingerprint of every element."""
        if self._seem_unmoved(free, unpaired):
            return list(zip(free, unpaired, strict=True))
        if min(len(free), len(unpaired)) < 2:
            return []
        return pair_by_id(self._expected, free, self._actual, unpaired, self._scope)

    def _seem_unmoved(self, free: list[int], unpaired: list[int]) -> bool:
        """Whether a sample says that the elements are in the same order."""
        if len(free) != len(unpaired):
            return False
        if len(free) <= _SAMPLES:
            return len(free) == 1  # for so few, a sample costs as much as fingerprints of them all
        sample = list(zip(free, unpaired, strict=True))[:: len(free) // _SAMPLES]
        fingerprinter = Fingerprinter(self._scope, [self._expected[i] for i, _ in sample], self._context)
        return all(
            fingerprinter.of_expected(self._expected[i]).fits(fingerprinter.of_actual(self._actual[j]))
            for i, j in sample
        )

    def _guess_by_fingerprint(self, free: list[int], unpaired: list[int]) -> list[Pair]:
        candidates = self._candidates(free)
        guesses = []
        for j in sorted(unpaired, key=candidates.rank):
            if (i := next(candidates.near(j), None)) is not None:
                candidates.take(i)
                guesses.append((i, j))
        return guesses

    def _maximise(self, test: PairTester) -> None:
        """Follow augmenting paths until there is none, unless it is plain that there can be none."""
        expected_is_full = not self._with_own_rules and len(self._partners) == len(self._ordinary)
        if expected_is_full or len(self._partners) == len(self._actual):
            return
        if self._scope.loose or self._context.leaves.mark or self._optional or self._with_own_rules:
            movable = self._ordinary
        elif self._verdicts:
            # Matching is an equivalence here, so equal text can have no better partner.
            movable = self._without_equal
        else:
            return  # and under an equivalence, guesses that all held are as good as any others
        candidates = self._candidates(movable)
        # A chain never unpairs an element, so those that need a partner are served first.
        for starts in (self._required, self._optional):
            while self._augment(candidates, self._unpaired(starts), test):
                pass

    def _augment(self, candidates: Candidates, starts: list[int], test: PairTester) -> bool:
        """Find chains of swaps that share no element, try their pairs together, and make those that hold.

        Returns whether there was any chain: until there is none, the pairing may still improve.
        """
        self._context.spend(len(self._expected))
        candidates.reset()
        with_own_rules = set(self._with_own_rules)
        # Among ordinary elements a chain stays within one cell, so it needs a free element there.
        vacancies = Counter(map(candidates.cell_of_expected, self._free()))
        chains = []
        for start in starts:
            cell = candidates.cell_of_actual(start)
            if not (self._with_own_rules or vacancies[cell]):
                continue
            if swaps := self._shortest_chain(start, candidates, with_own_rules):
                vacancies[cell] -= 1
                chains.append(swaps)
        failed = self._failing([pair for swaps in chains for pair in swaps], test)
        for swaps in chains:
            if failed.isdisjoint(swaps):
                self._partners.update(swaps)
        # Where a fingerprint has misled once it will again, so try all of that element's candidates now.
        candidates.reset()
        for j in sorted({j for _, j in failed}):
            pairs = [(i, j) for i in chain(candidates.near(j), self._with_own_rules)]
            mismatched = self._failing(pairs, test)
            self._known_matches[j] = [i for i, j in pairs if (i, j) not in mismatched]
        return bool(chains)

    def _shortest_chain(self, start: int, candidates: Candidates, with_own_rules: set[int]) -> list[Pair]:
        """Breadth first, the new pairs that lead from `start` to a free element, or none if none do.

        Each element that it visits is taken out of `candidates` or `with_own_rules`.
        """
        reached_from: dict[int, int] = {}  # for each visited i, the j that could have it
        held_by: dict[int, int] = {}  # for each queued j, the i that is its partner now
        queue = deque([start])
        while queue:
            j = queue.popleft()
            known = self._known_matches.get(j)
            self._context.spend(_VISIT_STEPS + len(with_own_rules if known is None else known))
            for i in chain(candidates.near(j), sorted(with_own_rules)) if known is None else known:
                if i in with_own_rules:
                    with_own_rules.remove(i)
                elif not candidates.take(i):
                    continue
                reached_from[i] = j
                if i not in self._partners:
                    return _trace_back(i, reached_from, held_by)
                held_by[self._partners[i]] = i
                queue.append(self._partners[i])
        return []

    def _failing(self, pairs: list[Pair], test: PairTester) -> set[Pair]:
        """Those of the pairs that do not match. None is tried twice."""
        if untried := [pair for pair in pairs if pair not in self._verdicts]:
            steps = sum(_PAIR_STEPS + len(self._actual[j]) // 4 for _, j in untried)
            self._context.spend(_TRIAL_STEPS + steps)
            failed = test(untried)
            self._verdicts.update((pair, pair not in failed) for pair in untried)
        return {pair for pair in pairs if not self._verdicts[pair]}


def _text_getter(elements: Sequence[Raw]) -> Callable[[int], bytes]:
    """What gives, for an index, bytes that are equal only for elements of equal text."""
    if isinstance(elements, StoredElements):
        return elements.digest
    return lambda index: bytes(elements[index])


def _trace_back(free: int, reached_from: dict[int, int], held_by: dict[int, int]) -> list[Pair]:
    """The new pairs of a chain, from the free element at its end back to its start."""
    swaps = []
    i: int | None = free
    while i is not None:
        swaps.append((i, reached_from[i]))
        i = held_by.get(reached_from[i])
    return swaps
