"""The safetensors format: a length, a JSON header, and the tensors' bytes back to back.

8 bytes   the header's length, little-endian
header    {"__metadata__": {"format": "pt"}, "w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}}
data      the 8 bytes of w
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any

import msgspec
import numpy as np

from json_regress.jsontext import check_unique_keys
from json_regress.plugin import Source
from json_regress_tensor.formats import MAX_HEADER_BYTES, TensorFile
from json_regress_tensor.formats.signs import hint
from json_regress_tensor.model.dtypes import Array, dtype_of
from json_regress_tensor.model.files import PlainFile
from json_regress_tensor.model.tensors import (
    MAX_AXES,
    Setting,
    SettingValue,
    Shape,
    StoredTensor,
    Tensor,
    Unreadable,
    little_endian_bytes,
    stored_bytes,
)

SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_CODES = {label: code for code, label in SAFETENSORS_DTYPES.items()}
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
METADATA = "__metadata__"
SETTINGS_KEY = "json-regress-settings"
"""Where a baseline keeps its text, `None` and empty containers, as one JSON object."""
# These say which library wrote the file and how large it is, not what it holds.
_BOOKKEEPING = ("format", "total_size")

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class _Entry(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    dtype: str
    shape: Annotated[tuple[_Count, ...], msgspec.Meta(max_length=MAX_AXES)]
    data_offsets: tuple[_Count, _Count]


def read_safetensors(source: Source) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The file's tensors and its `__metadata__`. The header must account for every byte."""
    with source.open() as stream:
        file = PlainFile(source)
        start = stream.read(8)
        length = int.from_bytes(start, "little")
        if length > min(file.size - 8, MAX_HEADER_BYTES):
            stream.seek(0)
            cause = f"a file of {file.size:,} bytes cannot have a header of {length:,}"
            cause += f" (the format's limit is {MAX_HEADER_BYTES:,})" if length <= file.size - 8 else ""
            advice = hint(stream.read(64)) or "; it is cut short, or not safetensors"
            raise source.failure("invalid_input", cause + advice)
        entries, metadata = _parse_header(file.read(stream, 8, length), source)
    elements = {code: _element(code) for code in {entry.dtype for entry in entries.values()}}
    bits = _PACKED_BITS | {code: 8 * e.itemsize for code, e in elements.items() if e is not None}
    _check_layout(entries, bits, file.size - 8 - length, source)
    tensors: dict[str, Tensor] = {}
    for name, entry in entries.items():
        if (element := elements[entry.dtype]) is None:
            tensors[name] = Unreadable(f"its dtype {entry.dtype} packs values into parts of bytes")
        else:
            tensors[name] = StoredTensor(entry.shape, element, file, 8 + length + entry.data_offsets[0])
    return tensors, metadata


def read_contents(source: Source) -> TensorFile:
    """The file's tensors, with a baseline's settings among them, and the rest of its metadata."""
    tensors, metadata = read_safetensors(source)
    try:
        settings = msgspec.json.decode(metadata.pop(SETTINGS_KEY, "{}"), type=dict[str, SettingValue])
    except msgspec.DecodeError as error:
        raise source.failure(
            "invalid_input", f"its metadata {SETTINGS_KEY!r} is malformed: {error}"
        ) from None
    if clashes := settings.keys() & tensors.keys():
        name = min(clashes)
        raise source.failure("invalid_input", f"two entries are both named {name!r}", tensor=name)
    tensors |= {name: Setting(value) for name, value in settings.items()}
    compared = {key: value for key, value in metadata.items() if key not in _BOOKKEEPING}
    return TensorFile(tensors, {METADATA: compared})


def write_contents(contents: TensorFile) -> Iterator[bytes | memoryview]:
    """The file from which `read_contents` gives these contents. Raises ValueError."""
    tensors, settings = {}, {}
    for name, tensor in contents.tensors.items():
        if isinstance(tensor, Setting):
            settings[name] = msgspec.Raw(tensor.json)
        else:
            tensors[name] = tensor
    metadata = {key: str(value) for key, value in contents.metadata.get(METADATA, {}).items()}
    if settings:
        metadata[SETTINGS_KEY] = msgspec.json.encode(settings).decode()
    return rewrite_safetensors(tensors, metadata)


