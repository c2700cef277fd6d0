"""Checks of the ids, the labels and the mask, token by token."""

from json_regress_sft.batch import Batch
from json_regress_sft.checks.base import TOKENIZER, VOCAB_SIZE, Check, Code, Found, Overview
from json_regress_sft.checks.hits import Hits
from json_regress_sft.contract import IMAGE_PLACEHOLDER, UNSHIFTED
from json_regress_sft.plan import Plan
from json_regress_sft.runs import NO_RUNS, Runs


class NegativeIds(Check):
    INVALID_TOKEN_ID = Code(
        "error",
        "the token id is negative",
        fix="copy input_ids before writing -100 into the labels",
        spoils_count=True,
    )

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        tokens = batch.tokens
        if tokens.ids.min(initial=0) < 0:
            placeholders = Runs.where(tokens.ids == IMAGE_PLACEHOLDER) - tokens.supervised
            placeholders -= tokens.whole(batch.spans.given)
            yield self.INVALID_TOKEN_ID, Hits.on(tokens, Runs.where(tokens.ids < 0) - placeholders)


class IdsBeyondVocabulary(Check):
    needs = VOCAB_SIZE
    on_raw = True
    TOKEN_OUT_OF_VOCAB = Code(
        "error",
        "the token id is beyond the model's vocabulary",
        fix="call model.resize_token_embeddings(len(tokenizer)) and pass --vocab-size, "
        "or pad with a known token",
    )

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        assert plan.vocab_size is not None
        tokens = batch.tokens
        if int(tokens.ids.max(initial=0)) >= plan.vocab_size:
            yield self.TOKEN_OUT_OF_VOCAB, Hits.on(tokens, Runs.where(tokens.ids >= plan.vocab_size))

    def message(self, code: Code, dataset: Overview, about_document: bool) -> str:
        return f"{code.message} of {dataset.plan.vocab_size:,}"


class MaskValues(Check):
    INVALID_ATTENTION = Code(
        "error",
        "the mask is neither 0 nor 1",
        fix="if it numbers packed sources, pass --mask-segments",
        spoils_count=True,
    )

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        yield self.INVALID_ATTENTION, Hits.on(batch.tokens, batch.invalid_mask)


class LabelAlignment(Check):
    LABELS_PRESHIFTED = Code(
        "error",
        "each label is the next token, and the model will shift the labels again",
        fix="do not shift them; if your loss does not shift, pass --contract causal-lm-shifted-v1",
    )
    LABEL_TOKEN_MISMATCH = Code(
        "error",
        "the label is neither the token nor -100",
        fix="copy the labels from input_ids, then mask",
        spoils_count=True,
    )

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        tokens = batch.tokens
        wrong = Runs.where((tokens.labels != tokens.ids) & tokens.has_label)
        yield self.LABEL_TOKEN_MISMATCH, Hits.on(tokens, wrong)
        if wrong and plan.contract == UNSHIFTED:
            # A row was shifted if each of its labels that has a next token is that token.
            followers = tokens.whole(tokens.audited) - Runs.at(tokens.starts) - batch.padding
            has_next = tokens.supervised & Runs(followers.starts - 1, followers.ends - 1)
            unlike_next = has_next & Runs.where(tokens.labels[:-1] != tokens.ids[1:])
            all_like_next = (tokens.per_row(has_next) > 0) & (tokens.per_row(unlike_next) == 0)
            yield self.LABELS_PRESHIFTED, Hits.in_rows((tokens.per_row(wrong) > 0) & all_like_next)


class TrainedPadding(Check):
    """Trainers add one trained EOS to a rendered chat, which looks like one token of padding.

    Such a lone EOS is only noted. It becomes a finding if the dataset has other trained padding.
    """

    PADDING_SUPERVISED = Code(
        "error", "padding has a label", fix="set labels to -100 on padding, or leave padding to the collator"
    )

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        yield self.PADDING_SUPERVISED, Hits.on(batch.tokens, _trained_padding(batch) - _lone_eos(batch, plan))

    def note(self, batch: Batch, plan: Plan) -> Hits | None:
        return Hits.on(batch.tokens, _lone_eos(batch, plan)) or None

    def in_dataset(self, dataset: Overview) -> Found:
        if self.PADDING_SUPERVISED.name in dataset.codes:
            yield self.PADDING_SUPERVISED, Hits.join(dataset.notes_of(self))


def _trained_padding(batch: Batch) -> Runs:
    return batch.tokens.supervised & (batch.tokens.unattended | Runs.cover(*batch.pad_runs))


def _lone_eos(batch: Batch, plan: Plan) -> Runs:
    """Each EOS that starts a run of pad ids and has its only label, in rows with no other trained padding."""
    if plan.grammar is None:
        return NO_RUNS
    tokens = batch.tokens
    starts, ends = batch.pad_runs
    filled = starts < ends
    starts, ends = starts[filled], ends[filled]
    is_trained_eos = (tokens.ids[starts] == plan.special_ids.eos) & tokens.has_label[starts]
    lone = Runs.at(starts[is_trained_eos & (tokens.supervised.first_from(starts + 1) >= ends)])
    if not lone:
        return NO_RUNS
    return lone - tokens.whole(tokens.per_row(_trained_padding(batch) - lone) > 0)


class DoubleBos(Check):
    needs = TOKENIZER
    DOUBLE_BOS = Code(
        "error",
        "the source starts with two BOS ids",
        fix="tokenize rendered chats with add_special_tokens=False",
    )

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        if plan.special_ids.bos is not None:
            ids, sources = batch.tokens.ids, batch.sources
            starts = sources.starts[sources.ends - sources.starts > 1]
            doubled = (ids[starts] == plan.special_ids.bos) & (ids[starts + 1] == plan.special_ids.bos)
            yield self.DOUBLE_BOS, Hits.at(batch.tokens, starts[doubled] + 1)
