"""A report of tables as a summary and as a page."""
