"""JSON rules and tensor rules on one value."""

import datetime
import json
import subprocess
import sys
from collections import namedtuple

import numpy as np
import pytest
import safetensors.numpy

from json_regress import compare, compare_files

ONE = np.ones(3, "float32")
RULES = {
    "ignore_paths": ["$..token"],
    "arrays": [{"path": "/hits", "match": "key", "keys": ["id"]}],
    "matchers": [{"path": "/run", "type": "string"}, {"path": "/noise", "type": "array"}],
    "tolerances": [{"path": "/loss", "absolute": 0.1}],
    "allow_extra": [""],
    "relative_l2": 1e-3,
    "equal_nan": True,
    "overrides": [{"match": "hits.*.box", "absolute": 1}],
    "ignore": ["cache.*"],
}


def found(report):
    return [(finding["code"], finding["location"]["path"]) for finding in report["findings"]]


def output(shift=0.0, order=(1, 2), token="sk-first", **changes):
    hits = [
        {"id": np.int64(n), "vector": ONE * n + shift, "box": np.arange(2), "token": token} for n in order
    ]
    nans = np.array([np.nan, 1.0])
    value = {"hits": hits, "run": token[-1], "noise": nans * shift, "loss": 0.5 + shift, "nans": nans}
    return value | {"day": datetime.date(2026, 1, 2), "cache": {token[-1]: token}, **changes}


def test_both_kinds_of_rule_apply_in_one_call():
    report = compare(output(), output(1e-4, (2, 1), "sk-second", extra=ONE), **RULES)
    assert (report.status, report.mode) == ("match", "values")

    report = compare(output(), output(0.01, (2, 1), nans=ONE[:2]), **RULES)
    assert found(report) == [
        ("numeric_mismatch", "/hits/0/vector"),
        ("numeric_mismatch", "/hits/1/vector"),
        ("dtype_mismatch", "/nans"),
    ]
    assert report["first_difference"]["location"]["actual_path"] == "/hits/1/vector"
    assert report["first_difference"]["details"]["mismatched"] == 3
    assert "relative_l2 0.0099 is over the limit" in report.summary()


def test_the_fixture_stores_the_whole_value_but_no_secret(baselines, tmp_path):
    path = baselines.write(output(), **RULES)

    assert b"sk-" not in path.read_bytes()
    assert safetensors.numpy.load_file(path)["hits.1.vector"].dtype == "float32"
    assert baselines.check(output(1e-4, (2, 1), "sk-second"), **RULES)
    assert compare_files(path, path, **RULES)
    report = baselines.check(output(day=datetime.date(2027, 1, 1)), repro=tmp_path / "repro", **RULES)
    assert found(report) == [("value_mismatch", "/day")]
    (bundle,) = (tmp_path / "repro").iterdir()
    command = [sys.executable, "-m", "json_regress", "replay", bundle, "--format", "json"]
    assert json.loads(subprocess.run(command, capture_output=True).stdout)["findings"] == report["findings"]


@pytest.mark.parametrize("rules", [{}, {"absolute": 0.5}])
def test_unordered_records_are_told_apart_by_their_arrays(rules):
    rules = {"arrays": [{"path": "", "match": "unordered"}], **rules}
    records = [{"v": ONE * n} for n in range(30)]
    assert compare(records, records[::-1], **rules)
    changed = [{"v": ONE.astype("float16") * 0}, *records[1:]]
    assert found(compare(records, changed, **rules)) == [("missing", "/0"), ("unexpected", "/0")]


def test_unordered_finds_a_full_pairing_under_a_tensor_tolerance():
    unordered = [{"path": "", "match": "unordered"}]
    assert compare([ONE * 10.4, ONE * 10], [ONE * 10.4, ONE * 10.8], arrays=unordered, absolute=0.5)


def test_aligned_records_give_one_finding_for_an_insertion():
    records = [{"v": ONE * n} for n in range(5)]
    report = compare(records, [{"v": -ONE}, *records], arrays=[{"path": "", "match": "aligned"}])
    assert found(report) == [("unexpected", "/0")]
    assert report["first_difference"]["details"]["actual"]["value"] == {"v": [-1, -1, -1]}


