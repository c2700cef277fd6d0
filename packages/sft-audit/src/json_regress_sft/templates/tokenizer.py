"""A tokenizer with its chat template and special ids, over either API of the tokenizers library."""

import dataclasses
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec

from json_regress_sft.runs import Ints
from json_regress_sft.templates.grammar import SpecialIds
from json_regress_sft.templates.literals import Spellings

SPECIAL_NAMES = ("bos_token", "eos_token", "pad_token")
_BARRED = re.compile("<[|\uff5c].+[|\uff5c]>")
_RARE = "\ua66e"
"""A letter that no vocabulary has. Without tokens for bytes, it shows which is the unknown token."""
_BROKEN = "\ufffd"
"""What part of a character decodes to."""
_CHARACTER_BYTES = 4
_MAX_PENDING = 32


class AddedToken(msgspec.Struct, frozen=True):
    """A token that is never split, as the tokenizer's files describe it."""

    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = True


@dataclass(frozen=True)
class Settings:
    """What stands beside `tokenizer.json`."""

    templates: dict[str, str]
    """The `default` chat template, and any `tool_use` one for conversations that are given tools."""
    named_tokens: dict[str, str]
    """The text of `bos_token` and its like."""
    vocab_size: int | None = None
    model_ids: dict[str, int] = field(default_factory=dict)
    """The ids that the model's config has for those of `SPECIAL_NAMES` that the tokenizer does not name."""
    added_tokens: tuple[AddedToken, ...] = ()


