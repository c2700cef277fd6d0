"""What modes `json` and `values` ask of this package, about the arrays inside a value.

`json_regress_json.values.kernel` has the specifications. Each hook imports its own work.
"""

from typing import TYPE_CHECKING, Any

from json_regress.plugin import Rules, Source, Stored, UnusedRule, hookimpl
from json_regress.values import Node, Tree
from json_regress_tensor.rules import NamedRules

if TYPE_CHECKING:
    from json_regress_tensor.values.embedded import Verdict


@hookimpl
def json_regress_array_rules() -> type[Rules]:
    return NamedRules


@hookimpl
def json_regress_judge_arrays(
    pairs: list[tuple[str, Node, Node]], rules: NamedRules, detailed: bool
) -> "list[Verdict]":
    from json_regress_tensor.values.embedded import judge

    return judge(pairs, rules, detailed)


@hookimpl
def json_regress_overridden(names: list[str], rules: NamedRules) -> dict[str, tuple[float, float]]:
    from json_regress_tensor.values.embedded import overridden

    return overridden(names, rules)


@hookimpl
def json_regress_unused_names(expected: Node, actual: Node, rules: NamedRules) -> list[UnusedRule]:
    from json_regress_tensor.values.embedded import unused_names

    return unused_names(expected, actual, rules)


@hookimpl
def json_regress_describe_arrays(code: str, details: dict[str, Any]) -> str:
    from json_regress_tensor.render.summary import describe

    share, first_sample, *others = (line.strip() for line in describe(code, details))
    return "; ".join([share, first_sample, *others[-1:]])


@hookimpl
def json_regress_apply_names(expected: Node, actual: Node, rules: NamedRules) -> tuple[Node, Node]:
    from json_regress_tensor.values.embedded import apply_names

    return apply_names(expected, actual, rules)


@hookimpl
def json_regress_hide_names(root: Node, rules: NamedRules) -> tuple[Node]:
    from json_regress_tensor.compare.names import Names
    from json_regress_tensor.values.stored import with_placeholders

    # The tree may be of either side, and `actual` has the more to hide.
    return (with_placeholders(root, Names(rules), is_actual=True),)


@hookimpl
def json_regress_write_arrays(root: Node, source: Source) -> Stored:
    from json_regress_tensor.values.stored import write_tree

    return write_tree(root, source)


@hookimpl
def json_regress_read_arrays(source: Source) -> Tree | None:
    from json_regress_tensor.values.stored import read_tree

    return read_tree(source)
