"""Comparing the joints of scanned conversations with those that the template writes.

Each source's start is held to the template's heads, and the end of each message to the joints that may
follow its role. A joint reaches to the end of the next header, so a header is checked even where it is too
broken for the scan to find. With the row's tokens above the template's text:

    ... Peru ? <|im_end|> \\n <|im_start|> assistant ▁\\n The ...
               <|im_end|> \\n <|im_start|> assistant \\n
               ^ the question stops                 ^ the joint differs
"""

from dataclasses import dataclass

import numpy as np

from json_regress_sft.contract import SYSTEM, USER
from json_regress_sft.runs import Bools, Ints, changes
from json_regress_sft.templates.grammar import Grammar, MergedSystem
from json_regress_sft.templates.literals import CUT, DIFFERS, Matches
from json_regress_sft.templates.scan import Messages


@dataclass(frozen=True)
class Structure:
    """How the messages of some sources compare with the template. Each array has an entry for each."""

    messages: Messages
    """Their `sources` index the sources that were given to `compare_joints`."""
    is_first: Bools
    """No earlier message is in its source."""
    origins: Ints
    """Where its source starts, after a doubled BOS."""
    limits: Ints
    """Where its source ends."""
    entries: Matches
    """What leads to its text: the head for a first message, and otherwise the joint before it."""
    exits: Matches
    closings: Matches
    contents: Ints
    """Where its text starts. This is after its marker if the header is not the template's."""
    has_header: Bools
    """Its header is the template's, so `contents` is exact."""


def compare_joints(ids: Ints, messages: Messages, starts: Ints, ends: Ints, grammar: Grammar) -> Structure:
    """`[starts, ends)` are the sources without their padding. Messages outside them are left out."""
    joints = grammar.joints
    assert joints is not None
    sources = starts.searchsorted(messages.starts, "right") - 1
    inside = (sources >= 0) & (messages.starts < np.append(ends, 0)[sources])
    columns = (messages.starts, messages.bodies, messages.stops, messages.roles, sources)
    firsts, bodies, stops, roles, sources = columns if inside.all() else (part[inside] for part in columns)
    # A second BOS has a finding of its own.
    bos = grammar.special_ids.bos
    is_doubled = (ids[starts] == bos) & (ids.take(starts + 1, mode="clip") == bos) & (starts + 1 < ends)
    origins, limits = (starts + is_doubled)[sources], ends[sources]
    stops = np.minimum(stops, limits)
    messages = Messages(firsts, bodies, stops, roles, sources)
    is_first = changes(sources)

    exits, closings = _no_matches(stops), _no_matches(stops)
    for role, literals in joints.after.items():
        own = np.flatnonzero(messages.roles == role)
        _fill(exits, own, literals.match(ids, stops[own], limits[own]))
    differing = np.flatnonzero(exits.which == DIFFERS)
    for role, literals in joints.endings.items():
        own = differing[messages.roles[differing] == role]
        exits.which[own[literals.match(ids, stops[own], limits[own]).which == CUT]] = CUT
    for role, literals in joints.closings.items():
        own = np.flatnonzero((messages.roles == role) & (stops < limits) & (exits.which != DIFFERS))
        _fill(closings, own, literals.match(ids, stops[own], origins[own] - 1))
    entries = exits.only(np.arange(len(stops)) - 1)
    is_bare = is_first & (messages.roles == SYSTEM) & grammar.bare_system
    for heads, chosen in ((joints.heads, is_bare), (joints.marked_heads, is_first & ~is_bare)):
        own = np.flatnonzero(chosen)
        _fill(entries, own, heads.match(ids, origins[own], limits[own]))

    has_header = (entries.which >= 0) & (entries.ends >= messages.starts)
    contents = np.minimum(
        np.where(has_header, np.maximum(entries.ends, messages.bodies), messages.bodies), stops
    )
    if joints.merged_system:
        own = np.flatnonzero(is_first & (roles == USER) & entries.spaced)
        entries.spaced[own] = ~_has_system(ids, firsts[own], contents[own], stops[own], joints.merged_system)
    return Structure(messages, is_first, origins, limits, entries, exits, closings, contents, has_header)


def _has_system(ids: Ints, starts: Ints, contents: Ints, stops: Ints, merged: MergedSystem) -> Bools:
    """Which questions may start with a system prompt, whose white space the template leaves as it is."""
    found: Bools = merged.empty.match(ids, starts, stops).which >= 0
    if not found.all():
        # The first token of the text may have the header's own line break.
        separators, _ = merged.separator.search(ids, contents + 1, stops)
        found[starts.searchsorted(separators, "right") - 1] = True
    return found


def _no_matches(at: Ints) -> Matches:
    return Matches(np.full(len(at), CUT), at.copy(), np.zeros(len(at), bool))


def _fill(whole: Matches, indices: Ints, part: Matches) -> None:
    whole.which[indices], whole.ends[indices], whole.spaced[indices] = part
