"""The PyTorch recorder on small modules that each do one awkward thing."""

import asyncio
import collections
import copy
import dataclasses
import functools
import inspect
import json
import types

import pytest
import torch
import transformers
from safetensors import safe_open
from torch import nn

from json_regress import compare_files
from json_regress_checkpoints.recorder import digest
from json_regress_checkpoints.torch import record


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "run.safetensors"


def read(path):
    """The metadata, and the tensors by id in recorded order, as the safetensors library reads them."""
    with safe_open(path, "pt") as file:
        manifest = json.loads(file.metadata()["json-regress-checkpoints"])
        return manifest["metadata"], {c["id"]: file.get_tensor(c["id"]) for c in manifest["checkpoints"]}


def has_hooks(model):
    return any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


class Apply(nn.Module):
    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x, mask=None):
        return self.function(self, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_an_output_is_kept_as_it_was_before_an_in_place_operation(path, dtype):
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(inplace=True)).to(dtype)
    x = torch.randn(3, 4, dtype=dtype)
    with record(model, path):
        model(x).sum().backward()
    metadata, tensors = read(path)
    assert list(tensors) == ["main/0/0", "main/0/1", "main/0/(output)"]
    assert torch.equal(tensors["main/0/0"], model[0](x)) and tensors["main/0/0"].min() < 0
    assert (tensors["main/0/0"].dtype, f"torch.{metadata['dtype']}") == (dtype, str(dtype))
    assert model[0].weight.grad is not None and not has_hooks(model)


def test_nested_outputs_and_repeated_calls_are_named_in_each_step_and_episode(path):
    named = collections.namedtuple("Named", "mean")
    boxed = dataclasses.make_dataclass("Boxed", ["ids"])
    model = Apply(
        lambda self, x: {
            "a": (self.act(self.act(x)), None, [x.to_sparse()]),
            "b": named(x),
            "c": boxed(x.long()),
        },
        act=nn.Tanh(),
    )
    with record(model, path, skip="*:b:*") as recorder:
        model(torch.ones(2))
        model(torch.ones(2))
        recorder.start_episode("other")
        model(torch.ones(2))
    names = ["act", "act#2", "(output):a:0", "(output):a:2:0", "(output):c:ids"]
    assert list(read(path)[1]) == [
        f"{step}/{name}" for step in ("main/0", "main/1", "other/0") for name in names
    ]


def test_layers_choose_modules_and_a_misspelt_one_is_refused(path):
    model = nn.Sequential(collections.OrderedDict(first=nn.Tanh(), second=nn.Tanh(), third=nn.Tanh()))
    with (
        pytest.raises(ValueError, match="no module matches 'frist'"),
        record(model, path, layers=["th*", "frist"]),
    ):
        pass
    with record(model, path, layers=["th*", "first", "third"]):
        model(torch.ones(1))
    assert list(read(path)[1]) == ["main/0/first", "main/0/third"]


@pytest.mark.parametrize("change", ["weights_sha256", "input_sha256"])
def test_other_weights_or_inputs_are_not_compared(tmp_path, change):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).eval(), torch.ones(1, 2)
    for name in ("a", "b"):
        with record(model, tmp_path / f"{name}.safetensors"):
            model(x)
        (x if change == "input_sha256" else model[1].running_mean).add_(1)
    report = compare_files(tmp_path / "a.safetensors", tmp_path / "b.safetensors").to_dict()
    assert [(f["code"], f["location"]["path"]) for f in report["findings"]] == [
        ("source_mismatch", f"/metadata/{change}")
    ]


def test_the_input_digest_is_of_the_first_call_before_it_changes_its_argument(path):
    model = nn.ReLU(inplace=True)
    with record(model, path, model_id="mine", seed=3):
        model(model(-torch.ones(2)) + 5)
    metadata = read(path)[0]
    assert (metadata["input_sha256"], metadata["model_id"], metadata["seed"]) == (
        digest(-torch.ones(2)),
        "mine",
        3,
    )


