"""Probe conversations: rendered through the template, with the tokens of each message located.

Each message's text is a made-up word, its sentinel, which can be found again in what the template
writes. ChatML turns the probe `user: Uaqz, assistant: Aaqz` into

    <|im_start|>user\\nUaqz<|im_end|>\\n<|im_start|>assistant\\nAaqz<|im_end|>\\n

The two words are the probe's parts. The gap between them, and the tail after the last, are the
template's own, and are what `learn` reads.
"""

import datetime
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from json_regress_sft.contract import ASSISTANT, SYSTEM, TOOL, USER
from json_regress_sft.runs import Ints, offsets_of
from json_regress_sft.templates.grammar import Ids
from json_regress_sft.templates.renderer import Renderer, Rendering, TemplateStopped
from json_regress_sft.templates.tokenizer import Tokenizer
from json_regress_sft.templates.written_json import AWKWARD_DESCRIPTION

RENDER_SECONDS = 5


class Unlearnable(Exception):
    """Why the template gives no roles."""


class Part(NamedTuple):
    role: int
    start: int
    end: int


class Probe(NamedTuple):
    kind: str
    """What the conversation is there to show.

    plain       questions and answers
    asked       it ends with a question
    prompt      it ends with a question and the generation prompt
    call        it ends with a tool call
    result      it ends with a tool's result
    reasoning   its answer has reasoning
    other       any other conversation from which roles are learned
    variant     what else the template may write between messages; no role is learned from it
    spaced      its texts have white space at both ends; like the next two, it shows only a message's inside
    interior    reasoning and white space, wherever the template might leave them as they are
    form        the ways in which the parts of an answer follow one another; its parts are not located
    """
    ids: Ids
    parts: list[Part]

    @property
    def tail(self) -> Ids:
        return self.ids[self.parts[-1].end :]

    def gaps(self, before: int, after: int) -> Iterator[Ids]:
        """What the template wrote between a text of one role and the next, of another."""
        for first, second in itertools.pairwise(self.parts):
            if (first.role, second.role) == (before, after):
                yield self.ids[first.end : second.start]


# Each text is one word that no template writes, and they start with different letters.
_SENTINELS = {
    SYSTEM: ["Sysqz"],
    USER: ["Uaqz", "Vbqz", "Wcqz"],
    ASSISTANT: ["Aaqz", "Bbqz", "Ccqz", "Rrqz", "Kaqz", "Lbqz"],
    TOOL: ["Taqz", "Ybqz"],
}


SENTINEL = re.compile("|".join(f"(?i:{word})" for words in _SENTINELS.values() for word in words))
CALL_DETAIL = re.compile(r"find|look|seek|call0000.")
"""The names and ids of the probes' tool calls, which differ in real data as the sentinels do."""

Case = tuple[str, dict[str, Any]]
"""A probe's kind, and the variables that the template gets."""


def _say(role: str, text: str, **more: Any) -> dict[str, Any]:
    return {"role": role, "content": text, **more}


def _reasoning(text: str) -> dict[str, str]:
    """An answer's reasoning, under each name that templates read it from."""
    return dict.fromkeys(("reasoning_content", "reasoning", "thinking"), text)


def _case_with_tools() -> dict[str, Any]:
    """A question, a call, its result and an answer, with the definition of the tool."""
    return next(case for _, case in _tool_cases("find") if "tools" in case)


