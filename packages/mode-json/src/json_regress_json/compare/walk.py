"""The comparison itself.

Building Python objects is what JSON costs, so values stay as text, equal text is dropped unopened, and
the rest is opened one level at a time. Each step handles a batch of like nodes, such as one field of a
few hundred records, so that its loops run inside Python's built-ins.
"""

from collections.abc import Iterable
from operator import eq, ne
from typing import Any

from msgspec import Raw

from json_regress.jsontext import check_limits
from json_regress.plugin import Failure
from json_regress_json.compare import children, numbers, raw
from json_regress_json.compare.batch import ACTUAL, Pairs
from json_regress_json.compare.children import Elements, Pairing
from json_regress_json.compare.context import Context
from json_regress_json.compare.fastpaths import grids, records
from json_regress_json.compare.fastpaths.opening import Opener
from json_regress_json.compare.fastpaths.respelling import respelled
from json_regress_json.compare.raw import ARRAY, KIND_NAMES, NUMBER, OBJECT, STRING
from json_regress_json.rules import ArrayRule, MatcherRule

_LONG_BATCH = 16
_EMPTY = {OBJECT: Raw(b"{}"), ARRAY: Raw(b"[]")}


class Observer:
    """Hears what the walk comes across. A subclass overrides what it has a use for."""

    def found(self, code: str, pairs: Pairs) -> None:
        """Each of these pairs is a finding."""

    def found_leaf(self, code: str, pair: Pairs, details: Any) -> None:
        """This one pair, of which a side is a token, is a finding. See `Judged`."""
        self.found(code, pair)

    def passed_over(self, pairs: Pairs) -> None:
        """These values are not ignored, but `allow_extra` or a matcher lets them through unopened."""

    def compared_by_index(self, arrays: Pairs, expected: Elements, actual: Elements) -> None:
        """These arrays differ, and no rule says how to pair their elements."""

    def paired(self, arrays: Pairs, pairings: dict[int, Pairing]) -> None:
        """An `arrays` rule has paired the elements of these arrays so."""


