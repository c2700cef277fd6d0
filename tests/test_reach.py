"""An ignore rule reaches into every part that holds its name, and passes no change it was not meant for."""

import collections
import dataclasses
import functools
import io
import json
import random
import re
import time
import typing

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pydantic
import pydantic.v1
import pytest
from safetensors.numpy import save_file

from json_regress import compare, compare_files
from tests.core.support import rules, write
from tests.test_secrets import SECRET, SECRET_NUMBER, assert_kept_secret
from tests.values.conftest import Baselines

TOKEN = {"ignore_paths": ["$..token"]}


def codes(report):
    return [finding["code"] for finding in report["findings"]]


@pytest.fixture
def models(tmp_path):
    """Two folders with the same weights, in whose config and table only `rope_theta` differs."""
    for side, theta in (("e", SECRET + "e"), ("a", SECRET + "a")):
        write(tmp_path, {f"{side}/config.json": {"n": 1, "rope_theta": theta}})
        write(tmp_path, {f"{side}/runs.csv": f"n,rope_theta\n1,{theta}\n"})
        save_file({"h.weight": np.ones(2), "n": np.ones(2)}, tmp_path / side / "model.safetensors")
    return tmp_path / "e", tmp_path / "a"


@pytest.mark.parametrize(
    ("given", "files"),
    [
        ({"ignore": ["*rope*"]}, ["config.json"]),
        ({"mode": "tensor", "ignore": ["rope_theta"]}, ["config.json", "runs.csv"]),
        ({"mode": "json", "ignore_paths": ["/rope_theta"]}, ["runs.csv"]),
        ({"ignore": ["rope_theta"]}, []),
        ({"ignore_paths": ["$..rope_theta"]}, []),
        ({"mode": "tensor", "files": [{"match": "**", "ignore": ["*rope*"]}]}, []),
    ],
)
def test_a_rule_for_one_mode_neither_passes_nor_shows_a_change_in_another(models, given, files):
    report = compare_files(*models, **given)
    assert report.status == ("mismatch" if files else "match")
    assert [finding["location"]["file"] for finding in report["findings"]] == files
    assert codes(report) == ["ignored_difference"] * len(files)
    assert ("move the rule to a `files` entry" in report.summary()) == bool(files)
    assert SECRET not in report.to_json()


def test_such_a_change_is_in_no_output(models, tmp_path):
    assert assert_kept_secret(tmp_path, "e", "a", rules("tensor", ignore=["*rope*"]), bundled=False).code == 1


def test_a_path_for_the_named_mode_fails_no_equal_file_of_another(models):
    assert compare_files(models[0], models[0], mode="json", ignore_paths=["/n/0", "$..weight"])


@pytest.mark.parametrize("rule", ['ignore = ["rope_theta"]', 'ignore_paths = ["$..rope_theta"]'])
@pytest.mark.parametrize("options", [[], ["--rule", "mode=tensor"]], ids=["no mode", "a run's mode"])
def test_what_a_project_ignores_holds_for_every_file(models, tmp_path, cli, rule, options):
    write(tmp_path, {"pyproject.toml": f"[tool.json-regress]\n{rule}"})
    run = cli("compare", "e", "a", *options)
    assert run.code == 0, run.out


@pytest.mark.parametrize("path", ["$..weight", "$.*.weight"])
def test_a_path_does_not_leave_out_the_weights_of_a_model(models, path):
    files = [folder / "model.safetensors" for folder in models]
    for inputs in (models, files):
        assert "would leave out the array 'h.weight'" in compare_files(*inputs, ignore_paths=[path]).summary()
    assert compare_files(*files, ignore_paths=[path], ignore=["*.weight"])
    assert compare_files(*files, ignore_paths=["/h/weight"])


@pytest.mark.parametrize("name", ["attn.in_proj_weight", "params/dense/w", "h.0.qweight"])
def test_a_path_leaves_out_an_array_of_any_name_only_from_its_start(tmp_path, name):
    files = [tmp_path / f"{side}.npz" for side in (0, 1)]
    for side, file in enumerate(files):
        np.savez(file, **{name: np.full((2, 2), side), "n": np.ones(2), "run.at": np.array(side)})
    first, *_, last = re.split("[./]", name)
    assert codes(compare_files(*files, ignore_paths=[f"$..{last}", "$..at"])) == ["invalid_rules"]
    assert compare_files(*files, ignore_paths=[f"$.{first}..{last}", "$..at"])


