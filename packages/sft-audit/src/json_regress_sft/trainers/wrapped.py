"""Undoing TRL's `wrapped` packing, which joins all conversations and cuts rows from them at any token.

    rows            [A A A B B] [B C C C C] [C D]
    conversations   [A A A] [B B B] [C C C C C] [D]

Such a row starts and ends mid-turn by design, so nothing can be said of it alone. Only neighbours
may be joined: a shuffle after the packing is undone, and each loader worker packs a stream of its own.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from json_regress_sft.batch import build_batch
from json_regress_sft.contract import IGNORE, USER
from json_regress_sft.data.records import read_objects
from json_regress_sft.data.rows import IDS, LABELS, MASK, TRAINING
from json_regress_sft.plan import Plan
from json_regress_sft.runs import Ints
from json_regress_sft.trainers import policy
from json_regress_sft.trainers.collating import Loading, collated_rows, own_copy

_TOKENS_AT_ONCE = 1 << 16
_LONGEST_PREAMBLE = 2
_SHUFFLING = (
    "BufferShuffledExamplesIterable",
    "InterleavedShardsExamplesIterable",
    "RebatchedArrowExamplesIterable",
)
"""The steps that `datasets` puts around a stream to shuffle it."""


def conversations(
    loading: Loading,
    model: Any,
    plan: Plan,
    count: int | None = None,
    check: Callable[[Any], None] | None = None,
) -> Iterator[dict[str, Ints]]:
    """Every conversation or text that starts in the first `count` batches, or in any."""
    collator = own_copy(loading.collator, "collator")
    if getattr(policy.inner_collator(collator), "padding_free", False):
        # Flattening masks each row's first label, which in any other batch the shift drops.
        policy.inner_collator(collator).padding_free = False
    datasets, buffered = _in_packed_order(loading.dataset, loading.workers)
    joiners = [
        _Joiner(collated_rows(Loading(dataset, collator, loading.batch_size, 0), model, check=check), plan)
        for dataset in datasets
    ]
    # The run may draw any row that has reached a shuffle's buffer.
    buffered_batches = len(joiners) * math.ceil(buffered / loading.batch_size)
    wanted = None if count is None else count + buffered_batches
    # As the workers do, the streams take turns with a batch each, until they end.
    waiting, taken = deque(joiners), 0
    while waiting and taken != wanted:
        joiner = waiting.popleft()
        if joiner.read(loading.batch_size):
            yield from joiner.finished()
            waiting.append(joiner)
            taken += 1
    for joiner in joiners:
        yield from joiner.rest()


def _in_packed_order(dataset: Any, workers: int) -> tuple[Sequence[Any], int]:
    """The datasets whose rows follow each other as they were cut, and how many rows a shuffle buffers."""
    if (indices := getattr(dataset, "_indices", None)) is not None:
        return [dataset.select(np.argsort(indices.column(0).to_numpy()), keep_in_memory=True)], 0
    if not hasattr(dataset, "_ex_iterable"):
        return [dataset], 0
    stream, buffered = own_copy(dataset, "streamed dataset"), 0
    while type(step := stream._ex_iterable).__name__ in _SHUFFLING:
        buffered += getattr(step, "buffer_size", 0)
        stream._ex_iterable = step.ex_iterable
    count = min(workers, stream.num_shards)
    if count < 2:
        return [stream], buffered
    return [stream.shard(count, index, contiguous=False) for index in range(count)], buffered


class _Joiner:
    """Joins rows that are neighbours, and cuts them where a conversation or a text ends."""

    def __init__(self, rows: Iterator[Mapping[str, Any]], plan: Plan) -> None:
        self._rows, self._plan = rows, plan
        self._parts: list[Ints] = [np.zeros((2, 0), np.int64)]
        """The unfinished conversation, and then the rows that were read since it was cut off."""
        self._size = 0

    def read(self, count: int) -> bool:
        """Take so many rows. It is False if there are no more."""
        rows = list(map(_without_padding, itertools.islice(self._rows, count)))
        self._parts += rows
        self._size += sum(row.shape[1] for row in rows)
        return bool(rows)

    def finished(self) -> Iterator[dict[str, Ints]]:
        """The whole conversations so far, once enough is new to be worth a search."""
        if self._size >= max(_TOKENS_AT_ONCE, 2 * self._parts[0].shape[1]):
            *whole, unfinished = _split(np.hstack(self._parts), self._plan)
            self._parts, self._size = [unfinished], unfinished.shape[1]
            yield from map(_as_row, whole)

    def rest(self) -> Iterator[dict[str, Ints]]:
        """The other conversations that start in what was read. The last may end in later rows."""
        left, goes_on = self._size, True
        if not left:
            return
        while goes_on and self._size < left + _TOKENS_AT_ONCE:
            goes_on = self.read(1)
        pieces = _split(np.hstack(self._parts), self._plan)
        if goes_on and len(pieces) > 1:
            # Its end has not been read, so it would look cut.
            pieces.pop()
        for piece in pieces:
            if left > 0:
                yield _as_row(piece)
            left -= piece.shape[1]


def _as_row(tokens: Ints) -> dict[str, Ints]:
    return {IDS: tokens[0], LABELS: tokens[1]}


def _without_padding(row: Mapping[str, Any]) -> Ints:
    """The ids above the labels. Padding that has a label stays, so that the audit finds it."""
    tokens = np.array([np.asarray(row[IDS]), np.asarray(row[LABELS])], np.int64)
    return tokens[:, (np.asarray(row[MASK]) != 0) | (tokens[1] != IGNORE)] if MASK in row else tokens


def _split(tokens: Ints, plan: Plan) -> list[Ints]:
    """Cut joined rows, whose ids stand above their labels, into their conversations or texts."""
    size = tokens.shape[1]
    batch = build_batch(next(read_objects([_as_row(tokens)], TRAINING, "collated row", size + 1)), plan)
    chats = batch.conversations
    by_eos = _cuts_at_eos(tokens[0], plan)
    if (
        chats is None
        or batch.turns is None
        or not chats.is_chat.any()
        or (len(by_eos) and _eos_divides(plan))
    ):
        cuts = by_eos
    elif len(chats.restarts):
        cuts = _with_preamble(tokens[0], chats.restarts)
    else:
        # Nothing tells the template's next conversation from its next question, so any such place will do.
        ends = batch.turns.answers.ends[chats.is_trained]
        questions = batch.turns.starts[batch.turns.roles == USER]
        cuts = np.intersect1d(ends[ends < size], questions)[-1:]
    return [tokens[:, start:end] for start, end in itertools.pairwise([0, *cuts.tolist(), size])]


def _cuts_at_eos(ids: Ints, plan: Plan) -> Ints:
    """After each run of EOS tokens. If texts start with a BOS of that id, the run's last is that BOS."""
    bos, eos, _ = plan.special_ids
    is_eos = ids == eos
    lasts = np.flatnonzero(is_eos[:-1] & ~is_eos[1:])
    if bos != eos or not is_eos[0]:
        return lasts + 1
    lasts = lasts[1:]
    # Where that id also ends each answer, only a second one can be a BOS.
    return lasts[is_eos[lasts - 1]] if plan.grammar and eos in plan.grammar.terminators else lasts


def _eos_divides(plan: Plan) -> bool:
    """Whether the EOS shows where a conversation ends better than its turns do."""
    bos, eos, _ = plan.special_ids
    assert plan.grammar is not None
    if eos in plan.grammar.terminators:
        return bos == eos and plan.grammar.opening == (bos,)
    return bos == eos or not plan.grammar.ends_answers


def _with_preamble(ids: Ints, restarts: Ints) -> Ints:
    """Move cuts back over what the first conversation has before the same token, such as GLM's `[gMASK]`."""
    cuts = restarts.copy()
    for size in range(1, min(_LONGEST_PREAMBLE, int(restarts[0])) + 1):
        agrees = np.all([ids[restarts - size + step] == ids[step] for step in range(size + 1)], axis=0)
        cuts[agrees] = restarts[agrees] - size
    return cuts
