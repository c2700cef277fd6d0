"""Auditing what a trainer really feeds its model."""
