"""A transformers callback that audits the data before the first step."""

import inspect
import warnings
from typing import Any

from transformers import Trainer, TrainerCallback

from json_regress.plugin import Report
from json_regress_sft.api import read_options
from json_regress_sft.trainers.collating import Loading
from json_regress_sft.trainers.trainer import AuditFailed, TrainingRun, audit_run, has_own_loader


class AuditCallback(TrainerCallback):  # type: ignore[misc]
    """Raises `AuditFailed` on `fail`, and warns on `review`. The keywords are those of `audit`.

    Every process of a distributed run makes the same audit, so that all of them stop together.

    Example:
        trainer.add_callback(AuditCallback())
    """

    def __init__(self, **options: Any) -> None:
        # A mistake shows now, and not when training begins. The trainer will supply the tokenizer.
        read_options({"tokenizer": "the trainer's"} | options)
        self._options = options
        self.report: Report | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        loader = given["train_dataloader"]
        size = getattr(loader.batch_sampler, "batch_size", None) or args.train_batch_size
        loading = Loading(loader.dataset, loader.collate_fn, size, loader.num_workers)
        trainer = _calling_trainer(args)
        # The loader's dataset has lost the columns that show what kind of data the trainer was given.
        dataset = loader.dataset if trainer is None or has_own_loader(trainer) else trainer.train_dataset
        completion_only = getattr(trainer or args, "completion_only_loss", None)
        run = TrainingRun(
            loading, args, given.get("processing_class"), given["model"], completion_only, dataset
        )
        self.report = audit_run(run, self._options)
        if self.report.status == "fail":
            raise AuditFailed(self.report)
        if self.report.status == "review" and state.is_world_process_zero:
            warnings.warn(self.report.summary(), stacklevel=1)


def _calling_trainer(arguments: Any) -> Any:
    """The trainer that is calling the callback, or None. transformers passes only some of its parts."""
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_locals.get("self")
        if isinstance(caller, Trainer) and caller.args is arguments:
            return caller
        frame = frame.f_back
    return None
