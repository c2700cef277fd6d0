"""One comparison of two tables, from sources to findings; and calibration, which is several."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
from msgspec import UNSET, UnsetType

from json_regress.plugin import Calibration, Executor, Findings, Source
from json_regress_table.compare.cells import Tally
from json_regress_table.compare.columns import ColumnPair, Columns, pair_columns
from json_regress_table.compare.findings import (
    ColumnMismatch,
    Location,
    LoneRow,
    LoneRows,
    Sample,
    Statistics,
    shown,
)
from json_regress_table.compare.in_order import Lone, Outcome, check_skipped, compare_in_order, threads_for
from json_regress_table.compare.metadata import differing_keys
from json_regress_table.compare.shuffled import compare_shuffled
from json_regress_table.formats.reading import read_both
from json_regress_table.model.table import Spool, Table
from json_regress_table.model.types import leaves
from json_regress_table.rules import TableRules
from json_regress_tensor.api import WorstError, calibrate_names, rounded, spell, suggest_rename, worst_by_name

_MAX_HELD = 64 << 20
"""How many bytes of CSV or Arrow cells stay in memory. The rest go to a temporary file."""


class _Compared(NamedTuple):
    expected: Table
    actual: Table
    columns: Columns
    outcome: Outcome


@contextlib.contextmanager
def _compared(
    sources: tuple[Source, Source], rules: TableRules, blank: Tally, executor: Executor
) -> Iterator[_Compared]:
    """The tables can be read again until the block ends."""
    with Spool(min(rules.memory_mb << 18, _MAX_HELD)) as spool:
        expected, actual = read_both(*sources, rules, spool, executor.threads)
        columns = pair_columns(expected, actual, rules, threads_for(expected.rows, executor))
        pairs = list(columns.pairs.values())
        if not columns.pairs.keys() >= set(rules.keys):
            # The types of a key differ too much for any row to be paired, and that is the finding.
            outcome = Outcome(blank)
        elif rules.keys or rules.unordered:
            outcome = compare_shuffled(expected, actual, pairs, rules, blank, executor)
        else:
            outcome = compare_in_order(expected, actual, pairs, blank, executor)
        yield _Compared(expected, actual, columns, outcome)


def compare(
    expected: Source, actual: Source, rules: TableRules, findings: Findings, executor: Executor
) -> Statistics:
    """Add the findings: columns that cannot be compared, lone rows, and columns and metadata that differ."""
    with _compared((expected, actual), rules, Tally(rules.max_samples), executor) as compared:
        columns, outcome = compared.columns, compared.outcome
        for name, (code, dtypes) in columns.problems.items():
            findings.add(code, Location(name), dtypes)
        keys = [columns.pairs[name] for name in rules.keys if name in columns.pairs]
        naming = keys or list(columns.pairs.values())
        if outcome.missing.total:
            findings.add("missing_rows", Location(), _lone_rows(compared.expected, outcome.missing, naming))
        if outcome.unexpected.total:
            findings.add(
                "unexpected_rows", Location(), _lone_rows(compared.actual, outcome.unexpected, naming)
            )
        differing = [pair for name, pair in columns.pairs.items() if outcome.tally(name).mismatched]
        # Even if other findings have filled the list, one of these is named.
        listed = {pair.name: _mismatch(pair, outcome) for pair in differing[: max(findings.room, 1)]}
        if keys:
            samples = [
                each for details in listed.values() for each in (*details.samples, details.worst) if each
            ]
            _name_by_key(samples, compared.expected, keys)
        for name, details in listed.items():
            findings.add("column_mismatch", Location(name), details)
        findings.count(len(differing) - len(listed), "column_mismatch")
        for name, values in differing_keys(compared.expected, compared.actual, columns, rules):
            findings.add("metadata_mismatch", Location(metadata=name), values)
        if not findings.total:
            check_skipped(compared.expected, outcome.skipped, executor)
        statistics = _statistics(compared, len(columns.problems.keys() | {pair.name for pair in differing}))
        return msgspec.structs.replace(statistics, finding_groups=findings.groups())


def _mismatch(pair: ColumnPair, outcome: Outcome) -> ColumnMismatch:
    tally, allowed = outcome.tally(pair.name), pair.in_force()
    return ColumnMismatch(
        expected_dtype=pair.dtypes.expected_dtype,
        actual_dtype=pair.dtypes.actual_dtype,
        stray=(pair.numbers and pair.numbers.stray) or UNSET,
        total=outcome.paired,
        mismatched=tally.mismatched,
        samples=tally.samples,
        samples_truncated=tally.mismatched > len(tally.samples),
        worst=tally.worst,
        passing_absolute=tally.passing_absolute if math.isfinite(tally.passing_absolute) else None,
        passing_relative=tally.passing_relative if math.isfinite(tally.passing_relative) else None,
        relative_l2=rounded(tally.relative_l2) if tally.relative_l2 else UNSET,
        allowed={leaf: tolerances.stated() for leaf, tolerances in allowed.items()},
    )


def _values_at(table: Table, pairs: list[ColumnPair], rows: Iterable[int]) -> dict[int, dict[str, Any]]:
    """The cells of a few rows, as a report shows them. Each chunk is read once."""
    found: dict[int, dict[str, Any]] = {row: {} for row in sorted(rows)}
    for _, group in itertools.groupby(found, table.chunk_at):
        wanted = list(group)
        for pair in pairs:
            start = wanted[0]
            for cells in pair.read(table, range(start, wanted[-1] + 1)):
                for row in wanted:
                    if start <= row < start + len(cells):
                        found[row][pair.name] = shown(cells.slice(row - start, 1), pair.name, pair.secrets)
                start += len(cells)
    return found


def _name_by_key(samples: list[Sample], expected: Table, keys: list[ColumnPair]) -> None:
    values = _values_at(expected, keys, (sample.row - 1 for sample in samples))
    for sample in samples:
        sample.key = values[sample.row - 1]


def _lone_rows(table: Table, lone: Lone, naming: list[ColumnPair]) -> LoneRows:
    samples = [LoneRow(row + 1, values) for row, values in _values_at(table, naming, lone.first).items()]
    return LoneRows(lone.total, samples, lone.total > len(samples))


def _statistics(compared: _Compared, differing: int) -> Statistics:
    expected, actual, columns, outcome = compared
    tallies = outcome.tallies.values()
    errors = [error for tally in tallies for (_, dtype), error in tally.errors.items() if dtype == "float64"]
    kept = ([name for name in columns.names if name in table.columns] for table in (expected, actual))
    return Statistics(
        expected_rows=expected.rows,
        actual_rows=actual.rows,
        paired_rows=outcome.paired,
        columns=len(columns.names),
        compared_columns=len(columns.pairs),
        differing_columns=differing,
        ignored_columns=columns.ignored,
        max_absolute_error=spell(max((error.absolute for error in errors), default=0.0)),
        respelled_cells=sum(tally.respelled for tally in tallies),
        empty_rows=_by_side(expected.empty_rows, actual.empty_rows),
        null_rows=_by_side(expected.null_rows, actual.null_rows),
        ignored_parts=_by_side(expected.ignored_parts, actual.ignored_parts),
        suggested_rename=(suggest_rename(*kept) if columns.problems else None) or UNSET,
        unused_rules=columns.unused_rules or UNSET,
    )


def _by_side(expected: int, actual: int) -> dict[str, int] | UnsetType:
    return {"expected": expected, "actual": actual} if expected or actual else UNSET


def calibrate(pairs: list[tuple[Source, Source]], rules: TableRules, margin: float) -> Calibration:
    """An `absolute` for each floating column, and for any other numbers or times that differed."""
    runs = []
    with Executor() as executor:
        for sources in pairs:
            with _compared(
                sources, _pairing_rules(rules), Tally(0, measures_size=True), executor
            ) as compared:
                runs.append(worst_by_name(_worst_errors(compared, rules)))
    return calibrate_names(runs, "absolute", rules, margin)


def _pairing_rules(rules: TableRules) -> TableRules:
    """A multiset pairs rows by the columns that have no tolerance, so the floating ones need one already."""
    return msgspec.structs.replace(rules, absolute=rules.absolute or 5e-324) if rules.unordered else rules


def _worst_errors(compared: _Compared, rules: TableRules) -> Iterator[tuple[str, str, WorstError]]:
    for name, pair in compared.columns.pairs.items():
        for leaf, kind in leaves(pair.type, name):
            if pa.types.is_floating(kind) and name not in rules.keys:
                yield leaf, "float64", WorstError(0.0)
        for (leaf, dtype), error in compared.outcome.tally(name).errors.items():
            yield leaf, dtype, error
