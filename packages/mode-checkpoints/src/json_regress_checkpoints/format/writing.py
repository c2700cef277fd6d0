"""Writing a recording as a safetensors file, whose tensors are named by checkpoint id."""

from collections.abc import Mapping

import msgspec

from json_regress.jsontext import encode_value
from json_regress.plugin import Source, Stored
from json_regress_checkpoints.format.detect import MANIFEST_KEY, SUFFIX, arrays_in
from json_regress_checkpoints.format.manifest import (
    Manifest,
    Mask,
    Position,
    check_convertible,
    check_metadata,
)
from json_regress_checkpoints.format.reading import read_recording
from json_regress_tensor.api import as_array
from json_regress_tensor.formats.safetensors import safetensors_file


def manifest_metadata(
    metadata: Mapping[str, object], positions: list[Position], masks: list[Mask], followed: bool = False
) -> dict[str, str]:
    """The file's `__metadata__`. `positions` are in execution order."""
    check_metadata(metadata)
    check_convertible(metadata)
    text = msgspec.Raw(encode_value(metadata, Source("metadata", "the metadata")))
    return {MANIFEST_KEY: msgspec.json.encode(Manifest(1, text, positions, masks, followed)).decode()}


def store(source: Source) -> Stored | None:
    """A recording in memory that holds arrays, as a file. Core stores one of JSON tensors as JSON."""
    given = arrays_in(source.value)
    if not given:
        return None
    recording = read_recording(source)
    if len(given) < len(recording.positions):
        cause = "to be stored, a recording holds arrays or JSON tensors, not both"
        raise source.failure("invalid_input", cause)
    arrays = {recording.positions[index].id: as_array(value) for index, value in given.items()}
    masks = [(~is_padding).astype(int).tolist() for is_padding in recording.masks]
    try:
        metadata = manifest_metadata(recording.metadata, list(recording.positions), masks, recording.followed)
        return Stored(SUFFIX, safetensors_file(arrays, metadata))
    except ValueError as error:
        raise source.failure("invalid_input", str(error)) from None