def test_the_input_digest_covers_every_episode_in_order(tmp_path):
    model, digests = nn.Tanh(), set()
    for index, inputs in enumerate([(1, 2), (1, 3), (2, 1)]):
        with record(model, tmp_path / f"{index}.safetensors") as recorder:
            for episode, value in zip("ab", inputs, strict=True):
                recorder.start_episode(episode)
                model(torch.full([1], float(value)))
        digests.add(read(tmp_path / f"{index}.safetensors")[0]["input_sha256"])
    assert len(digests) == 3


def test_digests_that_are_given_stay(path):
    with record(model := nn.Tanh(), path, input_sha256="1" * 64, weights_sha256="2" * 64):
        model(torch.ones(1))
    assert (read(path)[0]["input_sha256"], read(path)[0]["weights_sha256"]) == ("1" * 64, "2" * 64)


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, ZeroDivisionError])
def test_a_call_that_was_interrupted_leaves_no_file_even_if_it_is_caught(path, interruption):
    def fail(self, x):
        self.act(x)
        raise interruption

    model = Apply(fail, act=nn.Tanh())
    with pytest.raises(interruption), record(model, path):
        model(torch.ones(1))
    with (
        pytest.raises(RuntimeError, match="did not finish"),
        record(model, path),
        pytest.raises(interruption),
    ):
        model(torch.ones(1))
    assert list(path.parent.iterdir()) == [] and not has_hooks(model)


def test_a_misspelt_mask_argument_is_refused(path):
    model = Apply(lambda self, x: x)
    with pytest.raises(ValueError, match="no argument 'maks'"), record(model, path, attention_mask="maks"):
        pass


def test_one_mask_is_refused_for_an_encoder_and_a_decoder(path):
    config = transformers.T5Config(vocab_size=9, d_model=4, d_kv=2, d_ff=4, num_layers=1, num_heads=2)
    model = transformers.T5Model(config)
    with pytest.raises(ValueError, match="encoder"), record(model, path, attention_mask="attention_mask"):
        pass


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_the_nested_tensors_of_a_transformer_encoder(path):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False] * 3, [False, True, True]])
    with torch.no_grad(), record(model, path):
        output = model(x, src_key_padding_mask=padding)
    assert torch.equal(read(path)[1]["main/0/layers.1"], output)


def test_a_compiled_block_is_recorded_from_outside(tmp_path):
    model, x = nn.Sequential(nn.Sequential(nn.Linear(2, 2), nn.Tanh()), nn.ReLU()).eval(), torch.ones(1, 2)
    compiled = copy.deepcopy(model)
    compiled[0] = torch.compile(compiled[0], backend="eager")
    compiled(x)
    for name, subject in (("plain", model), ("compiled", compiled)):
        with record(subject, tmp_path / f"{name}.safetensors", layers=["0", "1"]):
            subject(x)
    report = compare_files(tmp_path / "plain.safetensors", tmp_path / "compiled.safetensors").to_dict()
    assert (report["status"], report["statistics"].get("compared_checkpoints")) == ("match", 2)


@pytest.mark.parametrize("way", ["wrapped", "in place", "forward"])
def test_modules_inside_compiled_code_are_refused_rather_than_missed(path, way):
    model = Apply(lambda self, x: self.act(x), act=nn.Tanh())
    if way == "wrapped":
        model = torch.compile(model, backend="eager")
    elif way == "in place":
        model.compile(backend="eager")
    else:
        model.forward = torch.compile(model.forward, backend="eager")
    with pytest.raises(ValueError, match="runs inside compiled"), record(model, path):
        pass
    with record(model, path, layers="(output)"):
        model(torch.zeros(1))
    assert (read(path)[0]["model_id"], list(read(path)[1])) == ("Apply", ["main/0/(output)"])


