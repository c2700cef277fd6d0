"""Checks that each conversation is what the chat template writes: its joints, and the order of its turns."""

import difflib
from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np

from json_regress_sft.batch import Batch
from json_regress_sft.checks.base import TEMPLATE, Check, Code, Found, Overview, Place
from json_regress_sft.checks.hits import Hits
from json_regress_sft.contract import ASSISTANT, ROLES, SYSTEM, TOOL, UNKNOWN, USER
from json_regress_sft.plan import Plan
from json_regress_sft.runs import NO_INTS, Bools, Ints, changes
from json_regress_sft.templates.compare import Structure
from json_regress_sft.templates.grammar import BOS, LEAD, SPACE, TERMINATOR, Grammar
from json_regress_sft.templates.joints import Joints
from json_regress_sft.templates.literals import DIFFERS, Literals
from json_regress_sft.templates.scan import content_starts, past_spaces

NEARLY_ALL = 0.9
_RENDER = "build the rows with tokenizer.apply_chat_template, or pass the --chat-template that made them"
_IN_ORDER = {(UNKNOWN, USER), (USER, ASSISTANT), (ASSISTANT, USER), (ASSISTANT, TOOL)}
_IN_ORDER |= {(TOOL, role) for role in (USER, ASSISTANT, TOOL)}
"""The (role, next role) pairs that any template allows. UNKNOWN stands for the start."""
_MAX_SHOWN = 60


class _Reading:
    """A batch's messages, with what several findings need to know of them."""

    def __init__(self, batch: Batch, structure: Structure, grammar: Grammar, joints: Joints) -> None:
        self.batch, self.structure, self.grammar, self.joints = batch, structure, grammar, joints
        self.ids, self.messages = batch.tokens.ids, structure.messages
        self.is_answer: Bools = self.messages.roles == ASSISTANT
        self.goes_on: Bools = self.messages.stops < structure.limits
        """Its source has more after its text."""
        self.stop_traits = np.where(
            self.goes_on, grammar.traits(self.ids.take(self.messages.stops, mode="clip")), 0
        )
        self.is_closed: Bools = self.stop_traits & TERMINATOR != 0
        is_last = np.roll(structure.is_first, -1)
        self.next_starts = np.where(is_last, structure.limits, np.roll(self.messages.starts, -1))
        self.next_roles = np.where(is_last, UNKNOWN, np.roll(self.messages.roles, -1))

    @staticmethod
    def of(batch: Batch, plan: Plan) -> "_Reading | None":
        if batch.structure is None or plan.grammar is None or plan.grammar.joints is None:
            return None
        return _Reading(batch, batch.structure, plan.grammar, plan.grammar.joints)

    @cached_property
    def is_blank(self) -> Bools:
        stops = self.messages.stops
        blank: Bools = past_spaces(self.ids, self.structure.contents, stops, self.grammar) >= stops
        # An answer is also blank if it has only what the template puts first, such as empty reasoning.
        own = np.flatnonzero(self.is_answer & self.goes_on & ~self.is_closed)
        starts = content_starts(self.ids, self.messages.bodies[own], stops[own], self.grammar)
        blank[own] |= past_spaces(self.ids, starts, stops[own], self.grammar) >= stops[own]
        return blank

    @cached_property
    def meets_header(self) -> Bools:
        """A header or a BOS comes where its terminator would."""
        is_header = (self.next_starts == self.messages.stops) | (self.stop_traits & (LEAD | BOS) != 0)
        meets: Bools = self.goes_on & ~self.is_closed & is_header
        return meets

    @cached_property
    def repeats_header(self) -> Bools:
        repeats: Bools = self.is_answer & self.is_blank & self.meets_header & (self.next_roles == ASSISTANT)
        return repeats

    @cached_property
    def holds_conversation(self) -> Bools:
        """Its text starts as a conversation does."""
        is_empty_question = (self.next_roles == ASSISTANT) & (self.next_starts == self.messages.stops)
        is_question = (self.messages.roles == USER) & ~is_empty_question
        is_answer = self.is_answer & ~self.repeats_header & self.grammar.ends_answers
        holds: Bools = (is_question | is_answer) & self.is_blank & self.meets_header
        return holds

    @cached_property
    def wrong_ends(self) -> tuple[Ints, Ints]:
        """The answers that have no terminator and end in a trained special token, and where that token is."""
        if not self.grammar.ends_answers:
            return NO_INTS, NO_INTS
        own = np.flatnonzero(self.is_answer & ~self.is_closed & ~self.repeats_header)
        tokens, contents, lasts = self.batch.tokens, self.structure.contents[own], self.next_starts[own] - 1
        specials = list(self.joints.specials)
        # White space may follow the token, and so may the BOS of the next conversation.
        for _ in range(3):
            is_between = (self.grammar.traits(self.ids[lasts]) & (SPACE | BOS) != 0) & (
                lasts > self.messages.stops[own]
            )
            is_space = self.grammar.traits(self.ids[lasts]) & SPACE != 0
            lasts = lasts - ((is_between | is_space) & (lasts > contents))
        # If the token is the pad token, it has been taken for padding.
        after = np.minimum(lasts + 1, len(self.ids) - 1)
        is_pad = ~self.goes_on[own] & self.batch.padding.holds(lasts + 1) & tokens.has_label[after]
        is_pad &= ~tokens.unattended.holds(after) & (tokens.row_of(after) == tokens.row_of(lasts))
        lasts = np.where(is_pad & ~np.isin(self.ids[lasts], specials), after, lasts)
        wrong = np.isin(self.ids[lasts], specials) & tokens.has_label[lasts] & (lasts >= contents)
        return own[wrong], lasts[wrong]

    def first_in_source(self, positions: Ints) -> Hits:
        """A finding at the first of these positions in each source: a fault tends to recur in every turn."""
        positions = np.sort(positions)
        return Hits.at(
            self.batch.tokens, positions[changes(self.batch.sources.starts.searchsorted(positions, "right"))]
        )

    def message_at(self, position: int) -> int:
        """The index of the last message that starts at or before this position, or else of the first."""
        return max(int(self.messages.starts.searchsorted(position, "right")) - 1, 0)


