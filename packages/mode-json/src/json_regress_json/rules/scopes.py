"""Which rules apply at a node, and which can still apply below it.

The paths of each list of rules form a tree, in which paths that start alike share their first branches.
With `ignore_paths` of `$.user.token` and `$..id` it is:

    root --user--> A --token--> (ignored)
      `-- .. ----> B --id-----> (ignored)        B also stays on itself at every step

A `Scope` is the set of branches that the steps to a node have reached: {root, B} at the root, {A, B} at
`/user`, and {B} almost everywhere else. Nodes in one scope are compared together, so a pattern costs
nothing for each node. A scope is built when the comparison first reaches it, and costs the same however
many rules go on from its branches.
"""

import copy
import fnmatch
import functools
import re
from collections.abc import Callable, Collection, Iterable
from itertools import zip_longest
from typing import Any, Literal

import msgspec

from json_regress.plugin import ExactTolerance, Failure
from json_regress.values import OPTIMIZER_SETTINGS, is_small_setting
from json_regress_json.rules import ArrayRule, JsonRules, MatcherRule, ToleranceRule, TopLevelTolerance
from json_regress_json.rules.paths import Segment, Step, is_pattern, parse_path

Field = Literal["ignore_paths", "tolerances", "arrays", "allow_extra", "matchers"]
FIELDS: tuple[Field, ...] = ("ignore_paths", "tolerances", "arrays", "allow_extra", "matchers")

Rank = tuple[bool, int]
"""A pointer beats a pattern, and then more literal segments beat fewer."""

# The lowest rank of an entry is (False, 0). Below it come an override of mode `values`, the top-level
# tolerance, and the paths that only mark a node and have no rule.
_OVERRIDE_RANK = (False, -1)
_TOP_LEVEL_RANK = (False, -2)
_NO_RANK = (False, -3)

KeyHints = set[str | None]
"""Keys of which one must occur in a value for certain rules to apply in it. None stands for any value."""

# Searching a text for more keys than this costs more than opening it.
_MAX_HINTS = 16
_GLOB_PIECE = re.compile(r"\*+|\[!?+\]?+[^\]]*\]|.", re.DOTALL)


class _Branch:
    """A point in the tree of one field's paths."""

    def __init__(self, field: Field, repeats: bool = False) -> None:
        self.field = field
        self.repeats = repeats
        """Whether it stands for `..`, and so is still reached after any further step."""
        self.rules: list[tuple[Rank, Any]] = []
        """The rules whose paths end here."""
        self.caps: list[ToleranceRule] = []
        """The entries of `tolerances` whose paths end at a container around the node."""
        self.setting: Literal["small", "optimizer"] | None = None
        """Set if the node is a training setting, which a tolerance for everything does not cover."""
        self.by_step: dict[Step, list[_Branch]] = {}
        self.wildcard: _Branch | None = None
        self.descent: _Branch | None = None
        self.by_test: list[tuple[str, Callable[[str], object], _Branch]] = []
        """For the keys that start with a text and pass a test, such as a glob."""
        self.elements: _Branch | None = None
        """For each element of an array, and for no member of an object."""
        self.indices: list[int] = []
        """Those of `by_step` that are indices of an array."""
        self.has_index_below = False
        self.hints: KeyHints = set()
        self._by_selector: dict[tuple[str | None, int | None], _Branch] = {}

    def add(self, segments: tuple[Segment, ...], rank: Rank, rule: Any) -> "_Branch":
        """Add a rule with this path, and give the branch at which it ends."""
        branch = self
        for depth, segment in enumerate(segments):
            branch._note(segments[depth:], rule)
            if segment.descends:
                branch.descent = branch.descent or _Branch(self.field, repeats=True)
                branch = branch.descent
                branch._note(segments[depth:], rule)
            branch = branch._follow(segment)
        branch._note((), rule)
        branch.rules.append((rank, rule))
        return branch

    def add_glob_step(self, glob: str, target: "_Branch") -> None:
        """Let each step that matches the glob reach `target`."""
        if glob and not glob.strip("*"):
            if target is self:
                self.repeats = True
            else:
                self.wildcard = target
        elif wildcard := re.search(r"[*?[]", glob):
            self.by_test.append((glob[: wildcard.start()], re.compile(fnmatch.translate(glob)).match, target))
        else:
            self.by_step.setdefault(glob, []).append(target)
            if glob.isdecimal() and glob == str(int(glob)):
                self.by_step.setdefault(int(glob), []).append(target)
                self.indices.append(int(glob))

    @property
    def continues_below(self) -> bool:
        return bool(self.by_step or self.wildcard or self.descent or self.by_test or self.elements)

    def _note(self, rest: tuple[Segment, ...], rule: Any) -> None:
        """Record what scopes need to know of a rule of whose path `rest` is still to be matched."""
        if any(segment.position is not None for segment in rest):
            self.has_index_below = True
        if not isinstance(rule, ArrayRule) or rule.match == "key":
            keys = [segment.name for segment in rest if segment.is_key]
            self.hints.add(keys[-1] if keys and len(self.hints) < _MAX_HINTS else None)

    def _follow(self, segment: Segment) -> "_Branch":
        if not segment.is_literal:
            self.wildcard = self.wildcard or _Branch(self.field)
            return self.wildcard
        selector = segment.name, segment.position
        if selector not in self._by_selector:
            branch = self._by_selector[selector] = _Branch(self.field)
            # The `0` of a pointer selects both the key "0" and the index 0.
            for step in selector:
                if step is not None:
                    self.by_step.setdefault(step, []).append(branch)
            if segment.position is not None:
                self.indices.append(segment.position)
        return self._by_selector[selector]


