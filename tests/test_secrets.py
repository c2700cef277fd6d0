"""What the rules ignore is in no report, summary, page, JUnit file, bundle or baseline."""

import base64
import copy
import json
import pickle
import zipfile
from collections import namedtuple
from dataclasses import make_dataclass

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from json_regress import compare
from json_regress.plugin import Claim, Rules, hookimpl, register_mode, unregister_mode
from json_regress_checkpoints.recorder import Recorder
from tests.conftest import run_cli
from tests.core.support import rules, write
from tests.values.conftest import Baselines

SECRET = "sk-5ecre7"
SECRET_NUMBER = 7_351_864_209
OUTPUTS = ("--report", "report.json", "--html", "page.html", "--junit", "junit.xml", "--repro", "bundle.json")


def traces(secret):
    """The ways in which a file may hold it."""
    return (
        [str(secret).encode(), np.int64(secret).tobytes()] if secret == SECRET_NUMBER else [secret.encode()]
    )


def contents(path):
    """A file's bytes, followed by those of each file that it holds in base64."""
    found = [path.read_bytes()]

    def decode(members):
        found.extend(base64.b64decode(value) for key, value in members.items() if key.endswith("base64"))
        return members

    if path.suffix == ".json":
        json.loads(found[0], object_hook=decode)
    return b"".join(found)


def assert_kept_secret(folder, expected, actual, given_rules, secret=SECRET, bundled=True):
    """Compare with every output, and replay the bundle. `bundled=None` lets the bundle be refused."""
    write(folder, {"rules.json": given_rules})
    run = run_cli("compare", expected, actual, "rules.json", *OUTPUTS, cwd=folder)
    assert run.code in (1, 2), run.out
    written = [folder / name for name in OUTPUTS[1::2] if (folder / name).exists()]
    for content in [(run.out + run.err).encode(), *map(contents, written)]:
        assert not any(trace in content for trace in traces(secret))
    if (folder / "bundle.json").exists():
        assert bundled is not False
        replayed = run_cli("replay", "bundle.json", "--format", "json", cwd=folder)
        assert replayed.out == (folder / "report.json").read_text()
    else:
        assert not bundled, run.out
        assert "no bundle" in run.out
    return run


NAMES = st.sampled_from(["a", "b", "user", "x/y"])
FILLERS = st.recursive(
    st.none() | st.integers(0, 3) | st.sampled_from(["p", "q", 0.5]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=3,
)


@st.composite
def planted(draw):
    """Two documents that differ, each with a secret under `token`, and rules that ignore it."""
    steps = draw(st.lists(NAMES | st.just(0), max_size=3))
    sides = []
    for side in "ea":
        value = {"token": draw(st.sampled_from([SECRET + side, [SECRET], {SECRET: 1}])), "n": draw(FILLERS)}
        for step in reversed(steps):
            value = [value, draw(FILLERS)] if step == 0 else {"other": draw(FILLERS), step: value}
        sides.append({"side": side, "body": value})
    pointer = "".join("/" + str(step).replace("/", "~1") for step in ["body", *steps, "token"])
    change = draw(st.sampled_from(["none", "missing", "wrapped"]))
    if change == "missing":
        del draw(st.sampled_from(sides))["body"]
    elif change == "wrapped":
        sides[1]["body"] = [sides[1]["body"]]
    return *sides, {"ignore_paths": [draw(st.sampled_from([pointer, "$..token"]))]}, change


@settings(max_examples=25)
@given(planted(), st.sampled_from(["a.json", "a.jsonl", "folder/a.json"]))
def test_a_secret_anywhere_in_json(tmp_path_factory, case, name):
    expected, actual, ignoring, change = copy.deepcopy(case)
    folder = tmp_path_factory.mktemp("secret")
    if name.endswith(".jsonl"):
        ignoring["ignore_paths"] = [
            path if path[0] == "$" else f"/0{path}" for path in ignoring["ignore_paths"]
        ]
    write(folder, {f"e/{name}": expected, f"a/{name}": actual})
    inputs = ("e", "a") if "/" in name else (f"e/{name}", f"a/{name}")
    assert_kept_secret(folder, *inputs, rules(**ignoring), bundled=None if change == "wrapped" else True)


def write_with_secret(path, n, is_nested):
    """A file of the kind that its suffix says, in which `n` is to be compared and `token` to be ignored."""
    path.parent.mkdir(exist_ok=True)
    secret = f"{SECRET}{n}"
    record = {"n": n, **({"user": {"token": secret, "id": 1}} if is_nested else {"token": secret})}
    name = "user.token" if is_nested else "token"
    if path.suffix in (".json", ".jsonl"):
        path.write_text(json.dumps(record))
    elif path.suffix == ".csv":
        path.write_text(f"n,{name}\n{n},{secret}\n")
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pa.Table.from_pylist([record]), path, compression="none")
    elif path.suffix == ".arrow":
        pyarrow.feather.write_feather(pa.Table.from_pylist([record]), path, compression="uncompressed")
    elif path.suffix == ".npz":
        np.savez(path, n=n, **{name: np.frombuffer(secret.encode(), "uint8")})
    elif path.suffix == ".safetensors":
        save_file({"n": np.array([n])}, path, {name: secret})
    elif path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("record.json", json.dumps(record))
    else:
        path.write_bytes(
            {".png": b"\x89PNG\r\n", ".pkl": b"", ".log": b"x"}[path.suffix] + pickle.dumps(record)
        )


