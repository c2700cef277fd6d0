"""What is kept of every sample: its id, and only on request its digests and findings.

This is the one part of an audit that grows with the number of samples. It is what lets ids be
checked exactly across batches, shards and workers.
"""

import bisect
import hashlib
import itertools
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from json_regress_sft.batch import Batch
from json_regress_sft.checks.hits import LONE_EOS, NO_HITS, NO_TOKEN, Hits
from json_regress_sft.data.rows import IDS, Rows
from json_regress_sft.plan import Plan
from json_regress_sft.runs import Ints, changes

Digests = NDArray[np.void]
_DIGEST = np.dtype("V16")
SOURCE = np.dtype([("row", np.int64), ("index", np.int32), ("digest", _DIGEST)])
"""A source: its row, its first token's index (NO_TOKEN if it is the row's only one), its tokens' digest."""


@dataclass(frozen=True)
class Samples:
    """What a comparison needs of each sample."""

    lengths: Ints
    label_counts: Ints
    hits: dict[str, Hits]
    content: Digests | None


@dataclass(frozen=True)
class Entry:
    """The record of one batch."""

    shard: int
    count: int
    line_count: int
    lines: Ints | None
    given_names: bytes | None
    """Pickled, which is the most compact form that gives any text back exactly."""
    sources: NDArray[Any] | None = None
    samples: Samples | None = None
    lone_eos: Hits = NO_HITS

    @staticmethod
    def of_rows(shard: int, rows: Rows, **kept: Any) -> "Entry":
        names = rows.names and pickle.dumps(rows.names)
        return Entry(shard, len(rows), rows.line_count, rows.lines, names or None, **kept)

    def names(self, prefix: str, lines_before: int) -> list[str]:
        given: list[Any] = pickle.loads(self.given_names) if self.given_names else [None] * self.count
        if None not in given:
            return given
        lines = range(self.count) if self.lines is None else self.lines.tolist()
        return [
            f"{prefix}row-{lines_before + line + 1}" if name is None else name
            for name, line in zip(given, lines, strict=True)
        ]


def enter(shard: int, batch: Batch, hits: dict[str, Hits], plan: Plan) -> Entry:
    samples = None
    if plan.keep_samples:
        content = _content_digests(batch) if plan.keep_content else None
        samples = Samples(batch.rows.arrays[IDS].lengths, batch.tokens.label_counts, hits, content)
    sources = _sources(batch) if plan.keep_sources else None
    return Entry.of_rows(
        shard, batch.rows, sources=sources, samples=samples, lone_eos=hits.get(LONE_EOS, NO_HITS)
    )


def _digests(parts: Iterator[Any]) -> Digests:
    return np.frombuffer(
        b"".join([hashlib.sha256(part).digest()[: _DIGEST.itemsize] for part in parts]), _DIGEST
    )


def _sources(batch: Batch) -> NDArray[Any]:
    starts, ends, rows = batch.sources
    ids = np.ascontiguousarray(batch.tokens.ids, "<i8")
    sources = np.empty(len(rows), SOURCE)
    alone = changes(rows) & changes(rows[::-1])[::-1]
    sources["row"] = rows
    sources["index"] = np.where(alone, NO_TOKEN, starts - batch.tokens.starts[rows])
    sources["digest"] = _digests(
        ids[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)
    )
    return sources


def _content_digests(batch: Batch) -> Digests:
    tokens, ids = batch.tokens, batch.rows.arrays[IDS]

    def content(row: int) -> Ints:
        labels = tokens.labels[tokens.starts[row] : tokens.ends[row]]
        labels = labels if tokens.audited[row] else tokens.given_labels.row(row)
        parts = (ids.lengths[row : row + 1], tokens.last_labels[row : row + 1], ids.row(row), labels)
        return np.concatenate(parts, dtype="<i8")

    return _digests(map(content, range(len(batch.rows))))


class Ledger:
    """The entries of a whole dataset, in which a sample is known by its ordinal."""

    def __init__(self, entries: Sequence[Entry], prefixes: Sequence[str]) -> None:
        self.entries = entries
        self.firsts = [0, *itertools.accumulate(entry.count for entry in entries)]
        self._prefixes = prefixes
        self._lines_before = []
        lines = [0] * len(prefixes)
        for entry in entries:
            self._lines_before.append(lines[entry.shard])
            lines[entry.shard] += entry.line_count
        self._open: tuple[int, list[str]] = -1, []

    def name(self, ordinal: int) -> str:
        """Quickest when called in order."""
        index = bisect.bisect_right(self.firsts, ordinal) - 1
        if self._open[0] != index:
            self._open = index, self._names(index)
        return self._open[1][ordinal - self.firsts[index]]

    def names(self) -> Iterator[str]:
        return itertools.chain.from_iterable(map(self._names, range(len(self.entries))))

    def _names(self, index: int) -> list[str]:
        entry = self.entries[index]
        return entry.names(self._prefixes[entry.shard], self._lines_before[index])

    def bad_names(self) -> Hits:
        """The samples whose id is empty, or was used before."""
        generated = not any(entry.given_names for entry in self.entries)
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

    def lone_eos(self) -> Hits:
        return Hits.join(
            (first, entry.lone_eos) for first, entry in zip(self.firsts, self.entries, strict=False)
        )

    def sources(self) -> NDArray[Any]:
        """Every source, with an ordinal for its row."""
        parts = [entry.sources for entry in self.entries if entry.sources is not None]
        sources = np.concatenate([np.empty(0, SOURCE), *parts])
        sources["row"] += np.repeat(self.firsts[: len(parts)], [len(part) for part in parts]).astype(np.int64)
        return sources


def repeated(digests: Digests, earlier: int = 0) -> NDArray[np.bool_]:
    """Which digests occur before their own place; with `earlier`, among that many first ones."""
    halves = np.ascontiguousarray(digests).view("<u8").reshape(-1, 2)
    order = np.lexsort(halves.T)
    new = changes(halves[order, 0]) | changes(halves[order, 1])
    first = np.empty(len(order), np.int64)
    first[order] = order[new][np.cumsum(new) - 1]
    return first < (earlier or np.arange(len(order)))
