"""Generated trajectories, in any spelling, against the reference."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from json_regress_trajectory.format import parsing, reading
from tests.mode_trajectory import reference
from tests.mode_trajectory.support import compare_files, episode, found, refusal, tensor, write

SUFFIXES = st.sampled_from([".json", ".jsonl"])


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(parsing, "_BATCH_ROWS", 4)
    monkeypatch.setattr(reading, "_BATCH_BYTES", 1500)


@st.composite
def tensors(draw):
    label = draw(st.sampled_from(["float32", "float64", "int64"]))
    values = [0, 1, -1, 2**62] if label == "int64" else [0, 0.25, 1, -2.5]
    others = draw(st.sampled_from([{}, {}, {}, {"unit": "m"}, {"unit": ["m", {"at": 1}]}]))
    return tensor(*draw(st.lists(st.sampled_from(values), max_size=2)), label=label) | others


TREES = st.recursive(
    tensors(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["a", "b", "data"]), inner),
    max_leaves=3,
)


@st.composite
def disturbed(draw, value):
    """Mostly the value itself, and at times with another number, a member less or another part."""
    change = draw(st.integers(0, 11))
    if change == 11:
        return draw(TREES)
    if reference.is_tensor(value):
        step = 1 if value["dtype"] == "int64" or change == 10 else 0.25
        return value | {"data": [number + step for number in value["data"]]} if change > 8 else value
    if isinstance(value, dict):
        return {key: draw(disturbed(member)) for key, member in list(value.items())[change == 10 :]}
    return [draw(disturbed(member)) for member in value]


@st.composite
def trajectories(draw, template):
    steps = []
    for name in draw(st.sampled_from(["ab", "a", "ba", "abc"])):
        states = draw(st.lists(disturbed(template), min_size=2, max_size=5))
        steps += episode(f"run:{name}", len(states) - 1, states.__getitem__)
    for step in steps:
        step["action"] = draw(disturbed(step["action"]))
        step["reward"] = draw(st.sampled_from([1, 1, 1, 1.25, 2]))
    return steps


def respelled(value):
    """The same value with its members in reverse, and its small whole numbers written with a point."""
    if isinstance(value, dict):
        return {key: respelled(member) for key, member in reversed(value.items())}
    if isinstance(value, list):
        return [respelled(member) for member in value]
    return float(value) if type(value) is int and 0 < value < 99 else value


RULES = st.fixed_dictionaries(
    {
        "absolute": st.sampled_from([0, 0.25, 5]),
        "align": st.sampled_from(["auto", "row", "episode"]),
        "ignore": st.lists(
            st.sampled_from(["reward", "action", "observation/a", "next_observation/0"]), max_size=1
        ),
    }
)


@given(st.data(), TREES, RULES, SUFFIXES, SUFFIXES)
def test_findings_agree_with_the_reference(tmp_path, data, template, rules, suffix, other_suffix):
    expected, actual = data.draw(trajectories(template)), data.draw(trajectories(template))
    wanted = list(reference.differences(expected, actual, **rules))
    path = write(tmp_path / f"e{suffix}", expected)

    report = compare_files(path, write(tmp_path / f"a{other_suffix}", actual), **rules, max_findings=1000)

    assert (found(report), report["findings_total"]) == (wanted, len(wanted))
    again = write(tmp_path / f"again{other_suffix}", respelled(expected))
    assert compare_files(path, again)["status"] == "match"


@given(st.data(), TREES, SUFFIXES)
def test_the_first_breach_agrees_with_the_reference(tmp_path, data, template, suffix):
    steps = data.draw(trajectories(template))
    for row in data.draw(st.lists(st.integers(0, len(steps) - 1), min_size=1, max_size=2)):
        changes = {
            "episode_id": st.sampled_from(["run:a", "run:b", "z"]),
            "step": st.sampled_from([0, 1, -1]),
            "observation": disturbed(steps[row]["observation"]),
            "terminated": st.booleans(),
            "truncated": st.booleans(),
        }
        field = data.draw(st.sampled_from(list(changes)))
        steps[row][field] = data.draw(changes[field])
    path = write(tmp_path / f"e{suffix}", steps)

    report = compare_files(path, path, absolute=100)

    if (row := reference.first_breach(steps)) is None:
        assert report["status"] == "match"
    else:
        assert refusal(report)[0]["row"] == row


DAMAGE = [b"", b"\xff", b"e999", b"e-999", b"true", b"null", *(bytes([c]) for c in b'019-.,[]{}" \n\\x')]


@pytest.mark.parametrize("suffix", [".json", ".jsonl"])
@given(st.integers(0, 820), st.integers(0, 2), st.sampled_from(DAMAGE))
def test_damaged_text_is_refused_or_compared_as_python_reads_it(tmp_path, suffix, at, length, piece):
    steps = episode("a", 2, lambda step: {"x": tensor(step + 0.5, 10), "y": [tensor(step, label="int8")]})
    good, damaged = write(tmp_path / f"e{suffix}", steps), tmp_path / f"a{suffix}"
    content = bytearray(good.read_bytes())
    content[at : at + length] = piece
    damaged.write_bytes(content)

    report = compare_files(good, damaged)

    if report["status"] == "error":
        assert report["first_difference"]["code"].startswith("invalid_"), report
    else:
        lines = filter(bytes.strip, bytes(content).splitlines())
        read = json.loads(content) if suffix == ".json" else list(map(json.loads, lines))
        assert reference.first_breach(read) is None
        assert found(report) == list(reference.differences(steps, read))
