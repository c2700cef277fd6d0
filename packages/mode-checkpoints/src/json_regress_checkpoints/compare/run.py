"""Mode `checkpoints`: four stages, each of which runs only if those before it found nothing."""

from typing import Any

from json_regress.jsontext import paused_gc
from json_regress.plugin import Executor, Findings, Source
from json_regress_checkpoints.compare.layers import Compared, layer_statistics
from json_regress_checkpoints.compare.metadata import check_sources
from json_regress_checkpoints.compare.pairing import location, pair_checkpoints
from json_regress_checkpoints.format.reading import Recording, read_both
from json_regress_checkpoints.rules import CheckpointRules
from json_regress_tensor.api import Names, Pair, compare_pairs


def compare(
    expected: Source, actual: Source, rules: CheckpointRules, findings: Findings, executor: Executor
) -> dict[str, Any]:
    with paused_gc():
        statistics, compared = run_stages(*read_both(expected, actual, executor), rules, findings, executor)
        return statistics | layer_statistics(compared) if compared else statistics


def run_stages(
    expected: Recording, actual: Recording, rules: CheckpointRules, findings: Findings, executor: Executor
) -> tuple[dict[str, Any], list[Compared]]:
    """The counts of checkpoints, and each compared pair if the last stage was reached."""
    counts = {"expected_checkpoints": len(expected.positions), "actual_checkpoints": len(actual.positions)}
    check_sources(expected, actual, rules.variable_metadata, findings)
    if findings.total:
        return counts, []
    names = Names(rules)
    partners, counts["ignored_checkpoints"] = pair_checkpoints(
        expected, actual, names, rules.rename, findings
    )
    if findings.total:
        return counts, []
    pairs = []
    for index, partner in partners.items():
        tensor = expected.tensors[index]
        limits = names.limits(expected.positions[index].layer, tensor.dtype)
        pairs.append(Pair(tensor, actual.tensors[partner], limits))
    outcomes = compare_pairs(pairs, rules, executor, detailed=findings.room, norms=True)
    for index, outcome in zip(partners, outcomes, strict=True):
        if outcome.code and outcome.details:
            findings.add(outcome.code, location(index, expected.positions[index]), outcome.details)
        elif outcome.code:
            findings.count()
    return counts, list(map(Compared, (expected.positions[index] for index in partners), pairs, outcomes))
