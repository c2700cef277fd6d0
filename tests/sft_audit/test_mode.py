"""The `sft` comparison mode, through core's compare, replay and fixture."""

import json
from collections import namedtuple
from datetime import date, datetime, timedelta
from pathlib import PurePosixPath
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import json_regress
from json_regress_sft.data import json_rows
from json_regress_sft.data.records import CONVERTERS
from tests.sft_audit.helpers import X, document, sample, save, segments, spans
from tests.test_secrets import SECRET, assert_kept_secret
from tests.values.conftest import Baselines

BASE = [sample("a"), sample("b")]


def outcome(actual, expected=BASE, **rules):
    report = json_regress.compare(expected, actual, mode="sft", **rules).to_dict()
    return report["status"], [(f["code"], f["location"].get("sample_id")) for f in report["findings"]]


@pytest.mark.parametrize(
    ("actual", "findings"),
    [
        (BASE[::-1], []),
        ([sample("a", weight=2), BASE[1]], [("sample_changed", "a")]),
        ([sample("a", weight=None), BASE[1]], []),
        (BASE[:1], [("missing", "b")]),
        ([*BASE, sample("c")], [("unexpected", "c")]),
        ([sample("a", input_ids=[7, 1, 9, 2]), BASE[1]], [("sample_changed", "a")]),
        ([sample("a", labels=[X, X, X, 2]), BASE[1]], [("sample_changed", "a")]),
        (
            [sample("a", attention_mask=[1, 1, 1, 0]), BASE[1]],
            [("sample_changed", "a"), ("new_finding", "a")],
        ),
        (
            [BASE[0], sample("b", spans=spans((0, 3, "user"), (3, 4, "assistant")))],
            [("sample_changed", "b"), ("new_finding", "b")],
        ),
    ],
)
def test_findings(actual, findings):
    assert outcome(actual) == ("mismatch" if findings else "match", findings)


COLUMNS = {
    "attention_mask": ([1, 1, 1, 1], [1, 1, 0, 0]),
    "assistant_masks": ([0, 1, 0, 0], [0, 1, 1, 0]),
    "completion_mask": ([0, 1, 0, 0], [0, 1, 1, 0]),
    "loss_mask": ([0, 1, 0, 0], [0, 1, 1, 0]),
    "position_ids": ([0, 1, 2, 3], [1, 2, 3, 4]),
    "input_pos": ([0, 1, 2, 3], [1, 2, 3, 4]),
    "seq_idx": ([0, 0, 0, 0], [1, 1, 1, 1]),
    "cu_seq_lens_q": ([0, 4], [0, 2, 4]),
    "seq_lengths": ([4], [2, 2]),
    "seq_lens": ([4], []),
    "spans": (spans((0, 4, "assistant")), spans((0, 2, "assistant"), (2, 4, "user"))),
    "segments": (segments((0, 4, "one")), segments((0, 4, "two"))),
    "original_supervised_tokens": (2, 3),
}


def test_the_columns_here_are_all_that_the_audit_reads():
    assert {*COLUMNS, "id", "input_ids", "labels"} == CONVERTERS.keys()


@pytest.mark.parametrize("column", COLUMNS)
def test_every_column_that_the_audit_reads_is_compared(column, tmp_path, split):
    plain = {"input_ids": [7, 8, 9, 2], "labels": [X, 8, X, X]}
    expected, other = ([plain, plain | {column: value}] for value in COLUMNS[column])
    split(1)
    assert (
        outcome(save(tmp_path / "same.parquet", expected), save(tmp_path / "same.jsonl", expected))[0]
        == "match"
    )
    for actual in (other, [plain, plain]):
        report = json_regress.compare(expected, actual, mode="sft")
        first = report["findings"][0]
        assert (first["code"], first["location"]) == ("sample_changed", {"sample_id": "row-2"})
        assert first["details"]["other_columns"] == [column]
        assert f"they differ in {column}" in report.summary()


PLAIN = {"input_ids": [7, 8, 9, 2], "labels": [X, 8, X, X]}
OTHER_COLUMNS = {
    "weight": (1, 0.5),
    "tokens": (["a", "b"], ["a", "c"]),
    "token_type_ids": ([0, 0, 1, 1], [0, 1, 1, 1]),
    "pixel_values": ([[0.25, 1], [2, 3]], [[0.25], [1, 2, 3]]),
    "meta": ({"source": "a", "score": None}, {"source": "a", "score": 0.5}),
    "others": ("", "\u00e9"),
}


