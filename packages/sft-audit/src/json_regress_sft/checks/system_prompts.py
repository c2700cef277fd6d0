"""Counts the dataset's system prompts, so that the summary can list the common ones."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from json_regress.terminal import counted
from json_regress_sft.batch import Batch
from json_regress_sft.batch.digests import quick_hashes
from json_regress_sft.checks.base import TEMPLATE, Check, Overview
from json_regress_sft.contract import SYSTEM
from json_regress_sft.plan import Plan
from json_regress_sft.runs import Ints, changes

_LISTED_PROMPTS = 3
_COMMON = 20
"""A system prompt is listed only if more than one in so many is that one."""
_PROMPT_TOKENS = 64
_PROMPT_CHARACTERS = 160


class _Prompts(NamedTuple):
    """The different system prompts of one batch."""

    keys: Ints
    """The hash of each."""
    counts: Ints
    beginnings: dict[int, list[int]]
    """The first ids of the common ones, by their key."""


class SystemPrompts(Check):
    """Finds no fault: a system prompt may be anything. But a wrong one is easy to see once it is listed."""

    needs = TEMPLATE

    def note(self, batch: Batch, plan: Plan) -> _Prompts | None:
        if (structure := batch.structure) is None:
            return None
        own = (structure.messages.roles == SYSTEM) & (structure.contents < structure.messages.stops)
        if not own.any():
            return None
        ids, starts, stops = batch.tokens.ids, structure.messages.bodies[own], structure.messages.stops[own]
        hashes = quick_hashes(ids, starts, stops)
        keys, firsts, counts = np.unique(hashes, return_index=True, return_counts=True)
        common = np.flatnonzero(counts * _COMMON > counts.sum())
        bounds = zip(keys[common].tolist(), starts[firsts[common]], stops[firsts[common]], strict=True)
        beginnings = {key: ids[start:stop][:_PROMPT_TOKENS].tolist() for key, start, stop in bounds}
        return _Prompts(keys, counts.astype(np.int32), beginnings)

    def facts(self, dataset: Overview) -> Iterator[tuple[str, str]]:
        notes: list[_Prompts] = [note for _, note in dataset.notes_of(self)]
        if not notes or dataset.tokenizer is None:
            return
        # One that is common among all is so in some batch too, where its start was kept.
        starts = {key: ids for note in notes for key, ids in note.beginnings.items()}
        wanted, counts, total = np.array(sorted(starts), np.int64), Counter[int](), 0
        for keys, own, _ in notes:
            is_wanted = np.isin(keys, wanted)
            counts.update(dict(zip(keys[is_wanted].tolist(), own[is_wanted].tolist(), strict=True)))
            total += int(own.sum())
        common = [key for key in sorted(counts) if counts[key] * _COMMON > total]
        listed = sorted(common, key=lambda key: -counts[key])[:_LISTED_PROMPTS]
        for key in listed:
            text = "".join(filter(None, dataset.tokenizer.pieces(starts[key]))).strip()
            is_cut = len(text) > _PROMPT_CHARACTERS or len(starts[key]) == _PROMPT_TOKENS
            shown = text[:_PROMPT_CHARACTERS] + ("..." if is_cut else "")
            yield "system prompt", f'{counted(counts[key], "time")} "{shown}"'
        # Every conversation may have a prompt of its own, so the hashes are copied only once.
        every = np.concatenate([note.keys for note in notes])
        every.sort()
        different = int(np.count_nonzero(changes(every)))
        if not listed:
            yield "system prompt", f"{different:,} different ones, none of them common"
        elif len(listed) < different:
            yield "system prompt", f"{counted(different - len(listed), 'rarer one')}"
