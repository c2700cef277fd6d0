"""Finding the few elements of expected that an element of actual could match."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

from msgspec import Raw

from json_regress_json.pairing.fingerprints import Fingerprint, Fingerprinter
from json_regress_json.pairing.work import Work
from json_regress_json.scopes import Scope


class Candidates:
    """Elements of expected, grouped by shape and sorted within a group by their most telling number.

    So an element of actual has one window of them to look at. An element that is `take`n is not offered
    again until `reset`.
    """

    def __init__(
        self, expected: list[Raw], actual: list[Raw], indices: Iterable[int], scope: Scope, work: Work
    ) -> None:
        self._actual = actual
        self._work = work
        self._printer = Fingerprinter(scope, expected)
        self._prints = {i: self._printer.take(expected[i], is_actual=False) for i in indices}
        self._actual_prints: dict[int, Fingerprint] = {}
        groups: dict[bytes, list[int]] = {}
        for i, fingerprint in self._prints.items():
            groups.setdefault(fingerprint.shape, []).append(i)
        self._order: list[int] = []
        self._groups: dict[bytes, tuple[int, int, str | None]] = {}
        for shape, group in groups.items():
            place = self._sort(group) if len(group) > 1 else None
            self._groups[shape] = len(self._order), len(self._order) + len(group), place
            self._order += group
        self._slots = {i: slot for slot, i in enumerate(self._order)}
        self.reset()

    def reset(self) -> None:
        self._available = bytearray(b"\1") * len(self._order)

    def take(self, i: int) -> None:
        self._available[self._slots[i]] = 0

    def shape_of_expected(self, i: int) -> bytes:
        return self._prints[i].shape

    def of_actual(self, j: int) -> Fingerprint:
        if j not in self._actual_prints:
            self._actual_prints[j] = self._printer.take(self._actual[j], is_actual=True)
        return self._actual_prints[j]

    def rank(self, j: int) -> float:
        """Serving elements of actual in this order, each from the start of its window, wastes none."""
        fingerprint = self.of_actual(j)
        place = self._groups.get(fingerprint.shape, (0, 0, None))[2]
        return 0 if place is None else fingerprint.numbers[place][0]

    def near(self, j: int) -> Iterator[int]:
        fingerprint = self.of_actual(j)
        start, end, place = self._groups.get(fingerprint.shape, (0, 0, None))
        if place is not None:
            value, reach = fingerprint.numbers[place]

            def number(i: int) -> float:
                return self._prints[i].numbers[place][0]

            start = bisect_left(self._order, value - reach, start, end, key=number)
            end = bisect_right(self._order, value + reach, start, end, key=number)
        while (start := self._available.find(1, start, end)) >= 0:
            i = self._order[start]
            start += 1
            self._work.spend(10)
            if not fingerprint.numbers or fingerprint.is_near(self._prints[i]):
                yield i

    def _sort(self, group: list[int]) -> str | None:
        """Sort by the number that splits the group into the most windows, and return its place."""

        def windows(place: str) -> int:
            count, covered_to = 0, float("-inf")
            for value, reach in sorted(self._prints[i].numbers[place] for i in group):
                if value > covered_to:
                    count, covered_to = count + 1, value + reach
            return count

        place = max(sorted(self._prints[group[0]].numbers), key=windows, default=None)
        if place is not None:
            group.sort(key=lambda i: self._prints[i].numbers[place][0])
        return place
