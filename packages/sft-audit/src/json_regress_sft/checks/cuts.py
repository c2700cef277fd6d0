"""Finding answers that were cut at a length limit, and then given a terminator.

One row cannot show this, since a healthy answer may end in any token. The whole dataset can:

    length          57  58  59  60
    healthy          4   2   0   1       the counts thin out toward the longest
    cut at 60        4   2   0  31       everything that was longer piles up at the limit

The limit may be on the conversation or on the answer, so both lengths are tried. Two things are weighed
against chance: the size of the pile, and how much more often its answers stop mid-sentence than the
others do. Data of a fixed format piles up too, but its answers' last tokens follow one pattern, as ids do.

Where no answer ends in punctuation, the endings say nothing. The pile is then a cut if the answers are
what fills it, and not prompts that were shortened to fit. Any other high pile is named as undecided.

Less evidence is needed where the longest conversations end right at `--max-length`, or at a
power of two. One answer that stops mid-sentence there is enough, if the others seldom do.

Data that was mixed from sets with different limits has piles below the greatest length too. So every other
length is tried, against the lengths on both its sides. Since there are many, each needs more evidence.

Where none of this finds a cut, `cut_texts.py` looks for a limit on characters, words or earlier answers.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from json_regress_sft.batch import Batch
from json_regress_sft.checks.base import TERMINATORS, Check, Code, Found, Overview, Place
from json_regress_sft.checks.cut_texts import MOST_ANSWERS, OpenAnswer, cut_piles, drawn
from json_regress_sft.checks.hits import Hits
from json_regress_sft.checks.stopping import last_answers
from json_regress_sft.plan import Plan
from json_regress_sft.runs import NO_INTS, Bools, Ints
from json_regress_sft.templates.literals import Spellings

_CHANCE = 1e-4
"""Evidence that chance gives more often than this is no finding."""
_CHANCE_AT_LIMIT = 0.01
_SELDOM = 0.15
"""At a limit, the endings alone must be as unlikely as this."""
_LEAST_ROUND_LIMIT = 64
_VARIED = 3
"""So many different prompt lengths, or last tokens, show that the answers were made to fit."""
_NEIGHBOURS = 4
_STANDS_OUT = 2
"""The pile is at least so many times as high as each of its neighbours."""
_SAMPLED = 200
_EXAMPLES = 20
"""So many answers of a pile below the greatest length are named."""
_ROUND = (32, 50)
"""A limit on answers is a multiple of one of these."""
_SHORTEST_LIMIT = 16
_TAIL = _SHORTEST_LIMIT
"""So many of an answer's last tokens show whether it has a fixed format."""
_SLOTS = 3
"""In so many of them, an answer of a fixed format may differ from the others."""
_DIGITS = -1
"""In a tail, this stands for any token that ends in a digit."""
_MIXER = np.int64(6364136223846793005)
"""A large odd number. Products with it wrap around, which scatters them."""
_PART = ord("\N{REPLACEMENT CHARACTER}")
"""What a token spells that has only some of a character's bytes."""
_GOES_ON = ",;:-([{=+/"
"""No sentence ends in one of these."""


class _Pile(NamedTuple):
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
        neighbour = max(self.shorter[self.length - step] for step in range(1, _NEIGHBOURS + 1))
        return self.size >= _STANDS_OUT * neighbour

    @property
    def chance(self) -> float:
        """How often healthy data has so high a pile at its greatest length."""
        if not self.stands_out:
            return 1.0
        return _at_least(self.size, self.size + self.shorter.total(), 1 / (_reach(self.length) + 1))

    @property
    def tops_a_slope(self) -> bool:
        """Whether several of the lengths just below occur too, as they do below a cut."""
        return len(+self.shorter) >= _VARIED


class _Lengths(NamedTuple):
    """All the answers or conversations so far, by their length."""

    counts: Ints
    unfinished: Ints
    """How many stop mid-sentence."""
    examples: tuple[Ints, ...]
    """The first of those, as rows of: length, sample, terminator's index, prompt's length, last id.

    For the answers' own lengths, the tail follows.
    """


class _LowerPile(NamedTuple):
    words: str
    examples: Ints
    is_cut: bool
    """Its endings show a cut. Otherwise only its height at a round length speaks for one."""


