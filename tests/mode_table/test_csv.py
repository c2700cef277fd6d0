"""CSV as people save it, and as it breaks."""

import csv
import datetime
import gzip
import io
import re
from decimal import Decimal
from unittest import mock

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from json_regress import compare
from json_regress_table.compare import numbers
from json_regress_table.formats import delimited
from tests.mode_table import reference

CLEAN = 'id,name,price\n1,"Smith, J",1.5\n2,Zoë,\n'


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("csv")

    def run(expected, actual, name="actual.csv", **rules):
        sides = []
        for side, path in ((expected, folder / "expected.csv"), (actual, folder / name)):
            if isinstance(side, str | bytes):
                path.write_bytes(side.encode() if isinstance(side, str) else side)
            sides.append(path if isinstance(side, str | bytes) else side)
        return compare(*sides, **rules)

    return run


def lines(*cells):
    return "n,c\n" + "".join(f"{n},{cell}\n" for n, cell in enumerate(cells))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "id;name;price\n1;Smith, J;1.5\n2;Zoë;\n"),
        ("a.tsv", "id\tname\tprice\n1\tSmith, J\t1.5\n2\tZoë\t\n"),
        ("a.csv", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("a.csv", CLEAN.replace("\n", "\r")),
        ("a.csv", CLEAN.encode("utf-16")),
        ("a.csv", CLEAN.strip()),
        ("a.csv", CLEAN.replace("\n", ",,\n")),
        ("a.csv", "\n,,\n" + CLEAN.replace("\n", "\n\n  \n")),
        ("a.csv", '"id","name","price"\n"1","Smith, J","1.5"\n"2","Zoë",""\n'),
        ("a.CSV.gz", gzip.compress(CLEAN.encode(), mtime=0)),
    ],
)
def test_a_file_as_people_save_it_equals_the_clean_one(run, name, content):
    assert run(CLEAN, content, name).summary() == "MATCH  table  2 rows, 3 columns\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Sales report\n" + CLEAN, "line 1: 'Sales report' seems to be a title"),
        ("\nSales report,,\n" + CLEAN, "line 2: 'Sales report' seems to be a title"),
        ("Sales, 2026\n" + CLEAN, "line 2 has 3 cells, but the header has 2; if line 1 is a title"),
        (CLEAN + "\n3,secret\n", "line 5 has 2 cells, but the header has 3"),
        (CLEAN + '3,a,"1.5\n4,b,2\n', "line 4: a quotation mark is never closed"),
        ("id,price,\n1,2,secret\n", "line 1: column 3 has cells, but no name"),
        (CLEAN + '3,"a" b,"x,""y\n', "line 4: a quotation mark is never closed"),
        (CLEAN + '3,"a" secret\n', "line 4 has 2 cells, but the header has 3"),
        ("id,id\n1,2\n", "is repeated, in column 2"),
        (CLEAN.encode("latin-1"), "line 3: the text is not valid UTF-8"),
        ("\n\n", "there is no header"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-6], "cut or damaged"),
    ],
)
def test_a_broken_file_is_an_error_even_against_itself(run, content, message):
    for rules in ({}, {"ignore": ["price"]}):
        report = run(content, content, **rules)
        assert report.status == "error"
        assert "expected.csv: " in report.summary()
        assert message in report.summary()
        assert "secret" not in report.summary()


def test_respelled_numbers_are_equal_and_counted(run):
    expected, actual = lines("1.50", "100", "0", "", "2"), lines("1.5", "1e2", "-0.0", "", "2")
    assert "spelled another way in 3 cells" in run(expected, actual).summary()
    for rules in ({}, {"unordered": True}, {"keys": ["n"]}, {"absolute": 0.1}):
        report = run(expected, actual, **rules)
        assert (report.status, report["statistics"]["respelled_cells"]) == ("match", 3)
    assert not run(expected, actual, text_columns=["c"])
    assert not run(lines("1.50"), lines("1.5"), keys=["c"])


