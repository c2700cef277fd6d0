"""Arrays in memory as a baseline file: npy for a lone array, safetensors for named ones."""

import io
import zipfile

import msgspec
import numpy as np

from json_regress.ordering import natural_order
from json_regress.plugin import Source, Stored
from json_regress_tensor.compare.names import Names
from json_regress_tensor.compare.pairing import LONE, kept_tensors
from json_regress_tensor.formats.memory import read_value
from json_regress_tensor.formats.safetensors import SETTINGS_KEY, safetensors_file
from json_regress_tensor.formats.values import holds_array, number_label
from json_regress_tensor.model.dtypes import Array, dtype_of, is_numpy_own
from json_regress_tensor.model.tensors import ArrayTensor, Setting, Tensor
from json_regress_tensor.rules import TensorRules


def store(source: Source, rules: TensorRules) -> Stored | None:
    if not (holds_array(source.value) or number_label(source.value)):
        return None
    found = read_value(source.value, rules.pointer_steps(), source)
    tensors = kept_tensors(found, {}, Names(rules), set(), source)
    ordered = [(name, tensors[name]) for name in sorted(tensors, key=natural_order)]
    arrays = {name: tensor.array for name, tensor in ordered if isinstance(tensor, ArrayTensor)}
    settings = {name: msgspec.Raw(tensor.json) for name, tensor in ordered if isinstance(tensor, Setting)}
    if isinstance(found, Tensor) and arrays:
        if _fits_npy(arrays[LONE]):
            return Stored(".npy", [_npy(arrays[LONE])])
        arrays = {"tensor": arrays[LONE]}
    try:
        metadata = {SETTINGS_KEY: msgspec.json.encode(settings).decode()} if settings else {}
        return Stored(".safetensors", safetensors_file(arrays, metadata))
    except ValueError as error:
        if settings or not all(map(_fits_npy, arrays.values())):
            raise source.failure("invalid_input", str(error)) from None
        return Stored(".npz", [_npz(arrays)])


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
