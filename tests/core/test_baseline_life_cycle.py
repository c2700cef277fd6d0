"""Updating and pruning baselines, in real pytest runs."""

import difflib
import shlex
import shutil
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.core.support import write

TESTS = """
import os, pytest

def test_kept(regress):
    regress(1)
    regress(2, name="second")

@pytest.mark.parametrize("word", ["a", "B/c"])
def test_moody(regress, word):
    regress(word)
    mood = os.environ.get("MOOD")
    if mood and word != "a":
        {"skip": pytest.skip, "xfail": pytest.xfail, "fail": pytest.fail, "exit": pytest.exit}[mood]("why")
    regress(word, name="late")

class TestGroup:
    def test_inner(self, regress):
        regress(3)
"""
ORPHANS = {"test_a/test_gone.json", "test_a/test_kept@old.npy", "test_deleted/test_x.json"}
OWN_FILES = {"test_a/test_kept.md", "test_a/rules.json", "test_a/test_gone.bak"}
OWN_FILES |= {"test_a/test_kept.rules.json", "test_a/test_kept copy.json", "test_a/test_kept.old.npy"}


@pytest.fixture
def suite(pytester, monkeypatch):
    """Runs pytest, and gives the baselines that the run deleted."""
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    folder = pytester.path / "__regress__"

    def files():
        return {path.relative_to(folder).as_posix() for path in folder.glob("*/*")}

    def run(*options):
        before = files()
        run.result = pytester.runpytest_subprocess(*options)
        return before - files()

    write(pytester.path, {"test_a.py": TESTS, "test_b.py": "def test_b(regress):\n    regress(0)\n"})
    run("--regress-update")
    write(folder, dict.fromkeys(ORPHANS | OWN_FILES, "1"))
    return run


@pytest.mark.parametrize("options", [[], ["-n", "2"]], ids=["alone", "xdist"])
def test_a_whole_run_names_unused_baselines_and_prunes_them_on_request(suite, pytester, options):
    assert suite(*options) == set()
    named = [line for line in suite.result.outlines if line.startswith("unused ")]
    assert (suite.result.ret, named) == (0, [f"unused __regress__/{name}" for name in sorted(ORPHANS)])

    assert suite("--regress-prune", *options) == ORPHANS
    assert not (pytester.path / "__regress__/test_deleted").exists()


FILES = """
import pytest

@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl"])
@pytest.mark.parametrize("version", ["1.0"])
def test_file(regress, tmp_path, name, version):
    (tmp_path / name).write_text('"x"\\n')
    regress(tmp_path / name)
"""


def test_the_copy_of_a_file_is_pruned_in_any_format(pytester):
    write(pytester.path, {"test_a.py": FILES})
    pytester.runpytest_subprocess("--regress-update").assert_outcomes(passed=3)
    pytester.runpytest_subprocess("--regress-prune").stdout.fnmatch_lines(["nothing changed"])
    write(pytester.path, {"test_a.py": "def test_other(): pass\n"})
    pytester.runpytest_subprocess("--regress-prune")
    assert not (pytester.path / "__regress__").exists()


def test_a_partial_run_prunes_nothing(suite):
    for options in (
        ["-k", "kept"],
        ["-k", "kept", "-n", "2"],
        ["test_a.py::test_kept"],
        ["--deselect", "test_a.py::TestGroup"],
        ["--collect-only"],
        ["--setup-only"],
        ["--lf"],
        ["-o", "python_functions=test_kept"],
    ):
        assert suite("--regress-prune", *options) == set(), options
        suite.result.stdout.fnmatch_lines(["nothing was pruned: only some of the tests ran"])


@pytest.mark.parametrize(
    "test", ["def test_b(regress):\n        regress(0)", "from gpu import check as test_b", "test_b = make()"]
)
def test_another_configuration_keeps_the_baselines_of_the_tests_that_it_leaves_out(suite, pytester, test):
    write(pytester.path, {"other.ini": "[pytest]\npython_classes = Check\n"})
    write(pytester.path, {"test_b.py": f"if False:\n    {test}\n"})
    assert suite("--regress-prune", "-c", "other.ini") == ORPHANS


