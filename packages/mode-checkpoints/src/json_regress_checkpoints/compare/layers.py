"""The error of each layer, in execution order: the statistics of the last stage."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence

import msgspec

from json_regress_checkpoints.compare.findings import LayerRow, Statistics
from json_regress_checkpoints.format.manifest import Position
from json_regress_tensor.api import Outcome, Pair, rounded, spell

MAX_LAYERS = 1000


class Compared(msgspec.Struct, gc=False):
    """One checkpoint whose two tensors were compared."""

    position: Position
    pair: Pair
    outcome: Outcome
    padding_values: int
    tokens: range | None = None
    """Under `align="tokens"`, those that this step holds, and the axis that runs over them."""
    token_axis: int = 0

    @property
    def step(self) -> tuple[str, int]:
        return self.position.episode_id, self.position.step


def first_divergence(compared: Sequence[Compared]) -> int | None:
    return next((index for index, one in enumerate(compared) if one.outcome.code), None)


def add_layer_statistics(statistics: Statistics, compared: Sequence[Compared]) -> None:
    first = first_divergence(compared)
    centre = compared[first or 0].position.layer
    statistics.compared_checkpoints = len(compared)
    statistics.compared_episodes = len({one.position.episode_id for one in compared})
    statistics.compared_layers = len({one.position.layer for one in compared})
    statistics.max_absolute_error = spell(worst(compared, "max_absolute_error") or 0.0)
    statistics.layers = _table(compared, centre)
    if padded := [one.padding_values for one in compared if one.padding_values]:
        statistics.padding_values, statistics.padded_checkpoints = sum(padded), len(padded)
    if first is not None:
        statistics.matching_before_first = first
        # Once an error has fed back, every layer differs. Only its own step shows where it began.
        step = compared[first].step
        same_step = [one for one in compared if one.step == step]
        if len(same_step) < len(compared):
            statistics.layers_at_first_step = _table(same_step, centre)


def worst(compared: Iterable[Compared], measure: str) -> float | None:
    """The largest error by this field of `Outcome`, or None if no values could be compared."""
    errors = map(operator.attrgetter(f"outcome.{measure}"), compared)
    return max([error for error in errors if error is not None], default=None)


def _table(compared: Sequence[Compared], centre: str) -> list[LayerRow]:
    """A row for each layer, or for as many as may be shown around the layer `centre`."""
    by_layer = defaultdict(list)
    for one in compared:
        by_layer[one.position.layer].append(one)
    layers = list(by_layer)
    start = max(0, min(layers.index(centre) - MAX_LAYERS // 2, len(layers) - MAX_LAYERS))
    by_rows = any(one.pair.tolerances.row_relative_l2 for one in compared)
    return [_row(layer, by_layer[layer], by_rows) for layer in layers[start : start + MAX_LAYERS]]


def _row(layer: str, compared: list[Compared], by_rows: bool) -> LayerRow:
    # A carried limit varies from step to step. The one that is shown goes with the worst error.
    shown = max(compared, key=lambda one: one.outcome.row_relative_l2 or 0.0) if by_rows else compared[0]
    return LayerRow(
        layer=layer,
        checkpoints=len(compared),
        differing=sum(one.outcome.code is not None for one in compared),
        max_absolute_error=spell(worst(compared, "max_absolute_error")),
        relative_l2=_worst_norm(compared, "relative_l2"),
        allowed=shown.pair.tolerances.stated(),
        row_relative_l2=_worst_norm(compared, "row_relative_l2") if by_rows else msgspec.UNSET,
        non_finite=sum(one.outcome.broken for one in compared) or msgspec.UNSET,
    )


def _worst_norm(compared: list[Compared], measure: str) -> float | None:
    error = worst(compared, measure)
    return None if error is None else rounded(error)
