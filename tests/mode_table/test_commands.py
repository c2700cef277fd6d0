"""Bundles, pages, baselines and calibration, and that none of them holds an ignored column."""

import base64
import gzip
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from json_regress import compare
from tests.conftest import ROOT

SECRET = "hunter2hunter2"
OUTPUTS = ["--report", "report.json", "--html", "page.html", "--junit", "junit.xml", "--repro", "bundle.json"]


def frame(score, token="token"):
    return pd.DataFrame({"id": [1, 2], token: [SECRET + str(score), None], "score": [score, np.nan]})


def write_folder(table, path):
    pq.write_to_dataset(pa.table(table), path, partition_cols=["id"], metadata_collector=(footers := []))
    pq.write_metadata(footers[0].schema.to_arrow_schema(), path / "_metadata", footers)


WRITERS = {
    "t.parquet": lambda table, path: table.set_axis(range(5, 7)).to_parquet(path),
    "t.feather": pd.DataFrame.to_feather,
    "t.csv": lambda table, path: table.to_csv(path, sep=";"),
    "t.tsv.gz": lambda table, path: table.to_csv(path, sep="\t", index=False),
    "partitioned": write_folder,
}


def readable(data):
    """The bytes of a file, and its values."""
    if data.startswith(b"\x1f\x8b"):
        return gzip.decompress(data)
    if data.startswith(b"PAR1"):
        return data + str(pq.read_table(io.BytesIO(data)).to_pylist()).encode()
    return (
        data + str(pa.ipc.open_file(data).read_all().to_pylist()).encode() if data[:5] == b"ARROW" else data
    )


def embedded(value):
    for key, member in value.items():
        if key.endswith("base64"):
            yield readable(base64.b64decode(member))
        elif isinstance(member, dict):
            yield from embedded(member)


def assert_kept_secret(cli, folder, *arguments):
    run = cli("compare", *arguments, *OUTPUTS)
    assert run.code == 1, run.out
    written = [(folder / name).read_bytes() for name in OUTPUTS[1::2]]
    for content in (run.out.encode(), *written, *embedded(json.loads(written[-1]))):
        assert SECRET.encode() not in content
    assert cli("replay", "bundle.json", "--format", "json").out.encode() == written[0]


@pytest.mark.parametrize("name", WRITERS)
def test_an_ignored_column_reaches_no_output(cli, tmp_path, name):
    WRITERS[name](frame(1.0), tmp_path / f"e{name}")
    WRITERS[name](frame(2.0), tmp_path / f"a{name}")
    assert_kept_secret(cli, tmp_path, f"e{name}", f"a{name}", '--rule=ignore=["token"]')


def test_nor_does_an_ignored_field_or_the_partner_of_a_renamed_column(cli, tmp_path):
    for side, table in (("e", frame(1.0)), ("a", frame(2.0, "new.token"))):
        meta = {"meta" if side == "e" else "new.meta": [{"key": SECRET, "n": 1}, None]}
        table.assign(**meta).to_parquet(tmp_path / f"{side}.parquet")
    rules = [
        '--rule=ignore=["new.token", "new.meta.key"]',
        '--rule=rename={"new.*": "*"}',
        "--rule=unordered=true",
    ]
    assert_kept_secret(cli, tmp_path, "e.parquet", "a.parquet", *rules)


@pytest.mark.parametrize("header", ["id, token, side", '"id", "token", "side"', "# token,id,side"])
def test_nor_does_one_whose_header_has_spaces(cli, tmp_path, header):
    for side in ("e", "a"):
        row = f"{SECRET}{side},1" if header.startswith("#") else f"1, {SECRET}{side}"
        (tmp_path / f"{side}.csv").write_text(f"{header}\n{row}, {side}\n")
    assert_kept_secret(cli, tmp_path, "e.csv", "a.csv", '--rule=ignore=["token"]')


@pytest.mark.parametrize("sides", [("headed.csv", "bare.csv"), ("bare.csv", "headed.parquet")])
def test_nor_does_a_first_row_that_is_taken_for_the_header(cli, tmp_path, sides):
    frame(1.0).to_csv(tmp_path / "headed.csv", index=False)
    frame(1.0).to_parquet(tmp_path / "headed.parquet")
    frame(1.0).to_csv(tmp_path / "bare.csv", index=False, header=False)
    run = cli("compare", *sides, '--rule=ignore=["token"]', "--repro", "bundle.json")
    assert (run.code, (tmp_path / "bundle.json").exists()) == (2, False)
    assert "add the header if it is lost" in run.out and SECRET not in run.out + run.err


def test_nor_does_such_a_row_that_has_it_twice(cli, tmp_path):
    (tmp_path / "e.csv").write_text("id,token,last_token\n1,a,b\n")
    (tmp_path / "a.csv").write_text(f"1,{SECRET},{SECRET}\n")
    run = cli("compare", "e.csv", "a.csv", '--rule=ignore=["*token"]')
    assert "the name of column 2 is repeated, in column 3" in run.out and SECRET not in run.out