class TemplateStructure(Check):
    needs = TEMPLATE
    WRONG_TERMINATOR = Code(
        "error",
        "an answer ends in another special token than the template's terminator, so generation will not stop",
        fix="end answers as the template does, not with tokenizer.eos_token or the pad token",
    )
    TEMPLATE_APPLIED_TWICE = Code(
        "warning",
        "a message starts with a header, as if its text had been through the chat template already",
        fix="give the trainer either messages or rendered text, not rendered text inside a message",
    )
    HEADER_REPEATED = Code(
        "warning",
        "an answer starts with a second header",
        fix="render the whole conversation at once, or add no header after add_generation_prompt=True",
    )
    PREAMBLE_MISSING = Code(
        "warning",
        "the conversation lacks the BOS or the preamble that the template always writes",
        fix=f"{_RENDER}; truncate on the right",
    )
    TEMPLATE_MISMATCH = Code(
        "warning", "a header, terminator or separator is not what the template writes", fix=_RENDER
    )
    SPECIAL_TOKEN_IN_ANSWER = Code(
        "warning",
        "a BOS, an unknown token, a placeholder or another special token is trained inside an answer",
        fix="tokenize answers with add_special_tokens=False, and mask placeholders and unknown text",
    )
    ANSWER_WITHOUT_QUESTION = Code(
        "warning",
        "no question or tool result comes before this answer",
        fix="check that the roles are not swapped, and that no message was dropped",
    )
    ROLE_ORDER = Code(
        "warning",
        "a question follows a question, or a tool's result follows no call",
        fix="check how the roles are mapped, and join messages that follow one another in one role",
    )
    EMPTY_QUESTION = Code(
        "warning", "a question has no text", fix="check the name of the column that holds the question"
    )

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        if (reading := _Reading.of(batch, plan)) is None:
            return
        messages, first = reading.messages, reading.first_in_source
        wrongly_ended, wrong_ends = reading.wrong_ends
        specials = np.setdiff1d(_trained_specials(reading), wrong_ends)
        lacks_preamble = _lacks_preamble(reading)
        yield self.WRONG_TERMINATOR, Hits.at(batch.tokens, wrong_ends)
        yield self.SPECIAL_TOKEN_IN_ANSWER, Hits.at(batch.tokens, specials)
        yield self.TEMPLATE_APPLIED_TWICE, first(messages.stops[reading.holds_conversation])
        yield self.HEADER_REPEATED, first(messages.stops[reading.repeats_header])
        yield self.PREAMBLE_MISSING, first(reading.structure.entries.ends[lacks_preamble])

        is_doubled = reading.holds_conversation | reading.repeats_header
        is_named = is_doubled | np.isin(messages.stops, specials)
        is_named[wrongly_ended] = True
        yield self.TEMPLATE_MISMATCH, first(_mismatches(reading, is_named, lacks_preamble))

        is_empty = (messages.roles == USER) & reading.is_blank & reading.goes_on & ~is_doubled
        yield self.EMPTY_QUESTION, first(messages.starts[is_empty])
        # A header too many puts the roles out of order as well, which is no second fault.
        is_misplaced = _out_of_order(reading) & ~np.isin(messages.sources, messages.sources[is_doubled])
        yield self.ANSWER_WITHOUT_QUESTION, first(messages.starts[is_misplaced & reading.is_answer])
        yield self.ROLE_ORDER, first(messages.starts[is_misplaced & ~reading.is_answer])

    def detail(self, code: Code, place: Place) -> str | None:
        if (reading := _Reading.of(place.batch, place.plan)) is None:
            return None
        at, messages = place.position, reading.messages
        index = reading.message_at(at)
        found = f"the token is {place.text(at, at + 1)} (id {reading.ids[at]})"
        if code in (self.TEMPLATE_MISMATCH, self.PREAMBLE_MISSING):
            return f"{found}, where the template writes {_wanted_at(reading, at)}"
        if code is self.WRONG_TERMINATOR:
            return f"{found}, where the template writes {_terminator_of_answers(reading)}"
        if code in (self.TEMPLATE_APPLIED_TWICE, self.HEADER_REPEATED, self.SPECIAL_TOKEN_IN_ANSWER):
            return f"{found}, where the message's own text should be"
        if code is self.EMPTY_QUESTION:
            return f"the turn is {place.text(at, reading.next_starts[index])}, with no text after its header"
        earlier = messages.roles[: index + 1][messages.sources[: index + 1] == messages.sources[index]]
        order = ", ".join(ROLES[role] for role in earlier[-4:].tolist())
        wanted = (
            "a tool call"
            if messages.roles[index] == TOOL
            else "a question"
            if reading.is_answer[index]
            else "an answer"
        )
        return f"the roles up to here are {order}; {wanted} should come before the last"


