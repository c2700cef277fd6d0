import json
import random
import uuid

import pytest
from hypothesis import given

from json_regress.plugin import Failure, Source
from json_regress_json.compare import raw
from json_regress_json.plugin import json_regress_calibrate
from json_regress_json.rules import JsonRules
from tests.mode_json import strategies
from tests.mode_json.conftest import found, full_rules, quick


@pytest.fixture
def calibrate(cli, tmp_path):
    def propose(expected, *reruns, base=None):
        arguments = []
        for name, value in {"base": full_rules(base or {}), "e": expected, **dict(enumerate(reruns))}.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(value))
            arguments += ["e.json", f"{name}.json"] if isinstance(name, int) else []
        result = cli("calibrate", *arguments, "--rules", "base.json", "--out", "new.json")
        assert result.code == 0, result.out
        rules = json.loads((tmp_path / "new.json").read_text())
        return {field: entries for field, entries in rules.items() if isinstance(entries, list)}

    return propose


def response(seed):
    rng = random.Random(seed)

    def stamp():
        return f"2026-03-0{rng.randint(1, 9)}T10:{rng.randint(10, 59)}:{rng.randint(10, 59)}Z"

    users = [
        {
            "id": n,
            "score": 0.5 + rng.uniform(-1e-6, 1e-6),
            "updated": stamp(),
            "posts": [{"updated": stamp()}],
        }
        for n in range(20)
    ]
    request = str(uuid.UUID(int=rng.getrandbits(128)))
    return {
        "request": request,
        "epoch": 1_800_000_000 + seed,
        "updated": stamp(),
        "users": rng.sample(users, 20),
    }


def test_the_proposal_passes_a_new_rerun_and_catches_a_regression(calibrate, run):
    rules = calibrate(*map(response, range(4)))
    assert {field: [rule["path"] for rule in entries] for field, entries in rules.items()} == {
        "arrays": ["$.users"],
        "matchers": ["$..updated", "$.epoch", "$.request"],
        "tolerances": ["$.users[*].score"],
    }
    assert found(run(response(0), response(99), **rules)) == []
    broken = response(99) | {"request": "error"}
    broken["users"][3]["score"] += 1e-4
    assert [code for _, code in found(run(response(0), broken, **rules))] == [
        "matcher_mismatch",
        "outside_tolerance",
    ]


def test_no_pattern_reaches_a_steady_value(calibrate):
    def value(n):
        rows = [["label", f"run{n}"] for _ in range(9)]
        return {
            "a": {"t": f"x{n}"},
            "b": {"t": f"y{n}"},
            "c": {"t": "steady"},
            "rows": rows,
            "pair": ["ok", f"v{n}"],
        }

    paths = [rule["path"] for rule in calibrate(value(0), value(1))["matchers"]]
    assert paths == ["$.a.t", "$.b.t", "$.rows[*][1]", "/pair/1"]


def test_siblings_fold_and_the_margin_applies(calibrate):
    rules = calibrate({"ms": {"a": 10.0, "b": 10.0}, "n": 1}, {"ms": {"a": 10.25, "b": 9.5}, "n": 1})
    assert rules == {"tolerances": [{"path": "$.ms[*]", "absolute": 1.1}]}


def test_base_rules_are_kept_or_widened(calibrate):
    base = {
        "tolerances": [{"path": "/a", "absolute": 0.01}, {"path": "/b", "absolute": 5}],
        "ignore_paths": ["/c"],
    }
    rules = calibrate({"a": 1, "b": 1, "c": 1, "d": 1}, {"a": 1.25, "b": 2, "c": 2}, base=base)
    assert rules == {
        "tolerances": [{"path": "/b", "absolute": 5}, {"path": "/a", "absolute": 0.51}],
        "ignore_paths": ["/c", "$.d"],
    }


def test_no_matcher_is_left_inside_an_array_that_changes_length(calibrate):
    rules = calibrate({"v": ["a", "b", "c"]}, {"v": ["a", "b", "x"]}, {"v": ["a"]})
    assert rules == {"matchers": [{"path": "$.v", "type": "array"}]}


@quick(120)
@given(case=strategies.cases())
def test_any_pair_matches_under_its_own_proposal(run, case):
    sides = list(map(json.loads, case[0]))
    if raw.type_name(sides[0]) == raw.type_name(sides[1]):
        pair = Source.from_value("expected", sides[0]), Source.from_value("actual", sides[1])
        try:
            rules = json_regress_calibrate([pair], JsonRules(schema_version=1, mode="json"), 2).rules
        except Failure as failure:
            passes_any_array = "would match anything" in failure.message and type(sides[0]) is list
            assert passes_any_array or "would pass zeros" in failure.message
            return
        assert found(run(*map(json.dumps, sides), **rules)) == []


