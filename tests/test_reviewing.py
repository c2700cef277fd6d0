"""What the summary and the report tell a reviewer. The pages are tried in tests/integration."""

import json
import math
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from json_regress import compare, compare_files, textdiff
from json_regress.blocks import Bars, HeatMap, Lines, Panels, Series, Text
from json_regress.page import render_page
from tests import reviewing
from tests.core.support import write


def test_every_pattern_gets_a_share_while_the_report_keeps_its_order(tmp_path):
    report = compare_files(*(tmp_path / name for name in reviewing.crowded(tmp_path)))
    assert {finding["location"]["path"].split("/")[1] for finding in report["findings"]} == {"items"}
    summary = report.summary()
    assert '/users/0/name  expected "user 0 old"' in summary
    assert "/version  missing 3" in summary
    assert "113 of the 115 x value_mismatch at $.users[*].name" in summary
    assert "and 611 more: --all" in summary


def test_all_prints_what_the_report_has_and_says_how_to_get_the_rest(cli, tmp_path):
    arguments = ["compare", *reviewing.crowded(tmp_path), "--all"]
    assert "and 495 more: --rule max_findings=616 lists them all" in cli(*arguments).out
    whole = cli(*arguments, "--rule", "max_findings=616").out
    assert len(re.findall("^  /", whole, re.MULTILINE)) == 616
    assert not re.search(r"\d more", whole)


@pytest.mark.parametrize(
    ("job", "rare", "late"),
    [
        (reviewing.tensors, "tensor zhead: missing from actual", "tensor layer.99 "),
        (
            reviewing.episodes,
            "run-11, step 150, action: 1 of 1 value not equal, with a NaN",
            "step 199, reward",
        ),
        (reviewing.checkpoints, "a NaN or an infinity differs in h.9", "step 15, layer h.7"),
        (reviewing.table, "column text", "row 8 "),
        (reviewing.directories, '"gone.txt"', "/n  expected 9"),
    ],
)
def test_a_rare_cause_is_named_and_all_lists_more_in_every_mode(cli, tmp_path, job, rare, late):
    arguments = ["compare", *job(tmp_path)]
    summary = cli(*arguments).out
    assert rare in summary
    assert late not in summary
    assert late in cli(*arguments, "--all").out


def test_a_long_text_shows_where_it_differs_and_its_record_shows_its_key(cli, tmp_path):
    summary = cli("compare", *reviewing.texts(tmp_path)).out
    assert re.search(r'/0/prose \(id="q7", .* word1200 .* changed .* from character 9,691', summary)
    assert "      - line 400 of the script\n      + line 400 in the script\n" in summary


def test_an_array_in_a_keyed_record_shows_the_key_too():
    sides = ([{"id": 7, "vector": np.full(3, value)}] for value in (1.0, 2.0))
    report = compare(*sides, relative_l2=0.01, arrays=[{"path": "", "match": "key", "keys": ["id"]}])
    assert report["first_difference"]["details"]["key"] == "id=7"
    assert "/0/vector (id=7)" in report.summary()


def test_neither_a_key_nor_a_part_of_a_text_shows_what_the_rules_hide():
    expected = [{"id": "SECRET", "text": "a"}, {"id": 2, "text": "x" * 5000 + "a"}]
    actual = [{"id": 2, "text": "x" * 5000 + "SECRET"}, {"id": "SECRET", "text": "b"}]
    arrays = [{"path": "", "match": "key", "keys": ["id"]}]
    report = compare(expected, actual, arrays=arrays, ignore_paths=["/0/text", "$[*].id"])
    assert report.status == "mismatch"
    assert "SECRET" not in report.to_json() + report.summary()


@pytest.mark.parametrize(("suffix", "count"), [(".json", 300), (".jsonl", 300), (".jsonl", 30_000)])
def test_shuffled_records_get_a_key_suggested_and_no_matchers(tmp_path, suffix, count):
    paths = [tmp_path / name for name in reviewing.shuffled(tmp_path, suffix, count)]
    summary = compare_files(*paths).summary()
    assert "matchers" not in summary
    arrays = json.loads(re.search('"arrays": (.*)', summary)[1])
    assert arrays == [{"path": "$", "match": "key", "keys": ["id"]}]
    assert compare_files(*paths, arrays=arrays)["findings_total"] == 1