def _trained_specials(reading: _Reading) -> Ints:
    """The special tokens with a label in the text of an answer. The scan stops a text at most of them."""
    ids, tokens, messages = reading.ids, reading.batch.tokens, reading.messages
    stops = messages.stops[reading.is_answer & reading.goes_on & ~reading.is_closed]
    is_header = np.isin(stops, messages.starts)
    found = [stops[np.isin(ids[stops], list(reading.joints.specials)) & ~is_header]]
    for id in reading.joints.strays:
        at = np.flatnonzero(ids == id)
        owners = reading.structure.contents.searchsorted(at, "right") - 1
        found.append(at[(owners >= 0) & reading.is_answer[owners] & (at < messages.stops[owners])])
    at = np.concatenate(found)
    if not reading.grammar.ends_answers:
        # With no terminator to write, a trainer may well end such an answer with the EOS.
        at = at[ids[at] != reading.grammar.special_ids.eos]
    return at[tokens.has_label[at]]


def _lacks_preamble(reading: _Reading) -> Bools:
    """Which first messages have a sound header, which does not follow what the template puts first."""
    structure, messages = reading.structure, reading.messages
    differs = structure.is_first & (structure.entries.which == DIFFERS)
    is_at_start = messages.starts <= np.maximum(structure.entries.ends, structure.origins)
    # All that stands before it may be the rest of the preamble, as `<sop>` is in `[gMASK]<sop>`.
    is_at_start |= (
        differs
        & (messages.starts == structure.origins + 1)
        & reading.joints.spellings.is_added(reading.ids[structure.origins])
    )
    lacks = np.zeros(len(differs), bool)
    for role, headers in reading.joints.headers.items():
        own = np.flatnonzero(differs & is_at_start & (messages.roles == role))
        lacks[own] = headers.match(reading.ids, messages.starts[own], structure.limits[own]).which != DIFFERS
    return lacks


def _mismatches(reading: _Reading, is_named: Bools, lacks_preamble: Bools) -> Ints:
    """The first token of each joint that differs, where no other finding tells more."""
    structure, messages = reading.structure, reading.messages
    # A source that starts in the middle of a text has no head to compare. Its first tokens have no role.
    is_begun = (structure.entries.ends > structure.origins) | (messages.starts == structure.origins)
    heads = structure.is_first & (structure.entries.which == DIFFERS) & is_begun & ~lacks_preamble
    # A trained answer that runs into a header is END_OF_TURN_NOT_SUPERVISED or ANSWER_TRUNCATED.
    is_trained = reading.batch.tokens.supervised.first_from(messages.starts) < messages.stops
    meets_turn = (reading.next_starts == messages.stops) | (reading.stop_traits & (BOS | LEAD) == BOS)
    is_unended = (
        reading.is_answer & is_trained & ~reading.is_closed & meets_turn & reading.grammar.ends_answers
    )
    joints = (structure.exits.which == DIFFERS) & ~is_named & ~is_unended
    closings = (structure.closings.which == DIFFERS) & ~reading.is_blank
    return np.concatenate(
        [structure.entries.ends[heads], structure.exits.ends[joints], messages.stops[closings]]
    )


