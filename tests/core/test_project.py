"""The project file, `files` entries, and folders that hold several kinds of file."""

import base64
import bz2
import gzip
import json
import lzma
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save

from json_regress import compare, compare_files
from tests.conftest import ROOT
from tests.core.support import error_of, install_plugin, mode_doing, rules, write

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PACKERS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd.compress}
PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def project(folder, text):
    write(folder, {"pyproject.toml": "[tool.json-regress]\n" + text.replace("[[", "[[tool.json-regress.")})


def weights(**values):
    return save({name: np.full(2, value, "f4") for name, value in values.items()})


def found(report):
    return [(finding["location"].get("file"), finding["code"]) for finding in report["findings"]]


def message_of(report):
    assert report.exit_code == 2
    return report["first_difference"]["details"]["message"]


@pytest.fixture
def mixed(tmp_path):
    """Both files differ by 0.25."""
    write(tmp_path / "e", {"m.json": {"loss": 0.5, "token": "sk-one"}, "w.safetensors": weights(w=0.5)})
    write(tmp_path / "a", {"m.json": {"token": "sk-one", "loss": 0.75}, "w.safetensors": weights(w=0.75)})
    return tmp_path


def test_the_example_pipeline_is_gated_and_its_bundle_replays_in_an_empty_folder(cli, tmp_path):
    for name in ("pipeline.py", "pyproject.toml"):
        shutil.copy(ROOT / "examples/pipeline" / name, tmp_path)
    for arguments in (["baseline"], ["outputs"], ["broken", "--bug"]):
        subprocess.run([sys.executable, "pipeline.py", *arguments], check=True)
    good = cli("compare", "baseline", "outputs")
    assert good.out.splitlines() == [
        "MATCH  mixed  5 files, 1 ignored",
        '  compared byte for byte: "histogram.png" (a PNG image)',
        "  with the rules of pyproject.toml",
    ]
    assert cli("compare", "baseline", "outputs", "--no-config").code == 1
    bad = cli("compare", "baseline", "broken", "--repro", "failure.json", "--html", "h", "--format=json")
    assert (bad.code, bad.json["statistics"]["differing_files"]) == (1, 5)
    secret = json.loads(
        gzip.decompress((tmp_path / "broken/predictions/part-0.jsonl.gz").read_bytes()).split(b"\n")[0]
    )
    bundle = (tmp_path / "failure.json").read_text()
    assert secret["request_id"] not in bundle + (tmp_path / "h").read_text()
    assert "text" in json.loads(bundle)["actual_files"]["predictions/part-0.jsonl.gz"]
    write(tmp_path, {"empty/failure.json": bundle, "empty/pyproject.toml": "[tool.json-regress]\nwrong = 1"})
    assert cli("replay", "failure.json", "--format=json", cwd=tmp_path / "empty").out == bad.out


def test_each_file_gets_its_own_mode_and_its_share_of_the_rules(mixed):
    report = compare_files("e", "a")
    assert (report.mode, found(report)) == (
        "mixed",
        [("m.json", "value_mismatch"), ("w.safetensors", "numeric_mismatch")],
    )
    assert [entry["mode"] for entry in report["statistics"]["files"]] == ["json", "tensor"]
    assert compare_files("e", "a", absolute=0.3)
    assert compare_files("e", "a", relative_l2=0.5, ignore_paths=["/loss"])
    assert compare_files("e", "a", jobs=2).to_json() == report.to_json()
    assert "no installed mode has a rule `absolut`" in message_of(compare_files("e", "a", absolut=1))


def test_a_named_mode_keeps_its_rules_to_itself(mixed):
    assert found(compare_files("e", "a", mode="tensor", absolute=0.3)) == [("m.json", "value_mismatch")]
    project(mixed, 'ignore_paths = ["/loss"]')
    assert compare_files("e", "a", mode="tensor", absolute=0.3, project_file=True)


def test_an_entry_can_name_the_mode_of_a_file_that_none_claims(tmp_path):
    write(tmp_path, {"e/x.out": "[1]", "a/x.out": "[ 1.0 ]"})
    assert found(compare_files("e", "a")) == [("x.out", "file_mismatch")]
    assert compare_files("e", "a", files=[{"match": ["*.out"], "mode": "json"}])


def test_a_plugin_changes_no_verdict_on_a_file_that_it_does_not_read(cli, tmp_path):
    claim = "@hookimpl\ndef json_regress_claim(source):\n"
    claim += "    return Claim.FORMAT if source.has_suffix('.npy') else None"
    env = install_plugin(tmp_path, "third", mode_doing("findings.add('theirs', {}, {})", claim))
    write(tmp_path, {"e/a.json": "[1]", "a/a.json": "[ 1 ]", "e/b.npy": "", "a/b.npy": ""})
    assert found(cli("compare", "e", "a", "--format=json", env=env).json) == [("b.npy", "theirs")]


