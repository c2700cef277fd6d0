"""Modes and groups of plugins that are added to a running process."""

import concurrent.futures
import json
import sys
import types
from decimal import Decimal

import msgspec
import numpy as np
import pytest

from json_regress import compare, compare_files
from json_regress.config.plan import Plan
from json_regress.config.resolve import Resolver
from json_regress.plugin import (
    Failure,
    PluginGroup,
    Rules,
    hookimpl,
    hookspec,
    register_mode,
    unregister_mode,
)
from tests.core.support import write


def mode(**hooks):
    """A mode with these hooks, which by default finds nothing."""
    hooks = {"rules": lambda: Rules, "compare": lambda: None} | hooks
    return types.SimpleNamespace(**{f"json_regress_{name}": hookimpl(hook) for name, hook in hooks.items()})


@pytest.fixture
def register():
    names = []

    def add(name, implementations):
        register_mode(name, implementations)
        names.append(name)

    yield add
    for name in names:
        unregister_mode(name)


def test_findings_and_statistics_may_be_structs(register):
    class Details(msgspec.Struct, rename={"from_": "from"}):
        from_: tuple[int, ...]
        exact: Decimal
        mean: float
        hint: str | msgspec.UnsetType = msgspec.UNSET

    details = Details((1, 2), Decimal("0.1000000000000000000001"), np.float64(0.5))

    def compare_hook(findings):
        findings.add("odd", {"at": (0,)}, details)
        return details

    register("structs", mode(compare=compare_hook))
    report = compare(1, 1, mode="structs")
    plain = {"from": [1, 2], "exact": Decimal("0.1000000000000000000001"), "mean": 0.5}
    assert report["findings"] == [{"code": "odd", "location": {"at": [0]}, "details": plain}]
    assert report.to_exact_dict()["statistics"] == plain


def test_unset_is_left_out_of_a_dict_too(register):
    def compare_hook(findings):
        findings.add("seen", {"row": msgspec.UNSET}, {"inner": [{"hint": msgspec.UNSET}]})
        return {"finding_groups": findings.groups()}

    register("dicts", mode(compare=compare_hook))
    report = compare(1, 1, mode="dicts").to_dict()
    assert report["findings"] == [{"code": "seen", "location": {}, "details": {"inner": [{}]}}]
    assert report["statistics"] == {}


def test_a_registered_mode_compares_directories_whatever_the_jobs(register, tmp_path):
    write(tmp_path, {f"{side}/{n}.txt": "x" for side in "ea" for n in range(3)})
    register("local", mode(compare=lambda findings: findings.add("seen", {}, {})))
    report = compare_files(tmp_path / "e", tmp_path / "a", mode="local", jobs=2)
    assert (report.status, report["findings_total"]) == ("mismatch", 3)


def test_a_name_is_given_once(register):
    register("once", hooks := mode())
    register_mode("once", hooks)
    for name in ("once", "json"):
        with pytest.raises(Failure, match=f"already a plugin '{name}'"):
            register_mode(name, mode())
    with pytest.raises(Failure, match="was registered"):
        unregister_mode("json")


def test_a_misspelt_hook_spoils_no_later_plugin(register):
    with pytest.raises(Failure, match="json_regress_sumary"):
        register_mode("typo", mode(sumary=lambda: None))
    register("fine", mode())
    assert compare(1, 2, mode="fine")
    assert "not installed" in compare(1, 2, mode="typo").summary()


def test_no_plugin_answers_for_another(register):
    class Meddler:
        @hookimpl
        def json_regress_rules(self):
            return Rules

        @hookimpl(specname="json_regress_compare", tryfirst=True)
        def find_nothing(self):
            return {}

    register("meddler", Meddler())
    assert compare(1, 2, mode="meddler")
    assert compare(1, 2, mode="json").status == "mismatch"


