"""NaN, Infinity and -Infinity, as `json.dump` writes them."""

import itertools
import json
from decimal import Decimal
from math import inf, nan
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import json_regress
from json_regress.cli.main import main
from json_regress.jsontext import nonfinite
from tests.mode_json.conftest import found, message, quick
from tests.values.conftest import Baselines

LINES = (".jsonl", ".jsonl")
NUMBERS = ["NaN", "Infinity", "-Infinity", "1e308", "0"]
OTHERS = ['"NaN"', '"Infinity"', '"nan"', "null"]
LOOSE = {"absolute": 1e300, "tolerances": [{"path": "$..a", "relative": 2, "better": "higher"}]}


@pytest.mark.parametrize("layout", ['{"a":%s}', '{"a": %s}\n'])
@pytest.mark.parametrize("suffixes", [(".json", ".json"), LINES])
def test_each_equals_only_itself(run, layout, suffixes):
    for word, other in itertools.product(NUMBERS[:3], NUMBERS + OTHERS):
        codes = [] if word == other else ["value_mismatch" if other in NUMBERS else "type_mismatch"]
        for sides in (word, other), (other, word):
            report = run(layout % sides[0], layout % sides[1], suffixes, **LOOSE)
            assert [code for _, code in found(report)] == codes, sides


TEXT = st.lists(st.sampled_from(["NaN", "-Infinity", '"', "\\", ":", " ", ","])).map("".join)
VALUES = st.recursive(
    st.sampled_from([nan, inf, -inf, 1.5, None]) | TEXT,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=3),
)


@quick(200)
@given(VALUES, st.sampled_from([None, 1]))
def test_only_the_words_outside_strings_get_stand_ins(value, indent):
    text = json.dumps(value, indent=indent).encode()
    marked = nonfinite.with_stand_ins(text)
    wanted = json.loads(text, parse_constant=lambda word: nonfinite.stand_in_for(float(word)))
    assert json.loads(marked, parse_constant=pytest.fail) == wanted
    assert nonfinite.with_words(marked) == text


@pytest.mark.parametrize("bad", ["{NaN:1}", "{NaN :1,NaN:2}", "-NaN", "1NaN", "NaNa", "--Infinity", "nan"])
def test_other_spellings_are_not_json(run, bad):
    assert found(run(f"[NaN,{bad}]", f"[NaN,{bad}]")) == [(None, "invalid_json")]


@pytest.mark.parametrize("suffixes", [(".json", ".json"), LINES])
@pytest.mark.parametrize(("fault", "column"), [("?", 18), ("1e999", 18), ('{"a":1,"a":2}', 25)])
def test_a_fault_after_them_has_its_own_column(run, suffixes, fault, column):
    report = run('[NaN, -Infinity, {"a":0}]', f"\n[NaN, -Infinity, {fault}]", suffixes)
    assert f"line 2, column {column}:" in message(report)


def test_a_report_is_standard_json_and_tells_the_word_from_the_string():
    report = json_regress.compare({"a": nan, "b": [inf, "NaN"]}, {"a": "NaN"})
    findings = json.loads(report.to_json(), parse_constant=pytest.fail)["findings"]
    assert findings[0]["details"] == {
        "expected": {"present": True, "value": "NaN", "text": "NaN"},
        "actual": {"present": True, "value": "NaN"},
    }
    assert 'expected NaN  actual "NaN"' in report.summary()
    assert 'missing [Infinity,"NaN"]' in report.summary()


def test_python_values_equal_the_file_that_holds_them(tmp_path):
    (tmp_path / "a.json").write_text("[NaN, NaN, NaN, Infinity, -Infinity]")
    value = [Decimal("NaN"), Decimal("sNaN"), np.float32("nan"), inf, Decimal("-Infinity")]
    assert json_regress.compare(tmp_path / "a.json", value)
    assert not json_regress.compare(tmp_path / "a.json", value[::-1])


