"""The lines that say where two trajectories first part, and in which episodes."""

from typing import Any

from json_regress.plugin import Summary, listed_findings
from json_regress.terminal import counted
from json_regress_tensor.api import describe, figure, format_distinct, one_line
from json_regress_trajectory.compare.findings import TENSOR_CODES

_SHOWN = 5


def summarise(report: dict[str, Any]) -> Summary:
    statistics, first = report["statistics"], report["first_difference"]
    episodes = counted(statistics["episodes"], "episode")
    ignored = ""
    if statistics["ignored_fields"]:
        ignored = f", {counted(statistics['ignored_fields'], 'field')} ignored"
    if first is None:
        largest = figure(statistics["max_absolute_error"])
        return Summary(
            f"{counted(statistics['expected_steps'], 'step')} in {episodes}{ignored}, largest error {largest}"
        )
    location = first["location"]
    before = f"; the {location['row']:,} before it match" if location["row"] > 1 and location["field"] else ""
    lines = [f"first at {describe_place(location)} (row {location['row']}{before})"]
    if first["code"] in TENSOR_CODES:
        lines += describe(first["code"], first["details"])
    else:
        lines.append("  " + in_one_line(first))
    same_step = [f for f in report["findings"][1:] if _step(f["location"]) == _step(location)]
    lines += [
        f"also {finding['location']['field']}: {in_one_line(finding)}" for finding in same_step[:_SHOWN]
    ]
    if statistics["expected_steps"] != statistics["actual_steps"]:
        lines.append(
            f"expected {counted(statistics['expected_steps'], 'step')}, actual {statistics['actual_steps']:,}"
        )
    if others := statistics["first_divergences"][1 : 1 + _SHOWN]:
        lines += ["other episodes first differ at", *(f"  {describe_place(other)}" for other in others)]
        if more := statistics["diverged_episodes"] - 1 - len(others):
            lines.append(f"  and {more:,} more")
    if _is_shifted(report):
        lines.append("if one episode's length shifts the rows after it, add --rule align=episode")
    findings = counted(report["findings_total"], "difference")
    return Summary(f"{findings} in {statistics['diverged_episodes']:,} of {episodes}{ignored}", lines)


def describe_place(location: dict[str, Any]) -> str:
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
