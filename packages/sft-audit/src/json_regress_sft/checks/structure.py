"""Checks that each conversation is what the chat template writes: its joints, and the order of its turns.

One slip often breaks several rules. A header that is written twice empties an answer, leaves it without its
terminator, and breaks the joint after it:

    <|im_start|>assistant\\n<|im_start|>assistant\\nLima<|im_end|>        only HEADER_REPEATED

So the codes that name a cause are found first. TEMPLATE_MISMATCH is for the messages that none of them names.
"""

import difflib
import re

import numpy as np

from json_regress_sft.batch import Batch
from json_regress_sft.checks.base import TEMPLATE, Check, Code, Found, Place, quoted
from json_regress_sft.checks.hits import Hits
from json_regress_sft.checks.reading import Reading
from json_regress_sft.contract import ASSISTANT, ROLES, SYSTEM, TOOL, UNKNOWN, USER
from json_regress_sft.plan import Plan
from json_regress_sft.runs import NO_INTS, Bools, Ints, changes
from json_regress_sft.templates.grammar import BOS, LEAD, SPACE
from json_regress_sft.templates.literals import DIFFERS, Literals

_RENDER = "build the rows with tokenizer.apply_chat_template, or pass the --chat-template that made them"
_IN_ORDER = {(UNKNOWN, USER), (USER, ASSISTANT), (ASSISTANT, USER), (ASSISTANT, TOOL)}
_IN_ORDER |= {(TOOL, role) for role in (USER, ASSISTANT, TOOL)}
"""The (role, next role) pairs that any template allows. UNKNOWN stands for the start."""
_SENTENCE_ENDS = ".!?\u3002"
_PROSE = re.compile(rf"[^{{\[(<`:=]*\w[{_SENTENCE_ENDS}]")
"""The last sign follows a word, which that of the command `cd ..` does not."""
_COMMAND = re.compile(r"\s*[a-z/@$!]")
"""No sentence starts so, but `go to the kitchen.` and `/search Who won?` do."""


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
        "warning", "a header, terminator, separator or tag is not what the template writes", fix=_RENDER
    )
    SPECIAL_TOKEN_IN_ANSWER = Code(
        "warning",
        "a BOS, an unknown token, a placeholder or another special token is trained inside an answer",
        fix="tokenize answers with add_special_tokens=False, and mask placeholders and unknown text",
    )

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        if (reading := Reading.of(batch, plan)) is None:
            return
        messages, first = reading.messages, reading.first_in_source
        strays, leftovers = _trained_strays(reading), _leftovers_in_text(reading)
        # `inner` has the faults inside a message, and `wrong_lasts` the last answers with a wrong terminator.
        tags = np.append(np.fromiter(reading.misplaced_tags, np.int64), _stray_results(reading))
        inner = np.concatenate([tags, reading.broken_at(reading.grammar.interior.rules), _odd_ends(reading)])
        wrong_lasts = reading.broken_at(reading.grammar.interior.endings)
        if not (len(strays) or len(leftovers) or len(inner) or len(wrong_lasts) or reading.has_odd_joint):
            return
        wrongly_ended, wrong_ends = reading.wrong_ends
        wrong_ends = np.union1d(wrong_ends, wrong_lasts)
        specials = np.setdiff1d(np.append(strays, _trained_stops(reading)), wrong_ends)
        lacks_preamble = _lacks_preamble(reading)
        yield self.WRONG_TERMINATOR, Hits.at(batch.tokens, wrong_ends)
        yield self.SPECIAL_TOKEN_IN_ANSWER, Hits.at(batch.tokens, specials)
        yield self.TEMPLATE_APPLIED_TWICE, first(messages.stops[reading.holds_conversation])
        yield self.HEADER_REPEATED, first(messages.stops[reading.repeats_header])
        yield self.PREAMBLE_MISSING, first(reading.structure.entries.ends[lacks_preamble])

        is_doubled = reading.holds_conversation | reading.repeats_header
        is_named = is_doubled | np.isin(messages.stops, specials)
        is_named[wrongly_ended] = True
        is_named |= np.isin(messages.stops, wrong_lasts)
        inner = np.setdiff1d(inner, specials)
        inner = inner[~is_named[messages.starts.searchsorted(inner, "right") - 1]]
        joints = _mismatches(reading, is_named, lacks_preamble)
        yield self.TEMPLATE_MISMATCH, first(np.concatenate([joints, leftovers, inner]))

    def detail(self, code: Code, place: Place) -> str | None:
        if (reading := Reading.of(place.batch, place.plan)) is None:
            return None
        at = place.position
        found = f"the token is {place.text(at, at + 1)} (id {reading.ids[at]})"
        interior = reading.grammar.interior
        for rule in interior.endings[::-1] if code is self.WRONG_TERMINATOR else interior.rules:
            if at in rule.broken_at(reading.interiors):
                return f"{found}, where the template writes {rule.wanted}"
        if code is self.TEMPLATE_MISMATCH and at in reading.misplaced_tags:
            return f"{found}, where the template writes {reading.misplaced_tags[at]}"
        if code is self.TEMPLATE_MISMATCH and at in _stray_results(reading):
            return f"{found}, which the template writes only after a tool call, and before its result"
        if code is self.TEMPLATE_MISMATCH and at in _odd_ends(reading):
            return f"{found}, and the template ends a conversation with one token that stops the model"
        if code in (self.TEMPLATE_MISMATCH, self.PREAMBLE_MISSING):
            return f"{found}, where the template writes {_wanted_at(reading, at)}"
        if code is self.WRONG_TERMINATOR:
            return f"{found}, where the template writes {_terminator_of_answers(reading)}"
        return f"{found}, where the message's own text should be"