@pytest.mark.parametrize(
    "given",
    [
        {"ignore": ["*"]},
        {"ignore": ["a", "**"]},
        {"ignore": ["?*"]},
        *({"ignore_paths": [path]} for path in ("", "$", "$.*", "$..*")),
    ],
)
@pytest.mark.parametrize("tolerance", [{}, {"absolute": 1}])
@pytest.mark.parametrize("beside", [1, np.ones(2)], ids=["plain", "arrays"])
def test_rules_that_ignore_every_member_are_refused(given, tolerance, beside):
    report = compare({"a": "x", "b": beside}, {"a": "y", "b": beside}, **given, **tolerance)
    assert codes(report) == ["invalid_rules"]


@pytest.mark.parametrize("path", ["", "$..*"])
@pytest.mark.parametrize("value", [np.ones(2), pa.table({"a": [1]})], ids=["tensor", "table"])
def test_a_path_to_everything_is_refused_where_names_are_flat(path, value):
    assert codes(compare(value, value, ignore_paths=[path])) == ["invalid_rules"]


def test_each_of_many_globs_keeps_to_its_own_names():
    globs = [f"k{n}.*.v" for n in range(200)] + ["k?x", "*_at"]
    expected = {f"k{n}": {"w": {"v": 0, "at": 0, "seen_at": 0}} for n in range(201)} | {"k1x": 0}
    actual = {f"k{n}": {"w": {"v": 1, "at": int(n == 7), "seen_at": 1}} for n in range(201)} | {"k1x": 1}
    findings = compare(expected, actual, ignore=globs)["findings"]
    assert [finding["location"]["path"] for finding in findings] == ["/k200/w/v", "/k7/w/at"]


def test_metadata_alone_is_no_comparison(tmp_path):
    for n in (0, 1):
        save_file({"w": np.full(2, n)}, tmp_path / f"{n}.safetensors", {"run": "a"})
    assert codes(compare_files(*sorted(tmp_path.iterdir()), ignore=["w*"])) == ["invalid_rules"]


def test_rules_that_still_check_something_are_taken(models):
    assert compare({"at": 1}, {"at": 2}, ignore_paths=["/at"])
    assert not compare({"at": 1}, {"at": 2, "new": 3}, ignore_paths=["/at"])
    any_list = {"ignore_paths": ["$[*]"], "matchers": [{"path": "", "type": "array"}]}
    assert compare([1], [2, 3], **any_list) and not compare([1], {}, **any_list)
    whole_file = compare_files(*models, files=[{"match": "*.json", "ignore_paths": [""]}])
    assert "name it in `ignore_files`" in whole_file.summary()


@pytest.mark.parametrize("path", ["$..*", "$.run..*"])
def test_a_tolerance_for_everything_spares_training_settings(path):
    expected, actual = (
        {"run": {"loss": n, "steps": 1, "lr": n, "param_groups": [{"momentum": n}]}} for n in (1e-5, 5e-5)
    )

    def failing(*entries):
        report = compare(expected, actual, tolerances=list(entries))
        return [finding["location"]["path"].rpartition("/")[2] for finding in report["findings"]]

    blanket = {"path": path, "absolute": 1e-4}
    assert failing(blanket) == ["lr", "momentum"]
    assert failing(blanket | {"relative": 0.9}) == ["momentum"]
    named = ({"path": each, "absolute": 1e-4} for each in ("/run/lr", "$.run.param_groups..*"))
    assert failing(blanket, *named) == []
    summary = compare(expected, actual, tolerances=[blanket]).summary()
    assert "does not reach lr" in summary and "selects a container" not in summary


def test_an_override_reaches_a_nested_list_in_mode_tensor():
    expected, actual = ({"x": np.ones(2), "w": [[1.0, 2.0], [3.0, n]]} for n in (4.0, 4.5))
    assert not compare(expected, actual, absolute=1, overrides=[{"match": "w", "absolute": 0.1}])
    report = compare(expected, actual, overrides=[{"match": "w", "absolute": 1}])
    assert report and report.mode == "tensor" and "unused_rules" not in report["statistics"]