@pytest.mark.parametrize("sides", [("one", "shards"), ("shards", "one")])
@pytest.mark.parametrize("variant", ["", ".fp16"])
def test_one_weights_file_pairs_with_the_same_weights_in_shards(tmp_path, sides, variant):
    write(tmp_path / "one", {f"model{variant}.safetensors": weights(w=1, b=2)})
    index = {"metadata": {"total_size": 16}, "weight_map": {"w": "1.safetensors", "b": "2.safetensors"}}
    files = {"1.safetensors": weights(w=1), "2.safetensors": weights(b=2)}
    write(tmp_path / "shards", {f"model.safetensors.index{variant}.json": index, **files})
    assert compare_files(*sides)
    write(tmp_path / "shards", {"2.safetensors": weights(b=3)})
    assert [finding["location"]["tensor"] for finding in compare_files(*sides)["findings"]] == ["b"]


def test_a_bundle_and_a_page_of_one_file_against_shards_hold_nothing_ignored(cli, tmp_path):
    write(
        tmp_path / "e",
        {"model.safetensors": save({"w": np.ones(2), "key": np.frombuffer(b"sk-secret", "u1")})},
    )
    index = {"weight_map": {"w": "1.safetensors", "key": "2.safetensors"}}
    shards = {
        "1.safetensors": save({"w": np.zeros(2)}),
        "2.safetensors": save({"key": np.frombuffer(b"sk-secret", "u1")}),
    }
    write(tmp_path / "a", {"model.safetensors.index.json": index, **shards})
    run = cli("compare", "e", "a", "--rule", 'ignore=["key"]', "--repro", "b", "--html", "h", "--format=json")
    assert (run.code, cli("replay", "b", "--format=json").out) == (1, run.out)
    bundle = json.loads((tmp_path / "b").read_text())
    for file in [*bundle["expected_files"].values(), *bundle["actual_files"].values()]:
        assert b"sk-secret" not in base64.b64decode(file.get("base64", ""))


def test_text_gets_its_first_differing_lines_unless_the_rules_ignore_something(tmp_path):
    write(tmp_path, {"e/c.yaml": "a: 1\ntoken: sk-1\nz: 0\n", "a/c.yaml": "a: 1\ntoken: sk-2\nz: 0\n"})
    assert compare_files("e", "a").summary().splitlines() == [
        "MISMATCH  bytes  1 of 1 file differ",
        '  file "c.yaml": differs from line 2',
        '    expected "token: sk-1\\n"',
        '    actual   "token: sk-2\\n"',
        '  compared byte for byte: "c.yaml" (YAML)',
    ]
    for hiding in ({"ignore_paths": ["$..token"]}, {"files": [{"match": "*.pt", "ignore": ["token"]}]}):
        report = compare_files("e", "a", hiding)
        assert (report["first_difference"]["details"]["line"], "sk-" in report.to_json()) == (2, False)


@pytest.mark.parametrize("actual", ["a\nsk-2\n", "a\nsk-1\n", "a\nsk-1", "a sk-1\n", ""])
def test_a_bundle_masks_text_if_the_rules_ignore_something(cli, tmp_path, actual):
    for side, text in (("e", "a\nsk-1\n"), ("a", actual)):
        write(
            tmp_path / side, {"x.log": text, "y.log.gz": gzip.compress(text.encode()), f"{side}.log": "sk-1"}
        )
    run = cli("compare", "e", "a", "--rule", 'ignore_paths=["$..token"]', "--repro", "b", "--format=json")
    bundle = (tmp_path / "b").read_text()
    assert ("sk-" in bundle, "base64" in bundle) == (False, False)
    assert cli("replay", "b", "--format=json").out == run.out


def test_a_bundle_of_the_first_release_replays_with_one_mode(cli, mixed):
    """That release compared the JSON files beside an array as bytes."""
    cli("compare", "e", "a", "--rule", "mode=tensor", "--repro", "b")
    bundle = json.loads((mixed / "b").read_text()) | {"tool_version": "0.1.0"}
    finding = {"code": "file_mismatch", "location": {"file": "m.json"}, "details": {"offset": 2}}
    report = bundle["recorded_report"]
    report |= {"mode": "tensor", "first_difference": finding, "statistics": {}}
    report["findings"][0] = finding
    write(mixed, {"b": bundle})
    assert cli("replay", "b").out.startswith("MISMATCH  tensor  2 of 2 files differ")


@given(st.text("ab\n", max_size=8), st.text("ab\n", max_size=8))
def test_the_line_is_the_first_that_differs(tmp_path_factory, expected, actual):
    folder = tmp_path_factory.mktemp("text")
    write(folder, {"e/x.txt": expected, "a/x.txt": actual})
    report = compare_files(folder / "e", folder / "a")
    assert bool(report) == (expected == actual)
    if not report:
        details, sides = (
            report["first_difference"]["details"],
            [expected.splitlines(True), actual.splitlines(True)],
        )
        at = next(n for n in range(9) if sides[0][n : n + 1] != sides[1][n : n + 1])
        assert details["line"] == at + 1
        assert [details["expected_lines"][:1], details["actual_lines"][:1]] == [
            side[at : at + 1] for side in sides
        ]