def test_matchers_are_not_suggested_for_every_member_and_new_ids_are_no_key():
    expected = [{"id": f"old {n}", "text": f"a{n}"} for n in range(9)]
    assert "matchers" not in compare(expected, [{"id": f"new {n}", "text": "b"} for n in range(9)]).summary()
    summary = compare(expected, [record | {"id": record["id"] + "!"} for record in expected]).summary()
    assert "matchers" in summary
    assert "arrays" not in summary


@pytest.mark.parametrize("rule", ["absolute", "relative", "relative_l2"])
def test_the_tolerance_that_a_page_shows_passes(cli, tmp_path, rule):
    np.save(tmp_path / "e.npy", np.ones(4))
    np.save(tmp_path / "a.npy", np.ones(4) + 0.12341)
    cli("compare", "e.npy", "a.npy", "--rule", "relative_l2=1e-9", "--html", "page.html")
    shown = re.search(f"Passes at {rule}</dt><dd>([^<]*)", (tmp_path / "page.html").read_text())[1]
    assert compare_files(tmp_path / "e.npy", tmp_path / "a.npy", **{rule: float(shown)})


@pytest.mark.parametrize("more", [[], ["--rule", "absolute=1e-9"]])
def test_a_match_under_a_norm_is_not_drawn_as_failing(cli, tmp_path, more):
    np.save(tmp_path / "e.npy", np.ones(50))
    np.save(tmp_path / "a.npy", np.ones(50) + 1e-6)
    assert cli("compare", "e.npy", "a.npy", "--rule", "relative_l2=1e-3", *more, "--html", "p.html").code == 0
    page = (tmp_path / "p.html").read_text()
    assert 'class="bar"' in page
    assert not re.search('class="(heat|failing)', page)


def test_a_bundle_with_examples_replays(cli, tmp_path):
    write(tmp_path, {"rules.json": {"schema_version": 1, "mode": "json", "ignore_paths": ["/users/0"]}})
    cli("compare", *reviewing.crowded(tmp_path), "rules.json", "--repro", "failure.json")
    replay = cli("replay", "failure.json")
    assert replay.code == 1
    assert "/users/1/name" in replay.out


def test_a_large_heat_map_is_merged_and_not_cropped():
    cells = np.zeros((100, 200))
    cells[99, 199] = 7
    names = list(map(str, range(200)))
    page = render_page("mismatch", "", [HeatMap("", cells.tolist(), names[:100], names)])
    assert 'class="heat h5" x="98.0000%" y="98.0000%"' in page
    assert "the largest of 2 by 4 values" in page


def test_nan_is_drawn_above_the_axis_in_every_chart():
    heights = [0.0] * 50_000
    heights[31_234] = math.nan
    lines = render_page("mismatch", "", [Lines("", [Series("s", range(len(heights)), heights)], log=True)])
    assert '<text class="broken" x="62.47%"' in lines
    assert "Of 50,000 points" in lines
    for block in Bars("", ["a"], [math.nan]), HeatMap("", [[math.nan]], ["r"], ["c"]):
        assert re.search('class="failing"[^>]* height="100.0+%"', render_page("mismatch", "", [block]))


def test_panels_are_built_only_as_far_as_they_fit_and_the_rest_is_counted():
    panels = ((str(number), [Text(["x" * 500] * 1000)]) for number in range(10**6))
    page = render_page("match", "", [Panels("Each", panels, 10**6, "Ask for fewer.")])
    assert "This page has 6 of 1,000,000. Ask for fewer." in page


@given(st.text("ab \n", max_size=30), st.text("ab \n", max_size=30), st.sampled_from([0, 150, 5000]))
def test_the_differing_part_holds_every_difference(expected, actual, padding):
    expected, actual = ("x" * padding + text + "y" * padding for text in (expected, actual))
    part = textdiff.differing_part(expected, actual)
    before, after = expected[: part.start], expected[len(expected) - part.after :]
    assert (before + part.expected + after, before + part.actual + after) == (expected, actual)
    assert any(line[0] in "-+" for line in textdiff.diff_lines(part)) == (expected != actual)
