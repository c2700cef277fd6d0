"""Deciding which elements of two arrays are compared with each other."""
