"""Records a run of transformers' `Trainer`, or of one of its subclasses."""

import contextlib
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from json_regress.outputs import check_new
from json_regress_checkpoints.torch import record_training

__all__ = ["RecordTraining"]


class RecordTraining(TrainerCallback):  # type: ignore[misc]
    """Does what `record_training` does, for one call of `train()`. Of several processes, the first writes.

    Args:
        path: The new `.safetensors` file, which appears when training ends well.
        **options: `parameters` and metadata, as for `record_training`.

    Example:
        Trainer(model, arguments, train_dataset=rows, callbacks=[RecordTraining("run.safetensors")]).train()
    """

    def __init__(self, path: str | Path, **options: Any) -> None:
        check_new(path)
        self._path = path
        self._options = options
        self._recording = contextlib.ExitStack()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # No callback hears that training failed, so an earlier attempt may be open. It must not be written.
        with contextlib.suppress(_Restarted), self._recording:
            raise _Restarted
        if state.is_world_process_zero:
            recording = record_training(kwargs["model"], kwargs["optimizer"], self._path, **self._options)
            self._recording.enter_context(recording).step = state.global_step

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._recording.close()


class _Restarted(Exception):
    pass