UNNAMED_TESTS = {
    "star": ("if False:\n    from gpu import *", "test_x"),
    "made": ("for name in []:\n    globals()[name] = None", "test_x"),
    "set": ("if False:\n    setattr(this_module, 'test_x', 0)", "test_x"),
    "inherited": ("class TestA(Mine): pass", "TestA.test_x~0123456789"),
    "imported": ("from mine import Mine as TestA", "TestA.test_x~0123456789"),
}


def test_a_test_that_the_source_need_not_name_keeps_its_baselines(suite, pytester):
    write(pytester.path, {"mine.py": "class Mine:\n    def test_m(self): pass\n"})
    stale = {"test_inherited/test_gone.json", "test_assigned/TestA.test_gone~0123456789.json"}
    for module, (source, test) in UNNAMED_TESTS.items():
        write(pytester.path, {f"test_{module}.py": f"from mine import Mine\n{source}\ndef test_k(): pass\n"})
        write(pytester.path, {f"__regress__/test_{module}/{test}.json": "1"})
        stale.add(f"test_{module}/test_k@old.json")
    assigned = "class TestA:\n    def test_m(self): pass\nif False:\n    TestA.test_x, test_y = None\n"
    write(pytester.path, {"test_assigned.py": assigned})
    for file in [*stale, "test_assigned/TestA.test_x~0123456789.json", "test_assigned/test_y.json"]:
        write(pytester.path, {f"__regress__/{file}": "1"})

    assert suite("--regress-prune") == ORPHANS | stale
    assert sum(line.startswith("kept ") for line in suite.result.outlines) == len(UNNAMED_TESTS)


def test_a_run_of_some_modules_vouches_only_for_those(suite):
    assert suite("--regress-prune", "test_b.py") == set()
    assert suite("--regress-prune", "--ignore", "test_a.py") == {"test_deleted/test_x.json"}
    assert suite("--regress-prune", "test_a.py") == ORPHANS - {"test_deleted/test_x.json"}


@pytest.mark.parametrize(
    ("mood", "options", "pruned"),
    [
        ("skip", [], ORPHANS),
        ("skip", ["-n", "2"], ORPHANS),
        ("xfail", [], ORPHANS),
        ("fail", [], set()),
        ("fail", ["-n", "2"], set()),
        ("exit", [], set()),
    ],
)
def test_a_test_that_stops_early_keeps_its_baselines(suite, monkeypatch, mood, options, pruned):
    monkeypatch.setenv("MOOD", mood)
    assert suite("--regress-prune", *options) == pruned


def test_a_module_that_is_skipped_keeps_its_baselines(suite, pytester):
    write(pytester.path, {"test_a.py": "import pytest\npytest.importorskip('not_installed')\n" + TESTS})
    assert suite("--regress-prune") == {"test_deleted/test_x.json"}


def test_a_failure_ends_with_the_command_that_accepts_it(suite, pytester):
    write(pytester.path, {"test_a.py": TESTS.replace("regress(word)", "regress(word * 2)")})
    suite("-k", "B")
    last = [line for line in suite.result.outlines if line.startswith("E ")][-1]
    program, *options = shlex.split(last.partition("if the change is meant: ")[2])

    suite(*options)

    assert program == "pytest"
    suite.result.assert_outcomes(passed=1)
    suite.result.stdout.fnmatch_lines(["updated *test_moody*", '*expected "B/c"*actual "B/cB/c"'])


CHECK = """
import json, pathlib
RULES = dict(
    tolerances=[{"path": "$..score", "absolute": 0.1}],
    matchers=[{"path": "/id", "type": "string"}],
    arrays=[{"path": "/hits", "match": "key", "keys": ["n"]}, {"path": "/tags", "match": "unordered"}],
    allow_extra=["/extra"],
)
def test_one(regress):
    regress(json.loads(pathlib.Path("value.json").read_text()), **RULES)
"""


