"""What the recorder asks of a PyTorch model: its metadata, and which of its modules can be hooked."""

import collections
import fnmatch
import functools

import torch

from json_regress_checkpoints.digests import digest
from json_regress_checkpoints.format.manifest import OUTPUT
from json_regress_checkpoints.torch.values import arrays

_CHANGED_BY_TRAINING = (torch.nn.modules.dropout._DropoutNd, torch.nn.modules.batchnorm._NormBase)
_INSIDE_PEFT = {"PeftMixedModel": "base_model.model", "BaseTuner": "model"}
"""Where the model is, in those of PEFT's wrappers that have no `get_base_model`."""


def choose_modules(model: "torch.nn.Module", globs: list[str]) -> "dict[str, torch.nn.Module]":
    """The modules whose names match a glob. Raises ValueError if a glob matches none."""
    modules = {name or OUTPUT: module for name, module in model.named_modules()}
    chosen: dict[str, torch.nn.Module] = {}
    for glob in globs:
        matched = {name: module for name, module in modules.items() if fnmatch.fnmatchcase(name, glob)}
        if not matched:
            raise ValueError(f"no module matches {glob!r}; the names begin {', '.join(list(modules)[:6])}")
        chosen |= matched
    return chosen


def refuse_compiled(model: "torch.nn.Module", chosen: "dict[str, torch.nn.Module]") -> None:
    """Raise ValueError rather than record less than was asked."""
    compiled = compiled_parts(model)
    inside = [name for name, module in chosen.items() if module in compiled]
    if not inside:
        return
    if model in compiled:
        advice = "record the model before it is scripted, or check this one with compare_models"
    else:
        blocks = [
            name
            for name, module in model.named_modules()
            if name and module not in compiled and not compiled.isdisjoint(module.children())
        ]
        advice = f"choose modules around that code, as in layers={[OUTPUT, *blocks[:3]]!r}"
    raise ValueError(
        f"{inside[0]!r} runs inside compiled code, where a hook is skipped or changes the kernels: {advice}"
    )


def refuse_training(model: "torch.nn.Module", role: str) -> None:
    """Raise ValueError if the model is in training mode, or a dropout or batch norm in it.

    Any other module may be: one that was swapped in, or quantized, starts so and computes the same.
    """
    for name, module in getattr(model, "_orig_mod", model).named_modules():
        if _is_training(module) and (not name or isinstance(module, _CHANGED_BY_TRAINING)):
            part = f"the module {name!r} of the {role}" if name else f"the {role}"
            raise ValueError(
                f"{part} is in training mode, where dropout is random and batch norm changes its "
                "statistics, so no two runs agree: call .eval() on it"
            )


def _is_training(module: "torch.nn.Module") -> bool:
    return bool(getattr(module, "training", False))  # Frozen TorchScript has no such attribute.


def compute_dtype(model: "torch.nn.Module", arguments: object) -> "torch.dtype":
    """The dtype of most of the weights, or else of the arguments."""
    for tensors in (model.parameters(), arrays(arguments)):
        sizes: collections.Counter[torch.dtype] = collections.Counter()
        for tensor in tensors:
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and tensor.itemsize > 1:
                sizes[tensor.dtype] += tensor.numel()
        if sizes:
            return sizes.most_common(1)[0][0]
    return torch.float32


def half_precision_modules(model: "torch.nn.Module") -> dict[str, str]:
    """Each module that has a 16-bit weight or buffer anywhere inside it, and the least precise such dtype."""
    found: dict[str, str] = {}
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    for dtype in ("float16", "bfloat16"):
        for name, tensor in tensors:
            if tensor.dtype == getattr(torch, dtype):
                steps = name.split(".")
                found |= {".".join(steps[:depth]) or OUTPUT: dtype for depth in range(len(steps))}
    return found


def float32_buffers(model: "torch.nn.Module") -> list[str]:
    """Their own names, without their modules', which a wrapper would change."""
    if compute_dtype(model, ()).itemsize > 2:
        return []
    names = [name for name, buffer in model.named_buffers() if buffer.dtype == torch.float32]
    return sorted({name.rpartition(".")[2] for name in names})