def _tool_cases(
    name: str, lead: str = "", as_text: bool = False, has_tool_template: bool = False
) -> Iterator[Case]:
    """Conversations that call the tool `name`, whose results start with `lead`.

    Templates differ on whether a call's arguments are an object or, with `as_text`, its JSON text.
    """
    calls = [
        {
            "type": "function",
            "id": f"call0000{index}",
            "function": {"name": name, "arguments": json.dumps({"x": word}) if as_text else {"x": word}},
        }
        for index, word in enumerate(["Kaqz", "Lbqz"])
    ]
    results = [
        _say("tool", lead + word, name=name, tool_call_id=call["id"])
        for call, word in zip(calls, _SENTINELS[TOOL], strict=True)
    ]
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
    tools = [{"type": "function", "function": {"name": name, "description": "x", "parameters": parameters}}]
    asked = [_say("user", "Uaqz"), _say("assistant", "", tool_calls=calls[:1])]
    answered = [_say("assistant", "Aaqz"), _say("user", "Vbqz"), _say("assistant", "Bbqz")]
    again = [_say("assistant", "Ccqz", tool_calls=calls[1:]), results[1]]
    cases: list[Case] = [
        ("call", {"messages": asked}),
        ("other", {"messages": [*asked, results[0], *again, answered[0]]}),
        ("other", {"messages": [*asked, results[0], again[0] | {"content": ""}, again[1], answered[0]]}),
        ("call", {"messages": asked, "builtin_tools": [name]}),
        ("result", {"messages": [*asked, results[0]]}),
        ("other", {"messages": [*asked, results[0], answered[0]], "tools": tools}),
        ("other", {"messages": [asked[0], _say("assistant", "", tool_calls=calls), *results, *answered]}),
    ]
    yield from cases
    if has_tool_template:
        # Only a conversation that is given tools reaches that template.
        yield from ((kind, variables | {"tools": tools}) for kind, variables in cases)


def _cases(has_tool_template: bool) -> Iterator[Case]:
    system = _say("system", "Sysqz")
    chat = [
        _say(role, word)
        for question, answer in zip(_SENTINELS[USER], _SENTINELS[ASSISTANT], strict=False)
        for role, word in (("user", question), ("assistant", answer))
    ]
    yield "plain", {"messages": chat}
    yield "plain", {"messages": chat[:2]}
    yield "plain", {"messages": [_say(turn["role"], "\n" + turn["content"]) for turn in chat]}
    yield "asked", {"messages": chat[:1]}
    for thinking in ({}, {"enable_thinking": True}, {"enable_thinking": False}):
        yield "prompt", {"messages": chat[:1], "add_generation_prompt": True, **thinking}
        yield "plain", {"messages": chat[:4], **thinking}
    yield "other", {"messages": [system, *chat[:4]]}
    yield "other", {"messages": [system, chat[0]]}
    reasoning = _reasoning("Rrqz")
    yield "reasoning", {"messages": [chat[0], _say("assistant", "Aaqz", **reasoning)]}
    for text in ("<think>\nRrqz\n</think>\n\nAaqz", "Aaqz\n<tool_call>\nKaqz\n</tool_call>"):
        yield "other", {"messages": [chat[0], _say("assistant", text)]}
    yield "other", {"messages": [*chat[:2], _say("tool", "Taqz"), chat[3]]}
    for name, lead, as_text in (("find", "", False), ("look", "\n", False), ("seek", "{", True)):
        yield from _tool_cases(name, lead, as_text, has_tool_template)
    # Gemma 4 writes reasoning only before a call.
    for kind, case in itertools.islice(_tool_cases("find"), 2):
        question, call, *rest = case["messages"]
        yield kind, {"messages": [question, call | reasoning, *rest]}
    with_tools = _case_with_tools()
    tools = with_tools["tools"]
    yield "other", with_tools | {"messages": with_tools["messages"] + chat[2:4]}
    yield "variant", {"messages": [system, *chat[:2]], "tools": tools}
    yield "variant", {"messages": [*chat[:2], system, *chat[2:4]]}
    yield "variant", {"messages": chat[1:4]}
    question, call, result, answer = with_tools["messages"]
    yield "variant", with_tools | {"messages": [question, call, result | {"content": ["Taqz"]}, answer]}
    yield "variant", with_tools | {"messages": [question, call, result | {"content": {"Taqz": 1}}, answer]}
    yield "variant", {"messages": [_say("system", ""), *chat[:2]]}
    yield "variant", {"messages": chat[:2], "model_identity": "Sysqz", "reasoning_effort": "low"}
    yield "variant", {"messages": chat[:2], "thinking": True}
    yield from _interior_cases(chat, system)
    yield from (("form", case) for case in _form_cases(chat, system, tools, has_tool_template))


