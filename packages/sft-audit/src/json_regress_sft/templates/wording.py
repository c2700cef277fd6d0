"""Reading conversations as text, to hold the template's own words to `forms` and `passages`."""

import bisect
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from json_regress_sft.contract import ASSISTANT, IGNORE, TOOL
from json_regress_sft.runs import Ints, flags
from json_regress_sft.templates.forms import TAG, Form
from json_regress_sft.templates.grammar import Grammar
from json_regress_sft.templates.interiors import Interiors
from json_regress_sft.templates.passages import near_misses
from json_regress_sft.templates.scan import scan


class Change(NamedTuple):
    at: int
    """The position of the first token that differs."""
    wanted: str
    """What the template writes from there on."""


def scan_interiors(ids: Ints, starts: Ints, ends: Ints, tags: frozenset[int], grammar: Grammar) -> Interiors:
    """The messages of the conversations `[starts, ends)`."""
    found = scan(ids, np.full(len(ids), IGNORE), starts, ends, grammar).messages
    goes_on = found.stops < ends[found.sources]
    is_closed = goes_on & np.isin(ids.take(found.stops, mode="clip"), list(grammar.terminators))
    is_whole = goes_on | (not grammar.ends_answers)
    return Interiors(ids, found.bodies, found.stops, found.roles, found.sources, is_whole, tags, is_closed)


def changed_wording(ids: Ints, starts: Ints, ends: Ints, grammar: Grammar) -> Iterator[tuple[int, Change]]:
    """The first change in each of the conversations `[starts, ends)` that has one, with its index."""
    interior = grammar.interior
    messages = scan_interiors(ids, starts, ends, interior.tags, grammar)
    # What is found without reading the text has its own finding.
    found = [at for form in interior.forms.values() for at in form.misplaced_tags(messages)]
    found += [at for rule in (*interior.rules, *interior.endings) for at in rule.broken_at(messages).tolist()]
    done = set((starts.searchsorted(found, "right") - 1).tolist())
    roles = [role for role, passages in interior.passages.by_role.items() if passages]
    roles += [role for role, form in interior.forms.items() if form.has_calls]
    is_tagged = flags(len(messages.roles), messages.find(ASSISTANT, *interior.tags)[1])
    is_ended = np.any([form.ended(messages) for form in interior.forms.values()], axis=0)
    sound = set()
    for index in np.flatnonzero(is_ended & (is_tagged | np.isin(messages.roles, roles))).tolist():
        start, role, source = (
            int(messages.starts[index]),
            int(messages.roles[index]),
            int(messages.sources[index]),
        )
        turn = role, tuple(ids[start : messages.stops[index]].tolist()), messages.terminator(index)
        if source in done or turn in sound:
            continue
        if change := _change(*turn, grammar):
            done.add(source)
            yield source, Change(min(start + change.at, int(ends[source]) - 1), change.wanted)
        else:
            sound.add(turn)


def _change(role: int, ids: tuple[int, ...], terminator: int | None, grammar: Grammar) -> Change | None:
    form = grammar.interior.forms[role]
    if role in (ASSISTANT, TOOL) and (change := _out_of_form(form, ids, terminator, grammar)):
        return change
    by_role, known = grammar.interior.passages
    if not by_role.get(role):
        return None
    pieces = list(map(form.spellings.token, ids))
    found = min(
        (change for _, change in near_misses("".join(pieces), role, by_role[role], known)), default=None
    )
    return found and Change(_token_at(found[0], pieces), found[1])


def _out_of_form(form: Form, ids: tuple[int, ...], terminator: int | None, grammar: Grammar) -> Change | None:
    pieces = form.pieces(ids)
    whole, text = "".join(pieces), form.text(pieces, terminator)
    if not TAG.search(whole):
        if tag := form.missing_tag(text):
            return Change(0, form.shown(tag))
        # Such an answer may be any text. And a marker in plain text may share a token with the turn's own.
        if form.role == ASSISTANT or grammar.text_markers:
            return None
    if (found := form.first_difference(text)) is None:
        return None
    return Change(_token_at(found[0] + len(whole) - len(whole.lstrip()), pieces), form.shown(found[1]))


def _token_at(place: int, pieces: list[str]) -> int:
    return bisect.bisect_right(list(itertools.accumulate(map(len, pieces))), place)
