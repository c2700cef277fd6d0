"""Trajectories are compared a batch at a time, and no result depends on where the batches end."""

import tracemalloc

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import json_regress
from json_regress.plugin import Source
from json_regress_trajectory.format import reading
from json_regress_trajectory.plugin import json_regress_calibrate, json_regress_redact, json_regress_view
from json_regress_trajectory.render import curves, view
from json_regress_trajectory.rules import TrajectoryRules
from tests.mode_trajectory import reference
from tests.mode_trajectory.support import (
    RULES,
    compare,
    compare_files,
    episode,
    found,
    refusal,
    tensor,
    write,
)


@st.composite
def runs(draw):
    steps = []
    for name in draw(st.sampled_from(["abcd", "abcd", "abcd", "abc", "abdc", "acd", "a"])):
        states = draw(st.lists(st.sampled_from([8, 8, 8, 8.25, 9]), min_size=3, max_size=4))
        observations = [{"x": tensor(state), "y": tensor(int(state), label="int8")} for state in states]
        steps += episode(name, len(states) - 1, observations.__getitem__)
    return steps


def everything(expected, actual, given):
    """The report, the page, the calibration and the redacted file."""
    report = compare_files(expected, actual, **given)
    rules = msgspec.convert(RULES | given, TrajectoryRules)
    sources = Source.from_path("expected", expected), Source.from_path("actual", actual)
    episodes, panels, *rest = json_regress_view(*sources, rules, report)
    stored = json_regress_redact(sources[1], rules)
    calibration = json_regress_calibrate([sources], rules, 2)
    return report, episodes, list(panels.panels), rest, calibration, stored and b"".join(stored.chunks)


@settings(max_examples=30)
@given(
    runs(),
    runs(),
    st.fixed_dictionaries(
        {
            "align": st.sampled_from(["auto", "row", "episode"]),
            "max_findings": st.sampled_from([0, 3, 10]),
            "ignore": st.sampled_from([[], ["episode_id"], ["observation/y"]]),
        }
    ),
    st.integers(300, 2000),
)
def test_small_batches_give_what_one_batch_gives(tmp_path, expected, actual, rules, batch_bytes):
    paths = write(tmp_path / "e.jsonl", expected), write(tmp_path / "a.jsonl", actual)
    with pytest.MonkeyPatch.context() as patch:
        # The page then has to choose among the episodes.
        patch.setattr(curves, "MAX_ROWS", 2)
        patch.setattr(view, "MAX_ROWS", 2)
        whole = everything(*paths, rules)
        patch.setattr(reading, "_BATCH_BYTES", batch_bytes)
        assert everything(*paths, rules) == whole


def long_run(episodes, short=None):
    def observe(step):
        return tensor(*[step] * 500)

    return [
        step for number in range(episodes) for step in episode(f"ep{number}", 20 - (number == short), observe)
    ]


@pytest.mark.parametrize("align", ["auto", "row"])
def test_workers_agree_with_the_reference_over_several_batches(tmp_path, align):
    expected, actual = long_run(16), long_run(16, short=14)
    paths = write(tmp_path / "e.jsonl", expected), write(tmp_path / "a.jsonl", actual)
    assert paths[0].stat().st_size > reading._BATCH_BYTES

    report = json_regress.compare_files(*paths, RULES, align=align, max_findings=1000, jobs=2).to_dict()

    assert found(report) == list(reference.differences(expected, actual, align=align))


@pytest.mark.parametrize("align", ["auto", "row", "episode"])
def test_memory_does_not_grow_with_the_steps(tmp_path, monkeypatch, align):
    monkeypatch.setattr(reading, "_BATCH_BYTES", 1 << 16)
    peaks = []
    for episodes in (1, 4, 12):
        paths = (
            write(tmp_path / "e.jsonl", long_run(episodes)),
            write(tmp_path / "a.jsonl", long_run(episodes, 0)),
        )
        tracemalloc.start()
        assert compare_files(*paths, align=align, max_findings=0)["status"] == "mismatch"
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]


def test_a_late_fault_in_expected_comes_before_an_early_one_in_actual(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_BATCH_BYTES", 500)
    expected, actual = episode("a", 20), episode("a", 20)
    expected[18]["reward"] = actual[1]["reward"] = "high"

    location, _ = refusal(
        compare_files(write(tmp_path / "e.jsonl", expected), write(tmp_path / "a.jsonl", actual))
    )

    assert (location["side"], location["row"], location["line"]) == ("expected", 18, 19)


def test_ignored_ids_stay_hidden_where_rows_pair_by_episode():
    expected = episode("secret-1", 2) + episode("secret-2", 2)
    actual = episode("secret-3", 3) + episode("secret-4", 2)

    report = compare(expected, actual, align="episode", ignore=["episode_id"])

    assert found(report) == [("value_mismatch", "/1/terminated"), ("unexpected", "/2")]
    assert "secret" not in str(report)


def test_step_0_does_not_follow_step_255_in_a_later_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_BATCH_BYTES", 2000)
    steps = [step | {"step": step["step"] % 256} for step in episode("a", 300)]
    path = write(tmp_path / "wrapped.jsonl", steps)
    report = json_regress.compare_files(path, path, RULES)
    assert report.status == "error"
    assert "step 0 of episode 'a' is not one more than the step before it" in report.summary()
