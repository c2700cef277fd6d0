"""The details of a tensor finding, as the report spells them."""

import math
import sys
from typing import Any

from json_regress.jsontext import shown_value
from json_regress_tensor.kernel.scan import Sample, Scan
from json_regress_tensor.model.dtypes import is_whole
from json_regress_tensor.model.tensors import Setting, Shape, Tensor


def spell(value: Any) -> Any:
    """A number as a JSON value."""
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


def attributes(expected: Tensor, actual: Tensor) -> dict[str, Any]:
    sides = ("expected", expected), ("actual", actual)
    return {
        "expected_shape": list(expected.shape),
        "actual_shape": list(actual.shape),
        "expected_dtype": expected.dtype,
        "actual_dtype": actual.dtype,
        **{side: shown_value(tensor.json) for side, tensor in sides if isinstance(tensor, Setting)},
    }


def counts(expected: Tensor, actual: Tensor, mismatched: int, max_error: float) -> dict[str, Any]:
    """What is known of any pair whose values were compared."""
    return {
        **attributes(expected, actual),
        "total": expected.size,
        "mismatched": mismatched,
        "max_absolute_error": spell(max_error if is_whole(expected.dtype) else float(max_error)),
        "samples": [],
        "samples_truncated": mismatched > 0,
    }


def mismatch(expected: Tensor, actual: Tensor, scan: Scan) -> dict[str, Any]:
    """The details of a `numeric_mismatch`, from a scan that kept samples."""
    measures = scan.measures()
    by_row = {"row_relative_l2": rounded(measures.row_relative_l2[0])}
    return {
        **counts(expected, actual, scan.mismatched, scan.max_error),
        "samples": [_sample(sample, expected) for sample in scan.samples],
        "samples_truncated": scan.mismatched > len(scan.samples),
        "worst": scan.worst and _sample(scan.worst, expected),
        "relative_l2": rounded(measures.relative_l2[0]),
        **(by_row if scan.task.limits.row_relative_l2 else {}),
        "cosine": rounded(scan.cosine()),
        "passing_absolute": None if scan.broken else double_above(scan.max_error),
        "passing_relative": None if scan.broken else scan.passing_relative,
        "allowed": scan.task.limits.stated(),
    }


def coordinate(index: int, shape: Shape) -> list[int]:
    reversed_coordinate = []
    for length in reversed(shape):
        index, position = divmod(index, length)
        reversed_coordinate.append(position)
    return reversed_coordinate[::-1]


def _sample(sample: Sample, tensor: Tensor) -> dict[str, Any]:
    values = sample.expected, sample.actual
    expected, actual = (bool(v) if tensor.dtype == "bool" and v in (0, 1) else spell(v) for v in values)
    return {
        "index": sample.position,
        "coordinate": coordinate(sample.position, tensor.shape),
        "expected": expected,
        "actual": actual,
        "absolute_error": spell(sample.error),
    }
