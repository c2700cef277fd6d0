"""Telling a tag that a sentence names from one that opens or closes a block.

The tokenizer gives both the same id, so only what stands beside a tag can tell:

    It writes a `<think>` tag first.             named: it is in quotes
    Put JSON in <tool_call></tool_call> tags.    named: between words, and then the closing tag of a named one
    re.search("<think>(.*)</think>", text)       named: the pair is in quotes, on one line
    </tool_call> <tool_response> Lima is ...     a block: no word stands between it and the block before
    Let me see. <tool_call>{"name": ...          a block: no word follows
    Add the tens. </think> It is 42.             a block that has lost its start: nothing named `<think>`

The tag that closes open reasoning is never only named, since a server ends the reasoning there.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from json_regress_sft.runs import Ints
from json_regress_sft.templates.literals import Spellings

CONTEXT = 6
"""So many tokens are read after a tag, which is enough for the name of a function."""
_LONGEST_STRING = 64
"""So many are read for the end of a pair in quotes."""
RESULT_OPENING, _RESULT_CLOSING = "<tool_response>", "</tool_response>"
_TOOL_TAG = re.compile("(</?tool_(?:call|response)>)")
_SENTENCE_ENDS = tuple(".!?\u3002")
_QUOTES = "`\"'"
_ESCAPES = re.compile(r'\\+(n|(?="))')
"""What a string in code may have before its closing quote: a line break, or the backslash of a JSON text."""
_BEFORE = f" (*{_QUOTES}\u201c\u201e\u2018\u00ab\u300c\uff08"
"""No letter, even of a script without spaces: a tag that touches a word may be a stray one."""
_AFTER = re.compile(rf" ?([{_QUOTES}),.:;?!*]|</|[^\w\x00-\x7f\ufffd])| (?![A-Za-z]*[(_]|\d)[\w\ufffd]")
"""A sign, a closing tag, or a word that is no function's name. SentencePiece may put a space before any.

A token with only some bytes of a character is spelled U+FFFD, and counts as a letter.
"""


@dataclass(frozen=True)
class Mentions:
    spellings: Spellings
    tags: frozenset[int]
    """Those that a sentence may name."""
    reasoning: Mapping[int, bool]
    """The tags around reasoning, and whether each opens it."""

    def in_answer(self, ids: Sequence[int]) -> set[int]:
        """The indices of the tags that an answer only names."""
        named: set[int] = set()
        is_reasoning = False
        openings: dict[str, int] = {}
        text_start = 0
        for at in (at for at, id in enumerate(ids) if id in self.tags):
            tag = self.spellings.token(ids[at])
            before = self.spellings.text(ids[max(at - 2, text_start) : at])
            after = _ESCAPES.sub("", self.spellings.text(ids[at + 1 : at + 1 + CONTEXT]))
            is_named = bool(before.strip()) and bool(_AFTER.match(after))
            if not tag.startswith("</"):
                is_named = (is_named and before[-1] in _BEFORE) or before.endswith(" `")
                closing = tag.replace("<", "</", 1)
                if not is_named and before.endswith(tuple(_QUOTES)):
                    line = self.spellings.text(ids[at + 1 : at + _LONGEST_STRING]).partition("\n")[0]
                    is_named = _ESCAPES.sub("", line).partition(closing)[2].startswith(before[-1])
                openings[closing] = at
            elif is_reasoning and ids[at] in self.reasoning:
                is_named = False
                openings.clear()
            elif (opening := openings.pop(tag, -1)) in named:
                # The two are a pair, so both are named or neither is.
                if not is_named:
                    named.remove(opening)
            else:
                is_named &= before.endswith(tuple(_QUOTES)) and after.startswith(before[-1])
            if is_named:
                named.add(at)
            else:
                is_reasoning = self.reasoning.get(ids[at], is_reasoning)
                text_start = at + 1
        return named

    def among(self, ids: Ints, at: Ints, starts: Ints, stops: Ints) -> list[int]:
        """Where tags are only named. Each of those `at` these positions is in an answer `[starts, stops)`."""
        # Nearly every tag stands at the edge of a line, or right after a word. Its answer need not be read.
        is_inline = np.isin(self.spellings.last_character(ids[at - 1]), list(map(ord, _BEFORE)))
        is_inline &= self.spellings.character(ids.take(at + 1, mode="clip")) != ord("\n")
        bounds = set(zip(starts[is_inline].tolist(), stops[is_inline].tolist(), strict=True))
        return [start + index for start, stop in bounds for index in self.in_answer(ids[start:stop].tolist())]


def opens_result(before: str, text: str) -> bool:
    """Whether the first `<tool_response>` of this text opens a whole block, and is not only named.

    This reads text, since many tokenizers have no token for the tag.
    """
    head, opening, tail = text.partition(RESULT_OPENING)
    result, closing, after = tail.partition(_RESULT_CLOSING)
    if not closing or not result.strip() or RESULT_OPENING in result:
        return False
    if (before + head).rstrip(" ").endswith(_SENTENCE_ENDS):
        return True
    # Texts and tags take turns here, so every second piece is a tag.
    earlier = _TOOL_TAG.split(before + head)
    pieces = [*earlier, opening, result, closing, after]
    mentions = Mentions(Spellings.of(pieces, added=()), frozenset(range(1, len(pieces), 2)), reasoning={})
    return len(earlier) not in mentions.in_answer(range(len(pieces)))
