import json

import pytest

from tests.core.support import rules, write


def test_directories_are_calibrated_file_by_file_over_the_base_rules(cli, tmp_path):
    files = {"e/run.json": {"loss": 1.0}, "a/run.json": {"loss": 1.01}, "e/note.txt": "x", "a/note.txt": "x"}
    write(tmp_path, files | {"base.json": rules(max_findings=7)})
    run = cli("calibrate", "e", "a", "--rules", "base.json", "--out", "new.json")
    assert (run.code, run.out.split()[:2]) == (0, ["CALIBRATED", "json"])
    assert json.loads((tmp_path / "new.json").read_text())["max_findings"] == 7
    assert cli("compare", "e", "a", "new.json").code == 0
    assert cli("compare", "e", "a").code == 1


@pytest.mark.parametrize(
    "arguments",
    [
        "a.json --out new.json",
        "a.json b.json",
        "a.json b.json --out same.json",
        "a.json b.json --out new.json --margin 0.5",
        "a.json b.json --out new.json --margin nan",
        "a.json gone.json --out new.json",
    ],
)
def test_a_bad_call_writes_nothing(cli, pair, arguments):
    before = {path: path.read_bytes() for path in pair.iterdir()}
    run = cli("calibrate", *arguments.split())
    assert (run.code, run.out.split()[0]) == (2, "ERROR")
    assert {path: path.read_bytes() for path in pair.iterdir()} == before
