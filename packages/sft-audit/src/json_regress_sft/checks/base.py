"""What a check is: its codes, the evidence that it needs, and how it finds them.

    class NegativeIds(Check):
        INVALID_TOKEN_ID = Code("error", "the token id is negative", fix="copy input_ids first")

        def in_batch(self, batch, plan):
            yield self.INVALID_TOKEN_ID, Hits.on(batch.tokens, Runs.where(batch.tokens.ids < 0))

A class like this in any module that `checks/__init__.py` lists is all that it takes. The report, the
summary, the page, `--accept` and `checks_not_run` follow from it. docs/sft-findings.md lists the codes.

A check that must see the whole dataset keeps a small `note` of each batch, in whichever worker has the
batch, and reads the notes in `in_dataset`. `repeats.py` is an example.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

from json_regress_sft.batch import Batch
from json_regress_sft.checks.hits import Hits
from json_regress_sft.contract import CONTRACTS
from json_regress_sft.plan import Plan

Severity = Literal["error", "warning", "unknown"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "unknown")
"""Training is surely wrong; it may be meant; the evidence to tell is missing."""


class Evidence(NamedTuple):
    """Something without which a check cannot run. Its codes are then in the report's `checks_not_run`."""

    given_by: str
    """What the user has to pass."""
    is_known: Callable[[Plan], bool]
    needs_an_answer: bool = False
    """If no row has an answer, the template is not the data's, and the check has seen nothing."""


_A_TOKENIZER = "a --tokenizer with a chat template"
VOCAB_SIZE = Evidence("--vocab-size", lambda plan: plan.vocab_size is not None)
TOKENIZER = Evidence(_A_TOKENIZER, lambda plan: plan.has_tokenizer)
TEMPLATE = Evidence(_A_TOKENIZER, lambda plan: plan.grammar is not None, needs_an_answer=True)
TERMINATORS = Evidence(
    _A_TOKENIZER, lambda plan: plan.grammar is not None and plan.grammar.ends_answers, needs_an_answer=True
)


@dataclass(eq=False)
class Code:
    """One kind of finding. It takes its name from the attribute of the check that declares it."""

    severity: Severity
    message: str
    fix: str
    spoils_count: bool = False
    """The prediction targets of a row with this finding cannot be counted."""
    name: str = field(init=False)
    check: "type[Check]" = field(init=False)

    def __set_name__(self, check: "type[Check]", name: str) -> None:
        self.check, self.name = check, name


Found = Iterator[tuple[Code, Hits]]
"""What a check yields. Empty hits are passed over. A row gets one code from one place only."""


@dataclass(frozen=True)
class Overview:
    """A dataset once all its batches have been checked. The rows of hits here count from its first sample."""

    plan: Plan
    sample_count: int
    over_budget: bool
    codes: Sequence[str]
    """The codes that some batch had."""
    notes: Mapping[str, Sequence[tuple[int, Any]]]
    bad_ids: Callable[[], Hits]
    """Finds the samples whose id is empty, or was used before."""
    template_problem: str | None
    evaluation: "Overview | None"
    """The dataset that `--overlap` names."""

    def notes_of(self, check: "Check") -> Sequence[tuple[int, Any]]:
        """The check's notes in order, each with the number of samples before its batch."""
        return self.notes.get(check.name, ())


class Check:
    """The base of every check. None depends on another, and none keeps state."""

    needs: ClassVar[Evidence | None] = None

    @property
    def name(self) -> str:
        return type(self).__name__

    def can_run(self, plan: Plan) -> bool:
        return plan.contract in CONTRACTS and (self.needs is None or self.needs.is_known(plan))

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        """The findings that one batch shows. They must not depend on how the rows are split into batches."""
        return iter(())

    def note(self, batch: Batch, plan: Plan) -> Any:
        """What `in_dataset` needs of this batch, or None. It is pickled, and kept until the audit ends."""
        return None

    def in_dataset(self, dataset: Overview) -> Found:
        """The findings that no one batch shows."""
        return iter(())

    def message(self, code: Code, dataset: Overview, about_document: bool) -> str:
        """A finding's message, for a check that has more to say than `code.message`."""
        return code.message
