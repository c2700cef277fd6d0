"""Chat formats written twice: as a template for the audit, and as pieces whose roles are known."""

import json
from collections.abc import Callable
from typing import NamedTuple

import tokenizers

from tests.sft_audit.helpers import EXAMPLES, X


class Format(NamedTuple):
    template: str
    markers: str
    """The added tokens, with spaces between them."""
    turn: Callable[[str, str], tuple[str, str, str]]
    """From a role and its text to the turn's header, body and ending."""
    bos: str = ""
    eos: str = "<eos>"


def _each(body):
    """A loop over the messages, with a message's reasoning and tool calls worked into `text`."""
    return (
        "{% for m in messages %}{% set text %}"
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
        "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
        "{% endset %}" + body + "{% endfor %}"
    )


def _chatml(role, text):
    if role == "tool":
        return "<|im_start|>user\n", f"<tool_response>\n{text}\n</tool_response>", "<|im_end|>\n"
    return f"<|im_start|>{role}\n", text, "<|im_end|>\n"


def _mistral(role, text):
    name = {"system": "SYSTEM_PROMPT", "user": "INST", "tool": "TOOL_RESULTS"}.get(role)
    return (f"[{name}]", text, f"[/{name}]") if name else ("", text, "</s>")


_THINKING = " <think> </think> <tool_call> </tool_call>"
FORMATS = {
    "chatml": Format(
        _each(
            "{% if m.role == 'tool' %}<|im_start|>user\n<tool_response>\n{{ text }}\n</tool_response>"
            "{% else %}<|im_start|>{{ m.role }}\n{{ text }}{% endif %}<|im_end|>\n"
        )
        + "{% if add_generation_prompt %}<|im_start|>assistant\n"
        "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}",
        "<|im_start|> <|im_end|>" + _THINKING,
        _chatml,
        eos="<|im_end|>",
    ),
    "llama": Format(
        "{{ bos_token }}"
        + _each(
            "<|start_header_id|>{{ 'ipython' if m.role == 'tool' else m.role }}<|end_header_id|>\n\n"
            "{% generation %}{{ text }}<|eot_id|>{% endgeneration %}"
        ),
        "<|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|>" + _THINKING,
        lambda role, text: (
            f"<|start_header_id|>{'ipython' if role == 'tool' else role}<|end_header_id|>\n\n",
            text,
            "<|eot_id|>",
        ),
        bos="<|begin_of_text|>",
    ),
    "gemma": Format(
        "{{ bos_token }}"
        + _each(
            "{% if not loop.previtem or loop.previtem.role != 'system' %}"
            "<start_of_turn>{{ {'assistant': 'model', 'tool': 'tool'}.get(m.role, 'user') }}\n{% endif %}"
            "{{ text }}{{ '\n\n' if m.role == 'system' else '<end_of_turn>\n' }}"
        ),
        "<start_of_turn> <end_of_turn>",
        lambda role, text: (
            f"<start_of_turn>{'model' if role == 'assistant' else role}\n",
            text,
            "<end_of_turn>\n",
        ),
        bos="<bos>",
    ),
    "mistral": Format(
        "{{ bos_token }}"
        + _each(
            "{% set name = {'system': 'SYSTEM_PROMPT', 'user': 'INST', 'tool': 'TOOL_RESULTS'}.get(m.role) %}"
            "{% if name %}[{{ name }}]{{ text }}[/{{ name }}]{% else %}{{ text }}{{ eos_token }}{% endif %}"
        ),
        "[INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_RESULTS] [/TOOL_RESULTS]" + _THINKING,
        _mistral,
        bos="<s>",
        eos="</s>",
    ),
    "unterminated": Format(
        "{{ bos_token }}" + _each("<|{{ m.role }}|>{{ text }}"),
        "<|system|> <|user|> <|assistant|> <|tool|> <|other|>",
        lambda role, text: (f"<|{role}|>", text, ""),
        bos="<sop>",
    ),
}


def _plain(headers, endings):
    """A format whose markers are ordinary text, from each role's header and ending."""
    body = "{{ headers[m.role] }}{{ m.content }}{{ endings[m.role] }}"
    template = (
        f"{{% set headers = {json.dumps(headers)} %}}{{% set endings = {json.dumps(endings)} %}}"
        + "{% for m in messages if m.role in headers %}"
        + body
        + "{% endfor %}"
    )
    return Format(template, "<s>", lambda role, text: (headers[role], text, endings[role]), eos="</s>")


PLAIN_FORMATS = {
    "llama2": _plain({"user": "<s>[INST] ", "assistant": " "}, {"user": " [/INST]", "assistant": " </s>"}),
    "zephyr": _plain(
        {role: f"<|{role}|>\n" for role in ("system", "user", "assistant")},
        dict.fromkeys(("system", "user", "assistant"), "</s>\n"),
    ),
    "alpaca": _plain(
        {"system": "", "user": "### Instruction:\n", "assistant": "### Response:\n"},
        {"system": "\n\n", "user": "\n\n", "assistant": "</s>\n\n"},
    ),
}


