"""The rules of mode `trajectory`."""

from typing import Literal

from json_regress_tensor.rules import NumericRules


class TrajectoryRules(NumericRules, frozen=True, kw_only=True):
    """Compare steps in order. `overrides` and `ignore` match field paths, such as `observation/pixels`."""

    align: Literal["row", "episode"] = "row"
