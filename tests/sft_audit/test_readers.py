"""Every format gives the same report, and no damaged input gives one."""

import bz2
import gzip
import json
import lzma
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from json_regress_sft import Failure, audit, compare
from json_regress_sft.auditing import engine
from json_regress_sft.data import json_lines, json_rows
from tests.sft_audit.helpers import X, document, found, lines, sample, save, table

ROWS = [sample(f"é{number}", labels=[X, 8 if number == 5 else X, 9, 2]) for number in range(8)]
BARE = {"input_ids": [7, 8], "labels": [X, 8]}
NO_EVIDENCE = {"roles": "all", "unpacked": True}
PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


def verdict(source, **options):
    report = audit(source, **options).to_dict()
    del report["layout"]["formats"]
    return report


@pytest.fixture(params=["simdjson", "objects"])
def either_parser(request, monkeypatch):
    if request.param == "objects":
        monkeypatch.setattr(json_rows, "simdjson", None)


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".parquet", ".arrow", ".feather"])
def test_formats_agree(suffix, tmp_path, either_parser):
    path = save(tmp_path / f"data{suffix}", document(*ROWS) if suffix == ".json" else ROWS)
    assert verdict(path) == verdict(ROWS) == verdict(iter(ROWS)) == verdict(table(ROWS))
    assert found(verdict(path)) == [("ROLE_POLICY_VIOLATION", 1)]


@pytest.mark.parametrize("packing", PACKERS)
def test_compressed_lines(packing, tmp_path):
    path = tmp_path / f"data.jsonl.{packing}"
    packed = PACKERS[packing](lines(ROWS[:4]).encode()) + PACKERS[packing](lines(ROWS[4:]).encode())
    path.write_bytes(packed)
    assert verdict(path) == verdict(ROWS)
    for size in (0, 7, len(packed) - 3):
        path.write_bytes(packed[:size])
        with pytest.raises(Failure, match=r"data\.jsonl.*cut"):
            audit(path)


@pytest.mark.parametrize("packing", PACKERS)
def test_a_damaged_later_stream_does_not_end_the_file(packing, tmp_path):
    path = tmp_path / f"data.jsonl.{packing}"
    first, second = (PACKERS[packing](lines(rows).encode()) for rows in (ROWS[:4], ROWS[4:]))
    for rest in (b"?" + second[1:], lines(ROWS[4:]).encode()):
        path.write_bytes(first + rest)
        with pytest.raises(Failure, match="cut or damaged"):
            audit(path)


