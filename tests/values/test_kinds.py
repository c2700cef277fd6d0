"""Each kind of value is compared whole, or refused by name."""

import argparse
import dataclasses
import datetime
import functools
import json
import logging
import os
import threading
from collections import ChainMap, OrderedDict, UserDict, defaultdict, namedtuple
from collections.abc import Mapping
from decimal import Decimal
from zoneinfo import ZoneInfo

import attrs
import ml_dtypes
import numpy as np
import pandas
import polars
import pyarrow
import pydantic
import pydantic.v1  # Its `isinstance` reads an attribute of whatever it is asked about.
import pytest
from scipy import sparse

from json_regress import compare

ONE = np.ones(2, "float32")
NOON = datetime.datetime(2026, 1, 2, 12)


@dataclasses.dataclass
class Settings(dict):
    rate: float


@dataclasses.dataclass
class ModelOutput(OrderedDict):
    logits: object
    loss: object = None

    def __post_init__(self):
        self["logits"] = self.logits


@attrs.define
class Attrs:
    x: object


class Model(pydantic.BaseModel, extra="allow"):
    x: int = pydantic.Field(exclude=True)


class Quantity(np.ndarray):
    pass


class Scaled(dict):
    def __init__(self, scale):
        self.scale = scale


class Slotted(dict):
    __slots__ = ("scale",)


class SlottedArray(np.ndarray):
    __slots__ = ("scale",)


@dataclasses.dataclass
class Run:
    seed: int

    @functools.cached_property
    def name(self):
        return f"run-{self.seed}"


@attrs.define(slots=False)
class OpenAttrs:
    x: object


class Headers(Mapping):
    def __init__(self, **items):
        self._store = {key.lower(): (key, value) for key, value in items.items()}

    def __getitem__(self, key):
        return self._store[key.lower()][1]

    def __iter__(self):
        return (key for key, _ in self._store.values())

    def __len__(self):
        return len(self._store)


class Cached(pydantic.BaseModel):
    seed: int

    @functools.cached_property
    def name(self):
        return f"run-{self.seed}"


def scaled(value, scale, name="scale"):
    setattr(value, name, scale)
    return value


def metres():
    value = ONE.view(Quantity)
    value.symbol = "m"
    return value


def huge_sparse(value, at=5):
    return sparse.csr_array(([value], ([at], [7])), shape=(10**6, 10**6))


class DotDict(dict):
    __getattr__ = dict.__getitem__


