"""The way to the tensor kernel, which is in another distribution and may not be installed."""

from typing import Any, TypeVar

from json_regress.plugin import (
    ExactTolerance,
    Plugin,
    PluginGroup,
    Rules,
    Source,
    Stored,
    UnusedRule,
    hookspec,
)
from json_regress.values import Node, Tree
from json_regress_json.rules import JsonRules

_Rules = TypeVar("_Rules", bound=Rules)
_first_result = hookspec(firstresult=True)


class ArrayHooks:
    """Private to the built-in modes. `rules` is always of the type that the first hook returns."""

    @_first_result
    def json_regress_array_rules(self) -> type[Rules] | None:
        """The rules for arrays."""

    @_first_result
    def json_regress_judge_arrays(
        self, pairs: list[tuple[str, Node, Node]], rules: Rules, detailed: bool
    ) -> list[tuple[str | None, Any]] | None:
        """For each (dotted name, expected, actual), a finding's code or None, and details if `detailed`."""

    @_first_result
    def json_regress_overridden(
        self, names: list[str], rules: Rules
    ) -> dict[str, tuple[float, float]] | None:
        """The absolute and relative tolerance of floats under those of the names that an override selects."""

    @_first_result
    def json_regress_unused_names(
        self, expected: Node, actual: Node, rules: Rules
    ) -> list[UnusedRule] | None:
        """The overrides and renames that select no leaf of the two trees."""

    @_first_result
    def json_regress_describe_arrays(self, code: str, details: dict[str, Any]) -> str | None:
        """A line about such a finding."""

    @_first_result
    def json_regress_apply_names(
        self, expected: Node, actual: Node, rules: Rules
    ) -> tuple[Node, Node] | None:
        """The two trees as `ignore` and `rename` leave them."""

    @_first_result
    def json_regress_hide_names(self, root: Node, rules: Rules) -> tuple[Node] | None:
        """The tree with a placeholder for what `ignore` names."""

    @_first_result
    def json_regress_write_arrays(self, root: Node, source: Source) -> Stored | None:
        """A safetensors file of the whole tree."""

    @_first_result
    def json_regress_read_arrays(self, source: Source) -> Tree | None:
        """The tree in such a file. None if the file holds only named tensors."""


_KERNELS = PluginGroup("json_regress.arrays", ArrayHooks)


def load_kernel() -> Plugin | None:
    """None unless mode `tensor` is installed."""
    return _KERNELS.load("tensor") if "tensor" in _KERNELS.names() else None


def restricted_to(rules: Rules, kind: type[_Rules]) -> _Rules:
    """The part of the rules that `kind` has fields for. A rule that both modes have applies in both."""
    shared = {
        name: getattr(rules, name) for name in kind.__struct_fields__ if name in rules.__struct_fields__
    }
    if not issubclass(kind, JsonRules):
        # JSON rules keep every digit of a tolerance, and the kernel works in doubles.
        shared |= {name: float(value) for name, value in shared.items() if isinstance(value, ExactTolerance)}
        # The JSON walk leaves out what is ignored, but for the names of mode `values`.
        shared.pop("ignore_paths", None)
        if rules.mode != "values":
            shared.pop("ignore", None)
    return kind(**shared)


class Kernel:
    """The kernel under the rules of one comparison."""

    def __init__(self, plugin: Plugin, rules: Rules) -> None:
        self._plugin = plugin
        kind = plugin.call("array_rules", type)
        self._rules = restricted_to(rules, kind)
        defaults = restricted_to(restricted_to(rules, Rules), kind)
        given = {
            name for name in kind.__struct_fields__ if getattr(self._rules, name) != getattr(defaults, name)
        }
        self.has_names = bool(given & {"ignore", "rename"})
        """Whether a rule drops or renames parts of a tree, by their dotted names."""
        self.has_renames = "rename" in given
        self.has_overrides = "overrides" in given
        self.allows_dtype_change = "allow_dtype_change" in given
        self.has_equal_nan = "equal_nan" in given
        self.is_exact = given <= {"ignore", "rename"}
        """Whether no rule says how arrays are judged."""

    @classmethod
    def under(cls, rules: Rules) -> "Kernel | None":
        plugin = load_kernel()
        return cls(plugin, rules) if plugin else None

    def judge(
        self, pairs: list[tuple[str, Node, Node]], detailed: bool = False
    ) -> list[tuple[str | None, Any]]:
        if not pairs:
            return []
        return list(
            self._plugin.call("judge_arrays", list, pairs=pairs, rules=self._rules, detailed=detailed)
        )

    def overridden(self, names: list[str]) -> dict[str, tuple[float, float]]:
        return dict(self._plugin.call("overridden", dict, names=names, rules=self._rules))

    def unused_names(self, expected: Node, actual: Node) -> list[UnusedRule]:
        return list(
            self._plugin.call("unused_names", list, expected=expected, actual=actual, rules=self._rules)
        )

    def apply_names(self, expected: Node, actual: Node) -> tuple[Node, ...]:
        return tuple(
            self._plugin.call("apply_names", tuple, expected=expected, actual=actual, rules=self._rules)
        )

    def hide_names(self, root: Node) -> Node:
        if not self.has_names:
            return root
        return self._plugin.call("hide_names", tuple, root=root, rules=self._rules)[0]
