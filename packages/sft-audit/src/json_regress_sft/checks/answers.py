"""Checks of what is trained of each answer, as the chat template marks them."""

from collections.abc import Iterator, Mapping

import numpy as np

from json_regress.terminal import counted
from json_regress_sft.batch import Batch
from json_regress_sft.checks.base import TEMPLATE, TERMINATORS, Check, Code, Found, Overview, Place
from json_regress_sft.checks.hits import Hits
from json_regress_sft.contract import ASSISTANT, IMAGE_PLACEHOLDER, ROLES, TOOL
from json_regress_sft.plan import Plan
from json_regress_sft.runs import NO_INTS, NO_RUNS, Bools, Ints, Runs
from json_regress_sft.templates.blocks import whole_blocks
from json_regress_sft.templates.grammar import Grammar, past_spaces
from json_regress_sft.templates.mentions import RESULT_OPENING, opens_result
from json_regress_sft.templates.scan import content_starts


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
        if batch.turns is None or batch.conversations is None:
            return
        tokens, answers = batch.tokens, batch.turns.answers
        terminator_is_masked = answers.closed & ~tokens.has_label.take(answers.stops, mode="clip")
        endless = batch.conversations.is_trained & (terminator_is_masked | answers.unclosed)
        places = np.where(answers.unclosed, answers.stops - 1, answers.stops)
        if plan.grammar and (second := plan.grammar.interior.second_terminator) is not None:
            # Inkling ends a message with one token, and stops at a second. That one must have its label
            # wherever it stands, and a conversation's last answer must have it.
            is_last = answers.ends >= batch.sources.ends[batch.conversations.answer_sources]
            is_there = (answers.stops + 1 < answers.ends) & (
                tokens.ids.take(places + 1, mode="clip") == second
            )
            lacks = np.where(is_there, ~tokens.has_label.take(places + 1, mode="clip"), is_last)
            lacks &= batch.conversations.is_trained & answers.closed & ~endless
            places = np.where(lacks & is_there, places + 1, places)
            endless |= lacks
        yield self.END_OF_TURN_NOT_SUPERVISED, Hits.at(tokens, places[endless])

        lasts = answers.stops[answers.truncated] - 1
        rows = tokens.row_of(lasts)
        # Under the shifted contract, a row's last terminator may be only in its labels.
        finished = np.isin(tokens.last_labels[rows], list(plan.closers))
        finished &= batch.padding.skip(lasts + 1) >= tokens.ends[rows]
        yield self.ANSWER_TRUNCATED, Hits.at(tokens, lasts[~finished])

    def detail(self, code: Code, place: Place) -> str | None:
        id = int(place.batch.tokens.ids[place.position])
        second = place.plan.grammar and place.plan.grammar.interior.second_terminator
        if second and id != second and place.batch.tokens.has_label[place.position]:
            return f"after {place.quote([id])} the answer should end in a trained {place.quote([second])}"
        if id in place.plan.closers or id == second:
            return f"the label of {place.quote([id])} is -100, and should be {id}"
        return f"the answer stops at {place.quote([id])}, and should end in a trained terminator"


