"""The `sft` comparison mode: the same samples, with the same tokens and labels, and no new finding."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from json_regress.blocks import Block
from json_regress.plugin import Executor, Failure, Findings, Source, Stored
from json_regress_sft.auditing.comparison import Comparison, Side, first_findings, run_comparison
from json_regress_sft.auditing.report import describe
from json_regress_sft.contract import LIMITS
from json_regress_sft.data import Dataset, open_dataset
from json_regress_sft.data.export import as_read
from json_regress_sft.plan import BATCH_TOKENS, Options
from json_regress_sft.rules import SftRules

_SHARED = ("roles", "contract", "unpacked", "mask_segments", "vocab_size", "accept", "max_findings")


def _run(expected: Source, actual: Source, rules: SftRules, executor: Executor) -> Comparison:
    options = Options(**{name: getattr(rules, name) for name in _SHARED})
    sources = {"expected": _data(expected), "actual": _data(actual)}
    return run_comparison(sources, options, executor, content=True)


def _data(source: Source) -> Any:
    if source.in_memory and isinstance(source.value, str):
        raise source.failure("invalid_input", "text is not a dataset; for paths, use compare_files")
    return source.value if source.in_memory else source


def compare(
    expected: Source, actual: Source, rules: SftRules, findings: Findings, executor: Executor
) -> dict[str, Any]:
    comparison = _run(expected, actual, rules, executor)
    before, after, partners = comparison.before, comparison.after, comparison.in_after
    if not len(before.lengths) and not len(after.lengths):
        raise Failure("invalid_input", "neither dataset has a sample, so there is nothing to compare")
    differs = partners < 0
    differs[~differs] = before.content[~differs] != after.content[partners[~differs]]
    new = {code: hits for code, hits in comparison.new.items() if code not in rules.accept}
    counts = {
        "missing": int((partners < 0).sum()),
        "sample_changed": int((differs & (partners >= 0)).sum()),
        "unexpected": len(comparison.added),
        "new_finding": sum(hits.total for hits in new.values()),
    }
    for ordinal in np.flatnonzero(differs)[: findings.room].tolist():
        partner = int(partners[ordinal])
        details = {"expected": _counts(before, ordinal)} | (
            {"actual": _counts(after, partner)} if partner >= 0 else {}
        )
        findings.add(
            "missing" if partner < 0 else "sample_changed", {"sample_id": before.audit.name(ordinal)}, details
        )
    for ordinal in comparison.added[: findings.room].tolist():
        findings.add(
            "unexpected", {"sample_id": after.audit.name(ordinal)}, {"actual": _counts(after, ordinal)}
        )
    for finding in first_findings(new, findings.room):
        details = describe(after.audit, finding)
        findings.add(
            "new_finding",
            {key: details.pop(key) for key in ("sample_id", "token_index") if key in details},
            details,
        )
    findings.count(sum(counts.values()) - findings.total)
    return {
        "differences": counts,
        "expected_samples": len(before.lengths),
        "actual_samples": len(after.lengths),
        "expected_status": before.status,
        "actual_status": after.status,
        "resolved_findings": sum(hits.total for hits in comparison.resolved.values()),
        "ids_generated": comparison.ids_generated,
    }


def _counts(side: Side, ordinal: int) -> dict[str, int]:
    return {"tokens": int(side.lengths[ordinal]), "supervised_tokens": int(side.labels[ordinal])}


def view(expected: Source, actual: Source, rules: SftRules) -> list[Block]:
    from json_regress_sft.render.page import comparison_blocks

    with Executor() as executor:
        comparison = _run(expected, actual, rules, executor)
    return comparison_blocks(comparison, comparison.to_report())


def store(source: Source) -> Stored:
    """Rows as JSON Lines, and a document as a document, with just the columns that the audit reads."""
    dataset = open_dataset(_data(source), LIMITS["default"])
    if dataset.header is None:
        return Stored(".jsonl", (line + b"\n" for line in _lines(dataset)))
    head = msgspec.json.encode({"contract": dataset.header.contract, "allowed_roles": dataset.header.roles})
    return Stored(".json", [head[:-1], b',"samples":[\n', b",\n".join(_lines(dataset)), b"\n]}\n"])


def _lines(dataset: Dataset) -> Iterator[bytes]:
    for piece in dataset.pieces:
        for rows in piece.read(BATCH_TOKENS):
            yield from map(msgspec.json.encode, as_read(rows))
