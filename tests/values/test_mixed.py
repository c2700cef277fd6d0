"""Tolerances, numpy's numbers and NaN in values that mix arrays with anything else."""

import collections
import datetime
import json
from math import nan

import numpy as np
import pytest

from json_regress import compare, compare_files

DAY = datetime.date(2026, 1, 2)
UNORDERED = [{"path": "", "match": "unordered"}]


def codes(report):
    return [finding["code"] for finding in report.to_dict()["findings"]]


@pytest.mark.parametrize("beside", ["text", DAY, [DAY, np.ones(2)]], ids=["text", "date", "array"])
def test_the_dtype_of_a_numpy_number_counts_against_another(beside):
    def against(expected, actual, **rules):
        return codes(compare({"a": beside, "n": [expected]}, {"a": beside, "n": [actual]}, **rules))

    assert against(np.float32(1), np.int8(1)) == ["dtype_mismatch"]
    assert against(np.float32(1), np.float64(1), absolute=1) == ["dtype_mismatch"]
    assert against(np.float32(1), np.float64(1), allow_dtype_change=True) == []
    assert against(np.float32(1), np.float32(2)) == ["value_mismatch"]
    assert against(np.float64(1), 1.0) == against(np.float32("nan"), np.float32("nan")) == []


def test_numpy_numbers_of_several_dtypes_pair_in_any_order():
    numbers = [np.float32(1), np.int8(1), 2, np.float32(3)]
    assert compare(numbers, numbers[::-1], arrays=UNORDERED)
    assert compare(numbers, [np.float32(3.01), *numbers[:3]], arrays=UNORDERED, absolute=0.1)
    assert not compare(numbers, [np.float32(1), *numbers[2:], np.float32(1)], arrays=UNORDERED)


def test_named_tuples_of_two_kinds_in_one_list_keep_their_fields():
    point, size = collections.namedtuple("Point", "x y"), collections.namedtuple("Size", "w h")
    assert codes(compare([point(1, 2), size(1, 2)], [point(1, 2), point(1, 2)])) == ["dtype_mismatch"]


def run(noise, **changed):
    return {
        "day": DAY,
        "w": np.full(3, 1.0 + noise),
        "loss": 0.5 + noise,
        "ids": np.arange(2),
        "n": 3,
    } | changed


@pytest.mark.parametrize("mode", ["json", "values"])
def test_a_top_level_tolerance_reaches_arrays_and_plain_floats_but_no_integer(mode):
    assert compare(run(0), run(0.01), mode=mode, absolute=0.1)
    assert len(codes(compare(run(0), run(0.2), mode=mode, absolute=0.1))) == 2
    assert len(codes(compare(run(0), run(0, n=4, ids=np.ones(2, int)), mode=mode, absolute=5))) == 2


@pytest.mark.parametrize("name", ["loss", "w"])
def test_an_override_is_not_outdone_by_the_top_level_tolerance(name):
    rules = {"absolute": 0.1, "ignore_paths": ["/w/0"]}
    assert compare(run(0), run(0.01), **rules, overrides=[{"match": name, "absolute": 0.02}])
    assert not compare(run(0), run(0.01), **rules, overrides=[{"match": name, "absolute": 0.001}])


def test_a_plain_nan_equals_itself_and_one_in_an_array_follows_equal_nan(baselines):
    assert compare(run(0, loss=nan), run(0, loss=nan))
    assert codes(compare(run(nan), run(nan))) == ["numeric_mismatch"]
    baselines.write(run(nan), equal_nan=True, ignore_paths=["/n"])
    assert baselines.check(run(nan), equal_nan=True, ignore_paths=["/n"])
    assert not baselines.check(run(nan, loss=1.0), equal_nan=True, ignore_paths=["/n"])


def test_unordered_arrays_find_their_partners_in_a_file_that_holds_lists(tmp_path):
    (tmp_path / "old.json").write_text(json.dumps([{"w": [[n, 2.0]], "tag": "x"} for n in (1.0, 2.0, 3.0)]))
    value = [{"w": np.array([[n + 1e-6, 2]]), "tag": "x"} for n in (3, 1, 2)]
    assert compare(tmp_path / "old.json", value, arrays=UNORDERED, relative_l2=1e-4)
    assert not compare(tmp_path / "old.json", value, arrays=UNORDERED, relative_l2=1e-9)


def test_rules_that_select_nothing_are_named_in_a_mixed_value():
    rules = {
        "ignore_paths": ["/w/0", "/w/3"],
        "overrides": [{"match": "w"}, {"match": "v*"}],
        "rename": {"module.*": "*"},
    }
    unused = compare(run(0), run(0), **rules).to_dict()["statistics"]["unused_rules"]
    assert [each["entry"] for each in unused] == ["/w/3", "v*", "module.*"]


def test_the_members_beside_a_json_tensor_count_unless_the_mode_was_named(tmp_path):
    (tmp_path / "e.json").write_text('{"shape": [1], "dtype": "int8", "data": [3], "scale": 0.5}')
    np.save(tmp_path / "a.npy", np.array([3], np.int8))
    paths = tmp_path / "e.json", tmp_path / "a.npy"
    report = compare_files(*paths)
    assert codes(report) == codes(compare_files(*paths, report["rules"])) == ["missing_tensor"]
    assert compare_files(*paths, ignore=["scale"]) and compare_files(*paths, mode="tensor")


@pytest.mark.parametrize("part", [np.ma.array([1.0, 2.0], mask=[0, 1]), {True: np.ones(2)}])
def test_a_baseline_with_a_mask_or_a_key_that_is_no_text_can_be_redacted(baselines, part):
    path = baselines.write(run(0, part=part, token="hush"), ignore_paths=["/token"])
    assert b"hush" not in path.read_bytes()
    assert baselines.check(run(0, part=part, token="other"), ignore_paths=["/token"])
