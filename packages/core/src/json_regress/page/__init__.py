"""One self-contained HTML page from data-only blocks."""

from json_regress.page.document import render_page

__all__ = ["render_page"]
