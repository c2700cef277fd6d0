"""What a transformers decoder returns beside its logits: a cache, and the result of `generate`."""

import functools
import itertools

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, StaticCache

from json_regress import compare_files
from json_regress_checkpoints.torch import compare_models, record

IDS = torch.tensor([[0, 0, 0, 0, 4, 5], [6, 7, 8, 9, 10, 11]])
MASK = (IDS > 0).long()
SIZES = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "head_dim": 4}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}


def decoder(kind="gemma2", attention="eager"):
    torch.manual_seed(0)
    window = {"sliding_window": 5} if kind == "gemma2" else {}
    config = AutoConfig.for_model(kind, pad_token_id=0, eos_token_id=1, **SIZES, **HEADS, **window)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


@pytest.fixture
def run(tmp_path):
    numbers = itertools.count()

    def recorded(model, calls, **options):
        path = tmp_path / f"{next(numbers)}.safetensors"
        with torch.no_grad(), record(model, path, backend="torch", **options):
            calls(model)
        return path

    return recorded


def first(report):
    location = report["first_difference"]["location"]
    return location["step"], location["layer"]


def two_calls(model, cache=None):
    model(IDS[:, 5:], cache=model(IDS[:, :5], cache=cache).cache)


def generate(**options):
    return lambda model: model.generate(IDS, attention_mask=MASK, max_new_tokens=1, **options)


@pytest.mark.parametrize(("step", "name"), [(0, "keys"), (1, "keys:new")])
def test_a_wrong_cache_is_found_in_the_call_that_returns_it(run, step, name):
    model, steps = decoder(), itertools.count()
    expected = run(model, two_calls)

    def spoil(_module, _args, output):
        if next(steps) == step:
            output.cache.layers[1].keys.mul_(2)

    model.register_forward_hook(spoil)
    report = compare_files(expected, run(model, two_calls))
    assert first(report) == (step, f"(end to end):cache:1:{name}")


def test_a_wrong_recurrent_state_is_found(run):
    model, port = decoder("mamba"), decoder("mamba")

    def spoil(_module, _args, output):
        output.cache.layers[0].recurrent_states[0].zero_()

    port.register_forward_hook(spoil)
    assert not compare_files(*(run(each, lambda m: m(IDS)) for each in (model, port)))
    assert compare_models(model, port, (IDS,))["statistics"]["faulty_layers"] == ["(end to end)"]


def test_a_cache_is_judged_in_a_port_that_returns_a_tuple():
    port = decoder()
    port.register_forward_hook(lambda _module, _args, output: output.to_tuple())
    assert compare_models(decoder(), port, (IDS,))

    def spoil(_module, _args, output):
        output[1].layers[0].values.zero_()

    port.register_forward_hook(spoil)
    assert not compare_models(decoder(), port, (IDS,))


def test_a_cache_that_lost_a_block_is_found(run):
    def spoil(_module, _args, output):
        output.cache.layers.pop()

    model, port = decoder(), decoder()
    port.register_forward_hook(spoil)
    assert not compare_files(*(run(each, lambda m: m(IDS)) for each in (model, port)))
    assert not compare_models(model, port, (IDS,))


def test_the_kind_of_cache_and_its_padding_do_not_count(run):
    eager, sdpa = decoder("llama"), decoder("llama", "sdpa")
    options = {"skip": "*attn:1", "attention_mask": "attention_mask"}
    dynamic = run(eager, two_calls, **options)
    static = run(eager, lambda model: two_calls(model, StaticCache(model.config, 9)), **options)
    assert compare_files(dynamic, static, absolute=1e-5)
    padded = run(eager, lambda model: model(IDS, attention_mask=MASK), **options)
    for use_cache in (True, False):
        other = run(sdpa, lambda model, use=use_cache: model(IDS, MASK, use_cache=use), **options)
        assert compare_files(padded, other, absolute=1e-5)


