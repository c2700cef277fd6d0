"""Findings, the report that holds them, and its text and JUnit forms."""
