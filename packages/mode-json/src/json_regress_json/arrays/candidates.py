"""Finding the few elements of expected that an unordered element of actual could match.

Take expected `[{"k": "a", "x": 1.0}, {"k": "a", "x": 1.4}, {"k": "a", "x": 9.0}, {"k": "b", "x": 1.0}]`,
with a tolerance of 0.5 on `x`. The last element has a shape of its own. Among the rest, the reaches of 1.0
and 1.4 overlap and form one stretch, and 9.0 lies in another. So there are three cells, and
`{"k": "a", "x": 1.8}` looks only in the first, and there only at numbers from 1.3 to 2.3.

Records that have an id are guessed far more cheaply, by `pair_by_id`. The walk has the last word.
"""

import functools
from abc import abstractmethod
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec import Raw, ValidationError
from xxhash import xxh3_64_intdigest

from json_regress_json.arrays.fingerprints import Fingerprint, Fingerprinter
from json_regress_json.compare import raw
from json_regress_json.compare.context import Context
from json_regress_json.rules.scopes import Scope

Cell = tuple[bytes | int, ...]
"""A shape, and for each of its numbers the stretch that it lies in. Matches share a cell."""

_SMALL_GROUP = 4
_SAMPLES = 32


class StoredElements(Sequence[Raw]):
    """Elements that stay in a file, so that fetching them one at a time is slow."""

    @abstractmethod
    def digest(self, index: int) -> bytes:
        """Bytes that are equal only for elements of equal text."""

    @abstractmethod
    def mapped(self, function: Callable[[list[Raw]], list[int]], indices: Sequence[int]) -> Iterator[int]:
        """A number for each of these elements. Workers call the function, on many at a time."""


class Candidates:
    """Elements of expected, grouped by cell and sorted within a cell by their most telling number.

    So an element of actual has one window of them to look at. One that is taken is not offered again
    until `reset`.
    """

    def __init__(
        self,
        expected: Sequence[Raw],
        actual: Sequence[Raw],
        indices: Iterable[int],
        scope: Scope,
        context: Context,
    ) -> None:
        self._actual = actual
        self._context = context
        self._fingerprinter = Fingerprinter(scope, expected, context)
        self._fingerprints = {i: self._fingerprinter.of_expected(expected[i]) for i in indices}
        self._located: dict[int, tuple[Fingerprint, Cell]] = {}

        by_shape: dict[bytes, list[Fingerprint]] = {}
        for fingerprint in self._fingerprints.values():
            by_shape.setdefault(fingerprint.shape, []).append(fingerprint)
        self._stretches = {
            shape: _stretches(group) for shape, group in by_shape.items() if len(group) > _SMALL_GROUP
        }
        self._cells = {i: self._cell(fingerprint) for i, fingerprint in self._fingerprints.items()}
        by_cell: dict[Cell, list[int]] = {}
        for i, cell in self._cells.items():
            by_cell.setdefault(cell, []).append(i)

        self._order: list[int] = []
        """All the elements, cell after cell. An element's position here is its slot."""
        self._ranges: dict[Cell, tuple[int, int, str | None]] = {}
        """For each cell: its first slot, the slot past its last, and the place that it is sorted by."""
        for cell, group in by_cell.items():
            place = self._sort(group) if len(group) > 1 else None
            self._ranges[cell] = len(self._order), len(self._order) + len(group), place
            self._order += group
        self._slots = {i: slot for slot, i in enumerate(self._order)}
        self.reset()

    def reset(self) -> None:
        self._available = bytearray(b"\1") * len(self._order)

    def take(self, i: int) -> bool:
        """Returns whether it was there to be taken."""
        slot = self._slots.get(i)
        if slot is None or not self._available[slot]:
            return False
        self._available[slot] = 0
        return True

    def cell_of_expected(self, i: int) -> Cell:
        return self._cells[i]

    def cell_of_actual(self, j: int) -> Cell:
        return self._locate(j)[1]

    def rank(self, j: int) -> float:
        """Serving elements of actual in this order, each from the start of its window, wastes none."""
        fingerprint, cell = self._locate(j)
        place = self._ranges.get(cell, (0, 0, None))[2]
        return 0 if place is None else fingerprint.numbers[place].value

    def near(self, j: int) -> Iterator[int]:
        """The elements of expected, not yet taken, whose fingerprints fit that of actual's `j`."""
        fingerprint, cell = self._locate(j)
        start, end, place = self._ranges.get(cell, (0, 0, None))
        if place is not None:
            _, low, high = fingerprint.numbers[place]

            def number(i: int) -> float:
                return self._fingerprints[i].numbers[place].value

            start = bisect_left(self._order, low, start, end, key=number)
            end = bisect_right(self._order, high, start, end, key=number)
        while (start := self._available.find(1, start, end)) >= 0:
            i = self._order[start]
            start += 1
            self._context.spend(4 + len(fingerprint.numbers))
            if not fingerprint.numbers or fingerprint.fits(self._fingerprints[i]):
                yield i

    def _locate(self, j: int) -> tuple[Fingerprint, Cell]:
        if j not in self._located:
            fingerprint = self._fingerprinter.of_actual(self._actual[j])
            self._located[j] = fingerprint, self._cell(fingerprint)
        return self._located[j]

    def _cell(self, fingerprint: Fingerprint) -> Cell:
        shape, numbers = fingerprint
        if stretches := self._stretches.get(shape):
            return shape, *[bisect_right(starts, numbers[place].value) for place, starts in stretches.items()]
        return (shape,)

    def _sort(self, group: list[int]) -> str | None:
        """Sort by the number that splits the group into the most windows, and return its place."""

        def windows(place: str) -> int:
            count, covered_to = 0, float("-inf")
            for value, _, high in sorted(self._fingerprints[i].numbers[place] for i in group):
                if value > covered_to:
                    count, covered_to = count + 1, high
            return count

        places = sorted(self._fingerprints[group[0]].numbers)
        if not places:
            return None
        place = max(places, key=windows) if len(places) > 1 else places[0]
        group.sort(key=lambda i: self._fingerprints[i].numbers[place].value)
        return place