class AnswerContent(Check):
    needs = TEMPLATE
    ANSWER_START_MASKED = Code(
        "warning",
        "a trained answer's first token is masked",
        fix="measure the prompt with the same add_special_tokens setting as the full text",
    )
    ANSWER_TOKENS_MASKED = Code(
        "warning",
        "a token inside a trained answer is masked",
        fix="mask by position and not by id, and label each answer from its first token to its terminator",
    )
    EMPTY_ANSWER = Code(
        "warning",
        "a trained answer has no content, or only reasoning",
        fix="use a chat template that renders tool_calls, or drop empty answers",
    )

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        chats = batch.conversations
        if batch.turns is None or chats is None or plan.grammar is None:
            return
        tokens, answers, trained = batch.tokens, batch.turns.answers, chats.is_trained
        bodies, stops, contents = answers.bodies[trained], answers.stops[trained], chats.contents[trained]
        empty = ~answers.truncated[trained] & (
            past_spaces(tokens.ids, contents, stops, plan.grammar) >= stops
        )
        if (form := plan.grammar.interior.forms.get(ASSISTANT)) and form.reasoning:
            closings = [id for id, opens in form.reasoning.items() if not opens]
            empty |= ~answers.truncated[trained] & _only_reason(
                tokens.ids, bodies, stops, closings, plan.grammar
            )
        if plan.grammar.joints and (ASSISTANT, ASSISTANT) in plan.grammar.joints.successions:
            # Such a template may write an empty text, and then the tool call as a turn of its own.
            empty &= ~np.isin(answers.ends[trained], answers.starts)
        yield self.EMPTY_ANSWER, Hits.at(tokens, np.where(answers.closed[trained], stops, stops - 1)[empty])

        # `contents` is now moved to the first token of each answer that must have a label.
        # A preamble whose labels start part-way through was meant as content.
        first_labels = tokens.supervised.first_from(bodies)
        partly = np.flatnonzero((bodies < first_labels) & (first_labels < contents))
        earlier = content_starts(tokens.ids, bodies[partly], first_labels[partly], plan.grammar)
        contents[partly] = np.where(earlier < first_labels[partly], earlier, contents[partly])
        spaces = _leading_spaces(batch)
        spaces = spaces[~tokens.has_label[spaces]]
        if len(spaces):
            # Trainers label such a token even if it holds the end of the header too, as "\n\n" may.
            firsts = np.append(spaces, len(tokens.ids))[spaces.searchsorted(bodies)]
            contents = np.minimum(contents, firsts)
        gaps, blocks = _gaps(batch, plan)
        contents = blocks.skip(contents)
        masked = ~empty & (contents < stops) & ~tokens.has_label.take(contents, mode="clip")
        if plan.grammar.defers_text:
            # The text beside a call may be part of the prompt. One masked token is the usual slip by one.
            messages = batch.turns.messages
            follows_result = np.isin(bodies, messages.bodies[np.roll(messages.roles, 1) == TOOL])
            masked &= ~(follows_result & (first_labels > contents + 1) & (first_labels < stops))
        yield self.ANSWER_START_MASKED, Hits.at(tokens, contents[masked])
        holes = _holes_before_content(batch, plan)
        if gaps:
            # The masked tokens before the content's first label are the finding above.
            firsts = np.minimum(tokens.supervised.first_from(contents), stops)
            holes |= gaps & Runs.cover(firsts, stops)
            # What the template writes before the content may be masked, but not once the labels have begun.
            holes |= gaps & Runs.cover(np.minimum(first_labels, contents), contents)
        if holes:
            yield self.ANSWER_TOKENS_MASKED, Hits.on(tokens, holes)

    def count(self, batch: Batch, plan: Plan) -> Mapping[str, int]:
        return {"blocks": len(_gaps(batch, plan)[1].starts)}

    def facts(self, dataset: Overview) -> Iterator[tuple[str, str]]:
        if count := dataset.counts_of(self)["blocks"]:
            yield "masked", f"{counted(count, 'whole block')} of reasoning or tool results in trained answers"

    def detail(self, code: Code, place: Place) -> str | None:
        assert place.batch.turns is not None
        if code is self.EMPTY_ANSWER:
            return None
        stops, at = place.batch.turns.answers.stops, np.array([place.position])
        end = min(place.batch.tokens.supervised.first_from(at)[0], stops[stops.searchsorted(at[0])])
        return f"the labels of {place.text(place.position, end)} are -100, and should be its ids"


class TrainedResults(Check):
    needs = TEMPLATE
    TOOL_RESULT_TRAINED = Code(
        "warning",
        "a tool's result is trained inside an answer, which teaches the model to invent results",
        fix="mask the block with its tags, or make the result a message with the role tool",
    )

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        joints = plan.grammar and plan.grammar.joints
        if batch.turns is None or not joints or ROLES[TOOL] in plan.roles:
            return
        tokens, answers, text = batch.tokens, batch.turns.answers, joints.spellings.text
        at, which = batch.spelled
        at = at[(which == len(joints.markers)) & tokens.has_label[at]]
        # The first token may have its label for the text that it shares with a masked block.
        at = at[tokens.has_label.take(at + 1, mode="clip")]
        owners = answers.stops.searchsorted(at, "right")
        inside = at >= np.append(answers.bodies, len(tokens.ids))[owners]
        at, owners = at[inside], owners[inside]
        is_block = [
            opens_result(text(tokens.ids[body:start].tolist()), text(tokens.ids[start:stop].tolist()))
            for body, start, stop in zip(answers.bodies[owners], at, answers.stops[owners], strict=True)
        ]
        yield self.TOOL_RESULT_TRAINED, Hits.at(tokens, at[np.array(is_block, bool)])

    def detail(self, code: Code, place: Place) -> str | None:
        return f"the {RESULT_OPENING} block that starts here has labels, which should be -100"


