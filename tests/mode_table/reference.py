"""A plain row-by-row comparison of tables, and strategies for the tables to try it on."""

import datetime
import math
from decimal import Decimal

import pyarrow as pa
from hypothesis import strategies as st

_FLOATS = st.sampled_from([0.0, -0.0, 1.0, 1.25, 1.5, -3.0, 1024.0, math.nan, math.inf, -math.inf])
_TEXTS = st.sampled_from(["", "a", "b", "é", "a,b", "1"])
_MOMENT = datetime.datetime(2026, 1, 1)


def _nullable(values):
    return st.one_of(values, values, values, st.none())


_VECTORS = st.lists(_nullable(_FLOATS), max_size=3)
_RECORDS = st.fixed_dictionaries({"x": _nullable(_FLOATS), "n": _nullable(st.integers(0, 2)), "t": _TEXTS})
_RECORD = pa.struct([("x", pa.float64()), ("n", pa.int8()), ("t", pa.string())])
FLAT = [
    (pa.float64(), _FLOATS),
    (pa.float32(), _FLOATS),
    (pa.int64(), st.sampled_from([0, 1, -1, 2**53, 2**53 + 1, 2**63 - 1, -(2**63)])),
    (pa.uint64(), st.sampled_from([0, 1, 2**64 - 1, 2**64 - 2])),
    (pa.int8(), st.integers(-128, 127)),
    (pa.bool_(), st.booleans()),
    (pa.string(), _TEXTS),
    (pa.dictionary(pa.int8(), pa.string()), _TEXTS),
    (pa.binary(), st.sampled_from([b"", b"\xff", b"a"])),
    (pa.decimal128(38, 2), st.sampled_from(["0", "0.01", "-1.5", "9" * 36]).map(Decimal)),
    (pa.date32(), st.integers(0, 2).map(lambda days: _MOMENT.date() + datetime.timedelta(days))),
    (pa.timestamp("us"), st.integers(0, 2).map(lambda us: _MOMENT + datetime.timedelta(microseconds=us))),
]
NESTED = [
    (pa.list_(pa.float32()), _VECTORS),
    (pa.large_list(pa.list_(pa.float64())), st.lists(_nullable(_VECTORS), max_size=2)),
    (_RECORD, _RECORDS),
    (pa.list_(_RECORD), st.lists(_nullable(_RECORDS), max_size=2)),
    (pa.map_(pa.string(), pa.int8()), st.lists(st.tuples(_TEXTS, st.integers(0, 1)), max_size=2)),
]


@st.composite
def tables(draw):
    """Two tables of one schema. The second is the first with a few cells changed, and rows added or taken."""
    kinds = draw(st.lists(st.sampled_from(FLAT + NESTED), min_size=1, max_size=3))
    schema = pa.schema([(f"c{at}", kind) for at, (kind, _) in enumerate(kinds)])
    row = st.fixed_dictionaries({f"c{at}": _nullable(values) for at, (_, values) in enumerate(kinds)})
    expected = draw(st.lists(row, max_size=9))
    actual = [dict(each) for each in expected]
    for _ in range(draw(st.integers(0, 3)) if actual else 0):
        name = draw(st.sampled_from(schema.names))
        draw(st.sampled_from(actual))[name] = draw(row)[name]
    if draw(st.integers(0, 3)) == 0:
        actual = actual[draw(st.integers(0, 1)) :] + draw(st.lists(row, max_size=2))
    return pa.Table.from_pylist(expected, schema), pa.Table.from_pylist(actual, schema)


def same(expected, actual, absolute=0.0):
    if isinstance(expected, list | tuple) and isinstance(actual, list | tuple):
        pairs = zip(expected, actual, strict=False)
        return len(expected) == len(actual) and all(same(e, a, absolute) for e, a in pairs)
    if isinstance(expected, dict) and isinstance(actual, dict):
        return all(same(expected[name], actual[name], absolute) for name in expected)
    if isinstance(expected, float) and isinstance(actual, float):
        both_nan = math.isnan(expected) and math.isnan(actual)
        return both_nan or expected == actual or abs(expected - actual) <= absolute
    return expected == actual


def pair_rows(expected, actual, names):
    """Each row of `expected` with the first free row of `actual` that is equal in these columns."""
    free, pairs = list(range(len(actual))), []
    for index, row in enumerate(expected):
        for other in free:
            if all(same(row[name], actual[other][name]) for name in names):
                pairs.append((index, other))
                free.remove(other)
                break
    return pairs


def has_repeated_key(rows, keys):
    return any(pair_rows([row], rows[:index], keys) for index, row in enumerate(rows))


def differences(expected, actual, pairs, absolute=0.0):
    """The rows, counted from 1, that differ in each column, are missing, or are unexpected."""
    found = {
        "missing_rows": sorted({*range(1, len(expected) + 1)} - {e + 1 for e, _ in pairs}),
        "unexpected_rows": sorted({*range(1, len(actual) + 1)} - {a + 1 for _, a in pairs}),
    }
    for name in expected[0] if expected else ():
        found[name] = [e + 1 for e, a in pairs if not same(expected[e][name], actual[a][name], absolute)]
    return {name: rows for name, rows in found.items() if rows}


def reported(report):
    """The same, from a report that lists every sample."""
    assert report.status != "error", report.summary()
    found = {}
    for finding in report["findings"]:
        details = finding["details"]
        rows = [sample["row"] for sample in details["samples"]]
        assert len(rows) == details.get("mismatched", details.get("count"))
        found[finding["location"].get("column", finding["code"])] = rows
    return found
