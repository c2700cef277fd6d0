"""What the checks need to know of a tokenizer and its template. It is small, and goes to every worker."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from json_regress_sft.runs import Bools, Ints, expand, offsets_of
from json_regress_sft.templates.forms import Form
from json_regress_sft.templates.interiors import Rule
from json_regress_sft.templates.literals import Literals, Spellings
from json_regress_sft.templates.mentions import Mentions
from json_regress_sft.templates.passages import Passages, SystemBlock
from json_regress_sft.templates.written_json import Definitions

Ids = tuple[int, ...]

# The *traits* of an id, as bits. Every trait from LEAD on makes its token an event of the scan.
SPACE = 1
FILLER = 2
"""It may stand between two turns, as white space, padding or an EOS does."""
LEAD = 4
"""It is the first id of a marker."""
TERMINATOR = 8
BOS = 16
NOT_IN_ANSWERS = 32
NOT_IN_RESULTS = 64
_MAX_FILLER = 64
"""More tokens than this between two turns are not white space."""


class SpecialIds(NamedTuple):
    bos: int | None = None
    eos: int | None = None
    pad: int | None = None


class Marker(NamedTuple):
    """The ids that open a turn. The first is an added token."""

    ids: Ids
    role: int
    spaced: bool
    """White space follows. It is not among the ids, since it may merge with the content's."""


class TextMarkers(NamedTuple):
    """The plain text that opens each role's turns, as `### Response:` does."""

    literals: Literals
    roles: tuple[int, ...]
    """The role of each literal."""
    unterminated: frozenset[int]
    """The roles whose marker may follow other text directly. Any other counts only after a terminator."""


class MergedSystem(NamedTuple):
    """How a template puts the system prompt, as it is, at the start of the first question. Gemma 3 does."""

    separator: Literals
    """The white space between the two."""
    empty: Literals
    """The question's header with that white space, as it is for an empty system prompt."""


@dataclass(frozen=True)
class Joints:
    """Exactly what a template writes between messages. `joints.py` explains the words, and learns them."""

    heads: Literals
    marked_heads: Literals
    """The same without those of system text that has no marker, which anything at all would match."""
    headers: Mapping[int, Literals]
    """By role: how its turns start."""
    after: Mapping[int, Literals]
    """By role: what may follow its text, up to the next text."""
    endings: Mapping[int, Literals]
    """By role: what may follow its text where the source ends."""
    closings: Mapping[int, Literals]
    """By role, where it has any. They are read backwards from the first character of the joint."""
    spaced: frozenset[int]
    """The roles for which the template itself may write more white space after a header."""
    stripped: frozenset[int]
    """The roles whose text the template strips of white space."""
    merged_system: MergedSystem | None
    successions: frozenset[tuple[int, int]]
    """The (role, next role) pairs that the template makes of a conversation in the right order."""
    markers: tuple[str, ...]
    """The text of the added tokens that mark turns, which ordinary tokens should not spell."""
    spelled: Literals
    """Those texts in ordinary tokens, and last the tag that opens a tool's result. One search finds both."""
    header_parts: frozenset[int]
    """The added tokens that the template writes only within a marker, after its first."""
    specials: frozenset[int]
    """The ids that an answer's text never has: control tokens, and those in `strays`."""
    strays: frozenset[int]
    """The unknown token and the placeholders of images, where the scan passes over them."""

    @property
    def spellings(self) -> Spellings:
        return self.heads.spellings


class InteriorRules(NamedTuple):
    """What a template writes inside a message. `interiors.py` explains the rules."""

    tags: frozenset[int] = frozenset()
    forms: Mapping[int, Form] = {}
    """By role."""
    mentions: Mentions | None = None
    passages: Passages = Passages({}, ())
    system_block: SystemBlock | None = None
    definitions: tuple[Definitions, ...] = ()
    declares: bool = False
    """It defines tools as Gemma 4 does, with a tag for the quotation mark, and always in a sound syntax."""
    rules: tuple[Rule, ...] = ()
    endings: tuple[Rule, ...] = ()
    """Those about the terminator of a conversation's last answer."""
    second_terminator: int | None = None
    """Where the terminator only ends a message, the token after it at which the model stops."""
    ends_last_answer: bool = False
    """Something follows even the last answer, be it only the user's marker."""
    adds_last_space: bool = False
    """The template itself ends some texts with white space."""