class Walk:
    """Reports what differs to an observer.

    The caller has checked expected against the limits of JSON text. What actual has in common with it
    needs no second check, so the walk checks only the rest, unless told that it is all `checked`.
    """

    def __init__(self, context: Context, observer: Observer, checked: bool = False) -> None:
        self.context = context
        self.observer = observer
        self.checked = checked
        self._opener = Opener()

    def compare(self, batches: Iterable[Pairs]) -> None:
        for pairs in batches:
            pairs = pairs.where(self._worth_a_look(pairs))
            if pairs.scope.skipped:
                self._check(pairs)
                if not pairs.scope.ignored:
                    self.observer.passed_over(pairs)
                continue
            if not (all(pairs.expected) and all(pairs.actual)):
                pairs = self._without_absent(pairs)
            pairs = self._without_leaves(pairs)
            for part in pairs.slices() if pairs else ():
                if part.scope.matchers or part.scope.waived:
                    self._matchers(part)
                else:
                    self._values(part)

    def mismatches(
        self, arrays: Pairs, expected: Elements, actual: Elements, pairings: dict[int, Pairing]
    ) -> set[tuple[int, int, int]]:
        """Try pairs of elements without reporting them. Returns (array, i, j) for those that differ."""
        failed = _Failed(arrays)
        trial = Walk(self.context, failed, checked=True)
        trial.compare(children.elements_as_paired(arrays, expected, actual, pairings))
        return failed.pairs

    def _worth_a_look(self, pairs: Pairs) -> list[bool]:
        if not pairs.scope.skipped and raw.may_hold_key(pairs.expected, pairs.scope.demands):
            return [True] * len(pairs)
        return list(map(ne, pairs.expected, pairs.actual))

    def _check(self, pairs: Pairs) -> None:
        """Hold actual values that will not be opened to the limits of JSON text."""
        if pairs and not self.checked:
            text = b",".join(filter(None, pairs.actual))
            check_limits(text, self.context.sources[ACTUAL], depth=pairs.depth)

    def _report(self, code: str, pairs: Pairs) -> None:
        if pairs:
            self.observer.found(code, pairs)

    def _without_absent(self, pairs: Pairs) -> Pairs:
        assert pairs.parent is not None
        scope = pairs.scope
        extra = pairs.where(
            [old is None and new is not None for old, new in zip(pairs.expected, pairs.actual, strict=True)]
        )
        self._check(extra)
        if scope.waived or (pairs.are_members and pairs.parent.scope.allow_extra):
            self.observer.passed_over(extra)
        else:
            self._report("unexpected", extra)
        pairs = pairs.where(pairs.expected)
        missing = pairs.where([value is None for value in pairs.actual])
        if scope.waived and not scope.matchers:
            against_null = missing.with_values(missing.expected, [Raw(b"null")] * len(missing))
            self._inside_matcher(self._without_leaves(against_null))
        else:
            self._report("missing", missing)
        return pairs.where(pairs.actual)

    def _without_leaves(self, pairs: Pairs) -> Pairs:
        """Have the pairs with a token judged. Those that are opened into text stay in the batch."""
        leaves = self.context.leaves
        while leaves.mark and (positions := _with_token(pairs, leaves.mark)):
            expected, actual = list(pairs.expected), list(pairs.actual)
            for position, judged in zip(positions, leaves.judge(pairs.take(positions)), strict=True):
                if judged.code:
                    self.observer.found_leaf(judged.code, pairs.take([position]), judged.details)
                expected[position], actual[position] = judged.opened or (None, None)
            pairs = pairs.with_values(expected, actual).where(expected)
        return pairs

    def _values(self, pairs: Pairs) -> None:
        kinds, actual_kinds = raw.kinds(pairs.expected), raw.kinds(pairs.actual)
        if kinds != actual_kinds:
            changed = pairs.where(list(map(ne, kinds, actual_kinds)))
            self._check(changed)
            self._report("type_mismatch", changed)
            kinds = bytes(old if old == new else 0 for old, new in zip(kinds, actual_kinds, strict=True))
        present = [kind for kind in KIND_NAMES if kind in kinds]
        for kind in present:
            alike = (
                pairs if kinds.count(kind) == len(pairs) else pairs.where([each == kind for each in kinds])
            )
            if kind == OBJECT:
                self._objects(alike)
            elif kind == ARRAY:
                self._arrays(alike)
            elif kind == NUMBER:
                self._numbers(alike)
            else:
                old, new = (raw.decode(raw.encode(side)) for side in (alike.expected, alike.actual))
                self._report("value_mismatch", alike.where(list(map(ne, old, new))))

    def _numbers(self, pairs: Pairs) -> None:
        self._check(pairs)
        rules = pairs.scope.tolerances
        rule = rules[0] if len(rules) == 1 else None
        positions = numbers.failing(raw.encode(pairs.expected), raw.encode(pairs.actual), rule)
        failed = pairs if len(positions) == len(pairs) else pairs.take(positions)
        if failed and len(rules) > 1:
            raise _tie("tolerances", rules, failed.path(0))
        self._report("outside_tolerance" if rule else "value_mismatch", failed)

    def _objects(self, pairs: Pairs) -> None:
        if alike := respelled(pairs):
            self.compare([alike])
            return
        if columns := records.columns(pairs):
            self.compare(children.by_column(pairs, columns))
            return
        expected = self._opener.objects(pairs.expected)
        actual = expected if pairs.expected == pairs.actual else self._opener.objects(pairs.actual)
        self.compare(children.members(pairs, expected, actual))

    def _all_numbers_pass(self, arrays: Pairs) -> bool:
        if grid := grids.flattened(arrays):
            self._check(arrays)
            return not numbers.failing(*grid)
        return False

    def _arrays(self, pairs: Pairs) -> None:
        # In a long batch the first is tried alone, since where one fails, often all do.
        worth_trying = len(pairs) < _LONG_BATCH or self._all_numbers_pass(pairs.take([0]))
        if worth_trying and self._all_numbers_pass(pairs):
            return
        expected = self._opener.arrays(pairs.expected)
        actual = expected if pairs.expected == pairs.actual else self._opener.arrays(pairs.actual)
        rules = pairs.scope.arrays
        if len(rules) == 1:
            self._check(pairs)
            self._repaired(pairs, expected, actual, rules[0])
            return
        if rules:
            self._refuse_if_different("arrays", rules, pairs)
        else:
            self.observer.compared_by_index(pairs, expected, actual)
        self.compare(children.elements_by_index(pairs, expected, actual))

    def _repaired(self, arrays: Pairs, expected: Elements, actual: Elements, rule: ArrayRule) -> None:
        from json_regress_json.arrays.dispatch import pair_elements

        pairings = pair_elements(self, arrays, expected, actual, rule)
        self.observer.paired(arrays, pairings)
        self.compare(children.elements_as_paired(arrays, expected, actual, pairings))

    def _matchers(self, pairs: Pairs) -> None:
        self._check(pairs)
        rules = pairs.scope.matchers
        if len(rules) > 1:
            self._refuse_if_different("matchers", rules, pairs)
        if rules:
            accepted = list(
                map(any, zip(*(self._accepts(rule, pairs.actual) for rule in rules), strict=True))
            )
            self._report("matcher_mismatch", pairs.where([not verdict for verdict in accepted]))
            pairs = pairs.where(accepted)
        self._inside_matcher(pairs)

    def _accepts(self, rule: MatcherRule, values: list[Raw]) -> list[bool]:
        kinds = raw.kinds(values)
        has_type = [KIND_NAMES[kind] == rule.type for kind in kinds]
        if rule.pattern is None:
            return has_type
        return [
            is_right and self.context.fits_pattern(rule, _content(kind, value))
            for is_right, kind, value in zip(has_type, kinds, values, strict=True)
        ]

    def _inside_matcher(self, pairs: Pairs) -> None:
        """Go on to the matchers further down. Where actual has no such container, it has none of them."""
        if not pairs.scope.matchers_below:
            self.observer.passed_over(pairs)
            return
        kinds, actual_kinds = raw.kinds(pairs.expected), raw.kinds(pairs.actual)
        actual = [
            value if same else _EMPTY.get(kind)
            for value, kind, same in zip(pairs.actual, kinds, map(eq, kinds, actual_kinds), strict=True)
        ]
        pairs = pairs.with_values(pairs.expected, actual)
        if objects := pairs.where([kind == OBJECT for kind in kinds]):
            self._objects(objects)
        if arrays := pairs.where([kind == ARRAY for kind in kinds]):
            old, new = map(self._opener.arrays, (arrays.expected, arrays.actual))
            self.compare(children.elements_by_index(arrays, old, new))

    def _refuse_if_different(self, field: str, rules: tuple[Any, ...], pairs: Pairs) -> None:
        self._check(pairs)
        for position, (old, new) in enumerate(zip(pairs.expected, pairs.actual, strict=True)):
            if old != new:
                raw.refuse_repeated_keys([old, new])
                plain = self.context.leaves.plain
                if raw.canonical(plain(old)) != raw.canonical(plain(new)):
                    raise _tie(field, rules, pairs.path(position))


