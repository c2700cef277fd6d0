"""A tokenizer from a folder, the Hub or a transformers object. Neither torch nor transformers is imported.

A folder is read as transformers reads it, since that is what made the data:

- `tokenizer_config.json` names the special tokens, also in `extra_special_tokens` if that is an object.
- A config with no `added_tokens_decoder` is in the older layout, where `special_tokens_map.json` wins.
- A token that these files list and `tokenizer.json` lacks is added.
- For a token that no file names, transformers has a default in the tokenizer's class. The ids in the
  model's `config.json` stand in for those here. GPT-2's EOS is known only that way.
"""

import itertools
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from json_regress.plugin import Failure, Source
from json_regress_sft.templates.tokenizer import SPECIAL_NAMES, AddedToken, Settings, Tokenizer

HUB_ANSWER_SECONDS = 15.0
HUB_DOWNLOAD_SECONDS = 600.0
_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>\w[\w.-]*(/\w[\w.-]*)*))?")
_TEMPLATE_NAMES = ("default", "tool_use")
_SAVE = "save_pretrained(NEW_FOLDER), and pass that folder"
_CONVERSIONS = {
    "tekken.json": ", only Mistral's tekken.json. To convert it, install transformers and mistral-common, "
    "import convert_tekken_tokenizer from transformers.integrations.mistral, run "
    f"convert_tekken_tokenizer('tekken.json').{_SAVE}, with --chat-template if it has no template",
    "tokenizer.model": ", only tokenizer.model. To convert it, install transformers, sentencepiece and "
    f"protobuf (tiktoken for Llama 3), run AutoTokenizer.from_pretrained(FOLDER).{_SAVE}. "
    "That needs the model's tokenizer_config.json in the folder",
}


def find_folder(name: str) -> Source:
    """The folder that `--tokenizer` names. `NAME` or `NAME@REVISION` on the Hub is downloaded first."""
    if os.path.isdir(name):
        return Source.from_path("tokenizer", name)
    on_hub = _HUB_NAME.fullmatch(name)
    if os.path.exists(name) or not on_hub:
        raise Failure("usage_error", f"{name}: the tokenizer must be a folder or a name on the Hub")
    deadlines = {"answer_seconds": HUB_ANSWER_SECONDS, "download_seconds": HUB_DOWNLOAD_SECONDS}
    done = subprocess.run(
        [sys.executable, "-P", os.fspath(Path(__file__).with_name("hub.py"))],
        input=json.dumps(on_hub.groupdict() | deadlines).encode(),
        capture_output=True,
    )
    if done.returncode:
        answer = {"error": done.stderr.decode(errors="replace").strip().rpartition("\n")[2]}
    else:
        answer = json.loads(done.stdout)
    if "error" in answer:
        cause = f"no such folder, and the tokenizer could not be fetched from the Hub: {answer['error']}"
        raise Failure("io_error", f"{name}: {cause}")
    return Source("tokenizer", name, Path(answer["folder"]))


def read_settings(folder: Source) -> Settings:
    """Read everything in the folder but `tokenizer.json`, which is slow to load."""
    config = _read_object(folder, "tokenizer_config.json")
    if "added_tokens_decoder" in config:
        listed = _decoder_tokens(config["added_tokens_decoder"], folder)
    else:
        config |= _read_object(folder, "special_tokens_map.json")
        ids = _read_object(folder, "added_tokens.json")
        texts = sorted((text for text in ids if type(ids[text]) is int), key=ids.__getitem__)
        listed = [AddedToken(text, normalized=True, special=False) for text in texts]

    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    named = _named_tokens(config | extra if isinstance(extra, dict) else config)
    unnamed = list(extra.values()) if isinstance(extra, dict) else extra if isinstance(extra, list) else []
    special = [*named.values(), *filter(None, map(_token_text, unnamed))]

    model = _read_object(folder, "config.json")
    # A null says that there is no such token, whatever id the model's config has for it.
    model_ids = {name: _model_number(model, f"{name}_id") for name in SPECIAL_NAMES if name not in config}
    return Settings(
        templates=_read_templates(folder, config),
        named_tokens=named,
        vocab_size=_model_number(model, "vocab_size"),
        model_ids={name: id for name, id in model_ids.items() if id is not None and name not in named},
        added_tokens=(*listed, *map(AddedToken, special)),
    )


