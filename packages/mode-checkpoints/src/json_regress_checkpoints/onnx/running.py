"""Runs an ONNX graph under ONNX Runtime a stretch of nodes at a time.

The runtime gives out only a graph's outputs, and holds them all until the run ends. Making every inner
value an output would hold all the activations at once. So each stretch runs as a graph of its own, and
a value is kept only until the last stretch that uses it.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from json_regress_checkpoints.onnx.scopes import inputs_of

_NODES = 96
_ERRORS_ONLY = 3


def run_in_stretches(
    model: onnx.ModelProto,
    folder: Path,
    feed: Mapping[str, Any],
    wanted: Mapping[str, int],
    providers: Sequence[Any],
) -> Iterator[tuple[int, dict[str, Any]]]:
    """After each stretch, how many nodes have run, and the values that are still at hand.

    Args:
        model: Loaded without its external weights, which lie in `folder`.
        feed: The values of the graph's inputs.
        wanted: For each value that the caller needs, the node that must have run before it is dropped.
        providers: ONNX Runtime's execution providers.
    """
    nodes = model.graph.node
    last_use = dict(wanted)
    for index, node in enumerate(nodes):
        for name in inputs_of(node):
            last_use[name] = max(index, last_use.get(name, 0))
    values = dict(feed)
    for start in range(0, len(nodes), _NODES):
        stretch = nodes[start : start + _NODES]
        end = start + len(stretch)
        made = [name for node in stretch for name in node.output]
        outputs = [name for name in made if name in wanted or last_use.get(name, -1) >= end]
        if outputs:
            used = {name for node in stretch for name in inputs_of(node)}
            inputs = {name: value for name, value in values.items() if name in used}
            session = _session(_part(model, stretch, used, inputs, outputs), folder, providers)
            values.update(zip(outputs, session.run(outputs, inputs), strict=True))
        yield end, values
        values = {name: value for name, value in values.items() if last_use.get(name, -1) >= end}


def run_whole(
    model: onnx.ModelProto, folder: Path, feed: Mapping[str, Any], providers: Sequence[Any]
) -> dict[str, Any]:
    """The graph's outputs as a deployment gets them, with all the fusions that the runtime makes."""
    names = [output.name for output in model.graph.output]
    return dict(zip(names, _session(model, folder, providers).run(names, dict(feed)), strict=True))


def _part(
    model: onnx.ModelProto,
    nodes: Sequence[onnx.NodeProto],
    used: Collection[str],
    inputs: Mapping[str, Any],
    outputs: list[str],
) -> onnx.ModelProto:
    graph = onnx.helper.make_graph(
        nodes,
        model.graph.name or "graph",
        [_declared(name, value) for name, value in inputs.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs],  # The runtime works out their types.
        [tensor for tensor in model.graph.initializer if tensor.name in used and tensor.name not in inputs],
        sparse_initializer=[
            tensor for tensor in model.graph.sparse_initializer if tensor.values.name in used
        ],
    )
    return onnx.helper.make_model(
        graph,
        ir_version=max(model.ir_version, 4),
        opset_imports=model.opset_import,
        functions=model.functions,
    )


def _declared(name: str, value: Any) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        element = onnx.helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else onnx.TensorProto.FLOAT
        return onnx.helper.make_tensor_sequence_value_info(name, element, None)
    return onnx.helper.make_tensor_value_info(
        name, onnx.helper.np_dtype_to_tensor_dtype(value.dtype), value.shape
    )


def _session(model: onnx.ModelProto, folder: Path, providers: Sequence[Any]) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ERRORS_ONLY
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    # Each session runs once, so threads that wait for more work would only take time from the next.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=providers)
