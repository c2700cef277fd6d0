"""Prints the table in docs/pairing.md: how many layers of real ports find their partners.

python scripts/check.py benchmark --table pairing
"""

import copy
import itertools
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import hf_hub_download
from torch import nn
from transformers import AutoModel

from json_regress import compare_files
from json_regress_checkpoints.onnx import record as record_onnx
from json_regress_checkpoints.recorder import Recorder, digest
from json_regress_checkpoints.torch import record

from .jax_port import record_jax_bert

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
IDS = torch.tensor([[101, 7592, 2088, 2003, 2307, 102], [101, 2054, 1037, 102, 0, 0]])
TOKENS = {"input_ids": IDS, "attention_mask": (IDS != 0).long()}


class Modules(NamedTuple):
    """A reference's modules. Each port here is right, so a pair that differs is a wrong pair."""

    right: set[str]
    wrong: set[str]
    unpaired: set[str]
    port_only: list[str]


class ForExport(nn.Module):  # type: ignore[misc]
    """The older exporter cannot call a transformers model directly, so users wrap it like this."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Any, attention_mask: Any) -> Any:
        return tuple(self.model(input_ids=input_ids, attention_mask=attention_mask).values())


def export(model: Any, inputs: dict[str, Any], path: Path, dynamo: bool) -> Path:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model.eval(), tuple(inputs.values()), path, dynamo=dynamo, verbose=False)
    return path


def record_in_nhwc(model: Any, image: Any, path: Path) -> Path:
    """Each convolution, batch norm and ReLU of a ResNet under a bare number, with its channels last."""
    metadata = {"model_id": "nhwc", "backend": "other", "dtype": "float32", "weights_sha256": digest()}
    model, count = copy.deepcopy(model).to(memory_format=torch.channels_last), itertools.count()

    def keep(_module: Any, _inputs: Any, output: Any) -> None:
        recorder.add(f"op{next(count)}", output.permute(0, 2, 3, 1))

    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.BatchNorm2d | nn.ReLU):
            module.register_forward_hook(keep)
    with torch.no_grad(), Recorder(path, input_sha256=digest(image), **metadata) as recorder:
        for name, values in model(image).items():
            recorder.add(f"(output):{name[:4]}", values.permute(0, 2, 3, 1))
    return path


def paired(model: Any, inputs: dict[str, Any], port: Path, **rules: Any) -> Modules:
    """From a plain comparison of the model with an ONNX file or a recording."""
    with tempfile.TemporaryDirectory() as folder:
        expected, actual = Path(folder, "torch.safetensors"), port
        with torch.no_grad(), record(model, expected):
            model(**inputs)
        if port.suffix == ".onnx":
            record_onnx(port, actual := Path(folder, "onnx.safetensors"), inputs)
        variable = ["model_id", "backend", "weights_sha256", "input_sha256"]
        report = compare_files(
            expected, actual, unpaired="allow", relative_l2=1e-4, variable_metadata=variable, **rules
        )
    statistics = report["statistics"]
    wrong = {row["layer"].partition(":")[0] for row in statistics["layers"] if row["differing"]}
    right = {row["layer"].partition(":")[0] for row in statistics["layers"]} - wrong
    unpaired = {layer.partition(":")[0] for layer in statistics.get("only_expected", [])} - right
    return Modules(right, wrong, unpaired, statistics.get("only_actual", []))


def rows(folder: Path) -> Iterator[tuple[str, Modules]]:
    minilm = AutoModel.from_pretrained(MINILM, attn_implementation="eager")
    resnet = AutoModel.from_pretrained("microsoft/resnet-50")
    image = {"pixel_values": torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))}
    for exporter, dynamo in (("dynamo", True), ("TorchScript", False)):
        file = export(ForExport(minilm), TOKENS, folder / f"minilm-{exporter}.onnx", dynamo)
        yield f"MiniLM, {exporter} exporter", paired(minilm, TOKENS, file)
        file = export(resnet, image, folder / f"resnet-{exporter}.onnx", dynamo)
        yield f"ResNet-50, {exporter} exporter", paired(resnet, image, file)
    file = record_jax_bert(minilm, TOKENS, folder / "jax.safetensors")
    yield "MiniLM in JAX with a fused projection, by value", paired(minilm, TOKENS, file, pairing="values")
    file = record_in_nhwc(resnet, image["pixel_values"], folder / "nhwc.safetensors")
    yield "ResNet-50 in NHWC, by value", paired(resnet, image, file, pairing="values")
    minilm.pooler = None  # The published export has none.
    file = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    yield "MiniLM, Xenova's published export", paired(minilm, TOKENS | {"token_type_ids": IDS * 0}, file)


def main() -> None:
    print(
        "| Port | Modules paired rightly | Wrongly | Not paired | Which those are | Layers only in the port |"
    )
    print("|---|--:|--:|--:|---|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for name, (right, wrong, unpaired, port_only) in rows(Path(folder)):
            kinds = ", ".join(sorted({f"`{module.rpartition('.')[2]}`" for module in unpaired}))
            print(f"| {name} | {len(right)} | {len(wrong)} | {len(unpaired)} | {kinds} | {len(port_only)} |")


if __name__ == "__main__":
    main()
