"""Reading a trajectory a batch at a time, and checking it on the way."""

import collections
import functools
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from json_regress.jsontext import LineBatch, read_lines
from json_regress.plugin import JSON_LINES, Executor, Failure, Source
from json_regress_tensor.api import Names
from json_regress_tensor.model.numbering import Numbering
from json_regress_trajectory.format.contract import InvalidTrajectory, check_contract
from json_regress_trajectory.format.parsing import parse_document, parse_lines
from json_regress_trajectory.format.steps import Steps
from json_regress_trajectory.rules import TrajectoryRules

_BATCH_BYTES = 1 << 20


class Trajectory:
    """One side of a comparison. JSON Lines is read again each time, and a document is held.

    Attributes:
        rows: How many rows `batches` has given so far.
        episodes: The id of each episode in those rows, with its number.
    """

    def __init__(
        self, source: Source, document: list[Steps] | Failure | None, hides_ids: bool, executor: Executor
    ) -> None:
        self._source, self._document, self._hides_ids, self._executor = source, document, hides_ids, executor
        self.rows = 0
        self.episodes = Numbering()

    def batches(self) -> Iterator[Steps]:
        """One or more, of which only an empty trajectory has an empty one. A bad row raises `Failure`."""
        self.rows, self.episodes = 0, Numbering()
        numbers = Numbering() if self._hides_ids else self.episodes
        before = None
        parsed = self._parsed()
        for steps in parsed:
            episodes = numbers.of(steps.episode_ids)
            steps = replace(steps, first_row=self.rows, first_episode=int(episodes[0]) if len(steps) else 0)
            if self._hides_ids:
                # Every location names its episode, so ignored ids give way to numbers.
                steps.episode_ids = [f"<ignored {number}>" for number in episodes.tolist()]
                self.episodes.of(steps.episode_ids)
            try:
                if len(steps):
                    check_contract(steps, before, episodes[steps.columns["episode_id"]])
            except InvalidTrajectory as invalid:
                # A malformed row comes first wherever it is, as it does in a document.
                read_to_end(parsed)
                raise invalid.failure(self._source) from None
            self.rows += len(steps)
            yield steps
            before = steps

    def _parsed(self) -> Iterator[Steps]:
        if isinstance(self._document, Failure):
            raise self._document
        if self._document is not None:
            yield from self._document
            return
        rows = 0
        parse = functools.partial(parse_lines, self._source)
        try:
            for steps in self._executor.map(parse, self._lines(), self._source.size()):
                rows += len(steps)
                yield steps
        except InvalidTrajectory as invalid:
            invalid.row += rows
            raise invalid.failure(self._source) from None

    def _lines(self) -> Iterator[LineBatch | Failure]:
        """The workers are some batches ahead, so a fault in reading must wait for its turn too."""
        try:
            yield from read_lines(self._source, _BATCH_BYTES)
        except Failure as failure:
            yield failure


def open_trajectories(
    sources: Sequence[Source], rules: TrajectoryRules, executor: Executor
) -> list[Trajectory]:
    """Workers parse each document, or each batch of lines, if the files are large enough for that to pay."""
    size = sum(source.size() for source in sources if not source.in_memory)
    is_document = [not source.has_text_suffix(*JSON_LINES) for source in sources]
    documents: list[list[Steps] | Failure | None]
    if all(is_document) and not any(source.in_memory for source in sources):
        documents = list(executor.map(parse_document, sources, size))
    else:
        documents = [
            parse_document(each) if is_whole else None
            for each, is_whole in zip(sources, is_document, strict=True)
        ]
    if not all(is_document):
        executor.start(size)
    hides_ids = Names(rules).ignores("episode_id")
    return [
        Trajectory(source, document, hides_ids, executor)
        for source, document in zip(sources, documents, strict=True)
    ]


def read_to_end(batches: Iterator[Steps]) -> None:
    """Raise any fault in the remaining batches."""
    collections.deque(batches, maxlen=0)
