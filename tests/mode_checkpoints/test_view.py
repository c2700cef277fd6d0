import math

from json_regress.blocks import HeatMap, Lines, Panels, Table
from json_regress.plugin import Source
from json_regress_checkpoints.plugin import json_regress_view
from json_regress_checkpoints.rules import CheckpointRules
from tests.mode_checkpoints.helpers import bundle, checkpoint, compare, layers, noise, run_of, summary


def whole_view(expected, actual, **rules):
    sources = Source.from_value("expected", expected), Source.from_value("actual", actual)
    parsed = CheckpointRules(schema_version=1, mode="checkpoints", **rules)
    return json_regress_view(*sources, parsed, compare(expected, actual, **rules))


def view(expected, actual, **rules):
    """The blocks that a reader sees at first: of several panels, those of the first."""
    blocks = []
    for block in whole_view(expected, actual, **rules):
        blocks += next(iter(block.panels))[1] if isinstance(block, Panels) else [block]
    return blocks


def run(drift):
    """Eight steps, in which the second layer drifts away from step 3 on."""
    values = (
        (step, layer, 8 - drift * (layer == "a") * max(step - 2, 0)) for step in range(8) for layer in "ba"
    )
    return bundle(*(checkpoint(layer, [value], step) for step, layer, value in values))


def test_error_by_layer_and_step_with_the_limit_and_the_first_divergence():
    blocks = view(run(0), run(1), absolute=1.5)
    by_layer, by_step = (block for block in blocks if isinstance(block, Lines))
    assert by_layer.log and by_step.log
    assert (by_layer.x_names, by_layer.marker) == (["b", "a"], (1, "first divergence: a"))
    assert [(series.name, series.y, series.is_limit) for series in by_layer.series] == [
        *((f"step {step}", [0, step - 2], False) for step in range(3, 7)),
        ("limit: absolute", [1.5, 1.5], True),
    ]
    assert (by_step.series[0].y, by_step.marker[0]) == ([0, 0, 0, 1, 2, 3, 4, 5], 4)
    assert sum(isinstance(block, HeatMap) for block in blocks) == 2
    assert [(*row.cells, row.marked) for row in blocks[-1].rows] == [
        ("b", "0 of 8", "0", "0", "absolute 1.5", False),
        ("a", "4 of 8", "5", "0.625", "absolute 1.5", True),
    ]


def test_a_limit_on_the_norm_is_drawn_against_the_norm():
    blocks = view(run(0), run(1), relative_l2=0.2)
    assert [series.y[1] for series in blocks[0].series] == [1 / 8, 2 / 8, 3 / 8, 4 / 8, 0.2]
    assert [block.title for block in blocks if isinstance(block, HeatMap)] == ["Where the runs differ"]


def test_a_match_shows_its_headroom_and_an_earlier_stage_only_its_findings():
    assert view(run(0), run(1), absolute=5)[0].marker is None
    (table,) = view(layers("a", "b"), layers("a"))
    assert isinstance(table, Table) and table.rows[0].group == "missing_checkpoint: 1"


def test_nan_is_never_shown_as_no_error():
    sides = run_of({"a": noise(4), "b": noise(4)}), run_of({"a": noise(4), "b": noise(4) * math.nan})
    blocks = view(*sides, absolute=1)
    assert blocks[0].series[0].y == [0, math.inf] and "NaN" in blocks[0].note
    assert blocks[-1].rows[1].cells[2:4] == ["NaN or inf", "NaN or inf"]
    assert "b NaN or inf NaN or inf" in " ".join(summary(*sides, absolute=1).split())


def test_every_step_can_be_seen():
    sides = [
        run_of(*({"a": [1.0], "b": [1.0 + drift * (step > 97)]} for step in range(130))) for drift in (0, 1)
    ]
    blocks = {block.title: block for block in view(*sides)}
    drawn = [series.name for _, (chart,) in whole_view(*sides)[0].panels for series in chart.series]
    assert drawn == [f"step {step}" for step in (*range(97, 130), *range(97))]
    assert [row.cells[1:3] for row in blocks["Steps"].rows] == [["0 of 2", ""]] * 98 + [["1 of 2", "b"]] * 32
    heat = blocks["Where the runs differ"]
    assert (list(map(sum, heat.cells)), heat.column_names[-1]) == ([0, 32], "step 129")
