"""Samples token by token, for `sft show`, excerpts and pages.

An audit keeps no tokens. The few samples that are shown are read a second time.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from json_regress.blocks import Sample, Token
from json_regress.plugin import Failure
from json_regress_sft.auditing.engine import Audit, prepare
from json_regress_sft.auditing.index import BatchRecord, names_meant_by
from json_regress_sft.auditing.summary import Finding
from json_regress_sft.batch import Batch, build_batch
from json_regress_sft.checks import CODES, check_batch
from json_regress_sft.checks.hits import DOCUMENT, NO_TOKEN, Hits
from json_regress_sft.contract import LIMITS, ROLES
from json_regress_sft.data import open_dataset
from json_regress_sft.data.rows import IDS
from json_regress_sft.options import Options
from json_regress_sft.plan import Vocabulary, load_vocabulary, make_plan
from json_regress_sft.runs import Ints, Runs, expand

SEVERAL = "several"
"""The role or source of a token that is covered twice."""
Window = tuple[int, int]
"""The token indices `[start, stop)` of one sample."""


@dataclass(frozen=True)
class SampleView:
    """One row of a batch that has been checked."""

    name: str
    batch: Batch
    row: int
    hits: Mapping[str, Hits]
    """This row's alone."""
    vocabulary: Vocabulary

    @property
    def length(self) -> int:
        return int(self.batch.rows.arrays[IDS].lengths[self.row])

    @property
    def sample_codes(self) -> list[str]:
        """The findings that are about no one token."""
        return [code for code, hits in self.hits.items() if hits.starts[0] == NO_TOKEN]

    def focus(self, finding: Finding) -> int:
        """The token at which to look for a finding."""
        code = finding.code
        if finding.token != NO_TOKEN:
            return finding.token
        if code == "LABELS_PRESHIFTED" and code in self.hits:
            return int(self.hits["LABEL_TOKEN_MISMATCH"].starts[0])
        start = self.batch.tokens.starts[self.row : self.row + 1]
        if code == "ROLE_PROVENANCE_MISSING":
            index = int((self.batch.roleless.first_from(start) - start)[0])
            return index if index < self.length else 0
        sources = self.batch.sources
        ends = sources.ends[sources.rows == self.row] - start
        return 0 if code == "SOURCE_PROVENANCE_MISSING" or not len(ends) else int(ends[-1]) - 1

    def run_length(self, finding: Finding) -> int:
        """How many tokens in a row have this finding's code, from its token on."""
        if finding.token == NO_TOKEN or finding.code not in self.hits:
            return 1
        runs = self.hits[finding.code].joined()
        return int(runs.stops[runs.stops.searchsorted(finding.token, "right")]) - finding.token

    def sample(self, windows: Sequence[Window] | None = None) -> Sample:
        """The tokens in these windows, which may overlap or reach past the ends, or else all of them."""
        edges = np.array([(0, self.length)] if windows is None else windows, np.int64).reshape(-1, 2)
        edges = edges.clip(0, self.length)
        held = Runs.cover(edges[:, 0], edges[:, 1])
        indices = expand(held.starts, held.ends)
        row = self.batch.rows.arrays[IDS].row(self.row)
        ids = row[indices].tolist()
        texts: list[str | None] = [None] * len(ids)
        if tokenizer := self.vocabulary.tokenizer:
            stretches = zip(held.starts.tolist(), held.ends.tolist(), strict=True)
            texts = [text for start, stop in stretches for text in tokenizer.pieces_within(row, start, stop)]
        columns = (indices.tolist(), ids, texts, *self._evidence(indices), self._codes(indices))
        remarks = {code: rows.get(self.row) for code, rows in self.batch.rows.remarks.items()}
        notes = [f"{code} ({remarks[code]})" if remarks.get(code) else code for code in self.sample_codes]
        return Sample(self.name, self.length, list(map(Token, *columns)), ", ".join(notes))

    def _codes(self, indices: Ints) -> list[tuple[str, ...]]:
        codes: list[tuple[str, ...]] = [()] * len(indices)
        for code, hits in self.hits.items():
            for at in np.flatnonzero(Runs.cover(hits.starts, hits.stops).holds(indices)).tolist():
                codes[at] += (code,)
        return codes

    def _evidence(self, indices: Ints) -> tuple[list[str], list[str | None], list[str | None]]:
        """The label state, role and source of these tokens."""
        batch, tokens, row = self.batch, self.batch.tokens, self.row
        if not tokens.audited[row]:
            return ["unknown"] * len(indices), [None] * len(indices), [None] * len(indices)
        at = indices + tokens.starts[row]
        labelled, is_padding = tokens.has_label[at], batch.padding.holds(at)
        states = np.select(
            [
                labelled & (tokens.labels[at] != tokens.ids[at]),
                labelled & (indices == 0),
                labelled,
                is_padding,
            ],
            ["wrong", "dropped", "target", "padding"],
            "masked",
        )
        spans = batch.role_spans
        roles = _cover(at, spans.starts, spans.ends, spans.roles, (*ROLES, None))
        for index in np.flatnonzero(is_padding & batch.roleless.holds(at)).tolist():
            roles[index] = "padding"
        return states.tolist(), roles, _cover(at, *batch.source_intervals(row))


