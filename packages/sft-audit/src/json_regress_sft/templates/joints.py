"""Exactly what a template writes between the texts of two messages.

The scan finds turns by their markers and forgives the rest. A *joint* is the whole literal text from the
end of one message to the start of the next. In ChatML, these may follow an answer:

    <|im_end|>\\n<|im_start|>user\\n        a question
    <|im_end|>\\n<|im_start|>system\\n      a system message, or the next conversation

A *head* is the same for the start of a conversation, with its BOS and whatever turn always comes first.
An *ending* is the same for its end: `<|im_end|>\\n`.
A *closing* is what stands before a terminator, as the space in Llama 2's `Lima </s>`.

They are read off the probes. Each is cut where the template starts to write something that varies: a
message, a tool's name, or more than the first two words of a system turn, which may hold a date.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from json_regress_sft.contract import ASSISTANT, IGNORE, SYSTEM, TOOL, USER
from json_regress_sft.runs import offsets_of
from json_regress_sft.templates.grammar import Grammar, Joints, MergedSystem
from json_regress_sft.templates.literals import Literals
from json_regress_sft.templates.mentions import RESULT_OPENING
from json_regress_sft.templates.probes import CALL_DETAIL, SENTINEL, Probe, end_to_end
from json_regress_sft.templates.scan import scan
from json_regress_sft.templates.tokenizer import Tokenizer

END = "\uffff"
"""Closes each of the `endings`. No token spells it, so the tokens have to run out."""
_UNKNOWN = "Uaqz"
_VARIABLE = re.compile(f"{SENTINEL.pattern}|{CALL_DETAIL.pattern}")
_IN_HEADER = re.compile(rf"{_VARIABLE.pattern}|[{{]|\[(?![A-Z/])")
"""What ends the fixed part of a header: a variable text, or the start of some JSON."""
_SYSTEM_START = re.compile(r"\W*(\w+\W+)?\w*")
_PLACEHOLDER = re.compile(
    r"\W+(image|img|video|audio)(_?(pad|soft_token|placeholder|\d+))?\W+", re.IGNORECASE
)


class _Turn(NamedTuple):
    """One turn of a probe, as text."""

    role: int
    before: str
    """From the last turn's text, or the probe's start, to the marker."""
    header: str
    marker: str
    closing: str | None
    after: str
    """From the text to the end of the probe."""


def learn_joints(probes: Sequence[Probe], grammar: Grammar, tokenizer: Tokenizer) -> Joints:
    """Read the joints off the probes, of which the first is the plain conversation."""
    spellings = tokenizer.spellings
    chats = list(_read_turns(probes, grammar, tokenizer))
    headers: dict[int, set[str]] = defaultdict(set)
    for turn in itertools.chain(*chats):
        if turn.marker:
            headers[turn.role].add(turn.header)
    # A variant's first text may have no role, as when Llama 2 is given an answer first.
    firsts = [
        chat[0]
        for chat, probe in zip(chats, probes, strict=True)
        if chat and not (probe.kind == "variant" and _VARIABLE.search(chat[0].before))
    ]
    bos, eos = ("" if id is None else spellings.token(id) for id in grammar.special_ids[:2])
    heads = _heads(firsts, bos)
    marked_heads = _heads([turn for turn in firsts if turn.role != SYSTEM or not grammar.bare_system], bos)

    def literals(texts: Iterable[str], backwards: bool = False) -> Literals:
        mid_token = backwards or grammar.text_markers is not None
        return Literals(
            tuple(sorted(texts, key=lambda text: (len(text), text))), spellings, mid_token, backwards
        )

    basic = [chat for chat, probe in zip(chats, probes, strict=True) if _shows_order(probe)]
    spaced = frozenset(
        turn.role
        for turn in chats[0]
        for header in headers.get(turn.role, ())
        if turn.header.startswith(header) and turn.header[len(header) :][:1].isspace()
    )
    # One probe is the first again, with a line break before each text. Renderings that are equal count once.
    is_stripped = (
        sum(probe.kind == "plain" and len(probe.parts) == len(probes[0].parts) for probe in probes) == 1
    )
    merged_system = None
    if SYSTEM in grammar.inside_user and (separator := _after_empty_system(chats, probes)):
        empty = literals([chats[0][0].header + separator])
        merged_system = MergedSystem(Literals((separator,), spellings, starts_mid_token=True), empty)
    in_markers = {id for marker in grammar.markers for id in marker.ids[1:]}
    markers = {*grammar.terminators, *(marker.ids[0] for marker in grammar.markers), *grammar.special_ids[:2]}
    added_texts = {id: spellings.token(id) for id in tokenizer.added}
    placeholders = {id for id, text in added_texts.items() if _PLACEHOLDER.fullmatch(text)}
    strays = {id for id in (tokenizer.unknown, *placeholders) if id is not None} - grammar.not_in_answers
    marker_texts = tuple(sorted(added_texts[id] for id in markers if id in added_texts))
    result_tags = {id for id, text in added_texts.items() if text == RESULT_OPENING} - markers
    return Joints(
        heads=Literals(_shortest(heads), spellings),
        marked_heads=Literals(_shortest(marked_heads or heads), spellings),
        headers={role: literals(texts) for role, texts in headers.items()},
        after={
            role: literals(_shortest(texts))
            for role, texts in _joints(chats, headers, heads - {""}, eos).items()
        },
        endings={role: literals(texts) for role, texts in _endings(chats, eos).items()},
        closings={role: literals(texts, backwards=True) for role, texts in _closings(chats, grammar).items()},
        spaced=spaced,
        stripped=frozenset({USER, ASSISTANT} - spaced if is_stripped else ()),
        merged_system=merged_system,
        successions=frozenset(
            (one.role, two.role) for chat in basic for one, two in itertools.pairwise(chat)
        ),
        markers=marker_texts,
        spelled=Literals(
            (*marker_texts, RESULT_OPENING),
            spellings,
            starts_mid_token=True,
            passed_over=frozenset(added_texts.keys() - result_tags),
        ),
        header_parts=grammar.not_in_answers & in_markers,
        specials=frozenset(
            {*grammar.not_in_answers, *strays, *tokenizer.control & {grammar.special_ids.bos}}
        ),
        strays=frozenset(strays),
    )


def _after_empty_system(chats: Sequence[Sequence[_Turn]], probes: Sequence[Probe]) -> str | None:
    """The white space that only a variant has before its first question: the one with an empty prompt."""
    usual = chats[0][0].header
    headers = (
        chat[0].header for chat, probe in zip(chats, probes, strict=True) if chat and probe.kind == "variant"
    )
    return next((rest for header in headers if (rest := header.removeprefix(usual)).isspace()), None)


def _heads(firsts: Iterable[_Turn], bos: str) -> set[str]:
    """How a conversation may start, given the first turn of each probe."""
    heads = set(map(_joined, firsts))
    # Where the template writes no BOS, the tokenizer may add one.
    return heads | {
        bos + way for head in heads if not head.startswith(bos) for way in (head, head.lstrip(" "))
    }


def _shows_order(probe: Probe) -> bool:
    """Whether the probe is in the right order, and the template has not dropped a tool's result from it."""
    return probe.kind in ("plain", "reasoning") or any(part.role == TOOL for part in probe.parts)


