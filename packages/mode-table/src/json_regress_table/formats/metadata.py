"""Reading a table's `Metadata` from the keys that its writer left, and writing it again.

A plain key is compared as it is. Libraries also keep JSON under keys of their own, of which only a part says
something about the data:

    unit          m                                              ->  __metadata__.unit
    pandas        {"attributes": {"unit": "m"}, "creator": ...}  ->  __metadata__.attrs.unit
    ARROW:schema  ...                                            ->  nothing, since it restates the types
"""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from json_regress import values
from json_regress.plugin import Source
from json_regress_table.formats.ignoring import is_ignored, names_of_keys
from json_regress_table.model.arrays import Cells
from json_regress_table.model.metadata import PREFIX, Key, Metadata, json_text
from json_regress_table.rules import TableRules

_ATTRS_KEY = "PANDAS_ATTRS"
_ORDER_KEY = "json_regress.categories"
_FIELD_ORDER_KEY = "json_regress.field_categories"
"""The files that this package writes hold plain values, so these keys keep the order of categories."""
_SPARK_KEY = "org.apache.spark.sql.parquet.row.metadata"
_JSON_KEYS = ("pandas", _ATTRS_KEY, "huggingface", "geo", _SPARK_KEY, _ORDER_KEY, _FIELD_ORDER_KEY)
_BOOKKEEPING = re.compile(
    r"(ARROW|PARQUET):.*|(_PL_|POLARS).*|pl|pandas|PANDAS_ATTRS|huggingface|geo|content_defined_chunking"
    r"|(json_regress|org\.apache\.spark|com\.databricks|parquet|avro|thrift|iceberg|drill)[.-].*"
    r"|writer\.(model\.name|time\.zone|date\.proleptic|zone\.conversion\.legacy)|original\.created\.by"
)
"""The keys in which a writer describes itself, or the types of the columns, which are compared anyway."""
_PLAIN_FEATURES = re.compile(r"Value|Sequence|List|LargeList|Array\dD")
"""The features of Hugging Face's `datasets` that only restate a column's type."""
_NO_SETTINGS = ("id", "decode", "num_classes", "languages", "num_languages")
"""The members of a feature that are only a way to read it, or follow from its names or its fields."""
_GEO_SUMMARIES = ("bbox", "geometry_types", "covering")
"""What GeoParquet works out from the rows of each part."""


def of_schema(schema: Any, footer: Mapping[bytes, bytes] | None = None) -> Metadata:
    """The metadata of an Arrow schema. polars and DuckDB put keys only in a Parquet file's `footer`."""
    texts = _decoded(schema.metadata) | _decoded(footer)
    entries: dict[Key, object] = {Key("keys", None, key): text for key, text in _stated(texts)}
    for field in schema:
        entries |= {Key("keys", field.name, key): text for key, text in _keys_of(field)}
    for key in _JSON_KEYS:
        if key not in texts:
            continue
        try:
            entries |= _within(key, json.loads(texts[key]))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            # It is not what that library writes, so it is a key like any other.
            entries[Key("keys", None, key)] = texts[key]
    return Metadata(frozenset(["keys", "attrs"]), entries)


def _within(key: str, stored: Any) -> dict[Key, object]:
    """What is to be compared of the JSON that a library keeps under one key."""
    if key == "geo":
        return {
            Key("keys", column, "geometry"): json_text(
                {at: each[at] for at in each if at not in _GEO_SUMMARIES}
            )
            for column, each in stored["columns"].items()
        }
    if key in ("pandas", _ATTRS_KEY):
        attrs = stored.get("attributes", {}) if key == "pandas" else stored
        return {Key("attrs", None, name): value for name, value in attrs.items()}
    if key == _ORDER_KEY:
        return {Key("order", column, "categories"): names for column, names in stored.items()}
    if key == _FIELD_ORDER_KEY:
        return {Key("order", column, at): names for column, at, names in stored}
    if key == _SPARK_KEY:
        return {
            Key("keys", field["name"], at): json_text(value)
            for field in stored["fields"]
            for at, value in _ml_attributes(field)
        }
    return {
        Key("keys", column, at): value if isinstance(value, str) else json_text(value)
        for column, feature in stored.get("info", {}).get("features", {}).items()
        for at, value in _settings_of(feature)
    }


def _decoded(pairs: Mapping[bytes, bytes] | None) -> dict[str, str]:
    return {
        key.decode(errors="backslashreplace"): text.decode(errors="backslashreplace")
        for key, text in (pairs or {}).items()
    }


def _stated(texts: dict[str, str]) -> Iterator[tuple[str, str]]:
    return ((key, text) for key, text in texts.items() if not _is_bookkeeping(key, text))


def _is_bookkeeping(key: str, text: str) -> bool:
    # R's serialized attributes start so. Anyone else's `r` may be the rank of an adapter.
    return bool(_BOOKKEEPING.fullmatch(key)) or (key == "r" and text.startswith("A\n"))


def _keys_of(field: Any) -> Iterator[tuple[str, str]]:
    """The keys of a column. Those of a struct's field start with its name, as in `x.unit`."""
    if field.metadata:
        yield from _stated(_decoded(field.metadata))
    kind = field.type
    for index in range(kind.num_fields):
        child = kind.field(index)
        # Writers name the elements of a list as they like, so only a struct's names count.
        start = f"{child.name}." if hasattr(kind, "names") else ""
        yield from ((start + key, text) for key, text in _keys_of(child))


