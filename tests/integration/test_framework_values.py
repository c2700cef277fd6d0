"""Values of torch, transformers and JAX among other data."""

import collections
import datetime
import pkgutil
import types

import jax
import jax.numpy as jnp
import pytest
import torch
from transformers.modeling_outputs import CausalLMOutput

from json_regress import compare
from tests.values.conftest import Baselines

DAY = datetime.date(2026, 1, 2)
SPARSE = torch.sparse_coo_tensor([[1], [2]], [1.0], (3, 3), check_invariants=True)


@pytest.mark.parametrize("rules", [{}, {"absolute": 0.1}, {"absolute": 0.1, "ignore_paths": ["/day"]}])
@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        (torch.ones(2, dtype=torch.bfloat16), torch.ones(2)),
        (torch.ones(2, requires_grad=True), torch.zeros(2)),
        (torch.tensor(1.0), torch.ones(1)),
        (SPARSE, SPARSE * 2),
        (CausalLMOutput(logits=torch.ones(2)), CausalLMOutput(loss=torch.ones(()), logits=torch.ones(2))),
        (jnp.ones(2, jnp.bfloat16), jnp.ones(2, jnp.float16)),
        (jnp.ones(2, bool), jnp.zeros(2, bool)),
    ],
)
def test_a_change_is_seen_in_memory_and_against_a_baseline(expected, actual, rules, tmp_path):
    expected, actual = ({"day": DAY, "out": [value]} for value in (expected, actual))
    baselines = Baselines(tmp_path)
    baselines.write(expected, **rules)

    assert compare(expected, expected, **rules)
    assert compare(expected, actual, **rules).status == "mismatch"
    assert baselines.check(actual, **rules).status == "mismatch"


def test_frameworks_match_each_other():
    assert compare({"w": jnp.ones(2, jnp.bfloat16)}, {"w": torch.ones(2, dtype=torch.bfloat16)})


@pytest.mark.filterwarnings("ignore")
def test_what_has_no_plain_values_is_refused_by_name():
    quantized = torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)
    assert "dequantize()" in compare(quantized, quantized).summary()
    assert "PRNGKeyArray" in compare([jax.random.key(0)], [jax.random.key(0)]).summary()


class Quantized(torch.Tensor):
    pass


def test_a_subclass_of_tensor_is_taken_unless_it_has_attributes():
    weight = torch.ones(2).as_subclass(Quantized)
    assert compare({"w": weight}, {"w": torch.nn.Parameter(torch.ones(2))})
    weight.scale = 0.5
    report = compare({"w": weight}, {"w": weight})
    assert report.status == "error"
    assert "as_subclass(torch.Tensor), and its scale" in report.summary()


@pytest.mark.parametrize("name", ["scale", "_scale"])
@pytest.mark.parametrize("kind", [torch.Tensor.clone, torch.nn.Parameter, torch.nn.Buffer])
def test_a_tensor_with_attributes_is_refused_in_memory_and_in_a_file(tmp_path, kind, name):
    weight = kind(torch.ones(2))
    weight._is_hf_initialized = True
    torch.save({"w": weight}, file := tmp_path / "w.pt")
    assert compare(file, {"w": weight})
    setattr(weight, name, 0.5)
    torch.save({"w": weight}, file)
    for side in (file, {"w": weight}):
        assert f", and its {name}" in compare(side, side).summary()
    assert compare({"w": weight.as_subclass(torch.Tensor)}, {"w": weight.detach()})


def test_the_values_of_transformers_raise_no_false_alarm():
    from transformers import BatchEncoding, BertConfig, BertModel

    model = BertModel(
        BertConfig(vocab_size=8, hidden_size=4, num_hidden_layers=1, num_attention_heads=1)
    ).eval()
    inputs = BatchEncoding({"input_ids": torch.ones(1, 2, dtype=torch.long)}, n_sequences=1)
    for value in (inputs, model(**inputs), model.state_dict(), model.state_dict(keep_vars=True)):
        assert compare(dict(value), value)


