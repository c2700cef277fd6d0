"""One self-contained HTML page from data-only blocks."""

from json_regress.page.document import Served, render_page
from json_regress.page.tokens import viewer_data

__all__ = ["Served", "render_page", "viewer_data"]
