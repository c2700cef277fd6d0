"""Finding the blocks that an answer may hold without training them: reasoning, and a tool's result.

Many tokenizers have no token for these tags, so the first and the last token of a block may hold some of
the text around it too:

    ... _call  ><  tool  _response  >\\n  Lima  \\n  </  tool  _response  >\\n  It  is ...
               ^ shared                                                ^ shared

No mask can part the two, so such a token may count with the block or with the text.
"""

import numpy as np

from json_regress_sft.runs import Ints, Runs
from json_regress_sft.templates.grammar import SPACE, Grammar
from json_regress_sft.templates.literals import Literals
from json_regress_sft.templates.scan import past_separators, past_spaces

_OPENINGS, _CLOSINGS = zip(
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<tool_response>", "</tool_response>"),
    strict=True,
)


def whole_blocks(ids: Ints, stretches: Runs, grammar: Grammar) -> Runs:
    """The stretches that run from an opening tag to its closing one, less the indentation of what follows.

    Each has a token on both its sides.
    """
    assert grammar.joints is not None
    firsts = past_spaces(ids, stretches.starts, stretches.ends, grammar)
    has_text = firsts < stretches.ends
    starts, ends, firsts = stretches.starts[has_text], stretches.ends[has_text], firsts[has_text]
    lasts = ends - 1
    while (blank := (lasts > firsts) & (grammar.traits(ids[lasts]) & SPACE != 0)).any():
        lasts = lasts - blank
    openings = Literals(_OPENINGS, grammar.joints.spellings, starts_mid_token=True)
    closings = Literals(_CLOSINGS, grammar.joints.spellings, starts_mid_token=True, backwards=True)
    opened = _tags(openings, ids, firsts, starts - 1, lasts + 1)
    closed = _tags(closings, ids, lasts, ends, firsts - 1)
    own = (opened >= 0) & (opened == closed)
    return Runs(starts[own], past_separators(ids, lasts[own] + 1, ends[own], grammar))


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
