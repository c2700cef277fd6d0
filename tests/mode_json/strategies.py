"""Strategies for documents, edits, spellings and rules, small enough for a brute-force reference."""

import json

from hypothesis import strategies as st

from tests.mode_json.reference import Number, pointer

KEYS = ["a", "b", "id", "0", "", "x/y~", "a-", "\U0001f600", "\uff5e"]
STRINGS = ["", "a", "b", "1", "é", "e\u0301", '"]}\\', "1e999, ", "a:b", "\n/"]
# The numbers in one list are equal.
NUMBERS = [
    ["0", "-0", "0.0", "-0.0", "0e5"],
    ["1", "1.0", "1e0", "10E-1"],
    ["1.1", "1.10", "11e-1"],
    ["1.4"],
    ["1.5", "15e-1"],
    ["1.8"],
    ["2", "2.0"],
    ["-1", "-1.00"],
    ["0.1", "0.10000000000000001", "1e-1"],
    ["0.100000000000000005"],
    ["9007199254740992", "9007199254740992.0"],
    ["9007199254740993", "9.007199254740993e15"],
    ["9007199254740992.5"],
    ["90071992547409.93"],
    ["90071992547409.94", "90071992547409.938"],
    ["100000000000000000000000", "1e23", "1E+23"],
    ["1e-300"],
    ["1.7e308"],
    ["-1.7e308"],
]
SPELLINGS = {text: group for group in NUMBERS for text in group}
TOLERANCES = [{"absolute": 0.5}, {"absolute": 0.1}, {"relative": 0.25}, {"relative": 1}, {"relative": 1.9}]

keys = st.sampled_from(KEYS)
near_numbers = st.sampled_from([Number(group[0]) for group in NUMBERS[:7]])
scalars = st.one_of(
    near_numbers,
    st.sampled_from([Number(group[0]) for group in NUMBERS]),
    st.sampled_from([*STRINGS, True, False, None]),
)


def containers(children, width=4):
    records = st.lists(children, min_size=1, max_size=width).map(
        lambda members: [{"id": Number(str(n + 3)), "a": member} for n, member in enumerate(members)]
    )
    return st.lists(children, max_size=width) | records | st.dictionaries(keys, children, max_size=3)


small_values = scalars | containers(scalars)


def documents(width=4):
    return containers(scalars | containers(small_values), width)


def children(node):
    if isinstance(node, dict):
        return node.items()
    return enumerate(node) if isinstance(node, list) else ()


def nodes(node, steps=()):
    yield steps, node
    for step, child in children(node):
        yield from nodes(child, (*steps, step))


def replaced(node, steps, replacement):
    if not steps:
        return replacement
    copy = node.copy()
    copy[steps[0]] = replaced(node[steps[0]], steps[1:], replacement)
    return copy


@st.composite
def changed(draw, node):
    """One change that suits the node's kind: a nudge, an insertion, a removal or another order."""
    options = [small_values]
    if isinstance(node, Number):
        options.insert(0, near_numbers)
    elif isinstance(node, dict):
        removed, added = draw(keys), draw(keys)
        options.insert(0, st.just({key: member for key, member in node.items() if key != removed}))
        options.insert(0, scalars.map(lambda member: node | {added: member}))
    elif isinstance(node, list) and node:
        at = draw(st.integers(0, len(node) - 1))
        options = [st.permutations(node), st.just(node[::-1]), st.just(node[:at] + node[at + 1 :]), *options]
        if len(node) < 5:
            options.append((st.sampled_from(node) | scalars).map(lambda new: [*node[:at], new, *node[at:]]))
    return draw(st.one_of(options))


@st.composite
def edited(draw, document, most=4):
    for _ in range(draw(st.integers(0, most))):
        steps, node = draw(st.sampled_from(list(nodes(document))[::-1]))
        document = replaced(document, steps, draw(changed(node)))
    return document


def spell(node, style=0):
    """JSON text. Each style has its own white space, key order, escapes and spellings of numbers."""
    gap = ["", "", " ", "\t"][style % 4]
    if isinstance(node, dict):
        names = list(node)[::-1] if style % 2 else node
        return (
            "{"
            + gap
            + ",".join(f"{spell(name, style)}{gap}:{spell(node[name], style)}" for name in names)
            + "}"
        )
    if isinstance(node, list):
        return "[" + ",".join(gap + spell(element, style) for element in node) + gap + "]"
    if isinstance(node, Number):
        group = SPELLINGS.get(node.text) if style > 1 else None
        return group[style % len(group)] if group else node.text
    if style == 5 and isinstance(node, str) and node.isalpha() and node.isascii():
        return '"' + "".join(f"\\u{ord(character):04x}" for character in node) + '"'
    text = json.dumps(node, ensure_ascii=style > 2)
    return text.replace("/", "\\/") if style > 3 else text


styles = st.just(0) | st.integers(0, 6)


@st.composite
def paths_to(draw, steps):
    """A pointer or a pattern that selects the node at these steps, and perhaps others."""
    form = draw(st.sampled_from(["elements", "elements", "descent", "wild", "exact", "pointer"]))
    if form == "pointer":
        return pointer(steps)
    parts = ["[*]" if isinstance(step, int) and form != "exact" else json.dumps([step]) for step in steps]
    if parts and form in ("descent", "wild"):
        at = draw(st.integers(0, len(parts) - 1))
        if form == "wild":
            parts[at] = "[*]"
        else:
            parts[draw(st.integers(0, at)) : at] = [".."]
    return "$" + "".join(parts)


@st.composite
def rules_for(draw, document, matches=()):
    """Rules aimed at the document's own nodes. `matches` are the ways of pairing arrays to choose from."""

    def aimed(kind, counts, with_root=True):
        fitting = [each for each in nodes(document) if isinstance(each[1], kind) and (each[0] or with_root)]
        count = draw(st.sampled_from(counts)) if fitting else 0
        chosen = [draw(st.sampled_from(fitting)) for _ in range(count)]
        return {draw(paths_to(steps)): node for steps, node in chosen}.items()

    def pairing(array):
        keyed = all(isinstance(record, dict) and "id" in record for record in array)
        match = draw(st.sampled_from([match for match in matches if match != "key" or keyed] or [None]))
        return {"match": match, "keys": ["id"]} if match == "key" else {"match": match}

    def matcher(node):
        if isinstance(node, str):
            return draw(st.sampled_from([{"type": "string"}, {"type": "string", "pattern": "[ab]?"}]))
        return {"type": {dict: "object", list: "array", Number: "number"}.get(type(node), "boolean")}

    arrays = [{"path": path, **pairing(node)} for path, node in aimed(list, [2, 1, 4] if matches else [0])]
    rules = {
        "ignore_paths": [path for path, _ in aimed(object, [0, 0, 1, 2], with_root=False)],
        "tolerances": [
            {"path": path, **draw(st.sampled_from(TOLERANCES))} for path, _ in aimed(Number, [0, 1, 3])
        ],
        "arrays": [rule for rule in arrays if rule["match"]],
        "allow_extra": [path for path, _ in aimed(dict, [0, 1, 2])],
        "matchers": [{"path": path, **matcher(node)} for path, node in aimed(object, [0, 0, 0, 1, 2])],
    }
    return {field: entries for field, entries in rules.items() if entries}


@st.composite
def cases(draw, matches=(), width=4):
    """Two texts, of which the second is an edit of the first, and rules for them."""
    expected = draw(documents(width))
    texts = spell(expected, draw(styles)), spell(draw(edited(expected)), draw(styles))
    return texts, draw(rules_for(expected, matches))
