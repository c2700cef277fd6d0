"""Records the outputs of a PyTorch model's modules."""

import contextlib
import fnmatch
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from json_regress.outputs import check_new
from json_regress_checkpoints.digests import digest
from json_regress_checkpoints.recorder import Recorder
from json_regress_checkpoints.torch.capture import Capture, Masks
from json_regress_checkpoints.torch.models import choose_modules, describe, weights_digest
from json_regress_checkpoints.torch.values import OUTPUT

__all__ = ["record"]


@contextlib.contextmanager
def record(
    model: "torch.nn.Module",
    path: str | Path,
    *,
    layers: str | Iterable[str] = "*",
    skip: str | Iterable[str] = (),
    attention_mask: "torch.Tensor | str | None" = None,
    **metadata: object,
) -> Iterator[Recorder]:
    """Record what `model` computes inside the block. Each call of the model is a step.

    A module's tuple or dict is recorded as `name:0` or `name:key`, and its second call in a step
    as `name#2`.

    Args:
        model: It is left as it was when the block ends.
        path: The new `.safetensors` file, which appears when the block ends well.
        layers: Globs of the modules to hook, where `(output)` is the model itself.
        skip: Globs of recorded names to leave out.
        attention_mask: A mask, or the name of the model's argument that holds one. A comparison then
            lets finite values differ at padding. To find each output's token axis, a call that has
            padding is first tried at another length, on a copy of the model.
        **metadata: Fields to add to those that are worked out here, or to replace them.

    Yields:
        The recorder, to start an episode or to add values of your own.

    Example:
        with torch.no_grad(), record(model, "run.safetensors", attention_mask="attention_mask"):
            model(**tokenizer(prompts, padding=True, return_tensors="pt"))
    """
    check_new(path)  # Before the weights are hashed, which takes a while.
    globs = _globs(layers)
    modules = choose_modules(model, globs)
    masks = None if attention_mask is None else Masks(model, attention_mask)
    hashes_inputs = "input_sha256" not in metadata
    if "weights_sha256" not in metadata:
        metadata["weights_sha256"] = weights_digest(model)
    with Recorder(path, **{"input_sha256": digest(), **describe(model), **metadata}) as recorder:
        capture = Capture(model, modules, recorder, _globs(skip), masks)
        with capture.attached(hashes_inputs):
            yield recorder
        if capture.unfinished_calls:
            raise RuntimeError(f"a call of the model did not finish, so {path} is not written")
        for glob in globs:
            if not any(fnmatch.fnmatchcase(name, glob) for name in capture.heard):
                warnings.warn(f"no module that matches {glob!r} ran and returned a tensor", stacklevel=3)
        if OUTPUT in modules and OUTPUT not in capture.heard and OUTPUT not in globs:
            warnings.warn("the model itself returned nothing, so only its modules are recorded", stacklevel=3)
        if hashes_inputs:
            recorder.metadata["input_sha256"] = capture.input_digest()


def _globs(globs: str | Iterable[str]) -> list[str]:
    return [globs] if isinstance(globs, str) else list(globs)
