"""The words for a port's faulty layers, which the summary and the page share."""

import re
from collections.abc import Sequence

from msgspec import UNSET

from json_regress.terminal import counted, visible
from json_regress_checkpoints.compare.findings import Fault, Statistics
from json_regress_checkpoints.format.manifest import END_TO_END, EPSILON, INPUT
from json_regress_tensor.api import figure

NON_FINITE = "NaN or inf"
_COLUMNS = ("Layer", "Error", "Limit", "Times its limit", "Worst at", "Seen in")

_FAULTS_SHOWN = 80
_RANKED_FROM = 12
"""So many faults are more likely one cause, such as quantization, and then their sizes are what counts."""
_NAMES_SHOWN = 3
_CACHE_OR_TOKENS = re.compile(r":(cache|generate)\b")


def headline(statistics: Statistics) -> str:
    parts = []
    if statistics.faulty_layers:
        parts.append(counted(len(statistics.faulty_layers), "faulty layer"))
    if statistics.unchecked_layers:
        parts.append(f"{counted(len(statistics.unchecked_layers), 'layer')} that cannot be checked")
    return f"{' and '.join(parts)}, in {counted(statistics.compared_checkpoints or 0, 'checkpoint')}"


def lines(statistics: Statistics) -> list[str]:
    """A table of the faults, and what else a reader needs to know about them."""
    faults, total = statistics.faults or [], len(statistics.faulty_layers or [])
    result = []
    if len(faults) >= _RANKED_FROM:
        faults = _ranked(faults)
        result.append("by their own error, largest first:")
    if faults:
        columns, *rows = table(faults[:_FAULTS_SHOWN], statistics)
        result += aligned([list(map(str.lower, columns)), *(list(map(visible, row)) for row in rows)])
    if total > _FAULTS_SHOWN:
        result.append(f"and {total - _FAULTS_SHOWN:,} more: --html or --report lists them")
    return result + notes(statistics)


def notes(statistics: Statistics) -> list[str]:
    result = []
    if statistics.faulty_layers == [END_TO_END]:
        cause = "their errors add up to more than an honest port's do"
        if any(_CACHE_OR_TOKENS.search(fault.layer) for fault in statistics.faults or []):
            cause = "the port's cache, or what it generated, differs"
        result.append(f"each layer is within its limit, but {cause}")
    if statistics.after_non_finite:
        result.append(
            f"NaN or infinity spreads to {counted(statistics.after_non_finite, 'later checkpoint')}"
        )
    if statistics.unchecked_layers:
        result.append(f"a limit that would pass nearly anything: {some(statistics.unchecked_layers)}")
        result.append('the port\'s dtype cannot compute these layers: give each its own limit in "overrides"')
    return result


def _ranked(faults: Sequence[Fault]) -> list[Fault]:
    """Those without a figure, such as NaN, come first."""
    return sorted(faults, key=lambda fault: (fault.error is not None, -(fault.error or 0.0)))


def table(faults: Sequence[Fault], statistics: Statistics) -> list[list[str]]:
    """The names of the columns, and then a row for each fault."""
    rows = [list(_COLUMNS), *(_cells(fault, statistics) for fault in faults)]
    return rows if any(row[-1] for row in rows[1:]) else [row[:-1] for row in rows]


def _cells(fault: Fault, statistics: Statistics) -> list[str]:
    if fault.non_finite:
        error = NON_FINITE
    elif fault.error is None:
        error = f"{fault.code.removesuffix('_mismatch')} differs"
    else:
        error = figure(fault.error)
    seen_in = "" if fault.layer in (fault.module, f"{fault.module}:0") else fault.layer
    if fault.layer.endswith(EPSILON):
        seen_in = "its epsilon"
    elif fault.layer.endswith(INPUT):
        seen_in = f"the input of {fault.layer.removesuffix(INPUT)}"
    multiple = "-" if fault.multiple is None else times(fault.multiple)
    return [
        fault.module,
        error,
        figure(fault.limit) if fault.limit else "-",
        multiple,
        _worst_at(fault, statistics),
        seen_in,
    ]


def times(multiple: float) -> str:
    """`0.42x`, `7.5x` or `13,000x`. A multiple just over 1 keeps the digits that show it."""
    if multiple >= 100:
        return f"{float(f'{multiple:.2g}'):,.0f}x"
    return f"{multiple:.{4 if 0.95 < multiple < 1.1 else 2}g}x".replace("1e+02", "100")


def some(names: Sequence[str]) -> str:
    """The first few, how many are left out, and where those are."""
    listed = ", ".join(names[:_NAMES_SHOWN])
    more = len(names) - _NAMES_SHOWN
    return f"{listed} and {more:,} more (see --html or --report)" if more > 0 else listed


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _worst_at(fault: Fault, statistics: Statistics) -> str:
    parts = []
    if statistics.compared_episodes != 1:
        parts.append(f"episode {fault.episode_id}")
    if statistics.compared_checkpoints != statistics.compared_layers:
        parts.append(f"step {fault.step}")
    if fault.worst and fault.worst.token is not UNSET:
        sequence = "" if fault.worst.sequence is UNSET else f" of sequence {fault.worst.sequence}"
        parts.append(f"token {fault.worst.token}{sequence}")
    elif fault.worst:
        parts.append(f"row {fault.worst.row}")
    return ", ".join(parts)
