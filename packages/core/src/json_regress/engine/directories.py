"""Comparing two directories, file by file, into one report."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import msgspec

from json_regress.config.modes import load_mode
from json_regress.config.rules import Rules
from json_regress.engine.listing import Listing, list_folder, parts_of, takes
from json_regress.engine.pair import Result, compare_pair
from json_regress.errors import Failure
from json_regress.executor import Executor, batched
from json_regress.inputs import Source, unchanged
from json_regress.ordering import utf16_order
from json_regress.plugins.manager import Plugin
from json_regress.progress import progress
from json_regress.reporting.findings import Findings

MAX_FILES_DESCRIBED = 10
_BATCH_BYTES = 4 << 20
# Opening and parsing any file takes about as long as reading this much more.
_FILE_OVERHEAD = 32 << 10


class FilePair(msgspec.Struct, frozen=True):
    name: str
    expected: Source | None
    actual: Source | None
    size: int


def pair_files(plugin: Plugin, expected: Source, actual: Source, rules: Rules) -> tuple[list[FilePair], int]:
    """The files of both directories in report order, and how many names were ignored."""
    sides = [_inputs_in(plugin, folder, rules) for folder in (expected, actual)]
    pairs = []
    for name in sorted(sides[0].files.keys() | sides[1].files.keys(), key=utf16_order):
        ours, theirs = (side.files.get(name) for side in sides)
        size = _size(plugin, ours) + _size(plugin, theirs) if ours and theirs else 0
        pairs.append(FilePair(name, ours, theirs, size + _FILE_OVERHEAD))
    return pairs, len({*sides[0].ignored, *sides[1].ignored})


def compare_directories(
    plugin: Plugin, expected: Source, actual: Source, rules: Rules, executor: Executor
) -> Result:
    pairs, ignored = pair_files(plugin, expected, actual, rules)
    if not pairs:
        left_out = ", apart from ignored ones" if ignored else ""
        message = f"nothing to compare: {expected.name} and {actual.name} hold no files{left_out}"
        raise Failure("invalid_input", message)
    findings = Findings(rules.max_findings)
    errors: list[dict[str, Any]] = []
    mismatches: list[dict[str, Any]] = []
    differing = 0
    with progress("comparing files", sum(pair.size for pair in pairs)) as bar:
        for pair, (found, statistics) in zip(pairs, _results(pairs, rules, executor), strict=True):
            bar.advance(pair.size)
            findings.extend(found, file=pair.name)
            differing += bool(found.total)
            described = errors if found.has_error else mismatches
            if found.total and len(described) < MAX_FILES_DESCRIBED:
                described.append(
                    {
                        "file": pair.name,
                        "status": "error" if found.has_error else "mismatch",
                        "findings_total": found.total,
                        "statistics": statistics,
                    }
                )
    return findings, {
        "total_files": len(pairs),
        "differing_files": differing,
        "ignored_files": ignored,
        "files": [*errors, *mismatches][:MAX_FILES_DESCRIBED],
    }


def _inputs_in(plugin: Plugin, folder: Source, rules: Rules) -> Listing:
    listing = list_folder(folder, rules.ignore_files, functools.partial(takes, plugin, rules))
    for name, source in list(listing.files.items()):
        # A file that is itself a part is never asked, so files that name each other cannot all drop out.
        if name in listing.files:
            for part in parts_of(plugin, name, source):
                listing.files.pop(part, None)
    return listing


def _size(plugin: Plugin, source: Source) -> int:
    """An estimate, for sharing out the work. A file that cannot be read fails in its turn."""
    with contextlib.suppress(OSError):
        return source.size() + sum(part.size() for part in parts_of(plugin, "", source).values())
    return 0


def _results(pairs: list[FilePair], rules: Rules, executor: Executor) -> Iterator[Result]:
    """Share the files among the workers, except that one that outweighs the rest gets them all."""
    total = sum(pair.size for pair in pairs)
    largest = max(pairs, key=lambda pair: pair.size)
    parallel = executor.workers(total) > 1
    alone = parallel and 2 * largest.size > total
    shared = [pair for pair in pairs if not (alone and pair is largest)]
    inner = Executor(1) if parallel else executor
    work = batched(shared, _BATCH_BYTES, lambda pair: pair.size)
    batches = executor.map(functools.partial(_compare_batch, rules, inner), work, total)
    results = (result for batch in batches for result in batch)
    for pair in pairs:
        yield _compare_batch(rules, executor, [pair])[0] if alone and pair is largest else next(results)


def _compare_batch(rules: Rules, executor: Executor, batch: list[FilePair]) -> list[Result]:
    plugin = load_mode(rules.mode)
    results = []
    for pair in batch:
        try:
            results.append(_compare_files(plugin, pair, rules, executor))
        except Failure as failure:
            findings = Findings(rules.max_findings)
            findings.add_failure(failure)
            results.append((findings, {}))
    return results


def _compare_files(plugin: Plugin, pair: FilePair, rules: Rules, executor: Executor) -> Result:
    findings = Findings(rules.max_findings)
    if pair.expected is None or pair.actual is None:
        findings.add("missing_file" if pair.expected else "unexpected_file", {}, {})
        return findings, {}
    if takes(plugin, rules, pair.expected) or takes(plugin, rules, pair.actual):
        return compare_pair(plugin, pair.expected, pair.actual, rules, executor)
    with unchanged(pair.expected, pair.actual):
        offset = _first_differing_byte(pair.expected, pair.actual)
    if offset is not None:
        sizes = {"expected_size": pair.expected.size(), "actual_size": pair.actual.size()}
        findings.add("file_mismatch", {}, {"offset": offset, **sizes})
    return findings, {}


def _first_differing_byte(expected: Source, actual: Source) -> int | None:
    offset = 0
    with expected.open() as ours, actual.open() as theirs:
        while (left := ours.read(1 << 18)) == (right := theirs.read(1 << 18)):
            if not left:
                return None
            offset += len(left)
    differing = (at for at, (a, b) in enumerate(zip(left, right, strict=False)) if a != b)
    return offset + next(differing, min(len(left), len(right)))
