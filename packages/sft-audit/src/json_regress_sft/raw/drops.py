"""Finds what a chat template leaves out of a conversation without a word.

Looking for a message's text in the rendering is not enough. A template may trim or escape what it
keeps, and a tool's name is in the list of tools even if the call is lost. So the conversation is
rendered again with a mark in each of its parts, and a part is lost if its mark is:

    user: "Zq0a Weather? Zq0b"    assistant: tool_calls [get_weatherZq1a({"Zq1b": "x"})]
    -> <|im_start|>user\\nZq0a Weather? Zq0b<|im_end|>\\n<|im_start|>assistant\\n<|im_end|>    no call

Between its marks, a text must also keep its words, tags and punctuation, in their order.

Many templates rightly keep only the last answer's reasoning. An earlier answer's counts as lost only
if the template also leaves it out when the conversation ends with that answer.
"""

import html
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from json_regress_sft.raw.formats import REASONING, Chat, Message, function_of
from json_regress_sft.raw.messages import Remark, describe, kind_of, medium_of, texts_of
from json_regress_sft.templates.renderer import Rendering

Render = Callable[[Sequence[tuple[int, Chat]]], list[Rendering]]
"""Renders conversations, each of which comes with its index for the sake of an error."""
_END_OF_REASONING = "</think>"
_PLAIN_ROLES = ("system", "user", "assistant")
_WORD = re.compile(r"/(?:no_?)?think\b(?!>)|/system_override|(</?\|?\w+\|?>|\[/?[A-Z_]+\]|[^\W_]+|\S)")
"""Its group is a tag, a word or any other sign. A switch such as `/no_think` is meant for the template."""
_SURE_LENGTH = 16
"""A text as long as this is not in a rendering by chance."""
_MARKED_DEPTH = 16
"""What is nested deeper in a tool's result gets one mark as a whole."""


class _Part(NamedTuple):
    code: str
    what: str
    text: str
    marks: tuple[str, str]
    reasoning_of: int | None
    """The index of its message, if the part is one that a template may keep for the last answer alone."""
    is_enclosed: bool
    """The marks stand at both ends of `text`."""

    def is_in(self, rendering: str) -> bool:
        if not all(mark in rendering for mark in self.marks):
            return False
        between = rendering[rendering.find(self.marks[0]) : rendering.rfind(self.marks[1])]
        return not self.is_enclosed or self.text in between or _has_words(between, self.text)

    def loss_in(self, rendering: str) -> str:
        is_partly_there = self.is_enclosed and any(mark in rendering for mark in self.marks)
        return f"{'some of ' if is_partly_there else ''}{self.what} is not in the rendering"


def _has_words(rendering: str, text: str) -> bool:
    """Whether the text's words are there in their order: as they are, or as JSON or HTML escapes them."""
    at = 0
    for word in filter(None, _WORD.findall(text)):
        forms = (word, json.dumps(word)[1:-1], html.escape(word, quote=False))
        ends = [found + len(form) for form in forms if (found := rendering.find(form, at)) >= 0]
        if not ends:
            return False
        at = min(ends)
    return True


def find_drops(chats: Sequence[tuple[int, Chat, str]], render: Render) -> Iterator[tuple[int, Remark]]:
    """What is lost of each (index, conversation, its rendering), with that index."""
    doubtful = [(index, _Marked(chat), text) for index, chat, text in chats if not _is_all_there(chat, text)]
    renderings = render([(index, marked.chat) for index, marked, _ in doubtful])
    earlier = []
    for (index, marked, text), (marked_text, error) in zip(doubtful, renderings, strict=True):
        asked_again = set()
        for part in marked.parts:
            # A template that refuses the marks leaves only the text itself to look for.
            is_kept = part.is_in(marked_text) if error is None else part.text.strip() in text
            if is_kept:
                continue
            if part.reasoning_of in (None, len(marked.chat.messages) - 1):
                yield index, (part.code, part.loss_in(marked_text if error is None else text))
            elif part.code not in asked_again and part.reasoning_of is not None:
                asked_again.add(part.code)
                start = Chat(
                    marked.chat.side, marked.chat.messages[: part.reasoning_of + 1], marked.chat.variables
                )
                earlier.append((index, start, part))
    renderings = render([(index, start) for index, start, _ in earlier])
    for (index, _, part), (text, error) in zip(earlier, renderings, strict=True):
        if error is None and not part.is_in(text):
            yield index, (part.code, part.loss_in(text))


def find_null_losses(chats: Sequence[tuple[int, Chat, str]], render: Render) -> Iterator[tuple[int, Remark]]:
    """Recent transformers take a message's null fields out, and older ones do not. A row must suit both.

    A template that writes the calls only `if message.content is none` loses them once that null is gone.
    """
    changed = [
        (index, Chat(chat.side, list(map(_without_nulls, chat.messages)), chat.variables))
        for index, chat, _ in chats
        if any(value is None for message in chat.messages for value in message.values())
    ]
    when = "once transformers has taken the null fields out"
    rendered = []
    for (index, chat), (text, error) in zip(changed, render(changed), strict=True):
        if error is None:
            rendered.append((index, chat, text))
        else:
            yield index, ("TEMPLATE_REFUSED", f"{when}: {error}")
    for index, (code, detail) in find_drops(rendered, render):
        yield index, (code, f"{detail}, {when}")


