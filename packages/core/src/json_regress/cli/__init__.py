"""The `json-regress` command."""
