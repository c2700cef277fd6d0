"""Every check, and every code. `base.py` shows how to write one."""

from collections.abc import Iterable
from typing import Any

from json_regress.plugin import Failure
from json_regress.terminal import counted
from json_regress_sft.batch import Batch
from json_regress_sft.checks import (
    answers,
    conversations,
    cuts,
    dataset,
    masks,
    pairs,
    provenance,
    repeats,
    spaces,
    stopping,
    structure,
    supervision,
    system_prompts,
    text,
    tokens,
    turns,
    wording,
)
from json_regress_sft.checks.base import SEVERITIES, Check, Code, Overview
from json_regress_sft.checks.hits import Hits
from json_regress_sft.plan import Plan

_MODULES = (
    conversations,
    pairs,
    dataset,
    tokens,
    provenance,
    masks,
    supervision,
    answers,
    turns,
    stopping,
    cuts,
    structure,
    spaces,
    text,
    system_prompts,
    wording,
    repeats,
)

CHECKS = [
    kind()
    for module in _MODULES
    for kind in vars(module).values()
    if isinstance(kind, type) and issubclass(kind, Check) and kind.__module__ == module.__name__
]
_DECLARED = [code for check in CHECKS for code in vars(type(check)).values() if isinstance(code, Code)]
CODES = {code.name: code for code in sorted(_DECLARED, key=lambda code: SEVERITIES.index(code.severity))}
"""By severity, and then as they are declared. Findings at one token are listed in this order."""
CODE_NAMES = tuple(CODES)
RANK = {name: rank for rank, name in enumerate(CODES)}


_OF_DERIVED_ROLES = {
    *(
        code.name
        for module in (turns, cuts, structure, spaces, text, wording)
        for code in _DECLARED
        if code.check.__module__ == module.__name__
    ),
    "ANSWER_TOKENS_MASKED",
    "TOOL_RESULT_TRAINED",
    "EOS_NOT_TRAINED",
    "LOSS_MASK_MISMATCH",
    "ATTENTION_HIDES_TEXT",
    "SOURCES_NOT_ISOLATED",
}
"""The codes that a row with declared spans is spared."""


def check_batch(batch: Batch, plan: Plan) -> dict[str, Hits]:
    """The findings that one batch shows, by the name of their code."""
    found = (each for check in running(plan) for each in check.in_batch(batch, plan))
    return {code.name: hits for code, hits in found if hits}


def take_notes(batch: Batch, plan: Plan) -> dict[str, Any]:
    """What each check keeps of a batch for `check_dataset`, by the check's name."""
    notes = {check.name: check.note(batch, plan) for check in running(plan)}
    return {name: note for name, note in notes.items() if note is not None}


def check_dataset(overview: Overview) -> dict[str, Hits]:
    """The findings that only all the batches together show, by the name of their code."""
    found = (each for check in running(overview.plan) for each in check.in_dataset(overview))
    return {code.name: hits for code, hits in found if hits}


def running(plan: Plan) -> list[Check]:
    """The checks that have their evidence under this plan."""
    return [check for check in CHECKS if check.can_run(plan) and (check.on_raw or not plan.is_raw)]


def not_run(dataset: Overview) -> dict[str, str]:
    """The codes of the checks that lacked their evidence, each with the reason."""
    undecided = {code.name: why for check in running(dataset.plan) for code, why in check.not_run(dataset)}
    if dataset.plan.grammar and (declared := dataset.counts.get(("roles", "declared"))):
        why = f"spans are declared in {counted(declared, 'sample')}, and taken for true"
        undecided |= {name: why for name in CODES if name in _OF_DERIVED_ROLES}
    return undecided | {
        name: needs.why_not(dataset)
        for name, code in CODES.items()
        if (needs := code.check.needs)
        and (code.check.on_raw or not dataset.plan.is_raw)
        and name not in dataset.codes
        and (not needs.is_known(dataset.plan) or (needs.needs_an_answer and dataset.found_no_answer))
    }


def require_acceptable(names: Iterable[str]) -> None:
    """Refuse an `--accept` of anything but a warning or missing evidence."""
    acceptable = [name for name, code in CODES.items() if code.severity != "error"]
    for name in names:
        if name not in acceptable:
            why = "is an error, and errors cannot be accepted" if name in CODES else "is not a code"
            raise Failure("usage_error", f"{name} {why}; these can be accepted: {', '.join(acceptable)}")
