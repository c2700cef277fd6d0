"""The page of a trajectory comparison: reward and error by step, for each episode."""

from typing import Any

import numpy as np

from json_regress.blocks import MAX_ROWS, Block, Lines, Panels, Row, Series, Table
from json_regress.plugin import Executor, Source, left_out_note
from json_regress.terminal import counted
from json_regress_tensor.api import Array, figure, format_distinct, spell, what_would_pass
from json_regress_tensor.kernel.elementwise import as_doubles
from json_regress_trajectory.compare.differences import Comparison
from json_regress_trajectory.compare.findings import Location, location_of
from json_regress_trajectory.format.reading import read_both
from json_regress_trajectory.render.summary import in_one_line, share_out
from json_regress_trajectory.rules import TrajectoryRules

_FIELDS_CHARTED = 6
_NOT_MEASURED = -1.0
_TO_SEE_OTHERS = "Those that diverge come first. To see another, compare files that hold only that episode."


def view(expected: Source, actual: Source, rules: TrajectoryRules, report: dict[str, Any]) -> list[Block]:
    comparison = Comparison(*read_both(expected, actual, rules, Executor(1)), rules)
    bounds = comparison.expected.episode_bounds(), comparison.actual.episode_bounds()
    slots, which = comparison.in_order()
    diverged = {}
    for first in comparison.first_of_each_episode(slots)[:MAX_ROWS]:
        where = location_of(comparison, int(slots[first]), comparison.differences[which[first]].path)
        diverged[where.episode_id] = where
    episodes = list(dict.fromkeys([*diverged, *bounds[0], *bounds[1]]))
    rows: list[Row] = []
    for episode in episodes[:MAX_ROWS]:
        returns = _returns(_rewards(comparison, bounds, episode))
        location = diverged.get(episode)
        first_text = f"step {location.step} {location.field}" if location else "none"
        lengths = [f"{len(side.get(episode, ())):,}" for side in bounds]
        rows.append(Row([episode, first_text, *lengths, *returns], marked=bool(location) and not rows))
    columns = [
        "Episode",
        "First divergence",
        "Expected steps",
        "Actual steps",
        "Expected return",
        "Actual return",
    ]
    note = _TO_SEE_OTHERS if len(rows) < len(episodes) else ""
    panels = ((episode, _charts(comparison, bounds, episode, diverged.get(episode))) for episode in episodes)
    blocks: list[Block] = [
        Table("Episodes", columns, rows, len(episodes), note),
        Panels("Each episode", panels, len(episodes), _TO_SEE_OTHERS),
    ]
    return [*blocks, _findings(report)] if report["findings_total"] else blocks


def _charts(
    comparison: Comparison, bounds: tuple[dict[str, range], ...], episode: str, divergence: Location | None
) -> list[Block]:
    marker = (divergence.step, "first divergence") if divergence else None
    charts: list[Block] = []
    if errors := _errors(comparison, bounds[0].get(episode, range(0)), episode, marker):
        charts.append(errors)
    if rewards := _rewards(comparison, bounds, episode):
        series = [Series(side, range(len(values)), values.tolist()) for side, values in rewards.items()]
        charts.append(Lines(f"Reward by step: {episode}", series, "step", "reward", marker=marker))
    return charts


def _returns(rewards: dict[str, Array]) -> list[str]:
    """The two sums, with the digits that tell them apart."""
    if not rewards:
        return ["ignored"] * 2
    expected, actual = (spell(float(side.sum())) for side in rewards.values())
    texts = (figure(expected, 6),) * 2 if expected == actual else format_distinct(expected, actual)
    return [text if len(side) else "" for text, side in zip(texts, rewards.values(), strict=True)]


def _rewards(comparison: Comparison, bounds: tuple[dict[str, range], ...], episode: str) -> dict[str, Array]:
    if "reward" in comparison.ignored:
        return {}
    sides = zip(("expected", "actual"), (comparison.expected, comparison.actual), bounds, strict=True)
    return {
        name: steps.columns["reward"][_as_slice(rows.get(episode, range(0)))] for name, steps, rows in sides
    }


def _errors(
    comparison: Comparison, rows: range, episode: str, marker: tuple[int, str] | None
) -> Lines | None:
    """The fields with the largest errors over these rows of the expected side, and their limits."""
    errors: dict[str, Array] = {}
    limits: dict[str, float] = {}
    for measured in comparison.measured:
        steps = comparison.slots.expected[measured.slots] - rows.start
        if (inside := (steps >= 0) & (steps < len(rows))).any():
            by_step = errors.setdefault(measured.path, np.full(len(rows), _NOT_MEASURED))
            by_step[steps[inside]] = np.where(
                measured.broken[inside], np.nan, as_doubles(measured.max_error[inside])
            )
            limits[measured.path] = measured.tolerances.absolute
    largest = {path: np.nan_to_num(by_step.max(), nan=np.inf) for path, by_step in errors.items()}
    differing = sorted((path for path in errors if largest[path]), key=lambda path: -largest[path])
    if not differing:
        return None
    paths = differing[:_FIELDS_CHARTED]
    series = [
        Series(
            path,
            range(len(rows)),
            [None if error == _NOT_MEASURED else error for error in errors[path].tolist()],
        )
        for path in paths
    ]
    for limit in dict.fromkeys(limits[path] for path in paths if limits[path]):
        series.append(Series(f"absolute {limit:g}", [0, len(rows) - 1], [limit, limit], is_limit=True))
    note = ""
    if more := len(differing) - len(paths):
        note = f"This leaves out {counted(more, 'field')} with smaller errors. To see those, ignore these."
    return Lines(f"Error by step: {episode}", series, "step", "largest error", True, marker=marker, note=note)


def _findings(report: dict[str, Any]) -> Table:
    rows = []
    for share in share_out(report, MAX_ROWS):
        for finding in share.findings:
            location = finding["location"]
            passing = what_would_pass(share.code, finding["details"])
            rows.append(
                Row(
                    [location["episode_id"], str(location["step"]), in_one_line(finding), passing],
                    share.heading,
                )
            )
    columns, note = ["Episode", "Step", "What differs", "Tolerance"], left_out_note(report, len(rows))
    return Table("Findings", columns, rows, report["findings_total"], note, lists_findings=True)


def _as_slice(rows: range) -> slice:
    return slice(rows.start, rows.stop)
