"""A tokenizer from a folder, the Hub or a transformers object. Neither torch nor transformers is imported."""

import json
import os
import re
from pathlib import Path
from typing import Any

from json_regress.plugin import Failure, Source
from json_regress_sft.templates.tokenizer import Settings, Tokenizer

_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "config.json",
    "chat_template.*",
]
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def find_folder(name: str) -> Source:
    """The folder that `--tokenizer` names, downloaded first if it is on the Hub."""
    if os.path.isdir(name):
        return Source.from_path("tokenizer", name)
    if os.path.exists(name) or not _HUB_NAME.fullmatch(name):
        raise Failure("usage_error", f"{name}: the tokenizer must be a folder or a name on the Hub")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class Quiet(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    try:
        folder = snapshot_download(name, allow_patterns=_FILES, tqdm_class=Quiet)
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        message = f"{name}: no such folder, and the tokenizer could not be fetched from the Hub: {cause}"
        raise Failure("io_error", message) from None
    return Source("tokenizer", name, Path(folder))


def read_settings(folder: Source) -> Settings:
    config = _read_object(folder, "tokenizer_config.json")
    template = read_text(file) if (file := _existing(folder, "chat_template.jinja")) else None
    template = (
        template
        or config.get("chat_template")
        or _read_object(folder, "chat_template.json").get("chat_template")
    )
    model = _read_object(folder, "config.json")
    sizes = (part.get("vocab_size") for part in (model.get("text_config"), model) if isinstance(part, dict))
    named = _named_tokens(_read_object(folder, "special_tokens_map.json")) | _named_tokens(config)
    return Settings(_default(template), named, next((size for size in sizes if type(size) is int), None))


def load(folder: Source, settings: Settings) -> Tokenizer:
    import tokenizers

    file = _existing(folder, "tokenizer.json")
    if file is None:
        raise folder.failure("invalid_input", "there is no tokenizer.json; save_pretrained writes one")
    text = read_text(file)
    try:
        return Tokenizer(tokenizers.Tokenizer.from_str(text), settings)
    except Exception as error:
        raise file.failure("invalid_input", f"this is not a tokenizer: {error}") from None


def adopt(tokenizer: Any) -> Tokenizer:
    """A copy of a transformers tokenizer, or of a processor's."""
    import tokenizers

    template = getattr(tokenizer, "chat_template", None)
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    if not hasattr(tokenizer, "backend_tokenizer"):
        kind = type(tokenizer).__name__
        raise Failure("usage_error", f"a {kind} is not a name, a folder or a fast transformers tokenizer")
    settings = Settings(
        _default(template or tokenizer.chat_template), _named_tokens(tokenizer.special_tokens_map), None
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


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    texts = {
        name: value.get("content") if isinstance(value, dict) else value for name, value in config.items()
    }
    return {name: text for name, text in texts.items() if name.endswith("_token") and isinstance(text, str)}


def _default(template: Any) -> str | None:
    """The one template, or the default among named ones."""
    if isinstance(template, list):
        template = {entry.get("name"): entry.get("template") for entry in template if isinstance(entry, dict)}
    if isinstance(template, dict):
        template = template.get("default")
    return template if isinstance(template, str) and template else None
