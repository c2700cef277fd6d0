"""Run the project's checks, setting up their environment first. Other arguments go to the tool.

python scripts/check.py               the tests
python scripts/check.py newest        the same, on the newest release of each dependency
python scripts/check.py integration   the tests that need torch, models, a browser or a cluster
python scripts/check.py lint          ruff on all code, and mypy on the source
python scripts/check.py docs          the manual as a site, in build/site; --write renews its generated pages
python scripts/check.py benchmark     scripts/benchmark.py, with the peers installed
"""

import os
import subprocess
import sys

from environment import ROOT, hand_over, prepare


def main(arguments: "list[str]") -> int:
    # The tests and the benchmark start Python thousands of times. Without its cache, each start compiles.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    task, rest = "test", arguments
    if arguments and arguments[0] in ("newest", "integration", "lint", "docs", "benchmark"):
        task, *rest = arguments
    if task == "lint":
        python = prepare("test", "lint")
        tools = (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"])
        return max(subprocess.call([python, "-m", *tool], cwd=ROOT) != 0 for tool in tools)
    if task == "docs":
        python = prepare("docs")
        generate = ["scripts/reference.py", *([] if "--write" in rest else ["--check"])]
        build = ["-m", "sphinx", "--quiet", "--fail-on-warning", "-c", "docs/site", ".", "build/site"]
        return subprocess.call([python, *generate], cwd=ROOT) or subprocess.call([python, *build], cwd=ROOT)
    if task == "benchmark":
        return hand_over(prepare("benchmark"), str(ROOT / "scripts" / "benchmark.py"), *rest)
    if task == "integration":
        python, everything = prepare("integration"), [str(ROOT / "tests/integration")]
    else:
        python = prepare("test", newest=task == "newest")
        everything = ["--numprocesses=auto", "--maxprocesses=8", str(ROOT / "tests")]
    names_tests = any(os.path.exists(argument.partition("::")[0]) for argument in rest)
    return hand_over(python, "-P", "-m", "pytest", "-q", *([] if names_tests else everything), *rest)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