@pytest.mark.parametrize("ignore", [[], ["log"]])
def test_an_override_of_a_list_holds_beside_an_ignored_container(ignore):
    expected, actual = ({"w": [np.full(2, n)], "log": {"at": 1}} for n in (4.0, 4.5))
    assert not compare(expected, actual, absolute=1, overrides=[{"match": "w"}], ignore=ignore)
    assert compare(expected, actual, overrides=[{"match": "w", "absolute": 1}], ignore=ignore)


def test_json_in_the_text_of_safetensors_metadata(tmp_path):
    for name, n in (("e", 1), ("same", 1), ("a", 2)):
        config = json.dumps({"n": n, "hub": {"token": SECRET + name}})
        save_file({"w": np.ones(1)}, tmp_path / f"{name}.safetensors", {"config": config, "note": "[draft"})
    assert compare_files(tmp_path / "e.safetensors", tmp_path / "same.safetensors", **TOKEN)
    assert assert_kept_secret(tmp_path, "e.safetensors", "a.safetensors", rules("tensor", **TOKEN)).code == 1


def maps(n, token=SECRET):
    return pa.array([[("n", str(n)), ("token", token)]], pa.map_(pa.string(), pa.string()))


def test_a_key_of_a_map_in_an_arrow_array(tmp_path):
    assert compare({"tags": maps(1)}, {"tags": maps(1, "other")}, **TOKEN)
    assert not compare({"tags": maps(1)}, {"tags": maps(1, "other")})
    for actual in ({"tags": maps(2, "other")}, {"tags": None}):
        report = compare({"tags": maps(1)}, actual, **TOKEN)
        assert report.status == "mismatch" and SECRET not in report.to_json()
    assert SECRET.encode() not in Baselines(tmp_path / "b").write({"tags": maps(1)}, **TOKEN).read_bytes()


def test_a_key_of_a_map_in_a_table_is_refused():
    tables = [pa.table({"id": [1], "tags": maps(n)}) for n in (1, 2)]
    report = compare(*tables, **TOKEN)
    assert codes(report) == ["invalid_rules"] and SECRET not in report.to_json()
    assert compare(*tables, ignore=["tags"], **TOKEN)


@pytest.mark.parametrize("suffix", [".parquet", ".arrow"])
def test_the_metadata_of_a_table_is_not_stored(tmp_path, suffix):
    table = pa.table({"n": [1]}, metadata={"run": json.dumps({"token": SECRET})})
    save = pyarrow.parquet.write_table if suffix == ".parquet" else pyarrow.feather.write_feather
    save(table, file := tmp_path / f"table{suffix}")
    baselines = Baselines(tmp_path / "baselines")
    assert SECRET.encode() not in baselines.write(file, **TOKEN).read_bytes()
    assert baselines.check(file, **TOKEN)


def test_a_part_of_a_member_beside_a_json_tensor_is_refused(tmp_path):
    for n, side in enumerate("ea"):
        tensor = {"shape": [1], "dtype": "int64", "data": [1], "run": {"n": n, "token": SECRET}}
        write(tmp_path, {f"{side}/a.json": tensor})
    report = compare_files(tmp_path / "e", tmp_path / "a", mode="tensor", **TOKEN)
    assert codes(report) == ["invalid_rules"] and SECRET not in report.to_json()


def test_a_field_of_a_structured_array_gets_into_no_bundle(tmp_path):
    np.savez(tmp_path / "e.npz", w=np.ones(1), users=np.array([(SECRET_NUMBER,)], [("token", "i8")]))
    assert_kept_secret(tmp_path, "e.npz", "e.npz", rules("tensor", **TOKEN), SECRET_NUMBER, bundled=False)


@dataclasses.dataclass
class Client:
    n: int


def client(private):
    value = Client(1)
    value._private = private
    return value


def test_private_text_is_compared_as_a_digest(tmp_path):
    report = compare(client({"key": SECRET}), client({"key": "other"}))
    assert report.status == "mismatch" and SECRET not in report.to_json()
    baselines = Baselines(tmp_path / "baselines")
    assert SECRET.encode() not in baselines.write(client(SECRET)).read_bytes()
    assert baselines.check(client(SECRET))


