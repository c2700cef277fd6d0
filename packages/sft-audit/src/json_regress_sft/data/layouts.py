"""The layouts of rows that have no `input_ids`: raw conversations, and preference data.

A row's columns name its layout. The first row's is the dataset's, and every other row must have it too.
"""

from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from typing import Any, Literal, NamedTuple

from json_regress_sft.data.rows import IDS, IDS_ALIAS, NAME


class Layout(NamedTuple):
    name: str
    form: Literal["messages", "text", "ids", "collated"]
    """What the row holds: messages for the chat template, text that needs none, or tokens already."""
    sides: Literal["none", "pair", "labelled"] = "none"
    """A chosen and a rejected side, or one that is labelled as desirable or not."""
    by_number: bool = False
    """Whether the label is a number, which may also be left over from another task."""

    def can_mix_with(self, other: "Layout") -> bool:
        """Whether rows of both may share a dataset. Any completion goes with one that has a number."""
        if self.by_number or other.by_number:
            return self.form == other.form and {self, other}.isdisjoint(_NOT_COMPLETIONS)
        return self == other

    @property
    def is_raw(self) -> bool:
        return self.form in ("messages", "text")


MESSAGES = Layout("messages", "messages")
SHAREGPT = Layout("ShareGPT", "messages")
ALPACA = Layout("Alpaca", "messages")
COMPLETION = Layout("prompt and completion as messages", "messages")
COMPLETION_TEXT = Layout("prompt and completion as text", "text")
PAIR = Layout("pairs of messages", "messages", "pair")
PAIR_TEXT = Layout("pairs of texts", "text", "pair")
PAIR_IDS = Layout("tokenized pairs", "ids", "pair")
LABELLED = Layout("labelled completions as messages", "messages", "labelled")
LABELLED_TEXT = Layout("labelled completions as text", "text", "labelled")
LABELLED_IDS = Layout("tokenized labelled completions", "ids", "labelled")
_NOT_COMPLETIONS = (MESSAGES, SHAREGPT, ALPACA, PAIR, PAIR_TEXT)

ID_COLUMNS = ("{}_ids", "{}_input_ids", "input_ids_{}")
"""How TRL's versions name the tokens of the `prompt`, `chosen`, `rejected` and `completion`."""
_TOKENIZED = [
    form.format(part) for form in ID_COLUMNS for part in ("prompt", "chosen", "rejected", "completion")
]
CONVERSATIONS = ("messages", "conversations", "conversation")
_LEADS = (*CONVERSATIONS, "instruction", "completion", "chosen", *_TOKENIZED)
_OTHERS = (
    "prompt",
    "question",
    "rejected",
    "label",
    "kto_tag",
    "input",
    "output",
    "system",
    "history",
    "tools",
    "functions",
    "chat_template_kwargs",
)
MASK_COLUMNS = ("attention_mask_{}", "{}_attention_mask")
_OF_SIDES = [
    form.format(part)
    for form in (*MASK_COLUMNS, "{}_labels")
    for part in ("chosen", "rejected", "completion")
]
COLUMNS = frozenset((*_LEADS, *_OTHERS, *_OF_SIDES, NAME, IDS, IDS_ALIAS))
"""Every column that some layout reads."""
MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio", "audios")
"""Trainers hand these to a processor, which adds tokens that the messages do not show."""
UNKNOWN_PROMPT = "unknown prompt"
"""The remark on a pair that does not show where its prompt ends. It is no finding."""
FILLED_WITH_NULL = "filled with null"
"""The key under which the Arrow reader gives a row the name of an argument or parameter that is null."""
HAS_MEDIA = "has media"
"""The remark on preference data whose tokens are not all of its prompt. It is no finding either."""


def may_have_layout(columns: Collection[str]) -> bool:
    """False where the names alone show that the rows are for the readers of tokenized data."""
    return IDS not in columns and any(name in columns for name in _LEADS)


def ids_of(row: Mapping[str, Any], part: str, forms: Sequence[str] = ID_COLUMNS) -> tuple[str, Any] | None:
    """The column that has the tokens of a part, such as `chosen`, and its value."""
    names = (form.format(part) for form in forms)
    return next(((name, row[name]) for name in names if row.get(name) is not None), None)


def has_open_conversation(row: Mapping[str, Any]) -> bool:
    """Whether a column of messages ends with no answer, so that it is the prompt of a pair."""
    messages = next((row[name] for name in CONVERSATIONS if row.get(name) is not None), None)
    if not (isinstance(messages, list) and messages and isinstance(last := messages[-1], Mapping)):
        return False
    return (last.get("role") or last.get("from")) not in ("assistant", "gpt")


def layout_of(row: object) -> Layout | None:
    """None for a row that has `input_ids`, or the columns of no layout.

    >>> layout_of({"instruction": "Add 2 and 2.", "output": "4"}).name
    'Alpaca'
    """
    if not isinstance(row, Mapping):
        return None
    given = {name for name, value in row.items() if value is not None}
    # Raw data often has a count that is named `tokens`.
    if not may_have_layout(given) or hasattr(row.get(IDS_ALIAS), "__len__"):
        return None
    if not given.isdisjoint(_TOKENIZED):
        if ids_of(row, "chosen"):
            return PAIR_IDS
        if ids_of(row, "completion") and "label" in given:
            return LABELLED_IDS
    if "chosen" in given:
        is_text = isinstance(row["chosen"], str) and "instruction" not in given
        has_messages = isinstance(row["prompt"], list) if "prompt" in given else has_open_conversation(row)
        return PAIR_TEXT if is_text and not has_messages else PAIR
    if "completion" in given and "prompt" in given:
        is_text = isinstance(row["completion"], str) and isinstance(row["prompt"], str)
        if isinstance(label := row.get("label"), Real):
            return (LABELLED_TEXT if is_text else LABELLED)._replace(by_number=not isinstance(label, bool))
        return COMPLETION_TEXT if is_text else COMPLETION
    for name in CONVERSATIONS:
        if name in given:
            first = row[name][0] if isinstance(row[name], list) and row[name] else None
            if isinstance(first, Mapping):
                return SHAREGPT if first.get("from") is not None else MESSAGES
            return MESSAGES if name == "messages" else SHAREGPT
    return ALPACA if "instruction" in given else None
