"""What each rule does, on tables in memory."""

import datetime
import math
from collections import namedtuple
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from json_regress import compare

MOMENT = datetime.datetime(2026, 1, 1)


def column(values, kind=None):
    return pa.table({"c": values if isinstance(values, pa.Array) else pa.array(values, kind)})


def codes(report):
    return [finding["code"] for finding in report["findings"]]


def test_a_finding_names_rows_by_key_and_says_what_would_pass():
    expected = pa.table({"id": [7, 3, 9, 4], "score": [1.0, 2.0, 3.0, 4.0], "old": [0, 0, 0, 0]})
    actual = pa.table({"score": [2.5, 0.0, 1.125, 4.0], "id": [3, 5, 7, 4], "new": ["a"] * 4})
    report = compare(expected, actual, keys=["id"], absolute=0.1)
    assert report["mode"] == "table"
    assert report.summary().splitlines() == [
        "MISMATCH  table  3 of 4 columns differ; expected 4 rows, actual 4, paired 3",
        "  column old: missing from actual, int64",
        "  column new: only in actual, string",
        "  1 row: missing from actual",
        "    row 3  id=9",
        "  1 row: only in actual",
        "    row 2  id=5",
        "  column score: 2 of 3 rows outside absolute 0.1, worst error 0.5",
        "    id=7  expected 1  actual 1.125  error 0.125",
        "    id=3  expected 2  actual 2.5  error 0.5",
        "    would pass at absolute 0.5 or relative 0.2",
        '  if only the names changed, pair them: "rename": {"ACTUAL NAME": "EXPECTED NAME"}',
    ]
    worst = report["findings"][-1]["details"]["worst"]
    assert (worst["key"], worst["row"], worst["actual_row"]) == ({"id": 3}, 2, 1)


@pytest.mark.parametrize(
    ("expected", "actual", "kind", "error"),
    [
        (2**63 - 1, 2**63 - 2, pa.int64(), 1),
        (0, 2**64 - 1, pa.uint64(), 2**64 - 1),
        (Decimal("1.10"), Decimal("1.11"), pa.decimal128(9, 2), 0.01),
        (Decimal("9" * 50 + ".1"), Decimal("9" * 50 + ".4"), pa.decimal256(60, 1), 0.3),
        (1_767_225_600_000_000_001, 1_767_225_600_000_000_002, pa.timestamp("ns", "Europe/Paris"), 1e-9),
        (MOMENT.date(), MOMENT.date() + datetime.timedelta(1), pa.date32(), 86_400),
        (1000, 2500, pa.duration("ms"), 1.5),
        (datetime.time(1), datetime.time(1, 1), pa.time64("us"), 60),
    ],
)
def test_integers_decimals_and_times_are_exact_until_an_override_names_them(expected, actual, kind, error):
    tables = column([expected], kind), column([actual], kind)
    report = compare(*tables, absolute=1e30, relative=1)
    details = report["findings"][0]["details"]
    assert details["worst"]["absolute_error"] == error
    assert details["worst"]["expected"] != details["worst"]["actual"]
    assert "stay exact" in report.summary()
    assert not compare(*tables, overrides=[{"match": "*", "absolute": 1e30}])
    assert compare(*tables, overrides=[{"match": "c", "absolute": details["passing_absolute"]}])
    assert not compare(*tables, overrides=[{"match": "c", "absolute": error * 0.999}])


def test_no_relative_tolerance_reaches_a_timestamp():
    tables = column([MOMENT]), column([MOMENT + datetime.timedelta(hours=1)])
    assert not compare(*tables, overrides=[{"match": "c", "relative": 0.01}])


def test_null_and_nan_each_equal_only_themselves():
    assert compare(column([None, math.nan, 0.0]), column([None, math.nan, -0.0]))
    report = compare(column([None, math.nan, 1.0]), column([math.nan, 0.0, 1.0]), absolute=1e300)
    details = report["findings"][0]["details"]
    assert (details["mismatched"], details["worst"], details["passing_absolute"]) == (2, None, None)
    assert "row 1  expected null  actual NaN\n" in report.summary()
    assert "no tolerance passes" in report.summary()


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        (pa.array(["a", None]), pa.array(["a", None]).dictionary_encode()),
        (pa.array(["a", None], pa.string_view()), pa.array(["a", None], pa.large_string())),
        (pa.array([1, 1, 2]), pa.RunEndEncodedArray.from_arrays([2, 3], [1, 2])),
        (pa.array([[1.0], None], pa.list_(pa.float64(), 1)), pa.array([[1.0], None])),
        (pa.array([[1], None], pa.list_view(pa.int8())), pa.array([[1], None], pa.large_list(pa.int8()))),
        (pa.array([{"a": 1, "b": "x"}]), pa.array([{"b": "x", "a": 1}])),
        (pa.array([MOMENT], pa.timestamp("s")), pa.array([MOMENT], pa.timestamp("ms"))),
        (pa.array([MOMENT.date()], pa.date64()), pa.array([MOMENT.date()])),
        (pa.array([b"ab"], pa.binary(2)), pa.array([b"ab"])),
    ],
)
def test_how_values_are_stored_is_no_difference(expected, actual):
    assert compare(column(expected), column(actual))
    assert compare(column(expected), column(actual), unordered=True)


