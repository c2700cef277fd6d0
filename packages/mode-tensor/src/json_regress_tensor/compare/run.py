"""Mode `tensor`: from two inputs to findings and statistics, and to calibrated rules."""

import math
from collections import Counter, defaultdict

import msgspec
import numpy as np

from json_regress import values
from json_regress.jsontext import paused_gc
from json_regress.plugin import Calibration, Executor, Findings, Source
from json_regress_tensor.compare.batch import SMALL, Outcome, Pair, compare_pairs, finding_details
from json_regress_tensor.compare.calibration import (
    Run,
    WorstError,
    calibrate_lone,
    calibrate_names,
    merge,
    worst_errors,
)
from json_regress_tensor.compare.findings import (
    Attributes,
    Location,
    Statistics,
    attributes,
    compared,
    rounded,
    spell,
)
from json_regress_tensor.compare.pairing import LONE, Pairing, pair_inputs
from json_regress_tensor.compare.renaming import suggest_rename
from json_regress_tensor.kernel.elementwise import errors_of
from json_regress_tensor.model.tensors import ArrayTensor
from json_regress_tensor.rules import TensorRules
from json_regress_tensor.values.arrays import as_array


def compare(
    expected: Source, actual: Source, rules: TensorRules, findings: Findings, executor: Executor
) -> Attributes | Statistics:
    """Add a finding for each tensor that differs, in the order of the names, and give the statistics."""
    if statistics := _small_match(expected, actual, rules):
        return statistics
    return _compare_in_full(expected, actual, rules, findings, executor)


@np.errstate(all="ignore")
def _small_match(expected: Source, actual: Source, rules: TensorRules) -> Attributes | None:
    """The statistics of two small arrays in memory, of which every value passes. Otherwise None.

    Most asserts are such, and pairing and batching would take several times as long as testing the values.
    """
    if expected.path or actual.path or rules.relative_l2 or rules.row_relative_l2:
        return None
    if rules.overrides or rules.ignore or rules.rename or rules.pointer:
        return None
    expected_root, actual_root = expected.tree.root, actual.tree.root
    if type(expected_root) is not values.Array or type(actual_root) is not values.Array:
        return None
    if expected_root.shape != actual_root.shape or expected_root.dtype != actual_root.dtype:
        return None
    if not 0 < math.prod(expected_root.shape) <= SMALL:
        return None
    try:
        sides = ArrayTensor(as_array(expected_root.data)), ArrayTensor(as_array(actual_root.data))
    except ValueError:
        return None
    errors = errors_of(sides[0].flat(), sides[1].flat(), rules.equal_nan)
    may_fail = errors.largest > rules.absolute or errors.broken is not None
    if may_fail and errors.failed(rules.absolute, rules.relative).any():
        return None
    return compared(*sides, 0, errors.largest)


@paused_gc()
def _compare_in_full(
    expected: Source, actual: Source, rules: TensorRules, findings: Findings, executor: Executor
) -> Attributes | Statistics:
    pairing = pair_inputs(expected, actual, rules, executor.threads)
    pairs = list(pairing.pairs.values())
    outcomes = compare_pairs(
        pairs, rules, executor, detailed=findings.room, distribute=pairing.inputs.distribute
    )
    outcome_of = dict(zip(pairing.pairs, outcomes, strict=True))
    for name in pairing.names:
        outcome = outcome_of.get(name)
        if outcome:
            code = outcome.code
        else:
            code = "missing_tensor" if name in pairing.expected else "unexpected_tensor"
        if not code:
            continue
        if not findings.wants(code):
            findings.count(code=code)
            continue
        location = Location(rules.pointer) if pairing.is_lone else Location(rules.pointer, name)
        findings.add(code, location, (outcome and outcome.details) or _details(pairing, name, rules))
    statistics: Attributes | Statistics
    if pairing.is_lone:
        statistics = _lone_statistics(pairs[0], outcomes[0])
    else:
        statistics = _statistics(pairing, outcomes)
        statistics.finding_groups = findings.groups()
        if len(pairs) < len(pairing.names) and not rules.rename:
            statistics.suggested_rename = suggest_rename(pairing.expected, pairing.actual) or msgspec.UNSET
    return msgspec.structs.replace(
        statistics,
        uncompared_members=pairing.inputs.passed_over or msgspec.UNSET,
        unused_rules=pairing.unused_rules or msgspec.UNSET,
    )


def _details(pairing: Pairing, name: str, rules: TensorRules) -> Attributes:
    if name in pairing.pairs:
        return finding_details(pairing.pairs[name], rules)
    return attributes(pairing.expected.get(name), pairing.actual.get(name))


def _lone_statistics(pair: Pair, outcome: Outcome) -> Attributes:
    if outcome.details:
        return outcome.details
    statistics = compared(pair.expected, pair.actual, outcome.mismatched, outcome.max_absolute_error or 0)
    if outcome.relative_l2 is not None:
        statistics.relative_l2 = rounded(outcome.relative_l2)
    if outcome.row_relative_l2 is not None:
        statistics.row_relative_l2 = rounded(outcome.row_relative_l2)
    return statistics


def _statistics(pairing: Pairing, outcomes: list[Outcome]) -> Statistics:
    measured = [
        (pair.expected.size, outcome.max_absolute_error)
        for pair, outcome in zip(pairing.pairs.values(), outcomes, strict=True)
        if outcome.max_absolute_error is not None
    ]
    return Statistics(
        expected_tensors=len(pairing.expected),
        actual_tensors=len(pairing.actual),
        ignored_tensors=pairing.ignored,
        tensors=len(pairing.names),
        compared_tensors=len(measured),
        total=sum(size for size, _ in measured),
        max_absolute_error=spell(max((error for _, error in measured), default=0) or 0.0),
    )


def calibrate(sources: list[tuple[Source, Source]], rules: TensorRules, margin: float) -> Calibration:
    runs: dict[int, Run] = defaultdict(dict)
    files: Counter[str] = Counter()
    all_alone = True
    with Executor() as executor:
        for expected, actual in sources:
            pairing = pair_inputs(expected, actual, rules, executor.threads)
            pairs = list(pairing.pairs.values())
            outcomes = compare_pairs(pairs, rules, executor, detailed=0, norms=True)
            all_alone &= pairing.is_lone and not expected.member
            # A pair of directories is one run, in which a lone tensor is named by its file.
            names = [name or expected.member for name in pairing.pairs]
            merge(runs[files[expected.member]], worst_errors(names, pairs, outcomes))
            files[expected.member] += 1
    if all_alone:
        return calibrate_lone([run.get(LONE, WorstError(0.0)) for run in runs.values()], margin)
    return calibrate_names(list(runs.values()), "absolute", rules, margin)
