"""The page of a tensor comparison: the findings, and the first of them in detail."""

from collections.abc import Iterator
from typing import Any

import msgspec

from json_regress.blocks import MAX_ROWS, Block, Facts, Panels, Row, Table, Text
from json_regress.plugin import Source, left_out_note, shares
from json_regress_tensor.compare.findings import Mismatch
from json_regress_tensor.compare.names import name_from_root
from json_regress_tensor.compare.pairing import Pairing, pair_inputs
from json_regress_tensor.render.charts import tensor_charts, titled
from json_regress_tensor.render.summary import (
    figure,
    format_distinct,
    one_line,
    passing_tolerances,
    what_would_pass,
    where_to_set,
)
from json_regress_tensor.rules import TensorRules, Tolerances

_VALUES_CHARTED = 1 << 26
"""Charts take another pass over a tensor. Past the first few tensors, they end at about this many values."""
_TENSORS_SURELY_CHARTED = 4
_TO_SEE_OTHERS = "To see more, leave out the tensors before them with the rule ignore."


def view(expected: Source, actual: Source, rules: TensorRules, report: dict[str, Any]) -> list[Block]:
    pairing = pair_inputs(expected, actual, rules)
    if not report["findings_total"]:
        name = max(pairing.pairs, key=lambda name: pairing.pairs[name].expected.size)
        title = f"{name}, the largest tensor" if name else ""
        return tensor_charts(pairing.pairs[name], rules, title, passed=True)
    dealt = shares(report, MAX_ROWS)
    rows = []
    mismatches = {}
    for share in dealt:
        for finding in share.findings:
            name, details = finding["location"].get("tensor", ""), finding["details"]
            cells = [
                name or "(the tensor)",
                one_line(share.code, details),
                what_would_pass(share.code, details, name_from_root(rules.pointer, name)),
            ]
            rows.append(Row(cells, share.heading))
            if share.code == "numeric_mismatch":
                mismatches[name] = msgspec.convert(details, Mismatch)
    columns, note = ["Tensor", "What differs", "Tolerance"], left_out_note(report, len(rows))
    table = Table("Findings", columns, rows, report["findings_total"], note, lists_findings=True)
    if not mismatches:
        return [table]
    details = Panels("Each tensor", _panels(pairing, mismatches, rules), len(mismatches), _TO_SEE_OTHERS)
    return [details, table] if pairing.is_lone else [table, details]


def _panels(
    pairing: Pairing, mismatches: dict[str, Mismatch], rules: TensorRules
) -> Iterator[tuple[str, list[Block]]]:
    values = 0
    for index, (name, mismatch) in enumerate(mismatches.items()):
        values += mismatch.total
        charts: list[Block] = [Text([f"The charts of this tensor are left out. {_TO_SEE_OTHERS}"])]
        if index < _TENSORS_SURELY_CHARTED or values <= _VALUES_CHARTED:
            charts = tensor_charts(pairing.pairs[name], rules, name)
        yield name, [_facts(name, mismatch, rules.pointer), *charts, _samples(name, mismatch)]


def _facts(name: str, mismatch: Mismatch, pointer: str) -> Facts:
    where = where_to_set(name_from_root(pointer, name), str(mismatch.expected_dtype))
    items = [
        ("Mismatched", f"{mismatch.mismatched:,} of {mismatch.total:,}"),
        ("Allowed", str(Tolerances(**mismatch.allowed))),
        *((f"Passes at {rule}{where}", value) for rule, value in passing_tolerances(mismatch).items()),
    ]
    if mismatch.passing_relative is None:
        # The figures leave such values out, and may well be zero.
        items.append(("Largest error", "NaN or infinite"))
    else:
        figures = {"Relative L2": (mismatch.relative_l2, 3), "Cosine": (mismatch.cosine, 6)}
        items += [(label, figure(*shown)) for label, shown in figures.items() if shown[0] is not None]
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
    note = "The worst is marked."
    if len(rows) < mismatch.mismatched:
        note += " The rule max_samples sets how many are listed, up to 1,000."
    return Table(titled("First failures", name), columns, rows, mismatch.mismatched, note)
