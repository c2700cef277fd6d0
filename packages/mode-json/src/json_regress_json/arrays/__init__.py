"""Deciding which elements of two arrays are compared with each other. `pairing.py` is the way in."""
