"""Steps in memory, whose tensors may be arrays."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import msgspec

from json_regress.jsontext import MAX_DEPTH, encode_value
from json_regress.plugin import Source, Stored
from json_regress_tensor.api import as_array, is_array, is_json_tensor, is_whole, label_of
from json_regress_trajectory.contract import Breach
from json_regress_trajectory.steps import TENSOR_FIELDS


def with_json_tensors(source: Source) -> object:
    """The source's steps, with each array of a tensor field as `{shape, dtype, data}`."""
    if not isinstance(source.value, list | tuple):
        return source.value
    steps = []
    for row, step in enumerate(source.value):
        if dataclasses.is_dataclass(step):
            step = {field.name: getattr(step, field.name) for field in dataclasses.fields(step)}
        try:
            if isinstance(step, Mapping):
                step = {
                    **step,
                    **{field: _converted(step[field], MAX_DEPTH) for field in TENSOR_FIELDS if field in step},
                }
        except ValueError as error:
            raise Breach(row, str(error), code="invalid_input").failure(source) from None
        steps.append(step)
    return steps


def store(source: Source) -> Stored | None:
    """One step on each line, so that a change to a baseline is a readable diff."""
    steps = with_json_tensors(source)
    if not isinstance(steps, list):
        return None
    rows = msgspec.json.decode(encode_value(steps, source), type=list[msgspec.Raw])
    return Stored(".json", [b"[\n", b",\n".join(rows), b"\n]\n"])


def _converted(value: Any, depth_left: int) -> Any:
    if is_json_tensor(value):
        return value
    if is_array(value):
        array = as_array(value)
        label = label_of(array.dtype)
        if array.dtype.kind == "c":
            raise ValueError("a trajectory cannot hold complex numbers")
        data = (array if is_whole(label) else array.astype(float)).ravel().tolist()
        return {"shape": array.shape, "dtype": label, "data": data}
    if not depth_left:
        raise ValueError(f"tensors nest more than {MAX_DEPTH} deep")
    if isinstance(value, Mapping):
        return {key: _converted(member, depth_left - 1) for key, member in value.items()}
    return (
        [_converted(member, depth_left - 1) for member in value] if isinstance(value, list | tuple) else value
    )
