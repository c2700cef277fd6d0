"""The hook specifications, and the one manager that loads and calls plugins."""