@pytest.mark.parametrize(
    ("expected", "actual", "allowed"),
    [
        (pa.array([1], "int32"), pa.array([1]), True),
        (pa.array([1], "uint64"), pa.array([1], "int8"), True),
        (pa.array([1]), pa.array([1.0]), True),
        (pa.array(np.ones(1, "float16")), pa.array([1.0]), True),
        (pa.array([Decimal("1.50")]), pa.array([Decimal("1.5")]), True),
        (pa.array([MOMENT], pa.timestamp("ns")), pa.array([MOMENT], pa.timestamp("us")), True),
        (pa.array([0], pa.timestamp("us", "UTC")), pa.array([0], pa.timestamp("us", "Asia/Tokyo")), True),
        (pa.array([None]), pa.array([None], "string"), True),
        (pa.array([[1.0]], pa.list_(pa.float32())), pa.array([[1.0]]), True),
        (pa.array([0], pa.timestamp("us", "UTC")), pa.array([0], pa.timestamp("us")), False),
        (pa.array([1]), pa.array(["1"]), False),
        (pa.array([1]), pa.array([True]), False),
        (pa.array([{"a": 1}]), pa.array([{"a": 1, "b": None}]), False),
    ],
)
def test_another_dtype_differs_unless_allowed(expected, actual, allowed):
    report = compare(column(expected), column(actual))
    assert codes(report) == ["dtype_mismatch"]
    assert ("allow_dtype_change" in report.summary()) == allowed
    assert bool(compare(column(expected), column(actual), allow_dtype_change=True)) == allowed


def test_an_integer_is_never_rounded_to_meet_a_float():
    assert not compare(column([2**53 + 1]), column([2.0**53]), allow_dtype_change=True)
    assert not compare(column([7]), column([7.001]), allow_dtype_change=True, absolute=0.1)


def test_embeddings_under_a_tolerance_and_under_a_norm():
    vectors = np.random.default_rng(0).standard_normal((50, 64))
    changed = vectors + 1e-4
    changed[20, 7] += 1
    tables = column(list(vectors)), column(list(changed))
    for rule in ({"absolute": 1e-3}, {"relative_l2": 1e-3}):
        details = compare(*tables, **rule)["findings"][0]["details"]
        assert (details["mismatched"], details["worst"]["row"], details["worst"]["at"]) == (1, 21, "[7]")
    assert compare(*tables, relative_l2=details["relative_l2"] * 1.01)
    assert not compare(column([[1.0, None]]), column([[1.0, 0.0]]), relative_l2=0.5)


def test_rules_reach_the_fields_of_a_struct():
    expected = column([{"score": 1.0, "count": 1, "host": "a"}])
    actual = column([{"score": 1.5, "count": 2}])
    rules = {"ignore": ["c.host"], "absolute": 1}
    assert compare(expected, actual, **rules)["findings"][0]["details"]["samples"][0]["at"] == ".count"
    assert compare(expected, actual, **rules, overrides=[{"match": "c.count", "absolute": 1}])
    assert compare(expected, actual, **rules, overrides=[{"match": "c", "absolute": 1}])
    tighter = [{"match": "c"}, {"match": "c.count", "absolute": 1}]
    assert not compare(expected, actual, **rules, overrides=tighter)


def test_rename_and_ignore():
    expected = pa.table({"id": [1, 2], "price": [1.0, 2.0], "run_at": [1, 2]})
    actual = pa.table({"new.id": [2, 1], "new.price": [2.0, 1.0], "run_by": ["x", "y"]})
    assert '"rename": {"new.*":"*"}' in compare(expected, actual, ignore=["run_*"]).summary()
    report = compare(expected, actual, keys=["id"], rename={"new.*": "*"}, ignore=["run_*"])
    assert report.summary() == "MATCH  table  2 rows, 2 columns, 2 ignored\n"
    assert codes(compare(expected, actual, ignore=["*"])) == ["invalid_rules"]
    assert codes(compare(expected, expected, keys=["id"], ignore=["id"])) == ["invalid_rules"]
    assert codes(compare(expected, expected, rename={"id": "price"})) == ["invalid_rules"]


