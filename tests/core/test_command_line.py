import json
import os
import subprocess
import sys

import pytest

from tests.conftest import COMMAND, ROOT
from tests.core.support import error_of, rules, write

MODES = ["json", "tensor", "trajectory", "checkpoints"]


@pytest.mark.parametrize("mode", MODES)
def test_each_example_matches_regresses_and_replays(cli, tmp_path, mode):
    folder = ROOT / "examples/files" / mode
    good = cli("compare", "expected.json", "match.json", "rules.json", cwd=folder)
    assert (good.code, good.out.split()[:2], good.err) == (0, ["MATCH", mode], "")
    outputs = ["--repro", tmp_path / "failure.json", "--report", tmp_path / "report.json"]
    bad = cli("compare", "expected.json", "regression.json", "rules.json", *outputs, cwd=folder)
    assert (bad.code, bad.out.split()[:2], bad.err) == (1, ["MISMATCH", mode], "")
    assert "json-regress replay" in bad.out.splitlines()[-1]
    again = cli("replay", "failure.json", "--format", "json")
    assert (again.code, again.out) == (1, (tmp_path / "report.json").read_text())


def test_the_report_has_its_documented_form(cli, pair):
    run = cli("compare", "a.json", "b.json", "--format", "json")
    finding = {
        "code": "value_mismatch",
        "location": {"path": "/x"},
        "details": {"expected": {"present": True, "value": 1}, "actual": {"present": True, "value": 2}},
    }
    assert run.code == 1
    assert run.json | {"statistics": None} == {
        "schema_version": 1,
        "tool_version": "0.2.0",
        "mode": "json",
        "status": "mismatch",
        "exit_code": 1,
        "rules": rules(),
        "findings_total": 1,
        "findings": [finding],
        "findings_truncated": False,
        "first_difference": finding,
        "statistics": None,
    }
    assert list(run.json) == sorted(run.json)


def test_keys_are_sorted_by_utf16_code_unit(cli, tmp_path):
    write(tmp_path, {"a.json": [{"\uffff": 1, "\U0001f600": 2, "z": 3}], "b.json": []})
    shown = cli("compare", "a.json", "b.json", "--format=json").json["first_difference"]["details"][
        "expected"
    ]
    assert list(shown["value"]) == ["z", "\U0001f600", "\uffff"]


def test_a_bound_of_zero_changes_neither_the_count_nor_the_exit_code(cli, pair):
    run = cli("compare", "a.json", "b.json", "--rule", "max_findings=0", "--format", "json")
    assert (run.code, run.json["findings"], run.json["findings_total"]) == (1, [], 1)
    assert run.json["findings_truncated"] is True
    assert run.json["first_difference"]["location"] == {"path": "/x"}
    assert "/x" in cli("compare", "a.json", "b.json", "--rule", "max_findings=0").out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("compare a.json", "ACTUAL"),
        ("compare a.json same.json r.json extra", "extra"),
        ("compare a.json same.json --nope", "--nope"),
        ("compare a.json same.json --report x --report y", "more than once"),
        ("compare a.json same.json --report=x --report y", "more than once"),
        ("compare a.json same.json --format json", "more than once"),
        ("compare a.json same.json --rule novalue", "KEY=VALUE"),
        ("compare a.json same.json --rule a=1 --rule a=2", "twice"),
        ("compare a.json same.json --jobs 0", "--jobs"),
        ("compare a.json same.json --jobs 2 --dask 127.0.0.1:1", "exclude"),
        ("compare - -", "only one input"),
        ("compare . a.json", "directory"),
        ("replay a.json --repro x", "--repro"),
        ("replay a.json --junit x", "--junit"),
        ("comapre a.json b.json", "'compare'"),
        ("--nope", "--nope"),
    ],
)
def test_usage_errors_use_the_report(cli, pair, arguments, cause):
    code, message = error_of(cli(*arguments.split(), "--format", "json"))
    assert code == "usage_error"
    assert cause in message
    assert not (pair / "x").exists()


