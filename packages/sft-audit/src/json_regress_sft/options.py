"""The audit's options, declared once.

The command line, the Python keywords, the trainer's keywords and the rules of the `sft` mode are all
made from `Options`. To add an option, add a field to it. A check reads it as `plan.options.NAME`.

This module is imported to parse the command line, so it imports nothing heavy.
"""

import difflib
import functools
import os
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Meta

from json_regress.plugin import Failure

MAX_FINDINGS = 1_000_000


class About(NamedTuple):
    """How an option is offered."""

    help: str
    metavar: str | None = None
    in_show: bool = False
    """It changes how one row is read, so `sft show` takes it too."""
    in_rules: bool = False
    """It is a rule of the `sft` mode. A rule never names a file: a bundle must replay from what it holds."""
    commas: bool = False
    """As text, this list has commas between its items. Any other list repeats its flag."""


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """The field `vocab_size` is the keyword `vocab_size=` and the flag `--vocab-size`."""

    roles: Annotated[
        tuple[str, ...] | None,
        About(
            "Roles that may be trained: assistant (default), a list, or all.",
            "ROLES",
            in_show=True,
            in_rules=True,
            commas=True,
        ),
    ] = None
    tokenizer: Annotated[
        Any, About("Derive roles from its chat template.", "NAME[@REVISION]|DIR", in_show=True)
    ] = None
    chat_template: Annotated[
        str | None, About("A Jinja template in place of the tokenizer's.", "FILE", in_show=True)
    ] = None
    contract: Annotated[
        str | None,
        About("causal-lm-shifted-v1 if the labels are shifted.", "NAME", in_show=True, in_rules=True),
    ] = None
    unpacked: Annotated[
        bool, About("A row with no boundaries is one source.", in_show=True, in_rules=True)
    ] = False
    mask_segments: Annotated[
        bool, About("The attention mask numbers packed sources.", in_show=True, in_rules=True)
    ] = False
    turns: Annotated[
        Literal["last", "all"],
        About("The answers that must be trained: the last (default), or all.", in_show=True),
    ] = "last"
    loss_mask: Annotated[
        Literal["assistant_masks", "completion_mask", "loss_mask"] | None,
        About("The column that the trainer applies to the labels.", in_show=True, in_rules=True),
    ] = None
    max_length: Annotated[
        Annotated[int, Meta(ge=1, le=(1 << 31) - 1)] | None,
        About("The length at which the trainer will cut a conversation.", "N", in_show=True, in_rules=True),
    ] = None
    vocab_size: Annotated[
        Annotated[int, Meta(ge=1, le=(1 << 63) - 1)] | None,
        About("By default, that of the model's config.json.", "N", in_show=True, in_rules=True),
    ] = None
    retokenize: Annotated[
        Literal["sample", "all"],
        About("How many conversations to decode and tokenize again.", "sample|all", in_show=True),
    ] = "sample"
    duplicates: Annotated[bool, About("Find sources that occur twice.")] = False
    overlap: Annotated[Any, About("Find sources that this dataset has too.", "EVAL")] = None
    accept: Annotated[
        tuple[str, ...], About("Keep a warning out of the status. May be repeated.", "CODE", in_rules=True)
    ] = ()
    limits: Annotated[
        Literal["default", "interactive"], About("interactive is for untrusted uploads.", in_show=True)
    ] = "default"
    max_findings: Annotated[
        Annotated[int, Meta(ge=0, le=MAX_FINDINGS)],
        About("How many to list (1000). Counts are always complete.", "N"),
    ] = 1000
    jobs: Annotated[int | None, About("Processes to use. By default all cores, for large inputs.", "N")] = (
        None
    )
    dask: Annotated[str | None, About("Use a Dask cluster that shares this file system.", "ADDRESS")] = None


class Option(NamedTuple):
    """One field of `Options`."""

    name: str
    type: Any
    default: Any
    about: About

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def is_list(self) -> bool:
        return self.about.commas or isinstance(self.default, tuple)

    def convert(self, value: Any) -> Any:
        """The value as the field holds it. A value of another type is refused, never coerced."""
        if self.type is Any:
            return value
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        elif hasattr(value, "tolist"):  # A numpy number or array.
            value = value.tolist()
        if isinstance(value, str) and self.about.commas:
            value = [item.strip() for item in value.split(",")] if value.strip() else []
        elif isinstance(value, str) and self.is_list:
            value = [value]
        elif self.is_list and isinstance(value, Iterable) and not isinstance(value, bytes | Mapping):
            value = list(value)
        try:
            return msgspec.convert(value, self.type)
        except msgspec.ValidationError as error:
            cause = str(error)
            for kind in (self.type, *get_args(self.type)):
                if get_origin(kind) is Literal:
                    cause = f"Expected {' or '.join(get_args(kind))}"
            raise Failure(
                "usage_error", f"{self.name} ({self.flag}) cannot be {value!r:.60}. {cause}"
            ) from None


@functools.cache
def declared() -> dict[str, Option]:
    """Every option by its name, in the order of the help text."""
    defaults = Options()
    options = {}
    for name, hint in get_type_hints(Options, include_extras=True).items():
        kind, *constraints, about = get_args(hint)
        if constraints:
            kind = Annotated[(kind, *constraints)]
        options[name] = Option(name, kind, getattr(defaults, name), about)
    return options


def from_keywords(keywords: Mapping[str, Any]) -> Options:
    """Check a caller's keywords. None stands for an option's default."""
    known = declared()
    for name in keywords:
        if name not in known:
            near = difflib.get_close_matches(name, known, 1)
            advice = f"did you mean {near[0]}?" if near else f"the options are {', '.join(known)}"
            raise Failure("usage_error", f"{name} is not an option; {advice}")
    options = Options(
        **{name: known[name].convert(value) for name, value in keywords.items() if value is not None}
    )
    if options.chat_template is not None and options.tokenizer is None:
        raise Failure("usage_error", "--chat-template needs --tokenizer")
    return options
