"""Files that real torch wrote, read without it."""

import argparse
import collections
import io
import json
import random
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import json_regress
from json_regress.plugin import Source
from json_regress_tensor.plugin import json_regress_redact
from json_regress_tensor.rules import TensorRules
from tests.mode_tensor.support import compare, compare_files, found, refusal
from tests.mode_tensor.test_redaction import SECRET, check_bundle

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
both_formats = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "older"])


def saved(value, zipped=True, **options):
    stream = io.BytesIO()
    torch.save(value, stream, _use_new_zipfile_serialization=zipped, **options)
    return stream.getvalue()


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch")

    def write(content, name="a.pt"):
        (folder / name).write_bytes(content)
        return folder / name

    return write


def refusal_of(path):
    return refusal(compare_files(path, path))


@st.composite
def views(draw):
    """Any view of a storage: sliced, transposed, expanded, conjugated or negated."""
    dtype = draw(st.sampled_from([torch.float32, torch.bfloat16, torch.uint16, torch.complex64]))
    shape = draw(st.lists(st.integers(0, 3), max_size=3))
    strides = [draw(st.integers(0, 6)) for _ in shape]
    storage = torch.arange(50).to(dtype)
    if dtype.is_complex:
        storage = storage * (1 + 2j)
    view = storage.as_strided(shape, strides, draw(st.integers(0, 5)))
    if dtype.is_complex:
        return draw(st.sampled_from([view, view.conj(), view.conj().imag]))
    return view


@settings(max_examples=60, deadline=None)
@given(view=views(), zipped=st.booleans(), protocol=st.integers(2, 5))
def test_a_file_holds_what_torch_saved(file, view, zipped, protocol):
    path = file(saved({"view": view}, zipped, pickle_protocol=protocol))

    assert compare(path, {"view": view})["status"] == "match"


@both_formats
def test_two_saves_into_one_file_are_refused(file, zipped):
    first = saved({"w": torch.ones(3)}, zipped)
    for rest in (first, saved({"w": torch.zeros(3)}, not zipped), b"\0"):
        assert "more than one value" in refusal_of(file(first + rest))


@pytest.mark.parametrize("name", ["scale", "weight"])
def test_the_public_attributes_of_a_state_dict_are_compared(file, name):
    def state(value):
        entries = collections.OrderedDict(weight=torch.ones(1))
        entries._metadata = value
        setattr(entries, name, value)
        return entries

    expected, actual = file(saved(state(1)), "one.pt"), file(saved(state(2)), "two.pt")
    assert compare_files(expected, actual)["findings_total"] == 1
    assert json_regress.compare(expected, state(1))


def repacked(content, change=lambda members: members, method=zipfile.ZIP_STORED):
    stream = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(stream, "w", method) as new:
        for name, data in change([(name, old.read(name)) for name in old.namelist()]):
            new.writestr(name, data)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda members: [*members, ("archive/data/7", b"1234")], "does not use the member 'data/7'"),
        (lambda members: [*members, ("archive/extra/notes", b"x")], "does not use"),
        (lambda members: [*members, ("other/data/0", b"1234")], "twice"),
        (lambda members: [(n, d + b"1234" if n.endswith("/0") else d) for n, d in members], "wrong size"),
        (lambda members: [(n, d + d if n.endswith(".pkl") else d) for n, d in members], "follows its pickle"),
    ],
)
def test_no_member_goes_unread(file, change, cause):
    assert cause in refusal_of(file(repacked(saved(torch.ones(1)), change)))


def test_a_file_without_checksums_is_read(file):
    torch.serialization.set_crc32_options(False)
    try:
        path = file(saved(torch.ones(2)))
    finally:
        torch.serialization.set_crc32_options(True)

    assert compare(path, np.ones(2, "f4"))["status"] == "match"


def test_a_file_from_a_big_endian_machine_is_read(file):
    swapped = {"archive/byteorder": b"big", "archive/data/0": np.arange(6, dtype=">f4").tobytes()}
    value = torch.arange(6.0).reshape(2, 3).T

    content = repacked(saved(value), lambda members: (dict(members) | swapped).items())

    assert compare(file(content), value)["status"] == "match"


