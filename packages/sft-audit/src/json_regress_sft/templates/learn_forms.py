"""Reading the forms of turns, and the template's own passages, off the probes."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from json_regress_sft.contract import ASSISTANT, SYSTEM, TOOL, USER
from json_regress_sft.templates.forms import ADDRESSEE, END, JSON, START, TAG, Form, Step
from json_regress_sft.templates.grammar import Grammar
from json_regress_sft.templates.interiors import Interiors
from json_regress_sft.templates.passages import SHORTEST, Passages, near_misses
from json_regress_sft.templates.probes import SENTINEL
from json_regress_sft.templates.tokenizer import Tokenizer

_SLOTS = {
    JSON: r"""\{\s*"(Keyaqz|x)"[^{}]*\}|"\{\\"(Keyaqz|x)\\"[^{}]*\}\"""",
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
_BLOCKS = (
    ("<think>", "</think>", "reasoning"),
    ("[THINK]", "[/THINK]", "reasoning"),
    ("<tool_call>", "</tool_call>", "name"),
    ("<tool_response>", "</tool_response>", "result"),
)
"""The tags that datasets write into an answer's text, and the slot that a template puts between them."""
_ORDER_PROBES = ("other", "call", "result")
"""The probes of these kinds show the order of turns. Some have a call in an answer's text, in any layout."""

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
        links = {
            link for text in {_text(form, messages, at, tokenizer) for at in own} for link in _links(text)
        }
        if role in (USER, ASSISTANT):
            links |= set(_block_links(form, links, tokenizer))
        if role == ASSISTANT:
            links |= set(_prompt_links(form, links, prompts))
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


def _text(form: Form, messages: Interiors, index: int, tokenizer: Tokenizer) -> str:
    ids = messages.ids[messages.starts[index] : messages.stops[index]].tolist()
    # What the tokenizer has no token for is taken to vary, as a sentinel does.
    pieces = [
        "Uaqz" if id == tokenizer.unknown else each for id, each in zip(ids, form.pieces(ids), strict=True)
    ]
    return form.text(pieces, messages.terminator(index))


def _links(text: str) -> Iterator[_Link]:
    text = _UNTAGGED_REASONING.sub("Aaqz", text)
    slot, done = START, 0
    for found in _SLOT.finditer(text):
        passage, next_slot = text[done : found.start()], str(found.lastgroup)
        if (slot, next_slot) == (START, "name") and not TAG.search(passage):
            next_slot = ADDRESSEE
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


def _prompt_links(form: Form, links: set[_Link], prompts: Interiors) -> Iterator[_Link]:
    """An answer may follow the tags of a generation prompt, although earlier answers have none."""
    openings = {step.passage.strip() for _, step in links if step.slot in ("reasoning", "<think>", "[THINK]")}
    for index in np.flatnonzero((prompts.roles == ASSISTANT) & ~prompts.is_closed).tolist():
        text = "".join(
            form.pieces(prompts.ids[prompts.starts[index] : prompts.stops[index]].tolist())
        ).strip()
        if TAG.match(text[-1:]) and text not in openings and not _SLOT.search(text):
            yield START, Step(text, "text")


def learn_passages(
    messages: Interiors, literals: Sequence[str], grammar: Grammar, tokenizer: Tokenizer
) -> Passages:
    """The long texts of the template's source that it writes inside turns."""
    spellings = tokenizer.spellings
    markers = [marker.ids for marker in grammar.markers] + [(id,) for id in grammar.terminators]
    edges = sorted({re.escape(spellings.text(ids)) for ids in markers} | {"\0"}, key=len, reverse=True)
    parts = (part for literal in literals for part in re.split("|".join(edges), literal))
    known = sorted({part for part in parts if len(part) >= SHORTEST})
    if not known:
        return Passages({}, ())
    columns = (each.tolist() for each in (messages.starts, messages.stops, messages.roles, messages.sources))
    turns = [
        (role, source, spellings.text(messages.ids[start:stop].tolist()))
        for start, stop, role, source in zip(*columns, strict=True)
    ]
    # What a template writes only for want of a system prompt is one, and the data's own may be much like it.
    has_prompt = {source for _, source, text in turns if "Sysqz" in text}
    prompted = {text for _, source, text in turns if source in has_prompt}
    tags = [spellings.token(id) for id in messages.tags]
    by_role = {}
    for role in (SYSTEM, USER, ASSISTANT, TOOL):
        is_prompt = role in (SYSTEM, USER)
        texts = {text for own, _, text in turns if own == role}
        written = "\0".join(prompted & texts if is_prompt else texts)
        wanted = [passage for passage in known if passage in written]
        if not is_prompt:
            # There the forms hold the text around tags.
            wanted = [passage for passage in wanted if not any(tag in passage for tag in tags)]
        # Some passages are nearly what the template also makes of shorter pieces.
        mistaken = {passage for text in texts for passage, _ in near_misses(text, role, wanted, known)}
        by_role[role] = tuple(passage for passage in wanted if passage not in mistaken)
    return Passages(by_role, tuple(known))
