"""What a file says beside its tensors is compared, and what the rules ignore stays out of stored files."""

import base64
import collections
import contextlib
import dataclasses
import json
import types

import numpy as np
import pytest
from safetensors.numpy import save_file

from json_regress_checkpoints.recorder import Recorder
from tests.mode_checkpoints.helpers import METADATA, bundle, checkpoint, compare, error, found, write

SECRET = "sk-0123456789abcdef"
SECRET_NUMBER = 7306916068917079330


def with_members(data=(1.0,), **members):
    one = checkpoint("a", data)
    return bundle(one | {"tensor": one["tensor"] | members})


def saved(path, **file_metadata):
    one = checkpoint("a")
    del one["tensor"]
    manifest = {"json-regress-checkpoints": json.dumps(bundle(one))}
    save_file({one["id"]: np.ones(1, np.float32)}, path, manifest | file_metadata)
    return path


def test_a_member_beside_a_json_tensor_is_compared(cli, tmp_path):
    paths = [write(tmp_path / f"{scale}.json", with_members(scale=scale)) for scale in (0.5, 99)]
    done = cli("compare", *paths, "--rule", "mode=checkpoints", "--rule", "absolute=100", "--html", "p.html")
    assert done.code == 1 and "layer a, member scale: expected 0.5, actual 99" in done.out
    assert compare(paths[0], with_members(scale=0.5))["status"] == "match"
    assert compare(*paths, ignore=["*/scale"])["status"] == "match"
    recording = write(tmp_path / "run.safetensors", with_members())
    assert (
        compare(recording, paths[0])["first_difference"]["location"]["path"] == "/checkpoints/0/tensor/scale"
    )


def test_a_diverging_layer_comes_before_a_member(cli, tmp_path):
    paths = [write(tmp_path / f"{n}.json", with_members([n], scale=n)) for n in (1, 2)]
    assert found(compare(*paths)) == [("numeric_mismatch", "a"), ("value_mismatch", "a")]
    out = cli("compare", *paths, "--rule", "mode=checkpoints").out
    assert "1 of 1 differs" in out and "member scale" in out


def test_other_metadata_of_two_safetensors_files_is_compared_but_for_bookkeeping(cli, tmp_path):
    expected = saved(tmp_path / "e.safetensors", lora_alpha="8", format="pt")
    actual = saved(tmp_path / "a.safetensors", lora_alpha="64", total_size="4")
    done = cli("compare", expected, actual)
    assert done.code == 1 and '/__metadata__/lora_alpha: expected "8", actual "64"' in done.out
    assert compare(expected, actual, ignore=["__metadata__.lora_alpha"])["status"] == "match"
    assert compare(expected, with_members())["status"] == "match"


@pytest.mark.parametrize("label", ["torch.int64", "long", "token_id"])
def test_a_whole_number_under_another_label_is_not_rounded(label):
    sides = [bundle(checkpoint("a", [1700000000000000000 + n], dtype=label)) for n in (1, 100)]
    assert compare(*sides, relative=1e-3)["status"] == "mismatch"


def everything_in(path):
    """The bytes of a failure bundle, and of whatever it holds in base64."""
    texts, waiting = [path.read_bytes()], [json.loads(path.read_bytes())]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict | list):
            waiting += value.values() if isinstance(value, dict) else value
        elif isinstance(value, str):
            with contextlib.suppress(ValueError):
                texts.append(base64.b64decode(value, validate=True))
    return b"".join(texts)


