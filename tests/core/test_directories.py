import gzip
import json
import os
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from json_regress import compare_files
from tests.core.support import error_of, install_plugin, mode_doing, write


def places(report):
    return [(finding["location"]["file"], finding["code"]) for finding in report["findings"]]


def test_every_kind_of_file_in_one_report_and_one_bundle(cli, tmp_path):
    write(
        tmp_path / "e",
        {"same.json": "[1, 2]", "s/x.json": [1], "gone.json": 1, "b.bin": b"\0\1\2", "k.log": "1"},
    )
    write(
        tmp_path / "a",
        {"same.json": "[1,2]", "s/x.json": [2], "new.txt": "", "b.bin": b"\0\1\3", "k.log": "pw"},
    )
    options = ["--rule", 'ignore_files=["*.log"]', "--repro", "failure.json"]
    run = cli("compare", "e", "a", *options, "--format", "json")
    assert run.code == 1
    assert places(run.json) == [
        ("b.bin", "file_mismatch"),
        ("gone.json", "missing_file"),
        ("new.txt", "unexpected_file"),
        ("s/x.json", "value_mismatch"),
    ]
    assert run.json["findings"][0]["details"] == {"offset": 2, "expected_size": 3, "actual_size": 3}
    assert json.loads((tmp_path / "failure.json").read_text())["actual_files"]["k.log"] is None
    shutil.rmtree(tmp_path / "e")
    shutil.rmtree(tmp_path / "a")
    assert cli("replay", "failure.json", "--format", "json").out == run.out
    text = cli("replay", "failure.json").out
    assert text.startswith("MISMATCH  json  4 of 5 files differ, 1 ignored\n")
    assert "differs from byte 2" in text


def test_an_error_outranks_a_mismatch_whatever_the_bound(cli, tmp_path):
    write(tmp_path, {"e/a.json": 1, "a/a.json": 2, "e/z.json": 1, "a/z.json": "{"})
    run = cli("compare", "e", "a", "--rule", "max_findings=0", "--format", "json")
    assert error_of(run)[0] == "invalid_json"
    assert (run.json["findings_total"], run.json["first_difference"]["location"]["file"]) == (2, "z.json")
    assert "invalid_json" in cli("compare", "e", "a").out


@pytest.mark.parametrize("files", [{}, {"e/x.log": "", "a/x.log": ""}])
def test_nothing_to_compare_is_an_error(tmp_path, files):
    for side in "ea":
        (tmp_path / side / "empty").mkdir(parents=True)
    write(tmp_path, files)
    report = compare_files(tmp_path / "e", tmp_path / "a", ignore_files=["*.log"])
    assert report.status == "error"
    assert "nothing to compare" in report.to_json()


@pytest.mark.parametrize(
    ("glob", "ignored"),
    [
        ("*.log", {"x.log", "logs/x.log", "logs/old/x.log"}),
        ("logs", {"logs/x.log", "logs/old/x.log"}),
        ("logs/", {"logs/x.log", "logs/old/x.log"}),
        ("logs/*.log", {"logs/x.log"}),
        ("logs/**/*.log", {"logs/x.log", "logs/old/x.log"}),
        ("**/old", {"logs/old/x.log"}),
        ("./x.log", {"x.log"}),
        ("X.LOG", set()),
        ("", set()),
    ],
)
def test_ignore_files(tmp_path, glob, ignored):
    names = {"x.log", "logs/x.log", "logs/old/x.log", ".hidden"}
    write(tmp_path / "e", dict.fromkeys(names, "1"))
    write(tmp_path / "a", dict.fromkeys(names, "2"))
    report = compare_files(tmp_path / "e", tmp_path / "a", ignore_files=[glob]).to_dict()
    assert {name for name, _ in places(report)} == names - ignored


