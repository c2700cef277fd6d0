"""Recording ONNX graphs from both of torch's exporters, under the real ONNX Runtime."""

import copy
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import safe_open, save_file
from torch import nn
from transformers import (
    AutoModel,
    BertConfig,
    BertModel,
    DynamicCache,
    GPT2Config,
    GPT2Model,
    ResNetConfig,
    ResNetModel,
)

from json_regress_checkpoints.onnx import record as record_onnx
from json_regress_checkpoints.torch import compare_models
from scripts.benchmarks.pairing_table import IDS, MINILM, TOKENS, ForExport, export, paired

EXPORTERS = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])


@pytest.fixture(scope="module")
def bert():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 64}
    return BertModel(
        BertConfig(vocab_size=8000, initializer_range=0.2, attn_implementation="eager", **sizes)
    ).eval()


def test_a_published_export_pairs_every_module_that_computes_anything():
    model = AutoModel.from_pretrained(MINILM, add_pooling_layer=False)
    file = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    right, wrong, unpaired, _ = paired(model, TOKENS | {"token_type_ids": IDS * 0}, file)
    assert not wrong and len(right) >= 96
    assert all(name.endswith("dropout") for name in unpaired)


@EXPORTERS
def test_a_right_export_matches_and_two_faults_in_a_wrong_one_are_named(bert, tmp_path, dynamo):
    file = export(ForExport(bert), TOKENS, tmp_path / "right.onnx", dynamo)
    right, wrong, unpaired, _ = paired(bert, TOKENS, file)
    assert not wrong and "encoder.layer.2.attention.self" in right
    assert all(name.endswith(("dropout", "_embeddings")) for name in unpaired)
    report = compare_models(bert, file, TOKENS)
    assert report, report.summary()

    port = copy.deepcopy(bert)
    port.encoder.layer[0].output.LayerNorm.eps = 1e-3
    port.encoder.layer[2].attention.self.scaling *= 1.01
    report = compare_models(bert, export(ForExport(port), TOKENS, tmp_path / "wrong.onnx", dynamo), TOKENS)
    faulty = ["encoder.layer.0.output.LayerNorm", "encoder.layer.2.attention.self"]
    assert report["statistics"]["faulty_layers"] == faulty


@EXPORTERS
def test_a_convolution_that_absorbed_its_batch_norm_is_not_paired(tmp_path, dynamo):
    torch.manual_seed(0)
    model = ResNetModel(ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])).eval()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.running_mean.normal_()
    inputs = {"pixel_values": torch.randn(1, 3, 32, 32)}
    file = export(model, inputs, tmp_path / "resnet.onnx", dynamo)
    right, wrong, unpaired, _ = paired(model, inputs, file)
    assert not wrong and "embedder.embedder" in right and "embedder.embedder.convolution" in unpaired
    report = compare_models(model, file, inputs)
    assert report, report.summary()


class Folded(nn.Module):
    """Two branches whose norms come late, one behind a wrapper and a dropout, and a convolution without."""

    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Dropout()), nn.Conv2d(3, 8, 3)
        self.left_norm, self.right_norm = nn.BatchNorm2d(8), nn.BatchNorm2d(8)
        self.plain = nn.utils.parametrizations.weight_norm(nn.Conv2d(8, 8, 1))
        self.act, self.drop = nn.ReLU(inplace=True), nn.Dropout()
        for norm in (self.left_norm, self.right_norm):
            norm.running_mean.normal_()

    def forward(self, x):
        left, right = self.left(x), self.right(x)
        return self.drop(self.plain(self.act(self.right_norm(right)) + self.left_norm(left)).relu())


