"""A BERT written anew in JAX, as a port that shares no name with its reference and few layouts.

Its hidden states are (tokens, batch, features), its query, key and value come from one fused projection,
and its attention gives (batch, heads, tokens, features). Pairing by value has to work all that out.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from json_regress_checkpoints.recorder import Recorder, digest

BUGS = {
    "attention scale": "attention.self",
    "epsilon": "attention.output.LayerNorm",
    "GELU variant": "intermediate.intermediate_act_fn",
    "transposed weight": "attention.output.dense",
    "one weight": "output.dense",
}
"""Each bug that can be planted in a block, and the module of the reference's block that it belongs to."""


def faulty_module(bug: str, block: int) -> str:
    return f"encoder.layer.{block}.{BUGS[bug]}"


def record_jax_bert(
    reference: Any, inputs: Mapping[str, Any], path: Path, bug: str | None = None, block: int = 1
) -> Path:
    """Run the port with the weights of a transformers `BertModel`, and record it at `path`.

    Args:
        inputs: `input_ids`, and perhaps an `attention_mask`.
        bug: A key of `BUGS`, which is planted in this `block`.
    """
    weights = {name: jnp.asarray(value.numpy()) for name, value in reference.state_dict().items()}
    ids = np.asarray(inputs["input_ids"])
    mask = np.asarray(inputs.get("attention_mask", np.ones_like(ids)))
    metadata = {"model_id": "bert-in-jax", "backend": f"jax-{jax.__version__}", "dtype": "float32"}
    with Recorder(path, input_sha256=digest(ids), weights_sha256=digest(), **metadata) as recorder:
        port = _Bert(weights, reference.config, recorder.add)
        hidden = port.embed(ids)
        for index in range(reference.config.num_hidden_layers):
            hidden = port.block(index, hidden, mask, bug if index == block else None)
        recorder.add("(output):states", hidden)
        recorder.add("(output):summary", jnp.tanh(port.dense("pooler.dense", hidden[0])))
    return path


class _Bert:
    def __init__(self, weights: dict[str, Any], config: Any, keep: Callable[[str, Any], None]) -> None:
        self._weights = weights
        self._config = config
        self._keep = keep

    def embed(self, ids: Any) -> Any:
        words, positions, types = (
            self._weights[f"embeddings.{kind}_embeddings.weight"]
            for kind in ("word", "position", "token_type")
        )
        summed = self._kept("stem/lookup", words[ids.T]) + types[0] + positions[: ids.shape[1], None]
        return self._kept("stem/norm", self._norm("embeddings.LayerNorm", summed))

    def block(self, index: int, hidden: Any, mask: Any, bug: str | None) -> Any:
        source, name = f"encoder.layer.{index}", f"tower/{index}"
        tokens, batch, width = hidden.shape
        parts = [f"{source}.attention.self.{part}" for part in ("query", "key", "value")]
        kernel, bias = (
            jnp.concatenate([self._weights[f"{part}.{kind}"] for part in parts])
            for kind in ("weight", "bias")
        )
        fused = self._kept(f"{name}/qkv", hidden @ kernel.T + bias)
        query, key, value = (
            part.reshape(tokens, batch, self._config.num_attention_heads, -1)
            for part in jnp.split(fused, 3, axis=-1)
        )
        scale = query.shape[-1] ** -0.5 * (1.02 if bug == "attention scale" else 1)
        scores = jnp.where(
            mask[:, None, None] == 1, jnp.einsum("qbhd,kbhd->bhqk", query, key) * scale, -jnp.inf
        )
        heads = self._kept(f"{name}/heads", jnp.einsum("bhqk,kbhd->bhqd", jax.nn.softmax(scores), value))
        merged = heads.transpose(2, 0, 1, 3).reshape(tokens, batch, width)
        mixed = self.dense(f"{source}.attention.output.dense", merged, transposed=bug == "transposed weight")
        summed = hidden + self._kept(f"{name}/mix", mixed)
        epsilon = 1e-4 if bug == "epsilon" else None
        hidden = self._kept(
            f"{name}/norm_a", self._norm(f"{source}.attention.output.LayerNorm", summed, epsilon)
        )

        wide = self._kept(f"{name}/up", self.dense(f"{source}.intermediate.dense", hidden))
        # JAX approximates the GELU unless it is told not to, and PyTorch does the opposite.
        active = self._kept(f"{name}/gelu", jax.nn.gelu(wide, approximate=bug == "GELU variant"))
        narrow = self.dense(f"{source}.output.dense", active * (1.001 if bug == "one weight" else 1))
        summed = hidden + self._kept(f"{name}/down", narrow)
        return self._kept(f"{name}/norm_b", self._norm(f"{source}.output.LayerNorm", summed))

    def dense(self, source: str, values: Any, transposed: bool = False) -> Any:
        weight = self._weights[f"{source}.weight"]
        return values @ (weight if transposed else weight.T) + self._weights[f"{source}.bias"]

    def _norm(self, source: str, values: Any, epsilon: float | None = None) -> Any:
        centred = values - values.mean(axis=-1, keepdims=True)
        variance = (centred**2).mean(axis=-1, keepdims=True)
        normal = centred * jax.lax.rsqrt(variance + (epsilon or self._config.layer_norm_eps))
        return normal * self._weights[f"{source}.weight"] + self._weights[f"{source}.bias"]

    def _kept(self, layer: str, values: Any) -> Any:
        self._keep(layer, values)
        return values
