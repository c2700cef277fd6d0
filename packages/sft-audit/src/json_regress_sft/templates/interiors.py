"""Rules for what stands inside a message, between its marker and its terminator.

A message's text may be anything, but the template writes some tokens there too. `forms.py` has their order.
The rules here add what that cannot say. In Qwen3's

    <|im_start|>assistant\\n<think>\\nAdd the tens.\\n</think>\\n\\n42<|im_end|>

exactly two line breaks follow `</think>`, although an answer's text might start with a third. Each class is
one kind of such rule. `learn_interiors.py` proposes rules, and keeps those that no probe breaks.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from json_regress_sft.contract import ASSISTANT, TOOL
from json_regress_sft.runs import NO_INTS, Bools, Ints, changes, changes_next
from json_regress_sft.templates.literals import DIFFERS, Literals, Spellings
from json_regress_sft.templates.mentions import Mentions


@dataclass(frozen=True)
class Interiors:
    """Some messages. Each array but `ids` has an entry for each."""

    ids: Ints
    starts: Ints
    """Where its marker ends."""
    stops: Ints
    """Where its content ends."""
    roles: Ints
    sources: Ints
    is_whole: Bools
    """Its source was not cut inside it."""
    tags: frozenset[int]
    """The added tokens that the rules are about."""
    is_closed: Bools
    """A terminator is at `stops`."""
    is_followed: Bools
    """Its source goes on at `stops`."""
    mentions: Mentions | None
    """What tells the tags that an answer only names, which `find` passes over."""

    @cached_property
    def stop_ids(self) -> Ints:
        return self.ids.take(self.stops, mode="clip")

    @cached_property
    def meets_result(self) -> Bools:
        """A tool's result follows it, with no terminator between them."""
        meets: Bools = ~self.is_closed & ~changes_next(self.sources) & (np.roll(self.roles, -1) == TOOL)
        return meets

    def are_last_answers(self) -> Bools:
        """Which messages are whole answers that end their source."""
        last: Bools = changes_next(self.sources) & (self.roles == ASSISTANT) & self.is_whole
        return last

    def terminator(self, index: int) -> int | None:
        return int(self.stop_ids[index]) if self.is_closed[index] else None

    def find(self, role: int, *wanted: int) -> tuple[Ints, Ints]:
        """Where these tags stand in the messages of a role, and the index of each one's message."""
        at, owners = self._tagged
        own = (self.roles[owners] == role) & np.isin(self.ids[at], wanted)
        return at[own], owners[own]

    @cached_property
    def _tagged(self) -> tuple[Ints, Ints]:
        if not self.tags:
            return NO_INTS, NO_INTS
        # Added tokens are neighbours in a vocabulary, so two comparisons pass over nearly all others.
        at = np.flatnonzero((self.ids >= min(self.tags)) & (self.ids <= max(self.tags)))
        owners = self.starts.searchsorted(at, "right") - 1
        inside = (owners >= 0) & (at < self.stops[owners])
        at, owners = at[inside], owners[inside]
        is_answer = self.roles[owners] == ASSISTANT
        if self.mentions and is_answer.any():
            own = owners[is_answer]
            if named := self.mentions.among(self.ids, at[is_answer], self.starts[own], self.stops[own]):
                is_tag = ~np.isin(at, named)
                return at[is_tag], owners[is_tag]
        return at, owners


class Rule(Protocol):
    @property
    def wanted(self) -> str:
        """What the template writes in place of a token that breaks the rule."""

    def broken_at(self, messages: Interiors) -> Ints:
        """The positions of the tokens that break the rule."""


@dataclass(frozen=True)
class Followed:
    """In the turns of a role, this text always follows the tag."""

    role: int
    id: int
    text: Literals
    wanted: str

    def broken_at(self, messages: Interiors) -> Ints:
        at, owners = messages.find(self.role, self.id)
        stops = messages.stops[owners]
        broken: Ints = at[self.text.match(messages.ids, at + 1, stops).which == DIFFERS] + 1
        if self.role == ASSISTANT:
            return broken
        # Only an answer may end with such a tag, as when it was cut.
        return np.append(broken, at[(at + 1 == stops) & messages.is_whole[owners]])


