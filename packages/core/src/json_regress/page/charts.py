"""Charts as inline SVG. Positions are percentages, so a chart stretches and its text does not."""

import bisect
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from json_regress.blocks import MAX_CELLS, MAX_POINTS, MAX_SERIES, Bars, HeatMap, Lines, Series
from json_regress.page.markup import escape, number, section, sentences
from json_regress.page.readout import readout
from json_regress.page.scales import LinearScale, LogScale, Tick, named_ticks

_MAX_DOTS = 120
_MAX_READABLE = 10_000
"""How many points of a series can be read out. Fewer are drawn, since a screen has no room for them."""
_KEPT_AT_MARKER = 10
_BELOW_BAND = 0.86
"""How much of a chart's height is left for the axis, if NaN and infinity need a band above it."""
_NOT_FINITE = "NaN, inf"
_SHADES = 5
# Labels of more characters than this, in all, would overlap unless they were slanted.
_MAX_LEVEL_LABELS = 44
_KEY = '<svg class="key">{}</svg>'
DEFINITIONS = """<svg class="definitions" aria-hidden="true">
<pattern id="hatch" width="6" height="6" patternUnits="userSpaceOnUse" patternTransform="rotate(45)">
<rect class="hatch" width="4" height="6"/></pattern></svg>"""
"""What all the charts of a page share. Inside a chart that is hidden, it would be lost to the others."""
Point = tuple[float, float | None]


def bars(block: Bars) -> str:
    """A section with a bar chart. A logarithmic axis is used only where the bars span over a decade."""
    shown = list(zip(block.labels, map(float, block.values[:MAX_CELLS]), strict=False))
    heights = [max(value, 0.0) for _, value in shown if math.isfinite(value)]
    scale = LogScale([0, 1, *heights]) if block.log and max(heights, default=0) > 10 else _counts(heights)
    axis = _Axis(scale, has_band=len(heights) < len(shown))
    failing_from = block.limit[0] if block.limit else len(shown)
    marks = []
    for index, (_, value) in enumerate(shown):
        left, height = (index + 0.08) / len(shown), axis.position(value)
        style = "bar" if index < failing_from and math.isfinite(value) else "failing"
        marks.append(
            f'<rect class="{style}" x="{left:.2%}" y="{1 - height:.2%}" '
            f'width="{0.84 / len(shown):.2%}" height="{height:.2%}"/>'
        )
    legend = ""
    if block.limit and shown:
        marks.append(_marker(min(failing_from / len(shown), 1), block.limit[1]))
        legend = _legend([(_swatch("bar"), "within the limit"), (_swatch("failing"), "outside it")])
    note = ""
    if len(block.values) > MAX_CELLS:
        note = f"These are the first {MAX_CELLS} of {len(block.values):,} bars."
    labels = [label for label, _ in shown]
    values = readout(
        labels, _centres(len(shown)), [(block.y_label or "value", [value for _, value in shown])]
    )
    return _chart(block, named_ticks(labels, 24), axis.ticks(), marks, legend, values, note)


def lines(block: Lines) -> str:
    """A section with a line for each series. A short series also gets a dot at each point."""
    shown = block.series[:MAX_SERIES]
    marked = block.marker[0] if block.marker else None
    readable = [_thinned(_points(series), _MAX_READABLE, marked) for series in shown]
    drawn = [_thinned(points, MAX_POINTS, marked) for points in readable]
    xs = sorted({x for points in readable for x, _ in points})
    ys = [y for points in drawn for _, y in points if y is not None]
    finite = list(filter(math.isfinite, ys))
    axis = _Axis(LogScale(finite) if block.log else LinearScale(finite), has_band=len(finite) < len(ys))
    if block.x_names:
        x_scale = LinearScale([-0.5, len(block.x_names) - 0.5], rounded=False)
        x_ticks = named_ticks(_without_shared_prefix(block.x_names), 40)
    else:
        ends = xs if marked is None else [*xs, marked]
        x_scale = LinearScale(ends, whole=all(x == int(x) for x in ends), rounded=False)
        x_ticks = x_scale.ticks()
    marks, keys, styles = [], [], itertools.cycle(range(6))
    for series, points in zip(shown, drawn, strict=True):
        style = "limit" if series.is_limit else f"series s{next(styles)}"
        marks += _series_marks(points, style, x_scale, axis)
        keys.append((f'<path class="{style}" d="M0 6H28"/>', series.name))
    if axis.has_band:
        keys.append(('<text class="broken" x="14" y="11">&times;</text>', "NaN or infinite"))
    if block.marker:
        marks.append(_marker(x_scale.position(block.marker[0]), block.marker[1]))
    if len(block.series) > len(shown):
        keys.append(("", f"{len(block.series) - len(shown):,} more are not drawn"))
    note = ""
    if (longest := max((len(series.x) for series in shown), default=0)) > _MAX_READABLE:
        note = (
            f"Of {longest:,} points, up to {_MAX_READABLE:,} can be read: the lowest and the highest of each "
            "stretch, and those at a marker. For the others, compare a shorter run."
        )
    places = [_place(block, x) for x in xs]
    rows = [
        (series.name, list(map(dict(points).get, xs))) for series, points in zip(shown, readable, strict=True)
    ]
    start = 0 if marked is None else bisect.bisect_left(xs, marked)
    values = readout(places, list(map(x_scale.position, xs)), rows, start=start)
    return _chart(block, x_ticks, axis.ticks(), marks, _legend(keys), values, note)


