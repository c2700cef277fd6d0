import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import hypothesis
import pytest

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "json_regress"]

pytest_plugins = ["pytester"]

# The same examples on every run, and no deadline, so that a busy machine fails no test.
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate, hypothesis.Phase.shrink],
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@dataclass
class Run:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def run_cli(*arguments, cwd, stdin=None, env=None, **options):
    """Run the real command."""
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        cwd=cwd,
        input=stdin.encode() if isinstance(stdin, str) else stdin or b"",
        capture_output=True,
        env={**os.environ, **(env or {})},
        timeout=300,
        **options,
    )
    result = Run(done.returncode, done.stdout.decode(), done.stderr.decode(errors="replace"))
    assert "Traceback (most recent call last)" not in result.err, result.err
    return result


@pytest.fixture
def cli(tmp_path):
    """`run_cli`, by default in the test's temporary folder."""

    def run(*arguments, cwd=None, **options):
        return run_cli(*arguments, cwd=cwd or tmp_path, **options)

    return run
