"""How long the conversations and their last answers are, and how they end. `cuts.py` judges this.

Each batch gives `Piles`, and any two merge into one, so memory does not grow with the dataset. A *pile* is
all the answers, or conversations, of the greatest length so far. Of the lengths just below it, only the
counts are kept:

    first batch     57 58 58 60          a pile of 1 at 60; shorter: 57 once, 58 twice
    second batch    58 61 61             a pile of 2 at 61; shorter: 58 once
    merged                               a pile of 2 at 61; shorter: 57 once, 58 three times, 60 once
"""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from json_regress_sft.batch import Batch
from json_regress_sft.checks.cut_texts import MOST_ANSWERS, OpenAnswer, lowest_keyed
from json_regress_sft.checks.hits import Hits
from json_regress_sft.checks.stopping import last_answers
from json_regress_sft.plan import Plan
from json_regress_sft.runs import NO_INTS, Bools, Ints
from json_regress_sft.templates.literals import Spellings

VARIED = 3
"""So many different prompt lengths, or last tokens, show that the answers were made to fit."""
_SAMPLED = 200
EXAMPLES = 20
"""So many answers of a pile below the greatest length are named."""
_ROUND = (32, 50)
"""A limit on answers is a multiple of one of these."""
SHORTEST_LIMIT = 16
_TAIL_TOKENS = SHORTEST_LIMIT
"""So many of an answer's last tokens show whether it has a fixed format."""
_DIGITS = -1
"""In a tail, this stands for any token that ends in a digit."""
_MIXER = np.int64(6364136223846793005)
"""A large odd number. Products with it wrap around, which scatters them."""
_PART = ord("\N{REPLACEMENT CHARACTER}")
"""What a token spells that has only some of a character's bytes."""
GOES_ON = ",;:-([{=+/"
"""No sentence ends in one of these."""
LENGTH, SAMPLE = 0, 1
PLACE, PROMPT_AND_ENDING, TAIL = slice(1, 3), slice(3, 5), slice(5, None)
"""The columns of `_Lengths.examples`."""
NEIGHBOURS = 4
STANDS_OUT = 2
"""The pile is at least so many times as high as each of its neighbours."""


class Pile(NamedTuple):
    """The longest answers or conversations so far."""

    length: int
    terminators: tuple[tuple[int, Hits], ...]
    """Theirs, by batch, each with the number of samples before it."""
    endings: list[int]
    """The last ids of the first of their answers."""
    tails: list[list[int]]
    """The last tokens of the first few."""
    answer_lengths: list[int]
    prompt_lengths: frozenset[int]
    """The few least of theirs."""
    shorter: Counter[int]
    """How many have each of the lengths just below."""
    sample: list[tuple[int, int]]
    """The length and last id of the dataset's first answers, of any length."""

    @property
    def size(self) -> int:
        return sum(hits.total for _, hits in self.terminators)

    @property
    def stands_out(self) -> bool:
        neighbour = max(self.shorter[self.length - step] for step in range(1, NEIGHBOURS + 1))
        return self.size >= STANDS_OUT * neighbour

    @property
    def chance(self) -> float:
        """How often healthy data has so high a pile at its greatest length."""
        if not self.stands_out:
            return 1.0
        return chance_of_at_least(self.size, self.size + self.shorter.total(), 1 / (reach(self.length) + 1))

    @property
    def tops_a_slope(self) -> bool:
        """Whether several of the lengths just below occur too, as they do below a cut."""
        return len(+self.shorter) >= VARIED


class _Lengths(NamedTuple):
    """All the answers or conversations so far, by their length."""

    counts: Ints
    unfinished: Ints
    """How many stop mid-sentence."""
    examples: tuple[Ints, ...]
    """The first of those, as rows of: length, sample, terminator's index, prompt's length, last id.

    For the answers' own lengths, the tail follows.
    """


class Piles(NamedTuple):
    conversations: Pile
    answers: Pile
    by_length: tuple[_Lengths, _Lengths]
    """Of the conversations, and of the answers."""
    open_answers: list[OpenAnswer]
    """Some from all over the dataset, in any turn."""

    @property
    def is_of_answers(self) -> bool:
        """Whether a limit is more likely on the answers. The higher pile is the one to look at."""
        if self.answers.length < SHORTEST_LIMIT:
            return False
        return self.answers.size > self.conversations.size or len(self.conversations.prompt_lengths) < VARIED


