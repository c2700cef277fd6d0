"""Charts as inline SVG. Positions are percentages, so a chart stretches and its text does not."""

import itertools
import math
from collections.abc import Sequence

from json_regress.blocks import MAX_CELLS, MAX_POINTS, MAX_SERIES, Bars, HeatMap, Lines, Series
from json_regress.page.markup import escape, number, section
from json_regress.page.scales import LinearScale, LogScale, Tick, named_ticks

_MAX_DOTS = 120
_SHADES = 5
# Labels of more characters than this, in all, would overlap unless they were slanted.
_MAX_LEVEL_LABELS = 44
_KEY = '<svg class="key">{}</svg>'
Point = tuple[float, float | None]


def bars(block: Bars) -> str:
    """A section with a bar chart. A logarithmic axis is used only where the bars span over a decade."""
    values = [float(value) if value > 0 else 0.0 for value in block.values[:MAX_CELLS]]
    scale = LogScale([0, *values]) if block.log and max(values, default=0) > 10 else _counts(values)
    failing_from = block.limit[0] if block.limit else len(values)
    marks = []
    for index, (label, value) in enumerate(zip(block.labels, values, strict=False)):
        left, height = (index + 0.08) / len(values), scale.position(value)
        marks.append(
            f'<rect class="{"failing" if index >= failing_from else "bar"}" x="{left:.2%}" '
            f'y="{1 - height:.2%}" width="{0.84 / len(values):.2%}" height="{height:.2%}">'
            f"<title>{escape(label, 80)}: {number(value)}</title></rect>"
        )
    legend = ""
    if block.limit and values:
        marks.append(_marker(failing_from / len(values), block.limit[1]))
        legend = _legend([(_swatch("bar"), "within the limit"), (_swatch("failing"), "outside it")])
    return _chart(block, named_ticks(block.labels[: len(values)], 24), scale.ticks(), marks, legend)


def lines(block: Lines) -> str:
    """A section with a line for each series. A short series also gets a dot, with a hint, at each point."""
    shown = block.series[:MAX_SERIES]
    points = [_thinned(series) for series in shown]
    xs = [x for series in points for x, _ in series] + ([block.marker[0]] if block.marker else [])
    ys = [y for series in points for _, y in series if y is not None]
    y_scale = LogScale(ys) if block.log else LinearScale(ys)
    if block.x_names:
        x_scale = LinearScale([-0.5, len(block.x_names) - 0.5], rounded=False)
        x_ticks = named_ticks(_without_shared_prefix(block.x_names), 40)
    else:
        x_scale = LinearScale(xs, whole=all(x == int(x) for x in xs), rounded=False)
        x_ticks = x_scale.ticks()
    marks, keys, styles = [], [], itertools.cycle(range(6))
    for series, thinned in zip(shown, points, strict=True):
        style = "limit" if series.is_limit else f"series s{next(styles)}"
        placed = [(x_scale.position(x), None if y is None else 1 - y_scale.position(y)) for x, y in thinned]
        marks.append(_path(placed, style))
        # A single point makes no line, so it needs its dot even in a limit.
        has_dots = len(thinned) == 1 or (len(thinned) <= _MAX_DOTS and not series.is_limit)
        for (x, y), (left, top) in zip(thinned, placed, strict=True):
            if y is not None and has_dots:
                name = block.x_names[int(x)] if 0 <= x < len(block.x_names) else number(x)
                hint = escape(f"{series.name}, {name}: {number(y)}", 200)
                marks.append(
                    f'<circle class="{style}" cx="{left:.2%}" cy="{top:.2%}" r="3">'
                    f"<title>{hint}</title></circle>"
                )
        keys.append((f'<path class="{style}" d="M0 6H28"/>', series.name))
    if block.marker:
        marks.append(_marker(x_scale.position(block.marker[0]), block.marker[1]))
    if len(block.series) > len(shown):
        keys.append(("", f"{len(block.series) - len(shown):,} more are not drawn"))
    return _chart(block, x_ticks, y_scale.ticks(), marks, _legend(keys))


def heat_map(block: HeatMap) -> str:
    """A section with a grid, in which each cell is shaded by its share of the largest value."""
    grid = [row[:MAX_CELLS] for row in block.cells[:MAX_CELLS]]
    height, width = max(len(grid), 1), max(map(len, grid), default=1) or 1
    most = max((value for row in grid for value in row if 0 < value < math.inf), default=1)
    rows, columns = block.row_names[:height], block.column_names[:width]
    marks = ['<rect class="empty" width="100%" height="100%"/>']
    for top, (row_name, row) in enumerate(zip(rows, grid, strict=False)):
        for left, (column_name, value) in enumerate(zip(columns, row, strict=False)):
            if value > 0:
                hint = escape(f"{row_name}, {column_name}: {number(value)} {block.unit}", 120)
                shade = math.ceil(min(value / most, 1) * _SHADES) or 1
                marks.append(
                    f'<rect class="heat h{shade}" x="{left / width:.2%}" '
                    f'y="{top / height:.2%}" width="{1 / width:.2%}" height="{1 / height:.2%}">'
                    f"<title>{hint}</title></rect>"
                )
    keys = [("", block.unit), (_swatch("empty"), "0")]
    if most >= _SHADES:
        keys.append((_swatch("heat h1"), f"up to {number(most // _SHADES)}"))
    keys.append((_swatch(f"heat h{_SHADES}"), number(most)))
    y_ticks = [(1 - position, name) for position, name in named_ticks(rows, 10)]
    return _chart(block, named_ticks(columns, 8), y_ticks, marks, _legend(keys))


def _counts(values: list[float]) -> LinearScale:
    return LinearScale([0, *values], whole=all(value.is_integer() for value in values))


def _thinned(series: Series) -> list[Point]:
    """At most MAX_POINTS, keeping the lowest and the highest of each stretch."""
    points: list[Point] = [
        (float(x), None if y is None or math.isnan(y) else float(y))
        for x, y in zip(series.x, series.y, strict=True)
    ]
    if len(points) <= MAX_POINTS:
        return points
    stride = math.ceil(2 * len(points) / MAX_POINTS)
    kept: list[Point] = []
    for start in range(0, len(points), stride):
        by_height = [(y, x) for x, y in points[start : start + stride] if y is not None]
        if by_height:
            kept += sorted({(x, y) for y, x in (min(by_height), max(by_height))})
        else:
            # The whole stretch is a gap, which one of its points keeps open.
            kept.append(points[start])
    return kept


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
    block: Bars | Lines | HeatMap, x_ticks: list[Tick], y_ticks: list[Tick], marks: list[str], legend: str
) -> str:
    """The section around a chart's marks: its legend, its grid and its axes."""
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
<div class="plot{slant}"><svg class="area" role="img" aria-label="{escape(block.title)}">
<defs><pattern id="hatch" width="6" height="6" patternUnits="userSpaceOnUse" patternTransform="rotate(45)">
<rect class="hatch" width="4" height="6"/></pattern></defs>{"".join(axes)}{"".join(marks)}</svg></div>
<div class="axis x">{escape(block.x_label, 100)}</div></figure>"""
    return section(block.title, body, block.note, half=half)
