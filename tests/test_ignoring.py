"""`ignore` and `ignore_paths` each reach every kind of file, and leave out nothing but what they name."""

import fnmatch
import json

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from json_regress import compare, compare_files

KEYS = st.sampled_from(["a", "b", "a.b", "ab", "0"])
GLOBS = st.lists(st.sampled_from(["a", "b", ".", ".", "*", "0"]), min_size=1, max_size=4).map("".join)


@settings(max_examples=300)
@given(st.lists(KEYS | st.just(0), min_size=1, max_size=3), GLOBS)
def test_in_json_a_glob_ignores_the_nodes_whose_dotted_names_it_matches(steps, glob):
    def document(leaf):
        for step in reversed(steps):
            leaf = [leaf] if step == 0 else {step: leaf}
        return leaf

    starts = (0, 1) if steps[0] == 0 else (0,)
    names = [".".join(map(str, steps[at:end])) for at in starts for end in range(at + 1, len(steps) + 1)]
    is_ignored = any(fnmatch.fnmatchcase(name, glob) for name in names)
    # An index is matched by its digits or by a lone star, and by no other wildcard.
    if is_ignored and 0 in steps and "*" in glob and "0" in glob:
        return
    verdict = "error" if set(glob) == {"*"} else "match" if is_ignored else "mismatch"
    assert compare(document(1), document(2), ignore=[glob]).status == verdict


@pytest.mark.parametrize(
    ("path", "ignored"),
    [
        ("$..token", {"token", "user.token", "a/token"}),
        ("/token", {"token"}),
        ("/user/token", {"user.token"}),
        ("$.*.token", {"user.token", "a/token"}),
        ("$.user..*", {"user.token", "user.id"}),
        # A `model` that is noise in a JSON file does not take the weights with it.
        ("/model", set()),
        ("$..model", set()),
    ],
)
def test_a_path_ignores_the_tensors_whose_names_it_spells(tmp_path, path, ignored):
    names = {"token", "user.token", "user.id", "a/token", "tokens", "my_token", "model.weight"}
    for side in (0, 1):
        save_file({name: np.full(1, side) for name in names}, tmp_path / f"{side}.safetensors")
    report = compare_files(tmp_path / "0.safetensors", tmp_path / "1.safetensors", ignore_paths=[path])
    assert {finding["location"]["tensor"] for finding in report["findings"]} == names - ignored


def table(n):
    return pa.table({"id": [n], "token": [str(n)], "hits": [[{"token": str(n), "rank": 1}]]})


@pytest.mark.parametrize(
    ("paths", "differing"),
    [(["$..token"], 1), (["/token"], 2), (["$[*].token", "$[*].hits[*].token"], 1), (["/other/token"], 3)],
)
def test_a_path_ignores_columns(paths, differing):
    assert compare(table(1), table(2), ignore_paths=paths)["statistics"]["differing_columns"] == differing


def test_a_path_to_a_part_of_a_column_or_a_tensor_is_refused():
    for value, path in ((table(1), "/0/token"), (table(1), "$..hits[0]"), ({"w": np.ones(2)}, "/w/0")):
        mode = "tensor" if isinstance(value, dict) else "table"
        report = compare(value, value, mode=mode, ignore_paths=[path])
        assert report["first_difference"]["code"] == "invalid_rules"
        assert "can only be left out whole" in report.summary()


def test_a_name_starts_at_each_record_beside_arrays_too():
    expected, actual = ([{"w": np.ones(2), "token": token}] for token in "ab")
    assert compare(expected, actual, ignore=["token"])
    assert not compare({"user": expected[0]}, {"user": actual[0]}, ignore=["token"])


@pytest.mark.parametrize(
    "name",
    [
        "lr",
        "learning_rate",
        "eps",
        "rms_norm_eps",
        "critic_lr",
        "ddpm_epsilon",
        "BASE_LR",
        "learningRate",
        "lr-AdamW",
    ],
)
def test_an_absolute_tolerance_does_not_reach_a_small_setting(tmp_path, name):
    for side, (setting, loss) in enumerate([(1e-5, 0.5), (1.001e-5, 0.50001)]):
        (tmp_path / str(side)).mkdir()
        (tmp_path / f"{side}/config.json").write_text(json.dumps({"text": {name: setting}, "loss": loss}))
    folders = tmp_path / "0", tmp_path / "1"
    report = compare_files(*folders, absolute=1e-4)
    assert [finding["location"]["path"] for finding in report["findings"]] == [f"/text/{name}"]
    assert f"does not reach {name}" in report.summary()
    assert compare_files(*folders, absolute=1e-4, relative=1e-2)
    assert compare_files(*folders, absolute=1e-4, tolerances=[{"path": f"$..['{name}']", "absolute": 1e-7}])

    expected, actual = ({"w": np.ones(2), name: setting} for setting in (1e-5, 5e-5))
    assert f"does not reach {name}" in compare(expected, actual, absolute=1e-4).summary()
    assert compare(expected, actual, overrides=[{"match": name, "absolute": 1e-4}])
    # The noise that a diffusion model predicts is called `eps` too.
    assert compare({name: np.zeros(2, "float32")}, {name: np.full(2, 1e-5, "float32")}, absolute=1e-4)