def test_padded_xz_streams_and_skippable_zstd_frames(tmp_path, monkeypatch):
    monkeypatch.setattr("json_regress.inputs.text._BLOCK_BYTES", 100)
    texts = [lines(rows).encode() for rows in (ROWS[:4], [], ROWS[4:])]
    (tmp_path / "data.jsonl.xz").write_bytes(b"".join(lzma.compress(text) + bytes(8) for text in texts))
    (tmp_path / "data.jsonl.zst").write_bytes(b"P*M\x18\4\0\0\0size" + PACKERS["zst"](b"".join(texts)))
    assert verdict(tmp_path / "data.jsonl.xz") == verdict(tmp_path / "data.jsonl.zst") == verdict(ROWS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_text_as_other_programs_save_it(encoding, ending, tmp_path, split):
    split(1000, 100)
    text = ending.join(json.dumps(row, ensure_ascii=False) for row in ROWS)
    (tmp_path / "data.jsonl").write_bytes(text.encode(encoding))
    (tmp_path / "data.json").write_bytes(
        json.dumps(document(*ROWS), indent=1).replace("\n", ending).encode(encoding)
    )
    assert verdict(tmp_path / "data.jsonl") == verdict(tmp_path / "data.json") == verdict(ROWS)


@pytest.mark.parametrize("piece_bytes", [1, 7, 43, 44, 45, 1000])
def test_blank_lines_are_counted_wherever_the_file_is_cut(piece_bytes, tmp_path, split):
    split(1000, piece_bytes)
    path = tmp_path / "data.jsonl"
    path.write_text("\n" + lines([BARE]) + " \r\n\n" + lines([BARE, BARE]) + "\n")
    assert [row["id"] for row in audit(path)["samples"]] == ["row-2", "row-5", "row-6"]
    path.write_text(path.read_text() + '{"input_ids": [7, 8')
    with pytest.raises(Failure, match=r"data\.jsonl: line 8\b"):
        audit(path)


@pytest.mark.parametrize(
    "kind", [pa.list_(pa.uint16()), pa.large_list(pa.int64()), pa.list_(pa.int32(), 2), pa.list_(pa.uint64())]
)
def test_arrow_list_types(kind):
    ids = pa.array([[1, 1], [7, 8], [7, 9]], kind)
    rows = pa.table({"input_ids": ids, "labels": [[1, 1], [X, 8], [X, 8]], "id": [1, 2, None]})
    report = audit(rows.slice(1), **NO_EVIDENCE)
    assert [(f["sample_id"], f["code"]) for f in report["findings"]] == [("row-2", "LABEL_TOKEN_MISMATCH")]
    assert report["samples"][0]["id"] == "2"


@pytest.mark.parametrize("dtype", ["int8", ">i4", "int64", "uint16"])
def test_an_array_is_read_as_its_list(dtype):
    ids, labels = np.arange(12, dtype=dtype)[::2], np.array([0, 2, 5, 6, 8, 11], dtype)
    as_lists = audit([{"input_ids": ids.tolist(), "labels": labels.tolist()}])
    assert audit([{"input_ids": ids, "labels": labels}]).to_json() == as_lists.to_json()
    for bad in (np.ma.masked_equal(labels, 5), labels.reshape(2, 3)):
        with pytest.raises(Failure, match="not an integer"):
            audit([{"input_ids": ids, "labels": bad}])


def test_arrays_in_rows_and_other_columns(tmp_path, either_parser):
    assert audit([{"input_ids": np.array([7, 8]), "labels": [np.int32(X), 8]}], **NO_EVIDENCE)
    others = {
        "tokens": ["a"],
        "offsets": [[0, 1], [1, 2]],
        "text": "[[1]], [2]",
        "huge": 10**30,
        "spans": None,
    }
    assert audit(save(tmp_path / "data.jsonl", [others | BARE]), **NO_EVIDENCE)


@pytest.mark.parametrize("column", ["input_ids", "labels", "attention_mask"])
@pytest.mark.parametrize(
    "value", ["null", "1.0", "1e0", "true", '"1"', "[1]", "[]", "{}", str(2**63), str(-(2**63) - 1)]
)
def test_only_integers_are_values(column, value, tmp_path):
    row = json.dumps(sample() | {column: [1, 1, "?", 1]}).replace('"?"', value)
    (tmp_path / "data.jsonl").write_text(lines(ROWS[:2]) + row)
    (tmp_path / "data.json").write_text(json.dumps(document(*ROWS[:2], "?")).replace('"?"', row))
    for source, place in (
        (tmp_path / "data.jsonl", r"data\.jsonl: line"),
        (tmp_path / "data.json", r"data\.json: sample"),
        ([*ROWS[:2], json.loads(row)], "row"),
    ):
        with pytest.raises(Failure, match=rf"{place} 3: {column}\[2\]"):
            audit(source)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"input_ids": [[7],[8]], "labels": [-100, 8]}', r"input_ids\[0\]"),
        ('{"input_ids": [7,\t [8]], "labels": [-100, 8]}', r"input_ids\[1\]"),
        ('{"input_ids": [7, 8], "labels": [-100, 8], "labels": [1, 1]}', "repeated"),
        ('{"input_ids": [7, 8], "text": "a"}', "no labels or .* found: input_ids, text"),
        ('{"input_ids": [7, 8], "labels": null}', "no labels"),
        ('{"messages": []}', "tokenize the data first"),
        ('{"input_ids": 7, "labels": 7}', "must be a list"),
        ('{"input_ids": [7], "labels": [7], "id": 1.5}', "id must be text"),
        ('{"input_ids": [7], "labels": [7], "spans": [{"start": 0, "end": true, "role": "user"}]}', "spans"),
        ('{"input_ids": [7], "labels": [7], "original_supervised_tokens": 1.0}', "original_supervised"),
        ("[7, 8]", "must be an object"),
        (json.dumps(BARE) * 2, "text follows"),
    ],
)
def test_a_bad_line_fails_the_import(line, message, tmp_path, either_parser):
    (tmp_path / "data.jsonl").write_text(lines([BARE]) + line + "\n" + lines([BARE]))
    with pytest.raises(Failure, match=rf"data\.jsonl: line 2\b.*{message}"):
        audit(tmp_path / "data.jsonl")