@dataclass(frozen=True)
class NeverFollowed:
    """In an answer, this white space never leads from the tag to text; or, if `before_tag`, to another tag.

    The two are learned apart. Qwen3 strips the line breaks before a text, but adds one between a blank text
    and a call.
    """

    id: int
    space: Literals
    before_tag: bool
    wanted: str

    def broken_at(self, messages: Interiors) -> Ints:
        at, owners = messages.find(ASSISTANT, self.id)
        stops = messages.stops[owners]
        own = self.space.match(messages.ids, at + 1, stops).which >= 0
        broken = []
        for start, owner in zip((at[own] + 1).tolist(), owners[own].tolist(), strict=True):
            rest = messages.ids[start : messages.stops[owner]]
            following = next((id for id in rest if self.space.spellings.token(id).strip()), None)
            if following is None and not messages.is_whole[owner]:
                # The source was cut in the white space, so either a tag or text may have followed.
                continue
            if (following in messages.tags) == self.before_tag:
                broken.append(start)
        return np.array(broken, np.int64)


@dataclass(frozen=True)
class LeadsToResult:
    """One of these texts leads from the tag to a tool's result, as a line break does in GLM."""

    role: int
    id: int
    texts: Literals
    wanted: str

    def broken_at(self, messages: Interiors) -> Ints:
        at, owners = messages.find(self.role, self.id)
        own = changes_next(owners) & messages.meets_result[owners]
        found = self.texts.match(messages.ids, at[own] + 1, messages.stops[owners[own]] + 1)
        broken: Ints = found.ends[found.which == DIFFERS]
        return broken


@dataclass(frozen=True)
class OpensFirst:
    """One token stands before a conversation's first use of another; or, if `is_single`, it comes only once.

    DeepSeek V3 starts its first result with two tokens, and every later one with only the second.
    """

    first: int
    then: int
    bos: int | None
    is_single: bool
    wanted: str

    def broken_at(self, messages: Interiors) -> Ints:
        ids = messages.ids
        if not (messages.roles == TOOL).any() and not len(messages.find(ASSISTANT, self.first, self.then)[0]):
            return NO_INTS
        at = np.flatnonzero(ids == (self.first if self.is_single else self.then))
        owners = messages.stops.searchsorted(at, "right")
        inside = at + 1 >= np.append(messages.starts, len(ids) + 1)[owners]
        at, sources = at[inside], messages.sources[owners[inside]]
        # A source may hold several conversations.
        is_first = changes(sources) | changes(np.flatnonzero(ids == self.bos).searchsorted(at))
        broken: Ints = at[~is_first] if self.is_single else at[is_first & (ids[at - 1] != self.first)]
        return broken


@dataclass(frozen=True)
class Trimmed:
    """No message of the role ends in white space."""

    role: int
    spellings: Spellings
    wanted: str = "the message's text without the white space after it"

    def broken_at(self, messages: Interiors) -> Ints:
        own = np.flatnonzero((messages.roles == self.role) & messages.is_whole)
        own = own[self.spellings.ends_spaced(messages.ids[messages.stops[own] - 1])]
        lasts = messages.stops[own] - 1
        # A blank message has a finding of its own, and a processor puts line breaks after an image.
        is_text = (lasts > messages.starts[own]) & ~self.spellings.is_added(messages.ids[lasts - 1])
        return lasts[is_text]


@dataclass(frozen=True)
class Bounded:
    """The marker before a message decides how it ends, where a role has several.

    Mistral closes `[SYSTEM_PROMPT]` and `[AVAILABLE_TOOLS]` each with its own token.
    """

    role: int
    marker: int
    tags: tuple[int, ...]
    endings: tuple[tuple[int, int], ...]
    """Each way to end: the last token if it is one of `tags`, or else -1; and the token after the message."""
    wanted: str

    def ends(self, messages: Interiors) -> tuple[Ints, Ints]:
        """Where the messages that have this marker stop, and the last tag of each."""
        own = np.flatnonzero((messages.roles == self.role) & messages.is_followed)
        own = own[messages.ids[messages.starts[own] - 1] == self.marker]
        stops = messages.stops[own]
        lasts = messages.ids[stops - 1]
        return stops, np.where(np.isin(lasts, self.tags) & (stops > messages.starts[own]), lasts, -1)

    def broken_at(self, messages: Interiors) -> Ints:
        stops, lasts = self.ends(messages)
        following = messages.ids[stops]
        is_known = np.any([(lasts == last) & (following == id) for last, id in self.endings], axis=0)
        broken: Ints = stops[~is_known]
        return broken


@dataclass(frozen=True)
class Ending:
    """A conversation's last answer never ends in these terminators, as with `<|end|>` in gpt-oss."""

    first: int | None
    """The rule is only for answers whose first token is this one."""
    others: tuple[int, ...]
    wanted: str

    def broken_at(self, messages: Interiors) -> Ints:
        own = messages.are_last_answers()
        if self.first is not None:
            own &= messages.ids.take(messages.starts, mode="clip") == self.first
        stops = messages.stops[own]
        wrong: Ints = stops[np.isin(messages.ids.take(stops, mode="clip"), self.others)]
        return wrong
