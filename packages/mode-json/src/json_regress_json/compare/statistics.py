"""What findings have in common: the report's statistics, from which the summary advises."""

from collections.abc import Callable
from itertools import compress, islice
from operator import ne, sub, truediv

from msgspec import Raw

from json_regress_json.compare import raw
from json_regress_json.compare.batch import SLICE_BYTES, Pairs
from json_regress_json.compare.findings import Group, MovedArray, Movement, Statistics, Tolerance
from json_regress_json.rules.scopes import Scope

_MAX_GROUPS = 1000
_SHOWN_GROUPS = 20
_SAMPLED_ELEMENTS = 3


class Groups:
    """Findings by pattern and code. The parts of a streamed file each have one, merged in order."""

    def __init__(self) -> None:
        self.total = 0
        self._groups: dict[tuple[str, str], Group] = {}
        self._moved: dict[str, Movement] = {}

    def add(self, group: Group) -> None:
        self.total += group.count
        self._keep(group)

    def note_moved(self, pattern: str, how: Movement) -> None:
        if len(self._moved) < _SHOWN_GROUPS:
            self._moved.setdefault(pattern, how)

    def merge(self, other: "Groups") -> None:
        self.total += other.total
        for group in other._groups.values():
            self._keep(group)
        for pattern, how in other._moved.items():
            self.note_moved(pattern, how)

    def statistics(self) -> Statistics:
        if not self.total:
            return Statistics()
        largest = sorted(self._groups.values(), key=lambda group: (-group.count, group.pattern, group.code))
        return Statistics(
            largest[:_SHOWN_GROUPS], [MovedArray(*each) for each in sorted(self._moved.items())]
        )

    def _keep(self, group: Group) -> None:
        known = self._groups.get((group.pattern, group.code))
        if known is None:
            if len(self._groups) < _MAX_GROUPS:
                self._groups[group.pattern, group.code] = group
            return
        known.count += group.count
        if known.tolerance != group.tolerance:
            known.tolerance = None
        if known.type != group.type:
            known.type = None
        if known.container_tolerance != group.container_tolerance:
            known.container_tolerance = None
        known.are_exact_integers &= group.are_exact_integers
        known.max_absolute_error = _larger(known.max_absolute_error, group.max_absolute_error)
        known.max_relative_error = _larger(known.max_relative_error, group.max_relative_error)


def _larger(first: float | None, second: float | None) -> float | None:
    return None if first is None or second is None else max(first, second)


def group_of(code: str, pairs: Pairs) -> Group:
    """The group of one batch of findings."""
    group = Group(pairs.pattern(), code, len(pairs))
    if code == "unexpected" and pairs.parent is not None and pairs.are_members:
        group.parent = pairs.parent.pattern()
    if code == "outside_tolerance":
        rule = pairs.scope.tolerances[0]
        group.tolerance = Tolerance(float(rule.absolute), float(rule.relative), rule.better)
    # No rule lets NaN or infinity change, so such a group has no type by which to advise one.
    if code in ("value_mismatch", "outside_tolerance") and not _are_non_finite(pairs):
        group.type = raw.KIND_NAMES[raw.kind(pairs.expected[0])]
    if group.type == "number":
        group.are_exact_integers = code == "value_mismatch" and pairs.scope.has_top_level_tolerance
        if not pairs.scope.tolerances or pairs.scope.has_top_level_tolerance:
            group.container_tolerance = _container_tolerance(pairs)
        expected, actual = raw.doubles(pairs.expected), raw.doubles(pairs.actual)
        errors = list(map(abs, map(sub, expected, actual)))
        shares = map(truediv, errors, map(max, map(abs, expected), map(abs, actual)))
        # The difference of two huge numbers may overflow, and a report has no infinity.
        group.max_absolute_error = float(f"{min(max(errors), 1e308):.6g}")
        group.max_relative_error = float(f"{min(max(shares), 2):.6g}")
    return group


def _are_non_finite(pairs: Pairs) -> bool:
    """The walk reports those in batches of their own, so the first pair tells."""
    return bool(raw.non_finite(pairs.expected[0]) or raw.non_finite(pairs.actual[0]))


def _container_tolerance(pairs: Pairs) -> str | None:
    """The path of the nearest tolerance around these numbers. It reaches only a number at that very path."""
    while pairs.parent is not None:
        pairs = pairs.parent
        if pairs.scope.tolerances and not pairs.scope.has_top_level_tolerance:
            return pairs.scope.tolerances[0].path
    return None


def movement(expected: list[Raw], actual: list[Raw], scope: Scope) -> Movement | None:
    """How the elements of two arrays that differ seem to have moved, if they do. It is only for advice."""
    if len(expected) != len(actual):
        return "shifted" if end_alike(expected, actual, scope) else None
    changed = list(islice(compress(expected, map(ne, expected, actual)), _SAMPLED_ELEMENTS))
    if len(changed) > 1 and all(value in actual for value in changed) and raw.same_texts(expected, actual):
        return "reordered"
    return None


def end_alike(expected: list[Raw], actual: list[Raw], scope: Scope) -> bool:
    """Whether two arrays have an element in common near their ends, as after an insertion or a removal."""
    # The same bytes in another order are most likely the same members in another order. But the bytes of
    # an ignored value must not count, or a bundle with placeholders would get other advice.
    essence: Callable[[Raw], object] = raw.canonical if scope.ignored_keys else _sorted_bytes
    for last, other in islice(zip(reversed(expected), reversed(actual), strict=False), _SAMPLED_ELEMENTS):
        if last == other or (len(last) + len(other) < SLICE_BYTES and essence(last) == essence(other)):
            return True
    return False


def _sorted_bytes(value: Raw) -> list[int]:
    return sorted(bytes(value))
