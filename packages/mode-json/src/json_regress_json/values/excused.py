"""What an ignored path selects is never compared, so it may be anything: a DataFrame, a lock, a model."""

import msgspec

from json_regress import values
from json_regress.jsontext import REDACTED
from json_regress.plugin import Source
from json_regress.values import Node, Refused
from json_regress_json.rules import JsonRules
from json_regress_json.rules.scopes import Scope, root_scope
from json_regress_json.values.kernel import share_of


def excused(source: Source, rules: JsonRules) -> Source:
    """The value in memory, with a placeholder for each ignored part that JSON cannot hold."""
    tree = source.tree
    root = _with_placeholders(tree.root, root_scope(share_of(rules, JsonRules)))
    return Source.from_value(source.side, msgspec.structs.replace(tree, root=root))


def _with_placeholders(node: Node, scope: Scope) -> Node:
    if type(node) in (Refused, complex):
        return REDACTED if scope.ignored else node
    if "ignore_paths" not in scope.fields:
        return node
    return values.with_children(node, lambda step, member: _with_placeholders(member, scope.follow([step])))
