"""Checks of raw conversations. `raw` finds these faults while it renders a row, and notes them as remarks."""

import bisect
import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from json_regress.terminal import counted
from json_regress_sft.batch import Batch
from json_regress_sft.checks.base import Check, Code, Found, Overview, Place
from json_regress_sft.checks.hits import Hits
from json_regress_sft.plan import Plan
from json_regress_sft.runs import Ints, Runs, changes

_KEPT_PERCENT = 99
_MAX_REMARKS = 1000
"""So many findings of each code say what they are about. The rest only name their row."""
_Remarks = dict[str, dict[int, str]]


class Remarked(Check):
    """The base of the checks whose findings the reader has made already."""

    on_raw = True

    def can_run(self, plan: Plan) -> bool:
        return plan.layout is not None

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        for name, rows in batch.rows.remarks.items():
            if isinstance(code := getattr(self, name, None), Code):
                yield code, Hits.in_rows(np.fromiter(rows, np.int64))

    def gather(self, batch: Batch, plan: Plan) -> _Remarks | None:
        return {name: dict(rows) for name, rows in batch.rows.remarks.items() if hasattr(self, name)} or None

    def merge(self, earlier: _Remarks | None, later: _Remarks, samples_before: int) -> _Remarks:
        merged = earlier or {}
        for name, rows in later.items():
            kept = merged.setdefault(name, {})
            kept |= {row + samples_before: rows[row] for row in list(rows)[: _MAX_REMARKS - len(kept)]}
        return merged


def remark_on(code: Code, dataset: Overview, sample: int) -> str | None:
    """What exactly is wrong with this sample, if the reader said so."""
    if not issubclass(code.check, Remarked):
        return None
    remarks: _Remarks = dataset.gathered.get(code.check.__name__, {})
    return remarks.get(code.name, {}).get(sample)


class RawRows(Remarked):
    MALFORMED_ROW = Code("error", "the row is not a well-formed conversation", fix="mend the row, or drop it")
    MIXED_FORMATS = Code(
        "error", "the row is in another format than the first", fix="convert every row to one format"
    )
    TEMPLATE_REFUSED = Code(
        "error",
        "the chat template raises an error on this conversation",
        fix="change the row as the template asks, or drop it; "
        "leave null fields out, since only recent releases of transformers do that for you",
    )
    NULLS_FILLED_IN = Code(
        "warning",
        "Arrow gives each call the arguments of all the others, and each tool their parameters, as nulls "
        "that the template writes",
        fix='make the dataset from the original rows with on_mixed_types="use_json"',
    )
    FIELD_NOT_READ = Code(
        "warning",
        "the row has a field that some trainers apply, and that TRL and this audit pass over",
        fix="move the text into the messages, and functions into tools; "
        "to leave answers untrained, put them in a prompt beside a completion; "
        "for KTO, give a prompt, a completion and a label that is a boolean",
    )

    def facts(self, dataset: Overview) -> Iterator[tuple[str, str]]:
        if dataset.plan.is_raw:
            yield (
                "labels",
                "no trainer's labels were seen: the counts are of the answers' tokens; "
                "audit_trainer checks what a trainer makes of them",
            )


class Dropped(Remarked):
    CONTENT_DROPPED = Code(
        "error",
        "the chat template leaves out a message's text",
        fix="use a template that has this role and this form of content, or move the text",
    )
    TOOL_CALL_DROPPED = Code(
        "error", "the chat template leaves out a tool call", fix="use a template that renders tool_calls"
    )
    CONTENT_MISPRINTED = Code(
        "error",
        "the chat template expects another type of value, and misprints this one",
        fix='give every content as text, with "" in place of null, and the arguments of a call as an object',
    )
    TOOLS_DROPPED = Code(
        "warning",
        "the chat template leaves out the definitions of the tools",
        fix="use a template that renders tools, or describe them in the system prompt",
    )
    REASONING_DROPPED = Code(
        "warning",
        "the chat template leaves out an answer's reasoning, even as the last answer",
        fix="put the reasoning in the field that the template reads, or use a template that keeps it",
    )


