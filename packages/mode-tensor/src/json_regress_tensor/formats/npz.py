"""The npz format: a zip archive of npy files. Members are streamed, and their checksums verified."""

from collections.abc import Mapping

from json_regress.plugin import Source
from json_regress_tensor.formats.archives import Archive, Member, write_archive
from json_regress_tensor.formats.npy import npy_tensor, write_npy
from json_regress_tensor.model.tensors import Tensor, Unreadable


def read_npz(source: Source) -> dict[str, Tensor]:
    """The archive's tensors by name. A member of another kind is an error unless the rules ignore it."""
    archive = Archive(source)
    tensors: dict[str, Tensor] = {}
    for info in archive.members():
        name = info.filename.removesuffix(".npy")
        if name in tensors:
            raise source.failure("invalid_input", f"the archive holds {name!r} twice", tensor=name)
        if name == info.filename:
            tensors[name] = Unreadable("it is not an npy file")
            continue
        member = Member(archive, info)
        with member.open() as stream, member.refusing_damage():
            tensors[name] = npy_tensor(stream.read, member, info.file_size)
    return tensors


def write_npz(tensors: Mapping[str, Tensor]) -> list[bytes]:
    """A whole file, for tensors whose dtypes are numpy's own."""
    return [write_archive((f"{name}.npy", write_npy(tensor)) for name, tensor in tensors.items())]
