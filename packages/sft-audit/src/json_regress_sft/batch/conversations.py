"""The scanned turns of each source, seen as conversations: which answers are trained, and where one ends.

    source 0   system  user  «answer»  system  user  «answer»     a second conversation starts at `system`
    source 1   system  user  answer  user  «answer»  user         two answers, and it ends in a question
    source 2   Once upon a time                                   no turn, so it is not a chat

Each array here has one entry for each source, turn or answer, never one for each token.
"""

from dataclasses import dataclass

import numpy as np

from json_regress_sft.batch.tokens import Tokens
from json_regress_sft.contract import ASSISTANT, SYSTEM, UNKNOWN
from json_regress_sft.runs import Bools, Ints, changes, changes_next, flags
from json_regress_sft.templates.grammar import Grammar
from json_regress_sft.templates.scan import Turns, content_starts


@dataclass(frozen=True)
class Conversations:
    is_chat: Bools
    """For each source: it has a turn of the template."""
    first_roles: Ints
    """For each source, the role of its first token."""
    last_roles: Ints
    last_starts: Ints
    """For each source, where its last turn starts."""
    restarts: Ints
    """The positions at which a source goes on with another conversation."""
    is_sure: Bools
    """For each restart: it cannot be a system message in the middle of one conversation."""
    answer_sources: Ints
    """For each of `Turns.answers`, the index of its source."""
    contents: Ints
    """For each answer, where its content starts, after what the template itself writes."""
    is_trained: Bools
    """For each answer: one of its tokens has a label."""
    is_begun: Bools
    """For each answer: it is more than a header at which the source was cut."""


def read_conversations(
    tokens: Tokens, starts: Ints, ends: Ints, turns: Turns, grammar: Grammar
) -> Conversations:
    """`starts` and `ends` are those of the sources, of which there is at least one."""
    sources = starts.searchsorted(turns.starts, "right") - 1
    filled = (turns.starts < turns.ends) & (sources >= 0) & (turns.starts < ends[sources])
    sources, roles, at = sources[filled], turns.roles[filled], turns.starts[filled]
    is_first, is_last = changes(sources), changes_next(sources)

    def by_source(values: Ints, chosen: Bools, default: int) -> Ints:
        result = np.full(len(starts), default)
        result[sources[chosen]] = values[chosen]
        return result

    first_roles = by_source(roles, is_first, UNKNOWN)
    follows_answer = ~is_first & (np.roll(roles, 1) == ASSISTANT)
    restarts = follows_answer & (roles == SYSTEM)
    if grammar.joints is not None and (ASSISTANT, SYSTEM) in grammar.joints.successions:
        # Mistral itself puts the list of tools before the last question.
        restarts[:] = False
    # A second system prompt of the first one's length is taken for the same prompt again.
    lengths = turns.ends[filled] - at
    is_sure = (
        restarts & (first_roles[sources] == SYSTEM) & (lengths == by_source(lengths, is_first, 0)[sources])
    )
    bos, eos, _ = grammar.special_ids
    before = tokens.ids.take(at - 1, mode="clip")
    if grammar.opening == (bos,):
        is_last_eos = (bos == eos) & (at + 1 == ends[sources])
        is_bos = (tokens.ids[at] == bos) & (before != bos) & ~is_last_eos
        is_sure |= ~is_first & (np.roll(roles, 1) != UNKNOWN) & is_bos
    if eos is not None and eos not in grammar.terminators:
        is_sure |= follows_answer & (before == eos) & (roles != UNKNOWN)
    restarts |= is_sure

    # Where system text has no marker, any text after a BOS looks like it.
    is_marked = (roles != UNKNOWN) & ~((roles == SYSTEM) & grammar.bare_system)
    answers = turns.answers
    contents = content_starts(tokens.ids, answers.bodies, answers.stops, grammar)
    return Conversations(
        is_chat=flags(len(starts), sources[is_marked]),
        first_roles=first_roles,
        last_roles=by_source(roles, is_last, UNKNOWN),
        last_starts=by_source(at, is_last, 0),
        restarts=at[restarts],
        is_sure=is_sure[restarts],
        answer_sources=np.maximum(starts.searchsorted(answers.starts, "right") - 1, 0),
        contents=contents,
        is_trained=tokens.supervised.first_from(answers.starts) < answers.ends,
        is_begun=answers.closed | (contents < answers.stops),
    )
