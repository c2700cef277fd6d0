"""The keys of metadata on which two tables disagree."""

from collections.abc import Iterator

from msgspec import UNSET

from json_regress_table.compare.columns import Columns
from json_regress_table.compare.findings import MetadataMismatch, shown_pair
from json_regress_table.formats.ignoring import is_ignored, names_of_keys
from json_regress_table.model.arrays import repeated
from json_regress_table.model.metadata import in_common, json_text
from json_regress_table.model.table import Table
from json_regress_table.rules import TableRules


def differing_keys(
    expected: Table, actual: Table, columns: Columns, rules: TableRules
) -> Iterator[tuple[str, MetadataMismatch]]:
    """The name and the values of each. A column that cannot be compared has a finding of its own instead."""
    sections = expected.metadata.sections & actual.metadata.sections
    paired = {actual.columns[name].stored_name: name for name in columns.pairs}
    expected_values = expected.metadata.entries
    actual_values = {
        key._replace(column=None if key.column is None else paired[key.column]): value
        for key, value in actual.metadata.entries.items()
        if key.column is None or key.column in paired
    }
    for key in sorted({*expected_values, *actual_values}, key=lambda key: (key.name, key.section)):
        found = [side[key] for side in (expected_values, actual_values) if key in side]
        is_compared = len(found) == 2 if key.section == "order" else key.section in sections
        if not is_compared or not (key.column is None or key.column in columns.pairs):
            continue
        if key.column is not None and rules.rename:
            before_rename = key._replace(column=actual.columns[key.column].stored_name)
            if is_ignored(before_rename, names_of_keys(rules)):
                continue
        if key.section == "order":
            found = in_common(*found)
        texts = list(map(json_text, found))
        if len(found) == 2 and texts[0] == texts[1]:
            if key in expected.metadata.uneven and (rules.keys or rules.unordered):
                cause = f"its parts disagree on {key.name}, which cannot follow rows that move; `ignore` it"
                raise expected.source.failure("invalid_input", cause)
            continue
        if all(isinstance(value, str) for value in found):
            texts = [str(value).encode(errors="backslashreplace").decode() for value in found]
        shown = shown_pair(repeated(texts[0], 1), repeated(texts[-1], 1), key.name, None)
        yield (
            key.name,
            MetadataMismatch(
                shown[0] if key in expected_values else UNSET, shown[1] if key in actual_values else UNSET
            ),
        )
