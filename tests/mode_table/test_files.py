"""Parquet and Arrow files, partitioned folders, damage, and tables that are larger than memory."""

import datetime
import io
import os
import random
import resource
import subprocess
import sys
from urllib.parse import quote

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from json_regress import compare, compare_files
from tests.conftest import COMMAND

TABLE = pa.table(
    {
        "id": range(60),
        "year": [2025, 2026, None] * 20,
        "city": ["Oslo", "São/Paulo"] * 30,
        "score": np.linspace(0, 1, 60),
        "tags": [["a"], [], None] * 20,
    }
)


def changed(table):
    return table.set_column(3, "score", [np.where(np.arange(len(table)) == 7, 9, table["score"])])


def write_arrow(table, path, new=pa.ipc.new_file):
    with new(path, table.schema) as writer:
        writer.write_table(table, 20)


def test_files_of_any_writer_equal_the_table(tmp_path):
    pq.write_table(TABLE, tmp_path / "a.parquet", compression="zstd", data_page_version="2.0")
    pl.from_arrow(TABLE).write_parquet(tmp_path / "b.PARQUET")
    pl.from_arrow(TABLE).write_ipc(tmp_path / "c.arrow", compression="lz4")
    write_arrow(TABLE, tmp_path / "d.arrow", pa.ipc.new_stream)
    write_arrow(TABLE, tmp_path / "e.feather")
    for path in tmp_path.iterdir():
        assert compare(path, TABLE)
        assert compare(tmp_path / "a.parquet", path)
        assert compare(path, changed(TABLE))["findings"][0]["details"]["worst"]["row"] == 8


def test_a_pipe_is_known_by_its_content(cli, tmp_path):
    pq.write_table(TABLE, tmp_path / "t.parquet")
    assert cli("compare", "t.parquet", "-", stdin=(tmp_path / "t.parquet").read_bytes()).code == 0


def test_another_kind_of_file_is_refused(tmp_path):
    (tmp_path / "t.json").write_text('[{"id": 1}]')
    assert "t.json: this is not a table" in compare(TABLE, tmp_path / "t.json").summary()


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        (pa.array([1], pa.timestamp("ms")), pa.array([1], pa.timestamp("us"))),
        (pa.array([-1], "int64"), pa.array([2**64 - 1], "uint64")),
        (pa.array([1], pa.decimal128(9, 0)), pa.array([1], pa.decimal128(9, 0)).view(pa.decimal128(9, 2))),
        (pa.array([1], pa.duration("s")), pa.array([1], pa.duration("ns"))),
    ],
)
def test_equal_bytes_under_other_types_are_no_match(tmp_path, expected, actual):
    for name, values in (("e", expected), ("a", actual)):
        pq.write_table(pa.table({"c": values}), tmp_path / f"{name}.parquet", write_statistics=False)
    report = compare(tmp_path / "e.parquet", tmp_path / "a.parquet", allow_dtype_change=True)
    assert [finding["code"] for finding in report["findings"]] == ["column_mismatch"]


@pytest.mark.parametrize("rules", [{}, {"keys": ["id"]}, {"keys": ["score"]}, {"unordered": True}])
@pytest.mark.parametrize("name", ["id", "score"])
def test_the_same_damage_on_both_sides_is_no_match(tmp_path, rules, name):
    path = tmp_path / "t.parquet"
    pq.write_table(TABLE, path, row_group_size=20, write_page_checksum=True)
    chunk = pq.read_metadata(path).row_group(1).column(TABLE.column_names.index(name))
    data = bytearray(path.read_bytes())
    data[chunk.dictionary_page_offset + chunk.total_compressed_size - 2] ^= 1
    path.write_bytes(data)
    summary = compare(path, path, **rules).summary()
    assert f"t.parquet: the Parquet file is cut or damaged, in column '{name}' after row 20" in summary


