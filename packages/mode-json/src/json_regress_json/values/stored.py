"""A value with types as a baseline, and such a file without what the rules ignore.

A value with arrays becomes a safetensors file. Without arrays, or without mode `tensor`, it becomes JSON
in which each typed part names its type.
"""

import math
import re

import msgspec

from json_regress import values
from json_regress.jsontext import REDACTED, encode_node, nonfinite, without_type
from json_regress.plugin import Failure, Source, Stored
from json_regress.values import Array, Field, Node, Tree, Typed
from json_regress_json.compare import raw
from json_regress_json.compare.inputs import is_lines, read_document
from json_regress_json.redact.files import redact as redact_json
from json_regress_json.rules import JsonRules
from json_regress_json.rules.scopes import Scope, root_scope
from json_regress_json.update import update as update_json
from json_regress_json.values.ignored import without_ignored_fields
from json_regress_json.values.kernel import Kernel, load_kernel, restricted_to
from json_regress_json.values.sides import has_types, needs_document, plain_tree, read_tree
from json_regress_json.values.tokens import reaches_inside

# An array of up to this many values may be the key of a record, by which redaction pairs the two sides.
_KEY_SIZE = 16
# Indented, a number with its dtype would take four lines. No string holds a line break, so none is matched.
_TYPED_LEAF = re.compile(rb'\{\n *("\$type": [^\n]*)\n *("value": [^\n]*)\n *\}')


def store(source: Source, rules: JsonRules) -> Stored:
    """The baseline of a value in memory that has types, or had parts that JSON cannot hold."""
    (tree,), _ = without_ignored_fields([source.tree], rules)
    root = _without_names(tree.root, rules)
    if tree.has_scalars and not tree.has_arrays and getattr(rules, "allow_dtype_change", False):
        root = _with_plain_floats(root)
    if needs_document(tree):
        return _write(root, source, as_tensors=tree.has_arrays)
    return _as_json(root, source)


def _with_plain_floats(node: Node) -> Node:
    if type(node) is Array and "float" in node.dtype:
        return without_type(node)
    return values.with_children(node, lambda _, member: _with_plain_floats(member))


def update(expected: Source, actual: Source, rules: JsonRules) -> Stored | None:
    """The baseline with the fewest changes, or None if either side has arrays.

    The two are updated as plain JSON, and each part then gets the type that `actual` has at its path. Under
    an `arrays` rule the baseline may keep another order, so there the indices of a path do not count.
    """
    if not all(side.has_suffix(".json") for side in (expected, actual)):
        return None
    trees = [_read(expected), _read(actual)]
    if any(tree.has_arrays for tree in trees):
        return None
    types: dict[tuple[object, ...], set[tuple[str, tuple[str, ...]]]] = {}
    no_type = "", ()

    def place(path: values.ValuePath) -> tuple[object, ...]:
        if not rules.arrays:
            return path
        return tuple(step if isinstance(step, str | Field) else None for step in path)

    def plain(node: Node, path: values.ValuePath) -> Node:
        if node is not None:
            kind = (node.dtype, node.fields) if type(node) is Typed else no_type
            types.setdefault(place(path), set()).add(kind)
        node = values.with_children(node, lambda step, member: plain(member, (*path, step)))
        return node.value if type(node) is Typed else node

    def typed(node: Node, path: values.ValuePath) -> Node:
        dtype, fields = next(iter(types.get(place(path), ())), no_type)
        # Under a matcher, the baseline may hold something of another form than `actual` has there.
        if fields:
            fits = type(node) is list and len(node) == len(fields)
        else:
            fits = node is not None and values.children(node) is None and not _is_placeholder(node)
        if dtype and fits:
            node = Typed(dtype, node, fields=fields)
        return values.with_children(node, lambda step, member: typed(member, (*path, step)))

    plain_expected = Source(expected.side, expected.name, None, plain(trees[0].root, ()))
    types.clear()  # only those of actual are wanted
    plain_actual = Source(actual.side, actual.name, None, plain(trees[1].root, ()))
    if any(len(found) > 1 for found in types.values()):
        return None
    text = b"".join(update_json(plain_expected, plain_actual, rules).chunks)
    root = plain_tree(nonfinite.with_stand_ins(text), actual)
    return _write(typed(root, ()), actual, as_tensors=False) if has_types(actual) else _as_json(root, actual)


