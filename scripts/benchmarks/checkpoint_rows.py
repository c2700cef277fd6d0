"""Mode `checkpoints`, and what the recorders add to a run."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Program, Row, command, in_process, script
from json_regress_checkpoints.recorder import Recorder

METADATA = {
    "model_id": "benchmark",
    "input_sha256": "0" * 64,
    "weights_sha256": "0" * 64,
    "generator": "benchmark",
    "backend": "numpy",
    "dtype": "float32",
    "randomness": "none",
}
TOLERANCE = ("--rule", "mode=checkpoints", "--rule", "absolute=1e-4")
LAYERS = 40

JSON_PEER = script(
    "json.load and assert_allclose",
    """
    import json, numpy as np
    expected, actual = (json.load(open(name)) for name in ("e.json", "a.json"))
    assert expected["metadata"] == actual["metadata"]
    for e, a in zip(expected["checkpoints"], actual["checkpoints"], strict=True):
        assert e["id"] == a["id"] and e["tensor"]["shape"] == a["tensor"]["shape"]
        np.testing.assert_allclose(a["tensor"]["data"], e["tensor"]["data"], rtol=0, atol=1e-4)
    """,
)


def recording_peer(tolerance: float = 1e-4) -> Program:
    code = f"""
    import numpy as np
    from safetensors.numpy import load_file
    expected, actual = load_file("e.safetensors"), load_file("a.safetensors")
    assert expected.keys() == actual.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=0, atol={tolerance})
    """
    return script("load_file and assert_allclose", code)


def write_run(path: Path, count: int, size: int, noise: float) -> None:
    """`count` checkpoints of `size` values, the same in every run but for the noise."""
    rng = np.random.default_rng(0)
    runs = (
        (*divmod(index, LAYERS), rng.standard_normal(size, np.float32) + noise * rng.random(size, np.float32))
        for index in range(count)
    )
    if path.suffix == ".safetensors":
        with Recorder(path, **METADATA) as recorder:
            for recorder.step, layer, values in runs:
                recorder.add(f"h.{layer}", values)
        return
    checkpoints: list[dict[str, Any]] = [
        {
            "id": f"{step}/{layer}",
            "episode_id": "main",
            "step": step,
            "layer": f"h.{layer}",
            "tensor": {"shape": [size], "dtype": "float32", "data": values.tolist()},
        }
        for step, layer, values in runs
    ]
    path.write_text(json.dumps({"schema_version": 1, "metadata": METADATA, "checkpoints": checkpoints}))


def write_pair(folder: Path, suffix: str, count: float, size: int) -> list[str]:
    write_run(folder / f"e{suffix}", round(count), size, 0)
    write_run(folder / f"a{suffix}", round(count), size, 1e-5)
    return ["compare", f"e{suffix}", f"a{suffix}"]


def json_bundle(folder: Path, scale: float) -> Iterator[Row]:
    compare = write_pair(folder, ".json", 400 * scale, 10_000)
    yield Row("a JSON bundle of 400 checkpoints, 4 M values", command(*compare, *TOLERANCE), [JSON_PEER], 2.5)


def tiny_checkpoints(folder: Path, scale: float) -> Iterator[Row]:
    for suffix, peer in ((".json", JSON_PEER), (".safetensors", recording_peer())):
        compare = write_pair(folder, suffix, 25_000 * scale, 8)
        yield Row(f"25,000 checkpoints of 8 values, {suffix[1:]}", command(*compare, *TOLERANCE), [peer])
    yield Row("the same, every one a finding", command(*compare, exit_code=1, prints="first at step 0"))


def recordings(folder: Path, scale: float) -> Iterator[Row]:
    compare = write_pair(folder, ".safetensors", 120 * scale, 1 << 19)
    yield Row("two 250 MB recordings", command(*compare, *TOLERANCE), [recording_peer()], max_mib=300)
    yield Row("the same, every layer a finding", command(*compare, exit_code=1, prints="first at step 0"))
    yield Row("the same, with a page", command(*compare, "--html", "p.html", exit_code=1, creates=["p.html"]))
    yield Row(
        "calibrating on them", command("calibrate", *compare[1:], "--out", "r.json", creates=["r.json"])
    )


def arrays_in_memory(folder: Path, scale: float) -> Iterator[Row]:
    setup = f"""
    import numpy as np, json_regress
    rng = np.random.default_rng(0)
    expected = [rng.standard_normal(100_000, np.float32) for _ in range({round(200 * scale)})]
    actual = [values + np.float32(1e-5) for values in expected]
    def bundle(arrays):
        steps = [dict(id=str(i), episode_id="e", step=i, layer="h", tensor=a) for i, a in enumerate(arrays)]
        return dict(schema_version=1, metadata={METADATA}, checkpoints=steps)
    """
    ours = "assert json_regress.compare(bundle(expected), bundle(actual), absolute=1e-4)"
    theirs = "for e, a in zip(expected, actual): np.testing.assert_allclose(a, e, rtol=0, atol=1e-4)"
    yield Row(
        "a bundle of 20 M values in memory, in process",
        in_process("json-regress", setup, ours),
        [in_process("assert_allclose", setup, theirs)],
    )
    polygraphy = """
    from polygraphy.comparator import Comparator, IterationResult, RunResults, SimpleCompareFunc
    from polygraphy.logger import G_LOGGER
    G_LOGGER.module_severity = G_LOGGER.ERROR
    runs = RunResults([
        (name, [IterationResult({str(i): a for i, a in enumerate(arrays)})])
        for name, arrays in (("expected", expected), ("actual", actual))
    ])
    def agree(tolerance):
        return Comparator.compare_accuracy(runs, compare_func=SimpleCompareFunc(atol=tolerance, rtol=0))
    assert not agree(1e-6)
    """
    yield Row(
        "the same, against Polygraphy",
        in_process("json-regress", setup, ours),
        [in_process("Polygraphy", setup + polygraphy, "assert agree(1e-4)")],
    )


_DELETE = 'os.unlink("r.safetensors")'


def array_recorder(folder: Path, scale: float) -> Iterator[Row]:
    setup = f"""
    import os, numpy as np, safetensors.numpy
    from json_regress_checkpoints.recorder import Recorder
    values, count = np.ones(1 << 19, np.float32), {round(120 * scale)}
    """
    ours = f"""
    with Recorder("r.safetensors", **{METADATA}) as recorder:
        for index in range(count):
            recorder.add(str(index), values)
    """
    theirs = """
    safetensors.numpy.save_file({str(index): values.copy() for index in range(count)}, "r.safetensors")
    """
    yield Row(
        "recording 250 MB of arrays, in process",
        in_process("json-regress", setup, ours, after=_DELETE),
        [in_process("copies and save_file", setup, theirs, after=_DELETE)],
        max_mib=100,
    )


GPT = """
import os, torch
from transformers import AutoModelForCausalLM
from json_regress_checkpoints.torch import record
torch.set_grad_enabled(False)
def load(attention):
    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", attn_implementation=attention)
