"""Reading and checking a recording: a safetensors file, a JSON file, or a value in memory."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np

from json_regress.jsontext import check_json, check_unique_keys, nonfinite, parse_strict, paused_gc, read_data
from json_regress.plugin import Executor, Failure, Source
from json_regress.values import walk
from json_regress_checkpoints.format.detect import MANIFEST_KEY, arrays_in, is_safetensors
from json_regress_checkpoints.format.manifest import (
    END_TO_END,
    Entry,
    Manifest,
    OrderChecker,
    Position,
    check_convertible,
    check_metadata,
)
from json_regress_checkpoints.format.padding import Padding
from json_regress_tensor.api import Array, ArrayTensor, Outcome, Tensor, as_array
from json_regress_tensor.formats.json_tensors import (
    BadTensor,
    BareJsonTensor,
    JsonTensor,
    TensorColumn,
    check_around,
    decode_json,
    other_members,
    parse_tensors,
)
from json_regress_tensor.formats.safetensors import read_safetensors
from json_regress_tensor.model.tensors import Unreadable

_STAND_IN = {"shape": [0], "dtype": "float32", "data": []}
_WholeFloat = Annotated[float, msgspec.Meta(ge=0, lt=2**53, multiple_of=1)]
"""Some programs write every number with a point."""


class _Checkpoint(Position, kw_only=True, gc=False):
    step: Annotated[int, msgspec.Meta(ge=0)] | _WholeFloat  # type: ignore[assignment]
    tensor: JsonTensor


class _BareCheckpoint(_Checkpoint, kw_only=True, gc=False):
    tensor: BareJsonTensor


class _UnparsedCheckpoint(_Checkpoint, kw_only=True, gc=False):
    tensor: msgspec.Raw  # type: ignore[assignment]


class Recording(msgspec.Struct, frozen=True):
    """One run of a model. `positions` and `tensors` are in execution order."""

    source: Source
    metadata: dict[str, object]
    positions: Sequence[Position]
    tensors: list[Tensor] | TensorColumn
    masks: list[Array]
    """Each of shape (batch, tokens), and true at padding."""
    other_members: dict[int, dict[str, str]] = {}
    """By checkpoint index, the JSON text of what stands beside a tensor's shape, dtype and data."""
    file_metadata: dict[str, str] | None = None
    """The `__metadata__` of a safetensors file, without the manifest. None for any other form."""
    followed: bool = False
    """Whether this is a reference that followed a port, and so carries its own limits."""
    passed: dict[str, Outcome] = {}
    """By id, the checkpoints that passed while they were recorded. No file holds this, so a recording that
    has it is given to the comparison as a value."""

    def padding(self, index: int) -> Array | None:
        """An array that broadcasts to this checkpoint's shape and is true at padding, if it has any."""
        entry = self.positions[index].padding
        if entry is None:
            return None
        if entry.mask >= len(self.masks):
            raise ValueError(f"there is no mask {entry.mask}")
        padding = Padding(self.masks[entry.mask], entry.token_axis, entry.batch_axis)
        return padding.positions(self.tensors[index].shape)


def read_both(expected: Source, actual: Source, executor: Executor) -> tuple[Recording, Recording]:
    """Two JSON files are parsed side by side. Of a safetensors file only the header is read here."""
    if any(source.in_memory or is_safetensors(source) for source in (expected, actual)):
        return read_recording(expected), read_recording(actual)
    recordings = list(executor.map(read_recording, (expected, actual), expected.size() + actual.size()))
    return recordings[0], recordings[1]


def read_recording(source: Source) -> Recording:
    """Raises a `Failure` that names the place, unless all of the recording keeps to the contract."""
    if isinstance(source.value, Recording):
        return source.value
    with paused_gc():
        if is_safetensors(source):
            recording = _read_safetensors(source)
        elif source.in_memory:
            recording = _read_value(source)
        else:
            recording = _read_text(read_data(source), source)
    order = OrderChecker()
    for index, position in enumerate(recording.positions):
        try:
            order.admit(position)
            if position.padding is not None:
                recording.padding(index)  # It raises unless the mask fits the tensor.
        except ValueError as error:
            raise _invalid(source, f"/checkpoints/{index}", str(error)) from None
    return recording


def _read_text(text: bytes, source: Source) -> Recording:
    manifest, members = _decode(text, source)
    written = [checkpoint.tensor for checkpoint in manifest.checkpoints]
    check_around(text, written, source)
    metadata = _metadata(manifest.metadata, source)
    try:
        column = parse_tensors(written)
    except BadTensor as bad:
        check_json(text, source)
        layer = manifest.checkpoints[bad.index].layer
        raise _invalid(source, f"/checkpoints/{bad.index}/tensor", f"layer {layer!r}: {bad.cause}") from None
    # New positions, since the decoded ones keep the whole text alive.
    positions = [
        Position(
            c.id,
            c.episode_id,
            int(c.step),
            c.layer,
            c.padding,
            c.feeds,
            c.limit,
            c.partner,
            c.module,
            c.whole,
        )
        for c in manifest.checkpoints
    ]
    if nonfinite.has_stand_in(text):  # A bare NaN or Infinity was read as a string that stands for it.
        for index, position in enumerate(positions):
            if any(map(nonfinite.is_stand_in, (position.id, position.episode_id, position.layer))):
                raise _invalid(source, f"/checkpoints/{index}", "id, episode_id and layer must be strings")
    beside = {index: found for index, tensor in enumerate(members) if (found := other_members(tensor))}
    masks = _masks(manifest, source)
    return Recording(source, metadata, positions, column, masks, beside, followed=manifest.followed)


