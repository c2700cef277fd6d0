"""Checks that need the tokenizer: how sources open, and what of each answer is trained."""

import numpy as np

from json_regress_sft.batch import Batch
from json_regress_sft.checks.hits import Found, Hits
from json_regress_sft.plan import Plan
from json_regress_sft.templates.scan import content_starts, past_spaces

NEED_TERMINATORS = ("END_OF_TURN_NOT_SUPERVISED", "ANSWER_TRUNCATED")
NEED_TEMPLATE = (*NEED_TERMINATORS, "ANSWER_START_MASKED", "EMPTY_ANSWER")


def openings(batch: Batch, plan: Plan) -> Found:
    if plan.marks.bos is not None:
        ids, sources = batch.tokens.ids, batch.sources
        starts = sources.starts[sources.ends - sources.starts > 1]
        doubled = (ids[starts] == plan.marks.bos) & (ids[starts + 1] == plan.marks.bos)
        yield "DOUBLE_BOS", Hits.at(batch.tokens, starts[doubled] + 1)


def answers(batch: Batch, plan: Plan) -> Found:
    if batch.turns is None or plan.grammar is None:
        return
    tokens, found = batch.tokens, batch.turns.answers
    trained = tokens.supervised.first_from(found.starts) < found.ends
    stop_is_masked = found.closed & ~tokens.has_label.take(found.stops, mode="clip")
    endless = trained & (stop_is_masked | found.unclosed)
    yield "END_OF_TURN_NOT_SUPERVISED", Hits.at(tokens, (found.stops - found.unclosed)[endless])

    lasts = found.stops[found.truncated] - 1
    rows = tokens.row_of(lasts)
    # Under the shifted contract, a row's last terminator may be only in its labels.
    finished = np.isin(tokens.last_labels[rows], list(plan.grammar.terminators))
    finished &= batch.padding.skip(lasts + 1) >= tokens.ends[rows]
    yield "ANSWER_TRUNCATED", Hits.at(tokens, lasts[~finished])

    bodies, stops, whole = found.bodies[trained], found.stops[trained], ~found.truncated[trained]
    contents = content_starts(tokens.ids, bodies, stops, plan.grammar)
    empty = whole & (past_spaces(tokens.ids, contents, stops, plan.grammar) >= stops)
    yield "EMPTY_ANSWER", Hits.at(tokens, np.where(found.closed[trained], stops, stops - 1)[empty])

    # A preamble whose labels start part-way through was meant as content.
    first_labels = tokens.supervised.first_from(bodies)
    partly = np.flatnonzero((bodies < first_labels) & (first_labels < contents))
    earlier = content_starts(tokens.ids, bodies[partly], first_labels[partly], plan.grammar)
    contents[partly] = np.where(earlier < first_labels[partly], earlier, contents[partly])
    masked = ~empty & (contents < stops) & ~tokens.has_label.take(contents, mode="clip")
    yield "ANSWER_START_MASKED", Hits.at(tokens, contents[masked])