def test_they_identify_records_and_unordered_elements(run):
    records = [{"k": nan, "v": 1}, {"k": "NaN", "v": 2}, {"k": inf, "v": 3}]
    assert not found(run(records, records[::-1], arrays=[{"path": "", "match": "key", "keys": ["k"]}]))
    unordered = {"arrays": [{"path": "", "match": "unordered"}], "absolute": 0.1}
    assert not found(run([nan, 1.0, inf, nan], [inf, nan, nan, 1.05], **unordered))
    assert found(run([nan, 1.0], [1.0, inf], **unordered)) == [("/0", "missing"), ("/1", "unexpected")]


@pytest.mark.parametrize(
    ("expected", "actual", "matcher", "passes"),
    [
        (1.0, nan, {"type": "number"}, False),
        (1.0, inf, {"type": "number", "minimum": 0}, False),
        (nan, nan, {"type": "number"}, True),
        (nan, 1.0, {"type": "number"}, True),
        (nan, nan, {"type": "number", "minimum": 0}, False),
        (inf, inf, {"type": "number", "minimum": 0}, True),
        ("a", nan, {"type": "string"}, False),
        (nan, nan, {"type": "string"}, False),
    ],
)
@pytest.mark.parametrize("arrays", [[], [{"path": "", "match": "unordered"}]])
def test_a_matcher_takes_one_only_where_expected_has_it(run, expected, actual, matcher, passes, arrays):
    report = run([expected, 5], [actual, 6], matchers=[{"path": "$[*]", **matcher}], arrays=arrays)
    assert (report["status"] == "match") is passes


def test_rules_refuse_them(run):
    assert "NaN" in message(run(1.0, 1.0, absolute=nan))


def command(*arguments):
    with mock.patch("sys.argv", ["json-regress", *map(str, arguments)]), pytest.raises(SystemExit) as stop:
        main()
    return stop.value.code


@pytest.mark.parametrize("suffix", [".json", ".jsonl"])
def test_a_redacted_bundle_keeps_them_and_replays(tmp_path, suffix):
    paths = tmp_path / f"a{suffix}", tmp_path / f"b{suffix}"
    paths[0].write_text('{"loss": NaN, "token": "hush", "n": -Infinity}\n')
    paths[1].write_text('{"loss": NaN, "token": NaN, "n": 1}\n')
    bundle = tmp_path / "bundle.json"
    assert command("compare", *paths, "--rule", 'ignore_paths=["$..token"]', "--repro", bundle) == 1
    assert command("replay", bundle) == 1


def test_a_baseline_holds_the_words_and_an_update_keeps_them(tmp_path):
    baselines = Baselines(tmp_path / "baselines")
    rules = {"ignore_paths": ["/token"]}
    baselines.write({"loss": nan, "note": "NaN", "best": 1.0, "token": "hush"}, **rules)
    changed = {"loss": nan, "note": "NaN", "best": -inf, "token": "hush"}
    assert not baselines.check(changed, **rules)
    text = baselines.write(changed, **rules).read_text()
    assert "".join(text.split()) == '{"best":-Infinity,"loss":NaN,"note":"NaN","token":"<ignored>"}'
    assert baselines.check(changed, **rules)


def test_calibration_keeps_a_steady_one_exact(tmp_path, capsys):
    (tmp_path / "a.json").write_text('{"loss":[NaN,1.0],"grad":NaN}')
    (tmp_path / "b.json").write_text('{"loss":[NaN,1.01],"grad":2.0}')
    assert command("calibrate", tmp_path / "a.json", tmp_path / "b.json", "--out", tmp_path / "r") == 0
    rules = json.loads((tmp_path / "r").read_text())
    assert rules["ignore_paths"] == ["$.grad"] and rules["tolerances"][0]["path"] == "$.loss[*]"
    assert "is not always a finite number" in capsys.readouterr().out