class TurnOrder(Check):
    needs = TEMPLATE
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
        if (reading := Reading.of(batch, plan)) is None:
            return
        messages, first = reading.messages, reading.first_in_source
        is_empty = (messages.roles == USER) & reading.is_blank & reading.is_followed
        if is_empty.any() and TOOL in reading.grammar.inside_user:
            is_empty &= ~_may_be_result(reading)
        is_misplaced = _out_of_order(reading)
        if not (is_empty.any() or is_misplaced.any()):
            return
        # A header too many empties a turn and puts the roles out of order, which is no second fault.
        is_doubled = reading.holds_conversation | reading.repeats_header | reading.is_in_joint
        is_misplaced &= ~np.isin(messages.sources, messages.sources[is_doubled])
        yield self.EMPTY_QUESTION, first(messages.starts[is_empty & ~is_doubled])
        yield self.ANSWER_WITHOUT_QUESTION, first(messages.starts[is_misplaced & reading.is_answer])
        yield self.ROLE_ORDER, first(messages.starts[is_misplaced & ~reading.is_answer])

    def detail(self, code: Code, place: Place) -> str | None:
        if (reading := Reading.of(place.batch, place.plan)) is None:
            return None
        messages = reading.messages
        index = int(messages.starts.searchsorted(place.position))
        if code is self.EMPTY_QUESTION:
            turn = place.text(place.position, reading.next_starts[index])
            return f"the turn is {turn}, with no text after its header"
        earlier = messages.roles[: index + 1][messages.sources[: index + 1] == messages.sources[index]]
        order = ", ".join(ROLES[role] for role in earlier[-4:].tolist())
        wanted = {TOOL: "a tool call", ASSISTANT: "a question", USER: "an answer"}[messages.roles[index]]
        return f"the roles up to here are {order}; {wanted} should come before the last"


def _trained_stops(reading: Reading) -> Ints:
    """The special tokens with a label at which the scan stopped the text of an answer."""
    ids, messages = reading.ids, reading.messages
    at = messages.stops[reading.is_answer & reading.is_followed & ~reading.is_closed]
    at = at[np.isin(ids[at], list(reading.joints.specials)) & ~np.isin(at, messages.starts)]
    if not reading.grammar.ends_answers:
        # With no terminator to write, a trainer may well end such an answer with the EOS.
        at = at[ids[at] != reading.grammar.special_ids.eos]
    return at[reading.batch.tokens.has_label[at]]


