"""Finding answers that were cut at a length limit, and then given a terminator.

One row cannot show this, since a healthy answer may end in any token. The whole dataset can:

    length          57  58  59  60
    healthy          4   2   0   1       the counts thin out toward the longest
    cut at 60        4   2   0  31       everything that was longer piles up at the limit

`piles.py` gathers those counts. The limit may be on the conversation or on the answer, so both lengths are
tried. Two things are weighed against chance: the size of the pile, and how much more often its answers stop
mid-sentence than the others do. Data of a fixed format piles up too, but its answers' last tokens follow one
pattern, as ids do.

Where no answer ends in punctuation, the endings say nothing. The pile is then a cut if the answers are
what fills it, and not prompts that were shortened to fit. Any other high pile is named as undecided.

Less evidence is needed where the longest conversations end right at `--max-length`, or at a
power of two. One answer that stops mid-sentence there is enough, if the others seldom do.

Data that was mixed from sets with different limits has piles below the greatest length too. So every other
length is tried, against the lengths on both its sides. Since there are many, each needs more evidence.

A cut may fall inside a letter of several tokens. Decoding then drops or replaces that letter, which spreads
the pile over the last few lengths. So with such letters, those lengths are also tried together.

Where none of this finds a cut, `cut_texts.py` looks for a limit on characters, words or earlier answers.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from json_regress_sft.batch import Batch
from json_regress_sft.checks.base import TERMINATORS, Check, Code, Found, Overview, Place
from json_regress_sft.checks.cut_texts import OpenAnswer, cut_piles, still_open
from json_regress_sft.checks.hits import Hits
from json_regress_sft.checks.piles import (
    EXAMPLES,
    GOES_ON,
    LENGTH,
    NEIGHBOURS,
    PLACE,
    PROMPT_AND_ENDING,
    SHORTEST_LIMIT,
    STANDS_OUT,
    TAIL,
    VARIED,
    Pile,
    Piles,
    chance_of_at_least,
    gather_piles,
    is_round,
    merge_piles,
    reach,
)
from json_regress_sft.plan import Plan
from json_regress_sft.runs import Ints

_CHANCE = 1e-4
"""Evidence that chance gives more often than this is no finding."""
_CHANCE_OF_EACH = math.sqrt(_CHANCE)
"""The same for the pile and for the endings, where each must speak for a cut by itself."""
_CHANCE_AT_LIMIT = 0.01
_SELDOM = 0.15
"""At a limit, the endings alone must be as unlikely as this."""
_LEAST_ROUND_LIMIT = 64
_SLOTS = 3
"""An answer of a fixed format may differ from the others in so many of its last tokens."""
_SPREAD = 5
"""A broken letter leaves a text up to two tokens shorter or longer than it was cut."""


class _LowerPile(NamedTuple):
    words: str
    examples: Ints
    is_cut: bool
    """Its endings show a cut. Otherwise only its height at a round length speaks for one."""


class CutAnswers(Check):
    needs = TERMINATORS
    on_raw = True
    ANSWER_CUT_AND_ENDED = Code(
        "warning",
        "the answer was cut at a length limit and given a terminator, so it teaches stopping early",
        fix="raise the limit or drop such samples, and add no terminator after truncating",
    )

    def gather(self, batch: Batch, plan: Plan) -> Piles | None:
        return gather_piles(batch, plan)

    def merge(self, earlier: Piles | None, later: Piles, samples_before: int) -> Piles:
        return merge_piles(earlier, later, samples_before)

    def in_dataset(self, dataset: Overview) -> Found:
        piles: Piles | None = dataset.gathered.get(self.name)
        if piles is None:
            return
        places = [each.examples[:, PLACE] for each in _lower_piles(piles, dataset.plan) if each.is_cut]
        if (pile := _cut_pile(piles, dataset)) is not None:
            longest = Hits.join(pile.terminators)
            places.append(np.column_stack([longest.rows, longest.starts]))
        if not places:
            cut = (answers for _, answers in _cut_texts(piles, dataset))
            places = [np.array([(each.sample, each.terminator) for each in answers]) for answers in cut]
        if not places and (spread := _cut_inside_letters(piles, dataset)):
            places = [np.array([(each.sample, each.terminator) for each in spread])]
        if places:
            rows, indices = np.unique(np.concatenate(places), axis=0).T
            yield self.ANSWER_CUT_AND_ENDED, Hits.at_indices(rows, indices)

    def not_run(self, dataset: Overview) -> Iterator[tuple[Code, str]]:
        piles: Piles | None = dataset.gathered.get(self.name)
        if piles is None:
            return
        doubts = [
            f"{pile.size:,} {what} have exactly {pile.length:,} tokens"
            for what, pile in (("conversations", piles.conversations), ("answers", piles.answers))
            if _is_doubtful(pile)
        ]
        doubts += [each.words for each in _lower_piles(piles, dataset.plan)]
        if _has_split_letters(piles, dataset):
            for what, lengths in zip(("conversations", "answers"), piles.by_length, strict=True):
                if _is_spread_pile(lengths.counts):
                    doubts.append(_spread_words(what, lengths.counts))
        if doubts and not next(self.in_dataset(dataset), None):
            yield (
                self.ANSWER_CUT_AND_ENDED,
                f"{doubts[0]}, but their endings do not tell whether they were cut",
            )

    def message(self, code: Code, dataset: Overview, about_document: bool) -> str:
        piles: Piles = dataset.gathered[self.name]
        pile, parts = _cut_pile(piles, dataset), []
        if pile is piles.answers:
            parts.append(f"{piles.answers.size:,} answers pile up at the greatest length")
        elif pile is not None:
            ends = f"{pile.size:,} conversations end" if pile.size > 1 else "1 conversation ends"
            parts.append(f"{ends} at exactly {pile.length:,} tokens, and none is longer")
        if lower := "; ".join(each.words for each in _lower_piles(piles, dataset.plan) if each.is_cut):
            parts.append(f"{lower}. The first {EXAMPLES} of a length are named")
        if not parts and (texts := list(_cut_texts(piles, dataset))):
            size, answers = max(texts, key=lambda each: len(each[1]))
            sampled = f"{len(piles.open_answers)} sampled answers that stop mid-sentence"
            parts.append(f"of {sampled}, {len(answers)} have exactly {size}")
        if not parts:
            words = _spread_words("answers", piles.by_length[1].counts)
            parts.append(f"{words}, and none is longer. A sample of those that stop mid-sentence is named")
        return f"{code.message}: {'; '.join(parts)}"

    def detail(self, code: Code, place: Place) -> str | None:
        last = place.text(max(place.position - 6, 0), place.position)
        return f"after {last} the answer should go on, but a terminator is trained"


def _cut_texts(piles: Piles, dataset: Overview) -> Iterator[tuple[str, list[OpenAnswer]]]:
    assert dataset.tokenizer is not None
    return cut_piles(piles.open_answers, dataset.tokenizer.decode)


def _cut_inside_letters(piles: Piles, dataset: Overview) -> list[OpenAnswer]:
    """The sampled answers of a spread pile, if they stop mid-sentence more often than shorter ones do."""
    assert dataset.tokenizer is not None
    counts = piles.by_length[1].counts
    if not (_is_spread_pile(counts) and _has_split_letters(piles, dataset)):
        return []
    answers = still_open(piles.open_answers, dataset.tokenizer.decode)
    longest = [each for each in answers if len(counts) - _SPREAD <= len(each.ids) < len(counts)]
    share = counts[-_SPREAD:].sum() / (counts[SHORTEST_LIMIT:].sum() + 1)
    is_unlikely = chance_of_at_least(len(longest), len(answers), share) < _CHANCE
    tails = [each.ids[-SHORTEST_LIMIT:].tolist() for each in longest]
    return longest if is_unlikely and not _has_one_format(tails) else []


def _has_split_letters(piles: Piles, dataset: Overview) -> bool:
    """Whether some sampled answers end in a token that is only a part of a letter."""
    assert dataset.tokenizer is not None
    decode = dataset.tokenizer.decode
    in_parts = [each for each in piles.open_answers if decode(each.ids[-1:].tolist()).endswith("\ufffd")]
    return bool(still_open(in_parts, decode))


def _is_spread_pile(counts: Ints) -> bool:
    """Whether the greatest few lengths together stand out from those below, as one length of a pile does."""
    if len(counts) < SHORTEST_LIMIT + _SPREAD:
        return False
    size, below = int(counts[-_SPREAD:].sum()), counts[:-_SPREAD][-reach(len(counts)) :]
    chance = chance_of_at_least(size, size + int(below.sum()), _SPREAD / (_SPREAD + len(below)))
    return size >= STANDS_OUT * int(below[-_SPREAD:].sum()) and chance < _CHANCE


def _spread_words(what: str, counts: Ints) -> str:
    return f"{counts[-_SPREAD:].sum():,} {what} have {len(counts) - _SPREAD:,} to {len(counts) - 1:,} tokens"


def _cut_pile(piles: Piles, dataset: Overview) -> Pile | None:
    """The pile that a limit made, if either."""
    if piles.is_of_answers and _is_cut_of_answers(piles.answers, dataset):
        return piles.answers
    pile = piles.conversations
    pile_chance, endings_chance = _chances(pile, dataset)
    # Prompts that were shortened to fit make the same pile, but of short answers that end as others do.
    fills_pile = 2 * sum(pile.answer_lengths) > pile.length * len(pile.answer_lengths)
    fills_pile = fills_pile and _is_open_ended(pile, dataset)
    if endings_chance >= _CHANCE_OF_EACH and not fills_pile and not _ends_unusually(pile, dataset):
        return None
    if _has_one_format(pile.tails):
        return None
    chance = pile_chance * endings_chance
    if not piles.is_of_answers and len(pile.prompt_lengths) >= VARIED and chance < _CHANCE:
        return pile
    is_at_limit = _is_at_limit(pile.length, dataset.plan.options.max_length)
    if is_at_limit and endings_chance < _SELDOM and chance < _CHANCE_AT_LIMIT:
        return pile
    return None


def _is_cut_of_answers(pile: Pile, dataset: Overview) -> bool:
    """Healthy answers may well share one length, so more than the pile must speak for a cut."""
    if _has_one_format(pile.tails):
        return False
    pile_chance, endings_chance = _chances(pile, dataset)
    if (
        len(set(pile.endings)) >= VARIED
        and pile_chance * endings_chance < _CHANCE
        and endings_chance < _CHANCE_OF_EACH
    ):
        return True
    is_likely = _is_open_ended(pile, dataset) or bool(is_round(np.array(pile.length)))
    return pile.chance < _CHANCE and pile.tops_a_slope and is_likely


def _is_doubtful(pile: Pile) -> bool:
    """Whether a limit may have made a pile. Cut numbers have one format too, but then shorter ones occur."""
    has_slope_of_numbers = pile.tops_a_slope and len(set(pile.endings)) >= VARIED
    return pile.chance < _CHANCE and (has_slope_of_numbers or not _has_one_format(pile.tails))


def _is_open_ended(pile: Pile, dataset: Overview) -> bool:
    return 2 * _count_unfinished(pile.endings, dataset) >= len(pile.endings)


def _has_one_format(tails: Sequence[Sequence[int]]) -> bool:
    """Whether most of these answers end in one pattern of tokens, as ids do and cut texts do not."""
    if len(tails) < VARIED:
        return False
    pattern = [Counter(column).most_common(1)[0][0] for column in zip(*tails, strict=True)]
    fitting = (np.array(tails) != pattern).sum(axis=1) <= _SLOTS
    return bool(2 * fitting.sum() > len(tails))


def _ends_unusually(pile: Pile, dataset: Overview) -> bool:
    """Whether a pile's answers stop mid-sentence at a token that ends no other, more often than others do."""
    usual = Counter(ending for length, ending in pile.sample if length != pile.length)
    unusual = _count_unfinished([ending for ending in pile.endings if ending not in usual], dataset)
    share = (list(usual.values()).count(1) + 1) / (usual.total() + 2)
    is_unlikely = chance_of_at_least(unusual, len(pile.endings), share) < _CHANCE_OF_EACH
    return not usual or (2 * unusual >= len(pile.endings) and is_unlikely)