class Scope:
    """The rules at a node. If `tolerances`, `arrays` or `matchers` has two or more, they tie."""

    def __init__(self, branches: frozenset[_Branch], waived: bool, known: dict[object, "Scope"]) -> None:
        """`known` holds the scopes of these rules that have been built, so that each is built once."""
        self.fields = {branch.field for branch in branches}
        """The kinds of rule that may apply here or below."""
        fields_here = {branch.field for branch in branches if branch.rules}
        self.paths = {path_of(rule) for branch in branches for _, rule in branch.rules if _is_entry(rule)}
        """Of the entries that select the node, whether or not they win."""
        self.continues_below = any(branch.continues_below for branch in branches)
        """Whether some path may select a node inside this one."""
        self.ignored = "ignore_paths" in fields_here
        self.allow_extra = "allow_extra" in fields_here
        self.tolerances: tuple[ToleranceRule, ...] = _winners(branches, "tolerances")
        if settings := {branch.setting for branch in branches if branch.setting}:
            self.tolerances = _for_setting(self.tolerances, is_exact="optimizer" in settings)
        self.has_top_level_tolerance = any(isinstance(rule, TopLevelTolerance) for rule in self.tolerances)
        caps = [rule for branch in branches for rule in branch.caps]
        self.is_capped = bool(caps)
        """Whether an entry of `tolerances` selects a container around the node."""
        if caps and self.has_top_level_tolerance:
            self.tolerances = tuple(_capped(rule, caps) for rule in self.tolerances)
        self.arrays: tuple[ArrayRule, ...] = _winners(branches, "arrays")
        self.matchers: tuple[MatcherRule, ...] = _winners(branches, "matchers")

        self.waived = waived
        """Whether it lies under a matcher, where nothing counts but other matchers."""
        self.skipped = self.ignored or (waived and "matchers" not in self.fields)
        self.matchers_below = any(
            branch.field == "matchers" and branch.continues_below for branch in branches
        )
        self.fields_with_indices = {branch.field for branch in branches if branch.has_index_below}
        """The kinds of rule that may single out an element below by its index."""
        lets_values_change = not self.fields.isdisjoint(("tolerances", "allow_extra", "matchers"))
        self.loose = lets_values_change or bool(self.fields_with_indices)
        """Whether two values that match a third might not match each other."""
        self.demands = _hints(branches, ("matchers", "arrays"))
        """The `KeyHints` of the rules that even equal values can break: matchers, and pairing by key."""
        self.ignored_keys = _hints(branches, ("ignore_paths",))
        """The same hints for the rules that ignore. It is empty if nothing here or below is ignored."""

        if self.matchers:
            branches = frozenset(each for each in branches if each.field in ("ignore_paths", "matchers"))
        self._branches = branches
        self._selecting = [branch.by_step for branch in branches if branch.by_step]
        self._by_test = _tests_by_start(frozenset(branch for branch in branches if branch.by_test))
        self._start_lengths = set(map(len, self._by_test))
        self._elements = [branch.elements for branch in branches if branch.elements]
        self._looks_at_keys = bool(self._by_test or self._elements)
        self._known = known
        self._children: dict[Step | None, Scope] = {}

    def singles_out(self, step: Step | None) -> bool:
        """Whether some rule tells the child at this key or index from the other children."""
        if self._looks_at_keys and isinstance(step, str) and (self._elements or self._tested(step)):
            return True
        return any(step in by_step for by_step in self._selecting)

    def _tested(self, key: str) -> list[_Branch]:
        """The branches whose tests the key passes. Only those for the way that it starts are tried."""
        return [
            target
            for length in self._start_lengths
            for test, target in self._by_test.get(key[:length], ())
            if test(key)
        ]

    def singled_out(self, steps: Collection[Any]) -> set[Any]:
        """Those of the steps that some rule tells from the others."""
        if self._looks_at_keys:
            return set(filter(self.singles_out, set(steps)))
        return {step for by_step in self._selecting for step in filter(by_step.__contains__, steps)}

    @functools.cached_property
    def indices(self) -> list[int]:
        """The indices that some rule singles out, in order."""
        return sorted({index for branch in self._branches for index in branch.indices})

    @functools.cached_property
    def ignored_indices(self) -> set[int]:
        return {index for index in self.indices if self.child(index).ignored}

    @functools.cached_property
    def contents(self) -> "Scope":
        """The same rules for what is inside the node, with the node itself not ignored."""
        scope = copy.copy(self)
        scope.ignored = False
        return scope

    def child(self, step: Step | None = None) -> "Scope":
        """The scope one step down. With no step, that of every child that no rule singles out."""
        if step in self._children:
            return self._children[step]
        if step is not None and not self.singles_out(step):
            return self.child()
        reached = [branch for branch in self._branches if branch.repeats]
        reached += [branch.wildcard for branch in self._branches if branch.wildcard]
        if step is not None:
            reached += [branch for by_step in self._selecting for branch in by_step.get(step, ())]
        if isinstance(step, str):
            reached += self._tested(step)
        else:
            reached += self._elements
        state = _with_descents(reached), self.waived or bool(self.matchers)
        if state not in self._known:
            self._known[state] = Scope(*state, self._known)
        self._children[step] = self._known[state]
        return self._children[step]

    def follow(self, steps: Iterable[Step]) -> "Scope":
        """The scope at the end of the steps, or that of the first ignored node on the way."""
        scope = self
        for step in steps:
            if scope.ignored or not scope.fields:
                break
            scope = scope.child(step)
        return scope