def heat_map(block: HeatMap) -> str:
    """A section with a grid, in which each cell is shaded by its share of the largest value."""
    full_width = max(map(len, block.cells), default=0)
    tall, wide = (math.ceil(length / MAX_CELLS) or 1 for length in (len(block.cells), full_width))
    grid = [
        [
            _highest(value for row in block.cells[top : top + tall] for value in row[left : left + wide])
            for left in range(0, full_width, wide)
        ]
        for top in range(0, len(block.cells), tall)
    ]
    height, width = max(len(grid), 1), math.ceil(full_width / wide) or 1
    most = max((value for row in grid for value in row if 0 < value < math.inf), default=1)
    rows, columns = block.row_names[::tall][:height], block.column_names[::wide][:width]
    marks = ['<rect class="empty" width="100%" height="100%"/>']
    for top, row in enumerate(grid):
        for left, value in enumerate(row):
            if math.isfinite(value) and value <= 0:
                continue
            style = "failing"
            if math.isfinite(value):
                style = f"heat h{math.ceil(value / most * _SHADES) or 1}"
            marks.append(
                f'<rect class="{style}" x="{left / width:.4%}" y="{top / height:.4%}" '
                f'width="{1 / width:.4%}" height="{1 / height:.4%}"/>'
            )
    keys = [("", block.unit), (_swatch("empty"), "0")]
    if most >= _SHADES:
        keys.append((_swatch("heat h1"), f"up to {number(most // _SHADES)}"))
    keys.append((_swatch(f"heat h{_SHADES}"), number(most)))
    if not all(math.isfinite(value) for row in grid for value in row):
        keys.append((_swatch("failing"), "NaN or infinite"))
    note = ""
    if tall * wide > 1:
        note = f"A cell shows the largest of {tall:,} by {wide:,} values, from the row and column named."
    y_ticks = [(1 - position, name) for position, name in named_ticks(rows, 10)]
    places = [_after_label(block.x_label, column) for column in columns]
    names = [_after_label(block.y_label, row) or block.unit for row in rows]
    values = readout(places, _centres(len(places)), list(zip(names, grid, strict=False)), is_grid=True)
    return _chart(block, named_ticks(columns, 8), y_ticks, marks, _legend(keys), values, note)


class _Axis(NamedTuple):
    """A y axis. What is not finite has no place on it, least of all at zero, and gets a band above it."""

    scale: LinearScale | LogScale
    has_band: bool

    def position(self, value: float) -> float:
        return self._lowered(self.scale.position(value)) if math.isfinite(value) else 1

    def ticks(self) -> list[Tick]:
        ticks = [(self._lowered(position), label) for position, label in self.scale.ticks()]
        return [*ticks, (1, _NOT_FINITE)] if self.has_band else ticks

    def _lowered(self, position: float) -> float:
        return position * _BELOW_BAND if self.has_band else position


def _series_marks(points: list[Point], style: str, x_scale: LinearScale, axis: _Axis) -> list[str]:
    # A single point makes no line, so it needs its dot even in a limit.
    has_dots = len(points) == 1 or (len(points) <= _MAX_DOTS and style != "limit")
    line: list[Point] = []
    marks = []
    for x, y in points:
        left = x_scale.position(x)
        if y is None or not math.isfinite(y):
            line.append((left, None))
            if y is not None:
                marks.append(f'<text class="broken" x="{left:.2%}" y="5">&times;</text>')
            continue
        top = 1 - axis.position(y)
        line.append((left, top))
        if has_dots:
            marks.append(f'<circle class="{style}" cx="{left:.2%}" cy="{top:.2%}" r="3"/>')
    return [_path(line, style), *marks]


def _counts(values: list[float]) -> LinearScale:
    return LinearScale([0, *values], whole=all(value.is_integer() for value in values))


def _centres(count: int) -> list[float]:
    return [(index + 0.5) / count for index in range(count)]


def _highest(values: Iterable[float]) -> float:
    """One that is not finite outranks any other."""
    return max(map(float, values), key=lambda value: (not math.isfinite(value), value), default=0.0)


def _place(block: Lines, x: float) -> str:
    if 0 <= x < len(block.x_names):
        return block.x_names[int(x)]
    return _after_label(block.x_label, number(x, 12))


def _after_label(label: str, name: str) -> str:
    """`step 7`, unless the name already says that it is a step."""
    return name if name.startswith(label) else f"{label} {name}".strip()