@pytest.mark.parametrize(
    "rules",
    [
        {"tolerances": [{"path": "$.v[*]", "absolute": 1}]},
        {"ignore_paths": ["/v/1", "/v/2"]},
        {"arrays": [{"path": "/v", "match": "unordered"}]},
        {"matchers": [{"path": "$.v[*]", "type": "number"}]},
    ],
)
def test_json_rules_select_the_elements_of_an_array_whose_dtype_still_counts(rules, baselines):
    expected, actual = {"v": np.array([1, 2, 3])}, {"v": np.array([1, 3, 2])}
    baselines.write(expected, **rules)
    for check in (lambda value, **rules: compare(expected, value, **rules), baselines.check):
        assert check(actual, **rules)
        assert found(check({"v": expected["v"].astype("int8")}, **rules)) == [("dtype_mismatch", "/v")]


@pytest.mark.parametrize("wider", [{"absolute": 0.1}, {"relative_l2": 0.1}])
@pytest.mark.parametrize(
    ("path", "expected", "actual", "place"),
    [
        ("$.v[*]", np.array([1.0, 2.0]), np.array([1.05, 2.0]), "/v/0"),
        ("/v/0/1", np.array([[1.0, 2.0]]), np.array([[1.0, 2.05]]), "/v/0/1"),
        ("/v", np.array(1.0), np.array(1.05), "/v"),
        ("$.v[*]", [1.0, 2.0], np.array([1.05, 2.0]), "/v/0"),
    ],
)
def test_a_tolerance_for_elements_holds_beside_a_wider_one(path, expected, actual, place, wider, baselines):
    baselines.write({"v": expected})
    for check in (lambda value, **rules: compare({"v": expected}, value, **rules), baselines.check):
        report = check({"v": actual}, tolerances=[{"path": path, "absolute": 0.01}], **wider)
        assert found(report) == [("outside_tolerance", place)]
        assert check({"v": actual}, tolerances=[{"path": path, "absolute": 0.06}], **wider)


@pytest.mark.parametrize(
    ("expected", "actual"),
    [(1, 1.05), ([1, 2], [1.05, 2.0]), (np.int64(1), 1.05), (np.array([1.0, np.nan]), [1.05, np.nan])],
)
def test_an_override_holds_for_every_number_that_it_names(expected, actual):
    def check(limit):
        overrides = [{"match": "v", "absolute": limit}]
        rules = {"mode": "values", "absolute": 0.1, "overrides": overrides}
        return compare({"v": expected}, {"v": actual}, rules)

    assert [code for code, _ in found(check(0.01))] == ["outside_tolerance"]
    assert check(0.06)


def test_a_stored_number_keeps_its_dtype_against_one_in_memory(baselines):
    stored = baselines.write({"v": np.float32(0.5)})
    assert compare(stored, {"v": np.float32(0.5)})
    assert compare(stored, {"v": 0.5})
    assert compare(stored, {"v": np.float64(0.5)}, allow_dtype_change=True)
    for other in (np.float64(0.5), np.array(0.5)):
        assert found(compare(stored, {"v": other})) == [("dtype_mismatch", "/v")]
        assert found(compare({"v": other}, stored)) == [("dtype_mismatch", "/v")]


@pytest.mark.parametrize(
    "wrap", [lambda rate: [rate], lambda rate: [[rate] * 40], lambda rate: np.array([1, rate])]
)
def test_absolute_does_not_reach_a_list_of_small_settings(wrap):
    expected, actual = {"lr": wrap(1e-5), "loss": [1.0]}, {"lr": wrap(1.1e-5), "loss": [1.0001]}
    rules = {"absolute": 1e-3, "ignore_paths": ["/lr/0/0"] if isinstance(wrap(0), list) else ["/lr/0"]}
    assert '"absolute" does not reach lr' in compare(expected, actual, rules).summary()
    assert compare(expected, actual, rules, relative=0.2)
    assert compare(expected, actual, rules, tolerances=[{"path": "$.lr..*", "absolute": 1e-3}])


def test_an_override_still_passes_an_array_with_an_ignored_element():
    rules = {"ignore_paths": ["/v/0"], "overrides": [{"match": "v", "relative_l2": 0.1}]}
    assert compare({"v": ONE}, {"v": ONE * 1.01}, **rules)


def test_without_tensor_rules_each_element_that_differs_is_a_finding():
    report = compare({"v": ONE}, {"v": ONE * np.float32([1, 2, 1])}, ignore_paths=["/at"])
    assert (report.mode, found(report)) == ("json", [("value_mismatch", "/v/1")])


