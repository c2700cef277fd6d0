"""Any change to one leaf's value, dtype or shape is never a match, wherever the leaf lies."""

import dataclasses
import datetime
import tempfile
from collections import namedtuple
from pathlib import Path

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from json_regress import compare
from tests.values.conftest import Baselines

DTYPES = ["bool", "int8", "uint8", "int64", "float16", "float32", "float64", "complex128", "U3", "M8[D]"]
DTYPES += [ml_dtypes.bfloat16]
SHAPES = [(), (1,), (2,), (1, 2), (2, 1), (0,), (0, 2)]
NO_EFFECT = [
    {},
    {"ignore_paths": ["$..none"]},
    {"relative_l2": 1e-9},
    {"equal_nan": True, "allow_extra": ["/no"]},
]

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass
class Record:
    before: object
    held: object


def ones(shape, dtype):
    return np.ones(shape, "int8").astype(dtype)


@st.composite
def changed_arrays(draw):
    shapes = draw(st.lists(st.sampled_from(SHAPES), min_size=2, max_size=2, unique=True))
    dtypes = draw(st.lists(st.sampled_from(DTYPES), min_size=2, max_size=2, unique=True))
    array = ones(shapes[0], dtypes[0])
    changes = [ones(shapes[1], dtypes[0]), ones(shapes[0], dtypes[1])]
    if array.size:
        changes.append(array.copy())
        changes[-1].flat[-1] = np.zeros((), "int8").astype(dtypes[0])
    return array, draw(st.sampled_from(changes))


def two_of(strategy):
    return st.lists(strategy, min_size=2, max_size=2, unique=True).map(tuple)


def numbers_of(dtypes):
    return tuple(np.dtype(dtype).type(1) for dtype in dtypes)


def with_private(record, held):
    record._held = held
    return record


TEXT = st.text("ab.$0", max_size=3)
CHANGED_LEAVES = st.one_of(
    changed_arrays(),
    changed_arrays(),
    *map(two_of, [TEXT, st.dates(), st.datetimes(), st.integers(), st.binary(max_size=2)]),
    two_of(st.sampled_from(["int8", "int64", "float32", "float64"])).map(numbers_of),
    two_of(st.frozensets(st.integers(0, 3))),
    two_of(st.floats(-9, 9, width=16)),
)
BESIDE = st.sampled_from(
    [None, "text", 1, 0.5, [1, 2], {}, datetime.date(2026, 1, 2), ones(2, "float32"), [{"n": 1}] * 600]
)


@st.composite
def changed_values(draw):
    """Two values that are the same but for one leaf, built from that leaf outwards."""
    sides = draw(CHANGED_LEAVES)
    for _ in range(draw(st.integers(0, 4))):
        other, key, position = draw(BESIDE), draw(TEXT), draw(st.integers(0, 12))
        wrap = draw(
            st.sampled_from(
                [
                    lambda held, other, key, position: {key: held, "other": other},
                    lambda held, other, key, position: [*["x"] * position, held, other],
                    lambda held, other, key, position: Record(other, held),
                    lambda held, other, key, position: Pair(held, other),
                    lambda held, other, key, position: with_private(Record(other, key), held),
                ]
            )
        )
        sides = [wrap(side, other, key, position) for side in sides]
    return sides


def rules_for(value, rules):
    """Rules for arrays are an error for a value that has none."""
    return rules if compare(value, value, **rules) else {}


@settings(max_examples=150)
@given(changed_values(), st.sampled_from(NO_EFFECT))
def test_a_changed_leaf_is_a_mismatch(values, rules):
    expected, actual = values
    assert compare(expected, expected)
    assert compare(expected, actual, **rules_for(expected, rules)).status == "mismatch"


@settings(max_examples=40)
@given(
    st.data(), st.sampled_from([".csv", ".parquet", ".safetensors"]), st.sampled_from(["$..none", "/cell/x"])
)
def test_a_changed_cell_or_metadata_is_a_mismatch_under_a_project_file(tmp_path_factory, data, suffix, path):
    folder = tmp_path_factory.mktemp("changed")
    rules = f'[tool.json-regress]\nignore_paths = ["{path}", "$..token"]\nignore = ["*.token", "cel"]\n'
    (folder / "pyproject.toml").write_text(rules)
    name = data.draw(st.sampled_from(["cell", "tokens", "token.count", "my_token", "none_left"]))
    cells = data.draw(two_of(st.text("ab", min_size=1, max_size=2)))
    files = [folder / f"{side}{suffix}" for side in "ea"]
    for file, cell in zip(files, cells, strict=True):
        table = pa.table({"n": [1, 2], name: ["a", cell], "token": [cell, cell]})
        if suffix == ".safetensors":
            save_file({"n": ones(2, "int8")}, file, {name: cell, "token": cell})
        else:
            (pyarrow.csv.write_csv if suffix == ".csv" else pyarrow.parquet.write_table)(table, file)
    report = compare(*files, project_file=folder / "pyproject.toml")
    assert (report.status, report["findings_total"]) == ("mismatch", 1)


@settings(max_examples=60)
@given(changed_values(), st.sampled_from(NO_EFFECT))
def test_a_changed_leaf_fails_against_the_baseline(values, rules):
    expected, actual = values
    rules = rules_for(expected, rules)
    with tempfile.TemporaryDirectory() as folder:
        baselines = Baselines(Path(folder))
        baselines.write(expected, **rules)
        assert baselines.check(expected, **rules)
        assert not baselines.check(actual, **rules)