def _points(series: Series) -> list[Point]:
    return [(float(x), None if y is None else float(y)) for x, y in zip(series.x, series.y, strict=True)]


def _thinned(points: list[Point], most: int, marked: float | None) -> list[Point]:
    """At most `most`: those near the marker, and of each stretch the lowest and the highest."""
    if len(points) <= most:
        return points
    kept: dict[float, float | None] = {}
    if marked is not None:
        at = bisect.bisect_left(points, marked, key=lambda point: point[0])
        kept.update(points[max(at - _KEPT_AT_MARKER, 0) : at + _KEPT_AT_MARKER])
    stride = math.ceil(len(points) / ((most - len(kept)) // 2))
    for start in range(0, len(points), stride):
        stretch = [(y, x) for x, y in points[start : start + stride] if y is not None]
        finite = [point for point in stretch if math.isfinite(point[0])]
        # A stretch that is all gap keeps one point, which holds the gap open.
        chosen = [min(finite), max(finite)] if finite else [points[start][::-1]]
        if len(finite) < len(stretch):
            chosen[0] = next(point for point in stretch if not math.isfinite(point[0]))
        kept.update((x, y) for y, x in chosen)
    return sorted(kept.items(), key=lambda point: point[0])


def _path(points: list[Point], style: str) -> str:
    """A line through the points, broken at each gap."""
    steps = ""
    for is_gap, run in itertools.groupby(points, lambda point: point[1] is None):
        if not is_gap:
            # The final step of no length makes a point between two gaps visible.
            steps += "M" + "L".join(f"{x:.4f} {y:.4f}" for x, y in run) + "h0"
    return f'<svg viewBox="0 0 1 1" preserveAspectRatio="none"><path class="{style}" d="{steps}"/></svg>'


def _marker(position: float, label: str) -> str:
    """A vertical line, whose label leans away from the nearer edge."""
    anchor = "middle"
    if position < 0.3:
        anchor = "start"
    elif position > 0.7:
        anchor = "end"
    return (
        f'<line class="marker" x1="{position:.2%}" x2="{position:.2%}" y1="-4" y2="100%"/>'
        f'<text class="marker" x="{position:.2%}" y="-9" text-anchor="{anchor}">{escape(label, 70)}</text>'
    )


def _swatch(style: str) -> str:
    return f'<rect class="{style}" width="28" height="12"/>'


def _legend(keys: Sequence[tuple[str, str]]) -> str:
    items = "".join(f"<span>{key and _KEY.format(key)}{escape(name, 60)}</span>" for key, name in keys)
    return f'<div class="legend">{items}</div>'


def _without_shared_prefix(names: Sequence[str]) -> list[str]:
    """`transformer.` before every layer tells none from another."""
    prefix = names[0][: names[0].find(".") + 1]
    shared = all(name.startswith(prefix) for name in names)
    return [name.removeprefix(prefix) if shared else name for name in names]


def _tail(label: str, length: int) -> str:
    """Names such as layers' differ at their ends."""
    return escape(label if len(label) <= length else "…" + label[1 - length :])


def _chart(
    block: Bars | Lines | HeatMap,
    x_ticks: list[Tick],
    y_ticks: list[Tick],
    marks: list[str],
    legend: str,
    values: str,
    note: str,
) -> str:
    """The section around a chart's marks: its legend, its grid, its axes and the `values` to read out."""
    # Names along the x axis, such as layers, need the page's whole width.
    half = not (isinstance(block, Lines) and block.x_names)
    longest = max((len(label) for _, label in x_ticks), default=0)
    slant = ""
    if longest * len(x_ticks) > _MAX_LEVEL_LABELS:
        slant = " slanted" if longest <= 12 else " slanted far"
    axes = []
    for position, label in y_ticks:
        top = f"{1 - position:.2%}"
        axes.append(f'<line class="grid" x2="100%" y1="{top}" y2="{top}"/>')
        axes.append(f'<text x="-6" y="{top}" dy="4" text-anchor="end">{_tail(label, 11)}</text>')
    # A narrow screen shows only some of the labels.
    stride = math.ceil(len(x_ticks) / (12 if slant else 6)) or 1
    for index, (position, label) in enumerate(x_ticks):
        axes.append(
            f'<svg class="{"wide-only" if index % stride else "tick"}" x="{position:.2%}" y="100%">'
            f'<line class="grid" y2="5"/><text class="x" y="18">{_tail(label, 24)}</text></svg>'
        )
    body = f"""<figure>{legend}<div class="axis">{escape(block.y_label, 100)}</div>
<div class="plot{slant}" tabindex="0" role="application" aria-label="{escape(block.title)}"><svg class="area">
{"".join(axes)}{"".join(marks)}
<rect class="frame" width="100%" height="100%"/><rect class="cursor"/></svg></div>
<div class="axis x">{escape(block.x_label, 100)}</div>{values}</figure>"""
    return section(block.title, body, sentences(block.note, note), half=half)
