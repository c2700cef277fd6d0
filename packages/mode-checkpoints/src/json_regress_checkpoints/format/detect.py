"""Which files and values are recordings, told without importing numpy."""

from collections.abc import Mapping

import msgspec

from json_regress.plugin import JSON_LINES, Source
from json_regress.values import is_array, item_of
from json_regress_tensor.formats import MAX_HEADER_BYTES, starts_as_safetensors

SUFFIX = ".safetensors"
MANIFEST_KEY = "json-regress-checkpoints"
"""The member of a recording's `__metadata__` that holds its manifest, as JSON text."""


def is_safetensors(source: Source) -> bool:
    """By the name or else, as for a pipe, by how it starts."""
    if source.in_memory or source.is_folder or source.has_text_suffix(".json", *JSON_LINES):
        return False
    with source.open() as file:
        return source.has_suffix(SUFFIX) or starts_as_safetensors(file.read(9))


def is_binary_recording(source: Source) -> bool:
    """Whether it is a safetensors file with a manifest. One that is cut short may be."""
    if not is_safetensors(source):
        return False
    with source.open() as file:
        length = int.from_bytes(file.read(8), "little")
        header = file.read(length) if length <= min(source.size(), MAX_HEADER_BYTES) else b""
    return MANIFEST_KEY.encode() in header and MANIFEST_KEY in _members(_members(header).get("__metadata__"))


def is_json_recording(source: Source) -> bool:
    """Whether it is a JSON file with a recording's members, well formed or not."""
    from json_regress.jsontext import read_data

    if not source.has_text_suffix(".json") or source.is_folder:
        return False
    return _members(read_data(source)).keys() >= {"metadata", "checkpoints"}


def arrays_in(value: object) -> dict[int, object]:
    """The arrays that a recording in memory has in place of JSON tensors, by checkpoint index."""
    checkpoints = _item(value, "checkpoints")
    tensors = [_item(each, "tensor") for each in checkpoints] if isinstance(checkpoints, list | tuple) else []
    return {index: tensor for index, tensor in enumerate(tensors) if is_array(tensor)}


def _item(value: object, key: str) -> object:
    """Any value is asked. Looking up a key that a mapping does not list may raise, or make a new item."""
    if isinstance(value, dict):
        return dict.get(value, key)
    is_listed = isinstance(value, Mapping) and any(type(each) is str and each == key for each in value)
    return item_of(value, key) if is_listed else None


def _members(text: bytes | msgspec.Raw | None) -> dict[str, msgspec.Raw]:
    try:
        return msgspec.json.decode(text or b"{}", type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return {}