def test_a_damaged_codec_is_an_error(cli, tmp_path):
    """pyarrow aborts the process when it is asked for the name of such a codec."""
    pq.write_table(TABLE, tmp_path / "e.parquet")
    # In the footer, a column's path is followed by its codec, of which snappy is 1, written as 2.
    (tmp_path / "a.parquet").write_bytes(
        (tmp_path / "e.parquet").read_bytes().replace(b"\x05score\x15\x02", b"\x05score\x15\x7e")
    )
    for sides in (("e", "a"), ("a", "e"), ("a", "a")):
        run = cli("compare", *(f"{side}.parquet" for side in sides))
        assert run.code == 2
        assert "a.parquet: the Parquet file is cut or damaged, in column 'score'" in run.out


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "arrows"])
def test_no_damage_ends_the_process_or_matches_wrongly(cli, tmp_path, suffix):
    """Each file of a directory is damaged in another place, and is compared with the whole one."""
    whole = tmp_path / f"whole.{suffix}"
    if suffix == "parquet":
        pq.write_table(TABLE, whole, row_group_size=30)
    else:
        write_arrow(TABLE, whole, pa.ipc.new_file if suffix == "arrow" else pa.ipc.new_stream)
    data, chance = whole.read_bytes(), random.Random(0)
    damaged = {
        f"cut-{size}": data[:size] for size in [0, len(data) - 8, *chance.sample(range(len(data)), 20)]
    }
    for at in chance.sample(range(len(data)), 150):
        damaged[f"flip-{at}"] = data[:at] + bytes([data[at] ^ 1 << chance.randrange(8)]) + data[at + 1 :]
    for side in "ea":
        (tmp_path / side).mkdir()
        for name, content in damaged.items():
            (tmp_path / side / f"{name}.{suffix}").write_bytes(data if side == "e" else content)
    run = cli("compare", "e", "a", "--jobs", "1", "--rule", "max_findings=1000", "--format", "json")
    assert run.code == 2
    errors = [finding for finding in run.json["findings"] if "message" in finding["details"]]
    assert {finding["code"] for finding in errors} == {"invalid_input"}, errors
    assert all(each["location"]["file"] in each["details"]["message"] for each in errors)
    refused = {finding["location"]["file"].partition(".")[0] for finding in errors}
    assert {name for name in damaged if name.startswith("cut")} <= refused
    # What still matches was damaged where no value lies, as in a statistic or in padding.
    reported = {finding["location"]["file"] for finding in run.json["findings"]}
    read = {
        "parquet": lambda path: pq.ParquetFile(path).read(),
        "arrow": lambda path: pa.ipc.open_file(path).read_all(),
    }
    for path in (tmp_path / "a").iterdir():
        if path.name not in reported:
            table = read.get(suffix, lambda path: pa.ipc.open_stream(path).read_all())(path)
            assert table.to_pylist() == TABLE.to_pylist()


def test_a_partitioned_folder_is_one_table(tmp_path):
    pq.write_to_dataset(TABLE, tmp_path / "e", partition_cols=["year", "city"])
    (tmp_path / "e/_SUCCESS").touch()
    pl.from_arrow(changed(TABLE)).write_parquet(tmp_path / "a", partition_by="city")
    assert compare(tmp_path / "e", tmp_path / "e").summary() == "MATCH  table  60 rows, 5 columns\n"
    assert compare(tmp_path / "e", TABLE, keys=["id"])
    assert compare(TABLE, tmp_path / "e", unordered=True)
    (finding,) = compare(tmp_path / "e", tmp_path / "a", keys=["id"])["findings"]
    assert finding["details"]["worst"]["key"] == {"id": 7}


def test_parts_are_read_in_natural_order_and_by_workers(tmp_path):
    for side, table, rows in (("e", TABLE, 5), ("a", changed(TABLE), 30)):
        (tmp_path / side).mkdir()
        for part, start in enumerate(range(0, 60, rows)):
            pq.write_table(table.slice(start, rows), tmp_path / side / f"part.{part}.parquet")
    assert compare(tmp_path / "e", TABLE)
    report = compare(tmp_path / "e", tmp_path / "a")
    assert report["findings"][0]["details"]["mismatched"] == 1
    assert compare(tmp_path / "e", tmp_path / "a", jobs=2) == report
    pq.write_table(TABLE.drop_columns("tags"), tmp_path / "a/part.2.parquet")
    summary = compare(tmp_path / "e", tmp_path / "a").summary()
    assert "part.2.parquet: column 'tags' is absent here, but list<string> in part.0.parquet" in summary