def load(folder: Source, settings: Settings) -> Tokenizer:
    """Load `tokenizer.json`, with the tokens that only the files beside it list."""
    import tokenizers

    file = _existing(folder, "tokenizer.json")
    if file is None:
        advice = (advice for name, advice in _CONVERSIONS.items() if _existing(folder, name))
        cause = next(advice, "; save_pretrained writes one")
        raise folder.failure("invalid_input", f"there is no tokenizer.json{cause}")
    text = read_text(file)
    try:
        tokenizer = Tokenizer(tokenizers.Tokenizer.from_str(text), settings)
        if missing := tokenizer.lacks(settings.added_tokens):
            # They go into the text, whose format is the same in every version of the library.
            description = json.loads(text)
            description["added_tokens"] += _numbered(missing, tokenizer)
            tokenizer = Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(description)), settings)
    except Exception as error:
        raise file.failure("invalid_input", f"this is not a tokenizer: {error}") from None
    return tokenizer


def adopt(tokenizer: Any) -> Tokenizer:
    """A copy of a transformers tokenizer, or of a processor's."""
    import tokenizers

    template = getattr(tokenizer, "chat_template", None)
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    if not hasattr(tokenizer, "backend_tokenizer"):
        kind = type(tokenizer).__name__
        raise Failure("usage_error", f"a {kind} is not a name, a folder or a fast transformers tokenizer")
    settings = Settings(
        _templates(template or tokenizer.chat_template), _named_tokens(tokenizer.special_tokens_map)
    )
    return Tokenizer(tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str()), settings)


def read_text(file: Source) -> str:
    """Text with line endings as transformers reads a template."""
    data = file.read_bytes()
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise file.failure("invalid_input", f"the text cannot be decoded: {error}") from None


def _existing(folder: Source, name: str) -> Source | None:
    file = folder.child(name)
    return file if file.path is not None and file.path.exists() else None


def _read_object(folder: Source, name: str) -> dict[str, Any]:
    file = _existing(folder, name)
    try:
        # transformers writes Infinity into some of these files, which only this parser takes.
        value = json.loads(read_text(file)) if file else {}
    except (ValueError, RecursionError) as error:
        raise folder.child(name).failure("invalid_json", str(error)) from None
    if not isinstance(value, dict):
        raise folder.child(name).failure("invalid_input", "this is not a JSON object")
    return value


def _token_text(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) and text else None


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    texts = {name: _token_text(token) for name, token in config.items() if name.endswith("_token")}
    return {name: text for name, text in texts.items() if text}


def _decoder_tokens(decoder: object, folder: Source) -> list[AddedToken]:
    try:
        tokens = msgspec.convert(decoder, dict[int, AddedToken], str_keys=True)
    except msgspec.ValidationError as error:
        file = folder.child("tokenizer_config.json")
        raise file.failure("invalid_input", f"added_tokens_decoder: {error}") from None
    return [tokens[id] for id in sorted(tokens)]


def _numbered(tokens: list[AddedToken], tokenizer: Tokenizer) -> Iterator[dict[str, Any]]:
    """Entries for `tokenizer.json`, each with its id in the vocabulary or else the next free one."""
    free = itertools.count(tokenizer.size)
    for token in tokens:
        id = tokenizer.id_of(token.content)
        yield {"id": next(free) if id is None else id, **msgspec.structs.asdict(token)}


def _model_number(config: dict[str, Any], key: str) -> int | None:
    """A size or an id from `config.json`. Of several ids, as `eos_token_id` may have, it is the first."""
    for part in (config.get("text_config"), config):
        value = part.get(key) if isinstance(part, dict) else None
        if isinstance(value, list) and value:
            value = value[0]
        if type(value) is int and value >= 0:
            return value
    return None


def _read_templates(folder: Source, config: dict[str, Any]) -> dict[str, str]:
    """Templates in files of their own take the place of all those in the configs."""
    files = {
        "default": _existing(folder, "chat_template.jinja"),
        "tool_use": _existing(folder, "additional_chat_templates/tool_use.jinja"),
    }
    in_files = _templates({name: read_text(file) for name, file in files.items() if file})
    return in_files or _templates(
        config.get("chat_template") or _read_object(folder, "chat_template.json").get("chat_template")
    )


def _templates(given: object) -> dict[str, str]:
    """The templates that transformers picks by itself, from one, a list of named ones or a dict."""
    if isinstance(given, list):
        given = {entry.get("name"): entry.get("template") for entry in given if isinstance(entry, dict)}
    named: dict[str, Any] = given if isinstance(given, dict) else {"default": given}
    return {name: named[name] for name in _TEMPLATE_NAMES if named.get(name) and isinstance(named[name], str)}
