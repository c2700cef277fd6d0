"""From the caller's options to the plan that every batch is audited under."""

import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import msgspec

from json_regress.plugin import Failure, Source
from json_regress_sft.contract import LIMITS, ROLES, UNSHIFTED, ResourceLimits
from json_regress_sft.data.document import Header
from json_regress_sft.data.layouts import Layout
from json_regress_sft.options import Options
from json_regress_sft.templates.grammar import Grammar, SpecialIds

if TYPE_CHECKING:
    from json_regress_sft.templates.tokenizer import Tokenizer

BATCH_TOKENS = 1 << 20
Keep = Literal["nothing", "findings", "columns"]
"""What to keep of every sample for a comparison: its counts and findings, or digests of its columns too."""


@dataclass(frozen=True)
class Vocabulary:
    """What `--tokenizer` gave."""

    tokenizer: "Tokenizer | None" = None
    grammar: Grammar | None = None
    problem: str | None = None
    """Why there is no grammar, although there is a tokenizer."""


@dataclass(frozen=True, kw_only=True)
class TrainerSetup:
    """What only a live trainer can tell. The defaults are for a saved dataset."""

    takes_plain_text: bool = False
    """A source with no turn is a text to be learned, and not a chat in another template."""
    has_completions: bool = False
    """Each such text is a prompt and its completion, even if the loss is on both."""
    lost_mask: str | None = None
    """If the rows mask their prompts and the trainer trains them all the same, the reason."""
    context_length: int | None = None
    generates: bool = True
    """False for a reward model, which only scores texts and so need not learn to stop."""
    stop_ids: frozenset[int] | None = None
    """The ids at which the model's generation config stops."""
    dropped_rows: int | None = 0
    """None if the trainer may have dropped some, and has kept no trace of them."""
    empty_completions: int | None = 0
    """How many plain completions are blank. None if neither the labels nor a column can show it."""
    is_collated: bool = False
    """The rows are the collator's, which nothing will cut any more."""


NO_TRAINER = TrainerSetup()


@dataclass(frozen=True, kw_only=True)
class Plan:
    """All that a worker needs beside its piece."""

    options: Options
    """Without the tokenizer and the evaluation set, which are too large to send."""
    contract: str
    roles: tuple[str, ...]
    needs_roles: bool
    """Whether a token without a role is missing evidence."""
    has_tokenizer: bool
    tokenizer: "Tokenizer | None"
    """Only where the workers need it, since it is slow to send and to load."""
    has_evaluation: bool
    vocab_size: int | None
    special_ids: SpecialIds
    spaces: frozenset[int]
    """The ids that spell only white space."""
    reserved: frozenset[int]
    """The ids of control tokens."""
    grammar: Grammar | None
    limits: ResourceLimits
    batch_tokens: int
    keep: Keep = "nothing"
    spool: Path | None = None
    """A folder that gets a copy of every batch."""
    trainer: TrainerSetup = NO_TRAINER
    layout: Layout | None = None
    """Set for raw rows and preference data. Those are whole: `max_length` has not cut them yet."""

    @property
    def is_raw(self) -> bool:
        """Whether the audit itself makes the tokens and the labels, so that they can show no fault."""
        return self.layout is not None and self.layout.is_raw

    @property
    def closers(self) -> frozenset[int]:
        """The ids that end a turn or, with no template, a text."""
        eos = self.special_ids.eos
        return self.grammar.terminators if self.grammar else frozenset(() if eos is None else (eos,))


def load_vocabulary(options: Options) -> Vocabulary:
    """Load the tokenizer, and learn how its chat template marks turns."""
    if options.tokenizer is None:
        return Vocabulary()
    from json_regress_sft.templates import learn, loading, probes

    adopted = None
    if isinstance(options.tokenizer, str | os.PathLike):
        folder = loading.find_folder(os.fspath(options.tokenizer))
        settings = loading.read_settings(folder)
    else:
        adopted = loading.adopt(options.tokenizer)
        settings = adopted.settings
    if options.chat_template is not None:
        template = loading.read_text(Source.from_path("template", options.chat_template))
        settings = dataclasses.replace(settings, templates={"default": template} if template else {})
        if adopted is not None:
            adopted.settings = settings
    if settings.model_ids:
        # The template may write these tokens, and only the tokenizer has their text.
        adopted = loading.load(folder, settings)
    named_tokens = (adopted or settings).named_tokens
    # The template renders in another process while this one loads the tokenizer.
    with ThreadPoolExecutor(1) as background:
        rendering = background.submit(probes.render, settings.templates, named_tokens)
        loaded = adopted or loading.load(folder, settings)
        if settings.templates and loaded.added:
            # Learning will need this table, and the template is still rendering.
            _ = loaded.spellings
        try:
            return Vocabulary(loaded, learn.learn(rendering.result(), loaded))
        except probes.Unlearnable as problem:
            return Vocabulary(loaded, problem=str(problem))


def make_plan(
    options: Options,
    header: Header | None,
    vocabulary: Vocabulary,
    keep: Keep = "nothing",
    trainer: TrainerSetup = NO_TRAINER,
) -> Plan:
    """`header` is a document's own contract and policy. Rows have none."""
    roles = ("assistant",) if options.roles is None else options.roles
    any_role = roles == ("all",)
    if header is None:
        contract = UNSHIFTED if options.contract is None else options.contract
        header = Header(contract, ROLES if any_role else roles)
    elif options.roles is not None or options.contract not in (None, header.contract):
        option = "--contract" if options.roles is None else "--roles"
        raise Failure("usage_error", f"{option} is for rows: a document carries its own contract and policy")
    tokenizer = vocabulary.tokenizer
    return Plan(
        options=msgspec.structs.replace(options, tokenizer=None, overlap=None),
        contract=header.contract,
        roles=header.roles,
        needs_roles=not any_role or tokenizer is not None,
        has_tokenizer=tokenizer is not None,
        tokenizer=tokenizer if options.retokenize == "all" else None,
        has_evaluation=options.overlap is not None,
        vocab_size=options.vocab_size or (tokenizer.settings.vocab_size if tokenizer else None),
        special_ids=tokenizer.special_ids if tokenizer else SpecialIds(),
        spaces=tokenizer.spaces if tokenizer and tokenizer.added else frozenset(),
        reserved=tokenizer.reserved if tokenizer else frozenset(),
        grammar=vocabulary.grammar,
        limits=LIMITS[options.limits],
        batch_tokens=BATCH_TOKENS,
        keep=keep,
        trainer=trainer,
    )
