"""The JSON that stands in a turn's text with no tag to set it apart: definitions of tools, and some calls.

The probes show where a template lists the tools. Whatever stands in that place must be JSON:

    ... XML tags:\\n<tools>\\n{"name": "find", ...}\\n{"name": "look", ...}\\n</tools>\\n\\nFor each ...
    before                  a definition           another              after

Datasets write such JSON themselves too, so any layout that a library gives is taken.
"""

import ast
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

AWKWARD_DESCRIPTION = 'x "y'
"""A probe's tool has this one, to show whether the template escapes it."""
_LAYOUTS: tuple[dict[str, Any], ...] = ({}, {"separators": (",", ":")}, {"indent": 2}, {"indent": 4})
_JSON = json.JSONDecoder(strict=False)
_OPENING = re.compile(r"[{\[]")
_SEPARATOR = re.compile(r"[\s,]*")
_LOOKS_LIKE_JSON = re.compile(r"""[\]}]|\W{0,24}\w*(["']:|["']\s+["']|: ["'])""")
"""A stray bracket, or a first key that may have lost a sign."""
_BARE_KEY = re.compile(r'(?<=[{,])[^{},"]+(?=:)')
_BARE_VALUE = re.compile(r"(?<=[:,\[])[-+.\w]+(?=[,\]}])")
_LEFT_OPEN = re.compile(r',}$|[,{],response:|parameters:{}$|,response:{(description:"",)?}$')
_DESCRIPTION = re.compile(
    r'("function": \{(?:"name": "[^"]*", )?"description": ")(.*?)'
    r'(?=", "(?:name|parameters|strict)": |"\}\}(?:, \{"type"|\]))',
    re.DOTALL,
)


class Value(NamedTuple):
    value: Any
    end: int


def read_value(text: str, start: int = 0) -> Value | None:
    """The object or list that starts here, as JSON or as Python prints it."""
    if not _OPENING.match(text, start):
        return None
    try:
        return Value(*_JSON.raw_decode(text, start))
    except (ValueError, RecursionError):
        pass
    line = text[start:].partition("\n")[0]
    for source in (line, text[start:]):
        source = source[: max(source.rfind("}"), source.rfind("]")) + 1]
        # A trailing comma is no fault in Python, but Python does not print double quotes first.
        if source.lstrip("[{ \n").startswith("'"):
            try:
                return Value(ast.literal_eval(source), start + len(source))
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return None


def is_dumped(value: object, text: str) -> bool:
    """Whether `json.dumps` or `repr` gives this text. No layout of theirs lacks a space in one place only."""
    ways = itertools.product((False, True), _LAYOUTS)
    dumps = (json.dumps(value, ensure_ascii=escapes, **layout) for escapes, layout in ways)
    try:
        return text == repr(value) or text in dumps
    except (TypeError, RecursionError):
        return False


class Definitions(NamedTuple):
    """One place in which a template lists the tools as JSON."""

    role: int
    before: str
    after: str
    """It is only white space where the question follows, as in Llama 3.1."""
    opening: str
    """How a definition starts."""
    is_own: bool
    """Only the template can write this. Otherwise a system prompt may, in a layout of its own."""
    escapes: bool
    """False for Mistral NeMo, which writes a quotation mark in a description as it is."""

    def first_fault(self, text: str) -> int | None:
        """Where the first definition starts that is not JSON. `text` is a turn's, with its terminator."""
        if (at := text.find(self.before)) < 0 or (at and not self.before.strip()):
            return None
        start = at + len(self.before)
        runs_on = not self.after.strip()
        if (end := len(text) if runs_on else text.rfind(self.after, start)) < 0:
            return None
        text = text[:end]
        if not self.escapes:
            text = _DESCRIPTION.sub(lambda found: found[1] + "x" * len(found[2]), text)
        at = start
        while found := read_value(text, at):
            if self.is_own and not is_dumped(found.value, text[at : found.end]):
                return at
            at = _SEPARATOR.match(text, found.end).end()  # type: ignore[union-attr]
            if runs_on and not text.startswith(self.opening, at):
                return None
        is_broken = _LOOKS_LIKE_JSON.match(text, at) or (self.is_own and not runs_on and at < end)
        return at if is_broken else None


def is_broken_declaration(text: str) -> bool:
    """Whether `declaration:f{key:"",list:[1]}`, with empty strings, is no JSON even with quoted keys.

    Gemma 4 defines a tool in this way. For a schema with no type it leaves a brace open itself.
    """
    head, brace, rest = text.partition("{")
    if _LEFT_OPEN.search(rest):
        return False
    body = _BARE_VALUE.sub("0", _BARE_KEY.sub('""', brace + rest))
    found = read_value(body)
    return ":" not in head or found is None or found.end < len(body)


def definitions_in(text: str) -> Iterator[tuple[int, int]]:
    """Where a probe's turn has the definition of its tool, or a list of such."""
    done = 0
    for opening in _OPENING.finditer(text):
        if opening.start() >= done and (found := read_value(text, opening.start())):
            done = found.end
            if "properties" in text[opening.start() : done] and "find" in text[opening.start() : done]:
                yield opening.start(), done
