"""Records the outputs of a PyTorch model's modules."""

import collections
import contextlib
import fnmatch
import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch

from json_regress.outputs import check_new
from json_regress_checkpoints.digests import digest
from json_regress_checkpoints.padding import blanked, padding_of
from json_regress_checkpoints.recorder import Recorder
from json_regress_checkpoints.torch.models import (
    compiled_parts,
    describe,
    has_encoder_and_decoder,
    weights_digest,
)
from json_regress_checkpoints.torch.values import arrays, as_result, leaves
from json_regress_tensor.api import as_array, is_array

__all__ = ["record"]

OUTPUT = "(output)"
"""The layer name of the model itself, which no module of its own is likely to have."""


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
    """Record what `model` computes inside the block in the new `.safetensors` file `path`.

    Each call of the model is a step. `layers` holds globs of the modules to hook, where `(output)`
    is the model itself, and `skip` globs of recorded names to leave out. A module's tuple or dict
    gives `name:0` or `name:key`, and its second call in a step `name#2`.

    `attention_mask` is a mask, or the name of the model's argument that holds one: its padding
    positions are recorded as zeros. `metadata` adds to, or replaces, what is worked out here.
    """
    check_new(path)  # Before the weights are hashed, which takes a while.
    compiled = compiled_parts(model)
    globs = _globs(layers)
    modules = _choose(model, globs)
    if inside := [name for name, module in modules.items() if module in compiled]:
        raise ValueError(
            f"{inside[0]!r} runs inside compiled code, where a hook is skipped or changes the kernels: "
            f"choose modules around that code, as in layers={OUTPUT!r}"
        )
    hashes_inputs = "input_sha256" not in metadata
    if "weights_sha256" not in metadata:
        metadata["weights_sha256"] = weights_digest(model)
    metadata = {"input_sha256": digest(), **describe(model), **metadata}
    with Recorder(path, **metadata) as recorder, contextlib.ExitStack() as hooks:
        capture = _Capture(model, recorder, _globs(skip), attention_mask)
        for module in set(model.modules()) - compiled if hashes_inputs else ():
            # On every module, since `generate` and `encode` may start with any of them.
            hooks.enter_context(module.register_forward_pre_hook(capture.note_inputs, with_kwargs=True))
        hooks.enter_context(model.register_forward_pre_hook(capture.begin_step, with_kwargs=True))
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(functools.partial(capture.add, name)))
        hooks.enter_context(model.register_forward_hook(capture.end_step))
        before = [*[capture.note_inputs] * hashes_inputs, capture.begin_step]
        after = [functools.partial(capture.add, OUTPUT)] * (OUTPUT in modules)
        hooks.enter_context(_hooked_forward(model, capture, before, [*after, capture.end_step]))
        yield recorder
        if capture.unfinished:
            raise RuntimeError(f"a call of the model did not finish, so {path} is not written")
        for glob in globs:
            if not any(fnmatch.fnmatchcase(name, glob) for name in capture.heard):
                warnings.warn(f"no module that matches {glob!r} ran and returned a tensor", stacklevel=3)
        if OUTPUT in modules and OUTPUT not in capture.heard and OUTPUT not in globs:
            warnings.warn("the model itself returned nothing, so only its modules are recorded", stacklevel=3)
        if hashes_inputs:
            recorder.metadata["input_sha256"] = capture.input_digest()


