"""The lines that say where two trajectories first part, and in which episodes."""

from typing import Any

from json_regress.plugin import Share, Summary, left_out_lines, listed_findings, shares
from json_regress.terminal import counted
from json_regress_tensor.api import describe, figure, format_distinct, one_line
from json_regress_trajectory.compare.findings import TENSOR_CODES

_SHOWN = 5


def summarise(report: dict[str, Any], in_full: bool) -> Summary:
    statistics, first = report["statistics"], report["first_difference"]
    episodes = counted(statistics["episodes"], "episode")
    ignored = ""
    if statistics["ignored_fields"]:
        ignored = f", {counted(statistics['ignored_fields'], 'field')} ignored"
    if first is None:
        largest = figure(statistics["max_absolute_error"])
        steps = counted(statistics["expected_steps"], "step")
        return Summary(f"{steps} in {episodes}{ignored}, largest error {largest}", _one_sided(statistics))
    location = first["location"]
    before = f"; the {location['row']:,} before it match" if location["row"] > 1 and location["field"] else ""
    lines = [f"first at {_place(location)} (row {location['row']}{before})"]
    if first["code"] in TENSOR_CODES:
        lines += describe(first["code"], first["details"], in_full)
    else:
        lines.append("  " + in_one_line(first))
    lines += _other_findings(report, in_full)
    if statistics["expected_steps"] != statistics["actual_steps"]:
        lines.append(
            f"expected {counted(statistics['expected_steps'], 'step')}, actual {statistics['actual_steps']:,}"
        )
    if others := statistics["first_divergences"][1 : None if in_full else 1 + _SHOWN]:
        lines += ["other episodes first differ at", *(f"  {_place(other)}" for other in others)]
        if more := statistics["diverged_episodes"] - 1 - len(others):
            lines.append(f"  and {more:,} more, which --html lists")
    if _is_shifted(report):
        lines.append("if one episode's length shifts the rows after it, add --rule align=episode")
    findings = counted(report["findings_total"], "difference")
    return Summary(
        f"{findings} in {statistics['diverged_episodes']:,} of {episodes}{ignored}",
        lines + _one_sided(statistics),
    )


def _one_sided(statistics: dict[str, Any]) -> list[str]:
    return [
        f"not compared, only in {side}: cut, at {counted(steps, 'truncated step')}"
        for side in ("expected", "actual")
        if (steps := statistics.get(f"cuts_only_{side}"))
    ]


def shares_by_field(report: dict[str, Any], most: int | None) -> list[Share]:
    """Give each field and code its share of `most` findings."""
    return shares(report, most, lambda finding: finding["location"]["field"])


def _other_findings(report: dict[str, Any], in_full: bool) -> list[str]:
    """Where each other field first differs, or `in_full` every finding after the first."""
    dealt = shares_by_field(report, None)
    if not in_full:
        dealt = shares_by_field(report, min(len(dealt), 1 + _SHOWN))
    _, *others = (finding for share in dealt for finding in share.findings)
    lines = []
    for finding in others:
        location = finding["location"]
        is_same_step = _step(location) == _step(report["first_difference"]["location"])
        lines.append(
            f"also {location['field'] if is_same_step else _place(location)}: {in_one_line(finding)}"
        )
    return lines + left_out_lines(report, dealt, in_full)


def _place(location: dict[str, Any]) -> str:
    field = f", {location['field']}" if location["field"] else ""
    return f"episode {location['episode_id']}, step {location['step']}{field}"


def in_one_line(finding: dict[str, Any]) -> str:
    """A finding in one line."""
    code, details = finding["code"], finding["details"]
    if code in TENSOR_CODES:
        return one_line(code, details)
    if code in ("missing", "unexpected"):
        return "missing from actual" if code == "missing" else "only in actual"
    if finding["location"]["field"] != "reward":
        return one_line("value_mismatch", details)
    if "text" in details["expected"] or "text" in details["actual"]:
        advice = (
            "; equal_nan passes a NaN that both sides have"
            if details["expected"] == details["actual"]
            else ""
        )
        return one_line("value_mismatch", details) + advice
    expected, actual = float(details["expected"]["value"]), float(details["actual"]["value"])
    if expected == actual:  # They differ in digits that a double does not keep.
        return one_line("value_mismatch", details)
    expected_text, actual_text = format_distinct(expected, actual)
    return f"expected {expected_text}  actual {actual_text}  error {figure(abs(expected - actual))}"


def _step(location: dict[str, Any]) -> tuple[str, int]:
    return location["episode_id"], location["step"]


def _is_shifted(report: dict[str, Any]) -> bool:
    """Whether rows were paired by position, and an episode's length seems to have shifted the later ones."""
    if report["rules"].get("align") == "episode":
        return False
    if any("actual_row" in finding["location"] for finding in listed_findings(report)):
        return False
    statistics = report["statistics"]
    lengths_differ = statistics["expected_steps"] != statistics["actual_steps"]
    steps_differ = any(finding["location"]["field"] == "step" for finding in report["findings"])
    return steps_differ or (lengths_differ and statistics["diverged_episodes"] > 1)
