"""Running a model again, or in another dtype, and leaving it as it was."""

import collections
import contextlib
import random
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from json_regress_checkpoints.torch.values import deep_copy

_CONTAINERS = (list, dict, set, collections.OrderedDict)
_IN_PLACE = re.compile(r"[^_]_$|^__(i|set)")
"""As in `add_`, `__iadd__` and `__setitem__`."""


class State:
    """What a call may change beside the parameters: buffers, attributes, hooks and the random generators."""

    def __init__(self, model: "torch.nn.Module") -> None:
        attributes = [vars(module) for module in model.modules()]
        values = [value for members in attributes for value in members.values()]
        # Torch's own tables count too: transformers adds hooks during a call, and notes that in an attribute.
        containers = [*attributes, *(value for value in values if type(value) in _CONTAINERS)]
        # Each module has a dozen empty tables, and copies of them all would set off the garbage collector.
        self._empty = [container for container in containers if not container]
        self._containers = [(container, container.copy()) for container in containers if container]
        tensors = [*model.buffers(), *(value for value in values if issubclass(type(value), torch.Tensor))]
        self._tensors = [(tensor, tensor.detach().clone()) for tensor in tensors]
        self._random = _RandomState(model)

    def restore(self) -> None:
        for container in self._empty:
            container.clear()
        for container, members in self._containers:
            if isinstance(container, list):
                container[:] = members
            else:
                container.clear()
                container.update(members)
        for tensor, values in self._tensors:
            if tensor.shape != values.shape or tensor.is_meta or tensor.layout != torch.strided:
                tensor.data = values
            elif not torch.equal(tensor, values):
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    tensor.copy_(values)
        self._random.restore()


class _RandomState:
    def __init__(self, model: "torch.nn.Module") -> None:
        self._python, self._numpy, self._cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
        devices = {
            weight.device for weight in model.parameters() if weight.device.type not in ("cpu", "meta")
        }
        self._devices = {device: torch.get_device_module(device).get_rng_state(device) for device in devices}

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        for device, state in self._devices.items():
            torch.get_device_module(device).set_rng_state(state, device)


@contextlib.contextmanager
def undisturbed(model: "torch.nn.Module") -> Iterator[None]:
    """Keep no gradients, and put the model's state and every global random generator back afterwards."""
    state = State(model)
    try:
        with torch.no_grad():
            yield
    finally:
        state.restore()


def eager() -> contextlib.AbstractContextManager[Any]:
    """A block in which compiled code runs as it was written."""
    if "torch._dynamo" in sys.modules:  # Without it nothing is compiled, and importing it is slow.
        return torch.compiler.set_stance("force_eager")  # type: ignore[no-any-return]
    return contextlib.nullcontext()


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, which runs as it was written even if compiled code calls it."""
    return torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function


@contextlib.contextmanager
def cast(model: "torch.nn.Module", dtype: "torch.dtype", kept: frozenset[str]) -> Iterator[None]:
    """The model in another dtype for the length of the block, but for the buffers named in `kept`.

    Each tensor gets other data, and its own back afterwards. A copy of the model would lose what leads
    back into the original, such as a `forward` that was patched with a closure.
    """
    tensors = [*model.parameters(), *(buffer for name, buffer in model.named_buffers() if name not in kept)]
    tensors += [v for module in model.modules() for v in vars(module).values() if isinstance(v, torch.Tensor)]
    originals = {tensor: tensor.data for tensor in tensors if tensor.is_floating_point()}
    try:
        for tensor, data in originals.items():
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = data.to(dtype)
        with _InFloat64() if dtype == torch.float64 else contextlib.nullcontext():
            yield
    finally:
        for tensor, data in originals.items():
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = data


@contextlib.contextmanager
def unfused_attention() -> Iterator[None]:
    """A block in which `scaled_dot_product_attention` rounds its scores and weights to the inputs' dtype."""
    was_allowed = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()  # It holds for every device.
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(was_allowed)


@contextlib.contextmanager
def without_nested_tensors() -> Iterator[None]:
    """A block in which `nn.TransformerEncoder` keeps its padding, so that its values can be followed."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def copied(
    value: Any,
    dtypes: "dict[torch.dtype, torch.dtype] | None" = None,
    device: "torch.device | None" = None,
) -> Any:
    """A deep copy of arguments, caches too. Its tensors go to `device`, and are cast as `dtypes` says."""
    with _Copying(dtypes or {}, device):
        return deep_copy(value, {})


class _Copying(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, dtypes: "dict[torch.dtype, torch.dtype]", device: "torch.device | None") -> None:
        super().__init__()
        self._dtypes, self._device = dtypes, device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.Tensor.__deepcopy__:
            return func(*args, **(kwargs or {}))
        tensor = args[0].detach()
        dtype = self._dtypes.get(tensor.dtype, tensor.dtype)
        new = tensor.to(self._device or tensor.device, dtype, copy=True)
        if dtype != tensor.dtype:
            # An additive mask holds the lowest number of its dtype, which must not become minus infinity.
            new.masked_fill_((tensor == torch.finfo(tensor.dtype).min).to(new.device), torch.finfo(dtype).min)
        return new


class _InFloat64(TorchFunctionMode):  # type: ignore[misc]
    """Models ask for float32 in norms and softmax to gain precision. In float64 that would lose it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.float:
            func = torch.Tensor.double
        if func is not torch.Tensor.view:  # That would read the same bits as another type.
            args = [torch.float64 if value is torch.float32 else value for value in args]
            if kwargs and kwargs.get("dtype") is torch.float32:
                kwargs = kwargs | {"dtype": torch.float64}
        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError:
            if _IN_PLACE.search(getattr(func, "__name__", "")) or "out" in (kwargs or {}):
                raise  # A second try would change a copy.
            # The operation has no float64 kernel, or the model made a float32 tensor of its own. In float32
            # it shows no error of its own, which can only make a limit tighter.
            args, kwargs = _converted((args, kwargs or {}), torch.float64, torch.float32)
            return _converted(func(*args, **kwargs), torch.float32, torch.float64)


def _converted(value: Any, old: "torch.dtype", new: "torch.dtype") -> Any:
    return tree_map_only(
        torch.Tensor, lambda tensor: tensor.to(new) if tensor.dtype == old else tensor, value
    )
