"""Ordinary jobs that fail, to test what a reviewer sees. Each writes its files and gives its arguments."""

import json
import math
import random

import numpy as np

from tests.core.support import write

PROSE = " ".join(f"word{number}" for number in range(1500))
SCRIPT = "\n".join(f"line {number} of the script" for number in range(1, 601))


def tensor(*data):
    return {"shape": [len(data)], "dtype": "float64", "data": list(data)}


def crowded(folder):
    """One path could use up the whole list."""
    sides = [
        {
            "items": [{"price": number + shift} for number in range(500)],
            "users": [{"name": f"user {number} {word}"} for number in range(115)],
            **extra,
        }
        for shift, word, extra in ((0, "old", {"version": 3}), (0.5, "new", {}))
    ]
    write(folder, dict(zip(["e.json", "a.json"], sides, strict=True)))
    return ["e.json", "a.json"]


def texts(folder):
    expected = [{"id": "q7", "prose": PROSE, "script": SCRIPT, "note": "a b\nc d"}, {"id": "q8"}]
    changed = {
        "id": "q7",
        "prose": PROSE.replace("word1200 ", "changed "),
        "script": SCRIPT.replace("line 400 of", "line 400 in").replace("line 410 of the script\n", ""),
        "note": "a b\nc e",
    }
    write(folder, {"e.json": expected, "a.json": [{"id": "q8"}, changed]})
    return ["e.json", "a.json", "--rule", 'arrays=[{"path": "", "match": "key", "keys": ["id"]}]']


def tensors(folder):
    """A missing tensor comes after more than a hundred that differ."""
    noise = np.random.default_rng(0).normal(size=(8, 16))
    expected = {f"layer.{number}": noise for number in range(110)}
    actual = {name: values + 0.12341 for name, values in expected.items()}
    actual["layer.1"] = np.full_like(noise, np.nan)
    np.savez(folder / "e.npz", **expected, zhead=noise)
    np.savez(folder / "a.npz", **actual)
    return ["e.npz", "a.npz", "--rule", "absolute=0.001"]


def episodes(folder):
    """Twelve episodes of 200 steps. Rewards differ a little in all, and the last has a NaN."""
    for name, changed in (("e.json", False), ("a.json", True)):
        steps = [
            {
                "episode_id": f"run-{episode}",
                "step": step,
                "observation": tensor(0.5),
                "action": tensor(math.nan if changed and (episode, step) == (11, 150) else 1.0),
                "reward": 1.0002 if changed and step >= 130 else 1.0,
                "next_observation": tensor(0.5),
                "terminated": step == 199,
                "truncated": False,
            }
            for episode in range(12)
            for step in range(200)
        ]
        write(folder, {name: steps})
    return ["e.json", "a.json", "--rule", "mode=trajectory"]


def checkpoints(folder):
    """Thirty steps of twelve layers. An error starts at step 9, and from step 20 the last layers are NaN."""
    metadata = {"model_id": "m", "input_sha256": "0" * 64, "weights_sha256": "1" * 64}
    metadata |= {"generator": "tests", "backend": "python", "dtype": "float64", "randomness": "none"}
    for name, changed in (("e.json", False), ("a.json", True)):
        entries = []
        for step in range(30):
            for layer in range(12):
                error = 1e-7 * (1 + layer) if step < 9 or layer < 5 else 1e-3 * layer
                error = math.nan if step >= 20 and layer > 8 else error
                place = {"id": f"{step}/{layer}", "episode_id": "run", "step": step, "layer": f"h.{layer}"}
                entries.append({**place, "tensor": tensor(1.0 + error if changed else 1.0, 2.0)})
        write(folder, {name: {"schema_version": 1, "metadata": metadata, "checkpoints": entries}})
    return ["e.json", "a.json", "--rule", "mode=checkpoints", "--rule", "relative_l2=1e-5"]


def table(folder):
    for name, word, shift in (("e.csv", "quick", 0), ("a.csv", "slow", 0.0002)):
        rows = (f"{n},{n + 0.5 + shift},the {word} brown fox jumps over the lazy dog\n" for n in range(40))
        write(folder, {name: "id,score,text\n" + "".join(rows)})
    return ["e.csv", "a.csv"]


def directories(folder):
    write(
        folder,
        {"e/gone.txt": "", "e/bad.json": {}, "a/bad.json": "{", "e/log.txt": "a\nb\n", "a/log.txt": "a\nc\n"},
    )
    for number in range(12):
        write(folder, {f"e/{number}.json": {"n": number}, f"a/{number}.json": {"n": -1}})
    np.save(folder / "e/w.npy", np.zeros((70, 300)))
    np.save(folder / "a/w.npy", np.eye(70, 300))
    return ["e", "a"]


def shuffled(folder, suffix=".json", count=300):
    """The records are in another order, and one has changed."""
    records = [{"name": f"n{n}", "id": n, "score": n % 7, "kind": "row"} for n in range(count)]
    others = [records[0] | {"score": -1}, *records[1:]]
    random.Random(0).shuffle(others)
    for name, side in (("e", records), ("a", others)):
        write(folder, {name + suffix: side if suffix == ".json" else "\n".join(map(json.dumps, side))})
    return ["e" + suffix, "a" + suffix]


JOBS = [crowded, texts, tensors, episodes, checkpoints, table, directories]
