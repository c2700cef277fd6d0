"""`compare_models` on small models, with attention to what following could hide."""

import copy
import random
import tracemalloc
from types import MappingProxyType

import numpy as np
import peft
import pytest
import torch
import transformers
from torch import nn

from json_regress import compare_files
from json_regress_checkpoints.torch import compare_models, record

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
X = torch.randn(2, 9, 32, generator=torch.Generator().manual_seed(0))
IDS = torch.randint(100, (2, 12), generator=torch.Generator().manual_seed(0))
LEFT_PADDED = {"input_ids": IDS, "attention_mask": (torch.arange(12) >= torch.tensor([[0], [5]])).long()}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(64, 32)
        self.act = nn.ReLU(inplace=True)
        self.inner_scale = self.residual_scale = 1.0
        self.activates = True

    def forward(self, x):
        hidden = self.up(self.norm(x)) * self.inner_scale
        if self.activates:
            self.act(hidden)  # Its result is used only through the tensor that it changed.
        hidden = self.down(hidden)
        hidden += x * self.residual_scale
        return hidden


class Net(nn.Module):
    def __init__(self, blocks=3):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(blocks))
        self.head = nn.Linear(32, 16)
        self.order = list(range(blocks))
        self.finish = lambda logits: {"logits": logits}

    def forward(self, x):
        for index in self.order:
            x = self.blocks[index](x)
        return self.finish(self.head(x))


@pytest.fixture
def net():
    torch.manual_seed(0)
    return Net().eval()


def llama(attention):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=100, initializer_range=0.2, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def ported(model, dtype=torch.float32):
    return copy.deepcopy(model).to(dtype)


def faulty(reference, port, inputs=(X,), **options):
    report = compare_models(reference, port, inputs, **options)
    names = report["statistics"]["faulty_layers"]
    assert report.status == ("mismatch" if names else "match"), report.summary()
    return names


def codes(report):
    return {finding["code"] for finding in report["findings"]}


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
@pytest.mark.parametrize("reference_dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_cast_matches_and_two_bugs_are_both_named(net, reference_dtype, dtype):
    port = ported(net.to(reference_dtype), dtype)
    assert faulty(net, port, X.to(reference_dtype)) == []
    port.blocks[2].up.weight.data *= 1.03
    port.blocks[0].norm.eps = 0.1
    assert faulty(net, port, X.to(reference_dtype)) == ["blocks.0.norm", "blocks.2.up"]


def test_a_weight_that_is_off_by_a_thousandth_of_a_percent_is_named_in_float32(net):
    port = ported(net)
    port.blocks[1].down.weight.data *= 1.00001
    assert faulty(net, port) == ["blocks.1.down"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("change", [{"inner_scale": 1.05}, {"residual_scale": 0.95}, {"activates": False}])
def test_a_fault_between_modules_is_put_down_to_their_caller(net, dtype, change):
    port = ported(net, dtype)
    vars(port.blocks[1]).update(change)
    assert faulty(net, port) == ["blocks.1.act" if "activates" in change else "blocks.1"]


def test_an_operation_that_is_no_longer_in_place_is_found(net):
    port = ported(net)
    port.blocks[1].act.inplace = False
    assert faulty(net, port) == ["blocks.1"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_fault_after_the_last_module_is_found(net, dtype):
    port = ported(net, dtype)
    port.finish = lambda logits: {"logits": logits * 1.03}
    assert faulty(net, port) == ["(output)"]


@pytest.mark.parametrize(
    "finish",
    [
        lambda logits: {"logits": logits[:, :-1], "count": 3, "label": "a"},
        lambda logits: {"logits": logits.long(), "count": 3, "label": "a"},
        lambda logits: {"logits": logits, "count": 4, "label": "a"},
        lambda logits: {"logits": logits, "count": 3, "label": "b"},
        lambda logits: {"logits": logits, "count": 3},
        lambda logits: {"logits": logits, "count": 3, "label": "a", "more": logits},
        lambda logits: None,
    ],
)
def test_every_part_of_the_output_is_judged(net, finish):
    net.finish = lambda logits: {"logits": logits, "count": 3, "label": "a"}
    port = ported(net)
    assert compare_models(net, port, X)
    port.finish = finish
    assert compare_models(net, port, X).status == "mismatch"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [0.0, float("nan"), float("inf")])
@pytest.mark.parametrize("name", ["blocks.1.up", "head", ""])
def test_zeros_and_nan_never_match(net, dtype, value, name):
    port = ported(net, dtype)

    def spoil(_module, _args, output):
        return (
            torch.full_like(output, value) if name else {"logits": torch.full_like(output["logits"], value)}
        )

    port.get_submodule(name).register_forward_hook(spoil)
    assert faulty(net, port) == [name or "(output)"]


def test_a_port_whose_weights_are_all_zero_is_faulty_throughout(net):
    port = ported(net)
    for weight in port.parameters():
        weight.data.zero_()
    assert faulty(net, port)[0] == "blocks.0.norm"


@pytest.mark.parametrize(
    ("order", "named"),
    [([0, 2], "blocks.1"), ([0, 1], "blocks.2"), ([0, 1, 1, 2], "(output)"), ([1, 0, 2], "(output)")],
)
def test_a_block_that_is_skipped_repeated_or_moved_is_found(net, order, named):
    port = ported(net, torch.bfloat16)
    port.order = order
    assert faulty(net, port) == [named]


def test_errors_that_are_each_within_their_limit_and_add_up_are_found():
    torch.manual_seed(0)
    reference = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(40))).eval()
    for layer in reference:
        nn.init.orthogonal_(layer.weight)
    port = ported(reference)
    assert faulty(reference, port.half()) == []
    port = ported(reference)
    for layer in port:
        layer.weight.data *= 1.0006
    assert faulty(reference, port.half()) == ["(end to end)"]


