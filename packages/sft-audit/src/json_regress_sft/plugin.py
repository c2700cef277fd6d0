"""The hooks of the `sft` commands and the `sft` mode. Each imports its work only when it is called."""

from typing import TYPE_CHECKING, Any

from json_regress.jsontext import read_json
from json_regress.plugin import Command, Executor, Findings, Rules, Source, Stored, Summary, hookimpl
from json_regress_sft.suffixes import DOCUMENT, ROW_FILES, STATE

if TYPE_CHECKING:
    from json_regress.blocks import Block
    from json_regress_sft.mode.findings import Statistics
    from json_regress_sft.mode.rules import SftRules


@hookimpl
def json_regress_command() -> Command:
    from json_regress_sft.cli import app

    return Command(app, lambda message: {"ok": False, "error": message})


@hookimpl
def json_regress_rules() -> type[Rules]:
    from json_regress_sft.mode.rules import SftRules

    return SftRules


@hookimpl
def json_regress_compare(
    expected: Source, actual: Source, rules: "SftRules", findings: Findings, executor: Executor
) -> "Statistics":
    from json_regress_sft.mode import compare as mode

    return mode.compare(expected, actual, rules, findings, executor)


@hookimpl
def json_regress_takes(source: Source) -> bool:
    if source.path is not None and source.is_folder:
        return (source.path / STATE).is_file()
    if source.has_suffix(*DOCUMENT):
        # Other JSON, such as a dataset's description, is not a document.
        return b'"allowed_roles"' in read_json(source)
    return source.has_suffix(*ROW_FILES)


@hookimpl
def json_regress_summary(report: dict[str, Any]) -> Summary | None:
    from json_regress_sft.mode.findings import summarise

    return summarise(report)


@hookimpl
def json_regress_view(expected: Source, actual: Source, rules: "SftRules") -> "list[Block]":
    from json_regress_sft.mode import compare as mode

    return mode.view(expected, actual, rules)


@hookimpl
def json_regress_stored_suffixes() -> list[str]:
    return [".json", ".jsonl"]


@hookimpl
def json_regress_store(source: Source, rules: "SftRules") -> Stored:
    from json_regress_sft.mode.storing import store

    return store(source, rules.ignored)


@hookimpl
def json_regress_redact(source: Source, rules: "SftRules") -> Stored | None:
    from json_regress_sft.mode.storing import redact

    return redact(source, rules.ignored)
