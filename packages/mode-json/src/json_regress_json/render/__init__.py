"""From a report to words: the summary, its advice, and the page."""
