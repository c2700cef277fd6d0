"""Findings as people read them: the summary, the page and its charts."""
