"""The recording format: a safetensors file whose tensors are named by checkpoint id."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from json_regress.jsontext import encode_value
from json_regress.plugin import Source, Stored
from json_regress_checkpoints.bundle import read_bundle
from json_regress_checkpoints.formats import MANIFEST_KEY, SUFFIX, arrays_in
from json_regress_checkpoints.manifest import Manifest, Position, check_metadata
from json_regress_tensor.library import as_array, safetensors_data, safetensors_header

Layout = tuple[str, str, tuple[int, ...]]
"""A tensor's name, dtype and shape."""


def recording_header(
    metadata: Mapping[str, object], positions: Sequence[Position], layouts: Iterable[Layout]
) -> bytes:
    """What precedes the data. `positions` are in execution order, and `layouts` in the data's order."""
    check_metadata(metadata)
    manifest = Manifest(
        1,
        msgspec.Raw(encode_value(metadata, Source("metadata", "the metadata"))),
        [Position(position.id, *position.place) for position in positions],
    )
    return safetensors_header(layouts, {MANIFEST_KEY: msgspec.json.encode(manifest).decode()})


def store(source: Source) -> Stored | None:
    """A bundle of arrays as a recording. Core stores a bundle of JSON tensors as JSON."""
    given = arrays_in(source.value)
    if not given:
        return None
    bundle = read_bundle(source)
    if len(given) < len(bundle.positions):
        raise source.failure("invalid_input", "to be stored, a bundle holds arrays or JSON tensors, not both")
    arrays = [(bundle.positions[index].id, as_array(value)) for index, value in given.items()]
    arrays.sort(key=lambda named: -named[1].itemsize)  # Widest first keeps every tensor aligned.
    layouts = ((name, array.dtype.name, array.shape) for name, array in arrays)
    try:
        header = recording_header(bundle.metadata, bundle.positions, layouts)
    except ValueError as error:
        raise source.failure("invalid_input", str(error)) from None
    return Stored(SUFFIX, itertools.chain([header], (safetensors_data(array) for _, array in arrays)))
