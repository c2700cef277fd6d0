"""What findings have in common: the report's statistics, from which the summary advises."""

from collections.abc import Callable, Sequence
from itertools import compress, islice
from operator import ne, sub, truediv

from msgspec import UNSET, Raw

from json_regress_json.compare import raw
from json_regress_json.compare.batch import ACTUAL, EXPECTED, SLICE_BYTES, Pairs
from json_regress_json.compare.fastpaths.opening import LEFT_OUT
from json_regress_json.compare.findings import Group, MovedArray, Movement, Scrambled, Statistics, Tolerance
from json_regress_json.rules.scopes import Scope

_MAX_GROUPS = 1000
_SHOWN_GROUPS = 20
_SAMPLED_ELEMENTS = 3
_SEARCHED_RECORDS = 2000


class Groups:
    """Findings by pattern and code. The parts of a streamed file each have one, merged in order."""

    def __init__(self) -> None:
        self.total = 0
        self._groups: dict[tuple[str, str], Group] = {}
        self._moved: dict[str, Movement] = {}
        self.scrambled: dict[str, Scrambled] = {}

    def add(self, group: Group) -> None:
        self.total += group.count
        self._keep(group)

    def note_moved(self, pattern: str, how: Movement) -> None:
        if len(self._moved) < _SHOWN_GROUPS:
            self._moved.setdefault(pattern, how)

    def note_scrambled(self, array: Scrambled) -> None:
        """The first note of a pattern that names a key is kept."""
        known = self.scrambled.get(array.pattern)
        if known and known.key is not None:
            return
        if known or len(self.scrambled) < _SHOWN_GROUPS:
            self.scrambled[array.pattern] = array

    def merge(self, other: "Groups") -> None:
        self.total += other.total
        for group in other._groups.values():
            self._keep(group)
        for pattern, how in other._moved.items():
            self.note_moved(pattern, how)
        for array in other.scrambled.values():
            self.note_scrambled(array)

    def __len__(self) -> int:
        return len(self._groups)

    def __contains__(self, pattern_and_code: tuple[str, str]) -> bool:
        return pattern_and_code in self._groups

    def largest_first(self) -> list[Group]:
        return sorted(self._groups.values(), key=lambda group: (-group.count, group.pattern, group.code))

    def statistics(self) -> Statistics:
        if not self.total:
            return Statistics()
        moved = [MovedArray(*each) for each in sorted(self._moved.items())]
        scrambled = [self.scrambled[pattern] for pattern in sorted(self.scrambled)]
        return Statistics(self.largest_first()[:_SHOWN_GROUPS], moved, scrambled or UNSET)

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
            path = pairs.scope.tolerances[0].path
            # Such a pattern selects the numbers too, and spares these because they are training settings.
            return None if path.endswith(("..*", "..[*]")) else path
    return None


def movement(expected: list[Raw], actual: list[Raw], scope: Scope) -> Movement | None:
    """How the elements of two arrays that differ seem to have moved, if they do. It is only for advice."""
    if len(expected) != len(actual):
        return "shifted" if end_alike(expected, actual, scope) else None
    changed = list(islice(compress(expected, map(ne, expected, actual)), _SAMPLED_ELEMENTS))
    if len(changed) > 1 and all(value in actual for value in changed) and raw.same_texts(expected, actual):
        return "reordered"
    return None


def scrambled_records(expected: list[Raw], actual: list[Raw], arrays: Pairs) -> Scrambled | None:
    """Whether the records of two arrays seem to be in another order, changed or not. It is only for advice.

    In `[{"id": 1, "x": 5}, {"id": 2, "x": 6}]` against `[{"id": 2, "x": 7}, {"id": 1, "x": 5}]`, the same
    ids stand in other places, so `id` is the key. Ids that are all new, such as those of requests, are not.
    """
    changed = compress(zip(expected, actual, strict=False), map(ne, expected, actual))
    texts = list(islice(changed, _SAMPLED_ELEMENTS))
    # Opening a large record would scan it once more for each array around it.
    if len(texts) < 2 or any(sum(map(len, pair)) > SLICE_BYTES for pair in texts):
        return None
    samples = list(map(_records, texts))
    if not all(samples):
        return None
    scopes = {name: arrays.scope.child().child(name) for name in islice(samples[0][0], _SHOWN_GROUPS)}
    names = [name for name, scope in scopes.items() if not (scope.skipped or scope.matchers)]
    differs = {
        name: [pair[EXPECTED].get(name) != pair[ACTUAL].get(name) for pair in samples] for name in names
    }
    labels = [name for name in names if _is_label(samples[0][0][name])]
    # One label that differs is enough, since a record that stayed in its place may have changed as well.
    if any(any(differs[name]) for name in labels):
        sides = _records(expected[:_SEARCHED_RECORDS]), _records(actual[:_SEARCHED_RECORDS])
        shares = {name: share for name in labels if (share := _share_moved(name, *sides)) is not None}
        # A member that tells the records apart, and has stayed in its place, shows that none has moved.
        if 0 in shares.values():
            return None
        # Of a long array only the start is searched, in which few of the records that moved are found.
        is_long = max(len(expected), len(actual)) > _SEARCHED_RECORDS
        if keys := [name for name, share in shares.items() if share >= (0.001 if is_long else 0.5)]:
            key = max(keys, key=lambda name: (name.lower().endswith(("id", "key")), shares[name]))
            return Scrambled(arrays.pattern(), key)
    all_differ = len(names) > 1 and all(map(all, differs.values()))
    return Scrambled(arrays.pattern(), None) if all_differ else None


def _records(values: Sequence[Raw]) -> list[dict[str, Raw]]:
    """The values opened, or none unless they are all objects."""
    values = [value for value in values if value is not LEFT_OUT]
    return list(map(raw.open_object, values)) if set(raw.kinds(values)) == {raw.OBJECT} else []


def _is_label(value: Raw) -> bool:
    return raw.kind(value) == raw.STRING or bytes(value).isdigit()


def _share_moved(name: str, expected: list[dict[str, Raw]], actual: list[dict[str, Raw]]) -> float | None:
    """Of the places at which a member differs, how many have a value that actual has elsewhere.

    It is zero if the member differs nowhere, and None if it cannot be a key or no value has moved.
    """
    columns = [[bytes(record.get(name, b"")) for record in side] for side in (expected, actual)]
    if any(not column or b"" in column or len(set(column)) < len(column) for column in columns):
        return None
    displaced = set(compress(columns[0], map(ne, *columns)))
    if not displaced:
        return 0
    return len(displaced.intersection(columns[1])) / len(displaced) or None


def end_alike(expected: list[Raw], actual: list[Raw], scope: Scope) -> bool:
    """Whether two arrays have an element in common near their ends, as after an insertion or a removal."""
    # The same bytes in another order are most likely the same members in another order. But the bytes of
    # an ignored value must not count, or a bundle with placeholders would get other advice.
    normalised: Callable[[Raw], object] = raw.canonical if scope.ignored_keys else _sorted_bytes
    ends = zip(reversed(expected), reversed(actual), strict=False)
    for expected_end, actual_end in islice(ends, _SAMPLED_ELEMENTS):
        if expected_end is LEFT_OUT:
            return False
        is_small = len(expected_end) + len(actual_end) < SLICE_BYTES
        if expected_end == actual_end or (is_small and normalised(expected_end) == normalised(actual_end)):
            return True
    return False


def _sorted_bytes(value: Raw) -> list[int]:
    return sorted(bytes(value))