def test_the_refusal_names_the_compiled_blocks(path):
    model = nn.Sequential(torch.compile(nn.Sequential(nn.Tanh()), backend="eager"))
    with pytest.raises(ValueError, match=r"layers=\['\(output\)', '0'\]"), record(model, path):
        pass


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_refused_but_the_modules_around_it_are_recorded(path):
    inner, x = nn.Sequential(nn.Linear(1, 1)), torch.ones(1)
    model = nn.Sequential(torch.jit.trace(inner, x), torch.jit.script(inner))
    for layer in ("0.0", "1"):
        with pytest.raises(ValueError, match="runs inside compiled"), record(model, path, layers=layer):
            pass
    with record(model, path, layers=["0", "(output)"]):
        model(x)
    assert list(read(path)[1]) == ["main/0/0", "main/0/(output)"]


def test_a_chosen_module_that_never_runs_is_not_passed_over_in_silence(path):
    model = Apply(lambda self, x: self.used(x), used=nn.Tanh(), unused=nn.Tanh())
    with (
        pytest.warns(UserWarning, match="'unused' ran") as caught,
        record(model, path, layers=["used", "unused"]),
    ):
        model(torch.ones(1))
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_quantized_weights_and_outputs_are_read_as_their_values(path):
    model = Apply(lambda self, x: torch.quantize_per_tensor(x, 0.5, 0, torch.qint8))
    model.register_buffer("weight", model(torch.ones(1)))
    with record(model, path):
        model(torch.tensor([1.1, -2.4]))
    assert read(path)[1]["main/0/(output)"].tolist() == [1, -2.5]


def test_weights_that_are_elsewhere_need_a_digest_from_the_caller(path):
    with pytest.raises(ValueError, match="pass weights_sha256"), record(nn.Linear(1, 1, device="meta"), path):
        pass


def test_copying_a_model_while_it_is_recorded_is_refused_clearly(path):
    model = torch.nn.Linear(1, 1)
    with pytest.raises(TypeError, match="copy it first"), record(model, path):
        copy.deepcopy(model)


class ResultCache:
    def __init__(self, result):
        self.result = result


@dataclasses.dataclass
class Scored(dict):
    score: torch.Tensor


OUTPUTS = {
    "distribution": lambda y: torch.distributions.Independent(
        torch.distributions.Normal(torch.zeros(2), y), 1
    ),
    "private parameters": lambda y: torch.distributions.Beta(y, torch.ones(2)),
    "kind of distribution": lambda y: (torch.distributions.Normal, torch.distributions.Laplace)[
        int(y[0]) - 1
    ](0, 1),
    "array": lambda y: {"action": y.numpy()},
    "list": lambda y: y.tolist(),
    "number": lambda y: (torch.zeros(1), y.sum().item()),
    "text": lambda y: str(y),
    "a cache of its own": lambda y: (torch.zeros(1), ResultCache(y)),
    "a dict with fields": lambda y: Scored(y),
    "namespace": lambda y: types.SimpleNamespace(y=y),
}


@pytest.mark.parametrize("wrap", OUTPUTS.values(), ids=OUTPUTS)
@pytest.mark.parametrize("call", ["__call__", "forward"])
def test_a_bug_in_the_models_own_output_shows_whatever_its_type(tmp_path, wrap, call):
    for scale in (1, 2):
        model = Apply(lambda self, x, scale=scale: wrap(self.inner(x) * scale), inner=nn.Identity())
        with record(model, tmp_path / f"{scale}.safetensors"):
            getattr(model, call)(torch.ones(2))
        assert "forward" not in vars(model)
    first = compare_files(tmp_path / "1.safetensors", tmp_path / "2.safetensors").to_dict()[
        "first_difference"
    ]
    assert first["location"]["layer"].startswith("(output)")


def test_an_output_that_cannot_be_read_is_refused_until_it_is_skipped(path):
    model = Apply(lambda _, x: (x, type("CachedOutput", (), {})(), None))
    with pytest.raises(TypeError, match=r"skip='\(output\):1'"), record(model, path):
        model(torch.ones(1))
    with record(model, path, skip="(output):1"):
        model(torch.ones(1))
    assert list(read(path)[1]) == ["main/0/(output):0"]


