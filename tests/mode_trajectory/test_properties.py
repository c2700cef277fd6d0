"""Random trajectories, in random spellings, against the reference."""

import copy
import json
import os
import random

import pytest

from json_regress.jsontext import read_lines
from json_regress_trajectory import reading
from tests.mode_trajectory import reference
from tests.mode_trajectory.support import compare_files, episode, found, refusal, tensor, write

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "150"))


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(reading, "_BATCH_ROWS", 4)
    monkeypatch.setattr(reading, "read_lines", lambda source: read_lines(source, 1500))


def tree(generator, depth=0):
    choice = generator.random() * (1 + depth)
    if choice < 0.3:
        keys = generator.sample(
            ["a", "b", "data", "dtype"][: generator.choice([2, 3])], generator.choice([0, 1, 2, 2])
        )
        return {key: tree(generator, depth + 1) for key in keys}
    if choice < 0.45:
        return [tree(generator, depth + 1) for _ in range(generator.randrange(3))]
    label = generator.choice(["float32", "float32", "float64", "int64"])
    values = [0, 1, -1, 2**62] if label == "int64" else [0, 0.25, 1, -2.5]
    return tensor(*generator.choices(values, k=generator.choice([0, 1, 2, 2])), label=label)


def disturbed(generator, value):
    if generator.random() < 0.04:
        return tree(generator, 1)
    if reference.is_tensor(value):
        steps = [0] * 9 + [1, 1 if value["dtype"] == "int64" else 0.25]
        return value | {"data": [number + generator.choice(steps) for number in value["data"]]}
    if isinstance(value, dict):
        return {
            key: disturbed(generator, member) for key, member in value.items() if generator.random() > 0.04
        }
    return [disturbed(generator, member) for member in value]


def trajectory(generator, template):
    steps = []
    for name in generator.choice(["a", "ab", "ab", "ab", "ba", "abc"]):
        states = [disturbed(generator, template) for _ in range(generator.choice([2, 4, 4, 4, 13]))]
        steps += episode(f"run:{name}", len(states) - 1, states.__getitem__)
    for step in steps:
        step |= {
            "action": disturbed(generator, step["action"]),
            "reward": generator.choice([1] * 6 + [1.25, 2]),
        }
    return steps


def respelled(generator, value):
    if isinstance(value, dict):
        extra = {"unit": ["m", {"at": 1}]} if reference.is_tensor(value) and generator.random() < 0.02 else {}
        members = [(key, respelled(generator, member)) for key, member in value.items()]
        return dict(generator.sample(members, len(members)) if generator.random() < 0.2 else members) | extra
    if isinstance(value, list):
        return [respelled(generator, member) for member in value]
    return float(value) if type(value) is int and 0 < value < 99 and generator.random() < 0.1 else value


def saved(generator, folder, name, steps):
    return write(folder / f"{name}{generator.choice(['.json', '.jsonl'])}", respelled(generator, steps))


def test_findings_agree_with_the_reference(tmp_path):
    generator = random.Random(0)
    codes = set()
    for _ in range(ROUNDS):
        template = tree(generator)
        expected, actual = trajectory(generator, template), trajectory(generator, template)
        rules = {
            "absolute": generator.choice([0, 0.25, 5]),
            "align": generator.choice(["row", "episode"]),
            "ignore": generator.sample(
                ["reward", "action", "observation/a", "next_observation/0"], generator.randrange(2)
            ),
        }
        wanted = list(reference.differences(expected, actual, **rules))
        paths = saved(generator, tmp_path, "e", expected), saved(generator, tmp_path, "a", actual)

        report = compare_files(*paths, **rules, max_findings=1000)

        assert (found(report), report["findings_total"]) == (wanted, len(wanted)), (expected, actual, rules)
        assert compare_files(paths[0], saved(generator, tmp_path, "again", expected))["status"] == "match"
        codes |= {code for code, _ in wanted}
    assert len(codes) == 8


def test_the_first_breach_agrees_with_the_reference(tmp_path):
    generator = random.Random(1)
    for _ in range(ROUNDS):
        steps = copy.deepcopy(trajectory(generator, tree(generator)))
        for step in generator.choices(steps, k=generator.choice([1, 2])):
            field = generator.choice(["episode_id", "step", "observation", "terminated", "truncated"])
            choices = {
                "episode_id": ["run:a", "run:b", "z"],
                "step": [0, 1, -1],
                "observation": [disturbed(generator, step["observation"])],
            }
            step[field] = generator.choice(choices.get(field, [True, False]))
        path = saved(generator, tmp_path, "e", steps)

        report = compare_files(path, path, absolute=100)

        if (row := reference.first_breach(steps)) is None:
            assert report["status"] == "match"
        else:
            assert refusal(report)[0]["row"] == row


@pytest.mark.parametrize("suffix", [".json", ".jsonl"])
def test_damaged_text_is_refused_or_compared_as_python_reads_it(tmp_path, suffix):
    generator = random.Random(suffix)
    steps = episode("a", 2, lambda step: {"x": tensor(step + 0.5, 10), "y": [tensor(step, label="int8")]})
    good, damaged = write(tmp_path / f"e{suffix}", steps), tmp_path / f"a{suffix}"
    for _ in range(ROUNDS):
        content = bytearray(good.read_bytes())
        at = generator.randrange(len(content))
        pieces = [
            b"",
            b"\xff",
            b"e999",
            b"e-999",
            b"true",
            b"null",
            *(bytes([c]) for c in b'019-.,[]{}" \n\\x'),
        ]
        content[at : at + generator.randrange(3)] = generator.choice(pieces)
        damaged.write_bytes(content)

        report = compare_files(good, damaged)

        if report["status"] == "error":
            assert report["first_difference"]["code"].startswith("invalid_"), (report, content)
        else:
            lines = filter(bytes.strip, bytes(content).splitlines())
            read = json.loads(content) if suffix == ".json" else list(map(json.loads, lines))
            assert reference.first_breach(read) is None
            assert found(report) == list(reference.differences(steps, read)), content