def _without_nulls(message: Message) -> Message:
    return {key: value for key, value in message.items() if value is not None}


def find_misprints(chats: Sequence[tuple[int, Chat, str]], render: Render) -> Iterator[tuple[int, Remark]]:
    """A template that expects text prints any other content as Python does: `None`, or `[{'type': ...`."""
    with_none = []
    for index, chat, text in chats:
        nulls = []
        for at, message in enumerate(chat.messages):
            content = message.get("content", "")
            if content is None:
                nulls.append(at)
            elif isinstance(content, list) and _has_printed_part(message, text):
                detail = f"the parts of {describe(at, message)} are written as a list"
                yield index, ("CONTENT_MISPRINTED", detail)
        if nulls and "None" in text:
            blanked = [
                {**each, "content": ""} if at in nulls else each for at, each in enumerate(chat.messages)
            ]
            with_none.append((index, Chat(chat.side, blanked, chat.variables), text, nulls[0]))
    renderings = render([(index, chat) for index, chat, _, _ in with_none])
    for (index, chat, text, at), (other, _) in zip(with_none, renderings, strict=True):
        has_more_nones = text.count("None") > other.count("None")
        if has_more_nones and _without_none_and_spaces(text) == _without_none_and_spaces(other):
            detail = f'the null content of {describe(at, chat.messages[at])} is "None" to older transformers'
            yield index, ("CONTENT_MISPRINTED", detail)


def _has_printed_part(message: Message, rendering: str) -> bool:
    """A tool's result may be a list of any values, which are meant to be printed. A text part is not."""
    parts = message["content"]
    if kind_of(message) == "tool":
        parts = [part for part in parts if texts_of([part]) and part.get("type") == "text"]
    return any(part and repr(part) in rendering for part in parts)


def find_quoted_calls(chats: Sequence[tuple[int, Chat, str]], render: Render) -> Iterator[tuple[int, Remark]]:
    """OpenAI gives a call's arguments as JSON text. A template that expects an object quotes it."""
    doubtful = [
        (index, chat, text)
        for index, chat, text in chats
        if '{\\"' in text or "{\\n" in text or '"{}"' in text
        if any(message.get("tool_calls") for message in chat.messages)
    ]
    parsed = [
        (index, Chat(chat.side, list(map(_with_objects, chat.messages)), chat.variables))
        for index, chat, _ in doubtful
    ]
    for (index, _, text), (other, error) in zip(doubtful, render(parsed), strict=True):
        if error is None and any(text.count(sign) > other.count(sign) for sign in ('\\"', '"{}"')):
            detail = "a call's arguments are JSON text, which is written as one quoted string"
            yield index, ("CONTENT_MISPRINTED", detail)


def _with_objects(message: Message) -> Message:
    """The message with its calls' arguments parsed. The reader has checked that they are JSON."""
    calls = []
    for call in message.get("tool_calls") or ():
        function = function_of(call)
        if isinstance(arguments := function.get("arguments"), str) and arguments:
            function = function | {"arguments": json.loads(arguments)}
        calls.append(_with_function(call, function))
    return {**message, "tool_calls": calls} if calls else message


def _without_none_and_spaces(text: str) -> str:
    return "".join(text.replace("None", "").split())


def _is_all_there(chat: Chat, text: str) -> bool:
    """The fast path, for a conversation of nothing but texts, which the rendering has one after another.

    A short text may also stand in the template's own words or in another message, so it needs its marks.
    """
    if chat.variables["tools"]:
        return False
    contents = []
    for message in chat.messages:
        content = message.get("content")
        if len(message) > 2 or message["role"] not in _PLAIN_ROLES or not isinstance(content, str):
            return False
        contents.append(content.strip())
    if min(map(len, contents), default=0) < _SURE_LENGTH:
        return False
    at = 0
    for message, content in zip(chat.messages, contents, strict=True):
        if message["role"] == "system":
            # Some templates move it into the last question.
            if text.count(content) < sum(other.count(content) for other in contents):
                return False
        elif (at := text.find(content, at)) < 0:
            return False
        else:
            at += len(content)
    return True


