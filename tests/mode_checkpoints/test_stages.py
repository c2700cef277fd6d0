"""Sources, structure and values: each is looked at only if the one before agrees."""

import copy
import json
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.mode_checkpoints.helpers import bundle, checkpoint, compare, error, found, layers, write

A = checkpoint("a")


def test_other_metadata_is_an_error_that_hides_later_stages():
    report = compare(bundle(A, **{"z/~": 1}), bundle(checkpoint("b"), backend="jax", extra=None))
    assert (report["status"], report["exit_code"]) == ("error", 2)
    assert {finding["code"] for finding in report["findings"]} == {"source_mismatch"}
    assert [(finding["location"], finding["details"]) for finding in report["findings"]] == [
        (
            {"path": "/metadata/backend"},
            {"expected": {"present": True, "value": "numpy"}, "actual": {"present": True, "value": "jax"}},
        ),
        (
            {"path": "/metadata/extra"},
            {"expected": {"present": False}, "actual": {"present": True, "value": None}},
        ),
        (
            {"path": "/metadata/z~1~0"},
            {"expected": {"present": True, "value": 1}, "actual": {"present": False}},
        ),
    ]
    assert report["statistics"] == {"expected_checkpoints": 1, "actual_checkpoints": 1}


@pytest.mark.parametrize(
    ("ours", "theirs", "status"),
    [
        (1, 1.0, "match"),
        (1e23, 10**23, "match"),
        ({"a": 1, "b": [2]}, {"b": [2.0], "a": 1}, "match"),
        (1, True, "error"),
        ({"a": [0]}, {"a": [False]}, "error"),
        (1, "1", "error"),
        ([1, 2], [2, 1], "error"),
        (2**60, 2**60 + 1, "error"),
        (1e23, int(1e23), "error"),
        (0.1, Decimal("0.1000000000000000000001"), "error"),
    ],
)
def test_metadata_compares_as_json(ours, theirs, status):
    assert compare(bundle(A, note=ours), bundle(A, note=theirs))["status"] == status


def test_a_large_metadata_value_is_cut_in_the_report():
    shown = compare(bundle(A, note="x" * 5000), bundle(A, note="y"))["first_difference"]["details"][
        "expected"
    ]
    assert shown == {"present": True, "truncated": True, "preview": '"' + "x" * 1023}


def test_only_the_listed_metadata_may_vary():
    other = bundle(A, backend="jax", generator="other")
    assert compare(bundle(A), other, variable_metadata=["backend", "generator"])["status"] == "match"
    report = compare(bundle(A), other, variable_metadata=["backend"])
    assert [finding["location"]["path"] for finding in report["findings"]] == ["/metadata/generator"]


@pytest.mark.parametrize("pair", [(bundle(A, seed=1), bundle(A)), (bundle(A), bundle(A, seed=1))])
def test_a_variable_key_must_be_on_both_sides(pair):
    code, message = error(compare(*pair, variable_metadata=["seed"]))
    assert code == "invalid_rules" and "'seed'" in message


@pytest.mark.parametrize(
    "rules", [{"variable_metadata": ["dtype", "dtype"]}, {"pointer": ""}, {"rename": {"a": "c", "b": "c"}}]
)
def test_bad_rules(rules):
    assert error(compare(bundle(A), bundle(A), **rules))[0] == "invalid_rules"


def test_a_variable_dtype_does_not_relax_the_tensors():
    half = bundle(checkpoint("a", dtype="float16"), dtype="float16")
    assert found(compare(bundle(A), half, variable_metadata=["dtype"])) == [("dtype_mismatch", "a")]
    assert compare(bundle(A), half, variable_metadata=["dtype"], allow_dtype_change=True)["status"] == "match"


@pytest.mark.parametrize(
    ("actual", "wanted"),
    [
        ("ac", [("missing_checkpoint", "b")]),
        ("xabc", [("unexpected_checkpoint", "x")]),
        ("axc", [("missing_checkpoint", "b"), ("unexpected_checkpoint", "x")]),
        ("acb", [("checkpoint_order_mismatch", "b"), ("checkpoint_order_mismatch", "c")]),
        ("", [("missing_checkpoint", layer) for layer in "abc"]),
    ],
)
def test_structure(actual, wanted):
    report = compare(layers(*"abc"), layers(*actual))
    assert (report["exit_code"], found(report)) == (1, wanted)
    assert report["statistics"] == {
        "expected_checkpoints": 3,
        "actual_checkpoints": len(actual),
        "ignored_checkpoints": 0,
    }


def test_an_order_mismatch_gives_the_indices_in_the_files_and_hides_values():
    actual = bundle(checkpoint("skipped"), checkpoint("b", [9]), checkpoint("a"))
    report = compare(layers("a", "b"), actual, ignore=["skip*"], max_findings=1)
    assert report["findings_total"] == 2
    assert [finding["details"] for finding in report["findings"]] == [
        {"expected_index": 0, "actual_index": 2}
    ]


