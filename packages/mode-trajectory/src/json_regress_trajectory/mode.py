"""Mode `trajectory`: from two inputs to findings and statistics, and to calibrated rules."""

from typing import Any

from json_regress.plugin import Calibration, Executor, Findings, Source
from json_regress_tensor.api import (
    Error,
    Pair,
    calibrate_names,
    finding_details,
    spell,
    worst_by_name,
)
from json_regress_trajectory.comparison import Comparison, Difference
from json_regress_trajectory.reading import read_both
from json_regress_trajectory.rules import TrajectoryRules
from json_regress_trajectory.shown import shown
from json_regress_trajectory.summary import TENSOR_CODES


def compare(
    expected: Source, actual: Source, rules: TrajectoryRules, findings: Findings, executor: Executor
) -> dict[str, Any]:
    comparison = Comparison(*read_both(expected, actual, executor), rules)
    slots, which = comparison.in_order()
    kept = min(findings.room, len(slots))
    for slot, index in zip(slots[:kept].tolist(), which[:kept].tolist(), strict=True):
        difference = comparison.differences[index]
        location = comparison.location(slot, difference.path)
        findings.add(difference.code, location, _details(comparison, slot, difference, rules))
    findings.count(len(slots) - kept)

    firsts = comparison.first_of_each_episode(slots)
    divergences = []
    for first in firsts[: rules.max_findings]:
        difference = comparison.differences[which[first]]
        location = comparison.location(int(slots[first]), difference.path)
        divergences.append({**location, "code": difference.code})
    errors = (measured.largest() for measured in comparison.measured)
    return {
        "expected_steps": len(comparison.expected),
        "actual_steps": len(comparison.actual),
        "episodes": len({*comparison.expected.episode_ids, *comparison.actual.episode_ids}),
        "diverged_episodes": len(firsts),
        "first_divergences": divergences,
        "first_divergences_truncated": len(divergences) < len(firsts),
        "ignored_fields": len(comparison.ignored),
        "max_absolute_error": spell(max(errors, default=0) or 0.0),
    }


def _details(
    comparison: Comparison, slot: int, difference: Difference, rules: TrajectoryRules
) -> dict[str, Any]:
    rows = [int(rows[slot]) for rows in comparison.slots]
    sides = list(zip((comparison.expected, comparison.actual), rows, difference.nodes, strict=True))
    if difference.code not in TENSOR_CODES:
        expected, actual = (
            shown(steps, row, difference.path, node, comparison.names) for steps, row, node in sides
        )
        return {"expected": expected, "actual": actual}
    field = difference.path.partition("/")[0]
    ours, theirs = (
        steps.trees.column[steps.trees.tensors(steps.columns[field][row], node.leaf)]
        for steps, row, node in sides
        if node
    )
    return finding_details(Pair(ours, theirs, difference.limits), rules)


def calibrate(sources: list[tuple[Source, Source]], rules: TrajectoryRules, margin: float) -> Calibration:
    runs = []
    with Executor() as executor:
        for expected, actual in sources:
            measured = Comparison(*read_both(expected, actual, executor), rules).measured
            errors = ((m.path, m.label, Error(m.largest())) for m in measured)
            runs.append(worst_by_name(errors))
    return calibrate_names(runs, "absolute", rules, margin)