def test_an_ignored_partition_allows_no_bundle(cli, tmp_path):
    for side, score in (("e", 1.0), ("a", 2.0)):
        pq.write_to_dataset(pa.table(frame(score)), tmp_path / side, partition_cols=["token"])
    run = cli("compare", "e", "a", '--rule=ignore=["token"]', "--repro", "bundle.json")
    assert (run.code, (tmp_path / "bundle.json").exists()) == (1, False)
    assert "no bundle" in run.out
    assert SECRET not in run.out + run.err


@pytest.mark.parametrize("fault", ["damaged", "another type", "named twice"])
def test_an_error_about_a_part_hides_an_ignored_partition(cli, tmp_path, fault):
    for side in ("e", "a"):
        (folder := tmp_path / side / "year=2026" / f"token={SECRET}").mkdir(parents=True)
        pq.write_table(pa.table({"score": [1.0]}), folder / "0.parquet")
    if fault == "damaged":
        (folder / "1.parquet").write_bytes(b"PAR1 and no more")
    elif fault == "another type":
        pq.write_table(pa.table({"score": [[True]]}), folder / "1.parquet")
    else:
        (inner := folder / f"token={SECRET}").mkdir()
        (folder / "0.parquet").rename(inner / "0.parquet")
    run = cli("compare", "e", "a", "--rule=mode=table", '--rule=ignore=["token"]', "--report", "report.json")
    shown = run.out + run.err + (tmp_path / "report.json").read_text()
    assert run.code == 2
    assert "year=2026/token=*/" in shown
    assert SECRET not in shown


@pytest.mark.parametrize("fault", ["no rows", "stray file", "csv", "damaged"])
def test_files_that_are_compared_one_by_one_hide_an_ignored_partition(cli, tmp_path, fault):
    for side, score in (("e", 1), ("a", 2)):
        (tmp_path / side).mkdir()
        for token in () if (fault, side) == ("no rows", "a") else (SECRET, f"{SECRET}2"):
            (folder := tmp_path / side / "sales" / f"token={token}").mkdir(parents=True)
            if fault == "csv":
                (folder / "data_0.csv").write_text(f"score\n{score}\n")
            elif fault == "damaged":
                (folder / "part-0.parquet").write_bytes(b"PAR1 and no more")
            else:
                pq.write_table(pa.table({"score": [score]}), folder / "part-0.parquet")
    if fault in ("stray file", "damaged"):
        (folder / "part-1.parquet.tmp").touch()
        (folder.parent / f"token={SECRET}3").mkdir()
        (folder.parent / f"token={SECRET}3/_SUCCESS").touch()
        (tmp_path / "e/sales/notes.txt").touch()
    outputs = "--report=out.json", "--html=out.html", "--junit=out.xml", "--repro=bundle.json"
    run = cli("compare", "e/sales" if fault == "no rows" else "e", "a", '--rule=ignore=["token"]', *outputs)
    assert run.code != 0 and not (tmp_path / "bundle.json").exists()
    assert "token=<ignored 1>" in run.out and "token=<ignored 2>" in run.out
    assert not any(
        SECRET in text for text in [run.out, run.err, *map(Path.read_text, tmp_path.glob("out.*"))]
    )


@pytest.mark.parametrize("rules", [[], ["--rule=mode=table"]])
def test_a_folder_that_cannot_be_listed_hides_an_ignored_partition(cli, tmp_path, rules):
    for side in ("e", "a"):
        pq.write_to_dataset(pa.table({"token": [SECRET], "n": [1]}), tmp_path / side, ["token"])
    (tmp_path / "a" / f"token={SECRET}" / "up").symlink_to("..")
    run = cli("compare", "e", "a", '--rule=ignore=["token"]', *rules)
    assert run.code == 2 and "a/token=*/up: is a link" in run.out and SECRET not in run.out + run.err


def test_calibration_names_no_ignored_partition(cli, tmp_path):
    for side, score in (("e", 1.5), ("a", 1.5001)):
        (folder := tmp_path / side / f"token={SECRET}").mkdir(parents=True)
        (folder / "part-0.csv").write_text(f"score\n{score}\n")
        (tmp_path / side / "loss.json").write_text(str(score))
    run = cli("calibrate", "e", "a", '--rule=ignore=["token"]', "--out", "rules.json")
    assert run.code == 0 and SECRET not in run.out + run.err + (tmp_path / "rules.json").read_text()
    assert cli("compare", "e", "a", "rules.json").code == 0


def test_the_example_and_its_page(cli, tmp_path):
    expected, match, regression, rules = (
        ROOT / "examples/files/table" / name
        for name in ("expected.csv", "match.csv", "regression.csv", "rules.json")
    )
    assert compare(expected, match, rules)
    assert cli("compare", expected, regression, rules, "--html", "page.html").code == 1
    page = (tmp_path / "page.html").read_text()
    for text in ("Rows that differ, by column", "Rows only in actual", "score: 1 of 1 differing rows"):
        assert text in page


