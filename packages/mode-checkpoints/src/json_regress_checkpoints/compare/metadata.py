"""The second stage: whether two bundles are runs of the same model on the same input."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from json_regress.canonical import dumps_line
from json_regress.jsontext import escape_key, shown_value
from json_regress.ordering import utf16_order
from json_regress.plugin import Failure, Findings
from json_regress_checkpoints.format.reading import Recording


def check_sources(
    expected: Recording, actual: Recording, variable: tuple[str, ...], findings: Findings
) -> None:
    for bundle in (expected, actual):
        if absent := [key for key in variable if key not in bundle.metadata]:
            message = f"variable_metadata: {bundle.source.name} has no metadata {min(absent)!r}"
            raise Failure("invalid_rules", message)
    keys = (key for key in differing_keys(expected, actual) if key not in variable)
    for key in sorted(keys, key=lambda key: utf16_order(escape_key(key))):
        details = {"expected": _shown(expected.metadata, key), "actual": _shown(actual.metadata, key)}
        findings.add_error("source_mismatch", {"path": f"/metadata/{escape_key(key)}"}, details)


def differing_keys(expected: Recording, actual: Recording) -> Iterator[str]:
    ours, theirs = expected.metadata, actual.metadata
    for key in ours | theirs:
        if key not in ours or key not in theirs or _comparable(ours[key]) != _comparable(theirs[key]):
            yield key


def _comparable(value: object) -> object:
    """A form in which `==` is JSON's equality: `1` is `1.0`, and is not `true`."""
    if isinstance(value, dict):
        return {key: _comparable(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_comparable(item) for item in value]
    if isinstance(value, bool):
        return ("bool", value)
    return Decimal(repr(value)) if isinstance(value, float) else value


def _shown(metadata: dict[str, object], key: str) -> dict[str, Any]:
    return shown_value(dumps_line(metadata[key]).encode() if key in metadata else None)