@pytest.mark.parametrize("suffix", [".parquet", ".arrow"])
@pytest.mark.parametrize(
    ("column", "values", "message"),
    [
        ("input_ids", [[7, 8]] * 4 + [[7, None]], r"row 5: input_ids\[1\] is null"),
        ("input_ids", [[7, 8]] * 4 + [None], "row 5: input_ids is null"),
        ("labels", [[X, 8]] * 4 + [None], "row 5: labels is null"),
        ("input_ids", [[7.0, 8.0]] * 5, r"row 1: input_ids\[0\] has the type double"),
        ("labels", [[True, True]] * 5, r"row 1: labels\[0\] has the type bool"),
        ("input_ids", [[[7], [8]]] * 5, r"row 1: input_ids\[0\] has the type list"),
        ("input_ids", ["7 8"] * 5, "row 1: input_ids must be a list"),
        ("input_ids", [np.array([7, 2**63], np.uint64)] * 5, r"row 1: input_ids\[1\] does not fit"),
        ("spans", [[]] * 4 + [[{"start": 0, "end": 2, "role": None}]], r"row 5: spans\[0\].role"),
        ("spans", [[{"start": 0, "end": 2}]] * 5, r"row 1: spans\[0\] must have the fields"),
    ],
)
def test_a_bad_value_in_a_table(suffix, column, values, message, tmp_path, split):
    split(1000, 1)
    path = save(tmp_path / f"data{suffix}", [BARE | {column: value} for value in values])
    with pytest.raises(Failure, match=rf"data\{suffix}: {message}"):
        audit(path)


@pytest.mark.parametrize("suffix", [".parquet", ".arrow", ".feather"])
def test_a_cut_table_is_never_a_shorter_one(suffix, tmp_path):
    path = save(tmp_path / f"data{suffix}", [BARE] * 4, 2)
    whole = path.read_bytes()
    for size in range(0, len(whole), 8):
        path.write_bytes(whole[:size])
        with pytest.raises(Failure, match=rf"data\{suffix}: .*cut or damaged"):
            audit(path, **NO_EVIDENCE)


def test_two_arrow_streams_in_one_file_are_refused(tmp_path):
    path = save(tmp_path / "data.arrow", [BARE])
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(Failure, match="after row 1"):
        audit(path)


def test_a_damaged_parquet_footer_is_refused_or_harmless(tmp_path):
    path = tmp_path / "data.parquet"
    rows = table([BARE, BARE | {"labels": [X, 9]}])
    pyarrow.parquet.write_table(rows, path, row_group_size=1, store_schema=False)
    whole = path.read_bytes()
    outcomes = set()
    for at in range(len(whole) - 8 - int.from_bytes(whole[-8:-4], "little"), len(whole) - 8):
        # In a list's header this changes its length, as of the level histograms that pyarrow aborts on.
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x20]) + whole[at + 1 :])
        try:
            outcomes.add(audit(path, **NO_EVIDENCE).status)
        except Failure as failure:
            assert "data.parquet" in failure.message
            outcomes.add(failure.code)
    assert outcomes == {"fail", "invalid_input"}


