"""Checks of which answers of a conversation are trained."""

from collections.abc import Iterator, Mapping

import numpy as np

from json_regress.terminal import counted
from json_regress_sft.batch import Batch
from json_regress_sft.batch.conversations import Conversations
from json_regress_sft.checks.base import TEMPLATE, TURNS, Check, Code, Found, Overview, Place
from json_regress_sft.checks.hits import Hits
from json_regress_sft.contract import ROLES, SYSTEM, TOOL, USER
from json_regress_sft.plan import Plan
from json_regress_sft.runs import Bools, Ints, Runs, changes_next, flags

_LONGEST_HEADER = 4
"""A source that was cut inside a header ends in at most so many tokens without a role."""


class Prompts(Check):
    needs = TURNS
    ONLY_PROMPT_TRAINED = Code(
        "error",
        "the conversation trains its prompt and no answer",
        fix="label the answer; if truncation removed it, raise max_length or drop the sample",
    )
    ENDS_IN_QUESTION = Code(
        "warning",
        "the conversation ends in a prompt, and not in the answer to it",
        fix="raise max_length, or cut conversations after an answer",
    )

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        chats = batch.conversations
        if chats is None or batch.turns is None or "assistant" not in plan.roles:
            return
        starts, ends, _ = batch.sources
        judged = chats.is_chat & batch.is_derived
        has_answer = flags(len(starts), chats.answer_sources[chats.is_trained & chats.is_begun])
        # Text without a role may be an answer whose header is damaged.
        is_understood = batch.roleless.first_from(starts) >= ends - _LONGEST_HEADER
        only_prompt = judged & is_understood & ~has_answer
        if only_prompt.any():
            answers = Runs.cover(batch.turns.answers.starts, batch.turns.answers.ends)
            only_prompt &= (batch.targets - answers).first_from(starts) < ends
        yield self.ONLY_PROMPT_TRAINED, Hits.at(batch.tokens, ends[only_prompt] - 1)

        asks = np.isin(chats.last_roles, (SYSTEM, USER))
        if (results := np.flatnonzero(chats.last_roles == TOOL)).size:
            # An agent's trace may end in a whole result. One that was cut has no terminator.
            closers = batch.turns.terminators
            asks[results] = closers.searchsorted(chats.last_starts[results]) == closers.searchsorted(
                ends[results]
            )
            if plan.grammar and plan.grammar.joints and not plan.grammar.ends_answers:
                # Where no turn has a terminator, a whole result ends in its closing tag.
                lasts = map(plan.grammar.joints.spellings.token, batch.tokens.ids[ends[results] - 1].tolist())
                asks[results] &= [last != "</tool_response>" for last in lasts]
        yield self.ENDS_IN_QUESTION, Hits.at(batch.tokens, ends[judged & asks & ~only_prompt] - 1)

    def detail(self, code: Code, place: Place) -> str | None:
        batch, chats = place.batch, place.batch.conversations
        assert chats is not None
        source = int(batch.source_of(np.array([place.position]))[0])
        length = int(batch.sources.ends[source] - batch.sources.starts[source])
        if code is self.ONLY_PROMPT_TRAINED and chats.is_begun[chats.answer_sources == source].any():
            return "its answers are masked, and should have labels"
        role = chats.last_roles[source]
        turn = f"a {ROLES[role]} turn" if role in (SYSTEM, USER, TOOL) else "a header"
        last = place.text(chats.last_starts[source], place.position + 1)
        return f"it stops after {counted(length, 'token')}, in {turn}, {last}. An answer should follow"


class TrainedTurns(Check):
    needs = TEMPLATE
    LAST_ANSWER_NOT_TRAINED = Code(
        "warning",
        "an earlier answer is trained, but the last one is masked",
        fix="label every answer, not only the first that the response marker finds",
    )
    ANSWER_NOT_TRAINED = Code(
        "warning",
        "an earlier answer is masked, and --turns all asks for every one",
        fix="label every answer (TRL: assistant_only_loss=True on whole conversations)",
    )

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        if batch.conversations is not None:
            starts, is_last = _masked_answers(batch, batch.conversations)
            yield self.LAST_ANSWER_NOT_TRAINED, Hits.at(batch.tokens, starts[is_last])
            if plan.options.turns == "all":
                yield self.ANSWER_NOT_TRAINED, Hits.at(batch.tokens, starts[~is_last])

    def count(self, batch: Batch, plan: Plan) -> Mapping[str, int]:
        chats = batch.conversations
        if chats is None or plan.options.turns == "all":
            return {}
        starts, is_last = _masked_answers(batch, chats)
        sources = batch.source_of(starts[~is_last])
        sources = np.setdiff1d(sources, batch.source_of(starts[is_last]))
        trained = np.bincount(chats.answer_sources[chats.is_trained], minlength=len(chats.is_chat))[sources]
        return {"last": int((trained == 1).sum()), "some": int((trained > 1).sum())}

    def facts(self, dataset: Overview) -> Iterator[tuple[str, str]]:
        counts = dataset.counts_of(self)
        for key, what in (
            ("last", "only the last answer is trained"),
            ("some", "earlier answers are masked"),
        ):
            if counts[key]:
                yield "turns", f"{what} in {counted(counts[key], 'conversation')} (--turns all reports them)"

    def detail(self, code: Code, place: Place) -> str | None:
        assert place.batch.turns is not None
        stops = place.batch.turns.answers.stops
        text = place.text(place.position, stops[stops.searchsorted(place.position)])
        return f"the labels of {text} are -100, and should be its ids"


def _masked_answers(batch: Batch, chats: Conversations) -> tuple[Ints, Bools]:
    """Where the untrained answers start in sources that train another, and which are their source's last."""
    begun = np.flatnonzero(chats.is_begun)
    sources, is_trained = chats.answer_sources[begun], chats.is_trained[begun]
    trains_one = flags(len(chats.is_chat), sources[is_trained]) & batch.is_derived
    masked = ~is_trained & trains_one[sources]
    return chats.contents[begun[masked]], changes_next(sources)[masked]
