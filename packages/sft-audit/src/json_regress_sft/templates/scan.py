"""Finding turns in token ids.

`events.py` picks out the few ids that can mark a turn. This module works on those *events* alone, with one
array for each of their properties. Each event starts a stretch of tokens, whose role follows from the
event and its neighbours. For a ChatML row:

    position   0            1    2  3  4          5  6            7         8  9    10         11
    token      <|im_start|> user \\n Hi <|im_end|> \\n <|im_start|> assistant \\n Lima <|im_end|> \\n
    event      HEADER(user)            CLOSE         HEADER(assistant)              CLOSE

A START event goes before each source, so that no turn reaches from one into the next. Only white space
follows each CLOSE here, so it joins the turn before it: the user has [0, 6) and the assistant [6, 12).
The answer's body starts at 8 and stops at its terminator, 10. Other text after a CLOSE has no role.
"""

from dataclasses import dataclass

import numpy as np

from json_regress_sft.contract import ASSISTANT, IGNORE, SYSTEM, UNKNOWN, USER
from json_regress_sft.runs import Bools, Ints, flags
from json_regress_sft.templates.events import (
    BEGIN,
    CLOSE,
    HEADER,
    START,
    Events,
    find_events,
    next_values,
    previous_values,
    starts_with_ids,
)
from json_regress_sft.templates.grammar import Grammar, all_filler, past_spaces


@dataclass(frozen=True)
class Answers:
    """Assistant turns, in order."""

    starts: Ints
    bodies: Ints
    """Where the header ends."""
    stops: Ints
    """Where the content ends."""
    ends: Ints
    """Where the turn ends, after its terminator and trailing white space."""
    closed: Bools
    """A terminator is at `stops`."""
    unclosed: Bools
    """Another turn follows, without the terminator that the template writes."""
    truncated: Bools
    """The source ends, or another conversation begins, before the terminator."""


@dataclass(frozen=True)
class Messages:
    """The turns of every role, in order, each without its terminator."""

    starts: Ints
    bodies: Ints
    """Where the marker ends."""
    stops: Ints
    """Where the content ends."""
    roles: Ints
    sources: Ints
    """The index of the scanned source that each is in."""


@dataclass(frozen=True)
class Turns:
    """Stretches that cover the scanned sources, in order."""

    starts: Ints
    ends: Ints
    roles: Ints
    messages: Messages
    answers: Answers
    terminators: Ints
    """The positions of the terminators that close a turn."""
    passed_over: Ints
    """The positions of the special tokens that are no marker or terminator, nor part of one."""
    opened: Bools
    """For each source: the template's opening is at its start, and nowhere else."""
    runs_on: Ints
    """Rows of (role, next role) for each turn that the next follows with no terminator."""


@dataclass(frozen=True)
class _Stretches:
    """For each event, the tokens from it to the next."""

    starts: Ints
    """After the event if that is a terminator, which belongs to the stretch before."""
    stops: Ints
    """The position of the next event, or the end of the source."""
    ends: Ints
    """The start of the next stretch, or the end of the source."""
    is_blank: Bools
    """The event is a start, a terminator or a BOS, and only white space or padding follows it."""
    next_kinds: Ints


