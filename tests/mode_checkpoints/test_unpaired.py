"""Layers that only one side has, or that it spells differently."""

import pytest

from tests.mode_checkpoints.helpers import bundle, checkpoint, compare, found, layers, noise, run_of, summary

OUT = "(output)"


def test_by_default_no_value_is_compared_and_the_summary_says_how_to_go_on():
    sides = layers("a", "b", "c", OUT), layers("a", "c", OUT)
    assert "compared_checkpoints" not in compare(*sides)["statistics"]
    assert '"unpaired": "report"' in summary(*sides) and '"unpaired": "allow"' in summary(*sides)


def test_report_compares_what_pairs_and_still_fails():
    expected = layers("a", "b", "c", OUT)
    report = compare(expected, layers("a", "x", "c", OUT), unpaired="report")
    assert (report["exit_code"], report["statistics"]["compared_checkpoints"]) == (1, 3)
    assert found(report) == [("missing_checkpoint", "b"), ("unexpected_checkpoint", "x")]

    actual = bundle(checkpoint("a"), checkpoint("c", [2.0]), checkpoint(OUT))
    assert found(compare(expected, actual, unpaired="report")) == [
        ("numeric_mismatch", "c"),
        ("missing_checkpoint", "b"),
    ]
    assert "1 of 3 differs" in summary(expected, actual, unpaired="report")


def test_allow_lists_inner_layers_and_judges_the_rest():
    expected, actual = layers("a", "b", "c", OUT), layers("a", "x", "c", OUT)
    report = compare(expected, actual, unpaired="allow")
    assert report["status"] == "match"
    assert (report["statistics"]["only_expected"], report["statistics"]["only_actual"]) == (["b"], ["x"])
    assert "1 layer only in expected: b" in summary(expected, actual, unpaired="allow")
    actual["checkpoints"][2] = checkpoint("c", [2.0])
    assert found(compare(expected, actual, unpaired="allow")) == [("numeric_mismatch", "c")]


def steps(*names):
    return bundle(*(checkpoint(layer, step=step) for step, each in enumerate(names) for layer in each))


MANY = [f"h.{index}" for index in range(200)]
NEVER_ALLOWED = {
    "the output": (layers("a", "b", OUT), layers("a", "b"), "missing_checkpoint"),
    "one of the outputs": (
        layers("a", f"{OUT}:0", f"{OUT}:1"),
        layers("a", f"{OUT}:0"),
        "missing_checkpoint",
    ),
    "another output": (layers("a", f"{OUT}:0"), layers("a", f"{OUT}:0", f"{OUT}:1"), "unexpected_checkpoint"),
    "the last layer, where no output is named": (
        layers("a", "b", "c"),
        layers("a", "b"),
        "missing_checkpoint",
    ),
    "a layer in one step": (steps("abc", "abc"), steps("abc", "ac"), "missing_checkpoint"),
    "a step": (steps("abc"), steps("abc", "xyz"), "unexpected_checkpoint"),
    "every inner layer": (layers("a", "b", OUT), layers("x", "y", OUT), "too_few_pairs"),
    "every inner layer of actual": (layers(OUT), layers("x", "y", OUT), "too_few_pairs"),
    "all but the first": (layers(*MANY[:9], OUT), layers("h.0", OUT), "too_few_pairs"),
    "all but one in the middle": (layers(*MANY, OUT), layers("h.100", OUT), "too_few_pairs"),
    "everything": (layers("a"), layers("x"), "missing_checkpoint"),
    "the order": (layers("a", "b", OUT), layers("b", "a", OUT), "checkpoint_order_mismatch"),
}


@pytest.mark.parametrize(("expected", "actual", "code"), NEVER_ALLOWED.values(), ids=NEVER_ALLOWED)
def test_what_allow_does_not_excuse(expected, actual, code):
    report = compare(expected, actual, unpaired="allow")
    assert (report["exit_code"], report["first_difference"]["code"]) == (1, code)
    assert summary(expected, actual, unpaired="allow").startswith("MISMATCH  checkpoints")


def test_blocks_alone_are_enough_if_they_are_spread_over_the_model():
    assert compare(layers(*MANY, OUT), layers(*MANY[19::20], OUT), unpaired="allow")["status"] == "match"


@pytest.mark.parametrize(
    "wrapped", ["_orig_mod.h.{}", "h._orig_mod.{}", "base_model.model.h.{}", "model.h.{}"]
)
def test_names_are_seen_through_a_wrapper(wrapped):
    expected = layers("h.attn", "h.mlp", OUT)
    actual = bundle(
        checkpoint(wrapped.format("attn")), checkpoint(wrapped.format("mlp"), [2.0]), checkpoint(OUT)
    )
    # What a user's own wrapper is called cannot be known, so by default it is a difference.
    is_own = wrapped.startswith("model.")
    assert ("pairs" in compare(expected, actual)["statistics"]) != is_own
    report = compare(expected, actual, unpaired="report")
    assert found(report) == [("numeric_mismatch", "h.mlp")]
    assert report["statistics"]["pairs"][0]["actual"] == [wrapped.format("attn")]


def test_the_first_of_a_tuple_pairs_with_a_lone_tensor_even_if_it_is_faulty():
    expected = run_of({"attn:0": noise(4, 8), "attn:1": noise(4, 8, seed=1), OUT: noise(2)})
    report = compare(expected, run_of({"attn": noise(4, 8, seed=2), OUT: noise(2)}), unpaired="allow")
    assert (found(report), report["statistics"]["only_expected"]) == (
        [("numeric_mismatch", "attn:0")],
        ["attn:1"],
    )


def test_a_rename_pattern_is_suggested_and_works_and_an_idle_entry_is_named():
    expected, actual = layers("h.0.mlp", "h.1.mlp"), layers("blocks.0.mlp", "blocks.1.mlp")
    assert '"rename": {"blocks.*":"h.*"}' in summary(expected, actual).replace('": "h', '":"h')
    report = compare(expected, actual, rename={"blocks.*": "h.*", "typo": "x"}, overrides=[{"match": "none"}])
    assert report["status"] == "match"
    assert [rule["entry"] for rule in report["statistics"]["unused_rules"]] == ["none", "typo"]
