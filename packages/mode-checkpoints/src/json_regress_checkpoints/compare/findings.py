"""What this mode puts in a report. Findings about a pair of tensors have mode `tensor`'s details."""

from typing import Any

import msgspec
from msgspec import UNSET, UnsetType

from json_regress.jsontext import shown_value
from json_regress_checkpoints.format.manifest import Position

Figure = int | float | str
"""An error as a report spells it: a number, or `"Infinity"`."""


class Place(msgspec.Struct, frozen=True):
    episode_id: str
    step: int
    layer: str


class Location(Place, frozen=True):
    """A checkpoint, with a JSON pointer to its tensor."""

    path: str
    checkpoint_index: int
    checkpoint_id: str

    @classmethod
    def of(cls, index: int, position: Position, below: str = "") -> "Location":
        return cls(*position.place, f"/checkpoints/{index}/tensor{below}", index, position.id)


class MetadataLocation(msgspec.Struct, frozen=True):
    path: str


class Values(msgspec.Struct, frozen=True):
    """The details of `source_mismatch` and `value_mismatch`: each side as core shows a JSON value."""

    expected: dict[str, Any]
    actual: dict[str, Any]

    @classmethod
    def of(cls, expected: str | None, actual: str | None) -> "Values":
        """From each side's JSON text, or None where it is absent."""
        return cls(*(shown_value(None if text is None else text.encode()) for text in (expected, actual)))


class Missing(msgspec.Struct, frozen=True):
    expected_index: int
    layer_on_both_sides: bool


class Unexpected(msgspec.Struct, frozen=True):
    actual_index: int
    layer_on_both_sides: bool


class OutOfOrder(msgspec.Struct, frozen=True):
    expected_index: int
    actual_index: int


class Moved(msgspec.Struct, frozen=True):
    """The details of `checkpoint_location_mismatch`."""

    expected: Place
    actual: Place
    actual_index: int


class LayerRow(msgspec.Struct, frozen=True):
    """A layer's worst errors over some steps. An error is None if no values could be compared."""

    layer: str
    checkpoints: int
    differing: int
    max_absolute_error: Figure | None
    relative_l2: float | None
    allowed: dict[str, float]
    row_relative_l2: float | UnsetType | None = UNSET
    """Given if any layer has a limit on it."""


class Statistics(msgspec.Struct):
    """Each stage fills in its own fields, so those of a stage that was not reached stay unset."""

    expected_checkpoints: int
    actual_checkpoints: int
    ignored_checkpoints: int | UnsetType = UNSET
    compared_checkpoints: int | UnsetType = UNSET
    compared_episodes: int | UnsetType = UNSET
    compared_layers: int | UnsetType = UNSET
    max_absolute_error: Figure | UnsetType = UNSET
    layers: list[LayerRow] | UnsetType = UNSET
    padding_values: int | UnsetType = UNSET
    padded_checkpoints: int | UnsetType = UNSET
    matching_before_first: int | UnsetType = UNSET
    layers_at_first_step: list[LayerRow] | UnsetType = UNSET
    other_differences: int | UnsetType = UNSET
    """Findings of the last stage that are not about a tensor's values, shape or dtype."""