def _read_turns(probes: Sequence[Probe], grammar: Grammar, tokenizer: Tokenizer) -> Iterator[list[_Turn]]:
    """The turns of each probe, as the scan finds them."""
    ids, offsets = end_to_end(probes)
    found = scan(ids, np.full(len(ids), IGNORE), offsets[:-1], offsets[1:], grammar).messages
    for index, probe in enumerate(probes):
        own = found.sources == index
        # What the tokenizer has no token for is taken to vary, as a sentinel does.
        tokens = [_UNKNOWN if id == tokenizer.unknown else tokenizer.spellings.token(id) for id in probe.ids]
        text = "".join(tokens)
        places = offsets_of(np.array([len(token) for token in tokens]))
        if grammar.text_markers:
            # A marker's first token may start with the end of what is before it.
            for at in (found.starts[own] - offsets[index]).tolist():
                starts = (text.find(marker, places[at]) for marker in grammar.text_markers.literals.texts)
                places[at] = min(
                    (start for start in starts if 0 <= start < places[at + 1]), default=places[at]
                )
        columns = [
            places[column[own] - offsets[index]].tolist()
            for column in (found.starts, found.bodies, found.stops)
        ]
        turns, last_stop = [], 0
        for role, start, body, stop in zip(found.roles[own].tolist(), *columns, strict=True):
            content = text[body:stop]
            fixed = _IN_HEADER.split(content)[0]
            if role == SYSTEM:
                fixed = _first_words(fixed) if text[start:body].strip() or SENTINEL.search(content) else ""
            elif not _VARIABLE.search(content):
                # An empty turn does not show that a text could follow its marker directly.
                fixed = text[body : stop + 1]
            header = _VARIABLE.split(text[start:body] + fixed)[0]
            closing = _closing(content)
            if closing is None and role == SYSTEM:
                closing = content[len(content.rstrip()) :] or content[-1:]
            turns.append(_Turn(role, text[last_stop:start], header, text[start:body], closing, text[stop:]))
            last_stop = stop
        # A generation prompt may be only the start of a header, and so is a marker that ends an answer.
        is_empty = bool(turns) and not turns[-1].after and turns[-1].closing is None
        if is_empty or (probe.kind == "prompt" and turns[-1].role == ASSISTANT):
            turns.pop()
        yield turns


