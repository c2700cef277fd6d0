"""Names the values of an ONNX graph after the PyTorch modules that they came from.

Both of torch's exporters say which modules each node was traced in. A module's output is then the last
value that leaves its nodes:

    node       modules                  its value is used by    and so is recorded as
    MatMul     mlp, mlp.fc              Add
    Add        mlp, mlp.fc              Gelu                    mlp.fc
    Gelu       mlp, mlp.act             the graph's output      mlp.act, and mlp

A module's nodes lie together in the graph, so a second run of them is its second call, `mlp#2`.
"""

import ast
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import onnx

from json_regress_checkpoints.format.manifest import WITH_NORM

_SCOPES_KEY = "pkg.torch.onnx.name_scopes"
_CLASSES_KEY = "pkg.torch.onnx.class_hierarchy"
_REPEAT = re.compile(r"_\d+$")

_Scopes = tuple[str, ...]
"""The full names of the modules that a node lies in, outermost first."""


class ModuleCall(NamedTuple):
    layer: str
    values: list[str]
    """Those that leave it, in the order of the graph."""
    last_node: int
    entering: list[str]
    """The values that it takes from outside and that depend on the graph's inputs, in the order of use."""


class _OpenCall:
    """A call of a module, while its nodes are being collected."""

    def __init__(self, module: str) -> None:
        self.module = module
        self.nodes: list[int] = []
        self.first_use: tuple[object, ...] | None = None
        """The module, operation and weights of its first node that has any."""
        self.is_doubtful = False
        """Whether it may be two calls in a row, which cannot be told apart."""
        self.has_absorbed_norm = False
        self.is_folded_norm = False


def module_calls(graph: onnx.GraphProto) -> list[ModuleCall]:
    """Each call of a module that gives out a value, in the order in which the calls end."""
    scopes = _scopes_of_nodes(graph)
    users = defaultdict(list)
    for index, node in enumerate(graph.node):
        for value in inputs_of(node):
            users[value].append(index)
    returned = {output.name for output in graph.output}
    varying = _varying_values(graph)
    counts: Counter[str] = Counter()
    calls = []
    for call in _calls(graph, scopes):
        counts[call.module] += 1
        inside = set(call.nodes)
        values = [
            value
            for index in call.nodes
            for value in graph.node[index].output
            # A node that an optimizer made may belong to this module as well as to the next. If it only
            # splits the value, that is the module's result either way.
            if value in returned
            or any(
                user not in inside and (scopes[user] is not None or graph.node[user].op_type == "Split")
                for user in users[value]
            )
        ]
        if values and not call.is_doubtful:
            layer = call.module if counts[call.module] == 1 else f"{call.module}#{counts[call.module]}"
            if call.has_absorbed_norm:
                layer += WITH_NORM
            calls.append(ModuleCall(layer, values, call.nodes[-1], _entering(graph, call, varying)))
    return calls


