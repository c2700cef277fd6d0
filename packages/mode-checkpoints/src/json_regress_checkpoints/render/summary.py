"""The lines that tell a person at which layer and step two runs part, and by how much."""

import glob
import math
import re
from collections import Counter
from collections.abc import Collection
from typing import Any

import msgspec

from json_regress.canonical import dumps_line
from json_regress.jsontext import pointer_steps, shown_apart
from json_regress.plugin import Summary, left_out_lines, listed_findings, shares
from json_regress.terminal import counted, visible
from json_regress_checkpoints.compare.findings import (
    LayerRow,
    Location,
    Moved,
    OutOfOrder,
    ReportedPlace,
    Statistics,
    TooFewPairs,
    Values,
)
from json_regress_checkpoints.render import faults
from json_regress_checkpoints.render.faults import NON_FINITE
from json_regress_tensor.api import describe, figure

Fields = dict[str, Any]
"""A report, or one finding of it."""

_ANY_RENAME = '{"ACTUAL LAYER": "EXPECTED LAYER"}'
_ABOUT_VALUES = ("numeric_mismatch", "shape_mismatch", "dtype_mismatch", "limit_too_wide")
_FINDINGS_SHOWN = 10
_GLOBS_ADVISED = 3
_WHOLE_TABLE = 16
_ROWS_AROUND_FIRST = range(-3, 5)
_JUMPS_SHOWN = 3
_JUMP = 10
"""How many times larger than every error before it an error must be, to count as a jump."""
_ROUNDING = 1e-7
"""Float32's own error. A step from none to this much is no jump."""
_BAR_DECADES = 9


def summarise(report: Fields, in_full: bool) -> Summary:
    statistics = statistics_of(report)
    ignored = f", {statistics.ignored_checkpoints:,} ignored" if statistics.ignored_checkpoints else ""
    if statistics.compared_checkpoints:
        return _of_values(report, statistics, ignored, in_full)
    findings = listed_findings(report)
    lines = _listed(report, in_full)
    if findings[0]["code"] == "source_mismatch":
        headline = "source_mismatch: the runs have different sources, so no value was compared"
        return Summary(headline, lines + _source_advice(findings, report["rules"] or {}, statistics))
    counts = f"{statistics.expected_checkpoints:,} expected, {statistics.actual_checkpoints:,} actual"
    headline = f"{counts}{ignored}: they do not line up, so no value was compared"
    return Summary(headline, lines + _structure_advice(findings, report["rules"] or {}, statistics))


def statistics_of(report: Fields) -> Statistics:
    return msgspec.convert(report["statistics"], Statistics)


def where(finding: Fields) -> str:
    location = finding["location"]
    if "layer" not in location:
        return str(location["path"])
    place = _place(msgspec.convert(location, Location))
    if finding["code"] == "value_mismatch":
        return f"{place}, member {pointer_steps(location['path'])[-1]}"
    return place


def what(finding: Fields) -> str:
    """One line for a finding of any stage."""
    details = finding["details"]
    match finding["code"]:
        case "source_mismatch" | "value_mismatch":
            values = msgspec.convert(details, Values)
            return "expected {}, actual {}".format(*shown_apart(values.expected, values.actual, 80))
        case "missing_checkpoint":
            return f"id {finding['location']['checkpoint_id']} is missing from actual"
        case "unexpected_checkpoint":
            return f"id {finding['location']['checkpoint_id']} is only in actual"
        case "checkpoint_order_mismatch":
            order = msgspec.convert(details, OutOfOrder)
            return f"out of order, expected at index {order.expected_index}, actual {order.actual_index}"
        case "checkpoint_location_mismatch":
            return f"actual has this id at {_place(msgspec.convert(details, Moved).actual)}"
        case "too_few_pairs":
            few = msgspec.convert(details, TooFewPairs)
            return (
                f"only {few.paired_layers:,} of the {few.inner_layers:,} inner layers of {few.side} pair, "
                f"and none of the {few.gap:,} from {few.gap_from} to {few.gap_to}"
            )
        case "limit_too_wide":
            return f"its limit of {figure(details['limit'])} would pass nearly anything, so it is not checked"
        case code:
            return describe(code, details)[0].strip()


def norm_name(rows: list[LayerRow]) -> str:
    """The norm that a table of these rows shows: the one by rows, if the rules limit it."""
    return "relative_l2" if rows[0].row_relative_l2 is msgspec.UNSET else "row_relative_l2"


def errors(row: LayerRow) -> list[str]:
    """The row's largest error and its norm, as the cells of a table."""
    if row.non_finite:
        return [NON_FINITE, NON_FINITE]
    return ["-" if error is None else figure(error) for error in (row.max_absolute_error, _norm(row))]


def _norm(row: LayerRow) -> float | None:
    return row.relative_l2 if row.row_relative_l2 is msgspec.UNSET else row.row_relative_l2