def test_an_archive_that_was_packed_again_with_compression_is_read(file):
    value = {"w": torch.arange(5000.0).reshape(50, 100).T, "tail": torch.arange(9000)[4000:]}

    assert compare(file(repacked(saved(value), method=zipfile.ZIP_DEFLATED)), value)["status"] == "match"


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_numpy_values_and_random_states_are_compared(file, protocol):
    def state(seed):
        return {
            "python": random.Random(seed).getstate(),
            "numpy": np.random.RandomState(seed).get_state(),
            "cpu": torch.Generator().manual_seed(seed).get_state(),
            "best": np.float32(seed),
            "columns": np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3)),
            "milestones": collections.Counter([3, 3]),
        }

    expected = file(saved(state(0), pickle_protocol=protocol), "rng_state.pth")

    assert compare(expected, state(0))["status"] == "match"
    report = compare_files(expected, file(saved(state(1))))
    assert [name for _, name in found(report)] == ["best", "cpu", "numpy.1", "python.1"]


def sparse_forms(dense):
    batch = torch.stack([dense, 2 * dense])
    yield from (dense.to_sparse(), dense.to_sparse(1), dense.to_sparse_csr(), dense.to_sparse_csc())
    yield from (dense.to_sparse_bsr((2, 3)), dense.to_sparse_bsc((2, 3)), batch.to_sparse_csr())
    yield from (batch.to_sparse_bsc((2, 2)), batch.to_sparse_csr(dense_dim=1), (0 * dense).to_sparse_csr())
    yield torch.sparse_coo_tensor([[1, 0, 1]], [1.0, 2.0, 4.0], (3,))


@both_formats
def test_every_sparse_layout_gives_its_dense_values(file, zipped):
    dense = torch.arange(24.0).reshape(4, 6) * (torch.arange(24).reshape(4, 6) % 5 == 1)
    for sparse in sparse_forms(dense):
        assert compare(file(saved(sparse, zipped)), sparse.to_dense())["status"] == "match", sparse


def test_sparse_tensors_with_a_library_flag_each_keep_their_own_values(file):
    def flagged(*numbers):
        tensors = [torch.sparse_coo_tensor([[0]], [number], (2,)) for number in numbers]
        for tensor in tensors:
            tensor._is_hf_initialized = True
        return saved(tensors)

    report = compare_files(file(flagged(*[1.0] * 6), "e.pt"), file(flagged(*[1.0] * 4, 2.0, 2.0)))

    assert found(report) == [("numeric_mismatch", "4"), ("numeric_mismatch", "5")]


def test_a_large_sparse_tensor_is_not_made_dense(file):
    def sparse(last, side=20_000):
        return saved(torch.sparse_coo_tensor([[0, 19_999], [5, 19_998]], [1.0, last], (side, side)))

    paths = file(sparse(2.0), "e.pt"), file(sparse(3.0))
    tracemalloc.start()
    report = compare_files(*paths)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert [s["coordinate"] for s in report["first_difference"]["details"]["samples"]] == [[19_999, 19_998]]
    assert peak < 100e6
    assert "its indices and its values" in refusal_of(file(sparse(2.0, 10**6)))


def test_a_quantized_tensor_names_dequantize(file):
    value = {"q": torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8), "w": torch.ones(1)}
    path = file(saved(value))

    assert "dequantize()" in refusal_of(path)
    assert compare_files(path, path, ignore=["q"])["status"] == "match"


def test_a_dtensor_names_full_tensor(file):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    # One process needs no peers, and this backend opens no socket.
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        path = file(saved({"w": distribute_tensor(torch.ones(4), init_device_mesh("cpu", (1,)), [Shard(0)])}))
    finally:
        torch.distributed.destroy_process_group()

    assert "full_tensor()" in refusal_of(path)


@both_formats
def test_an_object_is_an_error_until_it_is_ignored(file, zipped):
    path = file(saved({"w": torch.ones(1), "args": argparse.Namespace(lr=1)}, zipped), "last.ckpt")

    assert "'args': it holds a pickled argparse.Namespace" in refusal_of(path)
    assert json_regress.compare_files(path, path, ignore=["args"]).status == "match"
    assert "never loaded" in refusal_of(file(saved(torch.nn.Linear(1, 1), zipped)))
    assert "dtype O8" in refusal_of(file(saved(np.array([{}]), zipped)))


def test_code_that_no_entry_holds_is_refused_too(file):
    tensor = torch.ones(1)
    tensor.note = argparse.Namespace()

    assert "and its note" in refusal_of(file(saved(tensor)))
    state = collections.OrderedDict(weight=torch.ones(1))
    state._metadata = tensor.note
    assert "argparse.Namespace" in refusal_of(file(saved(state)))