def _lower_piles(piles: Piles, plan: Plan) -> Iterator[_LowerPile]:
    """Each pile below the greatest length that a limit made, or may have made."""
    for what, (counts, unfinished, parts) in zip(("conversations", "answers"), piles.by_length, strict=True):
        tried = np.flatnonzero(unfinished[: len(counts) - 1] >= VARIED)
        tried = tried[tried >= SHORTEST_LIMIT]
        if what == "answers":
            tried = tried[is_round(tried)]
        total, all_unfinished = int(counts.sum()), int(unfinished.sum())
        # A limit makes one spike. Texts of a fixed number of characters make a hump of several lengths.
        steps = np.delete(np.arange(-NEIGHBOURS, NEIGHBOURS + 1), NEIGHBOURS)
        highest = np.pad(counts, (0, NEIGHBOURS))[tried[:, None] + steps].max(axis=1)
        for length in tried[counts[tried] >= STANDS_OUT * highest].tolist():
            size, cut = int(counts[length]), int(unfinished[length])
            around = counts[length - reach(length) : length + reach(length) + 1]
            pile_chance = chance_of_at_least(size, int(around.sum()), 1 / len(around))
            endings_chance = chance_of_at_least(cut, size, (all_unfinished - cut + 1) / (total - size + 2))
            tries = 1 if _is_at_limit(length, plan.options.max_length) else len(tried)
            # Answers of a fixed format may well share one length, so the endings must speak as well.
            is_cut = (
                max(pile_chance, endings_chance) < _CHANCE_OF_EACH
                and pile_chance * endings_chance * tries < _CHANCE
            )
            if is_cut or (pile_chance * tries < _CHANCE and is_round(np.array(length))):
                examples = np.concatenate([part[part[:, LENGTH] == length] for part in parts])[:EXAMPLES]
                is_varied = all(
                    len(set(column)) >= VARIED for column in examples[:, PROMPT_AND_ENDING].T.tolist()
                )
                if is_varied and not (what == "answers" and _has_one_format(examples[:, TAIL].tolist())):
                    words = f"{size:,} {what} have exactly {length:,} tokens"
                    if is_cut:
                        words += f", and {cut:,} stop mid-sentence"
                    yield _LowerPile(words, examples, is_cut)


def _is_at_limit(length: int, max_length: int | None) -> bool:
    """The terminator may replace the last token, come after it, or leave room for a line break."""
    limits = (length - 1, length, length + 1)
    if max_length is not None and max_length in limits:
        return True
    return any(limit >= _LEAST_ROUND_LIMIT and limit.bit_count() == 1 for limit in limits)


def _chances(pile: Pile, dataset: Overview) -> tuple[float, float]:
    """How often healthy data has such a pile, and such endings in it."""
    unfinished = _count_unfinished(pile.endings, dataset)
    if not pile.stands_out or not unfinished:
        return 1.0, 1.0
    others = [ending for length, ending in pile.sample if length != pile.length]
    usual = (_count_unfinished(others, dataset) + 1) / (len(others) + 2)
    return pile.chance, chance_of_at_least(unfinished, len(pile.endings), usual) if others else 1.0


def _count_unfinished(endings: list[int], dataset: Overview) -> int:
    """How many of these last tokens are not punctuation that could end a text."""
    assert dataset.tokenizer is not None
    count = 0
    for id, times in Counter(endings).items():
        last = (dataset.tokenizer.pieces([id])[0] or "").strip()[-1:]
        if not last or last.isalnum() or last in GOES_ON:
            count += times
    return count
