"""Comparing two inputs of which one or both have types."""

from json_regress.jsontext import encode_node, parse_strict
from json_regress.plugin import Findings, Source
from json_regress.values import Node
from json_regress_json.compare.findings import Statistics
from json_regress_json.compare.inputs import is_lines, read_document
from json_regress_json.compare.run import compare_texts
from json_regress_json.rules import JsonRules
from json_regress_json.values.kernel import Kernel, share_of
from json_regress_json.values.sides import has_types, read_tree
from json_regress_json.values.tokens import Tokens


def compare_values(
    expected: Source, actual: Source, rules: JsonRules, findings: Findings
) -> Statistics | None:
    """Add what differs to `findings`, and return the statistics. `rules` may be those of mode `values`."""
    sources = expected, actual
    trees = [read_tree(source) if source.in_memory or has_types(source) else None for source in sources]
    # Against plain JSON there is no type to compare, so only tensor rules call for the kernel.
    both_have_arrays = all(tree and tree.has_arrays for tree in trees)
    kernel = Kernel.under(rules) if both_have_arrays or type(rules) is not JsonRules else None
    needs_tokens = kernel is not None or all(tree and tree.has_types for tree in trees)
    tokens = Tokens(kernel)

    def file_text(source: Source) -> bytes:
        if source.has_suffix(".safetensors"):
            cause = "it holds only named tensors, which need mode 'tensor' and take no JSON rules"
            raise source.failure("invalid_input", cause)
        return read_document(source, is_lines(source, actual if source is expected else expected)).text

    def text_of(root: Node, source: Source) -> bytes:
        return tokens.text_of(root, source) if needs_tokens else encode_node(root, source)

    sides = list(zip(trees, sources, strict=True))
    if kernel and kernel.has_names:
        roots = [tree.root if tree else parse_strict(file_text(source), source) for tree, source in sides]
        texts = list(map(text_of, kernel.apply_names(*roots), sources))
    else:
        texts = [
            tree.text or text_of(tree.root, source) if tree else file_text(source) for tree, source in sides
        ]
    found = Findings(findings.max_findings)
    # A file that became a tree is a value from here on, in whose text no fault can be looked for.
    named = [Source(source.side, source.name) if tree else source for tree, source in sides]
    statistics = compare_texts(
        (named[0], named[1]), (texts[0], texts[1]), share_of(rules, JsonRules), found, tokens
    )
    for finding in found.kept:
        findings.add(finding.code, finding.location, tokens.explained(finding.details))
    findings.count(found.total - len(found.kept))
    return statistics
