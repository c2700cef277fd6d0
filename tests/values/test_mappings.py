"""A mapping is its items, and the attributes that say more than those."""

import configparser
import copy
import dataclasses
import functools
import pickle
import types
from collections import ChainMap, UserDict, defaultdict
from collections.abc import Mapping

import numpy as np
import pydantic
import pytest

from json_regress import compare

SCORES = {"cat": 0.7, "dog": 0.3}


class Result(dict):
    pass


class Wrapped(UserDict):
    pass


class Mirrored(dict):
    def __init__(self, **items):
        super().__init__(items)
        vars(self).update(items)


class Config(Mapping):
    """It wraps what it gives out, so no item is the very object that it keeps."""

    def __init__(self, tree):
        self._tree = tree

    def _find(self, key):
        return self._tree[key]

    def __getitem__(self, key):
        found = self._find(key)
        return Config(found) if isinstance(found, dict) else copy.copy(found)

    def __iter__(self):
        return (key for key in self._tree if not key.startswith("_"))

    def __len__(self):
        return len(list(iter(self)))


def with_attributes(kind, **attributes):
    mapping = kind(SCORES)
    vars(mapping).update(attributes)
    return mapping


@pytest.mark.parametrize("kind", [Result, Wrapped, Config])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"ranking": ["cat", "dog"]}, {"ranking": ["dog", "cat"]}),
        ({"_ranking": list(SCORES.values())}, {"_ranking": list(SCORES.values())[::-1]}),
        ({"failed": None}, {"failed": list(SCORES)}),
        ({"ok": dict(SCORES), "failed": None}, {"ok": None, "failed": dict(SCORES)}),
        ({"cat": 0.7}, {"cat": 0.8}),
    ],
)
def test_an_attribute_that_is_made_of_the_items_is_compared(kind, before, after, baselines):
    expected, actual = with_attributes(kind, **before), with_attributes(kind, **after)
    assert compare(expected, with_attributes(kind, **before))
    assert compare(expected, actual).status == "mismatch"
    baselines.write(expected)
    assert baselines.check(actual).status == "mismatch"


@pytest.mark.parametrize("rules", [{"ignore": ["took"]}, {"ignore_paths": ["/took"]}])
def test_an_attribute_is_ignored_by_its_name(rules, baselines):
    timed = with_attributes(Result, took=1.25)
    for other in (SCORES, with_attributes(Result, took=None), with_attributes(Result, took=7.5)):
        assert compare(timed, other, **rules)
    assert "1.25" not in baselines.write(timed, **rules).read_text()


def test_a_copy_of_an_item_is_no_attribute_of_its_own():
    items = {"lr": 0.5, "loss": float("nan"), "layers": [1000, {"act": "gelu"}]}
    unpickled = pickle.loads(pickle.dumps(Mirrored(**items)))
    assert compare(items, unpickled)
    unpickled.layers = [1000.0, {"act": "gelu"}]
    assert compare(items, unpickled)["first_difference"]["location"] == {"path": "/(attributes)"}


def test_a_mapping_that_wraps_its_items_is_those_items():
    tree = {"user": {"salary": 51234.5, "roles": ["a"]}}
    assert compare(Config(tree), tree)
    assert compare(Config(tree), Config({"user": {"salary": 1, "roles": ["a"]}}), ignore=["user.salary"])


@dataclasses.dataclass
class Frozen(Mapping):
    data: Mapping

    def __getitem__(self, key):
        return self.data[key]

    def __iter__(self):
        return iter(self.data)

    def __len__(self):
        return len(self.data)


@pytest.mark.parametrize("kind", [Frozen, Config])
@pytest.mark.parametrize("container", [dict, ChainMap, UserDict, types.MappingProxyType])
def test_any_mapping_may_hold_the_items_of_another(kind, container, baselines):
    value = kind(container({"n": 1, "pin": 1234.5}))
    assert compare(value, {"n": 1, "pin": 1234.5})
    assert "1234" not in baselines.write(value, ignore_paths=["/pin"]).read_text()


def test_only_the_keys_that_a_mapping_lists_are_read():
    class Fields(Frozen):
        def __getitem__(self, key):
            return getattr(self.data, key)

        def __iter__(self):
            return iter(vars(self.data))

    growing = Frozen(defaultdict(list, a=[1]))
    assert compare(growing, {"a": [1]}) and list(growing) == ["a"]
    assert compare(Fields(types.SimpleNamespace(a=1)), Fields(types.SimpleNamespace(a=1)))


def test_a_mapping_that_keeps_more_than_its_items_is_refused():
    expected, actual = (Config({"salary": salary, "_draft": 1}) for salary in (51234.5, 1))
    report = compare(expected, actual, ignore_paths=["/salary"])
    assert "keeps more than its items" in report.summary() and "51234" not in report.to_json()
    assert compare(dict(expected), dict(actual), ignore_paths=["/salary"])


@pytest.mark.parametrize("key", ["password", "checkpoints"])
@pytest.mark.parametrize("rules", [{}, {"mode": "json"}])
def test_an_item_that_raises_is_refused_without_its_text(key, rules, capsys):
    parser = configparser.ConfigParser()
    parser.read_string(f"[db]\nhost=h\n{key}=ab%SECRET")
    for value in (parser, parser["db"], {"w": np.ones(2), "db": parser["db"]}):
        assert compare(value, value, ignore_paths=[f"$..{key}"], **rules)
        report = compare(value, value, **rules)
        assert "raised InterpolationSyntaxError" in report.summary()
        assert "SECRET" not in report.to_json() + capsys.readouterr().err


@pytest.mark.parametrize("is_model", [True, False])
@pytest.mark.parametrize("kind", [property, functools.cached_property])
def test_a_computed_field_is_a_field(is_model, kind):
    def order(tax):
        class Order(pydantic.BaseModel if is_model else object):
            net: float

            @pydantic.computed_field
            @kind
            def total(self) -> float:
                return self.net * tax

        return (Order if is_model else pydantic.dataclasses.dataclass(Order))(net=10)

    assert compare(order(2), {"net": 10, "total": 20})
    assert compare(order(2), order(9))["first_difference"]["location"] == {"path": "/total"}
