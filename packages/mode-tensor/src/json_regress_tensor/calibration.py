"""Proposing a limit for each name from pairs that are known to be good."""

import glob
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from json_regress.ordering import natural_order
from json_regress.plugin import Calibration
from json_regress.terminal import counted
from json_regress_tensor.details import double_above
from json_regress_tensor.dtypes import is_whole
from json_regress_tensor.pairs import Outcome, Pair
from json_regress_tensor.rules import NumericRules

Field = Literal["absolute", "relative_l2"]
Run = dict[str, float]
"""The worst error under each name in one good pair of inputs."""

_ADVISED_PAIRS = 5


def worst_errors(
    names: Iterable[str], pairs: Iterable[Pair], outcomes: Iterable[Outcome], field: Field
) -> Run:
    errors = (o.max_absolute_error if field == "absolute" else o.relative_l2 for o in outcomes)
    return worst_by_name(zip(names, (pair.expected.dtype for pair in pairs), errors, strict=True))


def worst_by_name(errors: Iterable[tuple[str, str, float | None]]) -> Run:
    """From (name, dtype, error). Whole numbers that never differ are left out: they stay exact anyway."""
    run: Run = {}
    for name, label, error in errors:
        if error is not None and (error or not is_whole(label)):
            run[name] = max(run.get(name, 0), error)
    return run


def calibrate_names(runs: Sequence[Run], field: Field, rules: NumericRules, margin: float) -> Calibration:
    """An override for each name. The base rules' other overrides stay, for names that were not seen."""
    errors = _by_name(runs)
    proposed: dict[str, dict[str, Any]] = {}
    for name in sorted(errors, key=natural_order):
        pattern = glob.escape(name)
        proposed[pattern] = {"match": pattern, field: _limit(max(errors[name]), margin)}
    kept = [
        {"match": override.match, **override.limits().stated()}
        for override in rules.overrides
        if override.match not in proposed and override.match not in errors
    ]
    still = sum(not max(seen) for seen in errors.values())
    notes = [f"set {field} for {counted(len(errors), 'name')}, at {margin:g} times the worst error seen"]
    if still:
        notes.append(f"{still:,} of them never differed, and must stay exact")
    return Calibration({"overrides": [*kept, *proposed.values()]}, [*notes, *_trust(runs, margin)])


def calibrate_lone(errors: Sequence[float], margin: float) -> Calibration:
    note = f"set absolute at {margin:g} times the worst error seen"
    runs = [{"": error} for error in errors]
    return Calibration({"absolute": _limit(max(errors), margin)}, [note, *_trust(runs, margin)])


def _by_name(runs: Sequence[Run]) -> dict[str, list[float]]:
    errors = defaultdict(list)
    for run in runs:
        for name, error in run.items():
            errors[name].append(error)
    return errors


def _limit(error: float, margin: float) -> float:
    above = double_above(error)
    return sys.float_info.max if above is None else min(margin * above, sys.float_info.max)


def _trust(runs: Sequence[Run], margin: float) -> list[str]:
    """How many pairs would fail under limits that were set from the others alone."""
    # Only the pair with a name's worst error can fail on it, and then the runner-up sets the limit.
    runner_up = {name: sorted([0.0, *seen])[-2] for name, seen in _by_name(runs).items()}
    alarms = sum(any(error > _limit(runner_up[name], margin) for name, error in run.items()) for run in runs)
    notes = [f"{counted(len(runs), 'pair')}; {alarms} would raise a false alarm when left out"]
    if alarms or len(runs) < _ADVISED_PAIRS:
        advice = "more pairs or a larger --margin" if alarms else f"{_ADVISED_PAIRS} pairs or more"
        notes.append(f"use {advice} before you rely on these limits")
    return notes
