"""Bringing a baseline up to date with the fewest changes to its text.

Under a tolerance of 0.1 on `loss`, only `steps` differs here, so only `steps` is rewritten:

    baseline    {"loss": 0.50, "steps": 10}
    actual      {"loss": 0.53, "steps": 12}
    updated     {"loss": 0.50, "steps": 12}

The comparison's own walk says what differs. Each container on the way to a difference is cut into the text
of its members and put together again. All else is copied as it stands, so a shuffled array keeps its order.
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from json_regress.jsontext import nonfinite
from json_regress.plugin import Source, Stored
from json_regress_json.compare.batch import ACTUAL, EXPECTED, Pairs
from json_regress_json.compare.inputs import deep_recursion, is_lines, read_both, read_document
from json_regress_json.compare.roots import walk_documents
from json_regress_json.compare.walk import Observer
from json_regress_json.rules import JsonRules
from json_regress_json.rules.paths import Step
from json_regress_json.rules.scopes import root_scope

_read_value = json.JSONDecoder(parse_float=str, parse_int=str).raw_decode
_FILLER = re.compile(r"[\s,:]*")


@dataclass
class _Edit:
    """What to change in one node of the baseline."""

    actual_step: Step = ""
    """The step to its partner from the parent's partner."""
    is_replaced: bool = False
    below: dict[Step, "_Edit"] = field(default_factory=dict)
    removed: set[Step] = field(default_factory=set)
    added: set[Step] = field(default_factory=set)
    """Steps in ACTUAL."""


class _Edits(Observer):
    """Gathers the walk's findings into a tree of edits."""

    def __init__(self) -> None:
        self.root = _Edit()

    def found(self, code: str, pairs: Pairs) -> None:
        for position in range(len(pairs)):
            steps = list(
                zip(pairs.steps_to(position, EXPECTED), pairs.steps_to(position, ACTUAL), strict=True)
            )
            is_one_sided = code in ("missing", "unexpected")
            edit = self.root
            for expected_step, actual_step in steps[:-1] if is_one_sided else steps:
                edit = edit.below.setdefault(expected_step, _Edit(actual_step))
            if code == "missing":
                edit.removed.add(steps[-1][EXPECTED])
            elif code == "unexpected":
                edit.added.add(steps[-1][ACTUAL])
            else:
                edit.is_replaced = True


@dataclass
class _Container:
    """An object or an array, cut into pieces of its text."""

    members: dict[Step, tuple[str, str]]
    """For each step, the text of the key with its colon (empty in an array), and that of the value."""
    opening: str
    """The bracket, with the white space after it."""
    separator: str | None
    """None if there are too few members to show one."""
    closing: str


def update(expected: Source, actual: Source, rules: JsonRules) -> Stored:
    """The text of `expected`, changed wherever it does not match `actual`."""
    sources = expected, actual
    edits = _Edits()
    with deep_recursion():
        walk_documents(sources, read_both(sources), root_scope(rules), edits)
        as_lines = is_lines(expected, actual)
        expected_text, actual_text = (read_document(source, as_lines).text.decode() for source in sources)
        text = _apply(edits.root, expected_text.strip(), actual_text.strip())
    if as_lines:
        text = "\n".join(record for _, record in _cut(text).members.values())
    return Stored(
        expected.path.suffix if expected.path else ".json", [nonfinite.with_words(text.encode()), b"\n"]
    )


def _apply(edit: _Edit, expected_text: str, actual_text: str) -> str:
    """The new text of one node of the baseline, given its old text and that of its partner."""
    if edit.is_replaced:
        return actual_text
    if not (edit.below or edit.removed or edit.added):
        # The root has no edit if only a dtype has changed, and it may be no container.
        return expected_text
    # Inside a matcher, a missing value is reported at its own path even if actual lacks the containers
    # around it, or has something else in their place.
    if expected_text[0] != actual_text[0]:
        return actual_text
    expected, actual = _cut(expected_text), _cut(actual_text)
    kept: list[str] = []
    for step, (key, value) in expected.members.items():
        below = edit.below.get(step)
        if step in edit.removed or (below and below.actual_step not in actual.members):
            continue
        if below:
            value = _apply(below, value, actual.members[below.actual_step][1])
        kept.append(key + value)
    # A new member goes where ACTUAL has it.
    for position, (step, (key, value)) in enumerate(actual.members.items()):
        if step in edit.added:
            kept.insert(position, key + value)
    if not kept:
        return expected_text[0] + expected_text[-1]
    frame = expected if expected.members else actual
    separator = expected.separator or actual.separator or "," + frame.opening[1:]
    return frame.opening + separator.join(kept) + frame.closing


def _cut(text: str) -> _Container:
    """Cut the valid text of an object or an array."""
    start = _after_filler(text, 1)
    container = _Container({}, text[:start], None, "")
    end = start
    while start < len(text) - 1:
        if container.members:
            container.separator = text[end:start]
        step: Any = len(container.members)
        value_start = start
        if text[0] == "{":
            step, key_end = _read_value(text, start)
            value_start = _after_filler(text, key_end)
        end = _read_value(text, value_start)[1]
        container.members[step] = text[start:value_start], text[value_start:end]
        start = _after_filler(text, end)
    container.closing = text[end:]
    return container


def _after_filler(text: str, start: int) -> int:
    """Where the next key, value or closing bracket begins."""
    filler = _FILLER.match(text, start)
    assert filler is not None
    return filler.end()