@pytest.mark.parametrize("mask", ["src_key_padding_mask", torch.tensor([[False, False], [False, True]])])
def test_a_mask_that_is_true_at_padding_is_refused(path, mask):
    model = nn.TransformerEncoderLayer(4, 1, 4, batch_first=True)
    with pytest.raises(ValueError, match="padding"), record(model, path, attention_mask=mask):
        pass


def test_a_static_cache_keeps_the_input_digest(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=9, pad_token_id=0, **sizes)
    ).eval()
    ids = torch.tensor([[0, 3, 4], [5, 6, 7]])
    mask, digests = (ids > 0).long(), set()
    for cache in (None, "static"):
        with record(model, tmp_path / f"{cache}.safetensors", attention_mask=mask):
            model.generate(ids, attention_mask=mask, max_new_tokens=1, cache_implementation=cache)
        digests.add(read(tmp_path / f"{cache}.safetensors")[0]["input_sha256"])
    assert len(digests) == 1


def test_recording_does_not_change_what_a_direct_call_of_forward_does(path):
    class Direct(Apply):
        def __call__(self, x):
            return self.forward(x + 1)

    model = Direct(lambda _, x: x)
    model.register_forward_hook(lambda _module, _args, output: output * 2)
    with record(model, path):
        assert (model.forward(torch.ones(1)).item(), model(torch.ones(1)).item()) == (1, 2)
    assert list(read(path)[1]) == ["main/0/(output)", "main/1/(output)"]


def test_a_run_that_never_calls_the_model_itself_says_so(path):
    model = Apply(None, inner=nn.Identity())
    with pytest.warns(UserWarning, match="only its modules"), record(model, path):
        model.inner(torch.ones(1))


def test_what_a_module_returns_is_recorded_whole_when_no_output_follows_it(tmp_path):
    for count in (1, 2):
        model = nn.Sequential(Apply(lambda _, x, count=count: (x, count)))
        with record(model, tmp_path / f"{count}.safetensors", layers="0"):
            model(torch.ones(1))
    report = compare_files(tmp_path / "1.safetensors", tmp_path / "2.safetensors")
    assert report["first_difference"]["location"]["layer"] == "0:1"

    model = nn.Sequential(Apply(lambda _, x: (x, object())))
    with pytest.raises(TypeError, match="skip='0:1'"), record(model, tmp_path / "3.safetensors", layers="0"):
        model(torch.ones(1))


def test_weights_that_change_behind_torchs_version_counter_change_the_digest(tmp_path):
    model, digests = nn.Linear(2, 2), set()
    for name in ("a", "b"):
        with record(model, tmp_path / f"{name}.safetensors"):
            model(torch.ones(2))
        digests.add(read(tmp_path / f"{name}.safetensors")[0]["weights_sha256"])
        model.weight.data.add_(1)
    assert len(digests) == 2


class Classifier(nn.Module):
    def __init__(self, threshold):
        super().__init__()
        self.threshold, self.inner = threshold, nn.Tanh()

    def forward(self, x, attention_mask=None):
        return self.features(x)

    def features(self, x):
        return self.inner(x)

    def predict(self, x):
        return self(x) > self.threshold

    def predict_directly(self, x):
        return (self.features(x) > self.threshold).tolist()

    def describe(self):
        return object()


@pytest.mark.parametrize("method", ["predict", "predict_directly"])
def test_what_a_method_computes_outside_the_modules_is_recorded(tmp_path, method):
    for threshold in (0, 1):
        model = Classifier(threshold)
        attributes = set(vars(model))
        with record(model, tmp_path / f"{threshold}.safetensors"):
            model.describe()
            for _ in range(2):
                getattr(model, method)(torch.ones(1))
        assert set(vars(model)) == attributes
    report = compare_files(tmp_path / "0.safetensors", tmp_path / "1.safetensors")
    location = report["first_difference"]["location"]
    assert (location["step"], location["layer"].split(":")[:2]) == (0, ["(output)", method])


