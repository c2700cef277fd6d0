"""No existing file changes, no partial file looks whole, and no fault exits 0 or 1."""

import json
import os
import resource
import signal
import subprocess
import time

import pytest

from tests.conftest import COMMAND
from tests.core.support import error_of, install_plugin, mode_doing, write

OPTIONS = ["--report", "--repro", "--html", "--junit"]


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def start(folder, *arguments, env=None, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.Popen([*COMMAND, *arguments], cwd=folder, env={**os.environ, **(env or {})}, **options)


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("path", ["a.json", "link", "dangling", "folder", "nowhere/out", "new/", ""])
def test_an_output_must_be_new(cli, pair, option, path):
    (pair / "link").symlink_to("b.json")
    (pair / "dangling").symlink_to("absent")
    (pair / "folder").mkdir()
    before = snapshot(pair)
    assert error_of(cli("compare", "a.json", "b.json", option, path, "--format", "json"))[0] == "usage_error"
    assert snapshot(pair) == before


def test_two_outputs_must_differ(cli, pair):
    (pair / "here").symlink_to(".")
    run = cli("compare", "a.json", "b.json", "--report", "out", "--repro", "here/out", "--format", "json")
    assert error_of(run) == ("usage_error", "here/out is named for two outputs")
    assert not (pair / "out").exists()


def test_a_bundle_is_written_only_for_a_failure_whose_inputs_were_read(cli, pair):
    assert cli("compare", "a.json", "same.json", "--repro", "one").code == 0
    assert cli("compare", "a.json", "gone.json", "--repro", "two").code == 2
    assert cli("compare", "a.json", "gone.json", "--rule", "bad=1", "--repro", "three").code == 2
    assert set(snapshot(pair)) == {"a.json", "b.json", "same.json"}


@pytest.mark.parametrize("option", OPTIONS)
def test_a_full_disk(cli, pair, option):
    def no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    before = snapshot(pair)
    environment = {"PYTHONDONTWRITEBYTECODE": "1"}
    run = cli(
        "compare", "a.json", "b.json", option, "out", "--format", "json", preexec_fn=no_room, env=environment
    )
    assert error_of(run) == ("io_error", "out cannot be written: File too large")
    assert run.json["findings"][1]["code"] == "value_mismatch"
    assert snapshot(pair) == before


@pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="needs a folder that even root cannot write to")
def test_one_unwritable_output_makes_the_others_say_error(cli, pair):
    run = cli(
        "compare", "a.json", "same.json", "--html", "/proc/page.html", "--report", "out", "--format", "json"
    )
    assert error_of(run)[0] == "io_error"
    assert (pair / "out").read_text() == run.out


@pytest.mark.parametrize("actual", ["same.json", "b.json"])
def test_a_closed_pipe_is_not_a_verdict(pair, actual):
    reader, writer = os.pipe()
    os.close(reader)
    process = start(pair, "compare", "a.json", actual, stdout=writer)
    os.close(writer)
    assert process.communicate()[1] == b"json-regress: standard output: Broken pipe\n"
    assert process.returncode == 2


def test_a_closed_standard_output_is_not_a_verdict(pair):
    script = '"$@" compare a.json same.json >&-'
    done = subprocess.run(["bash", "-c", script, "bash", *COMMAND], cwd=pair, capture_output=True)
    assert done.returncode == 2
    assert b"Traceback" not in done.stderr


def test_a_closed_standard_error_changes_nothing(pair):
    script = '"$@" compare a.json b.json --report out 2>&-'
    done = subprocess.run(["bash", "-c", script, "bash", *COMMAND], cwd=pair, capture_output=True)
    assert (done.returncode, done.stdout.split()[0]) == (1, b"MISMATCH")


def test_a_file_that_appears_during_the_run_is_kept(cli, pair):
    env = install_plugin(pair, "rival", mode_doing("open('out', 'w').write('theirs')"))
    run = cli(
        "compare", "a.json", "a.json", "--rule", "mode=rival", "--report", "out", "--format", "json", env=env
    )
    assert error_of(run) == ("io_error", "out cannot be written: File exists")
    assert (pair / "out").read_text() == "theirs"


def test_of_runs_that_race_for_one_path_one_wins(pair):
    runs = [start(pair, "compare", "a.json", "b.json", "--report", "out") for _ in range(4)]
    for run in runs:
        run.communicate()
    assert sorted(run.returncode for run in runs) == [1, 2, 2, 2]
    assert json.loads((pair / "out").read_text())["status"] == "mismatch"


def test_an_input_that_shrinks_while_it_is_read(cli, pair):
    env = install_plugin(pair, "slow", mode_doing("os.truncate(actual.path, 3)"))
    run = cli("compare", "a.json", "same.json", "--rule", "mode=slow", "--format", "json", env=env)
    assert error_of(run) == ("io_error", "same.json: changed while it was being read")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_while_comparing(pair, number):
    env = install_plugin(pair, "slow", mode_doing("open('started', 'w').close(); time.sleep(60)"))
    process = start(pair, "compare", "a.json", "a.json", "--rule", "mode=slow", "--format", "json", env=env)
    wait_for((pair / "started").exists)
    process.send_signal(number)
    out, err = process.communicate()
    assert (process.returncode, err) == (2, b"")
    assert "interrupted" in json.loads(out)["first_difference"]["details"]["message"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_while_writing_leaves_no_bundle(tmp_path, number):
    write(tmp_path, {"e/big.bin": b"", "a/big.bin": b"x"})
    os.truncate(tmp_path / "e/big.bin", 900 << 20)
    process = start(tmp_path, "compare", "e", "a", "--repro", "out")
    wait_for(lambda: any(tmp_path.glob(".*.partial")))
    process.send_signal(number)
    process.communicate()
    assert process.returncode == (2 if number == signal.SIGTERM else -number)
    assert not (tmp_path / "out").exists()
    assert number == signal.SIGKILL or not any(tmp_path.glob(".*.partial"))