SUFFIXES = [
    ".json",
    ".jsonl",
    ".csv",
    ".parquet",
    ".arrow",
    ".npz",
    ".safetensors",
    ".zip",
    ".png",
    ".pkl",
    ".log",
]
IGNORING = [{"ignore_paths": ["$..token"]}, {"ignore": ["token", "*.token"]}, {"ignore": ["*tok*"]}]


@settings(max_examples=20)
@given(
    st.lists(st.sampled_from(SUFFIXES), min_size=2, unique=True),
    st.booleans(),
    st.sampled_from(IGNORING),
    st.sampled_from(["rules", "named mode", "project", "project's entry"]),
)
def test_a_secret_in_files_of_any_kind(tmp_path_factory, suffixes, is_nested, ignoring, place):
    folder = tmp_path_factory.mktemp("secret")
    for n, side in enumerate("ea"):
        for suffix in suffixes:
            write_with_secret(folder / side / f"file{suffix}", n, is_nested)
    given_rules = {"schema_version": 1}
    if place.startswith("project"):
        ((rule, entries),) = ignoring.items()
        entry = '[[tool.json-regress.files]]\nmatch = "*"\n' if place != "project" else ""
        (folder / "pyproject.toml").write_text(f"[tool.json-regress]\n{entry}{rule} = {json.dumps(entries)}")
    else:
        given_rules |= ignoring | ({"mode": "json"} if place == "named mode" else {})
    run = assert_kept_secret(folder, "e", "a", given_rules)
    assert f"{len(suffixes)} of {len(suffixes)} files differ" in run.out
    assert run.code == 1


@pytest.mark.parametrize("suffix", SUFFIXES[:7])
@pytest.mark.parametrize("ignoring", IGNORING[:2], ids=["paths", "names"])
def test_a_secret_in_a_file_given_to_the_fixture(tmp_path, suffix, ignoring):
    baselines = Baselines(tmp_path / "baselines")
    write_with_secret(file := tmp_path / f"file{suffix}", 1, is_nested=True)
    assert SECRET.encode() not in baselines.write(file, **ignoring).read_bytes()
    assert baselines.check(file, **ignoring)


FIXTURE_CASES = """
import pytest
from hypothesis import given, settings
from tests.test_secrets import planted

CASES = []

@settings(max_examples=40, derandomize=True, database=None)
@given(planted())
def collect(case):
    CASES.append(case)

collect()

@pytest.mark.parametrize("number", range(len(CASES)))
def test_json(regress, number):
    regress(CASES[number][SIDE], **CASES[number][2])
"""