def test_an_update_changes_only_the_lines_that_really_changed(pytester):
    hits = [{"n": 1, "score": 0.5, "title": "a"}, {"n": 2, "score": 0.25, "title": "b"}]
    first = {"id": "x", "hits": hits, "tags": ["p", "q", "r"], "extra": {"a": 1}, "gone": 1, "z": 1}
    later = [{"n": 2, "new": 1, "score": 0.26, "title": "B"}, {"n": 1, "score": 0.55, "title": "a"}]
    second = {"id": "y", "hits": later, "tags": ["r", "s", "p"], "extra": {"a": 1, "b": 2}, "z": 1}
    baseline = pytester.path / "__regress__/test_it/test_one.json"
    texts = []
    for value in (first, second):
        write(pytester.path, {"test_it.py": CHECK, "value.json": value})
        result = pytester.runpytest_subprocess("--regress-update")
        texts.append(baseline.read_text().splitlines())

    changed = [line[0] + line[1:].strip() for line in difflib.ndiff(*texts) if line[0] in "+-"]
    assert sorted(changed) == sorted(
        ['-"gone": 1,', '+"new": 1,', '-"title": "b"', '+"title": "B"', '-"q",', '+"s",']
    )
    result.stdout.fnmatch_lines(["updated *test_one.json", "*/gone*", '*/hits/1/title*expected "b"*'])


def test_an_update_keeps_the_untouched_lines_of_a_file_of_json_lines(pytester):
    source = """
import pathlib
def test_one(regress):
    regress(pathlib.Path("rows.jsonl"), tolerances=[{"path": "$[*].x", "absolute": 0.1}])
"""
    write(pytester.path, {"test_it.py": source, "rows.jsonl": '{"x": 1.00}\n{"x": 2.00, "k": "a"}\n'})
    pytester.runpytest_subprocess("--regress-update")
    write(pytester.path, {"rows.jsonl": '{"x": 1.05}\n{"x": 2.05, "k": "b"}\n{"x": 3}\n'})
    pytester.runpytest_subprocess("--regress-update")

    updated = (pytester.path / "__regress__/test_it/test_one.jsonl").read_text()
    assert updated == '{"x": 1.00}\n{"x": 2.00, "k": "b"}\n{"x": 3}\n'


GENERATED = """
import pytest
from hypothesis import given, settings, strategies as st

VALUES = st.recursive(
    st.sampled_from([None, 1, 2.5, "a", "]\\\\\\",:"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=8,
)
CASES = []

@settings(max_examples=60, derandomize=True, database=None)
@given(VALUES, VALUES, st.sampled_from([[], [{"path": "$..*", "match": "aligned"}]]))
def collect(first, second, arrays):
    CASES.append(([first, first], [second, first], arrays))

collect()

@pytest.mark.parametrize("number", range(len(CASES)))
def test_any(regress, number):
    regress(CASES[number][SIDE], arrays=CASES[number][2])
"""


def test_without_tolerances_an_updated_baseline_is_the_one_that_would_be_written_anew(pytester):
    folder = pytester.path / "__regress__"

    def baselines_of(side):
        pytester.makepyfile(test_it=f"SIDE = {side}\n{GENERATED}")
        assert pytester.runpytest_subprocess("--regress-update", "-p", "no:cacheprovider").ret == 0
        return {path.name: path.read_text() for path in folder.glob("*/*")}

    baselines_of("0")
    updated = baselines_of("1 # the second")
    shutil.rmtree(folder)

    assert len(updated) > 30
    assert updated == baselines_of("1 # the second")


LOOKALIKES = """
import numpy as np, pytest

@pytest.mark.parametrize("pair", [
    (np.float32(0.5), np.float64(0.5)),
    (np.int32(1), np.int64(1)),
    ({"json-regress-value": 1, "value": 3}, 3),
    ({"json-regress-value": 2}, {"json-regress-value": 3}),
])
def test_one(regress, pair):
    regress(pair[SIDE])
"""


