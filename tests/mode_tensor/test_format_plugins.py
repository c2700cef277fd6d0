"""A third party adds a file format to mode `tensor`."""

import subprocess
import sys

import numpy as np
import pytest

import json_regress
from json_regress.plugin import hookimpl
from json_regress_tensor.formats import TensorFile, TensorFormat
from json_regress_tensor.formats.registry import FORMATS
from tests.mode_tensor.support import found, refusal


class Columns(TensorFormat):
    """A line of units, and then a name and its numbers on each line."""

    suffixes = (".columns",)

    def read(self, source):
        units, *lines = source.read_bytes().decode().splitlines()
        arrays = {name: np.array(numbers, float) for name, *numbers in map(str.split, lines)}
        return TensorFile(arrays, {"header": {"units": units}})


class Plugin:
    @hookimpl
    def json_regress_tensor_formats(self):
        return [Columns()]


@pytest.fixture
def columns(tmp_path):
    def write(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        return tmp_path / name

    FORMATS.register("columns", Plugin())
    yield write
    FORMATS.unregister("columns")


def test_the_format_selects_the_mode_and_gets_its_rules(columns):
    expected, actual = columns("e/t.columns", "mm\nx 1 2"), columns("a/t.columns", "cm\nx 1 2.5")

    report = json_regress.compare_files(expected, actual)

    assert found(report) == [("value_mismatch", "header.units"), ("numeric_mismatch", "x")]
    assert json_regress.compare_files(expected.parent, actual.parent, absolute=1, ignore=["header.units"])
    assert json_regress.compare(expected, {"x": np.array([1.0, 2.0])})


def test_a_fault_in_a_format_names_its_plugin(columns):
    path = columns("t.columns", "mm\nx one")

    assert "'columns'" in refusal(json_regress.compare_files(path, path), "plugin_error")


MODULE = """
from json_regress.plugin import hookimpl
from json_regress_tensor.formats import TensorFormat

class Text(TensorFormat):
    suffixes = (".vector",)

    def read(self, source):
        import numpy

        return numpy.loadtxt(source.path)

@hookimpl
def json_regress_tensor_formats():
    return [Text()]
"""


def test_an_installed_format_is_found_and_a_broken_one_allows_no_match_by_a_guess(tmp_path):
    (tmp_path / "vectors.py").write_text(MODULE)
    (installed := tmp_path / "vectors-1.0.dist-info").mkdir()
    (installed / "METADATA").write_text("Metadata-Version: 2.1\nName: vectors\nVersion: 1.0\n")
    entry_points = "[json_regress.tensor_formats]\nbroken = no_such_module\nvectors = vectors\n"
    (installed / "entry_points.txt").write_text(entry_points)
    (tmp_path / "e.vector").write_text("1 2")
    np.save(tmp_path / "a.npy", [1.0, 3.0])

    command = [sys.executable, "-m", "json_regress", "compare", "e.vector", "a.npy"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    assert (result.returncode, result.stdout.split()[:2]) == (1, ["MISMATCH", "tensor"])
    assert "no_such_module" in result.stderr

    # The broken plugin may be the one that reads these, and finds more in them than their text.
    (tmp_path / "index.json").write_text('{"parts": ["e.vector"]}')
    command[-2:] = ["index.json", "index.json"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 2 and "no_such_module" in result.stdout + result.stderr
    assert (
        subprocess.run([*command, "--rule", "mode=json"], cwd=tmp_path, capture_output=True).returncode == 0
    )

    listed = subprocess.run([*command[:3], "plugins"], cwd=tmp_path, capture_output=True, text=True).stdout
    formats = {line.split()[1]: "FAILS" in line for line in listed.splitlines() if line.startswith("format")}
    assert formats == {"broken": True, "vectors": False}
