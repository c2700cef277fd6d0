"""Which values in memory are this mode's when no rules name one. Nothing here imports numpy."""

from json_regress.plugin import Claim, Rules, Source
from json_regress.values import Array, Tree, is_document
from json_regress_tensor.rules import TensorRules

# A value has a structure, which the JSON walk follows more closely than names can.
_RULES = frozenset(TensorRules.__struct_encode_fields__) - {"ignore_paths"}
_RULES_OF_EVERY_MODE = frozenset(Rules.__struct_encode_fields__)
# With more than this beside its arrays, a value is a collection of records, for which JSON is much quicker.
_MAX_SETTINGS = 10_000


def is_json_tensor(value: object) -> bool:
    """Whether it is meant as `{shape, dtype, data}`, whatever types its numbers have."""
    return type(value) is dict and type(value.get("dtype")) is str and "data" in value


def _is_plain_object(source: Source) -> bool:
    if not source.in_memory or source.tree.has_arrays or source.tree.has_scalars:
        return False
    return type(source.tree.root) is dict and not is_json_tensor(source.tree.root)


def claim(source: Source, other: Source | None, rule_names: frozenset[str]) -> Claim | None:
    """Claim a file of tensors or a value with arrays, unless a rule or the other side asks for JSON.

    Modes `json` and `values` compare the shape and dtype of an array too, so this settles the form of
    the report, and never whether a change is seen.
    """
    if "pointer" in rule_names:
        # No other mode has that rule, so this one must follow the paths as well.
        rule_names -= {"ignore_paths"}
    if not source.in_memory:
        # A baseline that holds a whole value can be compared under JSON rules too.
        needs_json = not rule_names <= _RULES or (other is not None and _is_plain_object(other))
        is_stored = needs_json and source.has_suffix(".safetensors") and is_document(source.head(64))
        return None if is_stored else Claim.FORMAT
    tree = source.tree
    if is_json_tensor(tree.root) or not rule_names <= _RULES:
        return None
    # Only modes `json` and `values` let the names in `ignore` start at each record of a list.
    if "ignore" in rule_names and type(tree.root) in (list, tuple) and dict in map(type, tree.root):
        return None
    if type(tree.root) is Array:
        return Claim.FORMAT
    trees: list[Tree] = [tree]
    if other is not None:
        # A file of tensors makes a claim of its own.
        if not (other.in_memory and other.tree.has_arrays):
            return None
        trees.append(other.tree)
    asks_for_tensors = not rule_names <= _RULES_OF_EVERY_MODE
    is_mostly_data = any(each.has_other_leaves or each.other_members > _MAX_SETTINGS for each in trees)
    return Claim.FORMAT if asks_for_tensors or not is_mostly_data else None
