"""The page of a trajectory comparison: reward and error by step, for each episode."""

from typing import Any

import numpy as np

from json_regress.blocks import MAX_ROWS, Block, Lines, Panels, Row, Series, Table
from json_regress.plugin import Executor, Source, left_out_note
from json_regress.terminal import counted
from json_regress_tensor.api import Array, figure, format_distinct, spell, what_would_pass
from json_regress_trajectory.compare.pairing import compare_windows
from json_regress_trajectory.render.curves import NOT_MEASURED, Curves
from json_regress_trajectory.render.summary import in_one_line, shares_by_field
from json_regress_trajectory.rules import TrajectoryRules

_FIELDS_CHARTED = 6
_TO_SEE_OTHERS = "Those that diverge come first. To see another, compare files that hold only that episode."


def view(expected: Source, actual: Source, rules: TrajectoryRules, report: dict[str, Any]) -> list[Block]:
    compared = compare_windows((expected, actual), rules, Executor(1), Curves)
    curves = compared.collector
    diverged = curves.divergences.first
    episodes = list(dict.fromkeys([*diverged, *compared.expected.episodes, *compared.actual.episodes]))
    rows: list[Row] = []
    for episode in episodes[:MAX_ROWS]:
        rewards = curves.episodes[episode].rewards_by_step()
        returns = ["ignored"] * 2 if curves.ignores_reward else _returns(rewards)
        location = diverged.get(episode)
        first_text = f"step {location.step} {location.field}" if location else "none"
        lengths = [f"{len(side):,}" for side in rewards.values()]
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
    panels = ((episode, _charts(curves, episode)) for episode in episodes[:MAX_ROWS])
    blocks: list[Block] = [
        Table("Episodes", columns, rows, len(episodes), note),
        Panels("Each episode", panels, len(episodes), _TO_SEE_OTHERS),
    ]
    return [*blocks, _findings(report)] if report["findings_total"] else blocks


def _charts(curves: Curves, episode: str) -> list[Block]:
    divergence = curves.divergences.first.get(episode)
    marker = (divergence.step, "first divergence") if divergence else None
    charts: list[Block] = []
    if errors := _errors(curves, episode, marker):
        charts.append(errors)
    if not curves.ignores_reward:
        rewards = curves.episodes[episode].rewards_by_step()
        series = [Series(side, range(len(values)), values.tolist()) for side, values in rewards.items()]
        charts.append(Lines(f"Reward by step: {episode}", series, "step", "reward", marker=marker))
    return charts


def _returns(rewards: dict[str, Array]) -> list[str]:
    """The two sums, with the digits that tell them apart."""
    with np.errstate(all="ignore"):
        expected, actual = (spell(float(side.sum())) for side in rewards.values())
    texts = (figure(expected, 6),) * 2 if expected == actual else format_distinct(expected, actual)
    return [text if len(side) else "" for text, side in zip(texts, rewards.values(), strict=True)]


def _errors(curves: Curves, episode: str, marker: tuple[int, str] | None) -> Lines | None:
    """The fields with the largest errors in an episode, and their limits."""
    errors, limits = curves.episodes[episode].errors_by_step(), curves.limits
    largest = {path: np.nan_to_num(by_step.max(), nan=np.inf) for path, by_step in errors.items()}
    differing = sorted((path for path in errors if largest[path]), key=lambda path: -largest[path])
    if not differing:
        return None
    paths = differing[:_FIELDS_CHARTED]
    steps = len(errors[paths[0]])
    series = [
        Series(
            path,
            range(steps),
            [None if error == NOT_MEASURED else error for error in errors[path].tolist()],
        )
        for path in paths
    ]
    for limit in dict.fromkeys(limits[path] for path in paths if limits[path]):
        series.append(Series(f"absolute {limit:g}", [0, steps - 1], [limit, limit], is_limit=True))
    note = ""
    if more := len(differing) - len(paths):
        note = f"This leaves out {counted(more, 'field')} with smaller errors. To see those, ignore these."
    return Lines(f"Error by step: {episode}", series, "step", "largest error", True, marker=marker, note=note)


def _findings(report: dict[str, Any]) -> Table:
    rows = []
    for share in shares_by_field(report, MAX_ROWS):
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
