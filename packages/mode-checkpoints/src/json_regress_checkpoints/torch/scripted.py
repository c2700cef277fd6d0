"""Records the modules of a TorchScript model, which runs no hooks.

A module's graph calls its children, so a copy of it can return what each call took and gave:

    %a = prim::CallMethod[name="forward"](%up, %x)        recorded as  up:(input) and up
    %b = prim::CallMethod[name="forward"](%down, %a)                   down:(input) and down

Each child then runs again on what it took, to show its own children. So only the values that lie between
the children of the modules on one path are in memory at once.
"""

from collections.abc import Sequence
from typing import Any

import torch

from json_regress_checkpoints.format.manifest import INPUT
from json_regress_checkpoints.recorder import Recorder
from json_regress_checkpoints.torch.state import copied
from json_regress_checkpoints.torch.values import LayerNames, arrays, is_plain_tensor


def add_inner_layers(
    recorder: Recorder, model: "torch.jit.ScriptModule", args: Sequence[Any], kwargs: dict[str, Any]
) -> None:
    """Record the input and the outputs of each call of a module, but for those inside a branch or a loop."""
    parameters = model.forward.schema.arguments[1 + len(args) :]
    rest = [kwargs.get(parameter.name, parameter.default_value) for parameter in parameters]
    with torch.jit.optimized_execution(False):
        _add_calls(recorder, LayerNames(), "", model._c, "forward", [*args, *rest])


def _add_calls(
    recorder: Recorder, names: LayerNames, prefix: str, module: Any, method: str, arguments: list[Any]
) -> None:
    graph = module._get_method(method).graph.copy()
    calls = [node for node in graph.nodes() if node.kind() == "prim::CallMethod"]
    calls = [node for node in calls if _path(graph, node.inputsAt(0))]
    if not calls:
        return
    kept = [
        [_kept(graph, value, node, is_input=True) for value in list(node.inputs())[1:]]
        + [_kept(graph, node.output(), node, is_input=False)]
        for node in calls
    ]
    graph.eraseOutput(0)
    for values in kept:
        for value in values:
            graph.registerOutput(value)
    graph.makeMultiOutputIntoTuple()
    returned = torch._C._create_function_from_graph("calls", graph)(module, *copied(arguments))
    results = iter(returned if sum(map(len, kept)) > 1 else [returned])

    for node, values in zip(calls, kept, strict=True):
        *given, output = (next(results) for _ in values)
        path, child = _path(graph, node.inputsAt(0)), module
        for word in path:
            child = child.getattr(word)
        name = prefix + ".".join(path)
        layer = names.next_call(name)
        # Tracing reorders a module's arguments and results, so only their values can tell them apart.
        if len(taken := _floating(given)) == 1:
            recorder.add(layer + INPUT, taken[0])
        _add_calls(recorder, names, f"{name}.", child, node.s("name"), given)
        for index, tensor in enumerate(_floating(output)):
            recorder.add(f"{layer}:~{index}" if index else layer, tensor)


def _path(graph: Any, module: Any) -> list[str]:
    """The attributes that lead from the graph's own module to this one. Empty if none do."""
    words: list[str] = []
    while module.node().kind() == "prim::GetAttr":
        words.insert(0, module.node().s("name"))
        module = module.node().input()
    return words if module.unique() == next(graph.inputs()).unique() else []


def _kept(graph: Any, value: Any, call: Any, is_input: bool) -> Any:
    """A copy of a tensor as the call takes or gives it, since a later operation may work in place."""
    if value.type().kind() != "TensorType":
        return value
    with graph.insert_point_guard(call):
        memory_format = graph.insertConstant(None)
    clone = graph.create("aten::clone", [value, memory_format])
    return (clone.insertBefore(call) if is_input else clone.insertAfter(call)).output()


def _floating(value: object) -> "list[torch.Tensor]":
    return [tensor for tensor in arrays(value) if is_plain_tensor(tensor) and tensor.is_floating_point()]
