"""From a row in any layout to its sides: one for a conversation, and two for a preference pair.

    {"instruction": "Add.", "input": "2, 2", "output": "4"}
    -> Chat(messages=[{"role": "user", "content": "Add.\\n2, 2"}, {"role": "assistant", "content": "4"}])

Messages that are already in OpenAI's form are checked, and reach the template exactly as they are.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from json_regress_sft.contract import IGNORE
from json_regress_sft.data import layouts
from json_regress_sft.data.layouts import Layout
from json_regress_sft.data.records import CONVERTERS, BadRow, shown
from json_regress_sft.data.rows import CHOSEN, DESIRABLE, IDS, NO_SIDE, REJECTED, UNDESIRABLE
from json_regress_sft.runs import Bools, Ints
from json_regress_sft.templates.literals import shared_start

Message = Mapping[str, Any]
REASONING = ("reasoning_content", "reasoning", "thinking")
"""The fields in which templates look for an answer's reasoning."""
CALLS = ("tool_calls", "tool_call", "function_calls", "function_call")
"""The fields whose name says that they call a tool."""
_QUESTIONS = ("question", "input")
_SPEAKERS = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}


class Chat(msgspec.Struct, gc=False):
    side: int
    messages: list[Message]
    variables: dict[str, Any]
    """What else the template gets: `tools`, and the row's `chat_template_kwargs`."""
    prompt_size: int = 0
    """How many of the messages are only a prompt, whose answers are not trained."""


class Text(msgspec.Struct, gc=False):
    side: int
    prompt: str
    completion: str


class Encoded(msgspec.Struct, gc=False):
    side: int
    ids: Ints
    trained: Bools | None = None
    """None where no column says which tokens are the answer."""
    attention: Ints | None = None


Side = Chat | Text | Encoded


def sides_of(row: Mapping[str, Any], layout: Layout) -> list[Side]:
    """Raises `BadRow`, which says what is malformed."""
    if layout.form == "ids":
        return list(_encoded(row, layout))
    if layout.form == "text":
        return list(_texts(row, layout))
    return list(_chats(row, layout))


def _parts(row: Mapping[str, Any], layout: Layout) -> list[tuple[int, str]]:
    """Each side, and the column that has its answer."""
    if layout.sides == "pair":
        return [(CHOSEN, "chosen"), (REJECTED, "rejected")]
    if layout.sides == "none":
        return [(NO_SIDE, "completion")]
    if not layout.is_raw and row["label"] not in (True, False):
        raise BadRow(f"label must be true or false, not {shown(row['label'])}")
    return [(DESIRABLE if row["label"] > 0 else UNDESIRABLE, "completion")]


def _encoded(row: Mapping[str, Any], layout: Layout) -> list[Encoded]:
    def ids(part: str, forms: Sequence[str] = layouts.ID_COLUMNS) -> Ints | None:
        column = layouts.ids_of(row, part, forms)
        return None if column is None else np.frombuffer(CONVERTERS[IDS](*column), np.int64)

    prompt, sides = ids("prompt"), []
    for side, part in _parts(row, layout):
        answer = ids(part)
        if answer is None:
            raise BadRow(f"there is no {part}_ids")
        if (labels := ids(part, ["{}_labels"])) is not None:
            # A side with labels of its own has its prompt in it, as in ORPO and CPO.
            if len(labels) != len(answer) or ((labels != answer) & (labels != IGNORE)).any():
                raise BadRow(f"{part}_labels must have each token of the side, or -100 in its place")
            sides.append(Encoded(side, answer, labels != IGNORE, ids(part, layouts.MASK_COLUMNS)))
        elif prompt is not None:
            whole = np.append(prompt, answer)
            sides.append(Encoded(side, whole, np.arange(len(whole)) >= len(prompt)))
        else:
            sides.append(Encoded(side, answer, attention=ids(part, layouts.MASK_COLUMNS)))
    return sides


def _texts(row: Mapping[str, Any], layout: Layout) -> list[Text]:
    answers = [(side, _text(row, column)) for side, column in _parts(row, layout)]
    if column := prompt_column(row):
        prompt = _text(row, column)
        system = _text(row, "system", required=False) if layout.sides != "none" else ""
        if system.strip() not in prompt:
            prompt = f"{system}\n{prompt}"
        return [Text(side, prompt, answer) for side, answer in answers]
    # With no prompt of its own, a pair's prompt is the words that its sides start with.
    shared = shared_start([answer for _, answer in answers])
    prompt = shared[: max(shared.rfind(" "), 0)]
    return [Text(side, prompt, answer[len(prompt) :]) for side, answer in answers]


