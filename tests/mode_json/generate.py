"""Random documents, edits, spellings and rules, small enough for a brute-force reference."""

import copy
import json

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
    ["100000000000000000000000", "1e23", "1E+23"],
    ["1e-300"],
    ["1.7e308"],
    ["-1.7e308"],
]
SPELLINGS = {text: group for group in NUMBERS for text in group}


def scalar(rng):
    roll = rng.random()
    if roll < 0.6:
        return Number(rng.choice(NUMBERS if roll < 0.2 else NUMBERS[:7])[0])
    return rng.choice(STRINGS) if roll < 0.85 else rng.choice([True, False, None])


def value(rng, depth, width=4):
    roll = rng.random()
    if depth == 0 or roll < 0.15:
        return scalar(rng)
    if roll < 0.45:
        return {key: value(rng, depth - 1) for key in rng.sample(KEYS, rng.randrange(4))}
    count = rng.randrange(width + 1)
    if roll < 0.6:
        return [value(rng, depth - 1) for _ in range(count)]
    if roll < 0.8:
        like = value(rng, depth - 1)
        return [edited(rng, like, 0.4) for _ in range(count)]
    like = value(rng, depth - 1)
    return [{"id": Number(str(n + 3)), "a": edited(rng, like, 0.3), "b": scalar(rng)} for n in range(count)]


def edited(rng, node, rate):
    if rng.random() < rate / 4:
        return value(rng, 1)
    if isinstance(node, dict):
        node = {
            key: edited(rng, member, rate / 9 if key == "id" else rate)
            for key, member in node.items()
            if rng.random() > rate / 4
        }
        return node | {rng.choice(KEYS): scalar(rng)} if rng.random() < rate else node
    if isinstance(node, list):
        node = [edited(rng, element, rate) for element in node if rng.random() > rate / 4]
        if len(node) < 5 and rng.random() < rate / 2:
            node.insert(rng.randint(0, len(node)), copy.deepcopy(rng.choice(node)) if node else scalar(rng))
        if rng.random() < 2 * rate:
            rng.shuffle(node)
        return node
    if isinstance(node, Number) and rng.random() < 2 * rate:
        return Number(rng.choice(NUMBERS[1:7])[0])
    return node


def reordered(rng, node):
    if isinstance(node, dict):
        return {key: reordered(rng, node[key]) for key in rng.sample(list(node), len(node))}
    return [reordered(rng, element) for element in node] if isinstance(node, list) else node


def spell(rng, node, variety):
    """JSON text. With `variety`, white space, key order, escapes and number spellings are random."""

    def gap():
        return rng.choice(["", " ", "\t"]) if rng.random() < variety else ""

    if isinstance(node, dict):
        keys = rng.sample(list(node), len(node)) if rng.random() < variety else node
        members = (spell(rng, key, variety) + gap() + ":" + spell(rng, node[key], variety) for key in keys)
        return "{" + gap() + ",".join(members) + "}"
    if isinstance(node, list):
        return "[" + ",".join(gap() + spell(rng, element, variety) for element in node) + gap() + "]"
    if isinstance(node, Number):
        return rng.choice(SPELLINGS.get(node.text, [node.text])) if rng.random() < variety else node.text
    text = json.dumps(node, ensure_ascii=rng.random() < variety)
    if isinstance(node, str) and node.isalpha() and node.isascii() and rng.random() < variety / 2:
        return '"' + "".join(f"\\u{ord(character):04x}" for character in node) + '"'
    return text.replace("/", "\\/") if rng.random() < variety else text


def nodes(node, steps=()):
    yield steps, node
    children = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    for step, child in children:
        yield from nodes(child, (*steps, step))


def path_to(rng, steps):
    if rng.random() < 0.15:
        return pointer(steps)
    wild = [rng.random() < (0.9 if isinstance(step, int) else 0.2) for step in steps]
    parts = ["[*]" if is_wild else json.dumps([step]) for step, is_wild in zip(steps, wild, strict=True)]
    if parts and rng.random() < 0.3:
        skipped = rng.randrange(len(parts))
        parts[rng.randint(0, skipped) : skipped] = [".."]
    return "$" + "".join(parts)


def rules_for(rng, document, matches):
    """Rules aimed at the document's own nodes. `matches` are the ways of pairing arrays to choose from."""
    everything = list(nodes(document))

    def aimed(wanted, most):
        fitting = [(steps, node) for steps, node in everything if isinstance(node, wanted)]
        chosen = rng.sample(fitting, min(len(fitting), rng.randint(0, most)))
        return {path_to(rng, steps): node for steps, node in chosen}

    def pairing(array):
        keyed = all(isinstance(record, dict) and "id" in record for record in array)
        match = rng.choice([match for match in matches if match != "key" or keyed] or ["unordered"])
        return {"match": match, "keys": ["id"]} if match == "key" else {"match": match}

    def matcher(node):
        if isinstance(node, str):
            return rng.choice([{"type": "string"}, {"type": "string", "pattern": "[ab]?"}])
        return {"type": {dict: "object", list: "array", Number: "number"}.get(type(node), "boolean")}

    limits = [{"absolute": 0.5}, {"absolute": 0.1}, {"relative": 0.25}, {"relative": 1}, {"relative": 1.9}]
    rules = {
        "ignore_paths": [path for path in aimed(object, 2) if len(path) > 4 and rng.random() < 0.6],
        "tolerances": [{"path": path, **rng.choice(limits)} for path in aimed(Number, 3)],
        "arrays": [{"path": path, **pairing(node)} for path, node in aimed(list, 4 * bool(matches)).items()],
        "allow_extra": list(aimed(dict, 2)),
        "matchers": [
            {"path": path, **matcher(node)} for path, node in aimed(object, 2).items() if rng.random() < 0.4
        ],
    }
    return {field: entries for field, entries in rules.items() if entries}
