"""The rules of the `json` mode."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec

from json_regress.plugin import ExactTolerance, Rules, Strict
from json_regress_json.rules.paths import is_pattern, parse_path

JsonType = Literal["string", "number", "boolean", "null", "object", "array"]

MAX_PATTERN_PARTS = 100_000
_PARSER: Any = re._parser  # type: ignore[attr-defined]


class ToleranceRule(Strict, frozen=True, kw_only=True):
    """Two numbers at this path pass if they are within either limit, or if actual is the `better` one."""

    path: str
    absolute: ExactTolerance = msgspec.field(default_factory=ExactTolerance)
    relative: ExactTolerance = msgspec.field(default_factory=ExactTolerance)
    better: Literal["higher", "lower"] | None = None


class TopLevelTolerance(ToleranceRule, frozen=True, kw_only=True):
    """The top-level `absolute` and `relative`, where no entry of `tolerances` applies.

    It leaves two integers exact, since a tolerance meant for scores must not pass a wrong count or id.
    The tensor rule `overrides` is restated as these too, for numbers that are compared as JSON.
    """


class ArrayRule(Strict, frozen=True, kw_only=True):
    """How the elements of the array at this path are paired."""

    path: str
    match: Literal["unordered", "key", "aligned"]
    keys: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.match == "key" and not self.keys:
            raise ValueError('"match": "key" needs "keys", the members that identify a record')
        if self.match != "key" and self.keys:
            raise ValueError('"keys" goes only with "match": "key"')
        if len(set(self.keys)) < len(self.keys):
            raise ValueError('"keys" names a member twice')


class MatcherRule(Strict, frozen=True, kw_only=True):
    """The value at this path may change, but must have this type, or one of these, and meet the rest.

    A string or a number must fully match `pattern`, and a number must lie from `minimum` to `maximum`.
    """

    path: str
    type: JsonType | Annotated[tuple[JsonType, ...], msgspec.Meta(min_length=1)]
    pattern: str | None = None
    minimum: int | float | None = None
    maximum: int | float | None = None

    @property
    def types(self) -> tuple[JsonType, ...]:
        return (self.type,) if isinstance(self.type, str) else self.type

    @property
    def has_bounds(self) -> bool:
        return self.minimum is not None or self.maximum is not None

    def __post_init__(self) -> None:
        types = " or ".join(self.types)
        if self.has_bounds and "number" not in self.types:
            raise ValueError(f'"minimum" and "maximum" apply to a number, not to the type {types}')
        if self.minimum is not None and self.maximum is not None and self.minimum > self.maximum:
            raise ValueError('"minimum" is above "maximum", so no number could pass')
        if self.pattern is None:
            return
        if "string" not in self.types and "number" not in self.types:
            raise ValueError(f'"pattern" applies to a string or a number, not to the type {types}')
        try:
            re.compile(self.pattern)
        except (re.error, OverflowError, RecursionError) as error:
            position = (getattr(error, "pos", None) or 0) + 1
            cause = getattr(error, "msg", error)
            raise ValueError(
                f"the pattern {self.pattern!r} is wrong at position {position}: {cause}"
            ) from None
        if "{" in self.pattern and _expanded_size(_PARSER.parse(self.pattern)) > MAX_PATTERN_PARTS:
            raise ValueError(
                f"the counted repeats of the pattern {self.pattern!r} come to more than "
                f"{MAX_PATTERN_PARTS:,} parts, each of which takes memory; use * or + for some"
            )


def _expanded_size(parsed: object) -> int:
    """About how many parts a parsed pattern has once `(ab){3}` is `ababab`, as `regex` compiles it."""
    if not isinstance(parsed, tuple | list | _PARSER.SubPattern):
        return 0
    if isinstance(parsed, _PARSER.SubPattern):
        return sum(
            max(arguments[0], 1) * _expanded_size(arguments[2])
            if str(operator).endswith("_REPEAT")
            else 1 + _expanded_size(arguments)
            for operator, arguments in parsed
        )
    return sum(map(_expanded_size, parsed))


class JsonRules(Rules, frozen=True, kw_only=True):
    """Each path is an RFC 6901 pointer, or a JSONPath pattern if it starts with `$`. `ignore` has globs."""

    absolute: ExactTolerance = msgspec.field(default_factory=ExactTolerance)
    relative: ExactTolerance = msgspec.field(default_factory=ExactTolerance)
    ignore_paths: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    tolerances: tuple[ToleranceRule, ...] = ()
    arrays: tuple[ArrayRule, ...] = ()
    allow_extra: tuple[str, ...] = ()
    matchers: tuple[MatcherRule, ...] = ()

    @property
    def ignores_values(self) -> bool:
        return bool(self.ignore_paths or self.ignore)

    def __post_init__(self) -> None:
        _check_paths("ignore_paths", self.ignore_paths, may_repeat=True)
        _check_paths("tolerances", (rule.path for rule in self.tolerances))
        _check_paths("arrays", (rule.path for rule in self.arrays))
        _check_paths("allow_extra", self.allow_extra)
        _check_paths("matchers", (rule.path for rule in self.matchers))


def _check_paths(field: str, paths: Iterable[str], may_repeat: bool = False) -> None:
    seen = set()
    for path in paths:
        try:
            meaning = is_pattern(path), parse_path(path)
        except ValueError as error:
            raise ValueError(f"{field}: {error}") from None
        if meaning in seen and not may_repeat:
            raise ValueError(f"{field}: the path {path!r} is given twice")
        seen.add(meaning)
