"""The digest that says two runs had the same inputs, or the same weights."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

from json_regress.executor import usable_cores
from json_regress_tensor.api import as_array, safetensors_data


def digest(*arrays: object) -> str:
    """SHA-256 of the dtypes, shapes and values of some arrays or tensors.

    Their order does not count, so that a port which renames or reorders its weights, or passes its
    inputs by position instead of by name, keeps the digest.
    """
    # Hashing releases the interpreter lock. Few threads keep few copies off a device at once.
    with ThreadPoolExecutor(min(usable_cores(), 4)) as threads:
        parts = sorted(threads.map(_digest_one, arrays))
    return hashlib.sha256(b"".join(parts)).hexdigest()


def _digest_one(value: object) -> bytes:
    array = as_array(value)
    hashed = hashlib.sha256(f"{array.dtype.name}{list(array.shape)}".encode())
    hashed.update(safetensors_data(array))
    return hashed.digest()