def test_a_method_that_forward_calls_is_no_output_and_leaves_padding_known(path):
    model, mask = Classifier(0), torch.tensor([[1, 1, 1], [1, 0, 0]])
    with record(model, path, attention_mask="attention_mask"):
        model(torch.randn(2, 3, 4), mask)
    assert list(read(path)[1]) == ["main/0/inner", "main/0/(output)"]
    assert compare_files(path, path)["statistics"]["padded_checkpoints"] == 2


def test_swapped_arguments_are_other_inputs_though_the_result_is_the_same(tmp_path):
    class Sum(nn.Module):
        def forward(self, query, key):
            return query + key

    model, a, b = Sum(), torch.zeros(2), torch.ones(2)
    calls = {"plain": ((a, b), {}), "named": ((), {"key": b, "query": a}), "swapped": ((b, a), {})}
    for name, (args, kwargs) in calls.items():
        with record(model, tmp_path / f"{name}.safetensors"):
            model(*args, **kwargs)
    with record(model, tmp_path / "stated.safetensors", input_sha256=digest(a, b)):
        model(a, b)

    def against(name, **rules):
        return compare_files(tmp_path / "plain.safetensors", tmp_path / f"{name}.safetensors", **rules)

    assert against("named").status == against("stated").status == "match"
    assert against("swapped")["first_difference"]["code"] == "source_mismatch"
    assert against("swapped", variable_metadata=["input_sha256"]).status == "match"


class Streaming(nn.Identity):
    def stream(self, added):
        x = self(torch.ones(1))
        sent = yield x + added[0]
        try:
            yield x + sent + added[1]
        except KeyError:
            yield self(x) + added[2]
        return x + added[3]

    generate = stream


@pytest.mark.parametrize("method", ["stream", "generate"])
def test_all_that_a_generator_method_yields_and_returns_is_recorded(tmp_path, method):
    def run(name, added):
        model = Streaming()
        with record(model, tmp_path / f"{name}.safetensors") as recorder:
            items = getattr(model, method)(added)
            assert next(items) == 1 + added[0]
            recorder.add("own", [1])
            assert items.send(10) == 11 + added[1]
            assert items.throw(KeyError()) == 1 + added[2]
            assert list(items) == []
        return tmp_path / f"{name}.safetensors"

    expected = run("expected", [0] * 4)
    assert compare_files(expected, run("same", [0] * 4))
    for index, added in enumerate(torch.eye(4)):
        location = compare_files(expected, run(index, added))["first_difference"]["location"]
        assert location["layer"].startswith(f"(output):{method}")


class Served(nn.Module):
    __module__ = "transformers.served"

    def __init__(self, added):
        super().__init__()
        self.inner, self.added = nn.Identity(), added

    def forward(self, x):
        return self.inner(x)

    def _private(self, x):
        return self.inner(x) + self.added

    async def awaited(self, x):
        await asyncio.sleep(0)
        return await asyncio.to_thread(self, x) + self.added

    async def streamed(self, x):
        sent = yield self(x)
        try:
            yield sent
        except KeyError:
            yield x + self.added


async def all_of(items):
    assert [await anext(items), await items.asend(5)] == [1, 5]
    await items.athrow(KeyError())
    assert [item async for item in items] == []


@pytest.mark.parametrize("layers", ["*", "(output)"])
@pytest.mark.parametrize(
    ("layer", "call"),
    [
        ("(output):_private", lambda model, x: model._private(x)),
        ("(output):awaited", lambda model, x: asyncio.run(model.awaited(x))),
        ("(output):streamed#3", lambda model, x: asyncio.run(all_of(model.streamed(x)))),
    ],
)
def test_the_result_of_a_private_or_async_method_is_recorded(tmp_path, layers, layer, call):
    def run(name, added):
        with record(model := Served(added), tmp_path / f"{name}.safetensors", layers=layers):
            assert inspect.iscoroutinefunction(model.awaited)
            model(torch.ones(1))
            call(model, torch.ones(1))
        return tmp_path / f"{name}.safetensors"

    expected = run("expected", 0)
    assert compare_files(expected, run("same", 0))
    assert compare_files(expected, run("other", 1))["first_difference"]["location"]["layer"] == layer