def prompt_column(row: Mapping[str, Any]) -> str | None:
    """The column that has the prompt. Pairs such as Orca's have it in `question` or `input`."""
    if row.get("prompt") is not None:
        return "prompt"
    for name in _QUESTIONS:
        if isinstance(text := row.get(name), str):
            # Sides that have the question before they first differ are whole texts.
            sides = [side for part in ("chosen", "rejected") if isinstance(side := row.get(part), str)]
            if text not in shared_start(sides):
                return name
    return None


def _text(row: Mapping[str, Any], column: str, required: bool = True) -> str:
    value = row.get(column)
    if value is None and not required:
        return ""
    if not isinstance(value, str):
        raise BadRow(
            f"{column} must be text, not {shown(value)}" if column in row else f"there is no {column}"
        )
    try:
        value.encode()
    except UnicodeError:
        raise BadRow(f"{column} has half of a surrogate pair") from None
    return value


def _chats(row: Mapping[str, Any], layout: Layout) -> list[Chat]:
    variables = _variables(row)
    if layout == layouts.ALPACA:
        if "output" not in row:
            raise BadRow(
                "there is no output: name the answer output, or a pair's answers chosen and rejected"
            )
        answer = _message("assistant", _text(row, "output"))
        return [Chat(NO_SIDE, [*_alpaca_prompt(row), answer], variables)]
    if layout in (layouts.MESSAGES, layouts.SHAREGPT):
        return [Chat(NO_SIDE, _conversation(row), variables)]
    answers = [(side, _messages(row, column, "assistant")) for side, column in _parts(row, layout)]
    prompt = _prompt(row, [messages for _, messages in answers])
    if prompt and layout.sides != "none" and prompt[0]["role"] not in ("system", "developer"):
        prompt = _system(row) + prompt
    if prompt:
        return [Chat(side, prompt + messages, variables, len(prompt)) for side, messages in answers]
    # The prompt is then what the sides share, short of the answer that each ends with.
    pairs = zip(*(messages[:-1] for _, messages in answers), strict=False)
    size = 0
    for pair in pairs:
        if any(message != pair[0] for message in pair):
            break
        size += 1
    return [Chat(side, messages, variables, size) for side, messages in answers]


def _prompt(row: Mapping[str, Any], answers: list[list[Message]]) -> list[Message]:
    """What comes before the answers. Nothing does where each of them is a whole conversation."""
    if isinstance(row.get("prompt"), list):
        return _messages(row, "prompt", "user")
    # UltraFeedback and its like repeat the question as text beside the whole conversations.
    if all(messages and messages[0]["role"] != "assistant" for messages in answers):
        return []
    if row.get("prompt") is not None:
        return _messages(row, "prompt", "user")
    if row.get("instruction") is not None:
        return _alpaca_prompt(row)
    if row.get("conversations") is not None or layouts.has_open_conversation(row):
        return _conversation(row)
    column = next((name for name in _QUESTIONS if row.get(name)), None)
    return _messages(row, column, "user") if column else []


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _system(row: Mapping[str, Any]) -> list[Message]:
    system = _text(row, "system", required=False)
    return [_message("system", system)] if system else []


def _alpaca_prompt(row: Mapping[str, Any]) -> list[Message]:
    messages = _system(row)
    try:
        history = msgspec.convert(row.get("history") or [], list[tuple[str, str]])
    except msgspec.ValidationError as error:
        raise BadRow(f"history must be a list of [question, answer]: {error}") from None
    for question, answer in history:
        messages += [_message("user", question), _message("assistant", answer)]
    parts = _text(row, "instruction"), _text(row, "input", required=False)
    return [*messages, _message("user", "\n".join(filter(None, parts)))]


def _conversation(row: Mapping[str, Any]) -> list[Message]:
    column = next(name for name in layouts.CONVERSATIONS if row.get(name) is not None)
    messages = _messages(row, column)
    if not messages:
        raise BadRow(f"{column} is empty")
    # Only ShareGPT keeps its system prompt in a column.
    return messages if column == "messages" or messages[0]["role"] == "system" else _system(row) + messages


