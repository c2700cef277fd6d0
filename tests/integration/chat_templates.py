"""Tokenizers for real chat templates, and healthy rows that transformers renders with them."""

# DeepSeek's markers have full-width bars, and the prefixes here are of text, not of paths.
# ruff: noqa: RUF001, RUF071

import contextlib
import functools
import importlib.util
import json
import os
import re
from pathlib import Path

import tokenizers
import transformers

from tests.sft_audit.helpers import EXAMPLES, X


def package(name):
    return Path(importlib.util.find_spec(name).submodule_search_locations[0])


TRL_TEMPLATES = {path.stem: path for path in sorted((package("trl") / "chat_templates").glob("*.jinja"))}

_PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "A city."},
        "days": {"type": "integer", "description": "How many."},
    },
    "required": ["city"],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "get_weather", "description": "The forecast.", "parameters": _PARAMETERS},
    }
]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def _call(number, city):
    function = {"name": "get_weather", "arguments": {"city": city, "days": 2}}
    return {"type": "function", "id": f"abcdefgh{number}", "function": function}


def _result(number, content):
    return say("tool", content, name="get_weather", tool_call_id=f"abcdefgh{number}")


def _thought(text):
    return dict.fromkeys(("reasoning_content", "reasoning", "thinking"), text)


SYSTEM = say("system", "Answer as a pirate would, in 20 words.")
PERU = [say("user", "What is the capital of Peru?"), say("assistant", "The capital of Peru is Lima.")]
SUM = [say("user", "17 + 25?"), say("assistant", "42, naïvely 🙂")]
CODE = [
    say("user", '"Hi" in Python:\n\nUser: now'),
    say("assistant", '```python\nif a < b[0]:\n    print("Hi")\n```'),
]
_WEATHER = say("user", "Will it rain in Quito?")
_ASKS = say("assistant", "", tool_calls=[_call(1, "Quito")])
_DRY = say("assistant", "No, it stays dry.")
CONVERSATIONS = {
    "single": {"conversation": PERU},
    "system": {"conversation": [SYSTEM, *SUM]},
    "multi": {"conversation": [*CODE, *SUM, *PERU]},
    "system multi": {"conversation": [SYSTEM, *PERU, *CODE]},
    "no thinking": {"conversation": [*SUM, *PERU], "enable_thinking": False},
    "reasoning": {"conversation": [SUM[0], SUM[1] | _thought("Add the tens first.")]},
    "reasoning multi": {
        "conversation": [SUM[0], SUM[1] | _thought("Add."), PERU[0], PERU[1] | _thought("Easy.")]
    },
    "call": {"conversation": [_WEATHER, _ASKS], "tools": TOOLS},
    "tool": {
        "conversation": [SYSTEM, _WEATHER, _ASKS, _result(1, '{"rain": 0}'), _DRY, *SUM],
        "tools": TOOLS,
    },
    "two calls": {
        "conversation": [
            _WEATHER,
            _ASKS | {"tool_calls": [_call(1, "Quito"), _call(2, "Cusco")]},
            _result(1, "sunny"),
            _result(2, "17 degrees"),
            _DRY,
        ],
        "tools": TOOLS,
    },
    "two steps": {
        "conversation": [
            _WEATHER,
            _ASKS,
            _result(1, "sunny"),
            _ASKS | {"tool_calls": [_call(2, "Cusco")]},
            _result(2, "17 degrees"),
            _DRY,
        ],
        "tools": TOOLS,
    },
    "reasoned steps": {
        "conversation": [
            SYSTEM,
            _WEATHER,
            _ASKS | _thought("Try the tool."),
            _result(1, "sunny"),
            _ASKS | _thought("One more.") | {"tool_calls": [_call(2, "Cusco")]},
            _result(2, "17 degrees"),
            _DRY | _thought("Enough."),
        ],
        "tools": TOOLS,
    },
    "spoken steps": {
        "conversation": [
            *PERU,
            _WEATHER,
            _ASKS | {"content": "Let me check."},
            _result(1, "sunny"),
            say("assistant", "And nearby.", tool_calls=[_call(2, "Cusco")]),
            _result(2, "17 degrees"),
            _DRY,
        ],
        "tools": TOOLS,
    },
    "second call": {
        "conversation": [_WEATHER, _ASKS, _result(1, "sunny"), _ASKS | {"tool_calls": [_call(2, "Cusco")]}],
        "tools": TOOLS,
    },
    "unused tools": {"conversation": [*SUM, *PERU], "tools": TOOLS},
}


def _in_parts(messages):
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]


