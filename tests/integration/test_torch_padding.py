"""Which outputs of a PyTorch model have a token axis, and that finding out disturbs nothing."""

import copy
import itertools
import json
import random
import threading

import numpy as np
import pytest
import torch
import transformers
from safetensors import safe_open
from torch import nn

from json_regress import compare_files
from json_regress_checkpoints.torch import compare_models, record

MASK = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]])
IDS = torch.tensor([[3, 4, 5, 3], [7, 8, 0, 0]])
SIZES = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 4, "num_hidden_layers": 1}


@pytest.fixture
def run(tmp_path):
    torch.manual_seed(0)

    def run(model, *args, mask="attention_mask", **kwargs):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.safetensors"
        with record(model, path, attention_mask=mask):
            model(*args, **kwargs)
        return path

    return run


def axes(path):
    """Each layer's batch axis and token axis, or None."""
    with safe_open(path, "pt") as file:
        checkpoints = json.loads(file.metadata()["json-regress-checkpoints"])["checkpoints"]
    return {
        one["layer"]: (one["padding"]["batch_axis"], one["padding"]["token_axis"])
        if "padding" in one
        else None
        for one in checkpoints
    }


class Unread(nn.Module):
    """A model whose result does not depend on what its inner module makes of the padding."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, ids, attention_mask, *others):
        self.inner(ids, attention_mask, *others)
        return attention_mask.sum()


class Shapes(nn.Module):
    """With 4 tokens, every output has an axis of length 4."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 12)

    def forward(self, ids, attention_mask, boxes=None):
        hidden = self.embed(ids)
        masked, lengths = hidden * attention_mask[..., None], attention_mask.sum(1)
        return {
            "hidden": hidden,
            "pooled": (hidden * attention_mask[..., None]).sum(1).view(-1, 4, 3),
            "heads": hidden.view(len(ids), -1, 4, 3).transpose(1, 2),
            "channels": hidden.transpose(1, 2),
            "time first": hidden.transpose(0, 1),
            "flat": hidden.flatten(0, 1),
            "flat, time first": hidden.transpose(0, 1).flatten(0, 1),
            "reversed": hidden.flip(1),
            "longest first": hidden[lengths.argsort(descending=True, stable=True)],
            "shortest first": hidden[lengths.argsort(stable=True)],
            "shifted": torch.cat([torch.ones_like(hidden[:, :1]), hidden[:, :-1]], 1),
            "spectrum": torch.fft.fft(masked, dim=1),
            "mean of the batch": masked.mean(0).expand_as(hidden),
            "mask": attention_mask * 1,
            "constant at padding": masked + 1,
            "scores": hidden.sum(-1),
            "boxes": boxes,
        }


@pytest.mark.parametrize("mask", ["attention_mask", MASK], ids=["by name", "as a tensor"])
def test_only_an_axis_that_follows_the_tokens_is_a_token_axis(run, mask):
    found = axes(run(Unread(Shapes()), IDS, MASK, torch.ones(2, 4, 3), mask=mask))
    assert {layer.removeprefix("inner:"): pair for layer, pair in found.items()} == {
        "(output)": None,
        "inner.embed": (0, 1),
        "hidden": (0, 1),
        "pooled": None,
        "heads": (0, 2),
        "channels": (0, 2),
        "time first": (1, 0),
        "flat": (0, 0),
        "flat, time first": None,
        "reversed": None,
        "longest first": None,
        "shortest first": None,
        "shifted": (0, 1),
        "spectrum": None,
        "mean of the batch": None,
        "mask": None,
        "constant at padding": (0, 1),
        "scores": (0, 1),
        "boxes": None,
    }


