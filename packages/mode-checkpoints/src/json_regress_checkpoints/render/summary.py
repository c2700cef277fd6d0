"""The lines that tell a person at which layer and step two runs part, and by how much."""

import glob
import math
import re
from typing import Any

from json_regress.canonical import dumps_line
from json_regress.jsontext import pointer_steps, shown_briefly
from json_regress.plugin import Summary, listed_findings
from json_regress.terminal import counted, visible
from json_regress_tensor.api import Tolerances, describe, figure

Fields = dict[str, Any]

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


def summarise(report: Fields) -> Summary:
    statistics, total = report["statistics"], report["findings_total"]
    ignored = f", {count:,} ignored" if (count := statistics.get("ignored_checkpoints")) else ""
    if not total:
        sizes = f"{counted(statistics['compared_checkpoints'], 'checkpoint')} in "
        sizes += counted(statistics["compared_layers"], "layer")
        return Summary(f"{sizes}{ignored}, largest error {figure(statistics['max_absolute_error'])}")
    if "compared_checkpoints" in statistics:
        headline = f"{total:,} of {statistics['compared_checkpoints']:,} differ{'s' * (total == 1)}{ignored}"
        return Summary(headline, _divergence(report["first_difference"], statistics))
    findings = listed_findings(report)
    lines = [f"{where(finding)}: {what(finding)}" for finding in findings[:_FINDINGS_SHOWN]]
    if total > len(lines):
        lines.append(f"and {total - len(lines):,} more")
    if findings[0]["code"] == "source_mismatch":
        headline = "source_mismatch: the runs have different sources, so no value was compared"
        return Summary(headline, lines + _source_advice(findings, report["rules"] or {}))
    counts = f"{statistics['expected_checkpoints']:,} expected, {statistics['actual_checkpoints']:,} actual"
    headline = f"{counts}{ignored}: they do not line up, so no value was compared"
    return Summary(headline, lines + _structure_advice(findings))


def where(finding: Fields) -> str:
    location = finding["location"]
    return _place(location) if "layer" in location else str(location["path"])


def what(finding: Fields) -> str:
    """One line for a finding of any stage."""
    details = finding["details"]
    match finding["code"]:
        case "source_mismatch":
            return ", ".join(f"{side} {shown_briefly(details[side], 80)}" for side in ("expected", "actual"))
        case "missing_checkpoint":
            return f"id {finding['location']['checkpoint_id']} is missing from actual"
        case "unexpected_checkpoint":
            return f"id {finding['location']['checkpoint_id']} is only in actual"
        case "checkpoint_order_mismatch":
            return "out of order, expected at index {expected_index}, actual {actual_index}".format(**details)
        case "checkpoint_location_mismatch":
            return f"actual has this id at {_place(details['actual'])}"
        case code:
            return describe(code, details)[0].strip()


def _place(place: Fields, with_episode: bool = True) -> str:
    episode = f"episode {place['episode_id']}, " if with_episode else ""
    return f"{episode}step {place['step']}, layer {place['layer']}"


def _source_advice(findings: list[Fields], rules: Fields) -> list[str]:
    on_both = (f for f in findings if all(side["present"] for side in f["details"].values()))
    keys = [pointer_steps(finding["location"]["path"])[1] for finding in on_both]
    listed = dumps_line([*rules.get("variable_metadata", ()), *keys])
    return [f'if that is intended, say so: "variable_metadata": {listed}'] if keys else []


def _structure_advice(findings: list[Fields]) -> list[str]:
    lone = [finding for finding in findings if finding["details"].get("layer_on_both_sides") is False]
    if len({finding["code"] for finding in lone}) == 2:
        return ['if only the names changed, pair them: "rename": {"ACTUAL LAYER": "EXPECTED LAYER"}']
    globs = {glob.escape(finding["location"]["layer"]) for finding in lone}
    if len(globs) > _GLOBS_ADVISED:
        globs = {re.sub(r"(?<=\.)\d+\b", "*", layer) for layer in globs}  # The same layer of every block.
    if not 0 < len(globs) <= _GLOBS_ADVISED:
        return []
    return [f'if these layers belong on one side only, leave them out: "ignore": {dumps_line(sorted(globs))}']


def _divergence(first: Fields, statistics: Fields) -> list[str]:
    location, before = first["location"], statistics["matching_before_first"]
    matched = f"the {before:,} before it match" if before > 1 else "the one before it matches"
    place = _place(location, statistics["compared_episodes"] > 1)
    rows = statistics.get("layers_at_first_step") or statistics["layers"]
    return [
        f"first at {place} ({matched if before else 'the first checkpoint'})",
        *describe(first["code"], first["details"]),
        f"error by layer at step {location['step']}, in execution order:",
        *_table(rows, [row["layer"] for row in rows].index(location["layer"])),
    ]


def _table(rows: list[Fields], first: int) -> list[str]:
    """All of a short table. Of a long one, the rows around the first divergence and the largest jumps."""
    jumps = _jumps(rows)
    shown = set(range(len(rows)))
    if len(rows) > _WHOLE_TABLE:
        largest = sorted(jumps, key=lambda index: -jumps[index])[:_JUMPS_SHOWN]
        near_jumps = {index + offset for index in largest for offset in (-1, 0, 1)}
        shown &= {first + offset for offset in _ROWS_AROUND_FIRST} | near_jumps | {len(rows) - 1}
    table = [["layer", "max error", "relative_l2", "its limit", "log scale", ""]]
    for index in sorted(shown):
        row = rows[index]
        if index and index - 1 not in shown:
            table.append(["...", "", "", "", "", ""])
        remarks = ["first to differ" if index == first else "differs"] if row["differing"] else []
        if index in jumps:
            remarks.append(f"jumps {float(f'{jumps[index]:.2g}'):,.0f}x")
        limit = figure(row["allowed"]["relative_l2"]) if "relative_l2" in row["allowed"] else ""
        table.append(
            [visible(row["layer"]), *errors(row), limit, _bar(row["relative_l2"]), ", ".join(remarks)]
        )
    if not any(cells[3] for cells in table[1:]):
        table = [cells[:3] + cells[4:] for cells in table]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  " + "  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]


def errors(row: Fields) -> list[str]:
    return ["-" if row[key] is None else figure(row[key]) for key in ("max_absolute_error", "relative_l2")]


def allowed(row: Fields) -> str:
    return str(Tolerances(**row["allowed"]))


def _jumps(rows: list[Fields]) -> dict[int, float]:
    jumps = {}
    level = _ROUNDING
    for index, row in enumerate(rows):
        error = float(row["relative_l2"] or 0)
        if index and error >= _JUMP * level:
            jumps[index] = error / level
        level = max(level, error)
    return jumps


def _bar(error: float | None) -> str:
    """Two marks for each power of ten."""
    return "#" * max(1, round(2 * (_BAR_DECADES + math.log10(error)))) if error else ""
