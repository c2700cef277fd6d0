import json
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.core.support import error_of, install_plugin, rules, write


@pytest.fixture
def bundle(cli, tmp_path):
    """A recorded failure whose inputs are gone."""
    files = {"a.json": {"x": {"message": "é\n"}}, "b.json": {"x": True}, "rules.json": rules(max_findings=5)}
    write(tmp_path, files)
    assert cli("compare", *files, "--repro", "failure.json").code == 1
    for name in files:
        (tmp_path / name).unlink()
    return json.loads((tmp_path / "failure.json").read_text())


@pytest.fixture
def replay(cli, tmp_path):
    def run(document):
        write(tmp_path, {"edited.json": document})
        return cli("replay", "edited.json", "--format", "json")

    return run


def test_the_bundle_has_its_documented_form(bundle, replay):
    assert bundle | {"recorded_report": None} == {
        "schema_version": 1,
        "kind": "json-regress-comparison-replay",
        "tool_version": "0.2.0",
        "expected_text": json.dumps({"x": {"message": "é\n"}}),
        "actual_text": '{"x": true}',
        "rules_text": json.dumps(rules(max_findings=5)),
        "recorded_report": None,
        "source_manifest": {"expected_file": "a.json", "actual_file": "b.json", "rules_file": "rules.json"},
    }
    run = replay(bundle)
    assert (run.code, run.json) == (1, bundle["recorded_report"])


@pytest.mark.parametrize(
    ("expected", "actual", "given", "code"),
    [
        ("[1]".encode("utf-16"), "[2]".encode("utf-16-le"), rules(), "value_mismatch"),
        ("[1]".encode("utf-8-sig"), b"[2]\r\n", json.dumps(rules()).encode("utf-16"), "value_mismatch"),
        (f'["{"é€" * 400_000}"]', "[2]", rules(), "type_mismatch"),
        ("[" * 128 + "]" * 128, "1", rules(), "type_mismatch"),
        ("[0.12345678901234567890123]", "[1e300]", rules(), "value_mismatch"),
        (b'["\xff"]', b"[1]", rules(), "invalid_json"),
        (b"", b"[1]", rules(), "invalid_json"),
        (b"1", b"1", b"\xff{", "invalid_rules"),
        (b"1", b"1", rules(nonsense=1), "invalid_rules"),
    ],
    ids=range(9),
)
def test_any_failure_replays_to_the_same_bytes(cli, tmp_path, expected, actual, given, code):
    files = {"a.json": expected, "b.json": actual, "rules.json": given}
    write(tmp_path, files)
    run = cli("compare", *files, "--rule", "max_findings=3", "--repro", "failure.json", "--format", "json")
    assert run.json["first_difference"]["code"] == code
    for name in files:
        (tmp_path / name).unlink()
    again = cli("replay", "failure.json", "--format", "json")
    assert (again.code, again.out) == (run.code, run.out)


def test_binary_tensors_are_embedded(cli, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(300_000.0))
    np.save(tmp_path / "b.npy", np.arange(300_000.0) + 1)
    run = cli("compare", "a.npy", "b.npy", "--repro", "failure.json", "--format", "json")
    write(tmp_path, {"a.npy": b"", "b.npy": b""})
    assert (run.code, cli("replay", "failure.json", "--format", "json").out) == (1, run.out)


def test_past_one_gibibyte_the_findings_are_reported_without_a_bundle(cli, tmp_path):
    write(tmp_path, {"e/big.bin": b"", "a/big.bin": b"x"})
    os.truncate(tmp_path / "e/big.bin", 1 << 30)
    run = cli("compare", "e", "a", "--repro", "failure.json", "--report", "report.json", "--format", "json")
    assert "1 GiB" in error_of(run)[1]
    assert [finding["code"] for finding in run.json["findings"]] == ["io_error", "file_mismatch"]
    assert (tmp_path / "report.json").read_text() == run.out
    assert not (tmp_path / "failure.json").exists()


def edit(document, path, value):
    *above, last = (int(key) if key.isdigit() else key for key in path.split("/"))
    for key in above:
        document = document[key]
    if value is ...:
        del document[last]
    else:
        document[last] = value


@pytest.mark.parametrize(
    ("path", "value", "field"),
    [
        ("recorded_report/findings_total", 2, "/findings_total"),
        ("recorded_report/status", "match", "/status"),
        ("recorded_report/findings", [], "/findings/0"),
        ("recorded_report/statistics/gone", 1, "/statistics/gone"),
        ("recorded_report/findings/0/details/actual/value", 1, "/findings/0/details/actual/value"),
        (
            "recorded_report/findings/0/details/expected/value/message",
            "other",
            "/findings/0/details/expected/value/message",
        ),
        (
            "recorded_report/findings/0/details/expected/value",
            {},
            "/findings/0/details/expected/value/message",
        ),
        ("actual_text", json.dumps({"x": {"message": "é\n"}}), "/exit_code"),
        ("rules_text", json.dumps(rules()), "/rules/max_findings"),
    ],
)
def test_drift_names_the_first_field_that_changed(bundle, replay, path, value, field):
    edit(bundle, path, value)
    run = replay(bundle)
    assert error_of(run)[0] == "replay_drift"
    assert run.json["first_difference"]["location"] == {"path": field}