@pytest.mark.parametrize(
    ("name", "content", "kind"), [("p.png", PNG, "a PNG image"), ("c.yaml", "a: 1", "YAML")]
)
def test_a_format_that_no_mode_reads_is_named(tmp_path, name, content, kind):
    write(tmp_path, {name: content})
    assert f"{name}: this is {kind}" in message_of(compare_files(name, name))


def test_calibrating_a_mixed_folder_loosens_only_the_files_that_need_it(cli, mixed):
    write(mixed, {"e/same.json": [0.5], "a/same.json": [0.5], "e/p.png": PNG, "a/p.png": PNG})
    assert cli("calibrate", "e", "a", "--out", "rules.json").out.startswith("CALIBRATED  mixed")
    assert compare_files("e", "a", "rules.json")
    write(mixed, {"a/same.json": [0.5001]})
    assert found(compare_files("e", "a", "rules.json")) == [("same.json", "value_mismatch")]


def test_a_rule_is_unused_only_if_no_file_used_it(mixed):
    write(mixed, {"e/other.json": {"id": 1}, "a/other.json": {"id": 2}})
    matchers = [{"path": path, "type": "number"} for path in ("/id", "/loss", "/typo")]
    report = compare_files("e", "a", matchers=matchers, files=[{"match": "*.jsn", "absolute": 1}])
    unused = [(notice["rule"], notice["entry"]) for notice in report["statistics"]["unused_rules"]]
    assert unused == [("files", "*.jsn"), ("matchers", "/typo")]
    assert 'matchers: "/typo" selected nothing' in report.summary()


LAYER = st.fixed_dictionaries(
    {},
    optional={
        "absolute": st.sampled_from([0, 0.3]),
        "ignore_paths": st.lists(st.sampled_from(["/a", "/b"]), unique=True),
        "tolerances": st.dictionaries(st.sampled_from(["/a", "/c"]), st.sampled_from([0, 0.3])).map(
            lambda limits: [{"path": path, "absolute": limit} for path, limit in limits.items()]
        ),
    },
)


def as_toml(layer):
    return "".join(f"{field} = {json.dumps(value)}\n" for field, value in layer.items()).replace('":', '" =')


@given(st.tuples(LAYER, LAYER, LAYER, LAYER))
def test_layers_agree_with_a_plain_reference(tmp_path_factory, layers):
    folder = tmp_path_factory.mktemp("layers")
    write(folder, {"e/x.json": dict.fromkeys("abc", 0.5), "a/x.json": dict.fromkeys("abc", 0.75)})
    entries = f'[[files]]\nmatch = "x.json"\n{as_toml(layers[1])}[[files]]\nmatch = "y.json"\nabsolute = 9'
    project(folder, as_toml(layers[0]) + entries)
    run = layers[2] | {"files": [{"match": "*.json", **layers[3]}]}
    default, limits, ignored = 0, {}, set()
    for layer in layers:
        default = layer.get("absolute", default)
        limits |= {rule["path"]: rule["absolute"] for rule in layer.get("tolerances", [])}
        ignored |= set(layer.get("ignore_paths", []))
    wanted = [path for path in ("/a", "/b", "/c") if path not in ignored and not limits.get(path, default)]
    for name in ("", "x.json"):
        sides = folder / "e" / name, folder / "a" / name
        report = compare_files(*sides, run, project_file=folder / "pyproject.toml")
        assert [finding["location"]["path"] for finding in report["findings"]] == wanted
        assert compare_files(*sides, report["rules"]).to_json() == report.to_json()


def test_the_nearest_project_file_counts_and_python_reads_none_unless_asked(mixed, monkeypatch):
    project(mixed, 'absolute = 0.3\nrelative_l2 = 1\ndescription = "why"')
    monkeypatch.chdir(mixed / "e")
    assert not compare(0.5, 0.75)
    report = compare(0.5, 0.75, project_file=True)
    assert (report.status, report["rules"]) == ("match", rules(absolute=0.3))
    assert "with the rules of ../pyproject.toml" in report.summary()
    write(mixed, {"e/pyproject.toml": "[project]"})
    assert not compare(0.5, 0.75, project_file=True)


