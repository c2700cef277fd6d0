"""What a check is: its codes, the evidence that it needs, and how it finds them.

    class NegativeIds(Check):
        INVALID_TOKEN_ID = Code("error", "the token id is negative", fix="copy input_ids first")

        def in_batch(self, batch, plan):
            yield self.INVALID_TOKEN_ID, Hits.on(batch.tokens, Runs.where(batch.tokens.ids < 0))

A class like this in any module that `checks/__init__.py` lists is all that it takes. The report, the
summary, the page, `--accept` and `checks_not_run` follow from it. docs/sft-findings.md lists the codes.

A check that must see the whole dataset keeps a small `note` of each batch, in whichever worker has the
batch, and reads the notes in `in_dataset`. `repeats.py` is an example. If the notes of two batches can be
merged into one, use `gather` and `merge`, or for plain numbers `count`, and memory stays bounded.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from json_regress_sft.batch import Batch
from json_regress_sft.checks.hits import Hits
from json_regress_sft.contract import CONTRACTS
from json_regress_sft.plan import Plan

if TYPE_CHECKING:
    from json_regress_sft.templates.tokenizer import Tokenizer

Severity = Literal["error", "warning", "unknown"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "unknown")
"""Training is surely wrong; it may be meant; the evidence to tell is missing."""
_MAX_QUOTED = 16
_MAX_QUOTED_CHARACTERS = 60


class Evidence(NamedTuple):
    """Something without which a check cannot run. Its codes are then in the report's `checks_not_run`."""

    is_known: Callable[[Plan], bool]
    why_not: Callable[["Overview"], str]
    """The reason that the summary gives when it is not known."""
    needs_an_answer: bool = False
    """If no row has an answer, the check has seen nothing."""


def _no_tokenizer(dataset: "Overview") -> str:
    return "no --tokenizer was given"


def _no_template(dataset: "Overview") -> str:
    if not dataset.plan.has_tokenizer:
        return _no_tokenizer(dataset)
    layout = dataset.plan.layout
    if layout is not None and (layout.form == "text" or dataset.plan.trainer.takes_plain_text):
        return "the rows are plain text"
    if dataset.template_problem:
        return dataset.template_problem
    if dataset.plan.grammar is None:
        return "the tokenizer has no chat template"
    if dataset.found_no_answer:
        return "no row has an answer in the chat template's format"
    if dataset.plan.grammar.text_markers:
        return "the chat template ends answers with no token of this tokenizer"
    return "the chat template ends answers with no terminator"


def _no_vocab_size(dataset: "Overview") -> str:
    if dataset.plan.has_tokenizer:
        return "no --vocab-size was given, and no config.json beside the tokenizer has one"
    return "no --vocab-size or --tokenizer was given"


VOCAB_SIZE = Evidence(lambda plan: plan.vocab_size is not None, _no_vocab_size)
TOKENIZER = Evidence(lambda plan: plan.has_tokenizer, _no_tokenizer)
EOS = Evidence(
    lambda plan: plan.special_ids.eos is not None,
    lambda dataset: "the tokenizer has no EOS" if dataset.plan.has_tokenizer else _no_tokenizer(dataset),
)
TURNS = Evidence(lambda plan: plan.grammar is not None, _no_template)
TEMPLATE = TURNS._replace(needs_an_answer=True)
TERMINATORS = TEMPLATE._replace(is_known=lambda plan: plan.grammar is not None and plan.grammar.ends_answers)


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
    found_no_answer: bool
    tokenizer: "Tokenizer | None"
    counts: Mapping[tuple[str, str], int]
    gathered: Mapping[str, Any]
    """What each check gathered and merged, by its name."""

    def counts_of(self, check: "Check") -> Counter[str]:
        """The sums of the check's counts over all batches."""
        return Counter({key: count for (name, key), count in self.counts.items() if name == check.name})

    def notes_of(self, check: "Check") -> Sequence[tuple[int, Any]]:
        """The check's notes in order, each with the number of samples before its batch."""
        return self.notes.get(check.name, ())


@dataclass(frozen=True)
class Place:
    """Where a finding is, in a batch that was read again so that the finding can be put into words."""

    batch: Batch
    plan: Plan
    tokenizer: "Tokenizer"
    row: int
    position: int
    """Of the finding's first token in the batch; for a finding about a whole sample, of the row's."""

    def quote(self, ids: Iterable[int]) -> str:
        """The text of these ids in double quotes, cut short if it is long."""
        shown = [int(id) for id in itertools.islice(ids, _MAX_QUOTED + 1)]
        pieces = zip(shown, self.tokenizer.pieces(shown[:_MAX_QUOTED]), strict=False)
        text = "".join(f"<id {id}>" if piece is None else piece for id, piece in pieces)
        return f'"{text}..."' if len(shown) > _MAX_QUOTED else f'"{text}"'

    def text(self, start: int, end: int) -> str:
        """The quoted text of the batch's positions `[start, end)`."""
        return self.quote(self.batch.tokens.ids[start:end])


def quoted(text: str) -> str:
    """A text of the template's in double quotes, cut short if it is long."""
    return f'"{text[:_MAX_QUOTED_CHARACTERS]}..."' if len(text) > _MAX_QUOTED_CHARACTERS else f'"{text}"'


class Check:
    """The base of every check. None depends on another, and none keeps state."""

    needs: ClassVar[Evidence | None] = None
    on_raw: ClassVar[bool] = False
    """It also runs on raw conversations, whose tokens and labels the audit has made itself."""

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

    def gather(self, batch: Batch, plan: Plan) -> Any:
        """Like `note`, but folded by `merge` as the batches come. It ends in `Overview.gathered`."""
        return None

    def merge(self, earlier: Any, later: Any, samples_before: int) -> Any:
        """Join what was gathered. `earlier` may be None, and the rows of `later` follow so many samples."""
        raise NotImplementedError

    def count(self, batch: Batch, plan: Plan) -> Mapping[str, int]:
        """Numbers to add up over the batches, for `Overview.counts_of`."""
        return {}

    def facts(self, dataset: Overview) -> Iterator[tuple[str, str]]:
        """What the summary should state although it is no fault, as (topic, text)."""
        return iter(())

    def not_run(self, dataset: Overview) -> Iterator[tuple[Code, str]]:
        """The codes that this data, or a part of it, gave no way to check, each with the reason."""
        return iter(())

    def detail(self, code: Code, place: Place) -> str | None:
        """What the tokens at one finding are, and what they should be."""
        return None

    def in_dataset(self, dataset: Overview) -> Found:
        """The findings that no one batch shows."""
        return iter(())

    def message(self, code: Code, dataset: Overview, about_document: bool) -> str:
        """A finding's message, for a check that has more to say than `code.message`."""
        return code.message
