"""The first stage: a bundle that breaks the contract is refused, even against itself."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import save_file

from json_regress import compare_files
from tests.mode_checkpoints.helpers import METADATA, bundle, checkpoint, compare, error, layers, write

KEY = "json-regress-checkpoints"
GOOD = layers("a")
BREACHES = {
    "not an object": ([], "Expected `object`"),
    "version": (GOOD | {"schema_version": 2}, "schema_version"),
    "version true": (GOOD | {"schema_version": True}, "schema_version"),
    "extra member": (GOOD | {"notes": 1}, "notes"),
    "metadata array": (GOOD | {"metadata": []}, "/metadata"),
    "empty metadata field": (bundle(checkpoint("a"), backend=""), "'backend'"),
    "metadata number": (bundle(checkpoint("a"), dtype=32), "'dtype'"),
    "upper-case digest": (bundle(checkpoint("a"), input_sha256="A" * 64), "input_sha256"),
    "short digest": (bundle(checkpoint("a"), weights_sha256="a" * 63), "weights_sha256"),
    "digest with newline": (bundle(checkpoint("a"), weights_sha256="a" * 64 + "\n"), "weights_sha256"),
    "extra field": (bundle(checkpoint("a", note=1)), "note"),
    "empty layer": (bundle(checkpoint("")), "layer"),
    "empty id": (bundle(checkpoint("a", id="")), "id"),
    "empty episode": (bundle(checkpoint("a", episode="")), "episode_id"),
    "negative step": (bundle(checkpoint("a", step=-1)), "step"),
    "fractional step": (bundle(checkpoint("a", step=0.5)), "step"),
    "boolean step": (bundle(checkpoint("a", step=True)), "step"),
    "repeated id": (
        bundle(checkpoint("a", id="x"), checkpoint("b", id="x", step=1)),
        "/checkpoints/1: the id",
    ),
    "repeated place": (bundle(checkpoint("a"), checkpoint("b"), checkpoint("a", id="x")), "comes twice"),
    "falling step": (bundle(checkpoint("a", step=2), checkpoint("a", step=1)), "step 1 follows step 2"),
    "split episode": (bundle(checkpoint("a"), checkpoint("a", episode="f"), checkpoint("b")), "comes back"),
    "no such mask": (bundle(checkpoint("a", padding={"mask": 0, "token_axis": 0})), "no mask 0"),
    "mask of another size": (
        bundle(checkpoint("a", padding={"mask": 0, "token_axis": 0})) | {"masks": [[[1, 0]]]},
        "does not fit",
    ),
    "ragged mask": (GOOD | {"masks": [[[1, 0], [1]]]}, "/masks/0"),
    "mask without a token": (GOOD | {"masks": [[[0]]]}, "/masks/0"),
    "short data": (
        bundle(checkpoint("a"), checkpoint("b", tensor={"shape": [2], "dtype": "float32", "data": [1]})),
        "/checkpoints/1/tensor: layer 'b'",
    ),
    "fraction in integers": (bundle(checkpoint("a", [0.5], dtype="int64")), "/checkpoints/0/tensor"),
    "array of text": (bundle(checkpoint("a", tensor=np.array(["x"]))), "/checkpoints/0/tensor"),
    **{
        f"no {key}": (GOOD | {"metadata": {k: v for k, v in METADATA.items() if k != key}}, key)
        for key in METADATA
    },
}


@pytest.mark.parametrize(("value", "cause"), BREACHES.values(), ids=BREACHES)
def test_a_breach_names_its_side_and_cause(value, cause):
    for side, pair in (("expected", (value, value)), ("actual", (GOOD, value))):
        report = compare(*pair)
        code, message = error(report)
        assert (code, report["first_difference"]["location"]["side"]) == ("invalid_input", side)
        assert cause in message


def test_sparse_steps_and_a_new_episode_at_a_lower_step_are_valid():
    value = bundle(checkpoint("a", step=3), checkpoint("a", step=2**70), checkpoint("a", episode="f", step=1))
    assert compare(value, value)["status"] == "match"


def test_whole_numbers_may_be_written_with_a_point():
    written = bundle(checkpoint("a", [2], step=3.0, id="x")) | {"schema_version": 1.0}
    report = compare(written, bundle(checkpoint("a", step=3, id="x")))
    assert repr(report["first_difference"]["location"]["step"]) == "3"


def test_validity_comes_before_metadata_and_covers_ignored_layers():
    bad = bundle(checkpoint("a"), checkpoint("b", ["1"]), backend="other")
    assert error(compare(GOOD, bad, ignore=["b"]))[0] == "invalid_input"


def test_two_empty_bundles_are_no_match():
    assert "nothing to compare" in error(compare(bundle(), bundle()))[1]


@pytest.mark.parametrize("length", [1, 2000])
@pytest.mark.parametrize(
    ("old", "new", "code"),
    [
        ('"step": 0', '"step": 1, "step": 0', "invalid_input"),
        ('"backend"', '"backend": "x", "backend"', "invalid_input"),
        ('"data"', '"data": [], "data"', "invalid_input"),
        ("[1.5", "[1e999", "invalid_input"),
        ("[1.5", "[1e-999", "invalid_input"),
        ("[1.5", "[nan", "invalid_json"),
        ('"backend"', '"x": NaN, "backend"', "invalid_input"),
        ('"backend"', '"x": 1e-999, "backend"', "invalid_input"),
        ('"backend"', f'"x": {"[" * 127}{"]" * 127}, "backend"', "invalid_input"),
        ("}]}", "}]", "invalid_json"),
    ],
)
def test_text_that_a_decoder_would_pass_over_is_refused(tmp_path, old, new, code, length):
    path = tmp_path / "a.json"
    path.write_text(json.dumps(bundle(checkpoint("a", [1.5] * length))).replace(old, new))
    assert error(compare(path, path))[0] == code


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32-be"])
def test_encoding_layout_and_key_order_do_not_matter(tmp_path, encoding):
    value = bundle(checkpoint("é", [0.25] * 500), checkpoint("b"))
    text = json.dumps(value, indent=2, sort_keys=True, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "a.json").write_bytes(text.encode(encoding))
    assert compare(value, tmp_path / "a.json")["status"] == "match"


@pytest.fixture
def recording(tmp_path):
    return write(tmp_path / "good.safetensors", bundle(checkpoint("b", [1, 2]), checkpoint("a", [3])))


def resave(path, change_manifest=lambda text: text, **more):
    with safe_open(path, "numpy") as file:
        tensors, text = {key: file.get_tensor(key) for key in file.keys()}, file.metadata()[KEY]  # noqa: SIM118
    save_file(tensors | more, changed := path.with_name("changed.safetensors"), {KEY: change_manifest(text)})
    return changed


def test_a_recording_keeps_its_order_when_the_safetensors_library_saves_it_again(recording):
    report = compare_files(resave(recording), recording).to_dict()
    assert (report["mode"], report["status"]) == ("checkpoints", "match")
    assert [row["layer"] for row in report["statistics"]["layers"]] == ["b", "a"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text[:-1], "manifest is malformed"),
        (lambda text: text.replace('"step":0', '"step":1,"step":0'), "repeated"),
        (lambda text: text.replace('"backend"', '"x":1e999,"backend"'), "too large"),
        (lambda text: text.replace('"id":"e/0/a"', '"id":"x"'), "no tensor of that name"),
        (lambda text: text.replace('"layer":"a"', '"layer":"b"'), "comes twice"),
        (lambda text: text.replace("b" * 64, "b"), "weights_sha256"),
    ],
)
def test_a_lying_manifest_is_refused(recording, change, cause):
    changed = resave(recording, change)
    code, message = error(compare_files(changed, changed).to_dict())
    assert code == "invalid_input"
    assert cause in message and message.count(changed.name) == 1


def test_a_tensor_that_the_manifest_leaves_out_is_not_passed_over(recording):
    changed = resave(recording, extra=np.zeros(1))
    assert "does not list the tensor 'extra'" in error(compare_files(recording, changed).to_dict())[1]


def test_plain_safetensors_is_no_recording_even_if_a_tensor_has_the_manifests_name(recording):
    save_file({KEY: np.zeros(1)}, plain := recording.with_name("plain.safetensors"))
    assert compare_files(plain, plain).to_dict()["mode"] == "tensor"
    assert "no checkpoint manifest" in error(compare_files(plain, recording).to_dict())[1]


def test_a_recording_cut_at_any_byte_is_refused(recording):
    whole, cut = recording.read_bytes(), recording.with_name("cut.safetensors")
    for length in range(len(whole)):
        cut.write_bytes(whole[:length])
        assert error(compare_files(cut, cut).to_dict())[0] == "invalid_input"


@st.composite
def damaged(draw, data):
    at = draw(st.integers(0, len(data) - 1))
    syntax = st.sampled_from([bytes([byte]) for byte in b'0129"\\,:{}[]-e. '])
    piece = draw(st.binary(max_size=1) | syntax | st.just(data[at:][:20]))
    return data[:at] + piece + data[at + draw(st.sampled_from([0, 1, 8])) :]


def content(path):
    """What independent readers find in a bundle."""
    if path.suffix == ".json":
        return json.loads(path.read_bytes())
    with safe_open(path, "numpy") as file:
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        return json.loads(file.metadata()[KEY]), {key: (t.dtype, t.tolist()) for key, t in tensors.items()}


@pytest.mark.parametrize("suffix", [".json", ".safetensors"])
def test_random_damage_is_a_match_only_if_it_changed_nothing(tmp_path, suffix):
    value = bundle(checkpoint("b", [1.5, 2]), checkpoint("a", [3], step=1, dtype="int64"), note=[1, None])
    good, bad = write(tmp_path / f"good{suffix}", value), tmp_path / f"bad{suffix}"

    @settings(max_examples=600)
    @given(damaged(good.read_bytes()))
    def check(data):
        bad.write_bytes(data)
        report = compare(good, bad)
        if report["status"] == "match":
            assert content(bad) == content(good)
        elif report["status"] == "error":
            assert report["first_difference"]["code"] in ("invalid_input", "invalid_json", "source_mismatch")

    check()


def test_bytes_that_are_not_text_inside_long_data_are_bad_json(tmp_path):
    text = json.dumps(bundle(checkpoint("a", [1.5] * 2000))).encode()
    (path := tmp_path / "a.json").write_bytes(text.replace(b"1.5]", b'"\xff"]'))
    assert error(compare(path, path))[0] == "invalid_json"
