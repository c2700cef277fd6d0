"""Files that `torch.save` wrote. They are read without torch, in blocks, and no code in them is run.

A file holds one pickle, which describes the saved value, and a storage for each run of tensor values.
Since torch 1.6 it is a zip archive:

    archive/data.pkl   the pickle
    archive/data/0     the storage "0"
    archive/byteorder  and a few other members of bookkeeping

The older format is five pickles (a magic number, a version, facts about the machine, the value, and the
keys of the storages), and then each storage after its number of values. In both, bytes that the value
does not use are refused, since they would never be compared.
"""

import io
import math
import operator
import pickle
import zipfile
from collections.abc import Iterable, Mapping
from typing import IO, Any

import msgspec

from json_regress.plugin import Failure, Source
from json_regress_tensor.formats import signs
from json_regress_tensor.formats.archives import SAVED_TWICE, Archive, Member, write_archive
from json_regress_tensor.formats.pickles import Call, InertUnpickler, Reference, named, pickled
from json_regress_tensor.formats.torch_values import STORAGE_LABELS, Rebuilder, StorageBytes, refusal_of
from json_regress_tensor.model.dtypes import dtype_of
from json_regress_tensor.model.files import PlainFile, Storage
from json_regress_tensor.model.tensors import Setting, Tensor, stored_bytes

_BOOKKEEPING = {
    "byteorder",
    "version",
    ".format_version",
    ".storage_alignment",
    ".data/serialization_id",
    ".data/version",
}


class _Loaded(msgspec.Struct):
    """A file's pickle as data, and where its storages lie."""

    value: Any
    names: list[str]
    storages: dict[str, StorageBytes]
    is_big_endian: bool = False


class _OlderUnpickler(InertUnpickler):
    def persistent_load(self, identifier: Any) -> Any:
        # The older format saves the class of a module by reference too. It is then refused by its name.
        return identifier[1] if identifier[0] == "module" else super().persistent_load(identifier)


def read_torch(source: Source) -> object:
    """The saved value, as dicts and lists that hold `Tensor`s, numpy arrays, numbers and text."""
    try:
        loaded = _load(source)
        rebuilder = Rebuilder(loaded.storages, loaded.is_big_endian, source.size())
        value = rebuilder.rebuild(loaded.value)
    except (Failure, OSError):
        raise
    except Exception as error:  # A damaged pickle fails in every way there is.
        detail = f": {str(error)[:200]}" if type(error) is ValueError else ""
        cause = f"it is cut short, damaged or not a torch file{detail}"
        raise source.failure("invalid_input", cause) from None
    # An entry that needs code is an error unless `ignore` names it. Code anywhere else has no name.
    if not rebuilder.has_refused:
        for name in loaded.names:
            if not rebuilder.knows(name):
                raise source.failure("invalid_input", refusal_of(name))
    return value


def is_pickled_object(source: Source) -> bool:
    """Whether the file holds no tensor but an instance of some class, as `training_args.bin` does."""
    try:
        loaded = _load(source)
    except Exception:  # The comparison says what is wrong.
        return False
    is_instance = isinstance(loaded.value, Call) and not Rebuilder({}, False, 0).knows(loaded.value.name)
    return is_instance and not loaded.storages


def write_torch(tensors: Tensor | Mapping[str, Tensor], steps: list[str]) -> list[bytes]:
    """A file that holds these tensors in one flat dict, under the keys `steps`. torch can load it too."""
    members: list[tuple[str, Iterable[bytes | memoryview]]] = []

    def describe(tensor: Tensor) -> object:
        if isinstance(tensor, Setting):
            return msgspec.json.decode(tensor.json)
        key = str(len(members))
        members.append((f"archive/data/{key}", stored_bytes(tensor)))
        length = tensor.size * dtype_of(tensor.dtype).itemsize
        storage = Reference(("storage", named("torch.storage.UntypedStorage"), key, "cpu", length))
        strides = tuple(math.prod(tensor.shape[axis + 1 :]) for axis in range(len(tensor.shape)))
        hooks, dtype = named("collections.OrderedDict")(), named(f"torch.{tensor.dtype}")
        rebuild = named("torch._utils._rebuild_tensor_v3")
        return rebuild(storage, 0, tensor.shape, strides, False, hooks, dtype)

    if isinstance(tensors, Tensor):
        value = describe(tensors)
    else:
        value = {name: describe(tensor) for name, tensor in tensors.items()}
    for step in reversed(steps):
        value = {step: value}
    description = ("archive/data.pkl", [pickle.PROTO, b"\2", pickled(value), pickle.STOP])
    bookkeeping = [("archive/byteorder", [b"little"]), ("archive/version", [b"3\n"])]
    return [write_archive([description, *members, *bookkeeping])]


