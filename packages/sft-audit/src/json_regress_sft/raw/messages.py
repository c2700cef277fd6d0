"""What is wrong with a conversation's messages themselves, whatever the template makes of them."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from json_regress_sft.data.layouts import (
    COLUMNS,
    CONVERSATIONS,
    FILLED_WITH_NULL,
    MEDIA_COLUMNS,
    UNKNOWN_PROMPT,
)
from json_regress_sft.data.rows import NO_SIDE
from json_regress_sft.raw.formats import CALLS, REASONING, Chat, Message, Side, Text, is_blank, prompt_column
from json_regress_sft.templates.grammar import Grammar
from json_regress_sft.templates.literals import shared_start
from json_regress_sft.templates.tokenizer import Tokenizer

Remark = tuple[str, str]
"""A finding's code, and what it is about in this row."""
_TAG = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")
_SPEAKER = re.compile(
    r"(?:^|\n|(?<=\w>)|(?<=\|>))[# ]*(?:(human|user|instruction)|assistant|response|model)(?=:|\n|<\|)"
    r"|<\|(?:(user)|assistant)\|>|\[(?:(INST)|/INST)\]",
    re.IGNORECASE,
)
"""What starts a turn of a dialogue in plain text: `Human:`, `### Response:`, `<|im_start|>user`, `[INST]`.

It has a group if the turn is a question.
"""
_QUESTION = re.compile(r"[^.?!\n]+\?\s+\S")
"""A first sentence that is a question, and the start of its answer."""
_MEDIA = re.compile("image|video|audio")
_MEDIA_FILE = re.compile(
    r"data:(image|video|audio)/.*"
    r"|[^\n]*\.(jpe?g|png|gif|webp|bmp|tiff?|heic|mp4|mov|mkv|avi|webm|wav|mp3|flac|ogg|opus|m4a)(\?\S*)?",
    re.IGNORECASE,
)
_LONGEST_PATH = 1000
_REASONING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
_WRITTEN = ("content", *CALLS, *REASONING)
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


def unread_remarks(row: Mapping[str, Any], side: Chat | Text) -> Iterator[Remark]:
    """Fields that change what some trainers learn, but that did not reach the tokens."""
    messages = side.messages if isinstance(side, Chat) else []
    columns = ["system"]
    if isinstance(side, Chat) and not side.variables["tools"]:
        columns.append("functions")
    if "chosen" in row or not any(row.get(name) is not None for name in CONVERSATIONS):
        # The prompt is then made of columns, of which only some are read.
        columns += [name for name in ("instruction", "question", "input") if isinstance(row.get(name), str)]
    for column in columns:
        if not isinstance(value := row.get(column), str | list) or is_blank(value):
            continue
        texts = [text for message in messages for text in texts_of(message.get("content"))]
        if isinstance(side, Text):
            texts = [side.prompt + side.completion]
        # A column that the conversation has been given already is only left over.
        if not (isinstance(value, str) and any(_has_text(text, value) for text in texts)):
            yield "FIELD_NOT_READ", f'the column "{column}" is not in the conversation'
    for column in ("label", "kto_tag"):
        if side.side == NO_SIDE and row.get(column) is False:
            detail = f'the column "{column}" is false, and the answer is audited as one to learn'
            yield "FIELD_NOT_READ", detail
    for index, message in enumerate(messages):
        is_trained = message["role"] == "assistant" and isinstance(side, Chat) and index >= side.prompt_size
        if is_trained and message.get("weight") == 0:
            yield "FIELD_NOT_READ", f"{describe(index, message)} has weight 0, and is audited as an answer"


def null_remarks(row: Mapping[str, Any]) -> Iterator[Remark]:
    if FILLED_WITH_NULL in row:
        yield "NULLS_FILLED_IN", f'"{row[FILLED_WITH_NULL]:.60}" is null in this row'


def _has_text(whole: str, text: str) -> bool:
    """Whether the text is in the whole, but for white space."""
    return text in whole or "".join(text.split()) in "".join(whole.split())


def media_remarks(row: Mapping[str, Any], side: Side) -> Iterator[Remark]:
    """A processor turns each image, video or sound into a number of tokens that only it knows."""
    for index, message in enumerate(side.messages if isinstance(side, Chat) else ()):
        content = message.get("content")
        for part in content if isinstance(content, list) else ():
            if medium := medium_of(part):
                yield "MEDIA_LENGTH_UNKNOWN", f'{describe(index, message)} has a part of type "{medium}"'
        if len(message) > 2:
            for key in _holding_media(message, _WRITTEN):
                yield "MEDIA_LENGTH_UNKNOWN", f'{describe(index, message)} has the field "{key:.60}"'
    for column in _holding_media(row, COLUMNS):
        yield "MEDIA_LENGTH_UNKNOWN", f'the row has the column "{column:.60}"'


