"""A `*.safetensors.index.json`, which stands for the tensors of all its shards."""

from json_regress.jsontext import parse_strict, read_json
from json_regress.plugin import Source
from json_regress_tensor.formats.safetensors import read_safetensors
from json_regress_tensor.model.tensors import Tensor


def weight_map(index: Source) -> dict[str, str]:
    """The shard of each tensor."""
    document = parse_strict(read_json(index), index)
    shards = document.get("weight_map") if isinstance(document, dict) else None
    if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        raise index.failure("invalid_input", "an index needs a weight_map from tensor names to file names")
    return shards


def read_shards(index: Source) -> dict[str, Tensor]:
    """The index and its shards must agree both ways, or some tensor would go uncompared."""
    shard_of = weight_map(index)
    tensors: dict[str, Tensor] = {}
    for shard in sorted(set(shard_of.values())):
        for name, tensor in read_safetensors(index.sibling(shard))[0].items():
            if shard_of.get(name) != shard:
                cause = f"{shard} holds the tensor {name!r}, which the index does not put there"
                raise index.failure("invalid_input", cause, tensor=name)
            tensors[name] = tensor
    for name, shard in shard_of.items():
        if name not in tensors:
            raise index.failure("invalid_input", f"{shard} does not hold the tensor {name!r}", tensor=name)
    return tensors
