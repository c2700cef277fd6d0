"""Arrays in memory, and storing them as baselines."""

import dataclasses
import datetime

import numpy as np
import pytest
import safetensors.numpy

import json_regress
from json_regress.plugin import Failure, Source
from json_regress_tensor.plugin import json_regress_store
from json_regress_tensor.rules import TensorRules
from tests.mode_tensor.support import compare, compare_files, dtype, found, refusal, tensor

ONE = np.ones(2)


@dataclasses.dataclass
class Output:
    logits: object
    note: object


VIEWS = {
    "transposed": lambda values: values.T,
    "reversed": lambda values: values[::-1, :, ::-2],
    "long rows": lambda values: values.reshape(3, -1)[::2, 1:],
    "one column": lambda values: values.reshape(-1, 2)[:, 0],
    "broadcast": lambda values: np.broadcast_to(values[0, 0], (50, 7000)),
    "big-endian": lambda values: values.astype(">i2"),
    "subclass": lambda values: np.ma.array(values[0]),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_strides_are_read_in_row_major_order(view):
    values = view(np.random.default_rng(0).integers(0, 100, (6, 330, 7000), np.int16))
    changed = np.array(values, np.int16, order="C")
    changed.flat[[1, changed.size - 1]] = -1

    samples = compare(values, changed)["statistics"]["samples"]

    assert [sample["index"] for sample in samples] == [1, changed.size - 1]


def test_nested_values_are_named_by_their_path():
    def outputs(value):
        return {
            "logits": ONE * value,
            "cache": [(ONE, ONE * value)],
            "loss": value,
            "sizes": [1, int(value)],
            3: {},
        }

    assert [name for _, name in found(compare(outputs(1.0), outputs(2.0)))] == [
        "cache.0.1",
        "logits",
        "loss",
        "sizes",
    ]
    assert found(compare({"a": ONE, "b": {}}, {"a": ONE})) == [("missing_tensor", "b")]
    assert found(compare({"run": {"w": ONE}, "at": "noon"}, {"run": {"w": ONE}}, pointer="/run")) == []
    assert "nowhere" in refusal(compare({"a": ONE}, {"a": ONE}, pointer="/b"))


def test_a_json_tensor_may_hold_numpy_numbers():
    for data in (ONE, list(ONE)):
        assert compare(tensor(data, "float64"), ONE)["status"] == "match"


def test_what_would_be_compared_only_in_part_is_refused():
    loop = {"a": ONE}
    loop["again"] = loop
    refused = [
        (np.ones(1, np.longdouble), "cannot be compared"),
        ({"a": ONE, "note": object()}, "'note'"),
        ({"a": ONE, "note": "\ud800"}, "'note'"),
        ({"a.b": ONE, "a": {"b": ONE}}, "both named"),
        ({1: ONE, "1": ONE}, "both named"),
        (loop, "deep"),
    ]
    for value, cause in refused:
        assert cause in refusal(compare(value, value))


@pytest.mark.parametrize(
    ("value", "mode"),
    [
        (ONE, "tensor"),
        ([ONE, ONE], "tensor"),
        ({"a": {"b": ONE}, "loss": 0.5}, "tensor"),
        ({"a": ONE, "name": "x", "cache": None, "sizes": [1, 2]}, "tensor"),
        (Output(ONE, None), "tensor"),
        ((ONE, 0.5), "tensor"),
        ({"a": ONE, "day": datetime.date(2020, 1, 1)}, "json"),
        (tensor(ONE) | {"name": "x"}, "json"),
        ({"a": np.float32(1)}, "json"),
        ({0: ONE, "name": "x"}, "tensor"),
        ({"0": ONE}, "tensor"),
        ({**{f"n{n}": {"k": 1} for n in range(600)}, "a": ONE}, "tensor"),
        ({"a": ONE, "seeds": [0, 2**63]}, "json"),
        ({"a": ONE, "names": ["x"] * 3000}, "tensor"),
        ({"names": ["x"] * 3000, "a": ONE}, "tensor"),
        ({"rows": [{"n": "x"}] * 3000, "out": {"a": ONE}}, "tensor"),
        ({"a": ONE, "name": "x", "seed": 2**63}, "json"),
        ({"a": ONE, "seeds": [0, -(2**63) - 1]}, "json"),
        ({"a": np.ma.array(ONE, mask=[0, 1]), "name": "x"}, "json"),
        ({**dict.fromkeys(map("n{}".format, range(3000)), 0.5), "a": ONE}, "tensor"),
        (np.array(["a"]), "json"),
        (tensor([1.0]), "json"),
        ({}, "json"),
    ],
)
def test_the_type_of_a_value_picks_the_mode(value, mode):
    report = json_regress.compare(value, value).to_dict()

    assert (report["mode"], report["status"]) == (mode, "match")


@pytest.mark.parametrize("beside", [None, "text", [1, 2], {}])
def test_plain_values_beside_an_array_do_not_hide_its_dtype_or_shape(beside):
    for other, code in ((ONE.astype("f2"), "dtype_mismatch"), (ONE[None], "shape_mismatch")):
        assert found(json_regress.compare(Output(ONE, beside), Output(other, beside)).to_dict()) == [
            (code, "logits")
        ]


@pytest.mark.parametrize(
    ("old", "new"), [([], {}), (["a"], {"0": "a"}), ({None: "a"}, {"None": "a"}), ([], "[]")]
)
def test_the_structure_of_plain_values_beside_an_array_counts(old, new, tmp_path):
    expected, actual = ({"w": ONE, "name": "m", "x": side} for side in (old, new))
    assert json_regress.compare(expected, actual).status == "mismatch"
    assert json_regress.compare(store(tmp_path, "e", expected), expected).status == "match"


def test_arrays_alone_pick_the_mode_whatever_the_other_side_is():
    assert json_regress.compare([1.0, 1.0], ONE).mode == "tensor"
    loop = {"a": ONE}
    loop["again"] = loop
    assert "deep" in refusal(json_regress.compare(loop, loop).to_dict())


def test_arrays_among_plain_values_are_json_if_the_other_side_or_a_rule_says_so():
    value = {"id": "a", "scores": ONE}
    for report, mode in (
        (json_regress.compare(value, {"id": "a", "scores": [1, 1]}), "json"),
        (json_regress.compare(value, value | {"id": "b"}, ignore_paths=["/id"]), "json"),
        (json_regress.compare(value, value | {"scores": ONE + 1e-7}, absolute=1e-6), "tensor"),
    ):
        assert (report.mode, report.status) == (mode, "match")
    assert "the inputs pick" in refusal(
        json_regress.compare([1], [1], relative_l2=1).to_dict(), "invalid_rules"
    )


@pytest.mark.parametrize("stored", [False, True])
def test_text_and_none_are_exact_under_any_rule(stored, tmp_path):
    expected = {"w": ONE, "same": "é", "act": "v1", "cache": None, "was": "x", "gone": None}
    actual = {"w": ONE, "same": "é", "act": "v2", "cache": "", "was": np.float64(1)}
    if stored:
        expected = store(tmp_path, "e", expected)
    loose = {"overrides": [{"match": "act", "relative": 2}], "absolute": 999, "allow_dtype_change": True}

    with pytest.raises(json_regress.RegressionError) as caught:
        json_regress.assert_matches(expected, actual, **loose)

    assert found(caught.value.report.to_dict()) == [
        ("value_mismatch", "act"),
        ("value_mismatch", "cache"),
        ("missing_tensor", "gone"),
        ("type_mismatch", "was"),
    ]
    assert 'tensor act: expected "v1"  actual "v2"' in caught.value.summary


@pytest.mark.parametrize("settings", ["[", '{"a": 1}', '{"w": "twice"}'])
def test_damaged_settings_are_refused(settings, tmp_path):
    path = tmp_path / "e.safetensors"
    safetensors.numpy.save_file({"w": ONE}, path, {"json-regress-settings": settings})
    assert "e.safetensors" in refusal(compare_files(path, path))


def store(folder, name, value, **rules):
    stored = json_regress_store(
        Source.from_value("actual", value), TensorRules(schema_version=1, mode="tensor", **rules)
    )
    path = folder / (name + stored.suffix)
    path.write_bytes(b"".join(stored.chunks))
    return path


def test_stored_arrays_are_read_back_by_their_own_libraries(tmp_path):
    grid = np.arange(6, dtype=">i4").reshape(2, 3).T
    named = {"b": np.array([True]), "grid": grid, "none": np.ones((0, 2)), "scalar": np.float32(2)}

    np.testing.assert_array_equal(np.load(store(tmp_path, "lone", grid)), grid)
    np.testing.assert_equal(safetensors.numpy.load_file(store(tmp_path, "named", named)), named)
    as_bytes = safetensors.numpy.load_file(store(tmp_path, "complex", {"z": ONE * 1j}))["z"]
    np.testing.assert_equal(as_bytes.view("complex128").ravel(), ONE * 1j)
    assert (
        store(tmp_path, "one", named).read_bytes()
        == store(tmp_path, "two", dict(reversed(named.items()))).read_bytes()
    )


def test_a_stored_bfloat16_keeps_its_dtype(tmp_path):
    expected, actual = (
        store(tmp_path, f"v{value}", np.full(2, value, dtype("bfloat16"))) for value in (1, 3)
    )

    details = compare_files(expected, actual)["first_difference"]["details"]

    assert (details["actual_dtype"], details["max_absolute_error"]) == ("bfloat16", 2)


def test_storing_follows_the_rules_and_refuses_what_no_format_holds(tmp_path):
    path = store(tmp_path, "a", {"run": {"w": ONE, "note": "x"}}, pointer="/run", ignore=("note",))

    assert list(safetensors.numpy.load_file(path)) == ["w"]
    with pytest.raises(Failure, match="cannot be compared"):
        store(tmp_path, "b", {"z": ONE.astype(np.longdouble)})


def test_plain_numbers_and_flat_lists_are_tensors():
    assert compare(1.0, 1.00001, absolute=1e-3)["status"] == "match"
    assert compare([1.0, 2.0], np.array([1.0, 2.1]), absolute=1e-3)["status"] == "mismatch"
    assert compare([2**60], [2**60 + 1])["status"] == "mismatch"
    assert "numpy.asarray" in refusal(compare([2**60 + 1, 0.5], [2**60, 0.5]))
