"""The frame of a page: its head, its content security policy and its bound on size."""

import base64
import hashlib
import itertools
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

from json_regress import __version__
from json_regress.blocks import (
    MAX_BLOCKS,
    MAX_ROWS,
    Bars,
    Block,
    Facts,
    HeatMap,
    Lines,
    Panels,
    Table,
    Text,
    Tokens,
)
from json_regress.page import charts, tables, tokens
from json_regress.page.markup import escape, section

MAX_PAGE_BYTES = 8 << 20
_MAX_PANELS_BYTES = 3 << 20
_PANELS_SHOWN_TOGETHER = 4
_TONES = {"match": "good", "pass": "good", "mismatch": "bad", "fail": "bad"}
_SIGNS = {"good": "✓", "bad": "✗", "doubt": "!"}


class Served(NamedTuple):
    """What a page gains when a local server sends it. It is our own text, and is not escaped."""

    markup: str
    """It goes before the blocks."""
    style: str
    script: str
    """It follows the page's own, and may fetch from that server."""


def render_page(status: str, title: str, blocks: Sequence[Block], served: Served | None = None) -> str:
    """One HTML page that loads nothing from elsewhere. The same blocks give the same text.

    Args:
        status: A word such as `match`, `fail` or `review`, which gives the page its colour. It may be empty.
        title: What was compared or checked.
        blocks: The sections, in order. Any that do not fit in the page are counted instead.
        served: For a page that a server sends.

    For example: `render_page("pass", "train.jsonl", [Facts([("rows", "1,200")])])`.
    """
    # The frame, the style and the script need less than 64 KiB.
    main = _sections(blocks, MAX_PAGE_BYTES - (64 << 10))
    style, script = _joined("page.css", "viewer.css"), _joined("page.js", "charts.js", "viewer.js")
    if served:
        main, style, script = served.markup + main, style + served.style, script + served.script
    # Only this style and this script may run, so even text that escaped its markup could do nothing.
    policy = (
        f"default-src 'none'; img-src data:; style-src '{_digest(style)}'; script-src '{_digest(script)}'"
    )
    if served:
        policy += "; connect-src 'self'"
    tone = _TONES.get(status.lower(), "doubt")
    badge = f'<span class="status {tone}">{_SIGNS[tone]} {escape(status.upper())}</span>' if status else ""
    heading = f"{escape(status.upper())}: {escape(title)}" if status else escape(title)
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{heading}</title>
<style>{style}</style>
</head>
<body>
<header>{badge}
<h1>{escape(title)}</h1></header>
{charts.DEFINITIONS}
<main>
{main}</main>
<footer>json-regress {__version__}</footer>
<script>{script}</script>
</body>
</html>
"""


def _joined(*names: str) -> str:
    return "".join((resources.files(__package__) / name).read_text("utf-8") for name in names)


def _digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _sections(blocks: Sequence[Block], room: int) -> str:
    """The markup of the blocks that fit in `room` bytes, and a count of the others."""
    parts = []
    for block in blocks[:MAX_BLOCKS]:
        part = _render(block, room)
        if (size := len(part.encode())) <= room:
            parts.append(part)
            room -= size
    if left_out := len(blocks) - len(parts):
        note = f"{left_out:,} more sections are left out, to keep this page small: see --report."
        parts.append(section("", "", note))
    return "".join(parts)


def _panels(block: Panels, room: int) -> str:
    """A few panels stand one below another. More get a list to pick from."""
    # Half of the room is left for the sections that follow.
    room //= 2
    wanted = min(room, _MAX_PANELS_BYTES)
    names: list[str] = []
    parts: list[str] = []
    size = 0
    for name, blocks in itertools.islice(block.panels, MAX_ROWS):
        part = f'<div class="panel">{_sections(blocks, room)}</div>'
        option = f"<option>{escape(name, 200)}</option>"
        size += len(part.encode()) + len(option.encode())
        if parts and size > wanted:
            break
        names.append(option)
        parts.append(part)
    note = ""
    if len(parts) < block.total:
        note = f"This page has {len(parts):,} of {block.total:,}. {block.how_to_see_others}".strip()
    if len(parts) <= _PANELS_SHOWN_TOGETHER:
        return section(block.title if note else "", "".join(parts), note)
    picker = (
        f'<div class="tools"><label>Show <select class="picker">{"".join(names)}'
        f"<option>all {len(parts):,} together</option></select></label>"
        f"<span>one of {len(parts):,}</span></div>"
    )
    return section(block.title, picker + "".join(parts), note)


def _render(block: Block, room: int) -> str:
    match block:
        case Panels():
            return _panels(block, room)
        case Facts():
            return tables.facts(block)
        case Text():
            return tables.text(block)
        case Table():
            return tables.table(block)
        case Bars():
            return charts.bars(block)
        case Lines():
            return charts.lines(block)
        case HeatMap():
            return charts.heat_map(block)
        case Tokens():
            return tokens.viewer(block)
    raise TypeError(f"a page cannot show a {type(block).__name__}")
