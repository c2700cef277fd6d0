"""Checks of white space around the texts, which only a whole dataset shows to be part of its format."""

from collections.abc import Iterator, Mapping

from json_regress_sft.batch import Batch
from json_regress_sft.checks.base import TEMPLATE, Check, Code, Found, Overview, Place
from json_regress_sft.checks.hits import WHOLE_DOCUMENT, Hits
from json_regress_sft.checks.reading import Reading
from json_regress_sft.contract import ASSISTANT, ROLES, USER
from json_regress_sft.plan import Plan
from json_regress_sft.runs import Bools, Ints

NEARLY_ALL = 0.9
_MANY = 5
"""Fewer answers than this may all end alike by chance."""


class LeadingSpace(Check):
    """One text may well start with white space. If nearly all do, the space is really part of a header."""

    needs = TEMPLATE
    on_raw = True
    SPACE_BEFORE_ANSWER = Code(
        "warning",
        "nearly every answer starts with white space, which the generation prompt does not end with",
        fix="strip the answers, and tokenize each conversation as one text",
    )
    SPACE_BEFORE_QUESTION = Code(
        "warning",
        "nearly every question starts with white space, which the template's header does not have",
        fix="strip the questions, and tokenize each conversation as one text",
    )

    def count(self, batch: Batch, plan: Plan) -> Mapping[str, int]:
        return {ROLES[role]: int(texts.sum()) for role, texts, _ in _texts(batch, plan)}

    def note(self, batch: Batch, plan: Plan) -> dict[int, Hits] | None:
        spaced = {role: Hits.at(batch.tokens, at) for role, _, at in _texts(batch, plan) if len(at)}
        return spaced or None

    def in_dataset(self, dataset: Overview) -> Found:
        for role, code in ((ASSISTANT, self.SPACE_BEFORE_ANSWER), (USER, self.SPACE_BEFORE_QUESTION)):
            hits = Hits.join((first, note[role]) for first, note in dataset.notes_of(self) if role in note)
            if hits.total >= NEARLY_ALL * dataset.counts_of(self)[ROLES[role]]:
                yield code, hits

    def detail(self, code: Code, place: Place) -> str | None:
        at = place.position
        token = f"{place.text(at, at + 1)} (id {place.batch.tokens.ids[at]})"
        return f"the text starts at {token}, and should have no white space of its own before it"


class TrailingSpace(Check):
    """Every answer may end in a line break, as code does. It is the format's if all turns have one."""

    needs = TEMPLATE
    SPACE_BEFORE_TERMINATOR = Code(
        "warning",
        "nearly every turn ends in white space, or every answer in a space, unlike the template's",
        fix="strip the texts, and build the rows with tokenizer.apply_chat_template",
    )

    def count(self, batch: Batch, plan: Plan) -> Mapping[str, int]:
        if (reading := Reading.of(batch, plan)) is None or reading.grammar.interior.adds_last_space:
            return {}
        spellings = reading.joints.spellings
        lasts = reading.ids[reading.messages.stops[reading.is_followed] - 1]
        is_answer = reading.is_answer[reading.is_followed]
        return {
            "turns": len(lasts),
            "spaced turns": int(spellings.ends_spaced(lasts).sum()),
            "answers": int(is_answer.sum()),
            "spaced answers": int((spellings.last_character(lasts[is_answer]) == ord(" ")).sum()),
        }

    def in_dataset(self, dataset: Overview) -> Found:
        counts = dataset.counts_of(self)
        if counts["answers"] >= _MANY and any(
            counts[f"spaced {kind}"] >= NEARLY_ALL * counts[kind] for kind in ("turns", "answers")
        ):
            yield self.SPACE_BEFORE_TERMINATOR, WHOLE_DOCUMENT


def _texts(batch: Batch, plan: Plan) -> Iterator[tuple[int, Bools, Ints]]:
    """For questions and for answers: which messages are such, and where those with a space start."""
    structure = batch.structure
    if structure is None or plan.grammar is None or plan.grammar.joints is None:
        return
    for role in sorted({USER, ASSISTANT} - plan.grammar.joints.spaced):
        texts = (
            (structure.messages.roles == role)
            & structure.has_header
            & (structure.contents < structure.messages.stops)
        )
        yield role, texts, structure.entries.ends[texts & structure.entries.spaced]