@functools.lru_cache(maxsize=16)
def _tests_by_start(branches: frozenset[_Branch]) -> dict[str, list[tuple[Callable[[str], object], _Branch]]]:
    """Scopes share this table, since thousands of them may each have the tests of thousands of globs."""
    tests: dict[str, list[tuple[Callable[[str], object], _Branch]]] = {}
    for branch in branches:
        for start, test, target in branch.by_test:
            tests.setdefault(start, []).append((test, target))
    return tests


@functools.lru_cache(maxsize=4)
def root_scope(rules: JsonRules) -> Scope:
    """The scope of a document's root, from which `child` leads to all others."""
    trees = []
    for field in FIELDS:
        tree = _Branch(field)
        for rule in getattr(rules, field):
            path = path_of(rule)
            segments = parse_path(path)
            rank = not is_pattern(path), sum(segment.is_literal for segment in segments)
            tree.add(segments, _OVERRIDE_RANK if isinstance(rule, TopLevelTolerance) else rank, rule)
        if getattr(rules, field):
            trees.append(tree)
    for from_root in _glob_trees(rules.ignore):
        records = _Branch("ignore_paths")
        records.elements = from_root
        records.hints, records.has_index_below = from_root.hints, from_root.has_index_below
        # In mode `values`, the names from the root are those of arrays too, and are left to their rules.
        trees += [records] if rules.mode == "values" else [records, from_root]
    if rules.absolute or rules.relative:
        trees.append(_top_level_tolerance(rules))
    blankets = list(filter(_is_blanket, rules.tolerances))
    if rules.absolute or rules.relative or blankets:
        is_absolute = rules.absolute or any(rule.absolute or rule.better for rule in blankets)
        trees.append(_settings(small=bool(is_absolute)))
    if rules.tolerances and (rules.absolute or rules.relative or rules.mode == "values"):
        trees.append(_caps(rules))
    return Scope(_with_descents(trees), False, {})


