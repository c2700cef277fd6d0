"""Pairing columns, then rows, and comparing the cells. `run` puts the steps together."""
