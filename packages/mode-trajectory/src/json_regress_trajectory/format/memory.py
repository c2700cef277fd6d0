"""Steps in memory, whose tensors may be arrays, as the JSON text that a file would hold."""

import msgspec

from json_regress.jsontext import encode_node, nonfinite
from json_regress.plugin import Source, Stored
from json_regress.values import Array, Node, Typed, type_label, walk, with_children
from json_regress_tensor.api import as_array
from json_regress_tensor.model.dtypes import is_whole
from json_regress_trajectory.format.contract import InvalidTrajectory
from json_regress_trajectory.format.steps import TENSOR_FIELDS


def json_text(source: Source) -> bytes:
    """The source's steps, with each array of a tensor field as `{shape, dtype, data}`."""
    tree = walk(source.value)
    if tree.text or not isinstance(tree.root, list | tuple):
        return tree.text or encode_node(tree.root, source, non_finite=True)
    steps = []
    for row, step in enumerate(tree.root):
        try:
            if isinstance(step, dict):
                step = step | {
                    field: _with_json_tensors(step[field]) for field in TENSOR_FIELDS if field in step
                }
        except ValueError as error:
            raise InvalidTrajectory(row, str(error), code="invalid_input").failure(source) from None
        steps.append(step)
    return encode_node(steps, source, non_finite=True)


def store(source: Source) -> Stored | None:
    """One step on each line, so that a change to a baseline is a readable diff."""
    text = json_text(source)
    if not text.startswith(b"["):
        return None
    return stored_array(msgspec.json.decode(text, type=list[msgspec.Raw]))


def stored_array(rows: list[msgspec.Raw] | list[bytes]) -> Stored:
    return Stored(".json", [b"[\n", nonfinite.with_words(b",\n".join(rows)), b"\n]\n"])


def _with_json_tensors(node: Node) -> Node:
    if isinstance(node, dict) and isinstance(node.get("dtype"), str):
        return node
    if isinstance(node, Array):
        array = as_array(node.data)
        if array.dtype.kind == "c":
            raise ValueError("a trajectory cannot hold complex numbers")
        data = array if is_whole(node.dtype) else array.astype(float)
        return {"shape": node.shape, "dtype": node.dtype, "data": data.ravel().tolist()}
    if isinstance(node, Typed):
        if not node.fields:
            raise ValueError(f"a trajectory holds plain arrays of numbers, not {type_label(node)}")
        # As an array, a named tuple would match one whose fields are in another order.
        node = dict(zip(node.fields, node.value, strict=True))
    return with_children(node, lambda _, member: _with_json_tensors(member))
