"""The values that a finding shows, rebuilt from the columns, bounded, and with ignored parts redacted."""

from typing import Any

import msgspec

from json_regress.jsontext import MAX_SHOWN_BYTES, REDACTED, shown_value
from json_regress_tensor.api import Names
from json_regress_trajectory.comparison import Node, members
from json_regress_trajectory.steps import FIELDS, TENSOR_FIELDS, Steps
from json_regress_trajectory.trees import Branch, below


def shown(steps: Steps, row: int, path: str, node: Node | None, names: Names) -> dict[str, Any]:
    """One side of a finding: a whole row, a scalar field, or the `node` of a tensor field."""
    field = path.partition("/")[0]
    if row < 0 or (field in TENSOR_FIELDS and node is None):
        return shown_value(None)
    builder = _Builder(steps, row, names)
    if node:
        value = builder.node(steps.columns[field][row], path, node)
    else:
        value = builder.field(field) if field else {field: builder.field(field) for field in FIELDS}
    return shown_value(msgspec.json.encode(value))


class _Builder:
    def __init__(self, steps: Steps, row: int, names: Names) -> None:
        self.steps = steps
        self.row = row
        self.names = names

    def field(self, field: str) -> Any:
        if self.names.ignores(field):
            return REDACTED
        if field == "episode_id":
            return self.steps.episode_id(self.row)
        value = self.steps.columns[field].item(self.row)
        return (
            self.node(value, field, Node(self.steps.trees.layout(value), 0))
            if field in TENSOR_FIELDS
            else value
        )

    def node(self, tree: int, path: str, node: Node) -> Any:
        if self.names.ignores(path):
            return REDACTED
        if isinstance(node.layout, Branch):
            values = {key: self.node(tree, below(path, key), member) for key, member in members(node).items()}
            return list(values.values()) if node.layout.is_array else values
        trees = self.steps.trees
        tensor = trees.column[trees.tensors(tree, node.leaf)]
        # So many values are already too long to show, whatever follows them.
        data = tensor.array[:MAX_SHOWN_BYTES].tolist()
        if tensor.dtype == "bool":
            data = [bool(value) if value in (0, 1) else value for value in data]
        return {"shape": list(tensor.shape), "dtype": tensor.dtype, "data": data}
