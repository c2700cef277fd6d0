"""Proposing rules from reruns that are known to be good."""