def _cover(at: Ints, starts: Ints, ends: Ints, tags: Ints, names: Sequence[str | None]) -> list[str | None]:
    """The name of the interval that covers each position."""
    # Where exactly one interval is open, the sum of the open intervals' tags is its tag.
    depth, total = np.zeros((2, len(at) + 1), np.int64)
    for edges, sign in ((starts, 1), (ends, -1)):
        np.add.at(depth, at.searchsorted(edges), sign)
        np.add.at(total, at.searchsorted(edges), sign * tags.astype(np.int64))
    pairs = zip(depth.cumsum()[:-1].tolist(), total.cumsum()[:-1].tolist(), strict=True)
    return [names[tag] if count == 1 else SEVERAL if count else None for count, tag in pairs]


def hits_of_row(hits: Mapping[str, Hits], row: int) -> dict[str, Hits]:
    """This row's share of each code's hits."""
    own = {}
    for code in CODES:
        if found := hits.get(code):
            start, stop = found.rows.searchsorted([row, row + 1])
            if start < stop:
                own[code] = Hits(found.rows[start:stop], found.starts[start:stop], found.stops[start:stop])
    return own


def revisit(audit: Audit, ordinals: Sequence[int]) -> Iterator[tuple[int, SampleView]]:
    """Read these samples a second time, in order. Rows that can be read only once give none."""
    if not audit.piece_firsts:
        return
    wanted = defaultdict(list)
    for ordinal in sorted(set(ordinals) - {DOCUMENT}):
        wanted[bisect.bisect_right(audit.piece_firsts, ordinal) - 1].append(ordinal)
    for index, left in wanted.items():
        first = audit.piece_firsts[index]
        for rows in audit.dataset.pieces[index].read(audit.plan.batch_tokens):
            if here := [ordinal for ordinal in left if first <= ordinal < first + len(rows)]:
                batch = build_batch(rows, audit.plan)
                hits = check_batch(batch, audit.plan)
            for ordinal in here:
                own = hits_of_row(audit.overall, ordinal) | hits_of_row(hits, ordinal - first)
                yield ordinal, SampleView(audit.name(ordinal), batch, ordinal - first, own, audit.vocabulary)
            if (first := first + len(rows)) > left[-1]:
                break


def find(source: object, options: Options, name: str) -> SampleView:
    """The first sample with this id. Nothing after its batch is read."""
    dataset, vocabulary = open_dataset(source, LIMITS[options.limits]), load_vocabulary(options)
    dataset, plan = prepare(dataset, make_plan(options, dataset.header, vocabulary), vocabulary)
    lines = [0] * len(dataset.prefixes)
    example = ""
    for piece in dataset.pieces:
        for rows in piece.read(plan.batch_tokens):
            names = BatchRecord.of_rows(piece.shard, rows).names(
                dataset.prefixes[piece.shard], lines[piece.shard]
            )
            if found := [each for each in names_meant_by(name) if each in names]:
                batch, row = build_batch(rows, plan), names.index(found[0])
                return SampleView(
                    found[0], batch, row, hits_of_row(check_batch(batch, plan), row), vocabulary
                )
            lines[piece.shard] += rows.line_count
            if names and not example:
                example = f"; the first is {names[0]!r:.100}"
    raise Failure("usage_error", f"no sample has the id {name!r}{example}")