def _decode(text: bytes, source: Source) -> tuple[Manifest[Any], list[msgspec.Raw]]:
    """The manifest with its tensors and, if any tensor has other members, the text of each."""
    try:
        try:
            return msgspec.json.decode(text, type=Manifest[_BareCheckpoint]), []
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            manifest = decode_json(text, msgspec.json.Decoder(Manifest[_Checkpoint]), source)
    except msgspec.ValidationError as error:
        raise source.failure("invalid_input", f"it is not a recording of checkpoints: {error}") from None
    unparsed = msgspec.json.decode(text, type=Manifest[_UnparsedCheckpoint])
    return manifest, [checkpoint.tensor for checkpoint in unparsed.checkpoints]


def _read_value(source: Source) -> Recording:
    """A value is checked as its JSON would be, with a stand-in for each array."""
    value, arrays = source.value, arrays_in(source.value)
    try:
        check_convertible(_metadata_in(value))
    except ValueError as error:
        raise _invalid(source, "/metadata", str(error)) from None
    if arrays:
        checkpoints = enumerate(value["checkpoints"])
        value = {
            **value,
            "checkpoints": [{**c, "tensor": _STAND_IN} if i in arrays else c for i, c in checkpoints],
        }
    recording = _read_text(read_data(msgspec.structs.replace(source, value=value)), source)
    tensors = [recording.tensors[index] for index in range(len(recording.positions))]
    for index, array in arrays.items():
        try:
            tensors[index] = ArrayTensor(as_array(array))
        except ValueError as error:
            raise _invalid(source, f"/checkpoints/{index}/tensor", str(error)) from None
    return msgspec.structs.replace(recording, source=source, tensors=tensors)


def _metadata_in(value: object) -> object:
    """The member `metadata` of a recording in memory, which may be any mapping or a dataclass."""
    if type(value) is dict:
        return value.get("metadata")
    root = walk(value).root
    return root.get("metadata") if isinstance(root, dict) else None


def _read_safetensors(source: Source) -> Recording:
    stored, file_metadata = read_safetensors(source)
    if MANIFEST_KEY not in file_metadata:
        raise source.failure(
            "invalid_input", "it has no checkpoint manifest; mode 'tensor' compares such files"
        )
    text = file_metadata.pop(MANIFEST_KEY).encode()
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
            raise _invalid(source, f"/checkpoints/{index}/tensor", f"id {position.id!r}: {tensor.cause}")
        tensors.append(tensor)
    if unlisted := stored.keys() - {position.id for position in manifest.checkpoints}:
        raise source.failure("invalid_input", f"its manifest does not list the tensor {min(unlisted)!r}")
    metadata, masks = _metadata(manifest.metadata, source), _masks(manifest, source)
    return Recording(
        source,
        metadata,
        manifest.checkpoints,
        tensors,
        masks,
        file_metadata=file_metadata,
        followed=manifest.followed,
    )


def _metadata(text: msgspec.Raw, source: Source) -> dict[str, object]:
    if nonfinite.has_stand_in(bytes(text)):
        raise _invalid(source, "/metadata", "only a tensor's data may hold NaN and infinity")
    metadata = parse_strict(bytes(text), source)
    if not isinstance(metadata, dict):
        raise _invalid(source, "/metadata", "it must be an object")
    try:
        check_metadata(metadata)
    except ValueError as error:
        raise _invalid(source, "/metadata", str(error)) from None
    return metadata


def _masks(manifest: Manifest[Entry], source: Source) -> list[Array]:
    for index, rows in enumerate(manifest.masks):
        # A mask with no token would leave nothing of its checkpoints to compare.
        if len(set(map(len, rows))) != 1 or not (any(map(any, rows)) or _is_for_cache(manifest, index)):
            raise _invalid(source, f"/masks/{index}", "a mask needs rows of one length, and a token")
    return [np.array(rows) == 0 for rows in manifest.masks]


def _is_for_cache(manifest: Manifest[Entry], mask: int) -> bool:
    """Whether only a cache has this mask. That of a sliding window may hold nothing but padding."""
    layers = [each.layer for each in manifest.checkpoints if each.padding and each.padding.mask == mask]
    return bool(layers) and all(layer.startswith(f"{END_TO_END}:cache:") for layer in layers)


def _invalid(source: Source, path: str, cause: str) -> Failure:
    return source.failure("invalid_input", f"at {path}: {cause}", path=path)
