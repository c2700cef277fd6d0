"""The forms that a template gives to the inside of a turn.

A turn is a chain of *passages*, which the template writes, and *slots*, which the data fills. Qwen3 writes

    TEXT \\n<tool_call>\\n{"name": " NAME ", "arguments":  JSON }\\n</tool_call><|im_end|>
    slot passage                   slot passage          slot passage

Each passage that a probe shows is a `Step` from one slot to the next. A turn is sound if some chain of
steps spells it: that is, if it can be read back into a message that the template would write in this way.

Reading text is slow, so it is done for a sample. Every turn is held to what follows from the same steps for
its added tokens, the *tags*, alone: which may come first, which after which, and which last.
"""

import bisect
import heapq
import itertools
import json
import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from json_regress_sft.runs import Bools, Ints, changes
from json_regress_sft.templates.interiors import Interiors
from json_regress_sft.templates.literals import Spellings, shared_characters
from json_regress_sft.templates.passages import SHORTEST, is_nearly_in

START, END, JSON, ADDRESSEE = "start", "end", "json", "addressee"
"""The slots before and after a turn, that of a call's arguments where the template writes JSON, and that of a
tool's name before a turn's first tag."""
_NAMES = (ADDRESSEE, "name", "key", "id")
_STRICT = (START, JSON, "value", *_NAMES)
"""The slots that do not take just any text."""
_FIRST = 0xF0000
_NO_TERMINATOR = chr(_FIRST)
"""In a turn's text each tag is one character of a private plane. This one is for no terminator."""
_TAGS = "\U000f0000-\U000ffffd"
TAG = re.compile(f"[{_TAGS}]")
_SPACE = re.compile(r"\s*")
_WORD = re.compile(r"\w+")
_NAME = re.compile(f'[^{_TAGS}"<>{{}}=\n]*')
_VALUE = re.compile(r"""[-+.\w]+|"([^"\\]|\\.)*"|'([^'\\]|\\.)*'|[\[{(].*[\]})]""", re.DOTALL)
"""A number, a word such as `true`, a quoted text, a list or an object."""
_AT_ALL, _AFTER_TEXT = 0, 1
"""The last index of `Form._follows`."""
_JSON = json.JSONDecoder(strict=False)


class Step(NamedTuple):
    passage: str
    slot: str
    """The one that follows the passage."""


