"""Comparing two inputs of which one or both have types.

For `{"w": ones(2), "n": int64(3), "at": Stamp(day=1, token="a")}` against a value like it:

1. What the rules ignore by the name of a tuple's field is taken out, since JSON text has no such names.
2. The tensor rules that go by name are applied: `ignore`, `rename` and `overrides`.
3. Types on which the sides agree are dropped, here those of `n` and `at`: see `agreeing.py`.
4. Each side becomes JSON text, with a token for what is left, here `w`: see `tokens.py`.
5. The JSON walk compares the texts, and the kernel explains those of its findings that are about arrays.

A side that is a plain JSON file stays text, unless one of the first three steps needs its tree.
"""

from decimal import Decimal

import msgspec

from json_regress import values
from json_regress.jsontext import encode_node
from json_regress.plugin import ExactTolerance, Failure, Findings, Source
from json_regress.values import Array, Node, Refused, Tree, ValuePath
from json_regress_json.compare.findings import Statistics
from json_regress_json.compare.inputs import is_lines, read_document
from json_regress_json.compare.run import compare_texts
from json_regress_json.rules import JsonRules, TopLevelTolerance
from json_regress_json.rules.paths import Segment, format_pattern
from json_regress_json.rules.scopes import root_scope
from json_regress_json.values.agreeing import without_agreeing_types
from json_regress_json.values.ignored import without_ignored_fields
from json_regress_json.values.kernel import Kernel, restricted_to
from json_regress_json.values.sides import has_types, plain_tree, read_tree
from json_regress_json.values.tokens import Tokens, has_tolerance_limit, reaches_inside


def compare_values(expected: Source, actual: Source, rules: JsonRules, findings: Findings) -> Statistics:
    """Add what differs to `findings`, and return the statistics. `rules` may be those of mode `values`."""
    sources = expected, actual
    trees = [read_tree(source) if source.in_memory or has_types(source) else None for source in sources]

    def file_text(source: Source) -> bytes:
        return _plain_text(source, actual if source is expected else expected)

    used_by_fields: set[str] = set()
    if rules.ignores_values and any(tree and tree.has_fields for tree in trees):
        both = zip(trees, sources, strict=True)
        whole = [tree or Tree(plain_tree(file_text(source), source)) for tree, source in both]
        whole, used_by_fields = without_ignored_fields(whole, rules)
        trees = list(whole)
    # Against plain JSON there is no type to compare, so only tensor rules call for the kernel.
    with_arrays = [bool(tree and tree.has_arrays) for tree in trees]
    has_tolerance = bool(rules.absolute or rules.relative)
    needs_kernel = all(with_arrays) or type(rules) is not JsonRules or (has_tolerance and any(with_arrays))
    kernel = Kernel.under(rules) if needs_kernel else None
    both_have_types = all(tree and (tree.has_types or tree.has_scalars) for tree in trees)
    tokens = Tokens(kernel, faces_lists=not all(with_arrays))

    def text_of(root: Node, source: Source) -> bytes:
        if kernel or both_have_types:
            return tokens.text_of(root, source)
        return encode_node(root, source, non_finite=True)

    sides = list(zip(trees, sources, strict=True))
    json_rules = restricted_to(rules, JsonRules)
    unused = []
    if both_have_types or (kernel and (kernel.has_names or kernel.has_overrides)):
        roots = [tree.root if tree else plain_tree(file_text(source), source) for tree, source in sides]
        if kernel:
            unused = kernel.unused_names(*roots)
            if kernel.has_names:
                _refuse_moving_ignored(roots[0], roots[1], json_rules, kernel)
                roots = list(kernel.apply_names(*roots))
            if kernel.has_overrides:
                json_rules = _with_overrides(json_rules, roots[0], roots[1], kernel)
        texts = list(map(text_of, without_agreeing_types(*roots), sources))
    else:
        texts = [(tree.text or text_of(tree.root, side)) if tree else file_text(side) for tree, side in sides]
    found = Findings(findings.max_findings)
    # A file that became a tree is a value from here on, in whose text no fault can be looked for.
    named = [Source(source.side, source.name) if tree else source for tree, source in sides]
    statistics = compare_texts((named[0], named[1]), (texts[0], texts[1]), json_rules, found, tokens)
    _add_explained(found, statistics, tokens, findings)
    unused_paths = [each for each in statistics.unused_rules or () if each.entry not in used_by_fields]
    statistics.unused_rules = [*unused_paths, *unused] or msgspec.UNSET
    return statistics


