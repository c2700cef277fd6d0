"""Turns raw conversations and preference data into the tokenized rows that the rest of the audit reads.

    a row --formats--> its sides --the template, the tokenizer--> ids --the scanner--> labels on the answers

Each side is a sample of its own, and is never cut: the checks say what a length limit would remove.
What only the messages can show, such as a tool call that the template drops, goes along as `remarks`.
"""

import dataclasses
import datetime
import functools
from collections.abc import Iterator

import msgspec

from json_regress.plugin import Failure
from json_regress_sft.contract import UNSHIFTED
from json_regress_sft.data import Dataset, layouts
from json_regress_sft.data.objects import ObjectPiece
from json_regress_sft.data.rows import Piece, Rows
from json_regress_sft.plan import Plan
from json_regress_sft.raw.samples import SampleMaker
from json_regress_sft.templates.renderer import Renderer
from json_regress_sft.templates.tokenizer import Tokenizer

RENDER_SECONDS = 5
_WORK = {"messages": 12, "text": 12, "ids": 2, "collated": 2}
"""A byte of each form is about as much work as so many bytes of tokenized JSON."""
_ASSUMPTIONS = {
    layouts.SHAREGPT: "the speakers human and gpt are the roles user and assistant",
    layouts.ALPACA: "an instruction and its input are one question, with a line break between them",
}


def plan_for(layout: layouts.Layout, plan: Plan, tokenizer: Tokenizer | None) -> Plan:
    """The plan for rows of this layout. It refuses options with which they cannot be audited."""
    has_template = tokenizer is not None and "default" in tokenizer.settings.templates
    if layout.is_raw and tokenizer is None:
        cause = f"these rows are raw ({layout.name}): pass --tokenizer, or tokenize the data first"
        raise Failure("usage_error", cause)
    if layout.form == "messages" and not has_template:
        raise Failure("usage_error", "the tokenizer has no chat template; pass one with --chat-template")
    if plan.contract != UNSHIFTED:
        raise Failure("usage_error", f"--contract is about labels, and these rows ({layout.name}) have none")
    is_chat = has_template and layout.form != "text" and not plan.trainer.takes_plain_text
    return dataclasses.replace(
        plan,
        layout=layout,
        # A trainer's plain text has the role `text`, and its collator has said which of it is the answer.
        roles=(*plan.roles, "text") if plan.trainer.takes_plain_text else plan.roles,
        options=msgspec.structs.replace(plan.options, unpacked=True),
        grammar=plan.grammar if is_chat else None,
        # With no template, the columns themselves say which tokens are the prompt.
        needs_roles=is_chat,
    )


def with_tokens(dataset: Dataset, plan: Plan, tokenizer: Tokenizer | None) -> Dataset:
    """The dataset with pieces that tokenize its rows as they read them."""
    layout = plan.layout
    assert layout is not None
    assumptions = list(dataset.assumptions)
    if layout in _ASSUMPTIONS:
        assumptions.append(_ASSUMPTIONS[layout])
    if layout.form == "text":
        assumptions.append(
            "a text is its prompt, its completion and an EOS, with no chat template, as in TRL"
        )
    if layout.form == "messages" and plan.grammar is None:
        assumptions.append("the template's turns are not known, so only each row's last answer is followed")
    # Every worker tells the template the same day, even across midnight.
    read = functools.partial(_read, plan, tokenizer if layout.is_raw else None, datetime.datetime.now())
    pieces = [
        Piece(piece.shard, piece.size * _WORK[layout.form], functools.partial(read, piece))
        for piece in dataset.object_pieces
    ]
    return dataclasses.replace(dataset, pieces=pieces, assumptions=assumptions)


def _read(
    plan: Plan, tokenizer: Tokenizer | None, today: datetime.datetime, piece: ObjectPiece, batch_tokens: int
) -> Iterator[Rows]:
    with Renderer(tokenizer.settings.templates if tokenizer else {}, today, RENDER_SECONDS) as renderer:
        maker = SampleMaker(plan, tokenizer, renderer)
        # The tokenizer's results take much more memory for each token than a batch's arrays do.
        for objects in piece.read(max(batch_tokens // 2, 1)):
            yield maker.rows(objects)
