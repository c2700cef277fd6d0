"""Rows written back as JSON values."""

from collections.abc import Iterator
from typing import Any

from json_regress_sft.auditing.engine import Audit
from json_regress_sft.batch import Batch, lay_out
from json_regress_sft.data.rows import BASELINE, IDS, INTERVALS, LABELS, MASK, NAME, Intervals, Rows
from json_regress_sft.render.views import source_intervals


def as_read(rows: Rows) -> Iterator[dict[str, Any]]:
    """Each row with just the columns that the audit reads."""
    for row in range(len(rows)):
        record: dict[str, Any] = {NAME: rows.names[row] if rows.names else None}
        record |= {
            name: column.row(row).tolist() for name, column in rows.arrays.items() if column.present[row]
        }
        if BASELINE in record:
            (record[BASELINE],) = record[BASELINE]
        for name, intervals in zip(INTERVALS, (rows.spans, rows.segments), strict=True):
            record[name] = _listed(intervals, row, INTERVALS[name]) or None
        yield {name: value for name, value in record.items() if value is not None}


def _listed(intervals: Intervals, row: int, field: str) -> list[dict[str, Any]]:
    return [
        {
            "start": int(intervals.starts[at]),
            "end": int(intervals.ends[at]),
            field: intervals.names[intervals.tags[at]],
        }
        for at in range(*intervals.rows.searchsorted([row, row + 1]))
    ]


def as_document(audit: Audit) -> dict[str, Any]:
    """The input as it was audited, in the contract's form. It has no samples if none was audited."""
    samples = []
    names = audit.ledger.names()
    for piece in () if audit.over_budget else audit.dataset.pieces:
        for rows in piece.read(audit.plan.batch_tokens):
            batch = lay_out(rows, audit.plan)
            samples += [
                _sample(batch, row, record) | {NAME: next(names)} for row, record in enumerate(as_read(rows))
            ]
    return {"contract": audit.plan.contract, "allowed_roles": list(audit.plan.roles), "samples": samples}


def _sample(batch: Batch, row: int, record: dict[str, Any]) -> dict[str, Any]:
    tokens = batch.tokens
    start, end = tokens.offsets[row : row + 2]
    sample = {
        IDS: record[IDS],
        LABELS: (tokens.labels[start:end] if tokens.audited[row] else tokens.given_labels.row(row)).tolist(),
        MASK: record.get(MASK, [1] * len(record[IDS])),
        **{name: record.get(name, []) for name in INTERVALS},
        BASELINE: record.get(BASELINE),
    }
    if batch.has_derived_sources[row]:
        starts, ends, _, names = source_intervals(batch, row)
        edges = zip((starts - start).tolist(), (ends - start).tolist(), names, strict=True)
        sample["segments"] = [{"start": first, "end": last, "source_id": name} for first, last, name in edges]
    if MASK in batch.boundaries.given and batch.boundaries.given[MASK][row]:
        sample[MASK] = [min(value, 1) for value in sample[MASK]]
    return sample