@pytest.mark.parametrize("stray", ["007", "n/a", "+1", " 1", "1_000"])
def test_one_cell_that_is_no_plain_number_makes_the_column_text(run, stray):
    report = run(lines("1.50", stray), lines("1.5", stray), absolute=1)
    assert "compared as text, since row 2 of expected is not a plain number" in report.summary()


@pytest.mark.parametrize(
    ("expected", "actual", "error"),
    [
        ("9007199254740993", "9007199254740992", 1),
        ("9007199254740993.0", "9007199254740992", 1),
        ("0.1", "0.10000000000000000001", 1e-20),
        ("1e-329", "0", 0),
        ("1e320", "2e320", "Infinity"),
    ],
)
def test_digits_that_a_double_would_lose_still_count(run, expected, actual, error):
    details = run(lines(expected), lines(actual))["findings"][0]["details"]
    assert details["worst"]["absolute_error"] == error
    if details["passing_absolute"] is not None:
        assert run(
            lines(expected),
            lines(actual),
            overrides=[{"match": "c", "absolute": details["passing_absolute"]}],
        )


def test_a_column_of_integers_stays_exact(run):
    assert not run(lines(1000, 5), lines(1001, 5), relative=0.1)
    assert run(lines(1000, 5), lines(1001, 5), overrides=[{"match": "c", "absolute": 1}])
    assert run(lines(1000, 5.5), lines(1001, 5.5), relative=0.1)


@pytest.mark.parametrize("rules", [{}, {"keys": ["n"]}, {"unordered": True}])
def test_integers_stay_exact_when_they_are_written_with_a_point(run, rules):
    for expected in (lines(1000, 5), lines("1000.0", "5.00")):
        assert run(expected, lines("1001.0", "5.0"), relative=0.1, **rules).status == "mismatch"
        assert run(expected, lines("1001.0", "5.0"), overrides=[{"match": "c", "absolute": 1}], **rules)
    assert run(lines(*["1.0"] * 99, "1.0"), lines(*["1.0"] * 99, "1.001"), relative=0.1, **rules)
    assert run(lines("1e20"), lines("101e18"), relative=0.1, **rules)


@pytest.mark.parametrize(("cell", "kind"), [("1e-60", "float32"), ("-0.00000001", "float16")])
def test_a_tiny_number_is_not_zero(run, cell, kind):
    table = pa.table({"n": [0, 1], "c": pa.array([0.5, 0.0]).cast(kind)})
    (finding,) = run(lines(0.5, cell), table, relative=0.1)["findings"]
    assert finding["details"]["passing_absolute"] == abs(float(cell))
    assert run(lines(0.5, cell), table, absolute=1e-6)
    assert run(lines(0.5, "-0.0e-12"), table)


@pytest.mark.parametrize("name", ["old", "new"])
def test_text_columns_takes_either_name_of_a_renamed_column(run, name):
    report = run("new\n1.10\n", "old\n1.1\n", rename={"old": "new"}, text_columns=[name])
    assert report.status == "mismatch"
    assert "selected nothing" not in report.summary()


def test_in_tsv_marks_that_quote_nothing_are_text(run):
    text = 'x\ty\n"Hello"\t1\n'
    assert run(pa.table({"x": ['"Hello"'], "y": [1]}), text, "a.tsv")
    assert run("x,y\nHello,1\n", text, "a.tsv").status == "mismatch"
    assert run(text, text, "a.tsv").status == "mismatch"


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_tsv_that_is_quoted_keeps_its_cells(run, quoting):
    frame = pd.DataFrame({"x": ['"Hello"', "Hello", "a\tb", "a\nb", '5"', '"', ""], "y": range(7)})
    assert run(frame, frame.to_csv(sep="\t", index=False, quoting=quoting), "a.tsv")


