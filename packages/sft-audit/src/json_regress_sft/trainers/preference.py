"""The batches of TRL's DPO, KTO and reward trainers, as preference data.

The collators of DPO and of reward models stack a batch's chosen sides on its rejected sides:

    input_ids   chosen 1, chosen 2, rejected 1, rejected 2      ->   the pairs (0, 2) and (1, 3)

KTO's gives one row for each completion, with a `label`. Their collators also cut rows at `max_length`.
The audit's copy is told not to, so that the checks can say what the cut removes.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from json_regress.plugin import Failure
from json_regress_sft.batch import build_batch
from json_regress_sft.data import Dataset
from json_regress_sft.data.layouts import Layout
from json_regress_sft.data.objects import ObjectPiece, Objects, read_in_memory
from json_regress_sft.data.records import read_objects
from json_regress_sft.data.rows import (
    CHOSEN,
    COMPLETION_MASK,
    DESIRABLE,
    IDS,
    MASK,
    REJECTED,
    TOKENS_ONLY,
    UNDESIRABLE,
)
from json_regress_sft.plan import Plan
from json_regress_sft.raw.formats import Encoded
from json_regress_sft.trainers import policy
from json_regress_sft.trainers.collating import Loading, batches, first_row, own_copy

Kind = Literal["DPO", "KTO", "Reward"]
_LAYOUTS = {
    "DPO": Layout("DPO pairs", "collated", "pair"),
    "KTO": Layout("KTO completions", "collated", "labelled"),
    "Reward": Layout("a reward model's pairs", "collated", "pair"),
}


def kind_of(arguments: Any) -> Kind | None:
    """Which of TRL's preference trainers these arguments are for, if any."""
    names = {kind.__name__ for kind in type(arguments).__mro__ if kind.__module__.startswith("trl.")}
    kinds: Sequence[Kind] = ("DPO", "KTO", "Reward")
    return next((kind for kind in kinds if f"{kind}Config" in names), None)


def cut_length(collator: Any) -> int | None:
    """The length after which the collator cuts a row's end off, if it does."""
    collator = policy.inner_collator(collator)
    keeps_start = getattr(collator, "truncation_mode", "keep_start") == "keep_start"
    return getattr(collator, "max_length", None) if keeps_start else None


def as_dataset(
    kind: Kind, loadings: Sequence[Loading], model: Any, count: int | None = None, notes: Sequence[str] = ()
) -> Dataset:
    """The first `count` batches of each loading, or all of them."""

    def read(batch_bytes: int) -> Iterator[Objects]:
        rows = (row for loading in loadings for row in _rows(kind, loading, model, count))
        return read_in_memory(rows, batch_bytes)

    piece = ObjectPiece(0, 0, read)
    return Dataset(["collator"], [], assumptions=notes, layout=_LAYOUTS[kind], object_pieces=[piece])


def _rows(kind: Kind, loading: Loading, model: Any, count: int | None) -> Iterator[list[Encoded]]:
    if cut_length(loading.collator) is not None:
        loading = loading._replace(collator=own_copy(loading.collator, "collator", model))
        policy.inner_collator(loading.collator).max_length = None
    for batch in itertools.islice(batches(loading, model), count):
        needed = [IDS, MASK]
        if kind != "Reward":
            needed.append(COMPLETION_MASK)
        if kind == "KTO":
            needed.append("label")
        if missing := [name for name in needed if name not in batch]:
            cause = f"the collator gives no {' or '.join(missing)}, only {', '.join(batch)}"
            raise Failure("invalid_input", f"{cause}; audit the dataset itself with `audit`")
        size = len(batch[IDS])
        if kind == "KTO":
            for at in range(size):
                yield [_side(batch, at, DESIRABLE if batch["label"][at] else UNDESIRABLE)]
        elif size % 2:
            raise Failure("invalid_input", f"the collator gives {size} rows, which cannot be pairs")
        else:
            half = size // 2
            yield from ([_side(batch, at, CHOSEN), _side(batch, half + at, REJECTED)] for at in range(half))


def _side(batch: Mapping[str, Any], row: int, side: int) -> Encoded:
    trained = np.asarray(batch[COMPLETION_MASK][row]) != 0 if COMPLETION_MASK in batch else None
    return Encoded(
        side, np.asarray(batch[IDS][row], np.int64), trained, np.asarray(batch[MASK][row], np.int64)
    )


def is_plain_text(kind: Kind, loading: Loading, given_dataset: Any, model: Any, plan: Plan) -> bool:
    """Whether the trainer was given texts, to which it applies no chat template."""
    row = first_row(given_dataset)
    is_text = isinstance(row.get("chosen", row.get("completion")), str)
    # Only the reward trainer takes rows that something else has tokenized, perhaps in another template.
    if plan.grammar is None or (kind == "Reward" and not is_text):
        return is_text
    sides = next(_rows(kind, loading, model, 1), None)
    if sides is None:
        return False
    rows = next(read_objects([{IDS: sides[0].ids}], TOKENS_ONLY, "collated row", 1))
    turns = build_batch(rows, plan).turns
    return turns is None or not len(turns.answers.starts)


def dropped_rows(kind: Kind, arguments: Any, dataset: Any) -> int | None:
    """How many rows TRL filtered out for their length, or None if that cannot be known."""
    max_length = arguments.max_length
    if max_length is None or getattr(arguments, "truncation_mode", None) == "keep_end":
        return 0
    columns = ("chosen_ids", "rejected_ids") if kind == "Reward" else ("prompt_ids",)
    absent = policy.filtered_out(dataset)
    if absent is None or not set(columns) <= set(dataset.data.column_names):
        return None
    # A prompt that fills the length leaves no room for an answer. A reward model's row may fill it.
    least = max_length + 1 if kind == "Reward" else max_length
    return sum(any(len(dataset.data.column(name)[row]) >= least for name in columns) for row in absent)