@pytest.mark.parametrize("moved", [{"step": 1}, {"episode_id": "f"}, {"layer": "b"}])
def test_the_same_id_elsewhere(moved):
    (finding,) = compare(bundle(A), bundle(A | moved))["findings"]
    place = {"episode_id": "e", "step": 0, "layer": "a"}
    assert finding["code"] == "checkpoint_location_mismatch"
    assert finding["details"] == {"expected": place, "actual": place | moved, "actual_index": 0}


def test_another_id_at_the_same_place_is_not_paired():
    report = compare(bundle(A), bundle(A | {"id": "x"}))
    assert found(report) == [("missing_checkpoint", "a"), ("unexpected_checkpoint", "a")]


def test_renamed_layers_pair_by_place_may_swap_and_take_the_expected_names_rules():
    expected = bundle(checkpoint("a", [1]), checkpoint("b", [2]))
    actual = bundle(checkpoint("b", [1.5]), checkpoint("a", [2]))
    rename = {"a": "b", "b": "a"}
    assert found(compare(expected, actual, rename=rename)) == [("numeric_mismatch", "a")]
    assert (
        compare(expected, actual, rename=rename, overrides=[{"match": "a", "absolute": 0.5}])["status"]
        == "match"
    )


def test_a_renamed_checkpoint_at_another_step_is_not_paired_by_its_id():
    report = compare(bundle(A), bundle(checkpoint("x", step=1, id=A["id"])), rename={"x": "a"})
    assert found(report) == [("missing_checkpoint", "a"), ("unexpected_checkpoint", "x")]


def test_one_expected_checkpoint_cannot_answer_for_two():
    actual = bundle(checkpoint("x"), checkpoint("y", id=A["id"]))
    assert found(compare(bundle(A), actual, rename={"x": "a"})) == [("unexpected_checkpoint", "y")]
    assert error(compare(bundle(A), layers("a", "x"), rename={"x": "a"}))[0] == "invalid_rules"


@pytest.mark.parametrize("ignore", [["b"], ["b", "x"]])
def test_ignore_takes_a_renamed_layer_out_on_both_sides_and_counts_it_once(ignore):
    statistics = compare(layers("a", "b"), layers("x", "a"), rename={"x": "b"}, ignore=ignore)["statistics"]
    assert (statistics["compared_checkpoints"], statistics["ignored_checkpoints"]) == (1, 1)


def test_ignoring_only_the_old_name_is_refused():
    report = compare(layers("a", "b"), layers("a", "x"), rename={"x": "b"}, ignore=["x"])
    code, message = error(report)
    assert code == "invalid_rules" and "ignore 'b' instead" in message


def test_ignoring_everything_is_an_error():
    assert error(compare(bundle(A), bundle(A), ignore=["*"]))[0] == "invalid_rules"


def test_a_tolerance_for_activations_does_not_pass_a_wrong_token_id():
    expected, actual = (bundle(checkpoint("ids", [token], dtype="int64")) for token in (50_000, 50_001))
    assert compare(expected, actual, absolute=9, relative_l2=1)["status"] == "mismatch"
    assert compare(expected, actual, overrides=[{"match": "ids", "absolute": 1}])["status"] == "match"


def test_arrays_in_memory_may_hold_nan_and_mix_with_json_tensors():
    def run(last):
        return bundle(checkpoint("a", [0.1]), checkpoint("b", tensor=np.array([np.nan, last], np.float32)))

    assert found(compare(run(1), run(1))) == [("numeric_mismatch", "b")]
    assert compare(run(1), run(1), equal_nan=True)["status"] == "match"
    assert found(compare(run(1), run(2), equal_nan=True)) == [("numeric_mismatch", "b")]


def test_a_finding_is_located_and_the_statistics_are_by_layer():
    def run(*values):
        places = [(step, layer) for step in (2, 10) for layer in "ba"]
        steps = (
            checkpoint(layer, [3, value], step) for (step, layer), value in zip(places, values, strict=True)
        )
        return bundle(checkpoint("skipped"), *steps)

    report = compare(run(4, 4, 4, 4), run(4, 3.5, 3, 0), absolute=0.5, ignore=["skipped"], max_findings=0)
    assert (report["findings_total"], report["findings"]) == (2, [])
    assert report["first_difference"]["location"] == {
        "path": "/checkpoints/3/tensor",
        "checkpoint_index": 3,
        "checkpoint_id": "e/10/b",
        "episode_id": "e",
        "step": 10,
        "layer": "b",
    }
    rows = [
        {
            "layer": "b",
            "differing": 1,
            "max_absolute_error": 1,
            "relative_l2": 0.2,
            "allowed": {"absolute": 0.5},
        },
        {
            "layer": "a",
            "differing": 1,
            "max_absolute_error": 4,
            "relative_l2": 0.8,
            "allowed": {"absolute": 0.5},
        },
    ]
    assert report["statistics"] == {
        "finding_groups": [{"code": "numeric_mismatch", "place": "", "count": 2, "examples": []}],
        "expected_checkpoints": 5,
        "actual_checkpoints": 5,
        "ignored_checkpoints": 1,
        "compared_checkpoints": 4,
        "compared_episodes": 1,
        "compared_layers": 2,
        "matching_before_first": 2,
        "max_absolute_error": 4,
        "layers": [row | {"checkpoints": 2} for row in rows],
        "layers_at_first_step": [row | {"checkpoints": 1} for row in rows],
    }