def test_a_page_says_what_it_leaves_out_and_gives_nan_no_error(cli, tmp_path):
    for name, value in (("e", 1.0), ("a", np.nan)):
        pq.write_table(pa.table({"<b>x": [value] * 30}), tmp_path / f"{name}.parquet")
    cli("compare", "e.parquet", "a.parquet", "--html", "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "&lt;b&gt;x: 8 of 30 differing rows" in page
    assert "max_samples" in page
    assert page.count("cannot be measured") == 8


CHECK = """
import numpy as np, pandas as pd
def test_one(regress):
    months = pd.period_range("2026-01", periods=2, freq="M")
    columns = {{"score": [{}, np.nan], "token": ["{}", None], "month": months}}
    regress(pd.DataFrame(columns, index=["a", "b"]), absolute=0.1, ignore=["token"])
"""


def test_the_fixture_stores_a_table_as_parquet(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def run(score, *options):
        pytester.makepyfile(test_it=CHECK.format(score, SECRET))
        return pytester.runpytest_subprocess("-p", "no:cacheprovider", "--import-mode=importlib", *options)

    run(1.0, "--regress-update").assert_outcomes(passed=1)
    baseline = pytester.path / "__regress__/test_it/test_one.parquet"
    stored = baseline.read_bytes()
    assert SECRET.encode() not in readable(stored)
    run(1.05, "--regress-update").assert_outcomes(passed=1)
    assert baseline.read_bytes() == stored
    run(1.5).stdout.fnmatch_lines(["*column score: 1 of 2 rows outside absolute 0.1*"])


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize("pairing", [{"keys": ["id"]}, {"unordered": True}])
def test_calibration_sets_a_limit_for_each_column_that_needs_one(cli, tmp_path, suffix, pairing):
    expected = pd.DataFrame({"id": [1, 2], "noisy": [1.0, 2.0], "steady": [0.5, 0.25], "name": ["a", "b"]})
    for name, noise in (("e", 0), ("a", 0.125), ("near", 0.25), ("far", 0.375)):
        table = expected.assign(noisy=expected["noisy"] + noise)[:: -1 if noise else 1]
        getattr(table, f"to_{suffix}")(tmp_path / f"{name}.{suffix}", index=False)
    (tmp_path / "base.json").write_text(json.dumps({"schema_version": 1, "mode": "table", **pairing}))
    run = cli(
        "calibrate", f"e.{suffix}", f"a.{suffix}", "--rules", "base.json", "--margin", "2", "--out", "r.json"
    )
    assert run.code == 0, run.out
    assert {"match": "noisy", "absolute": 0.25} in json.loads((tmp_path / "r.json").read_text())["overrides"]
    assert compare(tmp_path / f"e.{suffix}", tmp_path / f"near.{suffix}", tmp_path / "r.json")
    assert not compare(tmp_path / f"e.{suffix}", tmp_path / f"far.{suffix}", tmp_path / "r.json")


def test_calibration_refuses_a_limit_that_would_pass_anything(cli, tmp_path):
    for name, values in (("e", [1.0, 2.0]), ("a", [-2.0, 0.0])):
        pq.write_table(pa.table({"x": values}), tmp_path / f"{name}.parquet")
    run = cli("calibrate", "e.parquet", "a.parquet", "--out", "rules.json")
    assert run.code == 2
    assert "any limit for x would pass nearly anything" in run.out + run.err


def test_calibration_does_not_guess_which_rows_belong_together(cli, tmp_path):
    pq.write_table(pa.table({"x": [1.0, 1.001], "y": [5.0, 9.0]}), tmp_path / "e.parquet")
    pq.write_table(pa.table({"x": [1.001, 1.0], "y": [5.0, 9.0]}), tmp_path / "a.parquet")
    run = cli("calibrate", "e.parquet", "a.parquet", "--rule=unordered=true", "--out=rules.json")
    assert run.code == 2
    assert "use `keys`" in run.out + run.err


def test_files_that_differ_only_in_an_ignored_partition_are_calibrated_together(cli, tmp_path):
    for side, noise in (("e", 0), ("a", 1)):
        for user, scale in (("ann", 1e-3), ("bob", 1e-6)):
            (folder := tmp_path / side / f"user={user}").mkdir(parents=True)
            for name in ("train", "test"):
                pq.write_table(pa.table({"x": [1 + noise * scale]}), folder / f"{name}.parquet")
    assert cli("calibrate", "e", "a", "--rule", 'ignore=["user"]', "--out", "new.json").code == 0
    assert "ann" not in (tmp_path / "new.json").read_text()
    assert cli("compare", "e", "a", "new.json").code == 0