def render(template, special_tokens, conversation, **variables):
    """The text and the characters that the template marks as generated, as transformers gives them."""
    texts, marked = transformers.utils.chat_template_utils.render_jinja_template(
        [conversation],
        chat_template=template,
        return_assistant_tokens_mask="endgeneration" in template,
        **special_tokens,
        **variables,
    )
    return texts[0], marked[0] if marked else None


def renderings(template, special_tokens):
    """For each conversation that the template keeps whole: its text, and the characters to train.

    They are those that a template marks for TRL's `assistant_only_loss`. With any other template they are
    what follows the last generation prompt, as in TRL's prompt-and-completion data.
    """
    for name, variables in CONVERSATIONS.items():
        messages = variables["conversation"]
        wanted = [
            message["content"].split("\n")[0].strip('"') for message in messages if message["role"] != "tool"
        ]
        calls = [call["function"] for message in messages for call in message.get("tool_calls", ())]
        wanted += [re.findall("[a-z]+", each["content"])[0] for each in messages if each["role"] == "tool"]
        cities = [call["arguments"]["city"] for call in calls]
        for form in (messages, _in_parts(messages)):
            with contextlib.suppress(Exception):
                text, marked = render(template, special_tokens, **variables | {"conversation": form})
                asked = variables | {"conversation": form[:-1], "add_generation_prompt": True}
                prompt, _ = render(template, special_tokens, **asked)
                is_whole = all(word in text for word in wanted) and ("days" in text or not calls)
                is_whole &= all(text.count(city) > text.count(city + "?") for city in cities)
                is_whole &= '{"rain": 0}' not in str(messages) or text.count("rain") > 1
                if is_whole and "'type': 'text'" not in text:
                    yield name, text, marked or [(_completion_start(prompt, text), len(text))]
                    break


def _completion_start(prompt, text):
    """Where the last answer starts. A template may write earlier turns otherwise once another follows."""
    start = len(os.path.commonprefix([prompt, text]))
    last_text = max(prompt.rfind(words) for words in ("Peru?", "25?", "now", "Quito?", "sunny", "degrees"))
    if start > last_text:
        return start
    anchor = prompt[last_text : last_text + 3]
    at = text.rfind(prompt[last_text : last_text + 5] if text.count(anchor) > 1 else anchor)
    return at + len(os.path.commonprefix([prompt[last_text:], text[at:]]))


_MARKER = re.compile(
    r"<\|[\w▁]+\|>|<｜[^｜]+｜>|<\|\w+>|<\w+\|>|〈\|EOS\|〉|\[gMASK\]|<sop>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"
    r"|</?(?:think|tool_call|tool_response|assistant)>|<\|\"\|>"
)
_WRITTEN_BOS = ("<｜begin▁of▁sentence｜>", "<|begin_of_text|>", "〈|EOS|〉")
_NOT_SPECIAL = re.compile(r"</?(think|tool_call|tool_response)>")


def save_tokenizer(folder, backend, template, added, **special_tokens):
    backend = tokenizers.Tokenizer.from_str(backend)
    for text in dict.fromkeys([*special_tokens.values(), *added]):
        token = tokenizers.AddedToken(text, special=not _NOT_SPECIAL.fullmatch(text), normalized=False)
        (backend.add_special_tokens if token.special else backend.add_tokens)([token])
    folder.mkdir(exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(special_tokens | {"chat_template": template}))
    return backend


def healthy_rows(folder, template, vocabulary, plain=()):
    """Save a tokenizer for the template, and return a row for each conversation by its name.

    The real tokenizers are not at hand, so whatever looks like a marker is added to `vocabulary`, apart from
    the texts in `plain`.
    """
    special_tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    found = list(renderings(template, special_tokens))
    everything = "".join(text for _, text, _ in found)
    added = [text for text in _MARKER.findall(everything + template) if text not in plain]
    special_tokens["bos_token"] = next((text for text in _WRITTEN_BOS if everything.startswith(text)), "<s>")
    if everything.startswith("<|im_start|>User"):
        special_tokens["bos_token"] = "<|im_start|>"
    backend = save_tokenizer(folder, vocabulary, template, added, **special_tokens)
    rows = {}
    for name, text, trained in found:
        encoded = backend.encode(text, add_special_tokens=False)
        labels = [
            id if any(first < end <= last or first <= start < last for first, last in trained) else X
            for id, (start, end) in zip(encoded.ids, encoded.offsets, strict=True)
        ]
        rows[name] = {"id": name, "input_ids": encoded.ids, "labels": labels}
    return rows


@functools.cache
def small_vocabulary():
    spec = json.loads((EXAMPLES / "tokenizer" / "tokenizer.json").read_text("utf-8"))
    return json.dumps(spec | {"added_tokens": []})