def _of_values(report: Fields, statistics: Statistics, ignored: str, in_full: bool) -> Summary:
    """The summary of a comparison that reached the last stage."""
    compared, others = statistics.compared_checkpoints or 0, statistics.other_differences or 0
    unpaired = statistics.pairing_differences or 0
    findings = [finding for share in shares(report) for finding in share.findings]
    differing = report["findings_total"] - others - unpaired
    if statistics.faulty_layers is not msgspec.UNSET:
        lines = faults.lines(statistics)
    else:
        lines = _divergence(report["first_difference"], statistics) if differing else []
        if broken := [row.layer for row in statistics.layers or [] if row.non_finite]:
            lines.append(f"a NaN or an infinity differs in {faults.some(broken)}")
    if differing and in_full:
        lines += _listed(report, in_full, _ABOUT_VALUES)
    if others:
        lines += _listed(report, in_full, ["value_mismatch"])
    if unpaired:
        about_pairs = [f for f in findings if "checkpoint" in f["code"] or f["code"] == "too_few_pairs"]
        lines += _listed(report, in_full, {finding["code"] for finding in about_pairs})
        lines += _structure_advice(about_pairs, report["rules"] or {}, statistics)
    lines += _pairing_notes(statistics)
    if statistics.padding_values:
        values = counted(statistics.padding_values, "value")
        checkpoints = counted(statistics.padded_checkpoints or 0, "checkpoint")
        lines.append(f"left out as padding: {values} in {checkpoints}")
    if statistics.faulty_layers or statistics.unchecked_layers:
        return Summary(f"{faults.headline(statistics)}{ignored}", lines)
    if differing:
        verb = "differs" if differing == 1 else "differ"
        return Summary(f"{differing:,} of {compared:,} {verb}{ignored}", lines)
    if unpaired:
        return Summary(
            f"the recordings do not line up, though the {compared:,} that pair match{ignored}", lines
        )
    if others:
        return Summary(f"{counted(others, 'difference')} beside the tensors, which match{ignored}", lines)
    sizes = f"{counted(compared, 'checkpoint')} in {counted(statistics.compared_layers or 0, 'layer')}"
    if statistics.tokens:
        sizes += f" over {counted(statistics.tokens.decoded, 'token')}"
    if statistics.largest_passing_multiple is not msgspec.UNSET:
        nearest = faults.times(statistics.largest_passing_multiple)
        return Summary(f"{sizes}{ignored}, the nearest at {nearest} its limit", lines)
    return Summary(f"{sizes}{ignored}, largest error {figure(statistics.max_absolute_error or 0)}", lines)


def _listed(report: Fields, in_full: bool, codes: Collection[str] | None = None) -> list[str]:
    """The findings that have one of the codes, or any, with a share for each code."""
    by_code = shares(report, None if in_full else _FINDINGS_SHOWN, codes=codes)
    lines = [f"{where(finding)}: {what(finding)}" for share in by_code for finding in share.findings]
    total = None if codes is None else sum(share.total for share in by_code)
    return lines + left_out_lines(report, by_code, in_full, total)


def _pairing_notes(statistics: Statistics) -> list[str]:
    """Which layers went without a partner, and how those with another name found theirs."""
    lines = []
    pairs = statistics.pairs or []
    if searched := [pair for pair in pairs if pair.by != "name"]:
        counts = Counter(pair.by for pair in pairs)
        ways = ", ".join(f"{count:,} by {way}" for way, count in counts.most_common())
        lines.append(f"paired {ways}: --html or --report lists each pair and its layout")
        guessed = [f"{pair.expected} = {pair.actual[0]}" for pair in searched if pair.by != "value"]
        if guessed:
            lines.append(f"paired though their values are not close: {faults.some(guessed)}")
    for side, layers in (("expected", statistics.only_expected), ("actual", statistics.only_actual)):
        if layers:
            lines.append(
                f"not compared, {counted(len(layers), 'layer')} only in {side}: {faults.some(layers)}"
            )
    return lines


def _place(place: ReportedPlace, with_episode: bool = True) -> str:
    episode = f"episode {place.episode_id}, " if with_episode else ""
    has_token = isinstance(place, Location) and place.token is not msgspec.UNSET
    token = f", token {place.token}" if has_token else ""  # type: ignore[attr-defined]
    return f"{episode}step {place.step}{token}, layer {place.layer}"


def _source_advice(findings: list[Fields], rules: Fields, statistics: Statistics) -> list[str]:
    on_both = (f for f in findings if all(side["present"] for side in f["details"].values()))
    keys = [pointer_steps(finding["location"]["path"])[1] for finding in on_both]
    listed = dumps_line([*rules.get("variable_metadata", ()), *keys])
    lines = [f'if that is intended, say so: "variable_metadata": {listed}'] if keys else []
    fewer, more = sorted((statistics.expected_checkpoints, statistics.actual_checkpoints))
    if keys == ["input_sha256"] and more >= 2 * fewer:
        lines.append('to compare cached decoding with one full forward pass: "align": "tokens"')
    return lines