@pytest.mark.parametrize("column", OTHER_COLUMNS)
@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".arrow"])
def test_a_column_that_no_check_reads_is_compared(column, suffix, tmp_path):
    one, other = (PLAIN | {column: value} for value in OTHER_COLUMNS[column])
    expected = save(tmp_path / f"expected{suffix}", [one, other, PLAIN])
    assert outcome(save(tmp_path / "same.jsonl", [one, other, PLAIN]), expected) == ("match", [])
    for number, actual in enumerate(([one, one, PLAIN], [one, PLAIN, PLAIN], [one, other, one])):
        path = save(tmp_path / f"{number}{suffix}", actual)
        [finding] = json_regress.compare_files(expected, path, mode="sft")["findings"]
        assert (finding["code"], finding["details"]["other_columns"]) == ("sample_changed", [column])


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (float("nan"), None),
        (float("nan"), float("inf")),
        (np.array([np.nan, 1]), np.array([np.nan, 2])),
        (b"\x89PNG1", b"\x89PNG2"),
        (datetime(2026, 1, 2), datetime(2026, 1, 2, microsecond=1)),
        (True, 1),
        (2**53 + 1, float(2**53)),
    ],
)
def test_values_that_json_lacks(one, other):
    rows = [PLAIN | {"extra": one}]
    assert outcome(pa.Table.from_pylist(rows), rows) == ("match", [])
    assert outcome([PLAIN | {"extra": other}], rows) == ("mismatch", [("sample_changed", "row-1")])


@pytest.mark.parametrize("value", [object(), 1j, "\ud800"])
def test_a_value_that_cannot_be_compared_is_an_error(value):
    report = json_regress.compare([PLAIN, PLAIN | {"image": value}], [PLAIN], mode="sft")
    assert report.status == "error" and "row 2: one of the columns 'image'" in report.summary()


@pytest.mark.parametrize("suffix", [".json", ".jsonl", ".parquet"])
def test_a_further_field_of_a_span_is_compared(suffix, tmp_path):
    def saved(weight):
        rows = [sample(spans=[{"start": 0, "end": 4, "role": "assistant", "weight": weight}])]
        return save(tmp_path / f"{weight}{suffix}", document(*rows) if suffix == ".json" else rows)

    [finding] = json_regress.compare_files(saved(1), saved(2), mode="sft")["findings"]
    assert finding["details"]["other_columns"] == ["spans[*].weight"]