@pytest.mark.parametrize("arguments", [[], ["compare", "a.json", "same.json", "--format", "xml"], ["--"]])
def test_usage_errors_as_text(cli, pair, arguments):
    run = cli(*arguments)
    assert (run.code, run.out.split()[:2]) == (2, ["ERROR", "usage_error"])


def test_bad_inputs_name_the_file_and_the_cause(cli, pair):
    write(pair, {"cut.json": '{"x":\n  [1,'})
    assert error_of(cli("compare", "a.json", "gone.json", "--format", "json")) == (
        "io_error",
        "gone.json: No such file or directory",
    )
    run = cli("compare", "a.json", "cut.json", "--format", "json", "--report", "report.json")
    assert error_of(run)[0] == "invalid_json"
    assert "cut.json" in error_of(run)[1]
    assert run.json["first_difference"]["location"].items() >= {"side": "actual", "line": 2}.items()
    assert (pair / "report.json").read_text() == run.out


def test_standard_input_and_pipes(cli, pair):
    assert cli("compare", "a.json", "-", stdin='{"y":"k","x":1}').code == 0
    assert cli("compare", "a.json", "b.json", "-", stdin=json.dumps(rules(ignore_paths=["/x"]))).code == 0
    write(pair, {"a.jsonl": "1\n2\n"})
    script = '"$@" compare a.jsonl <(printf "1\\n3\\n") --repro failure.json --format json'
    piped = subprocess.run(["bash", "-c", script, "bash", *COMMAND], cwd=pair, capture_output=True, text=True)
    assert json.loads(piped.stdout)["first_difference"]["location"] == {"path": "/1", "line": 2}
    assert cli("replay", "failure.json", "--format", "json").out == piped.stdout


def test_version_help_and_plugins(cli):
    assert cli("--version").out == "json-regress 0.2.0\n"
    assert all(word in cli("--help").out for word in ("compare", "replay", "calibrate", "sft"))
    assert "--repro NEW" in cli("compare", "--help").out
    listed = cli("plugins").out
    assert [line.split()[1] for line in listed.splitlines()] == [
        *sorted([*MODES, "sft", "table", "values"]),
        "sft",
    ]
    assert "FAILS" not in listed


@pytest.mark.parametrize("mode", [*MODES, "sft"])
def test_schema_describes_the_rules(cli, mode):
    schema = cli("schema", mode).json
    assert schema["properties"]["mode"] == {"const": mode}
    assert schema["additionalProperties"] is False
    assert set(schema["required"]) == {"schema_version", "mode"}


def test_a_small_comparison_imports_nothing_heavy(pair):
    command = [sys.executable, "-X", "importtime", "-m", "json_regress", "compare", "a.json", "b.json"]
    log = subprocess.run(command, cwd=pair, capture_output=True, text=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "json_regress.engine.comparison" in imported
    assert not imported & {"numpy", "pyarrow", "rich", "typer", "multiprocessing", "json_regress.page"}


@pytest.mark.parametrize("last", [["b.json"], ["a.json"], ["missing.json"], [""], ["b.json", "b.json"]])
def test_paths_alone_give_what_they_give_beside_an_option(cli, pair, last):
    alone = cli("compare", "a.json", *last, cwd=pair)
    assert alone.out
    assert alone == cli("compare", "a.json", *last, "--format", "text", cwd=pair)


def test_an_ascii_terminal_gets_escapes_not_a_crash(cli, tmp_path):
    write(tmp_path, {"a.json": ["é"], "b.json": ["è"]})
    run = cli("compare", "a.json", "b.json", env={"PYTHONIOENCODING": "ascii"})
    assert run.code == 1
    assert run.out.isascii()


@pytest.mark.parametrize("name", [os.fsdecode(b"\xff.json"), "a:b.json", "..\\x.json"], ids=ascii)
def test_odd_file_names(cli, tmp_path, name):
    write(tmp_path, {f"e/{name}": [1], f"a/{name}": [2]})
    outputs = ["--repro", "failure.json", "--html", "page.html", "--junit", "junit.xml"]
    assert cli("compare", "e", "a", *outputs).code == 1
    assert cli("replay", "failure.json").code == 1