@pytest.mark.parametrize(
    ("output", "value", "status"),
    [("pooled", 9.0, "mismatch"), ("hidden", 9.0, "match"), ("hidden", torch.nan, "mismatch")],
)
def test_a_fault_at_the_index_of_padding(run, output, value, status):
    model = Unread(Shapes())
    expected = run(model, IDS, MASK)

    def spoil(_module, _args, outputs):
        outputs[output] = outputs[output].clone()
        outputs[output][1, 3] = value

    model.inner.register_forward_hook(spoil)
    assert compare_files(expected, run(model, IDS, MASK)).status == status


def test_an_output_that_all_rows_share_has_a_token_axis_but_no_batch_axis(run):
    config = transformers.GPTNeoXConfig(**SIZES | {"hidden_size": 16}, num_attention_heads=2)
    found = axes(run(transformers.GPTNeoXModel(config).eval(), IDS[1:], attention_mask=MASK[1:]))
    assert (found["rotary_emb:0"], found["layers.0"]) == ((None, 1), (0, 1))


def test_a_model_that_takes_no_mask_has_its_tokens_in_its_one_input(run):
    assert axes(run(nn.Linear(4, 4), torch.randn(2, 4, 4), mask=MASK)) == {"(output)": (0, 1)}


def test_a_transformer_layer_with_an_inverted_mask(run):
    model = nn.TransformerEncoderLayer(4, 1, 4, batch_first=True)
    found = axes(run(model, torch.randn(2, 4, 4), src_key_padding_mask=MASK == 0, mask=MASK))
    assert set(found.values()) == {(0, 1)}


def test_the_keys_of_cross_attention_do_not_get_the_decoders_mask(run):
    config = transformers.T5Config(vocab_size=9, d_model=8, d_ff=8, d_kv=2, num_layers=1, num_heads=4)
    model = transformers.T5Model(config).eval()
    assert axes(run(model.encoder, IDS, attention_mask=MASK))["(output):last_hidden_state"] == (0, 1)
    inputs = {"attention_mask": MASK, "encoder_hidden_states": torch.randn(2, 4, 8)}
    expected = run(model.decoder, IDS, **inputs)
    found = axes(expected)
    cross = "block.0.layer.1.EncDecAttention"
    assert [found[f"{cross}.{part}"] for part in "qkv"] == [(0, 1), None, None]
    keys = model.decoder.get_submodule(f"{cross}.k")
    keys.register_forward_hook(lambda _, __, output: output + (MASK == 0)[..., None])
    report = compare_files(expected, run(model.decoder, IDS, **inputs))
    assert report["first_difference"]["location"]["layer"] == f"{cross}.k"


def test_as_many_heads_as_tokens_and_a_batch_as_long_as_the_model_allows(run):
    config = transformers.BertConfig(
        **SIZES, num_attention_heads=4, max_position_embeddings=4, attn_implementation="eager"
    )
    model = transformers.BertModel(config).eval()
    model(IDS, output_hidden_states=True)
    found = axes(run(model, IDS, attention_mask=MASK, output_attentions=True, output_hidden_states=True))
    assert found["(output):attentions:0"] == (0, 2)
    assert (found["(output):hidden_states:1"], found["(output):pooler_output"]) == ((0, 1), None)


def test_the_cache_the_random_state_and_the_users_hooks_are_as_without_recording(run):
    config = transformers.LlamaConfig(**SIZES, num_attention_heads=2, attention_dropout=0.5)
    original = transformers.LlamaForCausalLM(config).train()

    def afterwards(call):
        model, cache, seen = copy.deepcopy(original), transformers.DynamicCache(), []
        model.model.norm.register_forward_hook(lambda _, __, output: seen.append(output.tolist()))
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(1)
        call(model, IDS, attention_mask=MASK, cache=cache, labels=IDS.masked_fill(MASK == 0, -100))
        return seen, cache.layers[0].keys.tolist(), torch.rand(1).item()

    paths = []
    recorded = afterwards(lambda *args, **kwargs: paths.append(run(*args, **kwargs)))
    assert recorded == afterwards(lambda model, *args, **kwargs: model(*args, **kwargs))
    assert axes(paths[0])["(output):logits"] == (0, 1)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))
        self.draws = []

    def forward(self, x, attention_mask, history):
        self.total += 1
        self.draws.append((random.random(), np.random.rand(), torch.rand(1).item()))
        history.append(1)
        return x.mul_(2)