def _load(source: Source) -> _Loaded:
    with source.open() as stream:
        start = stream.read(64)
        stream.seek(0)
        if start.startswith(signs.ZIP):
            return _load_archive(Archive(source), PlainFile(source))
        if signs.starts_as_torch(start):
            return _load_older_format(stream, PlainFile(source))
    raise source.failure("invalid_input", "it does not start as a torch file does" + signs.hint(start))


def _load_archive(archive: Archive, file: PlainFile) -> _Loaded:
    source = archive.source
    unread = _members_by_name(archive)
    if "constants.pkl" in unread:
        cause = "it is a TorchScript program, which is never loaded; save its state_dict instead"
        raise source.failure("invalid_input", cause)
    if "data.pkl" not in unread:
        raise source.failure("invalid_input", "it is a zip archive, but torch did not save it")
    stream = io.BytesIO(_member_bytes(archive, file, unread.pop("data.pkl")))
    unpickler = InertUnpickler(stream)
    loaded = _Loaded(unpickler.load(), list(unpickler.names), {})
    if stream.read(1):
        raise source.failure("invalid_input", f"something follows its pickle; {SAVED_TWICE}")
    for key, (label, length) in _declared_storages(unpickler).items():
        info = unread.pop(f"data/{key}", None)
        if info is None or info.file_size != length:
            raise source.failure("invalid_input", f"the storage {key!r} is missing, or has the wrong size")
        loaded.storages[key] = StorageBytes(label, *_place_of(archive, file, info), length)
    if unused := unread.keys() - _BOOKKEEPING:
        raise source.failure("invalid_input", f"the saved value does not use the member {min(unused)!r}")
    if "byteorder" in unread:
        byte_order = _member_bytes(archive, file, unread["byteorder"])
        if byte_order not in (b"little", b"big"):
            raise ValueError("its byte order is unknown")
        loaded.is_big_endian = byte_order == b"big"
    return loaded


def _place_of(archive: Archive, file: PlainFile, info: zipfile.ZipInfo) -> tuple[Storage, int]:
    """What a member is read from, and at which offset.

    A stored member is read straight from the file, in any order. Its checksum is not verified, since torch
    can be told to write none. torch never compresses a member, but an archive may have been packed again.
    """
    if info.compress_type == zipfile.ZIP_STORED:
        return file, archive.data_offsets[info.filename]
    return Member(archive, info), 0


def _member_bytes(archive: Archive, file: PlainFile, info: zipfile.ZipInfo) -> bytes:
    storage, offset = _place_of(archive, file, info)
    with storage.open() as stream:
        return storage.read(stream, offset, info.file_size)


def _members_by_name(archive: Archive) -> dict[str, zipfile.ZipInfo]:
    """torch puts all members in one folder, which it names after the file. The names here are within it."""
    members = {}
    for info in archive.members():
        name = info.filename.partition("/")[2] or info.filename
        if name in members:
            raise archive.source.failure("invalid_input", f"the archive holds {name!r} twice")
        members[name] = info
    return members


def _load_older_format(stream: IO[bytes], file: PlainFile) -> _Loaded:
    for _ in ("magic number", "version", "machine"):
        InertUnpickler(stream).load()
    unpickler = _OlderUnpickler(stream)
    loaded = _Loaded(unpickler.load(), list(unpickler.names), {})
    declared = _declared_storages(unpickler)
    keys = InertUnpickler(stream).load()
    if sorted(keys) != sorted(declared):
        raise ValueError("its storages are not those that its tensors use")
    reached = stream.tell()
    for key in keys:
        label, length = declared[key]
        stream.seek(reached)
        count = int.from_bytes(stream.read(8), "little")
        if count * dtype_of(label).itemsize != length or reached + 8 + length > file.size:
            raise ValueError(f"the storage {key!r} has the wrong size")
        loaded.storages[key] = StorageBytes(label, file, reached + 8, length)
        reached += 8 + length
    if reached < file.size:
        cause = f"{file.size - reached:,} bytes follow the saved value; {SAVED_TWICE}"
        raise file.source.failure("invalid_input", cause)
    return loaded


def _declared_storages(unpickler: InertUnpickler) -> dict[str, tuple[str, int]]:
    """The dtype label and the number of bytes of each storage that the pickle refers to, by its key."""
    declared: dict[str, tuple[str, int]] = {}
    for reference in unpickler.references:
        _, storage_type, key, _device, count, *view = reference.identifier
        if any(view):
            raise ValueError("it has views of storages, which torch has not written since version 0.4")
        label = STORAGE_LABELS[storage_type.name]
        declared.setdefault(key, (label, operator.index(count) * dtype_of(label).itemsize))
    return declared
