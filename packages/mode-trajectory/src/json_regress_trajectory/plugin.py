"""The hooks of mode `trajectory`, which runs only by name. Each imports its own work."""

from typing import TYPE_CHECKING, Any

from json_regress.plugin import JSON_LINES, Calibration, Executor, Findings, Source, Stored, Summary, hookimpl

if TYPE_CHECKING:
    from json_regress.blocks import Block
    from json_regress_trajectory.compare.findings import Statistics
    from json_regress_trajectory.rules import TrajectoryRules


@hookimpl
def json_regress_rules() -> "type[TrajectoryRules]":
    from json_regress_trajectory.rules import TrajectoryRules

    return TrajectoryRules


@hookimpl
def json_regress_takes(source: Source) -> bool:
    """A JSON file that is no array, such as a run's settings, is left to another mode."""
    if source.is_folder or not source.has_text_suffix(".json", *JSON_LINES):
        return False
    from json_regress.jsontext import read_json

    return not source.has_text_suffix(".json") or read_json(source).lstrip().startswith(b"[")


@hookimpl
def json_regress_compare(
    expected: Source, actual: Source, rules: "TrajectoryRules", findings: Findings, executor: Executor
) -> "Statistics":
    from json_regress_trajectory.compare.run import compare

    return compare(expected, actual, rules, findings, executor)


@hookimpl
def json_regress_volatile_fields() -> list[str]:
    return ["relative_l2", "cosine"]


@hookimpl
def json_regress_summary(report: dict[str, Any], in_full: bool) -> Summary:
    from json_regress_trajectory.render.summary import summarise

    return summarise(report, in_full)


@hookimpl
def json_regress_view(
    expected: Source, actual: Source, rules: "TrajectoryRules", report: dict[str, Any]
) -> "list[Block]":
    from json_regress_trajectory.render.view import view

    return view(expected, actual, rules, report)


@hookimpl
def json_regress_calibrate(
    pairs: list[tuple[Source, Source]], rules: "TrajectoryRules", margin: float
) -> Calibration:
    from json_regress_trajectory.compare.run import calibrate

    return calibrate(pairs, rules, margin)


@hookimpl
def json_regress_redact(source: Source, rules: "TrajectoryRules") -> Stored | None:
    from json_regress_trajectory.format.redaction import redact

    return redact(source, rules)


@hookimpl
def json_regress_store(source: Source) -> Stored | None:
    from json_regress_trajectory.format.memory import store

    return store(source)
