"""Inputs that are large or regular enough to be read in bulk, against the brute-force reference."""

import random

import pytest

from tests.mode_json import generate, reference
from tests.mode_json.conftest import found, message
from tests.mode_json.reference import Number
from tests.mode_json.test_properties import ROUNDS, is_refusal

# Each list holds spellings of one double, or of neighbours, that are not all the same number.
CLOSE = [
    *generate.NUMBERS,
    ["1", "1.0000000000000001", "0.99999999999999999", "1.00000000000000000000"],
    ["9007199254740992", "9007199254740993"],
    ["999999999999999", "999999999999999.01", "9.99999999999999e14"],
    ["-65.613616999999977", "-65.61361699999998", "-65.6136169999999770", "-65.6136169999999771"],
    ["0.00012345678901234567", "1.2345678901234567e-4", "0.000123456789012345671"],
    ["5e-324", "4e-324", "1e-323"],
    ["1", "1.1", "1.1000000000000001", "0.9", "0.75"],
]


def grids(rng, shape, rate):
    """Two nests of arrays that are alike, but for a few odd places."""
    if rng.random() < rate:
        odd = [[], [[]], Number("1"), [Number("1")], [[Number("1")]], None, True, False, "1", {}]
        return rng.choice(odd), rng.choice(odd)
    if not shape:
        group = rng.choice(CLOSE if rng.random() < 0.1 else generate.NUMBERS[:9])
        return Number(rng.choice(group)), Number(rng.choice(group))
    pairs = [grids(rng, shape[1:], rate) for _ in range(shape[0])]
    return [old for old, _ in pairs], [new for _, new in pairs]


def assert_agrees(run, texts, rules):
    report = run(*texts, max_findings=1000, **rules)
    try:
        wanted = reference.compare(*texts, rules)
    except reference.Refused:
        assert is_refusal(report), (texts, rules)
    else:
        assert found(report) == wanted, (texts, rules)


def test_arrays_of_numbers_agree(run):
    for seed in range(2 * ROUNDS):
        rng = random.Random(seed)
        shape = rng.choice([[1], [3], [20], [2, 1], [2, 2], [18, 1], [1, 2, 2], [2, 1, 2]])
        sides = grids(rng, shape, rng.choice([0, 0, 0.05, 0.2]))
        old, new = ({"a": side} if seed % 5 else side for side in sides)
        rules = generate.rules_for(rng, old, []) if seed % 2 else {}
        if seed % 3 == 0:
            limit = rng.choice([{"absolute": 0.1}, {"absolute": 1e-16}, {"relative": 0.25}])
            rules["tolerances"] = [{"path": rng.choice(["$..[*]", '$["a"][*]', '$["a"][*][*]']), **limit}]
        assert_agrees(run, [generate.spell(rng, side, rng.choice([0, 0.1])) for side in (old, new)], rules)


@pytest.mark.parametrize("group", CLOSE[len(generate.NUMBERS) :])
def test_close_calls_agree_inside_arrays(run, group):
    for old in group:
        for new in group:
            assert_agrees(run, [f"[[{old},0.5]]", f"[[{new},0.50]]"], {})


@pytest.mark.parametrize(
    ("old", "new"),
    [("[[],[1]]", "[[1],[]]"), ("[[1,2],[3]]", "[[1],[2,3]]"), ("[[]]", "[[1]]"), ("[1,[2]]", "[[1],2]")],
)
def test_the_same_numbers_in_other_brackets_differ(run, old, new):
    assert run(f"[{old}]", f"[{new}]")["status"] == "mismatch"


@pytest.mark.parametrize(
    "text", ["[[0,1e-999]]", "[[0,1e999]]", "[[0 0,0]]", "[0 0,0]", "[[0,0]0]", "[[1e-999,0]]"]
)
def test_a_bad_number_is_refused_where_all_would_pass(run, text):
    good = "[[0,0]]" if text.startswith("[[") else "[0,0]"
    assert "line 1" in message(run(good, text, tolerances=[{"path": "$..*", "absolute": 1}]))


@pytest.mark.parametrize("last", ["0.10000000000000001", "0.100000000000000005", "0.2", "[0.1]", "null"])
def test_the_last_number_of_a_large_respelled_array_counts(run, last):
    report = run(f"[{'0.1,' * 50_000}0.1]", f"[{'0.10000000000000001,' * 50_000}{last}]")
    assert [path for path, _ in found(report)] == ([] if last == "0.10000000000000001" else ["/50000"])


def test_many_changed_records_agree(run):
    for seed in range(ROUNDS // 4):
        rng = random.Random(seed)
        like = {key: generate.value(rng, 1) for key in rng.sample(generate.KEYS + ['"'] * (seed % 9 == 0), 3)}
        rate = rng.choice([0, 0.01, 0.05])
        old = [generate.edited(rng, like | {"n": Number("1")}, rate) for _ in range(40)]
        new = [generate.edited(rng, like | {"n": Number("1.1")}, rate) for _ in range(40)]
        if seed % 4 == 0:
            rng.choice([old, new])[20] = {"n": Number("2")}
        rules = generate.rules_for(rng, old, []) if seed % 2 else {}
        assert_agrees(run, [generate.spell(rng, side, rng.choice([0, 0.1])) for side in (old, new)], rules)


@pytest.mark.parametrize("repeat", ['"a":2,"a":1', '"a":2, "\\u0061":1'])
def test_a_repeated_key_among_many_changed_records_is_refused(run, repeat):
    good = ['{"n":1,"a":1}'] * 40
    bad = ['{"n":2,"a":1}'] * 40
    bad[20] = f'{{"n":2,{repeat}}}'
    texts = [f"[{','.join(side)}]" for side in (good, bad)]
    assert "repeated" in message(run(*texts)) and "repeated" in message(run(*texts[::-1]))


def test_unordered_records_with_a_misleading_label_leave_as_little_as_any_pairing(run):
    rules = {"arrays": [{"path": "", "match": "unordered"}]}
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        labels, values = ["1", "1.0", "1e0", "2", "2.0", "3"], ["1", "1.4", "1.8"]
        sides = [
            [{"id": Number(label), "x": Number(rng.choice(values))} for label in rng.sample(labels, count)]
            for count in (rng.randint(2, 4), rng.randint(2, 4))
        ]
        texts = [generate.spell(rng, side, 0) for side in sides]
        loose = rules | {"tolerances": [{"path": '$..["x"]', "absolute": 0.5}] * (seed % 2)}
        assert run(*texts, **loose)["findings_total"] == len(reference.compare(*texts, loose)), texts
