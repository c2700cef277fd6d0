"""Auditing the batches that a transformers trainer's own collator makes."""

import contextlib
import copy
import itertools
import random
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from json_regress.plugin import Failure, Report
from json_regress_sft.api import audit, read_options
from json_regress_sft.contract import SHIFTED
from json_regress_sft.data import Dataset
from json_regress_sft.data.records import CONVERTERS, read_objects
from json_regress_sft.data.rows import ARRAYS, IDS, LABELS, MASK, Piece, Rows
from json_regress_sft.trainers import models

_NEEDS = ((IDS,), (LABELS,))
_TOTALS = "cu_seq_lens_q"
_LENGTHS = "seq_lengths"
_BROADCAST = (MASK, "position_ids", "input_pos", "seq_idx")
"""The columns of which a model takes one row for the whole batch."""
_LOADER_METHODS = ("get_train_dataloader", "_get_dataloader")


class Loading(NamedTuple):
    """How a run turns its training set into batches."""

    dataset: Any
    collator: Any
    batch_size: int
    workers: int


class AuditFailed(Exception):
    """The audit stopped a training run. The message is the report's summary."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return self.report.summary()


def audit_trainer(trainer: Any, **options: Any) -> Report:
    """Audit a trainer's training set as its collator will hand it to the model.

    Neither the trainer nor any random number generator is changed.

    Args:
        trainer: A transformers `Trainer` of a causal language model, or a subclass such as TRL's.
        **options: The keywords of `audit`. `tokenizer` and `vocab_size` default to the trainer's and
            its model's.

    Returns:
        The report, which is true only on a pass. A trainer that cannot be audited raises `Failure`.

    Example:
        report = audit_trainer(trainer, roles="all")
        assert report, report.summary()
    """
    if trainer.train_dataset is None:
        raise Failure("usage_error", "the trainer has no train_dataset")
    makers = filter(None, (getattr(trainer, name, None) for name in _LOADER_METHODS))
    if not all(maker.__module__.startswith("transformers.") for maker in makers):
        raise Failure("usage_error", "the trainer makes its own loader, which only AuditCallback can see")
    # `get_train_dataloader` would register a loader with the accelerator. These two steps are what
    # it does to the data, and they note the model's signature on the trainer, hence the copy.
    double = copy.copy(trainer)
    dataset, collator = trainer.train_dataset, trainer.data_collator
    if hasattr(dataset, "save_to_disk"):
        dataset = double._remove_unused_columns(dataset)
    else:
        collator = double._get_collator_with_removed_columns(collator)
    loading = Loading(dataset, collator, trainer.args.train_batch_size, trainer.args.dataloader_num_workers)
    uses_model_loss = trainer.compute_loss.__module__.startswith("transformers.") and not getattr(
        trainer, "compute_loss_func", None
    )
    return audit_collated(
        loading, trainer.args, trainer.processing_class, trainer.model, options, uses_model_loss
    )


def audit_collated(
    loading: Loading,
    arguments: Any,
    tokenizer: Any,
    model: Any,
    options: Mapping[str, Any],
    uses_model_loss: bool = False,
) -> Report:
    """Audit a run's batches. `uses_model_loss` is true if the trainer is known to have no loss of its own."""
    defaults = {"tokenizer": tokenizer, "vocab_size": _vocab_size(model)}
    options = {**defaults, **options}
    contract = read_options(options).contract
    models.require_causal(model)
    size = loading.batch_size
    notes = [f"the trainer's collator made the rows, from the training set in order and {size} at a time"]
    count = None
    if not hasattr(loading.dataset, "__len__"):
        count = max(arguments.max_steps, 0) * arguments.gradient_accumulation_steps * arguments.world_size
        notes.append(
            f"the dataset has no length, so the {count * size:,} samples that max_steps takes were read"
        )

    def rows() -> Iterator[dict[str, Any]]:
        for batch in itertools.islice(_batches(loading, model), count):
            if batch.get("shift_labels") is None:
                models.require_contract(model, arguments, contract, uses_model_loss)
            elif contract != SHIFTED:
                cause = f"the collator gives shift_labels, which the loss uses: pass contract={SHIFTED!r}"
                raise Failure("usage_error", cause)
            yield from _rows(batch)

    def read(batch_tokens: int) -> Iterator[Rows]:
        return read_objects(rows(), _NEEDS, "collated row", batch_tokens)

    with _same_random_numbers():
        return audit(Dataset(["collator"], [Piece(0, 0, read)], assumptions=notes), **options)


