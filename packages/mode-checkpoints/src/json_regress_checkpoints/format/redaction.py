"""A recording without what the rules ignore, for a baseline or a failure bundle.

An ignored checkpoint keeps its position, which the report counts, and gets an empty tensor. If the
layer is compared again later, that is a shape mismatch, where zeros might have been a match.
"""

import msgspec

from json_regress.canonical import dumps_line
from json_regress.jsontext import nonfinite, read_data
from json_regress.plugin import Source, Stored
from json_regress_checkpoints.format.detect import MANIFEST_KEY, SUFFIX
from json_regress_checkpoints.format.manifest import REQUIRED_METADATA, without_wrappers
from json_regress_checkpoints.format.reading import Recording, read_recording
from json_regress_checkpoints.rules import CheckpointRules, member_name, metadata_name
from json_regress_tensor.api import Names
from json_regress_tensor.formats.safetensors import read_safetensors, rewrite_safetensors
from json_regress_tensor.model.tensors import PLACEHOLDER

_Members = dict[str, msgspec.Raw]
_HIDDEN = "(ignored)"
_HIDDEN_JSON = msgspec.Raw(msgspec.json.encode(_HIDDEN))
_EMPTY_TENSOR = msgspec.Raw(b'{"shape":[0],"dtype":"uint8","data":[]}')


def is_ignored(names: Names, *spellings: str) -> bool:
    """Whether the rules ignore a layer, given its name as it was recorded and any that `rename` gives it.

    Layers pair through wrappers, so ignoring `h.0` must leave out `_orig_mod.h.0` too.
    """
    return any(map(names.ignores, {*spellings, without_wrappers(spellings[-1])}))


def compared_file_metadata(file_metadata: dict[str, str], names: Names) -> dict[str, str]:
    """A safetensors file's `__metadata__` less what is ignored, which may be a part of a member's JSON."""
    return {
        key: str(names.without_ignored(metadata_name(key), text))
        for key, text in file_metadata.items()
        if not names.ignores(metadata_name(key))
    }


def compared_metadata(recording: Recording, names: Names) -> dict[str, object]:
    """The metadata less what is ignored as `metadata.KEY`. The required fields always say which run it is."""
    return {
        key: names.without_ignored(f"metadata.{key}", value)
        for key, value in recording.metadata.items()
        if key in REQUIRED_METADATA or not names.ignores(f"metadata.{key}")
    }


def redact(source: Source, rules: CheckpointRules) -> Stored | None:
    """The file again, or None if nothing in it is ignored. Raises `Failure` if it is no valid recording."""
    # The required fields say which run this is, and a reviewer needs them even where they may vary.
    keys = [key for key in rules.variable_metadata if key not in REQUIRED_METADATA]
    if not (rules.ignores_values or keys):
        return None
    recording, names = read_recording(source), Names(rules)
    # Each layer by its own name and by the one that it pairs under. Only the actual side is renamed.
    layers = [
        (position.layer, position.layer if source.side == "expected" else names.renamed(position.layer))
        for position in recording.positions
    ]
    ignored = [index for index, both in enumerate(layers) if is_ignored(names, *both)]
    members = [
        (index, member)
        for index, beside in recording.other_members.items()
        for member, text in beside.items()
        if is_ignored(names, name := member_name(layers[index][1], member))
        or names.ignores_within(name, text)
    ]
    kept = compared_metadata(recording, names) | dict.fromkeys(keys, _HIDDEN)
    changed = {
        key: msgspec.Raw(dumps_line(kept.get(key, _HIDDEN)))
        for key, value in recording.metadata.items()
        if kept.get(key, _HIDDEN) != value
    }
    file_metadata = recording.file_metadata or {}
    kept_file_metadata = compared_file_metadata(file_metadata, names)
    if not (ignored or members or changed) and kept_file_metadata == file_metadata:
        return None
    if recording.file_metadata is None:
        return Stored(".json", [_redacted(read_data(source), changed, ignored, members), b"\n"])
    tensors, metadata = read_safetensors(source)
    tensors |= {recording.positions[index].id: PLACEHOLDER for index in ignored}
    metadata |= dict.fromkeys(file_metadata, _HIDDEN) | kept_file_metadata
    metadata[MANIFEST_KEY] = _redacted(
        metadata[MANIFEST_KEY].encode(), changed, ignored, [], indent=-1
    ).decode()
    return Stored(SUFFIX, rewrite_safetensors(tensors, metadata))


def _redacted(
    text: bytes, changed: _Members, ignored: list[int], members: list[tuple[int, str]], indent: int = 2
) -> bytes:
    """A JSON recording, or a manifest. What stays is never parsed, so each number keeps its spelling."""
    document = msgspec.json.decode(text, type=_Members)
    metadata = msgspec.json.decode(document["metadata"], type=_Members) | changed
    checkpoints = msgspec.json.decode(document["checkpoints"], type=list[_Members])
    for index, member in members:
        tensor = msgspec.json.decode(checkpoints[index]["tensor"], type=_Members)
        checkpoints[index]["tensor"] = msgspec.Raw(msgspec.json.encode(tensor | {member: _HIDDEN_JSON}))
    for index in ignored:
        checkpoints[index].pop("padding", None)
        if "tensor" in checkpoints[index]:
            checkpoints[index]["tensor"] = _EMPTY_TENSOR
    redacted = msgspec.json.encode({**document, "metadata": metadata, "checkpoints": checkpoints})
    return nonfinite.with_words(msgspec.json.format(redacted, indent=indent))