@pytest.mark.parametrize("position", [0, 1, 2])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\n\n"])
def test_stray_marks_in_an_ignored_tsv_column_hide_no_rows(tmp_path, position, line_end):
    for name, middle in (("e.tsv", "6"), ("a.tsv", "9")):
        rows = [["id", "n"], ["1", "5"], ["2", middle], ["3", "7"]]
        for row, text in zip(rows, ["text", '"sk-open', "b", 'close"'], strict=True):
            row.insert(position, text)
        (tmp_path / name).write_text("".join("\t".join(row) + line_end for row in rows), newline="")
    report = compare(tmp_path / "e.tsv", tmp_path / "a.tsv", ignore=["text"])
    assert report.status == "error"
    assert "column 'text'" in report.summary()
    assert "sk-open" not in report.summary()
    beside = compare(tmp_path / "e.tsv", tmp_path / "a.tsv", ignore=["n"])
    assert "may be text" in beside.summary() and "\\t9" not in beside.to_json()
    assert compare(tmp_path / "e.tsv", tmp_path / "a.tsv").status == "mismatch"


def test_a_short_row_between_stray_marks_shows_no_ignored_cell(tmp_path):
    for name, word in (("e.tsv", "foo"), ("a.tsv", "bar")):
        (tmp_path / name).write_text(f'id\tnote\ttoken\n1\t"open\tsk-1\n9\t{word}\n2\tclose"\tsk-2\n')
    report = compare(tmp_path / "e.tsv", tmp_path / "a.tsv", ignore=["token"])
    assert report.status == "error" and "sk-1" not in report.to_json()


def test_an_ignored_tsv_column_may_hold_quoted_lines(run):
    frame = pd.DataFrame({"id": [1, 2], "text": ["a\nb", "a\tb\nc\nd"], "n": [5, 6]})
    assert run(frame, frame.to_csv(sep="\t", index=False), "a.tsv", ignore=["text"])
    doubtful = 'id\ttext\tn\n1\t"a\t5\n2\tb"\t5\n'
    assert run(frame[:1], doubtful, "a.csv", ignore=["text"])


@pytest.mark.parametrize("cell", ["Smith, J", "#tag"], ids=["Excel", "DuckDB"])
@pytest.mark.parametrize("other", ["plain", "a, #b"])
def test_marks_in_tsv_are_kept_whatever_the_other_cells_hold(run, cell, other):
    text = f'x\ty\n"{cell}"\t1\n{other}\t2\n'
    with_marks, without = (pa.table({"x": [each, other], "y": [1, 2]}) for each in (f'"{cell}"', cell))
    assert run(with_marks, text, "a.tsv")
    assert run(without, text, "a.tsv").status == "mismatch"
    assert run(without, text, "a.csv")


@pytest.mark.parametrize("value", [1, 1.5, True, Decimal("1.5"), datetime.date(2026, 1, 2), datetime.time(3)])
def test_na_is_null_in_a_type_that_has_no_such_value(run, value):
    assert run(pa.table({"n": [0, 1], "c": [value, None]}), lines(value, "NA"))
    assert run(pa.table({"n": [0, 1], "c": [value, value]}), lines(value, "NA")).status == "mismatch"


@pytest.mark.parametrize(("value", "text"), [("a", "NA"), (b"a", b"NA")])
def test_na_is_a_value_among_text(run, value, text):
    assert run(pa.table({"n": [0, 1], "c": [value, text]}), lines("a", "NA"))
    assert run(pa.table({"n": [0, 1], "c": [value, None]}), lines("a", "NA")).status == "mismatch"


def test_a_mark_that_is_text_swallows_no_rows(run):
    table = pa.table({"x": ['"open', "between", 'say "x" now'], "y": [1, 2, 3]})
    assert run(table, 'x\ty\n"open\t1\nbetween\t2\nsay "x" now\t3\n', "a.tsv")


