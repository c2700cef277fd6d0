"""What is compared beside the tensors: where each run came from, and what else its file says."""

from collections.abc import Iterator, Mapping
from decimal import Decimal

from json_regress.canonical import dumps_line
from json_regress.jsontext import escape_key
from json_regress.ordering import utf16_order
from json_regress.plugin import Failure, Findings
from json_regress_checkpoints.compare.findings import Location, MetadataLocation, Values
from json_regress_checkpoints.format.manifest import ARGUMENTS, IDENTITIES
from json_regress_checkpoints.format.reading import Recording
from json_regress_checkpoints.format.redaction import compared_file_metadata, compared_metadata, is_ignored
from json_regress_checkpoints.rules import CheckpointRules, member_name
from json_regress_tensor.api import Names

_BOOKKEEPING = ("format", "total_size")
"""What libraries put in `__metadata__` about the file itself."""


def compare_metadata(
    expected: Recording, actual: Recording, rules: CheckpointRules, findings: Findings
) -> None:
    """The second stage: whether two recordings are runs of the same model on the same input."""
    variable = rules.variable_metadata
    for recording in (expected, actual):
        if absent := [key for key in variable if key not in recording.metadata]:
            message = f"variable_metadata: {recording.source.name} has no metadata {min(absent)!r}"
            raise Failure("invalid_rules", message)
    sides = [compared_metadata(recording, Names(rules)) for recording in (expected, actual)]
    for key in differing_keys(*sides):
        if key == IDENTITIES:
            continue  # It is a hint for a reference that follows, and older recordings lack it.
        if key not in variable and (key != ARGUMENTS or _has_swapped_arguments(expected, actual, variable)):
            details = Values.of(*(_text(side, key) for side in sides))
            findings.add_error("source_mismatch", MetadataLocation(f"/metadata/{escape_key(key)}"), details)


def _has_swapped_arguments(expected: Recording, actual: Recording, variable: tuple[str, ...]) -> bool:
    """Whether the same inputs went to other parameters. A port may name its own otherwise, or not at all."""
    if "input_sha256" in variable or expected.metadata["input_sha256"] != actual.metadata["input_sha256"]:
        return False
    expected_digests, actual_digests = (side.metadata.get(ARGUMENTS, {}) for side in (expected, actual))
    if not (isinstance(expected_digests, dict) and isinstance(actual_digests, dict)):
        return True
    return any(
        expected_digests[name] != actual_digests[name]
        for name in expected_digests.keys() & actual_digests.keys()
    )


def other_differences(
    expected: Recording, actual: Recording, partners: dict[int, int], names: Names
) -> Iterator[tuple[Location | MetadataLocation, Values]]:
    """Members beside a JSON tensor's own, and the rest of `__metadata__` if both sides are safetensors."""
    if expected.other_members or actual.other_members:
        for index, partner in partners.items():
            position = expected.positions[index]
            sides = expected.other_members.get(index, {}), actual.other_members.get(partner, {})
            for member, text in (*sides[0].items(), *sides[1].items()):
                names.refuse_within(member_name(position.layer, member), text)
            for member in differing_keys(*sides):
                if not is_ignored(names, member_name(position.layer, member)):
                    location = Location.of(index, position, f"/{escape_key(member)}")
                    yield location, Values.of(*(side.get(member) for side in sides))
    if expected.file_metadata is not None and actual.file_metadata is not None:
        files = [
            compared_file_metadata(side, names) for side in (expected.file_metadata, actual.file_metadata)
        ]
        for key in differing_keys(*files):
            if key not in _BOOKKEEPING:
                details = Values.of(*(_text(side, key) for side in files))
                yield MetadataLocation(f"/__metadata__/{escape_key(key)}"), details


def differing_keys(expected: Mapping[str, object], actual: Mapping[str, object]) -> list[str]:
    """The keys that one side lacks or whose values differ as JSON, in the order of their pointers."""
    shared = expected.keys() & actual.keys()
    equal = {key for key in shared if _comparable(expected[key]) == _comparable(actual[key])}
    return sorted({*expected, *actual} - equal, key=lambda key: utf16_order(escape_key(key)))


def _comparable(value: object) -> object:
    """A form in which `==` is JSON's equality: `1` is `1.0`, and is not `true`."""
    if isinstance(value, dict):
        return {key: _comparable(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_comparable(item) for item in value]
    if isinstance(value, bool):
        return ("bool", value)
    return Decimal(repr(value)) if isinstance(value, float) else value


def _text(metadata: Mapping[str, object], key: str) -> str | None:
    return dumps_line(metadata[key]) if key in metadata else None