def test_links_are_followed_and_odd_files_are_errors(tmp_path):
    write(tmp_path, {"e/sub/x.json": 1, "elsewhere/x.json": 2})
    (tmp_path / "a").mkdir()
    (tmp_path / "a/sub").symlink_to("../elsewhere")
    assert places(compare_files(tmp_path / "e", tmp_path / "a").to_dict()) == [
        ("sub/x.json", "value_mismatch")
    ]
    for side in "ea":
        os.mkfifo(tmp_path / side / "pipe.safetensors.index.json")
        (tmp_path / side / "dangling").symlink_to("absent")
    for mode in ("json", "tensor"):
        report = compare_files(tmp_path / "e", tmp_path / "a", mode=mode).to_dict()
        assert places(report)[:2] == [("dangling", "io_error"), ("pipe.safetensors.index.json", "io_error")]
    (tmp_path / "e/loop").symlink_to(".")
    assert "contains it" in compare_files(tmp_path / "e", tmp_path / "a").to_json()


def test_a_directory_against_a_file(pair):
    assert "is a directory, but" in compare_files(pair, pair / "a.json").to_json()


def test_a_file_against_a_folder_of_its_name(tmp_path):
    write(tmp_path, {"e/x": "1", "a/x/y": "1"})
    report = compare_files(tmp_path / "e", tmp_path / "a").to_dict()
    assert places(report) == [("x", "missing_file"), ("x/y", "unexpected_file")]


def save_model(folder, shards, bias):
    tensors = {"w": np.ones(4, "f4"), "b": np.full(2, bias, "f4")}
    write(folder, {"config.json": {"layers": 1}})
    for shard, names in shards.items():
        save_file({name: tensors[name] for name in names}, folder / shard)
    weight_map = {name: shard for shard, names in shards.items() for name in names}
    write(folder, {"model.safetensors.index.json": {"weight_map": weight_map}})


@pytest.mark.parametrize("name", ["", "/model.safetensors.index.json"])
def test_an_index_stands_for_its_shards_however_they_are_split(cli, tmp_path, name):
    save_model(tmp_path / "e", {"one.safetensors": "w", "two.safetensors": "b"}, 0)
    save_model(tmp_path / "same", {"all.safetensors": "wb"}, 0)
    save_model(tmp_path / "a", {"all.safetensors": "wb"}, 1)
    assert cli("compare", f"e{name}", f"same{name}").code == 0
    run = cli("compare", f"e{name}", f"a{name}", "--repro", "failure.json", "--format", "json")
    assert [finding["location"]["tensor"] for finding in run.json["findings"]] == ["b"]
    shutil.rmtree(tmp_path / "e")
    assert cli("replay", "failure.json", "--format", "json").out == run.out


def reference(expected, actual):
    """The (file, code) of each finding, for two trees of {name: text}."""
    for name in sorted(expected | actual):
        if name not in actual:
            yield name, "missing_file"
        elif name not in expected:
            yield name, "unexpected_file"
        elif expected[name] != actual[name]:
            yield name, "value_mismatch" if name.endswith("json") else "file_mismatch"


NAMES = ["a.json", "a.txt", "d/a.json", "d/b.txt", "d/e/a.json", "d-e/a.json"]
TREES = st.dictionaries(st.sampled_from(NAMES), st.sampled_from("01"), min_size=1)


@given(expected=TREES, actual=TREES, bound=st.integers(0, 4))
def test_any_two_trees_agree_with_a_plain_reference(tmp_path_factory, expected, actual, bound):
    folder = tmp_path_factory.mktemp("trees")
    write(folder / "e", expected)
    write(folder / "a", actual)
    report = compare_files(folder / "e", folder / "a", max_findings=bound)
    wanted = list(reference(expected, actual))
    assert (places(report), report["findings_total"]) == (wanted[:bound], len(wanted))
    assert bool(report) == (expected == actual)