def _interior_cases(chat: list[dict[str, Any]], system: dict[str, Any]) -> Iterator[Case]:
    """White space and reasoning in every place where the template might leave them as they are."""
    reasoning = _reasoning("\nRrqz\n")
    with_tools = _case_with_tools()
    for case in ({"messages": chat[:4]}, {"messages": [system, *chat[:4]]}, with_tools):
        spaced = [
            message | {"content": message["content"] and f"\n{message['content']}\n"}
            for message in case["messages"]
        ]
        yield "spaced", case | {"messages": spaced}
        for last in range(2, len(spaced) + 1):
            if spaced[last - 1]["role"] == "assistant":
                yield "interior", case | {"messages": [each | reasoning for each in spaced[:last]]}
    question, call = with_tools["messages"][:2]
    yield "interior", with_tools | {"messages": [question, call | reasoning | {"content": "\n"}]}
    for text in ("<think>Rrqz</think>Aaqz", "[THINK]Rrqz[/THINK]Aaqz", "[THINK]\nRrqz\n[/THINK]\nAaqz"):
        yield "interior", {"messages": [chat[0], _say("assistant", text)] * 2}


def _form_cases(
    chat: list[dict[str, Any]], system: dict[str, Any], tools: list[Any], has_tool_template: bool
) -> Iterator[dict[str, Any]]:
    """Each way in which the parts of an answer can follow one another. `learn_forms` knows these words."""
    reasoning = _reasoning("Rrqz")
    given = {"tools": tools} if has_tool_template else {}

    def step(*arguments: object, result: object = "Taqz", **more: Any) -> list[dict[str, Any]]:
        functions = [{"name": "Fnqz", "arguments": each} for each in arguments]
        calls = [{"type": "function", "id": "call00000", "function": each} for each in functions]
        answer = _say("assistant", "", tool_calls=calls) | more
        return [
            answer,
            *[_say("tool", "", name="Fnqz", tool_call_id="call00000") | {"content": result}] * len(calls),
        ]

    ends_in_text, ends_in_number = {"Keyaqz": 70707, "Keybqz": "Kaqz"}, {"Keyaqz": "Kaqz", "Keybqz": 70707}
    all_arguments: list[object] = [ends_in_text, ends_in_number, {}, json.dumps(ends_in_text)]
    steps = [step(ends_in_text, **more) for more in ({}, reasoning)]
    steps += [step(ends_in_text, content="Aaqz", **more) for more in ({}, reasoning)]
    for each in steps:
        for rest in (each[:1], [*each, *each, chat[1] | reasoning], [*each, *each, *chat[1:4]]):
            yield {"messages": [chat[0], *rest], **given}
    steps = [step(each) for each in all_arguments[1:]] + [step(each, each, each) for each in all_arguments]
    for each in [*steps, step(ends_in_text, result={"Taqz": 70707})]:
        spoken = [each[0] | {"content": "Aaqz"}, *each[1:]]
        yield {"messages": [chat[0], *each, *each, chat[1]], **given}
        yield {"messages": [chat[0], *spoken, chat[1]], **given}
    yield {"messages": [chat[0], *step({"Keyaqz": "Kaqz", "Keybqz": "Kaqz"})], "builtin_tools": ["Fnqz"]}
    unnamed = {"type": "function", "function": {"name": "Fnqz", "arguments": ends_in_text}}
    for count in (1, 2):
        bare = [_say("assistant", "", tool_calls=[unnamed] * count), *[_say("tool", "Taqz")] * count]
        yield {"messages": [chat[0], *bare, chat[1]], **given}
    for thinking in (True, False):
        switches = {"enable_thinking": thinking, "thinking": thinking}
        for start in ([], [system]):
            yield {
                "messages": [*start, chat[0], *step(ends_in_text), *chat[1:4]],
                "tools": tools * 2,
                **switches,
            }
        yield {"messages": [system, chat[0], chat[1] | reasoning], **switches}
    # Some templates write a broken definition for such a tool, and are then not held to the syntax.
    nested = {"type": "object", "properties": {"x": {"type": "array", "items": {"type": "string"}}}}
    awkward = tools[0]["function"] | {"description": AWKWARD_DESCRIPTION, "parameters": nested}
    yield {"messages": chat[:2], "tools": [tools[0] | {"function": awkward}]}
    yield {"messages": [chat[0], chat[1] | reasoning | {"content": ""}]}
    yield {"messages": [chat[0], _say("assistant", "Aaqz<think>Rrqz</think>Aaqz")]}


