"""Guessing the partners of unordered records from a member that looks like an id.

It costs far less than fingerprints. Each guess is only a suggestion, which the walk has yet to try.
"""

from msgspec import Raw

from json_regress_json.compare import raw
from json_regress_json.rules.scopes import Scope

_SAMPLES = 32


def pair_by_label(expected: dict[int, Raw], actual: dict[int, Raw], scope: Scope) -> dict[int, int]:
    """Pair the indices of records whose label no other record on their side has."""
    if set(raw.kinds([*expected.values(), *actual.values()])) != {raw.OBJECT}:
        return {}
    name = _label(list(expected.values())[:: len(expected) // _SAMPLES + 1], scope)
    if name is None:
        return {}
    old, new = _by_label(expected, name), _by_label(actual, name)
    return {i: new[label] for label, i in old.items() if label in new}


def _label(sample: list[Raw], scope: Scope) -> str | None:
    """A member that tells the sample apart, and that no rule lets change."""
    records = list(map(raw.open_object, sample))
    for name in records[0]:
        inner = scope.child(name)
        if inner.ignored or inner.matchers or not all(name in record for record in records):
            continue
        values = [record[name] for record in records]
        exact = {raw.STRING} if inner.tolerances else {raw.STRING, raw.NUMBER}
        if exact.issuperset(raw.kinds(values)) and len(set(map(bytes, values))) == len(values):
            return name
    return None


def _by_label(records: dict[int, Raw], name: str) -> dict[bytes, int]:
    indices: dict[bytes, int] = {}
    repeated = set()
    for index, record in records.items():
        label = bytes(raw.open_object(record).get(name, b""))
        if indices.setdefault(label, index) != index:
            repeated.add(label)
    return {label: index for label, index in indices.items() if label not in repeated}
