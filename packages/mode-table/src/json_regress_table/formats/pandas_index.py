"""The index that pandas stores as three numbers in a file's metadata, and not as a column.

    {"index_columns": [{"kind": "range", "name": "id", "start": 101, "stop": 105, "step": 1}]}

That is the column `id`, from 101 to 104. The default index, which has no name and counts from 0, is none.
"""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

from json_regress.plugin import Source
from json_regress_table.model.table import INDEX, Ignores


class RangeIndex(NamedTuple):
    name: str
    ids: range


def stated_index(schema: Any) -> RangeIndex | None:
    """The `RangeIndex` that an Arrow schema states, if any. It need not fit the rows of the file."""
    try:
        (index,) = json.loads(schema.metadata[b"pandas"])["index_columns"]
        name, ids = index["name"], range(index["start"], index["stop"], index["step"])
    except (TypeError, KeyError, ValueError):
        return None
    return RangeIndex(INDEX if name is None or str(name) in schema.names else str(name), ids)


def index_column(index: RangeIndex | None, rows: int) -> dict[str, range]:
    """The column, if any, that the index adds to a file of so many rows."""
    # Like pandas, pass over an index of another length. It was left behind when the table was cut.
    if index is None or len(index.ids) != rows or index == (INDEX, range(rows)):
        return {}
    return {index.name: index.ids}


def refuse_lost_index(
    source: Source, index: RangeIndex | None, found: Collection[str], ignores: Ignores
) -> None:
    """An index with a name is data, such as ids that happen to be consecutive, so it is not passed over."""
    if index is None or index.name == INDEX or index.name in found or ignores(index.name):
        return
    cause = (
        f"pandas stored the index {index.name!r} only as a range, whose {len(index.ids):,} rows are not "
        "those here; write with index=True, or `ignore` it"
    )
    raise source.failure("invalid_input", cause, column=index.name)