def test_a_keyword_replaces_a_field_of_the_rules_file_and_must_suit_the_mode(mixed):
    write(mixed, {"r.json": rules(ignore_paths=["/loss"], description="why", **{"$schema": "s.json"})})
    assert compare_files("e/m.json", "a/m.json", "r.json")
    assert not compare_files("e/m.json", "a/m.json", "r.json", ignore_paths=["/token"])
    assert "has no rule `pointer`" in message_of(compare_files("e/m.json", "a/m.json", {"pointer": ""}))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("absolute = ", "not valid TOML"),
        ("absolut = 1", "no installed mode has a rule `absolut`; the nearest is 'absolute'"),
        ("absolute = -1", "absolute"),
        ("absolute = nan", "pyproject.toml"),
        ("absolute = 2020-01-01", "absolute"),
        ('ignore_paths = ["id"]', "ignore_paths"),
        ('ignore_files = "*.log"', "ignore_files"),
        ('mode = "jsn"', "the nearest is 'json'"),
        ("files = 1", "`files` must be a list"),
        ("[[files]]\nabsolute = 1", "files[0]: Object missing required field `match`"),
        ('[[files]]\nmatch = "x"\nmax_findings = 1', "goes at the top level"),
        ('[[files]]\nmatch = "x"\nmode = "json"\npointer = ""', "mode 'json' has no rule `pointer`"),
        ("[tool.json_regress]", "must be spelt"),
    ],
)
def test_a_bad_project_file_is_an_error_whatever_the_inputs(tmp_path, text, cause):
    project(tmp_path, text)
    report = compare(1, 1, project_file=True)
    assert cause in message_of(report)
    assert report["first_difference"]["code"] == "invalid_rules"


def test_the_command_reports_a_bad_project_file_and_can_leave_it_out(cli, pair):
    write(pair, {"pyproject.toml": "\ufeff[tool.json-regress]\r\nabsolut = 1\r\n"})
    assert "`absolut`" in error_of(cli("compare", "a.json", "same.json", "--format=json"))[1]
    assert cli("compare", "a.json", "same.json", "--no-config").code == 0


def test_the_fixture_follows_the_project_file(pytester, monkeypatch):
    project(
        pytester.path,
        'ignore_paths = ["$..token"]\nrelative = 0.01\n[[files]]\nmatch = "test_m/test_loose"\nabsolute = 9',
    )
    pytester.makepyfile(
        test_m="""
        import gzip, os, numpy
        step = float(os.environ["STEP"])
        def test_json(regress): regress({"token": f"sk-{step}", "x": 1.5 + step / 1000})
        def test_array(regress): regress(numpy.ones(2) + step / 1000)
        def test_named(regress): regress({"w": numpy.ones(2) + step / 1000})
        def test_both(regress): regress({"token": f"sk-{step}", "x": numpy.ones(2) + step / 1000})
        def test_loose(regress): regress(0.5 + step)
        def test_file(regress, tmp_path):
            (tmp_path / "x.jsonl.gz").write_bytes(gzip.compress(b'{"token": "sk-%f"}' % step))
            regress(tmp_path / "x.jsonl.gz")
        """
    )

    def run(step, *options):
        monkeypatch.setenv("STEP", step)
        return pytester.runpytest_subprocess(*options).parseoutcomes()

    assert run("0", "--regress-update") == {"passed": 6}
    baselines = list((pytester.path / "__regress__/test_m").iterdir())
    assert "test_file.jsonl" in {path.name for path in baselines}
    assert not any(b"sk-" in path.read_bytes() for path in baselines)
    assert run("1") == {"passed": 6}
    assert run("1", "--regress-no-config") == {"failed": 6}
    # Baselines that were written before there was a project file are still good under it.
    shutil.rmtree(pytester.path / "__regress__")
    assert run("0", "--regress-update", "--regress-no-config") == {"passed": 6}
    assert run("1") == {"passed": 6}


@pytest.mark.parametrize("packing", PACKERS)
@pytest.mark.parametrize("mode", ["json", "tensor", "trajectory", "checkpoints"])
def test_a_compressed_file_gives_the_report_of_the_plain_one(tmp_path, packing, mode):
    example = ROOT / "examples/files" / mode
    for side, name in (("e", "expected"), ("a", "regression")):
        write(
            tmp_path, {f"{side}/x.json.{packing}": PACKERS[packing]((example / f"{name}.json").read_bytes())}
        )
    plain = compare_files(example / "expected.json", example / "regression.json", example / "rules.json")
    packed = compare_files(f"e/x.json.{packing}", f"a/x.json.{packing}", example / "rules.json")
    assert (plain.status, packed.to_json()) == ("mismatch", plain.to_json())
    in_folders = compare_files("e", "a", example / "rules.json")
    assert (in_folders.mode, in_folders["findings_total"]) == (mode, plain["findings_total"])


@pytest.mark.parametrize("packing", PACKERS)
@pytest.mark.parametrize("suffix", [".json", ".jsonl"])
def test_a_cut_or_damaged_archive_is_an_error_even_against_itself(tmp_path, packing, suffix):
    whole, name = PACKERS[packing](json.dumps(list(range(999))).encode()), f"x{suffix}.{packing}"
    for damaged in (whole[:-5], whole + b"junk after the end", whole[:20] + bytes(9) + whole[20:]):
        write(tmp_path, {name: damaged})
        assert name in message_of(compare_files(name, name))


@pytest.mark.parametrize("name", ["x.json.zst", "x.jsonl.zst", "x.log.zst", "x.json.gz"])
def test_an_archive_that_expands_without_bound_is_refused(tmp_path, name):
    member = PACKERS[name.rpartition(".")[2]](b" " * (4 << 20))
    write(tmp_path, {f"e/{name}": member * 500, f"a/{name}": member * 501})
    assert "expands to over 500 times its size" in message_of(compare_files("e", "a"))