@EXPORTERS
@pytest.mark.parametrize("factor", [1.001, -1])
def test_a_fault_in_a_folded_convolution_is_named_at_its_norm(tmp_path, dynamo, factor):
    torch.manual_seed(0)
    model, inputs = Folded().eval(), {"x": torch.randn(2, 3, 6, 6)}
    report = compare_models(model, export(model, inputs, tmp_path / "right.onnx", dynamo), inputs)
    assert report, report.summary()
    port = copy.deepcopy(model)
    port.right.weight.data *= factor
    report = compare_models(model, export(port, inputs, tmp_path / "wrong.onnx", dynamo), inputs)
    assert report["statistics"]["faulty_layers"] == ["right_norm"]


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2))
        self.body = nn.ModuleDict({"blocks": blocks, "mean": nn.Linear(8, 4), "spread": nn.Linear(8, 4)})
        self.order = ["mean", "spread"]

    def forward(self, x):
        for block in self.body.blocks:
            x = block(x)
        return tuple(self.body[head](x) for head in self.order)


@EXPORTERS
def test_modules_in_a_dict_pair_and_swapped_outputs_are_found(tmp_path, dynamo):
    torch.manual_seed(0)
    model, inputs = TwoHeads().eval(), {"x": torch.randn(2, 3, 8)}
    file = export(model, inputs, tmp_path / "right.onnx", dynamo)
    assert compare_models(model, file, inputs)
    assert not paired(model, inputs, file).unpaired
    port = copy.deepcopy(model)
    port.order.reverse()
    report = compare_models(model, export(port, inputs, tmp_path / "wrong.onnx", dynamo), inputs)
    assert report["statistics"]["faulty_layers"] == ["(output)"]


class Difference(nn.Module):
    def forward(self, x, y):
        return x - y


@pytest.mark.filterwarnings("ignore")
def test_keywords_in_any_order_reach_a_graph_that_has_no_names_for_them(tmp_path):
    model, (x, y) = Difference().eval(), torch.randn(2, 3, 4)
    file = export(model, {"x": x, "y": y}, tmp_path / "m.onnx", dynamo=False)
    assert compare_models(model, file, {"y": y, "x": x})


class WithCache(nn.Module):
    def __init__(self, model, factor):
        super().__init__()
        self.model, self.factor = model, factor

    def forward(self, input_ids):
        output = self.model(input_ids, past_key_values=DynamicCache(), use_cache=True)
        (block,) = output.past_key_values.layers
        return output.last_hidden_state, block.keys * self.factor, block.values


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("factor", "faulty"), [(1.0, []), (1.01, ["(end to end)"])])
def test_a_decoders_fused_projection_and_the_cache_that_it_returns_are_judged(tmp_path, factor, faulty):
    torch.manual_seed(0)
    model = GPT2Model(GPT2Config(vocab_size=8000, n_embd=16, n_layer=1, n_head=2)).eval()
    file, inputs = tmp_path / "decoder.onnx", {"input_ids": IDS}
    torch.onnx.export(WithCache(model, factor).eval(), (IDS,), file, verbose=False)
    for keys, values in [("present.0.key", "present.0.value"), ("present_k0", "present_v0"), ("9", "10")]:
        graph = onnx.load(file)
        for output, name in zip(graph.graph.output[1:], (keys, values), strict=True):
            graph.graph.node.append(onnx.helper.make_node("Identity", [output.name], [name]))
            output.name = name
        onnx.save(graph, renamed := tmp_path / "renamed.onnx")
        report = compare_models(model, renamed, inputs)
        assert (bool(report), report["statistics"]["faulty_layers"]) == (not faulty, faulty)
        assert "h.0.attn.c_attn" not in report["statistics"]["only_expected"]
        without_cache = compare_models(model, renamed, inputs | {"use_cache": False})
        assert without_cache["first_difference"]["code"] == "unexpected_checkpoint"
    if not faulty:
        assert "(end to end)" not in report.summary()
        del graph.graph.output[2]
        onnx.save(graph, renamed)
        report = compare_models(model, renamed, inputs)
        assert report["first_difference"]["location"]["layer"] == "(end to end):cache:0:values"
        del graph.graph.output[1]
        onnx.save(graph, renamed)
        assert not compare_models(model, renamed, inputs | {"use_cache": True})
        report = compare_models(model, renamed, inputs)
        assert report
        assert "only in expected: (end to end):cache" in report.summary()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.scale = nn.Linear(8, 8), nn.LayerNorm(8), 1.0

    def forward(self, x):
        return self.norm(x + self.linear(x) * self.scale)


