"""Inputs that are large or regular enough to be read in bulk, against the brute-force reference."""

import itertools
import json
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from json_regress_json.compare.fastpaths import grids as grid_shortcut
from tests.conftest import COMMAND
from tests.mode_json import reference, strategies
from tests.mode_json.conftest import found, message, quick
from tests.mode_json.reference import Number
from tests.mode_json.strategies import spell
from tests.mode_json.test_properties import assert_agrees

# Each list holds spellings of one double, or of neighbours, that are not all the same number.
CLOSE = [
    *strategies.NUMBERS,
    ["1", "1.0000000000000001", "0.99999999999999999", "1.00000000000000000000"],
    ["9007199254740992", "9007199254740993"],
    ["999999999999999", "999999999999999.01", "9.99999999999999e14"],
    ["-65.613616999999977", "-65.61361699999998", "-65.6136169999999770", "-65.6136169999999771"],
    ["0.00012345678901234567", "1.2345678901234567e-4", "0.000123456789012345671"],
    ["5e-324", "4e-324", "1e-323"],
    ["1", "1.1", "1.1000000000000001", "0.9", "0.75"],
]


SHAPES = [[1], [3], [20], [2, 1], [2, 2], [18, 1], [1, 2, 2], [2, 1, 2]]
close_pairs = st.sampled_from([(Number(x), Number(y)) for group in CLOSE for x in group for y in group])
odd_places = st.sampled_from(
    [[], [[]], Number("1"), [Number("1")], [[Number("1")]], None, True, False, "1", {}]
)


@st.composite
def grids(draw):
    """Two nests of arrays that are alike, but for a few odd places."""
    pairs = itertools.cycle(draw(st.lists(close_pairs, min_size=1, max_size=5)))

    def nest(shape):
        if not shape:
            return next(pairs)
        return [list(side) for side in zip(*(nest(shape[1:]) for _ in range(shape[0])), strict=True)]

    sides = nest(draw(st.sampled_from(SHAPES)))
    if draw(st.booleans()):
        steps, _ = draw(st.sampled_from(list(strategies.nodes(sides[0]))[::-1]))
        sides = [strategies.replaced(side, steps, draw(odd_places)) for side in sides]
    return [{"a": side} for side in sides] if draw(st.integers(0, 4)) < 4 else sides


@pytest.mark.parametrize("run_bytes", [1, 30, 1 << 17])
@quick(200)
@given(sides=grids(), data=st.data())
def test_arrays_of_numbers_agree(run, monkeypatch, run_bytes, sides, data):
    monkeypatch.setattr(grid_shortcut, "SLICE_BYTES", run_bytes)
    rules = data.draw(st.just({}) | strategies.rules_for(sides[0]))
    if limit := data.draw(
        st.sampled_from([None, None, {"absolute": 0.1}, {"absolute": 1e-16}, {"relative": 0.25}])
    ):
        path = data.draw(st.sampled_from(["$..[*]", '$["a"][*]', '$["a"][*][*]']))
        rules = rules | {"tolerances": [{"path": path, **limit}]}
    assert_agrees(run, [spell(side, data.draw(strategies.styles)) for side in sides], rules)


@pytest.mark.parametrize("group", CLOSE[len(strategies.NUMBERS) :])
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


@pytest.mark.parametrize(
    ("last", "findings"),
    [
        ("0.10", []),
        ("0.2", [("/a/50000", "value_mismatch")]),
        ("0.100000000000000005", [("/a/50000", "value_mismatch")]),
        ("null", [("/a/50000", "type_mismatch")]),
        ('"0.1"', [("/a/50000", "type_mismatch")]),
        ("[0.1]", [("/a/50000", "type_mismatch")]),
        ("0.1,0.1", [("/a/50001", "unexpected")]),
        ("1e-999", [(None, "invalid_input")]),
    ],
)
def test_so_does_that_of_one_that_is_read_in_runs(run, last, findings):
    expected, actual = "0.1," * 50_000 + "0.1", "0.10000000000000001," * 50_000 + last
    assert found(run(f'{{"a":[{expected}]}}', f'{{"a":[{actual}]}}')) == findings


@pytest.mark.parametrize(
    ("old", "new", "findings"),
    [
        ("[0.1,2]", "[0.10,2.0]", []),
        ("[0.1,2]", "[0.100000000000000005,2]", [("/1/0", "value_mismatch")]),
        ("[[],2]", "[[2],[]]", [("/1/0/0", "unexpected"), ("/1/1", "type_mismatch")]),
        ("[0,2]", "[1e-999,2]", [(None, "invalid_input")]),
        ("[1e999,2]", "[1e999,2]", [(None, "invalid_input")]),
    ],
)
@pytest.mark.parametrize("before", [1, 150], ids=["first run", "second run"])
def test_each_core_counts_in_a_large_grid(tmp_path, old, new, findings, before):
    """Only a process with one thread forks, so this runs the command line."""
    for name, digits, odd in (("e.json", 1000, old), ("a.json", 1001, new)):
        number = "1." + "0" * digits
        start, rest = (",".join([number] * count) for count in (before, 4300))
        (tmp_path / name).write_text(f"[[{start}],{odd},[{rest}]]")
    command = [*COMMAND, "compare", "e.json", "a.json", "--jobs", "2", "--report", "r.json"]
    subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    assert found(json.loads((tmp_path / "r.json").read_text())) == findings


