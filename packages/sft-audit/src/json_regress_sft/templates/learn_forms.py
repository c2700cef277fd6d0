"""Reading the forms of turns, and the template's own passages, off the probes."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from json_regress_sft.contract import ASSISTANT, SYSTEM, TOOL, USER
from json_regress_sft.templates.forms import ADDRESSEE, END, JSON, START, TAG, Form, Step
from json_regress_sft.templates.grammar import Grammar
from json_regress_sft.templates.interiors import Interiors
from json_regress_sft.templates.literals import Spellings
from json_regress_sft.templates.passages import (
    SHORTEST,
    Passages,
    has_in_order,
    lost_text,
    near_misses,
    shared_characters,
)
from json_regress_sft.templates.probes import SENTINEL
from json_regress_sft.templates.tokenizer import Tokenizer
from json_regress_sft.templates.written_json import AWKWARD_DESCRIPTION, Definitions, definitions_in

_SLOTS = {
    JSON: r"""\{\s*"(Keyaqz|Taqz|x)"[^{}]*\}|"\{\\"(Keyaqz|x)\\"[^{}]*\}\"""",
    "result": r"Taqz\W+70707|Taqz|Ybqz",
    "reasoning": "Rrqz",
    "name": r"Fnqz|\bfind\b",
    "id": "call0000.",
    "key": "Key.qz",
    "string": "Kaqz|Lbqz",
    "value": "70707",
    "text": SENTINEL.pattern,
}
"""What the probes put in each kind of slot."""
_SLOT = re.compile("|".join(f"(?P<{slot}>{pattern})" for slot, pattern in _SLOTS.items()))
_UNTAGGED_REASONING = re.compile(r"(<think>|\[THINK\])\s*Rrqz\s*(</think>|\[/THINK\])")
"""Tags that are no tokens of their own are text, and so is what they enclose."""
_MENTIONED = {
    SYSTEM: re.compile(r"</?(think|tool_call|tool_response)>|\[/?THINK\]"),
    USER: re.compile(r"</?(think|tool_call)>"),
    TOOL: re.compile(r"</?(think|tool_call|tool_response)>"),
}
"""The tags that a text may name, as a prompt does to tell the model how to answer."""
_CALL = ("<tool_call>", "</tool_call>", "name")
_BLOCKS = (
    ("<think>", "</think>", "reasoning"),
    ("[THINK]", "[/THINK]", "reasoning"),
    _CALL,
    ("<tool_response>", "</tool_response>", "result"),
)
"""The tags that datasets write into an answer's text, and the slot that a template puts between them."""
_ORDER_PROBES = ("other", "call", "result")
"""The probes of these kinds show the order of turns. Some have a call in an answer's text, in any layout."""
_CONTEXT = 40
"""So many characters on each side tell the place of the tools' definitions."""

_Link = tuple[str, Step]
"""A step, with the slot before it."""


def learn_forms(
    messages: Interiors, kinds: Sequence[str], prompts: Interiors, grammar: Grammar, tokenizer: Tokenizer
) -> dict[int, Form]:
    """By role. `kinds` has that of each message's probe, and some of `prompts` are generation prompts."""
    forms = {}
    for role in (SYSTEM, USER, ASSISTANT, TOOL):
        own = np.flatnonzero((messages.roles == role) & messages.is_whole).tolist()
        if role in (ASSISTANT, TOOL):
            own = [index for index in own if kinds[index] not in _ORDER_PROBES]
        tags = _tags(role, messages, tokenizer) | grammar.terminators
        quote = next((id for id in sorted(tags) if '"' in tokenizer.spellings.token(id)), None)
        form = Form(role, tokenizer.spellings, tuple(sorted(tags)), quote, {})
        if role == TOOL:
            form = dataclasses.replace(form, lead=_lead(form, messages, own))
        if role == ASSISTANT:
            form = _with_mentions(form, tokenizer)
        links = {
            link
            for text in {_text(form, messages, at, tokenizer) for at in own}
            for link in _links(text, form)
        }
        if role in (USER, ASSISTANT):
            links |= set(_block_links(form, links, tokenizer))
        if role == ASSISTANT:
            links |= set(_prompt_links(form, links, prompts))
            links |= set(_prose_links(form, links, tokenizer))
        steps = defaultdict(list)
        for slot, step in sorted(links):
            steps[slot].append(step)
        if steps:
            forms[role] = dataclasses.replace(form, steps={slot: tuple(each) for slot, each in steps.items()})
    return forms


def _tags(role: int, messages: Interiors, tokenizer: Tokenizer) -> frozenset[int]:
    """The added tokens that only the template may write in the turns of a role."""
    if role == ASSISTANT:
        blocks = [set(map(tokenizer.id_of, block[:2])) for block in _BLOCKS]
        return messages.tags.union(*(block for block in blocks if block <= tokenizer.added))  # type: ignore[arg-type]
    in_results = frozenset(messages.ids[messages.find(TOOL, *messages.tags)[0]].tolist())
    tags = messages.tags & (tokenizer.control | tokenizer.text_ends)
    if role == USER:
        # A result that has lost its opening tag is taken for a question.
        tags |= messages.tags & {tokenizer.id_of("<tool_response>"), tokenizer.id_of("</tool_response>")}
    tags -= {id for id in tags if _MENTIONED[role].fullmatch(tokenizer.spellings.token(id))}
    return tags | in_results if role == TOOL else tags


