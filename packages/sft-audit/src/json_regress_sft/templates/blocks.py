"""Finding the blocks that an answer may hold without training them: reasoning, and a tool's result.

Many tokenizers have no token for these tags, so the first and the last token of a block may hold some of
the text around it too:

    ... _call  ><  tool  _response  >\\n  Lima  \\n  </  tool  _response  >\\n  It  is ...
               ^ shared                                                ^ shared

No mask can part the two, so such a token may count with the block or with the text.

A masked stretch with the right tags at its two ends may still hide some of the answer:

    <think>Add.</think> It is 4. <think>Yes.</think>     a block ends at its first closing tag
    "<think>(.*?)</think>"                               the answer only names these tags
"""

import re

import numpy as np

from json_regress_sft.runs import NO_RUNS, Ints, Runs
from json_regress_sft.templates.grammar import SPACE, Grammar, past_spaces
from json_regress_sft.templates.literals import Literals, Spellings
from json_regress_sft.templates.scan import past_separators

_OPENINGS, _CLOSINGS = zip(
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<tool_response>", "</tool_response>"),
    strict=True,
)
_OPENING = re.compile("|".join(map(re.escape, _OPENINGS)))
_BLOCK = "|".join(f"{re.escape(o)}.*?{re.escape(c)}" for o, c in zip(_OPENINGS, _CLOSINGS, strict=True))
_BLOCKS = re.compile(rf"(?:(?:{_BLOCK})\s*)+", re.DOTALL)
_IN_SENTENCE = re.compile("([`\"'\u201c\u2018\u00ab\u300c]|\\w )\\Z")
"""What stands before a tag that may be only named: a quotation mark, or a word and a space."""


def whole_blocks(ids: Ints, stretches: Runs, grammar: Grammar) -> Runs:
    """The stretches that hold whole blocks and nothing else, less the indentation of what follows.

    Each has a token on both its sides.
    """
    assert grammar.joints is not None
    firsts = past_spaces(ids, stretches.starts, stretches.ends, grammar)
    has_text = firsts < stretches.ends
    starts, ends, firsts = stretches.starts[has_text], stretches.ends[has_text], firsts[has_text]
    lasts = ends - 1
    while (blank := (lasts > firsts) & (grammar.traits(ids[lasts]) & SPACE != 0)).any():
        lasts = lasts - blank
    spellings = grammar.joints.spellings
    openings = Literals(_OPENINGS, spellings, starts_mid_token=True)
    closings = Literals(_CLOSINGS, spellings, starts_mid_token=True, backwards=True)
    opened = _tags(openings, ids, firsts, starts - 1, lasts + 1)
    closed = _tags(closings, ids, lasts, ends, firsts - 1)
    own = (opened >= 0) & (closed >= 0)
    if not own.any():
        return NO_RUNS
    # Nearly every stretch is one block, at the start of a line or after a tag. Its text need not be read.
    inner, _ = Literals(_CLOSINGS, spellings, starts_mid_token=True).search(ids, starts, ends)
    is_usual = (opened == closed) & (inner.searchsorted(ends) - inner.searchsorted(starts) == 1)
    is_usual &= np.isin(spellings.last_character(ids[firsts - 1]), [ord("\n"), ord(">")])
    is_usual &= spellings.starts_with(ids[firsts], "<")
    for at in np.flatnonzero(own & ~is_usual):
        own[at] = _reads_as_blocks(ids, firsts[at], lasts[at], spellings)
    return Runs(starts[own], past_separators(ids, lasts[own] + 1, ends[own], grammar))


def _reads_as_blocks(ids: Ints, first: int, last: int, spellings: Spellings) -> bool:
    """Whether there are only blocks from a tag in the first of these tokens to one in the last."""
    before = spellings.text(ids[max(first - 3, 0) : first].tolist())
    most = before + spellings.text(ids[first:last].tolist())
    text = most + spellings.text(ids[last : last + 2].tolist())
    opening = next((tag for tag in _OPENING.finditer(text) if tag.end() > len(before)), None)
    if opening is None:
        return False
    if _IN_SENTENCE.search(text, 0, opening.start()) and not text.startswith("\n", opening.end()):
        return False
    blocks = _BLOCKS.match(text, opening.start())
    return blocks is not None and blocks.end() > len(most)


def _tags(tags: Literals, ids: Ints, edges: Ints, neighbours: Ints, limits: Ints) -> Ints:
    """Which tag is read from each edge of a stretch, or else from a shared token just outside it."""
    which = tags.match(ids, edges, limits).which
    own = np.flatnonzero(which < 0)
    shared = []
    for id in np.unique(ids[neighbours[own]]).tolist():
        token = tags.spellings.token(id)
        if 0 < len(tags.fitting_end(token[::-1] if tags.backwards else token)) < len(token):
            shared.append(id)
    own = own[np.isin(ids[neighbours[own]], shared)]
    which[own] = tags.match(ids, neighbours[own], limits[own]).which
    return which