class _Piles(NamedTuple):
    conversations: _Pile
    answers: _Pile
    by_length: tuple[_Lengths, _Lengths]
    """Of the conversations, and of the answers."""
    open_answers: list[OpenAnswer]
    """Some from all over the dataset, in any turn."""

    @property
    def is_of_answers(self) -> bool:
        """Whether a limit is more likely on the answers. The higher pile is the one to look at."""
        if self.answers.length < _SHORTEST_LIMIT:
            return False
        return self.answers.size > self.conversations.size or len(self.conversations.prompt_lengths) < _VARIED


class CutAnswers(Check):
    needs = TERMINATORS
    on_raw = True
    ANSWER_CUT_AND_ENDED = Code(
        "warning",
        "the answer was cut at a length limit and given a terminator, so it teaches stopping early",
        fix="raise the limit or drop such samples, and add no terminator after truncating",
    )

    def gather(self, batch: Batch, plan: Plan) -> _Piles | None:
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
        at_round = _is_round(own[open_ended])
        tails = _tails(batch, stops[open_ended[at_round]], spellings)
        of_conversations = np.column_stack([whole[open_ended], places])
        of_answers = np.column_stack([own[open_ended[at_round]], places[at_round], tails])
        return _Piles(
            _pile(batch, whole, own, stops, prompts, spellings),
            _pile(batch, own, own, stops, prompts, spellings),
            (
                _Lengths(np.bincount(whole), np.bincount(whole[open_ended]), (of_conversations,)),
                _Lengths(np.bincount(own), np.bincount(own[open_ended]), (of_answers,)),
            ),
            _open_answers(batch, spellings),
        )

    def merge(self, earlier: _Piles | None, later: _Piles, samples_before: int) -> _Piles:
        conversations, answers = (_moved(pile, samples_before) for pile in later[:2])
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
        return _Piles(conversations, answers, (by_conversation, by_answer), drawn(open_answers))

    def in_dataset(self, dataset: Overview) -> Found:
        piles: _Piles | None = dataset.gathered.get(self.name)
        if piles is None:
            return
        places = [each.examples[:, 1:3] for each in _lower_piles(piles, dataset.plan) if each.is_cut]
        if (pile := _cut_pile(piles, dataset)) is not None:
            longest = Hits.join(pile.terminators)
            places.append(np.column_stack([longest.rows, longest.starts]))
        if not places:
            cut = (answers for _, answers in _cut_texts(piles, dataset))
            places = [np.array([(each.sample, each.terminator) for each in answers]) for answers in cut]
        if places:
            rows, indices = np.unique(np.concatenate(places), axis=0).T
            yield self.ANSWER_CUT_AND_ENDED, Hits.at_indices(rows, indices)

    def not_run(self, dataset: Overview) -> Iterator[tuple[Code, str]]:
        piles: _Piles | None = dataset.gathered.get(self.name)
        if piles is None:
            return
        doubts = [
            f"{pile.size:,} {what} have exactly {pile.length:,} tokens"
            for what, pile in (("conversations", piles.conversations), ("answers", piles.answers))
            if _is_doubtful(pile)
        ]
        doubts += [each.words for each in _lower_piles(piles, dataset.plan)]
        if doubts and not next(self.in_dataset(dataset), None):
            yield (
                self.ANSWER_CUT_AND_ENDED,
                f"{doubts[0]}, but their endings do not tell whether they were cut",
            )

    def message(self, code: Code, dataset: Overview, about_document: bool) -> str:
        piles: _Piles = dataset.gathered[self.name]
        pile, parts = _cut_pile(piles, dataset), []
        if pile is piles.answers:
            parts.append(f"{piles.answers.size:,} answers pile up at the greatest length")
        elif pile is not None:
            ends = f"{pile.size:,} conversations end" if pile.size > 1 else "1 conversation ends"
            parts.append(f"{ends} at exactly {pile.length:,} tokens, and none is longer")
        if lower := "; ".join(each.words for each in _lower_piles(piles, dataset.plan) if each.is_cut):
            parts.append(f"{lower}. The first {_EXAMPLES} of a length are named")
        if not parts:
            size, answers = max(_cut_texts(piles, dataset), key=lambda each: len(each[1]))
            sampled = f"{len(piles.open_answers)} sampled answers that stop mid-sentence"
            parts.append(f"of {sampled}, {len(answers)} have exactly {size}")
        return f"{code.message}: {'; '.join(parts)}"

    def detail(self, code: Code, place: Place) -> str | None:
        last = place.text(max(place.position - 6, 0), place.position)
        return f"after {last} the answer should go on, but a terminator is trained"


