"""A transformers callback that audits the data before the first step."""

import warnings
from typing import Any

from transformers import TrainerCallback

from json_regress.plugin import Report
from json_regress_sft.api import read_options
from json_regress_sft.trainers.collating import Loading
from json_regress_sft.trainers.trainer import AuditFailed, Run, audit_run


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
        completion_only = getattr(args, "completion_only_loss", None)
        run = Run(
            loading, args, given.get("processing_class"), given["model"], completion_only, loader.dataset
        )
        # A stream keeps its columns, since they are taken out of each batch instead.
        lost_columns = args.remove_unused_columns and hasattr(loader.dataset, "__len__")
        self.report = audit_run(run._replace(lost_columns=lost_columns), self._options)
        if self.report.status == "fail":
            raise AuditFailed(self.report)
        if self.report.status == "review" and state.is_world_process_zero:
            warnings.warn(self.report.summary(), stacklevel=1)
