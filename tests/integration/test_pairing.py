"""Pairing by value and by token, on real models."""

import copy

import pytest
import torch
from torch import nn
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    ResNetConfig,
    ResNetModel,
    T5Config,
    T5ForConditionalGeneration,
)

from json_regress import compare_files
from json_regress_checkpoints.recorder import Recorder, digest
from json_regress_checkpoints.torch import compare_models, record
from scripts.benchmarks.jax_port import BUGS, faulty_module, record_jax_bert
from scripts.benchmarks.pairing_table import MINILM, TOKENS, record_in_nhwc


@pytest.fixture(scope="module")
def minilm():
    return AutoModel.from_pretrained(MINILM, num_hidden_layers=3)


def test_a_port_to_jax_matches_with_its_fused_projection_and_other_axes(minilm, tmp_path):
    port = record_jax_bert(minilm, TOKENS, tmp_path / "jax.safetensors")
    report = compare_models(minilm, port, TOKENS, pairing="values")
    assert report, report.summary()
    assert "only_actual" not in report["statistics"]
    pairs = {row["expected"]: (*row["actual"], row["layout"]) for row in report["statistics"]["pairs"]}
    assert pairs["encoder.layer.2.attention.self.key"] == (
        "tower/2/qkv",
        "[384:768] of axis 2, axes [1, 0, 2]",
    )
    assert pairs["encoder.layer.2.attention.self:0"] == ("tower/2/heads", "axes [0, 2, 1, 3]")


@pytest.mark.parametrize(("bug", "block"), [*((bug, 1) for bug in BUGS), ("transposed weight", 0)])
def test_a_bug_in_the_jax_port_is_named(minilm, tmp_path, bug, block):
    port = record_jax_bert(minilm, TOKENS, tmp_path / "jax.safetensors", bug, block)
    report = compare_models(minilm, port, TOKENS, pairing="values")
    assert report["statistics"]["faulty_layers"] == [faulty_module(bug, block)], report.summary()


def test_a_resnet_in_nhwc(tmp_path):
    torch.manual_seed(0)
    model = ResNetModel(ResNetConfig(embedding_size=8, hidden_sizes=[32, 64], depths=[2, 2]))
    image = torch.randn(2, 3, 32, 32)  # Its first maps are 8 by 8 with 8 channels, so any order of axes fits.
    model(torch.randn(8, 3, 32, 32) + 1)  # A step in training mode makes the batch norms do something.
    model.eval()
    report = compare_models(
        model, record_in_nhwc(model, image, tmp_path / "right.safetensors"), (image,), pairing="values"
    )
    assert report and "only_actual" not in report["statistics"], report.summary()

    port = copy.deepcopy(model)
    weight = port.encoder.stages[0].layers[1].layer[1].convolution.weight
    weight.data = weight.data.transpose(2, 3)
    report = compare_models(
        model, record_in_nhwc(port, image, tmp_path / "wrong.safetensors"), (image,), pairing="values"
    )
    assert report["statistics"]["faulty_layers"] == ["encoder.stages.0.layers.1.layer.1.convolution"], (
        report.summary()
    )


class Separate(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(32, 64), nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        return x + self.down(self.gate(x).sigmoid() * self.up(x))


class Fused(nn.Module):
    def __init__(self, separate):
        super().__init__()
        self.both, self.back, self.scale = nn.Linear(32, 128), copy.deepcopy(separate.down), 1
        self.both.weight.data = torch.cat([separate.gate.weight, separate.up.weight])
        self.both.bias.data = torch.cat([separate.gate.bias, separate.up.bias])

    def forward(self, x):
        gate, up = self.both(x).chunk(2, -1)
        return x + self.scale * self.back(gate.sigmoid() * up)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_torch_port_with_a_fused_projection_from_either_side(dtype):
    torch.manual_seed(0)
    separate, inputs = nn.Sequential(Separate(), Separate(), Separate()).eval(), (torch.randn(2, 7, 32),)
    fused = nn.Sequential(*map(Fused, separate)).eval()
    for reference, port in ((separate, fused), (fused, separate)):
        report = compare_models(reference, copy.deepcopy(port).to(dtype), inputs, pairing="values")
        assert report and "only_expected" not in report["statistics"], report.summary()

    fused[1].both.weight.data[64:] *= -1
    fused[2].scale = 1.5
    report = compare_models(separate, fused.to(dtype), inputs, pairing="values")
    assert report["statistics"]["faulty_layers"] == ["1.up", "2"], report.summary()


def test_generate_against_one_forward_pass_and_a_position_that_stops_advancing(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", attn_implementation="eager", n_layer=2
    )
    prompt = torch.tensor([[464, 2068, 7586, 21831]])

    def compare(name):
        with torch.no_grad(), record(model, tmp_path / f"{name}-steps.safetensors", weights_sha256=digest()):
            tokens = model.generate(prompt, max_new_tokens=4, do_sample=False, pad_token_id=0)
        with torch.no_grad(), record(model, tmp_path / f"{name}-full.safetensors", weights_sha256=digest()):
            model(tokens[:, :-1])
        files = (tmp_path / f"{name}-{side}.safetensors" for side in ("full", "steps"))
        return compare_files(*files, align="tokens", row_relative_l2=1e-4)

    report = compare("right")
    assert report and report["statistics"]["tokens"] == {"full_pass": 7, "decoded": 7}, report.summary()
    model.transformer.wpe.register_forward_pre_hook(
        lambda _, args: args[0].clamp(max=4) if args[0].numel() == 1 else None
    )
    location = compare("wrong")["first_difference"]["location"]
    assert (location["token"], location["layer"]) == (5, "transformer.wpe")


def test_an_encoder_that_runs_once_beside_a_decoder_that_steps(tmp_path):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 2, "num_heads": 4}
    model = T5ForConditionalGeneration(T5Config(decoder_start_token_id=0, **sizes)).eval()
    source = torch.tensor([[5, 6, 7, 8, 9]])
    with torch.no_grad(), record(model, tmp_path / "steps.safetensors"):
        tokens = model.generate(source, max_new_tokens=4, min_new_tokens=4, do_sample=False)
    with torch.no_grad(), record(model, tmp_path / "full.safetensors"):
        model(source, decoder_input_ids=tokens[:, :-1])
    report = compare_files(
        tmp_path / "full.safetensors", tmp_path / "steps.safetensors", align="tokens", row_relative_l2=1e-4
    )
    assert report, report.summary()


def test_a_reference_in_jax_goes_on_with_a_jax_array(tmp_path):
    import jax.numpy as jnp

    about = {"model_id": "m", "backend": "jax", "input_sha256": digest(), "weights_sha256": digest()}
    with Recorder(port := tmp_path / "port.safetensors", dtype="bfloat16", **about) as recorder:
        recorder.add("hidden", jnp.ones(2, jnp.bfloat16))
    with Recorder(tmp_path / "reference.safetensors", follow=port, dtype="float32", **about) as recorder:
        hidden = recorder.add("hidden", jnp.zeros(2))
    assert hidden.dtype == jnp.float32
    assert hidden.at[0].set(5).tolist() == [5, 1]
