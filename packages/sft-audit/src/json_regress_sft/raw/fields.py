"""Asks the chat template which of a message's other fields it writes.

Datasets keep both metadata and parts of the conversation beside a message's content. A field is written
if the rendering changes without it:

    {"role": "assistant", "content": null, "function_calls": "weather()", "id": 7}
    whole                   <|im_start|>assistant\\n<function_calls>weather()</function_calls><|im_end|>
    no function_calls       <|im_start|>assistant\\n<|im_end|>        differs, so it is written
    no id                   the same as the whole                    so it is metadata

An answer with a written field other than reasoning is not empty, and may call a tool. Only its name can show
that a field which is not written is more than metadata.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from json_regress_sft.raw.drops import Render
from json_regress_sft.raw.formats import CALLS, REASONING, Chat, other_fields
from json_regress_sft.raw.messages import Remark, describe, has_any, is_empty, kind_of, texts_of
from json_regress_sft.templates.renderer import Rendering

_DEFINITIONS = ("tools", "functions")


@dataclass
class Fields:
    """What became of the other fields of one conversation's messages."""

    written: set[int] = field(default_factory=set)
    """The messages that have a written one."""
    lost: list[Remark] = field(default_factory=list)


def find_fields(chats: Sequence[tuple[int, Chat, Rendering]], render: Render) -> defaultdict[int, Fields]:
    """The `Fields` of each (index, conversation, its rendering), by that index."""
    asked = [
        (index, chat, text, at, key)
        for index, chat, (text, error) in chats
        if error is None
        for at, key in _deciding_fields(chat)
    ]
    renderings = render([(index, _without(chat, at, key)) for index, chat, _, at, key in asked])
    found: defaultdict[int, Fields] = defaultdict(Fields)
    for (index, chat, text, at, key), without in zip(asked, renderings, strict=True):
        if without != Rendering(text):
            found[index].written.add(at)
        elif code := _code_of_loss(chat, at, key):
            lost = f'the field "{key}" of {describe(at, chat.messages[at])} is not in the rendering'
            found[index].lost.append((code, lost))
    return found


def without_content(chat: Chat, fields: Fields) -> Remark | None:
    """The remark on the first message that has no content, and nothing in its place."""
    for at, message in enumerate(chat.messages):
        lacks_content = message.get("content") is None and at not in fields.written
        if lacks_content and is_empty(message) and not has_any(message, REASONING):
            return "MALFORMED_ROW", f"{describe(at, message)} has no content"
    return None


def _deciding_fields(chat: Chat) -> Iterator[tuple[int, str]]:
    """The fields on which a finding depends. Each costs a rendering, so the rest are not asked about."""
    for at, message in enumerate(chat.messages):
        # Reasoning is neither an answer nor a call, even if it is written.
        if keys := [key for key in other_fields(message) if key not in REASONING]:
            following = chat.messages[at + 1 : at + 2]
            has_result = any(kind_of(each) == "tool" for each in following) and not message.get("tool_calls")
            decides = has_result or is_empty(message)
            yield from ((at, key) for key in keys if decides or _code_of_loss(chat, at, key))


def _code_of_loss(chat: Chat, at: int, key: str) -> str | None:
    """The finding if this field is not written. There is none if the row has the same in another place."""
    message = chat.messages[at]
    if key in CALLS:
        # `drops` follows the calls that are in OpenAI's forms.
        is_followed = message.get("tool_calls") or isinstance(message.get("function_call"), dict)
        code = None if is_followed else "TOOL_CALL_DROPPED"
    else:
        code = "TOOLS_DROPPED" if key in _DEFINITIONS and not chat.variables["tools"] else None
    if code and isinstance(value := message[key], str):
        texts = (text for each in chat.messages for text in texts_of(each.get("content")))
        return None if any(value.strip() in text for text in texts) else code
    return code


def _without(chat: Chat, at: int, key: str) -> Chat:
    messages = list(chat.messages)
    messages[at] = {name: value for name, value in messages[at].items() if name != key}
    return Chat(chat.side, messages, chat.variables)
