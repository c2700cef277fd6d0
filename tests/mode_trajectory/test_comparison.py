import collections
import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

import json_regress
from json_regress.plugin import Source
from json_regress_trajectory.plugin import json_regress_store, json_regress_view
from json_regress_trajectory.rules import TrajectoryRules
from tests.conftest import ROOT
from tests.mode_trajectory.support import (
    RULES,
    compare,
    compare_files,
    episode,
    found,
    refusal,
    tensor,
    write,
)

CARTPOLE = [Path(__file__).with_name("data") / f"traj_{name}.json" for name in ("reference", "gravity")]


def camera(shift=0.0, pixel=0):
    return episode(
        "a", 2, lambda step: {"pixels": tensor(pixel, label="uint8"), "joints": [tensor(step * (1 + shift))]}
    )


def test_changed_gravity_is_located():
    report = compare_files(*CARTPOLE, absolute=1e-6, relative=1e-6)

    first = report["first_difference"]
    assert report["findings_total"] == 123
    assert first["location"] == {
        "path": "/0/next_observation",
        "row": 0,
        "episode_id": "ep0",
        "step": 0,
        "field": "next_observation",
    }
    assert (first["code"], first["details"]["samples"][0]["coordinate"]) == ("numeric_mismatch", [3])
    assert [d["episode_id"] for d in report["statistics"]["first_divergences"]] == ["ep0", "ep1", "ep2"]


def test_bounds_change_no_count():
    report = compare_files(*CARTPOLE, absolute=1e-6, relative=1e-6, max_findings=0, max_samples=0)

    statistics = report["statistics"]
    assert (report["findings_total"], report["first_difference"]["details"]["mismatched"]) == (123, 1)
    assert (statistics["diverged_episodes"], statistics["first_divergences"]) == (3, [])
    assert statistics["first_divergences_truncated"]


def test_scalars_show_both_values():
    expected, actual = episode("a", 1), [episode("b", 1)[0] | {"reward": 1.5, "truncated": True}]

    report = compare(expected, actual, absolute=0.25)

    shown = [
        (f["code"], f["details"]["expected"]["value"], f["details"]["actual"]["value"])
        for f in report["findings"]
    ]
    assert shown == [
        ("value_mismatch", "a", "b"),
        ("outside_tolerance", 1, 1.5),
        ("value_mismatch", False, True),
    ]
    assert report["statistics"]["max_absolute_error"] == 0.5


def test_aligning_by_episode_keeps_a_short_episode_from_shifting_the_rest():
    expected, actual = episode("a", 3) + episode("b", 2), episode("a", 2) + episode("b", 2) + episode("c", 1)
    actual[3]["reward"] = 2

    report = compare(expected, actual, align="episode")

    assert found(report) == [
        ("value_mismatch", "/1/terminated"),
        ("missing", "/2"),
        ("value_mismatch", "/4/reward"),
        ("unexpected", "/4"),
    ]
    assert [f["location"].get("actual_row") for f in report["findings"]] == [1, None, 3, 4]
    assert report["findings"][1]["details"] == {
        "expected": {"present": True, "value": expected[2]},
        "actual": {"present": False},
    }
    divergences = [
        (d["episode_id"], d["step"], d["field"]) for d in report["statistics"]["first_divergences"]
    ]
    assert divergences == [("a", 1, "terminated"), ("b", 1, "reward"), ("c", 0, "")]
    assert compare(expected, actual, align="row")["findings_total"] > 10
    assert compare(expected, actual)["findings"] == report["findings"]


def test_by_default_an_episode_that_ends_early_does_not_make_the_later_ones_diverge():
    def run(*lengths):
        return [step for number, length in enumerate(lengths) for step in episode(f"ep{number}", length)]

    statistics = compare(run(4, 3, 3, 3), run(3, 3, 3, 3))["statistics"]

    assert [(d["episode_id"], d["step"]) for d in statistics["first_divergences"]] == [("ep0", 2)]
    # Paired by episode, these rows would not match as they do by position.
    only_actions = ["episode_id", "step", "*observation", "terminated"]
    assert compare(run(2, 1), run(1, 2), ignore=only_actions)["status"] == "match"


@pytest.mark.parametrize(
    ("members", "wanted"),
    [
        ({"scale": 0.5}, []),
        ({"scale": 99}, [("value_mismatch", "/1/action/scale")]),
        ({}, [("missing", "/1/action/scale")]),
        ({"scale": 0.5, "zero": [1]}, [("unexpected", "/1/action/zero")]),
    ],
)
def test_the_members_beside_a_tensors_data_are_compared(members, wanted):
    expected, actual = episode("a", 2), episode("a", 2)
    expected[1]["action"] |= {"scale": 0.5}
    actual[1]["action"] |= members

    assert found(compare(expected, actual, absolute=1000)) == wanted
    assert found(compare(expected, actual, ignore=["action/*"])) == []


