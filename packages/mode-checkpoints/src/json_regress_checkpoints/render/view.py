"""The page: error by layer and by step, against the limit."""

from collections import defaultdict
from typing import Any, NamedTuple

from json_regress.blocks import MAX_ROWS, Block, Lines, Row, Series, Table
from json_regress.plugin import Executor, Findings, Source, listed_findings
from json_regress_checkpoints.compare.findings import LayerRow
from json_regress_checkpoints.compare.layers import Compared, first_divergence, worst
from json_regress_checkpoints.compare.run import run_stages
from json_regress_checkpoints.format.reading import read_both
from json_regress_checkpoints.render import summary
from json_regress_checkpoints.rules import CheckpointRules
from json_regress_tensor.api import Tolerances, spell, tensor_charts

_STEPS_DRAWN = 4
_MARK = "first divergence"

Steps = dict[tuple[str, int], list[Compared]]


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
        return [*findings]
    with Executor() as executor:
        _, compared = run_stages(*read_both(expected, actual, executor), rules, Findings(0), executor)
    index = first_divergence(compared)
    first = None if index is None else compared[index]
    steps: Steps = defaultdict(list)
    for one in compared:
        steps[one.step].append(one)
    limited = [m for m in _MEASURES if any(getattr(one.pair.tolerances, m.limit) for one in compared)]
    measures = limited or _MEASURES[:1]
    blocks: list[Block] = [_by_layer(compared, steps, first, measure) for measure in measures]
    if len(steps) > _STEPS_DRAWN:
        blocks.append(_by_step(steps, first, measures[0]))
    if first and first.outcome.code == "numeric_mismatch":
        charts = tensor_charts(first.pair, rules, f"{first.position.layer} at step {first.position.step}")
        # Under a limit on a norm alone, every value that differs at all would be drawn as failing.
        limits = first.pair.tolerances
        is_by_norm = limits.stated() and not (limits.absolute or limits.relative)
        blocks += charts[:1] if is_by_norm else charts
    return [*blocks, *findings, _layers(statistics.layers, statistics.compared_layers or 0, first)]


def _by_layer(compared: list[Compared], steps: Steps, first: Compared | None, measure: _Measure) -> Lines:
    limits = {one.position.layer: one.pair.tolerances for one in compared}
    x_of = {layer: x for x, layer in enumerate(limits)}
    series = []
    for step in _steps_to_draw(list(steps), first):
        points = sorted(steps[step], key=lambda one: x_of[one.position.layer])
        xs, ys = [x_of[one.position.layer] for one in points], [_error([one], measure) for one in points]
        series.append(Series(_step_name(step, steps), xs, ys))
    notes = [f"{len(series)} of {len(steps):,} steps are drawn."] if len(series) < len(steps) else []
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
    return Lines(
        "Error by step",
        [Series("worst layer", range(len(errors)), errors)],
        "step",
        measure.label,
        log=True,
        x_names=[_step_name(step, steps) for step in steps],
        marker=None if first is None else (list(steps).index(first.step), _MARK),
    )


def _steps_to_draw(steps: list[tuple[str, int]], first: Compared | None) -> list[tuple[str, int]]:
    """The step before the first divergence, for contrast, and those from it on."""
    start = 0 if first is None else max(0, min(steps.index(first.step) - 1, len(steps) - _STEPS_DRAWN))
    return steps[start : start + _STEPS_DRAWN]


def _step_name(step: tuple[str, int], steps: Steps) -> str:
    one_episode = next(iter(steps))[0] == next(reversed(steps))[0]
    return f"step {step[1]}" if one_episode else f"{step[0]}, step {step[1]}"


def _error(compared: list[Compared], measure: _Measure) -> float | None:
    error = worst(compared, measure.outcome)
    return None if error is None else float(spell(error))


def _findings(report: dict[str, Any]) -> Table:
    findings = listed_findings(report)
    rows = [
        Row([summary.where(finding), finding["code"], summary.what(finding)], marked=index == 0)
        for index, finding in enumerate(findings[:MAX_ROWS])
    ]
    columns = ["Where", "Finding", "What differs"]
    return Table("Findings", columns, rows, report["findings_total"], lists_findings=True)


def _layers(layers: list[LayerRow], total: int, first: Compared | None) -> Table:
    rows = []
    for row in layers:
        differing, allowed = f"{row.differing:,} of {row.checkpoints:,}", str(Tolerances(**row.allowed))
        is_first = first is not None and row.layer == first.position.layer
        rows.append(Row([row.layer, differing, *summary.errors(row), allowed], marked=is_first))
    norm = "Relative L2" if summary.norm_name(layers) == "relative_l2" else "Relative L2 by row"
    columns = ["Layer", "Steps that differ", "Largest error", norm, "Allowed"]
    return Table("Layers, in execution order", columns, rows, total)