def render(templates: Mapping[str, str], named_tokens: Mapping[str, str]) -> list[tuple[str, str]]:
    """The kind and text of each probe that the template accepts; and each `literal` of its source."""
    if "default" not in templates:
        raise Unlearnable("the tokenizer has no chat template; pass one with --chat-template")
    kinds, cases = zip(*_cases("tool_use" in templates), strict=True)
    shared = {"add_generation_prompt": False, "tools": None, "documents": None, **named_tokens}
    forms = [shared | form for case in cases for form in (case, _with_content_in_parts(case))]
    # A fixed day keeps reports the same from one day to the next.
    with Renderer(templates, datetime.datetime(2025, 1, 1), RENDER_SECONDS) as renderer:
        try:
            *both, source = renderer.render([*forms, None])
        except TemplateStopped as stopped:
            raise Unlearnable(str(stopped)) from None
    results = list(map(_better_form, both[::2], both[1::2]))
    if results[0].error is not None:
        raise Unlearnable(f"the chat template failed on a plain conversation: {results[0].error}")
    texts = ((kind, each.text) for kind, each in zip(kinds, results, strict=True) if each.error is None)
    literals = (("literal", text) for text in json.loads(source.text or "[]"))
    return list(dict.fromkeys([*texts, *literals]))


def _with_content_in_parts(variables: dict[str, Any]) -> dict[str, Any]:
    """The same conversation, as the templates of multimodal models want it."""
    messages = [
        message | {"content": [{"type": "text", "text": message["content"]}]}
        for message in variables["messages"]
    ]
    return variables | {"messages": messages}


def _better_form(as_text: Rendering, in_parts: Rendering) -> Rendering:
    """The rendering that kept more of the messages, or else the one from plain text."""

    def kept(result: Rendering) -> int:
        return sum(word in result.text for words in _SENTINELS.values() for word in words)

    # A template that wants text may print a list as it is, which no real conversation looks like.
    printed_the_list = re.search(r"""type["']: ["']text""", in_parts.text)
    return in_parts if kept(in_parts) > kept(as_text) and not printed_the_list else as_text


def end_to_end(probes: Sequence[Probe]) -> tuple[Ints, Ints]:
    """The ids of all the probes in one array, and the offsets at which they start and the last one ends."""
    ids = np.concatenate([probe.ids for probe in probes])
    return ids, offsets_of(np.array([len(probe.ids) for probe in probes]))


def common_prefix(sequences: Sequence[Ids]) -> Ids:
    if not sequences:
        return ()
    first, last = min(sequences), max(sequences)
    differs = (index for index, (low, high) in enumerate(zip(first, last, strict=False)) if low != high)
    return first[: next(differs, len(first))]


def locate(kind: str, text: str, tokenizer: Tokenizer) -> Probe:
    """Find the tokens of each sentinel.

    A place in the text is as many tokens in as the text before it shares with the whole. That
    needs no offsets, which tokenizers 1.0 does not give, and no token to decode to its own text.
    """
    ids = tokenizer.encode(text)

    def index(place: int) -> int:
        return len(common_prefix([ids, tokenizer.encode(text[:place])]))

    places = ((role, text.find(word), word) for role, words in _SENTINELS.items() for word in words)
    parts = [Part(role, index(at), index(at + len(word))) for role, at, word in places if at >= 0]
    return Probe(kind, ids, sorted(parts, key=lambda part: part.start))