def test_a_bundle_from_an_earlier_release_is_not_drift(bundle, replay):
    bundle["tool_version"] = bundle["recorded_report"]["tool_version"] = "0.0.1"
    edit(bundle, "recorded_report/findings/0/details/message", "other wording")
    edit(bundle, "recorded_report/findings/0/details/expected/present", ...)
    assert replay(bundle).code == 1


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("kind", "other"),
        ("schema_version", 2),
        ("expected_text", ...),
        ("expected_text", 5),
        ("expected_text", "\ud800"),
        ("expected_base64", "AAAA"),
        ("rules_text", ...),
        ("recorded_report", {}),
        ("recorded_report/status", ...),
        ("source_manifest", []),
        ("expected_files", {"../../escaped": {"text": ""}}),
        ("expected_parts", {"/escaped": {"text": ""}}),
        ("expected_parts", {"a.json": {"text": ""}}),
        ("expected_files", {"x": {"text": ""}, "x/y": {"text": ""}}),
        ("expected_files", {"x": {"base64": "not base64"}}),
        ("expected_files", {"x" * 5000: {"text": ""}}),
    ],
)
def test_a_malformed_bundle(bundle, replay, path, value):
    edit(bundle, path, value)
    assert error_of(replay(bundle))[0] == "invalid_replay"


@pytest.mark.parametrize("text", ["", "[]", "{", "[" * 100_000, '{"kind": NaN}', b"\xff"], ids=range(6))
def test_a_file_that_is_no_bundle(replay, text):
    assert error_of(replay(text))[0] == "invalid_replay"


def test_a_bundle_saved_again_by_windows(bundle, replay):
    assert replay(json.dumps(bundle, indent=4).replace("\n", "\r\n").encode("utf-16")).code == 1


def test_replay_neither_reads_nor_writes_where_the_bundle_says(bundle, replay, tmp_path):
    write(tmp_path, {"precious.json": "1"})
    bundle["source_manifest"] = dict.fromkeys(bundle["source_manifest"], str(tmp_path / "precious.json"))
    bundle["actual_name"] = "../../precious.json"
    assert replay(bundle).code == 1
    assert (tmp_path / "precious.json").read_text() == "1"


@settings(max_examples=12)
@given(data=st.data(), damage=st.sampled_from([b"", b"0", b'"', b"null", b"\\"]))
def test_a_damaged_bundle_never_matches(bundle, replay, data, damage):
    text = json.dumps(bundle).encode()
    at = data.draw(st.sampled_from(range(len(text))))
    run = replay(text[:at] + damage + text[at + 1 :])
    assert run.code == 1 or error_of(run)[0] in ("invalid_replay", "replay_drift")


def test_drift_quotes_the_error_that_the_replay_met(bundle, replay):
    bundle["actual_text"] = "{"
    assert "/exit_code was 1 and is now 2 (invalid_json: b.json" in error_of(replay(bundle))[1]


@pytest.mark.parametrize(("value", "shown"), [([1], "an array"), ("x" * 500, '"' + "x" * 99 + "...")])
def test_drift_between_values_of_two_types(bundle, replay, value, shown):
    edit(bundle, "recorded_report/findings/0/details/actual/value", value)
    details = replay(bundle).json["first_difference"]["details"]
    assert (details["recorded"], details["current"]) == (shown, "true")


def test_a_broken_plugin_is_not_drift(bundle, cli, tmp_path):
    env = install_plugin(tmp_path, "json", "", distribution="rival")
    assert error_of(cli("replay", "failure.json", "--format", "json", env=env))[0] == "plugin_error"


@pytest.mark.parametrize(
    "path", ["findings/0/details/actual/value", "findings/0/details/expected/value/message"]
)
@pytest.mark.parametrize("value", [{"a": 1}, [1], "text"])
def test_a_recorded_value_of_another_type_is_drift(bundle, replay, path, value):
    edit(bundle, f"recorded_report/{path}", value)
    assert error_of(replay(bundle))[0] == "replay_drift"


def test_a_message_deep_inside_the_users_own_value_can_drift(cli, tmp_path, replay):
    write(tmp_path, {"a.json": [{"reply": {"message": "old"}}], "b.json": []})
    cli("compare", "a.json", "b.json", "--repro", "nested.json")
    recorded = json.loads((tmp_path / "nested.json").read_text())
    recorded["expected_text"] = recorded["expected_text"].replace("old", "new")
    assert error_of(replay(recorded))[0] == "replay_drift"


@pytest.mark.parametrize("name", ["p.ndjson", "moved/p.jsonl"])
def test_a_file_that_has_left_the_glob_of_its_entry_brings_no_secret(cli, tmp_path, name):
    entry = {"match": "./p.jsonl", "ignore": ["token"]}
    files = {"e/p.jsonl": {"token": "sk-1"}, f"a/{name}": {"token": "sk-2"}}
    write(tmp_path, files | {"rules.json": {"schema_version": 1, "files": [entry]}})
    assert cli("compare", "e", "a", "rules.json", "--repro", "failure.json").code == 1
    assert "sk-" not in (tmp_path / "failure.json").read_text()
    assert cli("replay", "failure.json").code == 1
