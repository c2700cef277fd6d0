"""What is not a valid trajectory."""

import json

import pytest

from tests.mode_trajectory.support import compare, compare_files, episode, found, refusal, tensor, write

VALID = episode("a", 2) + episode("b", 2)


def changed(row, **fields):
    step = {field: value for field, value in (VALID[row] | fields).items() if value is not ...}
    return [*VALID[:row], step, *VALID[row + 1 :]]


@pytest.mark.parametrize("suffix", [".json", ".jsonl"])
@pytest.mark.parametrize(
    ("steps", "row", "cause"),
    [
        (changed(0, step=1), 0, "only step 0"),
        (changed(2, step=2), 2, "only step 0"),
        (changed(1, step=2), 1, "one more"),
        (changed(3, step=0), 3, "one more"),
        (VALID + episode("a", 1), 4, "earlier episode"),
        (changed(0, truncated=True), 1, "follows the end"),
        (changed(1, terminated=False), 2, "before the last episode"),
        (changed(3, observation=tensor(1 + 1e-12)), 3, "not exactly"),
        (changed(3, observation=tensor(1, label="float64")), 3, "not exactly"),
        (changed(1, done=True), 1, "`done`"),
        (changed(1, info={}), 1, "`info`; a step has exactly"),
        (changed(2, reward=...), 2, "reward"),
        (changed(2, reward="1"), 2, "reward"),
        (changed(2, reward=True), 2, "reward"),
        (changed(2, reward=[]), 2, "reward"),
        (changed(1, step=0.5), 1, "whole"),
        (changed(1, step=True), 1, "whole"),
        (changed(1, step=10**30), 1, "one more"),
        (changed(3, terminated=1), 3, "terminated"),
        (changed(0, episode_id=""), 0, "episode_id"),
        (changed(3, action=1), 3, "action: expected a tensor"),
        (changed(2, observation={"x": [0.5]}), 2, "observation/x/0"),
        ([*VALID, 1], 4, "object"),
    ],
)
def test_a_breach_names_its_side_and_row_under_any_tolerance(tmp_path, suffix, steps, row, cause):
    paths = write(tmp_path / f"e{suffix}", VALID), write(tmp_path / f"a{suffix}", steps)

    location, message = refusal(compare_files(*paths, absolute=100))

    line = {"line": row + 1} if suffix == ".jsonl" else {}
    assert location == {"side": "actual", "row": row, "path": f"/{row}", **line}
    assert cause in message


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"action": tensor(0.5, label="int64")}, "action: a fraction"),
        ({"action": {"shape": [1], "data": [1]}}, "dtype"),
        ({"action": {"shape": [1], "dtype": "int64"}}, "data"),
        ({"action": tensor(1) | {"data": {"a": 1}}}, "flat array"),
        (
            {"next_observation": {"a": tensor(1), "b/c": tensor(1) | {"shape": [2]}}},
            "next_observation/b~1c: the shape",
        ),
    ],
)
def test_a_malformed_tensor_is_located_even_if_it_is_ignored(fields, cause):
    location, message = refusal(compare(changed(3, **fields), VALID, ignore=list(fields)), "invalid_input")

    assert (location["side"], location["row"]) == ("expected", 3)
    assert cause in message


@pytest.mark.parametrize("suffix", [".json", ".jsonl"])
def test_rows_are_counted_across_batches(tmp_path, suffix):
    steps = episode("a", 9000)
    steps[8500]["next_observation"] = steps[8501]["observation"] = tensor(None)
    path = write(tmp_path / f"e{suffix}", steps)

    assert refusal(compare_files(path, path), "invalid_input")[0]["row"] == 8500


def test_only_an_array_is_a_trajectory():
    assert "array of steps" in refusal(compare({"steps": VALID}, VALID))[1]


def test_what_the_contract_allows():
    for steps in (
        [],
        episode("a", 3, finished=False),
        changed(1, truncated=True),
        changed(1, observation=tensor(1.0)),
    ):
        assert compare(steps, steps)["status"] == "match"
    assert found(compare([], VALID[:1])) == [("unexpected", "/0")]
    assert found(compare(VALID[:1], [], align="episode")) == [("missing", "/0")]
    assert compare([], [], align="episode")["status"] == "match"