def test_another_last_token_is_found(run):
    model = decoder()
    expected = run(model, generate())
    assert compare_files(expected, run(model, generate(return_dict_in_generate=True)))
    other = run(model, generate(suppress_tokens=list(range(1, 20))))
    for pairing in ("names", "values"):
        assert first(compare_files(expected, other, pairing=pairing)) == (0, "(end to end):generate")
    assert "generate" not in vars(model)


@pytest.mark.parametrize(("tokens", "name"), [(1, "keys"), (3, "keys:new")])
def test_a_wrong_cache_that_generate_hands_on_is_found(run, tokens, name):
    def calls(model):
        options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "return_dict_in_generate": True}
        model.generate(IDS, attention_mask=MASK, **options)

    model, steps = decoder("llama"), itertools.count(1)
    expected = run(model, calls, attention_mask="attention_mask")
    other_kernel = run(decoder("llama", "sdpa"), calls, attention_mask="attention_mask")
    assert compare_files(expected, other_kernel, unpaired="allow", row_relative_l2=1e-4)

    def spoil(_module, _args, output):
        if next(steps) == tokens:
            output.cache.layers[1].keys.mul_(2)

    model.register_forward_hook(spoil)
    report = compare_files(expected, run(model, calls, attention_mask="attention_mask"))
    assert first(report) == (tokens - 1, f"(end to end):cache:1:{name}")


def test_a_reference_follows_generate(run):
    port = run(decoder().bfloat16(), generate(), module_inputs=True)
    assert compare_files(run(decoder(), generate(), follow=port), port)
    other = run(decoder(), generate(suppress_tokens=list(range(1, 20))), follow=port)
    assert compare_files(other, port)["statistics"]["faulty_layers"] == ["(end to end)"]


@pytest.mark.parametrize("how", ["dropped", "turned off"])
def test_a_cache_that_was_lost_is_found(run, how):
    model, port = decoder(), decoder()
    if how == "dropped":
        port.register_forward_hook(lambda _module, _args, output: type(output)(logits=output.logits))
    else:
        port.config.use_cache = False
    expected, actual = (run(each, lambda m: m(IDS)) for each in (model, port))
    for report in (compare_files(expected, actual), compare_files(actual, expected)):
        assert first(report) == (0, "(end to end):cache:tokens")
    report = compare_models(model, port, (IDS,))
    assert report["statistics"]["faulty_layers"] == ["(end to end)"]
    assert "the port's cache, or what it generated, differs" in report.summary()
    assert compare_models(model, port, {"input_ids": IDS, "use_cache": False})


def test_scores_that_were_lost_are_found(run):
    expected = run(decoder(), generate(return_dict_in_generate=True, output_scores=True))
    for as_dict in (True, False):
        report = compare_files(expected, run(decoder(), generate(return_dict_in_generate=as_dict)))
        assert first(report) == (0, "(end to end):generate:scores:0")


def lose_values(_module, _args, output):
    output.past_key_values.layers[1].values = None


def lose_cache(_module, _args, output):
    return type(output)(logits=output.logits)


@pytest.mark.parametrize("rules", [{}, {"unpaired": "allow"}, {"pairing": "values"}])
def test_a_cache_that_lost_one_tensor_is_found(run, rules):
    model, port = decoder(), decoder()
    port.register_forward_hook(lose_values)
    files = [run(each, lambda m: m(IDS)) for each in (model, port)]
    reports = compare_files(*files, **rules), compare_files(*files[::-1], **rules)
    for report in (*reports, compare_models(model, port, (IDS,)), compare_models(port, model, (IDS,))):
        assert first(report) == (0, "(end to end):cache:1:values")


def test_what_one_run_never_asked_for_is_named(run):
    cached, plain = (run(decoder(), lambda m, use=use: m(IDS, use_cache=use)) for use in (True, False))
    for files, side in (((cached, plain), "expected"), ((plain, cached), "actual")):
        report = compare_files(*files)
        assert report
        assert f"only in {side}: (end to end):cache" in report.summary()
    assert "not compared" not in compare_files(cached, cached).summary()


