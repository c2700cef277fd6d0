"""Mode `table`: Parquet, CSV and DataFrames, beside diffly and datacompy, both on polars."""

import functools
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks.harness import Case, Program, Row, command, in_process, script

_DATACOMPY = "datacompy==1.1.0"
_TOLERANCE = 1e-6
_LOAD = "import polars as pl\ne, a = pl.{reader}('e.{suffix}'), pl.{reader}('{actual}.{suffix}')\n"
_DIFFLY = """
from diffly import compare_frames
comparison = compare_frames(e, a, primary_key='id', abs_tol={absolute}, rel_tol=0)
assert comparison.equal() == {matches}
"""
_DATACOMPY_CODE = """
from datacompy import PolarsCompare
assert PolarsCompare(e, a, join_columns='id', abs_tol={absolute}).matches() == {matches}
"""
_ASSERT_FRAME_EQUAL = """
from polars.testing import assert_frame_equal
try:
    assert_frame_equal(e, a, check_row_order={in_order}, abs_tol={absolute}, rel_tol=0)
    assert {matches}
except AssertionError:
    assert not {matches}
"""
_DUCKDB = """
import duckdb
names = [row[0] for row in duckdb.sql("describe from 'e.parquet'").fetchall()]
counts = ', '.join(f'count_if(e."{name}" is distinct from a."{name}")' for name in names)
found = duckdb.sql(f"select {counts} from 'e.parquet' e full join 'shuffled.parquet' a on e.id = a.id")
assert sum(found.fetchall()[0]) == 10
"""


@functools.cache
def _datacompy_python() -> str:
    """datacompy needs an older pandas and polars than the other peers, so it gets its own environment."""
    folder = Path(tempfile.gettempdir()) / f"json-regress-{_DATACOMPY.replace('==', '-')}"
    python = str(folder / "bin" / "python")
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", _DATACOMPY], check=True)
        (folder / "installed").touch()
    return python


def _table(rows: int) -> Any:
    """Twelve columns: a key, five floats, two integers, two of text, a time and a flag."""
    random = np.random.default_rng(0)
    cities = pa.array([f"city-{number}" for number in range(200)])
    return pa.table(
        {
            "id": np.arange(rows),
            **{f"x{number}": random.standard_normal(rows) for number in range(4)},
            "score": random.random(rows, np.float32),
            "count": random.integers(0, 1000, rows),
            "label": random.integers(0, 10, rows, np.int32),
            "city": cities.take(random.integers(0, len(cities), rows)),
            "user": pa.array(random.integers(10**8, 10**9, rows)).cast(pa.string()),
            "at": pa.array(1_767_225_600_000_000 + random.integers(0, 10**13, rows), pa.timestamp("us")),
            "flag": random.random(rows) < 0.5,
        }
    )


def _plus(table: Any, name: str, change: Any) -> Any:
    return table.set_column(table.column_names.index(name), name, [table[name].to_numpy() + change])


def _with_ten_changed(table: Any) -> Any:
    random = np.random.default_rng(1)
    for name in ("x1", "count"):
        change = np.zeros(len(table), np.int64)
        change[random.choice(len(table), 5, replace=False)] = 1
        table = _plus(table, name, change)
    return table


def _with_noise(table: Any) -> Any:
    random = np.random.default_rng(2)
    for name in ("x0", "x2"):
        table = _plus(table, name, (random.random(len(table)) - 0.5) * _TOLERANCE)
    return table


def _shuffled(table: Any) -> Any:
    return table.take(np.random.default_rng(3).permutation(len(table)))


def _load(actual: str, suffix: str = "parquet", verb: str = "read") -> str:
    return _LOAD.format(reader=f"{verb}_{suffix}", suffix=suffix, actual=actual)


def _in_own_environment(program: Program) -> Program:
    return replace(program, argv=[_datacompy_python(), *program.argv[1:]])


def _peers(actual: str, suffix: str, matches: bool, absolute: float = 0) -> list[Program]:
    settings = {"absolute": absolute, "matches": matches}
    return [
        script("diffly", _load(actual, suffix, "scan") + _DIFFLY.format(**settings)),
        _in_own_environment(script("datacompy", _load(actual, suffix) + _DATACOMPY_CODE.format(**settings))),
    ]


