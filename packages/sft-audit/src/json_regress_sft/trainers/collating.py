"""Making the batches that a trainer's own collator makes, without changing the run, and taking them apart."""

import contextlib
import copy
import itertools
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from json_regress.plugin import Failure
from json_regress_sft.data.records import CONVERTERS
from json_regress_sft.data.rows import ARRAYS, IDS, LABELS, LOSS_MASKS, MASK

_TOTALS = "cu_seq_lens_q"
_LENGTHS = "seq_lengths"
_BROADCAST = (MASK, "position_ids", "input_pos", "seq_idx")
"""The columns of which a model takes one row for the whole batch."""


class Loading(NamedTuple):
    """How a run turns its training set into batches."""

    dataset: Any
    collator: Any
    batch_size: int
    workers: int


def loading_of(trainer: Any, dataset: Any) -> Loading:
    # `get_train_dataloader` would register a loader with the accelerator. These two steps are what
    # it does to the data, and they note the model's signature on the trainer, hence the copy.
    shallow_copy, collator = copy.copy(trainer), trainer.data_collator
    if hasattr(dataset, "save_to_disk"):
        dataset = shallow_copy._remove_unused_columns(dataset)
    else:
        collator = shallow_copy._get_collator_with_removed_columns(collator)
    return Loading(dataset, collator, trainer.args.train_batch_size, trainer.args.dataloader_num_workers)


def collated_rows(
    loading: Loading, model: Any, count: int | None = None, check: Callable[[Any], None] | None = None
) -> Iterator[dict[str, Any]]:
    """The rows of the first `count` batches, or of all."""
    for batch in itertools.islice(batches(loading, model), count):
        if check:
            check(batch)
        yield from _rows(batch)


def given_rows(loading: Loading, count: int) -> Iterator[object]:
    """The first `count` rows before any collator has seen them.

    A dataset's format or transform may hide its labels and masks, so those follow as rows of their own.
    """
    dataset = loading.dataset
    shown = itertools.chain.from_iterable(batches(loading._replace(collator=list, workers=0), None))
    yield from itertools.islice(shown, count)
    if hasattr(dataset, "save_to_disk"):
        stored = [name for name in (LABELS, MASK, *LOSS_MASKS) if name in dataset.column_names]
        if stored:
            yield from itertools.islice(dataset.with_format(None, columns=stored), count)


def batches(loading: Loading, model: Any) -> Iterator[Mapping[str, Any]]:
    from torch.utils.data import DataLoader, IterableDataset

    dataset, collator = loading.dataset, own_copy(loading.collator, "collator", model)
    if isinstance(dataset, IterableDataset):
        # Workers take turns with a stream's shards, which decides the samples that the run reaches.
        stream = own_copy(dataset, "streamed dataset")
        yield from DataLoader(stream, loading.batch_size, num_workers=loading.workers, collate_fn=collator)
    else:
        # A collator may also write into the samples that it is given.
        fresh = list if hasattr(dataset, "save_to_disk") else copy.deepcopy
        yield from map(collator, DataLoader(dataset, loading.batch_size, collate_fn=fresh))


def columns_of(dataset: Any) -> set[str]:
    """A dataset's columns. A stream may not name them, and then its first row shows them."""
    names = getattr(dataset, "column_names", ())
    return set(first_row(dataset) if names is None else names)


def first_row(dataset: Any) -> Mapping[str, Any]:
    """The first row of one of `datasets`' datasets or streams. It is empty for any other kind."""
    if not hasattr(dataset, "column_names"):
        return {}
    return next(iter(dataset if hasattr(dataset, "__len__") else own_copy(dataset, "streamed dataset")), {})


def own_copy(value: Any, what: str, model: Any = None) -> Any:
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


@contextlib.contextmanager
def same_random_numbers() -> Iterator[None]:
    import torch

    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
