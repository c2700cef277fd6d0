"""The index of a sharded checkpoint, which names the file that holds each tensor.

    {"metadata": {"total_size": 8}, "weight_map": {"wte.weight": "model-00001-of-00002.safetensors"}}

It stands for its shards. Compared as plain JSON it would match however the weights differ.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from json_regress import canonical
from json_regress.inputs import open_text
from json_regress.jsontext import parse_strict, read_json
from json_regress.plugin import Failure, Source
from json_regress_tensor.formats import TensorFile

SECTION = "__index__"
"""The index's own metadata is compared under names that start with this."""
# These follow from the tensors, which are compared themselves.
_BOOKKEEPING = ("total_size", "total_parameters")
_SHARD_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".npz", ".msgpack", ".h5")
_KEY = b'"weight_map"'
_SEARCHED_BYTES = 64 << 10
_END_BYTES = 4 << 10
_SEARCHED_NAMES = 2000


class Index(msgspec.Struct, frozen=True):
    weight_map: dict[str, str]
    metadata: dict[str, object]
    """The members of `metadata` and any others beside it, without the bookkeeping."""

    @property
    def files(self) -> list[str]:
        return sorted(set(self.weight_map.values()))


def may_be_index(source: Source) -> bool:
    """Whether the name alone allows it."""
    # In a directory the shards are compared even if their index is not recognised, so the many other
    # JSON files there need not be opened.
    return source.has_text_suffix(".json") and (not source.member or "index" in source.member.lower())


def is_index(source: Source) -> bool:
    """Whether a JSON file of any name has a `weight_map` that names files of weights."""
    if not may_be_index(source):
        return False
    assert source.path is not None
    try:
        if not (_is_worth_reading(source) and _has_key_of_map(source)):
            return False
        members = msgspec.json.decode(read_json(source), type=dict[str, msgspec.Raw])
        weight_map = msgspec.json.decode(members.get("weight_map", b"{}"), type=dict[str, str])
    except (Failure, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return False
    if ".index." in source.path.name.lower():
        return bool(weight_map)
    return any(name.lower().endswith(_SHARD_SUFFIXES) for name in weight_map.values())


def _has_key_of_map(source: Source) -> bool:
    """The text is searched in small blocks, which is several times as quick as holding all of it."""
    with open_text(source) as text:
        end = b""
        while block := text.read(_SEARCHED_BYTES):
            if _KEY in block or _KEY in end + block[: len(_KEY)]:
                return True
            end = block[-len(_KEY) :]
    return False


def _is_worth_reading(source: Source) -> bool:
    """Most large JSON files are data, and choosing their mode must not cost a pass over them."""
    assert source.path is not None
    with open_text(source) as text:
        start = text.read(_SEARCHED_BYTES)
    if "index" in source.path.name.lower() or _KEY in start:
        return True
    if len(start) < _SEARCHED_BYTES:
        return False
    try:
        # An index whose shards are missing must be an error too, and its map is likely to end the file.
        with source.path.open("rb") as file:
            file.seek(max(source.path.stat().st_size - _END_BYTES, 0))
            end = file.read().lower()
        if any(f'{suffix}"'.encode() in end for suffix in _SHARD_SUFFIXES):
            return True
    except OSError:
        return False
    return source.fetch is not None or _may_hold_shards(source.path.parent)


def _may_hold_shards(folder: Path) -> bool:
    """False only if no file in or below the folder is named like a shard. A large tree is not searched."""
    seen = 0
    for _, folders, files in os.walk(folder, followlinks=True):
        seen += len(folders) + len(files)
        if seen > _SEARCHED_NAMES or any(name.lower().endswith(_SHARD_SUFFIXES) for name in files):
            return True
    return False


def name_in_one_file(index: Source) -> str | None:
    """What the shards would be called as one file, or None if this is no index.

    That is `model.safetensors` for `model.safetensors.index.json`, and `model.fp16.safetensors` for its
    variant. An index with any other name, such as `weights.json`, takes the suffix of its shards.
    """
    assert index.path is not None
    match = re.fullmatch(r"(.+)(\.[^.]+)\.index(\.[^.]+)?\.json", index.path.name)
    if match and match[2] in _SHARD_SUFFIXES:
        return f"{match[1]}{match[3] or ''}{match[2]}"
    if not is_index(index):
        return None
    stem = re.sub(r"(?i)(\.index)?\.json(\.\w+)?$", "", index.path.name)
    try:
        suffixes = {os.path.splitext(shard)[1].lower() for shard in read_index(index).files}
    except Failure:
        return None  # The comparison says what is wrong with it.
    return stem + next((suffix for suffix in _SHARD_SUFFIXES if suffix in suffixes), ".safetensors")


def read_index(source: Source) -> Index:
    document = _document(source)
    weight_map = document.pop("weight_map")
    if isinstance(document.get("metadata"), dict):
        inner = document.pop("metadata")
        if clashes := inner.keys() & document.keys():
            raise source.failure("invalid_input", f"{min(clashes)!r} is both in its metadata and beside it")
        document |= {key: value for key, value in inner.items() if key not in _BOOKKEEPING}
    return Index(weight_map, document)


def read_shards(source: Source, read_shard: Callable[[Source], TensorFile]) -> TensorFile:
    """The tensors of all the shards. They and the index must agree both ways, or some would go uncompared."""
    index = read_index(source)
    tensors: dict[str, object] = {}
    metadata_of = {}
    for shard in index.files:
        contents = read_shard(source.sibling(shard))
        for name in contents.tensors:
            if index.weight_map.get(name) != shard:
                cause = f"{shard} holds the tensor {name!r}, which the index does not put there"
                raise source.failure("invalid_input", cause, tensor=name)
        tensors |= contents.tensors
        metadata_of[shard] = contents.metadata
    for name, shard in index.weight_map.items():
        if name not in tensors:
            raise source.failure("invalid_input", f"{shard} does not hold the tensor {name!r}", tensor=name)
    return TensorFile(tensors, {**_merged_metadata(metadata_of), SECTION: index.metadata})


def write_index(source: Source, metadata: Mapping[str, object]) -> bytes:
    """The same index with other metadata."""
    return canonical.dumps({"metadata": metadata, "weight_map": _document(source)["weight_map"]}).encode()


def _merged_metadata(
    metadata_of: Mapping[str, Mapping[str, Mapping[str, object]]],
) -> dict[str, dict[str, object]]:
    """The shards' metadata as one file would have it. A key on which they disagree has a value for each."""
    merged: dict[str, dict[str, object]] = {}
    values_of: dict[tuple[str, str], dict[str, object]] = defaultdict(dict)
    for shard, metadata in metadata_of.items():
        for section, entries in metadata.items():
            merged.setdefault(section, {})
            for key, value in entries.items():
                values_of[section, key][shard] = value
    for (section, key), by_shard in values_of.items():
        first, *others = by_shard.values()
        merged[section][key] = first if all(other == first for other in others) else by_shard
    return merged


def _document(source: Source) -> dict[str, Any]:
    document = parse_strict(read_json(source), source)
    if isinstance(document, dict):
        weight_map = document.get("weight_map")
        if isinstance(weight_map, dict) and all(isinstance(name, str) for name in weight_map.values()):
            return document
    raise source.failure("invalid_input", "an index needs a weight_map from tensor names to file names")
