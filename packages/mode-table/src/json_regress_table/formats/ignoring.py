"""Keeping what the rules ignore out of a table as it is read: columns, fields and keys of its metadata.

Where an ignored value cannot be told from the rest, as in a CSV file that has lost its header, the input is
refused.
"""

import itertools
import re
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from msgspec.structs import replace

from json_regress import values
from json_regress.plugin import Failure
from json_regress_table.model.arrays import TEXT, Cells
from json_regress_table.model.metadata import PREFIX, Key, Metadata, json_text
from json_regress_table.model.table import Ignores, Table
from json_regress_table.model.types import convert, leaves
from json_regress_table.rules import TableRules
from json_regress_tensor.api import Names

_WORD = re.compile(r"(?:\\[nrt])*([\w.-]+)")
"""A word, after any line break that JSON has escaped."""


def ignores_under(rules: TableRules, side: str) -> Ignores:
    """Whether a column or a field is ignored. In `actual`, one that is renamed is if either name is."""
    names = Names(rules)
    if not rules.ignores_values:
        return names.ignores

    def ignores(name: str) -> bool:
        # Headers are also written `id, token`, `"id", "token"` and, by numpy, `# token,id`.
        if any(map(names.ignores, {name, name.strip(' \t"#')})):
            return True
        if side == "expected" or not rules.rename:
            return False
        # The name of a field starts with that of its column, which may hold dots itself.
        ends = [len(name), *(at for at, letter in enumerate(name) if letter == ".")]
        return any(names.ignores(names.renamed(name[:end]) + name[end:]) for end in ends)

    return ignores


def refuse_lost_header(table: Table, other: Table, names: Names) -> None:
    """A first row of CSV that is taken for the header would be shown and stored, with its ignored cell."""
    hidden = next((name for name, column in other.columns.items() if column.is_ignored), None)
    if hidden is None or not all(each.is_untyped and not each.is_ignored for each in table.columns.values()):
        return
    own, others = ({*side.columns, *map(names.renamed, side.columns)} for side in (table, other))
    # A cell may happen to spell a column's name, as the role `user` does.
    shared = len(own & others)
    is_as_wide = len(table.columns) == len(other.columns)
    if own and hidden not in own and (not shared or (is_as_wide and 2 * shared < len(table.columns))):
        cause = (
            f"its first row lacks the ignored column {hidden!r} and most other names of the other side, "
            "so it is not shown: it may be a row of values"
        )
        advice = "add the header if it is lost, or a `rename` if the columns have changed"
        raise table.source.failure("invalid_input", f"{cause}; {advice}", line=1)


def refuse_ignored_map_keys(table: Table, ignores: Ignores) -> None:
    """A map's keys are values and not fields, so the entry of an ignored key would be compared and shown."""
    for name, column in table.columns.items():
        if any(leaf.endswith(".key") and kind == TEXT for leaf, kind in leaves(column.type, name)):
            for cells in table.read(name):
                _search_maps(convert(cells, column.type), name, ignores)


def _search_maps(cells: Cells, name: str, ignores: Ignores) -> None:
    if pa.types.is_large_list(cells.type):
        _search_maps(cells.flatten(), name, ignores)
    elif pa.types.is_struct(cells.type):
        fields = dict(zip(cells.type.names, cells.flatten(), strict=True))
        if list(fields) == ["key", "value"] and fields["key"].type == TEXT and not ignores(f"{name}.value"):
            for key in fields["key"].drop_null().unique().to_pylist():
                if ignores(f"{name}.{key}"):
                    raise Failure(
                        "invalid_rules",
                        f"the rules ignore the key {key!r} of the map {name!r}, which can only be left out "
                        f"whole; ignore {name!r}, or make it a struct",
                    )
        for field, inner in fields.items():
            _search_maps(inner, f"{name}.{field}", ignores)


def ignored_folders(relative: str, ignores: Ignores) -> list[str]:
    """The folders above a file whose names spell a value of an ignored column."""
    folders = relative.split("/")[:-1]
    return [folder for folder in folders if "=" in folder and ignores(unquote(folder.partition("=")[0]))]


def names_of_keys(rules: TableRules) -> Names:
    """The rules without the globs that are meant for columns. `_*` must not leave out all the metadata."""
    return Names(replace(rules, ignore=tuple(glob for glob in rules.ignore if PREFIX in glob)))


def is_ignored(key: Key, names: Names) -> bool:
    return any(map(names.ignores, (PREFIX, key.parent, key.name)))


def without_ignored_keys(metadata: Metadata, rules: TableRules, ignores: Ignores) -> Metadata:
    """The metadata without the keys that the rules ignore, and without those of the columns that `ignores`.

    What mentions an ignored name may hold a value of it, as statistics by column do. It becomes a digest,
    so it is still compared, but neither shown nor stored.
    """
    if not (rules.ignores_values and metadata.entries):
        return metadata
    columns, names, entries = Names(rules), names_of_keys(rules), {}
    for key, value in metadata.entries.items():
        if is_ignored(key, names):
            continue
        if key.column is not None:
            # The key `x.unit` of the column `path` belongs to `path` and to its field `path.x`.
            owners = itertools.accumulate(key.key.split(".")[:-1], "{}.{}".format, initial=key.column)
            if any(map(ignores, owners)) or is_ignored(key._replace(column=names.renamed(key.column)), names):
                continue
        # The rules may also name a member of a key that holds JSON.
        rest: Any = names.without_ignored(key.parent, {key.key: value})
        value = rest[key.key]
        is_hidden = values.is_hidden_text(value)
        # Spark's labels are the values of another column, which they do not name, and which may be ignored.
        has_labels = key.key.rpartition(".")[2] == "ml_attr"
        if not is_hidden and (has_labels or mentions_ignored(json_text({key.key: value}), columns, names)):
            value = values.hidden_text(json_text(value))
        entries[key] = value
    return metadata._replace(entries=entries)


def mentions_ignored(text: str, columns: Names, keys: Names) -> bool:
    """Whether a word of the text, or a key if it is JSON, is the name of an ignored column or key."""
    words = {*_WORD.findall(text), *(str(path[-1]) for path in values.paths_in_text(text))}
    return any(columns.ignores(word) or keys.ignores(f"{PREFIX}.{word}") for word in words)