def test_entries_that_select_nothing_are_listed():
    report = compare(
        column([1]), column([1]), overrides=[{"match": "d"}], text_columns=["e"], rename={"f": "g"}
    )
    assert [each["entry"] for each in report["statistics"]["unused_rules"]] == ["d", "f", "e"]


def test_keys_that_cannot_pair_rows():
    once, twice = pa.table({"id": [1, None, 2]}), pa.table({"id": [None, 1, None]})
    assert "the actual value: the key id=null is repeated, in rows 1 and 3" in (
        compare(once, twice, keys=["id"]).summary()
    )
    assert compare(twice, twice, keys=["id"]).status == "error"
    assert "no key column 'Id'; the nearest is 'id'" in compare(once, once, keys=["Id"]).summary()
    assert codes(compare(once, pa.table({"id": ["1"]}), keys=["id"])) == ["dtype_mismatch"]


def test_a_multiset_counts_its_repeats():
    assert compare(column([1, 1, 2]), column([2, 1, 1]), unordered=True)
    assert codes(compare(column([1, 1, 2]), column([1, 2, 2]), unordered=True)) == [
        "missing_rows",
        "unexpected_rows",
    ]
    assert compare(column([1.0, 2.0, 3.0]), column([3.01, 0.99, 2.0]), unordered=True, absolute=0.1)


def test_a_long_text_is_shown_where_it_differs():
    sample = compare(column(["a" * 900 + "b"]), column(["a" * 900 + "c"]))["findings"][0]["details"][
        "samples"
    ][0]
    assert sample["actual"] == "(880 characters)..." + "a" * 20 + "c"


def test_findings_are_bounded_and_counted():
    expected, actual = (pa.table({f"c{n}": [value] * 20 for n in range(30)}) for value in (0, 1))
    report = compare(expected, actual, max_findings=2, max_samples=1)
    assert (report["findings_total"], len(report["findings"])) == (30, 2)
    assert "and 28 more: --all or --html lists more" in report.summary()
    assert not compare(expected, actual, max_findings=0, max_samples=0)


def test_pandas_polars_and_pyarrow_in_any_mix():
    data = {"id": [1, 2], "name": ["a", None], "at": [MOMENT, None], "vector": [[1.0], []]}
    table, frame = pa.table(data), pl.DataFrame(data)
    categories = frame.with_columns(pl.col("name").cast(pl.Categorical))
    for value in (table.to_pandas(), frame, frame.lazy(), categories, table.to_batches()[0]):
        assert compare(table, value)
        assert not compare(table.slice(1), value)


def test_a_pandas_index_counts_unless_it_is_the_default(tmp_path):
    frame = pd.DataFrame({"x": [5, 5]})
    assert compare(frame, frame.set_axis([0, 1]))
    for index in (pd.Index([1, 0]), pd.RangeIndex(3, 5), pd.RangeIndex(2, name="n"), pd.Index(["a", "b"])):
        other = frame.set_axis(index)
        other.to_parquet(tmp_path / "other.parquet")
        assert not compare(frame, other)
        assert not compare(frame, tmp_path / "other.parquet")
        assert compare(other, tmp_path / "other.parquet")
    frame = pd.DataFrame({"id": [1, 2, 3], "x": [1.0, np.nan, 3.0]})
    assert compare(frame, frame.iloc[[2, 0, 1]], keys=["id"])
    assert compare(frame.set_index("id"), frame, keys=["id"])


def test_an_extension_type_is_part_of_the_dtype(tmp_path):
    months, days = (pd.DataFrame({"p": pd.PeriodIndex.from_ordinals([5], freq=unit)}) for unit in "MD")
    months.to_parquet(tmp_path / "months.parquet")
    assert compare(months, tmp_path / "months.parquet")
    assert codes(compare(days, tmp_path / "months.parquet", allow_dtype_change=True)) == ["dtype_mismatch"]


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame({"c": [1, "secret"]}),
        pd.DataFrame({"c": [MOMENT.date(), MOMENT]}),
        pd.DataFrame({"c": ["a", b"a"]}),
        pd.DataFrame({"c": [{"at": MOMENT.date()}, {"at": MOMENT}]}),
        pd.DataFrame({"c": [MOMENT, MOMENT.replace(tzinfo=datetime.UTC)]}),
        pd.DataFrame({"c": [0.5, True]}),
        pd.DataFrame({"c": [1j]}),
        pl.DataFrame({"c": pl.Series([object()], dtype=pl.Object)}),
        column([(1, 2, 3)], pa.month_day_nano_interval()),
    ],
)
def test_a_column_that_cannot_be_compared_is_refused_unless_ignored(table):
    report = compare(table, table)
    assert codes(report) == ["invalid_input"]
    assert "column 'c'" in report.summary()
    assert "secret" not in report.summary()
    if isinstance(table, pd.DataFrame):
        assert compare(table.assign(d=1), table.assign(d=1), ignore=["c"])