class OwnNamespace(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class DotChain(ChainMap):
    def __getattr__(self, name):
        return self[name]


class DotSlots(DotDict):
    __slots__ = ("never_set",)


DIFFERENT = {
    "dotted key": ({"a.0": ONE}, {"a": [ONE]}),
    "digit key": ({"0": ONE}, [ONE]),
    "ninth element": ([*[None] * 8, ONE], [*[None] * 8, ONE.astype("int8")]),
    "beside a date": ({"w": ONE, "at": NOON}, {"w": ONE.astype("int8"), "at": NOON}),
    "field order": (namedtuple("P", "x y")(x=1, y=2), namedtuple("P", "y x")(y=1, x=2)),
    "dataclass of dict": (Settings(0.1), Settings(0.2)),
    "attribute of a dict": (Scaled(1), Scaled(2)),
    "attribute in place of an item": ({"scale": 0.5}, Scaled(0.5)),
    "slot of a dict": (scaled(Slotted(), 1), scaled(Slotted(), 2)),
    "attribute of a UserDict": (scaled(UserDict(a=1), 1), scaled(UserDict(a=1), 2)),
    "attribute of a dataclass": (scaled(Run(0), 1), scaled(Run(0), 2)),
    "attribute of attrs": (scaled(OpenAttrs(0), 1), scaled(OpenAttrs(0), 2)),
    "private attribute": (scaled(Run(0), 1, "_scale"), scaled(Run(0), 2, "_scale")),
    "private array": tuple(scaled(OrderedDict(w=ONE), ONE * n, "_scales") for n in (1, 2)),
    "attribute of a mapping": (scaled(Headers(a=1), 1), scaled(Headers(a=1), 2)),
    "dict beside a mapping": tuple(scaled(Headers(a=1), {"a": unit}, "_units") for unit in "ms"),
    "struct series": (polars.Series([{"a": 1, "b": 2}]), polars.Series([{"b": 1, "a": 2}])),
    "series with a null": (polars.Series([2**60, None]), polars.Series([2**60 + 1, None])),
    "null and NaN": (polars.Series([1.0, None]), polars.Series([1.0, 0.0])),
    "nanoseconds": tuple(polars.Series([n]).cast(polars.Datetime("ns")) for n in (1, 2)),
    "missing in pandas": (pandas.array([2**60, None]), pandas.array([2**60 + 1, None])),
    "arrow dtype": (pyarrow.array([1], "int8"), pyarrow.array([1], "int16")),
    "sparse shape": (sparse.dok_array((2, 2)), sparse.dok_array((5, 7))),
    "sparse value": (huge_sparse(1.0), huge_sparse(2.0)),
    "sparse place": (huge_sparse(1.0), huge_sparse(1.0, at=6)),
    "sparse dtype": (huge_sparse(1.0), huge_sparse(1)),
    "mask": (np.ma.array([0, 0], mask=[1, 0]), np.ma.array([0, 0], mask=[0, 1])),
    "no mask": (np.ma.array([0, 0], mask=[1, 0]), np.ma.array([0, 0])),
    "masked dtype": (np.ma.array(ONE, mask=[1, 0]), np.ma.array(ONE, "int8", mask=[1, 0])),
    "text array": (np.array(["a"]), np.array(["b"])),
    "object array": (ONE.astype("float64"), ONE.astype(object)),
    "date unit": (np.zeros(0, "M8[D]"), np.zeros(0, "M8[s]")),
    "attrs": (Attrs(ONE), Attrs(ONE[None])),
    "excluded field": (Model(x=1), Model(x=2)),
    "extra field": (Model(x=1, y=1), Model(x=1, y=2)),
    "set": ({"a", "b"}, {"a", "c"}),
    "bytes": (b"a", "a"),
    "decimal": (Decimal("1.5"), "1.5"),
    "zone": (ZoneInfo("Europe/Paris"), ZoneInfo("Europe/Rome")),
    "time in a zone": tuple(NOON.replace(tzinfo=ZoneInfo(f"Europe/{city}")) for city in ("Paris", "Rome")),
    "time of day": (datetime.time(1, tzinfo=ZoneInfo("UTC")), datetime.time(1)),
    "dot access": (DotDict(a=1), DotDict(a=2)),
    "dot access and an empty slot": (DotSlots(a=1), DotSlots(a=2)),
    "dot access to a chain": (DotChain({"a": 1}), DotChain({"a": 2})),
    "an item named items": tuple(OwnNamespace(items=[n], keys=1, values=2) for n in (1, 2)),
    "arguments": (argparse.Namespace(lr=0.1), argparse.Namespace(lr=0.2)),
    "dtype": ({"dtype": np.dtype("float32")}, {"dtype": np.dtype(">f4")}),
    "dollar key": ({"$number": "1.0"}, 1.0),
}
SURROUNDINGS = {
    "alone": (lambda value: value, {}),
    "tensor": (lambda value: {"w": ONE, "v": value}, {"equal_nan": True}),
    "json": (lambda value: {"w": ONE, "v": value}, {"ignore_paths": ["/at"]}),
    "values": (lambda value: {"w": ONE, "v": value}, {"ignore_paths": ["/at"], "equal_nan": True}),
}


@pytest.mark.parametrize("where", SURROUNDINGS)
@pytest.mark.parametrize("case", DIFFERENT)
def test_what_a_conversion_could_lose_is_compared(case, where, baselines):
    wrap, rules = SURROUNDINGS[where]
    expected, actual = map(wrap, DIFFERENT[case])

    assert compare(expected, expected, **rules)
    assert compare(expected, actual, **rules).status == "mismatch"
    assert "MISMATCH" in compare(actual, expected, **rules).summary()
    baselines.write(expected, **rules)
    assert not baselines.check(actual, **rules)


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        (Attrs(1), {"x": 1}),
        (UserDict(x=1), {"x": 1}),
        (Model(x=1), {"x": 1}),
        (ModelOutput(ONE), {"logits": ONE}),
        (namedtuple("P", "x y")(1, 2), (1, 2)),
        ({10, 9, "a"}, frozenset(["a", 9, 10])),
        (np.ma.array([1, 2], mask=[0, 1]), np.ma.array([1, 3], mask=[0, 1])),
        (sparse.csc_array(np.tri(3)), sparse.dok_array(np.tri(3))),
        (sparse.coo_array(([1, 1, 0], ([0, 0, 1], [0, 0, 1]))), sparse.csr_array([[2, 0], [0, 0]])),
        (polars.Series([1.5]), np.array([1.5])),
        (pandas.Index(["a"]), ["a"]),
        ({"a": np.float32(1)}, {"a": 1}),
    ],
)
def test_one_value_in_two_forms_matches(expected, actual):
    assert compare(expected, actual)


