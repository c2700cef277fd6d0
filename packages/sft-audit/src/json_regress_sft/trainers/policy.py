"""What a trainer's own settings say that the audit should expect, so that a healthy one needs no keyword.

the trainer                                          the roles that may be trained
SFTConfig(assistant_only_loss=True)                  assistant
SFTConfig(), and rows of messages                    all
SFTConfig(), and rows with a completion_mask         assistant; TRL ignores the mask, so this fails
a collator that the audit does not know              assistant
"""

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from json_regress_sft.contract import IGNORE
from json_regress_sft.data.rows import ASSISTANT_MASK, COMPLETION_MASK, LABELS, LOSS_MASK, MASK
from json_regress_sft.trainers import models
from json_regress_sft.trainers.collating import columns_of

_WHOLE_TEXT_COLLATORS = ("DataCollatorForLanguageModeling", "DataCollatorWithFlattening")
"""transformers' collators that make the labels a copy of the ids."""


class Loss(NamedTuple):
    """Which tokens a trainer means to train."""

    roles: tuple[str, ...]
    reason: str
    loses_mask: bool = False
    """Whether the rows mask their prompts, and the trainer trains them all the same."""


def is_trl(arguments: Any) -> bool:
    """Whether these are an `SFTConfig`."""
    return hasattr(arguments, "assistant_only_loss")


def read_loss(
    arguments: Any,
    given_rows: Iterable[object],
    collator: Any,
    completion_only: bool | None,
    collated_rows: Iterable[Mapping[str, Any]],
) -> Loss:
    """Which tokens the trainer means to train. The rows are read only if its settings mask nothing.

    The rows can only make the policy stricter: a mask that they came with shows that prompts are not meant
    to be trained, even if the collator then throws it away.
    """
    if is_trl(arguments):
        if arguments.assistant_only_loss:
            return Loss(("assistant",), "the trainer has assistant_only_loss")
        if completion_only:
            return Loss(("assistant", "text"), "the trainer has completion_only_loss")
    elif not copies_ids(collator):
        return Loss(("assistant",), "the trainer does not say which tokens it means to train")
    given, collated = [row for row in given_rows if isinstance(row, Mapping)], list(collated_rows)
    if any(map(_masks_prompt, collated)):
        reason = "the labels mask the prompts"
        if any(map(_is_left_padded, given)) and not any(map(_masks_prompt, given)):
            # `labels[:prompt_length] = -100` on such a row gives the same labels as a loss on the whole text.
            reason = (
                "the labels mask only the padding on the left, where a mask that was meant for the prompts "
                'would land too; if every token is meant to be trained, pass roles="all"'
            )
        return Loss(("assistant", "text"), reason)
    if lost := _lost_mask(arguments, given, collated):
        return Loss(("assistant",), lost, loses_mask=True)
    return Loss(("all",), "the trainer's loss is on the whole text")


def _lost_mask(
    arguments: Any, given: Sequence[Mapping[str, Any]], collated: Sequence[Mapping[str, Any]]
) -> str | None:
    """How the given rows mask their prompts, if they do. The collated labels are known not to."""
    if any(map(_masks_prompt, given)):
        return "the rows' labels mask the prompts, but the collator replaces them"
    # A `loss_mask` also has zeros on padding. One that reaches the batches is left to the checks.
    if any(_masks_prompt(row, LOSS_MASK) for row in given) and not any(LOSS_MASK in row for row in collated):
        return f"the rows have the column {LOSS_MASK}, which this collator does not use"
    for column in (ASSISTANT_MASK, COMPLETION_MASK):
        if all(row.get(column) is None or np.asarray(row[column]).all() for row in given):
            continue
        if column == ASSISTANT_MASK or not is_trl(arguments):
            return f"the rows have the column {column}, which this collator does not use"
        if arguments.completion_only_loss is None:
            return "the rows have a completion_mask, which needs completion_only_loss=True"
    return None


def _masks_prompt(row: Mapping[str, Any], column: str = LABELS) -> bool:
    """Whether the column masks the row's second token. The first is never predicted, so it says nothing."""
    values = np.atleast_1d(np.asarray(row.get(column, ())))
    attention = np.asarray(row.get(MASK, ()))
    if attention.shape == values.shape:
        values = values[attention != 0]
    masked = IGNORE if column == LABELS else 0
    return values.size > 1 and bool(values.flat[1] == masked)


