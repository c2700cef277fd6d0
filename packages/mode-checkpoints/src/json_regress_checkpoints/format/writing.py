"""The recording format: a safetensors file whose tensors are named by checkpoint id."""

from collections.abc import Mapping, Sequence

import msgspec

from json_regress.jsontext import encode_value
from json_regress.plugin import Source, Stored
from json_regress_checkpoints.format.detect import MANIFEST_KEY, SUFFIX, arrays_in
from json_regress_checkpoints.format.manifest import Manifest, Position, check_metadata
from json_regress_checkpoints.format.reading import read_recording
from json_regress_tensor.api import as_array, safetensors_file


def file_metadata(metadata: Mapping[str, object], positions: Sequence[Position]) -> dict[str, str]:
    """A recording's `__metadata__`. `positions` are in execution order."""
    check_metadata(metadata)
    manifest = Manifest(
        1,
        msgspec.Raw(encode_value(metadata, Source("metadata", "the metadata"))),
        [Position(position.id, *position.place) for position in positions],
    )
    return {MANIFEST_KEY: msgspec.json.encode(manifest).decode()}


def store(source: Source) -> Stored | None:
    """A bundle of arrays as a recording. Core stores a bundle of JSON tensors as JSON."""
    given = arrays_in(source.value)
    if not given:
        return None
    bundle = read_recording(source)
    if len(given) < len(bundle.positions):
        raise source.failure("invalid_input", "to be stored, a bundle holds arrays or JSON tensors, not both")
    arrays = {bundle.positions[index].id: as_array(value) for index, value in given.items()}
    try:
        return Stored(SUFFIX, safetensors_file(arrays, file_metadata(bundle.metadata, bundle.positions)))
    except ValueError as error:
        raise source.failure("invalid_input", str(error)) from None