def test_what_a_call_method_makes_of_the_output_is_recorded(tmp_path):
    class Calling(nn.Identity):
        def __call__(self, x, added):
            return super().__call__(x).add_(added)

    own = Calling.__call__
    for added in range(3):
        with record(model := Calling(), tmp_path / f"{added}.safetensors"):
            model(torch.ones(1), added)
    assert Calling.__call__ is own
    assert list(read(tmp_path / "0.safetensors")[1]) == ["main/0/(output)"]
    report = compare_files(tmp_path / "1.safetensors", tmp_path / "2.safetensors")
    assert report["first_difference"]["location"]["layer"] == "(output):__call__"


def test_a_generator_goes_on_after_the_recording_has_ended(path):
    model = Streaming()
    with record(model, path):
        next(items := model.stream([0] * 4))
    assert items.send(1) == 2


def test_a_model_that_is_saved_whole_while_it_is_recorded_says_what_to_do(path):
    with record(model := nn.Linear(1, 1), path):
        model(torch.ones(1))
        with pytest.raises(TypeError, match="state_dict"):
            torch.save(model, path.with_suffix(".pt"))


class Scaled(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.linear, self.scale = nn.Linear(2, 2), scale

    def forward(self, x):
        return self.linear(x)

    def scores(self, x):
        return self(x) * self.scale

    def encode(self, x):
        return self.linear(x) * self.scale

    def head(self):
        return self.linear


def with_lora(model):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["linear"], r=1))


@pytest.mark.parametrize(
    ("wrap", "layers"), [(with_lora, "*"), (lambda model: torch.compile(model, backend="eager"), "(output)")]
)
def test_a_method_that_a_wrapper_forwards_is_recorded(tmp_path, wrap, layers):
    def run(name, scale):
        torch.manual_seed(0)
        model = wrap(Scaled(scale).eval())
        with record(model, path := tmp_path / f"{name}.safetensors", layers=layers):
            model.head()
            model.scores(torch.ones(2))
        assert "scores" not in vars(model)
        return path

    one = run("one", 1)
    assert [name for name in read(one)[1] if "(output)" in name] == [
        "main/0/(output)",
        "main/0/(output):scores",
    ]
    assert compare_files(one, run("same", 1))
    assert compare_files(one, run("other", 2))["first_difference"]["location"]["layer"] == "(output):scores"


class Labeller(nn.Module):
    """It has no inner modules, so a call of its `forward` is the only sign that a method ran it."""

    def __init__(self, scale):
        super().__init__()
        self.weight, self.scale = nn.Parameter(torch.ones(2)), scale

    def forward(self, x):
        return x * self.weight

    def labels(self, x):
        return (self(x) * self.scale).tolist()

    def total(self, x):
        return self.forward(x).sum().item() * self.scale

    async def later(self, x):
        return self.total(x)

    def groups(self):
        return [{"params": self.parameters()}, {"params": [self.weight]}]


class Forwarding(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)

    def __getattr__(self, name):
        if name == "inner":
            return super().__getattr__(name)
        found = getattr(self.inner, name)
        return (lambda x: found(x)) if name == "labels" else found


