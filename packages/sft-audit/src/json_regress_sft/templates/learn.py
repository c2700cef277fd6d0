"""Learning a template's markers and terminators from what it writes around the probes' texts.

For the probe `user: Uaqz, assistant: Aaqz, user: Vbqz`, ChatML writes these gaps between the texts:

    Uaqz  <|im_end|> \\n  <|im_start|> assistant \\n  Aaqz  <|im_end|> \\n  <|im_start|> user \\n  Vbqz
          terminator     header                           terminator     header

1. A *terminator* ends a turn. It is the first added token after the last text of a probe: `<|im_end|>`.
2. A *header* is the rest of a gap, after its terminator and white space.
3. A *marker* is the shortest start of a role's headers that names the role. Here all headers start with
   `<|im_start|>`, so it takes the next word too: `<|im_start|> user`. In Phi, `<|user|>` alone does.
   A marker must start with an added token, since ordinary text could be part of a message.
   A template that has no such markers is left to `plain.py`.
4. Where a role has no header, the terminator before it opens its turn, as Mistral's `[/INST]` does.

`Trial` then scans the probes with the result, and refuses it if any text gets a wrong role.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from json_regress_sft.contract import ASSISTANT, SYSTEM, TOOL, USER
from json_regress_sft.templates.grammar import Grammar, Ids, Marker
from json_regress_sft.templates.joints import learn_joints
from json_regress_sft.templates.learn_interiors import learn_interiors
from json_regress_sft.templates.plain import plain_grammar
from json_regress_sft.templates.probes import Probe, Unlearnable, common_prefix, locate
from json_regress_sft.templates.tokenizer import Tokenizer
from json_regress_sft.templates.trial import Trial

_MESSAGE_TEXT = -1
"""Stands in for the id at which a message's own text starts."""


def learn(rendered: Sequence[tuple[str, str]], tokenizer: Tokenizer) -> Grammar:
    """Raises `Unlearnable` unless the grammar gives no probe's text a wrong role."""
    probes = [locate(kind, text, tokenizer) for kind, text in rendered if kind not in ("form", "literal")]
    if [part.role for part in probes[0].parts] != [USER, ASSISTANT] * 3:
        raise Unlearnable("the chat template does not write each message of a plain conversation in turn")
    if not tokenizer.added:
        raise Unlearnable("the tokenizer has no special token that could end an answer")
    probes = [probe for probe in probes if probe.parts]
    jointed = [probe for probe in probes if probe.kind not in ("spaced", "interior")]
    basic = [probe for probe in jointed if probe.kind != "variant"]
    defers_text = any(0 <= text.find("Ybqz") < text.find("Ccqz") for _, text in rendered)
    grammar = dataclasses.replace(_Learner(basic, tokenizer).grammar(), defers_text=defers_text)
    grammar = Trial(basic).refine(grammar, tokenizer)
    probes += [Probe(kind, tokenizer.encode(text), []) for kind, text in rendered if kind == "form"]
    literals = [text for kind, text in rendered if kind == "literal"]
    return dataclasses.replace(
        grammar,
        joints=learn_joints(jointed, grammar, tokenizer),
        interior=learn_interiors(probes, literals, grammar, tokenizer),
    )


