"""Reading off the probes what the template writes with no tag around it: its passages, and lists of tools.

A passage is a text that stands in the template's source, and that a probe's turn has whatever its system
prompt. For Llama 3.1:

    source   Cutting Knowledge Date: December 2023\\nToday Date: {{ date }}\\n\\n{{ system_message }}
    probe    Cutting Knowledge Date: December 2023\\nToday Date: 26 Jul 2024\\n\\nSysqz

The text before the date is a passage, and the date is not. `passages.py` looks for changes to such texts.
"""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from json_regress_sft.contract import ASSISTANT, SYSTEM, TOOL, USER
from json_regress_sft.templates.grammar import Grammar
from json_regress_sft.templates.interiors import Interiors
from json_regress_sft.templates.literals import Spellings
from json_regress_sft.templates.passages import (
    EVIDENCE,
    SHORTEST,
    Passages,
    SystemBlock,
    has_in_order,
    lacks_tail,
    lost_text,
    near_misses,
)
from json_regress_sft.templates.probes import SENTINEL
from json_regress_sft.templates.tokenizer import Tokenizer
from json_regress_sft.templates.written_json import AWKWARD_DESCRIPTION, Definitions, definitions_in

_CONTEXT = 40
"""So many characters on each side tell the place of the tools' definitions."""


class Turn(NamedTuple):
    role: int
    probe: int
    text: str
    terminator: str


def read_turns(messages: Interiors, spellings: Spellings) -> list[Turn]:
    columns = (messages.roles, messages.sources, messages.starts, messages.stops, messages.is_closed)
    ids = messages.ids.tolist()
    return [
        Turn(role, probe, spellings.text(ids[start:stop]), spellings.token(ids[stop]) if is_closed else "")
        for role, probe, start, stop, is_closed in zip(*(each.tolist() for each in columns), strict=True)
    ]


def _own_texts(turns: Sequence[Turn]) -> set[str]:
    """The texts of the probes' turns that no other system prompt would give, so that they are the template's.

    What a template writes only for want of a system prompt is one. So are Qwen's instructions on tools, since
    a conversation with no tools and with that text in its system prompt is rendered in just the same way.
    """
    first_words: dict[int, str] = {}
    for turn in turns:
        if found := SENTINEL.search(turn.text):
            first_words.setdefault(turn.probe, found[0])
    texts = {turn.text for turn in turns if first_words.get(turn.probe) == "Sysqz"}
    frames = {text: text.partition("Sysqz")[::2] for text in texts if "Sysqz" in text}
    return texts - {
        text
        for text in frames
        for other, (head, tail) in frames.items()
        if len(other) < len(text) and text.startswith(head) and text.endswith(tail)
    }


def learn_definitions(turns: Sequence[Turn]) -> tuple[Definitions, ...]:
    """Where the template lists the tools, if it does so as JSON."""
    prompts = {turn._replace(probe=0) for turn in turns if turn.role in (SYSTEM, USER)}
    escapes = not any(f'"{AWKWARD_DESCRIPTION}"' in turn.text for turn in prompts)
    own, found = _own_texts(turns), set()
    for role, _, text, terminator in prompts:
        if spans := list(definitions_in(text)):
            start, end = spans[0][0], spans[-1][1]
            before = SENTINEL.split(text[:start])[-1][-_CONTEXT:]
            after = SENTINEL.split(text[end:] + terminator)[0][:_CONTEXT]
            is_own = not before.strip() or any(before + text[start:end] in each for each in own)
            found.add(Definitions(role, before, after, text[start : start + SHORTEST], is_own, escapes))
    return tuple(sorted(each for each in found if each.is_own or each._replace(is_own=True) not in found))


def learn_system_block(turns: Sequence[Turn]) -> SystemBlock | None:
    """If the template writes a system prompt inside the first question, between two texts of its own."""
    blocks = (re.match(r"\s*(.*)Sysqz(.*)Uaqz", turn.text, re.DOTALL) for turn in turns if turn.role == USER)
    block = next(filter(None, blocks), None)
    return SystemBlock(*block.groups()) if block and all(map(str.strip, block.groups())) else None