def _messages(row: Mapping[str, Any], column: str, role_of_text: str | None = None) -> list[Message]:
    """The column's messages. Given `role_of_text`, a text or a lone message stands for a list of one."""
    value = row.get(column)
    if role_of_text and isinstance(value, str):
        return [_message(role_of_text, value)]
    if role_of_text and isinstance(value, Mapping):
        value = [value]
    if not isinstance(value, list | tuple):
        cause = f"{column} must be a list of messages, not {shown(value)}"
        raise BadRow(cause if column in row else f"there is no {column}")
    messages = []
    for index, message in enumerate(value):
        try:
            messages.append(_checked(message))
        except BadRow as error:
            raise BadRow(f"{column}[{index}] {error}") from None
    return messages


def _checked(message: object) -> Message:
    if not isinstance(message, dict):
        raise BadRow(f"must be an object with a role and a content, not {shown(message)}")
    if "from" in message and message.get("role") is None:
        message = _from_sharegpt(message)
    role, content, calls = message.get("role"), message.get("content"), message.get("tool_calls")
    if not isinstance(role, str) or not role:
        raise BadRow("has no role" if role is None else f"has {shown(role)} for its role")
    if calls is not None:
        _check_calls(calls)
    if isinstance(content, list) and role != "tool":
        for part in content:
            if not isinstance(part, dict) or (
                part.get("type") == "text" and not isinstance(part.get("text"), str)
            ):
                raise BadRow(f"has {shown(part)} for a part of its content")
    elif content is None:
        # Only the template can say whether another field takes the content's place.
        if not other_fields(message):
            raise BadRow("has no content")
    elif not isinstance(content, str) and role != "tool":
        raise BadRow(f"has {shown(content)} for its content, which must be text or a list of parts")
    return message


def other_fields(message: Message) -> list[str]:
    """The fields that hold something, other than who speaks and the content."""
    return [key for key in message if key not in ("role", "name", "content") and not is_blank(message[key])]


def is_blank(value: object) -> bool:
    """Whether it is one of the ways in which datasets say that a row has no such thing."""
    if isinstance(value, str):
        return value.strip() in ("", "[]", "null")
    return value is None or (isinstance(value, list | tuple | dict) and not value)


def _check_calls(calls: object) -> None:
    if not isinstance(calls, list):
        raise BadRow(f"has {shown(calls)} for its tool_calls, which must be a list")
    for call in calls:
        function = function_of(call)
        if not (isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"]):
            raise BadRow("has a tool call with no name")
        if isinstance(arguments := function.get("arguments"), str) and arguments:
            _parsed(arguments, f"calls {function['name']:.60} with arguments that are")


def function_of(call: Any) -> Any:
    """The name and the rest of a tool or a call, which may be wrapped in `function` or not."""
    if isinstance(call, dict) and call.get("function"):
        return call["function"]
    return call


def _from_sharegpt(message: dict[str, Any]) -> dict[str, Any]:
    speaker, value = message["from"], message.get("value")
    if speaker == "function_call" and isinstance(value, str):
        calls = _parsed(value, "is a function_call whose value is")
        wrapped = [
            {"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])
        ]
        return {"role": "assistant", "content": "", "tool_calls": wrapped}
    others = {key: each for key, each in message.items() if key not in ("from", "value")}
    return others | {
        "role": _SPEAKERS.get(speaker, speaker) if isinstance(speaker, str) else speaker,
        "content": value,
    }


def _parsed(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadRow(f"{what} not JSON: {error}") from None


def _variables(row: Mapping[str, Any]) -> dict[str, Any]:
    keywords = row.get("chat_template_kwargs") or {}
    if not isinstance(keywords, dict):
        raise BadRow(f"chat_template_kwargs must be an object, not {shown(keywords)}")
    tools = keywords.get("tools", row.get("tools"))
    if isinstance(tools, str) and tools:
        tools = _parsed(tools, "tools is text that is")
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise BadRow(f"tools must be a list of objects, not {shown(tools)}")
    if tools and row.get("conversations") is not None:
        # ShareGPT lists bare functions, and templates expect them as OpenAI wraps them.
        tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return keywords | {"tools": tools or None}