def _is_left_padded(row: Mapping[str, Any]) -> bool:
    attention = np.ravel(np.asarray(row.get(MASK, ())))
    return attention.size > 0 and bool(attention[0] == 0)


def has_completions(arguments: Any, columns: Set[str]) -> bool:
    """Whether TRL's texts are prompts with their completions, each of which must keep its EOS."""
    return (
        may_hide_completions(arguments) or COMPLETION_MASK in columns or {"prompt", "completion"} <= columns
    )


def empty_completions(arguments: Any, dataset: Any, completion_only: bool | None, eos: str) -> int | None:
    """How many of TRL's plain completions are blank, or None if that is not known.

    Only the column shows it if the prompts are trained too, or if a line break joins a prompt's last token.
    """
    columns = columns_of(dataset)
    if {"prompt", "completion"} <= columns and hasattr(dataset, "save_to_disk"):
        texts = (row["completion"] for row in dataset.with_format(None, columns=["completion"]))
        return sum(isinstance(text, str) and not text.removesuffix(eos).strip() for text in texts)
    may_have_some = has_completions(arguments, columns) or arguments.completion_only_loss is False
    return None if may_have_some and not completion_only else 0


def may_hide_completions(arguments: Any) -> bool:
    """Whether packing has dropped the columns, under a setting that only prompts and completions need.

    Nothing is then left that tells them from a corpus, so the stricter rule holds. Wrapped packing cuts
    every kind of text by design.
    """
    packs_texts = arguments.packing and arguments.packing_strategy != "wrapped" and _prepares(arguments)
    return bool(packs_texts) and arguments.completion_only_loss is False


def copies_ids(collator: Any) -> bool:
    return any(
        kind.__name__ in _WHOLE_TEXT_COLLATORS and kind.__module__.startswith("transformers.")
        for kind in type(inner_collator(collator)).__mro__
    )


def inner_collator(collator: Any) -> Any:
    """The collator inside the wrapper with which transformers removes unused columns."""
    return getattr(collator, "data_collator", collator)


def is_wrapped(arguments: Any, packs: bool) -> bool:
    """Whether TRL joined all the conversations, and cut rows from them at any token."""
    return packs and arguments.packing_strategy == "wrapped" and _prepares(arguments)


def _prepares(arguments: Any) -> bool:
    return not (arguments.dataset_kwargs or {}).get("skip_prepare_dataset", False)


def dropped_rows(arguments: Any, dataset: Any) -> int | None:
    """How many rows TRL filtered out because truncation left them no label, or None if that is not known."""
    if not is_trl(arguments) or arguments.packing or arguments.max_length is None or not _prepares(arguments):
        return 0
    absent = filtered_out(dataset)
    if absent is None or LABELS not in dataset.data.column_names:
        return None
    labels = dataset.data.column(LABELS)
    # The user may have selected rows afterwards, and those would have labels.
    return sum(set(labels[index].as_py()) <= {IGNORE} for index in absent)


def filtered_out(dataset: Any) -> list[int] | None:
    """The rows of a `datasets.Dataset`'s table that it does not show.

    A filtered dataset is a view of its table, so they are still in there. It is None for a stream, and once
    a later step has copied the rest to a new table, as the KTO trainer does.
    """
    indices = getattr(dataset, "_indices", None)
    if indices is None:
        return None
    absent: list[int] = np.setdiff1d(np.arange(len(dataset.data)), indices.column(0).to_numpy()).tolist()
    return absent


def context_length(model: Any) -> int | None:
    config = getattr(models.unwrapped(model), "config", None)
    if config is not None and hasattr(config, "get_text_config"):
        config = config.get_text_config()
    length = getattr(config, "max_position_embeddings", None)
    if not isinstance(length, int) or length < 1:
        return None
    # Rope scaling extends the context, and some configs keep the length from before it.
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    scaled = (rope.get("original_max_position_embeddings") or length) * (rope.get("factor") or 1)
    return max(length, int(scaled))


def stop_ids(model: Any, tokenizer: Any) -> frozenset[int] | None:
    """The ids at which the trained model will stop. When training begins, the tokenizer's EOS joins them."""
    config = getattr(models.unwrapped(model), "generation_config", None)
    if config is None:
        return None
    eos = getattr(getattr(tokenizer, "tokenizer", tokenizer), "eos_token_id", None)
    ids = config.eos_token_id if isinstance(config.eos_token_id, list | tuple) else [config.eos_token_id]
    return frozenset(int(id) for id in (*ids, eos) if id is not None) or None
