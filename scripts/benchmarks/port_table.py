"""Prints the table of `docs/ports.md`: what `compare_models` finds in correct and in faulty ports.

    python scripts/check.py benchmark --table port [--models minilm t5] [--ports bfloat16]

Each correct port is checked on every input, and each bug on one, in turn. A bug counts as named only if
`faulty_layers` is exactly the modules that it was planted in. Every case that goes wrong is listed.
"""

import argparse
import collections
import copy
import functools
import os
import re
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.port_models import MODELS, TEXTS, Bug, Model, bugs
from json_regress import Report
from json_regress_checkpoints.torch import compare_models

PORTS = {
    "bfloat16": list(MODELS),
    "float16": ["minilm", "t5"],
    "eager bfloat16": ["minilm", "dinov2"],
    "sdpa": [key for key, model in MODELS.items() if model.attention],
    "compiled": ["distilgpt2", "minilm"],
    "lora": ["distilgpt2", "minilm", "t5"],
    "torchscript": ["minilm"],
    "fused bfloat16": ["resnet"],
    "jax": ["minilm"],
    "onnx": ["minilm", "resnet"],
    "onnx folded": ["resnet"],
}
"""The models of each kind of port. Float16 on a CPU, compiling and exporting are slow, so they get few."""

Inputs = dict[str, Any]


@dataclass
class Case:
    """One port on one input. `modules` is what must be named, which for a correct port is nothing."""

    title: str
    modules: tuple[str, ...]
    report: Report
    expected: Any
    actual: Any
    """The first output of each side, running freely, for `assert_close`."""


@dataclass
class Tally:
    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    closest: float = 0.0
    """The largest share of its limit that a layer of a correct port used."""

    def cells(self) -> list[str]:
        def share(part: str, whole: str) -> str:
            return f"{self.counts[part]} of {self.counts[whole]}"

        ours = [
            share("flagged", "correct"),
            f"{self.closest:.0%}",
            share("noticed", "bugs"),
            share("named", "bugs"),
        ]
        return [*ours, share("peer flagged", "correct"), share("peer noticed", "bugs")]


def torch_cases(model: Model, kind: str, batches: list[Inputs], folder: Path) -> Iterator[Case]:
    reference = model.load("sdpa" if kind == "eager bfloat16" else "eager")
    base = model.load("eager" if kind in ("eager bfloat16", "lora", "onnx", "onnx folded") else "sdpa")
    if kind == "lora":
        reference = _with_lora(reference, model)
        base = copy.deepcopy(reference).merge_and_unload()
    outputs = [_first_output(reference, inputs) for inputs in batches]

    @functools.lru_cache(maxsize=1)
    def port_with(bug: Bug | None, index: int) -> Any:
        port = _sharing_weights(base)
        if bug:
            bug.plant(port)
        return _convert(port, model, kind, batches[index], folder)

    def case(bug: Bug | None, index: int) -> Case:
        inputs = batches[index]
        # An export or a trace is bound to the shape of its inputs. Any other correct port is made once.
        is_bound = kind.startswith(("onnx", "torchscript")) and not model.image_size
        port = port_with(bug, index if is_bound else 0)
        modules = tuple(_as_reported(name, model, kind) for name in bug.modules) if bug else ()
        title = f"{bug.kind} {bug.size}" if bug else f"correct, input {index}"
        report = _compare(reference, port, inputs, is_correct=bug is None)
        return Case(title, modules, report, outputs[index], _first_output(port, inputs))

    for index in range(len(batches)):
        yield case(None, index)
    for index, bug in enumerate(bugs(model, is_16_bit=kind.endswith("16"))):
        yield case(bug, index % len(batches))
    torch.compiler.reset()


def jax_cases(model: Model, batches: list[Inputs], folder: Path) -> Iterator[Case]:
    from safetensors.torch import load_file

    from benchmarks import jax_port

    reference = model.load("eager")
    for index, bug in enumerate([*(None for _ in batches), *jax_port.BUGS]):
        inputs = batches[index % len(batches)]
        path = jax_port.record_jax_bert(reference, inputs, folder / f"{index}.safetensors", bug, block=3)
        report = _compare(reference, path, inputs, is_correct=bug is None, pairing="values")
        output = load_file(path)["main/0/(output):states"].transpose(0, 1)
        modules = (jax_port.faulty_module(bug, block=3),) if bug else ()
        yield Case(
            bug or f"correct, input {index}", modules, report, _first_output(reference, inputs), output
        )


def _compare(reference: Any, port: Any, inputs: Inputs, is_correct: bool, **rules: Any) -> Report:
    """A run that is saved measures every limit, which shows how much of them a correct port uses."""
    with tempfile.TemporaryDirectory() as folder:
        return compare_models(reference, port, inputs, save=folder if is_correct else None, **rules)


def _sharing_weights(model: Any) -> Any:
    """A copy with parameters of its own over the same memory. Bugs and casts never write to it."""
    own = {id(weight): torch.nn.Parameter(weight.data, requires_grad=False) for weight in model.parameters()}
    return copy.deepcopy(model, own)


def _with_lora(reference: Any, model: Model) -> Any:
    import peft  # type: ignore[import-not-found, unused-ignore]

    torch.manual_seed(0)
    targets = [name.rpartition(".")[2] for name in (model.linear, model.square)]
    reference = peft.get_peft_model(reference, peft.LoraConfig(r=8, target_modules=targets))
    for name, weight in reference.named_parameters():
        if "lora_B" in name:  # It starts at zero, which would make merging a copy.
            torch.nn.init.normal_(weight, std=0.01)
    return reference.eval()


