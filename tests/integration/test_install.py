"""Each way to install, in a fresh environment outside the checkout. These need the package index."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.conftest import ROOT

MEMBERS = {f"json-regress-{path.name}" for path in (ROOT / "packages").iterdir()}
EXAMPLES = ROOT / "examples"


def run(*command, cwd, code=0):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the working tree as it is now."""
    folder = tmp_path_factory.mktemp("a checkout")
    for name in run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    run("git", "init", "-q", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run(
        "git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm", "all", cwd=folder
    )
    return folder


class Environment:
    def __init__(self, folder):
        self.folder = folder
        run(sys.executable, "-m", "venv", "env", cwd=folder)

    def __call__(self, program, *arguments, code=0):
        return run(self.folder / "env/bin" / program, *arguments, cwd=self.folder, code=code)

    def install(self, *what):
        self("pip", "install", "-q", "--no-compile", *what)

    def origins(self):
        """Where each installed distribution of ours came from. None would mean an index."""
        found = self.folder.glob("env/lib/*/site-packages/json_regress_*.dist-info")
        files = {info.name.partition("-")[0].replace("_", "-"): info / "direct_url.json" for info in found}
        return {name: json.loads(path.read_text()) if path.exists() else None for name, path in files.items()}

    def compare(self, mode, code=1):
        folder = EXAMPLES / "files" / mode
        files = (folder / name for name in ("expected.json", "regression.json", "rules.json"))
        return self("json-regress", "compare", *files, code=code)

    def assert_complete(self):
        assert self.origins().keys() == MEMBERS
        assert all(self.origins().values())
        assert "FAILS" not in self("json-regress", "plugins")
        assert self.compare("checkpoints").startswith("MISMATCH")
        self("json-regress", "compare", *[EXAMPLES / "files/json/expected.json"] * 2, "--html", "page.html")


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path)
    shutil.rmtree(tmp_path / "env")


def test_from_a_checkout(environment, clone):
    environment.install(clone)
    environment.assert_complete()


def test_from_git(environment, clone):
    environment.install(f"git+{clone.as_uri()}")
    environment.assert_complete()
    commit = run("git", "rev-parse", "HEAD", cwd=clone).strip()
    assert {origin["vcs_info"]["commit_id"] for origin in environment.origins().values()} == {commit}


@pytest.mark.parametrize("how", ["checkout", "git"])
def test_with_uv(environment, clone, how):
    what = clone if how == "checkout" else f"git+{clone.as_uri()}"
    run(
        sys.executable,
        "-m",
        "uv",
        "pip",
        "install",
        "--python",
        "env/bin/python",
        what,
        cwd=environment.folder,
    )
    environment.assert_complete()


def test_from_wheels(environment, clone, tmp_path):
    run(sys.executable, "-m", "uv", "build", "--all-packages", "--out-dir", tmp_path / "dist", cwd=clone)
    wheels = list(tmp_path.glob("dist/*.whl"))
    assert len(wheels) == len(MEMBERS) + 1
    environment.install(*wheels)
    environment.assert_complete()
    assert len(list(tmp_path.glob("env/lib/*/site-packages/json_regress*/py.typed"))) == len(MEMBERS)


def test_json_alone_with_a_third_party_mode(environment, clone, tmp_path):
    environment.install(clone / "packages/core", clone / "packages/mode-json", clone / "examples/plugin")
    assert "numpy" not in environment("pip", "list")
    assert environment.compare("json").startswith("MISMATCH")
    assert "pip install" in environment.compare("tensor", code=2)
    shutil.copytree(EXAMPLES / "plugin", tmp_path / "in")
    files = ["in/expected.csv", "in/actual.csv", "in/rules.json"]
    report = environment(
        "json-regress", "compare", *files, "--repro", "failure.json", "--format=json", code=1
    )
    shutil.rmtree(tmp_path / "in")
    assert json.loads(report)["first_difference"]["location"] == {"row": 3, "column": "accuracy"}
    assert environment("json-regress", "replay", "failure.json", "--format=json", code=1) == report


def test_one_mode_from_git(environment, clone):
    members = ["core", "mode-tensor", "mode-trajectory"]
    environment.install(*(f"git+{clone.as_uri()}#subdirectory=packages/{member}" for member in members))
    assert environment.compare("trajectory").startswith("MISMATCH")


def offer_a_strangers_core(tmp_path):
    stranger = tmp_path / "stranger/json_regress_core-0.1.0.dist-info"
    stranger.mkdir(parents=True)
    (stranger / "METADATA").write_text("Metadata-Version: 2.1\nName: json-regress-core\nVersion: 0.1.0\n")
    (stranger / "WHEEL").write_text("Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    (stranger / "RECORD").touch()
    wheel = tmp_path / "json_regress_core-0.1.0-py3-none-any.whl"
    os.rename(shutil.make_archive(tmp_path / "wheel", "zip", stranger.parent), wheel)


def test_a_plugin_fetches_no_core_and_survives_a_release(environment, clone, tmp_path):
    offer_a_strangers_core(tmp_path)
    environment.install("--find-links", ".", clone / "examples/plugin")
    assert "json-regress-core" not in environment.origins()
    later = shutil.copytree(clone / "packages/core", tmp_path / "later")
    project = later / "pyproject.toml"
    project.write_text(re.sub(r'(?m)^version = ".*"', 'version = "99.0+src"', project.read_text()))
    environment.install(later)
    environment("pip", "check")
    files = [EXAMPLES / "plugin" / name for name in ("expected.csv", "actual.csv")]
    assert environment("json-regress", "compare", *files, code=1).startswith("MISMATCH  csv")


def test_a_sibling_is_never_taken_from_an_index(environment, clone, tmp_path):
    """A stranger's release under our name and version is on offer, and pip must refuse it."""
    offer_a_strangers_core(tmp_path)
    environment("pip", "wheel", "-q", "--no-deps", clone / "packages/mode-json")
    offer = ["pip", "install", "--no-index", "--find-links", "."]
    environment(*offer, "json-regress-mode-json", code=1)
    assert "Would install json-regress-core-0.1.0" in environment(*offer, "--dry-run", "json-regress-core")


def test_the_readmes_first_command_on_a_fresh_clone(clone, tmp_path):
    run("git", "clone", "-q", clone, "fresh", cwd=tmp_path)
    (tmp_path / "a.json").write_text("[1]")
    (tmp_path / "b.json").write_text("[2]")
    out = run(
        sys.executable, "-S", "fresh/scripts/run.py", "compare", "a.json", "b.json", cwd=tmp_path, code=1
    )
    assert out.startswith("MISMATCH")
    assert run("git", "status", "--porcelain", cwd=tmp_path / "fresh") == ""
