"""Patterns in `rename`, the entry that the summary suggests, and rules that select nothing."""

import json

import numpy as np
import pytest

from json_regress import compare

NAMES = ["h.0.attn.weight", "h.1.attn.weight", "h.1.attn.bias", "ln.weight"]


def state(names):
    return {name: np.full(2, float(number)) for number, name in enumerate(names)}


@pytest.mark.parametrize(
    ("old", "new", "entry"),
    [
        ("", "_orig_mod.", {"_orig_mod.*": "*"}),
        ("h.", "layers.", {"layers.*": "h.*"}),
        ("weight", "kernel", {"*.kernel": "*.weight"}),
        ("attn", "_wrapped.attn", {"*._wrapped.*": "*.*"}),
    ],
)
def test_the_suggested_entry_pairs_the_names(old, new, entry):
    expected, actual = state(NAMES), state(name.replace(old, new, 1) for name in NAMES)
    assert f'"rename": {json.dumps(entry)}' in compare(expected, actual).summary()
    assert compare(expected, actual, rename=entry)
    assert compare(expected, actual, mode="values", rename=entry)


def test_nothing_is_suggested_for_names_that_are_not_alike():
    assert "suggested_rename" not in compare(state(NAMES), state("abcd"))["statistics"]


def test_an_exact_name_beats_a_pattern_and_a_longer_pattern_a_shorter():
    rename = {"m.*": "*", "m.x.*": "y.*", "m.x.a": "z"}
    assert compare(state(["a", "y.b", "z"]), state(["m.a", "m.x.b", "m.x.a"]), rename=rename)


@pytest.mark.parametrize(
    ("rename", "cause"), [({"m.*": "*"}, "would be named 'a'"), ({"m*": "x*", "*a": "*y"}, "equally well")]
)
def test_a_rename_that_leaves_doubt_is_refused(rename, cause):
    report = compare(state(["a"]), state(["m.a", "a"]), rename=rename)
    assert report.status == "error" and cause in report.summary()


def test_the_summary_of_a_match_names_what_selected_nothing():
    overrides = [{"match": "h.*.atn.*"}, {"match": "ln.*"}, {"match": "ln.weight"}]
    report = compare(state(NAMES), state(NAMES), overrides=overrides, rename={"module.*": "*"})
    assert report and [each["entry"] for each in report["statistics"]["unused_rules"]] == [
        "h.*.atn.*",
        "module.*",
    ]
    assert "h.*.atn.*" in report.summary()
    assert "/out" in compare(np.ones(2), np.ones(2), pointer="/out").summary()


def test_a_pattern_with_many_stars_that_does_not_fit_is_given_up_at_once():
    tensors = {"a" * 60: np.ones(1)}
    assert compare(tensors, tensors, rename={"*a" * 25 + "b": "*" * 25})