def _convert(port: Any, model: Model, kind: str, inputs: Inputs, folder: Path) -> Any:
    if kind.startswith("fused"):
        port = _fused(port)
    if kind == "torchscript":
        return torch.jit.trace(port, example_kwarg_inputs=inputs, strict=False, check_trace=False)
    if kind.endswith("16"):
        return port.to(getattr(torch, kind.split()[-1]))
    if kind == "compiled":
        for name, block in list(port.named_modules()):
            if re.fullmatch(model.blocks, name):
                port.set_submodule(name, torch.compile(block))
    if kind.startswith("onnx"):
        path = folder / "port.onnx"
        options = {"dynamo": True, "verbose": False, "external_data": False}
        if model.image_size:  # The older exporter, which by default folds each batch norm into a convolution.
            options = {"dynamo": False, "do_constant_folding": kind == "onnx folded"}
        torch.onnx.export(port, (), path, kwargs=inputs, input_names=list(inputs), **options)
        return path
    return port


def _fused(port: Any) -> Any:
    """Each convolution of a ResNet with its norm, and with its ReLU unless a bug has replaced that."""
    groups = []
    for name, module in port.named_modules():
        if hasattr(module, "convolution"):
            activation = getattr(module, "activation", None)
            has_relu = isinstance(activation, torch.nn.ReLU) and "forward" not in vars(activation)
            parts = ["convolution", "normalization", *(["activation"] if has_relu else [])]
            groups.append([f"{name}.{part}" for part in parts])
    return torch.ao.quantization.fuse_modules(port, groups, inplace=True).eval()


def _as_reported(name: str, model: Model, kind: str) -> str:
    """A compiled block is judged whole, and fused modules as the last of them. PEFT's names are longer."""
    if kind == "onnx folded":
        return name.replace(".convolution", ".normalization")
    if kind.startswith("fused"):
        return re.sub(r"\.(convolution|normalization)$", ".activation", name)
    if kind == "compiled" and (block := re.match(model.blocks, name)):
        return block[0]
    return f"base_model.model.{name}" if kind == "lora" else name


def _first_output(model: Any, inputs: Inputs) -> Any:
    if isinstance(model, Path):
        import onnxruntime

        feed = {name: tensor.numpy() for name, tensor in inputs.items()}
        return torch.from_numpy(onnxruntime.InferenceSession(model).run(None, feed)[0])
    if isinstance(model, torch.jit.ScriptModule):
        return next(iter(model(**inputs).values()))
    cast = {name: x.to(model.dtype) if x.is_floating_point() else x for name, x in inputs.items()}
    return model(**cast)[0]


def count(cases: Iterator[Case], title: str, tallies: list[Tally]) -> None:
    """The correct cases come first, so that `assert_close` can be given a tolerance that passes them all."""
    tolerance = 0.0
    for case in cases:
        faulty = tuple(case.report.to_dict().get("statistics", {}).get("faulty_layers", ()))
        matches = bool(case.report)
        is_right = sorted(faulty) == sorted(case.modules) and matches == (not case.modules)
        if not is_right:
            print(
                f"{title}, {case.title}: {case.report.status}, {list(faulty)[:6]} for {list(case.modules)}",
                flush=True,
            )
        closest = 0.0
        if case.modules:
            is_close = _is_close(case.actual.float(), case.expected, atol=tolerance, rtol=0)
            seen = {"bugs": True, "noticed": not matches, "named": is_right, "peer noticed": not is_close}
        else:
            tolerance = max(tolerance, 2 * float((case.actual - case.expected).abs().max()))
            is_close = _is_close(case.actual, case.expected.to(case.actual.dtype))
            seen = {"correct": True, "flagged": not is_right, "peer flagged": not is_close}
            closest = case.report.to_dict()["statistics"]["largest_passing_multiple"]
        for tally in tallies:
            tally.counts.update(key for key, holds in seen.items() if holds)
            tally.closest = max(tally.closest, closest)


def _is_close(actual: Any, expected: Any, **tolerances: float) -> bool:
    try:
        torch.testing.assert_close(actual, expected, **tolerances)
    except AssertionError:
        return False
    return True


def _cpu_seconds() -> float:
    """With those of the compiler that `torch.compile` starts."""
    return sum(os.times()[:4])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--ports", nargs="+", choices=PORTS, default=list(PORTS))
    parser.add_argument("--inputs", choices=TEXTS, default="held-out")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    # Past this many variants of a block, torch would silently stop compiling it.
    torch._dynamo.config.recompile_limit = 64

    rows: dict[str, Tally] = {}
    total = Tally()
    for kind in arguments.ports:
        for key in (key for key in PORTS[kind] if key in arguments.models):
            model, start = MODELS[key], _cpu_seconds()
            batches = model.inputs(arguments.inputs)
            with tempfile.TemporaryDirectory() as folder:
                if kind == "jax":
                    cases = jax_cases(model, batches, Path(folder))
                else:
                    cases = torch_cases(model, kind, batches, Path(folder))
                own = Tally()
                count(cases, f"{model.title} {kind}", [own, rows.setdefault(kind, Tally()), total])
            print(
                f"  {model.title} {kind}: {', '.join(own.cells())}, {_cpu_seconds() - start:.0f} s",
                flush=True,
            )
    print(
        "\n| Port | Correct ports flagged | Most of a limit used | Bugs noticed | Named exactly "
        "| `assert_close` flags correct ports | Tuned, it notices bugs |\n|---|--:|--:|--:|--:|--:|--:|"
    )
    for title, tally in (rows | {"all": total}).items():
        print(f"| {title} | {' | '.join(tally.cells())} |")
    print(f"\n{_cpu_seconds():.0f} s of CPU time")


if __name__ == "__main__":
    main()
