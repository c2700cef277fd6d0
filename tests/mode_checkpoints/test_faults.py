"""Judging a recording that carries its limits."""

import math

import numpy as np
import pytest

from json_regress.blocks import Lines, Table
from tests.mode_checkpoints.helpers import compare, error, found, noise, run_of, summary
from tests.mode_checkpoints.test_view import view

LAYERS = {
    name: noise(2, 4, 8, seed=len(name)) for name in ("a", "b:0", "b#2:0", "c:(input)", "c", "(output)")
}


def followed(arrays=LAYERS, limit=0.01, **fields):
    recording = run_of(arrays, backend="reference", dtype="float64", weights_sha256="c" * 64, commit="7")
    for checkpoint in recording["checkpoints"]:
        checkpoint |= {"limit": limit} | fields.get(checkpoint["layer"], {})
    return recording | {"followed": True}


def port(**changes):
    return run_of(
        {name: (values * changes.get(name, 1)).astype(np.float16) for name, values in LAYERS.items()}
    )


def at_token(token, factor):
    factors = np.ones((2, 4, 1))
    factors[1, token] = factor
    return factors


def test_a_port_within_its_limits_matches_with_no_rules():
    report = compare(followed(), port())
    assert (report["status"], report["statistics"]["faulty_layers"]) == ("match", [])
    assert "the nearest at 0.02" in summary(followed(), port())


def test_each_faulty_module_is_named_once_with_its_multiple_and_its_worst_token():
    sides = (
        followed(**{"c:(input)": {"module": "block"}}),
        port(**{"b:0": 1.02, "b#2:0": at_token(2, 2), "c:(input)": 1.1}),
    )
    statistics = compare(*sides)["statistics"]
    assert statistics["faulty_layers"] == ["b", "block"]
    fault = statistics["faults"][0]
    assert fault["multiple"] == pytest.approx(0.5 / math.sqrt(8) / 0.01, rel=1e-3)
    assert (fault["layer"], fault["worst"]) == ("b#2:0", {"row": [1, 2], "token": 2, "sequence": 1})
    lines = [" ".join(line.split()) for line in summary(*sides).splitlines()]
    assert lines[0] == "MISMATCH checkpoints 2 faulty layers, in 6 checkpoints"
    assert lines[2] == "b 0.177 0.01 18x token 2 of sequence 1 b#2:0"
    assert lines[3].endswith("the input of c")
    table, chart = view(*sides)[:2]
    assert isinstance(table, Table) and [row.cells[0] for row in table.rows] == ["b", "block"]
    assert isinstance(chart, Lines) and [y > 1 for y in chart.series[0].y] == [0, 1, 1, 1, 0, 0]


def test_only_the_first_layer_with_nan_is_blamed():
    sides = followed(), port(**dict.fromkeys(["b#2:0", "c", "(output)"], at_token(3, np.nan)))
    statistics = compare(*sides)["statistics"]
    assert (statistics["faulty_layers"], statistics["after_non_finite"]) == (["b"], 2)
    assert "NaN or inf 0.01 - token 3" in " ".join(summary(*sides).split())


def test_a_limit_that_checks_nothing_is_a_finding_until_a_rule_replaces_it():
    expected = followed(c={"limit": 0.8})
    report = compare(expected, port())
    assert (found(report), report["statistics"]["unchecked_layers"]) == ([("limit_too_wide", "c")], ["c"])
    assert "1 layer that cannot be checked" in summary(expected, port())
    assert compare(expected, port(), overrides=[{"match": "c", "row_relative_l2": 0.01}])["status"] == "match"


def test_the_rules_replace_the_limits():
    assert compare(followed(), port(a=1.05), row_relative_l2=0.1)["status"] == "match"
    assert compare(followed(), port(), overrides=[{"match": "a"}])["statistics"]["faulty_layers"] == ["a"]


def test_a_partner_is_read_in_its_layout_and_one_that_does_not_fit_is_missing():
    partner = {"layers": ["(output):y"], "shape": [2, 4, 8], "axes": [1, 0, 2]}
    expected = followed(**{"(output)": {"partner": partner}})
    inner = {name: values for name, values in LAYERS.items() if name != "(output)"}
    assert (
        compare(expected, run_of(inner | {"(output):y": LAYERS["(output)"].swapaxes(0, 1)}))["exit_code"] == 0
    )
    assert ("missing_checkpoint", "(output)") in found(
        compare(expected, run_of(inner | {"(output):y": noise(3)}))
    )


def test_a_layer_that_followed_nothing_is_listed_but_an_output_must_follow():
    assert compare(followed(a={"limit": None}), port())["statistics"]["only_expected"] == ["a"]
    assert compare(followed(**{"(output)": {"limit": None}}), port())["exit_code"] == 1


def test_the_end_to_end_error_is_blamed_only_if_no_layer_is():
    arrays = LAYERS | {"(end to end)": LAYERS["(output)"] * 1.1}
    expected = followed(arrays, **{"(end to end)": {"partner": {"layers": ["(output)"]}}})
    assert compare(expected, port())["statistics"]["faulty_layers"] == ["(end to end)"]
    assert compare(expected, port(a=2))["statistics"]["faulty_layers"] == ["a"]


def test_many_faults_are_ranked_and_what_is_left_out_is_counted():
    arrays = {f"h.{index}": noise(4, 8, seed=index) for index in range(90)}
    actual = run_of(
        {name: values * (1.1 + index / 100) for index, (name, values) in enumerate(arrays.items())}
    )
    lines = summary(followed(arrays), actual).splitlines()
    assert lines[3].split()[0] == "h.89" and "and 10 more" in lines[-1]
    assert len(view(followed(arrays), actual)[0].rows) == 90


def test_the_sides_in_the_wrong_order_are_refused():
    assert "give it first" in error(compare(port(), followed()))[1]