def _only_reason(ids: Ints, bodies: Ints, stops: Ints, closings: list[int], grammar: Grammar) -> Bools:
    """For each answer: only white space follows the first tag that closes its reasoning."""
    tags = np.append(np.flatnonzero(np.isin(ids, closings)), len(ids))
    firsts = tags[tags.searchsorted(bodies)]
    only: Bools = (firsts < stops) & (past_spaces(ids, firsts + 1, stops, grammar) >= stops)
    return only


def _leading_spaces(batch: Batch) -> Ints:
    """The first token of each answer that starts with white space of its own, past the template's."""
    structure, joints = batch.structure, batch.grammar and batch.grammar.joints
    if structure is None or not joints or ASSISTANT in joints.spaced:
        return NO_INTS
    is_spaced = (structure.messages.roles == ASSISTANT) & structure.has_header & structure.entries.spaced
    firsts: Ints = structure.contents[is_spaced & (structure.contents < structure.messages.stops)]
    return firsts


def _holes_before_content(batch: Batch, plan: Plan) -> Runs:
    """Where an answer is several messages, as in gpt-oss: what is masked of a partly trained header."""
    chats, joints = batch.conversations, plan.grammar and plan.grammar.joints
    if not (chats and batch.turns and joints and (ASSISTANT, ASSISTANT) in joints.successions):
        return NO_RUNS
    answers, supervised = batch.turns.answers, batch.tokens.supervised
    firsts = supervised.first_from(answers.starts)
    is_same_source = np.roll(chats.answer_sources, 1) == chats.answer_sources
    goes_on = is_same_source & np.roll(chats.is_trained, 1) & (np.roll(answers.ends, 1) == answers.starts)
    starts = np.where(goes_on & (firsts < answers.bodies), answers.starts, firsts)
    own = (firsts < chats.contents) & batch.is_derived[chats.answer_sources]
    return Runs.cover(starts[own], chats.contents[own]) - supervised


def _gaps(batch: Batch, plan: Plan) -> tuple[Runs, Runs]:
    """The masked tokens in trained answers: those that need a label, and whole blocks that need none."""
    chats, tokens, grammar = batch.conversations, batch.tokens, plan.grammar
    if chats is None or batch.turns is None or grammar is None:
        return NO_RUNS, NO_RUNS
    answers = batch.turns.answers
    judged = chats.is_trained & batch.is_derived[chats.answer_sources]
    # Most answers have a label on every token of their content, which this finds out quickly.
    firsts = np.minimum(tokens.supervised.first_from(answers.bodies), chats.contents)
    judged &= tokens.supervised.skip(firsts) < answers.stops
    if not judged.any():
        return NO_RUNS, NO_RUNS
    bodies, stops = answers.bodies[judged], answers.stops[judged]
    gaps = Runs.cover(bodies, stops) - tokens.supervised
    is_last = np.isin(gaps.ends, stops)
    # A block after which nothing more is trained leaves the answer untrained.
    blocks = whole_blocks(tokens.ids, Runs(gaps.starts[~is_last], gaps.ends[~is_last]), grammar)
    if not grammar.ends_answers or grammar.text_markers:
        # Where an answer has no terminator, the white space before the next turn is the template's.
        is_spared = np.isin(gaps.ends, stops[~answers.closed[judged]])
        is_spared &= past_spaces(tokens.ids, gaps.starts, gaps.ends, grammar) >= gaps.ends
        gaps = Runs(gaps.starts[~is_spared], gaps.ends[~is_spared])
    gaps -= blocks
    if tokens.ids.min() < 0:
        gaps -= Runs.where(tokens.ids == IMAGE_PLACEHOLDER)
    return gaps, blocks
