"""In a JSON tensor, a trajectory and a recording, NaN and infinity are as in a binary tensor."""

import json
from math import inf, nan

import numpy as np
import pytest

from json_regress import compare, compare_files
from json_regress_checkpoints.format.manifest import REQUIRED_METADATA


def tensor(data, dtype="float32"):
    return {"shape": [len(data)], "dtype": dtype, "data": data}


def trajectory(data, reward=0.0):
    """The second step spells its observation otherwise than the first spells the same state."""
    step = {"episode_id": "a", "action": tensor([0.0]), "terminated": False, "truncated": False}
    state, respelled = tensor(data), dict(reversed(tensor(data).items()))
    return [
        {**step, "step": 0, "observation": tensor([0.0]), "reward": reward, "next_observation": state},
        {**step, "step": 1, "observation": respelled, "reward": 0.0, "next_observation": state},
    ]


def recording(data):
    checkpoint = {"id": "a", "episode_id": "e", "step": 0, "layer": "fc", "tensor": tensor(data)}
    return {"schema_version": 1, "metadata": METADATA, "checkpoints": [checkpoint]}


METADATA = dict.fromkeys(REQUIRED_METADATA, "0" * 64)
FORMS = {
    "tensor": ("tensor", tensor),
    "long tensor": ("tensor", lambda data: tensor(data * 20_000)),
    "state": ("trajectory", trajectory),
    "reward": ("trajectory", lambda data: trajectory([1.0], data[0])),
    "recording": ("checkpoints", recording),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("expected", "actual", "statuses"),
    [
        (nan, nan, ["mismatch", "match"]),
        (-inf, -inf, ["match", "match"]),
        (inf, -inf, ["mismatch", "mismatch"]),
        (1.0, nan, ["mismatch", "mismatch"]),
    ],
)
def test_they_follow_equal_nan(tmp_path, form, expected, actual, statuses):
    mode, build = FORMS[form]
    (tmp_path / "a.json").write_text(json.dumps(build([expected, 2.0])))
    (tmp_path / "b.json").write_text(json.dumps(build([actual, 2.0])))
    for equal_nan, status in zip((False, True), statuses, strict=True):
        rules = {"mode": mode, "absolute": 1e30, "equal_nan": equal_nan}
        for other in (tmp_path / "b.json", build([actual, 2.0])):
            report = compare(tmp_path / "a.json", other, **rules)
            assert report.status == status, report.summary()
            json.loads(report.to_json(), parse_constant=pytest.fail)
            assert report.summary()


def test_a_json_tensor_matches_its_array():
    array = np.array([nan, inf, -inf], np.float32)
    assert compare(tensor([nan, inf, -inf]), array, mode="tensor", equal_nan=True)


@pytest.mark.parametrize(
    ("mode", "value", "cause"),
    [
        ("tensor", tensor([nan], "int64"), "floating dtype"),
        ("tensor", tensor([nan, "1.5"]), "without quotes"),
        ("tensor", tensor(["NaN"]), "without quotes"),
        ("tensor", tensor([1], nan), "must be a string"),
        ("trajectory", [{**trajectory([1.0])[0], "episode_id": nan}], "must be a string"),
        ("trajectory", [{**trajectory([1.0])[0], "step": nan}], "whole number"),
    ],
)
def test_they_are_refused_where_no_float_belongs(mode, value, cause):
    assert cause in compare(value, value, mode=mode).summary()


def test_a_step_that_one_side_lacks_shows_them(tmp_path):
    for name, rows in (("a.jsonl", trajectory([nan])), ("b.jsonl", trajectory([nan])[:1])):
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
    report = compare_files(tmp_path / "a.jsonl", tmp_path / "b.jsonl", mode="trajectory", equal_nan=True)
    (finding,) = report.to_dict()["findings"]
    assert '"data":[NaN]' in finding["details"]["expected"]["text"]


def test_an_override_that_selects_no_field_is_named():
    overrides = [{"match": name, "absolute": 1} for name in ("obs", "observation", "rew*")]
    report = compare(trajectory([1.0]), trajectory([1.0]), mode="trajectory", overrides=overrides)
    assert report.to_dict()["statistics"]["unused_rules"] == [{"rule": "overrides", "entry": "obs"}]
