"""Several tensors: pairing, and the rules that go by name."""

import itertools

import numpy as np
import pytest

import json_regress
from tests.mode_tensor.support import compare, found, refusal

ONE, TWO = np.ones(2), np.full(2, 2.0)


def failing(names, values=(ONE, TWO), **rules):
    report = compare(*(dict.fromkeys(names, value) for value in values), **rules)
    assert report["status"] != "error", report
    return [name for _, name in found(report)]


def test_findings_follow_the_natural_order_of_both_sides_names():
    expected = {"h.10": ONE, "h.2": ONE, "h.3": ONE, "same": ONE, "h.02": ONE}
    actual = {"same": ONE, "h.10": TWO, "h.9": ONE, "h.2": np.ones(3), "h.02": TWO}

    report = compare(expected, actual)

    assert found(report) == [
        ("numeric_mismatch", "h.02"),
        ("shape_mismatch", "h.2"),
        ("missing_tensor", "h.3"),
        ("unexpected_tensor", "h.9"),
        ("numeric_mismatch", "h.10"),
    ]
    assert report["findings"][2]["details"] == {"expected_shape": [2], "expected_dtype": "float64"}
    assert report["findings"][2]["location"] == {"path": "", "tensor": "h.3"}


@pytest.mark.parametrize("bound", [0, 1, 3])
def test_the_bound_changes_no_count(bound):
    expected, actual = ({f"t{i}": value for i in range(n)} for n, value in ((5000, ONE), (4990, TWO)))

    report = compare(expected, actual, max_findings=bound)

    assert (report["findings_total"], len(report["findings"])) == (5000, bound)
    assert report["first_difference"]["details"]["mismatched"] == 2


def test_each_of_many_batched_tensors_keeps_its_own_result():
    random = np.random.default_rng(0)
    expected = {
        f"t{i}": random.random(random.choice([0, 1, 7, 7, 7, 9000], p=[0.1, 0.1, 0.3, 0.3, 0.19, 0.01]))
        for i in range(7000)
    }
    wrong = [name for name, values in expected.items() if values.size and random.random() < 0.01]
    actual = expected | {name: expected[name] + 1 for name in wrong}

    assert [name for _, name in found(compare(expected, actual, absolute=0.5))] == wrong


def test_a_lone_tensor_and_named_ones_are_not_comparable():
    assert "lone tensor" in refusal(compare(ONE, {"a": ONE}))
    assert compare({"a": ONE}, ONE)["first_difference"]["location"] == {"side": "actual"}


@pytest.mark.parametrize("label", ["int64", "uint8", "bool"])
def test_whole_numbers_stay_exact_until_an_override_names_them(label):
    values = np.zeros(2, label), np.ones(2, label)

    assert failing(["ids"], values, absolute=5, relative=5, relative_l2=5) == ["ids"]
    for glob in ("*", "**", "?*", "[a-z]*", "[!x]*"):
        assert failing(["ids"], values, overrides=[{"match": glob, "absolute": 5}]) == ["ids"]
    for glob in ("ids", "i*", "*s", "[i]??"):
        assert failing(["ids"], values, overrides=[{"match": glob, "absolute": 5}]) == []
    assert compare(*values, absolute=1)["status"] == "match"


def test_an_override_replaces_every_tolerance():
    assert failing(["a", "b"], absolute=1, relative_l2=1, overrides=[{"match": "a", "relative": 0.1}]) == [
        "a"
    ]
    assert failing(["a", "b"], overrides=[{"match": "a", "relative_l2": 0.5}]) == ["b"]
    assert failing(["a", "b"], overrides=[{"match": "*", "relative": 0.5}]) == []


def test_the_most_specific_override_wins_in_any_order():
    overrides = [
        {"match": "*", "absolute": 0},
        {"match": "h.*", "absolute": 1},
        {"match": "h.*.attn*", "absolute": 0},
        {"match": "h.1.attn", "absolute": 1},
        {"match": "h.1.attn*", "absolute": 0},
    ]
    for order in itertools.islice(itertools.permutations(overrides), 0, None, 7):
        assert failing(["h.0.attn", "h.0.mlp", "h.1.attn", "wte"], overrides=list(order)) == [
            "h.0.attn",
            "wte",
        ]


def test_a_tie_is_an_error_only_if_it_differs():
    tie = [{"match": "a*", "absolute": 1}, {"match": "*b", "absolute": 2}]

    assert "'ab'" in refusal(compare({"ab": ONE}, {"ab": ONE}, overrides=tie), "invalid_rules")
    assert failing(["ab"], overrides=[tie[0], {"match": "*b", "absolute": 1}]) == []
    assert failing(["ax", "xb"], overrides=tie) == []


def test_a_name_with_brackets_is_matched_as_it_is_written():
    assert failing(["out[0]", "out[1]"], overrides=[{"match": "out[0]", "absolute": 1}]) == ["out[1]"]
    escaped = [{"match": "out[[]0]", "absolute": 1}, {"match": "out[[]0]*"}]
    assert failing(["out[0]", "out0"], overrides=escaped) == ["out0"]
    assert failing(["out[0]", "out[1]"], ignore=["out[1]"]) == ["out[0]"]


