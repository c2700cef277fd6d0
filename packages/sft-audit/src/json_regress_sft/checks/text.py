"""Checks of how the text inside the turns was tokenized."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from json_regress.executor import batched
from json_regress.terminal import counted
from json_regress_sft.batch import Batch
from json_regress_sft.batch.digests import quick_hashes
from json_regress_sft.checks.base import TEMPLATE, TURNS, Check, Code, Found, Overview, Place
from json_regress_sft.checks.hits import Hits
from json_regress_sft.plan import Plan
from json_regress_sft.runs import NO_INTS, Ints, changes, offsets_of, shared_length

if TYPE_CHECKING:
    from json_regress_sft.templates.tokenizer import Tokenizer

SAMPLE_TOKENS = 100_000
SAMPLE_SIZES = range(20, 501)
"""The sample has as many conversations as `SAMPLE_TOKENS` allows, within these bounds."""
_ENCODED_TOKENS = 1 << 16
"""About how many tokens are encoded in one call, which needs some 100 bytes for each."""
_HEADER_TOKENS = 3
"""How many ordinary tokens a header may end with, as in `ass` `istant` `\\n`."""


class SpelledMarkers(Check):
    needs = TURNS
    MARKER_AS_TEXT = Code(
        "warning",
        "one of the template's special tokens is spelled in ordinary tokens",
        fix="remove it from the message; or, if it is meant as a marker, use the tokenizer that has it "
        "and without split_special_tokens",
    )

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        if plan.grammar and plan.grammar.joints:
            at, which = batch.spelled
            yield self.MARKER_AS_TEXT, Hits.at(batch.tokens, at[which < len(plan.grammar.joints.markers)])

    def detail(self, code: Code, place: Place) -> str | None:
        assert place.plan.grammar and place.plan.grammar.joints
        at, which = place.batch.spelled
        text = place.plan.grammar.joints.markers[which[at.searchsorted(place.position)]]
        id = place.tokenizer.id_of(text)
        return f'"{text}" is spelled in pieces here, where the template has the one id {id}'


class Sample(NamedTuple):
    """Some conversations. Each array but `ids` has an entry for each."""

    keys: Ints
    rows: Ints
    indices: Ints
    """Of its first token in its row."""
    starts: Ints
    ends: Ints
    ids: Ints
    """What `starts` and `ends` point into."""

    @staticmethod
    def of(batch: Batch) -> "Sample":
        """All the sources in which the template found a turn."""
        structure = batch.structure
        own = NO_INTS if structure is None else structure.messages.sources[structure.is_first]
        starts, ends, rows = (column[own] for column in batch.sources)
        keys = quick_hashes(batch.tokens.ids, starts, ends)
        return Sample(keys, rows, starts - batch.tokens.starts[rows], starts, ends, batch.tokens.ids)

    def texts(self, chosen: Ints | slice = slice(None)) -> list[Ints]:
        bounds = zip(self.starts[chosen].tolist(), self.ends[chosen].tolist(), strict=True)
        return [self.ids[start:end] for start, end in bounds]


class Retokenized(Check):
    """Decodes conversations and encodes them again, which takes a hundred times as long as the other checks.

    So by default it takes a sample: the conversations with the lowest hashes of their ids. These are spread
    evenly over the data, wherever the rows stand and however they are split among workers. A copy of a
    conversation gets a place only after all the different ones have.
    """

    needs = TEMPLATE
    TOKENIZED_DIFFERENTLY = Code(
        "warning",
        "the text is split into other tokens than the tokenizer gives it, so prompts will not look like this",
        fix="tokenize each conversation as one text, with this tokenizer",
    )

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        if plan.tokenizer is not None and plan.options.retokenize == "all":
            yield self.TOKENIZED_DIFFERENTLY, _differing(Sample.of(batch), plan.tokenizer, plan)

    def count(self, batch: Batch, plan: Plan) -> Mapping[str, int]:
        return {"conversations": int(batch.structure.is_first.sum()) if batch.structure else 0}

    def gather(self, batch: Batch, plan: Plan) -> Sample | None:
        return Sample.of(batch) if batch.structure and plan.options.retokenize == "sample" else None

    def merge(self, earlier: Sample | None, later: Sample, samples_before: int) -> Sample:
        earlier = earlier or Sample(*[NO_INTS] * 6)
        keys = np.append(earlier.keys, later.keys)
        lengths = np.append(earlier.ends - earlier.starts, later.ends - later.starts)
        chosen = _choose(keys, lengths)
        is_later = chosen >= len(earlier.keys)
        if not is_later.any():
            return earlier
        texts = earlier.texts(chosen[~is_later]) + later.texts(chosen[is_later] - len(earlier.keys))
        offsets = offsets_of(lengths[chosen])
        return Sample(
            keys=keys[chosen],
            rows=np.append(earlier.rows, later.rows + samples_before)[chosen],
            indices=np.append(earlier.indices, later.indices)[chosen],
            starts=offsets[:-1],
            ends=offsets[1:],
            ids=np.concatenate(texts),
        )

    def in_dataset(self, dataset: Overview) -> Found:
        if dataset.tokenizer and (sample := dataset.gathered.get(self.name)):
            yield self.TOKENIZED_DIFFERENTLY, _differing(sample, dataset.tokenizer, dataset.plan)

    def facts(self, dataset: Overview) -> Iterator[tuple[str, str]]:
        total = dataset.counts_of(self)["conversations"]
        sample = dataset.gathered.get(self.name)
        if sample and (taken := len(sample.keys)) < total:
            yield "tokenized again", f"{taken:,} of {total:,} conversations; --retokenize all takes every one"
        elif total:
            yield "tokenized again", f"{total:,} of {counted(total, 'conversation')}"

    def detail(self, code: Code, place: Place) -> str | None:
        sources, ids = place.batch.sources, place.batch.tokens.ids
        index = place.batch.source_of(np.array([place.position]))[0]
        own = ids[sources.starts[index] : sources.ends[index]].tolist()
        if (difference := _first_difference(own, place.tokenizer, place.plan)) is None:
            return None
        at, wanted = difference

        def listed(ids: Sequence[int]) -> str:
            return " ".join(f'"{place.tokenizer.spellings.token(id)}"' for id in ids[:4]) or "nothing"

        return f"the tokens are {listed(own[at:])}, where the tokenizer gives {listed(wanted)}"


def _choose(keys: Ints, lengths: Ints) -> Ints:
    """The indices of the sample. Choosing from the choices of parts gives the choice of the whole."""
    order = np.argsort(keys, kind="stable")
    places = np.arange(len(order))
    copies_before = places - np.maximum.accumulate(np.where(changes(keys[order]), places, 0))
    order = order[np.argsort(copies_before, kind="stable")][: SAMPLE_SIZES[-1]]
    # The one that passes the limit is kept too. Otherwise a shorter one could take its place later.
    affordable = int(np.cumsum(lengths[order]).searchsorted(SAMPLE_TOKENS)) + 1
    return np.sort(order[: max(affordable, SAMPLE_SIZES[0])])


def _differing(sample: Sample, tokenizer: "Tokenizer", plan: Plan) -> Hits:
    """The first token that differs in each conversation that has one."""
    found = []
    conversations = zip(sample.rows, sample.indices, sample.texts(), strict=True)
    for group in batched(conversations, _ENCODED_TOKENS, lambda conversation: len(conversation[2])):
        sound = tokenizer.gives_back([ids.tolist() for _, _, ids in group])
        for (row, index, ids), is_sound in zip(group, sound, strict=True):
            if not is_sound and (difference := _first_difference(ids.tolist(), tokenizer, plan)):
                found.append((row, index + difference[0]))
    return Hits.at_indices(*np.array(found, np.int64).reshape(-1, 2).T)


def _first_difference(ids: list[int], tokenizer: "Tokenizer", plan: Plan) -> tuple[int, Sequence[int]] | None:
    """The index of the first token that the tokenizer would not give, and what it gives from there."""
    assert plan.grammar and plan.grammar.joints
    # The tokenizer encodes the text between two added tokens on its own, so the same is done here.
    dividers = [
        at
        for at, id in enumerate(ids)
        if id in tokenizer.added or id == tokenizer.unknown or not 0 <= id < tokenizer.size
    ]
    for before, end in zip([-1, *dividers], [*dividers, len(ids)], strict=True):
        own = ids[before + 1 : end]
        wanted = tokenizer.encoded_again(own, ids[before] if before >= 0 else None)
        if wanted == own:
            continue
        at = shared_length(np.array(own), np.array(wanted))
        # A source may have been cut in the middle of a word, at either end.
        is_at_cut = (before < 0 and at < 2) or (end == len(ids) and at >= len(own) - 2)
        is_spelled_marker = any(tokenizer.spellings.token(id) in plan.grammar.joints.markers for id in wanted)
        if not (is_at_cut or is_spelled_marker or _follows_prompt(own, ids[before], tokenizer)):
            return before + 1 + min(at, len(own) - 1), wanted[at:]
    return None


def _follows_prompt(ids: list[int], after: int, tokenizer: "Tokenizer") -> bool:
    """Whether the end of a header and the text after it were each encoded on their own, as at inference."""
    for start in range(1, min(len(ids), _HEADER_TOKENS + 1)):
        if ids[start - 1] in tokenizer.spaces and not tokenizer.spellings.token(ids[start])[:1].isspace():
            is_header = tokenizer.encoded_again(ids[:start], after) == ids[:start]
            return is_header and all(tokenizer.gives_back([ids[start:]]))
    return False
