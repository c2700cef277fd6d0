"""What core adds to any mode: start-up, directories, bundles, replay, pages and the fixture."""

import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Case, Program, Row, command, in_process, script

_NOTHING = "import typer; app = typer.Typer(); app.command()(lambda: None); app([])"
_DEEPDIFF_FILES = """
import json, pathlib, deepdiff
load = lambda path: json.loads(path.read_bytes())
paths = pathlib.Path("e").glob("*/*")
assert sum(bool(deepdiff.DeepDiff(load(p), load(pathlib.Path("a", *p.parts[1:])))) for p in paths) == {}
"""


def _records(count: int, changed: bool = False) -> str:
    chance = random.Random(count)
    records = [{"id": n, "score": chance.random(), "tags": ["a", f"t{n % 9}"]} for n in range(count)]
    records[-1]["id"] = -1 if changed else count
    return json.dumps(records)


def _write_pair(folder: Path, count: int) -> None:
    (folder / "e.json").write_text(_records(count))
    (folder / "a.json").write_text(_records(count, changed=True))


def start_up(folder: Path, scale: float) -> Iterator[Row]:
    _write_pair(folder, 3)
    nothing = [script("a Typer program that does nothing", _NOTHING)]
    compare = ("compare", "e.json", "a.json")
    yield Row("Two tiny JSON files", command(*compare, exit_code=1, prints="/2/id"), nothing, target=1 / 1.4)
    outputs = ("--report", "r", "--repro", "b", "--html", "h", "--junit", "j")
    everything = command(*compare, *outputs, exit_code=1, prints="/2/id", creates=outputs[1::2])
    yield Row("The same, writing all four outputs", everything, nothing)
    (folder / "test_nothing.py").write_text("def test_nothing(): assert True\n")
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    without = Program("without it", [*pytest, "-p", "no:json_regress"], prints="1 passed")
    yield Row(
        "Starting pytest with the plugin", Program("json-regress", pytest, prints="1 passed"), [without]
    )


def directories(folder: Path, scale: float) -> Iterator[Row]:
    count = max(round(5000 * scale), 1)
    same, changed = _records(20), _records(20, changed=True)
    for index in range(count):
        for side in "ea":
            path = folder / side / str(index // 100) / f"{index}.json"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(changed if side == "a" and index % 100 == 0 else same)
    differing = len(range(0, count, 100))
    ours = command("compare", "e", "a", exit_code=1, prints=f"{differing:,} of {count:,} file")
    peer = script("DeepDiff", _DEEPDIFF_FILES.format(differing), once=True)
    yield Row(f"Directories of {count:,} small JSON files", ours, [peer])


def bundles(folder: Path, scale: float) -> Iterator[Row]:
    _write_pair(folder, max(round(1_000_000 * scale), 1))
    size = f"{(folder / 'e.json').stat().st_size / 1e6:.0f} MB"
    compare = ("compare", "e.json", "a.json")
    plain = command(*compare, exit_code=1)
    alone = [Program("the comparison alone", plain.argv, 1)]
    yield Row(
        f"JSON, {size}, with a page", command(*compare, "--html", "h", exit_code=1, creates=["h"]), alone
    )
    yield Row(
        f"JSON, {size}, with a bundle", command(*compare, "--repro", "b", exit_code=1, creates=["b"]), alone
    )
    yield Row("Replaying that bundle", command("replay", "b", exit_code=1, prints="MISMATCH"), alone)


def fixture(folder: Path, scale: float) -> Iterator[Row]:
    _write_pair(folder, 20)
    setup = """
    import json, pathlib, deepdiff
    from json_regress.engine.baselines import Regress
    value = json.load(open("e.json"))
    check = lambda update: Regress(folder=pathlib.Path.cwd(), test="baseline", update=update)(value)
    check(True)
    """
    ours = in_process("json-regress", setup, "for _ in range(500): assert check(False)")
    peer = "for _ in range(500): assert not deepdiff.DeepDiff(json.load(open('e.json')), value)"
    yield Row("500 checks by the pytest fixture, in process", ours, [in_process("DeepDiff", setup, peer)])


def small_values(folder: Path, scale: float) -> Iterator[Row]:
    """What one assert costs in a test suite."""
    setup = """
    import copy, deepdiff, numpy as np
    from json_regress import assert_matches
    array = np.linspace(0, 1, 16, dtype="float32")
    noisy = array + 1e-7
    record = {"id": 7, "name": "x", "scores": [0.1, 0.2, 0.3], "meta": {"a": 1, "b": None}}
    same = copy.deepcopy(record)
    """

    def calls(name: str, call: str) -> Program:
        return in_process(name, setup, f"for _ in range(1000): {call}", repeat=51)

    ours = calls("json-regress", "assert_matches(array, noisy, absolute=1e-5)")
    peer = calls("assert_allclose", "np.testing.assert_allclose(noisy, array, atol=1e-5)")
    yield Row("1,000 asserts on a small array, in process", ours, [peer], target=1)
    peer = calls("DeepDiff", "assert not deepdiff.DeepDiff(record, same)")
    ours = calls("json-regress", "assert_matches(record, same)")
    yield Row("1,000 asserts on a small dict, in process", ours, [peer], target=3)


CASES: list[Case] = [start_up, directories, bundles, fixture, small_values]