def _refuse_moving_ignored(expected: Node, actual: Node, rules: JsonRules, kernel: Kernel) -> None:
    """Paths see a value after `rename`, so one that names only its old place would let it be shown."""
    if not (rules.ignore_paths and kernel.has_renames):
        return
    scope = root_scope(rules)
    mark = Refused("ignored")
    ignored = [path for path, _ in values.leaves(actual) if scope.follow(path).ignored]
    _, renamed = kernel.apply_names(expected, values.replaced_at(actual, ignored, mark))
    for path, leaf in values.leaves(renamed):
        if leaf is mark and not scope.follow(path).ignored:
            place = values.pointer(path)
            cause = f"ignore_paths: `rename` moves an ignored value to {place}"
            raise Failure("invalid_rules", f"{cause}; ignore that path instead, which leaves out both sides")


def _plain_text(file: Source, other: Source) -> bytes:
    """The JSON text of a file that has no types."""
    if file.has_suffix(".safetensors"):
        cause = "it holds only named tensors, which need mode 'tensor' and take no JSON rules"
        raise file.failure("invalid_input", cause)
    return read_document(file, is_lines(file, other)).text


def _add_explained(found: Findings, statistics: Statistics, tokens: Tokens, findings: Findings) -> None:
    """Copy what the walk has `found` to `findings`, with the kernel's details. The examples get those too."""
    for finding in found.kept:
        findings.add(finding.code, finding.location, tokens.explained(finding.details))
    findings.count(found.total - len(found.kept))
    for group in statistics.finding_groups or ():
        for example in group.examples:
            if isinstance(example.details, dict):
                example.details = tokens.explained(example.details)


def _with_overrides(rules: JsonRules, expected: Node, actual: Node, kernel: Kernel) -> JsonRules:
    """With an entry of `tolerances` for the numbers that an override names, and that the JSON walk compares.

    They would otherwise get the top-level tolerance, which may be wider. So would an integer that has become
    a float in actual. An entry of the user's comes first.
    """
    scope = root_scope(rules)
    # Indices are left out, since an `arrays` rule may pair an element with any other.
    plain_in_actual = {_keys(path) for path, leaf in values.leaves(actual) if not _is_tensor(leaf)}
    places = []
    for path, leaf in values.leaves(expected):
        if type(leaf) is Array:
            axes = len(leaf.shape)
            is_compared = (
                leaf.is_scalar
                or _keys(path) in plain_in_actual
                or reaches_inside(scope.follow(path), axes)
                or has_tolerance_limit(scope.follow(path), axes)
            )
        else:
            axes = 1 if isinstance(leaf, list | tuple) else 0
            is_compared = values.number_dtype(leaf) in ("float64", "int64") or type(leaf) is Decimal
        if not is_compared:
            continue
        inner = scope.follow(path)
        for _ in range(axes):
            inner = inner.child()
        if not inner.tolerances or inner.has_top_level_tolerance:
            steps = [Segment(step) if isinstance(step, str) else Segment(None, int(step)) for step in path]
            places.append((values.dotted(path), format_pattern([*steps, *[Segment()] * axes])))
    limits = kernel.overridden([name for name, _ in places])
    added = [
        TopLevelTolerance(
            path=pattern,
            absolute=ExactTolerance(str(limits[name][0])),
            relative=ExactTolerance(str(limits[name][1])),
        )
        for name, pattern in places
        if name in limits
    ]
    return msgspec.structs.replace(rules, tolerances=(*rules.tolerances, *added))


def _keys(path: ValuePath) -> ValuePath:
    return tuple(step for step in path if isinstance(step, str))


def _is_tensor(leaf: Node) -> bool:
    return type(leaf) is Array and not leaf.is_scalar