def test_a_secret_anywhere_in_a_value_given_to_the_fixture(pytester, monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
    options = ("-p", "no:cacheprovider", "--tb=line")
    pytester.makepyfile(test_it=f"SIDE = 0\n{FIXTURE_CASES}")
    assert pytester.runpytest_subprocess(*options, "--regress-update").ret == 0
    assert pytester.runpytest_subprocess(*options).ret == 0
    pytester.makepyfile(test_it=f"SIDE = 1  # the other\n{FIXTURE_CASES}")
    failed = pytester.runpytest_subprocess(*options, "--regress-repro", "bundles")
    assert "passed" not in failed.parseoutcomes()
    assert SECRET not in failed.stdout.str()
    written = [*pytester.path.glob("__regress__/*/*"), *pytester.path.glob("bundles/*")]
    assert len(written) > 60
    assert not any(SECRET.encode() in contents(path) for path in written)


@pytest.mark.parametrize(
    "check",
    [
        f"regress({{'w': np.ones(2), 'token': {SECRET!r}}}, ignore_paths=['/token'])",
        f"regress({{'w': np.ones(2), 'token': {SECRET!r}}}, ignore=['token'])",
        f"regress(Login(np.ones(2), {SECRET!r}), ignore=['token'])",
        f"regress([Login(np.ones(2).tolist(), {SECRET!r})], ignore_paths=['$..token'])",
        f"regress({{'w': np.ones(2), 'key': np.array([{SECRET_NUMBER}])}}, ignore=['key'])",
        f"regress({{'w': np.ones(2), 'key': np.array([{SECRET_NUMBER}])}}, ignore_paths=['$..key'])",
    ],
    ids=range(6),
)
def test_a_secret_beside_arrays_given_to_the_fixture(pytester, check):
    source = "import collections, numpy as np\nLogin = collections.namedtuple('Login', 'w token')\n"
    source += f"def test_one(regress):\n    {check}\n"
    pytester.makepyfile(test_it=source)
    pytester.runpytest_subprocess("--regress-update").assert_outcomes(passed=1)
    pytester.makepyfile(test_it=source.replace("np.ones(2)", "np.zeros(2)"))
    pytester.runpytest_subprocess("--regress-repro", "bundles").assert_outcomes(failed=1)
    written = [*pytester.path.glob("__regress__/*/*"), *pytester.path.glob("bundles/*")]
    assert len(written) == 2
    for path in written:
        assert not any(trace in contents(path) for trace in traces(SECRET) + traces(SECRET_NUMBER))


@settings(max_examples=40)
@given(planted(), st.sampled_from([None, np.ones(2)]))
def test_a_secret_anywhere_in_named_tuples(tmp_path_factory, case, beside):
    def with_tuples(value):
        if isinstance(value, list):
            return list(map(with_tuples, value))
        if not isinstance(value, dict):
            return value
        members = {key: with_tuples(member) for key, member in value.items()}
        is_record = "token" in members or "user" in members
        return namedtuple("Record", members)(**members) if is_record and "x/y" not in members else members

    expected, actual = (with_tuples(side) | {"beside": beside} for side in case[:2])
    folder = tmp_path_factory.mktemp("secret")
    baselines = Baselines(folder / "baselines")
    baselines.write(expected, **case[2])
    reports = compare(expected, actual, **case[2]), baselines.check(actual, repro=folder, **case[2])
    assert not any(reports)
    written = [contents(path) for path in folder.rglob("*.*")]
    assert not any(
        SECRET.encode() in text for text in [*written, *(each.to_json().encode() for each in reports)]
    )


Login = namedtuple("Login", "user token")
FrozenLogin = make_dataclass("FrozenLogin", ["user", "token"], frozen=True)


@pytest.mark.parametrize("key", [Login("a", SECRET), FrozenLogin("a", SECRET), (1, Login("a", SECRET))])
@pytest.mark.parametrize("one", [1, np.ones(2)])
@pytest.mark.parametrize("rules", [{"ignore_paths": ["$..token"]}, {"ignore": ["*token"]}])
def test_a_key_with_named_fields_is_refused_and_not_shown(key, one, rules):
    report = compare({key: one}, {key: one + 1}, **rules)
    assert "cannot be a JSON key" in report.summary()
    assert SECRET not in report.to_json()
    assert compare(list({key: one}.items()), list({key: one}.items()))


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    ("beside", "rules"),
    [
        (None, {"ignore_paths": ["$..token"]}),
        (None, {"ignore_paths": ["$..token"], "arrays": [{"path": "/logins", "match": "unordered"}]}),
        (np.ones(2), {"ignore_paths": ["$..token"]}),
        (np.ones(2), {"ignore_paths": ["$..token"], "relative_l2": 0.1}),
        (np.ones(2), {"ignore": ["*.token"]}),
    ],
)
def test_an_update_takes_out_a_secret_whose_tuple_has_gained_names(tmp_path, beside, rules, count):
    baselines = Baselines(tmp_path / "baselines")
    path = baselines.write({"logins": [("a", SECRET), ("b", SECRET)], "beside": beside, "n": 1}, **rules)
    assert SECRET.encode() in contents(path)
    named = {"logins": [Login("a", SECRET), Login("b", SECRET)], "beside": beside, "n": count}
    assert SECRET.encode() not in contents(baselines.write(named, **rules))
    assert baselines.check(named, **rules)


