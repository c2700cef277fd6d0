"""Arrow record batches as rows. The token values are used where they lie, without a copy.

Arrow stores a list column just as `Ragged` does: `[[7, 8], [9]]` is the values `[7, 8, 9]` and the
offsets `[0, 2, 3]`. So most of the work here is checking types and nulls, and naming the bad row.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from json_regress.executor import batched
from json_regress.plugin import Failure
from json_regress_sft.data.others import other_names
from json_regress_sft.data.records import CONVERTERS, BadRow, checked_others
from json_regress_sft.data.rows import (
    ARRAYS,
    BASELINE,
    IDS,
    IDS_ALIAS,
    INTERVALS,
    LOSS_MASK,
    LOSS_MASKS,
    MASK,
    NAME,
    NO_INTERVALS,
    Intervals,
    Needs,
    Ragged,
    Rows,
    missing_column,
)
from json_regress_sft.runs import NO_INTS, Bools, Ints, offsets_of

Refuse = Callable[[str], Failure]
"""Makes the error for a cause, naming the input."""
_MAX_BATCH_ROWS = 1 << 16
_MAX_BATCH_BYTES = 48 << 20
_OBJECT_BYTES = 1 << 18
_LEAST_TOKEN_BYTES = 6
"""Record batches are joined until they hold so many bytes for each token that the caller asks for."""
MAX_BATCH_TOKENS = 1 << 21
"""Small record batches are joined for a caller that asks for more, but large ones are still cut to this."""


class _BadValue(Exception):
    def __init__(self, row: int, cause: str) -> None:
        self.row = row
        self.cause = cause


def columns_to_read(schema: Any, needs: Needs, refuse: Refuse) -> list[str]:
    """The schema's columns that are asked for. It refuses a schema that lacks one that is needed."""
    names = schema.names
    if cause := missing_column(needs, names):
        raise refuse(cause)
    wanted = [name for name in names if name in CONVERTERS or (name == IDS_ALIAS and IDS not in names)]
    if needs.others:
        wanted = names
    if len(set(wanted)) < len(wanted):
        raise refuse(f"a column appears twice among {', '.join(wanted)}")
    return wanted


def read_batches(
    batches: Iterable[Any],
    needs: Needs,
    refuse: Refuse,
    batch_tokens: int,
    done: int = 0,
) -> Iterator[Rows]:
    """`done` is the number of rows in the file before these."""
    for whole in _joined(batches, needs, refuse, batch_tokens * _LEAST_TOKEN_BYTES):
        for batch in _slices(whole, min(batch_tokens, MAX_BATCH_TOKENS)):
            try:
                yield _to_rows(batch, needs)
            except _BadValue as error:
                raise refuse(f"row {done + error.row + 1}: {error.cause}") from None
            done += batch.num_rows
        # The next batch is read into the memory that this frees.
        whole = batch = None


def _joined(batches: Iterable[Any], needs: Needs, refuse: Refuse, least_bytes: int) -> Iterator[Any]:
    """The columns that are read, in batches large enough that copying them together would not pay."""
    checked = (_checked_columns(batch, needs, refuse) for batch in batches if batch.num_rows)
    for group in batched(checked, least_bytes, lambda batch: batch.nbytes):
        joined = pa.Table.from_batches(group).combine_chunks().to_batches()
        # Nothing is held longer than it is needed, so that the next batch can have the same memory.
        group.clear()
        while joined:
            yield joined.pop(0)


def _checked_columns(batch: Any, needs: Needs, refuse: Refuse) -> Any:
    columns = batch.select(columns_to_read(batch.schema, needs, refuse))
    columns.validate(full=True)
    return columns


