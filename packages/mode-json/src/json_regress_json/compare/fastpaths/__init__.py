"""Shortcuts of the walk. Each saves time on one kind of input, and none changes a finding."""
