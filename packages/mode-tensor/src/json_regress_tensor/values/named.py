"""A walked value as tensors by dotted name.

    {"out": [logits, None], "loss": 0.5}   ->   out.0: the array, out.1: a setting, loss: a float64 scalar

Names are all that a flat file has, so a value pairs with a file by them. Two values also have a
structure, and `reconcile` makes a finding of any difference in it that the names hide.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import msgspec
import numpy as np

from json_regress import values
from json_regress.jsontext import REDACTED
from json_regress.plugin import Source
from json_regress.values import Array, Node, Refused, Typed, ValuePath
from json_regress_tensor.compare.names import Names
from json_regress_tensor.model.dtypes import is_numpy_own
from json_regress_tensor.model.tensors import ArrayTensor, Setting, Tensor, Tensors, Unreadable
from json_regress_tensor.rules import NumericRules
from json_regress_tensor.values.arrays import as_tensor

MAX_ENTRIES = 2_000_000
"""In a value from a file, beyond one for each byte of it: a small pickle can repeat a list without end."""
LONE_NAME = "tensor"
"""The name of a lone array in a baseline, if npy cannot hold its dtype."""


class NestedTensors(dict[str, Tensor]):
    """The leaves of a value by name, and what the names do not say."""

    def __init__(self, root: Node, source: Source, has_structure: bool) -> None:
        self.root = root
        self.source = source
        self.has_structure = has_structure
        """Whether its paths must agree with the other side's, and not only its names."""
        self.paths: dict[str, ValuePath] = {}
        self.types: dict[str, Array | Typed] = {}
        """The nodes that state a type, such as an array or a named tuple, whether leaves or not."""
        self.containers: list[str] = []


def read_value(value: object, steps: Sequence[str], source: Source) -> Tensors:
    """The tensors in what a file was decoded to. Its arrays may be `Tensor` objects already."""
    try:
        tree = values.walk(value, convert=_tensor_as_node, max_entries=MAX_ENTRIES + source.size())
    except values.TooManyEntries:
        raise source.failure("invalid_input", f"it has more than {MAX_ENTRIES:,} entries") from None
    # A checkpoint is often saved flat and loaded nested, or the reverse, so it pairs by name alone.
    return tensors_of(at_pointer(tree.root, steps, source), source, has_structure=False)


def _tensor_as_node(part: object) -> object:
    return Array(part.dtype, part.shape, part) if isinstance(part, Tensor) else part


def at_pointer(node: Node, steps: Sequence[str], source: Source) -> Node:
    """The part that a pointer's steps lead to. A lone array is itself."""
    if type(node) is Array:
        return node
    for step in steps:
        members = {values.dotted([key]): member for key, member in values.children(node) or ()}
        if step not in members:
            raise source.failure("invalid_input", f"the pointer leads nowhere: there is no {step!r}")
        node = members[step]
    return node


def tensors_of(root: Node, source: Source, has_structure: bool = True) -> Tensors:
    """A lone tensor if the root is a leaf, and otherwise the leaves by name."""
    if values.children(root) is None or values.number_dtype(root):
        return tensor_of(root)
    return _named_leaves(root, source, has_structure)


def _named_leaves(root: Node, source: Source, has_structure: bool) -> NestedTensors:
    tensors = NestedTensors(root, source, has_structure)
    for path, node, is_leaf in values.descend(root):
        name = values.dotted(path)
        if type(node) in (Array, Typed):
            tensors.types.setdefault(name, node)
        if not is_leaf:
            if path:
                tensors.containers.append(name)
        elif name in tensors:
            raise source.failure("invalid_input", f"two entries are both named {name!r}", tensor=name)
        elif path or node:  # an empty root holds nothing
            tensors[name] = tensor_of(node)
            tensors.paths[name] = path
    return tensors


def tensor_of(leaf: Node) -> Tensor:
    """Arrays and numbers are tensors. Any other leaf is a setting, which no tolerance reaches."""
    if type(leaf) is Typed:
        leaf = leaf.value
    if type(leaf) is Refused:
        return Unreadable(leaf.cause)
    try:
        if type(leaf) is Array:
            return as_tensor(leaf.data)
        if dtype := values.number_dtype(leaf):
            with contextlib.suppress(OverflowError):  # an integer past int64 is compared as it is written
                return ArrayTensor(np.array(leaf, dtype))
        return Setting(msgspec.Raw(values.encode_sorted(leaf)))
    except ValueError as error:
        return Unreadable(str(error))