@pytest.mark.parametrize("name", [None, "id"])
def test_the_index_of_each_part_counts(tmp_path, name):
    frame = pd.DataFrame({"x": [5] * 4}, pd.RangeIndex(4, name=name))
    for side, second in (("e", frame[2:]), ("a", frame[1:3])):
        (tmp_path / side).mkdir()
        frame[:2].to_parquet(tmp_path / side / "part-0.parquet")
        second.to_parquet(tmp_path / side / "part-1.parquet")
    assert compare(tmp_path / "e", frame)
    assert compare(tmp_path / "e", tmp_path / "a").status == "mismatch"


def test_a_folder_that_holds_anything_else_is_a_directory(tmp_path):
    for side in "ea":
        pq.write_to_dataset(TABLE, tmp_path / side / "sales", partition_cols=["year"])
        pq.write_table(TABLE, tmp_path / side / "part-0.parquet")
        pd.DataFrame({"x": [1.0]}).to_csv(
            tmp_path / side / "x.csv", float_format="%.1f" if side == "e" else "%.2f"
        )
    assert compare(tmp_path / "e", tmp_path / "a").summary().startswith("MATCH  table  3 files")
    for side in "ea":
        (tmp_path / side / "sales/_notes.txt").write_text(side)
    report = compare(tmp_path / "e", tmp_path / "a")
    assert "sales/_notes.txt" in {finding["location"]["file"] for finding in report["findings"]}


@pytest.mark.parametrize("stray", ["run.log", "year=2025/run.log", "_temporary/0/part-9.parquet"])
@pytest.mark.parametrize("top", ["", "sales"])
def test_an_ignored_file_leaves_a_partitioned_folder_one_table(tmp_path, stray, top):
    pq.write_to_dataset(TABLE, tmp_path / "e/sales", partition_cols=["year"])
    pq.write_to_dataset(changed(TABLE), tmp_path / "a/sales", partition_cols=["year"])
    (tmp_path / "a/sales" / stray).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / "a/sales" / stray).write_text("half written")
    sides = tmp_path / "e" / top, tmp_path / "a" / top
    rules = {"ignore_files": ["*.log", "_temporary"], "keys": ["id"]}
    (finding,) = compare(*sides, **rules)["findings"]
    assert finding["details"]["worst"]["key"] == {"id": 7}
    assert compare(*sides, ignore=["score"], **rules)
    assert not compare(*sides, ignore=["score"], keys=["id"])


