"""The built-in formats, added by the hook that any plugin uses.

Each imports its reader only when a file is read, so that choosing a mode costs no numpy.
"""

from json_regress.plugin import Source, hookimpl
from json_regress_tensor.formats import Chunks, TensorFile, TensorFormat, shards, signs, starts_as_safetensors


class Npy(TensorFormat):
    suffixes = (".npy",)

    def recognises(self, start: bytes) -> bool:
        return start.startswith(signs.NPY)

    def read(self, source: Source) -> TensorFile:
        from json_regress_tensor.formats.npy import read_npy

        return TensorFile(read_npy(source))

    def write(self, source: Source, contents: TensorFile, steps: list[str]) -> Chunks:
        from json_regress_tensor.formats.npy import write_npy

        return write_npy(contents.tensors)


class Npz(TensorFormat):
    suffixes = (".npz",)

    def recognises(self, start: bytes) -> bool:
        return start.startswith(signs.ZIP) and not signs.starts_as_torch(start)

    def read(self, source: Source) -> TensorFile:
        from json_regress_tensor.formats.npz import read_npz

        return TensorFile(read_npz(source))

    def write(self, source: Source, contents: TensorFile, steps: list[str]) -> Chunks:
        from json_regress_tensor.formats.npz import write_npz

        return write_npz(contents.tensors)


class Safetensors(TensorFormat):
    suffixes = (".safetensors",)

    def recognises(self, start: bytes) -> bool:
        return starts_as_safetensors(start)

    def read(self, source: Source) -> TensorFile:
        from json_regress_tensor.formats.safetensors import read_contents

        return read_contents(source)

    def write(self, source: Source, contents: TensorFile, steps: list[str]) -> Chunks:
        from json_regress_tensor.formats.safetensors import write_contents

        return write_contents(contents)


class Torch(TensorFormat):
    suffixes = (".pt", ".pth")
    # Other programs use these suffixes too, so the first bytes decide.
    shared_suffixes = (".bin", ".ckpt", ".pth.tar")

    def claims(self, source: Source) -> bool:
        if source.has_suffix(*self.shared_suffixes):
            return self.recognises(signs.first_bytes(source))
        return super().claims(source)

    def recognises(self, start: bytes) -> bool:
        return signs.starts_as_torch(start)

    def read(self, source: Source) -> object:
        from json_regress_tensor.formats.torch_files import read_torch

        return read_torch(source)

    def write(self, source: Source, contents: TensorFile, steps: list[str]) -> Chunks:
        from json_regress_tensor.formats.torch_files import write_torch

        return write_torch(contents.tensors, steps)


class ShardIndex(TensorFormat):
    suffixes = (".safetensors.index.json", ".bin.index.json")

    def claims(self, source: Source) -> bool:
        return source.has_suffix(*self.suffixes) or shards.is_index(source)

    def read(self, source: Source) -> TensorFile:
        return shards.read_shards(source, _read_shard)

    def parts(self, source: Source) -> list[str]:
        return shards.read_index(source).files

    def write(self, source: Source, contents: TensorFile, steps: list[str]) -> Chunks:
        return [shards.write_index(source, contents.metadata[shards.SECTION])]


def _read_shard(shard: Source) -> TensorFile:
    """The index may call a shard anything, so its first bytes decide."""
    start = shard.head(512)
    if Npz().recognises(start):
        return Npz().read(shard)
    if not Torch().recognises(start):
        return Safetensors().read(shard)
    from json_regress_tensor.values.named import read_value

    tensors = read_value(Torch().read(shard), [], shard)
    if not isinstance(tensors, dict):
        raise shard.failure("invalid_input", "a shard must hold named tensors")
    return TensorFile(tensors)


_ALL = [Npy(), Npz(), Safetensors(), Torch(), ShardIndex()]
_SUFFIXES = (*(suffix for each in _ALL for suffix in each.suffixes), *Torch.shared_suffixes)


def may_claim(source: Source) -> bool:
    """One look at the name, which rules out most files of a directory without asking each format."""
    return source.has_suffix(*_SUFFIXES) or shards.may_be_index(source)


@hookimpl
def json_regress_tensor_formats() -> list[TensorFormat]:
    return list(_ALL)
