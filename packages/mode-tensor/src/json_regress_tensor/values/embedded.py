"""Tensor rules for the arrays inside a value that the JSON walk compares."""

from typing import Any

import numpy as np

from json_regress import values
from json_regress.jsontext import REDACTED
from json_regress.plugin import Executor, Failure, UnusedRule
from json_regress.values import Array, Node, ValuePath
from json_regress_tensor.compare.batch import Pair, compare_pairs
from json_regress_tensor.compare.names import Names, with_lists_around
from json_regress_tensor.model.tensors import ArrayTensor, Tensor
from json_regress_tensor.rules import NamedRules
from json_regress_tensor.values.arrays import as_array, as_tensor

Verdict = tuple[str | None, Any]
"""A finding's code and its details, or None for the code if the pair passed."""

_LEFT_OUT = object()


def judge(pairs: list[tuple[str, Node, Node]], rules: NamedRules, detailed: bool) -> list[Verdict]:
    """The verdict on each (name, expected, actual). One of the two may be plain numbers, and no array."""
    names = Names(rules)
    tensor_pairs = []
    for name, *nodes in pairs:
        try:
            expected, actual = _tensors(nodes)
        except ValueError as error:
            raise Failure("invalid_input", f"{name or 'the array'}: {error}") from None
        ruled_as = names.overridden_as(name)
        tolerances = names.tolerances(ruled_as, expected.dtype, alone=not name, is_scalar=not expected.shape)
        tensor_pairs.append(Pair(expected, actual, tolerances))
    with Executor() as executor:
        outcomes = compare_pairs(tensor_pairs, rules, executor, detailed=len(pairs) if detailed else 0)
    return [(outcome.code, outcome.details) for outcome in outcomes]


def _tensors(nodes: list[Node]) -> list[Tensor]:
    if all(type(node) is Array for node in nodes):
        return [as_tensor(node.data) for node in nodes]
    # Plain numbers have no dtype, so the two are compared by value.
    arrays = [as_array(node.data) if type(node) is Array else node for node in nodes]
    return [ArrayTensor(np.asarray(array, np.float64)) for array in arrays]


def overridden(leaf_names: list[str], rules: NamedRules) -> dict[str, tuple[float, float]]:
    """The absolute and relative tolerance of each name that an override selects, or a list around it."""
    names = Names(rules)
    ruled_as = {name: names.overridden_as(name) for name in leaf_names}
    found = {
        name: names.tolerances(by, "float64") for name, by in ruled_as.items() if names.is_overridden(by)
    }
    return {name: (tolerances.absolute, tolerances.relative) for name, tolerances in found.items()}


def unused_names(expected: Node, actual: Node, rules: NamedRules) -> list[UnusedRule]:
    """The overrides and renames that select no leaf of either tree."""
    if not (rules.overrides or rules.rename):
        return []
    names = Names(rules)
    in_expected, in_actual = (
        [values.dotted(path) for path, _ in values.leaves(root)] for root in (expected, actual)
    )
    leaf_names = {*in_expected, *map(names.renamed, in_actual)}
    return names.unused({each for name in leaf_names for each in with_lists_around(name)}, in_actual)


def apply_names(expected: Node, actual: Node, rules: NamedRules) -> tuple[Node, Node]:
    """Both trees without what `ignore` names, and with each leaf that `rename` names in its new place."""
    names = Names(rules)
    paths = {values.dotted(path): path for path, _ in values.leaves(expected)} if rules.rename else {}
    moved: dict[ValuePath, Node] = {}

    def pruned(node: Node, path: ValuePath, is_actual: bool) -> Node:
        name = values.dotted(path)
        new_name = names.renamed(name) if is_actual else name
        if new_name != name and new_name in paths:
            names.refuse_ignoring_old_name(name, new_name)
        if path and (names.ignores(name) or names.ignores(new_name)):
            return _LEFT_OUT
        if values.is_leaf(node):
            node = names.showable(name, node)
            if new_name == name or new_name not in paths:
                return node
            if moved.setdefault(paths[new_name], node) is not node:
                raise Failure("invalid_rules", f"rename: two tensors would be named {new_name!r}")
            return _LEFT_OUT
        return _compacted(
            values.with_children(node, lambda step, part: pruned(part, (*path, step), is_actual))
        )

    expected, actual = pruned(expected, (), False), pruned(actual, (), True)
    if expected is _LEFT_OUT and actual is _LEFT_OUT and not moved:
        raise Failure("invalid_rules", "ignore: everything is left out, so nothing would be compared")
    for path, leaf in moved.items():
        actual = _inserted(actual, path, leaf, values.dotted(path))
    return ({} if expected is _LEFT_OUT else expected), ({} if actual is _LEFT_OUT else actual)


def _compacted(container: Node) -> Node:
    """Without the members that are left out. In a list, those before the last keep their places."""
    if type(container) is values.Typed:
        return values.with_children(container, lambda _, part: REDACTED if part is _LEFT_OUT else part)
    if type(container) is dict:
        return {key: part for key, part in container.items() if part is not _LEFT_OUT} or _LEFT_OUT
    while container and container[-1] is _LEFT_OUT:
        container.pop()
    return [REDACTED if part is _LEFT_OUT else part for part in container] or _LEFT_OUT


def _inserted(node: Node, path: ValuePath, leaf: Node, name: str) -> Node:
    """The tree with a leaf at this path, and with the containers on the way that it lacked."""
    is_vacant = node is _LEFT_OUT or node is REDACTED
    if not path and is_vacant:
        return leaf
    if path and isinstance(path[0], str) and (is_vacant or type(node) is dict):
        members = {} if is_vacant else node
        return {**members, path[0]: _inserted(members.get(path[0], _LEFT_OUT), path[1:], leaf, name)}
    if path and isinstance(path[0], int) and (is_vacant or type(node) in (list, tuple)):
        elements = [] if is_vacant else list(node)
        elements += [REDACTED] * (path[0] + 1 - len(elements))
        elements[path[0]] = _inserted(elements[path[0]], path[1:], leaf, name)
        return elements
    raise Failure("invalid_rules", f"rename: the actual value already has something in the place of {name!r}")