def _trained_strays(reading: Reading) -> Ints:
    """The unknown tokens and the placeholders that have a label in the text of an answer."""
    at = np.concatenate([NO_INTS, *(np.flatnonzero(reading.ids == id) for id in reading.joints.strays)])
    return reading.inside(at[reading.batch.tokens.has_label[at]], reading.is_answer)


def _leftovers_in_text(reading: Reading) -> Ints:
    """What the template would not leave in a message: part of a header, or white space that it strips."""
    structure, joints, turns = reading.structure, reading.joints, reading.batch.turns
    assert turns is not None
    at = reading.inside(turns.passed_over, structure.has_header)
    at = at[np.isin(reading.ids[at], list(joints.header_parts))]
    if not joints.stripped:
        return at
    is_spaced = (
        structure.has_header
        & structure.entries.spaced
        & np.isin(reading.messages.roles, list(joints.stripped))
    )
    return np.append(at, structure.entries.ends[is_spaced & ~reading.is_blank])


def _stray_results(reading: Reading) -> Ints:
    """Where turns have no terminator: the markers of results that are empty, other than after a last call."""
    if reading.grammar.ends_answers:
        return NO_INTS
    messages = reading.messages
    own = np.flatnonzero((messages.roles == TOOL) & (messages.bodies == messages.stops))
    # Such a model stops after a call by writing this marker, and a call ends in a tag.
    follows_call = reading.joints.spellings.is_added(reading.ids[messages.starts[own] - 1])
    is_stray: Bools = reading.is_followed[own] | reading.structure.is_first[own] | ~follows_call
    return messages.starts[own[is_stray]]


def _odd_ends(reading: Reading) -> Ints:
    """Where a last answer trains its terminator twice, or lacks the marker that stands in for one."""
    grammar, tokens = reading.grammar, reading.batch.tokens
    own = reading.is_answer & np.roll(reading.structure.is_first, -1)
    stops, limits = reading.messages.stops[own], reading.structure.limits[own]
    if not grammar.ends_answers:
        lasts = stops[stops == limits] - 1
        lasts = lasts[~reading.joints.spellings.is_added(reading.ids[lasts])]
        return lasts if grammar.interior.ends_last_answer else NO_INTS
    # The second has been taken for padding. More of them, or one that is not attended, are really that.
    at = limits[(stops + 1 == limits) & (limits < len(reading.ids))]
    at = at[(reading.ids[at] == reading.ids[at - 1]) & tokens.has_label[at]]
    if not len(at):
        return NO_INTS
    pad_starts, pad_ends = reading.batch.pad_runs
    is_alone = np.isin(at, pad_starts[pad_ends - pad_starts == 1])
    doubled: Ints = at[is_alone & (tokens.row_of(at) == tokens.row_of(at - 1))]
    return doubled


def _lacks_preamble(reading: Reading) -> Bools:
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


def _mismatches(reading: Reading, is_named: Bools, lacks_preamble: Bools) -> Ints:
    """The first token of each joint that differs, where no other finding tells more."""
    structure, messages = reading.structure, reading.messages
    # A source that starts in the middle of a text has no head to compare. Its first tokens have no role.
    is_begun = (structure.entries.ends > structure.origins) | ~reading.batch.roleless.holds(structure.origins)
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


def _may_be_result(reading: Reading) -> Bools:
    """Which messages come after an answer that ends in a tag, as a call does, and before the next answer."""
    messages = reading.messages
    is_bound = reading.is_answer | reading.structure.is_first
    last_bounds = np.maximum.accumulate(np.where(is_bound, np.arange(len(is_bound)), 0))
    spellings, lasts = reading.joints.spellings, messages.stops - 1
    lasts = lasts - (reading.grammar.traits(reading.ids[lasts]) & SPACE != 0)
    is_call: Bools = reading.is_answer & (spellings.last_character(reading.ids[lasts]) == ord(">"))
    return is_call[last_bounds]


