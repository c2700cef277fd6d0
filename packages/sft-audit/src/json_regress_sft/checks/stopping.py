"""Checks that the model learns to stop, and learns it where an answer really ends."""

from collections.abc import Iterator, Mapping

import numpy as np

from json_regress_sft.batch import Batch
from json_regress_sft.checks.base import EOS, Check, Code, Found, Overview, Place
from json_regress_sft.checks.hits import WHOLE_DOCUMENT, Hits
from json_regress_sft.plan import Plan
from json_regress_sft.runs import NO_INTS, Bools, Ints, Runs, changes_next


class EndOfText(Check):
    """For sources with no turn, and for chats whose template has no token that could end them."""

    needs = EOS
    on_raw = True
    EOS_NOT_TRAINED = Code(
        "warning",
        "an answer is trained but no EOS is, so the model does not learn to stop",
        fix="append the EOS to each answer, and give it a label; if answers were cut, raise max_length",
    )

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        if plan.is_raw:
            return
        starts, ends, _ = batch.sources
        first_labels = batch.tokens.supervised.first_from(starts)
        # A text that is trained whole may have its first token masked, but no more.
        has_prompt = (first_labels > starts + 1) | plan.trainer.has_completions
        answered = _plain(batch) & has_prompt & (first_labels < ends)
        places = _masked_eos_after_answers(batch, plan)
        if answered.any():
            places = np.union1d(places, ends[answered & ~_trains_eos(batch, plan)] - 1)
        yield self.EOS_NOT_TRAINED, Hits.at(batch.tokens, places)

    def count(self, batch: Batch, plan: Plan) -> Mapping[str, int]:
        # Of raw data only chats are asked for an EOS, since their template decides what a trainer will see.
        is_chat = plan.layout is not None and (plan.layout.form, plan.layout.sides) == ("messages", "none")
        if plan.is_raw and not (is_chat and _ends_turns_in_text(plan)):
            return {}
        texts = batch.is_derived if _ends_turns_in_text(plan) else batch.is_text
        if not texts.any():
            return {}
        return {"texts": texts.sum(), "ended": (texts & _trains_eos(batch, plan)).sum()}

    def in_dataset(self, dataset: Overview) -> Found:
        # Long texts are cut as a matter of course, so there it is a fault only if none has an EOS.
        counts = dataset.counts_of(self)
        if counts["texts"] and not counts["ended"] and self.EOS_NOT_TRAINED.name not in dataset.codes:
            yield self.EOS_NOT_TRAINED, WHOLE_DOCUMENT

    def facts(self, dataset: Overview) -> Iterator[tuple[str, str]]:
        counts = dataset.counts_of(self)
        endless = counts["texts"] - counts["ended"]
        if endless and counts["ended"] and self.EOS_NOT_TRAINED.name not in dataset.codes:
            yield "texts", f"{endless:,} of {counts['texts']:,} train no EOS, as when max_length cuts them"

    def message(self, code: Code, dataset: Overview, about_document: bool) -> str:
        if not about_document:
            return code.message
        message = "no text trains an EOS, so the model does not learn to stop"
        if _ends_turns_in_text(dataset.plan):
            return f"{message}; the chat template's markers are ordinary text to this tokenizer"
        return message

    def detail(self, code: Code, place: Place) -> str | None:
        eos = place.plan.special_ids.eos
        assert eos is not None
        if place.batch.tokens.ids[place.position] == eos:
            return f"the label of {place.quote([eos])} is -100, and should be {eos}"
        last = place.text(place.position, place.position + 1)
        return f"it ends in {last}, and a trained {place.quote([eos])} should follow"


def _plain(batch: Batch) -> Bools:
    chats = batch.conversations
    return batch.is_derived if chats is None else batch.is_derived & ~chats.is_chat


def _ends_turns_in_text(plan: Plan) -> bool:
    """Whether the template's markers are all ordinary tokens, at none of which a model stops.

    ChatML is such a template on a base model, whose vocabulary lacks `<|im_end|>`.
    """
    grammar = plan.grammar
    return bool(grammar and grammar.text_markers and not grammar.ends_answers)


def _masked_eos_after_answers(batch: Batch, plan: Plan) -> Ints:
    """Under a template with no terminator, each EOS that was put after a trained answer, and has no label."""
    if plan.grammar is None or plan.grammar.ends_answers or batch.turns is None:
        return NO_INTS
    tokens, answers = batch.tokens, batch.turns.answers
    # An answer that has taken the next marker's label stops at that.
    after = answers.ends[(answers.ends == answers.stops) & (answers.ends < len(tokens.ids))]
    after = after[tokens.has_label[after - 1] & (tokens.row_of(after) == tokens.row_of(after - 1))]
    after = after[batch.is_derived[batch.source_of(after - 1)] & ~tokens.unattended.holds(after)]
    masked: Ints = after[(tokens.ids[after] == plan.special_ids.eos) & ~tokens.has_label[after]]
    return masked


def _trains_eos(batch: Batch, plan: Plan) -> Bools:
    """For each source: an id that stops the model has a label in it, or right after it."""
    tokens, (starts, ends, rows) = batch.tokens, batch.sources
    assert plan.special_ids.eos is not None
    stops = [plan.special_ids.eos, *plan.closers, *(plan.trainer.stop_ids or ())]
    # A source's first token is never predicted, though as a BOS it may have the id of the EOS.
    inside = Runs.where(np.isin(tokens.labels, stops)).first_from(starts + 1) < np.minimum(
        ends + 1, tokens.ends[rows]
    )
    trains: Bools = inside | (changes_next(rows) & np.isin(tokens.last_labels[rows], stops))
    return trains


def last_answers(batch: Batch) -> tuple[Ints, Ints]:
    """The indices of the trained answers that end their source with a terminator, and of those sources."""
    chats = batch.conversations
    if chats is None or batch.turns is None:
        return NO_INTS, NO_INTS
    answers, sources = batch.turns.answers, chats.answer_sources
    is_last = (answers.ends >= batch.sources.ends[sources]) & batch.is_derived[sources]
    chosen = np.flatnonzero(is_last & answers.closed & chats.is_trained)
    return chosen, sources[chosen]


class StopTokens(Check):
    TERMINATOR_DOES_NOT_STOP = Code(
        "warning",
        "the answer's terminator is not a stop token of the model's generation config",
        fix="add it to model.generation_config.eos_token_id (TRL: set eos_token in SFTConfig)",
    )

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        if plan.trainer.stop_ids is None or batch.turns is None:
            return
        tokens, (chosen, sources) = batch.tokens, last_answers(batch)
        terminators = batch.turns.answers.stops[chosen]
        # A trained EOS after the terminator stops the model as well.
        limits = np.minimum(batch.sources.ends[sources] + 1, tokens.ends[batch.sources.rows[sources]])
        stop_ids = list(plan.trainer.stop_ids)
        stops = Runs.where(np.isin(tokens.labels, stop_ids)).first_from(terminators) < limits
        stops |= np.isin(tokens.ids[terminators], stop_ids)
        yield self.TERMINATOR_DOES_NOT_STOP, Hits.at(tokens, terminators[~stops])

    def detail(self, code: Code, place: Place) -> str | None:
        stops = ", ".join(place.quote([id]) for id in sorted(place.plan.trainer.stop_ids or ()))
        terminator = place.text(place.position, place.position + 1)
        return f"the answer ends in {terminator}, and generation stops only at {stops}"