def medium_of(part: object) -> str | None:
    """`image`, `video` or `audio`. A part with no type is known by its key, as in `{"image": "lima.jpg"}`."""
    found = _MEDIA.search(str(part.get("type") or list(part))) if isinstance(part, dict) else None
    return found[0] if found else None


def _holding_media(members: Mapping[str, Any], read: Collection[str]) -> Iterator[str]:
    """The members that are named for media, or that hold some under any other name that is not `read`."""
    for name, value in members.items():
        is_empty = value is None or (isinstance(value, str | list | tuple) and not value)
        if not is_empty and name not in read and (name in MEDIA_COLUMNS or _is_media(value)):
            yield str(name)


def _is_media(value: object) -> bool:
    """Whether it is, or holds, the name of a media file, bytes, an image or an array of pixels or sound."""
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, str | os.PathLike):
            if _MEDIA_FILE.fullmatch(str(value)[:_LONGEST_PATH]):
                return True
        elif isinstance(value, dict):
            if "sampling_rate" in value:
                return True
            pending += value.values()
        elif isinstance(value, list | tuple):
            pending += value
        elif isinstance(value, bytes) or hasattr(value, "getbands") or getattr(value, "ndim", 0) > 1:
            return True
    return False


def describe(index: int, message: Message) -> str:
    return f"message {index + 1} ({message['role']:.30})"


def texts_of(content: object) -> list[str]:
    """The text of a message's content, which may come in parts."""
    if isinstance(content, list):
        return [
            part["text"] for part in content if isinstance(part, dict) and isinstance(part.get("text"), str)
        ]
    return [content] if isinstance(content, str) else []


def kind_of(message: Message) -> str | None:
    """Whether it is a system prompt, a question, an answer or a tool's result, whatever its role's name."""
    return _KINDS.get(message["role"])


def chat_remarks(chat: Chat, markers: re.Pattern[str], written: Collection[int]) -> Iterator[Remark]:
    """`written` are the messages of which the template writes some other field than the content."""
    previous: str | None = None
    has_answer = False
    for index, message in enumerate(chat.messages):
        kind, content = kind_of(message), message.get("content")
        if kind is None:
            yield "UNUSUAL_ROLE", f"message {index + 1} has the role {message['role']!r:.40}"
            continue
        if kind not in _MAY_FOLLOW[previous]:
            where = f"follows {describe(index - 1, chat.messages[index - 1])}" if index else "comes first"
            yield "MESSAGE_ORDER", f"{describe(index, message)} {where}"
        elif (kind, previous) == ("tool", "assistant") and not (
            index - 1 in written or _may_call(chat.messages[index - 1])
        ):
            yield "MESSAGE_ORDER", f"{describe(index, message)} follows an answer that calls no tool"
        previous = kind
        has_answer |= kind == "assistant" and index >= chat.prompt_size
        # Most messages are a role and a text, and nothing else.
        is_simple = len(message) == 2 and isinstance(content, str)
        for text in (content,) if is_simple else _strings([message.get(key) for key in _WRITTEN]):
            if found := markers.search(text):  # type: ignore[arg-type]
                yield "MARKER_IN_MESSAGE", f'{describe(index, message)} contains "{found[0]}"'
        if kind in ("user", "assistant") and index not in written and is_empty(message):
            has_reasoning = has_any(message, REASONING) or "".join(texts_of(content)).strip()
            what = "has only reasoning" if has_reasoning else "is empty"
            yield "EMPTY_MESSAGE", f"{describe(index, message)} {what}"
        if kind == "assistant" and (tag := _unclosed_reasoning("".join(texts_of(content)))):
            yield "REASONING_NOT_CLOSED", f'{describe(index, message)} never closes its "{tag}"'
    if not has_answer:
        where = " after the prompt" if chat.prompt_size else ""
        yield "NO_ANSWER", f"no message{where} has the role assistant"
    elif previous != "assistant":
        yield "LAST_MESSAGE_NOT_ANSWER", f"the last is {describe(len(chat.messages) - 1, chat.messages[-1])}"


