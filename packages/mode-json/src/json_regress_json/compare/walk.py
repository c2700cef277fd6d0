"""The comparison itself.

Building Python objects is what JSON costs, so values stay as text, equal text is dropped unopened, and
the rest is opened one level at a time. Each step handles a batch of like nodes, such as one field of a
few hundred records, so that its loops run inside Python's built-ins. For example:

    expected  [{"id": 1, "x": 1.0}, {"id": 2, "x": 2.0}, {"id": 3, "x": 3.0}]
    actual    [{"id": 1, "x": 1.0}, {"id": 2, "x": 2},   {"id": 3, "x": 3.5}]

1. The roots differ as text, and are opened into one batch of three pairs of records.
2. The first pair is equal text, and is dropped. The other two are opened into a batch for each key.
3. The batch for `id` is all equal text. That for `x` has two pairs of numbers, of which the second fails.
4. The observer is told of that pair, and follows it back through the batches to get the path `/2/x`.

All the pairs of a batch are under one `Scope`, so rules are looked up once for a batch, not for a node.
"""

from collections.abc import Iterable
from itertools import compress
from operator import eq, ne, not_
from typing import Any

from msgspec import Raw

from json_regress.jsontext import check_limits, nonfinite
from json_regress.plugin import Failure
from json_regress_json.compare import children, numbers, raw
from json_regress_json.compare.batch import ACTUAL, Pairs
from json_regress_json.compare.children import Elements, Pairing
from json_regress_json.compare.context import Context
from json_regress_json.compare.fastpaths import grids, records
from json_regress_json.compare.fastpaths.chains import Chains
from json_regress_json.compare.fastpaths.opening import Opener
from json_regress_json.compare.fastpaths.respelling import respelled
from json_regress_json.compare.raw import ARRAY, KIND_NAMES, NUMBER, OBJECT, STRING
from json_regress_json.rules import MatcherRule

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

    def __init__(
        self, context: Context, observer: Observer, checked: bool = False, opener: Opener | None = None
    ) -> None:
        self.context = context
        self.observer = observer
        self.checked = checked
        self._opener = opener or Opener()
        self._chains = Chains()

    def compare(self, batches: Iterable[Pairs]) -> None:
        """Compare each batch, and all that lies below it."""
        for pairs in batches:
            scope = pairs.scope
            if scope.paths and (any(pairs.expected) or any(pairs.actual)):
                self.context.used_paths |= scope.paths
            # Equal text needs no look, unless a rule that even equal values can break may apply in it.
            if scope.skipped or not raw.may_hold_key(pairs.expected, scope.demands):
                pairs = pairs.where(list(map(ne, pairs.expected, pairs.actual)))
            if scope.skipped:
                self._check(pairs)
                if not scope.ignored:
                    self.observer.passed_over(pairs)
                continue
            if not (all(pairs.expected) and all(pairs.actual)):
                pairs = self._without_absent(pairs)
            for part in self._without_leaves(pairs).slices():
                if scope.matchers or scope.waived:
                    self._matchers(part)
                else:
                    self._values(part)

    def _check(self, pairs: Pairs) -> None:
        """Hold actual values that will not be opened to the limits of JSON text."""
        if pairs and not self.checked:
            text = b",".join(filter(None, pairs.actual))
            check_limits(text, self.context.sources[ACTUAL], depth=pairs.depth)

    def _report(self, code: str, pairs: Pairs) -> None:
        if pairs:
            self.observer.found(code, pairs)

    def _without_absent(self, pairs: Pairs) -> Pairs:
        """Deal with the pairs that lack a side, and return the rest."""
        assert pairs.parent is not None
        scope = pairs.scope
        extra = pairs.where([value is None for value in pairs.expected])
        extra = extra.where(extra.actual)  # a member that most records have may be absent from both sides
        self._check(extra)
        if scope.waived or (pairs.are_members and pairs.parent.scope.allow_extra):
            self.observer.passed_over(extra)
        else:
            self._report("unexpected", extra)
        pairs = pairs.where(pairs.expected)
        missing = pairs.where([value is None for value in pairs.actual])
        if scope.waived and not scope.matchers:
            # The node itself does not count, but those that a matcher selects inside it are missing too.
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
            self._report("type_mismatch", self._without_non_finite(changed))
            same = list(map(eq, kinds, actual_kinds))
            pairs, kinds = pairs.where(same), bytes(compress(kinds, same))
        for kind in filter(kinds.__contains__, KIND_NAMES):
            alike = pairs.of_kind(kind, kinds)
            if kind == OBJECT:
                self._objects(alike)
            elif kind == ARRAY:
                self._arrays(alike)
            elif kind == NUMBER:
                self._numbers(alike)
            else:
                # Strings may differ only in their escapes.
                expected, actual = (raw.decode(raw.encode(side)) for side in (alike.expected, alike.actual))
                changed = alike.where(list(map(ne, expected, actual)))
                self._report("value_mismatch", self._without_non_finite(changed))

    def _without_non_finite(self, changed: Pairs) -> Pairs:
        """Report the pairs with NaN or infinity, whose stand-ins pass for strings, and return the rest."""
        if not nonfinite.has_stand_in(raw.encode([changed.expected, changed.actual])):
            return changed
        sides = list(zip(changed.expected, changed.actual, strict=True))
        are_non_finite = [any(map(raw.non_finite, both)) for both in sides]
        are_numbers = [all(map(raw.is_number, both)) for both in sides]
        self._report("value_mismatch", changed.where(are_numbers))
        face_other_types = [are_non_finite[at] and not are_numbers[at] for at in range(len(sides))]
        self._report("type_mismatch", changed.where(face_other_types))
        return changed.where(list(map(not_, are_non_finite)))

    def _numbers(self, pairs: Pairs) -> None:
        self._check(pairs)
        rules = pairs.scope.tolerances
        rule = rules[0] if len(rules) == 1 else None
        positions = numbers.failing(raw.encode(pairs.expected), raw.encode(pairs.actual), rule)
        failed = pairs if len(positions) == len(pairs) else pairs.take(positions)
        if failed and len(rules) > 1:
            raise _tie("tolerances", rules, failed.path(0))
        if failed and pairs.scope.has_top_level_tolerance:
            integers = numbers.unequal_integers(
                raw.encode(failed.expected), raw.encode(failed.actual), len(failed)
            )
            self._report("value_mismatch", failed.take(sorted(integers)))
            failed = failed.where([at not in integers for at in range(len(failed))])
        self._report("outside_tolerance" if rule else "value_mismatch", failed)

    def _objects(self, pairs: Pairs) -> None:
        if alike := respelled(pairs):
            self.compare([alike])
            return
        if links := self._chains.opened(pairs):
            self.compare(links)
            return
        if columns := records.columns(pairs):
            self.compare(children.by_column(pairs, columns))
            return
        expected = self._opener.objects(pairs.expected)
        actual = expected if pairs.expected == pairs.actual else self._opener.objects(pairs.actual)
        self.compare(children.members(pairs, expected, actual))

    def _arrays(self, pairs: Pairs) -> None:
        if grids.all_pass(pairs, self._check, self.context.cores):
            return
        expected = self._opener.arrays(pairs.expected)
        actual = expected if pairs.expected == pairs.actual else self._opener.arrays(pairs.actual)
        rules = pairs.scope.arrays
        if len(rules) == 1:
            self._arrays_under_rule(pairs, expected, actual)
            return
        if rules:
            self._refuse_if_different("arrays", rules, pairs)
        else:
            self.observer.compared_by_index(pairs, expected, actual)
        self.compare(children.elements_by_index(pairs, expected, actual))

    def _arrays_under_rule(self, arrays: Pairs, expected: Elements, actual: Elements) -> None:
        """Compare arrays whose elements an `arrays` rule pairs."""
        from json_regress_json.arrays.pairing import pair_elements

        def trial(pairings: dict[int, Pairing]) -> set[tuple[int, int, int]]:
            failed = FailedElements(arrays)
            elements = children.elements_as_paired(arrays, expected, actual, pairings)
            Walk(self.context, failed, checked=True).compare(elements)
            return failed.pairs

        self._check(arrays)  # pairing decodes elements before the walk gets to them
        pairings = pair_elements(arrays, expected, actual, self.context, trial)
        self.observer.paired(arrays, pairings)
        self.compare(children.elements_as_paired(arrays, expected, actual, pairings))

    def _matchers(self, pairs: Pairs) -> None:
        """Compare pairs that a matcher selects, or that lie inside a value that one has accepted."""
        self._check(pairs)
        rules = pairs.scope.matchers
        if len(rules) > 1:
            self._refuse_if_different("matchers", rules, pairs)
        if rules:
            verdicts = [self._accepts(rule, pairs) for rule in rules]
            accepted = list(map(any, zip(*verdicts, strict=True)))
            self._report("matcher_mismatch", pairs.where([not verdict for verdict in accepted]))
            pairs = pairs.where(accepted)
        self._inside_matcher(pairs)

    def _accepts(self, rule: MatcherRule, pairs: Pairs) -> list[bool]:
        values, kinds = pairs.actual, bytearray(raw.kinds(pairs.actual))
        allowed = {kind for kind, name in KIND_NAMES.items() if name in rule.types}
        verdicts = list(map(allowed.__contains__, kinds))
        if STRING in kinds and nonfinite.has_stand_in(raw.encode(values)):
            values = list(values)
            for at, word in enumerate(map(raw.non_finite, pairs.actual)):
                if word:
                    # A loss that has turned into NaN is what a matcher for any number is there to catch.
                    verdicts[at] = NUMBER in allowed and values[at] == pairs.expected[at]
                    values[at], kinds[at] = Raw(word), NUMBER
        if rule.pattern is None and not rule.has_bounds:
            return verdicts
        return [
            has_type and self._meets(rule, kind, value)
            for has_type, kind, value in zip(verdicts, kinds, values, strict=True)
        ]

    def _meets(self, rule: MatcherRule, kind: int, value: Raw) -> bool:
        """Whether a value of an allowed type keeps to the matcher's bounds and pattern."""
        if kind == NUMBER and rule.has_bounds and not numbers.is_within(bytes(value), rule):
            return False
        return kind not in (STRING, NUMBER) or self.context.fits_pattern(rule, _content(kind, value))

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
        if objects := pairs.of_kind(OBJECT, kinds):
            self._objects(objects)
        if arrays := pairs.of_kind(ARRAY, kinds):
            elements = self._opener.arrays(arrays.expected), self._opener.arrays(arrays.actual)
            self.compare(children.elements_by_index(arrays, *elements))

    def _refuse_if_different(self, field: str, rules: tuple[Any, ...], pairs: Pairs) -> None:
        """A tie between rules is an error only where a difference depends on it."""
        self._check(pairs)
        plain = self.context.leaves.plain
        for position, (expected, actual) in enumerate(zip(pairs.expected, pairs.actual, strict=True)):
            if expected != actual:
                raw.refuse_repeated_keys([expected, actual])
                if raw.canonical(plain(expected)) != raw.canonical(plain(actual)):
                    raise _tie(field, rules, pairs.path(position))


class FailedElements(Observer):
    """Observes a trial, and notes which pairs of elements have a finding anywhere in them."""

    def __init__(self, arrays: Pairs) -> None:
        self._arrays = arrays
        self.pairs: set[tuple[int, Any, int]] = set()
        """Each as (the array's position, index in expected, index in actual)."""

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
    """What a matcher's pattern sees: a string's characters, or a number as it was written."""
    if kind == STRING:
        return str(raw.decode(value))
    text = str(value, "ascii")
    return "0" if text == "-0" else text  # the one number that respelling changes


def _tie(field: str, rules: tuple[Any, ...], path: str) -> Failure:
    message = (
        f"{field}: {rules[0].path!r} and {rules[1].path!r} are equally specific and disagree at "
        f"{path or 'the root'}; make one more specific, or add a rule for that path"
    )
    return Failure("invalid_rules", message, {"path": path})