def test_parquet_checksums_are_verified(tmp_path):
    path = tmp_path / "data.parquet"
    rows = table([{"input_ids": [0x11223344, 8], "labels": [X, 8]}])
    pyarrow.parquet.write_table(rows, path, compression="none", write_page_checksum=True)
    path.write_bytes(path.read_bytes().replace(b"\x44\x33\x22\x11", b"\x45\x33\x22\x11", 1))
    with pytest.raises(Failure, match="damaged"):
        audit(path)


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".arrow"])
def test_a_file_that_shrinks_meanwhile(suffix, tmp_path, monkeypatch):
    path = save(tmp_path / f"data{suffix}", [BARE] * 4)
    summarise = engine.summarise

    def shrink_first(plan, piece):
        save(path, [BARE])
        return summarise(plan, piece)

    monkeypatch.setattr(engine, "summarise", shrink_first)
    with pytest.raises(Failure, match="changed while it was being read"):
        audit(path, **NO_EVIDENCE)


def names(source):
    return [row["id"] for row in audit(source)["samples"]]


def test_shards_name_their_rows(tmp_path):
    for name in ("a/10.jsonl", "a/9.parquet", "b/10.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        save(tmp_path / name, [BARE])
    (tmp_path / "a" / "README.md").write_text("About")
    assert names(tmp_path / "a") == ["9.parquet:row-1", "10.jsonl:row-1"]
    assert names(tmp_path) == ["a/9.parquet:row-1", "a/10.jsonl:row-1", "b/10.jsonl:row-1"]
    assert found(audit([tmp_path / "b", tmp_path / "b"], **NO_EVIDENCE)) == ["INVALID_SAMPLE_ID"]
    clash = save(tmp_path / "c.jsonl", [BARE | {"id": "10.jsonl:row-1"}])
    assert found(audit([clash, tmp_path / "b"], **NO_EVIDENCE)) == ["INVALID_SAMPLE_ID"]
    save(tmp_path / "b" / "readme_questions.jsonl", [BARE])
    assert len(names(tmp_path / "b")) == 2
    (tmp_path / "a" / "more.csv").write_text("")
    with pytest.raises(Failure, match=r"more\.csv.*not look like a shard"):
        audit(tmp_path / "a")


@pytest.mark.parametrize("name", ["license_qa.json", "readme_questions.csv"])
def test_data_is_not_taken_for_a_note_by_its_name(name, tmp_path):
    save(tmp_path / "data.jsonl", [BARE])
    for note in ("_SUCCESS", "LICENSE", "readme.txt"):
        (tmp_path / note).touch()
    assert names(tmp_path) == ["row-1"]
    (tmp_path / name).touch()
    with pytest.raises(Failure, match="not look like a shard"):
        audit(tmp_path)


def test_a_folder_is_read_as_pyarrow_reads_it(tmp_path):
    for name in (
        "part-0.parquet",
        "_temporary/0/part-0.parquet",
        ".cache/a.parquet",
        "_b.parquet",
        ".c.parquet",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        save(tmp_path / name, [BARE])
    assert pyarrow.parquet.read_table(tmp_path).num_rows == 1
    assert names(tmp_path) == names(tmp_path / "_temporary") == names(tmp_path / "_b.parquet") == ["row-1"]


def test_saved_splits_are_those_that_the_index_names(tmp_path):
    for split, count in (("train", 1), ("stale", 2)):
        (tmp_path / split).mkdir()
        save(tmp_path / split / "data.arrow", [BARE] * count)
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train"]}')
    assert names(tmp_path) == ["row-1"]
    for splits, message in ((["train", "test"], r"splits \(test, train\)"), (["test"], "No such file")):
        (tmp_path / "dataset_dict.json").write_text(json.dumps({"splits": splits}))
        with pytest.raises(Failure, match=message):
            audit(tmp_path)


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".arrow"])
def test_a_boolean_attention_mask_is_ones_and_zeros(suffix, tmp_path):
    booleans, integers = ([BARE | {"attention_mask": mask}] for mask in ([True, False], [1, 0]))
    assert verdict(save(tmp_path / f"data{suffix}", booleans)) == verdict(booleans) == verdict(integers)
    assert audit(booleans, **NO_EVIDENCE).status == "fail"


