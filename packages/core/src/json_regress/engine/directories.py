"""Comparing two directories, file by file, into one result.

Files pair by relative path, and the plan gives each pair its mode and rules. The pairs are shared among
the workers in batches, and their results are joined in the order of the names, so the report does not
depend on how the work was split.
"""

import functools
from collections.abc import Iterator
from typing import Any

import msgspec

from json_regress.config.layers import globs_of, selectors, stricter_rules
from json_regress.config.listing import data_inside
from json_regress.config.plan import Plan, reaches
from json_regress.config.rules import BYTES
from json_regress.engine.other_files import compare_bytes, describe_format
from json_regress.engine.pair import compare_pair
from json_regress.engine.pairing import FilePair
from json_regress.engine.reach import Reach, reach_of
from json_regress.errors import Failure
from json_regress.executor import Executor, batched
from json_regress.progress import progress
from json_regress.reporting.findings import Findings, UnusedRule, listed_statistic, to_plain
from json_regress.reporting.result import Result, Status
from json_regress.reporting.shares import FINDING_GROUPS
from json_regress.reporting.summary import MIXED_MODES, UNUSED_RULES

MAX_FILES_DESCRIBED = 10
_FILES_KEPT_WHOLE = 200
"""Of later files that differ, only the first finding is kept for the summary, the page and JUnit."""
_BATCH_BYTES = 4 << 20


class _DifferingFile(msgspec.Struct):
    file: str
    status: Status
    findings_total: int
    statistics: dict[str, Any]
    # These two are given only where they are not the report's own.
    mode: str | msgspec.UnsetType = msgspec.UNSET
    rules: dict[str, Any] | msgspec.UnsetType = msgspec.UNSET


class _Statistics(msgspec.Struct, omit_defaults=True):
    total_files: int
    differing_files: int
    ignored_files: int
    files: list[_DifferingFile]
    compared_as_bytes: "_AsBytes | None" = None
    unused_rules: list[dict[str, Any]] = []


class _AsBytes(msgspec.Struct):
    """How many files no mode read, and the first few, each with its format where that is known."""

    total: int
    files: list[dict[str, str]]


