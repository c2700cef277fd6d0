"""Run the project's checks, setting up their environment first. Other arguments go to the tool.

python scripts/check.py               the tests
python scripts/check.py integration   the tests that need torch, models, a browser or a cluster
python scripts/check.py lint          ruff on all code, and mypy on the source
python scripts/check.py benchmark     scripts/benchmark.py, with the peers installed
"""

import os
import subprocess
import sys

from environment import ROOT, hand_over, prepare


def main(arguments: "list[str]") -> int:
    task, rest = (arguments[0], arguments[1:]) if arguments else ("", [])
    if task == "lint":
        python = prepare("test", "lint")
        tools = (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"])
        return max(subprocess.call([python, "-m", *tool], cwd=ROOT) != 0 for tool in tools)
    if task == "benchmark":
        return hand_over(prepare("benchmark"), str(ROOT / "scripts" / "benchmark.py"), *rest)
    group, tests, rest = (
        (task, "tests/integration", rest) if task == "integration" else ("test", "tests", arguments)
    )
    python = prepare(group)
    named = any(os.path.exists(argument.partition("::")[0]) for argument in rest)
    spread = ["--numprocesses=auto", "--maxprocesses=8"] if group == "test" and not named else []
    return hand_over(
        python, "-P", "-m", "pytest", "-q", *spread, *([] if named else [str(ROOT / tests)]), *rest
    )


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