class _Failed(Observer):
    """Observes a trial, and notes which pairs of elements have a finding anywhere in them."""

    def __init__(self, arrays: Pairs) -> None:
        self._arrays = arrays
        self.pairs: set[tuple[int, Any, int]] = set()

    def found(self, code: str, pairs: Pairs) -> None:
        positions: Iterable[int] = range(len(pairs))
        while pairs.parent is not self._arrays:
            assert pairs.parent is not None
            pairs, positions = pairs.parent, set(map(pairs.owners.__getitem__, positions))
        assert pairs.actual_steps is not None
        self.pairs.update([(pairs.owners[at], pairs.steps[at], pairs.actual_steps[at]) for at in positions])


def _with_token(pairs: Pairs, mark: bytes) -> list[int]:
    """The positions at which either side is a token."""
    return [
        position
        for position, sides in enumerate(zip(pairs.expected, pairs.actual, strict=True))
        if any(memoryview(value)[: len(mark)] == mark for value in sides)
    ]


def _content(kind: int, value: Raw) -> str:
    if kind == STRING:
        return str(raw.decode(value))
    text = str(value, "ascii") if kind == NUMBER else ""
    return "0" if text == "-0" else text  # the one number that respelling changes


def _tie(field: str, rules: tuple[Any, ...], path: str) -> Failure:
    message = (
        f"{field}: {rules[0].path!r} and {rules[1].path!r} are equally specific and disagree at "
        f"{path or 'the root'}; make one more specific, or add a rule for that path"
    )
    return Failure("invalid_rules", message, {"path": path})