VALUES = st.recursive(
    st.integers(-2, 2**64) | st.sampled_from([0.5, 1e-9, "", "1", "[["]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


@settings(max_examples=30)
@given(VALUES, VALUES, st.booleans())
def test_other_columns_match_if_they_are_equal(tmp_path, one, other, has_simdjson):
    paths = [save(tmp_path / f"{n}.jsonl", [PLAIN | {"x": value}]) for n, value in enumerate((one, other))]
    with pytest.MonkeyPatch.context() as patch:
        if not has_simdjson:
            patch.setattr(json_rows, "simdjson", None)
        assert bool(json_regress.compare_files(*paths, mode="sft")) == (one == other)
        assert json_regress.compare(paths[0], [PLAIN | {"x": one}], mode="sft")


def test_ids_that_differ_only_beyond_32_bits():
    small, large = ({"input_ids": [7, id], "labels": [X, X]} for id in (8, 8 + (1 << 32)))
    assert outcome([small, large], [small, small]) == ("mismatch", [("sample_changed", "row-2")])


def test_a_label_that_the_collator_will_mask_is_compared():
    row = {"input_ids": [7, 8, 9, 2], "labels": [X, 8, 9, 2], "seq_lengths": [2, 2]}
    assert outcome([row | {"labels": [X, 8, X, 2]}], [row]) == ("mismatch", [("sample_changed", "row-1")])


def test_samples_that_cannot_be_audited_are_still_compared():
    def uneven(ids, labels):
        return [{"input_ids": ids, "labels": labels}]

    for other in (uneven([1, 3], [3]), uneven([1, 2], [4]), uneven([1], [2, 3])):
        assert outcome(other, uneven([1, 2], [3])) == ("mismatch", [("sample_changed", "row-1")])
    shifted = outcome(uneven([1, 2], [2, 4]), uneven([1, 2], [2, 3]), contract="causal-lm-shifted-v1")
    assert shifted[0] == "mismatch"


def test_bounds_and_accepted_codes():
    actual = [sample("a", spans=[]), sample("c", spans=[])]
    report = json_regress.compare(BASE, actual, mode="sft", max_findings=1).to_dict()
    assert (report["findings_total"], len(report["findings"])) == (5, 1)
    assert outcome([actual[0], BASE[1]], accept=["ROLE_PROVENANCE_MISSING"]) == (
        "mismatch",
        [("sample_changed", "a")],
    )


@pytest.mark.parametrize(
    ("expected", "rules", "code"),
    [
        ([], {}, "invalid_input"),
        ([sample(), sample()], {}, "invalid_input"),
        ("data.jsonl", {}, "invalid_input"),
        (BASE, {"roles": ["bot"]}, "invalid_rules"),
        (BASE, {"roles": ["all", "user"]}, "invalid_rules"),
        (BASE, {"roles": []}, "invalid_rules"),
        (BASE, {"contract": "other"}, "invalid_rules"),
        (BASE, {"unpacked": "no"}, "invalid_rules"),
        (BASE, {"vocab_size": 0}, "invalid_rules"),
        (BASE, {"tokenizer": "gpt2"}, "invalid_rules"),
        (BASE, {"accept": ["EMPTY_SAMPLE"]}, "invalid_rules"),
    ],
)
def test_errors(expected, rules, code):
    status, findings = outcome(expected, expected, **rules)
    assert (status, findings[0][0]) == ("error", code)


def test_a_saved_dataset_replays_without_its_files(cli, tmp_path):
    for name, rows in (("old", BASE), ("new", [sample("a", labels=[X, 8, 9, 2])])):
        (tmp_path / name).mkdir()
        save(tmp_path / name / f"{name}.arrow", rows)
        (tmp_path / name / "state.json").write_text(
            json.dumps({"_data_files": [{"filename": f"{name}.arrow"}]})
        )
    run = cli("compare", "old", "new", "--rule", "mode=sft", "--repro", "failure.json", "--html", "page.html")
    assert run.out.startswith("MISMATCH  sft  1 sample changed, 1 sample missing, 1 new finding")
    assert "New findings" in (tmp_path / "page.html").read_text("utf-8")
    for shard in tmp_path.glob("*/*.arrow"):
        shard.unlink()
    replayed = cli("replay", "failure.json")
    assert (replayed.code, replayed.out.splitlines()[:4]) == (1, run.out.splitlines()[:4])


def test_a_change_in_another_column_replays(cli, tmp_path):
    for name, weight in (("old", 1.0), ("new", 0.5)):
        save(tmp_path / f"{name}.parquet", [sample(weight=weight)])
    same = cli("compare", "old.parquet", "old.parquet", "--rule", "mode=sft")
    assert same.out.startswith("MATCH  sft  1 sample, the same in every column")
    outputs = ("--repro", "failure.json", "--html", "page.html")
    run = cli("compare", "old.parquet", "new.parquet", "--rule", "mode=sft", *outputs)
    replayed = cli("replay", "failure.json")
    assert (run.code, replayed.code) == (1, 1) and "they differ in weight" in replayed.out


@pytest.mark.parametrize("kind", [pa.time64("ns"), pa.timestamp("ns"), pa.duration("ns")])
def test_another_nanosecond_is_never_a_match(kind):
    expected, actual = (
        pa.Table.from_pylist([PLAIN]).append_column("at", pa.array([n], kind)) for n in (1, 2)
    )
    assert outcome(actual, expected)[0] in ("mismatch", "error")


def test_directories_of_datasets(tmp_path):
    for name, rows in (("old", BASE), ("new", BASE[::-1])):
        (tmp_path / name).mkdir()
        save(tmp_path / name / "rows.parquet", rows)
        save(tmp_path / name / "whole.json", document(*rows))
        save(tmp_path / name / "about.json", {"rows": 2})
    assert json_regress.compare_files(tmp_path / "old", tmp_path / "new", mode="sft").status == "match"


@pytest.mark.parametrize("is_document", [False, True])
def test_the_fixture_keeps_a_dataset(is_document, tmp_path):
    def check(rows, update=False):
        whole = {"contract": "causal-lm-unshifted-v1", "allowed_roles": ["assistant"], "samples": rows}
        return Baselines(tmp_path).check(whole if is_document else rows, update=update, mode="sft")

    rows = [sample(original_supervised_tokens=2, weight=0.5, image=b"PNG")]
    assert check(rows, update=True)
    assert check(rows)
    assert "they differ in weight\n" in check([rows[0] | {"weight": 1}]).summary()
    assert "new SUPERVISION_REDUCED in a" in check([sample(original_supervised_tokens=3)]).summary()


def test_a_sample_that_could_not_be_audited_still_has_its_labels_compared():
    assert outcome([sample("a", labels=[X, 9])], [sample("a", labels=[X, 8])]) == (
        "mismatch",
        [("sample_changed", "a")],
    )


def test_one_empty_side_is_a_mismatch():
    assert ("missing", "a") in outcome([], BASE)[1] and ("unexpected", "a") in outcome(BASE, [])[1]


def test_a_saved_dataset_in_a_directory_is_one_input_however_it_is_sharded(tmp_path):
    for side, shards in (("e", {"a.arrow": BASE}), ("a", {"b.arrow": BASE[:1], "c.arrow": BASE[1:]})):
        (folder := tmp_path / side / "train").mkdir(parents=True)
        for name, rows in shards.items():
            save(folder / name, rows)
        save(folder / "state.json", {"_data_files": [{"filename": name} for name in shards]})
        (tmp_path / side / "doc.json").write_text(
            json.dumps(document(*BASE)), {"e": "utf-8", "a": "utf-16"}[side]
        )
    assert outcome(tmp_path / "a", tmp_path / "e") == ("match", [])


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (b"a", "base64:YQ=="),
        (date(2026, 1, 2), "2026-01-02"),
        (timedelta(1), "1 day, 0:00:00"),
        (UUID(int=1), str(UUID(int=1))),
        (PurePosixPath("a"), "a"),
        ({1, 2}, [1, 2]),
        ({b"a"}, {"base64:YQ=="}),
        (np.zeros((0, 3)), np.zeros((0, 4))),
        (np.array([b"a"]), np.array(["base64:YQ=="])),
        (np.array(["2026-01-02"], "datetime64[D]"), ["2026-01-02"]),
        (namedtuple("Size", "w h")(3, 4), namedtuple("Size", "h w")(3, 4)),
        tuple(datetime(2026, 1, 2, tzinfo=ZoneInfo(f"Europe/{city}")) for city in ("Paris", "Berlin")),
    ],
)
def test_values_with_one_json_form_differ(one, other, tmp_path):
    baselines = Baselines(tmp_path)
    rows, others = ([PLAIN | {"extra": [value]}] for value in (one, other))
    assert outcome(others, rows) == ("mismatch", [("sample_changed", "row-1")])
    baselines.write(rows, mode="sft")
    assert baselines.check(rows, mode="sft")
    assert baselines.check(others, mode="sft").status == "mismatch"


