"""Reading and checking a bundle: a JSON file, a recording, or a value in memory."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import msgspec

from json_regress.jsontext import check_json, check_unique_keys, parse_strict, paused_gc, read_json
from json_regress.plugin import Executor, Failure, Source
from json_regress_checkpoints.format.detect import MANIFEST_KEY, arrays_in, is_safetensors
from json_regress_checkpoints.format.manifest import Manifest, Position, Sequencer, check_metadata
from json_regress_tensor.api import (
    ArrayTensor,
    BadTensor,
    JsonTensor,
    Tensor,
    TensorColumn,
    Unreadable,
    as_array,
    check_around,
    decode_json,
    parse_tensors,
    read_safetensors,
)

_STAND_IN = {"shape": [0], "dtype": "float32", "data": []}
_WholeFloat = Annotated[float, msgspec.Meta(ge=0, lt=2**53, multiple_of=1)]
"""Some programs write every number with a point."""


class _Checkpoint(Position, gc=False):
    step: Annotated[int, msgspec.Meta(ge=0)] | _WholeFloat  # type: ignore[assignment]
    tensor: JsonTensor


class Recording(NamedTuple):
    source: Source
    metadata: dict[str, object]
    positions: Sequence[Position]
    tensors: list[Tensor] | TensorColumn


def read_both(expected: Source, actual: Source, executor: Executor) -> tuple[Recording, Recording]:
    """Two JSON files are parsed side by side. Of a recording only the header is read here."""
    if any(source.in_memory or is_safetensors(source) for source in (expected, actual)):
        return read_recording(expected), read_recording(actual)
    first, second = executor.map(read_recording, (expected, actual), expected.size() + actual.size())
    return first, second


def read_recording(source: Source) -> Recording:
    with paused_gc():
        if is_safetensors(source):
            bundle = _read_safetensors(source)
        else:
            bundle = _read_value(source) if source.in_memory else _read_text(read_json(source), source)
    admit = Sequencer().admit
    for index, position in enumerate(bundle.positions):
        try:
            admit(position)
        except ValueError as error:
            raise _breach(source, f"/checkpoints/{index}", str(error)) from None
    return bundle


def _read_text(text: bytes, source: Source) -> Recording:
    try:
        manifest = decode_json(text, msgspec.json.Decoder(Manifest[_Checkpoint]), source)
    except msgspec.ValidationError as error:
        raise source.failure("invalid_input", f"it is not a checkpoint bundle: {error}") from None
    written = [checkpoint.tensor for checkpoint in manifest.checkpoints]
    check_around(text, written, source)
    metadata = _metadata(manifest.metadata, source)
    try:
        column = parse_tensors(written)
    except BadTensor as bad:
        check_json(text, source)
        layer = manifest.checkpoints[bad.index].layer
        raise _breach(source, f"/checkpoints/{bad.index}/tensor", f"layer {layer!r}: {bad.cause}") from None
    # New positions, since the decoded ones keep the whole text alive.
    positions = [Position(c.id, c.episode_id, int(c.step), c.layer) for c in manifest.checkpoints]
    return Recording(source, metadata, positions, column)


def _read_value(source: Source) -> Recording:
    """A value is checked as its JSON would be, with a stand-in for each array."""
    value, arrays = source.value, arrays_in(source.value)
    if arrays:
        checkpoints = enumerate(value["checkpoints"])
        value = {
            **value,
            "checkpoints": [{**c, "tensor": _STAND_IN} if i in arrays else c for i, c in checkpoints],
        }
    bundle = _read_text(read_json(msgspec.structs.replace(source, value=value)), source)
    tensors = [bundle.tensors[index] for index in range(len(bundle.positions))]
    for index, array in arrays.items():
        try:
            tensors[index] = ArrayTensor(as_array(array))
        except ValueError as error:
            raise _breach(source, f"/checkpoints/{index}/tensor", str(error)) from None
    return bundle._replace(source=source, tensors=tensors)


def _read_safetensors(source: Source) -> Recording:
    stored, file_metadata = read_safetensors(source)
    if MANIFEST_KEY not in file_metadata:
        raise source.failure(
            "invalid_input", "it has no checkpoint manifest; mode 'tensor' compares such files"
        )
    text = file_metadata[MANIFEST_KEY].encode()
    inside = msgspec.structs.replace(source, name="its manifest is malformed")
    try:
        manifest = msgspec.json.decode(text, type=Manifest[Position])
        check_json(text, inside)
        check_unique_keys(text, inside)
    except (Failure, msgspec.DecodeError, RecursionError) as error:
        cause = str(error).removeprefix(f"{inside.name}: ")
        raise source.failure("invalid_input", f"{inside.name}: {cause}") from None
    tensors = []
    for index, position in enumerate(manifest.checkpoints):
        tensor = stored.get(position.id) or Unreadable("the file has no tensor of that name")
        if isinstance(tensor, Unreadable):
            raise _breach(source, f"/checkpoints/{index}/tensor", f"id {position.id!r}: {tensor.cause}")
        tensors.append(tensor)
    if unlisted := stored.keys() - {position.id for position in manifest.checkpoints}:
        raise source.failure("invalid_input", f"its manifest does not list the tensor {min(unlisted)!r}")
    return Recording(source, _metadata(manifest.metadata, source), manifest.checkpoints, tensors)


def _metadata(text: msgspec.Raw, source: Source) -> dict[str, object]:
    metadata = parse_strict(bytes(text), source)
    if not isinstance(metadata, dict):
        raise _breach(source, "/metadata", "it must be an object")
    try:
        check_metadata(metadata)
    except ValueError as error:
        raise _breach(source, "/metadata", str(error)) from None
    return metadata


def _breach(source: Source, path: str, cause: str) -> Failure:
    return source.failure("invalid_input", f"at {path}: {cause}", path=path)
