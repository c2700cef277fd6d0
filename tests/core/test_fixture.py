"""The `regress` fixture, in real pytest runs."""

import json
import subprocess
import sys

import pytest

from tests.core.support import write


@pytest.fixture
def suite(pytester):
    def run(source, *options):
        pytester.makepyfile(test_it=source)
        return pytester.runpytest_subprocess("-p", "no:cacheprovider", "--import-mode=importlib", *options)

    run.baselines = lambda: {p.name: p.read_bytes() for p in pytester.path.glob("__regress__/test_it/*")}
    return run


@pytest.fixture(autouse=True)
def no_stale_bytecode(monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")


CHECK = """
def test_one(regress):
    regress({{"loss": {}}}, tolerances=[{{"path": "/loss", "absolute": 0.1}}])
"""


def test_the_life_of_a_baseline(suite, cli, pytester):
    missing = suite(CHECK.format(1.0))
    missing.assert_outcomes(failed=1)
    missing.stdout.fnmatch_lines(["*test_one.json: there is no baseline*--regress-update*"])
    assert suite.baselines() == {}

    suite(CHECK.format(1.0), "--regress-update").stdout.fnmatch_lines(
        ["created __regress__/test_it/test_one.json"]
    )
    first = suite.baselines()
    assert first == {"test_one.json": b'{\n  "loss": 1.0\n}\n'}

    suite(CHECK.format(1.05), "--regress-update").stdout.fnmatch_lines(["nothing changed"])
    failed = suite(CHECK.format(2.0), "--regress-repro", "bundles")
    failed.assert_outcomes(failed=1)
    failed.stdout.fnmatch_lines(["*MISMATCH  json*", "*/loss*", "*json-regress replay bundles/test_one.*"])
    assert suite.baselines() == first
    (bundle,) = (pytester.path / "bundles").iterdir()
    assert cli("replay", bundle).code == 1

    suite(CHECK.format(2.0), "--regress-update").stdout.fnmatch_lines(["updated *test_one.json"])
    assert json.loads(suite.baselines()["test_one.json"]) == {"loss": 2.0}


def test_a_value_of_another_kind_replaces_its_baseline(suite):
    source = "import numpy as np\ndef test_one(regress):\n    regress({})".format
    suite(source("[5, 5]"), "--regress-update")
    suite(source("np.ones(2)")).stdout.fnmatch_lines(["*the baseline is of another kind, test_one.json*"])
    suite(source("np.ones(2)"), "--regress-update").stdout.fnmatch_lines(["removed *test_one.json"])
    assert list(suite.baselines()) == ["test_one.npy"]
    suite(source("[5, 5]")).assert_outcomes(failed=1)


FORMATS = """
import pyarrow as pa

def test_lines(regress, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"a": 1}')
    regress([{"a": 999}] if LATER else tmp_path / "a.jsonl")

def test_table(regress, tmp_path):
    (tmp_path / "a.csv").write_text("x\\n888\\n")
    regress(tmp_path / "a.csv" if LATER else pa.table({"x": [2]}))

def test_unlike(regress):
    regress(pa.table({"x": [1]}) if LATER else "text")
"""


def test_an_update_to_another_format_says_what_changed(suite):
    suite(f"LATER = False\n{FORMATS}", "--regress-update")
    result = suite(f"LATER = True\n{FORMATS}", "--regress-update")
    result.stdout.fnmatch_lines(
        ["*expected 1 *actual 999*", "*expected 2 *actual 888*", "*cannot be compared*"]
    )
    assert sorted(suite.baselines()) == ["test_lines.json", "test_table.csv", "test_unlike.parquet"]


def test_a_long_failure_says_how_to_see_the_rest_from_pytest(suite):
    source = "def test_one(regress):\n    regress({{f'k{{n}}': {} for n in range(30)}})".format
    suite(source(0), "--regress-update")
    suite(source(1)).stdout.fnmatch_lines(
        ["*and 20 more*", "*--all*json-regress replay*--regress-repro DIR*"]
    )
    note = suite(source(1), "--regress-update").stdout.str()
    assert "and 20 more: see the file's diff" in note
    assert "1 of the 1" not in note


def test_no_failure_advises_an_update_that_would_be_refused(suite):
    source = """
import numpy as np

def test_array(regress):
    regress(np.array([VALUE]))

def test_text(regress, tmp_path):
    (tmp_path / "a.txt").write_text("some words")
    regress(tmp_path / "a.txt")
"""
    suite(source.replace("VALUE", "1.0"), "--regress-update")
    result = suite(source.replace("VALUE", "np.nan"))
    result.stdout.fnmatch_lines(["*an update would refuse it*", "*pass path.read_text()*"])
    assert "--regress-update" not in result.stdout.str()


def test_an_update_leaves_the_users_own_files_alone(suite, pytester):
    own = {f"test_one{suffix}": b"mine" for suffix in (".md", ".bak", ".json.orig", ".png", ".csv", "")}
    write(pytester.path / "__regress__/test_it", own)
    source = "import numpy as np\ndef test_one(regress):\n    regress({})".format
    suite(source("1")).stdout.fnmatch_lines(["*there is no baseline*"])
    suite(source("np.ones(2)"), "--regress-update")
    suite(source("1"), "--regress-update").stdout.fnmatch_lines(["removed *test_one.npy"])
    assert suite.baselines() == own | {"test_one.json": b"1\n"}


MANY = """
import dataclasses, json, pathlib
import numpy as np, pytest

@dataclasses.dataclass
class Point:
    x: int

@pytest.mark.parametrize("word", ["a/b", "a_b", "a:b", "A_b", "é", "x" * 300, "x" * 301])
def test_names(regress, word):
    regress(word + SHIFT * "!")

class TestOne:
    def test_same(self, regress):
        regress(Point(1 + SHIFT))

class TestTwo:
    def test_same(self, regress):
        regress(Point(2))

def test_arrays(regress):
    regress({"w": np.ones((2, 2), "f2"), "ids": np.arange(3)}, name="several")
    regress(np.ones(3) + SHIFT, {"schema_version": 1, "mode": "tensor", "absolute": 0.5}, name="one")

@pytest.mark.parametrize("mode", ["trajectory", "checkpoints"])
def test_modes(regress, mode):
    folder = pathlib.Path(EXAMPLES, mode)
    path = folder / ["expected.json", "regression.json"][SHIFT]
    regress(json.loads(path.read_text()), folder / "rules.json")
"""


def test_any_value_under_any_mode_with_xdist(suite, request):
    examples = f"EXAMPLES = {str(request.config.rootpath / 'examples/files')!r}\n"
    written = suite(f"SHIFT = 0\n{examples}{MANY}", "--regress-update", "-n", "2")
    written.assert_outcomes(passed=12)
    assert sum(line.startswith("created ") for line in written.outlines) == 13
    assert len({name.lower() for name in suite.baselines()}) == 13
    suite(f"SHIFT = 0\n{examples}{MANY}").assert_outcomes(passed=12)
    suite(f"SHIFT = 1\n{examples}{MANY}").assert_outcomes(passed=1, failed=11)


def test_an_update_writes_no_baseline_that_is_wrong(suite):
    source = """
    def test_not_json(regress):
        regress({"x": object()})

    def test_bad_rules(regress):
        regress(1, nonsense=True)

    def test_not_a_trajectory(regress):
        regress([{"step": 0}], mode="trajectory")

    def test_twice(regress):
        regress(1)
        regress(2)
    """
    suite(source, "--regress-update").assert_outcomes(failed=4)
    assert suite.baselines() == {"test_twice.json": b"1\n"}


def test_starting_pytest_imports_next_to_nothing():
    code = "import sys, pytest; before = set(sys.modules); import json_regress.pytest_plugin; "
    code += "print(*sorted(set(sys.modules) - before))"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert imported == ["json_regress", "json_regress.pytest_plugin"]


def test_the_file_that_a_value_becomes_does_not_pick_another_mode(suite):
    source = """
import numpy as np

def test_one(regress):
    assert regress({"id": "a", "v": np.ones(2)}, name="x" * 300).mode == "tensor"
    assert regress({"id": "a", "v": np.ones(2)}, ignore_paths=["/id"]).mode == "json"
"""
    suite(source, "--regress-update").assert_outcomes(passed=1)
    suite(source).assert_outcomes(passed=1)
    suite(source.replace("ones(2)", "ones(2, 'f4')")).assert_outcomes(failed=1)


def test_a_file_that_no_mode_reads_is_named(suite):
    tests = """
def test_one(regress, tmp_path):
    (tmp_path / "plot.png").write_bytes(b"\\x89PNG")
    regress(tmp_path / "plot.png")
"""
    suite(tests, "--regress-update").stdout.fnmatch_lines(["*this is a PNG image*"])


def test_an_update_names_the_copy_of_a_file_that_a_value_replaces(suite):
    table = "import pathlib\ndef test_one(regress):\n    pathlib.Path('a.csv').write_text('x\\n1\\n')\n"
    suite(table + "    regress(pathlib.Path('a.csv'))", "--regress-update")
    result = suite("def test_one(regress):\n    regress(1)", "--regress-update")
    result.stdout.fnmatch_lines(["kept test_one.csv: delete the old baseline if it is among them"])
    assert sorted(suite.baselines()) == ["test_one.csv", "test_one.json"]
