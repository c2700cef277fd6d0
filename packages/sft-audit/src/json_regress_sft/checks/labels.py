"""Checks of the ids, the labels and the mask."""

import numpy as np

from json_regress_sft.batch import Batch
from json_regress_sft.checks.hits import LONE_EOS, Found, Hits
from json_regress_sft.contract import IGNORE, UNSHIFTED
from json_regress_sft.data.rows import BASELINE, IDS
from json_regress_sft.plan import Plan
from json_regress_sft.runs import NO_INTS, Bools, Ints, Runs


def shapes(batch: Batch, plan: Plan) -> Found:
    yield "RESOURCE_LIMIT", Hits.in_rows(batch.tokens.oversized)
    yield "EMPTY_SAMPLE", Hits.in_rows(batch.rows.arrays[IDS].lengths == 0)
    yield "LENGTH_MISMATCH", Hits.in_rows(batch.tokens.uneven)


def values(batch: Batch, plan: Plan) -> Found:
    tokens = batch.tokens
    if tokens.ids.min(initial=0) < 0:
        yield "INVALID_TOKEN_ID", Hits.on(tokens, Runs.where(tokens.ids < 0))
    if plan.vocab_size is not None and int(tokens.ids.max(initial=0)) >= plan.vocab_size:
        yield "TOKEN_OUT_OF_VOCAB", Hits.on(tokens, Runs.where(tokens.ids >= plan.vocab_size))
    yield "INVALID_ATTENTION", Hits.on(tokens, batch.invalid_mask)


def alignment(batch: Batch, plan: Plan) -> Found:
    tokens = batch.tokens
    wrong = Runs.where((tokens.labels != tokens.ids) & tokens.has_label)
    yield "LABEL_TOKEN_MISMATCH", Hits.on(tokens, wrong)
    if wrong and plan.contract == UNSHIFTED:
        followers = tokens.whole(tokens.audited) - Runs.at(tokens.starts) - batch.padding
        testable = tokens.supervised & Runs(followers.starts - 1, followers.ends - 1)
        unlike_next = testable & Runs.where(tokens.labels[:-1] != tokens.ids[1:])
        shifted = (
            (tokens.per_row(wrong) > 0) & (tokens.per_row(testable) > 0) & (tokens.per_row(unlike_next) == 0)
        )
        yield "LABELS_PRESHIFTED", Hits.in_rows(shifted)


def padding(batch: Batch, plan: Plan) -> Found:
    tokens = batch.tokens
    trained = tokens.supervised & (tokens.unattended | Runs.cover(*batch.pad_runs))
    lone = Runs.at(_lone_eos(batch, plan))
    if lone:
        lone -= tokens.whole(tokens.per_row(trained - lone) > 0)
    yield "PADDING_SUPERVISED", Hits.on(tokens, trained - lone)
    yield LONE_EOS, Hits.on(tokens, lone)


def _lone_eos(batch: Batch, plan: Plan) -> Ints:
    if plan.grammar is None:
        return NO_INTS
    tokens = batch.tokens
    starts, ends = (part[batch.pad_runs[0] < batch.pad_runs[1]] for part in batch.pad_runs)
    lone: Bools = (tokens.ids[starts] == plan.marks.eos) & (tokens.supervised.first_from(starts + 1) >= ends)
    return starts[lone & tokens.has_label[starts]]


def amounts(batch: Batch, plan: Plan) -> Found:
    tokens = batch.tokens
    counts = tokens.label_counts
    first = np.zeros(len(counts), bool)
    first[tokens.audited] = tokens.labels[tokens.starts[tokens.audited]] != IGNORE
    yield "NO_SUPERVISION", Hits.in_rows(tokens.audited & (counts == 0))
    yield "FIRST_TOKEN_NOT_PREDICTED", Hits.at(tokens, tokens.starts[first])
    yield "NO_PREDICTION_TARGETS", Hits.in_rows(first & (counts == 1))
    if BASELINE in batch.rows.arrays:
        baseline = batch.rows.arrays[BASELINE].only(tokens.audited)
        rows = np.flatnonzero(baseline.present)
        yield "INVALID_BASELINE", Hits.in_rows(rows[baseline.values < counts[rows]])
        yield "SUPERVISION_REDUCED", Hits.in_rows(rows[baseline.values > counts[rows]])