def test_comparing_files_never_imports_pandas(tmp_path):
    pq.write_table(TABLE, tmp_path / "e.parquet")
    pq.write_table(changed(TABLE)[::-1][1:], tmp_path / "a.parquet")
    pl.from_arrow(TABLE.drop_columns("tags")).write_csv(tmp_path / "a.csv")
    code = """if True:
        import itertools, pathlib, sys, json_regress
        for e, a in itertools.product(pathlib.Path().iterdir(), repeat=2):
            for rules in ({}, {"keys": ["id"]}, {"unordered": True, "absolute": 0.1}):
                assert json_regress.compare(e, a, **rules).summary().startswith("M")
        assert "pandas" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux holds a process to RLIMIT_DATA")
def test_tables_larger_than_memory(tmp_path):
    """Each table decodes to 400 MB, and the process may have 250."""
    rows = 100_000
    texts = pa.array([str(number) * 4000 for number in range(10)])
    for name, ids in (("e", np.arange(rows)), ("a", np.arange(rows)[::-1].copy())):
        kinds = np.where((ids == 77) & (name == "a"), 0, ids % 10)
        table = pa.table({"id": ids, "text": pa.DictionaryArray.from_arrays(kinds, texts)})
        pq.write_table(table, tmp_path / f"{name}.parquet", store_schema=False)

    def run(*rules):
        return subprocess.run(
            [
                *COMMAND,
                "compare",
                "e.parquet",
                "a.parquet",
                "--jobs=1",
                *(f"--rule={rule}" for rule in rules),
            ],
            cwd=tmp_path,
            # The limit counts what an allocator only reserves, so have it give back all that is freed.
            env={**os.environ, "ARROW_DEFAULT_MEMORY_POOL": "system", "MALLOC_MMAP_THRESHOLD_": "65536"},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (250 << 20, 250 << 20)),
            capture_output=True,
            text=True,
        )

    assert "column id: 100,000 of 100,000 rows not equal" in run().stdout
    assert (
        "column text: 1 of 100,000 rows not equal\n    id=77 " in run('keys=["id"]', "memory_mb=100").stdout
    )
    assert run('keys=["id"]', "memory_mb=10000").returncode == 2


@pytest.mark.parametrize("keys", [["number"], ["text"], ["row", "again"]])
def test_the_hash_table_of_keys_counts_towards_memory_mb(tmp_path, keys):
    """The rows alone fit in 24 MB. A hash table of all their keys would take twice as much."""
    rows = np.arange(280_000)
    table = pa.table(
        {"number": rows * 1001, "text": pa.array(rows).cast(pa.string()), "row": rows, "again": rows}
    ).select(keys)
    pq.write_table(table.append_column("x", [rows]), tmp_path / "e.parquet")
    changed = table.append_column("x", [np.where(rows == 200_000, 0, rows)])
    pq.write_table(changed.take(rows[:0:-1]), tmp_path / "a.parquet")
    program = f"""if True:
        import pathlib, pyarrow, json_regress
        paths = pathlib.Path("e.parquet"), pathlib.Path("a.parquet")
        report = json_regress.compare(*paths, keys={keys}, memory_mb=24)
        assert pyarrow.default_memory_pool().max_memory() < 24 << 20
        assert "1 row: missing from actual" in report.summary() and "column x: 1 of" in report.summary()
        assert report.summary() == json_regress.compare(*paths, keys={keys}).summary()
    """
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


@pytest.mark.parametrize("rules", [{"keys": ["id"]}, {"unordered": True, "absolute": 0.1}])
@pytest.mark.parametrize(("rows", "width"), [(10_000, 100), (30_000, 10)])
def test_memory_mb_changes_no_report(tmp_path, rules, rows, width):
    """In 1 MB, the first goes to buckets for the size of a column, and the second for its many rows."""
    generator = np.random.default_rng(0)
    for name, ids in (("e", np.arange(rows)), ("a", generator.permutation(rows) + 3)):
        changed = np.where((ids % 997 == 0) & (name == "a"), ids + 1, ids)
        texts = [None if each % 5 == 1 else str(each).zfill(width) for each in changed.tolist()]
        table = pa.table({"id": ids, "x": changed / 2, "text": texts, "list": changed[:, None].tolist()})
        pq.write_table(table, tmp_path / f"{name}.parquet", row_group_size=200_000 // width)
    paths = tmp_path / "e.parquet", tmp_path / "a.parquet"
    roomy, tight = (compare(*paths, memory_mb=memory, **rules) for memory in (1024, 1))
    assert roomy.status == "mismatch"
    assert tight.summary() == roomy.summary()


MOMENT = datetime.datetime(2026, 1, 2, 3, 4, 5, 600)


@pytest.mark.parametrize(
    "values",
    [
        [2025, 2026],
        ["a/b c", None],
        ["", "é"],
        [True, False],
        [0.1, float("nan")],
        [MOMENT.date(), None],
        [MOMENT.time(), None],
        [MOMENT, None],
        [MOMENT.replace(tzinfo=datetime.UTC), None],
        pl.Series([MOMENT, None]).dt.replace_time_zone("Europe/Oslo"),
        pl.Series(["a", "b"], dtype=pl.Categorical),
    ],
)
def test_a_column_that_is_stored_in_the_file_must_agree_with_its_folder(tmp_path, values):
    frame = pl.DataFrame({"part": values, "x": [1, 2]})
    for side in "ea":
        frame.write_parquet(tmp_path / side, partition_by="part")
    report = compare(tmp_path / "e", tmp_path / "a")
    assert report, report.summary()
    first, second = (tmp_path / "a").iterdir()
    first.rename(tmp_path / "moved")
    second.rename(first)
    (tmp_path / "moved").rename(second)
    summary = compare(tmp_path / "e", tmp_path / "a", keys=["x"]).summary()
    assert "its folder gives the column 'part' one value, but the file holds another" in summary
    assert compare(tmp_path / "e", tmp_path / "a", keys=["x"], ignore=["part"])


@pytest.mark.parametrize("clock", [" 03:00:00+00", " 04:00:00+01", "T08:30+05:30", "T03:00Z", " 03:00"])
def test_a_folder_may_spell_a_zone_as_any_writer_does(tmp_path, clock):
    (folder := tmp_path / quote(f"at=2026-01-02{clock}", safe="=")).mkdir()
    for hour, status in ((3, "match"), (4, "error")):
        at = datetime.datetime(2026, 1, 2, hour, tzinfo=datetime.UTC)
        pq.write_table(pa.table({"at": [at]}), folder / "data_0.parquet")
        assert compare(tmp_path, tmp_path).status == status


@pytest.mark.parametrize("stored", ["1", None])
def test_all_files_or_none_store_the_column_of_their_folders(tmp_path, stored):
    for folder, columns in (("k=1", {"x": [1], "k": [stored]}), ("k=2", {"x": [2]})):
        (tmp_path / folder).mkdir()
        pq.write_table(pa.table(columns), tmp_path / folder / "data.parquet")
    summary = compare(tmp_path, tmp_path).summary()
    assert "only one of this file and k=1/data.parquet stores the column 'k'" in summary


def test_two_levels_of_folders_cannot_name_one_column(tmp_path):
    (tmp_path / "k=1/k=2").mkdir(parents=True)
    pq.write_table(TABLE, tmp_path / "k=1/k=2/part-0.parquet")
    assert "two of its folders are named by one column" in compare(tmp_path, tmp_path).summary()


@pytest.mark.parametrize("nest", [lambda time: time, lambda time: [{"at": time}]])
@pytest.mark.parametrize("far", [datetime.datetime(9999, 12, 31), datetime.datetime(1, 1, 1)])
def test_a_distant_timestamp_of_spark_keeps_its_date(tmp_path, nest, far):
    table = pa.table({"c": [nest(datetime.datetime(2026, 1, 2, 3, 4, 5, 6)), nest(None), nest(far)]})
    for number, rows in enumerate([table[:2], table[2:]]):
        pq.write_table(rows, tmp_path / f"part-{number}.parquet", flavor="spark", store_schema=False)
    assert compare(tmp_path, table)
    assert not compare(tmp_path, pq.read_table(tmp_path), allow_dtype_change=True)
    assert compare(tmp_path / "part-0.parquet", pq.read_table(tmp_path / "part-0.parquet"))


def test_int96_nanoseconds_are_never_dropped(tmp_path):
    table = pa.table({"fine": pa.array([1], pa.timestamp("ns")), "far": [datetime.datetime(9999, 12, 31)]})
    pq.write_table(table, path := tmp_path / "a.parquet", use_deprecated_int96_timestamps=True)
    assert "no one unit holds both" in compare(path, path).summary()
    assert compare(path, table, ignore=["far"])
    assert compare(path, table, ignore=["fine"])


def test_a_bundle_keeps_the_distant_timestamps_of_one_part(tmp_path):
    for side, day in (("old", 30), ("new", 31)):
        (tmp_path / side).mkdir()
        for year in (2026, 9999):
            table = pa.table({"at": [datetime.datetime(year, 12, day)], "run": [side]})
            pq.write_table(table, tmp_path / side / f"part-{year}.parquet", flavor="spark")
    command = [*COMMAND, "compare", "old", "new", "--rule", 'ignore=["run"]', "--repro", "failure.json"]
    subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    replay = subprocess.run(
        [*COMMAND, "replay", "failure.json"], cwd=tmp_path, capture_output=True, check=False
    )
    assert replay.returncode == 1
    assert b"expected 9999-12-30" in replay.stdout


@pytest.mark.parametrize("ids", [range(101, 105), range(4, 0, -1)])
def test_a_range_index_runs_over_the_partitions(tmp_path, ids):
    def written(name, ids):
        frame = pd.DataFrame({"k": list("aabb"), "v": [1, 2, 3, 4]}, pd.RangeIndex.from_range(ids, "id"))
        frame.to_parquet(tmp_path / name, partition_cols=["k"])
        return frame

    frame, _ = written("e", range(1, 5)), written("a", ids)
    assert compare(frame, tmp_path / "e", keys=["id"])
    assert compare(tmp_path / "e", tmp_path / "a")["first_difference"]["location"] == {"column": "id"}
    for sides, rules in (
        (("e", "a"), {"ignore_files": ["k=b"]}),
        (("e/k=a", "a/k=a"), {}),
        ([next((tmp_path / side / "k=a").iterdir()) for side in "ea"], {}),
    ):
        paths = [tmp_path / side for side in sides]
        assert "write with index=True" in compare(*paths, **rules).summary()
        assert compare(*paths, ignore=["id"], **rules)


@pytest.mark.parametrize("partitions", [["k"], None])
@pytest.mark.parametrize("size", [1, 4, 6, 12])
def test_a_frame_that_was_written_in_chunks_has_the_default_index(tmp_path, partitions, size):
    frame = pd.DataFrame({"id": range(12), "k": list("aaaabbabbaba")})
    for start in range(0, 12, size):
        path = tmp_path if partitions else tmp_path / f"part-{start}.parquet"
        frame[start : start + size].to_parquet(path, partition_cols=partitions)
    assert compare(frame[::-1].reset_index(drop=True), tmp_path, keys=["id"])
    if partitions and size > 1:
        kept = frame[frame.k == "a"].reset_index(drop=True)
        assert compare(kept, tmp_path, keys=["id"], ignore_files=["k=b"])


@pytest.mark.parametrize("partitions", [["day"], None])
def test_frames_that_each_have_the_default_index_are_a_table_without_one(tmp_path, partitions):
    days = [pd.DataFrame({"day": day, "id": ids}) for day, ids in (("a", [1, 2, 3]), ("b", [4, 5, 6, 7]))]
    for number, frame in enumerate(days):
        frame.to_parquet(
            tmp_path if partitions else tmp_path / f"part-{number}.parquet", partition_cols=partitions
        )
    assert compare(pd.concat(days, ignore_index=True), tmp_path)


@pytest.mark.parametrize("dropped", [1, 5, 9])
def test_chunks_keep_their_index_if_only_one_of_them_stores_it(tmp_path, dropped):
    frame = pd.DataFrame({"x": range(12)})
    for start in range(0, 12, 4):
        chunk = frame[start : start + 4]
        chunk[chunk.x != dropped].to_parquet(tmp_path / f"part-{start}.parquet")
    assert compare(frame[frame.x != dropped], tmp_path)


@pytest.mark.parametrize(
    ("names", "are_parts"),
    [
        (("data_0", "data_1"), True),
        (("00000000", "00000001"), True),
        (("data_2025", "data_2026"), False),
        (("01", "02"), False),
    ],
)
def test_numbered_files_are_parts_only_if_they_count_from_zero(tmp_path, names, are_parts):
    for side, pieces in (("e", [[1], [2]]), ("a", [[1, 2]])):
        (tmp_path / side).mkdir()
        for name, ids in zip(names, pieces, strict=False):
            pq.write_table(pa.table({"id": ids}), tmp_path / side / f"{name}.parquet")
    assert bool(compare(tmp_path / "e", tmp_path / "a")) == are_parts


def test_a_partition_of_empty_text_is_not_null(tmp_path):
    empty, null = (pa.table({"x": [1], "k": pa.array([key], "string")}) for key in ("", None))
    pq.write_to_dataset(empty, tmp_path / "empty", ["k"])
    pq.write_to_dataset(null, tmp_path / "null", ["k"])
    (tmp_path / "either.csv").write_text("x,k\n1,\n")
    assert compare(empty, tmp_path / "empty") and compare(null, tmp_path / "null")
    for pair in (
        (tmp_path / "empty", tmp_path / "null"),
        (empty, tmp_path / "null"),
        (tmp_path / "empty", null),
    ):
        assert compare(*pair).status == "mismatch"
    assert all(compare(tmp_path / "either.csv", tmp_path / name) for name in ("empty", "null"))


@pytest.mark.parametrize("rows", [(50, 50), (50, 50, 50), (5, 5000), (5000, 5)])
@pytest.mark.parametrize("mode", ["table", "sft"])
@pytest.mark.parametrize(
    ("suffix", "write"),
    [
        (".parquet", pq.write_table),
        (".parquet", lambda table, file: pq.write_table(table, file, 20, write_page_index=True)),
        (".parquet", lambda table, file: pl.from_arrow(table).write_parquet(file)),
        (".arrow", lambda table, file: table.to_pandas().to_feather(file)),
        (".arrow", lambda table, file: pl.from_arrow(table).write_ipc(file)),
    ],
)
def test_tables_that_were_saved_into_one_file_are_refused(tmp_path, rows, mode, suffix, write):
    saves = []
    for count in rows:
        ids = [[row, 1] for row in range(count)]
        write(pa.table({"input_ids": ids, "labels": ids}), saved := io.BytesIO())
        saves.append(saved.getvalue())
    (path := tmp_path / f"table{suffix}").write_bytes(saves[0])
    assert compare(path, path, mode=mode)
    path.write_bytes(b"".join(saves))
    assert "saved into it one after another" in compare(path, path, mode=mode).summary()


@pytest.mark.parametrize("rules", [{}, {"keys": ["month"]}, {"unordered": True}])
def test_a_partition_with_leading_zeros_is_an_integer_on_request(tmp_path, rules):
    pq.write_to_dataset(pa.table({"month": ["01", "10", None], "x": [1, 2, 3]}), tmp_path, ["month"])
    table, other = (pa.table({"month": [first, 10, None], "x": [1, 2, 3]}) for first in (1, 2))
    report = compare(tmp_path, table, **rules)
    assert [finding["code"] for finding in report["findings"]] == ["dtype_mismatch"]
    assert "allow_dtype_change=true" in report.summary()
    assert compare(tmp_path, table, allow_dtype_change=True, **rules)
    assert compare(other, tmp_path, allow_dtype_change=True, **rules).status == "mismatch"


@pytest.mark.parametrize(
    ("names", "is_one_table"),
    [
        (["test", "train"], False),
        (["test-00000-of-00001", "train-00000-of-00001"], False),
        (["part-0", "test"], False),
        (["top1", "top5"], False),
        ([f"test-{'ab' * 16}", f"train-{'ab' * 16}"], False),
        (["0", "1"], True),
        (["0", "500"], False),
        (["part-0", f"{'ab' * 16}-0"], True),
        (["data_0", "3f0e1b2c-aaaa-4bbb-8c1d-0123456789ab"], True),
    ],
)
def test_rows_may_move_only_between_the_parts_of_one_table(tmp_path, names, is_one_table):
    for side, split in (("e", 2), ("a", 4)):
        (folder := tmp_path / side / "data/fold=0").mkdir(parents=True)
        for name, ids in zip(names, (range(split), range(split, 5)), strict=True):
            pq.write_table(pa.table({"id": ids}), folder / f"{name}.parquet")
    report = compare_files(tmp_path / "e", tmp_path / "a", keys=["id"])
    assert report.status == ("match" if is_one_table else "mismatch")
    assert compare_files(tmp_path / "e", tmp_path / "a", keys=["id"], parts=["[t05]*.parquet"])
    entry = {"match": "*.parquet", "parts": ["*.parquet"]}
    report = compare_files(tmp_path / "e", tmp_path / "a", keys=["id"], files=[entry])
    assert ("set it at the top level" in report.summary()) != is_one_table


def test_the_parts_that_polars_counts_in_hexadecimal_are_read_in_order(tmp_path):
    for number in range(18):
        pq.write_table(pa.table({"id": [number]}), tmp_path / f"{number:08x}.parquet")
    assert compare(pa.table({"id": range(18)}), tmp_path)