def test_an_observation_may_have_parts_named_like_a_tensors_members():
    def steps(value):
        return episode("a", 1, lambda _: {"shape": tensor(1), "dtype": [tensor(2)], "data": tensor(value)})

    assert [path for _, path in found(compare(steps(1), steps(2)))] == [
        "/0/observation/data",
        "/0/next_observation/data",
    ]


@pytest.mark.parametrize("suffix", [".json", ".jsonl"])
@pytest.mark.parametrize(
    ("old", "new", "code", "cause"),
    [
        ('"reward": 1.0', '"reward": 7, "reward": 1.0', "invalid_input", "repeated"),
        ('"data": [1]', '"data": [7], "data": [1]', "invalid_input", "repeated"),
        ('{"x": ', '{"x": 7, "x": ', "invalid_input", "repeated"),
        ('"reward": 1.0', '"reward": 1e-999', "invalid_input", "double"),
        ('"reward": 1.0', '"reward": 1e999', "invalid_input", "double"),
        ('"step": 0', '"step": 1e-999', "invalid_input", "double"),
        ('"data": [0]', '"data": [1e-999]', "invalid_input", "double"),
        ('"data": [1]', '"note": 1e999, "data": [1]', "invalid_input", "double"),
        ('"data": [1]', f'"note": {"[" * 130}{"]" * 130}, "data": [1]', "invalid_input", "128"),
        ('{"x": ', f'{{"deep": {"[" * 130}{"]" * 130}, "x": ', "invalid_input", "128"),
        ('"reward": 1.0', '"reward": nan', "invalid_json", "NaN"),
        ('"a"', '"\udcff"', "invalid_json", "UTF-8"),
        ('"x"', '"\udcff"', "invalid_json", "UTF-8"),
    ],
)
def test_the_rules_of_json_hold_everywhere(tmp_path, suffix, old, new, code, cause):
    path = write(tmp_path / f"e{suffix}", episode("a", 2, lambda step: {"x": tensor(step)}))
    path.write_text(path.read_text().replace(old, new, 1), errors="surrogateescape")

    assert cause in refusal(compare_files(path, path), code)[1]


def test_json_lines_as_they_are_really_saved(tmp_path):
    clean, saved = write(tmp_path / "e.json", VALID), tmp_path / "a.NDJSON"

    saved.write_bytes("\r\n\r\n".join(map(json.dumps, VALID)).encode("utf-16"))
    assert compare_files(clean, saved)["status"] == "match"
    saved.write_bytes("\n\n".join(map(json.dumps, changed(3, step=9))).encode("utf-8-sig"))
    assert refusal(compare_files(clean, saved))[0]["line"] == 7
    saved.write_text("\n")
    assert "no record" in refusal(compare_files(clean, saved), "invalid_json")[1]
    saved.write_text(json.dumps(VALID[0]) + "\n" + json.dumps(VALID[1])[:-9])
    assert refusal(compare_files(clean, saved), "invalid_json")[0]["line"] == 2


def test_a_repeated_key_is_refused_beside_arrays_of_tensors(tmp_path):
    steps = episode("a", 1, lambda step: tensor(step))
    steps[0]["action"] = [tensor(1)]
    path = tmp_path / "run.jsonl"
    path.write_text(json.dumps(steps[0]).replace('"reward"', '"reward": 5, "reward"'))
    assert "repeated" in refusal(compare(steps, path), "invalid_input")[1]
    assert compare(write(tmp_path / "good.json", steps), steps)["status"] == "match"


def test_a_tensor_with_one_malformed_member_is_not_taken_for_a_container():
    steps = episode("a", 1)
    steps[0]["action"] = {"shape": [1], "dtype": tensor(1), "data": [1]}
    assert "not a tensor" in refusal(compare(steps, steps), "invalid_input")[1]
