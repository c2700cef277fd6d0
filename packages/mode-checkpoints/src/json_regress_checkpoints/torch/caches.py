"""The tensors in a cache of transformers, which a model returns and only its next call reads.

A call that starts a cache shows all of it. A later one shows only what it added, or the recording of a
decoding loop would grow with the square of its tokens:

    call                   layer                             shape
    a prompt of 5 tokens   (end to end):cache:0:keys         (1, heads, 5, features)
    one more token         (end to end):cache:0:keys:new     (1, heads, 1, features)

It is `cache` wherever the output holds it, since a wrapper or another release names that field otherwise.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from json_regress.values import Refused
from json_regress_checkpoints.format.manifest import END_TO_END, NEW_TOKENS
from json_regress_checkpoints.format.padding import Padding
from json_regress_checkpoints.torch.values import is_plain_tensor, is_transformers_cache, named_leaves
from json_regress_tensor.api import Array

_PER_TOKEN = ("keys", "values")
"""Each is (batch, heads, tokens, features)."""
_STATES = ("conv_states", "recurrent_states")
"""What a block such as Mamba's keeps in their place, whatever the number of tokens."""
_CACHE_FIELDS = ("past_key_values", "cache_params", "cache")


def owes_cache(model: "torch.nn.Module", output: object, use_cache: object, *, is_port: bool) -> bool:
    """Whether a call should have returned a cache, given its argument `use_cache`.

    A port may wrap a model just to leave its cache out, as for an export. Such a wrapper owes one only
    if the call asked for it, or if its output has a field for it.
    """
    if use_cache is False:
        return False
    has_field = any(hasattr(output, field) for field in _CACHE_FIELDS)
    parts = [model] if is_port and not (use_cache or has_field) else model.modules()
    if not any(hasattr(getattr(part, "config", None), "use_cache") for part in parts):
        return False
    # Gradient checkpointing runs each block twice, so transformers turns the cache off.
    return not any(vars(part).get("gradient_checkpointing") and part.training for part in model.modules())


def cached_tokens(arguments: Iterable[object]) -> list[int]:
    """How many tokens each block has seen, in the cache that is among a call's arguments."""
    return list(map(_tokens, _blocks(arguments)))


def cached_tensors(
    output: object, earlier: Sequence[int] = (), prefix: str = END_TO_END, *, is_due: bool = False
) -> "Iterator[tuple[str, torch.Tensor]]":
    """What the caches in a model's output hold, less the `earlier` tokens that `cached_tokens` counted.

    The last counts the tokens of each block. If a cache `is_due` and there is none, it is empty: a run
    that lost its cache then differs from one that never asked for any.
    """
    others = (leaf.value for _, leaf in named_leaves(output, "") if isinstance(leaf, Refused))
    caches = list(filter(is_transformers_cache, others))
    counts = []
    for index, block in enumerate(_blocks(caches)):
        before = earlier[index] if index < len(earlier) else 0
        tensors = [*_keys_and_values(block, before), *_states(block)]
        yield from ((f"{prefix}:cache:{index}:{name}", tensor) for name, tensor in tensors)
        if tensors:
            counts.append(_tokens(block))
    if caches or is_due:
        yield f"{prefix}:cache:tokens", torch.tensor(counts, dtype=torch.int64)


def cache_padding(layer: str, shape: tuple[int, ...], is_padding: Array) -> Padding | None:
    """The padding of one of `cached_tensors`. A sliding window keeps only the call's last tokens."""
    if not layer.endswith(_PER_TOKEN) or len(shape) != 4:
        return None
    batch, _, tokens, _ = shape
    if batch != len(is_padding) or not 0 < tokens <= is_padding.shape[1]:
        return None
    return Padding(is_padding[:, -tokens:], token_axis=2, batch_axis=0)


def _blocks(values: Iterable[object]) -> Iterator[Any]:
    """The blocks of each cache among some values. Those of cross-attention come last."""
    for cache in filter(is_transformers_cache, values):
        halves = [getattr(cache, f"{half}_attention_cache", None) for half in ("self", "cross")]
        for part in (cache, *halves):
            yield from getattr(part, "layers", ())


def _tokens(block: Any) -> int:
    return int(block.get_seq_length()) if is_plain_tensor(getattr(block, "keys", None)) else 0


def _keys_and_values(block: Any, before: int) -> "Iterator[tuple[str, torch.Tensor]]":
    tokens = _tokens(block)
    for kind in _PER_TOKEN:
        if is_plain_tensor(tensor := getattr(block, kind, None)) and tensor.ndim > 1:
            filled = tensor[..., :tokens, :]  # A static cache has room for more.
            start = max(filled.shape[-2] - (tokens - before), 0) if before else 0
            yield kind + NEW_TOKENS if before else kind, filled[..., start:, :]


def _states(block: Any) -> "Iterator[tuple[str, torch.Tensor]]":
    for kind in _STATES:
        leaves = named_leaves(getattr(block, kind, None), kind)
        yield from ((name, leaf) for name, leaf in leaves if is_plain_tensor(leaf))
