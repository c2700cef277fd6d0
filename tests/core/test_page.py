"""What a plugin can count on when it hands blocks to a page."""

import math
import re

from hypothesis import given
from hypothesis import strategies as st

from json_regress.blocks import Bars, HeatMap, Lines, Row, Sample, Series, Table, Text, Token, Tokens
from json_regress.page import render_page

EXTREMES = [0, 1, -1, 5e-324, 1e-300, 1.7e308, -1.7e308, 2**63, 1 + 1e-15, math.inf, -math.inf, math.nan]


def test_a_page_is_bounded_whatever_it_is_given():
    long = "<\U0001f600\0" * 400
    tokens = [
        Token(index, 2**63 - 1, f"{index}{long}", "target", long, str(index)) for index in range(60_000)
    ]
    table = Table("t", ["a", "b"], [Row([long, long])] * 5000)
    page = render_page(
        "fail", long, [Tokens("v", [Sample(long, 10**9, tokens)]), *[table] * 12, *[Text([""])] * 70]
    )
    assert len(page.encode()) <= 8 << 20
    assert 'id="viewer"' in page
    assert "of 5,000" in page
    assert "more sections are left out" in page


def test_a_mark_takes_an_escape_whole():
    row = Row([r'"first line\nsecond line"', r'"first line\r\nsecond line"'])
    assert r"<ins>\r</ins>" in render_page("mismatch", "", [Table("", ["a", "b"], [row], sides=(0, 1))])


def test_thinning_a_long_series_keeps_its_peak():
    heights = [1.0] * 200_000
    heights[123_457] = 100.0
    page = render_page("match", "", [Lines("", [Series("s", range(len(heights)), heights)])])
    (path,) = re.findall(r'preserveAspectRatio="none"><path [^>]* d="([^"]*)"', page)
    points = re.findall(r"([\d.]+) ([\d.]+)", path)
    assert len(points) <= 1000
    assert min(points, key=lambda point: point[1]) == ("0.6173", "0.0000")


@given(values=st.lists(st.sampled_from(EXTREMES) | st.floats(), max_size=4), log=st.booleans())
def test_any_numbers_are_drawn_inside_the_chart(values, log):
    names = [str(value) for value in values]
    blocks = [
        Lines("", [Series("s", range(len(values)), values)], log=log, marker=(0, "m")),
        Bars("", names, values, log=log, limit=(0, "l")),
        HeatMap("", [values], ["r"], names),
    ]
    positions = re.findall(r' (?:c?x|c?y|width|height)\d?="([^"]*)%"', render_page("match", "", blocks))
    assert positions
    assert all(0 <= float(position) <= 100 for position in positions)