@pytest.mark.parametrize(
    ("one", "rules"),
    [
        (1, {"ignore_paths": ["$..token"]}),
        (np.ones(2), {"ignore_paths": ["$..token"]}),
        (np.ones(2), {"ignore": ["*token"]}),
    ],
)
def test_an_update_stores_no_secret_whose_tuple_has_lost_its_names(tmp_path, one, rules):
    baselines = Baselines(tmp_path / "baselines")
    path = baselines.write(Login(one, SECRET), **rules)
    report = baselines.check((one * 2, SECRET), update=True, **rules)
    assert "hides a field by its name" in report.summary()
    assert SECRET.encode() not in contents(path) + report.to_json().encode()
    baselines.write(Login(one * 2, SECRET), **rules)


@pytest.mark.parametrize("beside", [1, np.ones(2)], ids=["json", "values"])
@pytest.mark.parametrize("form", [str, str.encode])
@pytest.mark.parametrize(
    "before",
    [
        "",
        "\ufeff",
        '{"first": 1}\n',
        ": ping\n\nevent: start\ndata: {}\n\ndata: ",
        '{"cut": [',
        "Sure: ```json\n",
        "<tool_call>",
    ],
)
def test_a_secret_in_json_lines_or_bytes(tmp_path, before, form, beside):
    bodies = [form(before + json.dumps({"n": n, "token": SECRET})) for n in (1, 2)]
    expected, actual = ({"reply": {"body": body}, "beside": beside} for body in bodies)
    report = compare(expected, actual, ignore_paths=["$..token"])
    assert report.status == "mismatch" and report.summary().count("<ignored text ") == 2
    assert not Baselines(tmp_path / "baselines").check(actual, update=True, ignore_paths=["$..token"])
    assert not list(tmp_path.rglob("*.*"))


@pytest.mark.parametrize("mode", ["table", "sft"])
@pytest.mark.parametrize(("column", "form"), [("id", str), ("body", str.encode)])
def test_a_secret_in_the_json_of_an_id_or_a_binary_cell(tmp_path, mode, column, form):
    for side in ("e", "a"):
        cells = {
            "input_ids": [[1, 2]],
            "labels": [[-100, 2]],
            column: [form(json.dumps({"token": SECRET + side}))],
        }
        pyarrow.parquet.write_table(pa.table(cells), tmp_path / f"{side}.parquet")
    given_rules = rules(mode=mode, ignore_paths=["$..token"])
    run = assert_kept_secret(tmp_path, "e.parquet", "a.parquet", given_rules, bundled=None)
    assert SECRET.encode().hex() not in run.out