@pytest.mark.parametrize("suffix", [".json", ".safetensors"])
def test_an_ignored_layer_reaches_no_bundle_which_replays_to_the_same_report(cli, tmp_path, suffix):
    paths = []
    for value, name in ((1, "prompt"), (2, "input")):
        run = bundle(checkpoint(name, [SECRET_NUMBER], dtype="int64"), checkpoint("a", [value]), key=SECRET)
        paths.append(write(tmp_path / f"{value}{suffix}", run))
    rules = {"schema_version": 1, "mode": "checkpoints", "rename": {"input": "prompt"}}
    (tmp_path / "rules.json").write_text(
        json.dumps(rules | {"ignore": ["prompt"], "variable_metadata": ["key"]})
    )
    done = cli("compare", *paths, "rules.json", "--format", "json", "--repro", "failure.json")
    held = everything_in(tmp_path / "failure.json")
    assert b"model_id" in held
    for secret in (SECRET.encode(), str(SECRET_NUMBER).encode(), SECRET_NUMBER.to_bytes(8, "little")):
        assert secret not in held
    assert (done.code, cli("replay", "failure.json", "--format", "json").out) == (1, done.out)


@pytest.mark.parametrize("as_arrays", [True, False])
def test_an_ignored_layer_reaches_no_baseline(pytester, as_arrays):
    run = bundle(checkpoint("prompt", [SECRET_NUMBER], dtype="int64"), checkpoint("a"))
    pytester.makepyfile(f"""
        import numpy as np
        def test(regress):
            run = {run}
            for one in run["checkpoints"] if {as_arrays} else ():
                one["tensor"] = np.array(one["tensor"]["data"], one["tensor"]["dtype"])
            regress(run, mode="checkpoints", ignore=["prompt"])
    """)
    pytester.runpytest_subprocess("--regress-update").assert_outcomes(passed=1)
    (baseline,) = (path for path in (pytester.path / "__regress__").rglob("*") if path.is_file())
    assert str(SECRET_NUMBER).encode() not in baseline.read_bytes()
    assert SECRET_NUMBER.to_bytes(8, "little") not in baseline.read_bytes()
    assert compare(baseline, run, ignore=["prompt"])["status"] == "match"
    assert found(compare(baseline, run)) == [("shape_mismatch", "prompt")]


def test_ignored_members_and_file_metadata_reach_no_bundle(cli, tmp_path):
    text = write(tmp_path / "e.json", with_members([2], key=SECRET))
    binary = saved(tmp_path / "a.safetensors", key=SECRET)
    rule = 'ignore=["a/key", "__metadata__.key"]'
    assert cli("compare", text, binary, "--rule", rule, "--repro", "failure.json").code == 1
    assert SECRET.encode() not in everything_in(tmp_path / "failure.json")


def test_an_ignored_part_of_json_text_in_file_metadata_is_neither_shown_nor_stored(cli, tmp_path):
    expected, same, changed = (
        saved(
            tmp_path / f"{index}.safetensors", config=json.dumps({"token": f"{SECRET}{index}", "rank": rank})
        )
        for index, rank in enumerate((8, 8, 64))
    )
    assert compare(expected, same, ignore=["__metadata__.config.token"])["status"] == "match"
    done = cli("compare", expected, changed, "--rule", 'ignore_paths=["$..token"]', "--repro", "failure.json")
    assert done.code == 1 and "64" in done.out and SECRET not in done.out
    assert SECRET.encode() not in everything_in(tmp_path / "failure.json")
    replayed = cli("replay", "failure.json", "--format", "json")
    assert json.loads(replayed.out)["first_difference"]["location"]["path"] == "/__metadata__/config"


@pytest.mark.parametrize("prefixes", [("", "_orig_mod."), ("base_model.model.", "")])
def test_a_layer_is_ignored_through_a_wrapper(cli, tmp_path, prefixes):
    paths = []
    for value, prefix in enumerate(prefixes):
        prompt = checkpoint(f"{prefix}prompt", [SECRET_NUMBER], dtype="int64")
        paths.append(
            write(tmp_path / f"{value}.safetensors", bundle(prompt, checkpoint(f"{prefix}a", [value])))
        )
    report = compare(*paths, ignore=["prompt"], absolute=1)
    assert (report["status"], report["statistics"]["ignored_checkpoints"]) == ("match", 1)
    assert cli("compare", *paths, "--rule", 'ignore=["prompt"]', "--repro", "failure.json").code == 1
    assert SECRET_NUMBER.to_bytes(8, "little") not in everything_in(tmp_path / "failure.json")