@pytest.mark.parametrize(("first", "start"), [(3, 0), (700, 200), (1499, 500)])
def test_the_table_of_layers_is_bounded_and_holds_the_first_divergence(first, start):
    expected = layers(*map(str, range(1500)))
    actual = copy.deepcopy(expected)
    actual["checkpoints"][first]["tensor"]["data"] = [2]
    table = compare(expected, actual)["statistics"]["layers"]
    assert [row["layer"] for row in table] == list(map(str, range(start, start + 1000)))


def reference(expected, actual, absolute, ignore):
    """The last two stages, written plainly."""
    ours, theirs = (
        {c["id"]: c for c in side["checkpoints"] if c["layer"] not in ignore} for side in (expected, actual)
    )
    in_our_order, in_theirs = [key for key in ours if key in theirs], [key for key in theirs if key in ours]
    findings = []
    for key, one in ours.items():
        if key not in theirs:
            findings.append(("missing_checkpoint", one["layer"]))
        elif in_our_order.index(key) != in_theirs.index(key):
            findings.append(("checkpoint_order_mismatch", one["layer"]))
    findings += [("unexpected_checkpoint", one["layer"]) for key, one in theirs.items() if key not in ours]
    for key, one in () if findings else ours.items():
        left, right = one["tensor"]["data"], theirs[key]["tensor"]["data"]
        if len(left) != len(right):
            findings.append(("shape_mismatch", one["layer"]))
        elif any(abs(a - b) > absolute for a, b in zip(left, right, strict=True)):
            findings.append(("numeric_mismatch", one["layer"]))
    return findings


PLACES = [("e", 0), ("e", 4), ("f", 1)]


@st.composite
def runs(draw):
    """A run of twelve checkpoints with a few faults: a layer dropped or moved, or other data."""
    steps = [[checkpoint(layer, [1, 1], step, episode) for layer in "cabd"] for episode, step in PLACES]
    faults = st.sampled_from(["drop", "move", [1, 1.25], [1.5, 1], [1, 1, 1]])
    for step, index, fault in draw(
        st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2), faults), max_size=2)
    ):
        one = steps[step].pop(index)
        if fault == "move":
            steps[step].append(one)
        elif fault != "drop":
            steps[step].insert(index, checkpoint(one["layer"], fault, one["step"], one["episode_id"]))
    return bundle(*(one for step in steps for one in step))


@given(
    sides=st.lists(
        st.tuples(runs(), st.sampled_from([None, ".json", ".safetensors"])), min_size=2, max_size=2
    ),
    absolute=st.sampled_from([0, 0.25, 0.5]),
    ignore=st.lists(st.sampled_from("abcd"), max_size=2, unique=True),
)
def test_every_form_of_input_agrees_with_a_plain_reference(tmp_path_factory, sides, absolute, ignore):
    folder = tmp_path_factory.mktemp("forms")
    inputs = [write(folder / f"{i}{form}", run) if form else run for i, (run, form) in enumerate(sides)]
    report = compare(*inputs, absolute=absolute, ignore=ignore)
    assert found(report) == reference(sides[0][0], sides[1][0], absolute, ignore)
    assert report["status"] == ("mismatch" if report["findings"] else "match")


def test_an_empty_baseline_differs_from_any_run():
    assert found(compare(bundle(), bundle(A))) == [("unexpected_checkpoint", "a")]


def test_a_metadata_value_at_the_limits_is_shown_whole_and_replays(cli, tmp_path):
    deep, long = json.loads("[" * 126 + "]" * 126), "y" * 4094
    paths = [write(tmp_path / f"{i}.json", bundle(A, note=note)) for i, note in enumerate([deep, long])]
    cli("compare", *paths, "--rule", "mode=checkpoints", "--repro", "failure.json")
    first = cli("replay", "failure.json", "--format", "json").json["first_difference"]
    assert first["code"] == "source_mismatch"
    assert (first["details"]["expected"]["value"], first["details"]["actual"]["value"]) == (deep, long)


def test_a_bundle_in_memory_may_mix_arrays_and_json_tensors():
    mixed = bundle(checkpoint("a") | {"tensor": np.ones(1, "f4")}, checkpoint("b", [2.0]))
    assert found(compare(layers("a", "b"), mixed)) == [("numeric_mismatch", "b")]
