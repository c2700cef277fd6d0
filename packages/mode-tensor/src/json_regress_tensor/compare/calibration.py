"""Proposing a limit for each name from pairs that are known to be good."""

import glob
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from json_regress.ordering import natural_order
from json_regress.plugin import Calibration, Failure
from json_regress.terminal import counted
from json_regress_tensor.compare.batch import Outcome, Pair
from json_regress_tensor.compare.findings import double_above
from json_regress_tensor.model.dtypes import is_floating
from json_regress_tensor.rules import NumericRules

Field = Literal["absolute", "relative_l2", "row_relative_l2"]
_ADVISED_PAIRS = 5
_NAMES_SHOWN = 20


class WorstError(NamedTuple):
    """The worst error of a tensor by each measure that the mode has, and the size of its values."""

    absolute: float
    relative_l2: float = math.inf
    row_relative_l2: float = math.inf
    size: float = 0.0
    """An `absolute` limit of this much checks nothing. It is zero if the expected values all are."""

    def merged(self, other: "WorstError | None") -> "WorstError":
        """The larger of each figure."""
        return self if other is None else WorstError._make(map(max, self, other))


Run = dict[str, WorstError]
"""The worst error under each name in one good pair of inputs."""


def worst_errors(names: Iterable[str], pairs: Iterable[Pair], outcomes: Iterable[Outcome]) -> Run:
    """One run for `calibrate_names`, from `compare_pairs(..., norms=True)` and a name for each pair."""
    errors = []
    for name, pair, outcome in zip(names, pairs, outcomes, strict=True):
        if outcome.max_absolute_error is not None:
            norms = outcome.relative_l2 or 0.0, outcome.row_relative_l2 or 0.0
            error = WorstError(outcome.max_absolute_error, *norms, size=outcome.typical or 0.0)
            errors.append((name, pair.expected.dtype, error))
    return worst_by_name(errors)


def merge(run: Run, other: Run) -> None:
    for name, error in other.items():
        run[name] = error.merged(run.get(name))


def worst_by_name(errors: Iterable[tuple[str, str, WorstError]]) -> Run:
    """From (name, dtype, error). Whole numbers that never differ are left out: they stay exact anyway."""
    run: Run = {}
    for name, label, error in errors:
        if error.absolute or is_floating(label):
            merge(run, {name: error})
    return run


def calibrate_names(runs: Sequence[Run], usual: Field, rules: NumericRules, margin: float) -> Calibration:
    """An override for each name. The base rules' other overrides stay, for names that were not seen.

    `runs` has the errors of each good pair, `usual` is the tolerance to prefer, and each limit is `margin`
    times the worst error. For `[{"logits": WorstError(0.01, size=5)}]`, `"absolute"` and a margin of 2, it
    proposes `{"match": "logits", "absolute": 0.02}`. With a size of 0.02 that would pass zeros, so it
    raises a `Failure` that names `logits`.
    """
    fields, errors = _by_name(runs, usual, margin)
    proposed: dict[str, dict[str, Any]] = {}
    for name in sorted(errors, key=natural_order):
        pattern = glob.escape(name)
        proposed[pattern] = {"match": pattern, fields[name]: _limit(max(errors[name].values()), margin)}
    kept = [
        {"match": override.match, **override.tolerances().stated()}
        for override in rules.overrides
        if override.match not in proposed and override.match not in errors
    ]
    notes = [
        f"set {field} for {counted(count, 'name')}, at {margin:g} times the worst error seen"
        for field, count in (Counter(fields.values()) or {usual: 0}).items()
    ]
    if unchanged := sum(not any(seen.values()) for seen in errors.values()):
        notes.append(f"{unchanged:,} of them never differed, and must stay exact")
    return Calibration(
        {"overrides": [*kept, *proposed.values()]}, [*notes, *_leave_one_out(errors, len(runs), margin)]
    )


def calibrate_lone(seen: Sequence[WorstError], margin: float) -> Calibration:
    fields, errors = _by_name([{"": error} for error in seen], "absolute", margin)
    note = f"set {fields['']} at {margin:g} times the worst error seen"
    limit = _limit(max(errors[""].values()), margin)
    return Calibration({fields[""]: limit}, [note, *_leave_one_out(errors, len(seen), margin)])


def _by_name(
    runs: Sequence[Run], usual: Field, margin: float
) -> tuple[dict[str, Field], dict[str, dict[int, float]]]:
    """For each name, the rule to set, and its errors by that measure in each run that has it."""
    seen: dict[str, dict[int, WorstError]] = defaultdict(dict)
    for index, run in enumerate(runs):
        for name, error in run.items():
            seen[name][index] = error
    chosen = {name: _field(list(errors.values()), usual, margin) for name, errors in seen.items()}
    fields = {name: field for name, field in chosen.items() if field}
    if unchecked := sorted(chosen.keys() - fields.keys(), key=natural_order):
        raise _refusal(unchecked)
    return fields, {
        name: {index: getattr(error, fields[name]) for index, error in errors.items()}
        for name, errors in seen.items()
    }


def _field(errors: list[WorstError], usual: Field, margin: float) -> Field | None:
    """The usual rule, or else another, whose limit stays below the values that it is to check."""
    size = min((error.size for error in errors if error.size), default=math.inf)
    fields: tuple[Field, ...] = (usual, "absolute", "row_relative_l2")
    for field in fields:
        # Zeros have a relative error of 1, and an absolute error of the values' own size.
        error_of_zeros = size if field == "absolute" else 1
        if _limit(max(getattr(error, field) for error in errors), margin) < error_of_zeros:
            return field
    return None


def _refusal(names: list[str]) -> Failure:
    cause = "would pass nearly anything, because the good pairs differ by about as much as the values' size"
    if names == [""]:
        return Failure("invalid_input", f"any limit for the tensor {cause}")
    listed = ", ".join(names[:_NAMES_SHOWN])
    if len(names) > _NAMES_SHOWN:
        listed += f" and {len(names) - _NAMES_SHOWN:,} more"
    advice = "check the pairs, or list these names under `ignore` in the base rules"
    return Failure("invalid_input", f"any limit for {listed} {cause}; {advice}", details={"names": names})


def _limit(error: float, margin: float) -> float:
    above = double_above(error)
    return sys.float_info.max if above is None else min(margin * above, sys.float_info.max)


def _leave_one_out(errors: dict[str, dict[int, float]], pairs: int, margin: float) -> list[str]:
    """How many pairs would fail under limits that were set from the others alone."""
    failing = set()
    for seen in errors.values():
        # Only the pair with a name's worst error can fail on it, and then the runner-up sets the limit.
        limit = _limit(sorted([0.0, *seen.values()])[-2], margin)
        failing |= {index for index, error in seen.items() if error > limit}
    notes = [f"{counted(pairs, 'pair')}; {len(failing)} would raise a false alarm when left out"]
    if failing or pairs < _ADVISED_PAIRS:
        advice = "more pairs or a larger --margin" if failing else f"{_ADVISED_PAIRS} pairs or more"
        notes.append(f"use {advice} before you rely on these limits")
    return notes
