"""Arrays in memory, and storing them as baselines."""

import numpy as np
import pytest
import safetensors.numpy

import json_regress
from json_regress.plugin import Failure, Source
from json_regress_tensor.plugin import json_regress_store
from json_regress_tensor.rules import TensorRules
from tests.mode_tensor.support import compare, compare_files, dtype, found, refusal, tensor

ONE = np.ones(2)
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
        (np.ma.array(ONE, mask=[True, False]), "masked"),
        (np.array(["a"]), "cannot be compared"),
        (np.array([None]), "cannot be compared"),
        ({"a": ONE, "note": "text"}, "'note'"),
        ({"a": ONE, "count": 2**70}, "'count'"),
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
        ({"a": ONE, "name": "x"}, "json"),
        ({"a": np.float32(1)}, "json"),
        (np.array(["a"]), "json"),
        (tensor([1.0]), "json"),
        ({}, "json"),
    ],
)
def test_the_type_of_a_value_picks_the_mode(value, mode):
    report = json_regress.compare(value, value).to_dict()

    assert (report["mode"], report["status"]) == (mode, "match")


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
    np.testing.assert_equal(dict(np.load(store(tmp_path, "complex", {"z": ONE * 1j}))), {"z": ONE * 1j})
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
    with pytest.raises(Failure, match="complex128"):
        store(tmp_path, "b", {"z": ONE * 1j, "h": ONE.astype(dtype("bfloat16"))})


def test_plain_numbers_and_flat_lists_are_tensors():
    assert compare(1.0, 1.00001, absolute=1e-3)["status"] == "match"
    assert compare([1.0, 2.0], np.array([1.0, 2.1]), absolute=1e-3)["status"] == "mismatch"
    assert compare([2**60], [2**60 + 1])["status"] == "mismatch"
    assert "numpy.asarray" in refusal(compare([2**60 + 1, 0.5], [2**60, 0.5]))
