"""The hooks of mode `table`. Each imports its work, so that a claim costs no numpy and no pyarrow."""

from typing import TYPE_CHECKING, Any

from json_regress.plugin import Calibration, Claim, Executor, Findings, Source, Stored, Summary, hookimpl
from json_regress_table.formats.signs import is_table

if TYPE_CHECKING:
    from json_regress.blocks import Block
    from json_regress_table.compare.findings import Statistics
    from json_regress_table.rules import TableRules


@hookimpl
def json_regress_rules() -> "type[TableRules]":
    from json_regress_table.rules import TableRules

    return TableRules


@hookimpl
def json_regress_claim(source: Source, rule_names: frozenset[str]) -> Claim | None:
    # The rules may ignore what lies beside a folder's parts, or add parts. `takes` has them, and decides.
    globs = ["*"] if "parts" in rule_names else []
    return Claim.FORMAT if is_table(source, lambda _folder, _path: True, globs) else None


@hookimpl
def json_regress_takes(source: Source, rules: "TableRules") -> bool:
    return is_table(source, rules.ignores_file, rules.parts)


@hookimpl
def json_regress_compare(
    expected: Source, actual: Source, rules: "TableRules", findings: Findings, executor: Executor
) -> "Statistics":
    from json_regress_table.compare.run import compare

    return compare(expected, actual, rules, findings, executor)


@hookimpl
def json_regress_volatile_fields() -> list[str]:
    # A file that is written again without its ignored columns has no empty rows left.
    return ["relative_l2", "empty_rows", "null_rows"]


@hookimpl
def json_regress_summary(report: dict[str, Any], in_full: bool) -> Summary:
    from json_regress_table.render.summary import summarise

    return summarise(report, in_full)


@hookimpl
def json_regress_view(report: dict[str, Any]) -> "list[Block]":
    from json_regress_table.render.view import view

    return view(report)


@hookimpl
def json_regress_calibrate(
    pairs: list[tuple[Source, Source]], rules: "TableRules", margin: float
) -> Calibration:
    from json_regress_table.compare.run import calibrate

    return calibrate(pairs, rules, margin)


@hookimpl
def json_regress_store(source: Source, rules: "TableRules") -> Stored:
    from json_regress_table.formats.writing import store

    return store(source, rules)


@hookimpl
def json_regress_stored_suffixes() -> list[str]:
    return [".parquet"]


@hookimpl
def json_regress_ignored_partitions(source: Source, rules: "TableRules") -> list[str]:
    from json_regress_table.formats.ignoring import ignored_folders, ignores_under

    path = f"{source.member}/" if source.is_folder else source.member
    folders = ignored_folders(path, ignores_under(rules, source.side))
    return [folder.partition("=")[0] for folder in folders]


@hookimpl
def json_regress_redact(source: Source, other: Source | None, rules: "TableRules") -> Stored | None:
    if not rules.ignores_values:
        return None
    from json_regress_table.formats.writing import redact

    return redact(source, other, rules)