def test_a_private_integer_is_a_digest_and_a_float_keeps_its_tolerance():
    report = compare(client([SECRET_NUMBER]), client([SECRET_NUMBER + 1]))
    assert report.status == "mismatch" and str(SECRET_NUMBER) not in report.to_json()
    assert compare(client(0.5), client(0.51), absolute=0.1)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: re.compile("ab"[n]),
        lambda n: re.compile("a", [0, re.IGNORECASE][n]),
        random.Random,
        np.random.default_rng,
        np.random.RandomState,
        [Client, dict].__getitem__,
        [json, re].__getitem__,
        [len, codes].__getitem__,
        lambda n: functools.partial(max, n, key=abs),
    ],
)
def test_a_tool_in_a_private_attribute_is_compared(make):
    assert compare(client(make(0)), client(make(0)))
    assert compare(client(make(0)), client(make(1))).status == "mismatch"


class Response(pydantic.BaseModel):
    n: int = 1

    @functools.cached_property
    def _doubled(self):
        return 2 * self.n


def test_a_private_attribute_that_a_pydantic_model_does_not_declare_is_compared():
    expected, actual = Response(), Response()
    assert actual._doubled == 2 and compare(expected, actual)
    expected._request_id, actual._request_id = SECRET, "other"
    report = compare(expected, actual)
    assert report.status == "mismatch" and SECRET not in report.to_json()
    assert compare(expected, actual, ignore_paths=["/_request_id"])


class Page(pydantic.BaseModel, extra="allow"):
    data: list[int]
    more: bool = False

    def __iter__(self):
        return iter(self.data)


def test_a_model_is_compared_by_its_fields_however_it_iterates():
    assert compare(Page(data=[1]), {"data": [1], "more": False})
    assert codes(compare(Page(data=[]), Page(data=[], more=True))) == ["value_mismatch"]


def test_an_attribute_does_not_hide_an_extra_member_of_its_name():
    expected, actual = Page(data=[], _id=1), Page(data=[], _id=2)
    assert codes(compare(expected, actual)) == ["value_mismatch"]
    expected._id = actual._id = 3
    assert codes(compare(expected, actual)) == ["invalid_input"]


class Lazy(pydantic.BaseModel):
    """As with a database row after a commit, the field is not in the instance until it is read."""

    n: int

    def __getattr__(self, name):
        return self._sa_instance_state() if name == "n" else super().__getattr__(name)


def lazy(n):
    row = Lazy.model_construct()
    vars(row)["_sa_instance_state"] = lambda: 6 // n
    return row


def test_a_field_that_loads_on_demand_is_read():
    assert compare(Page.model_construct(), {"more": False})
    assert codes(compare(lazy(2), lazy(3))) == ["value_mismatch"]
    assert "raised ZeroDivisionError" in compare(lazy(0), lazy(0)).summary()


class Older(pydantic.v1.BaseModel):
    n: int
    _key: str = pydantic.v1.PrivateAttr(None)


def test_a_model_of_pydantic_1_is_taken():
    expected, actual = Older(n=1), Older(n=1)
    assert compare(expected, {"n": 1}) and not compare(expected, Older(n=2))
    expected._key, actual._key = "a", "b"
    assert codes(compare(expected, actual)) == ["value_mismatch"]


class Open(pydantic.v1.BaseModel, extra="allow"):
    pass


Item = typing.TypeVar("Item")


@dataclasses.dataclass
class Box(typing.Generic[Item]):
    item: Item


def box_with(**attributes):
    box = Box[int](1)
    vars(box).update(attributes)
    return box


@pytest.mark.parametrize("make", [Open, box_with])
def test_an_attribute_between_double_underscores_is_compared(make):
    assert compare(make(__type__="a"), make(__type__="a"))
    assert codes(compare(make(__type__="a"), make(__type__="b"))) == ["value_mismatch"]
    assert compare(make(item=1), {"item": 1})


def scaled(function, factor=2):
    return functools.wraps(function)(lambda: factor * function())


@scaled
def doubled():
    return 1


def test_a_wrapper_is_known_by_its_name_only_if_that_leads_to_it():
    assert compare(box_with(_f=doubled), box_with(_f=doubled))
    report = compare(box_with(_f=scaled(doubled, 3)), box_with(_f=scaled(doubled, 4)))
    assert report["first_difference"]["code"] == "invalid_input"


def test_a_function_is_not_taken_for_its_decorated_self():
    report = compare(box_with(_f=doubled), box_with(_f=doubled.__wrapped__))
    assert report["first_difference"]["code"] == "invalid_input"


@functools.cache
def cached():
    return 1