def _with_mentions(form: Form, tokenizer: Tokenizer) -> Form:
    """Reasoning may name any tag but its own, unless that is a control token."""
    reasoning = {
        id: name == opening
        for opening, closing, slot in _BLOCKS
        for name in (opening, closing)
        if slot == "reasoning" and (id := tokenizer.id_of(name)) is not None and id in form.tags
    }
    mentions = set(form.tags) - tokenizer.control - tokenizer.text_ends - reasoning.keys()
    return dataclasses.replace(form, reasoning=reasoning, mentions=tuple(sorted(mentions)))


def _lead(form: Form, messages: Interiors, indices: Sequence[int]) -> str:
    """The white space that all these turns start with, empty ones aside."""
    starts = [messages.starts[at] for at in indices if messages.starts[at] < messages.stops[at]]
    texts = ["".join(form.pieces(messages.ids[start : start + 3].tolist())) for start in starts] or [""]
    shared = texts[0][: shared_characters(min(texts), max(texts))]
    return shared.removesuffix(shared.lstrip())


def _text(form: Form, messages: Interiors, index: int, tokenizer: Tokenizer) -> str:
    ids = messages.ids[messages.starts[index] : messages.stops[index]].tolist()
    # What the tokenizer has no token for is taken to vary, as a sentinel does.
    pieces = [
        "Uaqz" if id == tokenizer.unknown else each for id, each in zip(ids, form.pieces(ids), strict=True)
    ]
    return form.text(pieces, messages.terminator(index))


def _links(text: str, form: Form) -> Iterator[_Link]:
    text = _UNTAGGED_REASONING.sub("Aaqz", text)
    closings = [form.character(id) for id, opens in form.reasoning.items() if not opens]
    slot, done = START, 0
    for found in _SLOT.finditer(text):
        passage, next_slot = text[done : found.start()], str(found.lastgroup)
        if (slot, next_slot) == (START, "name") and not TAG.search(passage):
            next_slot = ADDRESSEE
        if next_slot == "reasoning" and any(tag in text[: found.start()] for tag in closings):
            # The template's own block is over, so this one is in the answer's text, in any layout.
            next_slot = "<think>"
        if passage or slot != next_slot:
            yield slot, Step(passage, next_slot)
        slot, done = next_slot, found.end()
    yield slot, Step(text[done:], END)


def _block_links(form: Form, links: set[_Link], tokenizer: Tokenizer) -> Iterator[_Link]:
    """The blocks that the template leaves to the data. Only their tags are held, to their pairs."""
    for opening_name, closing_name, slot in _BLOCKS:
        ids = [id for id in map(tokenizer.id_of, (opening_name, closing_name)) if id in form.tags]
        if len(ids) < 2:
            continue
        opening, closing = (form.character(id) for id in ids if id is not None)
        is_written = any(step.slot in (slot, JSON) and opening in step.passage for _, step in links)
        if not is_written or form.role == USER:
            yield from ((before, Step(opening, opening_name)) for before in (START, "text"))
            yield opening_name, Step(closing, "text")


def _prose_links(form: Form, links: set[_Link], tokenizer: Tokenizer) -> Iterator[_Link]:
    """An answer's own text may hold a call, so any text may stand before its first tag and after its last."""
    ids = [id for id in map(tokenizer.id_of, _CALL[:2]) if id is not None and id in form.tags]
    if len(ids) < 2:
        return
    opening, closing = map(form.character, ids)
    for slot, (passage, next_slot) in links:
        if opening in passage:
            yield "text", Step(passage[passage.index(opening) :], next_slot)
        head, tag, tail = passage.partition(closing)
        if tag and next_slot != "text":
            yield slot, Step(head + tag, "prose")
            yield "prose", Step(tail.lstrip(), next_slot)


def _prompt_links(form: Form, links: set[_Link], prompts: Interiors) -> Iterator[_Link]:
    """An answer may follow the tags of a generation prompt, although earlier answers have none."""
    openings = {step.passage.strip() for _, step in links if step.slot in ("reasoning", "<think>", "[THINK]")}
    # Where an answer starts with these tags anyway, the template's white space has to follow them.
    openings |= {step.passage.strip() for slot, step in links if (slot, step.slot) == (START, "text")}
    for index in np.flatnonzero((prompts.roles == ASSISTANT) & ~prompts.is_closed).tolist():
        text = "".join(
            form.pieces(prompts.ids[prompts.starts[index] : prompts.stops[index]].tolist())
        ).strip()
        if TAG.match(text[-1:]) and text not in openings and not _SLOT.search(text):
            yield START, Step(text, "text")


class Turn(NamedTuple):
    role: int
    probe: int
    text: str
    terminator: str


