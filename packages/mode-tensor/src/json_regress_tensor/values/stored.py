"""A value with arrays as a baseline: npy for a lone array, and otherwise safetensors.

The safetensors file holds the arrays under their dotted names, where any library can load them. Its
metadata holds the rest of the value, as a document of `json_regress.values` that refers to each array as
`DTYPE:NAME`. An array whose dtype the format lacks, such as complex128, is stored as its bytes.
"""

import io
from collections.abc import Mapping

import numpy as np

from json_regress import values
from json_regress.jsontext import REDACTED
from json_regress.plugin import Source, Stored
from json_regress.values import Array, Node, Tree, ValuePath
from json_regress_tensor.compare.names import Names
from json_regress_tensor.formats.safetensors import (
    METADATA,
    SAFETENSORS_DTYPES,
    read_safetensors,
    safetensors_file,
)
from json_regress_tensor.model import dtypes
from json_regress_tensor.model.files import OpenFiles
from json_regress_tensor.model.tensors import Tensor
from json_regress_tensor.rules import TensorRules
from json_regress_tensor.values.arrays import as_array
from json_regress_tensor.values.claims import is_json_tensor
from json_regress_tensor.values.named import LONE_NAME, at_pointer, without_ignored_fields


def holds_tensors(source: Source) -> bool:
    """Whether a value in memory is read as tensors by its own types, and not as a JSON tensor."""
    tree = source.tree
    if is_json_tensor(tree.root):
        return False
    numbers = tree.root.value if type(tree.root) is values.Typed else tree.root
    return tree.has_arrays or tree.has_scalars or values.number_dtype(numbers) is not None


def store(source: Source, rules: TensorRules) -> Stored | None:
    """The baseline of a value in memory. None if the value is JSON."""
    if not holds_tensors(source):
        return None
    root = at_pointer(source.tree.root, rules.pointer_steps(), source)
    (root,) = without_ignored_fields([root], rules)
    try:
        if dtype := values.number_dtype(root):
            return _npy(np.array(root, dtype))
        if type(root) is Array and dtypes.is_numpy_own(root.dtype):
            return _npy(as_array(root.data))
    except (ValueError, OverflowError) as error:
        raise source.failure("invalid_input", str(error)) from None
    return write_tree(with_placeholders(root, Names(rules), source.side == "actual"), source)


def _npy(array: dtypes.Array) -> Stored:
    stream = io.BytesIO()
    np.save(
        stream, array.astype(dtypes.dtype_of(array.dtype.name), order="C", copy=False), allow_pickle=False
    )
    return Stored(".npy", [stream.getvalue()])


def with_placeholders(node: Node, names: Names, is_actual: bool, path: ValuePath = ()) -> Node:
    """The tree with a placeholder for each part that `ignore` names, before or after `rename`."""
    known_as = names.known_as(values.dotted(path), is_actual)
    if path and any(map(names.ignores, known_as)):
        return REDACTED
    if values.is_leaf(node):
        for name in known_as:
            node = names.showable(name, node)
        return node
    return values.with_children(
        node, lambda step, member: with_placeholders(member, names, is_actual, (*path, step))
    )


def write_tree(root: Node, source: Source) -> Stored:
    """The safetensors file of a tree. The same tree always gives the same bytes."""
    arrays: dict[str, dtypes.Array] = {}

    def add_array(path: ValuePath, node: Array) -> str:
        try:
            array = as_array(node.data)
        except ValueError as error:
            raise values.Unwritable(str(error), path) from None
        name = values.dotted(path) if path else LONE_NAME
        while name in arrays or name == METADATA:
            name += "'"
        if node.dtype not in SAFETENSORS_DTYPES.values():
            native = np.ascontiguousarray(array, dtypes.dtype_of(node.dtype))
            array = native.view(np.uint8).reshape(*node.shape, array.itemsize)
        arrays[name] = array
        return f"{node.dtype}:{name}"

    try:
        metadata = {values.DOCUMENT_KEY: values.write_document(root, add_array).decode()}
        return Stored(".safetensors", safetensors_file(dict(sorted(arrays.items())), metadata))
    except values.Unwritable as error:
        raise source.failure("invalid_input", str(error), path=error.path) from None
    except ValueError as error:
        raise source.failure("invalid_input", str(error)) from None


def redact_value(source: Source, matching: Source | None, rules: TensorRules) -> Stored | None:
    """A stored value with placeholders for what `ignore` names. None if the file is no stored value."""
    tree = read_tree(source) if source.has_suffix(".safetensors") else None
    if tree is None:
        return None
    named = read_tree(matching) if matching and matching.has_suffix(".safetensors") else None
    root = without_ignored_fields([each.root for each in (tree, named) if each], rules)[0]
    return write_tree(with_placeholders(root, Names(rules), source.side == "actual"), source)


def read_tree(source: Source) -> Tree | None:
    """The value in a safetensors file, with its arrays in memory. None if the file has only names."""
    tensors, metadata = read_safetensors(source)
    return tree_of(tensors, metadata, source, in_memory=True) if values.DOCUMENT_KEY in metadata else None


def tree_of(
    named: Mapping[str, Tensor], metadata: Mapping[str, object], source: Source, in_memory: bool
) -> Tree:
    """The value that a file's tensors and metadata stand for.

    Unless they are wanted `in_memory`, its arrays stay tensors that are read when they are compared.
    """
    tensors = dict(named)

    def fetch(reference: str) -> Array:
        dtype, _, name = reference.partition(":")
        tensor = tensors.pop(name)
        if dtype != tensor.dtype:
            array = _load(tensor).view(dtypes.dtype_of(dtype)).squeeze(-1)
            return Array(dtype, array.shape, array)
        return Array(dtype, tensor.shape, _load(tensor) if in_memory else tensor)

    try:
        tree = values.read_document(str(metadata[values.DOCUMENT_KEY]), fetch)
        # What is not part of the value would never be compared.
        if left_over := sorted({*tensors, *metadata} - {values.DOCUMENT_KEY}):
            raise ValueError(f"{left_over[0]!r} is no part of the value")
    except ValueError as error:
        cause = f"its metadata {values.DOCUMENT_KEY!r} does not fit the file: {error}"
        raise source.failure("invalid_input", cause) from None
    return tree


def _load(tensor: Tensor) -> dtypes.Array:
    with OpenFiles() as files:
        return tensor.read(0, tensor.size, files).reshape(tensor.shape)