@pytest.mark.parametrize("where", SURROUNDINGS)
def test_a_mapping_that_makes_items_of_attributes_is_left_as_it_is(where):
    class Growing(defaultdict):
        __getattr__ = defaultdict.__getitem__

    wrap, rules = SURROUNDINGS[where]
    value = Growing(list, a=1)
    assert compare(wrap(value), wrap({"a": 1}), **rules)
    assert list(value) == ["a"]


def test_reading_a_cached_property_changes_nothing():
    run = Run(1)
    assert run.name == "run-1"
    assert compare(Run(1), run)


def test_tolerances_reach_masked_arrays_and_sparse_matrices():
    masked = np.ma.array([1.0, np.nan], mask=[0, 1])
    for expected, actual in ((masked, masked + 1e-7), (huge_sparse(1.0), huge_sparse(1 + 1e-7))):
        assert compare(expected, actual, absolute=1e-6)
        assert not compare(expected, actual, absolute=1e-8)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (object(), "type object"),
        (metres(), "Quantity holds more than its values"),
        (scaled(ONE.view(SlottedArray), 2), "SlottedArray holds more than its values"),
        (pandas.MultiIndex.from_tuples([(1, 2)], names=["x", "y"]), "named levels"),
        (pyarrow.array([1], pyarrow.time64("ns")), "microseconds"),
        (pandas.Series([1]), "Series has labels"),
        (pandas.DataFrame({"a": [1]}), "DataFrame"),
        (np.zeros(1, [("x", int)]), "named fields"),
    ],
)
def test_the_rest_is_refused_by_name_unless_it_is_ignored(value, cause, baselines):
    value = {"w": ONE, "v": value}
    for report in (
        compare(value, value),
        compare(value, value, absolute=1),
        baselines.check(value, update=True),
    ):
        assert report.status == "error"
        assert cause in report.summary()
    baselines.write(value, ignore=["v"])


@pytest.mark.parametrize("value", [np.array(["a", "b"]), {"a", "b"}, Attrs("a")])
def test_ignore_leaves_out_a_container_by_its_own_name(value, baselines):
    assert compare({"w": ONE, "v": value}, {"w": ONE}, ignore=["v"])
    assert b'"a' not in baselines.write({"w": ONE, "v": value}, ignore=["v"]).read_bytes()


@pytest.mark.parametrize("value", [pandas.DataFrame({"a": ["sk-1"]}), object(), 1j, {"deep": [object()]}])
@pytest.mark.parametrize("path", ["/runs/0/v", "$..v"])
@pytest.mark.parametrize(("beside", "rules"), [(1, {}), (ONE, {}), (ONE, {"relative_l2": 1e-3})])
def test_an_ignored_path_excuses_what_is_refused(value, path, beside, rules, baselines):
    def run(n, **members):
        return {"runs": [{"n": n, "w": beside, **members}]}

    rules = {"ignore_paths": [path], **rules}
    assert compare(run(1, v=value), run(1), **rules)
    assert compare(run(1, v=value), run(2, v=value), **rules)["findings_total"] == 1
    refused = compare(run(1, v=value), run(1, v=value, u=object()), **rules)
    assert refused["first_difference"]["location"] == {"side": "actual", "path": "/runs/0/u"}
    assert b"sk-1" not in baselines.write(run(1, v=value), **rules).read_bytes()
    assert baselines.check(run(1, v=object()), **rules)
    assert baselines.check(run(2, v=value), **rules).status == "mismatch"


