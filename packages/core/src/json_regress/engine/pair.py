"""Comparing one pair of inputs: by their mode, or byte for byte."""

import msgspec

from json_regress.config.resolve import Resolution
from json_regress.executor import Executor
from json_regress.inputs import Source, unchanged
from json_regress.reporting.findings import Findings, to_plain
from json_regress.reporting.result import Result

_CHUNK = 1 << 18


class _DifferingBytes(msgspec.Struct):
    """The details of a `file_mismatch`."""

    offset: int
    expected_size: int
    actual_size: int


def compare_pair(
    expected: Source, actual: Source, resolution: Resolution, executor: Executor, max_findings: int
) -> Result:
    """Run the resolution's mode on two files or values. Raises `Failure` if it gives no verdict."""
    mode = resolution.mode
    findings = Findings(max_findings)
    parts = [part for side in (expected, actual) for part in resolution.parts_of(side).values()]
    # A part that is missing is for the mode to report, which knows what named it.
    with unchanged(expected, actual, *(part for part in parts if part.path and part.path.is_file())):
        statistics = mode.call(
            "compare",
            (dict, msgspec.Struct),
            expected=expected,
            actual=actual,
            rules=resolution.rules,
            findings=findings,
            executor=executor,
        )
    with mode.guard():
        return Result(findings, mode.name, resolution.given, to_plain(statistics or {}))


def compare_bytes(expected: Source, actual: Source, max_findings: int) -> Result:
    """Compare two files that no mode takes."""
    findings = Findings(max_findings)
    with unchanged(expected, actual):
        offset = _first_differing_byte(expected, actual)
    if offset is not None:
        findings.add("file_mismatch", {}, _DifferingBytes(offset, expected.size(), actual.size()))
    return Result(findings)


def _first_differing_byte(expected: Source, actual: Source) -> int | None:
    offset = 0
    with expected.open() as expected_file, actual.open() as actual_file:
        while True:
            expected_chunk, actual_chunk = expected_file.read(_CHUNK), actual_file.read(_CHUNK)
            if expected_chunk != actual_chunk:
                break
            if not expected_chunk:
                return None
            offset += len(expected_chunk)
    shared_length = min(len(expected_chunk), len(actual_chunk))
    for index in range(shared_length):
        if expected_chunk[index] != actual_chunk[index]:
            return offset + index
    return offset + shared_length
