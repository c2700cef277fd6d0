"""What the recorder asks of a PyTorch model: its metadata, and which of its modules can be hooked."""

import fnmatch

import torch

from json_regress_checkpoints.digests import digest
from json_regress_checkpoints.torch.values import OUTPUT, arrays


def choose_modules(model: "torch.nn.Module", globs: list[str]) -> "dict[str, torch.nn.Module]":
    """The modules whose names match a glob. Raises ValueError rather than record less than was asked."""
    modules = {name or OUTPUT: module for name, module in model.named_modules()}
    chosen: dict[str, torch.nn.Module] = {}
    for glob in globs:
        matched = {name: module for name, module in modules.items() if fnmatch.fnmatchcase(name, glob)}
        if not matched:
            raise ValueError(f"no module matches {glob!r}; the names begin {', '.join(list(modules)[:6])}")
        chosen |= matched
    compiled = compiled_parts(model)
    if inside := [name for name, module in chosen.items() if module in compiled]:
        raise ValueError(
            f"{inside[0]!r} runs inside compiled code, where a hook is skipped or changes the kernels: "
            f"choose modules around that code, as in layers={OUTPUT!r}"
        )
    return chosen


def compiled_parts(model: "torch.nn.Module") -> "set[torch.nn.Module]":
    """The modules whose hooks would be traced, or skipped by code that was compiled earlier."""
    parts = set()
    for module in model.modules():
        marks = getattr(module.forward, "__dict__", {})
        wraps = "_torchdynamo_orig_callable" in marks and not marks.get("_torchdynamo_disable")
        # `module.compile()` and `torch.jit.script` take in the module's own hooks too.
        if getattr(module, "_compiled_call_impl", None) or isinstance(
            module, torch.jit.RecursiveScriptModule
        ):
            parts.update(module.modules())
        elif wraps or isinstance(module, torch.jit.ScriptModule):
            parts.update(part for part in module.modules() if part is not module)
    return parts


def weights_digest(model: "torch.nn.Module") -> str:
    try:
        return digest(*arrays(model.state_dict()))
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
        "randomness": "training mode" if model.training else "none",
    }


def has_encoder_and_decoder(model: "torch.nn.Module") -> bool:
    """The config alone cannot tell, since each half keeps the config of the whole model."""
    names = {name.rpartition(".")[2] for name, _ in model.named_modules()}
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False)) and "decoder" in names
