"""Proposing rules for the inside of messages, and keeping those that no probe breaks."""

import itertools
import re
from collections.abc import Iterator, Sequence

import numpy as np

from json_regress_sft.contract import ASSISTANT, IGNORE, SYSTEM, TOOL, USER
from json_regress_sft.runs import changes, offsets_of
from json_regress_sft.templates.grammar import Grammar, InteriorRules
from json_regress_sft.templates.interiors import (
    Absent,
    Closed,
    Ending,
    Followed,
    Interiors,
    Once,
    Opened,
    Rule,
    Trimmed,
)
from json_regress_sft.templates.literals import Literals
from json_regress_sft.templates.probes import Probe, common_prefix
from json_regress_sft.templates.scan import scan
from json_regress_sft.templates.tokenizer import Tokenizer

_CLOSING_OF = (
    (r"^([<\[])(?=\w)", r"\1/"),
    (r"^<\|(\w+)>$", r"<\1|>"),
    ("begin|start", "end"),
    ("BEGIN|START", "END"),
)
"""How the name of an opening tag turns into that of its closing one."""
_REASONING = re.compile("think", re.IGNORECASE)
_MENTIONED = re.compile("think|tool_call>|tool_response>", re.IGNORECASE)
"""The tags that a prompt may name, to tell the model how to answer."""


def learn_interiors(probes: Sequence[Probe], grammar: Grammar, tokenizer: Tokenizer) -> InteriorRules:
    # A generation prompt stops in the middle of an answer.
    probes = [probe for probe in probes if probe.kind != "prompt"]
    ids = np.concatenate([probe.ids for probe in probes])
    offsets = offsets_of(np.array([len(probe.ids) for probe in probes]))
    found = scan(ids, np.full(len(ids), IGNORE), offsets[:-1], offsets[1:], grammar).messages
    goes_on = found.stops < offsets[1:][found.sources]
    markers = grammar.terminators | {marker.ids[0] for marker in grammar.markers}
    tags = tokenizer.added & {*ids.tolist(), *tokenizer.special_ids} | tokenizer.text_ends
    is_whole = goes_on | (not grammar.ends_answers)
    messages = Interiors(ids, found.bodies, found.stops, found.roles, found.sources, is_whole, tags - markers)

    pairs = list(_pairs(messages, tokenizer))
    proposed = [
        *_on_control_tokens(messages, grammar, tokenizer, {id for pair in pairs for id in pair}),
        *(rule for pair in pairs for rule in _on_pair(*pair, messages, tokenizer)),
    ]
    if any(probe.kind == "spaced" for probe in probes) and grammar.spaces:
        proposed += [Trimmed(role, tokenizer.spellings) for role in (USER, ASSISTANT)]
    is_plain = np.array([probe.kind == "plain" for probe in probes])[found.sources]
    return InteriorRules(
        tags=messages.tags,
        rules=tuple(rule for rule in proposed if not len(rule.broken_at(messages))),
        endings=tuple(_endings(messages, grammar, tokenizer)),
        ends_last_answer=bool(goes_on[is_plain & (found.roles == ASSISTANT)].all()),
        adds_last_space=bool(tokenizer.spellings.ends_spaced(ids[found.stops[is_plain] - 1]).any()),
    )


def _pairs(messages: Interiors, tokenizer: Tokenizer) -> Iterator[tuple[int, int]]:
    """The opening and closing tags among those that the template writes."""
    by_name = {tokenizer.spellings.token(id).strip(): id for id in sorted(messages.tags)}
    for name, opening in by_name.items():
        for pattern, replacement in _CLOSING_OF:
            closing = by_name.get(re.sub(pattern, replacement, name), opening)
            if closing != opening:
                yield opening, closing


def _on_control_tokens(
    messages: Interiors, grammar: Grammar, tokenizer: Tokenizer, paired: set[int]
) -> Iterator[Rule]:
    names = {
        id: tokenizer.spellings.token(id)
        for id in sorted(messages.tags)
        if id in tokenizer.control or id in tokenizer.text_ends
    }
    names = {id: name for id, name in names.items() if not _MENTIONED.search(name)}
    for role in (SYSTEM, USER, TOOL, ASSISTANT):
        written = [id for id in names if len(messages.find(role, id)[0])]
        # The scan itself stops at most of the control tokens that have no place in an answer.
        stops = grammar.not_in_answers if role == ASSISTANT else ()
        if absent := tuple(id for id in names if id not in written and id not in stops):
            yield Absent(role, absent)
        if role != TOOL:
            yield from (
                Once(role, id, f'"{names[id]}" once in each turn') for id in written if id not in paired
            )


def _on_pair(opening: int, closing: int, messages: Interiors, tokenizer: Tokenizer) -> Iterator[Rule]:
    spellings = tokenizer.spellings
    opening_name, closing_name = spellings.token(opening), spellings.token(closing)
    yield Closed(opening, closing, f'it only with a "{closing_name}" to close it')
    for is_first in (True, False):
        yield Opened(opening, closing, is_first, f'it only to close a "{opening_name}"')
    # Many datasets write a tool call into an answer's text, in a layout of their own.
    if not _REASONING.search(opening_name):
        return
    for id, name in ((opening, opening_name), (closing, closing_name)):
        places = messages.find(ASSISTANT, id)[0].tolist()
        following = [spellings.text(messages.ids[at + 1 : at + 5].tolist()) for at in places]
        shared = common_prefix([tuple(map(ord, text)) for text in following])
        space = "".join(itertools.takewhile(str.isspace, map(chr, shared)))
        wanted = f'"{space}" after "{name}"' if space else f'no line break after "{name}"'
        if space:
            yield Followed(id, Literals((space,), spellings), True, wanted)
        if places:
            yield Followed(id, Literals((space + "\n",), spellings), False, wanted)


def _endings(messages: Interiors, grammar: Grammar, tokenizer: Tokenizer) -> Iterator[Ending]:
    """One rule for all last answers, and one for each added token that some start with."""
    own = changes(messages.sources[::-1])[::-1] & (messages.roles == ASSISTANT) & messages.is_whole
    firsts, ends = (messages.ids.take(at[own], mode="clip") for at in (messages.starts, messages.stops))
    if not grammar.ends_answers or not own.any():
        return
    of_answers = messages.ids.take(messages.stops[messages.roles == ASSISTANT], mode="clip")
    for first in (None, *sorted(tokenizer.added & set(firsts.tolist()))):
        seen = set((ends if first is None else ends[firsts == first]).tolist())
        wanted = " or ".join(f'"{tokenizer.spellings.token(id)}" (id {id})' for id in sorted(seen))
        if others := (grammar.terminators & set(of_answers.tolist())) - seen:
            yield Ending(first, tuple(sorted(others)), wanted)