def scan(ids: Ints, labels: Ints, starts: Ints, ends: Ints, grammar: Grammar) -> Turns:
    """Scan the sources `[starts, ends)`, which are sorted and apart. There is at least one."""
    events, passed_over = find_events(ids, starts, ends, grammar)
    stretches = _stretches(events, ids, labels, ends, grammar)
    _assign_unmarked_roles(events, stretches, grammar)
    runs_on, interrupts = _find_interruptions(events, grammar)
    roles, is_close = events.roles, events.kinds == CLOSE
    # A terminator and the white space after it belong to the turn that it closes.
    trails_turn = is_close & stretches.is_blank & (roles == UNKNOWN)
    is_message = (roles != UNKNOWN) & ~_is_last_prompt(events, stretches, ids, grammar)
    answers = _answers(events, stretches, is_message, interrupts, trails_turn, grammar)
    known = np.flatnonzero(is_message)
    columns = (events.at + is_close, events.bodies, stretches.stops, roles, events.sources)
    messages = Messages(*(column[known] for column in columns))

    # A BOS with no text after it takes the role of the next turn.
    leads_turn = (events.kinds == BEGIN) & stretches.is_blank
    if grammar.text_markers:
        # So does the space that SentencePiece puts before a first marker.
        leads_turn |= (events.kinds == START) & stretches.is_blank & (stretches.next_kinds == HEADER)
    if leads_turn.any():
        own_index = np.where(leads_turn, len(roles) - 1, np.arange(len(roles)))
        next_turn = np.minimum.accumulate(own_index[::-1])[::-1]
        roles = np.where(leads_turn, np.where(is_close, UNKNOWN, roles)[next_turn], roles)

    firsts = np.flatnonzero(~trails_turn)
    lasts = next_values(firsts, len(roles)) - 1
    return Turns(
        starts=stretches.starts[firsts],
        ends=stretches.ends[lasts],
        roles=roles[firsts],
        messages=messages,
        answers=answers,
        terminators=events.at[is_close],
        passed_over=passed_over,
        opened=_opened(events, starts),
        runs_on=runs_on,
    )


def _stretches(events: Events, ids: Ints, labels: Ints, source_ends: Ints, grammar: Grammar) -> _Stretches:
    at, kinds = events.at, events.kinds
    next_kinds = next_values(kinds, START)
    starts = at + (kinds == CLOSE)
    if not grammar.ends_answers:
        # Such a model stops by writing the next marker, so trainers give that token to the answer.
        follows_answer = (kinds == HEADER) & (previous_values(events.roles, UNKNOWN) == ASSISTANT)
        starts += follows_answer & (labels.take(at, mode="clip") != IGNORE)
    is_last = next_kinds == START
    stops = np.where(is_last, source_ends[events.sources], next_values(at, 0))
    ends = np.where(is_last, stops, next_values(starts, 0))
    headerless = np.flatnonzero((kinds == CLOSE) | (kinds == BEGIN) | (kinds == START))
    texts = at[headerless] + (kinds[headerless] != START)
    is_blank = flags(len(at), headerless[all_filler(ids, texts, stops[headerless], grammar)])
    return _Stretches(starts, stops, ends, is_blank, next_kinds)


def _assign_unmarked_roles(events: Events, stretches: _Stretches, grammar: Grammar) -> None:
    """Decide the roles of the stretches that start at a terminator or a BOS, and so have no header."""
    # A terminator that opens a turn opens none if a marker, or the end, comes next.
    events.roles[stretches.is_blank & (events.kinds == CLOSE) & (stretches.next_kinds != CLOSE)] = UNKNOWN
    if grammar.bare_system:
        events.roles[(events.kinds == BEGIN) & ~stretches.is_blank] = SYSTEM
    if grammar.bare_system and grammar.text_markers:
        # Such a template may write no BOS. Text that no question follows could be anything.
        is_asked = next_values(events.roles, UNKNOWN) == USER
        events.roles[(events.kinds == START) & is_asked & ~stretches.is_blank] = SYSTEM


def _find_interruptions(events: Events, grammar: Grammar) -> tuple[Ints, Bools]:
    """Look at the headers that come while a turn is still open.

    Returns the (open role, new role) of each, and which events are such a header where the template
    would have written a terminator first.
    """
    roles = events.roles
    open_roles = previous_values(roles, UNKNOWN)
    inside_turn = np.flatnonzero((events.kinds == HEADER) & (open_roles != UNKNOWN))
    pairs = np.stack([open_roles[inside_turn], roles[inside_turn]], axis=1)
    is_usual = np.zeros((UNKNOWN + 1, UNKNOWN + 1), bool)
    for pair in grammar.runs_on:
        is_usual[pair] = True
    interrupts = flags(len(roles), inside_turn[~is_usual[pairs[:, 0], pairs[:, 1]]])
    # A marker in the middle of someone else's turn may be text that only quotes it.
    roles[interrupts & (roles == ASSISTANT) & (open_roles != ASSISTANT)] = UNKNOWN
    return pairs, interrupts