@dataclass(frozen=True)
class Grammar:
    """How a template lays out turns."""

    special_ids: SpecialIds
    size: int
    """How many ids the tokenizer has."""
    spaces: frozenset[int]
    markers: tuple[Marker, ...]
    """From the shortest to the longest."""
    terminators: frozenset[int]
    ends_answers: bool
    """False where an answer runs on to the next marker, with no terminator."""
    opens: tuple[tuple[int, int], ...]
    """(terminator, role) where the next turn has no marker, as Mistral's answers after `[/INST]`."""
    trailers: frozenset[int]
    """Added tokens that follow a terminator."""
    preambles: tuple[Ids, ...]
    """What the template itself may put before an answer's content, such as empty reasoning."""
    answer_spaces: int
    """How many white-space tokens after an answer's marker may be the template's own."""
    bare_system: bool
    """System text follows BOS with no marker."""
    runs_on: frozenset[tuple[int, int]] = frozenset()
    """The (role, next role) pairs between which there is no terminator."""
    not_in_answers: frozenset[int] = frozenset()
    """Added tokens that are never part of an answer, so that what follows one is unknown."""
    not_in_results: frozenset[int] = frozenset()
    """The same for a tool's result."""
    inside_user: frozenset[int] = frozenset()
    """The roles whose text the template puts in a user turn, unmarked."""
    opening: Ids | None = None
    """The marker, or the BOS, that starts every conversation and occurs nowhere else."""
    always_prompts: bool = False
    """A conversation ends with the generation prompt even after an answer, as in Llama 3's first template."""
    defers_text: bool = False
    """The text beside a call is written after the call's result, as in Gemma 4. So the answer that follows a
    result may start with that text, and even with its terminator."""
    text_markers: TextMarkers | None = None
    """These take the place of `markers` where the template marks turns with plain text."""
    joints: Joints | None = None
    """Exactly what the template writes between messages. It is learned last, with the rest of the grammar."""
    interior: InteriorRules = field(default_factory=InteriorRules)

    def traits(self, ids: Ints) -> Ints:
        """For each id, the sum of the traits that it has."""
        traits = self._table.take(ids, mode="clip")
        traits[ids < 0] = 0
        return traits

    @cached_property
    def ordinary(self) -> tuple[int, int]:
        """The widest open interval of ids that the scanner can pass over."""
        stops = np.concatenate([[-1], np.flatnonzero(self._table >= LEAD), [self.size]])
        widest = np.diff(stops).argmax()
        return int(stops[widest]), int(stops[widest + 1])

    @cached_property
    def _table(self) -> Ints:
        closing = self.terminators - dict(self.opens).keys()
        groups = {
            SPACE: self.spaces,
            FILLER: {*self.spaces, *self.trailers, *closing, self.special_ids.pad, self.special_ids.eos},
            LEAD: {marker.ids[0] for marker in self.markers},
            TERMINATOR: self.terminators,
            NOT_IN_ANSWERS: self.not_in_answers,
            NOT_IN_RESULTS: self.not_in_results,
            BOS: {self.special_ids.bos},
        }
        known = {flag: [id for id in ids if id is not None] for flag, ids in groups.items()}
        table = np.zeros(max((id for ids in known.values() for id in ids), default=0) + 2, np.int8)
        for flag, ids in known.items():
            table[ids] |= flag
        return table


def past_spaces(ids: Ints, starts: Ints, limits: Ints, grammar: Grammar, most: int = _MAX_FILLER) -> Ints:
    """Move each start past its white-space tokens, but not past its limit."""
    starts = starts.copy()
    for _ in range(most):
        space = (starts < limits) & (grammar.traits(ids.take(starts, mode="clip")) & SPACE != 0)
        if not space.any():
            break
        starts += space
    return starts


def all_filler(ids: Ints, starts: Ints, ends: Ints, grammar: Grammar) -> Bools:
    """Which of the intervals `[starts, ends)` hold only what may stand between two turns."""
    short = ends - starts <= _MAX_FILLER
    ends = np.where(short, ends, starts)
    others = offsets_of(grammar.traits(ids[expand(starts, ends)]) & FILLER == 0)
    result: Bools = short & (np.diff(others[offsets_of(ends - starts)]) == 0)
    return result
