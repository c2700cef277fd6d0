"""The rules of mode `table`."""

from typing import Annotated, ClassVar, Literal

import msgspec

from json_regress_tensor.rules import NamedRules


class TableRules(NamedRules, frozen=True, kw_only=True):
    """Compare two tables. The names in `overrides`, `ignore` and `rename` are those of columns."""

    keys: tuple[str, ...] = ()
    unordered: bool = False
    parts: tuple[str, ...] = ()
    text_columns: tuple[str, ...] = ()
    delimiter: Literal[",", ";", "\t", "|"] | None = None
    skip_empty_rows: bool | Literal["trailing"] = "trailing"
    memory_mb: Annotated[int, msgspec.Meta(ge=1)] = 1024
    equal_nan: bool = True

    has_rows: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.keys and self.unordered:
            raise ValueError("keys and unordered exclude each other: with keys, the order never counts")
        if len(set(self.keys)) < len(self.keys):
            raise ValueError("keys: a column is named twice")
        if not self.equal_nan:
            raise ValueError("equal_nan: in a table, a NaN always equals a NaN")
