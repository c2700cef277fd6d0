"""No part of a file goes uncompared: not its metadata, its other members, nor bytes that nothing uses."""

import gzip
import io
import json
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

import json_regress
from tests.mode_tensor.support import compare, compare_files, found, refusal, safetensors_bytes, tensor

WEIGHTS = {"a": np.ones(2, np.float32), "b": np.arange(3)}


def written(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(value if isinstance(value, str) else json.dumps(value))
    return path


def sharded(folder, index="model.safetensors.index.json", weights=WEIGHTS, metadata=None, **members):
    weight_map = {name: f"{name}.safetensors" for name in weights}
    path = written(folder / index, {**members, "weight_map": weight_map})
    for name, shard in weight_map.items():
        save_file({name: weights[name]}, folder / shard, metadata)
    return path


def test_safetensors_metadata_is_compared(tmp_path):
    expected, actual = tmp_path / "e.safetensors", tmp_path / "a.safetensors"
    save_file(WEIGHTS, expected, {"lora_alpha": "8", "format": "pt"})
    save_file(WEIGHTS, actual, {"lora_alpha": "64", "format": "np", "total_size": "32"})

    report = json_regress.compare_files(expected, actual, absolute=100)

    assert found(report) == [("value_mismatch", "__metadata__.lora_alpha")]
    assert 'expected "8"  actual "64"' in report.summary()
    for pattern in ("__metadata__.lora_alpha", "__metadata__.*", "__metadata__"):
        assert json_regress.compare_files(expected, actual, ignore=[pattern])
    save_file(WEIGHTS, actual)
    assert found(compare_files(expected, actual)) == [("missing_tensor", "__metadata__.lora_alpha")]


def test_metadata_is_not_held_against_a_side_that_cannot_have_it(tmp_path):
    save_file(WEIGHTS, tmp_path / "e.safetensors", {"lora_alpha": "8"})
    np.savez(tmp_path / "a.npz", **WEIGHTS)

    assert json_regress.compare_files(tmp_path / "e.safetensors", tmp_path / "a.npz")
    assert json_regress.compare(tmp_path / "e.safetensors", WEIGHTS)


def test_the_metadata_of_shards_is_that_of_one_file(tmp_path):
    index = sharded(tmp_path / "e", metadata={"lora_alpha": "8"}, note="only an index has this")
    save_file(WEIGHTS, tmp_path / "a.safetensors", {"lora_alpha": "8"})
    assert json_regress.compare_files(index, tmp_path / "a.safetensors")

    save_file({"b": WEIGHTS["b"]}, tmp_path / "e" / "b.safetensors", {"lora_alpha": "64"})
    report = compare_files(index, tmp_path / "a.safetensors")
    assert found(report) == [("value_mismatch", "__metadata__.lora_alpha")]


def test_the_metadata_of_an_index_is_compared_apart_from_bookkeeping(tmp_path):
    expected, actual = sharded(tmp_path / "e"), sharded(tmp_path / "a")
    for path, number in ((expected, 1), (actual, 2)):
        metadata = {"total_size": number, "total_parameters": number, "bits": number}
        written(path, json.loads(path.read_text()) | {"metadata": metadata, "scheme": [number]})

    assert [name for _, name in found(compare_files(expected, actual))] == [
        "__index__.bits",
        "__index__.scheme",
    ]


@pytest.mark.parametrize("name", ["model.safetensors.index.fp16.json", "index.json", "weights.JSON"])
def test_an_index_of_any_name_is_followed_to_its_shards(tmp_path, name):
    expected = sharded(tmp_path / "e", name)
    actual = sharded(tmp_path / "a", name, WEIGHTS | {"a": np.zeros(2, np.float32)})

    assert found(json_regress.compare_files(expected, actual)) == [("numeric_mismatch", "a")]
    report = json_regress.compare_files(expected.parent, actual.parent)
    # In a directory the shards of an index with an unusual name are compared one by one.
    file = name if "index" in name else "a.safetensors"
    assert [finding["location"] for finding in report["findings"]] == [
        {"file": file, "path": "", "tensor": "a"}
    ]


def test_a_document_with_another_kind_of_weight_map_is_json(tmp_path):
    path = written(tmp_path / "config.json", {"weight_map": {"cat": "heavy"}})

    assert json_regress.compare_files(path, path).mode == "json"


def scaled(tmp_path, expected, actual):
    """Two directories, each with an npy file and a JSON tensor that has these other members."""
    for side, members in (("e", expected), ("a", actual)):
        written(tmp_path / side / "q.json", tensor([1.0]) | members)
        np.save(tmp_path / side / "w.npy", np.ones(1))
    return tmp_path / "e", tmp_path / "a"


@pytest.mark.parametrize(
    ("expected", "actual", "code"),
    [
        ({"scale": 0.5}, {"scale": 99}, "value_mismatch"),
        ({"scale": {"axis": [0]}}, {"scale": {"axis": [1]}}, "value_mismatch"),
        ({"scale": 0.5}, {}, "missing_tensor"),
        ({}, {"scale": None}, "unexpected_tensor"),
    ],
)
def test_in_a_directory_the_members_beside_a_json_tensor_are_compared(tmp_path, expected, actual, code):
    folders = scaled(tmp_path, expected, actual)

    assert found(compare_files(*folders, absolute=1000)) == [(code, "scale")]
    assert json_regress.compare_files(*folders).status == "mismatch"
    assert compare_files(*folders, ignore=["scale"])["status"] == "match"


def test_other_members_are_compared_by_value_and_the_tensor_keeps_its_override(tmp_path):
    folders = scaled(tmp_path, {"scale": {"a": 0.5, "b": 2}}, {})
    written(folders[1] / "q.json", '{"scale":{"b":2,"a":5e-1},"shape":[1],"dtype":"float32","data":[1.5]}')

    assert compare_files(*folders)["status"] == "mismatch"
    assert compare_files(*folders, overrides=[{"match": "q.json", "absolute": 1}])["status"] == "match"


def test_a_tensor_that_was_asked_for_names_the_members_that_it_passes_over(tmp_path):
    expected, actual = scaled(tmp_path, {"scale": 0.5}, {"scale": 99})

    report = json_regress.compare_files(expected / "q.json", actual / "q.json", mode="tensor")

    assert report.status == "match"
    assert "scale" in report.summary()


@pytest.mark.parametrize(
    "label", ["torch.int64", "long", "INT64", "<i8", "u64", "tf.int64", "token", "qint32"]
)
def test_large_integers_are_told_apart_under_any_label(label):
    pair = tensor([1700000000000000001], label), tensor([1700000000000000100], label)

    assert compare(*pair)["first_difference"]["details"]["max_absolute_error"] == 99
    assert compare(pair[0], pair[0])["status"] == "match"


numbers = st.one_of(st.integers(2**53 - 2, 2**53 + 2), st.integers(-(2**70), 2**70), st.floats(-1e9, 1e9))


@given(st.lists(st.tuples(numbers, numbers), min_size=1, max_size=3), st.sampled_from([0, 9000]))
def test_values_under_an_unknown_label_match_only_if_equal(pairs, padding):
    expected, actual = ([*side, *[0.5] * padding] for side in zip(*pairs, strict=True))

    report = compare(tensor(expected, "token"), tensor(actual, "token"))

    assert report["statistics"]["mismatched"] == sum(e != a for e, a in pairs)


def test_an_unknown_label_is_not_taken_for_floating(tmp_path):
    def files(expected, actual, label):
        for side, number in (("e", expected), ("a", actual)):
            written(tmp_path / side / "t.json", f'{{"shape": [], "dtype": "{label}", "data": [{number}]}}')
        return tmp_path / "e", tmp_path / "a"

    assert "more digits" in refusal(compare_files(*files("90071992547409.93", "90071992547409.94", "money")))
    assert compare_files(*files("0.1", "0.10000000000000001", "money"))["status"] == "match"
    assert compare_files(*files(7, 8, "token"), absolute=1)["status"] == "mismatch"
    assert compare_files(*files(7, 8, "fp16"), absolute=1)["status"] == "match"
    assert compare_files(*files("true", "true", "torch.bool"))["status"] == "match"
    changed = compare(tensor([1], "token"), tensor([1], "float32"), allow_dtype_change=True)
    assert found(changed) == [("dtype_mismatch", None)]


def npz(stream=None, **arrays):
    stream = stream or io.BytesIO()
    np.savez(stream, **arrays)
    return stream


def without_first_member(content):
    stream = io.BytesIO(content)
    with zipfile.ZipFile(stream, "a") as archive:
        del archive.filelist[0]
        archive.writestr("run/", b"")
    return stream.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        npz(npz(w=np.ones(1)), w=np.zeros(1)).getvalue(),
        npz(w=np.ones(1)).getvalue() * 2,
        npz(w=np.ones(1)).getvalue() + b"\0",
        without_first_member(npz(v=np.ones(1), w=np.ones(1)).getvalue()),
    ],
    ids=["two saves", "two files joined", "a byte after", "a member that is not listed"],
)
def test_bytes_outside_an_archives_members_are_refused(tmp_path, content):
    (tmp_path / "a.npz").write_bytes(content)

    assert "more than one value" in refusal(compare_files(tmp_path / "a.npz", tmp_path / "a.npz"))