def learn_passages(
    turns: Sequence[Turn],
    tags: Sequence[str],
    literals: Sequence[str],
    grammar: Grammar,
    tokenizer: Tokenizer,
) -> Passages:
    """The texts of the template's source that it writes inside turns. A NUL in `literals` is for data."""
    spellings = tokenizer.spellings
    markers = [marker.ids for marker in grammar.markers] + [(id,) for id in grammar.terminators]
    edges = "|".join(sorted({re.escape(spellings.text(ids)) for ids in markers}, key=len, reverse=True))
    pieces = (piece for literal in literals for piece in (re.split(edges, literal) if edges else [literal]))
    blocks = sorted({tuple(filter(None, piece.split("\0"))) for piece in pieces})
    known = tuple(sorted({part for block in blocks for part in block if len(part) >= SHORTEST}))
    if not known:
        return Passages({}, ())
    prompted = _own_texts(turns)
    by_role = {}
    for role in (SYSTEM, USER, ASSISTANT, TOOL):
        is_prompt = role in (SYSTEM, USER)
        texts = {turn.text for turn in turns if turn.role == role}
        written = "\0".join(prompted & texts if is_prompt else texts)
        wanted = [passage for passage in known if passage in written]
        if not is_prompt:
            # There the forms hold the text around tags.
            wanted = [passage for passage in wanted if not any(tag in passage for tag in tags)]
        by_role[role] = tuple(wanted)
    system_texts = {turn.text for turn in turns if turn.role == SYSTEM}
    blocks = [
        block
        for block in blocks
        if len(block) > 1 and any(has_in_order(text, block) for text in prompted & system_texts)
    ]
    openings = (passage for passage in known if all(_is_only_first(passage, turn.text) for turn in turns))
    lines = {pair for block in blocks for pair in itertools.pairwise(block) if _is_line(*pair, system_texts)}
    # A turn with no heading of its own may be one that the template always adds.
    splits = (text.partition("Sysqz") for text in sorted(prompted & system_texts))
    frames = tuple((head, tail) for head, prompt, tail in splits if prompt and " " in head)
    proposed = Passages(by_role, known, tuple(blocks), frozenset(openings), tuple(sorted(lines)), frames)
    proposed = proposed._replace(headings=_headings(system_texts))
    return _without_mistakes(proposed, {(turn.role, turn.text) for turn in turns})


def _headings(texts: set[str]) -> tuple[tuple[str, str], ...]:
    """As gpt-oss's `# Instructions`, where only white space follows the prompt."""
    found = (re.search(r"(# [\w ]+\s+)Sysqz(\s+)\Z", text) for text in texts)
    pairs = {(each[1], each[2]) for each in found if each}
    return tuple(sorted(pair for pair in pairs if not any(lacks_tail(text, *pair) for text in texts)))


def _is_line(head: str, tail: str, texts: set[str]) -> bool:
    """Whether only a setting of the template's, such as a date, ever stands between these two texts."""
    line = re.compile(rf"{re.escape(head)}([\w ,/-]+){re.escape(tail)}")
    found = [line.search(text) for text in texts if head in text]
    is_setting = all(each and not SENTINEL.search(each[1]) for each in found)
    return len(head) >= EVIDENCE and tail.startswith("\n") and bool(found) and is_setting


def _is_only_first(passage: str, text: str) -> bool:
    return not text[: max(text.rfind(passage), 0)].strip()


def _without_mistakes(passages: Passages, turns: set[tuple[int, str]]) -> Passages:
    """Leave out what is nearly, but not quite, in a probe's turn. The template has several ways there."""
    by_role, blocks = dict(passages.by_role), passages.blocks
    for role, text in turns:
        absent = [each for each in by_role.get(role, ()) if role not in (SYSTEM, USER) or each not in text]
        if mistaken := {passage for passage, _ in near_misses(text, absent, passages.known)}:
            by_role[role] = tuple(passage for passage in by_role[role] if passage not in mistaken)
        if role == SYSTEM:
            blocks = tuple(each for each in blocks if has_in_order(text, each) or not lost_text(text, each))
    return passages._replace(by_role=by_role, blocks=blocks)