@pytest.mark.parametrize(
    ("header", "names"),
    [
        ('"a" x;b', ['"a" x', "b"]),
        ('a;"b" x', ["a", '"b" x']),
        ('"a";"b, c, d, e"', ["a", "b, c, d, e"]),
        ('a;"b, c, d, e"', ["a", "b, c, d, e"]),
        ('"5"",\nwide";b', ['5",\nwide', "b"]),
        ('"say ""a"", é";b', ['say "a", é', "b"]),
    ],
)
def test_a_header_is_quoted_like_any_row(run, header, names):
    assert run(header + "\n1;2\n", pa.table([[1], [2]], names=names))


def test_in_a_single_column_an_empty_line_is_a_null(run):
    assert run("c\n1\n\n2\n", 'c\n1\n""\n2\n')
    assert not run("c\n1\n\n2\n", "c\n1\n2\n\n")
    assert run("c\na;b\nc;d\n", "c\na;b\nc;d\n", delimiter=",")


def test_text_is_read_as_the_type_of_the_other_side(run):
    moment = datetime.datetime(2026, 1, 2, 3, 4, 5, 600)
    table = pa.table(
        {
            "id": [1, 2**62 + 1, 3],
            "f32": pa.array([0.1, None, float("inf")], "float32"),
            "money": [Decimal("1.10"), None, Decimal("-2.00")],
            "flag": [True, False, None],
            "name": ["007", "", None],
            "day": [moment.date()] * 3,
            "time": [moment.time()] * 3,
            "at": [moment] * 3,
            "utc": [moment.replace(tzinfo=datetime.UTC)] * 3,
        }
    )
    for text in (table.to_pandas().to_csv(index=False), pl.from_arrow(table).write_csv()):
        for rules in ({}, {"keys": ["id"]}, {"unordered": True}):
            report = run(text, table, **rules)
            assert report, report.summary()
        assert not run(text.replace(str(2**62 + 1), str(2**62)), table)


def test_text_is_not_rounded_to_meet_a_float_unless_it_is_a_fraction(run):
    for cell, value, kind in (("9007199254740993", 2.0**53, "float64"), ("1e50", float("inf"), "float32")):
        table = pa.table({"n": [0], "c": pa.array([value], kind)})
        assert run(lines(cell), table).status == "mismatch"
        assert run(lines(f"{value:.0f}"), table)


@pytest.mark.parametrize(
    ("cell", "value", "kind", "status"),
    [
        ("123456790", 123456792.0, pa.float32(), "match"),
        ("123456791", 123456792.0, pa.float32(), "mismatch"),
        (2**128 + 1, Decimal(1), pa.decimal128(38, 0), "mismatch"),
        (2**126 + 1, Decimal(1), pa.decimal128(38, 2), "mismatch"),
        ("-999.990", Decimal("-999.99"), pa.decimal128(5, 2), "match"),
        ("0.05", Decimal("0.05"), pa.decimal128(2, 2), "match"),
        ("1970-01-01 00:00:00.001000", 1, pa.timestamp("ms"), "match"),
        ("1970-01-01T01:00:00.000001000+01:00", 1, pa.timestamp("us", "UTC"), "match"),
        ("1970-01-01 00:00:00.001001", 1, pa.timestamp("ms"), "mismatch"),
    ],
)
def test_text_equals_the_value_that_it_spells_and_no_other(run, cell, value, kind, status):
    assert run(lines(cell), pa.table({"n": [0], "c": pa.array([value], kind)})).status == status


@settings(max_examples=60)
@given(st.data(), st.sampled_from(",;\t|"), st.integers(1, 30))
def test_no_character_of_a_cell_is_dropped(run, data, delimiter, block_bytes):
    as_written = ['"Stop" he said', '""a', '"a" "b"', '5"', 'a "b" c', "\ufeffa", "a"]
    values = {cell: cell for cell in as_written} | {'"a"': "a", '"x\n""y"" z"': 'x\n"y" z'}
    cells = st.sampled_from(sorted(values))
    rows = data.draw(st.lists(st.tuples(cells, cells), min_size=1, max_size=6))
    text = "".join(delimiter.join(row) + "\n" for row in [("x", "y"), *rows])
    table = pa.table({name: [values[row[at]] for row in rows] for at, name in enumerate("xy")})
    with mock.patch.object(delimited, "_BLOCK_BYTES", block_bytes):
        report = run(text, table)
    assert report, report.summary()


