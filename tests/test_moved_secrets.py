"""A secret that has moved to where its rule no longer selects it is neither stored nor shown."""

import base64
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import save_file

from tests.values.conftest import Baselines

SECRET = "sk-live-0123456789"
USER = {"n": 1, "token": SECRET}
MOVES = [{"user": [USER]}, {"data": {"user": USER}}, {"user": {"n": 1, "auth": {"token": SECRET}}}]


def holds_secret(path):
    text = path.read_bytes()
    embedded = (
        base64.b64decode(found)
        for found in re.findall(rb'"((?:[\w+/]{4}){8,}[\w+/=]{0,4})"', text)
        if len(found) % 4 == 0
    )
    return any(SECRET.encode() in each for each in (text, *embedded))


@pytest.mark.parametrize("moved", MOVES)
@pytest.mark.parametrize("rules", [{"ignore": ["user.token"]}, {"ignore_paths": ["/user/token"]}])
@pytest.mark.parametrize(
    "form", [dict, lambda value: value | {"w": np.ones(2)}, lambda value: pa.Table.from_pylist([value])]
)
def test_an_update_does_not_store_it(tmp_path, moved, rules, form):
    baselines = Baselines(tmp_path)
    path = baselines.write(form({"user": USER}), **rules)
    before = path.read_bytes()
    report = baselines.check(form(moved), update=True, **rules)
    # In a table, a name says nothing of the lists around it, so the rule may still select the token.
    assert ("in a new place" in report.summary() and path.read_bytes() == before) or (
        report and SECRET not in str(pq.read_table(path).to_pylist())
    )


def test_an_update_stores_a_namesake_while_the_ignored_member_is_still_there(tmp_path):
    baselines = Baselines(tmp_path)
    baselines.write({"id": 1}, ignore_paths=["/id"])
    path = baselines.write({"id": 2, "owner": {"id": 3}}, ignore_paths=["/id"])
    assert json.loads(path.read_text()) == {"id": "<ignored>", "owner": {"id": 3}}


@pytest.mark.parametrize("is_gone", [True, False])
@pytest.mark.parametrize(
    ("suffix", "save"), [(".safetensors", save_file), (".npz", lambda arrays, path: np.savez(path, **arrays))]
)
def test_an_update_does_not_copy_it_from_a_tensor_file(tmp_path, suffix, save, is_gone):
    baselines, path = Baselines(tmp_path / "baselines"), tmp_path / f"model{suffix}"
    before = {"w": np.ones(2), "user.token": np.arange(3)}
    save(before, path)
    baselines.write(path, ignore=["user.token"])
    save(({"w": np.ones(2)} if is_gone else before) | {"account.token": np.arange(3)}, path)
    report = baselines.check(path, update=True, ignore=["user.token"])
    assert "in a new place" in report.summary() if is_gone else report


def tensor(number):
    return {"shape": [], "dtype": "int64", "data": [number]}


def as_trajectory(members):
    seen = {"x": tensor(0), **{key: {"token": tensor(2)} if key == "auth" else tensor(1) for key in members}}
    step = {"episode_id": "e", "step": 0, "reward": 0, "terminated": True, "truncated": False}
    return [step | {"observation": seen, "action": tensor(0), "next_observation": {"x": tensor(0)}}]


@pytest.mark.parametrize("is_gone", [True, False])
@pytest.mark.parametrize(
    ("form", "rules"),
    [
        (lambda members: pa.Table.from_pylist([{"n": 1, **members}]), {"ignore": ["token"]}),
        (
            lambda members: [{"input_ids": [1], "labels": [1], **members}],
            {"mode": "sft", "ignore": ["token"]},
        ),
        (as_trajectory, {"mode": "trajectory", "ignore": ["observation/token"]}),
    ],
)
def test_an_update_is_refused_only_if_the_ignored_member_is_gone(tmp_path, form, rules, is_gone):
    baselines = Baselines(tmp_path / "baselines")
    baselines.write(form({"token": SECRET}), **rules)
    members = {"auth": {"token": "other"}} | ({} if is_gone else {"token": SECRET})
    assert not baselines.check(form(members), repro=tmp_path / "bundles", **rules)
    assert not (is_gone and any((tmp_path / "bundles").iterdir()))
    report = baselines.check(form(members), update=True, **rules)
    assert "in a new place" in report.summary() if is_gone else report


@pytest.mark.parametrize("has_moved", [True, False])
def test_no_bundle_of_a_table_holds_it(cli, tmp_path, has_moved):
    actual = MOVES[2] if has_moved else {"user": USER | {"n": 2}, "page": {"token": "next"}}
    for name, row in (("e", {"user": USER}), ("a", actual)):
        pq.write_table(pa.Table.from_pylist([row]), tmp_path / f"{name}.parquet")
    run = cli("compare", "e.parquet", "a.parquet", '--rule=ignore=["user.token"]', "--repro=bundle.json")
    assert (tmp_path / "bundle.json").exists() != has_moved
    assert ("in a new place" in run.out + run.err) == has_moved


@pytest.mark.parametrize("moved", [[USER], {"hub": USER}])
@pytest.mark.parametrize(
    "rule", ['ignore=["__metadata__.cfg.token"]', 'ignore_paths=["/__metadata__/cfg/token"]']
)
def test_metadata_does_not_show_it(cli, tmp_path, moved, rule):
    for name, config in (("e", USER), ("a", moved)):
        save_file({"w": np.ones(2)}, tmp_path / f"{name}.safetensors", {"cfg": json.dumps(config)})
    run = cli(
        "compare", "e.safetensors", "a.safetensors", "--rule", rule, "--report=out.json", "--repro=out.bundle"
    )
    assert run.code != 0 and SECRET not in run.out + run.err
    assert (tmp_path / "out.json").exists() and not any(map(holds_secret, tmp_path.glob("out.*")))


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_a_dataset_hides_it_in_the_text_of_a_tool_call(cli, tmp_path, suffix):
    def rows(n):
        arguments = json.dumps({"n": n, "token": SECRET})
        return [{"input_ids": [1, 2], "labels": [1, 2], "arguments": arguments, "calls": [arguments]}]

    rules = {"mode": "sft", "ignore_paths": ["$..token"]}
    baselines = Baselines(tmp_path / "baselines")
    assert not holds_secret(baselines.write(rows(1), **rules))
    assert baselines.check(rows(2), **rules).status == "mismatch"
    for name, n in (("e", 1), ("a", 2)):
        if suffix == ".jsonl":
            (tmp_path / f"{name}.jsonl").write_text(json.dumps(rows(n)[0]) + "\n")
        else:
            pq.write_table(pa.Table.from_pylist(rows(n)), tmp_path / f"{name}.parquet")
    run = cli(
        "compare",
        f"e{suffix}",
        f"a{suffix}",
        "--rule=mode=sft",
        '--rule=ignore_paths=["$..token"]',
        "--repro=out.json",
    )
    assert run.code == 1 and SECRET not in run.out and not holds_secret(tmp_path / "out.json")