def _structure_advice(findings: list[Fields], rules: Fields, statistics: Statistics) -> list[str]:
    lines = []
    if (tokens := statistics.tokens) and tokens.full_pass != tokens.decoded:
        lines.append(
            f"the full pass has {counted(tokens.full_pass, 'token')}, and the steps {tokens.decoded:,}"
        )
        if tokens.full_pass == tokens.decoded + 1:
            lines.append(
                "the last token that is generated is never fed back, so leave it out of the full pass"
            )
    lone = [finding for finding in findings if finding["details"].get("layer_on_both_sides") is False]
    is_by_name = rules.get("pairing") != "values"
    rename = dumps_line(statistics.suggested_rename) if statistics.suggested_rename else _ANY_RENAME
    rename_advice = f'if only the names changed, pair them: "rename": {rename}'
    if not lone:
        if is_by_name and statistics.suggested_rename:
            lines.append(rename_advice)
        return lines
    if is_by_name and (statistics.suggested_rename or len({finding["code"] for finding in lone}) == 2):
        lines.append(rename_advice)
        lines.append('to pair layers by their values, whatever their names and layouts: "pairing": "values"')
    else:
        lines += _ignore_advice(lone)
    unpaired = rules.get("unpaired")
    if unpaired == "allow" or statistics.faulty_layers is not msgspec.UNSET:
        if unpaired != "report":
            lines.append("what the model itself returns must always pair")
        return lines
    if not statistics.compared_checkpoints and unpaired != "report":
        lines.append('to compare the layers that do pair, and still fail: "unpaired": "report"')
    return [*lines, 'to let inner layers be on one side only: "unpaired": "allow"']


def _ignore_advice(lone: list[Fields]) -> list[str]:
    globs = {glob.escape(finding["location"]["layer"]) for finding in lone}
    if len(globs) > _GLOBS_ADVISED:
        globs = {re.sub(r"(?<=\.)\d+\b", "*", layer) for layer in globs}  # The same layer of every block.
    if not 0 < len(globs) <= _GLOBS_ADVISED:
        return []
    return [f'if these layers belong on one side only, leave them out: "ignore": {dumps_line(sorted(globs))}']


def _divergence(first: Fields, statistics: Statistics) -> list[str]:
    place, before = msgspec.convert(first["location"], Location), statistics.matching_before_first or 0
    if before > 1:
        context = f"the {before:,} before it match"
    else:
        context = "the one before it matches" if before else "the first checkpoint"
    rows = statistics.layers_at_first_step or statistics.layers or []
    return [
        f"first at {_place(place, with_episode=statistics.compared_episodes != 1)} ({context})",
        *describe(first["code"], first["details"]),
        f"error by layer at step {place.step}, in execution order:",
        *_table(rows, [row.layer for row in rows].index(place.layer)),
    ]


def _table(rows: list[LayerRow], first: int) -> list[str]:
    jumps, norm = _jumps(rows), norm_name(rows)
    shown = _rows_to_show(len(rows), first, jumps)
    table = [["layer", "max error", norm, "its limit", "log scale", ""]]
    for index in sorted(shown):
        row = rows[index]
        if index and index - 1 not in shown:
            left_out = index - 1 - max((earlier for earlier in shown if earlier < index), default=-1)
            table.append([f"... {left_out:,} more", "", "", "", "", ""])
        remarks = []
        if row.differing:
            remarks.append("first to differ" if index == first else "differs")
        if index in jumps:
            two_digits = float(f"{jumps[index]:.2g}")
            remarks.append(f"jumps {two_digits:,.0f}x")
        limit = figure(row.allowed[norm]) if norm in row.allowed else ""
        table.append(
            [
                visible(row.layer),
                *errors(row),
                limit,
                _bar(1.0 if row.non_finite else _norm(row)),
                ", ".join(remarks),
            ]
        )
    if not any(cells[3] for cells in table[1:]):  # No layer has a limit on the norm.
        table = [cells[:3] + cells[4:] for cells in table]
    lines = faults.aligned(table)
    if len(shown) < len(rows):
        lines.append(f"{len(shown):,} of {len(rows):,} layers are shown: --html or --report has the rest")
    return lines


def _rows_to_show(count: int, first: int, jumps: dict[int, float]) -> set[int]:
    """All of a short table. Of a long one, the last and those around the first divergence and the jumps."""
    if count <= _WHOLE_TABLE:
        return set(range(count))
    largest = sorted(jumps, key=lambda index: -jumps[index])[:_JUMPS_SHOWN]
    near_jumps = {index + offset for index in largest for offset in (-1, 0, 1)}
    near_first = {first + offset for offset in _ROWS_AROUND_FIRST}
    return (near_first | near_jumps | {count - 1}) & set(range(count))


def _jumps(rows: list[LayerRow]) -> dict[int, float]:
    """For each row whose error jumps, how many times larger it is than any before it."""
    jumps = {}
    level = _ROUNDING
    for index, row in enumerate(rows):
        error = 0.0 if row.non_finite else _norm(row) or 0.0
        if index and error >= _JUMP * level:
            jumps[index] = error / level
        level = max(level, error)
    return jumps


def _bar(error: float | None) -> str:
    """Two marks for each power of ten."""
    return "#" * max(1, round(2 * (_BAR_DECADES + math.log10(error)))) if error else ""