@pytest.mark.parametrize(
    ("text", "path"),
    [
        ('INFO [1] {"auth": {"token": "%s"}} done', "$..auth.token"),
        ("got {'n': 1, 'token': '%s'}", "$..token"),
    ],
)
def test_a_secret_in_a_line_of_a_log(text, path):
    report = compare({"log": text % SECRET}, {"log": text % SECRET.upper()}, ignore_paths=[path])
    assert report.status == "mismatch" and SECRET not in report.to_json().lower()


def test_a_named_tuple_in_the_metadata_of_a_recording_is_refused(tmp_path):
    metadata = dict.fromkeys(("model_id", "generator", "backend", "dtype", "randomness"), "x")
    metadata |= dict.fromkeys(("input_sha256", "weights_sha256"), "a" * 64) | {"hub": [Login("a", SECRET)]}
    checkpoint = {"id": "0", "episode_id": "e", "step": 0, "layer": "out", "tensor": np.ones(1)}
    recording = {"schema_version": 1, "metadata": metadata, "checkpoints": [checkpoint]}
    report = compare(recording, recording, ignore_paths=["$..token"])
    assert report.status == "error" and "_asdict()" in report.summary() and SECRET not in report.to_json()
    with pytest.raises(ValueError, match="named tuple"):
        Recorder(tmp_path / "run.safetensors", **metadata)


def test_an_update_stores_no_csv_that_has_lost_its_header(tmp_path):
    baselines, file = Baselines(tmp_path / "baselines"), tmp_path / "out.csv"
    file.write_text(f"user,token,role\nann,{SECRET},user\nbo,{SECRET},admin\n")
    path = baselines.write(file, ignore=["token"])
    file.write_text(file.read_text().partition("\n")[2])
    report = baselines.check(file, update=True, ignore=["token"])
    assert report.status == "error" and SECRET not in path.read_text() + report.to_json()


def test_an_update_removes_no_file_if_several_could_be_the_old_baseline(tmp_path):
    baselines = Baselines(tmp_path)
    for suffix in (".npz", ".parquet"):
        (tmp_path / f"test_value{suffix}").write_text("the user's")
    assert baselines.check({"n": 1}, update=True)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".npz", ".parquet"]


def test_an_update_leaves_the_layout_of_a_baseline_that_has_no_secret(tmp_path):
    baselines = Baselines(tmp_path / "baselines")
    path = baselines.write([("a", "b")])
    path.write_text('[["a", "b"]]')
    assert baselines.write([Login("a", "b")], ignore_paths=["$..at"]).read_text() == '[["a", "b"]]'


@pytest.mark.parametrize("match", ["unordered", "aligned"])
@pytest.mark.parametrize("point", [namedtuple("Point", "x y"), lambda x, y: [x, y]])
def test_an_ignored_field_hides_nothing_in_an_element_that_takes_its_place(match, point):
    rules = {"ignore_paths": ["$..token"], "arrays": [{"path": "", "match": match}]}
    report = compare([Login("a", SECRET), point(1, 2)], [point(1, 3), Login("a", "new")], **rules)
    assert report.status == "mismatch" and SECRET not in report.to_json()
    assert not compare([Login("a", SECRET), point(1, 2)], [point(1, 3), point(1, 2)], **rules)
    same = compare([Login("a", SECRET), point(1, 2)], [point(1, 2), Login("a", "new")], **rules)
    assert bool(same) == (match == "unordered")


def test_a_secret_that_has_moved_into_a_named_tuple(tmp_path):
    baselines, ignoring = Baselines(tmp_path / "baselines"), {"ignore_paths": ["/user/token"]}
    expected = {"user": {"n": 1, "token": SECRET}}
    actual = {"user": [namedtuple("Login", "n token")(1, SECRET)]}
    assert 'actual [[1,"<ignored>"]]' in compare(expected, actual, **ignoring).summary()
    baselines.write(expected, **ignoring)
    assert SECRET not in baselines.check(actual, repro=tmp_path, **ignoring).to_json()
    assert "the same secret in a new place" in baselines.check(actual, update=True, **ignoring).summary()
    assert not any(SECRET.encode() in contents(path) for path in tmp_path.rglob("*.json"))