def _ml_attributes(field: dict[str, Any]) -> Iterator[tuple[str, object]]:
    """What Spark ML notes on a field: the labels that its indices stand for, or the names of its features."""
    if "ml_attr" in field.get("metadata", {}):
        yield "ml_attr", field["metadata"]["ml_attr"]
    kind = field["type"]
    while isinstance(kind, dict) and "elementType" in kind:
        kind = kind["elementType"]
    if isinstance(kind, dict):
        for child in kind.get("fields", ()):
            yield from ((f"{child['name']}.{key}", value) for key, value in _ml_attributes(child))


def _settings_of(feature: object) -> Iterator[tuple[str, object]]:
    """What a feature of `datasets` adds to a type: a `ClassLabel`'s names, or an `Audio`'s sampling rate."""
    if isinstance(feature, list):
        for element in feature:
            yield from _settings_of(element)
    elif isinstance(feature, dict) and not isinstance(feature.get("_type"), str):
        for field, inner in feature.items():
            yield from ((f"{field}.{key}", value) for key, value in _settings_of(inner))
    elif isinstance(feature, dict) and _PLAIN_FEATURES.fullmatch(feature["_type"]):
        yield from _settings_of(feature.get("feature"))
    elif isinstance(feature, dict):
        unsaid = (*_NO_SETTINGS, "_type") if "names" in feature else _NO_SETTINGS
        yield from ((key, value) for key, value in feature.items() if key not in unsaid and value is not None)


def has_order(kind: Any) -> bool:
    """Whether a type is that of ordered categories, or holds some in a struct or a list."""
    if pa.types.is_dictionary(kind):
        return bool(kind.ordered)
    if isinstance(kind, pa.BaseExtensionType):
        return has_order(kind.storage_type)
    return any(has_order(kind.field(index).type) for index in range(kind.num_fields))


def category_orders(
    column: str, batches: Iterable[Cells], unlisted: Collection[int] = ()
) -> dict[Key, object]:
    """The order by which `max` and `<` go in a column, or in its fields, from the first batches that show it.

    `unlisted` has the positions of the leaves whose dictionaries were not stored, and so have no order.
    """
    orders: dict[Key, object] = {}
    for cells in batches:
        dictionaries = {
            Key("order", column, f"{path}categories"): leaf.dictionary
            for position, (path, leaf) in enumerate(_stored_leaves(cells, ""))
            if pa.types.is_dictionary(leaf.type) and leaf.type.ordered and position not in unlisted
        }
        for key, dictionary in dictionaries.items():
            if len(dictionary) and key not in orders:
                orders[key] = [str(category) for category in dictionary.to_pylist()]
        if len(orders) == len(dictionaries):
            break
    return orders


def _stored_leaves(cells: Cells, path: str) -> Iterator[tuple[str, Cells]]:
    """The innermost arrays, in the order of Parquet's columns, each with its path: `point.x.` for a field."""
    if isinstance(cells.type, pa.BaseExtensionType):
        yield from _stored_leaves(cells.storage, path)
    elif pa.types.is_struct(cells.type):
        for index, name in enumerate(cells.type.names):
            yield from _stored_leaves(cells.field(index), f"{path}{name}.")
    elif cells.type.num_fields:
        # Unlike `flatten`, this keeps the dictionary of lists that are all empty.
        yield from _stored_leaves(cells.values, path)
    else:
        yield path, cells


def of_frame(source: Source, rules: TableRules) -> Metadata:
    """The `attrs` of a pandas frame, as `to_parquet` would store them."""
    attrs, names = source.value.attrs, names_of_keys(rules)
    kept = {name: attrs[name] for name in attrs if not is_ignored(Key("attrs", None, str(name)), names)}
    root = values.walk(kept).root
    if isinstance(root, values.Refused):
        raise source.failure("invalid_input", f"{PREFIX}.attrs: {root.cause}")
    entries = {}
    for name, node in root.items():
        key = Key("attrs", None, str(name))
        try:
            entries[key] = json.loads(json.dumps(node, default=_as_json))
        except TypeError as error:
            raise source.failure("invalid_input", f"{key.name}: {error}, or `ignore` it") from None
    return Metadata(frozenset(["attrs"]), entries)


def _as_json(node: Any) -> object:
    if isinstance(node, values.Refused):
        raise TypeError(node.cause)
    if isinstance(node, values.Array):
        return node.data.tolist()
    if isinstance(node, values.Typed):
        return dict(zip(node.fields, node.value, strict=True)) if node.fields else node.value
    return str(node)


def to_write(metadata: Metadata) -> dict[str | None, dict[str, str]]:
    """The keys that give a file this metadata: by column, and under None those of the schema."""
    written: dict[str | None, dict[str, str]] = {None: {}}
    attrs: dict[str, object] = {}
    orders: dict[str | None, object] = {}
    field_orders = []
    for key, value in sorted(metadata.entries.items(), key=lambda entry: entry[0].name):
        if key.section == "attrs":
            attrs[key.key] = value
        elif key.section == "order" and key.key == "categories":
            orders[key.column] = value
        elif key.section == "order":
            field_orders.append([key.column, key.key, value])
        else:
            written.setdefault(key.column, {})[key.key] = str(value)
    if attrs:
        written[None][_ATTRS_KEY] = json.dumps(attrs, sort_keys=True)
    if orders:
        written[None][_ORDER_KEY] = json.dumps(orders)
    if field_orders:
        written[None][_FIELD_ORDER_KEY] = json.dumps(field_orders)
    return written
