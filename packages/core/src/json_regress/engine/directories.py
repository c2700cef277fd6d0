"""Comparing two directories, file by file, into one result.

Files pair by relative path, and the plan gives each pair its mode and rules. The pairs are shared among
the workers in batches, and their results are joined in the order of the names, so the report does not
depend on how the work was split.
"""

import functools
from collections.abc import Iterator
from typing import Any

import msgspec

from json_regress.config.resolve import Plan
from json_regress.engine.pair import compare_bytes, compare_pair
from json_regress.errors import Failure
from json_regress.executor import Executor, batched
from json_regress.inputs import Source
from json_regress.ordering import utf16_order
from json_regress.progress import progress
from json_regress.reporting.findings import Findings, to_plain
from json_regress.reporting.result import Result, Status
from json_regress.reporting.summary import MIXED_MODES

MAX_FILES_DESCRIBED = 10
_BATCH_BYTES = 4 << 20
# Opening and parsing any file takes about as long as reading this much more.
_FILE_OVERHEAD = 32 << 10


class FilePair(msgspec.Struct, frozen=True):
    """One relative path of two directories. A side that lacks it is None."""

    name: str
    expected: Source | None
    actual: Source | None
    size: int
    """An estimate of the work in bytes, for sharing it out."""


class _DifferingFile(msgspec.Struct):
    file: str
    status: Status
    findings_total: int
    statistics: dict[str, Any]
    # These two are given only where they are not the report's own.
    mode: str | msgspec.UnsetType = msgspec.UNSET
    rules: dict[str, Any] | msgspec.UnsetType = msgspec.UNSET


class _Statistics(msgspec.Struct):
    total_files: int
    differing_files: int
    ignored_files: int
    files: list[_DifferingFile]


def pair_files(expected: Source, actual: Source, plan: Plan) -> tuple[list[FilePair], int]:
    """The files of both directories in the report's order, and how many names were ignored."""
    in_expected, in_actual = plan.list_inputs(expected), plan.list_inputs(actual)
    pairs = []
    for name in sorted(in_expected.files.keys() | in_actual.files.keys(), key=utf16_order):
        expected_file, actual_file = in_expected.files.get(name), in_actual.files.get(name)
        size = _FILE_OVERHEAD
        if expected_file and actual_file:
            size += _size(expected_file, plan) + _size(actual_file, plan)
        pairs.append(FilePair(name, expected_file, actual_file, size))
    return pairs, len({*in_expected.ignored, *in_actual.ignored})


def compare_directories(expected: Source, actual: Source, plan: Plan, executor: Executor) -> Result:
    """Compare every file of two directories. A failure in one file is a finding, and stops no other."""
    pairs, ignored = pair_files(expected, actual, plan)
    if not pairs:
        left_out = ", apart from ignored ones" if ignored else ""
        message = f"nothing to compare: {expected.name} and {actual.name} hold no files{left_out}"
        raise Failure("invalid_input", message)

    findings = Findings(plan.max_findings)
    modes = set()
    differing = 0
    # Errors are listed before mismatches, so the first few of each are kept.
    described: dict[Status, list[tuple[str, Result]]] = {"error": [], "mismatch": []}
    with progress("comparing files", sum(pair.size for pair in pairs)) as bar:
        for pair, result in zip(pairs, _results(pairs, plan, executor), strict=True):
            bar.advance(pair.size)
            findings.extend(result.findings, file=pair.name)
            if result.rules is not None:
                modes.add(result.mode)
            if result.status != "match":
                differing += 1
                if len(described[result.status]) < MAX_FILES_DESCRIBED:
                    described[result.status].append((pair.name, result))

    mode = MIXED_MODES if len(modes) > 1 else next(iter(modes), plan.whole.rules.mode)
    first_files = [*described["error"], *described["mismatch"]][:MAX_FILES_DESCRIBED]
    files = [_describe(name, result, mode, plan.whole.given) for name, result in first_files]
    statistics = _Statistics(len(pairs), differing, ignored, files)
    return Result(findings, mode, plan.whole.given, to_plain(statistics))


def _describe(name: str, result: Result, report_mode: str, report_rules: dict[str, Any]) -> _DifferingFile:
    entry = _DifferingFile(name, result.status, result.findings.total, result.statistics)
    if result.rules is not None and result.mode != report_mode:
        entry.mode = result.mode
    if result.rules is not None and result.rules != report_rules:
        entry.rules = result.rules
    return entry


def _size(file: Source, plan: Plan) -> int:
    try:
        return file.size() + sum(part.size() for part in plan.parts_of(file).values())
    except OSError:
        # A file that cannot be read fails in its turn.
        return 0


def _results(pairs: list[FilePair], plan: Plan, executor: Executor) -> Iterator[Result]:
    """The result of each pair, in order."""
    total = sum(pair.size for pair in pairs)
    if not plan.works_in_other_processes:
        yield from (_compare_file(plan, executor, pair) for pair in pairs)
        return
    # A worker compares each of its files by itself. One file that outweighs all the rest would leave the
    # other workers idle, so it is compared from here instead, and its mode shares it among them.
    has_workers = executor.workers(total) > 1
    largest = max(pairs, key=lambda pair: pair.size)
    dominant = largest if has_workers and 2 * largest.size > total else None
    batches = batched((pair for pair in pairs if pair is not dominant), _BATCH_BYTES, lambda pair: pair.size)
    task = functools.partial(_compare_batch, plan, Executor(1) if has_workers else executor)
    results = (result for batch in executor.map(task, batches, total) for result in batch)
    for pair in pairs:
        yield _compare_file(plan, executor, pair) if pair is dominant else next(results)


def _compare_batch(plan: Plan, executor: Executor, batch: list[FilePair]) -> list[Result]:
    return [_compare_file(plan, executor, pair) for pair in batch]


def _compare_file(plan: Plan, executor: Executor, pair: FilePair) -> Result:
    findings = Findings(plan.max_findings)
    if pair.expected is None or pair.actual is None:
        findings.add("missing_file" if pair.expected else "unexpected_file", {}, {})
        return Result(findings)
    resolution = None
    try:
        resolution = plan.for_files(pair.expected, pair.actual)
        if resolution is None:
            return compare_bytes(pair.expected, pair.actual, plan.max_findings)
        return compare_pair(pair.expected, pair.actual, resolution, executor, plan.max_findings)
    except Failure as failure:
        findings.add_failure(failure)
        return Result(findings, resolution.rules.mode, resolution.given) if resolution else Result(findings)