@quick(120)
@given(data=st.data())
def test_records_that_are_wrapped_alike_agree(run, data):
    names = st.sampled_from(strategies.KEYS[:6])
    links = data.draw(st.lists(st.tuples(names, names, strategies.scalars), min_size=9, max_size=11))

    def wrapped(value):
        for inner, other, sibling in links:
            value = {other: sibling, inner: value}
        return value

    ends = st.lists(strategies.small_values, min_size=3, max_size=3)
    expected = [wrapped(end) for end in data.draw(ends)]
    actual = data.draw(strategies.edited([wrapped(end) for end in data.draw(ends)], 2))
    rules = data.draw(st.just({}) | strategies.rules_for(expected))
    texts = [spell(side, data.draw(strategies.styles)) for side in (expected, actual)]
    assert_agrees(run, texts, rules, data.draw(st.sampled_from([1, 1000])))


@pytest.mark.parametrize(
    ("end", "findings"),
    [
        ("1.0", []),
        ('1,"x":2', [("/1" + "/next" * 9 + "/x", "unexpected")]),
        ('1,"next":1', [(None, "invalid_input")]),
    ],
)
def test_text_at_the_end_of_a_chain_need_not_be_one_value(run, end, findings):
    chain = '{"n":1,"next":' * 10 + "%s" + "}" * 10
    assert found(run(f"[{chain % 1},{chain % 1}]", f"[{chain % 1.0},{chain % end}]")) == findings


def test_a_repeated_key_deep_in_a_chain_is_refused_only_where_the_texts_differ(run):
    def chain(end, repeat=""):
        return '{"n":1,"next":' * 5 + "{" + repeat + '"n":1,"next":' + '{"n":1,"next":' * 5 + end + "}" * 11

    repeat = '"n":0,'
    assert "repeated" in message(run(f"[{chain('1')},{chain('1')}]", f"[{chain('2')},{chain('2', repeat)}]"))
    expected, actual = chain("1", repeat), chain("1", repeat).replace("1", "2", 1)
    report = run(f"[{chain('1')},{expected}]", f"[{chain('2')},{actual}]")
    assert [path for path, _ in found(report)] == ["/0" + "/next" * 11, "/1/n"]


@quick(50)
@given(data=st.data())
def test_many_changed_records_agree(run, data):
    names = st.sampled_from([*strategies.KEYS, '"'])
    like = data.draw(st.dictionaries(names, strategies.small_values, min_size=1, max_size=3))
    sides = [data.draw(strategies.edited([like | {"n": Number(n)}] * 40, 2)) for n in ("1", "1.1")]
    rules = data.draw(st.just({}) | strategies.rules_for(sides[0]))
    assert_agrees(run, [spell(side, data.draw(strategies.styles)) for side in sides], rules)


@pytest.mark.parametrize("repeat", ['"a":2,"a":1', '"a":2, "\\u0061":1'])
def test_a_repeated_key_among_many_changed_records_is_refused(run, repeat):
    good = ['{"n":1,"a":1}'] * 40
    bad = ['{"n":2,"a":1}'] * 40
    bad[20] = f'{{"n":2,{repeat}}}'
    texts = [f"[{','.join(side)}]" for side in (good, bad)]
    assert "repeated" in message(run(*texts)) and "repeated" in message(run(*texts[::-1]))


labelled_records = st.lists(
    st.tuples(st.sampled_from(["1", "1.0", "1e0", "2", "2.0", "3"]), st.sampled_from(["1", "1.4", "1.8"])),
    min_size=2,
    max_size=4,
    unique_by=lambda record: record[0],
).map(lambda records: spell([{"id": Number(label), "x": Number(x)} for label, x in records]))


@quick(150)
@given(texts=st.tuples(labelled_records, labelled_records), is_loose=st.booleans())
def test_unordered_records_with_a_misleading_id_leave_as_little_as_any_pairing(run, texts, is_loose):
    rules = {"arrays": [{"path": "", "match": "unordered"}]}
    if is_loose:
        rules["tolerances"] = [{"path": '$..["x"]', "absolute": 0.5}]
    assert run(*texts, **rules)["findings_total"] == len(reference.compare(*texts, rules))
