"""Checks that the model learns to stop, and learns it where an answer really ends."""

from collections.abc import Iterator, Mapping

import numpy as np

from json_regress.terminal import counted
from json_regress_sft.batch import Batch
from json_regress_sft.checks.base import EOS, Check, Code, Found, Overview, Place
from json_regress_sft.checks.hits import WHOLE_DOCUMENT, Hits
from json_regress_sft.contract import ASSISTANT, TOOL
from json_regress_sft.plan import Plan
from json_regress_sft.runs import NO_INTS, Bools, Ints, Runs, changes_next
from json_regress_sft.templates.grammar import Grammar
from json_regress_sft.templates.scan import Answers


class EndOfText(Check):
    """For sources with no turn, and for chats whose template ends answers with no terminator."""

    needs = EOS
    on_raw = True
    EOS_NOT_TRAINED = Code(
        "warning",
        "an answer is trained but no EOS is, so the model does not learn to stop",
        fix="append the EOS to each answer, and give it a label; if answers were cut, raise max_length",
    )
    EMPTY_COMPLETION = Code(
        "warning",
        "only white space or an EOS is trained after the prompt, so the model learns to say nothing",
        fix="drop the rows whose completion is empty",
    )

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        if plan.is_raw:
            return
        starts, ends, _ = batch.sources
        first_labels = batch.tokens.supervised.first_from(starts)
        # A text that is trained whole may have its first token masked, but no more.
        has_prompt = (first_labels > starts + 1) | plan.trainer.has_completions
        answered = _plain(batch) & has_prompt & (first_labels < ends)
        places = _unstopped_answers(batch, plan)
        if answered.any():
            places = np.union1d(places, ends[answered & ~_trains_eos(batch, plan)] - 1)
            ids, own = batch.tokens.ids, answered & (first_labels > starts)
            blanks = Runs.where(np.isin(ids, [*plan.spaces, *_eos_ids(plan)]))
            lasts = ends[own][blanks.skip(first_labels[own]) >= ends[own]] - 1
            yield self.EMPTY_COMPLETION, Hits.at(batch.tokens, lasts[ids[lasts] == plan.special_ids.eos])
        yield self.EOS_NOT_TRAINED, Hits.at(batch.tokens, places)

    def count(self, batch: Batch, plan: Plan) -> Mapping[str, int]:
        if not plan.trainer.generates:
            return {}
        # Of raw data only chats are asked for an EOS, since their template decides what a trainer will see.
        is_chat = plan.layout is not None and plan.layout.form == "messages"
        if is_chat and plan.grammar is None:
            # The template's terminator is not known, so any control token in the last answer may be it.
            starts, stop_ids = batch.sources.starts, [*_eos_ids(plan), *plan.reserved]
            ended = _trains_one_of(stop_ids, batch, np.arange(len(starts)), starts)
            return {"texts": len(starts), "ended": ended.sum()}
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
        if dataset.plan.trainer.empty_completions and self.EMPTY_COMPLETION.name not in dataset.codes:
            yield self.EMPTY_COMPLETION, WHOLE_DOCUMENT

    def not_run(self, dataset: Overview) -> Iterator[tuple[Code, str]]:
        if dataset.plan.trainer.empty_completions is None and dataset.counts_of(self)["texts"]:
            yield self.EMPTY_COMPLETION, "the prompts are trained too; audit the raw rows"
        plan, grammar = dataset.plan, dataset.plan.grammar
        if plan.layout is not None and grammar and not (grammar.ends_answers or grammar.text_markers):
            # Such a model stops at the next turn's marker, which a trainer may or may not add and train.
            yield self.EOS_NOT_TRAINED, "the chat template ends answers with no terminator"

    def facts(self, dataset: Overview) -> Iterator[tuple[str, str]]:
        counts = dataset.counts_of(self)
        endless = counts["texts"] - counts["ended"]
        if endless and counts["ended"] and self.EOS_NOT_TRAINED.name not in dataset.codes:
            yield "texts", f"{endless:,} of {counts['texts']:,} train no EOS, as when max_length cuts them"

    def message(self, code: Code, dataset: Overview, about_document: bool) -> str:
        message = code.message
        if about_document and code is self.EMPTY_COMPLETION:
            rows = counted(dataset.plan.trainer.empty_completions or 0, "row")
            return f"the completion is empty in {rows}, so the model learns to say nothing"
        if about_document:
            message = "no text trains an EOS, so the model does not learn to stop"
        if code is self.EOS_NOT_TRAINED and _ends_turns_in_text(dataset.plan):
            return f"{message}; the chat template's markers are ordinary text to this tokenizer"
        return message

    def detail(self, code: Code, place: Place) -> str | None:
        if code is self.EMPTY_COMPLETION:
            return None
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


