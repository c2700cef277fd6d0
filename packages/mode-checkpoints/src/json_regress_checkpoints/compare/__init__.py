"""Comparing two recordings: their metadata, which checkpoints pair, and then the values."""
