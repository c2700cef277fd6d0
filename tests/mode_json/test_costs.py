"""Inputs that would cost far more than their size get a verdict, or a refusal, at an ordinary cost."""

import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from json_regress import compare
from json_regress.plugin import Source
from json_regress_json.compare import context
from json_regress_json.plugin import json_regress_calibrate
from json_regress_json.rules import JsonRules
from tests.mode_json.conftest import found, message

LONG_KEY = "k" * 20_000
SENTENCE = "The quick brown fox jumps over the lazy dog and keeps on running home!"


def peak_mib(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


def matching(pattern):
    return {"matchers": [{"path": "$..text", "type": "string", "pattern": pattern}]}


@pytest.mark.parametrize("wrap", [list, lambda numbers: {f"n{n}": [n, x] for n, x in enumerate(numbers)}])
def test_a_long_key_above_many_differences_is_not_copied_for_each(run, wrap):
    sides = ({LONG_KEY: wrap(range(start, start + 5000))} for start in (0, 1))
    report, peak = peak_mib(lambda: run(*sides, max_findings=3))
    assert (report["findings_total"], len(report["findings"])) == (5000, 3)
    assert peak < 20


def test_nor_is_it_in_a_fingerprint(run):
    sides = ([{LONG_KEY: [n + shift for n in range(5000)]}, 1, 2] for shift in (0, 0.1))
    rules = {"arrays": [{"path": "", "match": "aligned"}], "tolerances": [{"path": "$..*", "absolute": 0.5}]}
    report, peak = peak_mib(lambda: run(*sides, **rules))
    assert report["status"] == "match" and peak < 20


def test_nor_is_it_in_calibration():
    sides = [
        Source.from_value("expected", {LONG_KEY: [n + shift for n in range(5000)]}) for shift in (0, 0.1)
    ]
    rules = JsonRules(schema_version=1, mode="json")
    calibration, peak = peak_mib(lambda: json_regress_calibrate([tuple(sides)], rules, 2))
    assert len(calibration.rules["tolerances"]) == 1 and peak < 20


@pytest.mark.parametrize(
    ("field", "rule"),
    [("ignore_paths", str), ("matchers", lambda path: {"path": path, "type": "number"})],
    ids=["ignored", "matched"],
)
def test_many_patterns_cost_no_more_for_each_than_a_few(run, field, rule):
    sides = [{f"k{n}": {"v": v, "w": v * (n == 7)} for n in range(1000)} for v in (1, 2)]
    report, peak = peak_mib(lambda: run(*sides, **{field: [rule(f"$..k{n}.v") for n in range(1000)]}))
    assert found(report) == [("/k7/w", "value_mismatch")] and peak < 40


def test_so_do_many_globs_that_start_with_a_star(run):
    sides = [{f"k{n}": {"v": v, "w": v * (n == 7)} for n in range(1000)} for v in (1, 2)]
    report, peak = peak_mib(lambda: run(*sides, ignore=[f"*k{n}.v" for n in range(1000)]))
    assert found(report) == [("/k7/w", "value_mismatch")] and peak < 40


@pytest.mark.parametrize("pattern", [r"(\w+ ?)+", r"(.|\w|[a-z ])+\?", r"(.*)(.*)(.*)(.*)(.*)(.*)\1\2\?"])
@pytest.mark.parametrize("arrays", [[], [{"path": "", "match": "unordered"}]], ids=["by index", "unordered"])
def test_a_pattern_that_backtracks_without_end_is_stopped_in_any_thread(run, monkeypatch, pattern, arrays):
    monkeypatch.setattr(context, "PATTERN_SECONDS", 0.1)
    sides = [{"text": "a", "n": 1}] * 2, [{"text": SENTENCE, "n": 1}] * 3
    with ThreadPoolExecutor(1) as pool:
        report = pool.submit(run, *sides, arrays=arrays, **matching(pattern)).result()
    assert report["status"] == "mismatch" or "takes too long" in message(report)


def test_many_slow_values_share_one_allowance(run, monkeypatch):
    monkeypatch.setattr(context, "PATTERN_SECONDS", 0.1)
    records = json.dumps([{"text": "a" * 20 + "!"}] * 5000)
    assert "takes too long" in message(run(records, records, **matching("(a|aa)+")))


@pytest.mark.filterwarnings("ignore:Possible nested set")
@pytest.mark.parametrize(
    ("pattern", "accepted", "refused"),
    [
        ("/users/x{e}", "/users/x{e}", "/users/y"),
        ("[[:alpha:]]", "a]", "z"),
        ("[:a]{2}b{,1}", ":ab", "{2}"),
        (r"\N{DIGIT ONE}\{(?:a)", "1{a", "1a"),
    ],
)
def test_a_pattern_means_what_it_does_to_re(run, pattern, accepted, refused):
    assert found(run({"text": ""}, {"text": accepted}, **matching(pattern))) == []
    assert found(run({"text": ""}, {"text": refused}, **matching(pattern))) == [("/text", "matcher_mismatch")]


@pytest.mark.parametrize("pattern", ["((a{300}){300}){30}", "a{4000000000}", "(?=(b|a{999,}?){999}+)"])
def test_a_pattern_whose_repeats_would_fill_the_memory_is_refused_with_the_rules(pattern):
    report = compare("a", "a", matchers=[{"path": "", "type": "string", "pattern": pattern}])
    assert report["first_difference"]["code"] == "invalid_rules"
    assert "100,000 parts" in report.summary()
    assert compare("", "a" * 900, matchers=[{"path": "", "type": "string", "pattern": "(a{30}){30,9999999}"}])
