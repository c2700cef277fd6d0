"""The `regress` fixture, and the record of a run that says which baselines no test used.

pytest imports this at every start, so the work is imported on first use.
"""

import os
import shlex
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from json_regress.config.project import Project
    from json_regress.engine.baselines import Regress

FOLDER = "__regress__"
_PLUGIN_NAME = "json-regress-run"
_PROJECT: "pytest.StashKey[Project | None]" = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("json-regress")
    group.addoption(
        "--regress-update", action="store_true", help="write baselines that are missing or differ"
    )
    group.addoption("--regress-prune", action="store_true", help="delete baselines that no test used")
    group.addoption("--regress-repro", metavar="DIR", help="leave a replayable bundle there for each failure")
    group.addoption("--regress-no-config", action="store_true", help="leave out the rules in pyproject.toml")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Run(), _PLUGIN_NAME)


@pytest.fixture
def regress(request: pytest.FixtureRequest) -> "Regress":
    """Check a value against a baseline file beside the test: `regress(value, rules=None, name=None)`."""
    from json_regress.engine.baselines import Regress

    config, node = request.config, request.node
    run = config.pluginmanager.get_plugin(_PLUGIN_NAME)
    assert isinstance(run, Run)
    repro = config.getoption("--regress-repro")
    # A node id starts from pytest's root directory, which need not be where the user stands.
    module, start = request.path, config.invocation_params.dir
    node_id = f"{module.relative_to(start) if module.is_relative_to(start) else module}::"
    node_id += node.nodeid.partition("::")[2]
    no_config = " --regress-no-config" if config.getoption("--regress-no-config") else ""
    return Regress(
        folder=request.path.parent / FOLDER / request.path.stem,
        test=_qualified(node, node.name),
        update=config.getoption("--regress-update"),
        repro=config.invocation_params.dir / repro if repro else None,
        accept=f"pytest --regress-update{no_config} {shlex.quote(node_id)}",
        used=run.used,
        changes=run.changes,
        project=lambda: _project(config),
        is_expected_to_fail=lambda: not config.getoption("runxfail", False) and _has_xfail_mark(node),
    )


def _has_xfail_mark(item: pytest.Item) -> bool:
    """Whether an `xfail` mark may hold. A condition that is given as text counts as true."""
    for mark in item.iter_markers("xfail"):
        conditions = [mark.kwargs["condition"]] if "condition" in mark.kwargs else mark.args
        if not conditions or any(conditions):
            return True
    return False


def _project(config: pytest.Config) -> "Project | None":
    """The project's rules, read once. A bad file fails each test that uses the fixture, and no other."""
    from json_regress.config.project import find_project

    if _PROJECT not in config.stash:
        is_wanted = not config.getoption("--regress-no-config")
        config.stash[_PROJECT] = find_project(config.rootpath) if is_wanted else None
    return config.stash[_PROJECT]


def _qualified(item: pytest.Item | pytest.Collector, name: str) -> str:
    classes = [parent.name for parent in item.listchain() if isinstance(parent, pytest.Class)]
    return ".".join([*classes, name])


class Run:
    """What one run of pytest collected, finished and used. Under xdist, the workers' records are merged.

    Paths are absolute, and each test is `(its module's path, its function's name, its node id)`.
    """

    def __init__(self) -> None:
        self.folders: set[str] = set()
        """The `__regress__` folders in the directories that were collected."""
        self.modules: set[str] = set()
        self.incomplete_modules: set[str] = set()
        """Those in which something was skipped or failed while it was collected."""
        self.collected: set[tuple[str, str, str]] = set()
        self.left_out: set[tuple[str, str]] = set()
        """The module and name of each function or class that exists, but that this run takes for no test."""
        self.passed: set[str] = set()
        self.cut_short: set[str] = set()
        """Tests of which some part was skipped or failed, so that they may not have reached every check."""
        self.used: set[str] = set()
        self.changes: set[str] = set()
        self._lines: list[str] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if not report.passed:
            self.incomplete_modules.add(str(collector.path))
        elif type(collector) is pytest.Module:
            self.modules.add(str(collector.path))
        elif not isinstance(collector, pytest.Class) and os.path.isdir(collector.path / FOLDER):
            self.folders.add(str(collector.path / FOLDER))
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_pycollect_makeitem(
        self, collector: pytest.Collector, name: str, obj: object
    ) -> Generator[None, object, object]:
        made = yield
        if self.folders and not made and (callable(obj) or type(obj) is classmethod):
            self.left_out.add((str(collector.path), _qualified(collector, name)))
        return made

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if self.folders:
            function = _qualified(item, getattr(item, "originalname", item.name))
            self.collected.add((str(item.path), function, item.nodeid))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        # This runs in the process that ran the test, so an outcome is never recorded without what it used.
        report = yield
        if not report.passed:
            self.cut_short.add(report.nodeid)
        elif report.when == "call":
            self.passed.add(report.nodeid)
        return report

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        for name, entries in getattr(node, "workeroutput", {}).get(_PLUGIN_NAME, {}).items():
            getattr(self, name).update(entries)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if (output := getattr(session.config, "workeroutput", None)) is not None:
            output[_PLUGIN_NAME] = {name: kept for name, kept in vars(self).items() if isinstance(kept, set)}
            return
        self._lines = [line for change in sorted(self.changes) for line in change.split("\n")]
        if self.folders:
            from json_regress.engine.pruning import review_baselines

            self._lines += review_baselines(self, session.config, exitstatus)

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        options = terminalreporter.config.option
        if self._lines or options.regress_update or options.regress_prune:
            terminalreporter.section("json-regress baselines")
            for line in self._lines or ["nothing changed"]:
                terminalreporter.line(line)
