"""pandas, polars and pyarrow tables in memory. No library is imported here: the value's own is loaded."""

import datetime
import itertools
import math
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from json_regress.plugin import Failure, Source
from json_regress_table.formats.signs import library_of
from json_regress_table.model.table import Held, Ignores, Table, columns_of

_KINDS: dict[Any, str] = {
    bool | np.bool_: "bools",
    int | float | Decimal | np.integer | np.floating: "numbers",
    str: "text",
    datetime.datetime: "datetimes",
    list | tuple | np.ndarray: "lists",
    dict: "dicts",
}


def read_frame(source: Source, ignores: Ignores) -> Table:
    value, library = source.value, library_of(source.value)
    if library is None:
        cause = f"a {type(value).__name__} is not a table: pass a pandas, polars or pyarrow one"
        raise source.failure("invalid_input", cause)
    if library == "pyarrow":
        fields, arrays = list(value.schema), value.columns
    else:
        if hasattr(type(value), "collect"):
            value = value.collect()
        series = _pandas_columns(value) if library == "pandas" else ((each.name, each) for each in value)
        fields, arrays = [], []
        for name, each in series:
            arrays.append(pa.nulls(len(value)) if ignores(name) else _to_arrow(source, name, each, library))
            fields.append(pa.field(name, arrays[-1].type))
    columns = columns_of(source, fields, ignores)
    chunks = (array.chunks if isinstance(array, pa.ChunkedArray) else [array] for array in arrays)
    held = Held(len(value), {name: pieces.copy for name, pieces in zip(columns, chunks, strict=True)})
    return Table(source, columns, [held])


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
    if library == "pandas" and series.dtype == object and (mix := _mixed_kinds(series.tolist())):
        raise refusal(f"it mixes {' and '.join(sorted(mix))}")
    try:
        return series.to_arrow() if library == "polars" else pa.array(series, from_pandas=True)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        # The library's own message would quote a cell.
        raise refusal(f"Arrow has no type for its {series.dtype} values ({type(error).__name__})") from None


def _mixed_kinds(values: Sequence[Any]) -> set[str]:
    """The kinds of Python object that share a column, or a place within its cells. Empty if there is no mix.

    pyarrow would give them one type, which makes unequal values equal: among dates a datetime loses its
    time, and among floats `True` becomes 1.0.
    """
    pandas = sys.modules["pandas"]
    classes = set(map(type, values)) - {type(None), type(pandas.NA), type(pandas.NaT)}
    if float in classes and len(classes) > 1 and all(map(math.isnan, _instances(values, float))):
        classes.remove(float)
    kinds = {
        next((name for kind, name in _KINDS.items() if issubclass(each, kind)), each.__name__)
        for each in classes
    }
    if kinds == {"datetimes"}:
        moments = (each for each in _instances(values, datetime.datetime) if each is not pandas.NaT)
        kinds = {"datetimes with a zone" if each.tzinfo else "datetimes" for each in moments}
    elif kinds == {"lists"}:
        # The elements of a numpy array have one type already, unless they are objects.
        arrays = (each for each in _instances(values, np.ndarray) if each.dtype == object)
        return _mixed_kinds(list(itertools.chain(*_instances(values, list | tuple), *arrays)))
    elif kinds == {"dicts"}:
        fields = defaultdict(list)
        for record in _instances(values, dict):
            for key, member in record.items():
                fields[key].append(member)
        return next(filter(None, map(_mixed_kinds, fields.values())), set())
    return kinds if len(kinds) > 1 else set()


def _instances(values: Sequence[Any], kind: Any) -> Iterator[Any]:
    return (value for value in values if isinstance(value, kind))