def read_turns(messages: Interiors, spellings: Spellings) -> list[Turn]:
    columns = (messages.roles, messages.sources, messages.starts, messages.stops, messages.is_closed)
    ids = messages.ids.tolist()
    return [
        Turn(role, probe, spellings.text(ids[start:stop]), spellings.token(ids[stop]) if is_closed else "")
        for role, probe, start, stop, is_closed in zip(*(each.tolist() for each in columns), strict=True)
    ]


def _own_texts(turns: Sequence[Turn]) -> set[str]:
    """The texts of the probes' turns that no other system prompt would give, so that they are the template's.

    What a template writes only for want of a system prompt is one. So are Qwen's instructions on tools, since
    a conversation with no tools and with that text in its system prompt is rendered in just the same way.
    """
    first_words: dict[int, str] = {}
    for turn in turns:
        if found := SENTINEL.search(turn.text):
            first_words.setdefault(turn.probe, found[0])
    texts = {turn.text for turn in turns if first_words.get(turn.probe) == "Sysqz"}
    frames = {text: text.partition("Sysqz")[::2] for text in texts if "Sysqz" in text}
    return texts - {
        text
        for text in frames
        for other, (head, tail) in frames.items()
        if len(other) < len(text) and text.startswith(head) and text.endswith(tail)
    }


def learn_definitions(turns: Sequence[Turn]) -> tuple[Definitions, ...]:
    """Where the template lists the tools, if it does so as JSON."""
    prompts = {turn._replace(probe=0) for turn in turns if turn.role in (SYSTEM, USER)}
    escapes = not any(f'"{AWKWARD_DESCRIPTION}"' in turn.text for turn in prompts)
    own, found = _own_texts(turns), set()
    for role, _, text, terminator in prompts:
        if spans := list(definitions_in(text)):
            start, end = spans[0][0], spans[-1][1]
            before = SENTINEL.split(text[:start])[-1][-_CONTEXT:]
            after = SENTINEL.split(text[end:] + terminator)[0][:_CONTEXT]
            is_own = not before.strip() or any(before + text[start:end] in each for each in own)
            found.add(Definitions(role, before, after, text[start : start + SHORTEST], is_own, escapes))
    return tuple(sorted(each for each in found if each.is_own or each._replace(is_own=True) not in found))


def learn_passages(
    turns: Sequence[Turn],
    tags: Sequence[str],
    literals: Sequence[str],
    grammar: Grammar,
    tokenizer: Tokenizer,
) -> Passages:
    """The texts of the template's source that it writes inside turns. A NUL in `literals` is for data."""
    spellings = tokenizer.spellings
    markers = [marker.ids for marker in grammar.markers] + [(id,) for id in grammar.terminators]
    edges = "|".join(sorted({re.escape(spellings.text(ids)) for ids in markers}, key=len, reverse=True))
    pieces = (piece for literal in literals for piece in (re.split(edges, literal) if edges else [literal]))
    blocks = sorted({tuple(filter(None, piece.split("\0"))) for piece in pieces})
    known = tuple(sorted({part for block in blocks for part in block if len(part) >= SHORTEST}))
    if not known:
        return Passages({}, ())
    prompted = _own_texts(turns)
    by_role = {}
    for role in (SYSTEM, USER, ASSISTANT, TOOL):
        is_prompt = role in (SYSTEM, USER)
        texts = {turn.text for turn in turns if turn.role == role}
        written = "\0".join(prompted & texts if is_prompt else texts)
        wanted = [passage for passage in known if passage in written]
        if not is_prompt:
            # There the forms hold the text around tags.
            wanted = [passage for passage in wanted if not any(tag in passage for tag in tags)]
        by_role[role] = tuple(wanted)
    system_texts = {turn.text for turn in turns if turn.role == SYSTEM}
    blocks = [
        block
        for block in blocks
        if len(block) > 1 and any(has_in_order(text, block) for text in prompted & system_texts)
    ]
    openings = (passage for passage in known if all(_is_only_first(passage, turn.text) for turn in turns))
    proposed = Passages(by_role, known, tuple(blocks), frozenset(openings))
    return _without_mistakes(proposed, {(turn.role, turn.text) for turn in turns})


def _is_only_first(passage: str, text: str) -> bool:
    return not text[: max(text.rfind(passage), 0)].strip()


def _without_mistakes(passages: Passages, turns: set[tuple[int, str]]) -> Passages:
    """Leave out what is nearly, but not quite, in a probe's turn. The template has several ways there."""
    by_role, blocks = dict(passages.by_role), passages.blocks
    for role, text in turns:
        absent = [each for each in by_role.get(role, ()) if role not in (SYSTEM, USER) or each not in text]
        if mistaken := {passage for passage, _ in near_misses(text, absent, passages.known)}:
            by_role[role] = tuple(passage for passage in by_role[role] if passage not in mistaken)
        if role == SYSTEM:
            blocks = tuple(each for each in blocks if has_in_order(text, each) or not lost_text(text, each))
    return passages._replace(by_role=by_role, blocks=blocks)
