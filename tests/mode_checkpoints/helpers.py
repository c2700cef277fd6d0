import json
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches numpy the name "bfloat16")
import numpy as np

import json_regress
from json_regress_checkpoints.recorder import Recorder

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples" / "files" / "checkpoints"
METADATA = {
    "model_id": "toy",
    "input_sha256": "a" * 64,
    "weights_sha256": "b" * 64,
    "generator": "tests",
    "backend": "numpy",
    "dtype": "float32",
    "randomness": "none",
}


def checkpoint(layer, data=(1.0,), step=0, episode="e", dtype="float32", **fields):
    tensor = {"shape": [len(data)], "dtype": dtype, "data": list(data)}
    place = {"episode_id": episode, "step": step, "layer": layer}
    return {"id": f"{episode}/{step}/{layer}", **place, "tensor": tensor, **fields}


def bundle(*checkpoints, **metadata):
    return {"schema_version": 1, "metadata": METADATA | metadata, "checkpoints": list(checkpoints)}


def layers(*names):
    return bundle(*map(checkpoint, names))


def compare(expected, actual, **rules):
    return json_regress.compare(expected, actual, mode="checkpoints", **rules).to_dict()


def found(report):
    return [(finding["code"], finding["location"].get("layer")) for finding in report["findings"]]


def error(report):
    assert (report["status"], report["exit_code"]) == ("error", 2)
    return report["first_difference"]["code"], report["first_difference"]["details"]["message"]


def write(path, value):
    """Save a bundle as JSON or, through the recorder, as a recording."""
    if path.suffix == ".json":
        path.write_text(json.dumps(value))
        return path
    with Recorder(path, **value["metadata"]) as recorder:
        for one in value["checkpoints"]:
            recorder.episode_id, recorder.step, tensor = one["episode_id"], one["step"], one["tensor"]
            recorder.add(one["layer"], np.array(tensor["data"], tensor["dtype"]).reshape(tensor["shape"]))
    return path


def run_of(*steps, **metadata):
    """A recording in memory, from a dict of arrays for each step."""
    return bundle(
        *(
            checkpoint(layer, step=step) | {"tensor": np.asarray(values)}
            for step, arrays in enumerate(steps)
            for layer, values in arrays.items()
        ),
        **metadata,
    )


def summary(expected, actual, **rules):
    return json_regress.compare(expected, actual, mode="checkpoints", **rules).summary()


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)
