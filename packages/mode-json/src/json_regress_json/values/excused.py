"""Placeholders for the ignored parts of a value that its JSON text could not leave out.

What is ignored may be anything: a DataFrame, a lock, a model. And it may be a field of a named tuple, whose
text is a list that has lost the field's name.
"""

from msgspec.structs import replace

from json_regress import values
from json_regress.jsontext import REDACTED
from json_regress.plugin import Source
from json_regress.values import Field, Node, Refused, Tree, ValuePath
from json_regress_json.rules import JsonRules
from json_regress_json.rules.scopes import Scope, root_scope
from json_regress_json.values.kernel import share_of


def excused(source: Source, rules: JsonRules) -> Source:
    """The value in memory, with a placeholder for each ignored part that JSON cannot hold."""
    tree = source.tree
    root = _with_placeholders(tree.root, _scope(rules))
    return Source.from_value(source.side, replace(tree, root=root))


def without_ignored_fields(trees: list[Tree], rules: JsonRules) -> tuple[list[Tree], set[str]]:
    """The trees without what the rules ignore by the name of a tuple's field, and the paths that did so.

    Each loses what any of them has to hide, since one may hold the tuple as a plain list.
    """
    hidden: set[ValuePath] = set()
    used: set[str] = set()

    def visit(node: Node, by_index: Scope, scopes: set[Scope], path: ValuePath) -> None:
        if by_index.ignored:
            return
        if any(scope.ignored for scope in scopes):
            hidden.add(path)
            used.update(*(scope.paths for scope in scopes))
        elif any("ignore_paths" in scope.fields for scope in scopes):
            for step, member in values.children(node) or ():
                spellings = (step, step.name) if isinstance(step, Field) else (step,)
                below = {scope.child(spelling) for scope in scopes for spelling in spellings}
                visit(member, by_index.child(step), below, (*path, step))

    for tree in trees:
        if tree.has_fields:
            visit(tree.root, _scope(rules), {_scope(rules)}, ())
    if not hidden:
        return trees, used
    roots = [values.replaced_at(tree.root, hidden, REDACTED) for tree in trees]
    return [replace(tree, root=root, text=None) for tree, root in zip(trees, roots, strict=True)], used


def _scope(rules: JsonRules) -> Scope:
    """No array is opened here, so the names of mode `values` mean what they do in JSON."""
    return root_scope(replace(share_of(rules, JsonRules), mode="json"))


def _with_placeholders(node: Node, scope: Scope) -> Node:
    if type(node) in (Refused, complex):
        return REDACTED if scope.ignored else node
    if "ignore_paths" not in scope.fields:
        return node
    return values.with_children(node, lambda step, member: _with_placeholders(member, scope.follow([step])))
