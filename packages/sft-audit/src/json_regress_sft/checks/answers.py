"""Checks of what is trained of each answer, as the chat template marks them."""

import numpy as np

from json_regress_sft.batch import Batch
from json_regress_sft.checks.base import (
    TEMPLATE,
    TERMINATORS,
    Check,
    Code,
    Found,
)
from json_regress_sft.checks.hits import Hits
from json_regress_sft.plan import Plan
from json_regress_sft.runs import Bools
from json_regress_sft.templates.scan import Answers, content_starts, past_spaces


class AnswerEnds(Check):
    needs = TERMINATORS
    END_OF_TURN_NOT_SUPERVISED = Code(
        "error",
        "an answer is trained but its terminator is not, so the model does not learn to stop",
        fix="use a pad token that is not the terminator, or mask padding by position and not by id",
    )
    ANSWER_TRUNCATED = Code(
        "warning", "the source ends inside an answer", fix="raise max_length, or drop samples that exceed it"
    )

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        if batch.turns is None:
            return
        tokens, answers = batch.tokens, batch.turns.answers
        terminator_is_masked = answers.closed & ~tokens.has_label.take(answers.stops, mode="clip")
        endless = _trained(batch, answers) & (terminator_is_masked | answers.unclosed)
        places = np.where(answers.unclosed, answers.stops - 1, answers.stops)
        yield self.END_OF_TURN_NOT_SUPERVISED, Hits.at(tokens, places[endless])

        lasts = answers.stops[answers.truncated] - 1
        rows = tokens.row_of(lasts)
        # Under the shifted contract, a row's last terminator may be only in its labels.
        finished = np.isin(tokens.last_labels[rows], list(plan.closers))
        finished &= batch.padding.skip(lasts + 1) >= tokens.ends[rows]
        yield self.ANSWER_TRUNCATED, Hits.at(tokens, lasts[~finished])


class AnswerContent(Check):
    needs = TEMPLATE
    ANSWER_START_MASKED = Code(
        "warning",
        "a trained answer's first token is masked",
        fix="measure the prompt with the same add_special_tokens setting as the full text",
    )
    EMPTY_ANSWER = Code(
        "warning",
        "a trained answer has no content",
        fix="use a chat template that renders tool_calls, or drop empty answers",
    )

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        if batch.turns is None or plan.grammar is None:
            return
        tokens, answers = batch.tokens, batch.turns.answers
        trained = _trained(batch, answers)
        bodies, stops = answers.bodies[trained], answers.stops[trained]
        contents = content_starts(tokens.ids, bodies, stops, plan.grammar)
        empty = ~answers.truncated[trained] & (
            past_spaces(tokens.ids, contents, stops, plan.grammar) >= stops
        )
        yield self.EMPTY_ANSWER, Hits.at(tokens, np.where(answers.closed[trained], stops, stops - 1)[empty])

        # A preamble whose labels start part-way through was meant as content.
        first_labels = tokens.supervised.first_from(bodies)
        partly = np.flatnonzero((bodies < first_labels) & (first_labels < contents))
        earlier = content_starts(tokens.ids, bodies[partly], first_labels[partly], plan.grammar)
        contents[partly] = np.where(earlier < first_labels[partly], earlier, contents[partly])
        masked = ~empty & (contents < stops) & ~tokens.has_label.take(contents, mode="clip")
        yield self.ANSWER_START_MASKED, Hits.at(tokens, contents[masked])


def _trained(batch: Batch, answers: Answers) -> Bools:
    """Which answers have a label on any of their tokens."""
    return batch.tokens.supervised.first_from(answers.starts) < answers.ends