@pytest.mark.parametrize(
    ("expected", "actual", "rules", "status"),
    [
        ("90071992547409.93", "90071992547409.94", {}, "mismatch"),
        ("90071992547409.93", "90071992547409.94", {"absolute": 0.001}, "mismatch"),
        ("90071992547409.93", "90071992547409.94", {"absolute": 0.02}, "match"),
        ("9007199254740993", "9007199254740992", {}, "mismatch"),
        ("0.1", "0.10000000000000001", {}, "match"),
    ],
)
def test_rewards_that_round_to_one_double(tmp_path, expected, actual, rules, status):
    for name, reward in (("e.json", expected), ("a.json", actual)):
        (tmp_path / name).write_text(json.dumps(episode("a", 1)).replace("1.0", reward))

    report = json_regress.compare_files(tmp_path / "e.json", tmp_path / "a.json", mode="trajectory", **rules)

    assert report.status == status
    assert status == "match" or (expected in report.summary() and actual in report.summary())


@pytest.mark.parametrize("label", ["torch.int64", "long", "nanoseconds"])
def test_large_integers_stay_exact_under_any_label(label):
    expected, actual = episode("a", 1), episode("a", 1)
    expected[0]["action"] = tensor(1700000000000000001, label=label)
    actual[0]["action"] = tensor(1700000000000000100, label=label)

    assert found(compare(expected, actual, relative=1e-6)) == [("numeric_mismatch", "/0/action")]


def test_calibration_refuses_a_limit_that_would_pass_zeros(cli, tmp_path):
    write(tmp_path / "e.json", episode("a", 2))
    write(tmp_path / "a.json", episode("a", 2, lambda step: tensor(2 * step)))

    run = cli("calibrate", "e.json", "a.json", "--rule", "mode=trajectory", "--out", "rules.json")

    assert (run.code, "next_observation" in run.out) == (2, True)
    assert not (tmp_path / "rules.json").exists()


def test_named_tuples_pair_by_field():
    def observing(*fields):
        state = collections.namedtuple("State", fields)(np.zeros(1), np.ones(1))
        return episode("a", 1, lambda _: state)

    assert compare(observing("x", "y"), observing("x", "y"))["status"] == "match"
    assert compare(observing("x", "y"), observing("y", "x"))["status"] == "mismatch"


def test_whole_numbers_stay_exact_until_an_override_names_them():
    assert compare(camera(), camera(0.1), absolute=5)["status"] == "match"
    assert compare(camera(), camera(pixel=1), absolute=5)["findings_total"] == 4
    assert (
        compare(camera(), camera(pixel=1), overrides=[{"match": "*/pixels", "absolute": 1}])["status"]
        == "match"
    )


def test_overrides_and_ignore_go_by_field_path():
    overrides = [{"match": "next_observation/*", "relative_l2": 0.1}]

    assert found(compare(camera(), camera(0.1), overrides=overrides)) == [
        ("numeric_mismatch", "/1/observation/joints/0")
    ]
    report = compare(camera(), camera(0.1), ignore=["*observation/joints"])
    assert (report["status"], report["statistics"]["ignored_fields"]) == ("match", 2)
    assert "every field" in refusal(compare(camera(), camera(), ignore=["*"]), "invalid_rules")[1]
    assert "rename" in refusal(compare([], [], rename={}), "invalid_rules")[1]


def test_a_shown_row_is_redacted_and_bounded():
    def shown(steps, **rules):
        return compare(steps, [], **rules)["first_difference"]["details"]["expected"]

    value = shown(camera(pixel=77), ignore=["*/pixels", "reward"])["value"]
    assert (value["observation"], value["reward"]) == (
        {"joints": [tensor(0)], "pixels": "<ignored>"},
        "<ignored>",
    )
    large = shown(episode("a", 1, lambda _: tensor(*[0] * 5000, label="uint8")))
    assert (large["truncated"], len(large["preview"])) == (True, 1024)


def test_large_observations_over_many_steps():
    def steps(wrong_step):
        return episode("a", 30, lambda step: tensor(*[step] * 9999, step + (step == wrong_step)))

    assert [path for _, path in found(compare(steps(None), steps(29)))] == [
        "/28/next_observation",
        "/29/observation",
    ]


def test_arrays_in_memory_are_tensors_and_can_be_stored(tmp_path):
    arrays = episode("a", 2, lambda step: {"x": (np.array([step], np.float32),), "seen": np.bool_(step)})
    step_type = dataclasses.make_dataclass("Step", arrays[0])
    written = episode(
        "a", 2, lambda step: {"x": [tensor(step)], "seen": tensor(bool(step), label="bool") | {"shape": []}}
    )

    stored = json_regress_store(Source.from_value("actual", [step_type(**step) for step in arrays]))

    assert compare(arrays, written)["status"] == "match"
    assert json.loads(b"".join(stored.chunks)) == written
    assert "complex" in refusal(compare([arrays[0] | {"action": np.array([1j])}], []), "invalid_input")[1]
    with_nan = json_regress_store(Source.from_value("actual", [arrays[0] | {"action": np.array([np.nan])}]))
    assert b'"data":[NaN]' in b"".join(with_nan.chunks)