def _out_of_order(reading: _Reading) -> Bools:
    """Which messages may not follow the one before. A system message may stand anywhere."""
    messages = reading.messages
    allowed = np.zeros((UNKNOWN + 1, UNKNOWN + 1), bool)
    for pair in _IN_ORDER | reading.joints.successions:
        allowed[pair] = True
    allowed[USER, USER] |= TOOL in reading.grammar.inside_user
    own = np.flatnonzero(messages.roles != SYSTEM)
    is_first = changes(messages.sources[own])
    before = np.where(is_first, UNKNOWN, np.roll(messages.roles[own], 1))
    wrong = ~allowed[before, messages.roles[own]]
    # What has no role may be the turn that seems to be missing.
    since = np.where(is_first, reading.structure.origins[own], np.roll(messages.stops[own], 1))[wrong]
    own = own[wrong]
    misplaced = np.zeros(len(messages.roles), bool)
    if len(own):
        misplaced[own] = reading.batch.roleless.count(since, messages.starts[own]) == 0
    return misplaced


def _wanted_at(reading: _Reading, at: int) -> str:
    """What the template writes from this token on, in the joint that is most like the row's."""
    structure, messages, joints = reading.structure, reading.messages, reading.joints
    for index in np.flatnonzero(
        structure.is_first & (structure.entries.which == DIFFERS) & (structure.entries.ends == at)
    ):
        return _rest_of_nearest(reading, joints.heads, structure.origins[index], at, structure.limits[index])
    for index in np.flatnonzero((structure.exits.which == DIFFERS) & (structure.exits.ends == at)):
        literals = joints.after[messages.roles[index]]
        return _rest_of_nearest(reading, literals, messages.stops[index], at, structure.limits[index])
    role = messages.roles[messages.stops.searchsorted(at)]
    return f'"{joints.closings[role].texts[0][:-1]}" first'


def _rest_of_nearest(reading: _Reading, literals: Literals, start: int, at: int, limit: int) -> str:
    spellings = literals.spellings
    seen = literals.fitting_end(spellings.text(reading.ids[start:at].tolist()))
    found = spellings.text(reading.ids[at : min(at + 12, limit)].tolist())
    rests = [text[len(seen) :] for text in literals.texts if text.startswith(seen)]
    if not rests:
        return "nothing more"
    rest = max(rests, key=lambda rest: difflib.SequenceMatcher(None, rest, found[: len(rest) + 2]).ratio())
    return f'"{rest[:_MAX_SHOWN]}..."' if len(rest) > _MAX_SHOWN else f'"{rest}"'


def _terminator_of_answers(reading: _Reading) -> str:
    texts = reading.joints.after[ASSISTANT].texts
    terminators = {id: reading.joints.spellings.token(id) for id in sorted(reading.grammar.terminators)}
    own = (
        f'"{text}" (id {id})'
        for id, text in terminators.items()
        if any(joint.startswith(text) for joint in texts)
    )
    return " or ".join(own)


class LeadingSpace(Check):
    """One text may well start with white space. If nearly all do, the space is really part of a header."""

    needs = TEMPLATE
    SPACE_BEFORE_ANSWER = Code(
        "warning",
        "nearly every answer starts with white space, which the generation prompt does not end with",
        fix="strip the answers, and tokenize each conversation as one text",
    )
    SPACE_BEFORE_QUESTION = Code(
        "warning",
        "nearly every question starts with white space, which the template's header does not have",
        fix="strip the questions, and tokenize each conversation as one text",
    )

    def count(self, batch: Batch, plan: Plan) -> Mapping[str, int]:
        return {ROLES[role]: int(texts.sum()) for role, texts, _ in _texts(batch, plan)}

    def note(self, batch: Batch, plan: Plan) -> dict[int, Hits] | None:
        spaced = {role: Hits.at(batch.tokens, at) for role, _, at in _texts(batch, plan) if len(at)}
        return spaced or None

    def in_dataset(self, dataset: Overview) -> Found:
        for role, code in ((ASSISTANT, self.SPACE_BEFORE_ANSWER), (USER, self.SPACE_BEFORE_QUESTION)):
            hits = Hits.join((first, note[role]) for first, note in dataset.notes_of(self) if role in note)
            if hits.total >= NEARLY_ALL * dataset.counts_of(self)[ROLES[role]]:
                yield code, hits

    def detail(self, code: Code, place: Place) -> str | None:
        at = place.position
        token = f"{place.text(at, at + 1)} (id {place.batch.tokens.ids[at]})"
        return f"the text starts at {token}, and should have no white space of its own before it"


def _texts(batch: Batch, plan: Plan) -> Iterator[tuple[int, Bools, Ints]]:
    """For questions and for answers: which messages are such, and where those with a space start."""
    structure = batch.structure
    if structure is None or plan.grammar is None or plan.grammar.joints is None:
        return
    for role in sorted({USER, ASSISTANT} - plan.grammar.joints.spaced):
        texts = (
            (structure.messages.roles == role)
            & structure.has_header
            & (structure.contents < structure.messages.stops)
        )
        yield role, texts, structure.entries.ends[texts & structure.entries.spaced]
