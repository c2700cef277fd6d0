"""Arrays in memory as a baseline file: npy for a lone array, safetensors for named ones."""

import io
import itertools
import zipfile

import numpy as np

from json_regress.ordering import natural_order
from json_regress.plugin import Source, Stored
from json_regress_tensor.dtypes import Array, dtype_of, is_numpy_own
from json_regress_tensor.names import Names
from json_regress_tensor.pairing import LONE, kept_tensors
from json_regress_tensor.readers.memory import holds_array, number_label, read_value
from json_regress_tensor.readers.safetensors import safetensors_data, safetensors_header
from json_regress_tensor.rules import TensorRules
from json_regress_tensor.tensors import ArrayTensor, Tensor


def store(source: Source, rules: TensorRules) -> Stored | None:
    if not (holds_array(source.value) or number_label(source.value)):
        return None
    found = read_value(source.value, rules.pointer_steps(), source)
    tensors = kept_tensors(found, {}, Names(rules), set(), source)
    arrays = {name: t.array for name, t in tensors.items() if isinstance(t, ArrayTensor)}
    if isinstance(found, Tensor) and arrays:
        if _fits_npy(arrays[LONE]):
            return Stored(".npy", [_npy(arrays[LONE])])
        arrays = {"tensor": arrays[LONE]}
    # Widest first, so that every tensor is aligned for programs that map the file.
    names = sorted(arrays, key=lambda name: (-arrays[name].itemsize, natural_order(name)))
    try:
        header = safetensors_header((name, arrays[name].dtype.name, arrays[name].shape) for name in names)
    except ValueError as error:
        if not all(map(_fits_npy, arrays.values())):
            raise source.failure("invalid_input", str(error)) from None
        return Stored(".npz", [_npz({name: arrays[name] for name in names})])
    return Stored(".safetensors", itertools.chain([header], (safetensors_data(arrays[n]) for n in names)))


def _fits_npy(array: Array) -> bool:
    return is_numpy_own(array.dtype.name)


def _npy(array: Array) -> bytes:
    stream = io.BytesIO()
    np.save(stream, array.astype(dtype_of(array.dtype.name), order="C", copy=False), allow_pickle=False)
    return stream.getvalue()


def _npz(arrays: dict[str, Array]) -> bytes:
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), _npy(array))
    return stream.getvalue()
