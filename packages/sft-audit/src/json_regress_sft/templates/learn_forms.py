"""Reading the forms of turns off the probes. `forms.py` explains slots, passages and steps.

The probes' made-up words show which slot stands where, and the text between two of them is a passage:

    <tool_call>\\n{"name": "  Fnqz  ", "arguments":   {"Keyaqz": 70707}  }\\n</tool_call><|im_end|>
    passage                  name  passage           json               passage

This answer gives three steps: from the start to `name`, from `name` to `json`, and from `json` to the end.
A role's form is the steps of all its probes together, with a few more for what datasets write themselves.
"""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from json_regress_sft.contract import ASSISTANT, SYSTEM, TOOL, USER
from json_regress_sft.templates.forms import ADDRESSEE, END, JSON, START, TAG, Form, Step
from json_regress_sft.templates.grammar import Grammar
from json_regress_sft.templates.interiors import Interiors
from json_regress_sft.templates.literals import shared_start
from json_regress_sft.templates.mentions import Mentions
from json_regress_sft.templates.probes import SENTINEL
from json_regress_sft.templates.tokenizer import Tokenizer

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
    tags = messages.tags & (tokenizer.reserved | tokenizer.text_ends)
    if role == USER:
        # A result that has lost its opening tag is taken for a question.
        tags |= messages.tags & {tokenizer.id_of("<tool_response>"), tokenizer.id_of("</tool_response>")}
    tags -= {id for id in tags if _MENTIONED[role].fullmatch(tokenizer.spellings.token(id))}
    return tags | in_results if role == TOOL else tags


def _with_mentions(form: Form, tokenizer: Tokenizer) -> Form:
    """Reasoning may name the tags of calls and results, and any other that is no control token."""
    reasoning = {
        id: name == opening
        for opening, closing, slot in _BLOCKS
        for name in (opening, closing)
        if slot == "reasoning" and (id := tokenizer.id_of(name)) is not None and id in form.tags
    }
    mentions = _nameable(form, tokenizer) - reasoning.keys()
    return dataclasses.replace(form, reasoning=reasoning, mentions=tuple(sorted(mentions)))


def learn_mentions(answer: Form, tokenizer: Tokenizer) -> Mentions | None:
    tags = _nameable(answer, tokenizer)
    return Mentions(tokenizer.spellings, tags, answer.reasoning) if tags else None


def _nameable(form: Form, tokenizer: Tokenizer) -> frozenset[int]:
    named = {id for id in form.tags if _MENTIONED[TOOL].fullmatch(tokenizer.spellings.token(id))}
    return frozenset(form.tags) - tokenizer.reserved - tokenizer.text_ends | named


def _lead(form: Form, messages: Interiors, indices: Sequence[int]) -> str:
    """The white space that all these turns start with, empty ones aside."""
    starts = [messages.starts[at] for at in indices if messages.starts[at] < messages.stops[at]]
    texts = ["".join(form.pieces(messages.ids[start : start + 3].tolist())) for start in starts]
    shared = shared_start(texts)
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
            # A trace in one turn has each result after its call, where `_prose_links` allows any text.
            befores = (START, "text", "prose") if slot == "result" else (START, "text")
            yield from ((before, Step(opening, opening_name)) for before in befores)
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
