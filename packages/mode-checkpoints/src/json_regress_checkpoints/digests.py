"""The digest that says two runs had the same inputs, or the same weights."""

import hashlib
import secrets
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import xxhash

from json_regress.executor import usable_cores
from json_regress_tensor.api import as_array
from json_regress_tensor.formats.safetensors import safetensors_data

_FEW = 4
"""So many arrays, as a call's inputs mostly are, are not worth starting a thread."""
_MAX_REMEMBERED = 1 << 16
_SEED = secrets.randbits(64)
"""With a known seed, two arrays could be built to share the quick hash, and so a digest."""
_remembered: dict[tuple[bytes, bytes], bytes] = {}
"""SHA-256 digests by a hash of the same content that is ten times as quick. A model is mostly recorded
many times, and its weights may change in ways that no version counter sees, so all bytes are read."""


def digest(*arrays: object) -> str:
    """SHA-256 of the dtypes, shapes and values of some arrays or tensors.

    Args:
        *arrays: Their order does not count, so that a port which renames or reorders its weights, or
            passes its inputs by position instead of by name, keeps the digest.

    Returns:
        64 hex digits, as `input_sha256` and `weights_sha256` take them.

    Example:
        >>> digest([1, 2], [0.5]) == digest([0.5], [1, 2])
        True
    """
    distinct = {id(value): value for value in arrays}  # Tied weights can be a third of a model.
    # Hashing releases the interpreter lock. Few threads keep few copies off a device at once.
    with ThreadPoolExecutor(min(usable_cores(), 4)) as threads:
        parts: Iterator[bytes]
        if len(distinct) > _FEW:
            parts = threads.map(_digest_one, distinct.values())
        else:
            parts = map(_digest_one, distinct.values())
        by_identity = dict(zip(distinct, parts, strict=True))
    return hashlib.sha256(b"".join(sorted(by_identity[id(value)] for value in arrays))).hexdigest()


def _digest_one(value: object) -> bytes:
    array = as_array(value)
    kind, data = f"{array.dtype.name}{list(array.shape)}".encode(), safetensors_data(array)
    key = kind, xxhash.xxh3_128_digest(data, _SEED)
    if known := _remembered.get(key):
        return known
    hashed = hashlib.sha256(kind)
    hashed.update(data)
    if len(_remembered) < _MAX_REMEMBERED:
        _remembered[key] = hashed.digest()
    return hashed.digest()
