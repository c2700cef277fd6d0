"""Choosing the reader for an input."""

from json_regress.plugin import Source
from json_regress_tensor import formats
from json_regress_tensor.formats import signs
from json_regress_tensor.formats.json_document import read_json_tensor
from json_regress_tensor.formats.memory import read_value
from json_regress_tensor.formats.npy import read_npy
from json_regress_tensor.formats.safetensors import read_with_settings
from json_regress_tensor.formats.shards import read_shards
from json_regress_tensor.formats.values import holds_array, number_label
from json_regress_tensor.model.tensors import Tensor
from json_regress_tensor.rules import TensorRules


def read_input(source: Source, rules: TensorRules) -> Tensor | dict[str, Tensor]:
    """A lone tensor, or several by name."""
    if source.in_memory:
        if holds_array(source.value) or number_label(source.value):
            return read_value(source.value, rules.pointer_steps(), source)
        if isinstance(source.value, list | tuple) and not rules.pointer_steps():
            raise source.failure("invalid_input", "this list has no single dtype: wrap it in numpy.asarray")
        return read_json_tensor(source, rules)
    match _format(source):
        case ".npy":
            return read_npy(source)
        case ".safetensors":
            return read_with_settings(source)
        case formats.INDEX:
            return read_shards(source)
        case ".npz":
            from json_regress_tensor.formats.npz import read_npz

            return read_npz(source)
        case ".pt" | ".pth":
            from json_regress_tensor.formats.torch_files import read_torch

            return read_torch(source, rules.pointer_steps())
    return read_json_tensor(source, rules)


def _format(source: Source) -> str:
    """By the name or else, as for a pipe or a `pytorch_model.bin`, by the first bytes."""
    for suffix in (*formats.BINARY, ".json"):
        if source.has_suffix(suffix):
            return suffix
    with source.open() as stream:
        start = stream.read(512)
    if start.startswith(signs.NPY):
        return ".npy"
    if start.startswith(signs.ZIP):
        return ".pt" if b"/data.pkl" in start else ".npz"
    return ".safetensors" if formats.starts_as_safetensors(start) else ".json"