def _assert_frame_equal(actual: str, matches: bool, absolute: float = 0) -> Program:
    code = _ASSERT_FRAME_EQUAL.format(in_order=actual != "shuffled", absolute=absolute, matches=matches)
    return script("polars assert_frame_equal", _load(actual) + code)


def _ours(actual: str, suffix: str, matches: bool, absolute: float = 0) -> Program:
    """With the key that the peers are given."""
    arguments = [f"e.{suffix}", f"{actual}.{suffix}", '--rule=keys=["id"]', f"--rule=absolute={absolute}"]
    prints = "MATCH" if matches else "2 of 12 columns differ"
    return command("compare", *arguments, exit_code=0 if matches else 1, prints=prints)


def parquet(folder: Path, scale: float) -> Iterator[Row]:
    table = _table(int(5_000_000 * scale))
    pq.write_table(table, folder / "e.parquet")
    pq.write_table(_with_ten_changed(table), folder / "changed.parquet")
    pq.write_table(_with_noise(table), folder / "noisy.parquet", row_group_size=300_000)
    pq.write_table(_shuffled(_with_ten_changed(table)), folder / "shuffled.parquet")
    del table
    for name, actual, matches, absolute, target, share in (
        ("Parquet, 5 M rows of 12 columns, 10 cells changed", "changed", False, 0, 4, 1 / 5),
        ("the same, with noise in two columns and other row groups", "noisy", True, _TOLERANCE, 2.5, 1 / 4),
        ("the same, shuffled, paired by key", "shuffled", False, 0, 2, 1 / 3),
        ("the same, equal", "e", True, 0, None, None),
    ):
        ours = _ours(actual, "parquet", matches, absolute)
        yield Row(name, ours, _peers(actual, "parquet", matches, absolute), target, max_memory_share=share)
        if actual != "e":
            yield Row("the same, beside polars", ours, [_assert_frame_equal(actual, matches, absolute)])
        if actual == "shuffled":
            yield Row("the same, beside DuckDB", ours, [script("a DuckDB query that counts", _DUCKDB)])


def csv(folder: Path, scale: float) -> Iterator[Row]:
    table = _table(int(2_000_000 * scale))
    options = pyarrow.csv.WriteOptions(quoting_style="none")
    for name, each in (("e", table), ("changed", _with_ten_changed(table)), ("noisy", _with_noise(table))):
        pyarrow.csv.write_csv(each, folder / f"{name}.csv", options)
    name = "CSV, 2 M rows of 12 columns, 10 cells changed"
    yield Row(name, _ours("changed", "csv", False), _peers("changed", "csv", False), target=2)
    noisy = "noisy", "csv", True, _TOLERANCE
    yield Row("the same, with noise in two columns", _ours(*noisy), _peers(*noisy))


def in_memory(folder: Path, scale: float) -> Iterator[Row]:
    table = _table(int(5_000_000 * scale))
    pq.write_table(table, folder / "e.parquet")
    pq.write_table(_with_noise(table), folder / "noisy.parquet")
    del table
    load, settings = _load("noisy"), {"absolute": _TOLERANCE, "matches": True}
    ours = f"assert json_regress.compare(e, a, keys=['id'], absolute={_TOLERANCE})"
    peers = [
        in_process("diffly", load, _DIFFLY.format(**settings)),
        _in_own_environment(in_process("datacompy", load, _DATACOMPY_CODE.format(**settings))),
    ]
    name = "polars frames, 5 M rows of 12 columns with noise, in process"
    yield Row(name, in_process("json-regress", load + "import json_regress", ours), peers, target=2)
    load = textwrap.dedent("""
        import json_regress, pandas as pd
        e, a = pd.read_parquet('e.parquet'), pd.read_parquet('noisy.parquet')
    """)
    peer = f"pd.testing.assert_frame_equal(e, a, atol={_TOLERANCE}, rtol=0)"
    peers = [in_process("pandas assert_frame_equal", load, peer, repeat=1)]
    yield Row("the same as pandas frames", in_process("json-regress", load, ours), peers)


CASES: list[Case] = [parquet, csv, in_memory]