def _batches(loading: Loading, model: Any) -> Iterator[Mapping[str, Any]]:
    from torch.utils.data import DataLoader, IterableDataset

    dataset, collator = loading.dataset, _copy(loading.collator, "collator", model)
    if isinstance(dataset, IterableDataset):
        # Workers take turns with a stream's shards, which decides the samples that the run reaches.
        stream = _copy(dataset, "streamed dataset")
        yield from DataLoader(stream, loading.batch_size, num_workers=loading.workers, collate_fn=collator)
    else:
        # A collator may also write into the samples that it is given.
        fresh = list if hasattr(dataset, "save_to_disk") else copy.deepcopy
        yield from map(collator, DataLoader(dataset, loading.batch_size, collate_fn=fresh))


def _copy(value: Any, what: str, model: Any = None) -> Any:
    """A collator may hold a generator or a counter, and a stream its place. The model is not copied."""
    shared = {} if model is None else {id(module): module for module in model.modules()}
    try:
        return copy.deepcopy(value, shared)
    except Exception as error:
        message = f"the {what} cannot be copied, so auditing it would change the run: {error}"
        raise Failure("usage_error", message) from error


def _rows(batch: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Take a collated batch apart into rows."""
    if IDS not in batch:
        raise Failure("invalid_input", f"the collator gives no {IDS}, only {', '.join(batch)}")
    columns = {name: batch[name] for name in ARRAYS if batch.get(name) is not None}
    if batch.get("shift_labels") is not None:
        columns[LABELS] = batch["shift_labels"]
    if str(getattr(columns.get(MASK), "dtype", "")).endswith("bool"):
        columns[MASK] = np.asarray(columns[MASK], np.int64)
    totals = columns.pop(_TOTALS, None)
    columns = {name: _for_each_row(name, column, len(columns[IDS])) for name, column in columns.items()}
    # The other columns are kept by name, for the message about a column that is missing.
    others = dict.fromkeys(batch.keys() - CONVERTERS.keys(), True)
    start = 0
    for index, ids in enumerate(columns[IDS]):
        row = {name: column[index] for name, column in columns.items()}
        if _LENGTHS in row:
            # As lengths they would stand for a first label that a collator has yet to mask.
            row[_TOTALS] = [0, *itertools.accumulate(map(int, row.pop(_LENGTHS)))]
        if totals is not None:
            # These index the batch's rows laid end to end.
            row[_TOTALS] = [total - start for total in map(int, totals) if start <= total <= start + len(ids)]
        start += len(ids)
        yield others | row


def _for_each_row(name: str, column: Any, size: int) -> Any:
    """The column with an entry for each of the batch's `size` rows, broadcast as the model will do it."""
    axes = getattr(column, "ndim", 2)
    if axes > 2:
        raise Failure("invalid_input", f"the collator's {name} has more axes than (batch, tokens)")
    if name in _BROADCAST and axes == 1:
        return [column] * size
    if name in _BROADCAST and len(column) == 1:
        return [column[0]] * size
    if axes == 0 or len(column) != size:
        raise Failure(
            "invalid_input", f"the collator's {name} does not have a row for each of {size} samples"
        )
    return column


def _vocab_size(model: Any) -> int | None:
    try:
        return int(model.get_input_embeddings().num_embeddings)
    except (AttributeError, NotImplementedError):
        return None


@contextlib.contextmanager
def _same_random_numbers() -> Iterator[None]:
    import torch

    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