def _varying_values(graph: onnx.GraphProto) -> set[str]:
    """Those that depend on the graph's inputs, unlike a weight or what is computed from weights alone."""
    varying = {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        if not varying.isdisjoint(inputs_of(node)):
            varying.update(node.output)
    return varying


def _entering(graph: onnx.GraphProto, call: _OpenCall, varying: set[str]) -> list[str]:
    nodes = [graph.node[index] for index in call.nodes]
    if call.is_folded_norm:
        return []  # What enters it is the convolution's input.
    made = {value for node in nodes for value in node.output}
    used = dict.fromkeys(value for node in nodes for value in inputs_of(node))
    return [value for value in used if value in varying and value not in made]


def inputs_of(node: onnx.NodeProto) -> Iterator[str]:
    """Including those that a branch or a loop takes from the graph around it."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for body in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            for inner in body.node:
                yield from inputs_of(inner)
            yield from (output.name for output in body.output)


def _calls(graph: onnx.GraphProto, scopes: list[_Scopes | None]) -> Iterator[_OpenCall]:
    weights = _weight_keys(graph)
    stack: list[_OpenCall] = []
    for index, (node, modules) in enumerate(zip(graph.node, scopes, strict=True)):
        if modules is None:
            continue
        depth = 0
        while depth < min(len(stack), len(modules)) and stack[depth].module == modules[depth]:
            depth += 1
        used = [weights[name] for name in node.input if name in weights]
        use = (*modules[-1:], node.op_type, *used) if used else None
        if use and 0 < depth == len(stack) == len(modules) and use == stack[-1].first_use:
            depth -= 1  # It starts over with its first weight, so it is called twice in a row.
        while len(stack) > depth:
            yield stack.pop()
        for call in stack[: len(modules) - 1]:
            # Either this module is called again, or only its first child is. A wrong name is worse than none.
            call.is_doubtful |= use is not None and use == call.first_use
        stack += map(_OpenCall, modules[depth:])
        for call in stack:
            call.nodes.append(index)
            call.first_use = call.first_use or use
        if stack:
            stack[-1].has_absorbed_norm = _has_absorbed_batch_norm(node)
            stack[-1].is_folded_norm |= _is_folded_batch_norm(node)
    yield from reversed(stack)


def _weight_keys(graph: onnx.GraphProto) -> dict[str, object]:
    """What tells each weight from the others. The older exporter gives each call a copy, or an alias."""
    keys: dict[str, object] = {
        tensor.name: hash(tensor.raw_data or tensor.name)
        for tensor in graph.initializer
        if tensor.dims and tensor.data_type != tensor.INT64
    }
    for node in graph.node:
        if node.op_type == "Identity" and node.input[0] in keys:
            keys[node.output[0]] = keys[node.input[0]]
    return keys


def _has_absorbed_batch_norm(node: onnx.NodeProto) -> bool:
    """The older exporter folds a batch norm into new weights, and keeps the convolution's name."""
    return bool(node.op_type == "Conv" and node.input[1].startswith("onnx::Conv"))


def _is_folded_batch_norm(node: onnx.NodeProto) -> bool:
    """The dynamo exporter gives the norm's name to a convolution, or a linear layer, that absorbed it."""
    classes = (entry.value for entry in node.metadata_props if entry.key == _CLASSES_KEY)
    return node.op_type != "BatchNormalization" and any("batch_norm" in stated for stated in classes)


def _scopes_of_nodes(graph: onnx.GraphProto) -> list[_Scopes | None]:
    """None for a node that does not say, and for a constant, which an exporter may put anywhere."""
    with_weights = {tensor.name.rpartition(".")[0] for tensor in graph.initializer}
    seen: set[str] = set()
    scopes: list[_Scopes | None] = []
    full_names: dict[str, str] = {}
    for node in graph.node:
        stated = next((entry.value for entry in node.metadata_props if entry.key == _SCOPES_KEY), None)
        if node.op_type == "Constant":
            scopes.append(None)
        elif stated is not None:
            # The list starts with the model itself, and ends with the name of the operation.
            scopes.append(tuple(ast.literal_eval(stated)[1:-1]))
        elif node.name.startswith("/"):
            scopes.append(modules := _scopes_in_name(node.name, seen, with_weights))
            for owner in (name.rpartition(".")[0] for name in node.input if not name.startswith("/")):
                for module, full_name in _names_in_owner(modules, owner).items():
                    full_names.setdefault(module, full_name)
        else:
            scopes.append(None)
    return [modules and _in_full(modules, full_names) for modules in scopes]


def _names_in_owner(modules: _Scopes, owner: str) -> dict[str, str]:
    """The full names of a node's modules, if the innermost is the `owner` of a weight that the node takes.

    The older exporter leaves out a module that is never called itself, such as a `ModuleDict`. It calls
    `transformer.h.0.fc` just `h.0.fc`, but the name of its weight is whole.
    """
    words, names, end = owner.split("."), {}, 0
    for parent, module in itertools.pairwise(("", *modules)):
        for word in module.removeprefix(parent).lstrip(".").split("."):
            if word not in words[end:]:
                return {}
            end = words.index(word, end) + 1
        names[module] = ".".join(words[:end])
    return names if end == len(words) else {}


def _in_full(modules: _Scopes, full_names: dict[str, str]) -> _Scopes:
    """A module that has no weights is named after the one around it."""
    names = [""]
    for parent, module in itertools.pairwise(("", *modules)):
        inherited = names[-1] + module.removeprefix(parent) if module.startswith(parent) else module
        names.append(full_names.get(module, inherited))
    return tuple(names[1:])


def _scopes_in_name(name: str, seen: set[str], with_weights: set[str]) -> _Scopes:
    """From the older exporter's `/block/layers/layers.0/act_1/Relu`: block, block.layers, block.layers.0, ...

    A numbered child repeats its parent's name. `act_1` is the second call of `act` if there was a first,
    and otherwise a module of that name, as GPT-2's `ln_1` is.
    """
    modules: list[str] = []
    previous = ""
    for part in name.split("/")[1:-1]:
        own = part.removeprefix(f"{previous}.") if previous else part
        module = f"{modules[-1]}.{own}" if modules else own
        if module not in with_weights and _REPEAT.sub("", module) in seen:
            module = _REPEAT.sub("", module)
        seen.add(module)
        modules.append(module)
        previous = part
    return tuple(modules)
