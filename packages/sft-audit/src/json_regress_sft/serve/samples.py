"""An audit whose every sample can be found by id, code or role, and opened without reading the input."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from json_regress.blocks import Sample
from json_regress.plugin import Executor, Failure
from json_regress.terminal import visible
from json_regress_sft.api import audit_report
from json_regress_sft.auditing.engine import run_audit
from json_regress_sft.auditing.index import names_meant_by
from json_regress_sft.auditing.spool import Spooled
from json_regress_sft.auditing.summary import Finding
from json_regress_sft.batch import build_batch
from json_regress_sft.checks import RANK
from json_regress_sft.checks.hits import NO_HITS
from json_regress_sft.contract import ROLES
from json_regress_sft.options import Options
from json_regress_sft.plan import Vocabulary
from json_regress_sft.render.views import SampleView, hits_of_row
from json_regress_sft.runs import NO_INTS, Bools, Ints, flags

ANY_FINDING = "any"
PAGE_SAMPLES = 50
WINDOW_TOKENS = 6000
"""How much of a long sample is sent at once: a whole number of the viewer's pages."""


class Entry(msgspec.Struct):
    """One line in the list of samples."""

    ordinal: int
    id: str
    tokens: int
    labels: int
    codes: list[str]


class Listing(msgspec.Struct):
    """One page of the samples that a filter lets through."""

    total: int
    start: int
    entries: list[Entry]


class Opened(msgspec.Struct):
    """A sample's tokens around one of them."""

    sample: Sample
    focus: int | None
    later_finding: int | None
    """The first token past those of `sample` at which a finding starts."""


class ServedAudit:
    """Samples are known by their ordinal, since two may share an id. `close` deletes the spool."""

    def __init__(
        self, title: str, source: Any, options: Options, vocabulary: Vocabulary, executor: Executor
    ) -> None:
        self.title = title
        self._folder = tempfile.TemporaryDirectory(prefix="json-regress-")
        try:
            self.audit = run_audit(source, options, vocabulary, executor, spool=Path(self._folder.name))
            self.report = audit_report(self.audit)
        except BaseException:
            self.close()
            raise
        self._index = index = self.audit.index
        self._batches = [record.spooled for record in index.records if record.spooled]
        self.count = index.firsts[-1]
        self._lengths = self._column(lambda batch: batch.lengths)
        self._labels = self._column(lambda batch: batch.label_counts)
        self._roles = {
            "has": self._column(lambda batch: batch.roles),
            "trains": self._column(lambda batch: batch.trained_roles),
        }
        self._name_hashes = np.fromiter(map(hash, index.names()), np.int64, self.count)
        self._flagged = {
            code: self._samples_with(code) for code in RANK if code in self.audit.summary.examples
        }

    def close(self) -> None:
        self._folder.cleanup()

    def _column(self, of_batch: Callable[[Spooled], Ints]) -> Ints:
        return np.concatenate([NO_INTS.astype(np.int8), *map(of_batch, self._batches)])

    def _samples_with(self, code: str) -> Bools:
        batches = zip(self._index.firsts, self._batches, strict=False)
        rows = [first + batch.hits[code].rows for first, batch in batches if code in batch.hits]
        ordinals = np.concatenate([self.audit.overall.get(code, NO_HITS).rows, *rows])
        return flags(self.count, ordinals[ordinals >= 0])

    def code_counts(self) -> dict[str, int]:
        """How many samples have each code that some sample has."""
        return {code: int(flagged.sum()) for code, flagged in self._flagged.items() if flagged.any()}

    def role_counts(self) -> dict[str, int]:
        """How many samples pass each filter by role, such as `trains user`, that some sample passes."""
        filters = [f"{verb} {role}" for verb in self._roles for role in ROLES]
        return {name: count for name in filters if (count := int(self._passing("", name).sum()))}

    def _passing(self, code: str, role: str) -> Bools:
        passing = np.ones(self.count, bool)
        if code == ANY_FINDING:
            passing = np.zeros(self.count, bool)
            for flagged in self._flagged.values():
                passing |= flagged
        elif code:
            passing &= self._flagged.get(code, False)
        if role:
            verb, _, name = role.partition(" ")
            if verb not in self._roles or name not in ROLES:
                raise Failure("usage_error", f"{role!r:.60} is not a filter by role")
            passing &= (self._roles[verb] & (1 << ROLES.index(name))) != 0
        return passing

    def listing(self, code: str, role: str, start: int) -> Listing:
        """An empty `code` or `role` lets every sample through."""
        ordinals = np.flatnonzero(self._passing(code, role))
        entries = [
            Entry(
                ordinal,
                visible(self._index.name(ordinal)[:200]),
                int(self._lengths[ordinal]),
                int(self._labels[ordinal]),
                [code for code, flagged in self._flagged.items() if flagged[ordinal]],
            )
            for ordinal in ordinals[start : start + PAGE_SAMPLES].tolist()
        ]
        return Listing(len(ordinals), start, entries)

    def find(self, name: str) -> int:
        """The first sample with this id."""
        for wanted in (*names_meant_by(name), name.strip()):
            for ordinal in np.flatnonzero(self._name_hashes == hash(wanted)).tolist():
                if self._index.name(ordinal) == wanted:
                    return int(ordinal)
        example = f"; the first is {self._index.name(0)!r:.100}" if self.count else ""
        raise Failure("usage_error", f"no sample has the id {name!r:.200}{example}")

    def open(self, ordinal: int, token: int | None = None, code: str = "") -> Opened:
        """The sample around `token`. With none it is around the first finding, of `code` if one is given."""
        if ordinal >= self.count:
            raise Failure("usage_error", f"there are only {self.count:,} samples")
        view = self._view(ordinal)
        if token is None and view.hits and view.length:
            code = code if code in view.hits else next(iter(view.hits))
            token = view.focus(Finding(ordinal, int(view.hits[code].starts[0]), RANK[code]))
        start = (token or 0) // WINDOW_TOKENS * WINDOW_TOKENS
        stop = start + WINDOW_TOKENS
        starts = np.concatenate([NO_INTS, *(hits.starts for hits in view.hits.values())])
        later = starts[starts >= stop]
        return Opened(view.sample([(start, stop)]), token, int(later.min()) if len(later) else None)

    def _view(self, ordinal: int) -> SampleView:
        at, row = self._index.locate(ordinal)
        spooled = self._batches[at]
        hits = hits_of_row(self.audit.overall, ordinal) | hits_of_row(spooled.hits, row)
        gravest_first = {code: hits[code] for code in RANK if code in hits}
        batch = build_batch(spooled.rows(), self.audit.plan)
        return SampleView(self._index.name(ordinal), batch, row, gravest_first, self.audit.vocabulary)