def refuse_ignoring_everything(rules: JsonRules) -> None:
    """Raise `Failure` if the rules leave out the root, or whatever it holds, since any input would match.

    A matcher on the root still checks something. So do rules that name every member: a new one is a finding.
    """
    root = root_scope(rules)
    spells_no_name = any("*" in glob and not glob.strip("*?") for glob in rules.ignore)
    leaves_out_members = root.child().ignored or spells_no_name
    if root.ignored or (leaves_out_members and not root.matchers):
        raise Failure(
            "invalid_rules",
            "the ignore rules leave out every value, so nothing would be compared; to skip a file of a "
            "directory, name it in `ignore_files`, and to check only the type, give the root a matcher",
        )


def _glob_trees(globs: Iterable[str]) -> list[_Branch]:
    """The globs share two roots, since any key leads those that start with `*` back to theirs.

    A root has only one wildcard, so a glob whose whole first step is `*` gets a root of its own.
    """
    anchored, floating = _Branch("ignore_paths"), _Branch("ignore_paths")
    roots = []
    for glob in globs:
        if not glob.startswith("*"):
            roots.append(anchored)
        else:
            roots.append(floating if glob.partition(".")[0].strip("*") else _Branch("ignore_paths"))
        _add_glob(roots[-1], glob)
    return list(dict.fromkeys(roots))


def _add_glob(root: _Branch, glob: str) -> None:
    """Add branches that ignore each node whose dotted name matches the glob.

    There is one for each rest of the glob that may be left after a key. For `auth.*_key`, the key `auth`
    leaves `*_key`. From there any key leaves `*_key` again, since `*` crosses dots, and `api_key` ends it.
    """
    pieces = _GLOB_PIECE.findall(glob)
    end = _Branch("ignore_paths")
    end.rules.append(((False, 0), None))
    end.hints.add(None)
    after_dots = [at + 1 for at, piece in enumerate(pieces) if piece == "."]
    at_stars = [at for at, piece in enumerate(pieces) if piece[0] == "*"]
    starts = {0, *after_dots, *at_stars}
    branches = {start: _Branch("ignore_paths") if start else root for start in starts}
    for start, branch in branches.items():
        branch.hints.add(None)
        branch.has_index_below |= any(part.isdigit() for part in "".join(pieces[start:]).split("."))
        # A key may hold dots itself, so it may take the glob up to any later dot or star.
        ways = [(pieces[start:], end)]
        for at in range(start, len(pieces)):
            if pieces[at] == ".":
                ways.append((pieces[start:at], branches[at + 1]))
            elif pieces[at][0] == "*":
                ways.append((pieces[start : at + 1], branches[at]))
        for taken, target in ways:
            branch.add_glob_step("".join(taken), target)


def _top_level_tolerance(rules: JsonRules) -> _Branch:
    """A tree that gives every node the top-level `absolute` and `relative`, unless an entry outranks it."""
    tree = _Branch("tolerances")
    for path in ("$", "$..*"):
        rule = TopLevelTolerance(path="$..*", absolute=rules.absolute, relative=rules.relative)
        tree.add(parse_path(path), _TOP_LEVEL_RANK, rule)
    return tree


def _is_blanket(rule: ToleranceRule) -> bool:
    """Whether the rule is for all that lies below some node, as `$..*` is, and names no training setting."""
    if not rule.path.endswith(("*", "]")):
        return False
    segments = parse_path(rule.path)
    names = [segment.name for segment in segments if segment.name]
    names_setting = any(name in OPTIMIZER_SETTINGS or is_small_setting(name) for name in names)
    return segments[-1] == Segment(descends=True) and not names_setting