class _UnusedRules:
    """Finds the entries of the rules that selected nothing in any file that they applied to."""

    def __init__(self) -> None:
        # Files that have the same mode and rules share the entries that none of them has used so far.
        self._groups: list[tuple[dict[str, Any], list[dict[str, Any]]]] = []

    def add(self, rules: dict[str, Any], unused: list[dict[str, Any]]) -> None:
        for group_rules, so_far in self._groups:
            if group_rules == rules:
                if so_far:
                    keys = set(map(_key, unused))
                    so_far[:] = [notice for notice in so_far if _key(notice) in keys]
                return
        self._groups.append((rules, list(unused)))

    def notices(self, written: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """`written` has the layers of the rules. No mode can report an item of a rule that it lacks."""
        hint = "it reached no file whose mode has this rule"
        found = {
            (rule, entry): {"rule": rule, "entry": entry, "hint": hint}
            for layer in written
            for rule, entry in stricter_rules(layer)
        }
        found |= {_key(notice): notice for _, unused in self._groups for notice in unused}
        for rules, unused in self._groups:
            in_effect = {(rule, entry) for rule, value in rules.items() for entry in selectors(value)}
            in_effect.update(stricter_rules(rules))
            for used in in_effect - set(map(_key, unused)):
                found.pop(used, None)
        return list(found.values())


def _key(notice: dict[str, Any]) -> tuple[str, str | None]:
    return notice["rule"], notice["entry"]


def compare_directories(pairs: list[FilePair], ignored: int, plan: Plan, executor: Executor) -> Result:
    """Compare what `pair_files` gave. A failure in one file is a finding, and stops no other."""
    findings = Findings(plan.max_findings)
    modes = set()
    differing = 0
    doubt = None
    as_bytes = []
    by_file = {}
    unused = _UnusedRules()
    # Errors are listed before mismatches, so the first few of each are kept.
    described: dict[Status, list[tuple[str, Result]]] = {"error": [], "mismatch": []}
    with progress("comparing files", sum(pair.size for pair in pairs)) as bar:
        for pair, result in zip(pairs, _results(pairs, plan, executor), strict=True):
            bar.advance(pair.size)
            doubt = doubt or result.doubt
            if result.rules is not None:
                modes.add(result.mode)
                notices = listed_statistic(result.statistics, UNUSED_RULES, UnusedRule)
                unused.add(result.rules, notices)
                if notices == result.statistics.get(UNUSED_RULES):
                    del result.statistics[UNUSED_RULES]
            elif result.mode == BYTES:
                as_bytes.append(pair)
            if result.status != "match":
                findings.extend(result.findings, file=pair.name)
                differing += 1
                if len(described[result.status]) < MAX_FILES_DESCRIBED:
                    described[result.status].append((pair.name, result))
            by_file[pair.name] = _abridged(result, differing)

    mode = MIXED_MODES if len(modes) > 1 else next(iter(modes), plan.named or BYTES)
    first_files = [*described["error"], *described["mismatch"]][:MAX_FILES_DESCRIBED]
    files = [_describe(name, result, mode, plan.given) for name, result in first_files]
    statistics = _Statistics(len(pairs), differing, ignored, files)
    unused_globs = _unused_globs(pairs, plan)
    matched = [entry for entry in plan.entries if not set(globs_of(entry)) <= set(unused_globs)]
    statistics.unused_rules = [{"rule": "files", "entry": glob} for glob in unused_globs]
    statistics.unused_rules += unused.notices([plan.given, *matched])
    if as_bytes:
        statistics.compared_as_bytes = _AsBytes(
            len(as_bytes), list(map(_named, as_bytes[:MAX_FILES_DESCRIBED]))
        )
    return Result(findings, mode, plan.given, to_plain(statistics), doubt, files=by_file)


def _abridged(result: Result, differing_so_far: int) -> Result:
    """As much of a file's result as the renderers need, so that many files take little memory."""
    if result.status == "match":
        return Result(result.findings, result.mode)
    if differing_so_far <= _FILES_KEPT_WHOLE:
        return result
    first = Findings(1)
    first.extend(result.findings)
    statistics = {name: value for name, value in result.statistics.items() if name != FINDING_GROUPS}
    return msgspec.structs.replace(result, findings=first, statistics=statistics)


def _unused_globs(pairs: list[FilePair], plan: Plan) -> list[str]:
    if not plan.entries:
        return []
    names = []
    real_names = [side.member for pair in pairs if pair.parts for side in pair.sides]
    for pair in pairs:
        for side in pair.sides:
            names.append(plan.known_as(side, side.member) if pair.parts else side.member)
            if side.is_folder:
                names += data_inside(side)
    globs = dict.fromkeys(glob for entry in plan.entries for glob in globs_of(entry))
    return [glob for glob in globs if not reaches(glob, names, real_names)]


def _named(pair: FilePair) -> dict[str, str]:
    kind = describe_format(pair.sides[0])
    return {"file": pair.name, "format": kind} if kind else {"file": pair.name}


def _describe(name: str, result: Result, report_mode: str, report_rules: dict[str, Any]) -> _DifferingFile:
    entry = _DifferingFile(name, result.status, result.findings.total, result.statistics)
    if result.rules is not None and result.mode != report_mode:
        entry.mode = result.mode
    if result.rules is not None and result.rules != report_rules:
        entry.rules = result.rules
    return entry


def _results(pairs: list[FilePair], plan: Plan, executor: Executor) -> Iterator[Result]:
    """The result of each pair, in order."""
    total = sum(pair.size for pair in pairs)
    reach = reach_of(plan, pairs)
    if not plan.works_in_other_processes:
        yield from (_compare_file(plan, reach, executor, pair) for pair in pairs)
        return
    # A worker compares each of its files by itself. One file that outweighs all the rest would leave the
    # other workers idle, so it is compared from here instead, and its mode shares it among them.
    has_workers = executor.workers(total) > 1
    largest = max(pairs, key=lambda pair: pair.size)
    dominant = largest if has_workers and 2 * largest.size > total else None
    batches = batched((pair for pair in pairs if pair is not dominant), _BATCH_BYTES, lambda pair: pair.size)
    task = functools.partial(_compare_batch, plan, reach, Executor(1) if has_workers else executor)
    results = (result for batch in executor.map(task, batches, total) for result in batch)
    for pair in pairs:
        yield _compare_file(plan, reach, executor, pair) if pair is dominant else next(results)


def _compare_batch(
    plan: Plan, reach: Reach | None, executor: Executor, batch: list[FilePair]
) -> list[Result]:
    return [_compare_file(plan, reach, executor, pair) for pair in batch]


def _compare_file(plan: Plan, reach: Reach | None, executor: Executor, pair: FilePair) -> Result:
    findings = Findings(plan.max_findings)
    if pair.expected is None or pair.actual is None:
        findings.add("missing_file" if pair.expected else "unexpected_file", {}, {})
        return Result(findings)
    resolution = None
    try:
        resolution = plan.for_files(pair.expected, pair.actual)
        if plan.entries:
            plan.refuse_dropped(plan.entries_of(pair.sides), resolution.given if resolution else {})
        if resolution is None:
            return compare_bytes(pair.expected, pair.actual, plan)
        if reach:
            return reach.compare(pair, resolution, executor)
        return compare_pair(pair.expected, pair.actual, resolution, executor, plan.max_findings)
    except Failure as failure:
        findings.add_failure(failure)
        return Result(findings, resolution.rules.mode, resolution.given) if resolution else Result(findings)