def _slices(batch: Any, batch_tokens: int) -> Iterator[Any]:
    """Cut a batch between rows, into parts of about `batch_tokens`."""
    ids = batch.column(IDS if IDS in batch.schema.names else IDS_ALIAS)
    tokens_before = _list_offsets(ids) if is_list(ids.type) else np.arange(len(ids) + 1)
    # Each row weighs one more than its tokens, so that a part of empty rows is bounded too.
    weight_before = tokens_before + np.arange(len(tokens_before))
    # Rows may hold much more than their tokens, as they do with images.
    most_rows = min(_MAX_BATCH_BYTES * batch.num_rows // max(batch.nbytes, 1) + 1, _MAX_BATCH_ROWS)
    start = 0
    while start < batch.num_rows:
        if weight_before[-1] - weight_before[start] < 2 * batch_tokens:
            end = batch.num_rows  # What is only a little too large is not worth cutting.
        else:
            end = int(weight_before.searchsorted(weight_before[start] + batch_tokens))
        count = min(end - start, most_rows)
        yield batch.slice(start, count)
        start += count


def _to_rows(batch: Any, needs: Needs) -> Rows:
    names = batch.schema.names
    columns = {
        IDS if name == IDS_ALIAS and IDS not in names else name: column
        for name, column in zip(names, batch.columns, strict=True)
        if column.null_count < len(column)
    }
    for group in needs.groups:
        given = [_valid(columns[name]) for name in group if name in columns and name != IDS_ALIAS]
        covered = np.any(given, axis=0) if given else np.zeros(batch.num_rows, bool)
        if not covered.all():
            null = " and ".join(name for name in group if name in batch.schema.names)
            raise _BadValue(int(covered.argmin()), f"{null} is null")
    arrays = {name: _ragged(name, columns[name]) for name in ARRAYS if name in columns}
    if BASELINE in columns:
        arrays[BASELINE] = _baseline(columns[BASELINE])
    spans, segments = (
        _intervals(name, columns[name]) if name in columns else NO_INTERVALS for name in INTERVALS
    )
    given_names = _names(columns[NAME]) if NAME in columns and not needs.ignored.selects(NAME) else None
    if given_names and needs.ignored:
        given_names = [needs.ignored.redacted(name, NAME) for name in given_names]
    others = _others(batch.select(other_names(names, needs.ignored)), needs) if needs.others else ()
    return Rows(arrays, spans, segments, given_names, batch.num_rows, others=others)


def _others(batch: Any, needs: Needs) -> list[dict[str, bytes]]:
    """A few rows at a time, since Python's objects take many times the room of Arrow's values."""
    for field in batch.schema:
        # Python's times have no nanoseconds, and pyarrow drops them in silence.
        if "time64[ns]" in str(field.type):
            raise _BadValue(0, f"{field.name!r:.60} has times in nanoseconds: cast them to integers")
    if not batch.num_columns:
        return []
    texts: list[dict[str, bytes]] = []
    step = _OBJECT_BYTES * batch.num_rows // max(batch.nbytes, 1) + 1
    try:
        for start in range(0, batch.num_rows, step):
            for row in batch.slice(start, step).to_pylist():
                texts.append(checked_others(row, needs))
    except BadRow as error:
        raise _BadValue(len(texts), str(error)) from None
    except (ValueError, OverflowError) as error:
        raise _BadValue(len(texts), f"from here on, a value cannot be compared: {error}") from None
    return texts


def is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _bits(buffer: Any, array: Any) -> Bools:
    bits = np.unpackbits(np.frombuffer(buffer, np.uint8), count=array.offset + len(array), bitorder="little")
    return bits[array.offset :].view(bool)


def _valid(array: Any) -> Bools:
    if array.null_count in (0, len(array)):
        return np.full(len(array), not array.null_count)
    return _bits(array.buffers()[0], array)


def _numbers(array: Any) -> Any:
    """The values of an integer array. Arrow's own `to_numpy` would import pandas."""
    dtype = np.dtype(str(array.type))
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def _list_offsets(column: Any) -> Ints:
    """Where each row's items start in `column.values`."""
    if pa.types.is_fixed_size_list(column.type):
        return np.arange(column.offset, column.offset + len(column) + 1) * int(column.type.list_size)
    offsets: Ints = _numbers(column.offsets).astype(np.int64)
    return offsets


def _items(name: str, column: Any) -> tuple[Any, Ints, Bools]:
    """A list column's items, offsets from zero, and which rows are not null."""
    present = _valid(column)
    if not is_list(column.type):
        raise _BadValue(int(present.argmax()), f"{name} must be a list, not {column.type}")
    offsets = _list_offsets(column)
    if column.null_count:
        return column.flatten(), offsets_of(np.diff(offsets) * present), present
    return column.values.slice(offsets[0], offsets[-1] - offsets[0]), offsets - offsets[0], present


def _refuse_item(offsets: Ints, item: int, what: str, cause: str) -> _BadValue:
    """`what` has a `{}` for the item's index within its row."""
    row = int(offsets.searchsorted(item, "right")) - 1
    return _BadValue(row, f"{what.format(item - offsets[row])} {cause}")


def _integers(array: Any, offsets: Ints, what: str) -> Ints:
    if not len(array):
        return NO_INTS
    if array.null_count:
        raise _refuse_item(offsets, int(_valid(array).argmin()), what, "is null, not an integer")
    if not pa.types.is_integer(array.type):
        raise _refuse_item(offsets, 0, what, f"has the type {array.type}, not an integer type")
    values = _numbers(array)
    if values.dtype.kind == "u":
        values = values.astype(np.int64)
        if values.min() < 0:
            raise _refuse_item(offsets, int((values < 0).argmax()), what, "does not fit int64")
    result: Ints = values
    return result


def _ragged(name: str, column: Any) -> Ragged:
    items, offsets, present = _items(name, column)
    if name in (MASK, *LOSS_MASKS) and pa.types.is_boolean(items.type):
        items = items.cast(pa.int8())
    elif name == LOSS_MASK and pa.types.is_floating(items.type) and not items.null_count:
        weights = items.to_numpy(zero_copy_only=False)
        if np.isin(weights, (0, 1)).all():
            return Ragged(weights.astype(np.int8), offsets, present)
    return Ragged(_integers(items, offsets, name + "[{}]"), offsets, present)


def _baseline(column: Any) -> Ragged:
    present = _valid(column)
    offsets = offsets_of(present.astype(np.int64))
    return Ragged(_integers(column.drop_null(), offsets, BASELINE), offsets, present)


def _intervals(name: str, column: Any) -> Intervals:
    items, offsets, _ = _items(name, column)
    if not len(items):
        return NO_INTERVALS
    wanted = ("start", "end", INTERVALS[name])
    fields = {}
    if pa.types.is_struct(items.type):
        fields = {field.name: values for field, values in zip(items.type, items.flatten(), strict=True)}
    if not fields.keys() >= set(wanted):
        raise _refuse_item(offsets, 0, name + "[{}]", f"must have the fields {', '.join(wanted)}")
    starts, ends = (_integers(fields[key], offsets, f"{name}[{{}}].{key}") for key in wanted[:2])
    tags = fields[wanted[2]].dictionary_encode()
    names = tags.dictionary.to_pylist()
    if tags.null_count or not all(isinstance(tag, str) for tag in names):
        raise _refuse_item(offsets, int(_valid(tags).argmin()), f"{name}[{{}}].{wanted[2]}", "is not text")
    rows = np.repeat(np.arange(len(column)), np.diff(offsets))
    return Intervals(rows, starts.astype(np.int64), ends.astype(np.int64), _numbers(tags.indices), names)


def _names(column: Any) -> list[str | None]:
    names: list[Any] = column.to_pylist()
    if not {str, type(None)}.issuperset(map(type, names)):
        for row, name in enumerate(names):
            try:
                names[row] = None if name is None else CONVERTERS[NAME](NAME, name)
            except BadRow as error:
                raise _BadValue(row, str(error)) from None
    return names
