"""What a reviewer sees in CI: Markdown, JUnit, the summary of many files, and the help."""

from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from json_regress import compare, compare_files
from tests.core.support import HOSTILE, write

MARKUP = ["``````\n# x", "@octocat #1 [a](http://127.0.0.1/) | b |", "~~~", *HOSTILE]


@pytest.mark.parametrize("text", MARKUP, ids=range(len(MARKUP)))
def test_the_users_text_stays_inside_one_block_of_code(cli, tmp_path, text):
    write(tmp_path, {"``` @e.json": {text: text}, "a.json": {text: 1}})

    run = cli("compare", "``` @e.json", "a.json", "--format", "markdown")

    tokens = MarkdownIt("commonmark").enable("table").parse(run.out)
    assert [token.type for token in tokens] == ["heading_open", "inline", "heading_close", "fence"]
    assert (run.code, tokens[1].content) == (1, ":x: json-regress: MISMATCH")
    assert "1 difference" in tokens[3].content


def test_markdown_fits_a_comment_and_says_what_it_leaves_out(tmp_path):
    for side in (1, 2):
        write(tmp_path, {f"{side}/{n}.json": {f"{'長' * 900}{k}": side for k in range(9)} for n in range(12)})

    text = compare_files(tmp_path / "1", tmp_path / "2").to_markdown()

    assert 1000 < len(text.encode()) < 65_536
    assert compare(1, 1).to_markdown().startswith("### :white_check_mark: json-regress: MATCH\n")


def test_markdown_keeps_to_its_bound_with_its_heading_and_note(cli, tmp_path):
    write(tmp_path, {f"{side}.json": {f"{'k' * 50}{n}": side for n in range(1000)} for side in (1, 2)})

    run = cli("compare", "1.json", "2.json", "--all", "--rule", "max_findings=1000", "--format", "markdown")

    assert "This leaves out" in run.out
    assert 59_000 < len(run.out.encode()) <= 60_000


def test_a_usage_error_is_markdown_too(cli):
    run = cli("compare", "--format", "markdown", "only-one.json")
    assert (run.code, run.out.splitlines()[0]) == (2, "### :warning: json-regress: ERROR")


@pytest.fixture
def many_files(tmp_path):
    """The first file has more findings than a report lists, and the last is missing."""
    for side in (1, 2):
        files = {"a.json": [side] * 500, "same.json": 0} | {f"f{n:02}.json": {"n": side} for n in range(40)}
        write(tmp_path / str(side), files)
    write(tmp_path, {"1/z.json": 0, "1/bad.json": "{", "2/bad.json": "{"})


def test_junit_has_a_case_for_each_file(cli, tmp_path, many_files):
    cli("compare", "1", "2", "--junit", "junit.xml")

    suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
    cases = {case.get("name"): case for case in suite}
    assert [suite.get(count) for count in ("tests", "failures", "errors")] == ["44", "42", "1"]
    assert len(cases["same.json"]) == 0
    assert "/n  expected 1  actual 2" in cases["f39.json"].find("failure").text
    assert cases["z.json"].find("failure").get("type") == "missing_file"
    assert cases["bad.json"].find("error").get("type") == "invalid_json"


def test_one_file_does_not_use_up_the_summary_or_the_page(cli, tmp_path, many_files):
    run = cli("compare", "1", "2", "--html", "page.html")

    assert 'file "f00.json": 1 difference\n    /n  expected 1  actual 2' in run.out
    assert '32 more files, differing: "f08.json"' in run.out
    assert '1 more file, missing from ACTUAL: "z.json"' in run.out
    page = (tmp_path / "page.html").read_text()
    assert "<h2>f00.json: " in page
    assert "<td>z.json</td>" in page


@pytest.mark.parametrize("command", [[], ["compare"], ["replay"], ["calibrate"]])
def test_the_help_has_an_example_and_no_python_types(cli, command):
    text = cli(*command, "--help").out
    assert "Example" in text
    assert not set("{}<>") & set(text)


def test_a_missing_baseline_is_called_that(cli, pair):
    run = cli("compare", "first-run.json", "a.json")
    assert ("io_error" in run.out, "There is no baseline" in run.out) == (True, True)
    assert "baseline" not in cli("compare", "a.json", "gone.json").out


def test_only_a_close_name_is_suggested():
    assert "nearest" not in compare("a", "a", mode="json", equal_nan=True).summary()
    assert "the nearest is 'ignore_paths'" in compare("a", "a", mode="json", ignore_path=[]).summary()


def write_shuffled_records(tmp_path, files):
    records = [{"id": n, "a": f"a{n}", "b": f"b{n}"} for n in range(50)]
    for side, step in ((1, 1), (2, -1)):
        write(tmp_path, {f"{side}/{n}.json": records[::step] for n in range(files)})


def test_a_long_summary_of_one_file_gets_the_room_that_others_leave(cli, tmp_path):
    write_shuffled_records(tmp_path, files=2)

    assert cli("compare", "1", "2").out.count("to pair them by their key") == 2


def test_the_page_has_the_lines_that_the_summary_of_many_files_leaves_out(cli, tmp_path):
    write_shuffled_records(tmp_path, files=10)

    run = cli("compare", "1", "2", "--html", "page.html")

    assert run.out.count("more lines: --all or --html shows them") == 10
    assert (tmp_path / "page.html").read_text().count("to pair them by their key") == 10