class _Marked:
    """A copy of a conversation with marks in it, and the part that each pair of marks stands for."""

    def __init__(self, chat: Chat) -> None:
        self.parts: list[_Part] = []
        prompts = (each.get("content") for each in chat.messages if kind_of(each) == "system")
        self._system = "".join(text for content in prompts for text in texts_of(content))
        messages = [self._message(index, message) for index, message in enumerate(chat.messages)]
        tools = chat.variables["tools"] and [self._tool(tool) for tool in chat.variables["tools"]]
        self.chat = Chat(chat.side, messages, chat.variables | {"tools": tools})

    def _marks(
        self, code: str, what: str, text: str, reasoning_of: int | None = None, is_enclosed: bool = False
    ) -> tuple[str, str]:
        marks = f"Zq{len(self.parts)}a", f"Zq{len(self.parts)}b"
        self.parts.append(_Part(code, what, text, marks, reasoning_of, is_enclosed))
        return marks

    def _text(self, text: str, code: str, what: str, reasoning_of: int | None = None) -> str:
        """A mark at each end also shows a text that is cut short."""
        if not text.strip():
            return text
        first, last = self._marks(code, what, text, reasoning_of, is_enclosed=True)
        return f"{first} {text} {last}"

    def _message(self, index: int, message: Message) -> Message:
        name, marked = describe(index, message), dict(message)
        content, calls = message.get("content"), message.get("tool_calls")
        # gpt-oss takes the text beside a call for reasoning.
        as_content = "CONTENT_DROPPED", f"the text of {name}", index if calls else None
        as_reasoning = "REASONING_DROPPED", f"the reasoning of {name}", index
        if isinstance(content, str) and message["role"] == "assistant" and _END_OF_REASONING in content:
            thought, end, answer = content.rpartition(_END_OF_REASONING)
            before, start, thought = thought.rpartition("<think>")
            # A template that splits at the tags loses what stands before the last block.
            before = self._text(before, *as_content[:2], index)
            marked["content"] = (
                before + start + self._text(thought, *as_reasoning) + end + self._text(answer, *as_content)
            )
        elif isinstance(content, str):
            marked["content"] = self._text(content, *as_content)
        elif isinstance(content, list):
            marked["content"] = [
                self._item(item, message, *(as_reasoning if _type_of(item) in REASONING else as_content))
                for item in content
            ]
        elif isinstance(content, dict):
            first, last = self._marks(*as_content[:2], "")
            marked["content"] = content | {first: last}
        elif isinstance(content, int | float):
            marked["content"] = self._item(content, message, *as_content)
        # A message may have the same reasoning under several names, of which a template reads one.
        if keys := [key for key in REASONING if isinstance(message.get(key), str) and message[key].strip()]:
            marked |= dict.fromkeys(keys, self._text(message[keys[0]], *as_reasoning))
        if calls:
            marked["tool_calls"] = [self._call(call, name) for call in calls]
        elif isinstance(old := message.get("function_call"), dict) and isinstance(old.get("name"), str):
            marked["function_call"] = self._call(old, name)
        return marked

    def _item(self, item: Any, message: Message, code: str, what: str, reasoning_of: int | None) -> Any:
        """A part of a content that is a list, or any value of a tool's result."""
        if isinstance(item, str):
            return self._text(item, code, what, reasoning_of)
        if texts_of([item]):
            return item | {"text": self._text(item["text"], code, what, reasoning_of)}
        # A record in a tool's result is no image, although one of its fields may be named so.
        is_record = kind_of(message) == "tool" and isinstance(item, dict) and len(item) > 1
        is_medium = medium_of(item) and not (is_record and "type" not in item)
        # In place of these, a template writes a placeholder or the definition of a tool.
        if is_medium or _type_of(item) == "tool_reference":
            return item
        # A template may write only one field of a record, as GLM does `output`, so all get the same mark.
        mark = f"70707{len(self.parts)}70707"
        marked = _with_values(item, mark)
        if mark in repr(marked):
            self.parts.append(_Part(code, what, "", (mark, mark), reasoning_of, is_enclosed=False))
        return marked

    def _call(self, call: dict[str, Any], message_name: str) -> dict[str, Any]:
        function = function_of(call)
        name, arguments = function["name"], function.get("arguments")
        first, last = self._marks("TOOL_CALL_DROPPED", f"the call of {name:.60} in {message_name}", name)
        if isinstance(arguments, str) and arguments.strip() not in ("", "{}"):
            changes = {"name": name + first, "arguments": json.dumps({"x": last})}
        elif isinstance(arguments, dict) and arguments:
            changes = {"name": name + first, "arguments": arguments | {"x": last}}
        else:
            changes = {"name": name + first + last}
        return _with_function(call, function | changes)

    def _tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        function = function_of(tool)
        if not (isinstance(function, dict) and isinstance(name := function.get("name"), str)):
            return tool
        if re.search(f"""["']name["']: ?["']{re.escape(name)}["']""", self._system):
            # The system prompt has the definition already, as in Hermes' data.
            return tool
        marks = self._marks("TOOLS_DROPPED", f"the definition of {name:.60}", name)
        return _with_function(tool, function | {"name": name + "".join(marks)})


def _type_of(item: object) -> object:
    return item.get("type") if isinstance(item, dict) else None


def _with_values(value: Any, digits: str, depth: int = _MARKED_DEPTH) -> Any:
    """The value with these digits for each text and number in it. It keeps the types that templates test."""
    if isinstance(value, dict) and depth:
        return {
            key: each if key == "type" else _with_values(each, digits, depth - 1)
            for key, each in value.items()
        }
    if isinstance(value, list) and depth:
        return [_with_values(each, digits, depth - 1) for each in value]
    if isinstance(value, int | float):
        return int(digits)
    return value and digits


def _with_function(call: dict[str, Any], function: dict[str, Any]) -> dict[str, Any]:
    return call | {"function": function} if call.get("function") else function