def test_nor_does_one_that_another_thread_registers_meanwhile(register):
    register("strict", mode(compare=lambda findings: findings.add("differs", {}, {})))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            reports = thread.submit(lambda: [compare(1, 2, mode="strict").status for _ in range(300)])
            while not reports.done():
                register_mode("lax", mode(compare=lambda: {"compared": 0}))
                unregister_mode("lax")
    finally:
        sys.setswitchinterval(interval)
    assert set(reports.result()) == {"mismatch"}


def test_a_group_of_ones_own_contains_its_plugins_faults():
    class Hooks:
        @hookspec(firstresult=True)
        def json_regress_halve(self, number): ...

    group = PluginGroup("tests.halvers", Hooks, required=["halve"])
    with pytest.raises(Failure, match="does not implement json_regress_halve"):
        group.register("empty", object())
    plugin = group.register(
        "plain", types.SimpleNamespace(json_regress_halve=hookimpl(lambda number: number / 2))
    )
    assert (group.names(), plugin.call("halve", float, number=3)) == (["plain"], 1.5)
    with pytest.raises(Failure, match="'plain' failed with TypeError"):
        plugin.call("halve", str, number=3)


def test_a_file_that_is_compared_as_bytes_hides_no_parts(register, tmp_path):
    write(tmp_path, {"e/list": "", "a/list": "", "e/part": "1", "a/part": "2"})
    register("lists", mode(takes=lambda: False, parts=lambda source: ["part"]))
    report = compare_files(tmp_path / "e", tmp_path / "a", mode="lists")
    assert report["first_difference"]["location"] == {"file": "part"}


def test_the_part_of_a_part_is_still_compared(register, tmp_path):
    write(tmp_path, {f"{side}/{name}": side for side in "ea" for name in "xyz"})
    chain = {"z": ["y"], "y": ["x"]}
    hooks = mode(
        parts=lambda source: chain.get(source.member), compare=lambda findings: findings.add("x", {}, {})
    )
    register("chain", hooks)
    report = compare_files(tmp_path / "e", tmp_path / "a", mode="chain")
    assert [finding["location"]["file"] for finding in report["findings"]] == ["x", "z"]


def test_a_part_that_is_written_to_meanwhile_is_an_error(register, tmp_path):
    write(tmp_path, {"index": "", "shard": "1"})
    register("sharded", mode(parts=lambda: ["shard"], compare=lambda: write(tmp_path, {"shard": "22"})))
    report = compare_files(tmp_path / "index", tmp_path / "index", mode="sharded")
    assert "shard: changed while it was being read" in report.summary()


def test_nothing_after_the_plan_assumes_a_single_mode(tmp_path, monkeypatch, capfd):
    """With only the plan changed, each file is compared, described, drawn and redacted by its own mode."""
    from json_regress.cli import comparing

    resolutions = {
        ".json": Resolver(None, {"mode": "json", "ignore_paths": ["/token"]}).plan([]).whole,
        ".npy": Resolver(None, {"mode": "tensor"}).plan([]).whole,
    }
    monkeypatch.setattr(Plan, "for_files", lambda _, expected, actual: resolutions[expected.path.suffix])
    monkeypatch.chdir(tmp_path)
    for number, side in enumerate("ea"):
        write(tmp_path, {f"{side}/m.json": {"n": number, "token": f"secret-{side}"}})
        np.save(tmp_path / side / "w.npy", np.full(3, number, "float32"))
    assert comparing.compare("e", "a", report="report.json", html="page.html", repro="bundle.json") == 1
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["mode"] == "mixed"
    assert [entry["mode"] for entry in report["statistics"]["files"]] == ["json", "tensor"]
    assert "/n  expected 0  actual 1" in capfd.readouterr().out
    assert "<h2>w.npy" in (tmp_path / "page.html").read_text()
    assert "secret-" not in (tmp_path / "bundle.json").read_text()
    assert comparing.replay("bundle.json") == 1
