"""Finding turns in token ids.

One pass picks out the few ids that can mark a turn. The rest works on those *events* alone, with one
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

from json_regress_sft.contract import ASSISTANT, IGNORE, SYSTEM, TOOL, UNKNOWN, USER
from json_regress_sft.runs import Bools, Ints, expand, flags, offsets_of
from json_regress_sft.templates.grammar import (
    BOS,
    FILLER,
    LEAD,
    NOT_IN_ANSWERS,
    NOT_IN_RESULTS,
    SPACE,
    TERMINATOR,
    Grammar,
    Ids,
    TextMarkers,
)
from json_regress_sft.templates.mentions import CONTEXT, Mentions

_START, _HEADER, _CLOSE, _BOS, _LOST, _FOREIGN = range(6)
"""The kinds of event: a source's start, a role's marker, a terminator, a BOS, a token after which the role
is unknown, and an added token that is `_LOST` inside an answer or a result and no event elsewhere."""
_MAX_FILLER = 64
"""More tokens than this between two turns are not white space."""
_KINDS = ((TERMINATOR, _CLOSE), (BOS, _BOS), (LEAD, _LOST))
_KIND_OF_TRAITS = np.array(
    [next((kind for flag, kind in _KINDS if traits & flag), _FOREIGN) for traits in range(128)], np.int8
)
"""What an id is, until it turns out to start a header."""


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


@dataclass
class _Events:
    at: Ints
    """The position of each event's token."""
    kinds: Ints
    roles: Ints
    """The role of the turn that the event starts, or UNKNOWN."""
    bodies: Ints
    """Where the event's tokens end, which for a header is after its marker."""
    sources: Ints
    is_opening: Bools

    def only(self, kept: Bools) -> "_Events":
        return self if kept.all() else _Events(*(part[kept] for part in vars(self).values()))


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
    events = _with_starts(_find(ids, starts, ends, grammar), starts)
    if grammar.text_markers:
        events = _with_text_markers(events, ids, starts, ends, grammar, grammar.text_markers)
    if grammar.defers_text:
        events = _without_inner_ends(events, ids, ends, grammar)
    mentions = grammar.interior.mentions
    if mentions and any(marker.ids[0] in mentions.tags for marker in grammar.markers):
        events = _without_mentions(events, ids, ends, mentions)
    passed_over = events.at[events.kinds == _FOREIGN]
    events = _resolve_by_context(events, ids, grammar)
    stretches = _stretches(events, ids, labels, ends, grammar)
    _assign_unmarked_roles(events, stretches, grammar)
    runs_on, interrupts = _find_interruptions(events, grammar)
    roles, is_close = events.roles, events.kinds == _CLOSE
    # A terminator and the white space after it belong to the turn that it closes.
    trails_turn = is_close & stretches.is_blank & (roles == UNKNOWN)
    is_message = (roles != UNKNOWN) & ~_is_last_prompt(events, stretches, ids, grammar)
    answers = _answers(events, stretches, is_message, interrupts, trails_turn, grammar)
    known = np.flatnonzero(is_message)
    columns = (events.at + is_close, events.bodies, stretches.stops, roles, events.sources)
    messages = Messages(*(column[known] for column in columns))

    # A BOS with no text after it takes the role of the next turn.
    leads_turn = (events.kinds == _BOS) & stretches.is_blank
    if grammar.text_markers:
        # So does the space that SentencePiece puts before a first marker.
        leads_turn |= (events.kinds == _START) & stretches.is_blank & (stretches.next_kinds == _HEADER)
    if leads_turn.any():
        own_index = np.where(leads_turn, len(roles) - 1, np.arange(len(roles)))
        next_turn = np.minimum.accumulate(own_index[::-1])[::-1]
        roles = np.where(leads_turn, np.where(is_close, UNKNOWN, roles)[next_turn], roles)

    firsts = np.flatnonzero(~trails_turn)
    lasts = _next(firsts, len(roles)) - 1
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


def _stretches(events: _Events, ids: Ints, labels: Ints, source_ends: Ints, grammar: Grammar) -> _Stretches:
    at, kinds = events.at, events.kinds
    next_kinds = _next(kinds, _START)
    starts = at + (kinds == _CLOSE)
    if not grammar.ends_answers:
        # Such a model stops by writing the next marker, so trainers give that token to the answer.
        follows_answer = (kinds == _HEADER) & (_previous(events.roles, UNKNOWN) == ASSISTANT)
        starts += follows_answer & (labels.take(at, mode="clip") != IGNORE)
    is_last = next_kinds == _START
    stops = np.where(is_last, source_ends[events.sources], _next(at, 0))
    ends = np.where(is_last, stops, _next(starts, 0))
    headerless = np.flatnonzero((kinds == _CLOSE) | (kinds == _BOS) | (kinds == _START))
    texts = at[headerless] + (kinds[headerless] != _START)
    is_blank = flags(len(at), headerless[_all_filler(ids, texts, stops[headerless], grammar)])
    return _Stretches(starts, stops, ends, is_blank, next_kinds)


