import shutil

import pytest

from tests.conftest import ROOT
from tests.core.support import error_of, install_plugin, mode_doing, write

EXAMPLE = ROOT / "examples/plugin"


def run_mode(cli, env, *more):
    return cli("compare", "a.json", "a.json", "--rule", "mode=third", *more, env=env)


def test_the_example_mode_gets_everything_for_nothing(cli, tmp_path):
    env = install_plugin(tmp_path, "csv", (EXAMPLE / "regress_csv.py").read_text())
    shutil.copytree(EXAMPLE, tmp_path / "in")
    files = ["in/expected.csv", "in/actual.csv"]
    assert cli("compare", *files, "--format", "json", env=env).json["findings_total"] == 3
    misspelt = cli("compare", *files, "--rule", "ignore_column=[]", "--format", "json", env=env)
    assert "the nearest is 'ignore_columns'" in error_of(misspelt)[1]
    assert "ignore_columns" in cli("schema", "csv", env=env).json["properties"]
    run = cli("compare", *files, "in/rules.json", "--repro", "failure.json", "--html", "page.html", env=env)
    assert run.out.splitlines()[:2] == [
        "MISMATCH  csv  1 finding",
        '  cell_mismatch at column "accuracy", row 3: actual "0.89", expected "0.95"',
    ]
    assert "cell_mismatch" in (tmp_path / "page.html").read_text()
    assert "<ignored>" in (tmp_path / "failure.json").read_text()
    shutil.rmtree(tmp_path / "in")
    assert cli("replay", "failure.json", env=env).out.splitlines()[:2] == run.out.splitlines()[:2]


CSV_WITHOUT_REDACT = (
    (EXAMPLE / "regress_csv.py").read_text().replace("@hookimpl\ndef json_regress_redact", "def unused")
)


def test_a_mode_with_no_redact_hook_gets_a_bundle_without_the_columns_that_it_ignores(cli, tmp_path):
    env = install_plugin(tmp_path, "csv", CSV_WITHOUT_REDACT)
    files = [str(EXAMPLE / name) for name in ("expected.csv", "actual.csv", "rules.json")]
    run = cli("compare", *files, "--repro", "failure.json", env=env)
    assert cli("replay", "failure.json", env=env).out.splitlines()[:2] == run.out.splitlines()[:2]
    assert run.out.startswith("MISMATCH  csv  1 finding")
    assert "12.4" in (EXAMPLE / "expected.csv").read_text()
    assert "12.4" not in (tmp_path / "failure.json").read_text()


@pytest.mark.parametrize("ignored", ["pass*", "2", "PASSWORD", "ann"])
def test_such_a_mode_gets_no_bundle_if_only_it_knows_what_its_rule_means(cli, tmp_path, ignored):
    env = install_plugin(tmp_path, "csv", CSV_WITHOUT_REDACT)
    (tmp_path / "a.csv").write_text("user,n,password\nann,1,sk-1\n")
    (tmp_path / "b.csv").write_text("user,n,password\nann,2,sk-1\n")
    rule = f'ignore_columns=["n2", "{ignored}"]'

    run = cli("compare", "a.csv", "b.csv", "--rule", rule, "--repro", "failure.json", env=env)

    assert run.code == 1
    assert "has no `redact` hook" in run.out + run.err
    assert not (tmp_path / "failure.json").exists()


@pytest.mark.parametrize(
    ("headers", "is_written"),
    [(("n,token,x", "n,key,x"), False), (("n,token,Token", "n,token,Token"), True)],
)
def test_such_a_mode_leaves_no_column_in_a_bundle_that_the_name_may_reach(cli, tmp_path, headers, is_written):
    env = install_plugin(tmp_path, "csv", CSV_WITHOUT_REDACT)
    for n, header in enumerate(headers):
        (tmp_path / f"{n}.csv").write_text(f"{header}\n{n},sk-1,sk-2\n")
    bundle = tmp_path / "failure.json"

    run = cli(
        "compare", "0.csv", "1.csv", "--rule", 'ignore_columns=["token"]', "--repro", bundle.name, env=env
    )

    assert (run.code, bundle.exists()) == (1, is_written)
    assert not is_written or "sk-" not in bundle.read_text()