def _stretches(group: list[Fingerprint]) -> dict[str, list[float]]:
    """For each place, where each stretch starts: a run of numbers whose reaches overlap."""
    stretches = {}
    for place in group[0].numbers:
        starts, covered_to = [], float("-inf")
        for low, high in sorted([fingerprint.numbers[place][1:] for fingerprint in group]):
            if low > covered_to:
                starts.append(low)
            covered_to = max(covered_to, high)
        stretches[place] = starts
    return stretches


def pair_by_id(
    expected: Sequence[Raw], free: Sequence[int], actual: Sequence[Raw], unpaired: Sequence[int], scope: Scope
) -> list[tuple[int, int]]:
    """Guess partners among these indices from a member that looks like an id. A shared id pairs nothing."""
    try:
        name = _id_member([expected[i] for i in free[:: len(free) // _SAMPLES + 1]], scope)
        if name is None:
            return []
        # One side's ids at a time are held, and none by the time that the result is built.
        partners = list(map(_indices_by_id(actual, unpaired, name).get, _ids_of(expected, free, name)))
    except ValidationError:  # an element is no object
        return []
    shared = {j for j, claims in Counter(partners).items() if claims > 1}
    return [(i, j) for i, j in zip(free, partners, strict=True) if j is not None and j not in shared]


def _id_member(sample: list[Raw], scope: Scope) -> str | None:
    """A member that tells the sample apart, and that no rule lets change."""
    records = list(map(raw.open_object, sample))
    for name in records[0]:
        inner = scope.child(name)
        if inner.ignored or inner.matchers or not all(name in record for record in records):
            continue
        values = [record[name] for record in records]
        may_change = inner.tolerances and not inner.has_top_level_tolerance
        exact = {raw.STRING} if may_change else {raw.STRING, raw.NUMBER}
        if exact.issuperset(raw.kinds(values)) and len(set(map(bytes, values))) == len(values):
            return name
    return None


def _indices_by_id(records: Sequence[Raw], chosen: Sequence[int], name: str) -> dict[int, int]:
    indices: dict[int, int] = {}
    repeated = set()
    for hashed, index in zip(_ids_of(records, chosen, name), chosen, strict=True):
        if indices.setdefault(hashed, index) != index:
            repeated.add(hashed)
    for hashed in repeated:
        del indices[hashed]
    return indices


def _ids_of(records: Sequence[Raw], chosen: Sequence[int], name: str) -> Iterable[int]:
    if isinstance(records, StoredElements):
        return records.mapped(functools.partial(_hashed_ids, name), chosen)
    return _hashed_ids(name, map(records.__getitem__, chosen))


def _hashed_ids(name: str, records: Iterable[Raw]) -> list[int]:
    """An id may be a long prompt. A collision can do no more than spoil a guess."""
    return [xxh3_64_intdigest(raw.open_object(record).get(name, b"")) for record in records]
