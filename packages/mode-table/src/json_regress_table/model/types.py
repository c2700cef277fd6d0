"""The types of columns, apart from how they are stored.

Each Arrow type has one plain form, and two columns have the same type if their plain forms are equal:

    dictionary<string>, string_view, string    ->  large_string             shown as `string`
    fixed_size_list<float>[384], list<float>   ->  large_list<float>        shown as `list<float32>`
    struct<b: int8, a: date64>                 ->  struct<a: date32, b: int8>
    timestamp[s]                               ->  timestamp[ms], since Parquet has no seconds
"""

from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from json_regress_table.model.arrays import TEXT, Cells, from_numpy, lengths_of, mask_of, offsets_of

Type = Any
"""A `pyarrow.DataType`."""
UNIT_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}
EXTENSIONS_KEY = b"json_regress.extensions"
"""Where a file that this package wrote keeps the names of a column's extension types."""

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_BINARIES = (pa.binary(), pa.large_binary(), pa.binary_view())
_NAMES = {
    TEXT: "string",
    pa.large_binary(): "binary",
    pa.float16(): "float16",
    pa.float32(): "float32",
    pa.float64(): "float64",
    pa.date32(): "date",
}


class Unsupported(Exception):
    """A type that cannot be compared."""


def plain_type(kind: Type, name: str, ignores: Callable[[str], bool], extensions: list[str]) -> Type:
    """The plain form of the type of the column `name`. A field that is ignored gets the type null.

    An extension type, such as a pandas period, gives its stored values their meaning. Those that are met
    are named in `extensions`.
    """

    def of_field(field: Any, field_name: str) -> Type:
        extensions.extend(extensions_of(field))
        return plain_type(field.type, field_name, ignores, extensions)

    if isinstance(kind, pa.BaseExtensionType):
        is_python = isinstance(kind, pa.ExtensionType)
        parameters = kind.__arrow_ext_serialize__().decode(errors="replace") if is_python else ""
        extensions.append(kind.extension_name + parameters if is_python else str(kind))
        return plain_type(kind.storage_type, name, ignores, extensions)
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return plain_type(kind.value_type, name, ignores, extensions)
    if types.is_map(kind):
        return plain_type(_as_list(kind), name, ignores, extensions)
    if isinstance(kind, _LISTS):
        return pa.large_list(of_field(kind.value_field, name))
    if not types.is_struct(kind):
        return _plain_leaf(kind)
    fields = {field.name: field for field in kind}
    if len(fields) < kind.num_fields:
        raise Unsupported("a struct in which two fields have one name")
    return pa.struct(
        (key, pa.null() if ignores(f"{name}.{key}") else of_field(fields[key], f"{name}.{key}"))
        for key in sorted(fields)
    )


def extensions_of(field: Any) -> list[str]:
    """An extension type whose library is not loaded is only a note in its field's metadata."""
    metadata = field.metadata or {}
    note = metadata.get(b"ARROW:extension:name", b"") + metadata.get(b"ARROW:extension:metadata", b"")
    if isinstance(field.type, pa.BaseExtensionType):
        return []
    return [text.decode(errors="replace") for text in (note, metadata.get(EXTENSIONS_KEY)) if text]


def _plain_leaf(kind: Type) -> Type:
    if kind in (pa.string(), TEXT, pa.string_view()):
        return TEXT
    if kind in _BINARIES or types.is_fixed_size_binary(kind):
        return pa.large_binary()
    if types.is_decimal(kind):
        return _decimal(kind.precision, kind.scale)
    if types.is_date(kind):
        return pa.date32()
    if types.is_timestamp(kind):
        zone = "UTC" if kind.tz in ("+00:00", "Etc/UTC", "utc") else kind.tz
        return pa.timestamp("ms" if kind.unit == "s" else kind.unit, zone)
    if types.is_time32(kind):
        return pa.time32("ms")
    if types.is_null(kind) or (types.is_primitive(kind) and not types.is_interval(kind)):
        return kind
    raise Unsupported(str(kind))


def _decimal(precision: int, scale: int) -> Type:
    return pa.decimal128(precision, scale) if precision <= 38 else pa.decimal256(min(precision, 76), scale)


def _as_list(map_type: Type) -> Type:
    return pa.list_(pa.struct([("key", map_type.key_type), ("value", map_type.item_type)]))


def without_ignored(kind: Type, name: str, ignores: Callable[[str], bool]) -> Type:
    """A plain type less its ignored fields, which the other side then need not have."""
    if types.is_large_list(kind):
        return pa.large_list(without_ignored(kind.value_type, name, ignores))
    if not types.is_struct(kind):
        return kind
    kept = [field for field in kind if not ignores(f"{name}.{field.name}")]
    return pa.struct(
        (field.name, without_ignored(field.type, f"{name}.{field.name}", ignores)) for field in kept
    )


