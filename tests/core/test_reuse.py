"""A call in Python reuses the plan of an earlier one only where resolving anew would give the same."""

import pickle

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from json_regress import compare
from json_regress.config import reuse
from json_regress.plugin import Claim, register_mode, unregister_mode
from tests.core.test_registering import mode

ARRAY = np.array([1.0, 2.0])
VALUES = [
    {"a": 1.0},
    {"a": 1.25},
    {"a": ARRAY},
    {"a": ARRAY, "b": {1, 2}},
    {"shape": [2], "dtype": "float64", "data": [1.0, 2.0]},
    {"shape": [2], "dtype": "float64", "data": [1.0, 2.0], "note": "x"},
    {"metadata": {}, "checkpoints": [{"id": "a", "tensor": ARRAY}]},
    {"metadata": {}, "checkpoints": []},
    [1.0, 2.0],
    [ARRAY],
    ARRAY,
    ARRAY + 0.25,
    ARRAY.astype(str),
    np.float32(1),
    1.0,
]
RULES = [
    {},
    {"absolute": 1},
    {"absolute": 1.0},
    {"absolute": True},
    {"absolute": np.float32(1)},
    {"absolute": float("nan")},
    {"absolute": None},
    {"relative_l2": 1},
    {"ignore_paths": ["/a"]},
    {"mode": "json"},
    {"mode": "tensor"},
]
CALLS = st.tuples(st.sampled_from(VALUES), st.sampled_from([None, *RULES]), st.sampled_from(RULES))


@settings(max_examples=60)
@given(CALLS, st.lists(st.sampled_from(VALUES), min_size=2, max_size=4))
def test_earlier_calls_change_no_report(call, others):
    value, rules, overrides = call
    pairs = [(value, value), *((value, other) for other in others), *((other, other) for other in others)]

    reused = [compare(*pair, rules, **overrides).to_json() for pair in pairs]

    for pair, report in zip(pairs, reused, strict=True):
        reuse._kept.clear()
        assert compare(*pair, rules, **overrides).to_json() == report


def test_rules_that_were_changed_in_place_are_read_again():
    rules = {"ignore_paths": ["/a"]}
    first = compare({"a": 1}, {"a": 2}, rules)
    rules["ignore_paths"][0] = "/b"

    assert not compare({"a": 1}, {"a": 2}, rules)
    assert first.to_dict()["rules"]["ignore_paths"] == ["/a"]


def test_changing_a_report_changes_no_later_call():
    compare({"a": 1}, {"a": 2}, ignore_paths=["/a"])["rules"]["ignore_paths"].clear()

    assert compare({"a": 1}, {"a": 2}, ignore_paths=["/a"]).to_dict()["rules"]["ignore_paths"] == ["/a"]


def test_a_report_that_is_read_later_tells_of_the_values_as_they_were():
    actual = ARRAY + 0.25
    report = compare(ARRAY, actual, absolute=1)
    actual += 5

    assert pickle.loads(pickle.dumps(report)).to_dict()["statistics"]["max_absolute_error"] == 0.25


def test_files_of_rules_are_read_on_every_call(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for absolute, verdict in ((1, True), (0, False)):
        (tmp_path / "pyproject.toml").write_text(f"[tool.json-regress]\nabsolute = {absolute}\n")
        (tmp_path / "rules.json").write_text(f'{{"schema_version": 1, "absolute": {absolute}}}')

        assert bool(compare([1.0], [1.5], project_file=True)) == verdict
        assert bool(compare([1.0], [1.5], "rules.json")) == verdict
        assert not compare([1.0], [1.5])


def test_a_new_mode_is_asked_about_every_value():
    assert compare({"a": 1}, {"a": 1}).mode == "json"
    register_mode("marked", mode(claim=lambda source: Claim.CONTENT if "mark" in source.value else None))
    try:
        modes = [compare(value, value).mode for value in ({"mark": 1}, {"a": 1}, {"mark": 1})]
    finally:
        unregister_mode("marked")

    assert modes == ["marked", "json", "marked"]
    assert compare({"mark": 1}, {"mark": 1}).mode == "json"
