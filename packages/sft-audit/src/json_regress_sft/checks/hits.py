"""All the findings of one code in a batch, as runs, so that their number costs nothing."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from json_regress_sft.batch.tokens import Tokens
from json_regress_sft.runs import NO_INTS, Bools, Ints, Runs, changes

NO_TOKEN = -1
"""The token index of a finding about a whole sample, or about an interval."""
DOCUMENT = -1
"""The row of a finding about the whole document."""


@dataclass(frozen=True)
class Hits:
    """A finding for each token index `[start, stop)` of each row, sorted by row and index."""

    rows: Ints
    starts: Ints
    stops: Ints

    def __bool__(self) -> bool:
        return len(self.rows) > 0

    @staticmethod
    def in_rows(rows: Ints | Bools) -> "Hits":
        """A finding with no token index for each row that is flagged, or each time that it is listed."""
        listed = np.flatnonzero(rows) if rows.dtype == bool else np.sort(rows.astype(np.int64))
        return Hits.at_indices(listed, np.full(len(listed), NO_TOKEN))

    @staticmethod
    def at_indices(rows: Ints, indices: Ints) -> "Hits":
        return Hits(rows, indices, indices + 1)

    @staticmethod
    def at(tokens: Tokens, positions: Ints) -> "Hits":
        """A finding at each of these positions of the batch."""
        positions = np.sort(positions)
        rows = tokens.row_of(positions)
        return Hits.at_indices(rows, positions - tokens.starts[rows])

    @staticmethod
    def on(tokens: Tokens, runs: Runs) -> "Hits":
        """A finding on every token of these runs."""
        if not runs:
            return NO_HITS
        starts, ends = runs.split(tokens.offsets)
        rows = tokens.row_of(starts)
        return Hits(rows, starts - tokens.starts[rows], ends - tokens.starts[rows])

    @staticmethod
    def join(parts: Iterable[tuple[int, "Hits"]]) -> "Hits":
        """The hits of several batches, each with the number to add to its rows."""
        columns = [(hits.rows + first, hits.starts, hits.stops) for first, hits in [(0, NO_HITS), *parts]]
        return Hits(*map(np.concatenate, zip(*columns, strict=True)))

    @property
    def total(self) -> int:
        return int((self.stops - self.starts).sum())

    @property
    def firsts(self) -> Ints:
        """The index of each row's first run."""
        return np.flatnonzero(changes(self.rows))

    def joined(self) -> "Hits":
        """The same findings, with runs that touch made into one."""
        opens = changes(self.rows) | (self.starts <= 0)
        opens[1:] |= self.starts[1:] != self.stops[:-1]
        return Hits(self.rows[opens], self.starts[opens], self.stops[np.roll(opens, -1)])

    def head(self, count: int) -> Iterator[tuple[int, int]]:
        """The (row, token index) of the first findings."""
        runs = zip(*(part[:count].tolist() for part in (self.rows, self.starts, self.stops)), strict=True)
        for row, start, stop in runs:
            taken = min(stop - start, count)
            yield from ((row, index) for index in range(start, start + taken))
            if not (count := count - taken):
                return


NO_HITS = Hits(NO_INTS, NO_INTS, NO_INTS)
WHOLE_DOCUMENT = Hits.at_indices(np.array([DOCUMENT]), np.array([NO_TOKEN]))