def test_a_change_that_plain_json_would_hide_fails_and_can_be_accepted(pytester):
    for side, options, outcome in [
        (0, ["--regress-update"], "passed"),
        (1, [], "failed"),
        (1, ["--regress-update"], "passed"),
        (0, [], "failed"),
    ]:
        pytester.makepyfile(test_it=f"SIDE = {side}\n{LOOKALIKES}")
        shutil.rmtree(pytester.path / "__pycache__", ignore_errors=True)
        pytester.runpytest_subprocess(*options).assert_outcomes(**{outcome: 4})


@pytest.mark.parametrize("rules", [{}, {"ignore_paths": ["$..token"]}])
def test_an_update_keeps_the_line_endings_that_git_checked_out(pytester, monkeypatch, rules):
    monkeypatch.setenv("STEPS", "1")
    pytester.makepyfile(
        test_a=f"""
        import json, os

        VALUE = {{"loss": 0.5, "token": "t", "steps": [{{"n": 0}}] * int(os.environ["STEPS"])}}

        def test_value(regress):
            regress(VALUE, {rules})

        def test_lines(regress, tmp_path):
            (tmp_path / "a.jsonl").write_text('{{"token": "t"}}\\n' + json.dumps(VALUE) + "\\n")
            regress(tmp_path / "a.jsonl", {rules})
        """
    )
    pytester.runpytest_subprocess("--regress-update")
    baselines = list(pytester.path.glob("__regress__/test_a/*"))
    for path in baselines:
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    monkeypatch.setenv("STEPS", "2")

    pytester.runpytest_subprocess("--regress-update").assert_outcomes(passed=2)

    for text in map(Path.read_bytes, baselines):
        assert text.count(b'"n"') == 2
        assert text.count(b"\n") == text.count(b"\r\n") > 1


def test_no_baseline_holds_what_a_mode_ignores_and_cannot_take_out(pytester):
    example = (ROOT / "examples/plugin/regress_csv.py").read_text()
    pytester.makepyfile(
        no_redact=example.replace("@hookimpl\ndef json_regress_redact", "def unused"),
        conftest="import no_redact, json_regress.plugin as p; p.register_mode('csv', no_redact)",
        test_a="""
        import pytest

        @pytest.mark.parametrize("column", ["password", "size", "old password"])
        def test_table(regress, tmp_path, column):
            (tmp_path / "a.csv").write_text(f"id,{column}\\n1,sk-2\\n,\\n")
            regress(tmp_path / "a.csv", ignore_columns=["password"])
        """,
    )

    result = pytester.runpytest_subprocess("--regress-update")

    result.stdout.fnmatch_lines(["*may hold 'password'*has no `redact` hook*"])
    stored = {path.name: "sk-2" in path.read_text() for path in pytester.path.glob("__regress__/*/*")}
    assert stored == {"test_table[password].csv": False, "test_table[size].csv": True}
    pytester.runpytest_subprocess("-k", "not old").assert_outcomes(passed=2)


def test_pruning_keeps_whatever_a_check_read(suite, pytester):
    folder = pytester.path / "__regress__"
    write(folder, {"test_b/test_old.json": "0", "test_b/test_rules.json": {"schema_version": 1}})
    (folder / "test_b/test_b.json").unlink()
    (folder / "test_b/test_b.json").symlink_to("test_old.json")
    (folder / "test_twin").symlink_to("test_b")
    twin = "def test_own(regress):\n    regress(5, '__regress__/test_b/test_rules.json')\n"
    write(pytester.path, {"test_twin.py": twin})
    suite("--regress-update")
    assert suite("--regress-prune") == ORPHANS
    assert suite() == set() and suite.result.ret == 0


