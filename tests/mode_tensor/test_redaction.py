"""What the rules leave out of a tensor file reaches no bundle, and the bundle replays all the same."""

import base64
import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.mode_tensor.support import tensor
from tests.mode_tensor.test_memory_values import store

SECRET = "sk-0123456789abcdef"
SECRET_ARRAY = np.frombuffer(SECRET.encode(), np.uint8)


def holds_secret(value, key=""):
    """Whether the secret is anywhere in a bundle's JSON, as text or inside an embedded file."""
    if isinstance(value, dict):
        return any(holds_secret(member, name) for name, member in value.items())
    if key.endswith("base64"):
        return SECRET.encode() in base64.b64decode(value)
    return SECRET in json.dumps(value)


def check_bundle(cli, folder, name, **rules):
    """Compare `e/name` with `a/name`, which must differ, and check the bundle."""
    (folder / "rules.json").write_text(json.dumps({"schema_version": 1, "mode": "tensor", **rules}))

    run = cli("compare", f"e/{name}", f"a/{name}", "rules.json", "--repro", "bundle.json")

    assert run.code == 1, run
    assert not holds_secret(json.loads((folder / "bundle.json").read_text()))
    replayed = cli("replay", "bundle.json")
    assert replayed.code == 1, replayed
    assert "drift" not in (replayed.out + replayed.err).lower()


def write_npz(path, value):
    np.savez(path, w=np.full((2, 3), value, ">f4").T, key=SECRET_ARRAY, note=np.array([SECRET], "S"))


def write_safetensors(path, value):
    save_file({"w": np.full(2, value), "key": SECRET_ARRAY}, path, {"token": SECRET, "rank": str(value)})


def write_index(path, value):
    write_safetensors(path.with_name("1.safetensors"), value)
    weight_map = dict.fromkeys(["w", "key"], "1.safetensors")
    path.write_text(json.dumps({"metadata": {"token": SECRET, "rank": value}, "weight_map": weight_map}))


def write_json(path, value):
    path.write_text(json.dumps(tensor([value]) | {"key": SECRET, "scale": value}))


@pytest.mark.parametrize("in_directory", [False, True], ids=["files", "directories"])
@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("t.npz", write_npz),
        ("t.safetensors", write_safetensors),
        ("t.safetensors.index.json", write_index),
        ("t.json", write_json),
    ],
)
def test_ignored_tensors_and_metadata_reach_no_bundle(cli, tmp_path, name, write, in_directory):
    for side, value in (("e", 1.0), ("a", 2.0)):
        (tmp_path / side).mkdir()
        write(tmp_path / side / name, value)

    check_bundle(cli, tmp_path, "" if in_directory else name, ignore=["key", "note", "*.token"])


def test_a_tensor_that_is_ignored_under_its_new_name_reaches_no_bundle(cli, tmp_path):
    for side, name, value in (("e", "key", 1.0), ("a", "old", 2.0)):
        (tmp_path / side).mkdir()
        save_file({"w": np.full(2, value), name: SECRET_ARRAY}, tmp_path / side / "t.safetensors")

    check_bundle(cli, tmp_path, "t.safetensors", ignore=["key"], rename={"old": "key"})


@pytest.mark.parametrize("mode", ["tensor", "values"])
def test_a_part_of_a_stored_value_that_is_ignored_under_its_new_name_reaches_no_bundle(cli, tmp_path, mode):
    for side, name, value in (("e", "key", 1.0), ("a", "old", 2.0)):
        (tmp_path / side).mkdir()
        store(tmp_path / side, "t", {"w": np.full(2, value), name: SECRET_ARRAY})

    check_bundle(cli, tmp_path, "t.safetensors", mode=mode, ignore=["key"], rename={"old": "key"})


def test_what_lies_outside_the_pointer_reaches_no_bundle(cli, tmp_path):
    for side, value in (("e", 1.0), ("a", 2.0)):
        (tmp_path / side).mkdir()
        (tmp_path / side / "t.json").write_text(json.dumps({"key": SECRET, "out": [SECRET, tensor([value])]}))

    check_bundle(cli, tmp_path, "t.json", pointer="/out/1")
