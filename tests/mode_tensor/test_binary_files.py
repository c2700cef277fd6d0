"""Files that numpy and safetensors wrote, in every layout."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import json_regress
from json_regress_tensor.model import tensors
from tests.mode_tensor.support import (
    COMPLEX,
    WHOLE,
    compare,
    compare_files,
    dtype,
    found,
    refusal,
    safetensors_bytes,
)

INDEX = "model.safetensors.index.json"


def write_shards(folder, named, count):
    folder.mkdir()
    weight_map = {name: f"model-{index % count}.safetensors" for index, name in enumerate(named)}
    for shard in set(weight_map.values()):
        save_file({name: named[name] for name in named if weight_map[name] == shard}, folder / shard)
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": count}, "weight_map": weight_map}))
    return folder / INDEX


@pytest.mark.parametrize("label", [*WHOLE, "float16", "float32", "float64", *COMPLEX])
def test_npy_in_either_byte_order_and_either_layout(tmp_path, label):
    values = (np.arange(24).reshape(2, 3, 4) % 5).astype(label)
    changed = values.copy()
    changed[1, 0, 2] = 0
    np.save(tmp_path / "e.npy", values)
    np.save(tmp_path / "a.npy", np.asfortranarray(changed.astype(changed.dtype.newbyteorder(">"))))

    details = compare_files(tmp_path / "e.npy", tmp_path / "a.npy")["statistics"]

    assert (details["actual_dtype"], [s["coordinate"] for s in details["samples"]]) == (label, [[1, 0, 2]])


@pytest.mark.parametrize("shape", [(5000, 70), (70, 5000), (2, 3, 60_000), (30, 1, 40, 300)])
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_large_fortran_arrays_are_read_in_panels(tmp_path, monkeypatch, shape, save):
    monkeypatch.setattr(tensors, "_PANEL_BYTES", 1000)
    values = (np.arange(np.prod(shape)) % 1009).astype(np.int16).reshape(shape)
    changed = np.asfortranarray(values)
    changed.flat[[3, 200_000, values.size - 1]] = -1
    save(tmp_path / "e", values)
    save(tmp_path / "a", changed)

    details = compare_files(*tmp_path.glob("e.*"), *tmp_path.glob("a.*"))["first_difference"]["details"]

    assert [sample["index"] for sample in details["samples"]] == [3, 200_000, values.size - 1]


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_version_of_npy(tmp_path, version):
    with open(tmp_path / "e.npy", "wb") as file:
        np.lib.format.write_array(file, np.array(1.5), version)
    (tmp_path / "a.json").write_text('{"shape": [], "dtype": "float64", "data": [1.5]}')

    assert compare_files(tmp_path / "e.npy", tmp_path / "a.json")["status"] == "match"


def test_the_report_is_the_same_in_every_format(tmp_path):
    random = np.random.default_rng(0)
    expected = {
        "big": random.random((300, 1000), "f4"),
        "none": np.ones((0, 2)),
        "id": np.array(3),
        "é/x": random.random(300),
    }
    actual = {name: np.asarray(values * 2) for name, values in expected.items()}
    save_file(expected, tmp_path / "e.safetensors", {"format": "one"})
    save_file(actual, tmp_path / "a.safetensors", {"format": "another"})
    np.savez(tmp_path / "stored.npz", **actual)
    np.savez_compressed(tmp_path / "deflated.npz", **actual)
    shutil.copy(tmp_path / "a.safetensors", tmp_path / "unnamed")
    shutil.copy(tmp_path / "stored.npz", tmp_path / "archive.bin")
    others = [
        "a.safetensors",
        "stored.npz",
        "deflated.npz",
        "unnamed",
        "archive.bin",
        write_shards(tmp_path / "s", actual, 3),
    ]

    in_memory = compare(expected, actual)

    assert in_memory["findings_total"] == 3
    for other in others:
        assert compare_files(tmp_path / "e.safetensors", tmp_path / other) == in_memory


@pytest.mark.parametrize(
    ("code", "label", "data", "values"),
    [
        ("BF16", "bfloat16", b"\x80\x3f\x40\xc0", (1, -3)),
        ("F8_E4M3", "float8_e4m3fn", b"\x38\x7e", (1, 448)),
        ("F8_E5M2", "float8_e5m2", b"\x3c\x7b", (1, 57344)),
        ("F8_E4M3FNUZ", "float8_e4m3fnuz", b"\x40\x7f", (1, 240)),
        ("F8_E5M2FNUZ", "float8_e5m2fnuz", b"\x40\x7f", (1, 57344)),
        ("F8_E8M0", "float8_e8m0fnu", b"\x7f\x81", (1, 4)),
    ],
)
def test_narrow_floats_in_safetensors(tmp_path, code, label, data, values):
    width = dtype(label).itemsize
    header = {"w": {"dtype": code, "shape": [], "data_offsets": [0, width]}}
    (tmp_path / "e.safetensors").write_bytes(safetensors_bytes(header, data[:width]))
    (tmp_path / "a.safetensors").write_bytes(safetensors_bytes(header, data[width:]))

    details = compare_files(tmp_path / "e.safetensors", tmp_path / "a.safetensors")["first_difference"][
        "details"
    ]

    assert (details["actual_dtype"], details["worst"]["expected"], details["worst"]["actual"]) == (
        label,
        *values,
    )


def test_an_entry_without_numbers_is_an_error_until_it_is_ignored(tmp_path):
    path = tmp_path / "e.npz"
    np.savez(path, values=np.ones(2), labels=np.array(["cat"]))

    assert "'labels'" in refusal(compare_files(path, path))
    assert compare_files(path, path, ignore=["labels"])["status"] == "match"


def test_the_file_names_pick_the_mode(tmp_path):
    np.save(tmp_path / "e.npy", np.ones(2))
    (tmp_path / "a.json").write_text('{"shape": [2], "dtype": "float64", "data": [1, 2]}')
    index = write_shards(tmp_path / "s", {"w": np.ones(2)}, 1)

    assert json_regress.compare_files(tmp_path / "e.npy", tmp_path / "a.json").to_dict()["mode"] == "tensor"
    assert json_regress.compare_files(index, index).to_dict()["mode"] == "tensor"


def test_shards_give_the_same_bytes_for_any_number_of_jobs(tmp_path, cli):
    random = np.random.default_rng(1)
    expected = {f"h.{index}": random.random(10 + 5000 * (index % 4), "f4") for index in range(40)}
    expected |= {f"tiny.{index}": np.ones(1) for index in range(9000)}
    actual = expected | {name: expected[name] + 1 for name in ("h.3", "h.20", "tiny.8999")}
    sides = write_shards(tmp_path / "e", expected, 2), write_shards(tmp_path / "a", actual, 20)

    one, two = (cli("compare", *sides, "--format", "json", "--jobs", jobs) for jobs in (1, 2))

    np.savez(tmp_path / "a.npz", **actual)
    assert one.out == two.out == cli("compare", sides[0], "a.npz", "--format", "json", "--jobs", 2).out
    assert [name for _, name in found(one.json)] == ["h.3", "h.20", "tiny.8999"]


@pytest.mark.parametrize(
    ("change", "code", "cause"),
    [
        ({"b": None, "c": "model-1.safetensors"}, "invalid_input", "does not put there"),
        ({"c": "model-0.safetensors"}, "invalid_input", "does not hold"),
        ({"a": "model-1.safetensors", "b": "model-0.safetensors"}, "invalid_input", "does not put there"),
        ({"a": "../model-0.safetensors"}, "invalid_input", "out of its folder"),
        ({"a": "gone.safetensors"}, "io_error", "gone.safetensors"),
        ({"a": 1}, "invalid_input", "weight_map"),
    ],
)
def test_an_index_must_agree_with_its_shards(tmp_path, change, code, cause):
    index = write_shards(tmp_path / "s", {"a": np.ones(1), "b": np.ones(1)}, 2)
    weight_map = json.loads(index.read_text())["weight_map"] | change
    index.write_text(json.dumps({"weight_map": {name: shard for name, shard in weight_map.items() if shard}}))

    assert cause in refusal(compare_files(index, index), code)


def test_model_folders_compare_however_they_are_split_and_replay(tmp_path, cli):
    named = {"a": np.ones(3), "b": np.ones(3)}
    for side, shards, values in (("e", 1, named), ("a", 2, named | {"b": np.zeros(3)})):
        write_shards(tmp_path / side, values, shards)
        (tmp_path / side / "config.json").write_text(json.dumps({"dtype": "float64", "side": side}))
        (tmp_path / side / "logits.json").write_text(
            json.dumps({"shape": [], "dtype": "f", "data": [shards]})
        )

    first = cli("compare", "e", "a", "--rule", "mode=tensor", "--format", "json", "--repro", "failure.json")
    for side in "ea":
        shutil.rmtree(tmp_path / side)

    assert [(finding["code"], finding["location"]["file"]) for finding in first.json["findings"]] == [
        ("value_mismatch", "config.json"),
        ("numeric_mismatch", "logits.json"),
        ("numeric_mismatch", INDEX),
    ]
    assert cli("replay", "failure.json", "--format", "json").out == first.out
