"""Random documents and rules, against the brute-force reference."""

import os
import random

import pytest

from tests.mode_json import generate, reference
from tests.mode_json.conftest import found

# Set JSON_REGRESS_FUZZ to a multiplier for a longer hunt.
ROUNDS = 500 * int(os.environ.get("JSON_REGRESS_FUZZ", "1"))


def cases(name, matches, rounds=ROUNDS, width=4):
    for seed in range(rounds):
        rng = random.Random(f"{name} {seed}")
        old = generate.value(rng, 3, width)
        new = generate.edited(rng, old, rng.choice([0, 0.05, 0.15, 0.3]))
        rules = {} if matches is None else generate.rules_for(rng, old, matches)
        texts = [generate.spell(rng, side, rng.choice([0, 0, 0.5])) for side in (old, new)]
        try:
            yield rng, texts, rules, reference.compare(*texts, rules)
        except reference.Refused as refusal:
            yield rng, texts, rules, refusal


def is_refusal(report):
    return report["status"] == "error" and report["first_difference"]["code"] in (
        "invalid_rules",
        "invalid_input",
    )


@pytest.mark.parametrize("matches", [None, [], ["key"]], ids=["no rules", "by index", "by key"])
def test_findings_agree_in_count_and_order(run, matches):
    for rng, texts, rules, wanted in cases("order", matches, width=12 if not matches else 4):
        if "unordered" in str(rules):
            continue
        bound = rng.choice([1, 3, 1000])
        report = run(*texts, max_findings=bound, **rules)
        if isinstance(wanted, reference.Refused):
            assert is_refusal(report), (texts, rules)
        else:
            assert (report["findings_total"], found(report)) == (len(wanted), wanted[:bound]), (texts, rules)


def test_many_records_in_another_spelling_agree_too(run):
    for seed in range(ROUNDS // 2):
        rng = random.Random(seed)
        like = {key: generate.value(rng, 2) for key in rng.sample(generate.KEYS + ['"'] * (seed % 9 == 0), 3)}
        old = [like, like, *(generate.edited(rng, like, rng.choice([0, 0, 0.1])) for _ in range(10))]
        new = [generate.edited(rng, record, rng.choice([0, 0, 0.1])) for record in old]
        texts = [
            generate.spell(rng, old, 0),
            generate.spell(rng, generate.reordered(rng, new), rng.choice([0, 0.3])),
        ]
        assert found(run(*texts, max_findings=1000)) == reference.compare(*texts, {}), texts


def test_unordered_pairing_leaves_as_little_as_any_pairing(run):
    matched = 0
    for _, texts, rules, wanted in cases("pairing", ["unordered", "unordered", "key"], 3 * ROUNDS):
        report = run(*texts, **rules)
        # The reference also meets ties and bad keys in pairs that need not be tried.
        if not isinstance(wanted, reference.Refused):
            assert report["status"] != "error", (texts, rules)
            assert report["findings_total"] == len(wanted), (texts, rules)
            matched += not wanted and texts[0] != texts[1]
    assert matched > ROUNDS / 4


def test_aligning_never_changes_the_verdict(run):
    for _, texts, rules, wanted in cases("aligned", ["aligned", "aligned", "unordered"], 2 * ROUNDS):
        report = run(*texts, **rules)
        if not isinstance(wanted, reference.Refused) and not (wanted and is_refusal(report)):
            assert report["status"] == ("mismatch" if wanted else "match"), (texts, rules)


def test_the_order_of_rules_never_matters(run):
    for rng, texts, rules, _ in cases("shuffled", ["aligned", "unordered", "key"]):
        shuffled = {field: rng.sample(entries, len(entries)) for field, entries in reversed(rules.items())}
        first, second = run(*texts, **rules), run(*texts, **shuffled)
        assert first | {"rules": None} == second | {"rules": None}, (texts, rules)


def test_json_lines_compare_as_an_array_does(run):
    for rng, texts, rules, _ in cases("lines", ["unordered", "key"]):
        sides = list(map(reference.parse, texts))
        if all(isinstance(side, list) and side for side in sides):
            lines = ["\n".join(generate.spell(rng, record, 0) for record in side) for side in sides]
            whole = run(*(generate.spell(rng, side, 0) for side in sides), **rules)
            assert found(run(*lines, (".jsonl", ".ndjson"), **rules)) == found(whole), (texts, rules)
