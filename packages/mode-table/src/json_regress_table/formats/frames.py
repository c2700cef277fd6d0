"""pandas, polars and pyarrow tables in memory. No library is imported here: the value's own is loaded."""

import datetime
import itertools
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from json_regress.plugin import Failure, Source
from json_regress_table.formats import metadata
from json_regress_table.formats.signs import library_of
from json_regress_table.model.metadata import Metadata
from json_regress_table.model.table import Held, Ignores, Table, columns_of
from json_regress_table.rules import TableRules

_KINDS: dict[Any, str] = {
    bool | np.bool_: "bools",
    int | float | Decimal | np.integer | np.floating: "numbers",
    str: "text",
    datetime.datetime: "datetimes",
    list | tuple | np.ndarray: "lists",
    set | frozenset: "sets",
    datetime.timedelta: "durations",
    dict: "dicts",
}


def read_frame(source: Source, rules: TableRules, ignores: Ignores) -> Table:
    value, library = source.value, library_of(source.value)
    if library is None:
        cause = f"a {type(value).__name__} is not a table: pass a pandas, polars or pyarrow one"
        raise source.failure("invalid_input", cause)
    if library == "pyarrow":
        fields, arrays = list(value.schema), value.columns
        stated = metadata.of_schema(value.schema)
    else:
        stated = metadata.of_frame(source, rules) if library == "pandas" else Metadata()
        if hasattr(type(value), "collect"):
            value = _collected(source)
        series = _pandas_columns(value) if library == "pandas" else ((each.name, each) for each in value)
        fields, arrays = [], []
        for name, each in series:
            arrays.append(pa.nulls(len(value)) if ignores(name) else _to_arrow(source, name, each, library))
            fields.append(pa.field(name, arrays[-1].type))
    columns = columns_of(source, fields, ignores)
    chunks = (array.chunks if isinstance(array, pa.ChunkedArray) else [array] for array in arrays)
    pieces = dict(zip(columns, chunks, strict=True))
    held = Held(len(value), {name: each.copy for name, each in pieces.items()})
    for field in fields:
        if metadata.has_order(field.type):
            stated = stated.with_entries(metadata.category_orders(field.name, pieces[field.name]))
    return Table(source, columns, [held], metadata=stated)


def _collected(source: Source) -> Any:
    try:
        return source.value.collect()
    except (sys.modules["polars"].exceptions.PolarsError, OSError) as error:
        # The library's own message may quote a cell.
        cause = f"the query of this LazyFrame fails with {type(error).__name__}; call `collect` to see why"
        raise source.failure("invalid_input", cause) from None


def _pandas_columns(frame: Any) -> Iterator[tuple[str, Any]]:
    """The columns, and then each level of the index under the name that `to_parquet` gives it."""
    names = [str(name) for name in frame.columns]
    yield from zip(names, (series for _, series in frame.items()), strict=True)
    index, pandas = frame.index, sys.modules["pandas"]
    if (
        isinstance(index, pandas.RangeIndex)
        and index.name is None
        and index.equals(pandas.RangeIndex(len(index)))
    ):
        return
    for level, name in enumerate(index.names):
        is_named = name is not None and str(name) not in names
        yield str(name) if is_named else f"__index_level_{level}__", index.get_level_values(level)


def _to_arrow(source: Source, name: str, series: Any, library: str) -> Any:
    def refusal(cause: str) -> Failure:
        message = f"column {name!r} cannot be compared: {cause}; convert it or `ignore` it"
        return source.failure("invalid_input", message, column=name)

    if library == "polars" and "Object" in str(series.dtype):
        raise refusal("it holds Python objects")
    try:
        return series.to_arrow() if library == "polars" else _from_pandas(series)
    except _Lossy as error:
        raise refusal(str(error)) from None
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        # The library's own message would quote a cell.
        raise refusal(f"Arrow has no type for its {series.dtype} values ({type(error).__name__})") from None


class _Lossy(Exception):
    """pyarrow would convert some Python objects in a way that makes unequal ones equal."""


def _from_pandas(series: Any) -> Any:
    if series.dtype == "category":
        _check_objects(series.dtype.categories.tolist())
    if series.dtype != object:
        return pa.array(series, from_pandas=True)
    # Only a whole cell is missing to pandas. A NaN within one, as in an embedding, is a value.
    cells = series.to_numpy(na_value=None).tolist()
    _check_objects(cells)
    return pa.array(cells, from_pandas=False)


def _check_objects(values: Sequence[Any]) -> None:
    """Refuse the objects of a column, or of a place within its cells, if one Arrow type would change any.

    Among dates a datetime would lose its time, and among floats `True` would become 1.0.
    """
    pandas = sys.modules["pandas"]
    classes = set(map(type, values)) - {type(None)}
    kinds = {
        next((name for kind, name in _KINDS.items() if issubclass(each, kind)), each.__name__)
        for each in classes
    }
    if kinds == {"datetimes"}:
        moments = _instances(values, datetime.datetime)
        kinds = {"datetimes with a zone" if each.tzinfo else "datetimes" for each in moments}
    if len(kinds) > 1:
        raise _Lossy(f"it mixes {' and '.join(sorted(kinds))}")
    if kinds == {"sets"}:
        raise _Lossy("it holds sets, which would become lists in no fixed order")
    if kinds == {"lists"}:
        if any(hasattr(each, "_fields") for each in classes):
            raise _Lossy("its named tuples would lose their field names")
        if any(map(np.ma.is_masked, _instances(values, np.ma.MaskedArray))):
            raise _Lossy("its arrays would lose their masks")
        # The elements of a numpy array have one type already, so its first stands for all but objects.
        arrays = (each if each.dtype == object else each.flat[:1] for each in _instances(values, np.ndarray))
        _check_objects(list(itertools.chain(*_instances(values, list | tuple), *arrays)))
    elif kinds == {"dicts"}:
        fields = defaultdict(list)
        for record in _instances(values, dict):
            for key, member in record.items():
                fields[key].append(member)
        for members in fields.values():
            _check_objects(members)
    elif kinds == {"time"} and any(each.tzinfo for each in _instances(values, datetime.time)):
        raise _Lossy("Arrow has no type for a time of day with a zone")
    elif pandas.Timestamp in classes or pandas.Timedelta in classes:
        times = _instances(values, pandas.Timestamp | pandas.Timedelta)
        if any(each.unit == "ns" and each.value % 1000 for each in times):
            raise _Lossy("its times are Python objects, which would lose their nanoseconds")


def _instances(values: Sequence[Any], kind: Any) -> Iterator[Any]:
    return (value for value in values if isinstance(value, kind))
