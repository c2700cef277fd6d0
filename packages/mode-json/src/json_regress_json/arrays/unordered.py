"""Pairing as many unordered elements as can be paired.

Equal text is paired first, then labels and fingerprints suggest partners for the rest, and the walk tries
all the suggestions at once. Under a tolerance a good pair can stand in the way of two others, so what is
still unpaired then searches for augmenting paths, which makes the pairing a maximum one.
"""

from collections import Counter, deque
from collections.abc import Callable
from itertools import chain, islice

from msgspec import Raw

from json_regress_json.arrays.candidates import Candidates
from json_regress_json.arrays.fingerprints import Fingerprinter
from json_regress_json.arrays.labels import pair_by_label
from json_regress_json.compare.children import Pairing
from json_regress_json.compare.context import Context
from json_regress_json.rules.scopes import Scope

Tryer = Callable[[list[tuple[int, int]]], set[tuple[int, int]]]
"""Compares pairs (i, j), and returns those that do not match."""

_SAMPLES = 8
_TRIAL_STEPS = 500
_PAIR_STEPS = 30
_NODE_STEPS = 20


class Unordered:
    """One array's pairing. `i` is an index in expected, and `j` one in actual."""

    def __init__(self, expected: list[Raw], actual: list[Raw], scope: Scope, context: Context) -> None:
        self._expected, self._actual = expected, actual
        self._scope = scope.child()
        self._context = context
        # An ignored element of expected stands for any one element, or none.
        # Past the end of expected, an ignored index spares the element of actual that is there.
        ignored = scope.ignored_indices
        self._jokers = {i for i in ignored if i < len(expected)}
        self._optional = sorted(j for j in ignored if len(expected) <= j < len(actual))
        self._required = [j for j in range(len(actual)) if j < len(expected) or j not in ignored]
        # Elements with rules of their own have no comparable fingerprint, and are candidates for all.
        self._special = [i for i in scope.indices if i < len(expected) and i not in ignored]
        self._singled_out = set(scope.indices)
        self._ordinary = [i for i in range(len(expected)) if i not in self._singled_out]
        self._partners: dict[int, int] = {}
        self._verdicts: dict[tuple[int, int], bool] = {}
        self._matches: dict[int, list[int]] = {}
        self._unequal: list[int] = []
        self._indexes: dict[int, Candidates] = {}

    def suggest(self) -> list[tuple[int, int]]:
        """Pair greedily, and return the pairs that have yet to be tried."""
        waiting: dict[bytes, list[int]] = {}
        for i in reversed(self._ordinary):
            waiting.setdefault(bytes(self._expected[i]), []).append(i)
        rest = []
        for j in self._required:
            if equal := waiting.get(bytes(self._actual[j])):
                self._partners[equal.pop()] = j
            else:
                rest.append(j)
        untried = list(self._partners.items()) if self._scope.demands else []
        free = self._unequal = self._free()
        guesses = self._guess(free, rest)
        if guesses:
            self._partners |= guesses
            untried += guesses.items()
            free, rest = self._free(), self._unpaired(rest)
        if free and rest:
            candidates = self._index(free)
            for j in sorted(rest, key=candidates.rank):
                for i in islice(candidates.near(j), 1):
                    candidates.take(i)
                    self._partners[i] = j
                    untried.append((i, j))
        return untried

    def reject(self, i: int, j: int) -> None:
        del self._partners[i]
        self._verdicts[i, j] = False

    def complete(self, try_pairs: Tryer) -> Pairing:
        """Finish the pairing, and return the elements that it leaves out."""
        has_vacancy = self._special or len(self._partners) < len(self._ordinary)
        # Where matching is an equivalence, equal text can have no better partner, and a suggestion that
        # held is as good as any other.
        all_may_move = self._scope.loose or self._context.leaves.mark or self._optional or self._special
        if has_vacancy and (all_may_move or self._verdicts) and len(self._partners) < len(self._actual):
            candidates = self._index(self._ordinary if all_may_move else self._unequal)
            for roots in (self._required, self._optional):
                while self._augment(candidates, self._unpaired(roots), try_pairs):
                    pass
        missing = sorted(i for i in chain(self._ordinary, self._special) if i not in self._partners)
        left_over = sorted(self._unpaired(self._required), key=lambda j: j not in self._jokers)
        unexpected = left_over[len(self._jokers) :]
        # Redaction has to know where the elements went that a rule singles out by their index.
        pairs = chain(self._partners.items(), zip(sorted(self._jokers), left_over, strict=False))
        followed = [pair for pair in pairs if not self._singled_out.isdisjoint(pair)]
        return [*((i, None) for i in missing), *((None, j) for j in unexpected), *followed]

    def _guess(self, free: list[int], rest: list[int]) -> dict[int, int]:
        """The partners that can be suggested without fingerprinting every element."""
        if self._seem_unmoved(free, rest):
            return dict(zip(free, rest, strict=True))
        if min(len(free), len(rest)) < 2:
            return {}
        old, new = {i: self._expected[i] for i in free}, {j: self._actual[j] for j in rest}
        return pair_by_label(old, new, self._scope)

    def _seem_unmoved(self, free: list[int], rest: list[int]) -> bool:
        """Whether a sample says that the elements are in the same order."""
        if len(free) != len(rest) or len(free) <= _SAMPLES:
            return len(free) == len(rest) == 1
        sample = list(zip(free, rest, strict=True))[:: len(free) // _SAMPLES]
        printer = Fingerprinter(self._scope, [self._expected[i] for i, _ in sample], self._context)
        return all(
            printer.take(self._expected[i], is_actual=False).fits(
                printer.take(self._actual[j], is_actual=True)
            )
            for i, j in sample
        )

    def _index(self, indices: list[int]) -> Candidates:
        """Of all, the unequal or the unguessed. Each set holds the next, so its size names it."""
        if len(indices) not in self._indexes:
            self._indexes[len(indices)] = Candidates(
                self._expected, self._actual, indices, self._scope, self._context
            )
        return self._indexes[len(indices)]

    def _free(self) -> list[int]:
        return [i for i in self._ordinary if i not in self._partners]

    def _unpaired(self, indices: list[int]) -> list[int]:
        paired = set(self._partners.values())
        return [j for j in indices if j not in paired]

    def _augment(self, candidates: Candidates, roots: list[int], try_pairs: Tryer) -> bool:
        """Find chains of swaps that share no element, try their pairs together, and make those that hold.

        Returns whether there was any chain: until there is none, the pairing may still improve.
        """
        self._context.spend(len(self._expected))
        candidates.reset()
        special = set(self._special)
        vacancies = Counter(map(candidates.cell_of_expected, self._free()))
        chains = []
        for root in roots:
            cell = candidates.cell_of_actual(root)
            if (self._special or vacancies[cell]) and (swaps := self._search(root, candidates, special)):
                vacancies[cell] -= 1
                chains.append(swaps)
        failed = self._try([pair for swaps in chains for pair in swaps], try_pairs)
        for swaps in chains:
            if failed.isdisjoint(swaps):
                self._partners.update(swaps)
        # Where a fingerprint has misled once it will again, so settle all of that element's candidates.
        candidates.reset()
        for j in sorted({j for _, j in failed}):
            pairs = [(i, j) for i in chain(candidates.near(j), self._special)]
            mismatched = self._try(pairs, try_pairs)
            self._matches[j] = [i for i, j in pairs if (i, j) not in mismatched]
        return bool(chains)

    def _search(self, root: int, candidates: Candidates, special: set[int]) -> list[tuple[int, int]]:
        """Breadth first, the shortest chain of new pairs that starts at `root` and ends at a free element."""
        reached_from: dict[int, int] = {}
        held: dict[int, int] = {}
        queue = deque([root])
        while queue:
            j = queue.popleft()
            self._context.spend(_NODE_STEPS + len(self._matches.get(j, special)))
            for i in self._matches[j] if j in self._matches else chain(candidates.near(j), sorted(special)):
                if i in special:
                    special.remove(i)
                elif not candidates.take(i):
                    continue
                reached_from[i] = j
                if i not in self._partners:
                    swaps = [(i, j)]
                    while j != root:
                        i = held[j]
                        j = reached_from[i]
                        swaps.append((i, j))
                    return swaps
                held[self._partners[i]] = i
                queue.append(self._partners[i])
        return []

    def _try(self, pairs: list[tuple[int, int]], try_pairs: Tryer) -> set[tuple[int, int]]:
        """Those of the pairs that do not match."""
        if untried := [pair for pair in pairs if pair not in self._verdicts]:
            self._context.spend(
                _TRIAL_STEPS + sum(_PAIR_STEPS + len(self._actual[j]) // 4 for _, j in untried)
            )
            failed = try_pairs(untried)
            self._verdicts.update((pair, pair not in failed) for pair in untried)
        return {pair for pair in pairs if not self._verdicts[pair]}