def epsilon_of(module: "torch.nn.Module") -> float | None:
    """What a norm adds to its variance, under any of the usual names."""
    stated = (vars(module).get(name) for name in ("eps", "epsilon", "variance_epsilon"))
    return next((float(value) for value in stated if isinstance(value, float | int)), None)


def identities(model: "torch.nn.Module") -> list[str]:
    return [name for name, module in model.named_modules() if type(module) is torch.nn.Identity]


def compiled_parts(model: "torch.nn.Module") -> "set[torch.nn.Module]":
    """The modules that run inside compiled code, which would trace their hooks or skip them."""
    parts = set()
    for module in model.modules():
        in_place = is_compiled_in_place(module)
        # `module.compile()` and `torch.jit.script` take in the module's own hooks too. The recorder gets
        # around that for the model itself, unless it is scripted.
        if (in_place and module is not model) or isinstance(module, torch.jit.RecursiveScriptModule):
            parts.update(module.modules())
        elif in_place or is_compiled(module.forward) or isinstance(module, torch.jit.ScriptModule):
            parts.update(part for part in module.modules() if part is not module)
    return parts


def is_compiled(function: object) -> bool:
    """Whether `torch.compile` made it. A decorator around that copies the marks, and a partial holds them."""
    marks = getattr(function, "__dict__", {})
    if "_torchdynamo_orig_callable" in marks:
        return not marks.get("_torchdynamo_disable")
    return isinstance(function, functools.partial) and is_compiled(function.func)


def is_compiled_in_place(module: "torch.nn.Module") -> bool:
    return vars(module).get("_compiled_call_impl") is not None


def wrapped_models(model: "torch.nn.Module") -> "list[torch.nn.Module]":
    """The models inside the wrappers of `torch.compile` and PEFT, whose methods call them directly."""
    inner = dict(model.named_children()).get("_orig_mod")
    if inner is None and hasattr(type(model), "get_base_model"):
        inner = model.get_base_model()
    for kind in type(model).__mro__:
        if kind.__module__.startswith("peft.") and kind.__name__ in _INSIDE_PEFT:
            inner = model.get_submodule(_INSIDE_PEFT[kind.__name__])
    if not isinstance(inner, torch.nn.Module) or inner is model:
        return []
    return [inner, *wrapped_models(inner)]


def names_around(model: "torch.nn.Module", inner: "torch.nn.Module") -> list[str]:
    """The names of the modules that hold `inner`, from its parent out to the model, which is always last."""
    path = next((name for name, module in model.named_modules() if module is inner), "").split(".")
    return [*(".".join(path[:end]) for end in range(len(path) - 1, 0, -1)), OUTPUT]


def weights_digest(model: "torch.nn.Module") -> str:
    try:
        return digest(*arrays(model.state_dict(keep_vars=True)))
    except ValueError as error:  # Offloaded, sharded or not yet made.
        raise ValueError(f"a weight cannot be hashed, so pass weights_sha256 yourself: {error}") from None


def describe(model: "torch.nn.Module") -> dict[str, object]:
    """The metadata of a run, but for its digests."""
    config = getattr(model, "config", None)
    weights = list(model.parameters())
    devices = "+".join(sorted({weight.device.type for weight in weights}))
    attention = getattr(config, "_attn_implementation", None)
    return {
        "model_id": getattr(config, "model_type", None) or type(getattr(model, "_orig_mod", model)).__name__,
        "backend": "-".join(filter(None, ("torch", torch.__version__, devices, attention))),
        "dtype": "+".join(sorted({str(weight.dtype).removeprefix("torch.") for weight in weights})) or "none",
        "randomness": "training mode" if _is_training(model) else "none",
    }


def has_encoder_and_decoder(model: "torch.nn.Module") -> bool:
    """The config alone cannot tell, since each half keeps the config of the whole model."""
    names = {name.rpartition(".")[2] for name, _ in model.named_modules()}
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False)) and "decoder" in names