def test_an_update_takes_a_secret_out_of_a_baseline_that_still_matches(pytester):
    source = "def test_one(regress):\n    regress({{'token': {!r}, 'n': {}}}, {})".format
    pytester.makepyfile(test_it=source(SECRET, 1.0, ""))
    pytester.runpytest_subprocess("--regress-update")
    ignoring = "ignore_paths=['/token'], tolerances=[{'path': '/n', 'absolute': 1}]"
    pytester.makepyfile(test_it=source(SECRET, 1.5, ignoring))
    pytester.runpytest_subprocess("--regress-update").stdout.fnmatch_lines(["updated *"])
    baseline = pytester.path / "__regress__/test_it/test_one.json"
    assert json.loads(baseline.read_text()) == {"token": "<ignored>", "n": 1.0}
    pytester.runpytest_subprocess("--regress-update").stdout.fnmatch_lines(["nothing changed"])


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_an_ignored_tensor(tmp_path, suffix):
    for side, weight in (("e", 1.0), ("a", 2.0)):
        arrays = {"w": np.full(2, weight), "key": np.array([SECRET_NUMBER])}
        if suffix == ".npz":
            np.savez(tmp_path / f"{side}.npz", **arrays)
        else:
            save_file(arrays, tmp_path / f"{side}.safetensors")
    assert_kept_secret(tmp_path, f"e{suffix}", f"a{suffix}", rules("tensor", ignore=["key"]), SECRET_NUMBER)


def test_an_ignored_layer(tmp_path, request):
    for side, name in (("e", "expected"), ("a", "regression")):
        recording = json.loads(
            (request.config.rootpath / f"examples/files/checkpoints/{name}.json").read_text()
        )
        for checkpoint in recording["checkpoints"]:
            if checkpoint["layer"] == "hidden":
                checkpoint["tensor"] = {"shape": [], "dtype": "int64", "data": [SECRET_NUMBER]}
        write(tmp_path, {f"{side}.json": recording})
    given_rules = json.loads((request.config.rootpath / "examples/files/checkpoints/rules.json").read_text())
    assert_kept_secret(tmp_path, "e.json", "a.json", given_rules | {"ignore": ["hidden"]}, SECRET_NUMBER)


@pytest.mark.parametrize("metadata", [{"token": SECRET}, {"hub": [{"token": SECRET}]}], ids=["top", "nested"])
@pytest.mark.parametrize("mode", ["checkpoints", "tensor"])
def test_ignored_metadata_of_a_recording_or_an_index(tmp_path, request, mode, metadata):
    recording = json.loads((request.config.rootpath / "examples/files/checkpoints/expected.json").read_text())
    for side in "ea":
        own = json.loads(json.dumps(metadata).replace(SECRET, SECRET + side)) | {"side": side}
        index = {"metadata": own, "weight_map": {"w": "w.safetensors"}}
        document = index if mode == "tensor" else recording | {"metadata": recording["metadata"] | own}
        write(tmp_path, {f"{side}/a.index.json": document})
        save_file({"w": np.ones(1)}, tmp_path / side / "w.safetensors")
    given_rules = rules(mode, ignore_paths=["$..token"])
    assert "side" in assert_kept_secret(tmp_path, "e/a.index.json", "a/a.index.json", given_rules).out