@pytest.mark.parametrize("unreadable", ["???", "${nowhere}"])
def test_an_omegaconf_config_is_compared_as_it_resolves(unreadable):
    from omegaconf import OmegaConf

    config = OmegaConf.create({"width": 8, "sizes": ["${width}", {"out": 2}], "keys": [unreadable]})
    plain = {"width": 8, "sizes": [8, {"out": 2}], "keys": [""]}
    assert "at /keys/0: reading this item" in compare(plain, config).summary()
    assert compare(plain, config, ignore_paths=["/keys/0"])
    config.sizes[1].out = 3
    report = compare(plain, config, ignore_paths=["/keys/0"])
    assert report["first_difference"]["location"]["path"] == "/sizes/1/out"


def test_a_tuple_in_an_omegaconf_config_is_a_list():
    from omegaconf import OmegaConf

    config = OmegaConf.create({"betas": (0.9, 0.999)})
    assert compare(config, {"betas": [0.9, 0.999]})
    assert compare(config, {"betas": [0.9, 0.99]}).status == "mismatch"


@pytest.mark.parametrize(
    "name",
    [
        "httpx2:Headers",
        "httpx2:QueryParams",
        "multidict:CIMultiDict",
        "starlette.datastructures:QueryParams",
        "urllib3:HTTPHeaderDict",
        "werkzeug.datastructures:Headers",
        "werkzeug.datastructures:MultiDict",
    ],
)
def test_every_value_of_a_repeated_key_is_compared(name):
    kind = pkgutil.resolve_name(name)
    expected = kind([("date", "Mon"), ("tag", "x"), ("tag", "y")])
    assert compare(expected, {"date": "Mon", "tag": ["x", "y"]})
    assert compare(expected, kind([("tag", "x"), ("tag", "y"), ("date", "Tue")]), ignore=["date"])
    for tags in ("x", "y", "xz", "zy"):
        assert (
            compare(expected, kind([("date", "Mon"), *(("tag", tag) for tag in tags)])).status == "mismatch"
        )


@pytest.mark.parametrize(
    ("name", "spelling"),
    [("httpx2:Headers", "X-Api-Key"), ("requests.structures:CaseInsensitiveDict", "x-api-key")],
)
@pytest.mark.parametrize("rule", ["/headers/{}", "$..['{}']"])
def test_a_header_that_a_rule_spells_in_another_case(tmp_path, name, spelling, rule):
    expected, actual = ({"headers": pkgutil.resolve_name(name)({"X-Api-Key": f"sk-{n}"})} for n in (1, 2))
    misspelt = {"ignore_paths": [rule.format(spelling)]}
    update = Baselines(tmp_path / "baselines").check(actual, update=True, **misspelt)
    for report in (compare(expected, actual, **misspelt), update):
        assert "its headers spell that" in report.summary() and "sk-" not in report.to_json()
    assert not list(tmp_path.rglob("*.*"))
    assert compare(expected, actual, ignore_paths=[rule.format(*actual["headers"])])
    assert compare(expected, actual, ignore_paths=[f"/body/{spelling}"]).status == "mismatch"
    assert "its headers spell that" in compare(expected, actual, ignore=[f"*{spelling[:5]}*"]).summary()


@pytest.mark.parametrize("view", [collections.ChainMap, types.MappingProxyType])
@pytest.mark.parametrize(
    "name", ["multidict:MultiDict", "werkzeug.datastructures:Headers", "werkzeug.datastructures:MultiDict"]
)
def test_a_view_that_would_lose_a_repeated_value_is_refused(view, name):
    expected, actual = (
        view(pkgutil.resolve_name(name)([("tag", "x"), ("tag", last)])) for last in ("sk-1", "sk-2")
    )
    report = compare(expected, actual)
    assert "one value of each key" in report.summary() and "sk-1" not in report.to_json()
