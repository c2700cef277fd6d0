"""A Linear/ReLU/Linear dynamics model, written twice and rolled out for three steps.

`reference` uses Python floats and loops. `port` uses float32 numpy, and can be given a fault.
"""

import hashlib
import json
from typing import Any

import numpy as np

Matrix = list[list[float]]

STEPS = 3
STATES: Matrix = [[0.5, -0.3], [-0.2, 0.9]]
"""A batch of two states, each a position and a velocity."""
HIDDEN_WEIGHT: Matrix = [[0.9, 0.1], [-0.4, 0.8], [0.3, -0.7], [-0.6, -0.2]]
HIDDEN_BIAS = [0.1, 0.05, -0.02, 0.2]
OUTPUT_WEIGHT: Matrix = [[0.7, -0.3, 0.2, -0.5], [0.1, 0.6, -0.8, 0.3]]
OUTPUT_BIAS = [0.01, -0.03]


def reference() -> dict[str, Any]:
    def linear(rows: Matrix, weight: Matrix, bias: list[float]) -> Matrix:
        units = list(zip(weight, bias, strict=True))
        return [[sum(x * w for x, w in zip(row, ws, strict=True)) + b for ws, b in units] for row in rows]

    checkpoints = []
    states = STATES
    for step in range(STEPS):
        hidden = linear(states, HIDDEN_WEIGHT, HIDDEN_BIAS)
        active = [[max(value, 0.0) for value in row] for row in hidden]
        states = linear(active, OUTPUT_WEIGHT, OUTPUT_BIAS)
        for layer, rows in (("hidden", hidden), ("relu", active), ("output", states)):
            checkpoints.append(_checkpoint(step, layer, rows))
    return _bundle("python-scalar", OUTPUT_BIAS, checkpoints)


def port(fault: str | None = None) -> dict[str, Any]:
    output_bias = [0.02, -0.03] if fault == "changed source" else OUTPUT_BIAS
    states, w1, b1, w2, b2 = (
        np.array(values, np.float32)
        for values in (STATES, HIDDEN_WEIGHT, HIDDEN_BIAS, OUTPUT_WEIGHT, output_bias)
    )
    checkpoints = []
    for step in range(STEPS):
        hidden = states @ w1.T + b1
        active = np.maximum(hidden, 0.01 * hidden if fault == "middle layer" and step == 1 else 0)
        states = active @ w2.T + b2
        if fault == "transposed layout":
            states = states.T
        for layer, values in (("hidden", hidden), ("relu", active), ("output", states)):
            checkpoint = _checkpoint(step, layer, values.tolist())
            if fault == "wrong step" and step == 2:
                checkpoint["step"] = 3
            if not (fault == "missing checkpoint" and (step, layer) == (1, "relu")):
                checkpoints.append(checkpoint)
    return _bundle("numpy-float32", output_bias, checkpoints)


def _checkpoint(step: int, layer: str, rows: Matrix) -> dict[str, Any]:
    # The label says what the model's dtype is. The reference works in more digits than that.
    tensor = {
        "shape": [len(rows), len(rows[0])],
        "dtype": "float32",
        "data": [x for row in rows for x in row],
    }
    return {"id": f"{step}/{layer}", "episode_id": "rollout", "step": step, "layer": layer, "tensor": tensor}


def _bundle(backend: str, output_bias: list[float], checkpoints: list[dict[str, Any]]) -> dict[str, Any]:
    metadata = {
        "model_id": "demo-dynamics",
        "input_sha256": _sha256(STATES),
        "weights_sha256": _sha256([HIDDEN_WEIGHT, HIDDEN_BIAS, OUTPUT_WEIGHT, output_bias]),
        "generator": "examples/demo",
        "backend": backend,
        "dtype": "float32",
        "randomness": "none",
    }
    return {"schema_version": 1, "metadata": metadata, "checkpoints": checkpoints}


def _sha256(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