def test_a_model_with_state_of_its_own_is_left_as_one_call_leaves_it(run):
    def afterwards(call):
        model, x, history = Stateful(), torch.ones(2, 4, 3), []
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(1)
        call(model, x, MASK, history)
        return model.total.item(), model.draws, history, x.tolist()

    assert afterwards(run) == afterwards(lambda model, *args: model(*args))


@pytest.mark.parametrize("obstacle", ["one length only", "cannot be copied", "time first"])
def test_without_evidence_padding_is_compared_and_the_user_is_told(run, obstacle):
    model = nn.Sequential(nn.Identity(), nn.LayerNorm((4, 3)))
    if obstacle == "cannot be copied":
        model.lock = threading.Lock()
    x = torch.ones(2, 4, 3)
    if obstacle == "time first":
        model, x = nn.Identity(), x.transpose(0, 1)
    with pytest.warns(UserWarning, match="padding will be compared too"):
        assert set(axes(run(model, x, mask=MASK)).values()) == {None}


class Rearranged(nn.Module):
    def __init__(self, rearrange, blank, bias):
        super().__init__()
        self.table, self.rearrange, self.blank, self.bias = torch.randn(50, 6), rearrange, blank, bias

    def forward(self, ids, attention_mask):
        hidden = self.table[ids] * (attention_mask[..., None] if self.blank else 1) + self.bias
        return {"same": hidden, "moved": self.rearrange(hidden, attention_mask)}


REARRANGEMENTS = {
    "rows reversed": lambda hidden, _: hidden.flip(0),
    "rows rotated": lambda hidden, _: hidden.roll(1, 0),
    "rows rotated back": lambda hidden, _: hidden.roll(-1, 0),
    "halves swapped": lambda hidden, _: torch.cat(hidden.chunk(2)[::-1]),
    "neighbours swapped": lambda hidden, _: torch.cat([pair.flip(0) for pair in hidden.split(2)]),
    "rows sorted": lambda hidden, mask: hidden[mask.sum(1).argsort(stable=True)],
    "tokens reversed": lambda hidden, _: hidden.flip(1),
    "padding moved to the end": lambda hidden, mask: hidden.take_along_dim(
        mask.argsort(dim=1, descending=True, stable=True)[..., None], 1
    ),
}


@pytest.mark.parametrize("how", REARRANGEMENTS)
def test_no_real_token_is_taken_for_padding_in_an_output_in_another_order(run, how):
    for batch, tokens, blank, bias in itertools.product((2, 5), (5, 7), (False, True), (0, 100)):
        lengths = torch.tensor([tokens - 1, 2, 3, 1, 3][:batch])
        mask = (torch.arange(tokens).flip(0) < lengths[:, None]).long()  # Each row is padded on the left.
        ids = torch.randperm(49)[: batch * tokens].view(batch, tokens).add(1) * mask
        found = axes(run(Unread(Rearranged(REARRANGEMENTS[how], blank, bias)), ids, mask))
        assert (found["inner:same"], found["inner:moved"]) == ((0, 1), None), (batch, tokens, blank, bias)


def test_a_fault_at_a_real_token_of_a_reversed_batch_is_found(run):
    model = Rearranged(REARRANGEMENTS["rows reversed"], blank=False, bias=0)
    expected = run(model, IDS, MASK)
    model.rearrange = lambda hidden, mask: hidden.flip(0) + (1 - mask[..., None])
    assert compare_files(expected, run(model, IDS, MASK)).status == "mismatch"