def is_followed_by_eos(batch: Batch, plan: Plan, answers: Answers) -> Bools:
    """For each answer: the next token of its row is the EOS, as when a trainer adds one."""
    tokens = batch.tokens
    is_in_row = answers.ends < tokens.ends[tokens.row_of(answers.starts)]
    followed: Bools = is_in_row & (tokens.ids.take(answers.ends, mode="clip") == plan.special_ids.eos)
    return followed


def _unstopped_answers(batch: Batch, plan: Plan) -> Ints:
    """Under a template with no terminator: where a trained answer lacks the token at which to stop.

    Such a model stops by writing the next turn's marker, or an EOS. With «» around the labels:

        <|assistant|>«Lima<|user|>»    it learns to stop
        <|assistant|>«Lima<eos>»       it learns to stop
        <|assistant|>«Lima»<eos>       a finding at the masked EOS
        <|assistant|>«Lima»            a finding at the source's last token
    """
    chats, tokens = batch.conversations, batch.tokens
    if plan.grammar is None or plan.grammar.ends_answers or batch.turns is None or chats is None:
        return NO_INTS
    answers, sources = batch.turns.answers, chats.answer_sources
    # An answer that has taken the next marker's label stops at that.
    judged = (answers.ends == answers.stops) & batch.is_derived[sources]
    has_masked_eos = judged & is_followed_by_eos(batch, plan, answers) & tokens.has_label[answers.ends - 1]
    has_masked_eos &= ~tokens.supervised.holds(answers.ends) & ~tokens.unattended.holds(answers.ends)
    masked_eos: Ints = answers.ends[has_masked_eos]
    if plan.layout is not None:
        # Preference data teaches which answer is better, and a reward model never generates.
        return masked_eos
    is_last = answers.ends >= batch.sources.ends[sources]
    lasts = np.flatnonzero(judged & is_last & chats.is_trained & chats.is_begun & ~has_masked_eos)
    last_tokens = answers.ends[lasts] - 1
    stop_ids = [*_eos_ids(plan), *_turn_starts(plan.grammar)]
    return np.append(masked_eos, last_tokens[~_trains_one_of(stop_ids, batch, sources[lasts], last_tokens)])


def _turn_starts(grammar: Grammar) -> set[int]:
    """The added tokens with which a model hands over to another role.

    GLM writes one `<|observation|>` before all the results of a call. So that token is no marker of a turn,
    but a control token at the end of the answer.
    """
    form, mentions = grammar.interior.forms.get(ASSISTANT), grammar.interior.mentions
    control = set(form.tags if form else ()) - (mentions.tags if mentions else set())
    return control | {marker.ids[0] for marker in grammar.markers}


def _eos_ids(plan: Plan) -> list[int]:
    """The EOS, and the other ids that stop the model."""
    assert plan.special_ids.eos is not None
    return [plan.special_ids.eos, *plan.closers, *(plan.trainer.stop_ids or ())]


def _trains_eos(batch: Batch, plan: Plan) -> Bools:
    """For each source: an id that stops the model has a label in it, or right after it."""
    starts = batch.sources.starts
    # A source's first token is never predicted, though as a BOS it may have the id of the EOS.
    return _trains_one_of(_eos_ids(plan), batch, np.arange(len(starts)), starts + 1)


