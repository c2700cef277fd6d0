"""Running the real scanner over the probes, to finish a grammar and to refuse a wrong one.

The true role of each probe's text is known, so the scan can be held to it. Under Gemma's template:

    probe     <start_of_turn>user\\n  Sysqz   \\n\\n  Uaqz  <end_of_turn>
    truth                            system        user
    scanned   user                   user    user  user  user

System text in a user turn is recorded, as `inside_user`. Any other wrong role makes the template unlearnable.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from json_regress_sft.contract import ASSISTANT, IGNORE, ROLES, SYSTEM, TOOL, UNKNOWN, USER
from json_regress_sft.runs import Bools, Ints, expand, flags
from json_regress_sft.templates.grammar import Grammar
from json_regress_sft.templates.probes import Probe, Unlearnable, end_to_end
from json_regress_sft.templates.scan import Turns, scan
from json_regress_sft.templates.tokenizer import Tokenizer


class Trial:
    """The probes laid end to end, with the true role of each token of their texts."""

    def __init__(self, probes: Sequence[Probe]) -> None:
        self._probes = probes
        self._ids, self._offsets = end_to_end(probes)
        self._truth = np.full(len(self._ids), UNKNOWN)
        for probe, offset in zip(probes, self._offsets, strict=False):
            for part in probe.parts:
                self._truth[offset + part.start : offset + part.end] = part.role

    def refine(self, grammar: Grammar, tokenizer: Tokenizer) -> Grammar:
        """Add what only a scan can show. Raises `Unlearnable` if some text still gets a wrong role."""
        turns = self._scan(grammar)
        runs_on = frozenset((before, after) for before, after in turns.runs_on.tolist())
        plain_roles = turns.messages.roles[turns.messages.sources == 0].tolist()
        always_prompts = plain_roles[-2:] == [ASSISTANT, ASSISTANT]
        grammar = dataclasses.replace(grammar, runs_on=runs_on, always_prompts=always_prompts)
        turns = self._scan(grammar)
        roles = self._roles(turns)
        inside_user = frozenset({SYSTEM, TOOL} & set(self._truth[roles == USER].tolist()))
        # Where a probe was misread, an added token of its may start a turn that no marker covers.
        is_misread = np.logical_or.reduceat(self._wrong(roles), self._offsets[:-1])
        sound = np.repeat(~is_misread, np.diff(self._offsets))
        suspects = tokenizer.added & set(self._ids[~sound].tolist())
        # A token that only an answer's marker has, such as Llama's `<|end_header_id|>`, is not in its text.
        in_answers = flags(len(roles), expand(turns.answers.bodies, turns.answers.ends))
        grammar = dataclasses.replace(
            grammar,
            inside_user=inside_user,
            not_in_answers=(suspects | tokenizer.control) - set(self._ids[sound & in_answers].tolist()),
            not_in_results=suspects - set(self._ids[sound & (roles == TOOL)].tolist()),
        )

        roles = self._roles(self._scan(grammar))
        if (wrong := self._wrong(roles)).any():
            at = wrong.argmax()
            real, found = ROLES[self._truth[at]], ROLES[roles[at]]
            raise Unlearnable(f"the chat template's markers do not tell {real} text from {found} text")
        if UNKNOWN in roles[: self._offsets[1]][: self._probes[0].parts[-1].end]:
            raise Unlearnable("the chat template's markers leave part of a plain conversation without a role")
        openings = [(grammar.special_ids.bos,), *(marker.ids for marker in grammar.markers)]
        for opening in openings:
            candidate = dataclasses.replace(grammar, opening=opening)  # type: ignore[arg-type]
            if self._scan(candidate).opened.all():
                return candidate
        return grammar

    def _scan(self, grammar: Grammar) -> Turns:
        labels = np.full(len(self._ids), IGNORE)
        return scan(self._ids, labels, self._offsets[:-1], self._offsets[1:], grammar)

    def _roles(self, turns: Turns) -> Ints:
        roles = np.full(len(self._ids), UNKNOWN)
        roles[expand(turns.starts, turns.ends)] = np.repeat(turns.roles, turns.ends - turns.starts)
        return roles

    def _wrong(self, roles: Ints) -> Bools:
        # System and tool text may stand in a user turn, which `inside_user` records.
        borrowed = (roles == USER) & (self._truth != ASSISTANT)
        wrong: Bools = (self._truth != UNKNOWN) & (roles != UNKNOWN) & (roles != self._truth) & ~borrowed
        return wrong