def test_an_extra_output_is_found_whatever_its_name(net):
    port = ported(net)
    port.finish = lambda logits: {"logits": logits, "present.0.key": logits}
    assert compare_models(net, port, (X,))["first_difference"]["code"] == "unexpected_checkpoint"


@pytest.mark.parametrize(("x", "skip"), [(X, "*:logits"), (X[:0], ())])
def test_an_output_that_is_skipped_or_empty_is_refused(net, x, skip):
    with pytest.raises(ValueError, match="no result can be checked"):
        compare_models(net, ported(net), (x,), skip=skip)


def test_a_router_may_break_near_ties_as_the_reference_does_in_its_dtype():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=100, num_hidden_layers=1, initializer_range=0.1, **sizes)
    model, inputs = transformers.MixtralModel(config).eval(), {"input_ids": torch.randint(100, (4, 128))}
    port = ported(model, torch.bfloat16)
    report = compare_models(model, port, inputs)
    assert report, report.summary()

    def misroute_one_token(_module, _args, output):
        output[2][7] = output[2][7].flip(0)

    port.layers[0].mlp.gate.register_forward_hook(misroute_one_token)
    assert compare_models(model, port, inputs)["statistics"]["faulty_layers"] == ["layers.0.mlp.gate"]


def test_a_transposed_output_is_not_taken_for_another_layout(net):
    port, x = ported(net), torch.randn(2, 16, 32)
    assert compare_models(net, port, (x,), pairing="values")
    port.finish = lambda logits: {"logits": logits.mT}
    assert compare_models(net, port, (x,), pairing="values")["statistics"]["faulty_layers"] == ["(output)"]


def test_a_ports_own_mask_excuses_nothing(tmp_path):
    model, path, mask = llama("sdpa"), tmp_path / "port.safetensors", LEFT_PADDED["attention_mask"].flip(1)
    with torch.no_grad(), record(model, path, attention_mask="attention_mask"):
        model(IDS * mask, attention_mask=mask)
    assert compare_models(model, path, {"input_ids": IDS * mask, "attention_mask": mask})
    assert not compare_models(model, path, {"input_ids": IDS, "attention_mask": torch.ones_like(mask)})


def test_a_reference_that_does_not_wholly_run_in_float64_still_has_a_yardstick(net):
    net.finish = lambda logits: torch.eye(9) @ logits
    port = ported(net)
    assert compare_models(net, port, (X,))
    port.head.weight.data *= 1.0001
    assert compare_models(net, port, (X,))["statistics"]["faulty_layers"] == ["head"]


def small_cnn():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Conv2d(32, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU()) for _ in range(3)]
    for block in blocks:
        block[1].running_var.uniform_(0.5, 2)
    return nn.Sequential(*blocks).eval()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("layers", "named"), [("?", "1"), ("*", "1.2")])
