"""A chart's values as data, from which `charts.js` reads out one place at a time."""

import html
import json
import math
from collections.abc import Sequence

from json_regress.page.markup import clip, inert


def readout(
    places: Sequence[str],
    positions: Sequence[float],
    rows: Sequence[tuple[str, Sequence[float | None]]],
    is_grid: bool = False,
    start: int = 0,
) -> str:
    """The element that holds the values and shows them.

    Args:
        places: The name of each place along the x axis.
        positions: Where each lies, from 0 to 1.
        rows: For each series, its name and its value at each place, or None where it has none.
        is_grid: Whether the rows are read one at a time, as in a heat map.
        start: The place at which the keyboard starts.
    """
    data = {
        "places": [clip(place, 200) for place in places],
        "positions": [round(position, 5) for position in positions],
        "rows": [[clip(name, 200), list(map(_for_json, values))] for name, values in rows],
        "isGrid": is_grid,
        "start": start,
    }
    text = inert(html.escape(json.dumps(data, separators=(",", ":"), ensure_ascii=False), quote=False))
    return (
        f'<p class="readout" aria-live="polite">Point, touch or use the arrow keys to read the values.</p>'
        f"<template>{text}</template>"
    )


def _for_json(value: float | None) -> float | str | None:
    if value is None or math.isfinite(value):
        return value
    if math.isnan(value):
        return "NaN"
    return "infinite" if value > 0 else "-infinite"
