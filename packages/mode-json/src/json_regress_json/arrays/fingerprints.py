"""A cheap test that two elements might match.

A fingerprint only rules candidates out: values that match always have compatible fingerprints, and
whether they do match is for the walk to say. So it may be coarse, but never too fine.

With `at` ignored, a matcher on `id` and a tolerance of 0.5 on `x`, the fingerprint of
`{"x": 2.0, "n": 1.0, "id": "k7", "at": 9}` has the shape `{"id":?,"n":1,"x":#}`, and one number, which
reaches from 1.5 to 2.5.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec import Raw
from xxhash import xxh3_128_digest

from json_regress.jsontext import encode_sorted, nonfinite
from json_regress_json.compare import raw
from json_regress_json.compare.context import Context
from json_regress_json.compare.numbers import ROUNDING, UNDERFLOW
from json_regress_json.rules import ToleranceRule
from json_regress_json.rules.scopes import Scope

# Not JSON, so equal to no value's text.
_ANY, _NUMBER, _REFUSED = Raw(b"?"), Raw(b"#"), Raw(b"!")
_CONTAINERS = frozenset((dict, list))
_MAX_PLACE = 200
_INFINITY = float("inf")


class Reach(NamedTuple):
    """A number, and the range outside which nothing is within its tolerance."""

    value: float
    low: float
    high: float


class Fingerprint(NamedTuple):
    shape: bytes
    """A digest of the canonical text, with a placeholder wherever a rule lets the value change."""
    numbers: dict[str, Reach]
    """The numbers under a tolerance, by their place."""

    def fits(self, other: "Fingerprint") -> bool:
        """Whether the shapes are the same, and each number is within reach of its counterpart."""
        return self.shape == other.shape and all(
            low <= other.numbers[place].value <= high for place, (_, low, high) in self.numbers.items()
        )


class Fingerprinter:
    """For the elements of one array, all under `scope`."""

    def __init__(self, scope: Scope, expected: Iterable[Raw], context: Context) -> None:
        self._scope = scope
        self._context = context
        self._required: dict[Scope, set[str]] = {}
        if "allow_extra" in scope.fields:
            for value in expected:
                self._note_required(raw.decode(context.leaves.outline(value)), scope)

    def of_expected(self, value: Raw) -> Fingerprint:
        return self._take(value, is_actual=False)

    def of_actual(self, value: Raw) -> Fingerprint:
        """A value that a matcher refuses gets a shape that no element of expected has."""
        return self._take(value, is_actual=True)

    def _take(self, value: Raw, is_actual: bool) -> Fingerprint:
        self._is_actual = is_actual
        self._numbers: dict[str, Reach] = {}
        value = self._context.leaves.outline(value)
        shape = encode_sorted(self._mask(raw.decode_canonical(value), self._scope, ""))
        return Fingerprint(xxh3_128_digest(shape), self._numbers)

    def _note_required(self, value: object, scope: Scope) -> None:
        """Where actual may have more members, only those that expected always has can tell elements apart."""
        if "allow_extra" not in scope.fields:
            return
        if isinstance(value, dict):
            if scope.allow_extra:
                self._required.setdefault(scope, set(value)).intersection_update(value)
            for name, member in value.items():
                self._note_required(member, scope.child(name))
        elif isinstance(value, list):
            for index, element in enumerate(value):
                self._note_required(element, scope.child(index))

    def _mask(self, value: Any, scope: Scope, place: str) -> object:
        """The value with placeholders. `place` names it within the element, as the numbers are listed."""
        if not scope.fields:
            return value
        if scope.ignored or scope.matchers:
            return _REFUSED if self._is_actual and self._is_refused(value, scope) else _ANY
        if len(place) > _MAX_PLACE and type(value) in _CONTAINERS:
            place = xxh3_128_digest(place.encode()).hex()  # so that no child copies a long key
        if isinstance(value, dict):
            return self._mask_object(value, scope, place)
        if isinstance(value, list):
            return self._mask_array(value, scope, place)
        if scope.tolerances and raw.type_name(value) == "number" and not isinstance(value, str):
            self._note_number(float(value), scope, place)
            return _NUMBER
        return value

    def _mask_object(self, value: dict[str, Any], scope: Scope, place: str) -> object:
        if scope.allow_extra:
            value = {name: value[name] for name in self._required.get(scope, ()) if name in value}
        # Only the members that a rule can reach need a look.
        others = scope.child()
        names: Iterable[Any] = scope.singled_out(value)
        if others.ignored or others.matchers or others.tolerances:
            names = list(value)
        elif others.fields:
            names = [name for name, member in value.items() if type(member) in _CONTAINERS or name in names]
        for name in names:
            inner = scope.child(name)
            if inner.ignored:
                del value[name]
            else:
                value[name] = self._mask(value[name], inner, f"{place}/{len(name)}:{name}")
        return value

    def _mask_array(self, value: list[Any], scope: Scope, place: str) -> object:
        if len(scope.arrays) > 1 or (scope.arrays and (scope.indices or scope.child().ignored)):
            return _ANY
        if scope.arrays and scope.arrays[0].match != "aligned":
            masked = (self._mask(element, scope.child(), f"{place}/*") for element in value)
            return list(map(Raw, sorted(map(encode_sorted, masked))))
        scopes = map(scope.child, range(len(value)))
        return [
            self._mask(element, inner, f"{place}/{index}")
            for index, (element, inner) in enumerate(zip(value, scopes, strict=True))
            if not inner.ignored
        ]

    def _is_refused(self, value: object, scope: Scope) -> bool:
        """Whether a matcher is sure to refuse this value of actual."""
        if scope.ignored or len(scope.matchers) > 1:
            return False
        rule = scope.matchers[0]
        if raw.type_name(value) not in rule.types:
            return True
        return (
            isinstance(value, str)
            and not nonfinite.is_stand_in(value)
            and not self._context.fits_pattern(rule, value)
        )

    def _note_number(self, value: float, scope: Scope, place: str) -> None:
        """Of the numbers that share a place in an unordered array, the lowest on each side match too."""
        if place not in self._numbers or value < self._numbers[place].value:
            self._numbers[place] = _reach(value, scope.tolerances)


def _reach(value: float, rules: tuple[ToleranceRule, ...]) -> Reach:
    absolute, relative = float(rules[0].absolute), float(rules[0].relative)
    if len(rules) > 1 or rules[0].better or relative > 0.99:
        return Reach(value, -_INFINITY, _INFINITY)
    size = abs(value)
    # A relative tolerance goes by the larger magnitude, so it reaches further away from zero than towards it.
    inwards, outwards = (
        max(absolute, size * share) * (1 + 1e-12) + size * ROUNDING + UNDERFLOW
        for share in (relative, relative / (1 - relative))
    )
    if value < 0:
        return Reach(value, value - outwards, value + inwards)
    return Reach(value, value - inwards, value + outwards)
