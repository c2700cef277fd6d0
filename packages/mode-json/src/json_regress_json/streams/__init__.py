"""Comparing two files of JSON Lines a part at a time, on every core.

`in_order.py` is for records that face each other, and `paired.py` for those under `"match": "key"` or
`"unordered"`. Both hand their pairs to the walk in `compare/`, and give the report that it would give for
two arrays. `blocks.py` reads a file in sequence, and `records.py` in any order.
`joining.py` pairs records by key as they are read.

A failure raised here need not name its line, since `locating_faults` then checks the files in full.
"""