@pytest.mark.parametrize("beside", [1, ONE])
@pytest.mark.parametrize("tokens", [("sk-1", "sk-2"), (7351, 7352), (object(), object())], ids=range(3))
@pytest.mark.parametrize(
    "rules",
    [
        {"ignore_paths": ["$..token"]},
        {"ignore_paths": ["/user/token"]},
        {"ignore": ["*.token"]},
        {"ignore": ["user.token"], "allow_extra": ["$"]},
    ],
    ids=range(4),
)
def test_a_field_of_a_named_tuple_is_ignored_by_its_name(beside, tokens, rules, baselines):
    user = namedtuple("User", "n token")
    expected, actual = ({"user": user(beside, token)} for token in tokens)
    report = compare(expected, actual, **rules)
    assert report and "unused_rules" not in report["statistics"]
    assert compare({"user": [beside, tokens[0]]}, actual, **rules) or type(tokens[0]) is object
    changed = compare(expected, {"user": user(beside * 2, tokens[1])}, **rules)
    assert changed.status == "mismatch" and str(tokens[1]) not in changed.to_json()
    assert str(tokens[0]).encode() not in baselines.write(expected, **rules).read_bytes()
    assert baselines.check(actual, **rules)


def test_what_is_no_part_of_a_value_is_not_compared():
    run, model = Run(0), Cached(seed=0)
    run._lock, run._log, run._cache = threading.Lock(), logging.getLogger(), None
    assert run.name == model.name
    for value in (
        run,
        model,
        Headers(seed=0),
        ChainMap({}, {"seed": 0}),
        UserDict(seed=0),
        defaultdict(int, seed=0),
        scaled(OrderedDict(seed=0), {"version": 1}, "_metadata"),
    ):
        assert compare({"seed": 0}, value), value
    assert compare(os.environ, dict(os.environ))
    assert (
        compare(scaled(Run(0), object(), "_model"), Run(0))["first_difference"]["location"]["path"]
        == "/_model"
    )


def test_a_baseline_keeps_the_dtypes_of_numpy_numbers(baselines):
    path = baselines.write({"mean": np.float32(0.5), "rows": [np.int64(1), np.int64(2)]})
    assert '"mean": {"$type": "float32", "value": 0.5},' in path.read_text()
    assert baselines.check({"mean": 0.5, "rows": [1, 2]})
    wider = {"mean": np.float64(0.5), "rows": [1, 2]}
    assert baselines.check(wider)["first_difference"]["code"] == "dtype_mismatch"
    assert baselines.check(wider, allow_dtype_change=True)
    assert not baselines.check({"mean": 0.5, "rows": [1, np.int8(2)]}, allow_dtype_change=True)
    # Earlier releases stored them as plain numbers.
    path.write_text('{"mean": 0.5, "rows": [1, 2]}')
    assert baselines.check(wider)


@pytest.mark.parametrize("is_plain", [False, True])
def test_an_update_keeps_the_numpy_numbers_that_still_match(baselines, is_plain):
    rules = {"absolute": 0.1, "arrays": [{"path": "/ids", "match": "unordered"}], "ignore_paths": ["/at"]}
    kind = float if is_plain else np.float64
    baselines.write({"loss": kind(0.5), "steps": 1, "ids": [kind(1), kind(2)], "at": kind(1)}, **rules)
    value = {"loss": np.float64(0.53), "steps": 2, "ids": list(np.float64([2, 1])), "at": np.float64(2)}
    stored = json.loads(baselines.write(value, **rules).read_text())["value"]
    loss, *ids = ({"$type": "float64", "value": number} for number in (0.5, 1, 2))
    assert stored == {"loss": loss, "steps": 2, "ids": ids, "at": "<ignored>"}


def test_a_field_among_numbers_is_ignored_by_its_name():
    pin = namedtuple("Pin", "n pin")
    assert compare({"w": ONE, "a": pin(1, 2)}, {"w": ONE, "a": pin(1, 3)}, ignore=["a.pin"])
    assert not compare({"w": ONE, "a": pin(1, 2)}, {"w": ONE, "a": pin(2, 2)}, ignore=["a.pin"])


def test_a_lone_array_is_no_dict_of_one(baselines):
    array = ONE.astype(ml_dtypes.bfloat16)
    assert not compare(array, {"tensor": array})
    baselines.write(array)
    assert not baselines.check({"tensor": array})