@pytest.mark.parametrize("function", [cached, np.mean, np.linalg.norm])
def test_a_function_of_another_class_is_known_by_its_name(function):
    assert compare(box_with(_f=function), box_with(_f=function))
    assert codes(compare(box_with(_f=function), box_with(_f=np.sum))) == ["value_mismatch"]


def test_two_local_functions_of_one_name_do_not_match():
    def activation(is_linear):
        if is_linear:

            def apply(x):
                return x
        else:

            def apply(x):
                return max(x, 0)

        return apply

    expected, actual = box_with(_f=activation(True)), box_with(_f=activation(False))
    assert compare(expected, actual)["first_difference"]["code"] == "invalid_input"
    assert compare(expected, actual, ignore_paths=["/_f"])


class Layered(collections.ChainMap):
    pass


@pytest.mark.parametrize("kind", [collections.ChainMap, Layered])
def test_a_chain_map_is_its_items_and_its_attributes(kind):
    layered = kind({"a": 1}, {"a": 0, "b": 2})
    assert compare(layered, {"a": 1, "b": 2})
    assert compare(layered, kind({"a": 1}, {"b": "sk-1"}), ignore_paths=["/b"])
    layered.score = 0.5
    assert codes(compare(layered, {"a": 1, "b": 2, "score": 0.5})) == ["type_mismatch"]
    assert compare(layered, {"a": 1, "b": 2, "score": {"(attribute)": 0.5}})


def test_a_tuple_with_fields_past_its_elements_is_refused():
    plain, zoned = time.struct_time((1,) * 9), time.struct_time((1,) * 9 + ("CET", 3600))
    assert compare([plain, tuple(zoned)], [plain, plain])
    assert "(tm_zone, tm_gmtoff)" in compare([plain, zoned], [plain, plain]).summary()


def class_with(scale):
    class Scaled:
        factor = scale

    return Scaled


@pytest.mark.parametrize(
    "tool",
    [
        lambda: 0,
        [].append,
        json.JSONEncoder().encode,
        io.StringIO("a"),
        class_with(2),
        collections.namedtuple("Made", "x"),
    ],
)
def test_a_tool_that_its_name_does_not_describe_is_refused(tool):
    assert codes(compare(client(tool), client(tool))) == ["invalid_input"]
    assert compare(client(tool), client(tool), ignore_paths=["/_private"])


def call(n, padding=""):
    return json.dumps({"n": n, "padding": padding, "auth": [{"token": SECRET}]})


@pytest.mark.parametrize("given", [TOKEN, {"ignore": ["*.token"]}])
@pytest.mark.parametrize(
    "make",
    [
        lambda text: {"arguments": text},
        lambda text: {"arguments": json.dumps({"twice": text})},
        lambda text: {"arguments": text, "w": np.ones(2)},
        lambda text: [{"arguments": text, "w": np.ones(2)}],
        lambda text: pa.table({"arguments": [text]}),
        lambda text: pa.table({"calls": [[{"arguments": text}]]}),
    ],
)
def test_json_text_with_an_ignored_member_is_compared_but_not_shown_or_stored(tmp_path, make, given):
    assert compare(make(call(1)), make(call(1)), **given)
    for actual in (call(2), call(1, "x" * 5000), "x" * 5000, None):
        report = compare(make(call(1)), make(actual), **given)
        assert report.status == "mismatch" and SECRET not in report.to_json()
    harmless = compare(make('{"n": "one"}'), make('{"n": "two"}'), **given)
    assert "two" in harmless.to_json()
    baselines = Baselines(tmp_path)
    if report := baselines.check(make(call(1)), update=True, **given):
        assert baselines.check(make(call(1)), **given) and not baselines.check(make(call(2)), **given)
    else:
        assert "holds JSON of which the rules ignore a part" in report.summary()
    assert not any(SECRET.encode() in file.read_bytes() for file in tmp_path.iterdir())


@pytest.mark.parametrize("suffix", [".json", ".parquet"])
def test_json_text_with_an_ignored_member_is_in_no_output(tmp_path, suffix):
    for n, side in enumerate("ea"):
        record = {"same": [call(0)], "changed": [call(n)]}
        write(tmp_path, {f"{side}.json": record})
        pyarrow.parquet.write_table(pa.table(record), tmp_path / f"{side}.parquet")
    given = {"schema_version": 1, **TOKEN}
    assert (
        assert_kept_secret(tmp_path, f"e{suffix}", f"a{suffix}", given, bundled=suffix == ".json").code == 1
    )