def test_the_examples_and_their_summary(cli, tmp_path):
    folder = ROOT / "examples/files/trajectory"

    assert cli("compare", "expected.json", "match.json", "rules.json", cwd=folder).code == 0
    run = cli(
        "compare",
        "expected.json",
        "regression.json",
        "rules.json",
        "--html",
        tmp_path / "page.html",
        cwd=folder,
    )
    assert run.out.splitlines()[:3] == [
        "MISMATCH  trajectory  5 differences in 1 of 2 episodes",
        "  first at episode seed-0, step 1, reward (row 1)",
        "    expected -0.85  actual -0.86  error 0.01",
    ]
    assert "Reward by step: seed-1" in (tmp_path / "page.html").read_text()


def test_processes_and_replay_give_the_same_bytes(cli, tmp_path):
    paths = (
        write(tmp_path / "e.jsonl", episode("a", 3) + episode("b", 2)),
        write(tmp_path / "a.json", episode("a", 2) + episode("b", 2)),
    )
    arguments = ["compare", *paths, "--rule", "mode=trajectory"]

    first = cli(*arguments, "--format", "json", "--repro", "failure.json")

    assert cli(*arguments, "--format", "json", "--jobs", "2").out == first.out
    assert cli("replay", "failure.json", "--format", "json").out == first.out
    assert "--rule align=episode" not in cli(*arguments).out
    assert "--rule align=episode" in cli(*arguments, "--rule", "align=row").out


def test_in_a_folder_only_trajectories_are_read_as_such(tmp_path):
    for side, length in (("e", 1), ("a", 2)):
        (tmp_path / side).mkdir()
        write(tmp_path / side / "run.json", episode("a", length, finished=False))
        write(tmp_path / side / "settings.json", {"length": length})

    report = compare_files(tmp_path / "e", tmp_path / "a")

    assert [finding["code"] for finding in report["findings"]] == ["unexpected", "value_mismatch"]


@pytest.mark.parametrize("ignore", [(), ("reward",)])
def test_the_page_charts_error_and_reward_by_step(ignore):
    expected, actual = episode("same", 1) + camera(), episode("same", 1) + camera(0.5)
    sources = Source.from_value("expected", expected), Source.from_value("actual", actual)
    rules = {"absolute": 0.75, "ignore": ignore}

    blocks = json_regress_view(
        *sources, TrajectoryRules(**RULES, **rules), compare(expected, actual, **rules)
    )

    charts = {block.title: block for _, panel in blocks[1].panels for block in panel}
    errors = charts["Error by step: a"]
    assert {series.name: list(series.y) for series in errors.series} == {
        "next_observation/joints/0": [0.5, 1],
        "observation/joints/0": [0, 0.5],
        "absolute 0.75": [0.75, 0.75],
    }
    assert errors.marker[0] == 1
    assert ("Reward by step: a" in charts) == (not ignore)


def test_calibration_sets_a_limit_for_each_field(cli, tmp_path):
    (tmp_path / "base.json").write_text(json.dumps(RULES))
    paths = [
        write(tmp_path / f"{index}.json", camera(shift)) for index, shift in enumerate([0, 0.125, 0, 0.25])
    ]

    run = cli("calibrate", *paths, "--rules", "base.json", "--out", "new.json")

    assert json.loads((tmp_path / "new.json").read_text())["overrides"] == [
        {"match": "next_observation/joints/0", "absolute": 1},
        {"match": "observation/joints/0", "absolute": 0.5},
        {"match": "reward", "absolute": 0},
    ]
    assert "2 pairs; 0 would raise a false alarm" in run.out


@pytest.mark.parametrize(("fields", "status"), [(100, "match"), (2000, "error")])
def test_one_long_key_above_many_fields_is_refused(fields, status):
    zero = {"shape": [], "dtype": "int64", "data": [0]}
    step = {"episode_id": "e", "step": 0, "reward": 0, "terminated": True, "truncated": False, "action": zero}
    steps = [step | {"observation": {"k" * 20_000: [zero] * fields}, "next_observation": zero}]
    report = json_regress.compare(steps, steps, mode="trajectory")
    assert report.status == status and ("20,000,000 characters" in report.summary()) == (status == "error")


@pytest.mark.parametrize(("limit", "status"), [(0.31, "mismatch"), (0.32, "match")])
def test_an_override_of_row_relative_l2_judges_each_row(limit, status):
    def rows(last):
        return episode("a", 2, lambda _: tensor(500, 500, 1, last) | {"shape": [2, 2]})

    report = compare(rows(1), rows(2), overrides=[{"match": "*observation", "row_relative_l2": limit}])

    assert report["status"] == status  # The rows' errors are 0 and sqrt(1 / 5).


def test_absolute_does_not_reach_a_learning_rate_with_no_axes():
    expected, actual = ([episode("a", 1)[0] | {"action": {"lr": np.float32(lr)}}] for lr in (1e-5, 5e-5))

    assert found(compare(expected, actual, absolute=1e-3)) == [("numeric_mismatch", "/0/action/lr")]