@pytest.mark.parametrize("inputs", [("a/x.json", "b/x.json"), ("a", "b")])
def test_a_mode_may_give_its_own_statistics_the_names_that_core_uses(cli, tmp_path, inputs):
    own = {"unused_rules": ["n"], "finding_groups": 2, "files": ["x"], "total_files": 1, "differing_files": 1}
    env = install_plugin(tmp_path, "third", mode_doing(f"findings.add('odd', {{}}, {{}}); return {own}"))
    write(tmp_path, {"a/x.json": 1, "b/x.json": 2})

    run = cli("compare", *inputs, "--rule", "mode=third", "--html", "page.html", "--junit", "j.xml", env=env)

    assert (run.code, run.out.splitlines()[0][:15]) == (1, "MISMATCH  third")
    assert "odd" in run.out


@pytest.mark.parametrize(
    "code",
    [
        mode_doing("raise KeyError('x')"),
        mode_doing("sys.exit(0)"),
        mode_doing("raise GeneratorExit"),
        mode_doing("print('MATCH'); sys.exit()"),
        mode_doing("yield 'a finding that is never added'"),
        mode_doing("return False"),
        mode_doing("return {'mean': float('nan')}"),
        mode_doing("findings.add('odd', {}, {'value': object()})"),
        mode_doing("findings.count(1)"),
        mode_doing("list(executor.map(sys.exit, [0], 1 << 40))"),
        mode_doing("pass").replace("findings, executor", "no_such_argument"),
        mode_doing("pass").replace("json_regress_compare", "json_regress_comapre"),
        mode_doing("pass").replace("return Rules", "return dict"),
        "import sys; sys.exit(0)",
        "import not_installed",
        "",
    ],
)
def test_a_broken_mode_never_looks_like_a_match(cli, pair, code):
    code, message = error_of(run_mode(cli, install_plugin(pair, "third", code), "--format", "json"))
    assert code == "plugin_error"
    assert "'third'" in message


@pytest.mark.parametrize("hook", ["summary(report)", "view(report)"])
def test_a_mode_that_crashes_while_describing(cli, pair, hook):
    code = mode_doing("pass", f"@hookimpl\ndef json_regress_{hook}:\n    sys.exit(0)")
    run = run_mode(cli, install_plugin(pair, "third", code), "--html", "page.html", "--report", "report.json")
    assert (run.code, run.out.split()[:3]) == (2, ["ERROR", "third", "plugin_error"])
    assert "plugin_error" in (pair / "report.json").read_text()


def test_what_a_mode_prints_goes_to_standard_error(cli, pair):
    body = "print('MATCH'); os.write(1, b'MATCH'); os.system('echo MATCH'); findings.add('x', {}, {})"
    run = run_mode(
        cli, install_plugin(pair, "third", "print('MATCH zero')\n" + mode_doing(body)), "--format=json"
    )
    assert (run.code, run.json["status"]) == (1, "mismatch")
    assert run.err.count("MATCH") == 4


def test_a_worker_that_dies_is_an_error(cli, pair):
    env = install_plugin(pair, "third", mode_doing("list(executor.map(os._exit, [0], 0))"))
    assert "worker process died" in error_of(run_mode(cli, env, "--jobs", "2", "--format", "json"))[1]


def test_a_broken_plugin_does_not_stop_the_others(cli, pair):
    env = install_plugin(pair, "third", "open('imported', 'w').close(); raise SystemExit(0)")
    assert cli("compare", "a.json", "b.json", "--rule", "mode=json", env=env).code == 1
    assert not (pair / "imported").exists()
    picked = cli("compare", "a.json", "b.json", env=env)
    assert picked.code == 1
    assert "'third'" in picked.err
    broken = [line for line in cli("plugins", env=env).out.splitlines() if "FAILS TO LOAD" in line]
    assert [line.split()[:4] for line in broken] == [["mode", "third", "plugin_third", "1.0"]]


def test_two_plugins_of_one_name_are_both_refused(cli, pair):
    env = install_plugin(pair, "json", mode_doing("pass"), distribution="impostor")
    code, message = error_of(
        cli("compare", "a.json", "b.json", "--rule", "mode=json", "--format=json", env=env)
    )
    assert code == "plugin_error"
    assert "impostor 1.0 and json-regress-mode-json" in message


def test_a_third_party_wins_a_tie_with_us_but_not_with_another(cli, pair):
    claim = "@hookimpl\ndef json_regress_claim(source):\n    return Claim.FALLBACK"
    env = install_plugin(pair, "third", mode_doing("pass", claim))
    assert cli("compare", "a.json", "b.json", "--format=json", env=env).json["mode"] == "third"
    install_plugin(pair, "fourth", mode_doing("pass", claim))
    assert (
        "fourth and third both claim"
        in error_of(cli("compare", "a.json", "b.json", "--format=json", env=env))[1]
    )


