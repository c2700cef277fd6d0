"""The first half of the scan: picking out the few tokens that can mark a turn, which are the *events*.

    token   <s>          <|im_start|> user \\n Hi <|im_end|> \\n <|im_start|> assistant \\n Lima <|im_end|>
    event   START BEGIN  HEADER(user)            CLOSE         HEADER(assistant)              CLOSE

One pass over the ids finds the added tokens. Each later step adds the events that a kind of template needs,
or drops those that turn out to be a message's own text. `scan.py` makes turns of what is left.
"""

from dataclasses import dataclass

import numpy as np

from json_regress_sft.contract import ASSISTANT, TOOL, UNKNOWN
from json_regress_sft.runs import Bools, Ints, expand, flags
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
    all_filler,
    past_spaces,
)
from json_regress_sft.templates.mentions import CONTEXT, Mentions

START, HEADER, CLOSE, BEGIN, _LOST, _FOREIGN = range(6)
"""The kinds of event: a source's start, a role's marker, a terminator, a BOS, a token after which the role
is unknown, and an added token that is `_LOST` inside an answer or a result and no event elsewhere."""
_KINDS = ((TERMINATOR, CLOSE), (BOS, BEGIN), (LEAD, _LOST))
_KIND_OF_TRAITS = np.array(
    [next((kind for flag, kind in _KINDS if traits & flag), _FOREIGN) for traits in range(128)], np.int8
)
"""What an id is, until it turns out to start a header."""


@dataclass
class Events:
    """Each array has an entry for each event, in the order of their positions."""

    at: Ints
    """The position of each event's token."""
    kinds: Ints
    roles: Ints
    """The role of the turn that the event starts, or UNKNOWN."""
    bodies: Ints
    """Where the event's tokens end, which for a header is after its marker."""
    sources: Ints
    is_opening: Bools
    """The event is `Grammar.opening`."""

    def only(self, kept: Bools) -> "Events":
        return self if kept.all() else Events(*(part[kept] for part in vars(self).values()))


def find_events(ids: Ints, starts: Ints, ends: Ints, grammar: Grammar) -> tuple[Events, Ints]:
    """The events of the sources `[starts, ends)`, and the positions for `Turns.passed_over`."""
    events = _with_starts(_find(ids, starts, ends, grammar), starts)
    if grammar.text_markers:
        events = _with_text_markers(events, ids, starts, ends, grammar, grammar.text_markers)
    if grammar.defers_text:
        events = _without_inner_ends(events, ids, ends, grammar)
    mentions = grammar.interior.mentions
    if mentions and any(marker.ids[0] in mentions.tags for marker in grammar.markers):
        events = _without_mentions(events, ids, ends, mentions)
    passed_over = events.at[events.kinds == _FOREIGN]
    return _resolve_by_context(events, ids, grammar), passed_over


def previous_values(values: Ints, first: int) -> Ints:
    """For each value, the one before it."""
    return np.concatenate([np.array([first], values.dtype), values[:-1]])


def next_values(values: Ints, last: int) -> Ints:
    """For each value, the one after it."""
    return np.concatenate([values[1:], np.array([last], values.dtype)])


def _find(ids: Ints, starts: Ints, ends: Ints, grammar: Grammar) -> Events:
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
    events = Events(at, kinds, np.full(len(at), UNKNOWN, np.int8), at + 1, sources, np.zeros(len(at), bool))
    for terminator, role in grammar.opens:
        events.roles[values == terminator] = role
    for lead in {marker.ids[0] for marker in grammar.markers}:
        _match_markers(ids, events, np.flatnonzero(values == lead), ends, lead, grammar)
    return events.only(at >= previous_values(np.maximum.accumulate(events.bodies), 0)) if len(at) else events


def _match_markers(ids: Ints, events: Events, led: Ints, ends: Ints, lead: int, grammar: Grammar) -> None:
    """Make each of the events `led`, which are at this id, the longest header that it starts."""
    at, limits = events.at[led], ends[events.sources[led]]
    seconds, alone = ids.take(at + 1, mode="clip"), at + 1 == limits
    for marker in (marker for marker in grammar.markers if marker.ids[0] == lead):
        hit = np.flatnonzero(alone | (seconds == marker.ids[1])) if marker.ids[1:] else np.arange(len(at))
        if marker.ids[2:]:
            hit = hit[starts_with_ids(ids, at[hit] + 2, limits[hit], marker.ids[2:])]
        found, bodies, stops = led[hit], at[hit] + len(marker.ids), limits[hit]
        whole = bodies + marker.spaced <= stops
        # A source that ends inside this header is not in the turn of a shorter marker that fits.
        cut = found[~whole & (events.bodies[found] + 1 < stops)]
        events.kinds[cut], events.roles[cut] = _LOST, UNKNOWN
        if marker.spaced:
            whole &= grammar.traits(ids.take(bodies, mode="clip")) & SPACE != 0
        found = found[whole]
        events.kinds[found], events.roles[found], events.bodies[found] = HEADER, marker.role, bodies[whole]
        events.is_opening[found] = marker.ids == grammar.opening