def test_compressed_text_that_no_mode_reads_is_compared_by_its_content(tmp_path):
    write(
        tmp_path,
        {"e/x.log.gz": gzip.compress(b"a\nb\n", mtime=1), "a/x.log.gz": gzip.compress(b"a\nb\n", mtime=2)},
    )
    assert compare_files("e", "a")
    write(tmp_path, {"a/x.log.gz": gzip.compress(b"a\nc\n")})
    assert compare_files("e", "a")["first_difference"]["details"]["actual_lines"] == ["c\n"]


def test_as_says_what_a_pipe_and_a_file_without_a_suffix_hold(cli, tmp_path):
    write(tmp_path, {"rows": "1\n2\n"})
    run = cli("compare", "rows", "-", "--as", "jsonl", "--repro", "b", "--format=json", stdin="1\n3\n")
    assert run.json["first_difference"]["location"] == {"path": "/1", "line": 2}
    assert cli("replay", "b", "--format=json").out == run.out
    assert error_of(cli("compare", "rows", "rows", "--as", "../x", "--format=json"))[0] == "usage_error"


def test_a_project_file_that_powershell_wrote_still_applies(tmp_path):
    write(tmp_path, {"pyproject.toml": "[tool.json-regress]\r\nabsolute = 0.3\r\n".encode("utf-16")})
    assert compare(0.5, 0.75, project_file=True)
    assert "gone.toml" in message_of(compare(1, 1, project_file="gone.toml"))


@pytest.mark.parametrize("inside_folder", ["", "/model.safetensors.index.json"])
def test_entries_know_shards_by_their_name_as_one_file(tmp_path, inside_folder):
    for side, value in (("e", 0.5), ("a", 0.75)):
        index = {"weight_map": {"w": "1.safetensors"}}
        write(tmp_path / side, {"model.safetensors.index.json": index, "1.safetensors": weights(w=value)})

    def report(text):
        project(tmp_path, text)
        return compare_files("e" + inside_folder, "a" + inside_folder, project_file=True)

    assert report('[[files]]\nmatch = "*.json"\nabsolute = 1').status == "mismatch"
    assert report('absolute = 1\n[[files]]\nmatch = "*.safetensors"\nabsolute = 0').status == "mismatch"
    loosened = report('[[files]]\nmatch = "*.safetensors"\nabsolute = 1')
    assert loosened.status == "match"
    assert "selected nothing" not in loosened.summary()


@pytest.mark.parametrize("farther", ["/a/0", "$.a[0]"])
@pytest.mark.parametrize("nearer", ["/a/0", "$.a[0]", "$['a'][0]", '$["a"][0]'])
def test_the_nearer_entry_wins_however_its_path_is_spelt(tmp_path, farther, nearer):
    project(tmp_path, f'tolerances = [{{ path = "{farther}", absolute = 1 }}]')
    tight = [{"path": nearer, "absolute": 0.1}]
    assert compare({"a": [0.5]}, {"a": [0.75]}, tolerances=tight, project_file=True).status == "mismatch"


@pytest.mark.parametrize("encode", [lambda text: text.encode("utf-16"), lambda text: b"\0" + text.encode()])
def test_a_log_that_looks_binary_is_masked_in_a_bundle_too(cli, tmp_path, encode):
    write(tmp_path, {"e/run.txt": encode("token sk-one\n"), "a/run.txt": encode("token sk-two\n")})
    project(tmp_path, 'ignore_paths = ["$..token"]')
    assert cli("compare", "e", "a", "--repro", "failure.json").code == 1
    bundle = json.loads((tmp_path / "failure.json").read_text())
    for side in ("expected", "actual"):
        assert set(base64.b64decode(bundle[f"{side}_files"]["run.txt"]["base64"])) <= set(b"xy\0\n")
    assert cli("replay", "failure.json").code == 1


def partitions(folder, **days):
    for day, x in days.items():
        (folder / f"t/day={day}").mkdir(parents=True)
        pq.write_table(pa.table({"x": [x], "token": ["sk-one"]}), folder / f"t/day={day}/data.parquet")
    write(folder, {"t/_SUCCESS": ""})


@pytest.mark.parametrize("table", ["", "/t"])
def test_an_entry_for_the_parts_reaches_a_partitioned_table(tmp_path, table):
    partitions(tmp_path / "e", mon=0.5)
    partitions(tmp_path / "a", mon=0.75)
    project(tmp_path, 'absolute = 1\n[[files]]\nmatch = "*.parquet"\nabsolute = 0')
    report = compare_files("e" + table, "a" + table, project_file=True)
    assert report.status == "mismatch"
    assert "selected nothing" not in report.summary()


