"""The hooks of mode `checkpoints`. Each imports its work, so that a claim costs no numpy."""

from typing import TYPE_CHECKING, Any

from json_regress.plugin import Calibration, Claim, Executor, Findings, Source, Stored, Summary, hookimpl
from json_regress_checkpoints.format import detect

if TYPE_CHECKING:
    from json_regress.blocks import Block
    from json_regress_checkpoints.compare.findings import Statistics
    from json_regress_checkpoints.rules import CheckpointRules


@hookimpl
def json_regress_rules() -> "type[CheckpointRules]":
    from json_regress_checkpoints.rules import CheckpointRules

    return CheckpointRules


@hookimpl
def json_regress_claim(source: Source) -> Claim | None:
    return Claim.CONTENT if detect.is_binary_recording(source) or detect.arrays_in(source.value) else None


@hookimpl
def json_regress_takes(source: Source) -> bool:
    return detect.is_binary_recording(source) or detect.is_json_recording(source)


@hookimpl
def json_regress_compare(
    expected: Source, actual: Source, rules: "CheckpointRules", findings: Findings, executor: Executor
) -> "Statistics":
    from json_regress_checkpoints.compare.run import compare

    return compare(expected, actual, rules, findings, executor)


@hookimpl
def json_regress_volatile_fields() -> list[str]:
    return ["relative_l2", "row_relative_l2", "cosine", "error", "multiple", "largest_passing_multiple"]


@hookimpl
def json_regress_summary(report: dict[str, Any], in_full: bool) -> Summary:
    from json_regress_checkpoints.render.summary import summarise

    return summarise(report, in_full)


@hookimpl
def json_regress_view(
    expected: Source, actual: Source, rules: "CheckpointRules", report: dict[str, Any]
) -> "list[Block]":
    from json_regress_checkpoints.render.view import view

    return view(expected, actual, rules, report)


@hookimpl
def json_regress_calibrate(
    pairs: list[tuple[Source, Source]], rules: "CheckpointRules", margin: float
) -> Calibration:
    from json_regress_checkpoints.compare.calibration import calibrate

    return calibrate(pairs, rules, margin)


@hookimpl
def json_regress_store(source: Source) -> Stored | None:
    from json_regress_checkpoints.format.writing import store

    return store(source)


@hookimpl
def json_regress_stored_suffixes() -> list[str]:
    return [detect.SUFFIX]


@hookimpl
def json_regress_redact(source: Source, rules: "CheckpointRules", other: Source | None) -> Stored | None:
    from json_regress_checkpoints.format.redaction import redact

    return redact(source, rules, other)
