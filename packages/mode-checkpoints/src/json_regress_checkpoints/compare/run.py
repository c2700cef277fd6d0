"""Mode `checkpoints`: four stages, each of which runs only if those before it found nothing.

1. Each recording is valid (`format.reading`).
2. Both are runs of the same model on the same input (`metadata`).
3. Both hold the same checkpoints in the same order (`pairing`).
4. Each pair of tensors agrees, apart from its padding (`padding`, and mode `tensor`'s kernel).
"""

from typing import NamedTuple

from json_regress.jsontext import paused_gc
from json_regress.plugin import Executor, Findings, Source
from json_regress_checkpoints.compare.findings import Location, Statistics
from json_regress_checkpoints.compare.layers import Compared, add_layer_statistics
from json_regress_checkpoints.compare.metadata import check_metadata, other_differences
from json_regress_checkpoints.compare.padding import without_padding
from json_regress_checkpoints.compare.pairing import pair_checkpoints
from json_regress_checkpoints.format.reading import Recording, read_both
from json_regress_checkpoints.rules import CheckpointRules
from json_regress_tensor.api import Names, Pair, compare_pairs


class Result(NamedTuple):
    statistics: Statistics
    compared: list[Compared]
    """In execution order. Empty unless the last stage was reached."""


def compare(
    expected: Source, actual: Source, rules: CheckpointRules, findings: Findings, executor: Executor
) -> Statistics:
    with paused_gc():
        statistics, compared = run_stages(*read_both(expected, actual, executor), rules, findings, executor)
        if compared:
            add_layer_statistics(statistics, compared)
        return statistics


def run_stages(
    expected: Recording, actual: Recording, rules: CheckpointRules, findings: Findings, executor: Executor
) -> Result:
    """The stages after reading, which calibration and the page run too."""
    statistics = Statistics(len(expected.positions), len(actual.positions))
    check_metadata(expected, actual, rules.variable_metadata, findings)
    if findings.total:
        return Result(statistics, [])

    names = Names(rules)
    partners, statistics.ignored_checkpoints = pair_checkpoints(
        expected, actual, names, rules.rename, findings
    )
    if findings.total:
        return Result(statistics, [])

    pairs, left_out = _tensor_pairs(expected, actual, partners, names)
    outcomes = compare_pairs(pairs, rules, executor, detailed=findings.room, norms=True)
    for index, outcome in zip(partners, outcomes, strict=True):
        if outcome.code and outcome.details:
            findings.add(outcome.code, Location.of(index, expected.positions[index]), outcome.details)
        elif outcome.code:
            findings.count()
    # These come last, so that the first difference is the first layer to diverge whenever one does.
    for location, details in other_differences(expected, actual, partners, names):
        findings.add("value_mismatch", location, details)
        statistics.other_differences = (statistics.other_differences or 0) + 1
    positions = (expected.positions[index] for index in partners)
    return Result(statistics, list(map(Compared, positions, pairs, outcomes, left_out)))


def _tensor_pairs(
    expected: Recording, actual: Recording, partners: dict[int, int], names: Names
) -> tuple[list[Pair], list[int]]:
    """Each pair under its layer's tolerances, and how many of its values lie at padding."""
    pairs, left_out = [], []
    for index, partner in partners.items():
        expected_tensor, actual_tensor, at_padding = expected.tensors[index], actual.tensors[partner], 0
        if expected.masks or actual.masks:
            expected_tensor, actual_tensor, at_padding = without_padding(
                expected_tensor, actual_tensor, expected.padding(index), actual.padding(partner)
            )
        tolerances = names.tolerances(expected.positions[index].layer, expected_tensor.dtype)
        pairs.append(Pair(expected_tensor, actual_tensor, tolerances))
        left_out.append(at_padding)
    return pairs, left_out