@pytest.mark.parametrize(
    "text", ['ignore_files = ["day=tue"]', '[[files]]\nmatch = "t/day=tue/*"\nabsolute = 1']
)
def test_rules_for_one_partition_reach_it_alone(cli, tmp_path, text):
    partitions(tmp_path / "e", mon=0.5, tue=0.5)
    partitions(tmp_path / "same", mon=0.5, tue=0.75)
    partitions(tmp_path / "a", mon=0.75, tue=0.75)
    project(tmp_path, text)
    assert compare_files("e", "same", project_file=True)
    assert cli("compare", "e", "a", "--repro", "failure.json").code == 1
    assert cli("replay", "failure.json").code == 1


def test_an_entry_that_names_a_partitioned_folder_is_never_lost(tmp_path):
    partitions(tmp_path / "e", mon=0.5, tue=0.5)
    partitions(tmp_path / "a", mon=0.75, tue=0.5)
    project(tmp_path, 'absolute = 1\nignore_files = ["day=tue"]\n[[files]]\nmatch = "t"\nabsolute = 0')
    assert compare_files("e", "a", project_file=True).status == "mismatch"


@pytest.mark.parametrize("inputs", [("e", "a"), ("e/t", "a/t")])
@pytest.mark.parametrize("listed", ["day=tue", "**/day=tue/*.parquet"])
@pytest.mark.parametrize("entry", ["t", "t/**"])
def test_a_table_is_read_without_its_ignored_parts(cli, tmp_path, inputs, listed, entry):
    partitions(tmp_path / "e", mon=0.5, tue=0.5)
    partitions(tmp_path / "a", mon=0.5, tue=0.75, wed=1.0)
    (part,) = (tmp_path / "a/t/day=mon").iterdir()
    part.rename(part.with_name("part-7.parquet"))
    project(tmp_path, f'ignore_files = ["{listed}", "day=wed"]\n[[files]]\nmatch = "{entry}"\nkeys = ["day"]')
    report = compare_files(*inputs, project_file=True)
    assert report and "ignore" in report.summary()
    partitions(tmp_path / "e", thu=0.25)
    run = cli("compare", *inputs, "--repro", "failure.json")
    assert run.code == 1 and "0.75" not in run.out
    files = json.loads((tmp_path / "failure.json").read_text())["actual_files"]
    assert [name.split("/")[-2] for name, content in files.items() if content and "day=" in name] == [
        "day=mon"
    ]
    assert cli("replay", "failure.json").code == 1


def test_a_table_whose_parts_are_all_ignored_is_no_match_by_itself(tmp_path):
    partitions(tmp_path / "e", mon=0.5)
    partitions(tmp_path / "a", mon=0.75)
    report = compare_files("e/t", "a/t", ignore_files=["*.parquet"])
    assert report.status == "error" and "lists all its parts" in report.summary()
    write(tmp_path, {"e/n.json": 1, "a/n.json": 1})
    assert compare_files("e", "a", ignore_files=["*.parquet"])


def test_an_ignored_partition_column_is_not_shown_in_the_reason_for_no_bundle(cli, tmp_path):
    partitions(tmp_path / "e", secret=0.5)
    partitions(tmp_path / "a", secret=0.75)
    run = cli("compare", "e", "a", "--rule", 'ignore=["day"]', "--repro", "failure.json")
    assert run.code == 1 and "the ignored column 'day'" in run.out + run.err
    assert "secret" not in run.out + run.err


BOUND = [{"path": "$[*].v", "type": "number", "maximum": 0}]


@pytest.mark.parametrize("inputs", ["a", "a/m.csv"])
def test_a_rule_that_the_files_mode_lacks_is_not_dropped_in_silence(tmp_path, inputs):
    write(tmp_path, {"a/m.csv": "v\n1\n"})
    report = compare_files(inputs, inputs, files=[{"match": "m.csv", "matchers": BOUND}])
    assert report["first_difference"]["code"] == "invalid_rules"
    assert "has `matchers`, but its mode 'table' has no such rule" in report.summary()
    report = compare_files(inputs, inputs, files=[{"match": "m.*", "matchers": BOUND}])
    assert report and 'matchers: "$[*].v" selected nothing' in report.summary()


def test_a_shared_rule_is_named_only_if_it_reached_no_file(tmp_path):
    write(tmp_path, {"a/m.yaml": "v: 1\n"})
    assert "selected nothing" in compare_files("a", "a", matchers=BOUND).summary()
    assert (
        "no mode reads it"
        in compare_files("a", "a", files=[{"match": "m.yaml", "matchers": BOUND}]).summary()
    )
    write(tmp_path, {"a/m.json": [{"v": 0}]})
    report = compare_files("a", "a", files=[{"match": "m.*", "matchers": BOUND}])
    assert report and "selected nothing" not in report.summary()


def test_the_nearer_entry_wins_however_its_pattern_is_spelt(tmp_path):
    project(tmp_path, 'tolerances = [{ path = "$..v", absolute = 1 }]')
    report = compare({"v": 1.0}, {"v": 1.5}, tolerances=[{"path": "$..['v']"}], project_file=True)
    assert report.status == "mismatch"