class Tokenizer:
    """Encodes, decodes, and tells which ids are special. `loading.py` makes one."""

    def __init__(self, backend: Any, settings: Settings) -> None:
        """`backend` is a `tokenizers.Tokenizer` that this object may change."""
        self._uncompiled = backend
        padding_token = backend.padding["pad_token"] if isinstance(backend.padding, dict) else None
        if hasattr(backend, "compile"):
            # From tokenizers 1.0 on, it is the compiled tokenizer that encodes and decodes.
            backend.padding = backend.truncation = None
            backend = backend.compile()
            added = backend.added_tokens
        else:
            backend.no_padding()
            backend.no_truncation()
            added = backend.get_added_tokens_decoder()
        self._backend = backend
        self.settings = settings
        self.size = int(backend.get_vocab_size())
        fallbacks = {
            name: backend.id_to_token(id) for name, id in settings.model_ids.items() if id < self.size
        }
        if padding_token is not None:
            fallbacks["pad_token"] = padding_token
        self.named_tokens = {name: text for name, text in fallbacks.items() if text} | settings.named_tokens
        self._added_contents = {id: added[id].content for id in added}
        self._added_texts = set(self._added_contents.values())
        self.special_ids = SpecialIds(*map(self._named, SPECIAL_NAMES))
        # GPT-2 names its EOS as the unknown token too, although it has a token for every byte.
        unknown = self._named("unk_token")
        if unknown is None and _RARE not in self.decode(ids := list(self.encode(_RARE))) and ids:
            unknown = ids[-1]
        self.unknown = None if unknown == self.special_ids.eos else unknown
        self.added = frozenset(id for id in added if added[id].content.strip()) - {self.unknown}
        """The ids that no ordinary text is split into, so that they can mark a turn."""
        self.control = frozenset(id for id in self.added if added[id].special)
        self.reserved = self.control | {id for id in self.added if _BARRED.fullmatch(added[id].content)}
        """With those that are written as control tokens are. DeepSeek does not mark its own as special."""

    @cached_property
    def text_ends(self) -> frozenset[int]:
        """The EOS, and an unknown token that is one by its name, as SmolLM2's `<|endoftext|>` is."""
        unknown = self.unknown
        is_end = unknown is not None and "endoftext" in (self._backend.id_to_token(unknown) or "")
        return frozenset(id for id in (self.special_ids.eos, unknown if is_end else None) if id is not None)

    def id_of(self, token: str) -> int | None:
        id: int | None = self._backend.token_to_id(token)
        return id

    def lacks(self, tokens: Iterable[AddedToken]) -> list[AddedToken]:
        """Those that are not added tokens yet, each once."""
        missing: dict[str, AddedToken] = {}
        for token in tokens:
            if token.content not in self._added_texts:
                missing.setdefault(token.content, token)
        return list(missing.values())

    def encode(self, text: str) -> tuple[int, ...]:
        return tuple(self._backend.encode(text, add_special_tokens=False).ids)

    def encode_batch(self, texts: list[str], add_special_tokens: bool = False) -> list[list[int]]:
        """The ids of each text. The library shares the texts among its own threads."""
        encode = getattr(self._backend, "encode_batch_fast", None) or self._backend.encode_batch
        return [encoding.ids for encoding in encode(texts, add_special_tokens=add_special_tokens)]

    def __reduce__(self) -> tuple[Any, ...]:
        # The named tokens go too, since one of them may have come from the backend's padding.
        return _rebuild, (
            self._description,
            dataclasses.replace(self.settings, named_tokens=self.named_tokens),
        )

    @cached_property
    def _description(self) -> bytes:
        return str(self._uncompiled.to_str()).encode()

    def gives_back(self, texts: list[list[int]]) -> list[bool]:
        """For each list of ids, whether it is how its own text is encoded."""
        known = [ids if 0 <= min(ids) <= max(ids) < self.size else [] for ids in texts]
        again = self.encode_batch(list(map(self.decode, known)))
        return [actual == expected for actual, expected in zip(texts, again, strict=True)]

    def encoded_again(self, ids: list[int], after: int | None) -> list[int]:
        """How the text of these ordinary tokens is encoded after an added token, or else at the start.

        Where that cannot be known, as when they hold part of a character or decode to a word that the
        vocabulary lacks, the result is the same ids.
        """
        if after is not None and after not in self.added:
            return ids
        context = [] if after is None else [after]
        lead = self.decode(context)
        text = self.decode(context + ids).removeprefix(lead)
        if _BROKEN in text:
            return ids
        # SentencePiece may have put a space first, which it would now put there again.
        ways = [list(self.encode(lead + way))[len(context) :] for way in (text, text.removeprefix(" "))]
        if ids in ways or self.unknown in ways[0]:
            return ids
        return next((way for way in ways if way[:1] == ids[:1]), ways[0])

    def pieces(self, ids: list[int]) -> list[str | None]:
        """The text of each token, or None for an id that the tokenizer lacks.

        A token is decoded after the one before it, which keeps its leading space. A character that
        spans several tokens goes to the last of them, so a token's text may be empty.
        """
        texts: list[str | None] = []
        context: list[int] = []
        pending: list[int] = []
        given = ""
        known = [*map(self._has, ids), False]
        for at, id in enumerate(ids):
            if not known[at]:
                texts.append(None)
                continue
            pending.append(id)
            text = self.decode(context + pending).removeprefix(self.decode(context))
            is_broken = text.endswith(_BROKEN)
            if is_broken and known[at + 1] and len(pending) < _MAX_PENDING:
                # The next token may complete the last character.
                texts.append(text.rstrip(_BROKEN)[len(given) :])
                given += texts[-1] or ""
            else:
                texts.append(text[len(given) :])
                context, pending, given = [] if is_broken else pending, [], ""
        return texts

    def pieces_within(self, ids: Ints, start: int, stop: int) -> list[str | None]:
        """`pieces(ids)[start:stop]`, without decoding much more than that."""

        def starts_a_character(at: int) -> bool:
            known = list(itertools.takewhile(self._has, ids[at : at + _CHARACTER_BYTES].tolist()))
            return any(self.decode(known[:size])[:1] != _BROKEN for size in range(1, len(known) + 1))

        earlier = range(start - 1, max(start - _MAX_PENDING, -1), -1)
        first = next(filter(starts_a_character, earlier), max(start - 1, 0))
        return self.pieces(ids[first : stop + _CHARACTER_BYTES].tolist())[start - first : stop - first]

    def _has(self, id: int) -> bool:
        return 0 <= id < 1 << 32 and self._backend.id_to_token(id) is not None

    @cached_property
    def spaces(self) -> frozenset[int]:
        """The ids that spell only white space. Any of them may hold the line break that ends a header."""
        return self.spellings.blanks()

    @cached_property
    def spellings(self) -> Spellings:
        """What every id spells. The tokenizer must have an added token."""
        # One call decodes them all, each between two added tokens, where it keeps its leading space.
        divider = max(sorted(self.added), key=lambda id: len(self._added_contents[id]))
        content = self._added_contents[divider]
        ids = [divider] * (2 * self.size + 1)
        ids[1::2] = range(self.size)
        ordinary = next((id for id in range(self.size) if id not in self._added_contents), divider)
        for id in self._added_contents.keys() & range(self.size):
            ids[2 * id + 1] = ordinary
        texts = self.decode(ids).split(content)[1:-1]
        if len(texts) != self.size:
            # Some ordinary token has the divider's text in it.
            texts = [self.decode([divider, id, divider])[len(content) : -len(content)] for id in ids[1::2]]
        if self.decode([divider] * 2) != content * 2:
            # With no decoder, the library puts a space between any two tokens.
            texts = [text[1:-1] for text in texts]
        texts += [""] * (max(self._added_contents) + 1 - len(texts))
        for id, text in self._added_contents.items():
            texts[id] = text
        return Spellings.of(texts, self.added)

    def decode(self, ids: list[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))

    def _named(self, name: str) -> int | None:
        text = self.named_tokens.get(name)
        return None if text is None else self.id_of(text)


_rebuilt: list[tuple[bytes, Tokenizer]] = []


def _rebuild(description: bytes, settings: Settings) -> Tokenizer:
    """A worker gets the tokenizer with each task, and loads it only for the first."""
    import tokenizers

    for known, tokenizer in _rebuilt:
        if (known, tokenizer.settings) == (description, settings):
            return tokenizer
    tokenizer = Tokenizer(tokenizers.Tokenizer.from_str(description.decode()), settings)
    _rebuilt[:] = [(description, tokenizer)]
    return tokenizer