def _unclosed_reasoning(answer: str) -> str | None:
    """The tag that opens reasoning which never ends. One inside a line may only be named in a sentence."""
    for opening, closing in _REASONING_TAGS:
        if opening in answer:
            lines = answer.rpartition(closing)[2].splitlines()
            if any(line.lstrip().startswith(opening) for line in lines):
                return opening
    return None


def _may_call(message: Message) -> bool:
    """Many datasets write a call into the answer's text, in a syntax of their own. Plain prose is none."""
    if has_any(message, CALLS):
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


def is_empty(message: Message) -> bool:
    """Whether it has neither a content nor a field that is known to take its place. Reasoning is neither."""
    content = message.get("content")
    if isinstance(content, list):
        content = [part for part in content if not (isinstance(part, dict) and part.get("type") in REASONING)]
        if not all(texts_of([part]) for part in content):
            return False
    text = content if isinstance(content, str) else "".join(texts_of(content))
    if (_without_reasoning(text) if message["role"] == "assistant" else text).strip():
        return False
    return not has_any(message, (*CALLS, "tool_responses"))


def _without_reasoning(answer: str) -> str:
    """The answer less its first block of reasoning, whose opening tag may be the template's to write."""
    for opening, closing in _REASONING_TAGS:
        if closing in answer:
            thought, _, rest = answer.partition(closing)
            return thought[: max(thought.find(opening), 0)] + rest
    return answer


def has_any(message: Message, keys: Collection[str]) -> bool:
    return any(not is_blank(message.get(key)) for key in keys)


def text_remarks(text: Text, markers: re.Pattern[str], eos: str) -> Iterator[Remark]:
    completion = text.completion.removesuffix(eos)
    if not _without_reasoning(completion).strip():
        yield "EMPTY_MESSAGE", "the completion is empty"
    if tag := _unclosed_reasoning(completion):
        yield "REASONING_NOT_CLOSED", f'the completion never closes its "{tag}"'
    # A prompt that starts with a marker or a header has been through the template, and has more.
    whole = text.prompt + completion
    if not (markers.match(text.prompt or completion) or (_TAG.match(whole) and _SPEAKER.search(whole))):
        for name, part in (("prompt", text.prompt), ("completion", completion)):
            if found := markers.search(part):
                yield "MARKER_IN_MESSAGE", f'the {name} contains "{found[0]}"'


def prompt_remarks(row: Mapping[str, Any], chosen: Chat | Text, rejected: Chat | Text) -> Iterator[Remark]:
    """Sides may differ from any answer on, but not before."""
    if isinstance(chosen, Chat) and isinstance(rejected, Chat):
        for index, (one, other) in enumerate(zip(chosen.messages, rejected.messages, strict=False)):
            if one == other:
                continue
            differs = _role_and_content(one) != _role_and_content(other)
            if differs and {one["role"], other["role"]} != {"assistant"}:
                yield "PROMPTS_DIFFER", f"the sides first differ in {describe(index, one)}"
            if differs or one["role"] == "assistant":
                return
    elif (
        isinstance(chosen, Text) and isinstance(rejected, Text) and not (prompt_column(row) and chosen.prompt)
    ):
        yield from _implicit_prompt_remarks([side.prompt + side.completion for side in (chosen, rejected)])


def _implicit_prompt_remarks(texts: list[str]) -> Iterator[Remark]:
    """The prompt is what the texts share. That is too little if they part within a question."""
    if texts[0] == texts[1]:
        return
    shared = len(shared_start(texts))
    if not shared:
        yield "PROMPTS_DIFFER", "there is no prompt, and the texts differ from their first character on"
        return
    # The last header that both have is that of the turn in which they part.
    headers = [list(_SPEAKER.finditer(text)) for text in texts]
    common = [one for one, other in zip(*headers, strict=False) if max(one.end(), other.end()) <= shared]
    if common and _starts_answer(common[-1]):
        return
    if common and all(any(map(_starts_answer, own[len(common) :])) for own in headers):
        yield "PROMPTS_DIFFER", f'the texts first differ in a question, after "{common[-1][0].strip()}"'
    elif all((found := _QUESTION.match(text)) and shared <= found[0].index("?") for text in texts):
        yield "PROMPTS_DIFFER", "there is no prompt, and the texts start with different questions"
    else:
        yield UNKNOWN_PROMPT, ""


def _starts_answer(header: re.Match[str]) -> bool:
    """`_SPEAKER` has groups only for the headers of questions."""
    return header.lastindex is None


def _role_and_content(message: Message) -> tuple[object, object]:
    """A message without what no template writes, such as an id or a score."""
    return message["role"], message.get("content")
