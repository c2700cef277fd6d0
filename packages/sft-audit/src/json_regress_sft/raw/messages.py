"""What is wrong with a conversation's messages themselves, whatever the template makes of them."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from json_regress_sft.data.layouts import MEDIA_COLUMNS
from json_regress_sft.raw.formats import REASONING, Chat, Message, Side, Text
from json_regress_sft.templates.grammar import Grammar
from json_regress_sft.templates.tokenizer import Tokenizer

Remark = tuple[str, str]
"""A finding's code, and what it is about in this row."""
_TAG = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")
_FIRST_QUESTION = re.compile(r"\s*(Human|User): .*?\nAssistant:", re.DOTALL)
"""How a dialogue in plain text starts, as in Anthropic's HH data."""
_MEDIA = re.compile("image|video|audio")
_WRITTEN = ("content", "tool_calls", *REASONING)
_KINDS = {
    **dict.fromkeys(("system", "developer"), "system"),
    "user": "user",
    "assistant": "assistant",
    **dict.fromkeys(("tool", "ipython", "function", "environment"), "tool"),
}
_MAY_FOLLOW = {
    None: {"system", "user"},
    "system": {"system", "user"},
    "user": {"assistant"},
    "assistant": {"user", "tool"},
    "tool": {"tool", "assistant", "user"},
}


def marker_pattern(tokenizer: Tokenizer, grammar: Grammar | None) -> re.Pattern[str]:
    """Finds the text of any token that opens or ends a turn or a text.

    Other special tokens, such as `<think>` or an image's placeholder, belong in messages.
    """
    ids = {id for id in tokenizer.special_ids if id is not None}
    if grammar is not None:
        ids |= grammar.terminators | {marker.ids[0] for marker in grammar.markers}
    texts = {tokenizer.decode([id]).strip() for id in ids & tokenizer.added | tokenizer.text_ends}
    if grammar is not None and grammar.text_markers is not None:
        # `[INST]` is no part of a healthy message, but `User:` may well be.
        texts |= {tag for text in grammar.text_markers.literals.texts for tag in _TAG.findall(text)}
    return _any_of(texts)


def special_pattern(
    tokenizer: Tokenizer, grammar: Grammar | None, markers: re.Pattern[str]
) -> re.Pattern[str]:
    """Finds the text of the other special tokens that would be a finding in a tokenized answer."""
    ids = grammar.joints.specials if grammar is not None and grammar.joints is not None else ()
    texts = (tokenizer.spellings.token(id).strip() for id in ids)
    return _any_of({text for text in texts if not markers.search(text)})


def _any_of(texts: set[str]) -> re.Pattern[str]:
    # With no texts, the pattern is one that never matches.
    return re.compile("|".join(map(re.escape, sorted(texts - {""}))) or "(?!)")


def special_remarks(chat: Chat, specials: re.Pattern[str], rendering: str) -> Iterator[Remark]:
    for index, message in enumerate(chat.messages):
        if message["role"] == "assistant" and index >= chat.prompt_size:
            for text in texts_of(message.get("content")):
                if (found := specials.search(text)) and found[0] in rendering:
                    yield "SPECIAL_TOKEN_IN_MESSAGE", f'{describe(index, message)} contains "{found[0]}"'


def media_remarks(row: Mapping[str, Any], side: Side) -> Iterator[Remark]:
    """A processor turns each image, video or sound into a number of tokens that only it knows."""
    for index, message in enumerate(side.messages if isinstance(side, Chat) else ()):
        content = message.get("content")
        for part in content if isinstance(content, list) else ():
            # A part with no type is known by its key, as in `{"image": "lima.jpg"}`.
            if isinstance(part, dict) and (found := _MEDIA.search(str(part.get("type") or list(part)))):
                yield "MEDIA_LENGTH_UNKNOWN", f'{describe(index, message)} has a part of type "{found[0]}"'
    for column in MEDIA_COLUMNS:
        value = row.get(column)
        is_empty = value is None or (isinstance(value, str | list | tuple) and not value)
        if not is_empty:
            yield "MEDIA_LENGTH_UNKNOWN", f'the row has the column "{column}"'


def describe(index: int, message: Message) -> str:
    return f"message {index + 1} ({message['role']:.30})"


def texts_of(content: object) -> list[str]:
    """The text of a message's content, which may come in parts."""
    if isinstance(content, list):
        return [
            part["text"] for part in content if isinstance(part, dict) and isinstance(part.get("text"), str)
        ]
    return [content] if isinstance(content, str) else []


