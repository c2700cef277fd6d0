import json
import subprocess
import sys
from pathlib import Path

import pytest

DEMO = Path(__file__).parents[2] / "examples" / "demo" / "demo.py"
FAULTS = {
    "middle-layer": (1, "numeric_mismatch", {"checkpoint_index": 4, "step": 1, "layer": "relu"}),
    "transposed-layout": (1, "numeric_mismatch", {"checkpoint_index": 2, "step": 0, "layer": "output"}),
    "wrong-step": (1, "checkpoint_location_mismatch", {"checkpoint_id": "2/hidden", "step": 2}),
    "missing-checkpoint": (1, "missing_checkpoint", {"checkpoint_id": "1/relu"}),
    "changed-source": (2, "source_mismatch", {"path": "/metadata/weights_sha256"}),
    "wrong-reward": (1, "outside_tolerance", {"episode_id": "reaches-goal", "step": 4, "field": "reward"}),
    "shifted-time": (
        1,
        "outside_tolerance",
        {"episode_id": "runs-out-of-time", "step": 2, "field": "reward"},
    ),
}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    done = subprocess.run([sys.executable, DEMO, folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return folder


def report(folder):
    return json.loads((folder / "report.json").read_text())


def test_the_correct_ports_match_within_rounding(demo):
    statistics = report(demo / "correct-dynamics")["statistics"]
    assert statistics["compared_checkpoints"] == 9
    assert 0 < statistics["max_absolute_error"] < 1e-6
    assert report(demo / "correct-cart")["status"] == "match"


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_located_and_replays_without_its_inputs(cli, demo, fault):
    exit_code, code, location = FAULTS[fault]
    assert sorted(path.name for path in (demo / fault).iterdir()) == ["failure.json", "report.json"]
    replayed = cli("replay", demo / fault / "failure.json", "--format", "json")
    first = replayed.json["first_difference"]
    assert (replayed.code, first["code"]) == (exit_code, code)
    assert location.items() <= first["location"].items()
    assert replayed.json == report(demo / fault)


def test_a_transposed_layout_keeps_its_shape_and_its_diagonal(demo):
    details = report(demo / "transposed-layout")["first_difference"]["details"]
    assert details["expected_shape"] == details["actual_shape"] == [2, 2]
    assert [sample["coordinate"] for sample in details["samples"]] == [[0, 1], [1, 0]]
