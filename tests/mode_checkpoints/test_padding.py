"""Padding: recorded as it is, left out only along stated axes, and never where it is not finite."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from safetensors.numpy import load_file

from json_regress import compare_files
from json_regress_checkpoints.recorder import Recorder, blank_padding
from tests.mode_checkpoints.helpers import METADATA, bundle, checkpoint, compare

MASK = np.array([[1, 1, 0], [1, 0, 0]])
PADDED = {"attention_mask": MASK, "token_axis": 1}


@pytest.fixture
def run(tmp_path):
    def run(values, **padding):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.safetensors"
        with Recorder(path, **METADATA) as recorder:
            recorder.add("h", values, **padding)
        return path

    return run


def ones(at=(0, 0), value=1, dtype=np.float32):
    values = np.ones((2, 3, 4), dtype)
    values[at] = value
    return values


def test_padding_is_recorded_as_it_is_and_the_summary_counts_what_was_left_out(cli, run):
    actual = run(ones((1, 2), 9), **PADDED)
    assert np.array_equal(load_file(actual)["main/0/h"], ones((1, 2), 9))
    done = cli("compare", run(ones(), **PADDED), actual, "--html", "page.html")
    assert done.code == 0 and "left out as padding: 12 values in 1 checkpoint" in done.out


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_is_not_finite_on_one_side_is_a_finding_even_at_padding(run, value, dtype):
    finite, broken = ones(dtype=dtype), ones((1, 2, 3), value, dtype)
    for paths in (
        [run(values, **PADDED) for values in (finite, broken)],
        [run(blank_padding(values, MASK, 1)) for values in (finite, broken)],
    ):
        for pair in (paths, paths[::-1]):
            report = compare_files(*pair, equal_nan=True, absolute=1e9)
            assert report["first_difference"]["details"]["samples"][0]["coordinate"] == [1, 2, 3]


def test_a_recording_with_zeros_at_padding_matches_one_that_notes_its_padding(run):
    blanked, noted = run(ones() * MASK[..., None].astype("f4")), run(ones(), **PADDED)
    assert compare_files(blanked, noted) and compare_files(noted, blanked)
    assert not compare_files(blanked, run(ones((1, 0), 2), **PADDED))


def test_the_side_under_test_cannot_excuse_its_own_values(run):
    unnoted, noted = run(ones()), run(ones((1, 2), 9), **PADDED)
    assert compare_files(unnoted, noted).status == "mismatch"
    assert compare_files(noted, unnoted)


def test_only_what_both_masks_call_padding_is_left_out(run):
    longer = run(ones(), attention_mask=[[1, 1, 0], [1, 1, 0]], token_axis=1)
    assert compare_files(longer, run(ones((1, 2), 9), **PADDED))
    assert not compare_files(longer, run(ones((1, 1), 9), **PADDED))


def test_padding_does_not_dilute_the_error_by_row(run):
    expected, actual = run(ones(), **PADDED), run(ones() * np.float32(1.25), **PADDED)
    assert compare_files(expected, actual, row_relative_l2=0.21)
    assert not compare_files(expected, actual, row_relative_l2=0.19)


def test_padding_in_a_tensor_of_many_blocks(run):
    values = np.ones((2, 3, 100_001), np.float32)
    expected = run(values, **PADDED)
    values[MASK == 0] = 7
    assert compare_files(expected, run(values, **PADDED))
    values[1, 0, -1] = 7
    assert compare_files(expected, run(values, **PADDED))["first_difference"]["details"]["mismatched"] == 1


def test_a_json_recording_may_note_padding_too(run):
    def text(*data):
        one = checkpoint("h", data, episode="main", padding={"mask": 0, "token_axis": 0})
        return bundle(one) | {"masks": [[[1, 0]]]}

    assert compare(text(0.1, 5), run(np.array([0.1, 7], np.float32)))["status"] == "match"
    assert compare(text(0.1, 5), text(0.2, 5))["status"] == "mismatch"


def test_only_a_cache_may_be_all_padding():
    def text(value, *layers):
        noted = (checkpoint(layer, [value], padding={"mask": 0, "token_axis": 0}) for layer in layers)
        return bundle(checkpoint("a"), *noted) | {"masks": [[[0]]]}

    cache = "(end to end):cache:0:keys"
    assert compare(text(1, cache), text(2, cache))["status"] == "match"
    assert compare(text(1, cache, "h"), text(2, cache, "h"))["first_difference"]["code"] == "invalid_input"


@given(st.data())
def test_exactly_the_stated_positions_are_blanked(data):
    mask = data.draw(arrays(bool, st.tuples(st.integers(1, 3), st.integers(1, 3))))
    mask[:, 0] = True
    shape = data.draw(st.lists(st.integers(1, 3), min_size=2, max_size=4))
    axes = st.integers(-len(shape), len(shape) - 1)
    token_axis, batch_axis = data.draw(axes), data.draw(axes | st.none())
    is_flat = batch_axis is not None and (batch_axis - token_axis) % len(shape) == 0
    if batch_axis is not None:
        shape[batch_axis] = len(mask)
    shape[token_axis] = mask.size if is_flat else mask.shape[1]
    blanked = blank_padding(np.ones(shape), mask, token_axis, batch_axis)
    for index in np.ndindex(*shape):
        if is_flat:
            assert blanked[index] == mask.flat[index[token_axis]]
        else:
            rows = slice(None) if batch_axis is None else index[batch_axis]
            assert blanked[index] == mask[rows, index[token_axis]].any()


def test_the_token_axis_must_be_given_and_must_fit(run):
    with pytest.raises(TypeError, match="token_axis=1"):
        blank_padding(ones(), MASK)
    with pytest.raises(TypeError, match="token_axis=1"):
        run(ones(), attention_mask=MASK)
    for axis in (0, 2, 3):
        with pytest.raises(ValueError, match="does not fit the shape"):
            run(ones(), attention_mask=MASK, token_axis=axis)


@pytest.mark.parametrize("mask", [[1, 0, 1], [[0, 0, -1e9]], [[0, 0, 0]]])
def test_a_mask_that_would_blank_the_real_tokens_is_refused(mask):
    with pytest.raises(ValueError, match="attention mask"):
        blank_padding(np.ones((1, 3, 2)), mask, token_axis=1)
