"""Reading many lines of JSON at once, a column at a time.

The lists are cut out of the text. What is left of a line is its *outline*. If all the lines have the same
one, it is judged once, like any row, and each column's lists are parsed together:

    lines      {"input_ids": [7, 8], "labels": [-100, 8]}    {"input_ids": [9], "labels": [9]}
    outlines   {"input_ids": [], "labels": []}               {"input_ids": [], "labels": []}
    columns    [[7, 8],[9]]    [[-100, 8],[9]]

If an outline has as many brackets as it has arrays, then none was in a string or in another column, and so
the lists that were cut are those arrays, in order. Like the fast path for one row, this only ever accepts.
"""

from typing import Any

import numpy as np

from json_regress_sft.data.json_rows import FAST_PATH_ERRORS, RowDecoder
from json_regress_sft.data.records import Column, RowsBuilder
from json_regress_sft.data.rows import ARRAYS, MASK
from json_regress_sft.runs import Ints

_MAX_BYTES = 1 << 19
"""A longer line would be copied out of the cache, and is quicker to parse as it is."""


def add_block(block: bytes, decoder: RowDecoder, builder: RowsBuilder) -> bool:
    """Add a row for each of these lines, or else add none and give False.

    The lines must differ only in their arrays, and have no other brackets.
    """
    if len(block) > _MAX_BYTES:
        return False
    outlines, lists = _cut_lists(block)
    # A record has its arrays in the order of the text.
    names = list(decoder.accept(outlines[0]) or ()) if len(set(outlines)) == 1 else []
    if not names or not set(names) <= set(ARRAYS) or len(names) != outlines[0].count(b"["):
        return False
    columns = {}
    for place, name in enumerate(names):
        texts = lists[place :: len(names)]
        ones = _ones(texts) if name == MASK else None
        try:
            columns[name] = ones or _parse(texts, decoder.parser)
        except FAST_PATH_ERRORS:
            return False
    builder.add_many(len(outlines), columns)
    return True


def _cut_lists(block: bytes) -> tuple[list[bytes], list[bytes]]:
    """The outline of each line, and the text between each `[` and the next `]`."""
    outside, lists = [], []
    end = 0
    while (start := block.find(b"[", end) + 1) and (closing := block.find(b"]", start)) > 0:
        outside.append(block[end:start])
        lists.append(block[start:closing])
        end = closing
    outside.append(block[end:])
    return b"".join(outside).splitlines(), lists


def _parse(lists: list[bytes], parser: Any) -> Column:
    """Parse the insides of lists of integers. Any other text raises one of `FAST_PATH_ERRORS`."""
    # A list that holds a list has lost a closing bracket, and so does not parse.
    text = b"[[%b]]" % b"],[".join(lists)
    if b"\n" in text:
        raise ValueError("a list runs on into the next line")
    parsed = parser.parse(text)
    values = np.frombuffer(parsed.as_buffer(of_type="i"), np.int64)
    return Column(_narrow(values), list(map(len, parsed)))


def _ones(lists: list[bytes]) -> Column | None:
    """The column without parsing it, if every value is 1, as in the mask of rows that are not padded."""
    comma = b", " if b" " in lists[0] else b","
    lengths = [len(text) // (1 + len(comma)) + 1 for text in lists]
    count = sum(lengths)
    if comma.join([*lists, b""]) != (b"1" + comma) * count:
        return None
    return Column(np.ones(count, np.int8), lengths)


def _narrow(values: Ints) -> Ints:
    """Ids and labels nearly always fit four bytes, which halves what each later pass reads."""
    fits = values.min(initial=0) >= -(1 << 31) and values.max(initial=0) < 1 << 31
    return values.astype(np.int32) if fits else values
