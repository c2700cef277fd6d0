"""Placeholders for the ignored parts of a value that its JSON text could not leave out.

What is ignored may be anything: a DataFrame, a lock, a model. And it may be a field of a named tuple, whose
text is a list that has lost the field's name.
"""

import itertools
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from json_regress import values
from json_regress.jsontext import REDACTED
from json_regress.plugin import Source
from json_regress.values import Field, Node, Refused, Step, Tree, ValuePath
from json_regress_json.redact.shown import Secrets
from json_regress_json.rules import JsonRules
from json_regress_json.rules.scopes import Scope, root_scope
from json_regress_json.values.kernel import restricted_to


def without_ignored_refusals(source: Source, rules: JsonRules) -> Source:
    """The value in memory, with a placeholder for each ignored part that JSON cannot hold."""
    tree = source.tree
    root = _with_placeholders(tree.root, _scope(rules))
    return Source.from_value(source.side, replace(tree, root=root))


def without_ignored_fields(trees: list[Tree], rules: JsonRules) -> tuple[list[Tree], set[str]]:
    """The trees without what the rules ignore by the name of a tuple's field, and the paths that did so.

    One tree may hold the tuple as a plain list, so each also loses the places that another has to hide.
    Where a rule pairs the elements of an array, that holds only for a place that is hidden in all of them:

        [Login(user, token), Login(user, token)]    hides the second item of each element on the other side
        [Login(user, token), Point(x, y)]           hides nothing there, since it might hide a `y`
    """
    own: list[set[ValuePath]] = [set() for _ in trees]
    used: set[str] = set()

    def visit(
        node: Node, by_index: Scope, scopes: set[Scope], path: ValuePath, hidden: set[ValuePath]
    ) -> None:
        """`by_index` is the scope in the JSON text, and `scopes` are those with fields named either way."""
        if by_index.ignored:
            return
        if any(scope.ignored for scope in scopes):
            hidden.add(path)
            used.update(*(scope.paths for scope in scopes))
        elif any("ignore_paths" in scope.fields for scope in scopes):
            for step, member in values.children(node) or ():
                spellings = (step, step.name) if isinstance(step, Field) else (step,)
                below = {scope.child(spelling) for scope in scopes for spelling in spellings}
                visit(member, by_index.child(step), below, (*path, step), hidden)

    for tree, hidden in zip(trees, own, strict=True):
        if tree.has_fields:
            visit(tree.root, _scope(rules), {_scope(rules)}, (), hidden)
    to_hide = [set(hidden) for hidden in own]
    for one, other in itertools.permutations(range(len(trees)), 2):
        if own[one]:
            to_hide[other].update(_partners(own[one], trees[one], trees[other], rules))
        if trees[one].has_fields:
            to_hide[one].update(_moved_secrets(trees[one], trees[other], rules))
    if not any(to_hide):
        return trees, used
    roots = [values.replaced_at(tree.root, at, REDACTED) for tree, at in zip(trees, to_hide, strict=True)]
    return [replace(tree, root=root, text=None) for tree, root in zip(trees, roots, strict=True)], used


def _partners(hidden: set[ValuePath], tree: Tree, other: Tree, rules: JsonRules) -> Iterable[ValuePath]:
    """The paths in `other` that can only be paired with a hidden path of `tree`."""
    if not rules.arrays:
        return hidden
    places = dict(_pairable_places(tree.root, _scope(rules), (), ()))
    secret = {places[path] for path in hidden} - {
        place for path, place in places.items() if path not in hidden
    }
    return [path for path, place in _pairable_places(other.root, _scope(rules), (), ()) if place in secret]


def _pairable_places(
    node: Node, scope: Scope, path: ValuePath, place: tuple[Step | None, ...]
) -> Iterator[tuple[ValuePath, tuple[Step | None, ...]]]:
    """Each path, and the same with None for every index of an array whose elements a rule pairs."""
    yield path, place
    for step, member in values.children(node) or ():
        may_move = isinstance(step, int) and bool(scope.arrays)
        yield from _pairable_places(
            member, scope.child(step), (*path, step), (*place, None if may_move else step)
        )


def _moved_secrets(tree: Tree, other: Tree, rules: JsonRules) -> list[ValuePath]:
    """The fields that have an ignored member's name, and lie where the other side has nothing to compare.

    A finding would show such a field inside its parent, by which time its name is lost.
    """
    secrets = Secrets(restricted_to(rules, JsonRules))
    named = [
        path
        for path in _paths(tree.root, ())
        if isinstance(path[-1], Field) and secrets.by_name([path[-1].name]).ignored
    ]
    places = set(map(_without_indices, _paths(other.root, ()))) if named else set()
    return [path for path in named if _without_indices(path) not in places]


def _paths(node: Node, path: ValuePath) -> Iterator[ValuePath]:
    for step, member in values.children(node) or ():
        yield (*path, step)
        yield from _paths(member, (*path, step))


def _without_indices(path: ValuePath) -> tuple[str | None, ...]:
    """A path without its indices, since a rule may pair any element of a list with any other."""
    return tuple(step if isinstance(step, str) else None for step in path)


def _scope(rules: JsonRules) -> Scope:
    """No array is opened here, so the names of mode `values` mean what they do in JSON."""
    return root_scope(replace(restricted_to(rules, JsonRules), mode="json"))


def _with_placeholders(node: Node, scope: Scope) -> Node:
    if type(node) in (Refused, complex):
        return REDACTED if scope.ignored else node
    if "ignore_paths" not in scope.fields:
        return node
    return values.with_children(node, lambda step, member: _with_placeholders(member, scope.follow([step])))
