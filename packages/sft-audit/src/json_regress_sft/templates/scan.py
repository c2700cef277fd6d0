"""Finding turns in token ids.

One pass picks out the few ids that can mark a turn. The rest works on those events alone: each
starts a stretch of tokens, whose role follows from the event and its neighbours.
"""

from dataclasses import dataclass

import numpy as np

from json_regress_sft.contract import ASSISTANT, IGNORE, SYSTEM, TOOL, UNKNOWN
from json_regress_sft.runs import Bools, Ints, expand, flags, offsets_of
from json_regress_sft.templates.marks import (
    BOS,
    FILLER,
    LEAD,
    NOT_IN_ANSWERS,
    NOT_IN_RESULTS,
    SPACE,
    TERMINATOR,
    Grammar,
    Ids,
)

_START, _HEADER, _CLOSE, _OPENING, _LOST, _FOREIGN = range(6)
_MAX_FILLER = 64
"""More tokens than this between two turns are not white space."""
_KINDS = ((TERMINATOR, _CLOSE), (BOS, _OPENING), (LEAD, _LOST))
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
class Turns:
    """Stretches that cover the scanned sources, in order."""

    starts: Ints
    ends: Ints
    roles: Ints
    answers: Answers
    terminators: Ints
    """The positions of the terminators that close a turn."""
    opened: Bools
    """For each source: the template's opening is at its start, and nowhere else."""
    runs_on: Ints
    """Rows of (role, next role) for each turn that the next follows with no terminator."""


@dataclass
class _Events:
    at: Ints
    kinds: Ints
    roles: Ints
    """The role of the turn that the event starts, or UNKNOWN."""
    bodies: Ints
    sources: Ints
    is_opening: Bools

    def only(self, kept: Bools) -> "_Events":
        return self if kept.all() else _Events(*(part[kept] for part in vars(self).values()))


def scan(ids: Ints, labels: Ints, starts: Ints, ends: Ints, grammar: Grammar) -> Turns:
    """Scan the sources `[starts, ends)`, which are sorted and apart. There is at least one."""
    events = _settle(_with_starts(_find(ids, starts, ends, grammar), starts), ids, grammar)
    at, kinds, roles = events.at, events.kinds, events.roles
    closes, headers, following = kinds == _CLOSE, kinds == _HEADER, _next(kinds, _START)
    cuts = at + closes
    if not grammar.ends_answers:
        # Such a model stops by writing the next marker, so trainers give that token to the answer.
        cuts += headers & (_previous(roles, UNKNOWN) == ASSISTANT) & (labels.take(at, mode="clip") != IGNORE)
    stops = np.where(following == _START, ends[events.sources], _next(at, 0))
    stretch_ends = np.where(following == _START, stops, _next(cuts, 0))

    loose = np.flatnonzero(closes | (kinds == _OPENING))
    blank = flags(len(at), loose[_all_filler(ids, at[loose] + 1, stops[loose], grammar)])
    # A terminator that opens a turn opens none if a marker, or the end, comes next.
    roles[blank & closes & (following != _CLOSE)] = UNKNOWN
    if grammar.bare_system:
        roles[(kinds == _OPENING) & ~blank] = SYSTEM

    before = _previous(roles, UNKNOWN)
    met = np.flatnonzero(headers & (before != UNKNOWN))
    pairs = np.stack([before[met], roles[met]], axis=1)
    expected = np.zeros((UNKNOWN + 1, UNKNOWN + 1), bool)
    for pair in grammar.runs_on:
        expected[pair] = True
    abrupt = flags(len(at), met[~expected[before[met], roles[met]]])
    # A marker in the middle of someone else's turn may be text that only quotes it.
    roles[abrupt & (roles == ASSISTANT) & (before != ASSISTANT)] = UNKNOWN

    in_answer = np.flatnonzero(roles == ASSISTANT)
    trailing = closes & blank & (roles == UNKNOWN)
    after = np.minimum(in_answer + 1, len(at) - 1)
    then = following[in_answer]
    interrupted = (then == _HEADER) & abrupt[after]
    restarted = (then == _START) | (then == _OPENING) | (interrupted & (roles[after] == SYSTEM))
    answers = Answers(
        starts=cuts[in_answer],
        bodies=events.bodies[in_answer],
        stops=stops[in_answer],
        ends=stretch_ends[np.where((then == _CLOSE) & trailing[after], after, in_answer)],
        closed=then == _CLOSE,
        unclosed=interrupted & ~restarted & grammar.ends_answers,
        truncated=restarted & grammar.ends_answers,
    )

    leading = (kinds == _OPENING) & blank
    if leading.any():
        owners = np.minimum.accumulate(np.where(leading, len(at) - 1, np.arange(len(at)))[::-1])[::-1]
        roles = np.where(leading, np.where(closes, UNKNOWN, roles)[owners], roles)
    # A turn and what trails it become one stretch.
    firsts = np.flatnonzero(~trailing)
    lasts = _next(firsts, len(at)) - 1
    return Turns(
        cuts[firsts], stretch_ends[lasts], roles[firsts], answers, at[closes], _opened(events, starts), pairs
    )