def _assign_unmarked_roles(events: _Events, stretches: _Stretches, grammar: Grammar) -> None:
    """Decide the roles of the stretches that start at a terminator or a BOS, and so have no header."""
    # A terminator that opens a turn opens none if a marker, or the end, comes next.
    events.roles[stretches.is_blank & (events.kinds == _CLOSE) & (stretches.next_kinds != _CLOSE)] = UNKNOWN
    if grammar.bare_system:
        events.roles[(events.kinds == _BOS) & ~stretches.is_blank] = SYSTEM
    if grammar.bare_system and grammar.text_markers:
        # Such a template may write no BOS. Text that no question follows could be anything.
        is_asked = _next(events.roles, UNKNOWN) == USER
        events.roles[(events.kinds == _START) & is_asked & ~stretches.is_blank] = SYSTEM


def _find_interruptions(events: _Events, grammar: Grammar) -> tuple[Ints, Bools]:
    """Look at the headers that come while a turn is still open.

    Returns the (open role, new role) of each, and which events are such a header where the template
    would have written a terminator first.
    """
    roles = events.roles
    open_roles = _previous(roles, UNKNOWN)
    inside_turn = np.flatnonzero((events.kinds == _HEADER) & (open_roles != UNKNOWN))
    pairs = np.stack([open_roles[inside_turn], roles[inside_turn]], axis=1)
    is_usual = np.zeros((UNKNOWN + 1, UNKNOWN + 1), bool)
    for pair in grammar.runs_on:
        is_usual[pair] = True
    interrupts = flags(len(roles), inside_turn[~is_usual[pairs[:, 0], pairs[:, 1]]])
    # A marker in the middle of someone else's turn may be text that only quotes it.
    roles[interrupts & (roles == ASSISTANT) & (open_roles != ASSISTANT)] = UNKNOWN
    return pairs, interrupts


def _is_last_prompt(events: _Events, stretches: _Stretches, ids: Ints, grammar: Grammar) -> Bools:
    """The generation prompts that a template writes after the last answer, although none was asked for."""
    if not grammar.always_prompts:
        return np.zeros(len(events.at), bool)
    is_answer = events.roles == ASSISTANT
    own = np.flatnonzero(is_answer & (stretches.next_kinds == _START) & np.roll(is_answer, 2))
    return flags(len(is_answer), own[_all_filler(ids, events.bodies[own], stretches.stops[own], grammar)])