COMMAND = """
import sys, typer
app = typer.Typer()

@app.command()
def go(what: str, format: str = "text", loud: bool = False):
    return eval(what)

@hookimpl
def json_regress_command():
    return Command(app, lambda message: {"failed": message})
"""


def test_a_command_plugin(cli, tmp_path):
    env = install_plugin(tmp_path, "third", COMMAND, group="commands")
    assert cli("third", "3", "--loud", env=env).code == 3
    assert "third" in cli("--help", env=env).out
    for arguments, cause in [
        (["1/0"], "ZeroDivisionError"),
        (["sys.exit(0)"], "SystemExit"),
        (["None"], "not an exit code"),
        (["0", "--loud", "--loud"], "more than once"),
    ]:
        run = cli("third", *arguments, "--format", "json", env=env)
        assert run.code == 2
        assert cause in run.json["failed"]


def test_calibration_is_optional_and_checked(cli, pair):
    arguments = ["calibrate", "a.json", "b.json", "--rule", "mode=third", "--out", "new.json"]
    assert "does not offer" in cli(*arguments, env=install_plugin(pair, "third", mode_doing("pass"))).out
    hook = "@hookimpl\ndef json_regress_calibrate():\n    return Calibration({})"
    run = cli(*arguments, env=install_plugin(pair, "third", mode_doing("findings.add('x', {}, {})", hook)))
    assert run.code == 2
    assert "calibration cannot cover" in run.out
    assert not (pair / "new.json").exists()


def test_findings_past_the_bound_need_only_be_counted(cli, pair):
    body = "while findings.room:\n    findings.add('x', {'room': findings.room}, {})\nfindings.count(3)"
    run = run_mode(
        cli, install_plugin(pair, "third", mode_doing(body)), "--rule=max_findings=2", "--format=json"
    )
    assert [finding["location"]["room"] for finding in run.json["findings"]] == [2, 1]
    assert run.json["findings_total"] == 5


CLAIMS_MANIFESTS = """
@hookimpl
def json_regress_claim(source):
    return Claim.FORMAT if source.has_suffix("a.json") else None
"""


@pytest.mark.parametrize(
    "code",
    [
        "import not_installed\n" + mode_doing("findings.add('x', {}, {})", CLAIMS_MANIFESTS),
        mode_doing("findings.add('x', {}, {})", CLAIMS_MANIFESTS.replace("Claim.FORMAT", "1 / 0")),
    ],
    ids=["cannot be imported", "its claim raises"],
)
def test_the_inputs_of_a_broken_mode_never_match_in_another(cli, pair, code):
    env = install_plugin(pair, "third", code)
    code, message = error_of(cli("compare", "a.json", "same.json", "--format=json", env=env))
    assert code == "plugin_error"
    assert "'third'" in message
    assert "name a mode" in message
    assert cli("compare", "a.json", "b.json", env=env).code == 1
    assert cli("compare", "a.json", "same.json", "--rule", "mode=json", env=env).code == 0


def test_a_broken_mode_that_runs_only_by_name_stops_no_match(cli, pair):
    env = install_plugin(pair, "third", "import not_installed\n" + mode_doing("pass"))
    assert cli("compare", "a.json", "same.json", env=env).code == 0


def test_a_plugin_can_ask_for_a_later_release(cli, pair):
    env = install_plugin(pair, "third", "require_core('0.1')\nrequire_core('10.0')\n" + mode_doing("pass"))
    assert "needs json-regress 10.0 or later" in error_of(run_mode(cli, env, "--format=json"))[1]


TYPED_COMMAND = """
import sys, typer
from typing import Annotated, Literal
app = typer.Typer()

@app.command()
def go(
    names: list[str],
    way: Literal["up", "down"] = "up",
    count: int | None = None,
    shout: Annotated[str | None, typer.Option(parser=str.upper)] = None,
):
    print(repr((names, way, count, shout)), "pydantic" in sys.modules)
    return 0

@hookimpl
def json_regress_command():
    return Command(app)
"""


def test_only_values_that_need_it_are_converted(cli, tmp_path):
    env = install_plugin(tmp_path, "third", TYPED_COMMAND, group="commands")
    assert cli("third", "a", "1", "--way", "down", env=env).out == "(['a', '1'], 'down', None, None) False\n"
    assert cli("third", "a", "--count", "2", "--shout", "b", env=env).out.startswith("(['a'], 'up', 2, 'B')")
    for arguments in ([], ["a", "--way", "UP"], ["a", "--count", "x"]):
        run = cli("third", *arguments, env=env)
        assert run.code == 2 and "usage_error" in run.out