@pytest.mark.parametrize("outer", [lambda model: model, Forwarding])
@pytest.mark.parametrize("method", ["labels", "total", "later"])
def test_a_compiled_model_records_the_methods_that_run_it_and_no_others(tmp_path, outer, method):
    import asyncio

    def run(name, scale):
        inner = Labeller(scale).eval()
        model = outer(torch.compile(inner, backend="eager"))
        with record(model, path := tmp_path / f"{name}.safetensors", layers="(output)"):
            model.groups()
            result = getattr(model, method)(torch.ones(2))
            if method == "later":
                asyncio.run(result)
        assert not {"forward", "_call_impl"} & vars(inner).keys()
        return path

    one = run("one", 1)
    results = [name for name in read(one)[1] if name != "main/0/(output)"]
    assert results and all(name.startswith(f"main/0/(output):{method}") for name in results)
    assert compare_files(one, run("same", 1))
    assert compare_files(one, run("other", 2))["first_difference"]["code"] == "numeric_mismatch"


def compiled(subject):
    return torch.compile(subject, backend="eager")


def replacing(name, wrap):
    def change(model):
        setattr(model, name, wrap(getattr(model, name)))
        return model

    return change


def in_place(model):
    model.compile(backend="eager")
    return model


WRAPS = {
    "compiled": compiled,
    "in place": in_place,
    "forward": replacing("forward", compiled),
    "block": replacing("linear", compiled),
    "block in place": replacing("linear", in_place),
    "lora": with_lora,
    "compiled lora": lambda model: compiled(with_lora(model)),
    "lora's forward": lambda model: replacing("forward", compiled)(with_lora(model)),
}
METHOD_WRAPS = {
    "as it is": None,
    "compiled": compiled,
    "no_grad": torch.no_grad(),
    "partial": functools.partial,
    "bound": lambda method: types.MethodType(method.__func__, method.__self__),
}


@pytest.mark.parametrize("method", ["scores", "encode"])
@pytest.mark.parametrize(
    ("wrap", "wrap_method"),
    [
        *((wrap, "as it is") for wrap in WRAPS),
        *((wrap, how) for wrap in (None, "compiled", "lora") for how in list(METHOD_WRAPS)[1:]),
    ],
)
def test_a_methods_result_is_recorded_however_it_or_the_model_is_wrapped(tmp_path, method, wrap, wrap_method):
    def run(name, scale):
        torch.manual_seed(0)
        torch.compiler.reset()
        model, x = Scaled(scale).eval(), torch.ones(2)
        model = WRAPS[wrap](model) if wrap else model
        if METHOD_WRAPS[wrap_method]:
            replacing(method, METHOD_WRAPS[wrap_method])(model)
        getattr(model, method)(x)  # What is compiled now has no hooks in it.
        members = [dict(vars(module)) for module in model.modules()]
        with record(model, path := tmp_path / f"{name}.safetensors", layers="(output)"):
            model(x)
            model.head()
            getattr(model, method)(x)
        assert [vars(module) for module in model.modules()] == members
        return path

    one = run("one", 1)
    assert compare_files(one, run("same", 1))
    assert (
        compare_files(one, run("other", 2))["first_difference"]["location"]["layer"] == f"(output):{method}"
    )


@pytest.mark.parametrize("way", ["wrapped", "in place", "forward"])
def test_recording_a_compiled_model_compiles_nothing_again(path, way):
    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    graphs, model, x = [], Scaled(1).eval(), torch.ones(2)
    if way == "wrapped":
        model = torch.compile(model, backend=backend, fullgraph=True)
    elif way == "in place":
        model.compile(backend=backend, fullgraph=True)
    else:
        model.forward = torch.compile(model.forward, backend=backend, fullgraph=True)
    model(x)
    with record(model, path, layers="(output)"):
        model.scores(x)
        model(x)
    assert len(graphs) == 1
    assert list(read(path)[1]) == ["main/0/(output)", "main/0/(output):scores", "main/1/(output)"]


def test_recordings_that_overlap_leave_the_model_as_it_was(tmp_path):
    model = with_lora(Scaled(1).eval())
    members = [dict(vars(module)) for module in model.modules()]
    blocks = [record(model, tmp_path / f"{name}.safetensors") for name in "ab"]
    for block in blocks:
        block.__enter__()
    for call in (model, model.forward, model.scores, model):
        call(torch.ones(2))
    for block in blocks:
        block.__exit__(None, None, None)
    assert [vars(module) for module in model.modules()] == members
    assert compare_files(tmp_path / "a.safetensors", tmp_path / "b.safetensors")