def label(kind: Type) -> str:
    """A plain type as reports name it: `list<float32>`."""
    if types.is_large_list(kind):
        return f"list<{label(kind.value_type)}>"
    if types.is_struct(kind):
        return "struct<" + ", ".join(f"{field.name}: {label(field.type)}" for field in kind) + ">"
    if types.is_decimal(kind):
        return f"decimal({kind.precision}, {kind.scale})"
    return _NAMES.get(kind) or str(kind)


def leaves(kind: Type, name: str) -> Iterator[tuple[str, Type]]:
    """The name and type of each innermost part. A field is `column.field`, and a list adds nothing."""
    if types.is_large_list(kind):
        yield from leaves(kind.value_type, name)
    elif types.is_struct(kind):
        for field in kind:
            yield from leaves(field.type, f"{name}.{field.name}")
    else:
        yield name, kind


def leaf_cells(cells: Cells, name: str) -> Iterator[tuple[str, Cells]]:
    """The name and the values of each of the `leaves`, for cells of a plain type."""
    if types.is_large_list(cells.type):
        yield from leaf_cells(cells.flatten(), name)
    elif types.is_struct(cells.type):
        for field, inner in zip(cells.type.names, cells.flatten(), strict=True):
            yield from leaf_cells(inner, f"{name}.{field}")
    else:
        yield name, cells


def is_number(kind: Type) -> bool:
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind))


def common_type(expected: Type, actual: Type) -> Type | None:
    """A type in which the values of two plain types can be compared without loss, if there is one."""
    both = expected, actual
    if expected == actual or types.is_null(actual):
        return expected
    if types.is_null(expected):
        return actual
    if all(map(types.is_large_list, both)):
        element = common_type(expected.value_type, actual.value_type)
        return None if element is None else pa.large_list(element)
    if all(map(types.is_struct, both)) and expected.names == actual.names:
        fields = [common_type(e.type, a.type) for e, a in zip(expected, actual, strict=True)]
        is_whole = all(field is not None for field in fields)
        return pa.struct(zip(expected.names, fields, strict=True)) if is_whole else None
    if all(map(is_number, both)):
        return _common_number(expected, actual)
    if all(map(types.is_timestamp, both)) and bool(expected.tz) != bool(actual.tz):
        return None
    if any(all(map(test, both)) for test in (types.is_timestamp, types.is_duration, types.is_time)):
        return max(both, key=lambda kind: UNIT_DIGITS[kind.unit])
    return None


def _common_number(*both: Type) -> Type | None:
    if any(map(types.is_floating, both)):
        # The cast refuses an integer that a double cannot hold. Few decimals have a double at all.
        return None if any(map(types.is_decimal, both)) else pa.float64()
    if all(map(types.is_integer, both)) and pa.uint64() not in both:
        return pa.int64()
    shapes = [
        (kind.precision - kind.scale, kind.scale) if types.is_decimal(kind) else (20, 0) for kind in both
    ]
    whole_digits, scale = map(max, zip(*shapes, strict=True))
    return _decimal(whole_digits + scale, scale)


def convert(cells: Cells, to: Type) -> Cells:
    """The same values in a plain type. It raises `pa.ArrowInvalid` rather than change one."""
    kind = cells.type
    if kind == to and not types.is_nested(to):
        return cells
    if types.is_null(to) or types.is_null(kind):
        return pa.nulls(len(cells), to)
    if isinstance(kind, pa.BaseExtensionType):
        return convert(cells.storage, to)
    if types.is_dictionary(kind):
        # pyarrow cannot take from every type, but a large dictionary is not worth converting for each batch.
        is_large = len(cells.dictionary) > len(cells) and kind.value_type in (pa.string(), TEXT)
        return convert(
            (cells.dictionary if is_large else convert(cells.dictionary, to)).take(cells.indices), to
        )
    if types.is_run_end_encoded(kind):
        return convert(pc.run_end_decode(cells), to)
    if types.is_map(kind):
        return convert(cells.view(_as_list(kind)), to)
    if not types.is_nested(to):
        return cells.cast(to)
    # Building it anew leaves nothing under a null, so that equal values are stored alike.
    validity = from_numpy(mask_of(cells.is_valid())).buffers()[1] if cells.null_count else None
    if types.is_struct(to):
        fields = dict(zip(kind.names, cells.flatten(), strict=True))
        children = [convert(fields[field.name], field.type) for field in to]
        return pa.Array.from_buffers(to, len(cells), [validity], children=children)
    offsets = from_numpy(offsets_of(lengths_of(cells))).buffers()[1]
    elements = convert(cells.flatten(), to.value_type)
    return pa.Array.from_buffers(to, len(cells), [validity, offsets], children=[elements])
