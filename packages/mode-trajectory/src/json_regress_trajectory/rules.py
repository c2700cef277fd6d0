"""The rules of mode `trajectory`."""

from typing import ClassVar, Literal

from json_regress_tensor.rules import NumericRules


class TrajectoryRules(NumericRules, frozen=True, kw_only=True):
    """Compare steps in order. `overrides` and `ignore` match field paths, such as `observation/pixels`."""

    equal_nan: bool = False
    align: Literal["auto", "row", "episode"] = "auto"
    """How rows pair. `auto` pairs by episode where both sides have the same ones in the same order."""

    has_rows: ClassVar[bool] = True
