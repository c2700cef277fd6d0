"""From "the outputs differ" to a layer, on real models."""

import copy
import functools
import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from json_regress import compare_files
from json_regress_checkpoints.recorder import Recorder, blank_padding, digest
from json_regress_checkpoints.torch import record

GPT = "distilbert/distilgpt2"
*KNOWN, UNSEEN = [
    "The quick brown fox jumps over the lazy dog.",
    "In 1969, two astronauts walked on the Moon.",
    "def add(a, b):\n    return a + b",
    "She opened the door and saw nothing but rain.",
    "Interest rates rose again in the third quarter, the bank said.",
    "A good test fails for exactly one reason.",
]
RULES = {"schema_version": 1, "mode": "checkpoints"}
# Only the eager kernel returns attention weights.
WEIGHTS = "*.attn:1"


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(GPT, pad_token="<|endoftext|>", padding_side="left")


@pytest.fixture(scope="module")
def eager():
    return AutoModelForCausalLM.from_pretrained(GPT, attn_implementation="eager")


@pytest.fixture
def sdpa():
    return AutoModelForCausalLM.from_pretrained(GPT, attn_implementation="sdpa")


@pytest.fixture
def run(tmp_path):
    def run(call, inputs, model=None, **options):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.safetensors"
        with torch.no_grad(), record(model or call, path, **options):
            call(**inputs)
        return path

    return run


@pytest.fixture
def calibrated(cli, tmp_path, run, tokenizer, eager):
    """Calibrate a port on five prompts, and give a function that compares it on a sixth."""

    def calibrated(port, **base):
        known = [
            run(model, tokenizer(text, return_tensors="pt")) for text in KNOWN for model in (eager, port)
        ]
        (tmp_path / "base.json").write_text(json.dumps(RULES | {"ignore": [WEIGHTS]} | base))
        done = cli("calibrate", *known, "--rules", "base.json", "--out", "rules.json")
        assert done.code == 0 and "5 pairs" in done.out, done.out
        inputs = tokenizer(UNSEEN, return_tensors="pt")
        expected = run(eager, inputs)
        return lambda model: compare_files(expected, run(model, inputs), tmp_path / "rules.json").to_dict()

    return calibrated


def first(report):
    assert report["first_difference"]["code"] == "numeric_mismatch"
    return report["first_difference"]["location"]["step"], report["first_difference"]["location"]["layer"]


def test_another_attention_kernel_matches_and_each_bug_is_found_at_its_own_layer(calibrated, sdpa):
    compare = calibrated(sdpa)
    report = compare(sdpa)
    assert report["status"] == "match" and report["statistics"]["max_absolute_error"] > 0

    wrong_epsilon = copy.deepcopy(sdpa)
    wrong_epsilon.transformer.h[3].ln_1.eps = 1e-3
    assert first(compare(wrong_epsilon)) == (0, "transformer.h.3.ln_1")

    sdpa.transformer.h[3].mlp.act = torch.nn.GELU()
    assert first(compare(sdpa)) == (0, "transformer.h.3.mlp.act")


def test_bfloat16_matches_and_a_wrong_attention_scale_is_found_in_its_block(calibrated, sdpa):
    port = sdpa.to(torch.bfloat16)
    compare = calibrated(port, allow_dtype_change=True, variable_metadata=["dtype", "weights_sha256"])
    assert compare(port)["status"] == "match"
    port.transformer.h[3].attn.scaling *= 1.05
    # The projection is the first module that runs after the attention itself.
    assert first(compare(port)) == (0, "transformer.h.3.attn.c_proj")


def test_two_correct_kernels_differ_at_padding_unless_the_mask_is_given(run, tokenizer, eager, sdpa):
    inputs = tokenizer(["Hi there", UNSEEN], return_tensors="pt", padding=True)
    rules = RULES | {"variable_metadata": ["backend"], "relative_l2": 1e-4}

    def largest_error(**options):
        paths = (run(model, inputs, skip=WEIGHTS, **options) for model in (eager, sdpa))
        report = compare_files(*paths, rules)
        return report.status, report.to_dict()["statistics"]["max_absolute_error"]

    status, error = largest_error()
    assert status == "mismatch" and error > 1
    status, error = largest_error(attention_mask=inputs["attention_mask"])
    assert status == "match" and 0 < error < 0.01


