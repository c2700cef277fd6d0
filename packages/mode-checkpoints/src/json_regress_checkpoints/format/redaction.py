"""A recording without what the rules ignore, for a baseline or a failure bundle.

An ignored checkpoint keeps its position, which the report counts, and gets an empty tensor. If the
layer is compared again later, that is a shape mismatch, where zeros might have been a match.
"""

import contextlib
from collections import defaultdict
from typing import NamedTuple

import msgspec

from json_regress.canonical import dumps_line
from json_regress.jsontext import nonfinite, read_data
from json_regress.plugin import Failure, Source, Stored
from json_regress_checkpoints.format.detect import MANIFEST_KEY, SUFFIX
from json_regress_checkpoints.format.manifest import REQUIRED_METADATA, shared_prefixes, without_wrappers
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


def refuse_one_sided_ignore(expected: Recording, actual: Recording, names: Names) -> None:
    """Raise `Failure` if the rules ignore a layer on one side, and miss its partner on the other.

    `base_model.model.h.0` would leave `h.0` unjudged, and in a bundle. To ignore that too could leave out
    far more than was meant, as `base_model*` would.
    """
    expected_layers = _layers(expected, names, renames=False)
    actual_layers = _layers(actual, names, renames=True)
    prefix = _own_wrapper(expected_layers, actual_layers)
    by_name = defaultdict(list)
    for layer in expected_layers:
        by_name[layer.plain].append(layer)
    for layer in actual_layers:
        for partner in by_name.get(layer.plain.removeprefix(prefix), ()):
            if layer.is_ignored == partner.is_ignored:
                continue
            ignored, kept = (layer, partner) if layer.is_ignored else (partner, layer)
            advice = f"ignore {partner.plain!r} instead, which leaves out both"
            if layer.plain != partner.plain:
                advice = f"to leave it out, ignore both {partner.plain!r} and {layer.plain!r}"
            raise Failure(
                "invalid_rules",
                f"the rules ignore {ignored.written!r} but not {kept.written!r}, which is the same layer on "
                f"the other side; {advice}",
            )


class _Layer(NamedTuple):
    written: str
    plain: str
    """Its name after `rename`, and without the wrappers of libraries."""
    is_ignored: bool


def _layers(recording: Recording, names: Names, *, renames: bool) -> list[_Layer]:
    layers = []
    for written in dict.fromkeys(position.layer for position in recording.positions):
        renamed = names.renamed(written) if renames else written
        layers.append(_Layer(written, without_wrappers(renamed), is_ignored(names, written, renamed)))
    return layers


def _own_wrapper(expected: list[_Layer], actual: list[_Layer]) -> str:
    """What a user's own wrapper puts before the actual names: the prefix without which most of them pair."""
    wanted = {layer.plain for layer in expected}
    # The wrapper may have modules of its own beside the model, which the rules ignore.
    prefixes = shared_prefixes(layer.plain for layer in actual)
    prefixes += shared_prefixes(layer.plain for layer in actual if not layer.is_ignored)
    return max(prefixes, key=lambda prefix: len(wanted & {one.plain.removeprefix(prefix) for one in actual}))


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


def redact(source: Source, rules: CheckpointRules, other: Source | None = None) -> Stored | None:
    """The file again, or None if nothing in it is ignored.

    Raises `Failure` if it is no valid recording, or holds a layer that the rules ignore only in `other`.
    """
    # The required fields say which run this is, and a reviewer needs them even where they may vary.
    keys = [key for key in rules.variable_metadata if key not in REQUIRED_METADATA]
    if not (rules.ignores_values or keys):
        return None
    recording, names = read_recording(source), Names(rules)
    if rules.ignores_values and (opposite := _read_if_valid(other)):
        expected, actual = (recording, opposite) if source.side == "expected" else (opposite, recording)
        refuse_one_sided_ignore(expected, actual, names)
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


def _read_if_valid(source: Source | None) -> Recording | None:
    with contextlib.suppress(Failure):
        return None if source is None else read_recording(source)
    return None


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
