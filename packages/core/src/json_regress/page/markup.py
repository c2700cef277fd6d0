"""The pieces of markup that every block uses. All text from outside passes through `escape`."""

import html

from json_regress.blocks import MAX_TEXT
from json_regress.terminal import visible


def clip(text: str, limit: int = MAX_TEXT) -> str:
    """At most `limit` characters of `text`, with control and invisible characters spelt out."""
    return visible(text if len(text) <= limit else text[: limit - 1] + "…")


def escape(text: str, limit: int = MAX_TEXT) -> str:
    """Bounded, visible and inert, in an element, in an attribute, and in a CI log that prints the page."""
    return inert(html.escape(clip(text, limit)))


def inert(markup: str) -> str:
    """Escaped text, without what a CI log would take for a command."""
    return markup.replace("##", "#&#35;").replace("::", ":&#58;")


def escape_counting(text: str) -> str:
    """As `escape`, for running text, where there is room to say how much is cut off."""
    if len(text) <= 2 * MAX_TEXT:
        return escape(text, 2 * MAX_TEXT)
    return f"{escape(text)} <i>({len(text) - MAX_TEXT + 1:,} more characters)</i>"


def sentences(*parts: str) -> str:
    return " ".join(filter(None, parts))


def section(title: str, body: str, note: str = "", half: bool = False) -> str:
    """Two sections that are `half` stand side by side where there is room."""
    heading = f"<h2>{escape(title)}</h2>" if title else ""
    aside = f'<p class="note">{escape(note)}</p>' if note else ""
    opening = '<section class="half">' if half else "<section>"
    return f"{opening}{heading}{aside}{body}</section>\n"


def number(value: float, digits: int = 4) -> str:
    """A short label for an axis or a hint: `12,000`, `0.3333`, `1e+12`."""
    if abs(value) < 1e9 and value == int(value):
        return f"{value:,.0f}"
    return f"{value:.{digits}g}"