def with_secret(weight, secret):
    return [
        sample(name, weight=weight, token=secret, meta={"calls": [{"token": secret, "n": 1}]})
        for name in "ab"
    ]


IGNORING = [
    {"ignore": ["token", "meta.calls.token"]},
    {"ignore_paths": ["$..token"]},
    {"ignore_paths": ["/token", "$[*].meta.calls[*].token"]},
]


@pytest.mark.parametrize("ignoring", IGNORING)
@pytest.mark.parametrize("suffix", [".json", ".jsonl", ".parquet", ".arrow"])
def test_what_is_ignored_is_neither_compared_nor_stored(suffix, ignoring, tmp_path):
    def saved(name, *cells):
        rows = with_secret(*cells)
        return save(tmp_path / f"{name}{suffix}", document(*rows) if suffix == ".json" else rows)

    expected, same, other = saved("e", 1, SECRET), saved("s", 1, "new"), saved("a", 2, SECRET)
    assert outcome(same, expected)[0] == "mismatch"
    assert "that is not ignored" in json_regress.compare(expected, same, mode="sft", **ignoring).summary()
    run = assert_kept_secret(
        tmp_path, expected.name, other.name, {"schema_version": 1, "mode": "sft"} | ignoring
    )
    assert "they differ in weight\n" in run.out
    for number, value in enumerate((expected, with_secret(1, SECRET))):
        baselines = Baselines(tmp_path / str(number))
        written = baselines.write(value, mode="sft", **ignoring)
        assert outcome(written, written)[0] == "match" and SECRET.encode() not in written.read_bytes()
        assert baselines.check(value, mode="sft", **ignoring)
    assert outcome(written, with_secret(1, None))[0] == "match"


