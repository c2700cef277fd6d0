"""Learning a template that marks turns with plain text, as those of Llama 2, Zephyr and Alpaca do.

The same marker is split into different tokens after different text, so it is kept as text. Zephyr writes

    <|user|>\\nUaqz</s>\\n<|assistant|>\\nAaqz</s>\\n<|user|>\\nVbqz

where only `</s>` is an added token. That is the terminator, since it follows the last answer. A role's
marker is what is left of the gap before its text, after the terminator and without the white space around it.
A message may quote such a marker, so it counts only after a terminator, if the template always writes one.
"""

from collections.abc import Iterator, Sequence

from json_regress_sft.contract import ASSISTANT, SYSTEM, TOOL, USER
from json_regress_sft.templates.grammar import Grammar, Ids, TextMarkers
from json_regress_sft.templates.literals import Literals, shared_start
from json_regress_sft.templates.probes import CALL_DETAIL, SENTINEL, Probe, Unlearnable
from json_regress_sft.templates.tokenizer import Tokenizer


def plain_grammar(probes: Sequence[Probe], tokenizer: Tokenizer) -> Grammar:
    """The grammar that the probes suggest. `Trial` still has to confirm it."""
    spellings, bos = tokenizer.spellings, tokenizer.special_ids.bos
    after_answers = [probes[0].tail, *probes[0].gaps(ASSISTANT, USER)]
    ends = [[id for id in ids if id in tokenizer.added] for ids in after_answers]
    terminators = frozenset(ids[0] for ids in ends if ids and ends[0])
    dividers = [spellings.token(id) for id in (*terminators, bos) if id is not None]
    asked = next((_between(probe, tokenizer, -1) for probe in probes if probe.kind == "asked"), "")
    for id in terminators:
        # A template may write its EOS only where the conversation ends, and so not before the next header.
        asked = asked.partition(spellings.token(id))[0] or asked

    def header(gap: str) -> str:
        for divider in dividers:
            gap = gap.rpartition(divider)[2]
        # What closes a question, such as `</user>`, is no part of the next header, unless it is all there is.
        return gap.removeprefix(asked).strip() or gap.strip()

    gaps = {role: list(_gaps_before(role, probes, tokenizer)) for role in (USER, ASSISTANT, SYSTEM, TOOL)}
    markers: dict[str, int] = {}
    for role, texts in gaps.items():
        headers = [text for text in map(header, texts) if text or role != SYSTEM]
        marker = shared_start(headers).partition("\n")[0].strip()
        if marker and not marker.startswith(tuple(markers)):
            markers[marker] = role
        elif role in (USER, ASSISTANT):
            raise Unlearnable("the chat template's text does not tell a question from an answer")

    unterminated = {
        role
        for role in (USER, ASSISTANT, TOOL)
        for gap in gaps[role]
        if not any(divider in gap for divider in dividers)
    }
    has_system_text = any(part.role == SYSTEM for probe in probes for part in probe.parts)
    bare_system = has_system_text and not all(map(header, gaps[SYSTEM]))
    if bare_system or (SYSTEM in markers.values() and not _system_is_terminated(probes, terminators)):
        unterminated.add(USER)
    literals = Literals(tuple(markers), spellings, starts_mid_token=True)
    preambles = set(_preambles(probes, tokenizer))
    return Grammar(
        special_ids=tokenizer.special_ids,
        size=tokenizer.size,
        spaces=tokenizer.spaces,
        markers=(),
        text_markers=TextMarkers(literals, tuple(markers.values()), frozenset(unterminated)),
        terminators=terminators,
        ends_answers=bool(terminators),
        opens=(),
        trailers=frozenset(),
        preambles=tuple(sorted(preambles)),
        answer_spaces=2,
        bare_system=bare_system,
    )


def _between(probe: Probe, tokenizer: Tokenizer, index: int) -> str:
    """The text before the probe's part with this index. At -1 it is the text after the last."""
    return SENTINEL.split(tokenizer.spellings.text(probe.ids))[index]


def _gaps_before(role: int, probes: Sequence[Probe], tokenizer: Tokenizer) -> Iterator[str]:
    """What stands before this role's text: in a plain chat, first of all, or after a call."""
    for probe in probes:
        roles = [part.role for part in probe.parts]
        if role in (USER, ASSISTANT) and probe.kind == "plain":
            indices = [index for index in range(1, len(roles)) if roles[index] == role]
        elif role == TOOL and roles[1:3] == [ASSISTANT, TOOL]:
            indices = [2]
        else:
            indices = [0] if role == roles[0] == SYSTEM else []
        for index in indices:
            gap = _between(probe, tokenizer, index)
            yield gap if role != TOOL else CALL_DETAIL.split(gap)[0]


def _system_is_terminated(probes: Sequence[Probe], terminators: frozenset[int]) -> bool:
    return all(not terminators.isdisjoint(gap) for probe in probes for gap in probe.gaps(SYSTEM, USER))


def _preambles(probes: Sequence[Probe], tokenizer: Tokenizer) -> Iterator[Ids]:
    """The added tokens, such as `</think>`, that the template itself puts on the lines after the marker."""
    for probe in probes:
        gaps = [probe.tail] if probe.kind == "prompt" else probe.gaps(USER, ASSISTANT)
        for gap in gaps if probe.kind in ("plain", "prompt") else ():
            own = tokenizer.added | tokenizer.spaces
            start = max((at + 1 for at, id in enumerate(gap) if id not in own), default=0)
            added = [at for at in range(start, len(gap)) if gap[at] in tokenizer.added]
            for first in added:
                yield gap[first : added[-1] + 1]
