"""An ignore rule reaches into every part that holds its name, and passes no change it was not meant for."""

import dataclasses
import functools
import json
import random
import re

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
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
        assert (
            "would leave out the parameter 'h.weight'"
            in compare_files(*inputs, ignore_paths=[path]).summary()
        )
    assert compare_files(*files, ignore_paths=[path], ignore=["*.weight"])
    assert compare_files(*files, ignore_paths=["/h/weight"])


@pytest.mark.parametrize("given", [{"ignore": ["*"]}, {"ignore": ["a", "**"]}])
@pytest.mark.parametrize("beside", [1, np.ones(2)], ids=["plain", "arrays"])
def test_rules_that_ignore_every_member_are_refused(given, beside):
    report = compare({"a": "x", "b": beside}, {"a": "y", "b": beside}, **given)
    assert codes(report) == ["invalid_rules"]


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


@pytest.mark.parametrize(
    "tool",
    [
        re.compile("a"),
        random.Random(),
        np.random.default_rng(),
        np.random.RandomState(),
        Client,
        json,
        len,
        functools.partial(max, 1),
    ],
    ids=lambda tool: type(tool).__name__,
)
def test_a_tool_in_a_private_attribute_is_passed_over(tool):
    assert compare(client(tool), {"n": 1})
    assert not compare(client(tool), {"n": 2})
