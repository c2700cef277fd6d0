"""Worker processes: they never hang, whatever the caller's process is like, and never outlive it."""

import json
import os
import platform
import pty
import resource
import signal
import subprocess
import sys
import textwrap

import pyarrow.parquet
import pytest

from json_regress import executor
from json_regress.executor import Executor, usable_cores
from json_regress.plugin import Failure
from tests.conftest import COMMAND
from tests.core.support import error_of, install_plugin, mode_doing, write


def run_script(folder, code):
    """Run a script that has no `__main__` guard, and give what it printed."""
    (folder / "script.py").write_text(textwrap.dedent(code))
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=folder, capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


@pytest.fixture
def folders(tmp_path):
    write(tmp_path, {f"{side}/{n}.json": [n, side * (n == 2)] for side in "ea" for n in range(4)})
    return tmp_path


def test_several_threads_compare_at_once_without_forking(folders):
    printed = run_script(
        folders,
        """
        import os
        from concurrent.futures import ThreadPoolExecutor
        from json_regress import compare_files

        print("started")
        os.register_at_fork(before=lambda: print("forked"))
        with ThreadPoolExecutor(3) as threads:
            for report in threads.map(lambda actual: compare_files("e", actual, jobs=2), "aea"):
                print(report.status)
        """,
    )
    assert printed == ["started", "mismatch", "match", "mismatch"]


@pytest.mark.parametrize("threaded", [False, True])
def test_a_task_from_the_script_itself_runs_too(tmp_path, threaded):
    printed = run_script(
        tmp_path,
        f"""
        import os, threading
        from json_regress.executor import Executor

        def double(number):
            return 2 * number

        print("started")
        if {threaded}:
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        with Executor(2) as executor:
            print(list(executor.map(double, range(7), 0)))
            print(str(os.getpid()) in executor.map(os.readlink, ["/proc/self"] * 4, 0))
        """,
    )
    assert printed == ["started", "[0, 2, 4, 6, 8, 10, 12]", "False"]


@pytest.mark.parametrize("command", ["compare e a", "sft audit rows.parquet"])
def test_the_command_line_stays_on_one_thread_and_so_can_fork(folders, command):
    rows = pyarrow.table({"input_ids": [[7, 8]], "labels": [[-100, 8]]})
    pyarrow.parquet.write_table(rows, folders / "rows.parquet")
    printed = run_script(
        folders,
        f"""
        import contextlib, os, sys
        from json_regress.cli.main import main

        threads = []
        os.register_at_fork(before=lambda: threads.append(len(os.listdir("/proc/self/task"))))
        sys.argv[1:] = "{command} --jobs 2".split()
        with contextlib.suppress(SystemExit):
            main()
        print(threads)
        """,
    )
    assert printed[-1] == "[1, 1]"


def test_results_and_errors_come_in_their_turn():
    with Executor(2) as pool:
        large = [bytes([n]) * 300_000 for n in range(6)]
        assert list(pool.map(bytes, large, 0)) == large
        results = pool.map(int, ["1", "2", "three", "four"], 0)
        assert (next(results), next(results)) == (1, 2)
        with pytest.raises(ValueError, match="three"):
            next(results)
        with pytest.raises(Failure, match="worker process died"):
            list(pool.map(os._exit, [0], 0))