@pytest.mark.parametrize("more", [{}, {"ignore_paths": ["$..token"]}, {"mode": "tensor"}])
def test_ignoring_all_the_shards_of_a_model_skips_it(cli, tmp_path, more):
    index = {"weight_map": {"v": "1.safetensors", "w": "2.safetensors"}}
    for side, value in (("a", 1), ("b", 2)):
        shards = {"1.safetensors": weights(v=value), "2.safetensors": weights(w=1)}
        write(tmp_path / side / "run[1]", {"model.safetensors.index.json": index, **shards})
        write(tmp_path / side, {"n.json": {"n": value}})
    write(tmp_path, {"rules.json": {"schema_version": 1, "ignore_files": ["*.safetensors"], **more}})
    run = cli("compare", "a", "b", "rules.json", "--repro", "bundle", "--format", "json")
    assert [finding["location"]["file"] for finding in run.json["findings"]] == ["n.json"]
    files = json.loads((tmp_path / "bundle").read_text())["actual_files"]
    assert [name for name, content in files.items() if content] == ["n.json"]
    assert cli("replay", "bundle", "--format", "json").out == run.out
    # A model is read whole, so one shard cannot be skipped.
    run = cli("compare", "a", "b", "--rule", 'ignore_files=["1.safetensors", "n.json"]', "--repro", "other")
    assert run.code == 1 and "`ignore_files` lists run[1]/1.safetensors" in run.out + run.err
    assert not (tmp_path / "other").exists()


def test_calibration_leaves_ignored_shards_unread(cli, tmp_path):
    index = {"weight_map": {"secret": "1.safetensors"}}
    for side, value in (("a", 1.0), ("b", 1.001)):
        write(tmp_path / side, {"model.safetensors.index.json": index, "n.json": {"n": value}})
        write(tmp_path / side, {"1.safetensors": weights(secret=value)})
    run = cli("calibrate", "a", "b", "--rule", 'ignore_files=["*.safetensors"]', "--out", "rules.json")
    assert run.code == 0 and "secret" not in (tmp_path / "rules.json").read_text()


@pytest.mark.parametrize("match", ["eval/m.json", "eval/*.json", "eval/**"])
@pytest.mark.parametrize("path", ["m.json", "../eval/m.json", "{}/eval/m.json"])
def test_an_entry_reaches_a_file_from_any_working_directory(tmp_path, monkeypatch, match, path):
    given = {"schema_version": 1, "files": [{"match": match, "matchers": BOUND}]}
    write(tmp_path, {"eval/m.json": [{"v": 1}], "rules.json": given})
    project(tmp_path, f'[[files]]\nmatch = "{match}"\nmatchers = [{{ path = "/0/v", type = "string" }}]')
    monkeypatch.chdir(tmp_path / "eval")
    path = path.format(tmp_path)
    assert compare_files(path, path, project_file=True).status == "mismatch"
    assert compare_files(path, path, "../rules.json").status == "mismatch"


@pytest.mark.parametrize("match", ["data/**", "repo/*.json", "*/*.json", "link/**"])
@pytest.mark.parametrize("start", ["", "../repo/", "{}/data/repo/", "{}/link/repo/"])
def test_a_folder_above_the_project_loosens_nothing(tmp_path, monkeypatch, match, start):
    files = [{"match": match, "absolute": 1}]
    write(tmp_path, {"data/repo/a.json": [1.0], "data/repo/b.json": [1.5]})
    write(tmp_path, {"rules.json": {"schema_version": 1, "files": files}})
    project(tmp_path / "data/repo", f'[[files]]\nmatch = "{match}"\nabsolute = 1')
    (tmp_path / "link").symlink_to("data")
    monkeypatch.chdir(tmp_path / "data/repo")
    paths = [start.format(tmp_path) + name for name in ("a.json", "b.json")]
    for given_as in ({"project_file": True}, {"files": files}, {"rules": tmp_path / "rules.json"}):
        assert compare_files(*paths, **given_as).status == "mismatch"


@pytest.mark.parametrize("match", ["data/**", "data/*/m.json", "**/data/**", "b/*.json"])
def test_an_entry_never_starts_above_the_directories(cli, tmp_path, match):
    write(tmp_path, {"data/a/m.json": [1.0], "data/b/m.json": [1.5]})
    project(tmp_path, f'[[files]]\nmatch = "{match}"\nabsolute = 1')
    run = cli("compare", "data/a", "data/b", "--repro", "bundle")
    assert run.code == 1
    assert f'"{match}" selected nothing' in run.out
    assert cli("replay", "bundle").code == 1


@pytest.mark.parametrize(
    ("match", "expected", "status"),
    [
        ("app/**", "../../main/app/gold/m.json", "mismatch"),
        ("gold/**", "../../main/app/gold/m.json", "match"),
        ("inner/**", "inner/m.json", "match"),
    ],
)
def test_the_root_of_another_checkout_loosens_nothing(tmp_path, monkeypatch, match, expected, status):
    write(tmp_path, {"main/app/gold/m.json": [1.0], "pr/app/inner/m.json": [1.0], "pr/app/m.json": [1.5]})
    for root in ("main/app", "pr/app", "pr/app/inner"):
        project(tmp_path / root, f'[[files]]\nmatch = "{match}"\nabsolute = 1')
    monkeypatch.chdir(tmp_path / "pr/app")
    assert compare_files(expected, "m.json", project_file=True).status == status