def test_ignore_leaves_names_out_on_both_sides_and_counts_them():
    expected, actual = (
        {"a": ONE, "x.1": ONE, "x.2": ONE, "ax.1": ONE},
        {"a": ONE, "x.1": TWO, "y": ONE, "ax.1": TWO},
    )

    report = compare(expected, actual, ignore=["x.*", "y"])

    assert (found(report), report["statistics"]["ignored_tensors"]) == ([("numeric_mismatch", "ax.1")], 3)


def test_comparing_nothing_is_an_error():
    assert "every tensor" in refusal(compare({"a": ONE}, {"b": ONE}, ignore=["?"]), "invalid_rules")
    assert "every tensor" in refusal(compare(ONE, TWO, ignore=["*"]), "invalid_rules")
    assert found(compare({"a": ONE}, {"b": ONE}, ignore=["a"])) == [("unexpected_tensor", "b")]


def test_rename_applies_to_the_actual_side_all_at_once():
    assert found(compare({"a": ONE, "b": TWO}, {"a": TWO, "b": ONE}, rename={"a": "b", "b": "a"})) == []
    assert found(compare({"a": ONE}, {"x": TWO}, rename={"x": "a"})) == [("numeric_mismatch", "a")]
    assert (
        found(compare({"a": ONE}, {"x": TWO}, rename={"x": "a"}, overrides=[{"match": "a", "absolute": 1}]))
        == []
    )
    report = compare({"a": ONE}, {"x": ONE}, rename={"x": "a"}, ignore=["x"])
    assert "ignore 'a' instead" in refusal(report, "invalid_rules")
    assert "'a'" in refusal(compare({"a": ONE}, {"a": TWO, "x": ONE}, rename={"x": "a"}), "invalid_rules")


@pytest.mark.parametrize(
    ("rules", "named"),
    [
        ({"absolute": -1}, "absolute"),
        ({"relative_l2": -1}, "relative_l2"),
        ({"max_samples": 1001}, "max_samples"),
        ({"pointer": "a"}, "pointer"),
        ({"pointer": "/a~2"}, "pointer"),
        ({"overrides": [{"absolute": 1}]}, "match"),
        ({"overrides": [{"match": "a", "absolut": 1}]}, "absolute"),
        ({"overrides": [{"match": "z", "absolute": 1}, {"match": "z"}]}, "twice"),
        ({"rename": {"x": "a", "y": "a"}}, "rename"),
        ({"align": "episode"}, "align"),
    ],
)
def test_bad_rules_are_named(rules, named):
    assert named in refusal(compare(ONE, ONE, **rules), "invalid_rules")


def test_an_optimizers_settings_stay_exact_under_a_pointer():
    sides = [{"w": ONE, "param_groups": [{"momentum": momentum}]} for momentum in (0.9, 0.9001)]
    rules = {"mode": "tensor", "pointer": "/param_groups", "absolute": 1e-3}

    report = json_regress.compare(*sides, **rules)

    assert found(report.to_dict()) == [("numeric_mismatch", "0.momentum")]
    assert "in an override that names it" in report.summary()
    assert json_regress.compare(*sides, **rules, overrides=[{"match": "*.momentum", "absolute": 1e-3}])


@pytest.mark.parametrize(
    "rules", [{"ignore": ["model.token"]}, {"ignore": ["*.token"]}, {"ignore_paths": ["/model/token"]}]
)
def test_an_ignore_rule_that_starts_above_the_pointer_is_refused(rules):
    sides = [{"model": {"w": ONE, "token": token}} for token in ("first", "second")]

    assert "ignore 'token' instead" in refusal(compare(*sides, pointer="/model", **rules), "invalid_rules")
    assert compare(*sides, pointer="/model", ignore=["token"])["status"] == "match"


@pytest.mark.parametrize("mode", ["tensor", "values"])
def test_a_renamed_value_is_ignored_by_its_new_name(mode):
    sides = {"token": "sk-1", "w": ONE}, {"api_key": "sk-2", "w": ONE}
    rules = {"mode": mode, "rename": {"api_key": "token"}}

    report = json_regress.compare(*sides, **rules, ignore_paths=["/api_key"])

    assert report["first_difference"]["code"] == "invalid_rules" and "sk-" not in report.to_json()
    assert json_regress.compare(*sides, **rules, ignore_paths=["/token"])


def test_a_glob_of_wildcards_and_separators_names_no_integers():
    sides = [{"batch.ids": np.array([id]), "w": ONE} for id in (5, 6)]
    assert not json_regress.compare(*sides, overrides=[{"match": "*.*", "absolute": 2}])
    assert json_regress.compare(*sides, overrides=[{"match": "*.ids", "absolute": 2}])


@pytest.mark.parametrize("rules", [{"ignore": ["auth"]}, {"ignore_paths": ["$..auth"]}])
def test_a_pointer_into_an_ignored_member_is_refused(rules):
    sides = [{"auth": {"w": ONE, "key": key}} for key in ("first", "second")]
    assert "which the rules ignore" in refusal(compare(*sides, pointer="/auth", **rules), "invalid_rules")


def test_a_pointer_picks_this_mode_beside_a_path_that_is_ignored_everywhere():
    sides = [{"model": {"w": ONE}, "step": step} for step in (1, 2)]
    assert json_regress.compare(*sides, pointer="/model", ignore_paths=["$..token"]).status == "match"