def test_too_few_file_descriptors_for_the_workers(cli, folders):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    code, message = error_of(cli("compare", "e", "a", "--jobs", 64, "--format", "json", preexec_fn=limit))
    assert (code, message) == (
        "io_error",
        "64 workers cannot be started: Too many open files; use fewer --jobs",
    )


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_busy_workers_end_with_the_command(folders, how):
    body = "list(executor.map(exec, ['import os, time; os.write(2, b\".\"); time.sleep(300)'] * 2, 0))"
    env = os.environ | install_plugin(folders, "slow", mode_doing(body))
    command = [*COMMAND, "compare", "e/0.json", "a/0.json", "--rule", "mode=slow", "--jobs", "2"]
    with subprocess.Popen(
        command, cwd=folders, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as run:
        assert run.stderr.read(2) == b".."
        run.send_signal(how)
        # The pipes close only when the workers, which hold them too, have ended.
        run.communicate(timeout=60)
    assert run.returncode == (2 if how == signal.SIGTERM else -how)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n", "pod/cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_a_container_gets_as_many_workers_as_its_quota(tmp_path, monkeypatch, files, cores):
    write(tmp_path, {**files, "groups": "2:cpu,cpuacct:/pod/job\n0::/pod/job\n"})
    monkeypatch.setattr(executor, "_CGROUPS", tmp_path)
    monkeypatch.setattr(executor, "_OWN_CGROUPS", tmp_path / "groups")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert (usable_cores(), Executor().workers(1 << 30)) == (cores, min(cores, 8))


def test_a_slow_command_draws_a_bar_in_a_terminal(folders):
    body = """
        from json_regress.progress import progress
        with progress("[red]step\\x1b[2J", 4) as bar:
            bar.advance()
            while not os.path.exists("seen"):
                time.sleep(0.02)
    """
    env = os.environ | install_plugin(folders, "slow", mode_doing(body)) | {"TERM": "xterm", "COLUMNS": "80"}
    command = [*COMMAND, "compare", "e/0.json", "a/0.json", "--rule", "mode=slow", "--format", "json"]
    ours, theirs = pty.openpty()
    with subprocess.Popen(command, cwd=folders, env=env, stdout=subprocess.PIPE, stderr=theirs) as run:
        os.close(theirs)
        shown = b""
        try:
            while b"[red]step\\u001b[2J" not in shown:
                shown += os.read(ours, 1000)
        finally:
            (folders / "seen").touch()
        assert json.load(run.stdout)["status"] == "match"
    os.close(ours)
    assert b"25%" in shown


def test_checks_in_forked_copies_hold_only_if_each_says_so(tmp_path):
    code = """
        import os, signal, time
        from json_regress.executor import all_hold

        here = os.getpid()
        yes, no, elsewhere = lambda: True, lambda: False, lambda: os.getpid() != here
        print(all_hold([yes, elsewhere, elsewhere]), all_hold([yes, no, yes]), all_hold([yes, lambda: 1 / 0]))
        print(all_hold([yes, lambda: os.kill(os.getpid(), signal.SIGKILL)]))
        print(all_hold([no, lambda: time.sleep(1000)]))
        try:
            os.wait()
        except ChildProcessError:
            print("none is left")
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        print(all_hold([yes, no]))
    """
    assert run_script(tmp_path, code) == ["True False False", "False", "False", "none is left", "False"]


def test_forked_processes_run_no_finaliser_or_signal_handler_of_the_program(tmp_path):
    code = """
        import gc, os, signal
        from json_regress.executor import Executor, all_hold

        class Job:
            def __del__(self):
                print("finalised", os.getpid() == here, flush=True)

        def is_warned(_=None):
            gc.collect()
            os.kill(os.getpid(), signal.SIGUSR1)
            return os.getpid() != here

        here = os.getpid()
        gc.disable()
        job = Job()
        job.cycle = job
        del job
        signal.signal(signal.SIGUSR1, lambda *_: print("saving", flush=True))
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
        print(all_hold([lambda: True, is_warned]), flush=True)
        print(all_hold([lambda: True, lambda: os.kill(os.getpid(), signal.SIGTERM)]), flush=True)
        with Executor(2) as executor:
            print(all(executor.map(is_warned, range(4), 1 << 30)), flush=True)
        gc.collect()
    """
    assert run_script(tmp_path, code) == ["True", "False", "True", "finalised True"]


def test_more_workers_than_windows_can_wait_on_at_once():
    # On Windows, a wait takes at most 63 handles, which limits the standard library's pool to 61 workers.
    # This pool must not wait on its workers together, so here it cannot.
    code = """
        import os, select, sys
        from json_regress.executor import Executor

        def own_id(_):
            return os.getpid()

        select.select = select.poll = select.epoll = sys.modules["multiprocessing"] = None
        with Executor(64) as pool:
            print(len(set(pool.map(own_id, range(64), 0))))
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(code)], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("64\n", "")


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it reads glibc's own statistics")
def test_importing_the_tensor_kernel_leaves_the_allocator_as_it_was(tmp_path):
    # A block past the threshold is mapped by itself. mallopt raises it, and so does freeing a large block.
    printed = run_script(
        tmp_path,
        """
        import ctypes, importlib, pkgutil
        import numpy, json_regress_tensor

        class Statistics(ctypes.Structure):
            _fields_ = [("before", ctypes.c_int * 3), ("mapped", ctypes.c_int), ("after", ctypes.c_int * 6)]

        libc = ctypes.CDLL(None)
        libc.mallinfo.restype = Statistics

        def is_mapped():
            before = libc.mallinfo().mapped
            libc.malloc(8 << 20)
            return libc.mallinfo().mapped > before

        print(is_mapped())
        for module in pkgutil.walk_packages(json_regress_tensor.__path__, "json_regress_tensor."):
            importlib.import_module(module.name)
        print(is_mapped())
        numpy.empty(16 << 20, "uint8")
        print(is_mapped())
        """,
    )
    assert printed == ["True", "True", "False"]