def rewrite_safetensors(
    tensors: Mapping[str, Tensor], metadata: Mapping[str, str]
) -> Iterator[bytes | memoryview]:
    """A whole file, made a block at a time from tensors that may lie in another.

    Args:
        tensors: The tensors by name, as `read_safetensors` gives them.
        metadata: The file's `__metadata__`.

    Returns:
        The file's bytes in pieces. Raises ValueError at once for a dtype that the format lacks.

    Example:
        tensors, metadata = read_safetensors(source)
        Stored(".safetensors", rewrite_safetensors(tensors | {"secret": PLACEHOLDER}, metadata))
    """
    header = safetensors_header(((name, t.dtype, t.shape) for name, t in tensors.items()), metadata)
    return itertools.chain([header], *map(stored_bytes, tensors.values()))


def _element(code: str) -> np.dtype[Any] | None:
    if code not in SAFETENSORS_DTYPES:
        return None
    element = dtype_of(SAFETENSORS_DTYPES[code])
    return element if np.little_endian else element.newbyteorder("<")


def _parse_header(header: bytes, source: Source) -> tuple[dict[str, _Entry], dict[str, str]]:
    name = None
    try:
        members = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        member_count = len(members)
        name = METADATA
        metadata: dict[str, str] = (
            msgspec.json.decode(members.pop(name, b"null"), type=dict[str, str] | None) or {}
        )
        decode = msgspec.json.Decoder(_Entry).decode
        entries = {}
        for name, text in members.items():
            entries[name] = decode(text)
        check_unique_keys(header, source, members=member_count + len(metadata) + 3 * len(entries))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        place = "" if name is None else f" at {name!r}"
        raise source.failure(
            "invalid_input", f"the safetensors header is malformed{place}: {error}"
        ) from None
    return entries, metadata


def _check_layout(entries: dict[str, _Entry], bits: dict[str, int], data_bytes: int, source: Source) -> None:
    reached = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        begin, end = entry.data_offsets
        if entry.dtype not in bits:
            cause = f"has the unknown dtype {entry.dtype!r}"
        elif math.prod(entry.shape) * bits[entry.dtype] != 8 * (end - begin):
            cause = f"has {end - begin:,} bytes, which do not fit {entry.dtype} {list(entry.shape)}"
        elif begin != reached:
            cause = "overlaps the tensor before it" if begin < reached else "follows bytes that nothing uses"
        elif end > data_bytes:
            cause = f"ends {end - data_bytes:,} bytes past the end of the file, which is cut short"
        else:
            reached = end
            continue
        raise source.failure("invalid_input", f"the tensor {name!r} {cause}", tensor=name)
    if reached < data_bytes:
        raise source.failure("invalid_input", f"{data_bytes - reached:,} bytes follow the last tensor")


def safetensors_header(entries: Iterable[tuple[str, str, Shape]], metadata: Mapping[str, str]) -> bytes:
    """What precedes the data of these (name, dtype label, shape), which must follow in this order."""
    header: dict[str, Any] = {METADATA: dict(metadata)} if metadata else {}
    reached = 0
    for name, label, shape in entries:
        if label not in _CODES:
            raise ValueError(f"safetensors cannot hold {name!r}, whose dtype is {label}")
        if name == METADATA or name in header:
            raise ValueError(f"the name {name!r} is taken")
        begin, reached = reached, reached + math.prod(shape) * dtype_of(label).itemsize
        header[name] = _Entry(_CODES[label], shape, (begin, reached))
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(
            f"a safetensors header may have {MAX_HEADER_BYTES:,} bytes; this needs {len(text):,}"
        )
    return len(text).to_bytes(8, "little") + text


def safetensors_file(
    arrays: Mapping[str, Array], metadata: Mapping[str, str]
) -> Iterator[bytes | memoryview]:
    """A whole file. The widest values come first, so that every tensor is aligned. Raises ValueError."""
    names = sorted(arrays, key=lambda name: -arrays[name].itemsize)
    header = safetensors_header(
        ((name, arrays[name].dtype.name, arrays[name].shape) for name in names), metadata
    )
    return itertools.chain([header], (safetensors_data(arrays[name]) for name in names))


def safetensors_data(array: Array) -> memoryview:
    """An array's bytes, little-endian and row-major."""
    return little_endian_bytes(array)
