"""The rules that the numeric modes share, and those of mode `tensor`."""

import re
from collections import Counter
from typing import ClassVar, Literal

import msgspec

from json_regress.jsontext import pointer_steps
from json_regress.plugin import Bound, Rules, Strict, Tolerance
from json_regress.values import parse_path


class Tolerances(msgspec.Struct, frozen=True, gc=False):
    """The tolerances in force for one tensor. Meeting any one is enough; zero means not set."""

    absolute: float = 0.0
    relative: float = 0.0
    relative_l2: float = 0.0
    row_relative_l2: float = 0.0

    def __str__(self) -> str:
        return " or ".join(f"{name} {value:g}" for name, value in self.stated().items()) or "exact"

    def stated(self) -> dict[str, float]:
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value}


class Override(Strict, frozen=True, kw_only=True):
    """Replaces all the tolerances for the names that match a glob."""

    match: str
    absolute: Tolerance = 0.0
    relative: Tolerance = 0.0
    relative_l2: Tolerance = 0.0
    row_relative_l2: Tolerance = 0.0

    def tolerances(self) -> Tolerances:
        return Tolerances(self.absolute, self.relative, self.relative_l2, self.row_relative_l2)


class NumericRules(Rules, frozen=True, kw_only=True):
    """What every mode that compares tensors takes."""

    absolute: Tolerance = 0.0
    relative: Tolerance = 0.0
    max_samples: Bound = 8
    overrides: tuple[Override, ...] = ()
    ignore: tuple[str, ...] = ()
    ignore_paths: tuple[str, ...] = ()

    has_rows: ClassVar[bool] = False
    """Whether an input is a list of records, in each of which the names start."""

    @property
    def ignores_values(self) -> bool:
        return bool(self.ignore or self.ignore_paths)

    def __post_init__(self) -> None:
        for path in self.ignore_paths:
            try:
                parse_path(path)
            except ValueError as error:
                raise ValueError(f"ignore_paths: {error}") from None
        seen: dict[str, Override] = {}
        for override in self.overrides:
            if seen.setdefault(override.match, override) != override:
                raise ValueError(f"overrides: {override.match!r} is given twice, with different tolerances")

    def tolerances(self) -> Tolerances:
        return Tolerances(self.absolute, self.relative)


def is_rename_pattern(key: str, value: str) -> bool:
    """Whether an entry of `rename` has as many `*` on each side. In any other, a `*` is part of a name."""
    return key.count("*") == value.count("*") > 0


class NamedRules(NumericRules, frozen=True, kw_only=True):
    """What the modes take that pair tensors by name, from any framework."""

    relative_l2: Tolerance = 0.0
    row_relative_l2: Tolerance = 0.0
    rename: dict[str, str] = msgspec.field(default_factory=dict)
    allow_dtype_change: bool = False
    equal_nan: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        exact = (value for key, value in self.rename.items() if not is_rename_pattern(key, value))
        for name, count in Counter(exact).items():
            if count > 1:
                raise ValueError(f"rename: {count} tensors would be named {name!r}")

    def tolerances(self) -> Tolerances:
        return Tolerances(self.absolute, self.relative, self.relative_l2, self.row_relative_l2)


class TensorRules(NamedRules, frozen=True, kw_only=True):
    """Compare one tensor, or several by name."""

    pointer: str = ""
    other_members: Literal["skip", "compare"] = "skip"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pointer[:1] not in ("", "/") or re.search("~(?![01])", self.pointer):
            raise ValueError(
                f"pointer: {self.pointer!r} is not a JSON pointer, "
                "which is empty or starts with /, and has ~ only in ~0 and ~1"
            )

    def pointer_steps(self) -> list[str]:
        return pointer_steps(self.pointer)