def test_a_repeated_column_name_is_refused(tmp_path):
    table = pa.table([[1], [2]], ["a", "a"])
    pq.write_table(table, tmp_path / "t.parquet")
    for side in (table, tmp_path / "t.parquet", pd.DataFrame([[1, 2]], columns=["a", "a"])):
        assert "the column name 'a' is repeated" in compare(side, side).summary()


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize("rules", [{}, {"mode": "tensor"}, {"mode": "json"}])
def test_a_table_inside_another_value_never_matches_wrongly(make, rules):
    for other in ({"b": [1.0]}, {"a": [2.0]}):
        assert not compare({"t": make({"a": [1.0]})}, {"t": make(other)}, **rules)
    assert not compare(make({"a": [1.0]}), {"a": [1.0]}, **rules)


def test_rows_that_moved_get_the_advice_to_pair_them():
    table = pa.table({"id": [1, 2, 3], "flag": [True, False, False]})
    assert "rows were paired by position" in compare(table, table.take([1, 2, 0])).summary()


def noisy_grid(rows):
    random = np.random.default_rng(0)
    points = random.integers(0, 30, (rows, 2)) / 2
    return [pd.DataFrame(random.permutation(points) + random.random((rows, 2)) * 1e-7) for _ in range(2)]


def test_noise_that_reorders_a_multiset_is_no_difference():
    expected, actual = noisy_grid(5000)
    assert compare(expected, actual, unordered=True, absolute=1e-6)
    actual.iloc[7, 1] += 0.25
    (finding,) = compare(expected, actual, unordered=True, absolute=1e-6)["findings"]
    assert (finding["location"], finding["details"]["mismatched"]) == ({"column": "1"}, 1)


def test_a_search_for_a_pairing_that_is_too_long_is_refused(monkeypatch):
    monkeypatch.setattr("json_regress_table.compare.multiset._MAX_SEARCHED_BYTES", 0)
    expected, actual = noisy_grid(50)
    actual.iloc[7, 1] += 0.25
    report = compare(expected, actual, unordered=True, absolute=1e-6)
    assert report.status == "error"
    assert "use `keys`" in report.summary()


@pytest.mark.parametrize(
    ("expected", "actual", "says"),
    [
        (pd.Timestamp(1), pd.Timestamp(2), "would lose their nanoseconds"),
        ([pd.Timedelta(1)], [pd.Timedelta(2)], "would lose their nanoseconds"),
        (datetime.time(1, tzinfo=datetime.UTC), datetime.time(1), "a time of day with a zone"),
        ({0, 8}, {8, 0}, "it holds sets"),
        (namedtuple("P", "x y")(1, 2), namedtuple("P", "y x")(1, 2), "would lose their field names"),
        ([namedtuple("P", "x y")(1, 2)], [[1, 2]], "would lose their field names"),
        ({"tags": {0, 8}}, {"tags": [0, 8]}, "it holds sets"),
        (np.ma.array([1, 2], mask=[0, 1]), np.array([1, 2]), "would lose their masks"),
        (np.ma.array([1, 2]), np.array([1, 2]), "MATCH  table  2 rows, 1 column"),
        ([1.0, math.nan], [1.0, None], "expected NaN  actual null"),
        (np.array([1.0, math.nan]), [1.0, None], "expected NaN  actual null"),
        ([{"a": 1.0}, {"a": math.nan}], [{"a": 1.0}, {"a": None}], "expected NaN  actual null"),
    ],
)
def test_python_objects_in_a_frame_lose_nothing(expected, actual, says):
    frames = (pd.DataFrame({"c": pd.Series([cell, math.nan], dtype=object)}) for cell in (expected, actual))
    assert says in compare(*frames).summary()


def test_a_lazy_frame_whose_query_fails_is_a_bad_input(tmp_path):
    cast = pl.LazyFrame({"c": ["secret"]}).cast(pl.Int64)
    for frame in (cast, pl.scan_parquet(tmp_path / "absent.parquet")):
        summary = compare(frame, pl.DataFrame({"c": [1]})).summary()
        assert "invalid_input" in summary
        assert "the query of this LazyFrame fails" in summary
        assert "secret" not in summary
