"""Finding answers that were cut as text: at a number of characters or words, and in any turn.

`cuts.py` counts the tokens of last answers, in which such a limit leaves only a low hump. So some of the
answers that stop mid-sentence are decoded, and measured in other units too:

    words   the end                                words since a sentence ended
    50      ... are kept. The others               2
    50      ... is read. It then names each of     5
    50      ... a list. If                         1

A limit falls anywhere in a sentence. Answers that fill a form may share a size too, but their last
sentences do not vary so, and ids or lists have no sentences at all. Answers that were written to a number
of words do vary so, but they seldom end in one of the commonest words, such as "the" or "of".
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from json_regress_sft.runs import Ints

MOST_ANSWERS = 100
_LEAST_PILE = 10
_VARIED = 6
_NEIGHBOURS = 4
_STANDS_OUT = 3
_COMMON_WORDS = 10
_SENTENCE_END = re.compile(r"[^\W\d_][.?!]\s")


class OpenAnswer(NamedTuple):
    """An answer that stops mid-sentence."""

    key: int
    """A hash of the answer. Those with the lowest are measured, wherever in the dataset they are."""
    sample: int
    terminator: int
    ids: Ints


def lowest_keyed(answers: Sequence[OpenAnswer]) -> list[OpenAnswer]:
    """The first answer of each of the lowest keys."""
    by_key = {answer.key: answer for answer in reversed(answers)}
    return [by_key[key] for key in sorted(by_key)[:MOST_ANSWERS]]


def cut_piles(
    answers: Sequence[OpenAnswer], decode: Callable[[list[int]], str]
) -> Iterator[tuple[str, list[OpenAnswer]]]:
    """Each size at which a limit cut some of these answers, such as "50 words", and those answers."""
    if len(answers) < _LEAST_PILE:
        return
    # An answer that is repeated counts once.
    texts = {decode(answer.ids.tolist()): answer for answer in reversed(answers)}
    by_size: dict[tuple[str, int], list[str]] = defaultdict(list)
    for text, answer in texts.items():
        if _ends_in_sign(text):
            continue
        by_size["characters", len(text)].append(text)
        by_size["words", len(text.split())].append(text)
        by_size["tokens", len(answer.ids)].append(text)
    for (unit, size), pile in by_size.items():
        steps = [step for step in range(-_NEIGHBOURS, _NEIGHBOURS + 1) if step]
        if unit == "characters":
            # Trimming takes a last space off about a fifth of the cut texts.
            steps.remove(-1)
        highest = max(len(by_size.get((unit, size + step), ())) for step in steps)
        if len(pile) < max(_LEAST_PILE, _STANDS_OUT * highest):
            continue
        if unit == "words" and not _ends_in_common_words(pile):
            continue
        sentences = [_SENTENCE_END.split(text) for text in pile]
        if len({len(each[-1].split()) for each in sentences if len(each) > 1}) >= _VARIED:
            yield f"{size:,} {unit}", [texts[text] for text in pile]


def still_open(answers: Sequence[OpenAnswer], decode: Callable[[list[int]], str]) -> list[OpenAnswer]:
    """Those that do stop mid-sentence, which a last token of bytes does not show."""
    return [answer for answer in answers if not _ends_in_sign(decode(answer.ids.tolist()))]


def _ends_in_sign(text: str) -> bool:
    """Whether it ends in an emoji or another script's full stop, which a token of bytes does not show."""
    last = text[-1:]
    return (
        not last.isascii()
        and last not in "…\N{REPLACEMENT CHARACTER}"
        and unicodedata.category(last)[0] in "PS"
    )


def _ends_in_common_words(texts: list[str]) -> bool:
    """Whether one text in ten does. In prose, about a quarter of the words are the ten commonest."""
    words = [text.rstrip(".…").lower().split() for text in texts]
    common = dict(Counter(word for each in words for word in each[:-1]).most_common(_COMMON_WORDS))
    return 10 * sum(each[-1] in common for each in words if each) >= len(texts)