def chat_remarks(chat: Chat, markers: re.Pattern[str]) -> Iterator[Remark]:
    previous = None
    has_answer = False
    for index, message in enumerate(chat.messages):
        kind, content = _KINDS.get(message["role"]), message.get("content")
        if kind is None:
            yield "UNUSUAL_ROLE", f"message {index + 1} has the role {message['role']!r:.40}"
            continue
        if kind not in _MAY_FOLLOW[previous]:
            where = f"follows {describe(index - 1, chat.messages[index - 1])}" if index else "comes first"
            yield "MESSAGE_ORDER", f"{describe(index, message)} {where}"
        elif kind == "tool" and previous == "assistant" and not _may_call(chat.messages[index - 1]):
            yield "MESSAGE_ORDER", f"{describe(index, message)} follows an answer that calls no tool"
        previous = kind
        has_answer |= kind == "assistant" and index >= chat.prompt_size
        # Most messages are a role and a text, and nothing else.
        is_simple = len(message) == 2 and isinstance(content, str)
        for text in (content,) if is_simple else _strings([message.get(key) for key in _WRITTEN]):
            if found := markers.search(text):  # type: ignore[arg-type]
                yield "MARKER_IN_MESSAGE", f'{describe(index, message)} contains "{found[0]}"'
        if kind in ("user", "assistant") and _is_empty(message):
            yield "EMPTY_MESSAGE", f"{describe(index, message)} is empty"
    if not has_answer:
        where = " after the prompt" if chat.prompt_size else ""
        yield "NO_ANSWER", f"no message{where} has the role assistant"
    elif previous != "assistant":
        yield "LAST_MESSAGE_NOT_ANSWER", f"the last is {describe(len(chat.messages) - 1, chat.messages[-1])}"


def _may_call(message: Message) -> bool:
    """Many datasets write a call into the answer's text, in a syntax of their own. Plain prose is none."""
    if message.get("tool_calls") or message.get("function_call"):
        return True
    return any(sign in text for text in texts_of(message.get("content")) for sign in "{[(<`:")


def _strings(value: object) -> Iterator[str]:
    """Every text in a value, however deep, as a tool call's arguments are."""
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value


def _is_empty(message: Message) -> bool:
    content = message.get("content")
    if isinstance(content, str) and content and not content.isspace():
        return False
    if isinstance(content, list) and any(
        part.get("type") != "text" or part["text"].strip() for part in content
    ):
        return False
    # Reasoning alone is no answer, but it may stand in a step of its own.
    return not any(message.get(key) for key in ("tool_calls", "function_call", "tool_responses")) and (
        content is not None or not any(message.get(key) for key in REASONING)
    )


def text_remarks(text: Text, markers: re.Pattern[str], eos: str) -> Iterator[Remark]:
    completion = text.completion.removesuffix(eos)
    if not completion.strip():
        yield "EMPTY_MESSAGE", "the completion is empty"
    # A prompt that starts with a marker has been through the template, and is meant to have more.
    if not markers.match(text.prompt):
        for name, part in (("prompt", text.prompt), ("completion", completion)):
            if found := markers.search(part):
                yield "MARKER_IN_MESSAGE", f'the {name} contains "{found[0]}"'


def prompt_remarks(chosen: Chat | Text, rejected: Chat | Text) -> Iterator[Remark]:
    """Sides may differ from any answer on, but not before."""
    if isinstance(chosen, Chat) and isinstance(rejected, Chat):
        for index, (one, other) in enumerate(zip(chosen.messages, rejected.messages, strict=False)):
            if one == other:
                continue
            if {one["role"], other["role"]} != {"assistant"} and _said(one) != _said(other):
                yield "PROMPTS_DIFFER", f"the sides first differ in {describe(index, one)}"
            if _said(one) != _said(other) or one["role"] == "assistant":
                return
    elif isinstance(chosen, Text) and isinstance(rejected, Text):
        chosen_text, rejected_text = (side.prompt + side.completion for side in (chosen, rejected))
        if chosen_text[:1] != rejected_text[:1]:
            yield "PROMPTS_DIFFER", "there is no prompt, and the texts differ from their first character on"
        elif (question := _FIRST_QUESTION.match(chosen_text)) and not rejected_text.startswith(question[0]):
            yield "PROMPTS_DIFFER", 'there is no prompt, and the texts differ before "Assistant:"'


def _said(message: Message) -> tuple[object, object]:
    """A message without what no template writes, such as an id or a score."""
    return message["role"], message.get("content")
