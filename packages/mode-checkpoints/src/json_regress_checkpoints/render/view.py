"""The page: the faulty layers, the error by layer and by step against the limit, and how layers paired."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import UNSET

from json_regress.blocks import MAX_CELLS, MAX_ROWS, Block, HeatMap, Lines, Panels, Row, Series, Table
from json_regress.plugin import Executor, Findings, Source, left_out_note, shares
from json_regress.terminal import counted
from json_regress_checkpoints.compare.faults import multiple
from json_regress_checkpoints.compare.findings import LayerRow, Statistics
from json_regress_checkpoints.compare.layers import Compared, first_divergence, worst
from json_regress_checkpoints.compare.run import run_stages
from json_regress_checkpoints.format.reading import read_both
from json_regress_checkpoints.render import faults, summary
from json_regress_checkpoints.rules import CheckpointRules
from json_regress_tensor.api import Tolerances, figure, spell, tensor_charts, what_would_pass

_STEPS_DRAWN = 4
_MARK = "first divergence"
_NON_FINITE_NOTE = "A layer with a NaN or an infinity that differs is marked above the axis, as infinite."

Step = tuple[str, int]
Steps = dict[Step, list[Compared]]


class _Measure(NamedTuple):
    """An error to draw: its field in `Outcome`, the rule that limits it, and the title of the axis."""

    outcome: str
    limit: str
    label: str


_MEASURES = (
    _Measure("relative_l2", "relative_l2", "relative L2 error"),
    _Measure("row_relative_l2", "row_relative_l2", "relative L2 error by row"),
    _Measure("max_absolute_error", "absolute", "largest absolute error"),
)


def view(expected: Source, actual: Source, rules: CheckpointRules, report: dict[str, Any]) -> list[Block]:
    findings = [_findings(report)] if report["findings_total"] else []
    statistics = summary.statistics_of(report)
    if not statistics.layers:
        return [*findings, *_pairing_tables(statistics)]
    with Executor() as executor:
        _, compared = run_stages(*read_both(expected, actual, executor), rules, Findings(0), executor)
    index = first_divergence(compared)
    first = None if index is None else compared[index]
    steps: Steps = defaultdict(list)
    for one in compared:
        steps[one.step].append(one)
    limited = [m for m in _MEASURES if any(getattr(one.pair.tolerances, m.limit) for one in compared)]
    measures = limited or _MEASURES[:1]
    blocks: list[Block] = []
    if statistics.faults:
        blocks.append(_faults(statistics))
    if statistics.faulty_layers is UNSET:
        blocks.append(_by_layer_at_each_step(compared, steps, first, measures))
    else:
        blocks.append(_against_limits(compared))
    if len(steps) > _STEPS_DRAWN:
        blocks.append(_by_step(steps, first, measures[0]))
        if first:
            blocks.append(_differing_map(compared, steps))
    if first and first.outcome.code == "numeric_mismatch":
        blocks += tensor_charts(first.pair, rules, f"{first.position.layer} at step {first.position.step}")
    blocks += findings
    if len(steps) > _STEPS_DRAWN:
        blocks.append(_step_table(steps, first, measures[0]))
    layers = _layers(statistics.layers, statistics.compared_layers or 0, first, bool(statistics.faults))
    return [*blocks, *_pairing_tables(statistics), layers]


def _faults(statistics: Statistics) -> Table:
    columns, *rows = faults.table(statistics.faults or [], statistics)
    total, note = len(statistics.faulty_layers or []), "; ".join(faults.notes(statistics))
    return Table("Faulty layers, in execution order", columns, list(map(Row, rows)), total, note)


def _against_limits(compared: list[Compared]) -> Lines:
    """Carried limits differ from layer to layer, so one line at 1 is easier to read than they are."""
    worst_multiples: dict[str, float | None] = {}
    for one in compared:
        known = [
            times for times in (worst_multiples.get(one.position.layer), multiple(one)) if times is not None
        ]
        worst_multiples[one.position.layer] = max(known, default=None)
    xs = range(len(worst_multiples))
    return Lines(
        "Each layer's own error, as a multiple of its limit",
        [
            Series("worst step", xs, list(worst_multiples.values())),
            Series("limit", xs, [1] * len(xs), is_limit=True),
        ],
        "layer, in execution order",
        "times its limit",
        log=True,
        x_names=list(worst_multiples),
        note=_NON_FINITE_NOTE if any(one.outcome.broken for one in compared) else "",
    )


def _by_layer_at_each_step(
    compared: list[Compared], steps: Steps, first: Compared | None, measures: Sequence[_Measure]
) -> Panels:
    limits = {one.position.layer: one.pair.tolerances for one in compared}
    batches = _step_batches(list(steps), first)
    panels = (
        (
            " to ".join(dict.fromkeys(_step_name(step, steps) for step in (batch[0], batch[-1]))),
            [_by_layer(limits, steps, batch, first, measure) for measure in measures],
        )
        for batch in batches
    )
    return Panels(
        f"Steps, {_STEPS_DRAWN} to a chart", panels, len(batches), "To see other steps, record only those."
    )


def _by_layer(
    limits: dict[str, Tolerances],
    steps: Steps,
    drawn_steps: list[Step],
    first: Compared | None,
    measure: _Measure,
) -> Lines:
    x_of = {layer: x for x, layer in enumerate(limits)}
    series = []
    for step in drawn_steps:
        points = sorted(steps[step], key=lambda one: x_of[one.position.layer])
        xs, ys = [x_of[one.position.layer] for one in points], [_error([one], measure) for one in points]
        series.append(Series(_step_name(step, steps), xs, ys))
    notes = []
    if any(math.inf in drawn.y for drawn in series):
        notes.append(_NON_FINITE_NOTE)
    allowed = [getattr(limit, measure.limit) or None for limit in limits.values()]
    if any(allowed):
        series.append(Series(f"limit: {measure.limit}", range(len(allowed)), allowed, is_limit=True))
    if others := {name for limit in set(limits.values()) for name in limit.stated()} - {measure.limit}:
        notes.append(f"A layer above the line may still pass by {' or '.join(sorted(others))}.")
    return Lines(
        "Error by layer",
        series,
        "layer, in execution order",
        measure.label,
        log=True,
        x_names=list(x_of),
        marker=None if first is None else (x_of[first.position.layer], f"{_MARK}: {first.position.layer}"),
        note=" ".join(notes),
    )


def _by_step(steps: Steps, first: Compared | None, measure: _Measure) -> Lines:
    errors = [_error(compared, measure) for compared in steps.values()]
    series = [Series("worst layer", range(len(errors)), errors)]
    return Lines(
        "Error by step",
        series,
        "step",
        measure.label,
        log=True,
        x_names=[_step_name(step, steps) for step in steps],
        marker=None if first is None else (list(steps).index(first.step), _MARK),
        note=_NON_FINITE_NOTE if math.inf in errors else "",
    )


def _differing_map(compared: list[Compared], steps: Steps) -> HeatMap:
    """Every layer at every step. Neighbours share a cell if there are too many, so nothing is cropped."""
    layers = list(dict.fromkeys(one.position.layer for one in compared))
    row_of, column_of = (
        {key: index // _per_cell(keys) for index, key in enumerate(keys)} for keys in (layers, list(steps))
    )
    row_names, column_names = _cell_names(layers), _cell_names([_step_name(step, steps) for step in steps])
    cells = [[0] * len(column_names) for _ in row_names]
    for one in compared:
        if one.outcome.code:
            cells[row_of[one.position.layer]][column_of[one.step]] += 1
    note = (
        f"A cell covers {counted(_per_cell(layers), 'layer')} and {counted(_per_cell(list(steps)), 'step')}."
    )
    return HeatMap(
        "Where the runs differ",
        cells,
        row_names,
        column_names,
        "step",
        "layer",
        "checkpoints that differ",
        note,
    )


def _per_cell(items: Sequence[object]) -> int:
    return math.ceil(len(items) / MAX_CELLS)


def _cell_names(names: list[str]) -> list[str]:
    groups = (names[start : start + _per_cell(names)] for start in range(0, len(names), _per_cell(names)))
    return [group[0] if len(group) == 1 else f"{group[0]} to {group[-1]}" for group in groups]


def _step_table(steps: Steps, first: Compared | None, measure: _Measure) -> Table:
    """As many steps as a table holds, around the first divergence."""
    centre = 0 if first is None else list(steps).index(first.step)
    start = max(0, min(centre - MAX_ROWS // 10, len(steps) - MAX_ROWS))
    rows = []
    for step in list(steps)[start : start + MAX_ROWS]:
        differing = [one.position.layer for one in steps[step] if one.outcome.code]
        largest = max(steps[step], key=lambda one: _error([one], measure) or 0.0)
        error = faults.NON_FINITE if largest.outcome.broken else figure(_error([largest], measure) or 0.0)
        cells = [
            f"{len(differing):,} of {len(steps[step]):,}",
            differing[0] if differing else "",
            largest.position.layer,
            error,
        ]
        rows.append(Row([_step_name(step, steps), *cells], marked=first is not None and step == first.step))
    columns = [
        "Step",
        "Layers that differ",
        "First to differ",
        "Worst layer",
        measure.label.capitalize().replace("l2", "L2"),
    ]
    note = "To see other steps, record only those." if len(rows) < len(steps) else ""
    return Table("Steps", columns, rows, len(steps), note)


def _pairing_tables(statistics: Statistics) -> list[Block]:
    tables: list[Block] = []
    if pairs := statistics.pairs:
        rows = [
            Row([pair.expected, ", ".join(pair.actual), pair.layout, pair.by]) for pair in pairs[:MAX_ROWS]
        ]
        columns = ["Expected layer", "Actual layer", "Layout of the actual values", "Paired by"]
        tables.append(
            Table("Pairs with another name or layout", columns, rows, len(pairs), _rest_in_report(len(pairs)))
        )
    sides = ("expected", statistics.only_expected), ("actual", statistics.only_actual)
    if lone := [Row([layer, side]) for side, layers in sides for layer in layers or []]:
        title = "Layers that are on one side only, and were not compared"
        tables.append(
            Table(title, ["Layer", "Only in"], lone[:MAX_ROWS], len(lone), _rest_in_report(len(lone)))
        )
    return tables


def _rest_in_report(total: int) -> str:
    return "The report, which --report writes, lists them all." if total > MAX_ROWS else ""


def _step_batches(steps: list[Step], first: Compared | None) -> list[list[Step]]:
    """A few steps for each chart. The first has the first divergence and, for contrast, the step before."""
    start = 0 if first is None else max(0, min(steps.index(first.step) - 1, len(steps) - _STEPS_DRAWN))
    parts = steps[start:], steps[:start]
    return [part[at : at + _STEPS_DRAWN] for part in parts for at in range(0, len(part), _STEPS_DRAWN)]


def _step_name(step: tuple[str, int], steps: Steps) -> str:
    one_episode = next(iter(steps))[0] == next(reversed(steps))[0]
    name = f"step {step[1]}" if one_episode else f"{step[0]}, step {step[1]}"
    tokens = next((one.tokens for one in steps[step] if one.tokens), None)
    if tokens is None:
        return name
    return f"{name}, token {tokens[0]}" if len(tokens) == 1 else f"{name}, tokens {tokens[0]} to {tokens[-1]}"


def _error(compared: list[Compared], measure: _Measure) -> float | None:
    if any(one.outcome.broken for one in compared):
        return math.inf  # The error of its finite values, which may well be zero, would say that all is well.
    error = worst(compared, measure.outcome)
    return None if error is None else float(spell(error))


def _findings(report: dict[str, Any]) -> Table:
    rows: list[Row] = []
    for share in shares(report, MAX_ROWS):
        for finding in share.findings:
            passing = what_would_pass(share.code, finding["details"])
            cells = [summary.where(finding), summary.what(finding), passing]
            rows.append(Row(cells, share.heading, marked=not rows))
    columns, note = ["Where", "What differs", "Tolerance"], left_out_note(report, len(rows))
    return Table("Findings", columns, rows, report["findings_total"], note, lists_findings=True)


def _layers(layers: list[LayerRow], total: int, first: Compared | None, marks_all: bool) -> Table:
    """Where each layer has its own error, every one that differs is marked, and otherwise only the first."""
    rows = []
    for row in layers:
        differing, allowed = f"{row.differing:,} of {row.checkpoints:,}", str(Tolerances(**row.allowed))
        is_first = first is not None and row.layer == first.position.layer
        is_marked = bool(row.differing) if marks_all else is_first
        rows.append(Row([row.layer, differing, *summary.errors(row), allowed], marked=is_marked))
    norm = "Relative L2" if summary.norm_name(layers) == "relative_l2" else "Relative L2 by row"
    columns = ["Layer", "Steps that differ", "Largest error", norm, "Allowed"]
    note = (
        "These are the layers around the first divergence. To see others, ignore these."
        if len(rows) < total
        else ""
    )
    return Table("Layers, in execution order", columns, rows, total, note)