def _out_of_order(reading: Reading) -> Bools:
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
    results = np.flatnonzero((before == ASSISTANT) & (messages.roles[own] == TOOL))
    if len(results):
        # An answer may call a tool in any syntax, but not with no text at all, nor with only a sentence.
        answers = own[results - 1]
        opens_result = np.isin(reading.ids[messages.stops[answers]], [id for id, _ in reading.grammar.opens])
        wrong[results] |= (reading.is_blank[answers] & ~opens_result) | _is_prose(reading, answers)
    # What has no role may be the turn that seems to be missing.
    since = np.where(is_first, reading.structure.origins[own], np.roll(messages.stops[own], 1))[wrong]
    own = own[wrong]
    misplaced = np.zeros(len(messages.roles), bool)
    if len(own):
        misplaced[own] = reading.batch.roleless.count(since, messages.starts[own]) == 0
    return misplaced


def _is_prose(reading: Reading, answers: Ints) -> Bools:
    """Which answers end in a sentence and, after their reasoning, have none of the signs of a call."""
    ids, spellings, stops = reading.ids, reading.joints.spellings, reading.messages.stops[answers]
    lasts = stops - 1 - (reading.grammar.traits(ids[stops - 1]) & SPACE != 0)
    is_prose = np.isin(spellings.last_character(ids[lasts]), list(map(ord, _SENTENCE_ENDS)))
    for at in np.flatnonzero(is_prose).tolist():
        text = spellings.text(ids[reading.structure.contents[answers[at]] : stops[at]].tolist())
        text = text.rpartition("</think>")[2].strip()
        is_prose[at] = bool(_PROSE.fullmatch(text)) and not _COMMAND.match(text.rpartition("\n")[2])
    return is_prose


def _wanted_at(reading: Reading, at: int) -> str:
    """What the template writes from this token on, in the joint that is most like the row's."""
    structure, messages, joints = reading.structure, reading.messages, reading.joints
    in_head = structure.is_first & (structure.entries.which == DIFFERS) & (structure.entries.ends == at)
    if in_head.any():
        index = in_head.argmax()
        heads = joints.heads if messages.roles[index] == SYSTEM else joints.marked_heads
        return _rest_of_nearest(reading, heads, structure.origins[index], at, structure.limits[index])
    in_joint = (structure.exits.which == DIFFERS) & (structure.exits.ends == at)
    if in_joint.any():
        index = in_joint.argmax()
        literals = joints.after[messages.roles[index]]
        return _rest_of_nearest(reading, literals, messages.stops[index], at, structure.limits[index])
    own = min(int(messages.stops.searchsorted(at)), len(messages.stops) - 1)
    if messages.stops[own] == at and structure.closings.which[own] == DIFFERS:
        return f'"{joints.closings[messages.roles[own]].texts[0][:-1]}" first'
    if reading.joints.spellings.is_added(reading.ids[at : at + 1])[0]:
        return "the message's own text"
    return "the message's text without the white space around it"


def _rest_of_nearest(reading: Reading, literals: Literals, start: int, at: int, limit: int) -> str:
    spellings = literals.spellings
    seen = literals.fitting_end(spellings.text(reading.ids[start:at].tolist()))
    found = spellings.text(reading.ids[at : min(at + 12, limit)].tolist())
    rests = [text[len(seen) :] for text in literals.texts if text.startswith(seen)]
    if not rests:
        return "nothing more"
    rest = max(rests, key=lambda rest: difflib.SequenceMatcher(None, rest, found[: len(rest) + 2]).ratio())
    return quoted(rest)


def _terminator_of_answers(reading: Reading) -> str:
    texts = reading.joints.after[ASSISTANT].texts
    terminators = {id: reading.joints.spellings.token(id) for id in sorted(reading.grammar.terminators)}
    own = (
        f'"{text}" (id {id})'
        for id, text in terminators.items()
        if any(joint.startswith(text) for joint in texts)
    )
    return " or ".join(own)
