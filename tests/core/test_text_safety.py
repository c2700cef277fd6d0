"""Users' text stays text in a terminal, a CI log and XML. The browser tests cover pages."""

import os
import pty
import re
import subprocess
from xml.etree import ElementTree

import pytest

from tests.conftest import COMMAND
from tests.core.support import HOSTILE, install_plugin, mode_doing, rules, write


def assert_inert(text):
    for line in text.split("\n"):
        assert line.isprintable(), line
        assert not line.lstrip().startswith("::"), line
        assert not re.search(r"##\w*\[", line), line


@pytest.mark.parametrize("text", HOSTILE)
def test_keys_values_and_file_names(cli, tmp_path, text):
    name = re.sub("[/\0]", "", text) + ".json"
    write(tmp_path, {f"e/{name}": {text: text}, f"a/{name}": {text: text + "x"}})
    run = cli("compare", "e", "a", "--junit", "junit.xml", "--report", "report.json", "--html", "page.html")
    assert run.code == 1
    assert all(line.startswith("  ") for line in run.out.splitlines()[1:-2])
    for written in ("junit.xml", "report.json", "page.html"):
        assert_inert((tmp_path / written).read_text())
    assert_inert(run.out)
    assert ElementTree.parse(tmp_path / "junit.xml").find(".//failure").get("type") == "value_mismatch"


def test_a_modes_lines_and_an_errors_message(cli, pair):
    hook = f"@hookimpl\ndef json_regress_summary():\n    return Summary('a\\nb', {HOSTILE!r})"
    env = install_plugin(pair, "third", mode_doing("pass", hook))
    run = cli("compare", "a.json", "a.json", "--rule", "mode=third", env=env)
    assert len(run.out.splitlines()) == 1 + len(HOSTILE)
    assert_inert(run.out)
    assert_inert(cli("compare", "a.json", "::error::\x1b[2J\n::stop-commands::x").out)


@pytest.mark.parametrize("unseen", ["\u200b", "\xa0", "\ufe0f", "\u3164"])
def test_an_invisible_difference_is_spelt_out(cli, tmp_path, unseen):
    write(tmp_path, {"a.json": ["naïve 語"], "b.json": [f"naïve{unseen}語"]})
    assert f"\\u{ord(unseen):04x}" in cli("compare", "a.json", "b.json").out


def test_ignored_values_appear_in_no_output(cli, tmp_path):
    files = {
        "a.json": {"user": {"token": "SECRET-1", "n": 1}, "token": "SECRET-2"},
        "b.json": {"user": [{"token": "SECRET-3"}], "token": "SECRET-4"},
        "rules.json": rules(ignore_paths=["$..token"]),
    }
    write(tmp_path, files)
    run = cli("compare", *files, "--junit", "out.xml", "--report", "out.json", "--html", "out.html")
    assert run.code == 1
    assert "SECRET" not in run.out + run.err + "".join(path.read_text() for path in tmp_path.glob("out.*"))


@pytest.mark.parametrize(
    ("actual", "tags"), [("same.json", []), ("b.json", ["failure"]), ("gone.json", ["error"])]
)
def test_junit(cli, pair, actual, tags):
    cli("compare", "a.json", actual, "--junit", "junit.xml")
    suite = ElementTree.parse(pair / "junit.xml").find("testsuite")
    assert [child.tag for child in suite.find("testcase")] == tags
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == [
        "1",
        str(tags.count("failure")),
        str(tags.count("error")),
    ]


def in_a_terminal(folder, stream, *arguments, **env):
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": "", **env}
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, stream: theirs}
    with subprocess.Popen([*COMMAND, "compare", *arguments], cwd=folder, env=environment, **streams):
        os.close(theirs)
        shown = b""
        try:
            while chunk := os.read(ours, 4096):
                shown += chunk
        except OSError:  # Linux's way of saying that the other end was closed.
            pass
    os.close(ours)
    return shown.decode()


def test_colour_is_for_terminals_that_want_it(cli, pair):
    assert in_a_terminal(pair, "stdout", "a.json", "b.json").startswith("\x1b[1;31mMISMATCH\x1b[0m")
    assert "\x1b" not in in_a_terminal(pair, "stdout", "a.json", "b.json", NO_COLOR="1")
    assert "\x1b" not in in_a_terminal(pair, "stdout", "a.json", "b.json", "--format", "json")
    assert "\x1b" not in cli("compare", "a.json", "b.json").out


def test_progress_is_for_long_work_in_a_terminal(cli, pair):
    body = """
    from json_regress.progress import progress
    with progress("thinking", 4) as bar:
        bar.advance(1)
        time.sleep(2)
    """
    env = install_plugin(pair, "slow", mode_doing(body))
    shown = in_a_terminal(pair, "stderr", "a.json", "b.json", "--rule", "mode=slow", **env)
    assert re.search(r"25%.*thinking", shown)
    assert "\x1b[2K" in shown.rpartition("thinking")[2], "the bar is erased at the end"
    assert cli("compare", "a.json", "b.json", "--rule", "mode=slow", env=env).err == ""