def gather_piles(batch: Batch, plan: Plan) -> Piles | None:
    """The piles of one batch, or None if no conversation in it ends in a trained answer."""
    chosen, sources = last_answers(batch)
    if not len(chosen) or batch.turns is None:
        return None
    bodies, stops = batch.turns.answers.bodies[chosen], batch.turns.answers.stops[chosen]
    starts = batch.sources.starts[sources]
    prompts, whole, own = bodies - starts, stops + 1 - starts, stops - bodies
    assert plan.grammar and plan.grammar.joints
    endings, spellings = batch.tokens.ids[stops - 1], plan.grammar.joints.spellings
    open_ended = np.flatnonzero(_is_unfinished(spellings.last_character(endings)))
    rows = batch.sources.rows[sources]
    places = np.stack([rows, stops - batch.tokens.starts[rows], prompts, endings], axis=1)[open_ended]
    at_round = is_round(own[open_ended])
    tails = _tails(batch, stops[open_ended[at_round]], spellings)
    of_conversations = np.column_stack([whole[open_ended], places])
    of_answers = np.column_stack([own[open_ended[at_round]], places[at_round], tails])
    return Piles(
        _pile(batch, whole, own, stops, prompts, spellings),
        _pile(batch, own, own, stops, prompts, spellings),
        (
            _Lengths(np.bincount(whole), np.bincount(whole[open_ended]), (of_conversations,)),
            _Lengths(np.bincount(own), np.bincount(own[open_ended]), (of_answers,)),
        ),
        _open_answers(batch, spellings),
    )


def merge_piles(earlier: Piles | None, later: Piles, samples_before: int) -> Piles:
    """The piles of two stretches of the dataset, of which `later` follows so many samples."""
    conversations, answers = (_moved(pile, samples_before) for pile in (later.conversations, later.answers))
    if earlier is not None:
        conversations, answers = (
            _merged(earlier.conversations, conversations),
            _merged(earlier.answers, answers),
        )
    before = earlier.by_length if earlier else (_Lengths(NO_INTS, NO_INTS, ()),) * 2
    by_conversation, by_answer = (
        _added(*pair, samples_before) for pair in zip(before, later.by_length, strict=True)
    )
    open_answers = (earlier.open_answers if earlier else []) + [
        each._replace(sample=each.sample + samples_before) for each in later.open_answers
    ]
    return Piles(conversations, answers, (by_conversation, by_answer), lowest_keyed(open_answers))


def _pile(batch: Batch, lengths: Ints, own: Ints, stops: Ints, prompts: Ints, spellings: Spellings) -> Pile:
    """The pile at the greatest of `lengths`. `own` and `prompts` are the lengths of answers and prompts."""
    length = int(lengths.max())
    longest = lengths == length
    endings = batch.tokens.ids[stops - 1]
    if length < SHORTEST_LIMIT:
        # No limit is so low, and short answers of one length would each be kept.
        longest[:] = False
    return Pile(
        length=length,
        terminators=((0, Hits.at(batch.tokens, stops[longest])),),
        endings=endings[longest][:_SAMPLED].tolist(),
        tails=_tails(batch, stops[longest][:EXAMPLES], spellings).tolist(),
        answer_lengths=own[longest][:_SAMPLED].tolist(),
        prompt_lengths=frozenset(sorted(set(prompts[longest].tolist()))[:VARIED]),
        shorter=Counter(lengths[~longest & (lengths >= length - reach(length))].tolist()),
        sample=list(zip(lengths[:_SAMPLED].tolist(), endings[:_SAMPLED].tolist(), strict=True)),
    )


def _tails(batch: Batch, stops: Ints, spellings: Spellings) -> Ints:
    """The tokens before each of these terminators."""
    ids = batch.tokens.ids.take(stops[:, None] + np.arange(-_TAIL_TOKENS, 0), mode="clip").astype(np.int64)
    characters = spellings.last_character(ids)
    return np.where((characters >= ord("0")) & (characters <= ord("9")), _DIGITS, ids)