@pytest.mark.parametrize(("shift", "blank"), list(itertools.product((1, 2), (False, True))))
@pytest.mark.parametrize("ids", [[[1, 2, 3, 4, 9], [5, 6, 9, 0, 0]], [[1, 9, 9, 0, 0]], [[1, 9, 9, 0]]])
def test_a_real_token_that_is_shifted_into_the_padding_is_compared(run, ids, shift, blank):
    ids = torch.tensor(ids)

    def shifted(hidden, _):
        return nn.functional.pad(hidden, (0, 0, shift, -shift), value=1)

    model = Rearranged(shifted, blank, bias=0)
    expected = run(model, ids, ids > 0)
    for token in range(min(3 + shift, ids.shape[1])):
        fault = torch.zeros(*ids.shape, 1)
        fault[-1, token] = 1
        model.rearrange = lambda hidden, mask, fault=fault: (
            shifted(hidden, mask) + (fault if fault.shape[:2] == mask.shape else 0)
        )
        assert compare_files(expected, run(model, ids, ids > 0)).status == "mismatch", token


@pytest.mark.parametrize("how", ["shifted", "rotated", "reversed"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_moved_token_is_compared_though_padding_changes_its_rounding(run, how, side):
    moves = {
        "shifted": lambda hidden: nn.functional.pad(hidden, (0, 0, 1, -1)),
        "rotated": lambda hidden: hidden.roll(-1 if side == "left" else 1, 1),
        "reversed": lambda hidden: hidden.flip(1),
    }

    class Noisy(Rearranged):
        def forward(self, ids, attention_mask):
            noise = 1e-3 * (ids * (1 - attention_mask)).sum(1, keepdim=True) * (ids == 3)
            hidden = (self.table[ids] + noise[..., None] + self.bias * (ids == 3)[..., None]) * (
                attention_mask[..., None]
            )
            return moves[how](hidden)

    for real in ([3, 1, 2], [1, 2, 3]):
        ids = torch.tensor([[0, *real] if side == "left" else [*real, 0]])
        model = Noisy(None, blank=True, bias=0)
        expected = run(model, ids, (ids > 0).long())
        model.bias = 1
        report = compare_files(expected, run(model, ids, (ids > 0).long()))
        is_cut_off = how == "shifted" and ids[0, -1] == 3
        assert report.status == ("match" if is_cut_off else "mismatch"), ids


def test_blanks_are_found_in_a_model_that_counts_its_special_tokens(run):
    class OneImage(Rearranged):
        def forward(self, ids, attention_mask):
            assert (((ids == 7) * attention_mask).sum(1) == 1).all()
            return super().forward(ids, attention_mask)

    model = OneImage(lambda hidden, _: hidden, blank=True, bias=1)
    assert axes(run(model, torch.tensor([[3, 7, 5, 3], [4, 7, 0, 0]]), MASK))["(output):same"] == (0, 1)


def swapped(values, rows):
    """A batch that is too small to have both rows stays as it is."""
    order = list(range(len(values)))
    if max(rows) < len(order):
        order[rows[0]], order[rows[1]] = rows[::-1]
    return values[order]


@pytest.mark.parametrize(("blank", "bias"), [(False, 0), (False, 100), (True, 0), (True, 100)])
def test_no_real_token_is_taken_for_padding_whichever_rows_are_swapped(run, blank, bias):
    lengths = torch.tensor([4, 2, 3, 1, 4, 3, 4, 2, 1])
    mask = (torch.arange(4) < lengths[:, None]).long()
    ids = torch.arange(1, 37).view(9, 4) * mask
    for rows in itertools.combinations(range(9), 2):
        if lengths[rows[0]] != lengths[rows[1]]:
            model = Rearranged(lambda hidden, _, rows=rows: swapped(hidden, rows), blank, bias)
            found = axes(run(Unread(model), ids, mask))
            assert (found["inner:same"], found["inner:moved"]) == ((0, 1), None), rows


@pytest.mark.parametrize("blank", [False, True])
def test_one_position_of_padding_that_moves_hides_no_fault(run, blank):
    ids = torch.tensor([[1, 2, 3], [4, 5, 6], [7, 8, 0]])
    model = Rearranged(lambda hidden, _: swapped(hidden, (0, 2)), blank, bias=0)
    expected = run(model, ids, ids > 0)
    model.rearrange = lambda hidden, mask: swapped(hidden, (0, 2)) + ~mask[..., None]
    assert compare_files(expected, run(model, ids, ids > 0)).status == "mismatch"


@pytest.mark.parametrize(("rows", "wanted"), [((0, 0), (0, 2)), ((0, 2), None)])
def test_a_cache_has_padding_only_if_its_rows_are_in_order(run, rows, wanted):
    class Swapping(transformers.LlamaModel):
        def forward(self, input_ids, attention_mask):
            return super().forward(swapped(input_ids, rows), swapped(attention_mask, rows))

    model = Swapping(transformers.LlamaConfig(**SIZES, num_attention_heads=2)).eval()
    assert axes(run(model, IDS[[0, 1, 1]], MASK[[0, 1, 1]]))["(end to end):cache:0:keys"] == wanted


def test_the_even_weights_of_a_query_that_sees_no_token_are_padding(run):
    config = transformers.LlamaConfig(**SIZES, num_attention_heads=2, attn_implementation="eager")
    found = axes(run(transformers.LlamaModel(config).eval(), IDS.flip(1), attention_mask=MASK.flip(1)))
    assert found["layers.0.self_attn:1"] == (0, 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_fault_at_padding_is_named_in_a_model_that_pools_its_last_position(dtype):
    torch.manual_seed(0)
    config = transformers.SiglipTextConfig(**SIZES | {"hidden_size": 32}, num_attention_heads=2)
    reference = transformers.SiglipTextModel(config).eval()
    port = copy.deepcopy(reference).to(dtype)
    inputs = {"input_ids": IDS, "attention_mask": torch.tensor([[1, 1, 1, 0], [1, 1, 0, 0]])}
    assert compare_models(reference, port, inputs)
    port.embeddings.position_embedding.weight.data[3] *= 1.1
    report = compare_models(reference, port, inputs, ignore=["(end to end)*"])
    assert report["statistics"]["faulty_layers"] == ["embeddings.position_embedding"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("reads", ["a mean", "the next token"])
def test_nothing_is_left_out_of_a_model_that_reads_its_padding(run, reads, dtype):
    class Reading(nn.Sequential):
        def forward(self, ids, attention_mask):
            hidden = super().forward(ids)
            return hidden.mean(1) if reads == "a mean" else hidden + hidden.roll(-1, 1)

    with pytest.warns(UserWarning, match="output depends on it"):
        assert axes(run(Reading(nn.Embedding(9, 8)).to(dtype), IDS, MASK)) == {"0": None, "(output)": None}


def test_a_decoders_classifier_and_a_slice_of_logits_do_not_read_their_padding(run):
    config = transformers.LlamaConfig(**SIZES, num_attention_heads=2, pad_token_id=0)
    classifier = transformers.LlamaForSequenceClassification(config).eval()
    assert axes(run(classifier, IDS, attention_mask=MASK))["model.norm"] == (0, 1)
    decoder = transformers.LlamaForCausalLM(config).eval()
    found = axes(run(decoder, IDS.flip(1), attention_mask=MASK.flip(1), logits_to_keep=3))
    assert (found["model.norm"], found["(output):logits"]) == ((0, 1), None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_mixture_of_experts_with_a_loss_does_not_read_its_padding(run, dtype):
    config = transformers.MixtralConfig(
        **SIZES | {"intermediate_size": 8}, num_attention_heads=2, num_key_value_heads=2
    )
    model = transformers.MixtralForCausalLM(config).to(dtype).eval()
    labels = IDS.masked_fill(MASK == 0, -100)
    found = axes(run(model, IDS, attention_mask=MASK, labels=labels, output_router_logits=True))
    assert found["(output):logits"] == (0, 1)
