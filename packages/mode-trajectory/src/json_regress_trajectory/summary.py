"""The lines that say where two trajectories first part, and in which episodes."""

from typing import Any

from json_regress.plugin import Summary
from json_regress.terminal import counted
from json_regress_tensor.api import describe, figure, format_distinct, one_line

TENSOR_CODES = ("shape_mismatch", "dtype_mismatch", "numeric_mismatch")
_SHOWN = 5


def summarise(report: dict[str, Any]) -> Summary:
    statistics, first = report["statistics"], report["first_difference"]
    episodes = counted(statistics["episodes"], "episode")
    ignored = f", {counted(statistics['ignored_fields'], 'field')} ignored" * bool(
        statistics["ignored_fields"]
    )
    if first is None:
        largest = figure(statistics["max_absolute_error"])
        return Summary(
            f"{counted(statistics['expected_steps'], 'step')} in {episodes}{ignored}, largest error {largest}"
        )
    location = first["location"]
    before = f"; the {location['row']:,} before it match" if location["row"] > 1 and location["field"] else ""
    lines = [f"first at {place(location)} (row {location['row']}{before})"]
    lines += (
        describe(first["code"], first["details"]) if first["code"] in TENSOR_CODES else ["  " + what(first)]
    )
    same_step = [f for f in report["findings"][1:] if _step(f["location"]) == _step(location)]
    lines += [f"also {finding['location']['field']}: {what(finding)}" for finding in same_step[:_SHOWN]]
    if statistics["expected_steps"] != statistics["actual_steps"]:
        lines.append(
            f"expected {counted(statistics['expected_steps'], 'step')}, actual {statistics['actual_steps']:,}"
        )
    if others := statistics["first_divergences"][1 : 1 + _SHOWN]:
        lines += ["other episodes first differ at", *(f"  {place(other)}" for other in others)]
        if more := statistics["diverged_episodes"] - 1 - len(others):
            lines.append(f"  and {more:,} more")
    if _is_shifted(report):
        lines.append("if one episode's length shifts the rows after it, add --rule align=episode")
    findings = counted(report["findings_total"], "difference")
    return Summary(f"{findings} in {statistics['diverged_episodes']:,} of {episodes}{ignored}", lines)


def place(location: dict[str, Any]) -> str:
    field = f", {location['field']}" if location["field"] else ""
    return f"episode {location['episode_id']}, step {location['step']}{field}"


def what(finding: dict[str, Any]) -> str:
    """A finding in one line."""
    code, details = finding["code"], finding["details"]
    if code in TENSOR_CODES:
        return one_line(code, details)
    if code in ("missing", "unexpected"):
        return "missing from actual" if code == "missing" else "only in actual"
    if finding["location"]["field"] != "reward":
        return one_line("value_mismatch", details)
    rewards = float(details["expected"]["value"]), float(details["actual"]["value"])
    return "expected {}  actual {}  error {}".format(
        *format_distinct(*rewards), figure(abs(rewards[0] - rewards[1]))
    )


def _step(location: dict[str, Any]) -> tuple[str, int]:
    return location["episode_id"], location["step"]


def _is_shifted(report: dict[str, Any]) -> bool:
    if (report["rules"] or {}).get("align") == "episode":
        return False
    statistics = report["statistics"]
    lengths_differ = statistics["expected_steps"] != statistics["actual_steps"]
    steps_differ = any(finding["location"]["field"] == "step" for finding in report["findings"])
    return steps_differ or (lengths_differ and statistics["diverged_episodes"] > 1)
