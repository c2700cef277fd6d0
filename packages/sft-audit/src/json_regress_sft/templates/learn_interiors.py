"""Proposing rules for the inside of messages, and keeping those that no probe breaks.

Qwen3's probes have these answers, among others:

    <think>\\nRrqz\\n</think>\\n\\nAaqz
    <think>\\n\\n</think>\\n\\nAaqz

One line break follows `<think>` in both, so `Followed` is proposed for it, and kept. That a second never
leads on to text is kept too. That a second never leads on to a tag is dropped, since the empty block has one.
"""

import dataclasses
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from json_regress_sft.contract import ASSISTANT, SYSTEM, TOOL, USER
from json_regress_sft.templates.forms import Form
from json_regress_sft.templates.grammar import Grammar, Ids, InteriorRules
from json_regress_sft.templates.interiors import (
    Bounded,
    Ending,
    Followed,
    Interiors,
    LeadsToResult,
    NeverFollowed,
    OpensFirst,
    Rule,
    Trimmed,
)
from json_regress_sft.templates.learn_forms import learn_forms, learn_mentions
from json_regress_sft.templates.learn_passages import (
    learn_definitions,
    learn_passages,
    learn_system_block,
    read_turns,
)
from json_regress_sft.templates.literals import Literals, Spellings, shared_start
from json_regress_sft.templates.probes import Probe, end_to_end
from json_regress_sft.templates.tokenizer import Tokenizer
from json_regress_sft.templates.wording import broken_declaration, scan_interiors

_REASONING = re.compile("think", re.IGNORECASE)


def learn_interiors(
    probes: Sequence[Probe], literals: Sequence[str], grammar: Grammar, tokenizer: Tokenizer
) -> InteriorRules:
    """`literals` are the texts in the template's source."""
    # A generation prompt stops in the middle of an answer.
    prompts = _messages(
        [probes[0], *(probe for probe in probes if probe.kind == "prompt")], grammar, tokenizer
    )
    probes = [probe for probe in probes if probe.kind != "prompt"]
    if grammar.bare_system:
        # An answer that comes first may have no marker, and would be taken for a system prompt.
        probes = [probe for probe in probes if not probe.parts or probe.parts[0].role != ASSISTANT]
    messages = _messages(probes, grammar, tokenizer)
    kinds = [probes[source].kind for source in messages.sources.tolist()]
    forms = learn_forms(messages, kinds, prompts, grammar, tokenizer)

    proposed = list(_on_spaces(messages, forms, tokenizer.spellings))
    proposed += _on_markers(messages, forms, grammar, tokenizer)
    proposed += _on_results(messages, tokenizer.spellings)
    proposed += _on_first_uses(messages, probes[0].ids, tokenizer)
    if "spaced" in kinds and grammar.spaces:
        proposed += [Trimmed(role, tokenizer.spellings) for role in (USER, ASSISTANT)]
    is_plain = np.array(kinds) == "plain"
    turns = read_turns(messages, tokenizer.spellings)
    tag_names = list(map(tokenizer.spellings.token, messages.tags))
    outer_ends = frozenset() if grammar.defers_text else grammar.terminators
    return InteriorRules(
        tags=messages.tags.union(*(form.tags for form in forms.values())) - outer_ends,
        forms=forms,
        mentions=learn_mentions(forms[ASSISTANT], tokenizer) if ASSISTANT in forms else None,
        system_block=learn_system_block(turns),
        passages=learn_passages(turns, tag_names, literals, grammar, tokenizer),
        definitions=learn_definitions(turns),
        declares=SYSTEM in forms and _declares(messages, forms[SYSTEM]),
        rules=tuple(rule for rule in proposed if not len(rule.broken_at(messages))),
        endings=tuple(_endings(messages, grammar, tokenizer)),
        second_terminator=_second_terminator(messages, grammar),
        ends_last_answer=bool(messages.is_followed[is_plain & (messages.roles == ASSISTANT)].all()),
        adds_last_space=bool(
            tokenizer.spellings.ends_spaced(messages.ids[messages.stops[is_plain] - 1]).any()
        ),
    )


def _messages(probes: Sequence[Probe], grammar: Grammar, tokenizer: Tokenizer) -> Interiors:
    ids, offsets = end_to_end(probes)
    markers = grammar.terminators | {marker.ids[0] for marker in grammar.markers}
    tags = tokenizer.added & {*ids.tolist(), *tokenizer.special_ids} | tokenizer.text_ends
    return scan_interiors(ids, offsets[:-1], offsets[1:], tags - markers, grammar)


def _on_spaces(messages: Interiors, forms: Mapping[int, Form], spellings: Spellings) -> Iterator[Rule]:
    """The white space after the tags of reasoning, and after those of a system turn."""
    wanted = [(ASSISTANT, id) for id in sorted(messages.tags) if _REASONING.search(spellings.token(id))]
    wanted += [(SYSTEM, id) for id in (forms[SYSTEM].tags if SYSTEM in forms else ())]
    for role, id in wanted:
        name, places = spellings.token(id), messages.find(role, id)[0].tolist()
        following = [spellings.text(messages.ids[at + 1 : at + 5].tolist()) for at in places]
        space = "".join(itertools.takewhile(str.isspace, shared_start(following)))
        words = f'"{space}" after "{name}"' if space else f'no line break after "{name}"'
        if space:
            yield Followed(role, id, Literals((space,), spellings), words)
        if places and role == ASSISTANT:
            longer = Literals((space + "\n",), spellings)
            yield from (NeverFollowed(id, longer, before_tag, words) for before_tag in (False, True))


