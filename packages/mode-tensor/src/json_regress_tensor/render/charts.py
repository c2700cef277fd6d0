"""Charts of one pair of tensors: how large the errors are, and where the failures lie."""

import math

import msgspec
import numpy as np

from json_regress.blocks import MAX_CELLS, Bars, Block, HeatMap
from json_regress_tensor.compare.batch import Pair
from json_regress_tensor.compare.findings import coordinate
from json_regress_tensor.kernel.elementwise import Errors, as_doubles
from json_regress_tensor.model.dtypes import Array
from json_regress_tensor.model.tensors import Shape
from json_regress_tensor.rules import NamedRules, NumericRules, Tolerances

_DECADES = 20
"""Errors further than this many powers of ten from 1 share the outermost bars."""
_BARS = 2 * _DECADES + 2
_GRID_ROWS = 32


@np.errstate(all="ignore")
def tensor_charts(pair: Pair, rules: NumericRules, title: str, passed: bool = False) -> list[Block]:
    """A histogram of one pair's errors and, if values fail, a map of them. The shapes must agree.

    Under a limit on a norm a value may differ without failing. So a pair that `passed` is never drawn as
    failing, and under a norm alone only a NaN or an infinity is.
    """
    if not pair.expected.size:
        return []
    equal_nan = isinstance(rules, NamedRules) and rules.equal_nan
    histogram, grid = _Histogram(pair.tolerances), _Grid(pair.expected.shape)
    is_by_norm = bool(pair.tolerances.stated()) and not histogram.tolerances.stated()
    start = 0
    for errors in pair.errors(equal_nan):
        failed = errors.failed(pair.tolerances.absolute, pair.tolerances.relative)
        histogram.add(errors, failed)
        mapped = errors.broken if is_by_norm else failed
        if mapped is not None:
            grid.add(start + np.flatnonzero(mapped))
        start += failed.size
    bars = histogram.chart(titled("Size of the errors", title))
    if passed and (is_by_norm or grid.cells.any()):
        return [msgspec.structs.replace(bars, limit=None, note="The tensor passes by its norm.")]
    return [bars, grid.chart(titled("Where the failures lie", title))] if grid.cells.any() else [bars]


class _Histogram:
    """Counts by power of ten: of the error as a multiple of what is allowed or, with no tolerance, itself."""

    def __init__(self, tolerances: Tolerances) -> None:
        self.tolerances = Tolerances(tolerances.absolute, tolerances.relative)
        self.is_exact = not tolerances.stated()
        self.counts = np.zeros(_BARS, np.int64)
        self.equal = 0
        self.broken = 0

    def add(self, errors: Errors, failed: Array) -> None:
        differs = errors.error > 0
        scaled = as_doubles(errors.error)[differs]
        if self.tolerances.stated():
            error, size = errors.ratio_terms()
            by_relative = (error / size)[differs] / self.tolerances.relative
            scaled = np.fmin(scaled / self.tolerances.absolute, by_relative)
        decades = np.clip(np.ceil(np.log10(scaled)), -_DECADES, _DECADES + 1)
        if self.tolerances.stated():  # rounding must not put a value on the wrong side of the line
            decades = np.where(failed[differs], np.maximum(decades, 1), np.minimum(decades, 0))
        self.counts += np.bincount(decades.astype(int) + _DECADES, minlength=_BARS)
        broken = 0 if errors.broken is None else int(errors.broken.sum())
        self.broken += broken
        self.equal += differs.size - scaled.size - broken

    def chart(self, title: str) -> Bars:
        tolerant = bool(self.tolerances.stated())
        used = [*(np.flatnonzero(self.counts) - _DECADES).tolist(), *([0, 1] if tolerant else [])]
        decades = range(min(used), max(used) + 1) if used else range(0)
        labels = ["equal", *(f"≤ {10.0**d:g}" if d <= _DECADES else "more" for d in decades)]
        values = [self.equal, *(int(self.counts[decade + _DECADES]) for decade in decades)]
        if self.broken:
            labels.append("NaN, inf")
            values.append(self.broken)
        first_failing = 1 + (decades.index(1) if tolerant else 0)
        has_line = tolerant or (self.is_exact and len(values) > 1)
        limit = (first_failing, str(self.tolerances)) if has_line else None
        x_label = "error as a multiple of the tolerance" if tolerant else "absolute error"
        return Bars(title, labels, values, x_label, "values", log=True, limit=limit)


class _Grid:
    """Counts failures over the last axis that is longer than one, and all the axes before it."""

    def __init__(self, shape: Shape) -> None:
        self.axis = max((axis for axis, length in enumerate(shape) if length > 1), default=0)
        self.leading = shape[: self.axis]
        self.height, self.width = math.prod(self.leading), math.prod(shape[self.axis :])
        self.row_step, self.column_step = -(-self.height // _GRID_ROWS), -(-self.width // MAX_CELLS)
        self.cells = np.zeros(
            (-(-self.height // self.row_step), -(-self.width // self.column_step)), np.int64
        )

    def add(self, positions: Array) -> None:
        rows, columns = np.divmod(positions, self.width)
        cells = rows // self.row_step * self.cells.shape[1] + columns // self.column_step
        self.cells += np.bincount(cells, minlength=self.cells.size).reshape(self.cells.shape)

    def chart(self, title: str) -> HeatMap:
        rows = [str(coordinate(row, self.leading) or "") for row in range(0, self.height, self.row_step)]
        columns = [str(column) for column in range(0, self.width, self.column_step)]
        y_label = {0: "", 1: "axis 0"}.get(self.axis, f"axes 0 to {self.axis - 1}")
        note = ""
        if self.row_step * self.column_step > 1:
            note = f"A cell covers {self.row_step:,} by {self.column_step:,} values, from the index shown."
        cells = self.cells.tolist()
        return HeatMap(title, cells, rows, columns, f"axis {self.axis}", y_label, "mismatched values", note)


def titled(title: str, name: str) -> str:
    return f"{title}: {name}" if name else title
