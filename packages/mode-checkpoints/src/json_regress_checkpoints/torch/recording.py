"""Records the outputs of a PyTorch model's modules."""

import contextlib
import fnmatch
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from json_regress.api import GivenRules
from json_regress.outputs import check_new
from json_regress_checkpoints.digests import digest
from json_regress_checkpoints.following.follower import Follower
from json_regress_checkpoints.format.manifest import FLOAT32_BUFFERS, IDENTITIES, OUTPUT
from json_regress_checkpoints.recorder import Recorder
from json_regress_checkpoints.torch.capture import Capture, InputDigests, Options
from json_regress_checkpoints.torch.following import FollowingCapture
from json_regress_checkpoints.torch.masks import Masks
from json_regress_checkpoints.torch.models import (
    choose_modules,
    describe,
    float32_buffers,
    half_precision_modules,
    identities,
    refuse_compiled,
    refuse_training,
    weights_digest,
)
from json_regress_checkpoints.torch.state import without_nested_tensors


@contextlib.contextmanager
def record(
    model: "torch.nn.Module",
    path: str | Path,
    *,
    layers: str | Iterable[str] = "*",
    skip: str | Iterable[str] = (),
    attention_mask: "torch.Tensor | str | None" = None,
    module_inputs: bool = False,
    follow: str | Path | None = None,
    rules: GivenRules = None,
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
        module_inputs: Also record what goes into each module, as `name:(input)`. Use it for a port that
            will be followed, so that a fault between two modules is put down to their caller.
        follow: The recording of a port. After each module the model goes on with the port's output, and
            the new recording carries the limits to compare the two by. Each call then runs four times.
        rules: With `follow`, the rules that pair the layers, such as `rename`.
        **metadata: Fields to add to those that are worked out here, or to replace them.

    Yields:
        The recorder, to start an episode or to add values of your own.

    Example:
        with torch.no_grad(), record(model, "run.safetensors", attention_mask="attention_mask"):
            model(**tokenizer(prompts, padding=True, return_tensors="pt"))
    """
    check_new(path)  # Before the weights are hashed, which takes a while.
    globs = as_globs(layers)
    modules = choose_modules(model, globs)
    refuse_compiled(model, modules)
    follower = None
    if follow is not None:
        refuse_training(model, "reference")
        follower = Follower.open(follow, rules)
    masks = None if attention_mask is None else Masks(model, attention_mask)
    options = Options(modules, as_globs(skip), masks, module_inputs, follower)
    with recording(model, path, options, metadata) as (recorder, capture):
        yield recorder
        if capture.unfinished_calls:
            return  # That is an error, which says more than a warning.
        for glob in globs:
            if not any(fnmatch.fnmatchcase(name, glob) for name in capture.recorded_modules):
                warnings.warn(f"no module that matches {glob!r} ran and returned a tensor", stacklevel=3)
        if OUTPUT in modules and OUTPUT not in capture.recorded_modules and OUTPUT not in globs:
            warnings.warn("the model itself returned nothing, so only its modules are recorded", stacklevel=3)


@contextlib.contextmanager
def recording(
    model: "torch.nn.Module", path: str | Path, options: Options, metadata: dict[str, Any]
) -> Iterator[tuple[Recorder, Capture]]:
    """The work of `record`, once its arguments are checked."""
    follower = options.follower
    if options.is_temporary:  # Hashing the weights is slow, and nobody would read the digest.
        metadata = {"weights_sha256": digest(), "input_sha256": digest()} | metadata
    inputs = None if "input_sha256" in metadata else InputDigests(options.masks)
    worked_out: dict[str, Any] = {"input_sha256": digest(), **describe(model)}
    if "weights_sha256" not in metadata:
        worked_out["weights_sha256"] = weights_digest(model)
    if options.module_inputs and follower is None and (buffers := float32_buffers(model)):
        worked_out[FLOAT32_BUFFERS] = buffers
    if options.module_inputs and follower is None and (emptied := identities(model)):
        worked_out[IDENTITIES] = emptied
    with Recorder(path, follow=follower, **worked_out | metadata) as recorder:
        if options.is_temporary:
            recorder.make_temporary()
        if follower is None:
            capture = Capture(model, recorder, options)
        else:
            follower.half_precision_modules = half_precision_modules(model)
            capture = FollowingCapture(model, recorder, options, follower)
        is_for_following = options.module_inputs or follower is not None
        with (
            capture.attached(inputs),
            without_nested_tensors() if is_for_following else contextlib.nullcontext(),
        ):
            yield recorder, capture
            if capture.unfinished_calls:
                raise RuntimeError(f"a call of the model did not finish, so {path} is not written")
        if inputs is not None:
            recorder.metadata |= inputs.metadata()


def as_globs(globs: str | Iterable[str]) -> list[str]:
    return [globs] if isinstance(globs, str) else list(globs)