def _previous(values: Ints, first: int) -> Ints:
    return np.concatenate([np.array([first], values.dtype), values[:-1]])


def _next(values: Ints, last: int) -> Ints:
    return np.concatenate([values[1:], np.array([last], values.dtype)])


def _find(ids: Ints, starts: Ints, ends: Ints, grammar: Grammar) -> _Events:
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


def _settle(events: _Events, ids: Ints, grammar: Grammar) -> _Events:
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
    shut = (kinds == _CLOSE) & (events.roles == UNKNOWN)
    spare = shut & np.roll(shut, 1)
    if grammar.marks.bos in grammar.terminators:
        is_bos = ids.take(events.at, mode="clip") == grammar.marks.bos
        kinds[shut & is_bos & np.roll(kinds == _START, 1) & (events.at == np.roll(events.at, 1))] = _OPENING
    if grammar.opening == (grammar.marks.bos,):
        events.is_opening |= kinds == _OPENING
    return events.only(~spare)


def _all_filler(ids: Ints, starts: Ints, ends: Ints, grammar: Grammar) -> Bools:
    short = ends - starts <= _MAX_FILLER
    ends = np.where(short, ends, starts)
    others = offsets_of(grammar.traits(ids[expand(starts, ends)]) & FILLER == 0)
    result: Bools = short & (np.diff(others[offsets_of(ends - starts)]) == 0)
    return result


def _opened(events: _Events, starts: Ints) -> Bools:
    found = np.flatnonzero(events.is_opening)
    sources = events.sources[found]
    # Only other events, such as a doubled BOS, may come before the opening.
    rank = found - np.flatnonzero(events.kinds == _START)[sources] - 1
    first = events.at[found] - starts[sources] == rank
    return flags(len(starts), sources[first]) & ~flags(len(starts), sources[~first])


def content_starts(ids: Ints, bodies: Ints, limits: Ints, grammar: Grammar) -> Ints:
    """Pass the template's white space and its longest preamble after each header, but not the limit."""
    starts = past_spaces(ids, bodies, limits, grammar, grammar.answer_spaces)
    preambled = np.zeros(len(starts), bool)
    bodies = starts.copy()
    for preamble in grammar.preambles:
        ends = bodies + len(preamble)
        found = (ends <= limits) & _agrees(ids, bodies, limits, preamble)
        starts[found] = np.maximum(starts, ends)[found]
        preambled |= found
    return past_spaces(ids, starts, np.where(preambled, limits, starts), grammar)


def past_spaces(ids: Ints, starts: Ints, limits: Ints, grammar: Grammar, most: int = _MAX_FILLER) -> Ints:
    starts = starts.copy()
    for _ in range(most):
        space = (starts < limits) & (grammar.traits(ids.take(starts, mode="clip")) & SPACE != 0)
        if not space.any():
            break
        starts += space
    return starts