@pytest.mark.parametrize("one_large_file", [False, True])
def test_the_report_is_the_same_for_any_jobs(tmp_path, one_large_file):
    names = [f"d{n % 4}/f{n}.{'json' if n % 3 else 'txt'}" for n in range(300)]
    expected = {name: "0" for n, name in enumerate(names) if n % 11}
    actual = {name: "0" if n % 5 else "1" for n, name in enumerate(names) if n % 13}
    if one_large_file:
        expected["d1/big.txt"], actual["d1/big.txt"] = "0" * (8 << 20), "0" * (8 << 20) + "1"
    write(tmp_path / "e", expected)
    write(tmp_path / "a", actual)
    one, three = (compare_files(tmp_path / "e", tmp_path / "a", max_findings=50, jobs=n) for n in (1, 3))
    wanted = list(reference(expected, actual))
    assert one.to_json() == three.to_json()
    assert (places(one), one["findings_total"]) == (wanted[:50], len(wanted))


def test_a_file_is_the_modes_if_either_side_is(tmp_path):
    write(tmp_path, {"e/t.json": {"shape": [], "dtype": "float32", "data": [1]}, "a/t.json": {}})
    report = compare_files(tmp_path / "e", tmp_path / "a", mode="tensor").to_dict()
    assert places(report) == [("t.json", "invalid_input")]


def test_folders_nested_past_the_limit(tmp_path):
    write(tmp_path, {"fine/" + "d/" * 64 + "x": "", "deep/" + "d/" * 65 + "x": ""})
    assert compare_files(tmp_path / "fine", tmp_path / "fine").status == "match"
    assert "more than 64 folders deep" in compare_files(tmp_path / "deep", tmp_path / "deep").to_json()


def test_the_offset_of_a_late_difference_and_the_files_described(tmp_path):
    same = {f"{n}.json": 1 for n in range(12)}
    write(tmp_path / "e", same | {"z.bin": bytes(700_000) + b"x"})
    write(tmp_path / "a", same | {"z.bin": bytes(700_000) + b"y"})
    report = compare_files(tmp_path / "e", tmp_path / "a").to_dict()
    assert report["first_difference"]["details"]["offset"] == 700_000
    assert [entry["file"] for entry in report["statistics"]["files"]] == ["z.bin"]


@pytest.mark.parametrize(("claims", "codes"), [(True, ["x", "file_mismatch"]), (False, ["x", "x"])])
def test_which_files_a_mode_takes_when_it_does_not_say(cli, tmp_path, claims, codes):
    claim = "@hookimpl\ndef json_regress_claim(source):\n"
    claim += "    return Claim.FORMAT if source.has_suffix('.csv') else Claim.FALLBACK"
    env = install_plugin(tmp_path, "third", mode_doing("findings.add('x', {}, {})", claim * claims))
    write(
        tmp_path, {"e/a.csv": "1", "a/a.csv": "2", "e/b.txt": "1", "a/b.txt": "2", "e/c/d": "", "a/c/d": ""}
    )
    run = cli("compare", "e", "a", "--rule", "mode=third", "--format", "json", env=env)
    assert places(run.json) == [*zip(["a.csv", "b.txt"], codes, strict=True), *[("c/d", "x")] * (not claims)]


def test_a_dangling_link_on_one_side_is_bundled_by_its_name(cli, tmp_path):
    write(tmp_path, {"e/a.json": 1, "a/a.json": 1})
    (tmp_path / "a" / "latest").symlink_to("gone")
    run = cli("compare", "e", "a", "--repro", "failure.json", "--format", "json")
    assert (run.code, places(run.json)) == (1, [("latest", "unexpected_file")])
    assert cli("replay", "failure.json", "--format", "json").out == run.out


def test_errors_are_described_before_mismatches_however_many(tmp_path):
    write(tmp_path / "e", {f"{n:02}.json": 1 for n in range(12)} | {"z.json": 1})
    write(tmp_path / "a", {f"{n:02}.json": 2 for n in range(12)} | {"z.json": "{"})
    files = compare_files(tmp_path / "e", tmp_path / "a").to_dict()["statistics"]["files"]
    assert [(entry["file"], entry["status"]) for entry in files[:2]] == [
        ("z.json", "error"),
        ("00.json", "mismatch"),
    ]