ids = torch.randint(50_000, ({batch}, 256), generator=torch.Generator().manual_seed(0))
"""


def real_model(folder: Path, scale: float) -> Iterator[Row]:
    setup = GPT.format(batch=max(1, round(scale)))
    ours = 'with record(model, "r.safetensors"): model(ids)'
    # The time of writing 200 MB varies threefold from one call to the next, so the median needs many.
    yield Row(
        "recording every layer of distilgpt2 on 256 tokens, in process",
        in_process("json-regress", setup + "model = load('sdpa')", ours, repeat=21, after=_DELETE),
        [in_process("the model alone", setup + "model = load('sdpa')", "model(ids)", repeat=21)],
        1 / 1.5,
    )
    both = """
for name, attention in (("e", "eager"), ("a", "sdpa")):
    with record(model := load(attention), name + ".safetensors", skip="*.attn:1", backend="torch"):
        model(ids)
"""
    subprocess.run([sys.executable, "-c", setup + both], cwd=folder, check=True, capture_output=True)
    compare = command("compare", "e.safetensors", "a.safetensors", "--rule", "absolute=0.01")
    yield Row("two such recordings, eager against sdpa", compare, [recording_peer(0.01)])


def port_of_a_real_model(folder: Path, scale: float) -> Iterator[Row]:
    setup = f"""
    import torch
    from transformers import AutoModelForCausalLM
    from json_regress_checkpoints.torch import compare_models
    torch.set_grad_enabled(False)
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    reference = AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager", dtype=torch.float32)
    port = AutoModelForCausalLM.from_pretrained(name, attn_implementation="sdpa", dtype=torch.bfloat16)
    ids = torch.randint(40_000, (1, {max(8, round(256 * scale))}), generator=torch.Generator().manual_seed(0))
    """
    yield Row(
        "`compare_models` on SmolLM2 and its bfloat16 port, 256 tokens, in process",
        in_process("json-regress", setup, "assert compare_models(reference, port, (ids,))"),
        [in_process("one forward pass of each", setup, "reference(ids); port(ids)")],
        1 / 4,
    )


def gymnasium_recorder(folder: Path, scale: float) -> Iterator[Row]:
    setup = f"""
    import os, gymnasium as gym
    from json_regress_trajectory.gym import RecordTrajectory, RecordVectorTrajectory
    def play(env, lanes):
        env.reset(seed=0)
        for _ in range({round(20_000 * scale)} // lanes):
            _, _, terminated, truncated, _ = env.step(env.action_space.sample())
            if lanes == 1 and (terminated or truncated):
                env.reset()
        env.close()
    """
    for lanes, wrapper, env in (
        (1, "RecordTrajectory", "gym.make('CartPole-v1')"),
        (16, "RecordVectorTrajectory", "gym.make_vec('CartPole-v1', 16, 'sync')"),
    ):
        yield Row(
            f"recording 20,000 steps of CartPole, {lanes} at a time, in process",
            in_process(
                "json-regress", setup, f"play({wrapper}({env}, 't.jsonl'), {lanes}); os.unlink('t.jsonl')"
            ),
            [in_process("the environment alone", setup, f"play({env}, {lanes})")],
        )


CASES = [
    json_bundle,
    tiny_checkpoints,
    recordings,
    arrays_in_memory,
    array_recorder,
    real_model,
    port_of_a_real_model,
    gymnasium_recorder,
]