@pytest.mark.parametrize(
    ("mark", "is_updated"),
    [("xfail", False), ("xfail(True, reason='', strict=True)", False), ("xfail(False, reason='')", True)],
)
def test_a_value_that_is_known_to_be_wrong_does_not_become_the_baseline(suite, pytester, mark, is_updated):
    source = f"import pytest\n@pytest.mark.{mark}\ndef test_b(regress):\n    regress(100)\n"
    write(pytester.path, {"test_b.py": source})
    baseline = pytester.path / "__regress__/test_b/test_b.json"
    suite("--regress-update")
    assert baseline.read_text() == ("100\n" if is_updated else "0\n")
    assert ("test_b.py::test_b --runxfail" in suite.result.stdout.str()) != is_updated
    suite("--regress-update", "--runxfail")
    assert baseline.read_text() == "100\n"


def test_an_update_says_what_changed_since_the_copy_of_a_file(suite, pytester):
    write(pytester.path, {"__regress__/test_b/test_t.csv": "acc\n0.9\n"})
    source = "import pyarrow\ndef test_t(regress):\n    regress(pyarrow.table({'acc': [0.1]}))\n"
    write(pytester.path, {"test_b.py": source})
    suite("--regress-update")
    suite.result.stdout.fnmatch_lines(["created *test_t.parquet", "*0.9*0.1*", "kept test_t.csv*"])
    assert suite("--regress-prune") == ORPHANS | {"test_b/test_t.csv", "test_b/test_b.json"}


def test_going_back_to_a_file_whose_baseline_is_outdated_fails(suite, pytester):
    source = "import pathlib\ndef test_b(regress):\n    regress(pathlib.Path('out.csv'))\n"
    write(
        pytester.path, {"test_b.py": source, "out.csv": "x\n1\n", "__regress__/test_b/test_b.csv": "x\n1\n"}
    )
    assert suite() == set() and suite.result.ret == 1
    suite.result.stdout.fnmatch_lines(["*test_b.json may be this check's baseline too*"])


def test_an_update_neither_writes_over_rules_nor_removes_what_a_link_leads_to(suite, pytester):
    folder = pytester.path / "__regress__/test_b"
    (folder / "test_gpu.json").symlink_to("test_b.json")
    source = "import numpy\ndef test_b(regress):\n    regress(numpy.ones(2))\n"
    source += "def test_c(regress):\n    regress(1, '__regress__/test_b/test_c.json')\n"
    write(pytester.path, {"test_b.py": source, "__regress__/test_b/test_c.json": '{"schema_version": 1}'})
    assert suite("--regress-update") == set()
    assert (folder / "test_gpu.json").read_text() == "0\n"
    assert (folder / "test_c.json").read_text() == '{"schema_version": 1}'


def test_a_mark_that_a_test_adds_as_it_runs_keeps_the_baseline_too(suite, pytester):
    source = "def test_b(regress, request):\n    request.applymarker('xfail')\n    regress(100)\n"
    write(pytester.path, {"test_b.py": source})
    suite("--regress-update")
    assert (pytester.path / "__regress__/test_b/test_b.json").read_text() == "0\n"


def test_an_update_keeps_the_rules_file_that_has_the_baselines_name(suite, pytester):
    source = (
        "import numpy\ndef test_b(regress):\n    regress(numpy.ones(2), '__regress__/test_b/test_b.json')\n"
    )
    write(pytester.path, {"test_b.py": source, "__regress__/test_b/test_b.json": {"schema_version": 1}})
    assert suite("--regress-update") == set() and suite.result.ret == 0


def test_pruning_keeps_the_rules_and_the_linked_baseline_of_a_skipped_test(suite, pytester):
    folder = pytester.path / "__regress__/test_b"
    write(folder, {"test_rules.json": {"schema_version": 1, "absolute": 1}, "test_shared.json": "0"})
    (folder / "test_b.json").unlink()
    (folder / "test_b.json").symlink_to("test_link.json")
    (folder / "test_link.json").symlink_to("test_shared.json")
    write(pytester.path, {"test_b.py": "import pytest\ndef test_b(regress):\n    pytest.skip()\n"})
    assert suite("--regress-prune") == ORPHANS
