"""The frame of a page: its head, its content security policy and its bound on size."""

import base64
import hashlib
from collections.abc import Sequence
from importlib import resources

from json_regress import __version__
from json_regress.blocks import MAX_BLOCKS, Bars, Block, Facts, HeatMap, Lines, Table, Text, Tokens
from json_regress.page import charts, tables, tokens
from json_regress.page.markup import escape, section

MAX_PAGE_BYTES = 8 << 20
_TONES = {"match": "good", "pass": "good", "mismatch": "bad", "fail": "bad"}
_SIGNS = {"good": "✓", "bad": "✗", "doubt": "!"}


def render_page(status: str, title: str, blocks: Sequence[Block]) -> str:
    """One HTML page that loads nothing from elsewhere. The same blocks give the same text.

    Args:
        status: A word such as `match`, `fail` or `review`, which gives the page its colour.
        title: What was compared or checked.
        blocks: The sections, in order. Any that do not fit in the page are counted instead.

    For example: `render_page("pass", "train.jsonl", [Facts([("rows", "1,200")])])`.
    """
    # The frame, the style and the script need less than 64 KiB.
    room = MAX_PAGE_BYTES - (64 << 10)
    parts = []
    for block in blocks[:MAX_BLOCKS]:
        part = _render(block)
        if (size := len(part.encode())) <= room:
            parts.append(part)
            room -= size
    if left_out := len(blocks) - len(parts):
        parts.append(section("", "", f"{left_out:,} more sections are left out, to keep this page small."))
    style, script = _joined("page.css", "viewer.css"), _joined("page.js", "viewer.js")
    # Only this style and this script may run, so even text that escaped its markup could do nothing.
    policy = (
        f"default-src 'none'; img-src data:; style-src '{_digest(style)}'; script-src '{_digest(script)}'"
    )
    tone = _TONES.get(status.lower(), "doubt")
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{escape(status.upper())}: {escape(title)}</title>
<style>{style}</style>
</head>
<body>
<header><span class="status {tone}">{_SIGNS[tone]} {escape(status.upper())}</span>
<h1>{escape(title)}</h1></header>
<main>
{"".join(parts)}</main>
<footer>json-regress {__version__}</footer>
<script>{script}</script>
</body>
</html>
"""


def _joined(*names: str) -> str:
    return "".join((resources.files(__package__) / name).read_text("utf-8") for name in names)


def _digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _render(block: Block) -> str:
    match block:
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