def test_fused_modules_and_the_nearly_dead_rows_of_their_relu_raise_no_alarm(tmp_path, dtype, layers, named):
    model = small_cnn()
    groups = [[f"{i}.0", f"{i}.1", f"{i}.2"] for i in range(3)]
    port = torch.ao.quantization.fuse_modules(model, groups).eval().to(dtype)
    for index, image in enumerate(torch.randn(20, 2, 32, 16, 16)):
        report = compare_models(model, port, (image,), layers=layers, save=tmp_path / str(index))
        assert report, report.summary()
        assert report["statistics"]["largest_passing_multiple"] < (0.4 if dtype == torch.float32 else 0.7)
    port[1][0][0].weight.data *= 1.001 if dtype == torch.float32 else 1.03
    assert faulty(model, port, (image,), layers=layers) == [named]


def test_two_recordings_with_module_inputs_may_differ_in_their_identities(tmp_path):
    for name, last in (("a", nn.Dropout()), ("b", nn.Identity())):
        model = nn.Sequential(nn.Tanh(), last).eval()
        with record(model, tmp_path / f"{name}.safetensors", module_inputs=True):
            model(X)
    assert compare_files(tmp_path / "a.safetensors", tmp_path / "b.safetensors")


@pytest.mark.parametrize("emptied", [1, 2])
def test_a_module_that_was_emptied_and_not_fused_is_named(emptied):
    model = small_cnn()
    port = ported(model)
    port[1][emptied] = nn.Identity()
    assert faulty(model, port, torch.randn(2, 32, 16, 16)) == [f"1.{emptied}"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["trace", "script"])
def test_torchscript_is_judged_layer_by_layer(dtype, kind):
    torch.manual_seed(0)
    reference = nn.Sequential(*(Block() for _ in range(3))).eval()

    def scripted(model):
        model = ported(model, dtype)
        return torch.jit.script(model) if kind == "script" else torch.jit.trace(model, X.to(dtype))

    assert faulty(reference, scripted(reference)) == []
    port = ported(reference)
    port[0].residual_scale = 0.9
    port[2].up.weight.data *= 1.03
    assert faulty(reference, scripted(port)) == ["0", "2.up"]


@pytest.mark.filterwarnings("ignore")
def test_a_traced_transformer_that_was_saved_and_loaded(tmp_path):
    class Logits(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, input_ids):
            return self.model(input_ids, use_cache=False).logits

    def traced(model):
        torch.jit.trace(Logits(model).eval(), IDS).save(tmp_path / "port.pt")
        return torch.jit.load(tmp_path / "port.pt")

    reference, port, inputs = llama("eager"), llama("sdpa"), {"input_ids": IDS}
    assert faulty(reference, traced(port), inputs) == []
    port.model.layers[1].self_attn.scaling *= 1.001
    assert faulty(reference, traced(port), inputs) == ["model.layers.1.self_attn"]


def test_an_epsilon_that_changes_less_than_rounding_is_named(net):
    port = ported(net, torch.bfloat16)
    port.blocks[1].norm.eps = 1e-6
    assert faulty(net, port) == ["blocks.1.norm"]
    assert "its epsilon" in compare_models(net, port, X).summary()
    assert faulty(net, port, ignore=["*:epsilon:*"]) == []


@pytest.mark.parametrize(("dtype", "gain"), [(torch.bfloat16, 1.01), (torch.float16, 1.0015)])
def test_a_wrong_gain_is_named_under_a_bias_that_hides_it(net, dtype, gain):
    net.blocks[1].up.bias.data += 2
    assert faulty(net, ported(net, dtype)) == []
    port = ported(net)
    port.blocks[1].up.weight.data *= gain
    report = compare_models(net, port.to(dtype), X)
    assert report["statistics"]["faulty_layers"] == ["blocks.1.up"]
    assert report["statistics"]["faults"][0]["error"] < torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_float32_port_gets_no_more_room_against_a_16_bit_reference(net, dtype):
    reference = ported(net, dtype)
    port = ported(reference)
    assert faulty(reference, port, (X.to(dtype),)) == faulty(reference, net, (X.to(dtype),)) == []
    assert faulty(ported(llama("eager"), dtype), llama("eager"), LEFT_PADDED) == []
    port.blocks[1].up.weight.data *= 1 + 1.3 * torch.finfo(dtype).eps
    assert faulty(reference, port, (X.to(dtype),)) == ["blocks.1.up"]