def reconcile(expected: Tensors, actual: Tensors, rules: NumericRules) -> tuple[Tensors, Tensors]:
    """Prepare two sides for pairing by name, if either came from a nested value.

    Where the two have different paths or types under one name, each gets a setting that spells its own:
    `a.0` is `$["a.0"]` on one side, and `$.a[0]` on the other.
    """
    if isinstance(expected, Tensor) and not isinstance(actual, Tensor):
        return _against_lone(expected, actual)
    if isinstance(actual, Tensor) and not isinstance(expected, Tensor):
        return _against_lone(actual, expected)[::-1]
    if isinstance(expected, Tensor) or isinstance(actual, Tensor):
        return expected, actual
    expected, actual = _without_fields([expected, actual], rules)
    nested = [side for side in (expected, actual) if isinstance(side, NestedTensors)]
    if len(nested) == 2 and all(side.has_structure for side in nested):
        _mark_differences(*nested)
    ignored = ignored_containers(nested, rules)
    return collapsed(expected, ignored), collapsed(actual, ignored)


def without_ignored_fields(roots: list[Node], rules: NumericRules) -> list[Node]:
    """The trees without what the rules ignore by the name of a tuple's field, as `login.token` for `login.1`.

    Each loses what any of them has to hide, since one may hold the tuple as a plain list.
    """
    if not rules.ignores_values:
        return roots
    names = Names(rules)

    def hidden(node: Node, path: ValuePath) -> Iterator[ValuePath]:
        if values.Field in map(type, path) and names.ignores(".".join(values.names(path, fields=True))):
            yield path
        elif type(node) is Typed or not values.is_leaf(node):
            for step, member in values.children(node) or ():
                yield from hidden(member, (*path, step))

    paths = {path for root in roots for path in hidden(root, ())}
    return [values.replaced_at(root, paths, REDACTED) for root in roots]


def _without_fields(sides: list[dict[str, Tensor]], rules: NumericRules) -> list[dict[str, Tensor]]:
    roots = [side.root if isinstance(side, NestedTensors) else None for side in sides]
    return [
        _named_leaves(root, side.source, side.has_structure)
        if isinstance(side, NestedTensors) and root is not side.root
        else side
        for side, root in zip(sides, without_ignored_fields(roots, rules), strict=True)
    ]


def ignored_containers(sides: Iterable[object], rules: NumericRules) -> set[str]:
    """The containers that `ignore` names, as it may name a set, a model or an array of text."""
    if not rules.ignores_values:
        return set()
    names = Names(rules)
    nested = (side for side in sides if isinstance(side, NestedTensors))
    return {name for side in nested for name in side.containers if names.ignores(name)}


def _mark_differences(expected: NestedTensors, actual: NestedTensors) -> None:
    for name, path in expected.paths.items():
        if actual.paths.get(name, path) != path:
            for side in (expected, actual):
                side[name] = Setting(values.json_path(side.paths[name]))
    for name in expected.types.keys() & actual.types.keys():
        nodes = expected.types[name], actual.types[name]
        # The comparison of two arrays of numbers reports their shapes and dtypes itself.
        if Typed in map(type, nodes) and values.types_differ(*nodes):
            expected[name], actual[name] = (Setting(values.type_label(node)) for node in nodes)


def _against_lone(lone: Tensor, named: dict[str, Tensor]) -> tuple[Tensors, Tensors]:
    """Some named sides stand for one thing, and can be compared with a lone tensor after all.

    Those are the baseline of a lone bfloat16 array, and a root with a type, such as an array of text.
    """
    is_flat_file = not isinstance(named, NestedTensors)
    if is_flat_file and named.keys() == {LONE_NAME} and not is_numpy_own(named[LONE_NAME].dtype):
        return lone, named[LONE_NAME]
    if not isinstance(named, NestedTensors) or "" not in named.types:
        return lone, named
    root = named.types[""]
    if isinstance(root, Typed) and root.shape is not None:
        return Setting(f"{lone.dtype} {list(lone.shape)}"), Setting(values.type_label(root))
    if named.paths == {"": ()}:
        return lone, named[""]
    return lone, named


def collapsed(tensors: dict[str, Tensor], containers: set[str]) -> dict[str, Tensor]:
    """With one entry in place of all that lies in each of these containers, for `ignore` to leave out."""
    if not containers:
        return tensors
    kept = {}
    for name, tensor in tensors.items():
        parents = (name[:at] for at, character in enumerate(name) if character == ".")
        kept[next((parent for parent in parents if parent in containers), name)] = tensor
    return kept


def showable(setting: Setting, names: Names, known_as: Iterable[str]) -> Setting:
    """The setting, or a placeholder if it is JSON text with an ignored part under one of these names."""
    if not setting.json.startswith(b'"'):
        return setting
    text = shown = msgspec.json.decode(setting.json)
    for name in known_as:
        shown = names.showable(name, shown)
    return setting if shown is text else Setting(shown)
