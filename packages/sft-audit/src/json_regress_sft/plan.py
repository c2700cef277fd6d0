"""From the caller's options to the plan that every batch is audited under."""

import dataclasses
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from json_regress.plugin import Failure, Source
from json_regress_sft.codes import ACCEPTABLE, CAUSES
from json_regress_sft.contract import LIMITS, ROLES, UNSHIFTED, Limits
from json_regress_sft.data.document import Header
from json_regress_sft.templates.marks import Grammar, Marks

if TYPE_CHECKING:
    from json_regress_sft.templates.tokenizer import Tokenizer

BATCH_TOKENS = 1 << 20
MAX_FINDINGS = 1_000_000


@dataclass(frozen=True, kw_only=True)
class Options:
    """The command's options, under the same names."""

    roles: str | Sequence[str] | None = None
    tokenizer: Any = None
    chat_template: str | os.PathLike[str] | None = None
    contract: str | None = None
    unpacked: bool = False
    mask_segments: bool = False
    vocab_size: int | None = None
    duplicates: bool = False
    overlap: Any = None
    accept: Sequence[str] = ()
    limits: str = "default"
    max_findings: int = 1000

    def __post_init__(self) -> None:
        if isinstance(self.accept, str):
            object.__setattr__(self, "accept", [self.accept])
        for code in self.accept:
            if code not in ACCEPTABLE:
                why = "is an error, and errors cannot be accepted" if code in CAUSES else "is not a code"
                raise Failure("usage_error", f"{code} {why}; these can be accepted: {', '.join(ACCEPTABLE)}")
        if self.limits not in LIMITS:
            raise Failure("usage_error", f"--limits must be {' or '.join(LIMITS)}")
        if not 0 <= self.max_findings <= MAX_FINDINGS:
            raise Failure("usage_error", f"--max-findings must be from 0 to {MAX_FINDINGS:,}")
        if self.vocab_size is not None and not 0 < self.vocab_size < 1 << 63:
            raise Failure("usage_error", "--vocab-size must be 1 or more, and fit int64")
        if self.chat_template is not None and self.tokenizer is None:
            raise Failure("usage_error", "--chat-template needs --tokenizer")


@dataclass(frozen=True)
class Vocabulary:
    """What `--tokenizer` gave."""

    tokenizer: "Tokenizer | None" = None
    grammar: Grammar | None = None
    problem: str | None = None
    """Why there is no grammar, although there is a tokenizer."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """All that a worker needs beside its piece."""

    contract: str
    roles: tuple[str, ...]
    needs_roles: bool
    """Whether a token without a role is missing evidence."""
    unpacked: bool
    mask_segments: bool
    vocab_size: int | None
    marks: Marks
    grammar: Grammar | None
    limits: Limits
    max_findings: int
    batch_tokens: int
    keep_sources: bool
    """Keep a digest of every source, to find repeats."""
    keep_samples: bool = False
    """Keep every sample's counts and findings, to compare two audits."""
    keep_content: bool = False
    """With them, keep a digest of its tokens and labels."""

    @property
    def closers(self) -> frozenset[int]:
        """The ids that end a turn or, with no template, a text."""
        eos = self.marks.eos
        return self.grammar.terminators if self.grammar else frozenset(() if eos is None else (eos,))


def load_vocabulary(options: Options) -> Vocabulary:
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
        template = loading.read_text(Source.from_path("template", os.fspath(options.chat_template)))
        settings = dataclasses.replace(settings, templates={"default": template} if template else {})
    if settings.model_ids:
        # The template may write these tokens, and only the tokenizer has their text.
        adopted = loading.load(folder, settings)
    named_tokens = (adopted or settings).named_tokens
    # The template renders in another process while this one loads the tokenizer.
    with ThreadPoolExecutor(1) as background:
        rendering = background.submit(probes.render, settings.templates, named_tokens)
        loaded = adopted or loading.load(folder, settings)
        try:
            return Vocabulary(loaded, learn.learn(rendering.result(), loaded))
        except probes.Unlearnable as problem:
            return Vocabulary(loaded, problem=str(problem))


def make_plan(options: Options, header: Header | None, vocabulary: Vocabulary) -> Plan:
    roles = ["assistant"] if options.roles is None else options.roles
    if isinstance(roles, str):
        roles = [role.strip() for role in roles.split(",")] if roles.strip() else []
    any_role = list(roles) == ["all"]
    if header is None:
        contract = UNSHIFTED if options.contract is None else options.contract
        header = Header(contract, ROLES if any_role else tuple(roles))
    elif options.roles is not None or options.contract not in (None, header.contract):
        option = "--contract" if options.roles is None else "--roles"
        raise Failure("usage_error", f"{option} is for rows: a document carries its own contract and policy")
    tokenizer = vocabulary.tokenizer
    return Plan(
        contract=header.contract,
        roles=header.roles,
        needs_roles=not any_role or tokenizer is not None,
        unpacked=options.unpacked,
        mask_segments=options.mask_segments,
        vocab_size=options.vocab_size or (tokenizer.settings.vocab_size if tokenizer else None),
        marks=tokenizer.marks if tokenizer else Marks(),
        grammar=vocabulary.grammar,
        limits=LIMITS[options.limits],
        max_findings=options.max_findings,
        batch_tokens=BATCH_TOKENS,
        keep_sources=options.duplicates or options.overlap is not None,
    )
