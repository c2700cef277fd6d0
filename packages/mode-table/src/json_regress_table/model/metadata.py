"""What a table says about itself beside its cells, such as a unit, in a form that can be compared and stored.

Inputs differ in what they can hold, so there are sections. One is compared if both sides have it.

    section   is in                                  example of a name
    keys      Parquet, Arrow and pyarrow tables      __metadata__.source, __metadata__.distance.unit
    attrs     those, and pandas frames               __metadata__.attrs.unit
    order     ordered categories, in any input       __metadata__.size.categories

`formats/metadata.py` reads and writes it, and `formats/ignoring.py` takes out what the rules ignore.
"""

import itertools
import json
import operator
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

PREFIX = "__metadata__"


class Key(NamedTuple):
    section: Literal["keys", "attrs", "order"]
    column: str | None
    """None for a key of the whole table."""
    key: str

    @property
    def parent(self) -> str:
        if self.section == "attrs":
            return f"{PREFIX}.attrs"
        return PREFIX if self.column is None else f"{PREFIX}.{self.column}"

    @property
    def name(self) -> str:
        """What findings and rules call it."""
        return f"{self.parent}.{self.key}"


class Metadata(NamedTuple):
    sections: frozenset[str] = frozenset()
    entries: Mapping[Key, object] = {}
    """JSON values."""
    uneven: frozenset[Key] = frozenset()
    """The keys on which the parts of a folder disagree."""

    def with_entries(self, more: Mapping[Key, object]) -> "Metadata":
        return self._replace(entries={**self.entries, **more}) if more else self


def in_common(expected: object, actual: object) -> list[object]:
    """Each side's order of the categories that both have, since a writer may drop those that no row uses."""
    if not (isinstance(expected, list) and isinstance(actual, list)):
        return [expected, actual]
    common = set(expected) & set(actual)
    return [[name for name in side if name in common] for side in (expected, actual)]


def of_parts(parts: Sequence[tuple[int, Metadata]]) -> Metadata:
    """One table's metadata from the rows and the metadata of each part.

    If the parts disagree, the key says which rows have which value: `{"row 1": "m", "row 101": "km"}`.
    """
    parts = [part for part in parts if part[0]] or parts[:1]
    starts = list(itertools.accumulate((rows for rows, _ in parts), initial=1))
    entries, uneven = {}, set()
    for key in dict.fromkeys(key for _, metadata in parts for key in metadata.entries):
        found = zip(starts, (metadata.entries.get(key) for _, metadata in parts), strict=False)
        runs = [next(run) for _, run in itertools.groupby(found, lambda pair: json_text(pair[1]))]
        entries[key] = runs[0][1]
        if key.section == "order":
            # A part may list only the categories that it uses, or none.
            orders = [order for _, order in runs if order]
            entries[key] = longest = max(orders, key=lambda order: len(json_text(order)), default=[])
            if all(operator.eq(*in_common(longest, order)) for order in orders):
                continue
        if len(runs) > 1:
            entries[key] = {f"row {row}": value for row, value in runs}
            uneven.add(key)
    return Metadata(
        frozenset().union(*(metadata.sections for _, metadata in parts)), entries, frozenset(uneven)
    )


def json_text(value: object) -> str:
    """Two values are equal if this text is. Python's own test would take `true` for 1."""
    return json.dumps(value, sort_keys=True, ensure_ascii=False).encode(errors="backslashreplace").decode()