class _Learner:
    def __init__(self, probes: Sequence[Probe], tokenizer: Tokenizer) -> None:
        self._probes = probes
        self._tokenizer = tokenizer
        self._terminators: set[int] = set()
        self._trailers: set[int] = set()
        self._opens: dict[int, int] = {}
        self._shared_leads: set[int] = set()
        """The added token that starts the headers of both users and assistants, if one does."""

    def grammar(self) -> Grammar:
        answer_ends = self._learn_terminators()
        user, assistant = self._headers(ASSISTANT, USER), self._headers(USER, ASSISTANT)
        if not self._is_marked(user):
            return plain_grammar(self._probes, self._tokenizer)
        self._shared_leads = {user[0][0]} & {header[0] for header in assistant if header}
        markers = [self._marker(user, USER)]
        if self._is_marked(assistant):
            markers.append(self._marker(assistant, ASSISTANT, markers[0]))
        elif not self._open_with_terminator(USER, ASSISTANT, answer_ends):
            return plain_grammar(self._probes, self._tokenizer)
        markers += self._result_markers(markers[0], answer_ends)
        answer = next((marker.ids for marker in markers if marker.role == ASSISTANT), ())
        markers += self._learn_result_end(answer, answer_ends)
        # From the first answer's marker on: white space may also stand among its text's first tokens.
        after_marker = assistant[0][len(answer) :] + self._probes[0].ids[self._probes[0].parts[1].start :]
        answer_spaces = len(after_marker) - len(_strip(after_marker, self._tokenizer.spaces))
        prologues = list(self._prologue_chunks(markers[0]))
        markers += self._system_markers(prologues)
        # Of markers with the same ids the first stands: the user's, where other roles borrow it.
        distinct = {marker.ids: marker for marker in reversed(markers)}
        return Grammar(
            special_ids=self._tokenizer.special_ids,
            size=self._tokenizer.size,
            spaces=self._tokenizer.spaces,
            markers=tuple(sorted(distinct.values(), key=lambda marker: (len(marker.ids), marker))),
            terminators=frozenset(self._terminators),
            ends_answers=bool(answer_ends),
            opens=tuple(self._opens.items()),
            trailers=frozenset(self._trailers),
            preambles=self._preambles(answer),
            # One at least: a space that merged into the probe's word may stand alone before another.
            answer_spaces=max(answer_spaces, 1),
            bare_system=not all(self._is_marked([chunk]) for chunk in prologues),
        )

    def _result_markers(self, user: Marker, answer_ends: set[int]) -> list[Marker]:
        """A marker for each way in which a tool's result starts. A `tool_use` template may have its own."""
        ways: dict[tuple[Ids, bool], list[Ids]] = {}
        for header in self._headers(ASSISTANT, TOOL):
            is_in_user_turn = header[: len(user.ids)] == user.ids
            ways.setdefault((header[:1], is_in_user_turn), []).append(header)
        markers = []
        for headers in ways.values():
            if self._is_marked(headers):
                markers.append(self._marker(headers, TOOL, user))
            else:
                self._open_with_terminator(ASSISTANT, TOOL, answer_ends)
        return markers

    def _system_markers(self, prologues: Sequence[Ids]) -> list[Marker]:
        """The markers of system turns, without those that only continue a shorter one."""
        markers = {self._marker([chunk], SYSTEM) for chunk in prologues if self._is_marked([chunk])}
        all_ids = {marker.ids for marker in markers}
        return sorted(
            marker
            for marker in markers
            if not any(marker.ids[:size] in all_ids for size in range(len(marker.ids)))
        )

    def _tails(self, kind: str, role: int) -> list[Ids]:
        return [probe.tail for probe in self._probes if probe.kind == kind and probe.parts[-1].role == role]

    def _gaps(self, before: int, after: int) -> list[Ids]:
        return [gap for probe in self._probes for gap in probe.gaps(before, after)]

    def _added(self, ids: Ids) -> list[int]:
        return [id for id in ids if id in self._tokenizer.added]

    def _learn_terminators(self) -> set[int]:
        """Learn what ends a question, an answer and a tool call. Returns what ends an answer."""
        for tail in self._tails("asked", USER):
            self._terminators.update(self._added(tail)[:1])
        answer_ends = {id for gap in self._probes[0].gaps(ASSISTANT, USER) for id in gap} & self._terminators
        head = self._probes[0].ids[: self._probes[0].parts[0].start]
        user_lead = next(reversed(self._added(head)), None) if not self._terminators else None
        for tail in self._tails("plain", ASSISTANT):
            # Some templates end the last answer with the user's marker, which is no terminator.
            added = [id for id in self._added(tail) if id != user_lead]
            known = [id for id in added if id in self._terminators] or [
                id for id in added if id == self._tokenizer.special_ids.eos
            ]
            for end in (known or added)[:1]:
                answer_ends.add(end)
                rest = set(tail[tail.index(end) + 1 :]) - self._tokenizer.spaces
                if rest <= self._tokenizer.added:
                    self._trailers |= rest
        self._terminators |= answer_ends
        for tail in self._tails("call", ASSISTANT):
            if answer_ends and self._terminators.isdisjoint(tail):
                self._terminators.update(self._added(tail)[-1:])
        return answer_ends

    def _learn_result_end(self, answer_marker: Ids, answer_ends: set[int]) -> list[Marker]:
        """Where no marker follows a tool's result, the result's last added token opens the answer.

        DeepSeek V3 writes that token only before some answers. It is then returned as one more marker, and
        the token before it ends the result.
        """
        gaps, markers = self._gaps(TOOL, ASSISTANT), []
        if all(answer_marker and answer_marker[0] in gap for gap in gaps):
            return []
        for tail in self._tails("result", TOOL):
            if self._terminators.isdisjoint(tail):
                ends = self._added(tail)[-2:]
                if len(ends) == 2 and any(ends[0] in gap and ends[1] not in gap for gap in gaps):
                    markers.append(Marker((ends.pop(),), ASSISTANT, spaced=False))
                self._terminators.update(ends[-1:])
        self._open_with_terminator(TOOL, ASSISTANT, answer_ends)
        return markers

    def _open_with_terminator(self, before: int, role: int, answer_ends: set[int]) -> bool:
        ends = {id for gap in self._gaps(before, role) for id in gap if id in self._terminators} - answer_ends
        self._opens |= dict.fromkeys(ends, role)
        return bool(ends)

    def _header(self, gap: Ids) -> Ids:
        """The part of a gap that belongs to the turn after it."""
        ends = [index + 1 for index, id in enumerate(gap) if id in self._terminators]
        if not ends:
            ends = [
                max((len(common_prefix([gap, tail])) for tail in self._tails("call", ASSISTANT)), default=0)
            ]
        return _strip(gap[ends[-1] :], self._tokenizer.spaces | self._trailers)

    def _headers(self, before: int, role: int) -> list[Ids]:
        headers = map(self._header, self._gaps(before, role))
        # Other probes may have something else first, such as a list of tools before a question.
        leads = {self._header(gap)[:1] for gap in self._probes[0].gaps(before, role)}
        return [header for header in headers if not leads or header[:1] in leads]

    def _is_marked(self, headers: Sequence[Ids]) -> bool:
        return bool(self._added(common_prefix(headers)[:1]))

    def _marker(self, headers: Sequence[Ids], role: int, user: Marker | None = None) -> Marker:
        """The shortest start of these headers that names the role."""
        common = common_prefix(headers)
        spaces = self._tokenizer.spaces
        length = 1
        if common[0] in self._shared_leads:
            while length < len(common) and (length == 1 or common[length] not in spaces):
                length += 1
                if common[length - 1] in self._tokenizer.added:
                    break
        ids = common[:length]
        if user and ids == user.ids:
            ids = _strip(common[::-1], spaces)[::-1]
        following = {header[len(ids)] for header in headers if len(header) > len(ids)}
        spaced = len(headers[0]) > len(ids) and following <= spaces
        return Marker(ids, role, spaced and (length > 1 or (role != SYSTEM and bool(self._terminators))))

    def _prologue_chunks(self, user: Marker) -> Iterator[Ids]:
        """The system turns before each probe's first question."""
        bos = self._tokenizer.special_ids.bos
        for probe in self._probes:
            end = next((part.start for part in probe.parts if part.role == USER), 0)
            places = (at for at in range(end, -1, -1) if probe.ids[at : at + len(user.ids)] == user.ids)
            # The system text is blanked, so that no marker reaches into it.
            blanked = {part.start for part in probe.parts}
            prologue = tuple(
                _MESSAGE_TEXT if at in blanked else id for at, id in enumerate(probe.ids[: next(places, 0)])
            )
            if prologue[:1] == (bos,) and bos not in self._shared_leads:
                prologue = prologue[1:]
            cuts = [0, *(at + 1 for at, id in enumerate(prologue) if id in self._terminators), len(prologue)]
            for start, stop in itertools.pairwise(cuts):
                if chunk := _strip(prologue[start:stop], self._tokenizer.spaces | self._trailers):
                    yield tuple(itertools.takewhile(lambda id: id != _MESSAGE_TEXT, chunk))

    def _preambles(self, marker: Ids) -> tuple[Ids, ...]:
        spaces = self._tokenizer.spaces

        def after_marker(kind: str) -> set[Ids]:
            gaps = [
                gap for probe in self._probes if probe.kind == kind for gap in probe.gaps(USER, ASSISTANT)
            ]
            headers = map(self._header, gaps + self._tails(kind, USER))
            return {
                _strip(header[len(marker) :], spaces) for header in headers if header[: len(marker)] == marker
            }

        found = after_marker("plain") | after_marker("prompt")
        # With what closes the content too, a preamble is the whole of an empty answer.
        tail = self._probes[0].tail
        closing = tail[: next((at for at, id in enumerate(tail) if id in self._terminators), 0)]
        found |= {preamble + closing for preamble in found}
        found = {_strip(preamble[::-1], spaces)[::-1] for preamble in found} - {()}
        # What opens reasoning may be masked as a whole. One token alone is the usual slip by one.
        return tuple(
            sorted(found | {preamble for preamble in after_marker("reasoning") if len(preamble) > 1})
        )


def _strip(ids: Ids, unwanted: frozenset[int]) -> Ids:
    """The ids from the first wanted one on."""
    return ids[next((at for at, id in enumerate(ids) if id not in unwanted), len(ids)) :]
