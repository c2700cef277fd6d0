import codecs
import json

import pytest

from json_regress import compare, compare_files
from tests.core.support import error_of, rules, write


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "rules.json"),
        ("{", "line 1"),
        ("[]", "JSON object"),
        ('{"schema_version": 1, "mode": "json", "mode": "json"}', "mode"),
        ('{"schema_version": 1, "mode": "tensor", "absolute": 1e999}', "too large"),
        ('{"schema_version": 1, "mode": "tensor", "absolute": NaN}', "NaN"),
        ({"mode": "json"}, "schema_version"),
        ({"schema_version": 1, "ignore_path": []}, "no installed mode has a rule `ignore_path`"),
        (rules(schema_version=2), "schema_version"),
        (rules(schema_version=True), "schema_version"),
        (rules(7), "mode"),
        (rules("tensr"), "the nearest is 'tensor'"),
        (rules("tensr"), "pip install"),
        (rules(ignore_path=[]), "`ignore_path`; the nearest is 'ignore_paths'"),
        (rules(relative_l2=1), "mode 'json' has no rule `relative_l2`"),
        (rules(tolerances=[{"path": "", "absolut": 1}]), "`$.tolerances[0]`; the nearest is 'absolute'"),
        (rules(arrays=[{"path": "", "match": "unorderd"}]), "the nearest is 'unordered'"),
        (rules(tolerances=[{"path": "", "absolute": -1}]), "absolute"),
        (rules(tolerances=[{"path": "", "absolute": "1"}]), "absolute"),
        (rules(tolerances=[{"path": "", "absolute": True}]), "absolute"),
        (rules("tensor", relative=-1e-9), "relative"),
        (rules(max_findings=1001), "max_findings"),
        (rules(max_findings=-1), "max_findings"),
        (rules(ignore_paths=[""], max_findings="all"), "max_findings"),
        (rules(ignore_files="*.log"), "ignore_files"),
    ],
)
def test_bad_rules_are_refused_before_any_data_is_read(tmp_path, text, cause):
    write(tmp_path, {"rules.json": text})
    report = compare_files(tmp_path / "gone", tmp_path / "gone", tmp_path / "rules.json").to_dict()
    assert (report["exit_code"], report["first_difference"]["code"]) == (2, "invalid_rules")
    assert cause in report["first_difference"]["details"]["message"]


def test_rules_that_do_not_parse_leave_the_mode_unknown(cli, pair):
    write(pair, {"rules.json": "{'mode': 'json'}"})
    run = cli("compare", "a.json", "same.json", "rules.json", "--format", "json")
    assert error_of(run)[0] == "invalid_rules"
    assert (run.json["mode"], run.json["rules"]) == ("unknown", None)


def test_missing_and_oversized_rules(cli, pair):
    assert error_of(cli("compare", "a.json", "a.json", "gone.json", "--format", "json"))[0] == "io_error"
    write(pair, {"big.json": json.dumps(rules()) + " " * (16 << 20)})
    assert "16 MiB" in error_of(cli("compare", "a.json", "a.json", "big.json", "--format", "json"))[1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_rules_as_windows_saves_them(cli, pair, encoding):
    text = json.dumps(rules(ignore_paths=["/x"]), indent=2).replace("\n", "\r\n")
    write(pair, {"rules.json": codecs.encode(text, encoding)})
    assert cli("compare", "a.json", "b.json", "rules.json").code == 0


def test_rule_options_lie_over_the_file_and_appear_in_the_report(cli, pair):
    write(pair, {"rules.json": rules(max_findings=5, ignore_paths=["/y"])})
    run = cli(
        "compare", "a.json", "b.json", "rules.json", "--rule", 'ignore_paths=["/x"]', "--format", "json"
    )
    assert (run.code, run.json["rules"]) == (0, rules(max_findings=5, ignore_paths=["/x"]))


@pytest.mark.parametrize("value", ["[/x]", "1e999", "NaN", "all", ""])
def test_a_rule_option_with_a_bad_value(cli, pair, value):
    run = cli("compare", "a.json", "a.json", "--rule", f"max_findings={value}", "--format", "json")
    assert error_of(run)[0] == "invalid_rules"


def test_a_tolerance_keeps_every_digit(cli, tmp_path):
    text = '{"schema_version":1,"mode":"json","tolerances":[{"path":"","absolute":0.09999999999999999999}]}'
    write(tmp_path, {"a.json": "1.0", "b.json": "1.1", "rules.json": text})
    run = cli("compare", "a.json", "b.json", "rules.json", "--format", "json", "--repro", "failure.json")
    assert run.code == 1
    assert "0.09999999999999999999" in run.out
    assert cli("replay", "failure.json", "--format", "json").out == run.out


@pytest.mark.parametrize("tolerance", [float("nan"), float("inf"), -1, object()])
def test_bad_tolerances_from_python(tolerance):
    for report in (
        compare([1], [1], rules("tensor", absolute=tolerance)),
        compare([1], [1], absolute=tolerance),
    ):
        assert report.to_dict()["first_difference"]["code"] == "invalid_rules"