def _on_markers(
    messages: Interiors, forms: Mapping[int, Form], grammar: Grammar, tokenizer: Tokenizer
) -> Iterator[Bounded]:
    """How the messages end, for each role of a prompt whose start or end is one of several added tokens."""
    befores = messages.ids[messages.starts - 1]
    markers = {role: tokenizer.added & set(befores[messages.roles == role].tolist()) for role in forms}
    for role in sorted(forms.keys() & {SYSTEM, USER, TOOL}):
        is_unclosed = not messages.is_closed[messages.roles == role].any()
        has_choice = len(markers[role]) > 1 or (role == SYSTEM and grammar.bare_system)
        if not has_choice and not (role == USER and is_unclosed and len(markers.get(ASSISTANT, ())) > 1):
            continue
        for marker in sorted(markers[role]):
            rule = Bounded(role, marker, forms[role].tags, (), "")
            stops, lasts = rule.ends(messages)
            endings = sorted(set(zip(lasts.tolist(), messages.ids[stops].tolist(), strict=True)))
            spell = tokenizer.spellings.text
            ways = " or ".join(f'"{spell([id for id in ending if id >= 0])}"' for ending in endings)
            if endings and all(id in tokenizer.added for _, id in endings):
                wanted = f'{ways} to end what "{spell([marker])}" starts'
                yield dataclasses.replace(rule, endings=tuple(endings), wanted=wanted)


def _on_results(messages: Interiors, spellings: Spellings) -> Iterator[LeadsToResult]:
    """What stands between a turn's last tag and a tool's result, where no terminator does."""
    ways = defaultdict(set)
    for index in np.flatnonzero(messages.meets_result).tolist():
        start, stop = messages.starts[index], messages.stops[index]
        ids = messages.ids[start : stop + 1].tolist()
        for at in [at for at, id in enumerate(ids[:-1]) if id in messages.tags][-1:]:
            if not spellings.text(ids[at + 1 : -1]).strip():
                ways[int(messages.roles[index]), ids[at]].add(spellings.text(ids[at + 1 :]))
    for (role, id), texts in sorted(ways.items()):
        wanted = " or ".join(f'"{text}"' for text in sorted(texts)) + f' after "{spellings.token(id)}"'
        yield LeadsToResult(role, id, Literals(tuple(sorted(texts)), spellings), wanted)


def _on_first_uses(messages: Interiors, plain: Ids, tokenizer: Tokenizer) -> Iterator[OpensFirst]:
    """Both kinds of rule for two control tokens of tool use, if the first only ever leads to the other."""
    ids = messages.ids
    is_own = np.isin(ids, list(tokenizer.reserved - {*plain, *tokenizer.special_ids}))
    at = np.flatnonzero(is_own[:-1] & is_own[1:])
    for first, then in sorted(set(zip(ids[at].tolist(), ids[at + 1].tolist(), strict=True))):
        follows_first = np.roll(ids == first, 1)
        if (ids[follows_first] == then).all() and (ids[~follows_first] == then).any():
            one, other = map(tokenizer.spellings.token, (first, then))
            rule = OpensFirst(
                first, then, tokenizer.special_ids.bos, False, f'"{one}" before the first "{other}"'
            )
            yield rule
            yield dataclasses.replace(rule, is_single=True, wanted=f'"{one}" only once in a conversation')


def _declares(messages: Interiors, form: Form) -> bool:
    if form.quote is None:
        return False
    own = messages.roles == SYSTEM
    bounds = zip(messages.starts[own].tolist(), messages.stops[own].tolist(), strict=True)
    return not any(
        broken_declaration(form, tuple(messages.ids[start:stop].tolist())) for start, stop in bounds
    )


def _second_terminator(messages: Interiors, grammar: Grammar) -> int | None:
    """The added token that follows the terminator of every answer in a plain conversation, if one does."""
    stops = messages.stops[(messages.sources == 0) & (messages.roles == ASSISTANT)]
    following = set(messages.ids.take(stops + 1, mode="clip").tolist())
    return following.pop() if len(following) == 1 and following <= grammar.trailers else None


def _endings(messages: Interiors, grammar: Grammar, tokenizer: Tokenizer) -> Iterator[Ending]:
    """One rule for all last answers, and one for each added token that some start with."""
    own = messages.are_last_answers()
    firsts, ends = (messages.ids.take(at[own], mode="clip") for at in (messages.starts, messages.stops))
    if not grammar.ends_answers or not own.any():
        return
    of_answers = messages.ids.take(messages.stops[messages.roles == ASSISTANT], mode="clip")
    for first in (None, *sorted(tokenizer.added & set(firsts.tolist()))):
        seen = set((ends if first is None else ends[firsts == first]).tolist())
        wanted = " or ".join(f'"{tokenizer.spellings.token(id)}" (id {id})' for id in sorted(seen))
        if others := (grammar.terminators & set(of_answers.tolist())) - seen:
            yield Ending(first, tuple(sorted(others)), wanted)
