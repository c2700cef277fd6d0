"""Keeping what the rules ignore out of reports (`shown.py`) and of stored files (`files.py`)."""