class Messages(Remarked):
    MARKER_IN_MESSAGE = Code(
        "error",
        "a message contains a token that opens or ends a turn",
        fix="remove it; if the text has been through a template already, give the messages instead",
    )
    NO_ANSWER = Code(
        "error",
        "the conversation has no answer to learn",
        fix="name the answers' role assistant, or drop the row",
    )
    SPECIAL_TOKEN_IN_MESSAGE = Code(
        "warning",
        "an answer contains the text of a special token, which would be trained as that token",
        fix="remove it; if the model is meant to write that token, accept this warning",
    )
    UNUSUAL_ROLE = Code(
        "warning", "a message has a role that chats do not use", fix="use system, user, assistant or tool"
    )
    MESSAGE_ORDER = Code(
        "warning",
        "the roles are not in the order of a chat",
        fix="put the system prompt first, and then let questions and answers take turns",
    )
    EMPTY_MESSAGE = Code("warning", "a question or an answer is empty", fix="drop the row")
    REASONING_NOT_CLOSED = Code(
        "warning",
        "an answer ends inside its reasoning, so the model learns to stop there",
        fix="drop the row, or generate the answer again with a higher limit on tokens",
    )
    LAST_MESSAGE_NOT_ANSWER = Code(
        "warning",
        "the conversation does not end with an answer",
        fix="drop the messages after the last answer",
    )
    MEDIA_LENGTH_UNKNOWN = Code(
        "unknown",
        "the row has an image, a video or a sound, so whether --max-length cuts it is not known",
        fix="audit the trainer, whose processor makes those tokens; or train with no max_length",
    )


class LengthLimit(Check):
    """What cutting whole rows at `--max-length` would do to their answers, which are their runs of labels."""

    on_raw = True
    ALL_ANSWERS_REMOVED = Code(
        "error",
        "--max-length ends before the first answer, so the row teaches nothing",
        fix="raise max_length, or shorten or drop the row",
    )
    ANSWER_CUT = Code(
        "warning",
        "--max-length ends inside an answer, which loses its end and its terminator",
        fix="raise max_length, or drop the rows that exceed it",
    )
    ANSWER_REMOVED = Code(
        "warning",
        "an answer starts after --max-length, so it is not learned",
        fix="raise max_length, or split long conversations",
    )

    def can_run(self, plan: Plan) -> bool:
        return plan.layout is not None

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        limit = plan.options.max_length
        if limit is None:
            return
        rows, starts, ends = _answers(batch, plan)
        removed = starts >= limit
        first_removed = removed & changes(rows)
        later = removed & ~np.isin(rows, rows[first_removed])
        cut = ~removed & (ends > limit)
        yield self.ALL_ANSWERS_REMOVED, Hits.at_indices(rows[first_removed], starts[first_removed])
        yield self.ANSWER_REMOVED, Hits.at_indices(rows[later], starts[later])
        yield self.ANSWER_CUT, Hits.at_indices(rows[cut], np.full(cut.sum(), limit))

    def detail(self, code: Code, place: Place) -> str | None:
        rows, _, ends = _answers(place.batch, place.plan)
        return f"the row's answers need {ends[rows == place.row][-1]:,} tokens"

    def count(self, batch: Batch, plan: Plan) -> Mapping[str, int]:
        ends, counts = np.unique(_answers(batch, plan)[2], return_counts=True)
        return dict(zip(map(str, ends.tolist()), counts.tolist(), strict=True))

    def facts(self, dataset: Overview) -> Iterator[tuple[str, str]]:
        by_end = sorted((int(end), count) for end, count in dataset.counts_of(self).items())
        if not by_end:
            return
        ends = [end for end, _ in by_end]
        kept = [0, *itertools.accumulate(count for _, count in by_end)]
        enough = next(
            end for end, count in zip(ends, kept[1:], strict=True) if 100 * count >= _KEPT_PERCENT * kept[-1]
        )
        text = (
            f"--max-length {enough} keeps {_KEPT_PERCENT}% of the {counted(kept[-1], 'answer')} whole, "
            f"and {ends[-1]} keeps all"
        )
        if (limit := dataset.plan.options.max_length) is None:
            text += "; none was given, so no cut was checked"
        elif limit < ends[-1]:
            text += f"; {limit} keeps {kept[bisect.bisect_right(ends, limit)]:,}"
        yield "length", text


def _answers(batch: Batch, plan: Plan) -> tuple[Ints, Ints, Ints]:
    """Each answer's row, and its start and end in that row."""
    tokens = batch.tokens
    starts, ends = tokens.supervised.split(tokens.offsets)
    if plan.grammar is not None and not plan.is_raw:
        # A completion includes the line break after its terminator, which it does no harm to cut.
        ends = np.maximum(
            Runs.where(np.isin(tokens.ids, list(plan.grammar.spaces))).skip_back(ends), starts + 1
        )
    rows = tokens.row_of(starts)
    return rows, starts - tokens.starts[rows], ends - tokens.starts[rows]