@dataclass(frozen=True)
class Form:
    """How the turns of one role are written."""

    role: int
    spellings: Spellings
    tags: tuple[int, ...]
    """In order, with the terminators. Any other added token counts as text."""
    quote: int | None
    """The tag that stands for a quotation mark, as Gemma 4's `<|"|>` does."""
    steps: Mapping[str, tuple[Step, ...]]
    """By the slot before them."""
    lead: str = ""
    """The white space that the template writes before every tool's result, which may itself be blank."""
    reasoning: Mapping[int, bool] = field(default_factory=dict)
    """The tags around reasoning, and whether each opens it."""
    mentions: tuple[int, ...] = ()
    """The tags that are only text inside reasoning, which may well name `<tool_call>`."""

    @cached_property
    def has_calls(self) -> bool:
        """Whether such turns may hold a tool's call or its result."""
        return not self.steps.keys().isdisjoint((ADDRESSEE, "name", "result"))

    @cached_property
    def bare_call(self) -> re.Pattern[str] | None:
        """Where a call is JSON with no tag: the words that it starts with, among any few signs."""
        heads = (each for each, slot in self.steps[START] if slot == ADDRESSEE and each.startswith("{"))
        tails = (each for each, slot in self.steps.get(ADDRESSEE, ()) if slot == JSON)
        for head, tail in zip(heads, tails, strict=False):
            words = [*_WORD.findall(head), r"[\w.-]{1,128}", *_WORD.findall(tail)]
            return re.compile(r"[^\w`]{0,8}" + r"\W{0,8}".join(words) + r"\W")
        return None

    def ended(self, messages: Interiors) -> Bools:
        """Which messages are of this role, and end as it can. Any other end is a fault of its own."""
        may_run_on = self._follows[:, 0, _AT_ALL].any()
        ended: Bools = (messages.roles == self.role) & messages.is_whole & (messages.is_closed | may_run_on)
        return ended

    def character(self, id: int) -> str:
        """What stands for a tag in a turn's text."""
        return chr(_FIRST + 1 + self.tags.index(id))

    def pieces(self, ids: Iterable[int], named: Container[int] = ()) -> list[str]:
        """What stands for each token in a turn's text. The tags at the indices `named` are only text."""
        pieces, is_reasoning = [], False
        for at, id in enumerate(ids):
            if at not in named:
                is_reasoning = self.reasoning.get(id, is_reasoning)
            tag = None if at in named or (is_reasoning and id in self.mentions) else self._tag_pieces.get(id)
            pieces.append(tag or self.spellings.token(id))
        return pieces

    def text(self, pieces: Iterable[str], terminator: int | None) -> str:
        """A turn's text. The white space around it is left to `joints`."""
        text = self.without_lead("".join(pieces))
        return text.rstrip() + _NO_TERMINATOR if terminator is None else text + self.character(terminator)

    def without_lead(self, text: str) -> str:
        return text.removeprefix(self.lead) if self.lead else text.lstrip()

    def shown(self, text: str) -> str:
        """The text with the names of its tags."""
        return text.translate(
            {ord(self.character(id)): self.spellings.token(id) for id in self.tags} | {_FIRST: ""}
        )

    def missing_tag(self, text: str) -> str | None:
        """The tag that a call starts with, if the text is a whole call but for that."""
        for passage, slot in self.steps[START]:
            tag, rest = passage[:1], passage[1:]
            is_begun = slot == "name" and TAG.match(tag) and rest.strip() and text.startswith(rest.lstrip())
            if is_begun and self.first_difference(passage + text[len(rest.lstrip()) :]) is None:
                return tag
        return None

    def first_difference(self, text: str) -> tuple[int, str] | None:
        """How far the best chain of steps spells a turn's text, and what it has next; None if to the end."""
        best = (0, "")
        tags = [*(each.start() for each in TAG.finditer(text)), len(text)]
        pending, seen = [(0, START)], set()
        while pending:
            start, slot = heapq.heappop(pending)
            next_tag = tags[bisect.bisect_left(tags, start)]
            # A slot that takes any text can reach from its earliest start whatever it can from a later one.
            if (state := (slot, start if slot in _STRICT or slot == "string" else next_tag)) in seen:
                continue
            seen.add(state)
            best = max(best, (start, ""), key=lambda each: each[0])
            for passage, next_slot in self.steps.get(slot, ()):
                for at in _slot_ends(slot, text, start, next_tag, passage):
                    if slot == "string" and self._runs_into_next_argument(text[start:at]):
                        break
                    end = at + len(passage)
                    if not text.startswith(passage, at) or (next_slot == END and end < len(text)):
                        shared = shared_characters(passage, text[at:end])
                        best = max(best, (at + shared, passage[shared:]))
                    elif next_slot == END:
                        return None
                    else:
                        heapq.heappush(pending, (end, next_slot))
        return best

    def misplaced_tags(self, messages: Interiors) -> dict[int, str]:
        """Each place where a tag, or a turn's end, may not follow the tag before; and what may."""
        at, owners = messages.find(self.role, *self.tags)
        at, owners = self._without_mentions(at, owners, messages.ids[at])
        unpaired = {}
        if self.quote is not None:
            is_quote = messages.ids[at] == self.quote
            last_quotes = dict(zip(owners[is_quote].tolist(), at[is_quote].tolist(), strict=True))
            odd = np.flatnonzero(np.bincount(owners[is_quote]) % 2)
            unpaired = {last_quotes[index]: "it in pairs" for index in odd[messages.is_whole[odd]].tolist()}
            at, owners = at[~is_quote], owners[~is_quote]

        # A tag is numbered as its character is. So 0 is an end with no terminator, and it is a start too.
        numbers = self._numbers(messages.ids[at])
        last_tags = np.zeros(len(messages.roles), np.int64)
        last_tags[owners] = numbers
        own = np.flatnonzero(self.ended(messages))
        is_closed = messages.is_closed[own]
        places = np.append(at, messages.stops[own] - ~is_closed)
        befores = np.append(np.where(changes(owners), 0, np.roll(numbers, 1)), last_tags[own])
        afters = np.append(numbers, np.where(is_closed, self._numbers(messages.stop_ids[own]), 0))
        wrong = ~self._follows[befores, afters, _AT_ALL]
        found = dict(
            zip(places[wrong].tolist(), map(self._wanted_after, befores[wrong].tolist()), strict=True)
        )

        # Between some tags the template writes nothing, or only white space.
        takes_no_text = ~wrong & ~self._follows[befores, afters, _AFTER_TEXT] & (befores > 0)
        lasts = np.append(at, messages.stops[own])[takes_no_text] - 1
        ids = messages.ids[lasts]
        texts = lasts[~self.spellings.ends_spaced(ids) & ~np.isin(ids, self.tags)] if len(ids) else lasts
        return unpaired | dict.fromkeys(texts.tolist(), "no text between these tags") | found

    def _without_mentions(self, at: Ints, owners: Ints, ids: Ints) -> tuple[Ints, Ints]:
        is_mention = np.isin(ids, self.mentions)
        if not is_mention.any():
            return at, owners
        is_bound = np.isin(ids, list(self.reasoning)) | changes(owners)
        last_bounds = np.maximum.accumulate(np.where(is_bound, np.arange(len(at)), 0))
        is_mention &= np.isin(ids[last_bounds], [id for id, opens in self.reasoning.items() if opens])
        return at[~is_mention], owners[~is_mention]

    def _numbers(self, ids: Ints) -> Ints:
        return np.searchsorted(self.tags, ids) + 1

    def _wanted_after(self, number: int) -> str:
        def name(number: int) -> str:
            return f'"{self.shown(chr(_FIRST + number))}"' if number else "the turn's end"

        wanted = (
            " or ".join(map(name, np.flatnonzero(self._follows[number, :, _AT_ALL]).tolist())) or "nothing"
        )
        place = f"next tag after {name(number)}" if number else "first tag of such a turn"
        return f"only {wanted} as the {place}"

    def _runs_into_next_argument(self, value: str) -> bool:
        """Whether a value is really two arguments, with a damaged `</parameter>\\n<parameter=` between them.

        A value may be XML that has such elements. It then opens one first, so only the first use of the word
        is looked at.
        """
        for passage, slot in self.steps["string"]:
            if slot != "key" or len(passage) < SHORTEST:
                continue
            at = value.find(max(_WORD.findall(passage), key=len, default=passage))
            if at >= 0 and is_nearly_in(passage, value[max(at - len(passage), 0) : at + len(passage)]):
                return True
        return False

    @cached_property
    def _tag_pieces(self) -> dict[int, str]:
        return {id: '"' if id == self.quote else self.character(id) for id in self.tags}

    @cached_property
    def _follows(self) -> Bools:
        """By the numbers of two tags: whether the second may follow the first at all, and after text."""
        follows = np.zeros((len(self.tags) + 1, len(self.tags) + 1, 2), bool)
        pending, seen = [(START, 0)], set()
        while pending:
            slot, last = pending.pop()
            for passage, next_slot in self.steps.get(slot, ()):
                numbers = [last, *(ord(tag) - _FIRST for tag in TAG.findall(passage))]
                # The slot itself is text before the passage's first tag.
                for pair, text in zip(itertools.pairwise(numbers), TAG.split(slot + passage), strict=False):
                    follows[pair] |= [True, bool(text.strip())]
                if (reached := (next_slot, numbers[-1])) not in seen:
                    seen.add(reached)
                    pending.append(reached)
        return follows


def _slot_ends(slot: str, text: str, start: int, next_tag: int, passage: str) -> list[int]:
    """Where a slot that starts here may end, for the passage to follow it; and the last that it can reach."""
    if slot == START:
        return [start]
    if slot == JSON:
        try:
            end = _JSON.raw_decode(text, _end_of(_SPACE, text, start))[1]
        except (ValueError, RecursionError):
            return []
        return list(range(end, _end_of(_SPACE, text, end) + 1))
    limit = _end_of(_NAME, text, start) if slot in _NAMES else next_tag
    lead = TAG.split(passage)[0]
    if lead != passage:
        # The passage's tag can only be the next one.
        ends = [next_tag - len(lead)] if text.endswith(lead, start, next_tag) else []
    else:
        ends = [
            each.start()
            for each in re.compile(f"(?={re.escape(lead)})").finditer(text, start, limit + len(lead))
        ]
    ends = [at for at in (*ends, limit) if at <= limit]
    return [at for at in ends if _VALUE.fullmatch(text, start, at)] if slot == "value" else ends


def _end_of(run: re.Pattern[str], text: str, start: int) -> int:
    found = run.match(text, start)
    return found.end() if found else start
