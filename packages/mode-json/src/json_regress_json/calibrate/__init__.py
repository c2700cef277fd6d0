"""Proposing rules from reruns that are known to be good.

`evidence.py` gathers what varies, `covering.py` finds a rule for each variation, `merging.py` joins like
rules, and `run.py` is the way in.
"""
