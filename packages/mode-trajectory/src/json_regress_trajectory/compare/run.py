"""Mode `trajectory`: from two inputs to findings and statistics, and to calibrated rules."""

import itertools

import msgspec
import numpy as np

from json_regress.plugin import Calibration, Executor, FindingGroup, Findings, Source, examples_for_each
from json_regress_tensor.api import Array, WorstError, calibrate_names, spell, worst_by_name
from json_regress_trajectory.compare.differences import Comparison
from json_regress_trajectory.compare.findings import Statistics, details_of, location_of
from json_regress_trajectory.format.reading import read_both
from json_regress_trajectory.format.steps import TENSOR_FIELDS
from json_regress_trajectory.format.trees import tensor_paths
from json_regress_trajectory.rules import TrajectoryRules

_GROUPS_WITH_EXAMPLES = 200


def compare(
    expected: Source, actual: Source, rules: TrajectoryRules, findings: Findings, executor: Executor
) -> Statistics:
    comparison = Comparison(*read_both(expected, actual, rules, executor), rules)
    slots, difference_indices = comparison.in_order()
    listed = min(findings.room, len(slots))
    for position in range(listed):
        slot, difference = int(slots[position]), comparison.differences[difference_indices[position]]
        location = location_of(comparison, slot, difference.path)
        findings.add(difference.code, location, details_of(comparison, slot, difference, rules))
    findings.count(len(slots) - listed)

    firsts = comparison.first_of_each_episode(slots)
    divergences = []
    for position in firsts[: rules.max_findings]:
        difference = comparison.differences[difference_indices[position]]
        location = location_of(comparison, int(slots[position]), difference.path)
        divergences.append(msgspec.structs.replace(location, code=difference.code))
    largest_error = max((measured.largest() for measured in comparison.measured), default=0)
    unused = comparison.names.unused(_tolerant_paths(comparison)) if rules.overrides else []
    return Statistics(
        expected_steps=len(comparison.expected),
        actual_steps=len(comparison.actual),
        episodes=len({*comparison.expected.episode_ids, *comparison.actual.episode_ids}),
        diverged_episodes=len(firsts),
        first_divergences=divergences,
        first_divergences_truncated=len(divergences) < len(firsts),
        ignored_fields=len(comparison.ignored),
        max_absolute_error=spell(largest_error or 0.0),
        unused_rules=unused or msgspec.UNSET,
        finding_groups=_finding_groups(comparison, difference_indices[:listed], rules)
        if listed < len(slots)
        else msgspec.UNSET,
    )


def _finding_groups(comparison: Comparison, listed: Array, rules: TrajectoryRules) -> list[FindingGroup]:
    """`listed` has the index in `comparison.differences` of each finding that the report lists."""
    by_field: dict[tuple[str, str], list[int]] = {}
    for index, difference in enumerate(comparison.differences):
        by_field.setdefault((difference.code, difference.path), []).append(index)
    wanted = examples_for_each(len(by_field), rules.max_findings)
    groups = []
    for (code, path), indices in itertools.islice(by_field.items(), _GROUPS_WITH_EXAMPLES):
        slots = {index: comparison.differences[index].slots for index in indices}
        first = sorted((slot, index) for index in indices for slot in np.sort(slots[index])[:wanted].tolist())
        examples = [
            {
                "code": code,
                "location": location_of(comparison, slot, path),
                "details": details_of(comparison, slot, comparison.differences[index], rules),
            }
            for slot, index in first[np.isin(listed, indices).sum() : wanted]
        ]
        groups.append(FindingGroup(code, path, sum(map(len, slots.values())), examples))
    return groups


def _tolerant_paths(comparison: Comparison) -> set[str]:
    """The paths that an override can select: the reward, and each tensor of either side."""
    paths = {"reward"}
    for steps in (comparison.expected, comparison.actual):
        for field in TENSOR_FIELDS:
            for number in np.unique(steps.trees.layout_of[steps.columns[field]]).tolist():
                paths.update(path for path, _ in tensor_paths(steps.trees.layouts[number], field))
    return paths


def calibrate(pairs: list[tuple[Source, Source]], rules: TrajectoryRules, margin: float) -> Calibration:
    runs = []
    with Executor() as executor:
        for expected, actual in pairs:
            comparison = Comparison(*read_both(expected, actual, rules, executor), rules)
            errors = (
                (field.path, field.label, WorstError(field.largest(), size=comparison.largest_value(field)))
                for field in comparison.measured
            )
            runs.append(worst_by_name(errors))
    return calibrate_names(runs, "absolute", rules, margin)
