"""The page of a trajectory comparison: reward and error by step, for each episode."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from json_regress.blocks import MAX_ROWS, Block, Lines, Row, Series, Table
from json_regress.plugin import Executor, Source
from json_regress_tensor.api import Array
from json_regress_tensor.kernel.elementwise import as_doubles
from json_regress_trajectory.compare.differences import Comparison
from json_regress_trajectory.compare.findings import location_of
from json_regress_trajectory.format.reading import read_both
from json_regress_trajectory.render.summary import in_one_line
from json_regress_trajectory.rules import TrajectoryRules

_EPISODES_CHARTED = 8
_FIELDS_CHARTED = 6
_LIMITS_CHARTED = 2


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
        rewards = _rewards(comparison, bounds, episode)
        location = diverged.get(episode)
        first_text = f"step {location.step} {location.field}" if location else "none"
        returns = [f"{side.sum():.6g}" if len(side) else "" for side in rewards.values()] or ["ignored"] * 2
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
    note = f"The first {_EPISODES_CHARTED} are charted below." if len(episodes) > _EPISODES_CHARTED else ""
    blocks: list[Block] = [Table("Episodes", columns, rows, len(episodes), note)]
    for episode in episodes[:_EPISODES_CHARTED]:
        location = diverged.get(episode)
        marker = (location.step, "first divergence") if location else None
        if errors := list(_errors(comparison, bounds[0].get(episode, range(0)))):
            blocks.append(
                Lines(f"Error by step: {episode}", errors, "step", "largest error", True, marker=marker)
            )
        if rewards := _rewards(comparison, bounds, episode):
            series = [Series(side, range(len(values)), values.tolist()) for side, values in rewards.items()]
            blocks.append(Lines(f"Reward by step: {episode}", series, "step", "reward", marker=marker))
    return [*blocks, _findings(report)] if report["findings"] else blocks


def _rewards(comparison: Comparison, bounds: tuple[dict[str, range], ...], episode: str) -> dict[str, Array]:
    if "reward" in comparison.ignored:
        return {}
    sides = zip(("expected", "actual"), (comparison.expected, comparison.actual), bounds, strict=True)
    return {
        name: steps.columns["reward"][_as_slice(rows.get(episode, range(0)))] for name, steps, rows in sides
    }


def _errors(comparison: Comparison, rows: range) -> Iterator[Series]:
    """The fields with the largest errors over these rows of the expected side, and their limits."""
    errors: dict[str, Array] = {}
    limits: dict[str, float] = {}
    for measured in comparison.measured:
        steps = comparison.slots.expected[measured.slots] - rows.start
        if (inside := (steps >= 0) & (steps < len(rows))).any():
            by_step = errors.setdefault(measured.path, np.full(len(rows), np.nan))
            by_step[steps[inside]] = as_doubles(measured.max_error[inside])
            limits[measured.path] = measured.tolerances.absolute
    paths = sorted(errors, key=lambda path: -np.nanmax(errors[path]))[:_FIELDS_CHARTED]
    paths = [path for path in paths if np.nanmax(errors[path])]
    for path in paths:
        yield Series(path, range(len(rows)), errors[path].tolist())
    for limit in list(dict.fromkeys(limits[path] for path in paths if limits[path]))[:_LIMITS_CHARTED]:
        yield Series(f"absolute {limit:g}", [0, len(rows) - 1], [limit, limit], is_limit=True)


def _findings(report: dict[str, Any]) -> Table:
    rows = []
    for finding in report["findings"]:
        location = finding["location"]
        cells = [
            str(location["step"]),
            location["field"] or "(the step)",
            finding["code"],
            in_one_line(finding),
        ]
        rows.append(Row(cells, f"episode {location['episode_id']}"))
    columns = ["Step", "Field", "Finding", "What differs"]
    return Table("Findings", columns, rows, report["findings_total"], lists_findings=True)


def _as_slice(rows: range) -> slice:
    return slice(rows.start, rows.stop)