def _settings(small: bool) -> _Branch:
    """A tree that marks the training settings, which a blanket tolerance spares.

    Only an absolute tolerance endangers the `small` ones, such as `lr`. Finding them takes a test of each
    key, so they are marked only on request.
    """
    tree = _Branch("tolerances")
    for name in OPTIMIZER_SETTINGS:
        tree.add(parse_path(f"$..{name}..*"), _NO_RANK, None).setting = "optimizer"
    if small:
        branch = _Branch("tolerances")
        branch.add((), _NO_RANK, None).setting = "small"
        # A scheduler gives its rates as a list, and so does a log.
        branch.elements = branch
        assert tree.descent is not None
        tree.descent.by_test.append(("", is_small_setting, branch))
    return tree


def _for_setting(winners: tuple[ToleranceRule, ...], is_exact: bool) -> tuple[ToleranceRule, ...]:
    """Of a blanket tolerance, a small setting gets only `relative`, and an optimizer's gets nothing."""
    kept = []
    for rule in winners:
        if not _is_blanket(rule):
            kept.append(rule)
        elif rule.relative and not is_exact:
            kept.append(msgspec.structs.replace(rule, absolute=ExactTolerance(), better=None))
    return tuple(kept)


def _caps(rules: JsonRules) -> _Branch:
    """A tree that marks the nodes inside each entry's container with that entry, as their upper limit.

    An entry for `/scores` gives the numbers in that array no tolerance. But whoever wrote it does not want
    them to pass under a wider one.
    """
    tree = _Branch("tolerances")
    for rule in filter(_is_entry, rules.tolerances):
        tree.add((*parse_path(rule.path), Segment(descends=True)), _NO_RANK, None).caps.append(rule)
    return tree


def _capped(rule: ToleranceRule, caps: list[ToleranceRule]) -> ToleranceRule:
    absolute = min(each.absolute for each in (rule, *caps))
    relative = min(each.relative for each in (rule, *caps))
    return msgspec.structs.replace(rule, absolute=absolute, relative=relative)


def path_of(rule: str | ToleranceRule | ArrayRule | MatcherRule) -> str:
    return rule if isinstance(rule, str) else rule.path


def _is_entry(rule: object) -> bool:
    return rule is not None and not isinstance(rule, TopLevelTolerance)


def ignoring(
    paths: Iterable[tuple[Segment, ...]], written: Iterable[str] = (), globs: Iterable[str] = ()
) -> Scope:
    """The root scope of rules that ignore these paths and the names that match `globs`, and do nothing else.

    `written` is the text of each path, if `Scope.paths` is wanted.
    """
    tree = _Branch("ignore_paths")
    for segments, path in zip_longest(paths, written):
        tree.add(segments, (False, 0), path)
    trees = [tree] if tree.hints else []
    return Scope(_with_descents([*trees, *_glob_trees(globs)]), False, {})


def _with_descents(branches: list[_Branch]) -> frozenset[_Branch]:
    """`..` may stand for no step at all, so it is reached along with the branch before it."""
    return frozenset(branches + [branch.descent for branch in branches if branch.descent])


def _hints(branches: Iterable[_Branch], fields: tuple[Field, ...]) -> KeyHints:
    return {hint for branch in branches if branch.field in fields for hint in branch.hints}


def _winners(branches: Iterable[_Branch], field: Field) -> tuple[Any, ...]:
    """One rule for each different effect among those of the highest rank, whatever their order."""
    rivals = [ranked for branch in branches if branch.field == field for ranked in branch.rules]
    best = max((rank for rank, _ in rivals), default=None)
    rules = sorted((rule for rank, rule in rivals if rank == best and rule), key=lambda rule: rule.path)
    return tuple({_without_path(rule): rule for rule in rules}.values())


def _without_path(rule: msgspec.Struct) -> tuple[object, ...]:
    """What a rule says, apart from where. The order of `keys` does not matter."""
    _path, *values = msgspec.structs.astuple(rule)
    return tuple(frozenset(value) if isinstance(value, tuple) else value for value in values)
