"""Records the inner values of an ONNX graph, under the names of the PyTorch modules that they came from."""

import os
import warnings
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import DecodeError

from json_regress.outputs import check_new
from json_regress.values import is_array
from json_regress_checkpoints.digests import digest
from json_regress_checkpoints.format.manifest import END_TO_END, INPUT, OUTPUT, WITH_NORM
from json_regress_checkpoints.onnx.running import run_in_stretches, run_whole
from json_regress_checkpoints.onnx.scopes import ModuleCall, module_calls
from json_regress_checkpoints.recorder import Recorder
from json_regress_tensor.api import Array, as_array

__all__ = ["record"]


def record(
    model: str | os.PathLike[str],
    path: str | Path,
    inputs: Mapping[str, object] | Sequence[object],
    *,
    module_inputs: bool = False,
    providers: Sequence[Any] = ("CPUExecutionProvider",),
    **metadata: Any,
) -> None:
    """Run an ONNX file once under ONNX Runtime, and record what each module of the exported model gave.

    The graph's outputs are recorded as `(output):NAME`, or as `(output)` if there is only one.

    Args:
        model: A file from either of torch's exporters.
        path: The new `.safetensors` file.
        inputs: Arrays or tensors, by name or in the graph's order. Those that the graph does not take,
            such as `use_cache=False`, are passed over.
        module_inputs: Also record what goes into each module, as `name:(input)`. Use it for a port that
            will be followed, so that a fault between two modules is put down to their caller. The
            graph then runs once more in one piece, as it is deployed, for the check end to end.
        providers: ONNX Runtime's execution providers.
        **metadata: Fields to add to those that are worked out here, or to replace them.

    Example:
        record("model.onnx", "port.safetensors", {"input_ids": ids, "attention_mask": mask})
    """
    check_new(path)
    file = Path(model).absolute()
    try:
        loaded = onnx.load(file, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise ValueError(f"{model} is not an ONNX file: {error}") from None
    graph = loaded.graph
    if not graph.node:
        raise ValueError(f"{model} is not an ONNX file, or its graph has no nodes")
    given = _arrays(inputs)
    feed = _feed(graph, given, is_by_name=isinstance(inputs, Mapping))
    calls = deque(module_calls(graph))
    if not calls:
        warnings.warn(f"no node of {model} names its module, so only the outputs are recorded", stacklevel=2)
    if not module_inputs:
        calls = deque(call._replace(entering=[]) for call in calls)
    wanted = {value: call.last_node for call in calls for value in (*call.entering, *call.values)}
    wanted |= {output.name: len(graph.node) for output in graph.output}
    if "weights_sha256" not in metadata:
        metadata["weights_sha256"] = _files_digest(file, graph)
    names = [provider if isinstance(provider, str) else provider[0] for provider in providers]
    described: dict[str, Any] = {
        "model_id": file.stem,
        "input_sha256": digest(*given.values()),
        "backend": f"onnxruntime-{onnxruntime.__version__}-{'+'.join(names)}",
        "dtype": _dtype(graph),
    }
    with Recorder(path, **(described | metadata)) as recorder:
        checkpoints: dict[str, int] = {}
        for nodes_run, values in run_in_stretches(loaded, file.parent, feed, wanted, providers):
            while calls and calls[0].last_node < nodes_run:
                _add_call(recorder, calls.popleft(), values, checkpoints)
        constants = {tensor.name: tensor for tensor in graph.initializer}
        returned = {
            output.name: values[output.name]
            if output.name in values
            else onnx.numpy_helper.to_array(constants[output.name], str(file.parent))
            for output in graph.output
        }
        for layer, array in _named_outputs(OUTPUT, returned):
            recorder.add(layer, array)
        if module_inputs:
            for layer, array in _named_outputs(END_TO_END, run_whole(loaded, file.parent, feed, providers)):
                if array.dtype.kind == "f":  # An argmax may rightly differ between two free runs.
                    recorder.add(layer, array)


def _named_outputs(prefix: str, outputs: Mapping[str, Any]) -> Iterator[tuple[str, Array]]:
    for name, returned in outputs.items():
        layer = prefix if len(outputs) == 1 else f"{prefix}:{name}"
        if isinstance(returned, list):
            yield from ((f"{layer}:{index}", item) for index, item in enumerate(returned))
        else:
            yield layer, returned


def _add_call(
    recorder: Recorder, call: ModuleCall, values: Mapping[str, Any], checkpoints: dict[str, int]
) -> None:
    """The last value is the module's output. The others may be the rest of a tuple, and are `name:~1` on.

    `checkpoints` has the index of each value that is recorded, so that none is stored again as an input.
    """

    def floating(names: list[str]) -> list[str]:
        # Whole numbers that leave a module are mostly shapes, which the exporter shares between modules.
        return [name for name in names if is_array(values[name]) and values[name].dtype.kind == "f"]

    def add(layer: str, name: str) -> None:
        checkpoints[name] = recorder.checkpoints
        recorder.add(layer, values[name])

    entering = floating(call.entering)
    shapes = [values[name].shape for name in entering]
    # Of two values of one shape, the graph does not say which was the first argument.
    if entering and shapes.count(shapes[0]) == 1:
        layer = call.layer.removesuffix(WITH_NORM) + INPUT
        if entering[0] in checkpoints:
            recorder.note_input(layer, checkpoints[entering[0]])
        else:
            add(layer, entering[0])
    for back, name in enumerate(reversed(floating(call.values))):
        add(f"{call.layer}:~{back}" if back else call.layer, name)


def _arrays(inputs: object) -> dict[str, Array]:
    if isinstance(inputs, Mapping):
        named = dict(inputs)
    else:
        named = {
            str(index): value
            for index, value in enumerate(inputs if isinstance(inputs, tuple | list) else [inputs])
        }
    return {name: as_array(value) for name, value in named.items() if is_array(value)}


def _feed(graph: onnx.GraphProto, given: dict[str, Array], is_by_name: bool) -> dict[str, Array]:
    """The inputs under the graph's names, and in its dtypes."""
    weights = {tensor.name for tensor in graph.initializer}
    declared = {value.name: value.type.tensor_type for value in graph.input if value.name not in weights}
    # Without `input_names`, the older exporter makes up names such as `input.1`.
    if (not is_by_name or declared.keys().isdisjoint(given)) and len(given) == len(declared):
        given = dict(zip(declared, given.values(), strict=True))
    if declared.keys() - given.keys():
        got = ", ".join(given) if is_by_name else f"{len(given)} arrays"
        raise ValueError(f"the graph takes {', '.join(declared)}, but was given {got or 'no array'}")
    feed = {}
    for name, kind in declared.items():
        shape = [length.dim_value or length.dim_param or "?" for length in kind.shape.dim]
        lengths = zip(shape, given[name].shape, strict=False)
        fits = len(shape) == given[name].ndim and all(
            isinstance(fixed, str) or fixed == length for fixed, length in lengths
        )
        if kind.HasField("shape") and not fits:
            raise ValueError(
                f"the graph takes {name} of shape {shape}, but was given {list(given[name].shape)}"
            )
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        feed[name] = np.asarray(given[name], dtype, order="C")
    return feed


def _dtype(graph: onnx.GraphProto) -> str:
    """That of the largest weight."""
    largest = max(graph.initializer, key=lambda tensor: np.prod(tensor.dims), default=None)
    return "none" if largest is None else str(onnx.helper.tensor_dtype_to_np_dtype(largest.data_type))


def _files_digest(file: Path, graph: onnx.GraphProto) -> str:
    """Of the file, and of those that hold its weights."""
    locations = {
        entry.value
        for tensor in graph.initializer
        for entry in tensor.external_data
        if entry.key == "location"
    }
    return digest(*(np.memmap(each, np.uint8, "r") for each in (file, *map(file.parent.joinpath, locations))))