def test_a_reference_under_autocast_gives_its_layers_16_bit_limits(net):
    class Autocast(Net):
        forward = torch.autocast("cpu", torch.bfloat16)(Net.forward)

    reference, port = Autocast().eval(), ported(net)
    reference.load_state_dict(net.state_dict())
    assert faulty(reference, port) == []
    port.blocks[1].up.weight.data *= 1.015
    assert faulty(reference, port) == ["blocks.1.up"]


def test_one_16_bit_module_of_the_reference_leaves_the_others_precise(net):
    class Widen(nn.Module):
        def forward(self, x):
            return x.float()

    reference = nn.Sequential(nn.Embedding(100, 32).bfloat16(), Widen(), net).eval()
    port = ported(reference)
    assert faulty(reference, port, (IDS,)) == []
    port[2].blocks[1].up.weight.data *= 1.0001
    assert faulty(reference, port, (IDS,)) == ["2.blocks.1.up"]


def test_an_output_field_that_the_port_has_cleared_is_a_fault(net):
    def finish(logits, clears=False):
        output = transformers.modeling_outputs.CausalLMOutput(loss=logits.mean(), logits=logits)
        if clears:
            output.loss = None
        return output

    net.finish, port = finish, ported(net)
    port.finish = lambda logits: finish(logits, clears=True)
    assert compare_models(net, port, X).status == "mismatch"


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.scores, self.leaking_rows, self.widens = nn.Linear(32, 16), 0, False

    def forward(self, x):
        scores = self.scores(x)
        is_illegal = (torch.arange(16) == 3) & (torch.arange(len(x))[:, None] >= self.leaking_rows)
        masked = scores.masked_fill(is_illegal, torch.finfo(scores.dtype).min)
        return masked.float() if self.widens else masked