def test_rename_moves_a_leaf_to_the_place_that_expected_has():
    expected, actual = {"out": [ONE], "at": 1}, {"output_0": ONE, "at": 2}
    assert compare(expected, actual, ignore_paths=["/at"], rename={"output_0": "out.0"})
    assert not compare(
        expected, actual | {"output_0": -ONE}, ignore_paths=["/at"], rename={"output_0": "out.0"}
    )


def test_a_misspelt_rule_is_named():
    assert "the nearest is 'absolute'" in compare(ONE, ONE, absolut=1).summary()


def test_a_secret_in_a_named_tuple_is_neither_stored_nor_shown(baselines):
    reply = namedtuple("Reply", "status body")
    path = baselines.write(reply(200, {"token": "sk-1"}), ignore_paths=["$..token"])
    report = compare([reply(200, {"token": "sk-1"})], [], ignore_paths=["$..token"])
    assert "sk-" not in path.read_text() + report.to_json()


def test_a_flat_file_pairs_with_a_nested_value_by_name(tmp_path):
    np.savez(tmp_path / "flat.npz", **{"a.0": ONE})
    assert compare(tmp_path / "flat.npz", {"a": [ONE]})
    assert compare(tmp_path / "flat.npz", {"a.0": ONE})


def test_a_baseline_that_holds_an_array_as_a_list_is_compared_by_value(baselines):
    path = baselines.write({"w": [1.0, 1.0, 1.0], "id": "a"})
    before = path.read_bytes()

    assert baselines.check({"w": ONE, "id": "a"}, update=True)
    assert baselines.check({"w": ONE + 1e-6, "id": "a"}, absolute=1e-5)
    assert found(baselines.check({"w": ONE * np.float32([1, 2, 1]), "id": "a"})) == [
        ("value_mismatch", "/w/1")
    ]
    assert path.read_bytes() == before
    assert baselines.write({"w": ONE * 2, "id": "a"}).suffix == ".safetensors"


def test_a_path_given_to_the_fixture_stands_for_its_file(baselines, tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text('{"n": 1, "token": "sk-1"}\n')
    path = baselines.write(rows, ignore_paths=["$..token"])

    assert (path.name, "sk-" in path.read_text()) == ("test_value.jsonl", False)
    rows.write_text('{"n": 2, "token": "sk-2"}\n')
    assert found(baselines.check(rows, ignore_paths=["$..token"])) == [("value_mismatch", "/0/n")]
    assert "one file" in baselines.check(tmp_path, update=True).summary()
    assert "No such file" in baselines.check(tmp_path / "none.json", update=True).summary()


def test_dtypes_count_without_the_tensor_mode(baselines, monkeypatch):
    monkeypatch.setattr("json_regress_json.values.kernel._KERNELS.names", list)
    assert baselines.write({"w": ONE}, mode="json").suffix == ".json"
    assert found(baselines.check({"w": ONE.astype("int8")}, mode="json")) == [("dtype_mismatch", "/w")]
    assert found(compare({"w": ONE}, {"w": ONE[None]}, mode="json")) == [("shape_mismatch", "/w")]


def test_a_tensor_added_to_a_baseline_is_not_passed_over(baselines):
    path = baselines.write({"w": ONE})
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    safetensors.numpy.save_file({"w": ONE, "added": ONE}, path, metadata)
    assert "'added' is no part of the value" in baselines.check({"w": ONE}).summary()


@pytest.mark.parametrize(
    ("expected", "close", "far"),
    [
        ([1.0, 2.0], [1.005, 2.0], [1.05, 2.0]),
        ({"a": [{"b": 1.0}]}, {"a": [{"b": 1.005}]}, {"a": [{"b": 1.05}]}),
        (np.array([[1.0]]), np.array([[1.005]]), np.array([[1.05]])),
        ({"a": np.array([1.0])}, {"a": np.array([1.005])}, {"a": np.array([1.05])}),
        ([1.0], np.array([1.005]), np.array([1.05])),
    ],
)
@pytest.mark.parametrize("path", ["/v", "$..v", "$.*"])
def test_a_tolerance_for_a_container_caps_the_top_level_one(path, expected, close, far):
    def check(actual, limit=0.01, **rules):
        return compare(
            {"v": expected}, {"v": actual}, tolerances=[{"path": path, "absolute": limit}], **rules
        )

    assert check(close, absolute=0.1)
    report = check(far, absolute=0.1)
    assert [code for code, _ in found(report)] == ["outside_tolerance"]
    assert "selects a container" in report.summary()
    assert not check(far, relative=0.1)
    assert not check(far, mode="values", relative_l2=0.1)
    assert not check(far, mode="values", overrides=[{"match": "v*", "absolute": 0.1}])
    # It lets nothing more pass.
    assert check(far, 1.0, absolute=0.1)
    assert not check(far, 1.0, absolute=0.01)
    assert not check(close)


def test_a_tolerance_for_a_container_leaves_other_places_and_entries_alone():
    entries = [{"path": "/v", "absolute": 0.01}, {"path": "/v/0", "absolute": 0.5}]
    assert compare({"v": [1.0], "w": [1.0]}, {"v": [1.4], "w": [1.05]}, absolute=0.1, tolerances=entries)


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        ([[1.0]], [[1.05]]),
        ([1, 2.0], [1, 2.05]),
        ([None, "a", [[2.0]]], [None, "a", [[2.05]]]),
        ([np.array([1.0])], [np.array([1.05])]),
        ([[1.0, np.nan]], np.array([[1.05, np.nan]])),
        (np.array([[1.0, np.nan]]), [[1.05, np.nan]]),
        (np.array([1, 2]), [1.05, 2.0]),
    ],
)
def test_an_override_holds_in_any_list_and_beside_other_arrays(expected, actual):
    def check(*overrides):
        rules = {"mode": "values", "absolute": 0.1, "overrides": overrides}
        return compare({"v": expected, "w": ONE}, {"v": actual, "w": ONE}, rules)

    tight, wide = {"match": "v", "absolute": 0.01}, {"match": "v", "absolute": 0.06}
    assert not check(tight)
    assert not check(tight, {"match": "*", "absolute": 0.1})
    report = check(wide, {"match": "*", "absolute": 0.01})
    assert report
    assert "unused_rules" not in report["statistics"]


