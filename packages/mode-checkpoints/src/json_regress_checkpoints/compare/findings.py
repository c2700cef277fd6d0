"""What this mode puts in a report. Findings about a pair of tensors have mode `tensor`'s details."""

from typing import Any

import msgspec
from msgspec import UNSET, UnsetType

from json_regress.jsontext import shown_value
from json_regress.plugin import FindingGroup, UnusedRule
from json_regress_checkpoints.format.manifest import Position

Figure = int | float | str
"""An error as a report spells it: a number, or `"Infinity"`."""


class ReportedPlace(msgspec.Struct, frozen=True):
    """A `Place` as a report has it."""

    episode_id: str
    step: int
    layer: str


class Location(ReportedPlace, frozen=True):
    """A checkpoint, with a JSON pointer to its tensor."""

    path: str
    checkpoint_index: int
    checkpoint_id: str
    token: int | UnsetType = UNSET
    """Under `align="tokens"`, counted from the start of the sequence."""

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

    expected: ReportedPlace
    actual: ReportedPlace
    actual_index: int


class TooFewPairs(msgspec.Struct, frozen=True):
    """How few of one side's inner layers pair, and the longest run of those that do not."""

    side: str
    paired_layers: int
    inner_layers: int
    gap: int
    gap_from: str
    gap_to: str


class TooWide(msgspec.Struct, frozen=True):
    """The details of `limit_too_wide`."""

    limit: float
    row_relative_l2: float | None


class WorstRow(msgspec.Struct, frozen=True):
    """Where a layer's relative error is largest."""

    row: list[int]
    """The index on every axis but the last."""
    token: int | UnsetType = UNSET
    sequence: int | UnsetType = UNSET
    """The row of the batch, if it has several."""


class Fault(ReportedPlace, frozen=True):
    """A faulty module, and the worst of its checkpoints."""

    module: str
    code: str
    error: float | None
    """In the norm that its limit is for. None for NaN, or for another shape."""
    limit: float
    multiple: float | None
    non_finite: bool
    worst: WorstRow | None


class PairRow(msgspec.Struct, frozen=True):
    """A layer whose partner has another name or layout."""

    expected: str
    actual: list[str]
    layout: str
    by: str


class Tokens(msgspec.Struct, frozen=True):
    """How many tokens each side has, over all episodes."""

    full_pass: int
    decoded: int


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
    non_finite: int | UnsetType = UNSET
    """How many checkpoints differ by a NaN or an infinity. The errors are those of the other values."""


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
    pairing_differences: int | UnsetType = UNSET
    """Findings of the third stage, where `unpaired` let the values be compared in spite of them."""
    only_expected: list[str] | UnsetType = UNSET
    only_actual: list[str] | UnsetType = UNSET
    pairs: list[PairRow] | UnsetType = UNSET
    tokens: Tokens | UnsetType = UNSET
    faulty_layers: list[str] | UnsetType = UNSET
    """This and the next four are for a recording that carries limits."""
    faults: list[Fault] | UnsetType = UNSET
    unchecked_layers: list[str] | UnsetType = UNSET
    after_non_finite: int | UnsetType = UNSET
    largest_passing_multiple: float | UnsetType = UNSET
    finding_groups: list[FindingGroup] | UnsetType = UNSET
    """By code. Given if the report does not list every finding."""
    unused_rules: list[UnusedRule] | UnsetType = UNSET
    suggested_rename: dict[str, str] | UnsetType = UNSET