class _Capture:
    """The hooks. Each returns None, which leaves the model's own values alone."""

    def __init__(
        self,
        model: "torch.nn.Module",
        recorder: Recorder,
        skip: list[str],
        attention_mask: "torch.Tensor | str | None",
    ) -> None:
        if attention_mask is not None and has_encoder_and_decoder(model):
            raise ValueError(
                "one attention mask cannot blank both an encoder and a decoder: record each alone"
            )
        self.unfinished = 0
        self.heard: set[str] = set()
        self._recorder = recorder
        self._skip = skip
        self._mask_name = attention_mask if isinstance(attention_mask, str) else ""
        if self._mask_name.endswith("padding_mask"):
            raise ValueError(f"{self._mask_name!r} is true at padding: give its inverse, as a tensor")
        self._given_mask = None if self._mask_name else attention_mask
        self._padding = None if self._given_mask is None else padding_of(self._given_mask)
        parameters = inspect.signature(model.forward).parameters if self._mask_name else {}
        self._parameters = list(parameters)
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        if self._mask_name and self._mask_name not in parameters and not takes_any:
            raise ValueError(f"the model has no argument {self._mask_name!r}")
        self._inputs: dict[str, str] = {}
        self._step = (recorder.episode_id, recorder.step)
        self._calls: collections.Counter[str] = collections.Counter()

    def __deepcopy__(self, _memo: object) -> NoReturn:
        raise TypeError(
            "a model cannot be copied while it is recorded, since its hooks would be: copy it first"
        )

    def note_inputs(self, _module: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Digest an episode's first call. Later ones may be fed the very outputs under comparison."""
        if self._recorder.episode_id not in self._inputs:
            if self._given_mask is not None and "attention_mask" in kwargs:
                # With a static cache the call has another form of it, which depends on the kernel.
                kwargs = kwargs | {"attention_mask": self._given_mask}
            self._inputs[self._recorder.episode_id] = digest(*arrays((args, kwargs)))

    def input_digest(self) -> str:
        digests = list(self._inputs.values())
        return digests[0] if len(digests) == 1 else digest(list("".join(digests).encode()))

    def begin_step(self, _model: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.unfinished += 1
        if self._mask_name:
            self._take_mask(dict(zip(self._parameters, args, strict=False)) | kwargs)

    def end_step(self, *_: object) -> None:
        self.unfinished -= 1
        self._recorder.next_step()

    def _take_mask(self, given: dict[str, Any]) -> None:
        mask = given.pop(self._mask_name, None)
        self._padding = None if mask is None else padding_of(mask)
        # With a cache, the mask also covers the earlier tokens, which this call does not compute.
        fed = given.get("input_ids") if given.get("inputs_embeds") is None else given["inputs_embeds"]
        if self._padding is not None and fed is not None:
            self._padding = self._padding[:, -fed.shape[1] :]

    def add(self, name: str, _module: object, _args: object, output: object) -> None:
        """Write the values now, before an in-place operation can change them."""
        if self._step != (step := (self._recorder.episode_id, self._recorder.step)):
            self._step = step
            self._calls.clear()
        self._calls[name] += 1
        for layer, leaf in leaves(output, name if self._calls[name] == 1 else f"{name}#{self._calls[name]}"):
            if name != OUTPUT and not is_array(leaf):
                continue
            self.heard.add(name)
            skipped = any(fnmatch.fnmatchcase(layer, glob) for glob in self._skip)
            if not skipped and (values := as_result(layer, leaf)) is not None:
                self._recorder.add(layer, self._without_padding(values))

    def _without_padding(self, values: object) -> object:
        # A step with no token at all is kept as it is.
        if self._padding is None or self._padding.all():
            return values
        return blanked(as_array(values), self._padding)


@contextlib.contextmanager
def _hooked_forward(
    model: "torch.nn.Module",
    capture: _Capture,
    before: Iterable[Callable[..., None]],
    after: Iterable[Callable[..., None]],
) -> Iterator[None]:
    """`model.forward(x)` skips hooks, so that the model's own output would go unrecorded. This runs ours."""
    forward, own = model.forward, vars(model).get("forward")

    @functools.wraps(forward)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        if capture.unfinished:
            return forward(*args, **kwargs)
        for hook in before:
            hook(model, args, kwargs)
        output = forward(*args, **kwargs)
        for hook in after:
            hook(model, args, output)
        return output

    vars(model)["forward"] = hooked
    try:
        yield
    finally:
        del vars(model)["forward"]
        if own is not None:
            vars(model)["forward"] = own


def _globs(globs: str | Iterable[str]) -> list[str]:
    return [globs] if isinstance(globs, str) else list(globs)


def _choose(model: "torch.nn.Module", globs: list[str]) -> "dict[str, torch.nn.Module]":
    modules = {name or OUTPUT: module for name, module in model.named_modules()}
    chosen: dict[str, torch.nn.Module] = {}
    for glob in globs:
        matched = {name: module for name, module in modules.items() if fnmatch.fnmatchcase(name, glob)}
        if not matched:
            raise ValueError(f"no module matches {glob!r}; the names begin {', '.join(list(modules)[:6])}")
        chosen |= matched
    return chosen