def _is_last_prompt(events: Events, stretches: _Stretches, ids: Ints, grammar: Grammar) -> Bools:
    """The generation prompts that a template writes after the last answer, although none was asked for."""
    if not grammar.always_prompts:
        return np.zeros(len(events.at), bool)
    is_answer = events.roles == ASSISTANT
    own = np.flatnonzero(is_answer & (stretches.next_kinds == START) & np.roll(is_answer, 2))
    return flags(len(is_answer), own[all_filler(ids, events.bodies[own], stretches.stops[own], grammar)])


def _answers(
    events: Events,
    stretches: _Stretches,
    is_message: Bools,
    interrupts: Bools,
    trails_turn: Bools,
    grammar: Grammar,
) -> Answers:
    own = np.flatnonzero(is_message & (events.roles == ASSISTANT))
    following = np.minimum(own + 1, len(events.at) - 1)
    next_kinds = stretches.next_kinds[own]
    closed = next_kinds == CLOSE
    interrupted = (next_kinds == HEADER) & interrupts[following]
    # The source ends here, or a new conversation begins.
    cut_off = (
        (next_kinds == START) | (next_kinds == BEGIN) | (interrupted & (events.roles[following] == SYSTEM))
    )
    return Answers(
        starts=stretches.starts[own],
        bodies=events.bodies[own],
        stops=stretches.stops[own],
        ends=stretches.ends[np.where(closed & trails_turn[following], following, own)],
        closed=closed,
        unclosed=interrupted & ~cut_off & grammar.ends_answers,
        truncated=cut_off & grammar.ends_answers,
    )


def _opened(events: Events, starts: Ints) -> Bools:
    """For each source, whether the template's opening is at its start and nowhere else."""
    found = np.flatnonzero(events.is_opening)
    sources = events.sources[found]
    # Only other events, such as a doubled BOS, may come before the opening.
    rank = found - np.flatnonzero(events.kinds == START)[sources] - 1
    first = events.at[found] - starts[sources] == rank
    return flags(len(starts), sources[first]) & ~flags(len(starts), sources[~first])


def content_starts(ids: Ints, bodies: Ints, limits: Ints, grammar: Grammar) -> Ints:
    """Pass the template's white space and its longest preamble after each header, but not the limit.

    A token that ends the preamble and goes on with the message, as `>\\n` may after `<think`, is content.
    """
    assert grammar.joints is not None
    spellings = grammar.joints.spellings
    bodies = past_spaces(ids, bodies, limits, grammar, grammar.answer_spaces)
    starts = bodies.copy()
    for preamble in grammar.preambles:
        lasts = bodies + len(preamble) - 1
        own = np.flatnonzero((lasts <= limits) & starts_with_ids(ids, bodies, limits, preamble[:-1]))
        lasts = lasts[own]
        last_ids = ids.take(lasts, mode="clip")
        is_last = last_ids == preamble[-1]
        ends = np.where(is_last & (lasts < limits[own]), lasts + 1, 0)
        # Line breaks merge with each other too. But to mask only the tag before them is a slip by one.
        if preamble[-1] not in grammar.spaces and not spellings.is_added(np.array(preamble[-1])):
            is_shared = ~is_last & spellings.starts_with(last_ids, spellings.token(preamble[-1]))
            ends = np.where(is_shared, lasts, ends)
        starts[own] = np.maximum(starts[own], ends)
    own = np.flatnonzero(starts > bodies)
    starts[own] = past_separators(ids, starts[own], limits[own], grammar)
    return starts


def past_separators(ids: Ints, starts: Ints, limits: Ints, grammar: Grammar) -> Ints:
    """Pass the white space that sets a text apart from the tag before it: line breaks, or else one space.

    What follows the last line break is the text's own indentation, and so is a token that holds both.
    """
    assert grammar.joints is not None
    spellings = grammar.joints.spellings
    texts, firsts = past_spaces(ids, starts, limits, grammar), ids.take(starts, mode="clip")
    ends = texts.copy()
    while (indented := (ends > starts) & (spellings.last_character(ids[ends - 1]) != ord("\n"))).any():
        ends -= indented
    is_one_space = (spellings.character(firsts) == ord(" ")) & (spellings.character(firsts, 1) < 0)
    is_one_space &= (texts > starts) & ~spellings.ends_spaced(ids[starts - 1])
    return np.where(is_one_space & (ends == starts), starts + 1, ends)