def checkpoint(folder, last, lr=0.1):
    folder.mkdir()
    shards = {"a": "pytorch_model-00001-of-00002.bin", "b": "pytorch_model-00002-of-00002.bin"}
    torch.save({"a": torch.ones(2)}, folder / shards["a"])
    torch.save({"b": torch.tensor([last])}, folder / shards["b"])
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    torch.save(argparse.Namespace(lr=lr), folder / "training_args.bin")
    return folder


def test_a_bin_index_is_followed_to_its_shards(tmp_path):
    expected, actual = checkpoint(tmp_path / "e", 1.0), checkpoint(tmp_path / "a", 1.5)
    index = "pytorch_model.bin.index.json"
    torch.save({"a": torch.ones(2), "b": torch.ones(1)}, tmp_path / "pytorch_model.bin")
    save_file({"a": torch.ones(2), "b": torch.ones(1)}, tmp_path / "model.safetensors")

    report = json_regress.compare_files(expected / index, actual / index).to_dict()

    assert found(report) == [("numeric_mismatch", "b")]
    assert json_regress.compare_files(expected, actual, absolute=0.5)
    assert json_regress.compare_files(expected / index, tmp_path / "model.safetensors")
    assert json_regress.compare_files(*[tmp_path / "pytorch_model.bin"] * 2).mode == "tensor"


def test_training_arguments_are_bytes_in_a_directory_and_refused_alone(tmp_path):
    expected, actual = checkpoint(tmp_path / "e", 1.0), checkpoint(tmp_path / "a", 1.0, lr=0.2)

    assert found(compare_files(expected, actual)) == [("file_mismatch", None)]
    assert "never loaded" in refusal(
        json_regress.compare_files(*[actual / "training_args.bin"] * 2).to_dict()
    )


def test_training_arguments_are_masked_in_a_bundle_that_still_replays(cli, tmp_path):
    checkpoint(tmp_path / "e", 1.0), checkpoint(tmp_path / "a", 1.5)
    run = cli("compare", "e", "a", "--rule", 'ignore_paths=["$..token"]', "--repro", "failure.json")
    assert run.code == 1 and "replay it" in run.out
    assert cli("replay", "failure.json").code == 1


def test_torch_is_not_imported(file):
    path = file(saved(torch.ones(1)))
    code = "import sys; sys.modules['torch'] = None; import json_regress; "
    code += "print(json_regress.compare_files(sys.argv[1], sys.argv[1]).status)"

    assert subprocess.check_output([sys.executable, "-c", code, path], text=True) == "match\n"


@both_formats
@settings(max_examples=150, deadline=None)
@given(at=st.integers(0, 900), byte=st.integers(0, 255))
def test_a_damaged_file_gives_a_verdict_or_a_clear_error(file, zipped, at, byte):
    value = {"w": torch.ones(2, 3).T, "s": torch.eye(2).to_sparse(), "n": np.ones(2), "lr": [0.1]}
    content = bytearray(saved(value, zipped))
    content[at % len(content)] = byte

    report = compare(file(bytes(content)), value)

    assert report["status"] != "error" or report["first_difference"]["code"] == "invalid_input"


@both_formats
def test_what_the_rules_leave_out_reaches_no_bundle(cli, tmp_path, zipped):
    for side, value in (("e", 1), ("a", 2)):
        (tmp_path / side).mkdir()
        # The compared tensor is a view of the storage that holds the secret.
        storage = torch.tensor([value, *SECRET.encode()], dtype=torch.uint8)
        model = {"w": storage[:1], "key": storage[1:], "note": SECRET, "half": torch.ones(2, 3).bfloat16().T}
        model |= {"groups": [{"lr": 0.1 * value, "name": "a", "fused": None, "params": []}]}
        (tmp_path / side / "t.pt").write_bytes(saved({"model": model, "token": SECRET}, zipped))

    check_bundle(cli, tmp_path, "t.pt", pointer="/model", ignore=["key", "note"])


def test_torch_loads_a_redacted_file(file):
    source = Source.from_path(
        "actual", file(saved({"w": torch.eye(2).bfloat16(), "key": SECRET, "run": "a"}))
    )

    stored = json_regress_redact(source, None, TensorRules(schema_version=1, mode="tensor", ignore=("key",)))

    loaded = torch.load(io.BytesIO(b"".join(stored.chunks)), weights_only=True)
    assert (loaded["w"].tolist(), loaded["key"].numel(), loaded["run"]) == ([[1, 0], [0, 1]], 0, "a")


def test_a_pointer_does_not_apply_to_a_lone_tensor(file):
    assert compare(file(saved(torch.ones(2))), np.ones(2, "f4"), pointer="/out")["status"] == "match"
