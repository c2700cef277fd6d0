"""What is kept of every sample: its id, the checks' notes, and for a comparison its findings.

This is the one part of an audit that grows with the number of samples. It is what lets ids be
checked exactly across batches, shards and workers.
"""

import bisect
import itertools
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from json_regress_sft.auditing.spool import Spooled, spool
from json_regress_sft.batch import Batch
from json_regress_sft.batch.digests import Digests, digest_columns
from json_regress_sft.checks import take_notes
from json_regress_sft.checks.hits import NO_HITS, Hits
from json_regress_sft.data.rows import IDS, SIDES, Rows
from json_regress_sft.plan import Plan
from json_regress_sft.runs import Ints, changes


@dataclass(frozen=True)
class ComparedSamples:
    """What a comparison needs of each sample."""

    lengths: Ints
    label_counts: Ints
    hits: dict[str, Hits]
    columns: dict[str, Digests]


@dataclass(frozen=True)
class BatchRecord:
    """The record of one batch."""

    shard: int
    count: int
    line_count: int
    lines: Ints | None
    given_names: bytes | None
    """Pickled, which is the most compact form that gives any text back exactly."""
    sides: Ints | None = None
    samples: ComparedSamples | None = None
    spooled: Spooled | None = None
    notes: dict[str, Any] = field(default_factory=dict)
    """By the name of the check that took them."""

    @staticmethod
    def of_rows(shard: int, rows: Rows, **kept: Any) -> "BatchRecord":
        names = rows.names and pickle.dumps(rows.names)
        return BatchRecord(shard, len(rows), rows.line_count, rows.lines, names or None, rows.sides, **kept)

    def names(self, prefix: str, lines_before: int) -> list[str]:
        given: list[Any] = pickle.loads(self.given_names) if self.given_names else [None] * self.count
        if None in given:
            lines = range(self.count) if self.lines is None else self.lines.tolist()
            given = [
                f"{prefix}row-{lines_before + line + 1}" if name is None else name
                for name, line in zip(given, lines, strict=True)
            ]
        if self.sides is None:
            return given
        sides = (SIDES[side] for side in self.sides.tolist())
        return [f"{name}/{side}" if side else name for name, side in zip(given, sides, strict=True)]


def names_meant_by(name: str) -> list[str]:
    """The ids that a user may mean. In preference data, a row's own id stands for its first side."""
    return [name, *(f"{name}/{side}" for side in SIDES if side)]


def record_batch(shard: int, batch: Batch, hits: dict[str, Hits], plan: Plan) -> BatchRecord:
    samples = None
    if plan.keep != "nothing":
        columns = {}
        # An oversized row has no values to digest, and a dataset that has one is refused by any comparison.
        if plan.keep == "columns" and not batch.tokens.oversized.any():
            columns = digest_columns(batch.rows)
        samples = ComparedSamples(batch.rows.arrays[IDS].lengths, batch.tokens.label_counts, hits, columns)
    spooled = spool(batch, hits, plan.spool) if plan.spool else None
    return BatchRecord.of_rows(
        shard, batch.rows, samples=samples, spooled=spooled, notes=take_notes(batch, plan)
    )


class SampleIndex:
    """The records of a whole dataset. A sample is known by its ordinal: its place in it, from 0."""

    def __init__(self, records: Sequence[BatchRecord], prefixes: Sequence[str]) -> None:
        self.records = records
        self.firsts = [0, *itertools.accumulate(record.count for record in records)]
        self._prefixes = prefixes
        self._lines_before = []
        lines = [0] * len(prefixes)
        for record in records:
            self._lines_before.append(lines[record.shard])
            lines[record.shard] += record.line_count
        self._last_read: tuple[int, list[str]] = -1, []
        """The index of the record whose ids were last asked for, and those ids."""

    def locate(self, ordinal: int) -> tuple[int, int]:
        """The index of the sample's record, and its row in that batch."""
        index = bisect.bisect_right(self.firsts, ordinal) - 1
        return index, ordinal - self.firsts[index]

    def name(self, ordinal: int) -> str:
        """Quickest when called in order."""
        index, row = self.locate(ordinal)
        if self._last_read[0] != index:
            self._last_read = index, self._names(index)
        return self._last_read[1][row]

    def side(self, ordinal: int) -> str | None:
        """In preference data, which side of its row the sample is."""
        index, row = self.locate(ordinal)
        sides = self.records[index].sides
        return None if sides is None else SIDES[sides[row]]

    def names(self) -> Iterator[str]:
        return itertools.chain.from_iterable(map(self._names, range(len(self.records))))

    def _names(self, index: int) -> list[str]:
        record = self.records[index]
        return record.names(self._prefixes[record.shard], self._lines_before[index])

    def bad_names(self) -> Hits:
        """The samples whose id is empty, or was used before."""
        generated = not any(record.given_names for record in self.records)
        if generated and len(set(self._prefixes)) == len(self._prefixes):
            return NO_HITS
        # Hashes only narrow the search. The ids that share one are then compared as text.
        hashes = np.fromiter(map(hash, itertools.chain([""], self.names())), np.int64, self.firsts[-1] + 1)
        ordered = np.sort(hashes)
        shared = ordered[~changes(ordered)]
        del ordered
        seen = {""}
        bad = []
        for ordinal in np.flatnonzero(np.isin(hashes[1:], shared)).tolist():
            if (name := self.name(ordinal)) in seen:
                bad.append(ordinal)
            seen.add(name)
        return Hits.in_rows(np.array(bad, np.int64))

    def notes(self) -> dict[str, list[tuple[int, Any]]]:
        """Each check's notes, with the ordinal of their batch's first sample."""
        notes: dict[str, list[tuple[int, Any]]] = {}
        for first, record in zip(self.firsts, self.records, strict=False):
            for name, note in record.notes.items():
                notes.setdefault(name, []).append((first, note))
        return notes