def redact(source: Source, other: Source | None, matching: Source | None, rules: JsonRules) -> Stored | None:
    """`source` without what the rules ignore, if any of the three has types. None if it hides nothing.

    Which values are secret is decided in one place, on JSON text. So each side is first written as plain
    JSON, and the placeholders that this text gets are then copied into the tree.
    """
    if not rules.ignores_values:
        return None
    json_rules = restricted_to(rules, JsonRules)
    scope = root_scope(json_rules)
    as_read = [_read(side) for side in (source, other, matching) if side]
    trees, _ = without_ignored_fields(as_read, rules)
    root = _without_names(trees[0].root, rules)
    if other is not None:
        other = _as_plain(_without_names(trees[1].root, rules), other, scope)
    elif trees[0].has_fields:
        # This raises if a secret seems to have moved, which only the names of the fields can tell.
        redact_json(_as_plain(_fields_as_members(root), source, scope), None, json_rules)
    if stored := redact_json(_as_plain(root, source, scope), other, json_rules):
        root = _with_placeholders(root, raw.decode(nonfinite.with_stand_ins(b"".join(stored.chunks))))
    if has_types(source):
        return _write(root, source, as_tensors=source.has_suffix(".safetensors"))
    if matching is not None and root == as_read[0].root:
        return None  # so that the baseline keeps its layout
    if is_lines(source, source):
        assert source.path is not None
        records = (encode_node(record, source, non_finite=True) for record in root)
        return Stored(source.path.suffix, [nonfinite.with_words(record) + b"\n" for record in records])
    return _as_json(root, source)


def _fields_as_members(node: Node) -> Node:
    node = values.with_children(node, lambda _, member: _fields_as_members(member))
    return dict(zip(node.fields, node.value, strict=True)) if type(node) is Typed and node.fields else node


def _as_json(root: Node, source: Source) -> Stored:
    text = msgspec.json.format(encode_node(root, source, non_finite=True))
    return Stored(".json", [nonfinite.with_words(text), b"\n"])


def _read(source: Source) -> Tree:
    if has_types(source):
        return read_tree(source)
    return Tree(plain_tree(read_document(source, is_lines(source, source)).text, source))


def _write(root: Node, source: Source, as_tensors: bool) -> Stored:
    if as_tensors and (kernel := load_kernel()):
        stored: Stored = kernel.call("write_arrays", Stored, root=root, source=source)
        return stored
    try:
        text = msgspec.json.format(values.write_document(root))
    except values.Unwritable as error:
        raise source.failure("invalid_input", str(error), path=error.path) from None
    return Stored(".json", [_TYPED_LEAF.sub(rb"{\1 \2}", text), b"\n"])


def _without_names(root: Node, rules: JsonRules) -> Node:
    kernel = Kernel.under(rules) if rules.ignore and rules.mode == "values" else None
    return kernel.hide_names(root) if kernel else root


def _as_plain(root: Node, source: Source, scope: Scope) -> Source:
    """The tree as a plain value, with a label for each large array in which no rule selects anything."""

    def plain(node: Node, scope: Scope) -> Node:
        if type(node) is Typed:
            node = node.value
        if type(node) is not Array:
            return values.with_children(node, lambda step, member: plain(member, scope.child(step)))
        if reaches_inside(scope, len(node.shape)):
            return node
        if math.prod(node.shape) <= _KEY_SIZE:
            try:
                return plain_tree(encode_node(node, source, non_finite=True), source)
            except Failure:
                pass
        return values.type_label(node)

    return Source(source.side, source.name, None, plain(root, scope))


def _with_placeholders(node: Node, redacted: Node) -> Node:
    """The node, with each placeholder that `redacted`, its plain form, has."""
    if _is_placeholder(redacted):
        return redacted
    if type(node) is Array:
        if not any(_is_placeholder(leaf) for _, leaf, _ in values.descend(redacted)):
            return node
        node = Typed(node.dtype, without_type(node), node.shape)
    return values.with_children(node, lambda step, member: _with_placeholders(member, redacted[step]))


def _is_placeholder(node: Node) -> bool:
    """In a bundle they are numbered, and one for a record is an object that keeps the record's key."""
    if type(node) is dict:
        return REDACTED in node
    return type(node) is str and node.startswith(REDACTED.removesuffix(">"))
