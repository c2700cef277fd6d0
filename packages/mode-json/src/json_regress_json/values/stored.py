"""A value with types as a baseline, and such a file without what the rules ignore.

A value with arrays becomes a safetensors file. Without arrays, or without mode `tensor`, it becomes JSON
in which each typed part names its type.
"""

import math

import msgspec

from json_regress import values
from json_regress.jsontext import REDACTED, encode_node, nonfinite, without_type
from json_regress.plugin import Failure, Source, Stored
from json_regress.values import Array, Node, Tree, Typed
from json_regress_json.compare import raw
from json_regress_json.compare.inputs import is_lines, read_document
from json_regress_json.redact.files import redact as redact_json
from json_regress_json.rules import JsonRules
from json_regress_json.rules.scopes import Scope, root_scope
from json_regress_json.values.excused import without_ignored_fields
from json_regress_json.values.kernel import Kernel, load_kernel, share_of
from json_regress_json.values.sides import has_types, plain_tree, read_tree
from json_regress_json.values.tokens import reaches_inside

# An array of up to this many values may be the key of a record, by which redaction pairs the two sides.
_KEY_SIZE = 16


def store(source: Source, rules: JsonRules) -> Stored:
    """The baseline of a value in memory that has types, or had parts that JSON cannot hold."""
    (tree,), _ = without_ignored_fields([source.tree], rules)
    root = _without_names(tree.root, rules)
    return _write(root, source, as_tensors=tree.has_arrays) if tree.has_types else _as_json(root, source)


def redact(source: Source, other: Source | None, rules: JsonRules) -> Stored | None:
    """`source` without what the rules ignore, if it or `other` has types. None if it hides nothing.

    Which values are secret is decided in one place, on JSON text. So each side is first written as plain
    JSON, and the placeholders that this text gets are then copied into the tree.
    """
    if not rules.ignores_values:
        return None
    json_rules = share_of(rules, JsonRules)
    scope = root_scope(json_rules)
    trees, _ = without_ignored_fields([_read(side) for side in (source, other) if side], rules)
    root = _without_names(trees[0].root, rules)
    if other is not None:
        other = _as_plain(_without_names(trees[1].root, rules), other, scope)
    if stored := redact_json(_as_plain(root, source, scope), other, json_rules):
        root = _with_placeholders(root, raw.decode(nonfinite.with_stand_ins(b"".join(stored.chunks))))
    if has_types(source):
        return _write(root, source, as_tensors=source.has_suffix(".safetensors"))
    if is_lines(source, source):
        assert source.path is not None
        records = (encode_node(record, source, non_finite=True) for record in root)
        return Stored(source.path.suffix, [nonfinite.with_words(record) + b"\n" for record in records])
    return _as_json(root, source)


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
        return Stored(".json", [msgspec.json.format(values.write_document(root)), b"\n"])
    except values.Unwritable as error:
        raise source.failure("invalid_input", str(error), path=error.path) from None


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
