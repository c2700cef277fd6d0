"""Judging a recording that followed a port and carries its limits, and naming each layer at fault.

Every module of such a recording saw the port's inputs, so a difference is that module's own. A fault's size
is given as a multiple of its limit: an error of 0.03 under a limit of 0.004 is 7.5 times its limit.
"""

import re
from collections.abc import Sequence

import msgspec
import numpy as np
from msgspec import UNSET

from json_regress_checkpoints.compare.findings import Fault, Statistics, WorstRow
from json_regress_checkpoints.compare.layers import MAX_LAYERS, Compared
from json_regress_checkpoints.format.layouts import values_of
from json_regress_checkpoints.format.manifest import END_TO_END, Position
from json_regress_checkpoints.rules import CheckpointRules
from json_regress_tensor.api import Names, Pair, Task, Tolerances, measure_rows, rounded
from json_regress_tensor.model.files import OpenFiles
from json_regress_tensor.model.tensors import BLOCK

TOO_WIDE = 0.5
"""A limit from here on would pass a layer at half its size, or worse, so it checks nothing."""
_CARRIED = Tolerances(row_relative_l2=float("inf"))
_CALL_AND_LEAF = re.compile(r"(#\d+)?(:.*)?$", re.DOTALL)


class CheckpointTolerances:
    """The tolerances of each checkpoint: those that the rules give it, or else the limit that it carries."""

    def __init__(self, rules: CheckpointRules, followed: bool) -> None:
        if followed and not rules.tolerances().stated():
            # This default stands for the carried limit, so that an override still wins, even an exact one.
            rules = msgspec.structs.replace(rules, row_relative_l2=_CARRIED.row_relative_l2)
        self._names = Names(rules)

    def of(self, position: Position, dtype: str) -> Tolerances:
        tolerances = self._names.tolerances(position.layer, dtype)
        return _carried(position) if tolerances == _CARRIED else tolerances


def _carried(position: Position) -> Tolerances:
    limit = position.limit or 0.0
    return Tolerances(relative_l2=limit) if position.whole else Tolerances(row_relative_l2=limit)


def error_and_limit(one: Compared) -> tuple[float | None, float]:
    """By rows, unless the checkpoint is measured whole."""
    if one.position.whole and not one.pair.tolerances.row_relative_l2:
        return one.outcome.relative_l2, one.pair.tolerances.relative_l2
    return one.outcome.row_relative_l2, one.pair.tolerances.row_relative_l2


def is_too_wide(position: Position, pair: Pair) -> bool:
    return (
        (position.limit or 0.0) >= TOO_WIDE
        and pair.tolerances == _carried(position)
        and not position.layer.startswith(END_TO_END)
    )


def module_of(position: Position) -> str:
    """The module that computed a checkpoint: `h.0.attn` for `h.0.attn#2:0`."""
    return position.module or _CALL_AND_LEAF.sub("", position.layer, count=1)


def multiple(one: Compared) -> float | None:
    """The error as a multiple of its limit. It is infinite for NaN, and None where there is no limit."""
    if one.outcome.broken:
        return np.inf
    error, limit = error_and_limit(one)
    return None if error is None or not limit else error / limit


def add_faults(statistics: Statistics, compared: Sequence[Compared], equal_nan: bool) -> None:
    """Name each module that has a finding of its own, with the worst of its checkpoints."""
    worst: dict[str, Compared] = {}
    unchecked: dict[str, None] = {}
    broken_episodes = set()
    for one in compared:
        if one.outcome.code == "limit_too_wide":
            unchecked[module_of(one.position)] = None
        elif one.outcome.broken and one.position.episode_id in broken_episodes:
            # NaN spreads through every later layer, so only the first to have it is at fault.
            statistics.after_non_finite = (statistics.after_non_finite or 0) + 1
        elif one.outcome.code:
            module = module_of(one.position)
            worst[module] = max(worst.get(module, one), one, key=_severity)
            if one.outcome.broken:
                broken_episodes.add(one.position.episode_id)
    if len(worst) > 1 or unchecked:
        worst.pop(END_TO_END, None)  # The other faults explain it.
    statistics.faulty_layers = list(worst)
    statistics.faults = [_fault(module, one, equal_nan) for module, one in list(worst.items())[:MAX_LAYERS]]
    statistics.unchecked_layers = list(unchecked) or UNSET
    multiples = [multiple(one) or 0.0 for one in compared if not one.outcome.code]
    statistics.largest_passing_multiple = rounded(max(multiples, default=0.0)) or 0.0


def worst_row(one: Compared, equal_nan: bool) -> WorstRow | None:
    """The row with the largest relative error, or the first that is not finite. None if there are no rows."""
    shape = one.pair.expected.shape
    if len(shape) < 2 or shape != one.pair.actual.shape or not one.pair.expected.size:
        return None
    with OpenFiles() as files:
        expected, actual = (
            values_of(tensor, files).reshape(-1, shape[-1]) for tensor in one.pair.comparable()
        )
    task, step = Task(Tolerances(), equal_nan, norms=True), max(BLOCK // shape[-1], 1)
    parts = (
        measure_rows(expected[at : at + step], actual[at : at + step], task)
        for at in range(0, len(expected), step)
    )
    errors = np.concatenate([np.where(part.broken, np.inf, part.relative_l2) for part in parts])
    row = [int(index) for index in np.unravel_index(errors.argmax(), shape[:-1])]
    axis = _token_axis(one)
    if axis is None or axis >= len(row):
        return WorstRow(row)
    first = one.tokens.start if one.tokens else 0
    return WorstRow(row, first + row[axis], row[0] if axis and shape[0] > 1 else UNSET)


def _token_axis(one: Compared) -> int | None:
    axes, padding = len(one.pair.expected.shape), one.position.padding
    if one.tokens:
        return one.token_axis
    if padding:
        return None if padding.batch_axis == padding.token_axis else padding.token_axis % axes
    # This only words the place, and decides nothing: three axes are nearly always batch, tokens and features.
    return 1 if axes == 3 else None


def _severity(one: Compared) -> float:
    times = multiple(one)
    return np.inf if times is None else times


def _fault(module: str, one: Compared, equal_nan: bool) -> Fault:
    assert one.outcome.code
    (error, limit), times = error_and_limit(one), multiple(one)
    return Fault(
        module=module,
        episode_id=one.position.episode_id,
        step=one.position.step,
        layer=one.position.layer,
        code=one.outcome.code,
        error=None if error is None or one.outcome.broken else rounded(error),
        limit=limit,
        multiple=None if times is None else rounded(times),
        non_finite=one.outcome.broken,
        worst=worst_row(one, equal_nan),
    )
