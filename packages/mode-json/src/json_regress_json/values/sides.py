"""Which inputs have types that JSON lacks: values in memory, and the baselines that hold them."""

from json_regress import values
from json_regress.inputs import open_text
from json_regress.jsontext import nonfinite, parse_strict, read_json
from json_regress.plugin import Source
from json_regress.values import Node, Tree


def has_types(source: Source) -> bool:
    """Whether the input is more than JSON. Only the start of a file is read."""
    if source.in_memory:
        return source.tree.has_types
    if source.has_suffix(".safetensors"):
        return not source.is_folder and values.is_document(source.head(64))
    # Looking into each JSON file of a directory would slow it. As plain JSON, its types are compared too.
    if source.member or not source.has_text_suffix(".json") or source.is_folder:
        return False
    with open_text(source) as text:
        return values.is_document(text.read(64))


def needs_document(tree: Tree) -> bool:
    """Whether plain JSON would lose a type of the value, or would be read back as a stored value."""
    return (
        tree.has_types or tree.has_scalars or (type(tree.root) is dict and values.DOCUMENT_KEY in tree.root)
    )


def needs_array_rules(source: Source, other: Source | None, rule_names: frozenset[str]) -> bool:
    """Whether a side has arrays, and a rule is given that says how they are judged."""
    sides = [side for side in (source, other) if side is not None]
    if "allow_dtype_change" in rule_names and any(side.in_memory and side.tree.has_scalars for side in sides):
        return True
    if not rule_names or not any(map(_has_arrays, sides)):
        return False
    from json_regress_json.rules import JsonRules

    return not rule_names <= set(JsonRules.__struct_encode_fields__) - {"absolute", "relative", "ignore"}


def _has_arrays(source: Source) -> bool:
    return (
        source.tree.has_arrays
        if source.in_memory
        else source.has_suffix(".safetensors") and has_types(source)
    )


def plain_tree(text: bytes, source: Source) -> Node:
    """The value of plain JSON text, with a float for each stand-in of NaN or infinity."""

    def with_floats(_: object, node: Node) -> Node:
        return (
            nonfinite.number_of(node)
            if nonfinite.is_stand_in(node)
            else values.with_children(node, with_floats)
        )

    root = parse_strict(text, source)
    return with_floats(None, root) if nonfinite.has_stand_in(text) else root


def read_tree(source: Source) -> Tree:
    """The tree of an input that `has_types`."""
    if source.in_memory:
        return source.tree
    if source.has_text_suffix(".json"):
        try:
            return values.read_document(read_json(source))
        except ValueError as error:
            raise source.failure("invalid_input", f"the stored value is damaged: {error}") from None
    from json_regress_json.values.kernel import load_kernel

    kernel = load_kernel()
    if kernel is None:
        raise source.failure("invalid_input", "it holds arrays: install json-regress-mode-tensor to read it")
    tree: Tree = kernel.call("read_arrays", Tree, source=source)
    return tree