@pytest.mark.parametrize("prefixes", [("", "base_model.model."), ("base_model.model.", "")])
@pytest.mark.parametrize("rule", ['ignore=["base_model*prompt"]', 'ignore_paths=["$.base_model..prompt"]'])
def test_a_rule_that_names_a_layer_only_within_its_wrapper_is_refused(cli, tmp_path, prefixes, rule):
    paths = []
    for value, prefix in enumerate(prefixes):
        prompt = checkpoint(f"{prefix}prompt", [SECRET_NUMBER], dtype="int64")
        paths.append(
            write(tmp_path / f"{value}.safetensors", bundle(prompt, checkpoint(f"{prefix}a", [value])))
        )
    code, message = error(compare(*paths, ignore=["base_model.model.prompt"], unpaired="allow"))
    assert code == "invalid_rules" and "ignore 'prompt' instead" in message
    assert cli("compare", *paths, "--rule", rule, "--repro", "failure.json").code == 2
    assert not (tmp_path / "failure.json").exists()
    wrapped = paths[prefixes.index("base_model.model.")]
    assert compare(wrapped, wrapped, ignore=["base_model.model.prompt"])["status"] == "match"


@pytest.mark.parametrize(
    ("rules", "advice", "right"),
    [
        ({"ignore": ["net.*prompt"]}, "ignore both 'prompt' and 'net.prompt'", ["prompt", "net.prompt"]),
        ({"ignore": ["prompt"]}, "ignore both 'prompt' and 'net.prompt'", ["prompt", "net.prompt"]),
        ({"ignore": ["net.prompt"], "rename": {"net.*": "*"}}, "ignore 'prompt' instead", ["prompt"]),
    ],
)
def test_a_rule_that_misses_a_layers_partner_is_refused(cli, tmp_path, rules, advice, right):
    paths = []
    for value, prefix in enumerate(("", "net.")):
        prompt = checkpoint(f"{prefix}prompt", [SECRET_NUMBER], dtype="int64")
        paths.append(
            write(tmp_path / f"{value}.safetensors", bundle(prompt, checkpoint(f"{prefix}a", [value])))
        )
    rules = rules | {"unpaired": "allow"}
    code, message = error(compare(*paths, **rules))
    assert code == "invalid_rules" and advice in message
    options = [f"--rule={key}={json.dumps(value)}" for key, value in rules.items()]
    assert cli("compare", *paths, *options, "--repro", "failure.json").code == 2
    assert not (tmp_path / "failure.json").exists()
    assert compare(*paths, **rules | {"ignore": right}, absolute=1)["status"] == "match"


@pytest.mark.parametrize(
    "holder", [dict, lambda **run: types.MappingProxyType(run), dataclasses.make_dataclass("Run", bundle())]
)
@pytest.mark.parametrize(
    ("value", "advice"),
    [
        (np.ones(2, np.float32), "tolist()"),
        (collections.namedtuple("Login", "user token")("ann", SECRET), "_asdict()"),
    ],
)
def test_metadata_that_json_would_lose_a_part_of_is_refused(holder, value, advice):
    run = holder(**bundle(checkpoint("a"), extra={"nested": [value]}))
    code, message = error(compare(run, run))
    assert code == "invalid_input" and advice in message and SECRET not in message


def test_the_recorder_refuses_an_array_as_metadata_and_takes_a_numpy_number(tmp_path):
    with pytest.raises(ValueError, match="would lose its dtype"):
        Recorder(tmp_path / "run.safetensors", **METADATA, mean=np.ones(2, np.float32))
    recording = write(tmp_path / "run.safetensors", bundle(checkpoint("a"), seed=np.int64(7)))
    assert compare(recording, bundle(checkpoint("a"), seed=7))["status"] == "match"
