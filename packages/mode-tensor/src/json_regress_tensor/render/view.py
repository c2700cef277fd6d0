"""The page of a tensor comparison: the findings, and the first of them in detail."""

from typing import Any

import msgspec

from json_regress.blocks import MAX_ROWS, Block, Facts, Row, Table
from json_regress.plugin import Source, listed_findings
from json_regress_tensor.compare.findings import Mismatch
from json_regress_tensor.compare.pairing import pair_inputs
from json_regress_tensor.render.charts import tensor_charts, titled
from json_regress_tensor.render.summary import figure, format_distinct, one_line
from json_regress_tensor.rules import TensorRules, Tolerances

_TENSORS_CHARTED = 4


def view(expected: Source, actual: Source, rules: TensorRules, report: dict[str, Any]) -> list[Block]:
    pairing = pair_inputs(expected, actual, rules)
    findings = listed_findings(report)
    blocks: list[Block] = []
    numeric = [finding for finding in findings if finding["code"] == "numeric_mismatch"]
    for finding in numeric[:_TENSORS_CHARTED]:
        name = finding["location"].get("tensor", "")
        mismatch = msgspec.convert(finding["details"], Mismatch)
        blocks.append(_facts(name, mismatch))
        blocks += tensor_charts(pairing.pairs[name], rules, name)
        blocks.append(_samples(name, mismatch))
    if not findings:
        name = max(pairing.pairs, key=lambda name: pairing.pairs[name].expected.size)
        return tensor_charts(pairing.pairs[name], rules, name and f"{name}, the largest tensor")
    rows = [
        Row([f["location"].get("tensor", "(the tensor)"), f["code"], one_line(f["code"], f["details"])])
        for f in findings[:MAX_ROWS]
    ]
    columns = ["Tensor", "Finding", "What differs"]
    table = Table("Findings", columns, rows, report["findings_total"], lists_findings=True)
    return [*blocks, table] if pairing.is_lone else [table, *blocks]


def _facts(name: str, mismatch: Mismatch) -> Facts:
    figures = {
        "Largest error": mismatch.max_absolute_error,
        "Largest relative error": mismatch.passing_relative,
        "Relative L2": mismatch.relative_l2,
        "Relative L2 by row": mismatch.row_relative_l2,
        "Cosine": mismatch.cosine,
    }
    items = [
        ("Mismatched", f"{mismatch.mismatched:,} of {mismatch.total:,}"),
        ("Allowed", str(Tolerances(**mismatch.allowed))),
        *(
            (label, figure(value, 6 if label == "Cosine" else 3))
            for label, value in figures.items()
            if value not in (None, msgspec.UNSET)
        ),
    ]
    return Facts(items, f"{name} {mismatch.expected_kind}".strip())


def _samples(name: str, mismatch: Mismatch) -> Table:
    worst = mismatch.worst
    samples = mismatch.samples if worst in mismatch.samples else [*mismatch.samples, worst]
    rows = [
        Row(
            [str(s.coordinate), *format_distinct(s.expected, s.actual), figure(s.absolute_error)],
            marked=s == worst,
        )
        for s in samples
    ]
    columns = ["Coordinate", "Expected", "Actual", "Error"]
    return Table(titled("First failures", name), columns, rows, mismatch.mismatched, "The worst is marked.")