@pytest.mark.parametrize("cell", ["07", "7.5", "seven"])
def test_text_that_is_not_of_the_other_type_is_named(run, cell):
    summary = run(lines(1, 2, cell), pd.DataFrame({"n": [0, 1, 2], "c": [1, 2, 7]})).summary()
    assert "expected text, actual int64; row 3 of expected is not of" in summary


@settings(max_examples=60)
@given(
    st.lists(st.lists(st.text('a,;"\n\r é', max_size=4), min_size=2, max_size=2).filter(any), max_size=8),
    st.sampled_from(",;\t"),
    st.integers(1, 30),
)
def test_any_cells_survive_any_cut_into_blocks(run, rows, delimiter, block_bytes):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([["x", "y"], *rows])
    table = pa.table({name: pa.array([row[at] for row in rows], "string") for at, name in enumerate("xy")})
    with mock.patch.object(delimited, "_BLOCK_BYTES", block_bytes):
        report = run(text.getvalue(), table)
    assert report, report.summary()


@settings(max_examples=60)
@given(st.data(), st.integers(1, 30), st.integers(1, 30))
def test_two_files_differ_in_the_right_rows_wherever_the_blocks_end(run, data, block_bytes, piece_bytes):
    # A quotation mark inside a cell that is not quoted is a plain character, and upsets the count of them.
    values = {"a": "a", "bb": "bb", '5"': '5"', '"x\ny"': "x\ny", '"x\n,\ny"': "x\n,\ny", '"a"': "a"}
    expected = data.draw(st.lists(st.sampled_from(sorted(values)), max_size=10))
    actual = expected[data.draw(st.integers(0, 1)) :] + data.draw(st.lists(st.just("a"), max_size=1))
    if actual:
        actual[data.draw(st.integers(0, len(actual) - 1))] = data.draw(st.sampled_from(sorted(values)))
    with mock.patch.multiple(delimited, _BLOCK_BYTES=block_bytes, _PIECE_BYTES=piece_bytes):
        report = run(lines(*expected).strip(), lines(*actual), max_samples=100, memory_mb=1)
    rows = [[{"c": values[cell]} for cell in side] for side in (expected, actual)]
    pairs = [(row, row) for row in range(min(map(len, rows)))]
    assert reference.reported(report) == reference.differences(*rows, pairs)


def test_the_rows_choose_between_two_delimiters_in_the_header(run):
    assert run("price, EUR;count\n1;2\n", '"price, EUR",count\n1,2\n')


def test_a_line_that_names_the_delimiter_is_named(run):
    assert "'sep=' seems to be a title" in run("sep=;\na;b\n1;2\n", "a,b\n1,2\n").summary()


@pytest.mark.parametrize("at", [0, 1, 2])
@pytest.mark.parametrize("rules", [{}, {"keys": ["id"]}, {"unordered": True}])
def test_a_row_of_nulls_is_a_row_on_request(run, at, rules):
    rules = rules | {"skip_empty_rows": False}
    rows = [{"id": "a", "x": 1.5}, {"id": "b", "x": 2.5}]
    without = pl.DataFrame(rows)
    frame = pl.DataFrame([*rows[:at], {"id": None, "x": None}, *rows[at:]])
    for text in (frame.write_csv(), frame.to_pandas().to_csv(index=False)):
        assert run(text, frame, **rules)
        assert run(text, without, **rules).status == "mismatch"
        assert run(without.write_csv(), text, **rules).status == "mismatch"