def _first_words(text: str) -> str:
    start = _SYSTEM_START.match(text)
    return re.split(r"\d", start[0])[0] if start else ""


def _closing(content: str) -> str | None:
    """What the template wrote after a turn's last text, or None if the turn has no text."""
    if not SENTINEL.search(content):
        return None
    rest = _VARIABLE.split(content)[-1]
    # The arguments of a call may be any JSON, so only how it all ends is certain.
    return rest[-1:] if CALL_DETAIL.search(content) or re.search(r"""["'}]""", rest) else rest


def _joined(turn: _Turn) -> str:
    """The text before a turn and its header, as far as it is always the same."""
    fixed, *varied = _VARIABLE.split(turn.before)
    return fixed if varied else fixed + turn.header


def _joints(
    chats: Sequence[Sequence[_Turn]],
    headers: Mapping[int, set[str]],
    heads: set[str],
    eos: str,
) -> dict[int, set[str]]:
    """By role, everything that may follow a text of that role."""
    joints: dict[int, set[str]] = defaultdict(set)
    separators: dict[int, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    after_results = set()
    for one, two in itertools.chain(*map(itertools.pairwise, chats)):
        # A later system message that has no marker must not excuse whatever stands in its place.
        if "Sysqz" not in two.before:
            joints[one.role].add(_joined(two))
        if (one.role, two.role) == (TOOL, ASSISTANT) and two.marker:
            after_results.add(two.marker)
        if two.marker and not _VARIABLE.search(two.before):
            separators[one.role][two.role].add(two.before)
    # Any role may follow any here. Their order is checked apart, so that the finding can name it.
    for role, by_next in separators.items():
        for next_role, texts in headers.items():
            befores = by_next.get(next_role) or by_next.get(USER) or set().union(*by_next.values())
            # An answer to a tool's result may have a marker of its own, as in DeepSeek V3.
            if after_results and (role, next_role) == (TOOL, ASSISTANT):
                texts = {text for text in texts if text.startswith(tuple(after_results))}
            joints[role] |= {before + text for before in befores for text in texts}

    for last in (chat[-1] for chat in chats if chat):
        tail, *varied = _VARIABLE.split(last.after)
        if varied:
            # The scan could not follow the rest of this probe. That must not excuse a broken joint.
            if not any(joint.startswith(tail) for joint in joints[last.role]):
                joints[last.role].add(tail)
        elif last.role == ASSISTANT:
            # Another conversation may follow. Whether it should is for the checks of packing to say.
            closed = {tail} if eos in tail else {tail, tail + eos}
            joints[ASSISTANT] |= {text + head for text in closed for head in heads}
    return joints


def _endings(chats: Sequence[Sequence[_Turn]], eos: str) -> dict[int, set[str]]:
    """By role, how a conversation may end. Trainers drop the last white space, or add an EOS, or both."""
    endings: dict[int, set[str]] = defaultdict(set)
    for last in (chat[-1] for chat in chats if chat):
        tails = (last.after, last.after.rstrip()) if last.role == ASSISTANT else (last.after,)
        endings[last.role] |= {tail + added + END for tail in tails for added in ("", eos)}
    return endings


def _closings(chats: Sequence[Sequence[_Turn]], grammar: Grammar) -> dict[int, set[str]]:
    """For the roles that always have one: each closing, with the first character of the joint after it."""
    turns = [turn for turn in itertools.chain(*chats) if turn.closing is not None and turn.after]
    bare = {turn.role for turn in turns if not turn.closing}
    # A system turn may end in a list of tools. But only its closing sets plain system text apart.
    if not (grammar.bare_system and grammar.text_markers):
        bare.add(SYSTEM)
    closings: dict[int, set[str]] = defaultdict(set)
    for turn in turns:
        if turn.role not in bare:
            closings[turn.role].add(f"{turn.closing}{turn.after[0]}")
    return closings


def _shortest(texts: set[str]) -> tuple[str, ...]:
    """The texts that no other one starts, since whatever follows that one is a message's own."""
    kept: list[str] = []
    for text in sorted(texts):
        if not kept or not text.startswith(kept[-1]):
            kept.append(text)
    return tuple(kept)
