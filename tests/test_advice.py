"""A tolerance that a summary says would pass does pass, when it is set where the summary says."""

import re

import numpy as np
import pyarrow as pa
import pytest

from json_regress import compare

WEIGHTS = {"w": np.ones(2)}
CASES = {
    "integer column": (lambda n: pa.table({"x": [10, 20 + n]}), "x"),
    "time column": (lambda n: pa.table({"x": pa.array([n], pa.timestamp("s"))}), "x"),
    "integer field": (lambda n: pa.table({"x": [{"id": n, "score": 0.5}]}), "x"),
    "learning rate column": (lambda n: pa.table({"lr": [1e-5 + n * 1e-5]}), "lr"),
    "float column": (lambda n: pa.table({"x": [0.5 + n]}), None),
    "float lists": (lambda n: pa.table({"x": [[0.5 + n]]}), None),
    "named integers": (lambda n: {"x": np.array([10, 20 + n]), **WEIGHTS}, "x"),
    "learning rate": (lambda n: {"lr": 1e-5 + n * 1e-5, **WEIGHTS}, "lr"),
    "named floats": (lambda n: {"x": np.array([0.5 + n]), **WEIGHTS}, None),
    "lone integers": (lambda n: np.array([10, 20 + n]), None),
}


def follow_advice(expected, actual, name):
    summary = compare(expected, actual).summary()
    absolute = float(re.search(r"would pass at absolute ([\d.e+-]+)", summary)[1])
    assert ("in an override that names it" in summary) == bool(name)
    assert bool(compare(expected, actual, absolute=absolute)) == (not name)
    if name:
        assert compare(expected, actual, overrides=[{"match": name, "absolute": absolute}])


@pytest.mark.parametrize(("make", "name"), CASES.values(), ids=CASES)
def test_values(make, name):
    follow_advice(make(0), make(1), name)


@pytest.mark.parametrize(("cells", "name"), [("1\n{}", "x"), ("1.5\n{}.5", None)])
def test_csv_files(tmp_path, cells, name):
    paths = tmp_path / "expected.csv", tmp_path / "actual.csv"
    for number, path in enumerate(paths, 2):
        path.write_text(f"x\n{cells.format(number)}\n")
    follow_advice(*paths, name)