@pytest.mark.parametrize(("expected", "actual"), [('{"a": 1}', "1"), ("[1, 2]", "[1, 2, 3]")])
def test_rules_that_would_match_anything_are_refused(cli, tmp_path, expected, actual):
    (tmp_path / "e.json").write_text(expected)
    (tmp_path / "a.json").write_text(actual)
    result = cli("calibrate", "e.json", "a.json", "--out", "new.json")
    assert result.code == 2 and "would match anything" in result.out + result.err
    assert not (tmp_path / "new.json").exists()


@pytest.mark.parametrize(
    ("sides", "named"),
    [
        ([{"scores": [0.9, 0.1]}, {"scores": [0.4, 0.2]}], "$.scores[*]"),
        ([{"ms": 12, "wait": 5, "loss": 0.5}, {"ms": 31, "wait": 11, "loss": 0.501}], "$.ms, $.wait"),
        ([{"x": 1.0}, {"x": -1e308}], "$.x"),
        ([{"x": 100.0}, {"x": 101.0}, {"x": 0.0}, {"x": 0.1}, {"x": 0.5}, {"x": 0.5}], "$.x"),
    ],
)
def test_a_tolerance_that_would_pass_zeros_is_refused(cli, tmp_path, sides, named):
    for number, value in enumerate(sides):
        (tmp_path / f"{number}.json").write_text(json.dumps(value))
    result = cli("calibrate", *(f"{number}.json" for number in range(len(sides))), "--out", "new.json")
    assert result.code == 2 and f"any tolerance for {named} would pass zeros" in result.out + result.err
    assert not (tmp_path / "new.json").exists()


@pytest.mark.parametrize(
    ("expected", "rerun", "tolerances"),
    [
        ({"x": 1.0}, {"x": 1.6}, [{"path": "$.x", "relative": 0.76}]),
        ({"x": 0.0}, {"x": 1e-9}, [{"path": "$.x", "absolute": 2.1e-9}]),
        ({"x": [5.0, 1e-9]}, {"x": [5.0, -1e-9]}, [{"path": "$.x[*]", "absolute": 4.1e-9}]),
    ],
)
def test_a_tolerance_is_proposed_if_either_kind_fails_a_wrong_run_of_zeros(
    calibrate, expected, rerun, tolerances
):
    assert calibrate(expected, rerun) == {"tolerances": tolerances}


def test_a_small_number_does_not_share_the_tolerance_of_a_large_one(calibrate, run):
    expected = {"small": 0.001, "large": 5.0}
    rules = calibrate(expected, {"small": 0.0011, "large": 5.005})
    assert found(run(expected, expected | {"small": 0.0}, **rules)) == [("/small", "outside_tolerance")]


@pytest.mark.parametrize("base", [{"absolute": 0.01}, {"tolerances": [{"path": "$.v[*]", "absolute": 0.01}]}])
def test_a_widened_tolerance_keeps_its_other_limit(calibrate, base):
    rules = calibrate({"v": [1e-9, 10.0, 1000.0]}, {"v": [2e-9, 10.05, 1005.0]}, base=base)
    assert rules == {"tolerances": [{"path": "$.v[*]", "absolute": 0.01, "relative": 0.01}]}


def test_a_run_times_tolerance_does_not_reach_the_steady_metrics_beside_it(cli, tmp_path):
    for name, numbers in {"e": [0.91, 120.5], "rerun": [0.91, 131.2], "broken": [0.0, 120.5]}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps([{"value": number} for number in numbers]))
    assert cli("calibrate", "e.json", "rerun.json", "--out", "new.json").code == 0
    assert cli("compare", "e.json", "broken.json", "new.json").code == 1


def test_shuffled_records_with_a_key_of_two_members_are_refused(cli, tmp_path):
    records = [{"doc": doc, "lang": lang, "p": 0.5} for doc in "abc" for lang in ("en", "fr")]
    rerun = [record | {"p": 0.500001} for record in reversed(records)]
    for name, value in {"e": records, "rerun": rerun}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps({"rows": value}))
    result = cli("calibrate", "e.json", "rerun.json", "--out", "new.json")
    assert result.code == 2 and "only change places" in result.out


def test_a_clock_beside_an_accuracy_does_not_set_its_tolerance(calibrate):
    (tolerance,) = calibrate({"x": [1.7e9, 0.9]}, {"x": [1.7e9 + 10, 0.9001]})["tolerances"]
    assert tolerance == {"path": "$.x[*]", "relative": 0.00023}
