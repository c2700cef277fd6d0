"""The findings and statistics of tensors, as the report spells them. `docs/tensor.md` lists the fields."""

import math
import sys
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType

from json_regress.jsontext import shown_value
from json_regress.plugin import FindingGroup, UnusedRule
from json_regress_tensor.kernel.scan import Sample, Scan
from json_regress_tensor.model.dtypes import is_whole
from json_regress_tensor.model.tensors import Setting, Shape, Tensor

Figure = Any
"""A number as `spell` gives it: itself, a word such as `"NaN"`, or `{real, imag}`."""


class Location(msgspec.Struct):
    path: str
    tensor: str | UnsetType = UNSET


class Attributes(msgspec.Struct, kw_only=True):
    """The details of any finding. A side that lacks the tensor is left out."""

    expected_shape: list[int] | UnsetType = UNSET
    actual_shape: list[int] | UnsetType = UNSET
    expected_dtype: str | UnsetType = UNSET
    actual_dtype: str | UnsetType = UNSET
    expected: Any = UNSET
    """The value of a setting."""
    actual: Any = UNSET
    uncompared_members: list[str] | UnsetType = UNSET
    """Only as the statistics of a lone JSON tensor: the members that lie beside it."""
    unused_rules: list[UnusedRule] | UnsetType = UNSET
    """Only as the statistics of a lone tensor."""

    @property
    def expected_kind(self) -> str:
        return f"{self.expected_dtype} {self.expected_shape}"

    @property
    def actual_kind(self) -> str:
        return f"{self.actual_dtype} {self.actual_shape}"


class FailedValue(msgspec.Struct):
    index: int
    coordinate: list[int]
    expected: Figure
    actual: Figure
    absolute_error: Figure


class Compared(Attributes, kw_only=True):
    """What is known of any pair whose values were compared."""

    total: int
    mismatched: int
    max_absolute_error: Figure
    samples: list[FailedValue]
    samples_truncated: bool
    relative_l2: Figure = UNSET
    row_relative_l2: Figure = UNSET


class Mismatch(Compared, kw_only=True):
    """The details of a `numeric_mismatch`."""

    worst: FailedValue
    cosine: Figure
    passing_absolute: Figure
    passing_relative: Figure
    allowed: dict[str, Figure]


class Statistics(msgspec.Struct, kw_only=True):
    """Of a comparison of named tensors."""

    expected_tensors: int
    actual_tensors: int
    ignored_tensors: int
    tensors: int
    compared_tensors: int
    total: int
    max_absolute_error: Figure
    uncompared_members: list[str] | UnsetType = UNSET
    unused_rules: list[UnusedRule] | UnsetType = UNSET
    suggested_rename: dict[str, str] | UnsetType = UNSET
    """An entry of `rename` that would pair most of the names that only one side has."""
    finding_groups: list[FindingGroup] | UnsetType = UNSET
    """By code. Given if the report does not list every finding."""


def spell(value: Any) -> Figure:
    """A number as a JSON value: `spell(0.5)` is 0.5, and `spell(math.nan)` is `"NaN"`."""
    if isinstance(value, complex):
        return {"real": spell(value.real), "imag": spell(value.imag)}
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        return "Infinity"
    return value


def rounded(value: float) -> float | None:
    """A figure that comes from sums, to the six digits on which every machine agrees."""
    return float(f"{value:.6g}") if math.isfinite(value) else None


def double_above(value: float) -> float | None:
    """The least double that is not below `value`, which may be an integer of any size."""
    if value > sys.float_info.max:
        return None
    nearest = float(value)
    return nearest if nearest >= value else math.nextafter(nearest, math.inf)


def attributes(expected: Tensor | None, actual: Tensor | None) -> Attributes:
    details = Attributes()
    if expected is not None:
        details.expected_shape, details.expected_dtype = list(expected.shape), expected.dtype
    if actual is not None:
        details.actual_shape, details.actual_dtype = list(actual.shape), actual.dtype
    if isinstance(expected, Setting) and actual is not None:
        details.expected = shown_value(expected.json)
    if isinstance(actual, Setting) and expected is not None:
        details.actual = shown_value(actual.json)
    return details


def compared(expected: Tensor, actual: Tensor, mismatched: int, max_error: float) -> Compared:
    return Compared(
        expected_shape=list(expected.shape),
        actual_shape=list(actual.shape),
        expected_dtype=expected.dtype,
        actual_dtype=actual.dtype,
        total=expected.size,
        mismatched=mismatched,
        max_absolute_error=spell(max_error if is_whole(expected.dtype) else float(max_error)),
        samples=[],
        samples_truncated=mismatched > 0,
    )


def mismatch(expected: Tensor, actual: Tensor, scan: Scan) -> Mismatch:
    """From a scan that kept samples, and found a failure."""
    assert scan.worst
    details = Mismatch(
        **msgspec.structs.asdict(compared(expected, actual, scan.mismatched, scan.max_error)),
        worst=_failed_value(scan.worst, expected),
        cosine=rounded(scan.cosine()),
        passing_absolute=None if scan.broken else double_above(scan.max_error),
        passing_relative=None if scan.broken else scan.passing_relative,
        allowed=scan.task.tolerances.stated(),
    )
    details.samples = [_failed_value(sample, expected) for sample in scan.samples]
    details.samples_truncated = scan.mismatched > len(scan.samples)
    measures = scan.measures()
    details.relative_l2 = rounded(measures.relative_l2[0])
    if scan.task.tolerances.row_relative_l2:
        details.row_relative_l2 = rounded(measures.row_relative_l2[0])
    return details


def coordinate(index: int, shape: Shape) -> list[int]:
    """Where a row-major index lies: index 5 of the shape (2, 3) is at [1, 2]."""
    reversed_coordinate = []
    for length in reversed(shape):
        index, position = divmod(index, length)
        reversed_coordinate.append(position)
    return reversed_coordinate[::-1]


def _failed_value(sample: Sample, tensor: Tensor) -> FailedValue:
    values = sample.expected, sample.actual
    expected, actual = (bool(v) if tensor.dtype == "bool" and v in (0, 1) else spell(v) for v in values)
    where = coordinate(sample.position, tensor.shape)
    return FailedValue(sample.position, where, expected, actual, spell(sample.error))