def test_a_cache_that_was_lost_in_training_mode_is_found(run):
    model, port, saving = (decoder("llama").train() for _ in range(3))
    port.register_forward_hook(lose_cache)
    saving.gradient_checkpointing_enable()
    expected = run(model, lambda m: m(IDS))
    assert first(compare_files(expected, run(port, lambda m: m(IDS)))) == (0, "(end to end):cache:tokens")
    assert compare_files(expected, run(saving, lambda m: m(IDS)))


class Exported(torch.nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.net, self.finish = decoder(), finish

    def forward(self, input_ids, **options):
        return self.finish(self.net(input_ids, **options))


def test_a_wrapper_may_leave_out_a_cache_unless_it_was_asked_for_or_has_a_field():
    model, bare = decoder(), Exported(lambda output: output.logits).eval()
    report = compare_models(model, bare, (IDS,))
    assert report
    assert "only in expected: (end to end):cache" in report.summary()
    assert not compare_models(model, bare, {"input_ids": IDS, "use_cache": True})
    assert compare_models(model, Exported(lambda output: output).eval(), (IDS,))
    assert not compare_models(model, Exported(lambda output: lose_cache(0, 0, output)).eval(), (IDS,))


def spoil_last(change):
    steps = itertools.count()
    return lambda *call: change(*call) if next(steps) else None


def double_keys(_module, _args, output):
    output.past_key_values.layers[1].keys.mul_(2)


@pytest.mark.parametrize("change", [None, lose_cache, lose_values, double_keys])
def test_the_cache_of_the_last_step_is_judged_against_a_full_pass_and_by_following(run, change):
    run = functools.partial(run, skip="*attn:1")

    def spoilt():
        model = decoder()
        if change:
            model.register_forward_hook(spoil_last(change))
        return model

    full, steps = run(decoder(), lambda m: m(IDS)), run(spoilt(), two_calls)
    port = run(spoilt(), two_calls, module_inputs=True)
    by_token = {"align": "tokens", "row_relative_l2": 1e-4}
    for report in (
        compare_files(full, steps, **by_token),
        compare_files(steps, full, **by_token),
        compare_files(run(decoder(), two_calls, follow=port), port),
    ):
        if change:
            assert first(report)[1].startswith("(end to end):cache:"), report.summary()
        else:
            assert report, report.summary()
            assert "not compared" not in report.summary()


class Wrapper(torch.nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.decoder, self.finish = decoder(), finish

    def generate(self, ids):
        return self.finish(self.decoder(ids).logits.argmax(-1))

    def predict(self, ids):
        return self.finish(self.decoder(ids))


@pytest.mark.parametrize(
    ("method", "right", "wrong"),
    [
        ("generate", lambda tokens: tokens, lambda _: None),
        ("generate", lambda tokens: tokens, lambda tokens: (tokens + 1,)),
        ("generate", lambda tokens: (tokens, 1), lambda tokens: (tokens,)),
        ("generate", lambda tokens: [tokens], lambda tokens: [tokens + 1]),
        ("predict", lambda output: output.logits, lambda _: None),
        ("predict", lambda output: output.to_tuple(), lambda output: (output.logits,)),
    ],
)
def test_a_method_that_lost_its_result_or_a_part_of_it_is_found(run, method, right, wrong):
    expected, same, other = (
        run(Wrapper(finish).eval(), lambda model: getattr(model, method)(IDS))
        for finish in (right, right, wrong)
    )
    assert compare_files(expected, same)
    assert compare_files(expected, other).status == compare_files(other, expected).status == "mismatch"


def test_a_reference_follows_a_method_that_returns_no_cache(run):
    class Predicting(type(decoder())):
        def predict(self, ids):
            return self(ids).logits

    model = Predicting(decoder().config).eval()
    port = run(model, lambda m: m.predict(IDS), module_inputs=True)
    assert compare_files(run(model, lambda m: m.predict(IDS), follow=port), port)
