"""Mode `trajectory`: flat, nested and pixel observations, as JSON and as JSON Lines."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Case, Program, Row, command, script

_EPISODE_STEPS = 200

_PEER = """
import json
import numpy as np

def close(e, a):
    if "dtype" not in e:
        return e.keys() == a.keys() and all(close(e[key], a[key]) for key in e)
    return e["shape"] == a["shape"] and np.allclose(a["data"], e["data"], rtol=1e-5, atol=1e-4)

expected, actual = ({load} for side in "ea")
for e, a in zip(expected, actual, strict=True):
    assert all(e[field] == a[field] for field in ("episode_id", "step", "terminated", "truncated"))
    assert all(close(e[field], a[field]) for field in ("observation", "action", "next_observation"))
    assert np.allclose(a["reward"], e["reward"], rtol=1e-5, atol=1e-4)
"""
_JSON_PEER = script(
    "json.load and a loop of allclose", _PEER.format(load="json.load(open(side + '.json'))"), once=True
)
_LINES_PEER = script(
    "json.loads and a loop of allclose",
    _PEER.format(load="map(json.loads, open(side + '.jsonl'))"),
    once=True,
)


def _tensor(values: Any) -> dict[str, Any]:
    return {"shape": values.shape, "dtype": values.dtype.name, "data": values.ravel().tolist()}


def _write(folder: Path, steps: int, observe: Callable[[Any], Any]) -> None:
    """Both sides, in both forms. `observe` makes an observation of a state of four floats."""
    random = np.random.default_rng(0)
    states = random.standard_normal((steps + 1, 4), np.float32)
    noise = (random.random(states.shape, np.float32) - 0.5) * 2e-5
    for side, values in (("e", states), ("a", states + noise)):
        observations = [observe(state) for state in values]
        lines = [
            json.dumps(
                {
                    "episode_id": f"episode-{row // _EPISODE_STEPS}",
                    "step": row % _EPISODE_STEPS,
                    "observation": observations[row],
                    "action": {"shape": [], "dtype": "int64", "data": [row % 2]},
                    "reward": float(values[row, 0]),
                    "next_observation": observations[row + 1],
                    "terminated": False,
                    "truncated": (row + 1) % _EPISODE_STEPS == 0,
                }
            )
            for row in range(steps)
        ]
        (folder / f"{side}.json").write_text(f"[{', '.join(lines)}]")
        (folder / f"{side}.jsonl").write_text("\n".join(lines) + "\n")


def _ours(suffix: str, *options: str, exact: bool = False, creates: tuple[str, ...] = ()) -> Program:
    rules = ["mode=trajectory", *([] if exact else ["absolute=1e-4", "relative=1e-5"])]
    arguments = [f"e{suffix}", f"a{suffix}", *(f"--rule={rule}" for rule in rules), *options]
    return command("compare", *arguments, exit_code=int(exact), prints="MATCH", creates=creates)


def flat(folder: Path, scale: float) -> Iterator[Row]:
    _write(folder, int(200_000 * scale), _tensor)
    yield Row("a trajectory of 200,000 steps, with noise", _ours(".json"), [_JSON_PEER], target=10)
    yield Row(
        "the same, as JSON Lines aligned by episode", _ours(".jsonl", "--rule=align=episode"), [_LINES_PEER]
    )
    yield Row("the same, every step failing", _ours(".json", exact=True))
    yield Row(
        "the same, with `--html`", _ours(".json", "--html", "page.html", exact=True, creates=("page.html",))
    )
    (folder / "base.json").write_text('{"schema_version": 1, "mode": "trajectory"}')
    arguments = ["e.json", "a.json", "--rules", "base.json", "--out", "rules.json"]
    yield Row("the same, `calibrate`", command("calibrate", *arguments, creates=["rules.json"]))


def nested(folder: Path, scale: float) -> Iterator[Row]:
    def observe(state: Any) -> dict[str, Any]:
        return {"goal": _tensor(state[:1]), "arm": {"angles": _tensor(state[1:3]), "grip": _tensor(state[3])}}

    _write(folder, int(50_000 * scale), observe)
    yield Row("50,000 steps with nested observations", _ours(".jsonl"), [_LINES_PEER])


def pixels(folder: Path, scale: float) -> Iterator[Row]:
    frame = _tensor(np.random.default_rng(0).integers(0, 256, (84, 84), np.uint8))
    _write(folder, int(2000 * scale), lambda state: {"pixels": frame, "state": _tensor(state)})
    yield Row("2,000 steps with 84 by 84 pixels", _ours(".jsonl"), [_LINES_PEER])


CASES: list[Case] = [flat, nested, pixels]
