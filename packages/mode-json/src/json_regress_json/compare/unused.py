"""Finding the matchers and pointers that select nothing on either side.

The walk notes each rule that it comes to, which costs nothing and settles most of them. But it drops equal
text unopened, so a rule that it never came to may still select something. Only those rules are searched for,
and only the containers on their paths are opened.

A pattern under any other rule is not reported. `$..request_id` is meant for wherever that member may be.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable

from msgspec import Raw

from json_regress.plugin import UnusedRule
from json_regress_json.compare import raw
from json_regress_json.compare.leaves import Leaves
from json_regress_json.rules import JsonRules
from json_regress_json.rules.paths import Step, is_pattern, parse_path
from json_regress_json.rules.scopes import FIELDS, Scope, ignoring, path_of

Children = Iterable[tuple[Step, Raw]]


def unused_rules(rules: JsonRules, paths: Collection[str]) -> list[UnusedRule]:
    """The entries that have these paths, in the order of the rules."""
    return [UnusedRule(field, path) for field, path in _watched(rules) if path in paths]


def watched_paths(rules: JsonRules) -> set[str]:
    """The paths that are reported if they select nothing."""
    return {path for _, path in _watched(rules)}


def _watched(rules: JsonRules) -> Iterable[tuple[str, str]]:
    entries = ((field, path_of(rule)) for field in FIELDS for rule in getattr(rules, field))
    return dict.fromkeys(
        (field, path) for field, path in entries if field == "matchers" or not is_pattern(path)
    )


class Search:
    """Looks for what some paths select in valid JSON text. `unfound` are those that select nothing so far."""

    def __init__(self, paths: Collection[str], leaves: Leaves) -> None:
        self._leaves = leaves
        self.unfound = set(paths)
        self._root = ignoring(map(parse_path, paths), paths)

    def in_document(self, root: Raw) -> None:
        self._in_values([root], self._root)

    def in_records(self, records: list[Raw], first: int) -> None:
        """For a part of JSON Lines, whose first record has this index."""
        self.unfound -= self._root.paths
        if self.unfound:
            self._in_children([enumerate(records, first)], self._root)

    def _in_values(self, values: list[Raw], scope: Scope) -> None:
        self.unfound -= scope.paths
        if not (self.unfound and scope.continues_below):
            return
        values = list(map(self._leaves.opened, values)) if self._leaves.mark else values
        # Below a wildcard everything would be opened, so it pays to look for the key first.
        if (
            scope.child().fields
            and not self._leaves.mark
            and not raw.may_hold_key(values, scope.ignored_keys)
        ):
            return
        containers: list[Children] = []
        for value, kind in zip(values, raw.kinds(values), strict=True):
            if kind == raw.OBJECT:
                containers.append(raw.open_object(value).items())
            elif kind == raw.ARRAY:
                containers.append(enumerate(raw.open_array(value)))
        self._in_children(containers, scope)

    def _in_children(self, containers: list[Children], scope: Scope) -> None:
        by_scope: dict[Scope, list[Raw]] = defaultdict(list)
        for children in containers:
            by_step = dict(children)
            for step in scope.singled_out(by_step):
                by_scope[scope.child(step)].append(by_step.pop(step))
            if by_step and scope.child().fields:
                by_scope[scope.child()] += by_step.values()
        for inner, values in by_scope.items():
            self._in_values(values, inner)
