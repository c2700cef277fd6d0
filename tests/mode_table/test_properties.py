"""Every way of pairing rows, against a plain row-by-row reference."""

import contextlib
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from json_regress import compare
from json_regress_table.compare import shuffled
from json_regress_table.model import table as table_module
from tests.mode_table import reference

TOLERANCES = st.sampled_from([0.0, 0.25])
STORAGE = st.tuples(st.sampled_from(["memory", "parquet", "arrow"]), st.integers(1, 5))
LAYOUTS = st.tuples(STORAGE, STORAGE, st.sampled_from([1, 2, 3, 100]), st.booleans())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


def stored(table, path, form, group_rows):
    if form == "memory":
        return pa.Table.from_batches(table.to_batches(group_rows), table.schema)
    path = path.with_suffix(f".{form}")
    if form == "parquet":
        pq.write_table(table, path, row_group_size=group_rows)
    else:
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table, group_rows)
    return path


def run(folder, expected, actual, layout, **rules):
    """Compare the tables in some formats, row groups and batches, and perhaps through buckets on disk."""
    expected_storage, actual_storage, batch_rows, on_disk = layout
    sides = stored(expected, folder / "e", *expected_storage), stored(actual, folder / "a", *actual_storage)
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(table_module, "BATCH_ROWS", batch_rows))
        if on_disk:
            patches.enter_context(mock.patch.object(shuffled, "_PAIRING_BYTES", 200 << 20))
        report = compare(*sides, max_samples=100, **rules)
    if report.status != "error":
        assert report.summary()
        assert report == compare(expected, actual, max_samples=100, **rules)
    return report


@settings(max_examples=50)
@given(reference.tables(), LAYOUTS, TOLERANCES)
def test_by_position(folder, tables, layout, absolute):
    expected, actual = (table.to_pylist() for table in tables)
    pairs = [(row, row) for row in range(min(len(expected), len(actual)))]
    report = run(folder, *tables, layout, absolute=absolute)
    assert reference.reported(report) == reference.differences(expected, actual, pairs, absolute)


@settings(max_examples=50)
@given(reference.tables(), LAYOUTS, TOLERANCES, st.data())
def test_by_key(folder, tables, layout, absolute, data):
    tables = [
        table.append_column("n", pa.array([n // 2 for n in range(len(table))], "int8")) for table in tables
    ]
    tables = [
        table.append_column("m", pa.array([(None, "x")[n % 2] for n in range(len(table))], "string"))
        for table in tables
    ]
    keys = data.draw(st.sampled_from([["c0"], ["c0", "n"], ["n", "m"], ["m", "c0", "n"]]))
    tables[1] = tables[1].take(pa.array(data.draw(st.permutations(range(len(tables[1])))), "int64"))
    expected, actual = (table.to_pylist() for table in tables)
    report = run(folder, *tables, layout, absolute=absolute, keys=keys)
    if reference.has_repeated_key(expected, keys) or reference.has_repeated_key(actual, keys):
        assert report.status == "error"
        assert "is repeated, in rows" in report.summary()
    else:
        pairs = reference.pair_rows(expected, actual, keys)
        assert reference.reported(report) == reference.differences(expected, actual, pairs, absolute)


@settings(max_examples=50)
@given(reference.tables(), LAYOUTS, TOLERANCES, st.data())
def test_as_a_multiset(folder, tables, layout, absolute, data):
    order = pa.array(data.draw(st.permutations(range(len(tables[1])))), "int64")
    tables = tables[0], tables[1].take(order)
    expected, actual = (table.to_pylist() for table in tables)
    report = run(folder, *tables, layout, unordered=True, absolute=absolute)
    exactly = reference.differences(
        expected, actual, reference.pair_rows(expected, actual, tables[0].column_names)
    )
    if not absolute or not exactly:
        assert reference.reported(report) == exactly
    else:
        assert report.status == ("match" if can_be_paired(expected, actual, absolute) else "mismatch")


@settings(max_examples=100)
@given(st.data())
def test_a_multiset_matches_whenever_some_pairing_passes(data):
    small = st.integers(0, 3)
    points = data.draw(st.lists(st.tuples(small, small), min_size=2, max_size=6))
    noise = st.sampled_from([-1, 0, 1, -1, 1, 2])
    moved = [(x + data.draw(noise), y + data.draw(noise)) for x, y in points]
    sides = [[{"x": float(x), "y": [float(y)]} for x, y in side] for side in (points, moved)]
    report = compare(*map(pa.Table.from_pylist, sides), unordered=True, absolute=1)
    assert report.status == ("match" if can_be_paired(*sides, 1) else "mismatch")


def can_be_paired(expected, actual, absolute):
    if not expected:
        return not actual
    return any(
        reference.same(expected[0], row, absolute)
        and can_be_paired(expected[1:], actual[:at] + actual[at + 1 :], absolute)
        for at, row in enumerate(actual)
    )


@settings(max_examples=30)
@given(reference.tables(), st.sampled_from(["absolute", "relative"]))
def test_the_tolerance_that_is_offered_passes(tables, field):
    for finding in compare(*tables)["findings"]:
        if (offered := finding["details"].get(f"passing_{field}")) is not None:
            name = finding["location"]["column"]
            for share, passes in ((1, True), (0.99, False)):
                report = compare(
                    *tables, overrides=[{"match": name, field: offered * share}], max_samples=100
                )
                assert (name not in reference.reported(report)) == passes