def _open_answers(batch: Batch, spellings: Spellings) -> list[OpenAnswer]:
    """A sample of the batch's trained answers that stop mid-sentence, or with an ellipsis."""
    assert batch.turns is not None and batch.conversations is not None
    tokens, answers, chats = batch.tokens, batch.turns.answers, batch.conversations
    judged = answers.closed & chats.is_trained & batch.is_derived[chats.answer_sources]
    judged &= answers.stops - chats.contents >= _SHORTEST_LIMIT
    starts, stops = chats.contents[judged], answers.stops[judged]
    endings = tokens.ids[stops - 1]
    last = spellings.last_character(endings)
    trails_off = (last == ord("…")) | ((last == ord(".")) & (spellings.character(endings, 1) == ord(".")))
    is_open = _is_unfinished(last) | trails_off | (last == _PART)
    starts, stops = starts[is_open], stops[is_open]
    lots = stops - starts
    for at in (starts, (starts + stops) // 2, stops - 2, stops - 1):
        lots = (lots + tokens.ids[at].astype(np.int64)) * _MIXER
    # A part of a character may as well end an emoji, so those answers get the highest lots.
    lots = (lots >> 2) + np.where(last[is_open] == _PART, 2**62, 0)
    lots, first = (each[:MOST_ANSWERS] for each in np.unique(lots, return_index=True))
    starts, stops = starts[first], stops[first]
    rows = tokens.row_of(stops)
    places = np.column_stack([lots, rows, stops - tokens.starts[rows], starts, stops]).tolist()
    # An id that the tokenizer lacks has a finding of its own, and must not stop the decoding.
    return [
        OpenAnswer(lot, row, index, tokens.ids[start:stop].clip(0, len(spellings)))
        for lot, row, index, start, stop in places
    ]


def _cut_texts(piles: _Piles, dataset: Overview) -> Iterator[tuple[str, list[OpenAnswer]]]:
    assert dataset.tokenizer is not None
    return cut_piles(piles.open_answers, dataset.tokenizer.decode)


def _cut_pile(piles: _Piles, dataset: Overview) -> _Pile | None:
    """The pile that a limit made, if either."""
    if piles.is_of_answers and _is_cut_of_answers(piles.answers, dataset):
        return piles.answers
    pile = piles.conversations
    of_pile, of_endings = _chances(pile, dataset)
    # Prompts that were shortened to fit make the same pile, but of short answers that end as others do.
    fills_pile = 2 * sum(pile.answer_lengths) > pile.length * len(pile.answer_lengths)
    fills_pile = fills_pile and _is_open_ended(pile, dataset)
    if of_endings >= math.sqrt(_CHANCE) and not fills_pile and not _ends_unusually(pile, dataset):
        return None
    if _has_one_format(pile.tails):
        return None
    if not piles.is_of_answers and len(pile.prompt_lengths) >= _VARIED and of_pile * of_endings < _CHANCE:
        return pile
    is_at_limit = _is_at_limit(pile.length, dataset.plan.options.max_length)
    return pile if is_at_limit and of_endings < _SELDOM and of_pile * of_endings < _CHANCE_AT_LIMIT else None


def _is_cut_of_answers(pile: _Pile, dataset: Overview) -> bool:
    """Healthy answers may well share one length, so more than the pile must speak for a cut."""
    if _has_one_format(pile.tails):
        return False
    of_pile, of_endings = _chances(pile, dataset)
    if (
        len(set(pile.endings)) >= _VARIED
        and of_pile * of_endings < _CHANCE
        and of_endings < math.sqrt(_CHANCE)
    ):
        return True
    is_likely = _is_open_ended(pile, dataset) or bool(_is_round(np.array(pile.length)))
    return pile.chance < _CHANCE and pile.tops_a_slope and is_likely


def _is_doubtful(pile: _Pile) -> bool:
    """Whether a limit may have made a pile. Cut numbers have one format too, but then shorter ones occur."""
    has_slope_of_numbers = pile.tops_a_slope and len(set(pile.endings)) >= _VARIED
    return pile.chance < _CHANCE and (has_slope_of_numbers or not _has_one_format(pile.tails))


def _is_open_ended(pile: _Pile, dataset: Overview) -> bool:
    return 2 * _count_unfinished(pile.endings, dataset) >= len(pile.endings)


def _has_one_format(tails: Sequence[Sequence[int]]) -> bool:
    """Whether most of these answers end in one pattern of tokens, as ids do and cut texts do not."""
    if len(tails) < _VARIED:
        return False
    pattern = [Counter(column).most_common(1)[0][0] for column in zip(*tails, strict=True)]
    fitting = (np.array(tails) != pattern).sum(axis=1) <= _SLOTS
    return bool(2 * fitting.sum() > len(tails))


def _tails(batch: Batch, stops: Ints, spellings: Spellings) -> Ints:
    """The tokens before each of these terminators."""
    ids = batch.tokens.ids.take(stops[:, None] + np.arange(-_TAIL, 0), mode="clip").astype(np.int64)
    characters = spellings.last_character(ids)
    return np.where((characters >= ord("0")) & (characters <= ord("9")), _DIGITS, ids)


def _is_round(lengths: Ints) -> Bools:
    """Which lengths are within one token of a limit that people choose."""
    is_round: Bools = np.any([(lengths + 1) % size <= 2 for size in _ROUND], axis=0)
    return is_round


def _ends_unusually(pile: _Pile, dataset: Overview) -> bool:
    """Whether a pile's answers stop mid-sentence at a token that ends no other, more often than others do."""
    usual = Counter(ending for length, ending in pile.sample if length != pile.length)
    unusual = _count_unfinished([ending for ending in pile.endings if ending not in usual], dataset)
    share = (list(usual.values()).count(1) + 1) / (usual.total() + 2)
    is_unlikely = _at_least(unusual, len(pile.endings), share) < math.sqrt(_CHANCE)
    return not usual or (2 * unusual >= len(pile.endings) and is_unlikely)


def _lower_piles(piles: _Piles, plan: Plan) -> Iterator[_LowerPile]:
    """Each pile below the greatest length that a limit made, or may have made."""
    for what, (counts, unfinished, parts) in zip(("conversations", "answers"), piles.by_length, strict=True):
        tried = np.flatnonzero(unfinished[: len(counts) - 1] >= _VARIED)
        tried = tried[tried >= _SHORTEST_LIMIT]
        if what == "answers":
            tried = tried[_is_round(tried)]
        total, all_unfinished = int(counts.sum()), int(unfinished.sum())
        # A limit makes one spike. Texts of a fixed number of characters make a hump of several lengths.
        steps = np.delete(np.arange(-_NEIGHBOURS, _NEIGHBOURS + 1), _NEIGHBOURS)
        highest = np.pad(counts, (0, _NEIGHBOURS))[tried[:, None] + steps].max(axis=1)
        for length in tried[counts[tried] >= _STANDS_OUT * highest].tolist():
            size, cut = int(counts[length]), int(unfinished[length])
            around = counts[length - _reach(length) : length + _reach(length) + 1]
            of_pile = _at_least(size, int(around.sum()), 1 / len(around))
            of_endings = _at_least(cut, size, (all_unfinished - cut + 1) / (total - size + 2))
            tries = 1 if _is_at_limit(length, plan.options.max_length) else len(tried)
            # Answers of a fixed format may well share one length, so the endings must speak as well.
            is_cut = max(of_pile, of_endings) < math.sqrt(_CHANCE) and of_pile * of_endings * tries < _CHANCE
            if is_cut or (of_pile * tries < _CHANCE and _is_round(np.array(length))):
                examples = np.concatenate([part[part[:, 0] == length] for part in parts])[:_EXAMPLES]
                is_varied = all(len(set(column)) >= _VARIED for column in examples[:, 3:5].T.tolist())
                if is_varied and not (what == "answers" and _has_one_format(examples[:, 5:].tolist())):
                    words = f"{size:,} {what} have exactly {length:,} tokens"
                    yield _LowerPile(
                        f"{words}, and {cut:,} stop mid-sentence" if is_cut else words, examples, is_cut
                    )


def _added(earlier: _Lengths, later: _Lengths, samples_before: int) -> _Lengths:
    def summed(one: Ints, other: Ints) -> Ints:
        shorter, longer = sorted((one, other), key=len)
        return np.concatenate([longer[: len(shorter)] + shorter, longer[len(shorter) :]])

    examples = np.concatenate(later.examples) if later.examples else np.empty((0, 2), np.int64)
    unfinished = summed(earlier.unfinished, later.unfinished)
    lengths = examples[:, 0]
    examples = examples[
        (unfinished[lengths] - later.unfinished[lengths] < _EXAMPLES) & (lengths >= _SHORTEST_LIMIT)
    ]
    examples[:, 1] += samples_before
    parts = (*earlier.examples, examples) if len(examples) else earlier.examples
    return _Lengths(summed(earlier.counts, later.counts), unfinished, parts)


def _is_unfinished(characters: Ints) -> Bools:
    """Which of these last characters, given by their codes, are a letter, a digit or a sign that goes on."""
    is_word = np.char.isalnum(np.maximum(characters, 0).astype(np.uint32).view("U1"))
    unfinished: Bools = is_word | (characters[:, None] == np.array(list(map(ord, _GOES_ON)))).any(axis=1)
    return unfinished


def _is_at_limit(length: int, max_length: int | None) -> bool:
    """The terminator may replace the last token, come after it, or leave room for a line break."""
    limits = (length - 1, length, length + 1)
    if max_length is not None and max_length in limits:
        return True
    return any(limit >= _LEAST_ROUND_LIMIT and limit.bit_count() == 1 for limit in limits)


def _reach(length: int) -> int:
    """How many lengths below the longest are compared with it."""
    return max(8, length // 8)


def _pile(batch: Batch, lengths: Ints, own: Ints, stops: Ints, prompts: Ints, spellings: Spellings) -> _Pile:
    length = int(lengths.max())
    longest = lengths == length
    endings = batch.tokens.ids[stops - 1]
    if length < _SHORTEST_LIMIT:
        # No limit is so low, and short answers of one length would each be kept.
        longest[:] = False
    return _Pile(
        length=length,
        terminators=((0, Hits.at(batch.tokens, stops[longest])),),
        endings=endings[longest][:_SAMPLED].tolist(),
        tails=_tails(batch, stops[longest][:_EXAMPLES], spellings).tolist(),
        answer_lengths=own[longest][:_SAMPLED].tolist(),
        prompt_lengths=frozenset(sorted(set(prompts[longest].tolist()))[:_VARIED]),
        shorter=Counter(lengths[~longest & (lengths >= length - _reach(length))].tolist()),
        sample=list(zip(lengths[:_SAMPLED].tolist(), endings[:_SAMPLED].tolist(), strict=True)),
    )


def _moved(pile: _Pile, samples_before: int) -> _Pile:
    return pile._replace(
        terminators=tuple((first + samples_before, hits) for first, hits in pile.terminators)
    )


def _merged(earlier: _Pile, later: _Pile) -> _Pile:
    shorter, sample = earlier.shorter + later.shorter, (earlier.sample + later.sample)[:_SAMPLED]
    if earlier.length == later.length:
        return _Pile(
            length=later.length,
            terminators=earlier.terminators + later.terminators,
            endings=(earlier.endings + later.endings)[:_SAMPLED],
            tails=(earlier.tails + later.tails)[:_EXAMPLES],
            answer_lengths=(earlier.answer_lengths + later.answer_lengths)[:_SAMPLED],
            prompt_lengths=frozenset(sorted(earlier.prompt_lengths | later.prompt_lengths)[:_VARIED]),
            shorter=shorter,
            sample=sample,
        )
    passed, longest = sorted((earlier, later), key=lambda pile: pile.length)
    shorter[passed.length] += passed.size
    least = longest.length - _reach(longest.length)
    shorter = Counter({length: count for length, count in shorter.items() if length >= least})
    return longest._replace(shorter=shorter, sample=sample)


def _chances(pile: _Pile, dataset: Overview) -> tuple[float, float]:
    """How often healthy data has such a pile, and such endings in it."""
    unfinished = _count_unfinished(pile.endings, dataset)
    if not pile.stands_out or not unfinished:
        return 1.0, 1.0
    others = [ending for length, ending in pile.sample if length != pile.length]
    usual = (_count_unfinished(others, dataset) + 1) / (len(others) + 2)
    return pile.chance, _at_least(unfinished, len(pile.endings), usual) if others else 1.0


def _count_unfinished(endings: list[int], dataset: Overview) -> int:
    """How many of these last tokens are not punctuation that could end a text."""
    assert dataset.tokenizer is not None
    count = 0
    for id, times in Counter(endings).items():
        last = (dataset.tokenizer.pieces([id])[0] or "").strip()[-1:]
        if not last or last.isalnum() or last in _GOES_ON:
            count += times
    return count


def _at_least(count: int, tries: int, share: float) -> float:
    """The binomial chance of at least `count`. Far in the tail, its first terms are all that matter."""
    if count <= tries * share:
        return 1.0

    def exactly(hits: int) -> float:
        ways = math.lgamma(tries + 1) - math.lgamma(hits + 1) - math.lgamma(tries - hits + 1)
        return math.exp(ways + hits * math.log(share) + (tries - hits) * math.log1p(-share))

    return sum(map(exactly, range(count, min(tries, count + 1000) + 1)))