def test_another_checkout_needs_no_project_file(tmp_path, monkeypatch):
    write(tmp_path, {"main/app/m.json": [1.0], "pr/app/m.json": [1.5]})
    for root in ("main/app", "pr/app"):
        (tmp_path / root / ".git").mkdir()
    monkeypatch.chdir(tmp_path / "pr/app")
    rules = {"files": [{"match": "app/**", "absolute": 1}]}
    assert compare_files("../../main/app/m.json", "m.json", rules).status == "mismatch"


def test_an_entry_may_name_a_project_beside_this_one(tmp_path, monkeypatch):
    write(
        tmp_path, {"ranker/a.json": {"v": 1.0, "token": "<a>"}, "ranker/b.json": {"v": 1.5, "token": "<b>"}}
    )
    project(tmp_path / "ranker", "")
    (tmp_path / "gate").mkdir()
    entry = '[[files]]\nmatch = "ranker/*.json"\nabsolute = 0\nignore_paths = ["/token"]'
    project(tmp_path / "gate", f"absolute = 1\n{entry}")
    monkeypatch.chdir(tmp_path / "gate")
    report = compare_files("../ranker/a.json", "../ranker/b.json", project_file=True)
    assert report["first_difference"]["location"] == {"path": "/v"}
    assert "<a>" not in report.to_json()


def test_calibration_covers_directories_of_different_names(cli, tmp_path):
    for side, value in (("a", 1.0), ("b", 1.5)):
        for name in ("eval/m.json", "train/eval/m.json"):
            write(tmp_path / side, {name: [value], name.replace("m.json", "w.safetensors"): weights(w=value)})
    assert cli("calibrate", "a/eval", "b/eval", "a/train", "b/train", "--out", "rules.json").code == 0


def test_an_entry_for_a_subfolder_stays_there_if_the_directory_has_the_same_name(cli, tmp_path):
    for side, value in (("a", 1.0), ("b", 1.5)):
        write(tmp_path / side, {"m.json": [value], "b/m.json": [value]})
    project(tmp_path, '[[files]]\nmatch = "b/**"\nabsolute = 1')
    run = cli("compare", "a", "b", "--repro", "bundle", "--format", "json")
    assert [finding["location"]["file"] for finding in json.loads(run.out)["findings"]] == ["m.json"]
    assert cli("replay", "bundle", "--format", "json").out == run.out


@pytest.mark.parametrize("inside_folder", ["", "/model.safetensors.index.json"])
@pytest.mark.parametrize(
    ("match", "status"),
    [("model.safetensors.index.json", "match"), ("*.index.json", "match"), ("model*.json", "mismatch")],
)
def test_an_entry_may_spell_the_real_name_of_an_index(tmp_path, inside_folder, match, status):
    index = {"weight_map": {"w": "1.safetensors"}}
    for side, value in (("a", 1.0), ("b", 1.5)):
        write(tmp_path / side, {"model.safetensors.index.json": index, "1.safetensors": weights(w=value)})
    report = compare_files("a" + inside_folder, "b" + inside_folder, files=[{"match": match, "absolute": 1}])
    assert report.status == status
    assert not report or "selected nothing" not in report.summary()


@pytest.mark.parametrize("inputs", ["a", "a/m.csv"])
@pytest.mark.parametrize("match", ["*.csv", ["m.csv", "n.csv.gz"]])
def test_an_entry_for_one_format_may_hold_only_its_rules(tmp_path, inputs, match):
    write(tmp_path, {"a/m.csv": "v\n1\n"})
    report = compare_files(inputs, inputs, files=[{"match": match, "matchers": BOUND}])
    assert report["first_difference"]["code"] == "invalid_rules"
    assert compare_files(inputs, inputs, files=[{"match": match, "overrides": [{"match": "v"}]}])


@pytest.mark.parametrize("inputs", ["a", "a/m.json"])
@pytest.mark.parametrize("place", ["", '[[files]]\nmatch = "**"\n', '[[files]]\nmatch = "*.json"\n'])
def test_a_shared_rule_that_could_fail_a_file_is_named_if_its_mode_lacks_it(tmp_path, inputs, place):
    write(tmp_path, {"a/m.json": {"v": 1}})
    project(tmp_path, place + 'equal_nan = false\nrelative_l2 = 0.1\noverrides = [{ match = "v" }]')
    report = compare_files(inputs, inputs, project_file=True)
    assert report
    assert [each["rule"] for each in report["statistics"]["unused_rules"]] == ["overrides", "equal_nan"]
    write(tmp_path, {"a/w.safetensors": weights(v=1)})
    if "*.json" not in place:
        assert "selected nothing" not in compare_files("a", "a", project_file=True).summary()