def test_the_empty_rows_of_a_spreadsheet_are_skipped_and_counted(run):
    report = run(CLEAN, CLEAN + ",,\n,,\n")
    assert report and "skipped 2 rows of empty cells in actual" in report.summary()
    assert not run("c\n1\n2\n", "c\n1\n\n2\n")


@pytest.mark.parametrize("rules", [{}, {"keys": ["id"]}, {"unordered": True}])
@pytest.mark.parametrize(("line", "count"), [("\n2", 1), ("\n", 2)])
def test_empty_rows_between_others_are_skipped_only_on_request(run, rules, line, count):
    gaps = CLEAN.replace(line, "\n,," + line)
    report = run(CLEAN, gaps, **rules)
    assert report.status == ("error" if "keys" in rules and count == 2 else "mismatch")
    assert "skip_empty_rows=true" in report.summary()
    assert run(CLEAN, gaps, skip_empty_rows=True, **rules)


@settings(max_examples=60)
@given(st.lists(st.sampled_from([None, None, "a"]), max_size=12), st.integers(1, 12), st.integers(1, 30))
def test_only_trailing_empty_rows_are_skipped_wherever_the_blocks_end(run, cells, block_bytes, piece_bytes):
    text = pd.DataFrame({"x": cells, "y": cells}).to_csv(index=False)
    rest = cells.copy()
    while rest and rest[-1] is None:
        rest.pop()
    table = pa.table({name: pa.array(rest, "string") for name in "xy"})
    with mock.patch.multiple(delimited, _BLOCK_BYTES=block_bytes, _PIECE_BYTES=piece_bytes):
        report = run(text, table)
        assert report, report.summary()
        assert run(text, text)["statistics"]["paired_rows"] == len(rest)
        assert bool(run(text, text.replace("\n,\n", "\n"))) == (None not in rest)
    assert report["statistics"].get("empty_rows", {}).get("expected", 0) == len(cells) - len(rest)
    assert report["statistics"].get("null_rows", {}).get("expected", 0) == rest.count(None)


NEARLY_NUMBERS = st.text("-0.19e+/:é", max_size=5) | st.sampled_from(
    ["1" * 80, "1" * 81, "1" + "x" * 128 + "1"]
)


@given(st.lists(NEARLY_NUMBERS | st.none(), min_size=1, max_size=9), st.integers(0, 2))
def test_the_screen_for_numbers_agrees_with_the_patterns(texts, start):
    cells = pa.array(["-"] * start + texts, pa.large_string())[start:]
    for pattern in (numbers._WHOLE, numbers._PLAIN):
        wanted = [at for at, text in enumerate(texts) if text is not None and not re.fullmatch(pattern, text)]
        assert numbers._misfits(cells, pattern).tolist() == wanted


def test_the_first_cell_that_is_no_number_is_found_among_many_blocks(run):
    cells = [f"{number}.5" for number in range(140_000)]
    changed = ["0.50", *cells[1:]]
    with mock.patch.object(delimited, "_BLOCK_BYTES", 1 << 16):
        assert run(lines(*cells), lines(*changed), jobs=2)
        changed[90_000] = changed[130_000] = "n/a"
        (finding,) = run(lines(*cells), lines(*changed), jobs=2)["findings"]
    assert finding["details"]["stray"] == {"side": "actual", "row": 90_001}


def test_a_frame_that_ends_in_a_row_of_nulls_matches_its_own_csv(tmp_path):
    frame = pd.DataFrame({"a": [1.5, None], "b": [2.5, None]})
    frame.to_csv(tmp_path / "a.csv", index=False)
    assert compare(frame, tmp_path / "a.csv") and compare(tmp_path / "a.csv", frame)
    assert not compare(frame.fillna(0), tmp_path / "a.csv")


def test_the_empty_rows_of_one_column_are_skipped_only_on_request(run):
    assert not run("y\n1\n", 'y\n1\n""\n')
    assert run("y\n1\n2\n", 'y\n1\n""\n2\n\n', skip_empty_rows=True)