def test_an_archive_that_was_written_to_a_pipe_is_whole(tmp_path):
    class Pipe(io.BytesIO):
        def seek(self, *_):
            raise OSError

    (tmp_path / "a.npz").write_bytes(npz(Pipe(), **WEIGHTS).getvalue())

    assert json_regress.compare(tmp_path / "a.npz", WEIGHTS)


def test_an_unknown_field_of_a_safetensors_entry_is_refused(tmp_path):
    entry = {"dtype": "U8", "shape": [1], "data_offsets": [0, 1], "scale": 2}
    (path := tmp_path / "a.safetensors").write_bytes(safetensors_bytes({"w": entry}, b"x"))

    assert "scale" in refusal(compare_files(path, path))


@pytest.mark.parametrize("name", ["index.json", "weights.json", "model.index.json", "a.json.index.json"])
@pytest.mark.parametrize("entry", [{"mode": "json"}, {"absolute": 5}])
def test_rules_for_json_files_never_reach_an_index_of_any_name(tmp_path, name, entry):
    expected = sharded(tmp_path / "e", name)
    actual = sharded(tmp_path / "a", name, WEIGHTS | {"a": np.zeros(2, np.float32)})

    for sides in ((expected, actual), (expected.parent, actual.parent)):
        report = json_regress.compare_files(*sides, files=[{"match": "*.json", **entry}])
        assert [finding["code"] for finding in report["findings"]] == ["numeric_mismatch"]
        assert json_regress.compare_files(*sides, files=[{"match": "*.safetensors", "absolute": 5}])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize(("name", "pack"), [("weights.json", bytes), ("weights.json.gz", gzip.compress)])