def _open_answers(batch: Batch, spellings: Spellings) -> list[OpenAnswer]:
    """A sample of the batch's trained answers that stop mid-sentence, or with an ellipsis."""
    assert batch.turns is not None and batch.conversations is not None
    tokens, answers, chats = batch.tokens, batch.turns.answers, batch.conversations
    judged = answers.closed & chats.is_trained & batch.is_derived[chats.answer_sources]
    judged &= answers.stops - chats.contents >= SHORTEST_LIMIT
    starts, stops = chats.contents[judged], answers.stops[judged]
    endings = tokens.ids[stops - 1]
    last = spellings.last_character(endings)
    trails_off = (last == ord("…")) | ((last == ord(".")) & (spellings.character(endings, 1) == ord(".")))
    is_open = _is_unfinished(last) | trails_off | (last == _PART)
    starts, stops = starts[is_open], stops[is_open]
    # The key is a hash of the answer's length and four of its ids.
    keys = stops - starts
    for at in (starts, (starts + stops) // 2, stops - 2, stops - 1):
        keys = (keys + tokens.ids[at].astype(np.int64)) * _MIXER
    # A part of a character may as well end an emoji, so those answers get the highest keys.
    keys = (keys >> 2) + np.where(last[is_open] == _PART, 2**62, 0)
    keys, first = (each[:MOST_ANSWERS] for each in np.unique(keys, return_index=True))
    starts, stops = starts[first], stops[first]
    rows = tokens.row_of(stops)
    places = np.column_stack([keys, rows, stops - tokens.starts[rows], starts, stops]).tolist()
    # An id that the tokenizer lacks has a finding of its own, and must not stop the decoding.
    return [
        OpenAnswer(key, row, index, tokens.ids[start:stop].clip(0, len(spellings)))
        for key, row, index, start, stop in places
    ]


def _moved(pile: Pile, samples_before: int) -> Pile:
    return pile._replace(
        terminators=tuple((first + samples_before, hits) for first, hits in pile.terminators)
    )


def _merged(earlier: Pile, later: Pile) -> Pile:
    shorter, sample = earlier.shorter + later.shorter, (earlier.sample + later.sample)[:_SAMPLED]
    if earlier.length == later.length:
        return Pile(
            length=later.length,
            terminators=earlier.terminators + later.terminators,
            endings=(earlier.endings + later.endings)[:_SAMPLED],
            tails=(earlier.tails + later.tails)[:EXAMPLES],
            answer_lengths=(earlier.answer_lengths + later.answer_lengths)[:_SAMPLED],
            prompt_lengths=frozenset(sorted(earlier.prompt_lengths | later.prompt_lengths)[:VARIED]),
            shorter=shorter,
            sample=sample,
        )
    passed, longest = sorted((earlier, later), key=lambda pile: pile.length)
    shorter[passed.length] += passed.size
    least = longest.length - reach(longest.length)
    shorter = Counter({length: count for length, count in shorter.items() if length >= least})
    return longest._replace(shorter=shorter, sample=sample)


def _added(earlier: _Lengths, later: _Lengths, samples_before: int) -> _Lengths:
    def summed(one: Ints, other: Ints) -> Ints:
        shorter, longer = sorted((one, other), key=len)
        return np.concatenate([longer[: len(shorter)] + shorter, longer[len(shorter) :]])

    examples = np.concatenate(later.examples) if later.examples else np.empty((0, 2), np.int64)
    unfinished = summed(earlier.unfinished, later.unfinished)
    lengths = examples[:, LENGTH]
    examples = examples[
        (unfinished[lengths] - later.unfinished[lengths] < EXAMPLES) & (lengths >= SHORTEST_LIMIT)
    ]
    examples[:, SAMPLE] += samples_before
    parts = (*earlier.examples, examples) if len(examples) else earlier.examples
    return _Lengths(summed(earlier.counts, later.counts), unfinished, parts)


def _is_unfinished(characters: Ints) -> Bools:
    """Which of these last characters, given by their codes, are a letter, a digit or a sign that goes on."""
    is_word = np.char.isalnum(np.maximum(characters, 0).astype(np.uint32).view("U1"))
    unfinished: Bools = is_word | (characters[:, None] == np.array(list(map(ord, GOES_ON)))).any(axis=1)
    return unfinished


def is_round(lengths: Ints) -> Bools:
    """Which lengths are within one token of a limit that people choose."""
    is_round: Bools = np.any([(lengths + 1) % size <= 2 for size in _ROUND], axis=0)
    return is_round


def reach(length: int) -> int:
    """How many lengths below the longest are compared with it."""
    return max(8, length // 8)


def chance_of_at_least(count: int, tries: int, share: float) -> float:
    """The binomial chance of at least `count`. Far in the tail, its first terms are all that matter."""
    if count <= tries * share:
        return 1.0

    def exactly(hits: int) -> float:
        ways = math.lgamma(tries + 1) - math.lgamma(hits + 1) - math.lgamma(tries - hits + 1)
        return math.exp(ways + hits * math.log(share) + (tries - hits) * math.log1p(-share))

    return sum(map(exactly, range(count, min(tries, count + 1000) + 1)))
