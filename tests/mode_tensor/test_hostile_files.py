"""A file that is cut, lies or holds a pickle is refused, and damage never passes as a match."""

import io
import json
import os
import pickle
import struct
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from json_regress_tensor.compare import run as mode
from json_regress_tensor.formats import archives
from tests.mode_tensor.support import compare, compare_files, refusal, safetensors_bytes, tensor

VALUES = {"w": np.arange(400, dtype=np.float32).reshape(20, 20), "id": np.arange(3)}


def saved(save, *arrays, **named):
    stream = io.BytesIO()
    save(stream, *arrays, **named)
    return stream.getvalue()


def npy(header, data=b""):
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header.encode() + data


def archive(members, method=zipfile.ZIP_DEFLATED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", method) as file:
        for name, data in members:
            file.writestr(name, data)
    return stream.getvalue()


def claiming(data, size):
    """An archive whose directory gives its last member another size."""
    at = data.rindex(b"PK\1\2") + 24
    return data[:at] + struct.pack("<I", size) + data[at + 4 :]


def entry(begin, end, shape=(1,), code="U8"):
    return {"dtype": code, "shape": shape, "data_offsets": [begin, end]}


ONE = saved(np.save, np.ones(1))
HUGE = npy("{'descr': '<f8', 'fortran_order': False, 'shape': (1000000000000,)}")
GOOD = {
    "a.npy": saved(np.save, VALUES["w"][:2]),
    "stored.npz": saved(np.savez, **VALUES),
    "deflated.npz": saved(np.savez_compressed, **VALUES),
    "a.safetensors": safetensors.numpy.save({"w": VALUES["w"][0], "id": VALUES["id"]}),
    "a.json": json.dumps(tensor([0.5, -10, 3e-5, 0], shape=[2, 2])).encode(),
}
HOSTILE = [
    (".npy", b"", "empty"),
    (".npy", pickle.dumps([1]), "pickle"),
    (".npy", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    (".npy", saved(np.save, np.array([{}])), "pickled"),
    (".npy", saved(np.save, np.zeros(1, "f4,i4")), "cannot be compared"),
    (".npy", saved(np.save, np.zeros(1, "V2")), "bfloat16"),
    (".npy", ONE + ONE, "follows"),
    (".npy", HUGE, "cut short"),
    (".npy", npy("{'descr': '<f8', 'fortran_order': False, 'shape': (-1, -1)}", bytes(8)), "shape"),
    (".npy", npy("(" * 5000), "malformed"),
    (".npy", b"\x93NUMPY\2\0\xff\xff\xff\xff", "claims"),
    (".npz", ONE, "name it .npy"),
    (".npz", saved(np.savez, a=np.array([{}])), "pickled"),
    (".npz", archive([("a.npy", HUGE)]), "cut short"),
    (".npz", archive([("a.npy", ONE + bytes(1 << 22))]), "follows"),
    (".npz", claiming(archive([("a.npy", ONE)]), 2**32 - 2), "more than the archive"),
    (".npz", claiming(archive([("a.npy", ONE + bytes(99))]), len(ONE)), "CRC"),
    (".npz", claiming(archive([("a.npy", ONE + bytes(99))], zipfile.ZIP_STORED), len(ONE)), "more bytes"),
    (".npz", archive([("a.npy", ONE)], zipfile.ZIP_BZIP2), "deflate"),
    (".npz", archive([("a.npy", ONE), ("a", ONE)]), "twice"),
    (".npz", archive([("a.npy", ONE), ("data.pkl", b".")]), "not an npy file"),
    (".npz", archive([]), "nothing to compare"),
    (".safetensors", b"", "empty"),
    (".safetensors", b"\xff" * 64, "cannot have a header"),
    (".safetensors", pickle.dumps([1.0] * 9), "pickle"),
    (".safetensors", safetensors_bytes({}), "nothing to compare"),
    (".safetensors", safetensors_bytes([]), "malformed"),
    (".safetensors", safetensors_bytes(b'{"a":' + b"[" * 100_000), "malformed"),
    (".safetensors", safetensors_bytes({"__metadata__": {"a": 1}}), "__metadata__"),
    (".safetensors", safetensors_bytes({"a": entry(0, 1, [-1, -1])}, b"x"), "malformed at 'a'"),
    (".safetensors", safetensors_bytes({"a": entry(0, 1, code="Q9")}, b"x"), "unknown dtype"),
    (".safetensors", safetensors_bytes({"a": entry(0, 1, [2], "F4")}, b"x"), "parts of bytes"),
    (".safetensors", safetensors_bytes({"a": entry(0, 0, [2**32, 2**32])}), "do not fit"),
    (".safetensors", safetensors_bytes({"a": entry(0, 2)}, b"xy"), "do not fit"),
    (".safetensors", safetensors_bytes({"a": entry(0, 2**40, [2**40])}, b"x"), "cut short"),
    (".safetensors", safetensors_bytes({"a": entry(0, 1), "b": entry(0, 1)}, b"x"), "overlaps"),
    (".safetensors", safetensors_bytes({"a": entry(1, 2)}, b"xy"), "nothing uses"),
    (".safetensors", safetensors_bytes({"a": entry(0, 1)}, b"xy"), "follow the last"),
    (
        ".safetensors",
        safetensors_bytes(
            json.dumps({"a": entry(0, 1), "b": entry(0, 1)}).replace('"b"', '"a"').encode(), b"x"
        ),
        "repeated",
    ),
]


@pytest.mark.parametrize(
    ("suffix", "content", "cause"), HOSTILE, ids=[row[0] + " " + row[2] for row in HOSTILE]
)
def test_a_hostile_file_is_refused_even_against_itself(tmp_path, suffix, content, cause):
    path = tmp_path / f"hostile{suffix}"
    path.write_bytes(content)

    message = refusal(compare_files(path, path))

    assert cause in message
    assert path.name in message


@pytest.mark.parametrize("name", [name for name in GOOD if name != "a.json"])
def test_a_file_cut_anywhere_is_refused(tmp_path, name):
    path = tmp_path / name
    for length in [*range(0, len(GOOD[name]), len(GOOD[name]) // 40), len(GOOD[name]) - 1]:
        path.write_bytes(GOOD[name][:length])
        refusal(compare_files(path, path))


@pytest.mark.parametrize("size", [10, 1000, 300_000])
def test_an_archive_member_with_a_wrong_checksum_is_refused(tmp_path, size):
    content = bytearray(saved(np.savez, a=np.zeros(size)))
    content[content.index(bytes(64)) + 40] = 1
    (tmp_path / "a.npz").write_bytes(content)

    assert "CRC" in refusal(compare_files(tmp_path / "a.npz", tmp_path / "a.npz"))


@pytest.mark.parametrize("name", ["a.npy", "a.safetensors", "a.npz"])
def test_a_file_that_shrinks_while_it_is_read_is_an_error(tmp_path, monkeypatch, name):
    values = np.zeros(50_000)
    path = tmp_path / name
    contents = {"a.npy": saved(np.save, values), "a.npz": saved(np.savez, values)}
    path.write_bytes(contents.get(name) or safetensors.numpy.save({"w": values}))
    compare_pairs = mode.compare_pairs

    def after_shrinking(*arguments, **options):
        os.truncate(path, 1000)
        return compare_pairs(*arguments, **options)

    monkeypatch.setattr(mode, "compare_pairs", after_shrinking)

    assert compare_files(path, path)["first_difference"]["code"] in ("io_error", "invalid_input")


def as_its_own_library_reads(path):
    if path.suffix == ".json":
        return json.loads(path.read_bytes())
    if path.suffix == ".safetensors":
        return safetensors.numpy.load(path.read_bytes())
    loaded = np.load(io.BytesIO(path.read_bytes()))
    return dict(loaded) if path.suffix == ".npz" else loaded


# A place, how many bytes go, and the byte that comes. Most of a format's structure lies near its ends.
damage = st.tuples(
    st.integers(0, 2500) | st.integers(-60, 60),
    st.sampled_from([1, 0, 2]),
    st.integers(0, 255) | st.sampled_from(list(b'\0\xff0189-.,e[]{}" ')),
)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", GOOD)
@settings(max_examples=100, deadline=None)
@given(changes=st.lists(damage, min_size=1, max_size=3))
def test_a_damaged_file_is_refused_or_read_as_its_own_library_reads_it(tmp_path_factory, name, changes):
    folder = tmp_path_factory.getbasetemp()
    good, damaged = folder / f"good-{name}", folder / f"damaged-{name}"
    good.write_bytes(GOOD[name])
    content = bytearray(GOOD[name])
    for place, removed, byte in changes:
        at = place % len(content)
        content[at : at + removed] = [byte]
    damaged.write_bytes(content)

    report = compare_files(good, damaged)

    if report["status"] == "error":
        assert report["first_difference"]["code"] in ("invalid_input", "invalid_json"), report
    elif len(theirs := as_its_own_library_reads(damaged)):
        assert report["findings"] == compare(as_its_own_library_reads(good), theirs)["findings"]


def flagged_as_encrypted(data):
    at = data.rindex(b"PK\1\2") + 8
    return data[:at] + bytes([data[at] | 1]) + data[at + 1 :]


ONE = saved(np.save, np.ones(1))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.npy", ONE[:6] + b"\4" + ONE[7:], "does not start as"),
        ("a.npy", npy(f"{{'descr': '|u1', 'fortran_order': False, 'shape': {(1,) * 65}}}", b"x"), "shape"),
        ("a.npy", npy("{'descr': '|u1', 'fortran_order': False, 'shape': (True,)}", b"x"), "shape"),
        ("a.npz", flagged_as_encrypted(archive([("a.npy", ONE)])), "encrypted"),
        ("a.npz", archive([("a.npy", ONE), ("b/", b"data")]), "not an npy file"),
        ("a.npz", archive([("a.npy", ONE), ("b.npy", b"")]), "empty"),
        ("a.safetensors.index.json", b"[]", "weight_map"),
        ("a.safetensors.index.json", b'{"weight_map": []}', "weight_map"),
    ],
    ids=range(8),
)
def test_a_container_that_is_not_what_it_claims(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    assert cause in refusal(compare_files(tmp_path / name, tmp_path / name))


def test_a_folder_entry_in_an_archive_is_passed_over(tmp_path):
    (tmp_path / "a.npz").write_bytes(archive([("run/", b""), ("run/a.npy", ONE)]))
    assert compare(tmp_path / "a.npz", {"run/a": np.ones(1)})["status"] == "match"


def test_a_member_past_the_limit_is_not_inflated(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_INFLATED_BYTES", len(ONE) - 1)
    (tmp_path / "a.npz").write_bytes(archive([("a.npy", ONE)]))
    assert "inflates to more" in refusal(compare_files(tmp_path / "a.npz", tmp_path / "a.npz"))