def test_an_index_is_known_however_it_is_saved(tmp_path, encoding, name, pack):
    text = json.dumps({"weight_map": {"a": "parts/1.npz"}})
    for side, value in (("e", 1.0), ("a", 2.0)):
        (tmp_path / side / "parts").mkdir(parents=True)
        np.savez(tmp_path / side / "parts/1.npz", a=value)
        (tmp_path / side / name).write_bytes(pack(text.encode(encoding)))

    report = json_regress.compare_files(tmp_path / "e" / name, tmp_path / "a" / name)

    assert found(report) == [("numeric_mismatch", "a")]


def test_an_index_with_a_late_map_and_shards_in_a_folder_is_known(tmp_path):
    for side, value in (("e", 1.0), ("a", 2.0)):
        written(tmp_path / side / "w.json", {"notes": "x" * 100_000, "weight_map": {"a": "parts/1.npz"}})
        (tmp_path / side / "parts").mkdir()
        np.savez(tmp_path / side / "parts/1.npz", a=value)

    report = json_regress.compare_files(tmp_path / "e/w.json", tmp_path / "a/w.json")

    assert found(report) == [("numeric_mismatch", "a")]


def test_an_index_is_known_wherever_its_map_begins(tmp_path):
    notes = "x" * 100_000
    expected = sharded(tmp_path / "e", "weights.json", notes=notes)
    actual = sharded(tmp_path / "a", "weights.json", WEIGHTS | {"a": np.zeros(2, np.float32)}, notes=notes)

    assert found(json_regress.compare_files(expected, actual)) == [("numeric_mismatch", "a")]


def test_a_compressed_index_with_its_map_in_the_middle_and_shards_in_a_folder_is_known(tmp_path):
    index = {"before": "x" * 65_530, "weight_map": {"a": "parts/deep/1.npz"}, "after": "x" * 100_000}
    for side, value in (("e", 1.0), ("a", 2.0)):
        (tmp_path / side / "parts/deep").mkdir(parents=True)
        (tmp_path / side / "w.json.gz").write_bytes(gzip.compress(json.dumps(index).encode()))
        np.savez(tmp_path / side / "parts/deep/1.npz", a=value)

    report = json_regress.compare_files(tmp_path / "e/w.json.gz", tmp_path / "a/w.json.gz")

    assert found(report) == [("numeric_mismatch", "a")]