def load_tokenizer(text):
    """From tokenizers 1.0 on, it is the compiled tokenizer that encodes."""
    tokenizer = tokenizers.Tokenizer.from_str(text)
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


class Chats:
    """A tokenizer's folder, and rows in its format."""

    def __init__(self, folder, format, pad="<pad>", model="bytes", **config):
        self.folder, self.format = folder, format
        added = ["<unk>", "<pad>", format.eos, *format.bos.split(), *format.markers.split()]
        spec = json.loads((EXAMPLES / "tokenizer" / "tokenizer.json").read_text("utf-8"))
        _MODELS[model](spec)
        vocabulary = spec["model"]["vocab"]
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        spec["added_tokens"] = [
            {"id": vocabulary.setdefault(text, len(vocabulary)), "content": text, "special": True, **flags}
            for text in dict.fromkeys(added)
        ]
        config = {"chat_template": format.template, "eos_token": format.eos, "pad_token": pad} | config
        bos = format.bos or ("<s>" if "<s>" in added else None)
        config |= {"unk_token": "<unk>", "bos_token": bos and {"content": bos}}
        folder.mkdir(exist_ok=True)
        (folder / "tokenizer.json").write_text(json.dumps(spec))
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        self._tokenizer = load_tokenizer(json.dumps(spec))
        self._added = {token["id"] for token in spec["added_tokens"]}
        self.pad = vocabulary[pad]

    def encode(self, text):
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def encode_with_offsets(self, text):
        """The ids, and each one's range in the text, which the library does not give from version 1.0 on."""
        ids, offsets, done = self.encode(text), [], 0
        for id in ids:
            # After another token, it keeps its leading space.
            piece = self.decode([self.pad, id]).removeprefix(self.decode([self.pad]))
            if not text.startswith(piece, done):
                piece = piece.removeprefix(" ")  # SentencePiece put it there.
            assert text.startswith(piece, done)
            offsets.append((done, done + max(len(piece), 1)))
            done += len(piece)
        return ids, offsets

    def decode(self, ids):
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def is_added(self, id):
        return id in self._added

    def marked(self, text):
        """A row from text in which «» enclose what is trained."""
        pieces = [self.encode(piece) for piece in text.replace("»", "«").split("«")]
        labels = [id if index % 2 else X for index, piece in enumerate(pieces) for id in piece]
        return {"input_ids": [id for piece in pieces for id in piece], "labels": labels}

    def chat(self, *turns):
        """A healthy row of (role, text) turns, and each token's role."""
        if self.format in PLAIN_FORMATS.values():
            return self._chat_as_one_text(turns)
        ids, labels, roles = [], [], []
        for role, text in turns:
            header, body, ending = self.format.turn(role, text)
            own = self.encode(self.format.bos * (not ids) + header + body + ending)
            masked = len(self.encode(header)) if role == "assistant" else len(own)
            ids, labels, roles = ids + own, labels + [X] * masked + own[masked:], roles + [role] * len(own)
        return {"input_ids": ids, "labels": labels}, roles

    def stopped(self, row):
        """The row, with a trained EOS after it if the format ends answers with nothing."""
        eos = [] if self.format.turn("assistant", "")[2] else self.encode(self.format.eos)
        return {name: values + eos for name, values in row.items()}

    def _chat_as_one_text(self, turns):
        """Tokens reach across the edges of plain-text turns. Each has the role of its last character."""
        text, owners = "", []
        for role, content in turns:
            header, body, ending = self.format.turn(role, content)
            text += header + body + ending
            owners += [(role, False)] * len(header) + [(role, role == "assistant")] * len(body + ending)
        ids, offsets = self.encode_with_offsets(text)
        roles, trained = zip(*(owners[end - 1] for _, end in offsets), strict=True)
        labels = [id if is_trained else X for id, is_trained in zip(ids, trained, strict=True)]
        return {"input_ids": ids, "labels": labels}, list(roles)


def _sentence_pieces(spec):
    """Single characters, with a space put before each stretch of text."""
    characters = ["▁", "\n", *map(chr, range(33, 127))]
    spec["model"] |= {
        "vocab": {text: id for id, text in enumerate(characters)},
        "merges": [],
        "unk_token": "<unk>",
    }
    spec["pre_tokenizer"] = spec["decoder"] = {
        "type": "Metaspace",
        "replacement": "▁",
        "prepend_scheme": "always",
        "split": True,
    }


def _words(spec):
    """A few whole words, no white space, and one id for every other word."""
    words = ["system", "user", "assistant", "ipython", "model", "tool", "Lima"]
    spec["model"] = {
        "type": "WordLevel",
        "vocab": {text: id for id, text in enumerate(words)},
        "unk_token": "<unk>",
    }
    spec["pre_tokenizer"], spec["decoder"] = {"type": "Whitespace"}, None


_MODELS = {"bytes": lambda spec: None, "pieces": _sentence_pieces, "words": _words}