def test_the_closer_rule_wins_in_a_nested_list():
    def check(*overrides, **rules):
        return compare(
            {"a": {"v": [[1.0]]}}, {"a": {"v": [[1.05]]}}, mode="values", overrides=overrides, **rules
        )

    wide = {"match": "a.v", "absolute": 0.1}
    assert check(wide)
    assert not check(wide, {"match": "a.v.*", "absolute": 0.01})
    assert not check(wide, tolerances=[{"path": "$..[0][0]", "absolute": 0.01}])


def test_an_entry_for_one_element_beats_an_override():
    rules = {"overrides": [{"match": "a.b", "absolute": 0.1}], "tolerances": [{"path": "$..[1]"}]}
    assert not compare({"a": {"b": [1.0, 2.0]}}, {"a": {"b": [1.0, 2.05]}}, mode="values", **rules)


@pytest.mark.parametrize(
    "rules",
    [
        {"tolerances": [{"path": "$.v[*]", "absolute": 0.1}]},
        {"ignore_paths": ["/v/0"]},
        {"arrays": [{"path": "/v", "match": "unordered"}]},
        {"arrays": [{"path": "/v", "match": "aligned"}]},
    ],
)
def test_nan_follows_equal_nan_where_a_json_rule_selects_elements(rules):
    expected, actual = ({"v": np.array([1.0, np.nan])} for _ in range(2))
    report = compare(expected, actual, **rules)
    assert {path for _, path in found(report)} == {"/v/1"}
    assert "NaN" in report.summary()
    assert compare(expected, actual, equal_nan=True, **rules)
    assert compare(expected, actual, ignore_paths=["/v/1"])
    assert not compare(expected, {"v": np.array([1.0, 2.0])}, equal_nan=True, **rules)
    assert not compare({"v": np.array([1.0, 2.0])}, actual, **rules)


@pytest.mark.parametrize("rules", [{"ignore_paths": ["/debug"]}, {"ignore": ["debug"]}])
@pytest.mark.parametrize("parts", [({"w": ONE}, None), (None, {"w": ONE})], ids=["vanish", "appear"])
def test_arrays_may_come_and_go_in_an_ignored_part_of_a_baseline(baselines, rules, parts):
    baselines.write({"n": 1, "debug": parts[0]}, **rules)
    assert baselines.check({"n": 1, "debug": parts[1]}, **rules)
    assert baselines.check({"n": 2, "debug": parts[1]}, **rules).status == "mismatch"
    baselines.write({"n": 1, "debug": parts[1]}, **rules)
    baselines.write({"n": 2, "debug": parts[1]}, **rules)
