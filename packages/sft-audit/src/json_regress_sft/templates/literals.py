"""Matching literal text against token ids, without decoding the rows and without the tokenizer.

A template writes text, and tokens need not end where that text does: the space of `[/INST] ` is part of
the answer's first token, `▁Lima`. So rows are compared with a template by what their tokens spell.

All the places to compare are followed together, a token a step. For `<|im_end|>\\n<|im_start|>`:

    step   places   token          text so far
    1      all      <|im_end|>     <|im_end|>
    2      4,999    \\n             <|im_end|>\\n
           1        ▁\\n            differs here
    3      4,999    <|im_start|>   matched

Places with the same token stay in one group, so text is compared once for each group and not for each place.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from json_regress_sft.runs import Bools, Ints, changes, marked_in, offsets_of

DIFFERS, CUT = -1, -2
"""In place of a literal's index: a token fits no literal; the tokens ran out while one still fitted."""
_UNSPELLED = "\ufffd"
_SPACE = ord(" ")
_ALL_SPACES = [code for code in range(ord("\u3000") + 1) if chr(code).isspace()]


class Spellings:
    """What each id spells in the middle of a text. An id that the tokenizer lacks spells U+FFFD."""

    def __init__(self, joined: str, offsets: Ints, added: Ints) -> None:
        self._joined, self._offsets, self._added = joined, offsets, added
        self._characters: dict[int, Ints] = {}

    @staticmethod
    def of(texts: Sequence[str], added: Iterable[int]) -> "Spellings":
        texts = [*texts, _UNSPELLED]
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        return Spellings(
            "".join(texts), offsets_of(lengths).astype(np.int32), np.array(sorted(added), np.int64)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker makes the tables again, which is quicker than sending them.
        return Spellings, (self._joined, self._offsets, self._added)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def token(self, id: int) -> str:
        return self._joined[self._offsets[id] : self._offsets[id + 1]] if 0 <= id < len(self) else _UNSPELLED

    def text(self, ids: Iterable[int]) -> str:
        return "".join(map(self.token, ids))

    def is_added(self, ids: Ints) -> Bools:
        return np.isin(ids, self._added)

    def character(self, ids: Ints, index: int = 0) -> Ints:
        """The code of each token's character at this index, or -1 if the token is shorter.

        The index -1 gives the last character.
        """
        if index not in self._characters:
            starts, ends = self._offsets[:-1], self._offsets[1:]
            places = (ends if index < 0 else starts) + index
            codes = self._codes.take(places, mode="clip")
            self._characters[index] = np.where((starts <= places) & (places < ends), codes, -1)
        # The table's last entry is that of an id which the tokenizer lacks.
        table = self._characters[index]
        characters = table.take(ids, mode="clip")
        characters[ids < 0] = table[-1]
        return characters

    def is_spaced(self, ids: Ints, index: int = 0) -> Bools:
        """Which tokens have white space at this index."""
        return _is_space(self.character(ids, index))

    def last_character(self, ids: Ints) -> Ints:
        return self.character(ids, -1)

    def ends_spaced(self, ids: Ints) -> Bools:
        return _is_space(self.last_character(ids))

    def starts_with(self, ids: Ints, text: str) -> Bools:
        found = np.ones(len(ids), bool)
        for index, character in enumerate(text):
            found &= self.character(ids, index) == ord(character)
        return found

    def blanks(self) -> frozenset[int]:
        """The ids of the tokens that are all white space, and start with a kind that templates write."""
        ids = np.arange(len(self))
        lasts = self.last_character(ids)
        # Words end in a letter, which leaves few tokens to read.
        ids = ids[self.is_spaced(ids) & np.isin(lasts, _ALL_SPACES)]
        return frozenset(id for id in ids.tolist() if self.token(id).isspace())

    def having(self, character: str) -> list[int]:
        """The ids of the tokens that contain this character."""
        ids = self._offsets.searchsorted(np.flatnonzero(self._codes == ord(character)), "right") - 1
        return list(ids[changes(ids)].tolist())

    @functools.cached_property
    def _codes(self) -> Ints:
        return np.frombuffer(self._joined.encode("utf-32-le", "surrogatepass"), np.int32)


def shared_characters(one: str, other: str) -> int:
    """How many characters two texts have in common at their start."""
    differs = (at for at, (left, right) in enumerate(zip(one, other, strict=False)) if left != right)
    return next(differs, min(len(one), len(other)))


def shared_start(texts: Sequence[str]) -> str:
    """What all the texts start with. Those that sort first and last are the two that part soonest."""
    first, last = min(texts, default=""), max(texts, default="")
    return first[: shared_characters(first, last)]


def _is_space(codes: Ints) -> Bools:
    spaced: Bools = (codes == _SPACE) | ((codes >= ord("\t")) & (codes <= ord("\r")))
    return spaced


class Matches(NamedTuple):
    """What was found at each place."""

    which: Ints
    """The index of the literal, or DIFFERS, or CUT."""
    ends: Ints
    """The first token that is not wholly part of the literal: the one that differs, if one does."""
    spaced: Bools
    """The text after the literal starts with white space."""

    def only(self, chosen: Ints | Bools) -> "Matches":
        return Matches(self.which[chosen], self.ends[chosen], self.spaced[chosen])


@dataclass(frozen=True)
class Literals:
    """Alternative texts. Where one is the start of another, the shorter is found."""

    texts: tuple[str, ...]
    spellings: Spellings
    starts_mid_token: bool = False
    """A literal may start anywhere in its first token, as `[/INST]` does in `?[`."""
    backwards: bool = False
    """The tokens are read from right to left, and so a literal from its end."""
    passed_over: frozenset[int] = frozenset()
    """The ids in which `search` lets no literal start."""
    _read: tuple[str, ...] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "_read", tuple(text[::-1] if self.backwards else text for text in self.texts)
        )

    def match(self, ids: Ints, starts: Ints, limits: Ints) -> Matches:
        """Compare the tokens from each start, up to but without its limit."""
        found = Matches(np.full(len(starts), CUT), starts.copy(), np.zeros(len(starts), bool))
        if "" in self._read:
            self._finish(found, np.arange(len(starts)), self._read.index(""), ids, starts, limits)
            return found
        if not len(starts):
            return found
        step = -1 if self.backwards else 1
        pending = [(np.arange(len(starts)), starts, limits, "")]
        while pending:
            members, at, stops, seen = pending.pop()
            if not (inside := at != stops).all():
                found.ends[members] = at
                members, at, stops = members[inside], at[inside], stops[inside]
            if not self.backwards and seen + " " in self._read:
                left = self._match_last_space(found, members, self._read.index(seen + " "), ids, at, stops)
                members, at, stops = members[left], at[left], stops[left]
            for id, group in _groups(ids[at]):
                token = self.spellings.token(id)[::step]
                text = seen + token if seen or not self.starts_mid_token else self.fitting_end(token)
                own = members[group]
                which = next((index for index, read in enumerate(self._read) if text.startswith(read)), None)
                if which is not None and text == self._read[which]:
                    self._finish(found, own, which, ids, at[group] + step, stops[group])
                elif which is not None:
                    found.which[own], found.ends[own] = which, at[group]
                    found.spaced[own] = text[len(self._read[which])].isspace()
                elif text != seen and self.fits(text):
                    pending.append((own, at[group] + step, stops[group], text))
                else:
                    found.which[own], found.ends[own] = DIFFERS, at[group]
        return found

    def search(self, ids: Ints, starts: Ints, ends: Ints) -> tuple[Ints, Matches]:
        """Every place in `[starts, ends)` at which the tokens spell a literal, and what they spell."""
        opens, holds, seconds = self._openings
        at = marked_in(opens, ids)
        # Most such tokens are followed by something else, which one character shows.
        is_whole = holds.take(ids[at], mode="clip")
        at = at[is_whole | np.isin(self.spellings.character(ids.take(at + 1, mode="clip")), seconds)]
        owners = starts.searchsorted(at, "right") - 1
        inside = (owners >= 0) & (at < ends[owners])
        at = at[inside]
        found = self.match(ids, at, ends[owners[inside]])
        matched = found.which >= 0
        return at[matched], found.only(matched)

    def fits(self, text: str) -> bool:
        """Whether a literal starts with this text, or this text with a literal."""
        return any(read.startswith(text) or text.startswith(read) for read in self._read)

    def fitting_end(self, text: str) -> str:
        """The longest end of this text that `fits`."""
        return next((text[at:] for at in range(len(text)) if self.fits(text[at:])), "")

    def _finish(self, found: Matches, members: Ints, which: int, ids: Ints, ends: Ints, limits: Ints) -> None:
        found.which[members], found.ends[members] = which, ends
        found.spaced[members] = (ends != limits) & self.spellings.is_spaced(ids.take(ends, mode="clip"))

    def _match_last_space(
        self, found: Matches, members: Ints, which: int, ids: Ints, at: Ints, limits: Ints
    ) -> Bools:
        """Match a literal's last space, which is part of whatever word follows. Returns the places left.

        SentencePiece adds that space itself, and does not add it before an added token.
        """
        tokens = ids[at]
        has_space = self.spellings.character(tokens) == _SPACE
        is_lone = has_space & (self.spellings.character(tokens, 1) < 0)
        matched = has_space | self.spellings.is_added(tokens)
        found.which[members[matched]], found.ends[members[matched]] = which, at[matched]
        found.spaced[members[has_space]] = self.spellings.is_spaced(tokens[has_space], 1)
        self._finish(found, members[is_lone], which, ids, at[is_lone] + 1, limits[is_lone])
        left: Bools = ~matched
        return left

    @functools.cached_property
    def _openings(self) -> tuple[Bools, Bools, list[int]]:
        """By id, whether a literal may start in the token and whether it holds one; and what may follow."""
        opens, holds = np.zeros((2, len(self.spellings)), bool)
        seconds = set()
        candidates = {id for first in {text[0] for text in self.texts} for id in self.spellings.having(first)}
        for id in candidates - self.passed_over:
            if end := self.fitting_end(self.spellings.token(id)):
                opens[id], holds[id] = True, end.startswith(self.texts)
                seconds |= {
                    ord(text[len(end)]) for text in self.texts if text != end and text.startswith(end)
                }
        return opens, holds, sorted(seconds)


def _groups(tokens: Ints) -> Iterator[tuple[int, Ints | slice]]:
    """Each id, with the indices at which it stands."""
    if not len(tokens):
        return
    if (tokens == tokens[0]).all():
        yield int(tokens[0]), slice(None)
        return
    order = np.argsort(tokens)
    firsts = np.flatnonzero(changes(tokens[order]))
    yield from zip(tokens[order[firsts]].tolist(), np.split(order, firsts[1:]), strict=True)