@pytest.mark.parametrize("name", ["run.json", "run.jsonl"])
@pytest.mark.parametrize(
    ("ignore", "secret"),
    [
        ("*observation/key", SECRET_NUMBER),
        ("action", SECRET_NUMBER),
        ("reward", SECRET_NUMBER),
        ("action/note", SECRET),
        ("$..note", SECRET),
        ("episode_id", SECRET),
    ],
)
def test_an_ignored_field_of_a_trajectory(tmp_path, name, ignore, secret):
    def tensor(value):
        return {"shape": [], "dtype": "int64", "data": [value]}

    def planted_at(field, usual):
        return secret if field == ignore.replace("$..", "action/") else usual

    for side, length in (("e", 2), ("a", 3)):
        states = [{"at": tensor(at), "key": tensor(planted_at("*observation/key", 0))} for at in range(4)]
        steps = [
            {
                "episode_id": planted_at("episode_id", "one"),
                "step": step,
                "observation": states[step],
                "action": tensor(planted_at("action", 0)) | {"note": planted_at("action/note", "")},
                "reward": planted_at("reward", 0),
                "next_observation": states[step + 1],
                "terminated": step == length - 1,
                "truncated": False,
            }
            for step in range(length)
        ]
        write(tmp_path, {f"{side}/{name}": "\n".join(map(json.dumps, steps)) if name[-1] == "l" else steps})
    given_rules = rules("trajectory", **{"ignore_paths" if ignore[0] == "$" else "ignore": [ignore]})
    assert_kept_secret(tmp_path, f"e/{name}", f"a/{name}", given_rules, secret)


def test_rules_with_a_mistake_put_no_data_in_the_bundle(tmp_path):
    write(tmp_path, {"e.json": {"token": SECRET}, "a.json": {"token": SECRET}})
    run = assert_kept_secret(tmp_path, "e.json", "a.json", rules(ignore_path=["/token"]))
    assert "invalid_rules" in run.out


def test_text_that_does_not_parse_gets_no_bundle(tmp_path):
    write(tmp_path, {"e.json": {"token": SECRET}, "a.json": f'{{"token": "{SECRET}", oops'})
    run = assert_kept_secret(tmp_path, "e.json", "a.json", rules(ignore_paths=["/token"]), bundled=False)
    assert "invalid_json" in run.out


class LinesRules(Rules, frozen=True, kw_only=True):
    ignore: tuple[str, ...] = ()


class LinesMode:
    """A mode that has no `ignore_paths`, and no hook to redact a file."""

    @hookimpl
    def json_regress_rules(self):
        return LinesRules

    @hookimpl
    def json_regress_claim(self, source):
        return Claim.FORMAT if source.has_suffix(".lines") else None

    @hookimpl
    def json_regress_compare(self, expected, actual, findings):
        if expected.read_bytes() != actual.read_bytes():
            findings.add("changed", {}, {"actual": actual.read_bytes().decode()})


def test_a_mode_that_cannot_ignore_a_secret_neither_shows_nor_stores_it(tmp_path):
    texts = {"same.lines": (f"token={SECRET}",) * 2, "n.lines": ("n=1", "n=2")}
    texts["other.lines"] = "n=1", f"token={SECRET}"
    write(
        tmp_path, {f"{side}/{name}": both[at] for name, both in texts.items() for at, side in enumerate("ea")}
    )
    write(tmp_path, {"rules.json": {"schema_version": 1, "ignore_paths": ["$..token"]}})
    register_mode("lines", LinesMode())
    try:
        reports = {
            name: compare(tmp_path / "e" / name, tmp_path / "a" / name, tmp_path / "rules.json")
            for name in texts
        }
        stored = [
            Baselines(tmp_path / "baselines").check(tmp_path / "e/same.lines", update=True, **ignoring)
            for ignoring in ({"rules": tmp_path / "rules.json"}, {"ignore": ["token"]})
        ]
    finally:
        unregister_mode("lines")
    assert [report.status for report in reports.values()] == ["match", "mismatch", "error"]
    assert all("which the rules ignore" in report.summary() for report in stored)
    assert "mode 'lines' cannot leave that out" in reports["other.lines"].summary()
    assert SECRET not in reports["other.lines"].to_json()
    assert not (tmp_path / "baselines").exists()