def _answers(
    events: _Events,
    stretches: _Stretches,
    is_message: Bools,
    interrupts: Bools,
    trails_turn: Bools,
    grammar: Grammar,
) -> Answers:
    own = np.flatnonzero(is_message & (events.roles == ASSISTANT))
    following = np.minimum(own + 1, len(events.at) - 1)
    next_kinds = stretches.next_kinds[own]
    closed = next_kinds == _CLOSE
    interrupted = (next_kinds == _HEADER) & interrupts[following]
    # The source ends here, or a new conversation begins.
    cut_off = (
        (next_kinds == _START) | (next_kinds == _BOS) | (interrupted & (events.roles[following] == SYSTEM))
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


def _previous(values: Ints, first: int) -> Ints:
    return np.concatenate([np.array([first], values.dtype), values[:-1]])


def _next(values: Ints, last: int) -> Ints:
    return np.concatenate([values[1:], np.array([last], values.dtype)])


def _find(ids: Ints, starts: Ints, ends: Ints, grammar: Grammar) -> _Events:
    """The events inside the sources. No event lies inside the marker of another."""
    low, high = grammar.ordinary
    # Subtracting, without sign, turns the test for two ranges into one comparison.
    unsigned = ids.view(f"u{ids.itemsize}") if ids.itemsize >= 4 else ids.astype(np.uint32)
    at = np.flatnonzero(unsigned - (low + 1) >= high - low - 1)
    at = at[grammar.traits(ids[at]) >= LEAD]
    firsts, lasts = at.searchsorted(starts), at.searchsorted(ends)
    sources = np.repeat(np.arange(len(starts)), lasts - firsts)
    if len(sources) < len(at):
        at = at[expand(firsts, lasts)]

    values = ids[at]
    kinds = _KIND_OF_TRAITS[grammar.traits(values)]
    events = _Events(at, kinds, np.full(len(at), UNKNOWN, np.int8), at + 1, sources, np.zeros(len(at), bool))
    for terminator, role in grammar.opens:
        events.roles[values == terminator] = role
    for lead in {marker.ids[0] for marker in grammar.markers}:
        _match_markers(ids, events, np.flatnonzero(values == lead), ends, lead, grammar)
    return events.only(at >= _previous(np.maximum.accumulate(events.bodies), 0)) if len(at) else events


def _match_markers(ids: Ints, events: _Events, led: Ints, ends: Ints, lead: int, grammar: Grammar) -> None:
    """Make each of the events `led`, which are at this id, the longest header that it starts."""
    at, limits = events.at[led], ends[events.sources[led]]
    seconds, alone = ids.take(at + 1, mode="clip"), at + 1 == limits
    for marker in (marker for marker in grammar.markers if marker.ids[0] == lead):
        hit = np.flatnonzero(alone | (seconds == marker.ids[1])) if marker.ids[1:] else np.arange(len(at))
        if marker.ids[2:]:
            hit = hit[_agrees(ids, at[hit] + 2, limits[hit], marker.ids[2:])]
        found, bodies, stops = led[hit], at[hit] + len(marker.ids), limits[hit]
        whole = bodies + marker.spaced <= stops
        # A source that ends inside this header is not in the turn of a shorter marker that fits.
        cut = found[~whole & (events.bodies[found] + 1 < stops)]
        events.kinds[cut], events.roles[cut] = _LOST, UNKNOWN
        if marker.spaced:
            whole &= grammar.traits(ids.take(bodies, mode="clip")) & SPACE != 0
        found = found[whole]
        events.kinds[found], events.roles[found], events.bodies[found] = _HEADER, marker.role, bodies[whole]
        events.is_opening[found] = marker.ids == grammar.opening


def _agrees(ids: Ints, starts: Ints, limits: Ints, wanted: Ids) -> Bools:
    """Where the ids are the wanted ones, as far as each limit lets them be seen."""
    left = np.arange(len(starts))
    for step, id in enumerate(wanted):
        places = starts[left] + step
        left = left[(ids.take(places, mode="clip") == id) | (places >= limits[left])]
    return flags(len(starts), left)


def _with_starts(events: _Events, starts: Ints) -> _Events:
    """Put an event at the start of each source, so that no turn reaches into the next."""
    sources = np.arange(len(starts))
    places = events.sources.searchsorted(sources) + sources
    others = ~flags(len(events.at) + len(starts), places)
    merged = []
    for old, new in zip(
        vars(events).values(), (starts, _START, UNKNOWN, starts, sources, False), strict=True
    ):
        merged.append(np.empty(len(others), old.dtype))
        merged[-1][others], merged[-1][places] = old, new
    return _Events(*merged)


def _with_text_markers(
    events: _Events, ids: Ints, starts: Ints, ends: Ints, grammar: Grammar, markers: TextMarkers
) -> _Events:
    """Add a header wherever ordinary tokens spell a marker, and the template could have written one."""
    at, found = markers.literals.search(ids, starts, ends)
    # The marker's last token may go on with white space, as `:\n` does.
    has_last_token = found.spaced & ~markers.literals.spellings.is_spaced(ids.take(found.ends, mode="clip"))
    headers = _Events(
        at=at,
        kinds=np.full(len(at), _HEADER, np.int8),
        roles=np.array(markers.roles, np.int8)[found.which],
        bodies=np.maximum(found.ends + has_last_token, at + 1),
        sources=starts.searchsorted(at, "right") - 1,
        is_opening=np.zeros(len(at), bool),
    )
    # A marker may be, or start with, an added token. The header then stands for that token's event.
    events = events.only((events.kinds == _START) | ~np.isin(events.at, at))
    both = [np.append(*parts) for parts in zip(vars(events).values(), vars(headers).values(), strict=True)]
    order = np.argsort(both[0], kind="stable")
    events = _Events(*(part[order] for part in both))
    # An added token within a marker's text is part of the marker.
    is_start = events.kinds == _START
    events = events.only(is_start | (events.at >= _previous(np.maximum.accumulate(events.bodies), 0)))
    # In the middle of a message, `User:` is only a word.
    doubtful = np.flatnonzero((events.kinds == _HEADER) & ~np.isin(events.roles, list(markers.unterminated)))
    follows_event = _all_filler(ids, events.bodies[doubtful - 1], events.at[doubtful], grammar)
    is_outside_turn = (events.kinds[doubtful - 1] == _CLOSE) | (events.kinds[doubtful - 1] == _START)
    return events.only(~flags(len(events.at), doubtful[~follows_event & ~is_outside_turn]))


def _without_inner_ends(events: _Events, ids: Ints, ends: Ints, grammar: Grammar) -> _Events:
    """Leave out each terminator after which the answer to a tool's result goes on, with no marker."""
    own = np.flatnonzero(events.kinds != _FOREIGN)
    roles = events.roles[own]
    follows_result = (np.roll(roles, 1) == ASSISTANT) & (np.roll(roles, 2) == TOOL)
    own = own[(events.kinds[own] == _CLOSE) & (roles == UNKNOWN) & follows_result]
    limits = ends[events.sources[own]]
    texts = past_spaces(ids, events.at[own] + 1, limits, grammar)
    is_text = grammar.traits(ids.take(texts, mode="clip")) & (FILLER | LEAD | TERMINATOR | BOS) == 0
    return events.only(~flags(len(events.at), own[is_text & (texts < limits)]))


def _without_mentions(events: _Events, ids: Ints, ends: Ints, mentions: Mentions) -> _Events:
    """Leave out each marker that an answer only names, as GLM's reasoning may name `<tool_response>`."""
    is_tag = (events.kinds != _START) & np.isin(ids.take(events.at, mode="clip"), list(mentions.tags))
    last = np.maximum.accumulate(np.where(is_tag, 0, np.arange(len(is_tag))))
    own = np.flatnonzero(is_tag & (events.roles[last] == ASSISTANT))
    stops = np.minimum(events.at[own] + 1 + CONTEXT, ends[events.sources[own]])
    named = mentions.among(ids, events.at[own], events.bodies[last[own]], stops)
    return events.only(~np.isin(events.at, named))


def _resolve_by_context(events: _Events, ids: Ints, grammar: Grammar) -> _Events:
    """Decide the events whose meaning depends on the one before."""
    foreign = events.kinds == _FOREIGN
    if foreign.any():
        last = np.maximum.accumulate(np.where(foreign, 0, np.arange(len(foreign))))
        events.kinds[foreign] = _LOST
        traits = grammar.traits(ids.take(events.at, mode="clip"))
        in_answer = (events.roles[last] == ASSISTANT) & (traits & NOT_IN_ANSWERS != 0)
        in_result = (events.roles[last] == TOOL) & (traits & NOT_IN_RESULTS != 0)
        events = events.only(~foreign | in_answer | in_result)
    kinds = events.kinds
    # Of several terminators in a row that open no turn, only the first counts.
    only_closes = (kinds == _CLOSE) & (events.roles == UNKNOWN)
    repeats = only_closes & np.roll(only_closes, 1)
    if grammar.special_ids.bos in grammar.terminators:
        is_bos = ids.take(events.at, mode="clip") == grammar.special_ids.bos
        kinds[only_closes & is_bos & np.roll(kinds == _START, 1) & (events.at == np.roll(events.at, 1))] = (
            _BOS
        )
    if grammar.opening == (grammar.special_ids.bos,):
        events.is_opening |= kinds == _BOS
    return events.only(~repeats)


def _all_filler(ids: Ints, starts: Ints, ends: Ints, grammar: Grammar) -> Bools:
    short = ends - starts <= _MAX_FILLER
    ends = np.where(short, ends, starts)
    others = offsets_of(grammar.traits(ids[expand(starts, ends)]) & FILLER == 0)
    result: Bools = short & (np.diff(others[offsets_of(ends - starts)]) == 0)
    return result


def _opened(events: _Events, starts: Ints) -> Bools:
    """For each source, whether the template's opening is at its start and nowhere else."""
    found = np.flatnonzero(events.is_opening)
    sources = events.sources[found]
    # Only other events, such as a doubled BOS, may come before the opening.
    rank = found - np.flatnonzero(events.kinds == _START)[sources] - 1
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
        own = np.flatnonzero((lasts <= limits) & _agrees(ids, bodies, limits, preamble[:-1]))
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


def past_spaces(ids: Ints, starts: Ints, limits: Ints, grammar: Grammar, most: int = _MAX_FILLER) -> Ints:
    starts = starts.copy()
    for _ in range(most):
        space = (starts < limits) & (grammar.traits(ids.take(starts, mode="clip")) & SPACE != 0)
        if not space.any():
            break
        starts += space
    return starts