def starts_with_ids(ids: Ints, starts: Ints, limits: Ints, wanted: Ids) -> Bools:
    """Where the ids are the wanted ones, as far as each limit lets them be seen."""
    left = np.arange(len(starts))
    for step, id in enumerate(wanted):
        places = starts[left] + step
        left = left[(ids.take(places, mode="clip") == id) | (places >= limits[left])]
    return flags(len(starts), left)


def _with_starts(events: Events, starts: Ints) -> Events:
    """Put an event at the start of each source, so that no turn reaches into the next."""
    sources = np.arange(len(starts))
    places = events.sources.searchsorted(sources) + sources
    others = ~flags(len(events.at) + len(starts), places)
    merged = {}
    added = {"at": starts, "kinds": START, "roles": UNKNOWN, "bodies": starts, "sources": sources}
    for name, column in vars(events).items():
        merged[name] = np.empty(len(others), column.dtype)
        merged[name][others], merged[name][places] = column, added.get(name, False)
    return Events(**merged)


def _with_text_markers(
    events: Events, ids: Ints, starts: Ints, ends: Ints, grammar: Grammar, markers: TextMarkers
) -> Events:
    """Add a header wherever ordinary tokens spell a marker, and the template could have written one."""
    at, found = markers.literals.search(ids, starts, ends)
    # The marker's last token may go on with white space, as `:\n` does.
    has_last_token = found.spaced & ~markers.literals.spellings.is_spaced(ids.take(found.ends, mode="clip"))
    headers = Events(
        at=at,
        kinds=np.full(len(at), HEADER, np.int8),
        roles=np.array(markers.roles, np.int8)[found.which],
        bodies=np.maximum(found.ends + has_last_token, at + 1),
        sources=starts.searchsorted(at, "right") - 1,
        is_opening=np.zeros(len(at), bool),
    )
    # A marker may be, or start with, an added token. The header then stands for that token's event.
    events = events.only((events.kinds == START) | ~np.isin(events.at, at))
    both = [np.append(*parts) for parts in zip(vars(events).values(), vars(headers).values(), strict=True)]
    order = np.argsort(both[0], kind="stable")
    events = Events(*(part[order] for part in both))
    # An added token within a marker's text is part of the marker.
    is_start = events.kinds == START
    events = events.only(is_start | (events.at >= previous_values(np.maximum.accumulate(events.bodies), 0)))
    # In the middle of a message, `User:` is only a word.
    doubtful = np.flatnonzero((events.kinds == HEADER) & ~np.isin(events.roles, list(markers.unterminated)))
    follows_event = all_filler(ids, events.bodies[doubtful - 1], events.at[doubtful], grammar)
    is_outside_turn = (events.kinds[doubtful - 1] == CLOSE) | (events.kinds[doubtful - 1] == START)
    return events.only(~flags(len(events.at), doubtful[~follows_event & ~is_outside_turn]))


def _without_inner_ends(events: Events, ids: Ints, ends: Ints, grammar: Grammar) -> Events:
    """Leave out each terminator after which the answer to a tool's result goes on, with no marker."""
    own = np.flatnonzero(events.kinds != _FOREIGN)
    roles = events.roles[own]
    follows_result = (np.roll(roles, 1) == ASSISTANT) & (np.roll(roles, 2) == TOOL)
    own = own[(events.kinds[own] == CLOSE) & (roles == UNKNOWN) & follows_result]
    limits = ends[events.sources[own]]
    texts = past_spaces(ids, events.at[own] + 1, limits, grammar)
    is_text = grammar.traits(ids.take(texts, mode="clip")) & (FILLER | LEAD | TERMINATOR | BOS) == 0
    return events.only(~flags(len(events.at), own[is_text & (texts < limits)]))


def _without_mentions(events: Events, ids: Ints, ends: Ints, mentions: Mentions) -> Events:
    """Leave out each marker that an answer only names, as GLM's reasoning may name `<tool_response>`."""
    is_tag = (events.kinds != START) & np.isin(ids.take(events.at, mode="clip"), list(mentions.tags))
    last = np.maximum.accumulate(np.where(is_tag, 0, np.arange(len(is_tag))))
    own = np.flatnonzero(is_tag & (events.roles[last] == ASSISTANT))
    stops = np.minimum(events.at[own] + 1 + CONTEXT, ends[events.sources[own]])
    named = mentions.among(ids, events.at[own], events.bodies[last[own]], stops)
    return events.only(~np.isin(events.at, named))


def _resolve_by_context(events: Events, ids: Ints, grammar: Grammar) -> Events:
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
    only_closes = (kinds == CLOSE) & (events.roles == UNKNOWN)
    repeats = only_closes & np.roll(only_closes, 1)
    if grammar.special_ids.bos in grammar.terminators:
        is_bos = ids.take(events.at, mode="clip") == grammar.special_ids.bos
        # Where one id is both, it is the BOS as the first token of a source.
        is_first_token = np.roll(kinds == START, 1) & (events.at == np.roll(events.at, 1))
        kinds[only_closes & is_bos & is_first_token] = BEGIN
    if grammar.opening == (grammar.special_ids.bos,):
        events.is_opening |= kinds == BEGIN
    return events.only(~repeats)
