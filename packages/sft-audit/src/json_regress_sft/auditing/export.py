"""Rows written back as JSON values."""

from collections.abc import Iterator
from typing import Any

import msgspec

from json_regress_sft.auditing.engine import Audit
from json_regress_sft.batch import Batch, build_batch
from json_regress_sft.data.rows import BASELINE, IDS, INTERVALS, LABELS, MASK, NAME, Rows


def as_read(rows: Rows) -> Iterator[dict[str, Any]]:
    """Each row with the columns that were read."""
    declared = dict(zip(INTERVALS, (rows.spans.by_row(), rows.segments.by_row()), strict=True))
    for row in range(len(rows)):
        record: dict[str, Any] = {NAME: rows.names[row] if rows.names else None}
        record |= {
            name: column.row(row).tolist() for name, column in rows.arrays.items() if column.present[row]
        }
        if BASELINE in record:
            (record[BASELINE],) = record[BASELINE]
        for column, by_row in declared.items():
            if row in by_row:
                record[column] = [
                    {"start": start, "end": end, INTERVALS[column]: name} for start, end, name in by_row[row]
                ]
        if rows.others:
            record |= {name: msgspec.Raw(text) for name, text in sorted(rows.others[row].items())}
        yield {name: value for name, value in record.items() if value is not None}


def as_document(audit: Audit) -> dict[str, Any]:
    """The input as it was audited, in the contract's form. It has no samples if none was audited."""
    samples = []
    names = audit.index.names()
    pieces = () if audit.over_budget else audit.dataset.pieces
    for piece in pieces:
        for rows in piece.read(audit.plan.batch_tokens):
            batch = build_batch(rows, audit.plan)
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
        starts, ends, _, names = batch.source_intervals(row)
        edges = zip((starts - start).tolist(), (ends - start).tolist(), names, strict=True)
        sample["segments"] = [{"start": first, "end": last, "source_id": name} for first, last, name in edges]
    if MASK in batch.boundaries.given and batch.boundaries.given[MASK][row]:
        sample[MASK] = [min(value, 1) for value in sample[MASK]]
    return sample
