"""`pairing="values"`: other names, other layouts, and faulty layers that are close to nothing."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from json_regress_tensor.model.tensors import ArrayTensor
from tests.mode_checkpoints.helpers import bundle, checkpoint, compare, found, noise, run_of, summary

OUT = {"(output)": noise(3, seed=99)}


def by_value(expected, actual, **rules):
    return compare(run_of(expected | OUT), run_of(actual | OUT), pairing="values", **rules)


def pairs(report):
    return {
        row["expected"]: (*row["actual"], row["layout"], row["by"]) for row in report["statistics"]["pairs"]
    }


@settings(max_examples=40)
@given(st.data(), st.lists(st.integers(1, 4), min_size=1, max_size=4), st.integers(1, 3))
def test_any_order_of_axes_of_any_fused_axis_pairs_from_either_side(data, shape, parts):
    shape = [*shape, 5]
    axis = data.draw(st.integers(0, len(shape) - 1))
    order = data.draw(st.permutations(range(len(shape))))
    separate = {f"part{index}": noise(*shape, seed=index) for index in range(parts)}
    fused = np.concatenate(list(separate.values()), axis)
    assert by_value(separate, {"fused": fused.transpose(order)})["status"] == "match"
    assert by_value({"fused": fused}, separate)["status"] == "match"


def test_the_report_shows_each_pair_and_its_layout():
    query, key, value, image, heads = (
        noise(2, 3, 12),
        noise(2, 3, 4, seed=1),
        noise(2, 3, 4, seed=2),
        noise(1, 4, 5, 5),
        noise(2, 7, 8, seed=3),
    )
    expected = {"q": query, "k": key, "v": value, "conv": image, "context": heads}
    actual = {
        "qkv": np.concatenate([query, key, value], -1),
        "nhwc": image.transpose(0, 2, 3, 1),
        "heads": heads.reshape(2, 7, 2, 4).transpose(0, 2, 1, 3),
    }
    assert pairs(by_value(expected, actual)) == {
        "q": ("qkv", "[0:12] of axis 2", "value"),
        "k": ("qkv", "[12:16] of axis 2", "value"),
        "v": ("qkv", "[16:20] of axis 2", "value"),
        "conv": ("nhwc", "axes [0, 3, 1, 2]", "value"),
        "context": ("heads", "axes [0, 2, 1, 3]", "value"),
        "(output)": ("(output)", "", "value"),
    }
    assert by_value({"heads": actual["heads"]}, {"context": heads})["status"] == "match"


def blocks(name, layout=lambda values: values):
    return {
        name.format(block, part): layout(noise(6, 6, seed=10 * block + len(part)))
        for block in range(3)
        for part in ("a", "bb")
    }


FAULTS = {
    "slightly": lambda values: values * 1.01,
    "unrelated": lambda values: noise(*values.shape, seed=50),
    "zeros": np.zeros_like,
    "NaN": lambda values: values * np.nan,
    "one value": lambda values: np.where(values == values.max(), 0, values),
}


@pytest.mark.parametrize("unpaired", ["report", "allow"])
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
@pytest.mark.parametrize("names", ["tower/{}/{}", "{1}{0}{0}x"], ids=["numbered alike", "not alike"])
def test_a_faulty_layer_is_named_though_it_is_close_to_nothing(names, fault, unpaired):
    actual = blocks(names, np.transpose)
    actual[names.format(1, "a")] = fault(actual[names.format(1, "a")])
    report = by_value(blocks("h.{}.{}"), actual, unpaired=unpaired, absolute=1e-4)
    assert found(report) == [("numeric_mismatch", "h.1.a")]
    assert pairs(report)["h.1.a"][:2] == (names.format(1, "a"), "axes [1, 0]")


def test_a_skipped_layer_that_hands_on_its_input_is_named():
    actual = blocks("tower/{}/{}")
    actual["tower/1/bb"] = actual["tower/1/a"]
    assert found(by_value(blocks("h.{}.{}"), actual, unpaired="allow")) == [("numeric_mismatch", "h.1.bb")]


def test_an_output_pairs_only_with_an_output():
    values = noise(4, 8)
    expected = run_of({"head": values, "(output)": values})
    for last in ("(output):y", "result"):
        actual = run_of({"final": values, last: -values})
        report = compare(expected, actual, pairing="values", unpaired="allow")
        assert found(report) == [("numeric_mismatch", "(output)")]


def test_outputs_of_other_names_go_in_order_so_that_a_swap_is_found():
    mean, spread, count = noise(4, 8), noise(4, 8, seed=1), noise(3, seed=2)
    expected = run_of({"(output):mean": mean, "(output):spread": spread, "(output):count": count})
    right = run_of({"(output):n": count, "(output):a": mean.T, "(output):b": spread.T})
    assert compare(expected, right, pairing="values")["status"] == "match"
    swapped = run_of({"(output):a": spread, "(output):b": mean, "(output):n": count})
    assert found(compare(expected, swapped, pairing="values")) == [
        ("numeric_mismatch", "(output):mean"),
        ("numeric_mismatch", "(output):spread"),
    ]
    rename = {"(output):b": "(output):mean"}
    assert compare(expected, swapped, pairing="values", rename=rename)["status"] == "match"


def test_what_only_one_side_has_is_a_finding_unless_it_is_allowed():
    expected, actual = {"a": noise(4, 8), "extra": noise(5)}, {"x": noise(4, 8)}
    assert found(by_value(expected, actual)) == [("missing_checkpoint", "extra")]
    assert by_value(expected, actual, unpaired="allow")["status"] == "match"


def test_json_recordings_pair_too_and_the_summary_counts_the_pairs():
    expected = bundle(checkpoint("a", [1, 2]), checkpoint("b", [-3, 40]), checkpoint("out", [9]))
    actual = bundle(checkpoint("ab", [1, 2, -3, 40]), checkpoint("y", [9]))
    text = summary(expected, actual, pairing="values")
    assert text.startswith("MATCH") and "paired 3 by value" in text


def test_values_are_read_a_fixed_number_of_times_however_many_layers_there_are(monkeypatch):
    read, sizes = ArrayTensor.read, []
    monkeypatch.setattr(ArrayTensor, "read", lambda *arguments: sizes.append(1) or read(*arguments))
    expected = {f"e{index}": noise(8, 16, seed=index) for index in range(100)}
    actual = {f"a{index}x": values for index, values in enumerate(reversed(expected.values()))}
    assert by_value(expected, actual)["status"] == "match"
    assert len(sizes) <= 5 * 101


def test_empty_tensors_scalars_and_whole_numbers_pair_too():
    odd = [np.zeros((0, 3)), np.float32(2.5), np.arange(6).reshape(2, 3), np.array([True, False, True])]
    expected, actual = ({f"{side}{index}": values for index, values in enumerate(odd)} for side in "ea")
    assert by_value(expected, actual)["status"] == "match"
