"""The bulk ways of finding NaN and infinity must agree with a scan of one token at a time."""

import re

from hypothesis import given
from hypothesis import strategies as st

from json_regress.jsontext import nonfinite

TOKENS = [
    "NaN",
    "Infinity",
    "-Infinity",
    ",",
    " ",
    ":",
    "1",
    '"N"',
    '"a NaN"',
    '"\\"NaN"',
    '"\\\\"',
    '"\x01"',
]


@given(st.lists(st.sampled_from(TOKENS), max_size=12))
def test_only_words_that_are_values_get_stand_ins(tokens):
    pieces = [token + " " for token in tokens]
    wanted = []
    for at, token in enumerate(tokens):
        is_value = token in TOKENS[:3] and not re.match(r"\s*:", "".join(pieces[at + 1 :]))
        wanted.append(f'"{nonfinite.stand_in_for(float(token))}" ' if is_value else pieces[at])
    assert nonfinite.with_stand_ins("".join(pieces).encode()) == "".join(wanted).encode()