def test_a_file_that_is_the_start_of_the_other_differs_where_it_ends(tmp_path):
    write(tmp_path, {"e/a.bin": b"abc", "a/a.bin": b"abcde"})
    assert (
        compare_files(tmp_path / "e", tmp_path / "a").to_dict()["first_difference"]["details"]["offset"] == 3
    )


def test_an_ignored_file_does_not_pick_the_mode(tmp_path):
    for side, text in (("e", "[1]"), ("a", "[ 1 ]")):
        write(tmp_path / side, {"a.json": text, "weights.npy": side})
    assert compare_files(tmp_path / "e", tmp_path / "a", ignore_files=["*.npy"]).status == "match"


def test_one_side_that_the_mode_takes_is_enough(tmp_path):
    write(tmp_path, {"e/a.json": {}, "a/a.json": {"shape": [], "dtype": "f", "data": [1]}})
    assert places(compare_files(tmp_path / "e", tmp_path / "a", mode="tensor").to_dict()) == [
        ("a.json", "invalid_input")
    ]


def test_a_file_that_outweighs_the_rest_keeps_its_place_among_them(cli, tmp_path):
    write(tmp_path / "e", {"a.json": 1, "b.json": ["x" * 500_000], "c.json": [1]})
    write(tmp_path / "a", {"a.json": 1, "b.json": ["x" * 500_000], "c.json": []})
    assert places(cli("compare", "e", "a", "--jobs", 2, "--format", "json").json) == [("c.json", "missing")]


def test_an_entry_can_have_a_file_compared_as_bytes_that_a_mode_would_refuse(cli, tmp_path):
    entry = {"match": "events.json", "mode": "bytes"}
    files = {"e/events.json": "1\n2\n", "a/events.json": "1\n2\n", "b/events.json": "1\n3\n"}
    write(tmp_path, files | {"rules.json": {"schema_version": 1, "files": [entry]}})
    assert cli("compare", "e", "a").code == 2
    assert cli("compare", "e", "a", "rules.json").code == 0
    run = cli("compare", "e", "b", "rules.json", "--repro", "failure.json")
    assert run.code == 1 and "differs from line 2" in run.out
    assert cli("replay", "failure.json").code == 1
    alone = cli("compare", "e/events.json", "a/events.json", "rules.json")
    assert alone.code == 2 and "only in a directory" in alone.out
    write(tmp_path, {"rules.json": {"schema_version": 1, "files": [entry | {"absolute": 1}]}})
    assert "`absolute` cannot apply" in cli("compare", "e", "a", "rules.json").out


@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz"])
@pytest.mark.parametrize("match", [None, "unordered", "aligned", "key"])
def test_json_lines_may_have_no_record_in_a_directory(tmp_path, suffix, match):
    name, pack = f"errors{suffix}", gzip.compress if suffix.endswith(".gz") else bytes
    contents = {"none": b"", "blank": b"\n", "one": b'{"id": 1}\n'}
    write(tmp_path, {f"{folder}/{name}": pack(content) for folder, content in contents.items()})
    arrays = [{"path": "", "match": match, **({"keys": ["id"]} if match == "key" else {})}] if match else []

    def codes(expected, actual):
        report = compare_files(tmp_path / expected, tmp_path / actual, arrays=arrays)
        return [finding["code"] for finding in report["findings"]]

    assert codes("none", "blank") == []
    assert (codes("none", "one"), codes("one", "none")) == (["unexpected"], ["missing"])
    assert codes(f"none/{name}", f"none/{name}") == ["invalid_json"]
    write(tmp_path, {f"cut/{name}": b""})
    assert codes("none", "cut") == (["invalid_json"] if suffix.endswith(".gz") else [])
