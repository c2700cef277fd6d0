import hashlib
import json
import resource
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from json_regress import compare_files
from json_regress.plugin import Failure
from json_regress_checkpoints import recorder as recorder_module
from json_regress_checkpoints.recorder import Recorder, digest
from tests.mode_checkpoints.helpers import METADATA, bundle, checkpoint, compare

ARRAYS = {
    "flags": np.array([True, False, True]),
    "transposed": np.arange(6, dtype=np.float32).reshape(2, 3).T,
    "scalar": np.float64(2.5),
    "half": np.array([1, np.inf, 3], np.float16),
    "big-endian": np.array([1, 2], ">i4"),
    "empty": np.zeros((0, 3), np.int64),
    'é "quoted"\n': np.arange(5, dtype=np.uint8)[::-2],
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def test_the_safetensors_library_reads_a_recording_and_every_tensor_is_aligned(path):
    with Recorder(path, **METADATA, seed=7) as recorder:
        for name, array in ARRAYS.items():
            recorder.add(name, array)
    loaded = load_file(path)
    with safe_open(path, "numpy") as file:
        manifest = json.loads(file.metadata()["json-regress-checkpoints"])
    assert manifest == {
        "schema_version": 1,
        "metadata": METADATA | {"seed": 7},
        "checkpoints": [{"id": f"main/0/{n}", "episode_id": "main", "step": 0, "layer": n} for n in ARRAYS],
    }
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    for name, array in ARRAYS.items():
        tensor = loaded[f"main/0/{name}"]
        assert (tensor.dtype.name, tensor.shape, tensor.tolist()) == (
            array.dtype.name,
            array.shape,
            array.tolist(),
        )
        assert (start + json.loads(data[8:start])[f"main/0/{name}"]["data_offsets"][0]) % array.itemsize == 0


def test_steps_episodes_bfloat16_and_an_array_that_changes_afterwards(path):
    values = np.ones(1, ml_dtypes.bfloat16)
    recorder = Recorder(path, **METADATA)
    for advance in (recorder.next_step, lambda: recorder.start_episode("next"), recorder.save):
        assert not path.exists()
        recorder.add("a", values)
        values += 1
        advance()
    wanted = [([1], 0, "main"), ([2], 1, "main"), ([3], 0, "next")]
    assert (
        compare(path, bundle(*(checkpoint("a", *one, dtype="bfloat16") for one in wanted)))["status"]
        == "match"
    )


@pytest.mark.parametrize("layers", [3, 9000], ids=["header in the gap", "header too long for the gap"])
def test_a_large_recording_is_whole_and_aligned_too(path, layers):
    arrays = {"odd": np.arange(3, dtype=np.uint8), "large": np.arange(5 << 20, dtype=np.int32)}
    arrays |= {f"small.{index}": np.full(3, index, np.float32) for index in range(layers)}
    with Recorder(path, **METADATA) as recorder:
        for name, array in arrays.items():
            recorder.add(name, array)
    loaded = load_file(path)
    assert all(np.array_equal(loaded[f"main/0/{name}"], array) for name, array in arrays.items())
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    assert all(
        (length + header[f"main/0/{n}"]["data_offsets"][0]) % a.itemsize == 0 for n, a in arrays.items()
    )
    assert compare_files(path, path) and list(path.parent.iterdir()) == [path]


def test_memory_does_not_grow_with_the_values(path):
    values = np.zeros(1 << 20, np.uint8)
    tracemalloc.start()
    with Recorder(path, **METADATA) as recorder:
        for _ in range(40):
            recorder.add("a", values)
            recorder.next_step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20 < 40 << 20 < path.stat().st_size


def test_an_interrupt_leaves_nothing_even_if_save_follows(path):
    with pytest.raises(KeyboardInterrupt), Recorder(path, **METADATA) as recorder:
        recorder.add("a", [1.0])
        raise KeyboardInterrupt
    with pytest.raises(RuntimeError, match="failed"):
        recorder.save()
    assert list(path.parent.iterdir()) == []


SCRIPT = f"""
import os, signal, sys, numpy as np
from json_regress_checkpoints.recorder import Recorder
with Recorder("run.safetensors", **{METADATA}) as recorder:
    for index in range(int(sys.argv[1])):
        recorder.add(str(index), np.zeros(1000))
    if sys.argv[2:]:
        os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_run_leaves_nothing(tmp_path):
    assert subprocess.run([sys.executable, "-c", SCRIPT, "9", "kill"], cwd=tmp_path).returncode == -9
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("count", [10, 11], ids=["while saving", "while adding"])
def test_a_full_disk_leaves_nothing(tmp_path, count):
    done = subprocess.run(
        [sys.executable, "-B", "-c", SCRIPT, str(count)],
        cwd=tmp_path,
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (80_100, 80_100)),
    )
    assert done.returncode == 1 and b"File too large" in done.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda recorder: recorder.add("a", [2.0]), "comes twice"),
        (lambda recorder: recorder.add("", [2.0]), "non-empty name"),
        (lambda recorder: recorder.add(3, [2.0]), "non-empty name"),
        (lambda recorder: recorder.add("b", None), "'b' cannot be recorded"),
        (lambda recorder: recorder.add("b", [1j]), "cannot hold complex128"),
        (lambda recorder: (recorder.start_episode(""), recorder.add("b", 1)), "non-empty name"),
        (lambda recorder: (recorder.start_episode(1), recorder.add("b", 1)), "non-empty name"),
        (lambda recorder: (setattr(recorder, "step", -1), recorder.add("b", 1)), "0 or more"),
    ],
)
def test_a_value_that_was_refused_ends_the_recording_even_if_the_error_is_caught(path, spoil, cause):
    with pytest.raises(RuntimeError, match="failed"), Recorder(path, **METADATA) as recorder:
        recorder.add("a", [1.0])
        with pytest.raises(ValueError, match=cause):
            spoil(recorder)
    assert not path.exists()


def test_the_limit_on_checkpoints_is_met_during_the_run(path, monkeypatch):
    monkeypatch.setattr(recorder_module, "MAX_HEADER_BYTES", 400)
    recorder = Recorder(path, **METADATA)
    recorder.add("a", 1)
    recorder.add("b", 1)
    with pytest.raises(ValueError, match="full at 2 checkpoints"):
        recorder.add("c", 1)


def test_threads_do_not_mix_up_their_values(path):
    with Recorder(path, **METADATA) as recorder, ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda index: recorder.add(str(index), np.full(9000, index)), range(200)))
    assert {name: set(values) for name, values in load_file(path).items()} == {
        f"main/0/{i}": {i} for i in range(200)
    }


def test_saving_twice_is_harmless_but_adding_afterwards_is_not(path):
    with Recorder(path, **METADATA) as recorder:
        recorder.add("a", 1)
        recorder.save()
    with pytest.raises(RuntimeError, match="has ended"):
        recorder.add("b", 1)
    assert compare_files(path, path).to_dict()["statistics"]["compared_checkpoints"] == 1


def test_an_empty_recording_is_not_written(path):
    with pytest.raises(RuntimeError, match="nothing was recorded"), Recorder(path, **METADATA):
        pass
    assert not path.exists()


def test_mistakes_are_refused_before_the_run(path):
    with pytest.raises(ValueError, match="model_id"):
        Recorder(path)
    with pytest.raises(Failure, match="NaN"):
        Recorder(path, **METADATA, loss=float("nan"))
    with pytest.raises(ValueError, match="must end in"):
        Recorder(path.with_suffix(".json"), **METADATA)


@pytest.mark.parametrize("size", [1, 3 << 20])
def test_of_two_recorders_for_one_path_the_first_to_finish_keeps_it(path, size):
    with pytest.raises(Failure, match="exists"), Recorder(path, **METADATA) as late:
        late.add("late", np.ones(size))
        with Recorder(path, **METADATA) as early:
            early.add("early", 1)
    with pytest.raises(Failure, match="exists"):
        Recorder(path, **METADATA)
    assert list(load_file(path)) == ["main/0/early"]


def test_a_digest_follows_values_shapes_and_dtypes_but_not_order_or_layout():
    a, b = np.arange(6, dtype=np.int32).reshape(2, 3), np.ones(2)
    assert digest(a, b) == digest(b, np.asfortranarray(a).astype(">i4"))
    others = [
        digest(a),
        digest(a, b, b),
        digest(a + 1, b),
        digest(a.reshape(3, 2), b),
        digest(a.view(np.uint32), b),
    ]
    assert len({digest(a, b), *others}) == 6


def test_a_digest_is_the_one_that_stored_recordings_have_and_follows_a_change_in_place():
    values = np.arange(4, dtype="<f4")
    for _ in range(2):
        inner = hashlib.sha256(b"float32[4]" + values.tobytes()).digest()
        assert digest(values) == digest(values) == hashlib.sha256(inner).hexdigest()
        values[2] += 1