@pytest.mark.parametrize("suffix", [".jsonl.gz", ".json", ".parquet"])
def test_an_oversized_row_is_reported_without_being_built(suffix, tmp_path):
    tokens = (16 << 20) + 1
    path = tmp_path / f"data{suffix}"
    huge = '{"id": "row-2", "labels": [1], "input_ids": [' + "0," * (tokens - 1) + "0]}"
    if suffix == ".jsonl.gz":
        path.write_bytes(gzip.compress(f"{lines(ROWS[:1])}{huge}\n{lines(ROWS[1:2])}".encode(), 1))
    elif suffix == ".json":
        path.write_text(json.dumps(document(ROWS[0], "?", ROWS[1])).replace('"?"', huge))
    else:
        ids = pa.ListArray.from_arrays([0, 4, tokens + 4, tokens + 8], np.ones(tokens + 8, np.int8))
        rows = pa.table({"input_ids": ids, "labels": [[X, 1, 1, 1], [1], [X, 1, 1, 1]]})
        pyarrow.parquet.write_table(rows, path, row_group_size=1)
    tracemalloc.start()
    try:
        report = audit(path, jobs=1, **({} if suffix == ".json" else NO_EVIDENCE))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [(f["code"], f["sample_id"]) for f in report["findings"]] == [("RESOURCE_LIMIT", "row-2")]
    assert (report.status, report["sample_count"]) == ("fail", 3)
    assert peak < 8 * tokens


def test_a_row_with_too_many_spans_is_not_built_either(tmp_path):
    span = '{"start": 0, "end": 1, "role": "user"}'
    row = json.dumps(BARE | {"spans": ["?"]}).replace('"?"', ",".join([span] * ((1 << 20) + 1)))
    (tmp_path / "data.jsonl").write_text(row)
    assert found(audit(tmp_path / "data.jsonl", jobs=1)) == ["RESOURCE_LIMIT"]


def test_a_folder_that_lacks_a_numbered_shard_is_refused(tmp_path):
    shards = [save(tmp_path / f"train-0000{n}-of-00003.parquet", [BARE]) for n in (0, 2)]
    save(tmp_path / "test-00000-of-00001.parquet", [BARE])
    with pytest.raises(Failure, match=r"2 of the 3 shards train-\*-of-00003"):
        audit(tmp_path)
    assert len(names(shards)) == 2
    save(tmp_path / "train-00001-of-00003.parquet", [BARE])
    assert len(names(tmp_path)) == 4


def test_a_format_that_is_not_read_is_named_as_that(tmp_path):
    (tmp_path / "data.jsonl.zip").write_bytes(b"PK\3\4\xff")
    with pytest.raises(Failure, match="reads JSON, JSON Lines, Parquet and Arrow"):
        audit(tmp_path / "data.jsonl.zip")


def test_an_evaluation_set_with_no_boundaries_is_missing_evidence():
    packed = [{"input_ids": [7, 8, 9, 2] * 2}]
    report = audit([sample()], overlap=packed)
    assert (report.status, found(report)) == ("review", ["SOURCE_PROVENANCE_MISSING"])
    assert "evaluation set" in report["findings"][0]["message"]
    assert audit([sample()], overlap=packed, unpacked=True).status == "pass"
    cut = [packed[0] | {"seq_lengths": [4, 4]}]
    assert found(audit([sample()], overlap=cut)) == ["EVAL_OVERLAP"]
    assert compare([sample()], [sample()], overlap=iter(cut))["after_status"] == "review"
    with pytest.raises(Failure, match="the evaluation set: row 1"):
        audit([sample()], overlap=[{"input_ids": "text"}])