@EXPORTERS
def test_a_skipped_block_and_a_fault_between_modules_are_named_where_they_are(tmp_path, dynamo):
    torch.manual_seed(0)
    model, inputs = nn.Sequential(*(Residual() for _ in range(4))).eval(), {"input": torch.randn(2, 3, 8)}
    port = copy.deepcopy(model)
    port[0].scale = 0.999
    port[2].forward = lambda x: x
    report = compare_models(model, export(port, inputs, tmp_path / "wrong.onnx", dynamo), inputs)
    assert report["statistics"]["faulty_layers"] == ["0", "2"]


def test_the_graph_in_one_piece_is_judged_end_to_end(tmp_path):
    torch.manual_seed(0)
    model, inputs, path = TwoHeads().eval(), {"x": torch.randn(2, 3, 8)}, tmp_path / "port.safetensors"
    record_onnx(export(model, inputs, tmp_path / "m.onnx", dynamo=False), path, inputs, module_inputs=True)
    assert compare_models(model, path, inputs)
    # This stands for a fused kernel that is wrong, which only the run in one piece would use.
    with safe_open(path, "pt") as file:
        tensors, metadata = {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118
    tensors[next(name for name in tensors if "(end to end)" in name)] *= 1.001
    save_file(tensors, spoilt := tmp_path / "spoilt.safetensors", metadata)
    assert compare_models(model, spoilt, inputs)["statistics"]["faulty_layers"] == ["(end to end)"]


class Halves(nn.Module):
    def forward(self, x):
        return x.cos(), x.sin()


class Repeating(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.shared, self.act, self.halves = nn.LayerNorm(8), nn.Linear(8, 8), nn.Tanh(), Halves()
        self.stack = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.ReLU()))

    def forward(self, x):
        x = self.act(self.shared(self.shared(self.ln_1(x))))
        cos, sin = self.halves(self.stack(self.stack(x)))
        return self.act(cos - 2 * sin)


@EXPORTERS
def test_modules_that_are_called_twice_or_return_two_values(tmp_path, dynamo):
    torch.manual_seed(0)
    model, inputs = Repeating(), {"x": torch.randn(2, 3, 8)}
    right, wrong, unpaired, _ = paired(model, inputs, export(model, inputs, tmp_path / "m.onnx", dynamo))
    assert (wrong, unpaired) == (set(), {"stack", "stack#2"})
    assert {"ln_1", "shared", "shared#2", "act#2", "stack.1.0#2", "halves", "(output)"} <= right


def test_a_graph_without_names_never_matches_and_bad_input_is_explained(tmp_path):
    model, inputs = Repeating(), {"x": torch.randn(2, 3, 8)}
    graph = onnx.load(export(model, inputs, tmp_path / "m.onnx", dynamo=False))
    for index, node in enumerate(graph.graph.node):
        node.name = f"node{index}"
    onnx.save(graph, file := tmp_path / "bare.onnx")
    with pytest.warns(UserWarning, match="only the outputs"):
        assert compare_models(model, file, inputs)["first_difference"]["code"] == "too_few_pairs"

    path = tmp_path / "run.safetensors"
    with pytest.raises(ValueError, match=r"of shape \[2, 3, 8\], but was given \[1, 8\]"):
        record_onnx(file, path, (np.zeros((1, 8)),))
    with pytest.raises(ValueError, match="but was given a, b"):
        record_onnx(file, path, {"a": np.zeros(1), "b": np.zeros(1)})
    file.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ValueError, match="is not an ONNX file"):
        record_onnx(file, path, inputs)
    assert not path.exists()