PROMPTS = torch.tensor([[0, 0, 3, 4], [5, 6, 7, 8]])


def lora_llama(wrapper="get_peft_model", **options):
    import peft

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, pad_token_id=0, **sizes))
    config = peft.LoraConfig(target_modules=["q_proj"], r=2, task_type="CAUSAL_LM", init_lora_weights=False)
    return getattr(peft, wrapper)(model, config, **options).eval()


def generate(model, path, prompts=PROMPTS, **options):
    with torch.no_grad(), record(model, path, **options):
        return model.generate(input_ids=prompts, attention_mask=(prompts > 0).long(), max_new_tokens=3)


@pytest.mark.parametrize("wrap", [lambda model: model, compiled, WRAPS["forward"], in_place])
def test_generate_has_a_step_for_each_token_in_a_wrapped_model_too(tmp_path, wrap):
    merged, wrapped, doubled = (tmp_path / f"{name}.safetensors" for name in "abc")
    options = {"layers": "(output)", "weights_sha256": digest()}
    generate(lora_llama().merge_and_unload(), merged, **options)
    generate(model := wrap(lora_llama()), wrapped, **options)
    assert compare_files(merged, wrapped, relative_l2=1e-5)
    model.get_output_embeddings().weight.data *= 2
    generate(model, doubled, **options)
    assert compare_files(wrapped, doubled)["first_difference"]["location"]["layer"] == "(output):logits"


@pytest.mark.parametrize("wrapper", ["PeftMixedModel", "LoraModel"])
def test_generate_records_the_logits_in_pefts_other_wrappers(tmp_path, wrapper):
    paths = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    model = lora_llama(wrapper, adapter_name="default")
    for path in paths:
        generate(model, path, layers="(output)", weights_sha256=digest())
        model.get_output_embeddings().weight.data *= 2
    assert compare_files(*paths)["first_difference"]["location"]["layer"] == "(output):logits"


def test_the_padding_of_a_peft_models_generate_is_left_out(tmp_path):
    for kernel in ("eager", "sdpa"):
        (model := lora_llama()).set_attn_implementation(kernel)
        generate(model, tmp_path / f"{kernel}.safetensors", attention_mask="attention_mask", backend="torch")
    paths = tmp_path / "eager.safetensors", tmp_path / "sdpa.safetensors"
    assert compare_files(*paths, row_relative_l2=1e-4, unpaired="allow")


def test_a_peft_models_generate_pairs_with_one_full_pass(tmp_path):
    steps, full = tmp_path / "steps.safetensors", tmp_path / "full.safetensors"
    tokens = generate(model := lora_llama(), steps, PROMPTS[1:])
    with torch.no_grad(), record(model, full):
        model(input_ids=tokens[:, :-1])
    rules = {"align": "tokens", "row_relative_l2": 1e-4, "variable_metadata": ["input_sha256"]}
    assert compare_files(full, steps, rules)


@pytest.mark.parametrize("merged", ["reference", "port"])
@pytest.mark.parametrize(("scale", "faulty"), [(1, []), (1.01, ["up_proj"])])
def test_generate_is_followed_between_a_peft_model_and_its_merged_form(tmp_path, merged, scale, faulty):
    models = {"reference": lora_llama(), "port": lora_llama()}
    models["port"].get_decoder().layers[0].mlp.up_proj.weight.data *= scale
    models[merged] = models[merged].merge_and_unload()
    reference, port = (tmp_path / f"{name}.safetensors" for name in models)
    generate(models["port"], port, PROMPTS[1:], module_inputs=True)
    generate(models["reference"], reference, PROMPTS[1:], follow=port)
    report = compare_files(reference, port)
    assert [name.rpartition(".")[2] for name in report["statistics"]["faulty_layers"]] == faulty
    assert bool(report) == (not faulty)