def test_generation_gives_a_step_for_each_token_and_a_late_fault_is_found_at_its_step(
    run, tokenizer, eager, sdpa
):
    inputs = {**tokenizer(["Hi there", UNSEEN], return_tensors="pt", padding=True), "max_new_tokens": 4}
    options = {"layers": "transformer.h.?", "attention_mask": "attention_mask"}
    rules = RULES | {"variable_metadata": ["backend"], "relative_l2": 1e-4}
    expected = run(eager.generate, inputs, eager, **options)
    report = compare_files(expected, run(sdpa.generate, inputs, sdpa, **options), rules).to_dict()
    assert (report["status"], report["statistics"]["compared_checkpoints"]) == ("match", 4 * 6)

    # It changes the tokens that follow, which must not look like another input.
    calls = iter([1, 1, -9, 1])
    sdpa.transformer.h[4].mlp.register_forward_hook(lambda _, __, output: output * next(calls))
    actual = run(sdpa.generate, inputs, sdpa, **options)
    assert first(compare_files(expected, actual, rules).to_dict()) == (2, "transformer.h.4")


def test_minilm_against_its_onnx_export(tmp_path, run):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = AutoModel.from_pretrained(name)
    inputs = AutoTokenizer.from_pretrained(name)(KNOWN, return_tensors="pt", padding=True)
    rename = {"/embeddings/LayerNorm/Add_1_output_0": "embeddings"}
    for block in range(6):
        theirs, ours = f"/encoder/layer.{block}", f"encoder.layer.{block}"
        rename[f"{theirs}/attention/output/LayerNorm/Add_1_output_0"] = f"{ours}.attention.output"
        rename[f"{theirs}/intermediate/intermediate_act_fn/Mul_1_output_0"] = f"{ours}.intermediate"
        rename[f"{theirs}/output/LayerNorm/Add_1_output_0" if block < 5 else "last_hidden_state"] = (
            f"{ours}.output"
        )

    export = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    export.graph.output.extend(onnx.ValueInfoProto(name=value) for value in list(rename)[:-1])
    feed = {key: tensor.numpy() for key, tensor in inputs.items()}
    values = onnxruntime.InferenceSession(export.SerializeToString()).run(list(rename), feed)
    with Recorder(
        actual := tmp_path / "onnx.safetensors",
        model_id="bert",
        backend="onnxruntime",
        dtype="float32",
        input_sha256=digest(*feed.values()),
        weights_sha256=digest(*map(onnx.numpy_helper.to_array, export.graph.initializer)),
    ) as recorder:
        for layer, value in zip(rename, values, strict=True):
            assert np.isfinite(value).all()
            recorder.add(layer, blank_padding(value, feed["attention_mask"], token_axis=1))

    def compare(**rules):
        expected = run(model, inputs, layers=rename.values(), attention_mask="attention_mask")
        base = {"variable_metadata": ["backend", "weights_sha256"], "relative_l2": 1e-5}
        return compare_files(expected, actual, RULES | base | rules).to_dict()

    assert compare()["first_difference"]["code"] == "missing_checkpoint"
    report = compare(rename=rename)
    assert (report["status"], report["statistics"]["compared_checkpoints"]) == ("match", 19)
    model.encoder.layer[2].intermediate.intermediate_act_fn = torch.nn.GELU("tanh")
    assert first(compare(rename=rename)) == (0, "encoder.layer.2.intermediate")


SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def smol(cli, tmp_path, run):
    """Gives SmolLM2, and a function that calibrates a port of it on five prompts."""
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    tokenize = functools.partial(AutoTokenizer.from_pretrained(SMOL), return_tensors="pt")
    layers = ["model.layers.?", "model.layers.??", "lm_head"]
    base = {"allow_dtype_change": True, "variable_metadata": ["dtype", "weights_sha256"]}
    (tmp_path / "base.json").write_text(json.dumps(RULES | base))

    def recording(subject, text):
        return run(subject, tokenize(text), layers=layers, weights_sha256="0" * 64)

    def calibrate(port):
        known = [recording(subject, text) for text in KNOWN for subject in (model, port)]
        return cli("calibrate", *known, "--rules", "base.json", "--out", "rules.json")

    return model, recording, calibrate


def test_a_skipped_block_shows_although_one_token_is_a_hundred_times_as_large_as_the_rest(smol, tmp_path):
    model, recording, calibrate = smol
    port = copy.deepcopy(model).to(torch.bfloat16)
    assert calibrate(port).code == 0
    for text in ("Water boils at a lower temperature on a mountain.", UNSEEN):
        expected = recording(model, text)
        assert compare_files(expected, recording(port, text), tmp_path / "rules.json")
    port.model.layers[15].forward = lambda hidden_states, **_: hidden_states
    report = compare_files(expected, recording(port, UNSEEN), tmp_path / "rules.json")
    assert first(report) == (0, "model.layers.15")


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_calibration_refuses_a_quantized_port_whose_limits_would_pass_anything(smol, tmp_path):
    model, _, calibrate = smol
    done = calibrate(torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}))
    assert done.code == 2 and "lm_head" in done.out, done.out
    assert not (tmp_path / "rules.json").exists()