@pytest.mark.parametrize("reference_dtype", DTYPES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("widens", [False, True])
def test_a_port_that_fails_to_mask_does_not_widen_its_own_limit(reference_dtype, dtype, widens):
    torch.manual_seed(0)
    reference, inputs = Policy().to(reference_dtype).eval(), (torch.randn(1024, 32).to(reference_dtype),)
    reference.widens = widens
    port = ported(reference, dtype)
    assert faulty(reference, port, inputs) == []
    port.leaking_rows = 3
    assert faulty(reference, port, inputs) == ["(output)"]


@pytest.mark.parametrize("reference_dtype", DTYPES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_that_is_masked_whole_stays_finite(reference_dtype, dtype):
    class Masked(nn.Module):
        def forward(self, x):
            return x.masked_fill(torch.arange(9)[:, None] < 2, torch.finfo(x.dtype).min)

    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(32, 32), Masked(), nn.Softmax(-1)).to(reference_dtype).eval()
    assert faulty(reference, ported(reference, dtype), (X.to(reference_dtype),)) == []


@pytest.mark.parametrize("dtype", DTYPES)
def test_minus_infinity_in_the_output_is_no_lowest_number(dtype):
    torch.manual_seed(0)
    reference = Policy().eval()
    port = ported(reference, dtype)
    port.register_forward_hook(lambda _module, _args, scores: scores.masked_fill(scores < -6e4, -torch.inf))
    assert faulty(reference, port, (X[0],)) == ["(output)"]


def mistral(attention, window):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.MistralConfig(vocab_size=100, sliding_window=window, num_key_value_heads=2, **sizes)
    return transformers.AutoModel.from_config(config, attn_implementation=attention).eval()


@pytest.mark.parametrize("kernels", [("eager", "sdpa"), ("sdpa", "eager")], ids="-".join)
@pytest.mark.parametrize(
    ("lengths", "window"), [([12, 1], 4), ([12, 3], 4), ([12, 3], 2), ([10, 3], 4), ([5, 7], 4), ([5, 5], 8)]
)
def test_padding_that_outruns_a_sliding_window_may_differ(lengths, window, kernels):
    mask = (torch.arange(12) < torch.tensor(lengths)[:, None]).long()
    inputs = {"input_ids": IDS * mask, "attention_mask": mask}
    reference, port = (mistral(kernel, window) for kernel in kernels)
    assert faulty(reference, port, inputs) == []

    def spoil_last_token(_module, args):
        args[0][1, lengths[1] - 1] *= 1.01

    port.layers[0].self_attn.o_proj.register_forward_pre_hook(spoil_last_token)
    port.layers[1].self_attn.scaling *= 1.05
    assert faulty(reference, port, inputs) == ["layers.0.self_attn.o_proj", "layers.1.self_attn"]


@pytest.mark.parametrize(("length", "wanted"), [(9, []), (10, ["(end to end)"])])
def test_a_sliding_cache_is_compared_at_its_real_tokens(length, wanted):
    def spoil_oldest(_module, _args, output):
        output.past_key_values.layers[1].values[0, :, 0] += 1

    mask = (torch.arange(12) < torch.tensor([[length], [3]])).long()
    port = mistral("sdpa", 4)  # Its cache keeps the last three of the twelve positions.
    port.register_forward_hook(spoil_oldest)
    assert faulty(mistral("eager", 4), port, {"input_ids": IDS, "attention_mask": mask}) == wanted


@pytest.mark.parametrize("pairing", ["names", "values"])
def test_an_ignored_layer_is_followed_so_that_its_caller_is_not_blamed(net, pairing):
    port = ported(net)
    port.blocks[1].down.weight.data *= 1.05
    rules = {"ignore": ["blocks.1.down", "(end to end)*"], "pairing": pairing}
    assert faulty(net, port, **rules) == []
    port.blocks[1].residual_scale = 0.99
    assert faulty(net, port, **rules) == ["blocks.1"]


def test_an_ignored_output_is_not_judged_end_to_end(net):
    net.finish = lambda logits: {"logits": logits, "noise": logits + 1}
    port = ported(net)
    port.finish = lambda logits: {"logits": logits, "noise": logits + 2}
    assert faulty(net, port, ignore=["(output):noise"]) == []


def test_a_model_may_take_and_return_read_only_mappings(net):
    class Wrapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net

        def forward(self, batch, attention_mask):
            return (self.net(batch["x"]),)

    net.finish = lambda logits: MappingProxyType({"inner": MappingProxyType({"logits": logits})})
    reference = Wrapped().eval()
    port, mask = ported(reference, torch.bfloat16), (torch.arange(9) < torch.tensor([[9], [4]])).long()
    inputs = {"batch": MappingProxyType({"x": X}), "attention_mask": mask}
    assert compare_models(reference, port, inputs)["statistics"]["padded_checkpoints"] > 0
    assert faulty(reference, port, inputs) == []
    port.net.head.weight.data *= 1.03
    assert faulty(reference, port, inputs) == ["net.head"]


def test_a_port_that_pairs_almost_nothing_does_not_match(net):
    port = nn.Sequential()
    port.forward = ported(net).forward
    report = compare_models(net, port.eval(), X)
    assert report.status == "mismatch"
    assert compare_models(net, port, X, layers="(output)")


def test_a_limit_that_checks_nothing_is_a_finding():
    # In bfloat16, adding 1000 and taking it away again leaves nothing of the input.
    reference = nn.Sequential(nn.Identity(), nn.Linear(32, 32)).eval()
    reference[0].forward = lambda x: x + 1000 - 1000
    report = compare_models(reference, ported(reference, torch.bfloat16), X)
    assert "limit_too_wide" in codes(report)
    assert report["statistics"]["unchecked_layers"] == ["0"]


def test_one_stray_cast_does_not_widen_the_limits(net):
    port = ported(net)
    port.blocks[1].up.register_forward_hook(lambda _module, _args, output: output.bfloat16().float())
    assert faulty(net, port) == ["blocks.1.up"]


@pytest.mark.filterwarnings("ignore")
def test_a_quantized_port_is_ranked_by_each_layers_own_error(net):
    net.blocks[1].down.weight.data[0, 0] = 3  # One outlier makes the steps of its whole matrix coarse.
    port = torch.ao.quantization.quantize_dynamic(net, {nn.Linear}, torch.qint8)
    report = compare_models(net, port, X)
    linear = [name for name, module in net.named_modules() if isinstance(module, nn.Linear)]
    assert report["statistics"]["faulty_layers"] == linear
    assert max(report["statistics"]["faults"], key=lambda fault: fault["error"])["module"] == "blocks.1.down"


class Counting(nn.Module):
    """It reads and changes a buffer, a number, a list and three random generators."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))
        self.calls, self.seen = 0, []

    def forward(self, x):
        self.total += 1
        self.calls += 1
        self.seen.append(1)
        noise = torch.randint(9, ()) + random.randrange(9) + np.random.randint(9)
        return x.add_(self.total + self.calls + len(self.seen) + noise)


def test_both_models_their_inputs_and_the_random_state_are_left_as_they_were(net):
    reference = nn.Sequential(Counting(), net).eval()
    port, x = ported(reference, torch.float16), X.clone()

    def state():
        models = [
            (
                [
                    (weight.data_ptr(), weight.dtype, weight.tolist())
                    for weight in model.state_dict().values()
                ],
                [(set(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()],
                (model[0].calls, len(model[0].seen)),
            )
            for model in (reference, port)
        ]
        return models, x.tolist(), torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]

    before = state()
    assert faulty(reference, port, x) == []
    assert state() == before
    reference[1].finish = lambda logits: logits @ torch.ones(16)  # This runs in float32 only.
    port[1].head.weight.data *= 1.1  # So that the yardstick is needed.
    before = state()
    with pytest.raises(RuntimeError, match=r"running the reference in torch\.float16"):
        compare_models(reference, port, x)
    assert state() == before


def test_a_number_that_one_module_hands_to_another_is_not_hidden():
    class Scaled(nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.scale, self.linear = nn.Identity(), nn.Linear(32, 32)
            self.value = scale

        def forward(self, x):
            return self.linear(x) * self.scale(self.value)

    reference = Scaled(2.0).eval()
    port = ported(reference)
    port.value = 2.001
    assert faulty(reference, port) == ["(output)"]


def test_training_mode_is_refused(net, tmp_path):
    port = ported(net)
    port.blocks[1].act = nn.ReLU(inplace=True)  # It is new, and so in training mode, to no effect.
    assert compare_models(net, port, X)
    port.blocks[1].act = nn.Dropout()
    with pytest.raises(ValueError, match=r"'blocks\.1\.act' of the port is in training mode.*dropout"):
        compare_models(net, port, X)
    with pytest.raises(ValueError, match="the reference is in training mode"):
        compare_models(ported(net).train(), net, X)


def test_bad_rules_and_a_missing_recording_are_errors(net, tmp_path):
    assert compare_models(net, net, X, absolut=1)["first_difference"]["code"] == "invalid_rules"
    assert compare_models(net, tmp_path / "none.safetensors", X).status == "error"


def test_inference_mode_changes_nothing(net):
    with torch.inference_mode():
        reference, port = ported(net), ported(net, torch.bfloat16)
        port.blocks[1].inner_scale = 1.1
        assert faulty(reference, port, X.clone()) == ["blocks.1"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_wrong_attention_scale_is_named_in_a_left_padded_batch(dtype):
    reference, port = llama("eager"), llama("sdpa").to(dtype)
    assert faulty(reference, port, LEFT_PADDED) == []
    port.model.layers[1].self_attn.scaling *= 1.05
    assert faulty(reference, port, LEFT_PADDED) == ["model.layers.1.self_attn"]


def test_hooks_that_a_model_adds_to_itself_are_not_left_to_run_twice():
    reference, port = llama("eager"), llama("sdpa")
    inputs = {"input_ids": IDS, "output_hidden_states": True}
    assert faulty(reference, port, inputs) == []
    assert [len(model(**inputs).hidden_states) for model in (reference, port)] == [4, 4]


def test_plain_attention_in_16_bits_is_not_held_to_the_error_of_a_fused_kernel():
    reference, port = llama("sdpa"), llama("eager")
    for model in (reference, port):
        model.model.layers[1].self_attn.q_proj.weight.data *= 8  # Large scores are rounded coarsely.
    assert faulty(reference, port.bfloat16(), {"input_ids": IDS}) == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["lstm", "encoder"])
def test_torchs_own_composite_modules_can_be_followed(kind):
    torch.manual_seed(0)
    if kind == "lstm":
        reference, inputs = nn.LSTM(32, 16, 2).eval(), {"input": X}
    else:
        reference = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2).eval()
        inputs = {"src": X, "src_key_padding_mask": torch.arange(9) >= torch.tensor([[9], [5]])}
    port = ported(reference)
    assert faulty(reference, port, inputs) == []
    next(port.parameters()).data *= 1.01
    assert faulty(reference, port, inputs)[0] == ("(output)" if kind == "lstm" else "layers.0.self_attn")


@pytest.mark.parametrize("change", [lambda keys: keys * 1.01, lambda keys: keys[:, :, 1:]])
def test_a_wrong_cache_beside_the_right_logits_is_found(change):
    def spoil(_module, _args, output):
        output.past_key_values.layers[1].keys = change(output.past_key_values.layers[1].keys)

    reference, port = llama("eager"), llama("sdpa")
    port.register_forward_hook(spoil)
    assert faulty(reference, port, LEFT_PADDED) == ["(end to end)"]


def test_a_port_that_keeps_its_rotary_frequencies_in_float32_is_held_to_that():
    reference, port = llama("sdpa"), llama("sdpa").bfloat16()
    port.model.rotary_emb.inv_freq = reference.model.rotary_emb.inv_freq * 1.002
    inputs = {"input_ids": IDS, "position_ids": torch.arange(12)[None] + 500}
    assert faulty(reference, port, inputs) == ["model.rotary_emb"]


def test_a_merged_lora_matches_its_peft_model():
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    reference = peft.get_peft_model(llama("sdpa"), config).eval()
    port = copy.deepcopy(reference).merge_and_unload()
    inputs = {"input_ids": IDS}
    assert faulty(reference, port, inputs) == faulty(port, reference, inputs) == []
    port.model.layers[1].self_attn.v_proj = llama("sdpa").model.layers[1].self_attn.v_proj
    assert faulty(reference, port, inputs) == ["base_model.model.model.layers.1.self_attn.v_proj"]
    assert faulty(port, reference, inputs) == ["model.layers.1.self_attn.v_proj"]


def test_a_port_that_is_compiled_by_block_is_judged_by_block(net):
    port = ported(net)
    port.blocks = nn.ModuleList(torch.compile(block, backend="eager") for block in port.blocks).eval()
    assert faulty(net, port) == []
    port.blocks[1].up.weight.data *= 1.01
    assert faulty(net, port) == ["blocks.1"]


@pytest.mark.parametrize("finish", [lambda logits: logits, lambda logits: logits.argmax(-1)])
def test_a_port_that_is_compiled_whole_is_judged_by_layer_and_by_its_compiled_output(net, finish):
    net.finish = finish

    def miscompile(graph, _inputs):
        return lambda *args: [output + 1 for output in graph(*args)]

    port = ported(net)
    assert faulty(net, torch.compile(port, backend="eager")) == []
    assert faulty(net, torch.compile(port, backend=miscompile)) == ["(end to end)"]
    port.blocks[1].up.weight.data *= 1.01
    assert faulty(torch.compile(net, backend="eager"), torch.compile(port, backend="eager")) == [
        "blocks.1.up"
    ]


def test_the_public_steps_give_what_one_call_does(net, tmp_path):
    port = ported(net, torch.bfloat16)
    port.blocks[1].residual_scale = 0.9
    expected, actual = tmp_path / "expected.safetensors", tmp_path / "actual.safetensors"
    with record(port, actual, module_inputs=True):
        port(X.bfloat16())
    with record(net, expected, follow=actual):
        net(X)
    faults = compare_files(expected, actual)["statistics"]["faults"]
    assert compare_models(net, actual, X)["statistics"]["faults"] == faults
    assert compare_models(net, port, X, save=tmp_path / "kept")["statistics"]["faults"] == faults
    saved = compare_files(tmp_path / "kept/reference.safetensors", tmp_path / "kept/port.safetensors")
    assert saved["statistics"]["faulty_layers"] == ["blocks.1"]


def test_a_reference_follows_generate_step_by_step(tmp_path):
    reference, port = llama("eager"), llama("sdpa").half()
    port.model.layers[2].mlp.up_proj.weight.data *= 1.01
    expected, actual = tmp_path / "expected.safetensors", tmp_path / "actual.safetensors"
    with record(port, actual, module_inputs=True):
        tokens = port.generate(IDS[:1], max_new_tokens=3, do_sample=False)
    with record(reference, expected, follow=actual):
        assert torch.equal(reference.generate(IDS[:1], max_new_tokens=3, do_sample=False), tokens)
    assert compare_files(expected, actual)["statistics"]["faulty_layers"] == ["model.layers.2.mlp.up_proj"]


def test_activations_are_not_all_in_memory_at_once():
    model = nn.Sequential(*(nn.Tanh() for _ in range(60))).eval()
    x = torch.randn(256, 1024)
    alive, most = torch.utils.weak.WeakIdKeyDictionary(), []

    def count(_module, args, output):
        alive[output] = alive[args[0]] = None
        most.append(len(alive))

    for module in model:
        module.register_forward_hook(count)
    tracemalloc.start()  # It sees numpy's arrays, and not torch's tensors.
    try:
        assert compare_models(model, model, x)
        assert tracemalloc.get_traced_memory()[1] < 30 * x.nbytes
    finally:
        tracemalloc.stop()
    assert max(most) < 10


def spoil_nothing(_port):
    pass


def spoil_a_weight(port):
    port.model.layers[1].mlp.up_proj.weight.data *= 1.02


def spoil_the_attention(port):
    port.model.layers[2].self_attn.scaling *= 1.2


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("spoil", [spoil_nothing, spoil_a_weight, spoil_the_attention])
@pytest.mark.parametrize("inputs", [LEFT_PADDED, {"input_ids": IDS.repeat(3, 5)}], ids=["padded", "long"])
def test_judging_layers_as_they_come_agrees_with_comparing_the_saved_files(tmp_path, dtype, spoil, inputs):
    reference, port = llama("eager"), llama("sdpa").to(dtype)
    spoil(port)
    report = compare_models(reference, port, inputs)
    compare_models(reference, port, inputs, save=tmp_path)
    plain = compare_files(tmp_path / "reference.safetensors", tmp_path / "port.safetensors")
    assert report.status == plain.status == ("match" if spoil is spoil_nothing else "mismatch")
    assert report["statistics"]["faults"] == plain["statistics"]["faults"]
    for one, other in zip(report["statistics"]["layers"], plain["statistics"]["layers"], strict=True):
        assert (one["layer"], one["differing"]) == (other["layer"], other["differing"])
        for error in ("max_absolute_error", "relative_l2", "row_relative_l2"):
            assert one[error] == pytest.approx(other[error], rel=1e-4)
        assert max(one["allowed"].values(), default=0) <= max(other["allowed"].values(), default=0)


def test_a_port_within_the_least_limits_needs_no_run_in_another_dtype(net):
    dtypes = []
    port = ported(net)
    net.head.register_forward_hook(lambda _module, _args, output: dtypes.append(output.dtype))
    assert faulty(net, port) == []
    assert set(dtypes) == {torch.float32}
    port.head.weight.data *= 1.001
    assert faulty(net, port) == ["head"]
    assert set(dtypes) == {torch.float32, torch.float64}


def test_frozen_torchscript_matches_only_when_its_output_alone_is_asked_for():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 8)).eval()
    inputs = (torch.randn(4, 8),)
    frozen = torch.jit.freeze(torch.jit.trace(model, inputs))
    assert compare_models(model, frozen, inputs)["first_difference"]["code"] == "too_few_pairs"
    assert compare_models(model, frozen, inputs, layers="(output)")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fault", [(1, 3), (2, 4), None])
def test_a_call_method_of_the_models_own_runs_once(dtype, fault):
    class Scaling(nn.Sequential):
        def __call__(self, x):
            return super().__call__(x * self.scales[0]) * self.scales[1]

    torch.manual_seed(0)
    reference = Scaling(nn.Linear(32, 32)).eval()
    port = copy.deepcopy(reference).to(dtype)
    reference.scales, port.scales = (2, 3), fault or (2, 3)
    assert bool(compare_models(reference, port, (X,))) == (fault is None)


def test_a_rename_is_suggested_for_a_reference_in_a_wrapper(net):
    reference = nn.Sequential(net).eval()
    report = compare_models(reference, ported(net), (X,))
    rename = report["statistics"]["suggested_rename"]
    assert rename == {"blocks*": "0.blocks*", "head*": "0.head*"}
    assert '"0.blocks*"' in report.summary()
    port = ported(net)
    assert faulty(reference, port, rename=rename) == []
    port.head.weight.data *= 1.01
    assert faulty(reference, port, rename=rename) == ["0.head"]


@pytest.mark.parametrize(("token", "wanted"), [(1, ["(end to end)"]), (4, []), (5, ["(end to end)"])])
def test_only_the_new_padding_of_a_filled_cache_is_left_out(token, wanted):
    reference, port = llama("eager"), llama("sdpa")
    with torch.no_grad():
        cache = reference(**{name: value[:, :2] for name, value in LEFT_PADDED.items()}).past_key_values
    inputs = LEFT_PADDED | {"input_ids": IDS[:, 2:], "cache": cache}
    assert faulty(reference, port, inputs) == []

    def spoil(_module, _args, output):
        output.past_key_values.layers[1].keys[1, :, token] += 1

    port.register_forward_hook(spoil)
    assert faulty(reference, port, inputs) == wanted