def test_a_secret_in_a_map_of_a_saved_dataset(tmp_path):
    for name, weight in (("old", 1), ("new", 2)):
        headers = pa.array([[("token", SECRET), ("host", "a")]], pa.map_(pa.string(), pa.string()))
        table = pa.Table.from_pylist([sample(weight=weight)]).append_column("headers", headers)
        (tmp_path / name).mkdir()
        with pa.ipc.new_stream(
            tmp_path / name / "data.arrow", table.schema.with_metadata({"token": SECRET})
        ) as file:
            file.write_table(table)
        save(tmp_path / name / "state.json", {"_data_files": [{"filename": "data.arrow"}], "token": SECRET})
        save(tmp_path / name / "dataset_info.json", {"token": SECRET})
    assert_kept_secret(
        tmp_path, "old", "new", {"schema_version": 1, "mode": "sft", "ignore_paths": ["$..token"]}
    )


@pytest.mark.parametrize(
    "rules",
    [{"ignore_paths": ["$.calls[*][*]"]}, {"ignore_paths": ["$.calls[*][1]"]}, {"ignore": ["calls.token"]}],
)
def test_a_rule_that_takes_the_entries_of_a_map_for_lists_is_refused(rules):
    rows = [sample(calls=[["add", {"token": SECRET}]])]
    report = json_regress.compare(rows, rows, mode="sft", **rules)
    assert report.summary().startswith("ERROR  sft  invalid_rules")
    assert SECRET not in report.to_json()


def test_a_secret_in_either_text_of_a_pair(tmp_path):
    text = json.dumps({"token": SECRET})
    rows = [sample(history=[[text, text]])]
    written = Baselines(tmp_path).write(rows, mode="sft", ignore_paths=["$..token"])
    assert SECRET not in written.read_text()


@pytest.mark.parametrize(("value", "status"), [(0.5, "match"), (0.1, "mismatch")])
def test_a_cast_is_a_change_only_if_it_changes_a_value(value, status):
    expected, actual = ([sample(weights=np.array([value], dtype))] for dtype in ("float64", "float32"))
    assert outcome(actual, expected)[0] == status


def test_ignored_ids_and_values_that_cannot_be_compared(tmp_path):
    actual = [sample("x", image=object(), meta={"image": object()}), sample("y")]
    expected = [sample("a", meta={}), sample("b")]
    assert outcome(actual, expected, ignore=["id", "*image"]) == ("match", [])
    assert outcome(actual[::-1], expected, ignore=["id", "*image"])[0] == "mismatch"
    odd = [PLAIN | {"id": [SECRET]}]
    assert outcome(odd, pa.Table.from_pylist(odd), ignore=["id"]) == ("match", [])
    written = Baselines(tmp_path).write(document(sample(SECRET)), mode="sft", ignore=["id"])
    assert SECRET not in written.read_text()


@pytest.mark.parametrize(
    "rules",
    [
        {"ignore": ["labels"]},
        {"ignore_paths": ["$..role"]},
        {"ignore_paths": ["/0/weight"]},
        {"ignore_paths": ["x"]},
    ],
)
def test_what_cannot_be_ignored(rules):
    rows = [sample(weight=1)]
    assert outcome(rows, rows, **rules) == ("error", [("invalid_rules", None)])


def test_a_documents_further_fields_are_compared(tmp_path):
    old, new = (document(*BASE) | {"source": source, "token": SECRET + source} for source in "ab")
    paths = [save(tmp_path / f"{name}.json", value) for name, value in (("old", old), ("new", new))]
    assert outcome(new, old) == outcome(*paths) == ("mismatch", [("document_changed", "")])
    assert outcome(old, paths[0])[0] == outcome(*paths, ignore=["source", "token"])[0] == "match"
    rules = {"schema_version": 1, "mode": "sft", "ignore": ["token"]}
    assert (
        "the documents differ in source\n" in assert_kept_secret(tmp_path, "old.json", "new.json", rules).out
    )
