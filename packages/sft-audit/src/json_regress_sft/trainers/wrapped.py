"""Undoing TRL's `wrapped` packing, which joins all conversations and cuts rows from them at any token.

    rows            [A A A B B] [B C C C C] [C D]
    conversations   [A A A] [B B B] [C C C C C] [D]

Such a row starts and ends mid-turn by design, so nothing can be said of it alone.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from json_regress_sft.batch import build_batch
from json_regress_sft.contract import IGNORE, USER
from json_regress_sft.data.records import read_objects
from json_regress_sft.data.rows import IDS, LABELS, MASK, TRAINING
from json_regress_sft.plan import Plan
from json_regress_sft.runs import Ints

_TOKENS_AT_ONCE = 1 << 16
_LONGEST_PREAMBLE = 2


def in_packed_order(dataset: Any) -> Any:
    """The rows as they were cut. `shuffle_dataset` leaves a view that shuffles them."""
    indices = getattr(dataset, "_indices", None)
    if indices is None:
        return dataset
    return dataset.select(np.argsort(indices.column(0).to_numpy()), keep_in_memory=True)


def conversations(rows: Iterable[Mapping[str, Any]], plan: Plan, is_whole: bool) -> Iterator[dict[str, Ints]]:
    """Join the rows, and cut them where a conversation or a text ends.

    If the rows are only the first of a stream, and not `is_whole`, the unfinished rest is left out.
    """
    pending = np.zeros((2, 0), np.int64)
    parts: list[Ints] = []
    size = 0
    for row in rows:
        parts.append(_without_padding(row))
        size += parts[-1].shape[1]
        if size >= max(_TOKENS_AT_ONCE, pending.shape[1]):
            *finished, pending = _split(np.hstack([pending, *parts]), plan)
            yield from map(_as_row, finished)
            parts, size = [], 0
    *finished, rest = _split(np.hstack([pending, *parts]), plan)
    yield from map(_as_row, finished)
    if rest.size and (is_whole or not finished):
        yield _as_row(rest)


def _as_row(tokens: Ints) -> dict[str, Ints]:
    return {IDS: tokens[0], LABELS: tokens[1]}


def _without_padding(row: Mapping[str, Any]) -> Ints:
    """The ids above the labels. Padding that has a label stays, so that the audit finds it."""
    tokens = np.array([np.asarray(row[IDS]), np.asarray(row[LABELS])], np.int64)
    return tokens[:, (np.asarray(row[MASK]) != 0) | (tokens[1] != IGNORE)] if MASK in row else tokens


def _split(tokens: Ints, plan: Plan) -> list[Ints]:
    size = tokens.shape[1]
    batch = build_batch(next(read_objects([_as_row(tokens)], TRAINING, "collated row", size + 1)), plan)
    chats = batch.conversations
    if chats is None or batch.turns is None or not chats.is_chat.any():
        is_eos = tokens[0] == plan.special_ids.eos
        cuts = np.flatnonzero(is_eos[:-1] & ~is_eos[1:]) + 1
    elif len(chats.restarts):
        cuts = _with_preamble(tokens[0], chats.restarts)
    else:
        # Nothing tells the template's next conversation from its next question, so any such place will do.
        ends = batch.turns.answers.ends[chats.is_trained]
        questions = batch.turns.starts[batch.turns.roles == USER]
        cuts = np.intersect1d(ends[ends < size], questions)[-1:]
    return [tokens[:, start:end] for start, end in itertools.pairwise([0, *cuts.tolist(), size])]


def _with_preamble(ids: Ints, restarts: Ints) -> Ints:
    """Move cuts back over what the first conversation has before the same token, such as GLM's `[gMASK]`."""
    cuts = restarts.copy()
    for size in range(1, min(_LONGEST_PREAMBLE, int(restarts[0])) + 1):
        agrees = np.all([ids[restarts - size + step] == ids[step] for step in range(size + 1)], axis=0)
        cuts[agrees] = restarts[agrees] - size
    return cuts