def test_a_saved_dataset_is_the_shards_that_it_names(tmp_path):
    for name in ("one.arrow", "two.arrow", "cache.arrow"):
        save(tmp_path / name, [BARE])

    def state(*shards):
        (tmp_path / "state.json").write_text(
            json.dumps({"_data_files": [{"filename": name} for name in shards]})
        )
        return tmp_path

    assert names(state("two.arrow", "one.arrow")) == ["two.arrow:row-1", "one.arrow:row-1"]
    with pytest.raises(Failure, match=r"three\.arrow"):
        audit(state("one.arrow", "three.arrow"))
    with pytest.raises(Failure, match="leads out"):
        audit(state("../one.arrow"))


def test_what_is_not_one_dataset(tmp_path):
    whole = save(tmp_path / "whole.json", document(sample()))
    (tmp_path / "rows.json").write_text(lines(ROWS))
    (tmp_path / "splits" / "train").mkdir(parents=True)
    (tmp_path / "splits" / "dataset_dict.json").write_text("{}")
    save(tmp_path / "splits" / "train" / "data.arrow", [BARE])
    assert names(tmp_path / "splits") == ["row-1"]
    (tmp_path / "splits" / "test").mkdir()
    for source, message in (
        ([whole, whole], "several shards"),
        (tmp_path / "rows.json", r"\.jsonl"),
        (save(tmp_path / "list.json", ROWS), "a document has"),
        (save(tmp_path / "bare.json", document(BARE | {"id": "a"})), "sample 1: there is no attention_mask"),
        (tmp_path / "splits", r"splits \(test, train\)"),
        (3, "not a document"),
    ):
        with pytest.raises(Failure, match=message):
            audit(source)


def test_an_empty_file_fails(tmp_path):
    (tmp_path / "data.jsonl").write_text("")
    assert found(audit(tmp_path / "data.jsonl")) == ["EMPTY_DATASET"]


def test_a_line_past_the_limit(tmp_path, monkeypatch, split):
    split(1)
    monkeypatch.setattr(json_lines, "MAX_LINE_BYTES", len(json.dumps(BARE)))
    assert audit(save(tmp_path / "data.jsonl", [BARE] * 2), **NO_EVIDENCE)
    with pytest.raises(Failure, match="line 2 is longer"):
        audit(save(tmp_path / "data.jsonl", [BARE, BARE | {"labels": [X, 80]}]))


INSERTED = [
    *'[]{},:" -.e019\\\t',
    "",
    "null",
    "true",
    "[1]",
    "[]",
    "1.0",
    '"labels": [],',
    "\ufeff",
    "9" * 19,
    "\0",
]


@st.composite
def damaged_lines(draw):
    row = draw(st.sampled_from([sample(), BARE | {"seq_lengths": [1, 1], "m": [{"t": "[a]"}]}]))
    text = json.dumps(row, separators=draw(st.sampled_from([(",", ":"), (", ", ": ")])))
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(text) - 1))
        text = text[:at] + draw(st.sampled_from(INSERTED)) + text[at + draw(st.integers(0, 2)) :]
    return text


def unique(pairs):
    if len(dict(pairs)) < len(pairs):
        raise ValueError("repeated key")
    return dict(pairs)


@settings(max_examples=400)
@given(line=damaged_lines())
def test_damaged_lines_read_as_the_standard_library_reads_them(tmp_path, line):
    path = tmp_path / "data.jsonl"
    path.write_bytes(f"{json.dumps(BARE)}\n{line}\n".encode())
    try:
        wanted = verdict([BARE, json.loads(line.removeprefix("\ufeff"), object_pairs_hook=unique)])
    except (ValueError, Failure):
        with pytest.raises(Failure, match="line 2"):
            audit(path)
    else:
        assert verdict(path) == wanted


def test_the_list_of_samples_is_bounded_across_shards(tmp_path):
    listed = names([save(tmp_path / name, [BARE] * 150) for name in ("a.jsonl", "b.jsonl")])
    assert (len(listed), listed[-1]) == (200, "b.jsonl:row-50")
