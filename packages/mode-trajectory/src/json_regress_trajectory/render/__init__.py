"""The summary and the page of a comparison."""