def _trains_one_of(ids: list[int], batch: Batch, sources: Ints, starts: Ints) -> Bools:
    """For each of these sources: one of the ids is a label from `starts` on, up to the token after it."""
    tokens, rows = batch.tokens, batch.sources.rows[sources]
    limits = np.minimum(batch.sources.ends[sources] + 1, tokens.ends[rows])
    trains: Bools = Runs.where(np.isin(tokens.labels, ids)).first_from(starts) < limits
    # Under the shifted contract, the token after a row may be only in its labels.
    trains |= changes_next(batch.sources.rows)[sources] & np.isin(tokens.last_labels[rows], ids)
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


def _last_handovers(batch: Batch, grammar: Grammar) -> tuple[Ints, Ints]:
    """With no terminator: the trained markers that end each source's last answer, and their sources."""
    assert batch.turns is not None
    assert batch.conversations is not None
    tokens, sources, lasts = batch.tokens, batch.conversations.answer_sources, batch.turns.answers.ends - 1
    own = changes_next(sources) & batch.is_derived[sources] & batch.conversations.is_begun
    own &= np.isin(tokens.ids[lasts], list(_turn_starts(grammar))) & tokens.has_label[lasts]
    return lasts[own], sources[own]


def _earlier_ends(batch: Batch, grammar: Grammar, stop_ids: list[int]) -> Ints:
    """Where an answer before its source's last hands over to another role, and trains no stop token.

    Of answers with a terminator only calls are judged, since gpt-oss ends the others with a token at which
    it must not stop.
    """
    assert batch.turns is not None
    assert batch.conversations is not None
    chats, answers, labels = batch.conversations, batch.turns.answers, batch.tokens.labels
    if grammar.ends_answers:
        messages, places = batch.turns.messages, answers.stops
        calls = messages.bodies[np.roll(messages.roles, -1) == TOOL]
        hands_over = answers.closed & chats.is_trained & np.isin(answers.bodies, calls)
        hands_over &= batch.tokens.has_label.take(places, mode="clip")
    else:
        places = Runs.where(np.isin(labels, list(_turn_starts(grammar)))).first_from(answers.bodies)
        hands_over = places < answers.ends
    hands_over &= ~changes_next(chats.answer_sources) & batch.is_derived[chats.answer_sources]
    goes_on = Runs.where(np.isin(labels, stop_ids)).first_from(answers.bodies) >= answers.ends
    ends: Ints = places[hands_over & goes_on]
    return ends


class StopTokens(Check):
    TERMINATOR_DOES_NOT_STOP = Code(
        "warning",
        "the answer's terminator is not a stop token of the model's generation config",
        fix="add it to model.generation_config.eos_token_id (TRL: set eos_token in SFTConfig)",
    )

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        if plan.trainer.stop_ids is None or batch.turns is None or batch.conversations is None:
            return
        tokens, (chosen, sources) = batch.tokens, last_answers(batch)
        terminators = batch.turns.answers.stops[chosen]
        if plan.grammar is not None and not plan.grammar.ends_answers:
            handovers, their_sources = _last_handovers(batch, plan.grammar)
            terminators, sources = np.append(terminators, handovers), np.append(sources, their_sources)
        # A trained EOS after the terminator stops the model as well.
        stop_ids = list(plan.trainer.stop_ids)
        stops = _trains_one_of(stop_ids, batch, sources, terminators)
        stops |= np.isin(tokens.ids[terminators], stop_ids)
        earlier = _earlier_ends(batch, plan.grammar, stop_ids) if plan.grammar else NO_INTS
        yield self.TERMINATOR_DOES_NOT_STOP, Hits.at(tokens, np.union1d(terminators[~stops], earlier))

    def detail(self, code: Code, place: Place) -> str | None:
        stops = ", ".join(place.quote([id]) for id in sorted(place.plan.trainer.stop_ids or ()))
        terminator = place.text(place.position, place.position + 1)
        return f"the answer ends in {terminator}, and generation stops only at {stops}"
