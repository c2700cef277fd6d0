"""The `regress` fixture. pytest imports this at every start, so the work is imported on first use."""

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from json_regress.engine.baselines import Regress

# A test's user properties travel back from xdist workers, so they carry what it changed.
_CHANGE = "json-regress baseline"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("json-regress")
    group.addoption(
        "--regress-update", action="store_true", help="write baselines that are missing or differ"
    )
    group.addoption("--regress-repro", metavar="DIR", help="leave a replayable bundle there for each failure")


@pytest.fixture
def regress(request: pytest.FixtureRequest) -> "Regress":
    """Check a value against a baseline file beside the test: `regress(value, rules=None, name=None)`."""
    from json_regress.engine.baselines import Regress

    config, node = request.config, request.node
    repro = config.getoption("--regress-repro")
    classes = [parent.name for parent in node.listchain() if isinstance(parent, pytest.Class)]
    return Regress(
        folder=request.path.parent / "__regress__" / request.path.stem,
        test=".".join([*classes, node.name]),
        update=config.getoption("--regress-update"),
        repro=config.invocation_params.dir / repro if repro else None,
        on_change=lambda change: node.user_properties.append((_CHANGE, change)),
    )


def pytest_terminal_summary(terminalreporter: "pytest.TerminalReporter") -> None:
    if not terminalreporter.config.getoption("--regress-update"):
        return
    reports = (report for group in terminalreporter.stats.values() for report in group)
    properties = (pair for report in reports for pair in getattr(report, "user_properties", ()))
    changes = sorted({change for name, change in properties if name == _CHANGE})
    terminalreporter.section("json-regress baselines")
    for line in changes or ["nothing changed"]:
        terminalreporter.line(line)
