"""Setting up the checkout's virtual environments, with nothing but Python to start from."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CONSTRAINTS = ROOT / "constraints.txt"
_WITH_TORCH = {"integration", "benchmark"}


def prepare(*groups: str, newest: bool = False) -> Path:
    """Install the members, editable, and these dependency groups. Returns the environment's Python.

    torch gets an environment of its own, so that the everyday one stays light. So does `newest`, which
    takes the newest release of each dependency in place of the pinned one. Failing exits 2, which no
    verdict uses.
    """
    if sys.version_info < (3, 11):  # noqa: UP036
        print("json-regress needs Python 3.11 or later", file=sys.stderr)
        sys.exit(2)
    needs_torch = not _WITH_TORCH.isdisjoint(groups)
    folder = ROOT / (".venv-newest" if newest else ".venv-torch" if needs_torch else ".venv")
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    members = sorted(ROOT.glob("packages/*/pyproject.toml"))
    inputs = b"".join(path.read_bytes() for path in (CONSTRAINTS, ROOT / "pyproject.toml", *members))
    stamp = folder / f"ready-{'-'.join(groups)}"
    digest = hashlib.sha256(inputs + os.fsencode(ROOT)).hexdigest()
    if not newest and python.exists() and stamp.exists() and stamp.read_text() == digest:
        return python

    print(f"setting up {folder}", file=sys.stderr)
    _run(sys.executable, "-m", "venv", *(["--clear"] if newest else []), folder)
    # pip, not uv, fetches torch: it follows the user's pip settings, which choose the CPU build.
    first = ["uv", "torch"] if needs_torch else ["uv"]
    _run(python, "-m", "pip", "install", "-q", "-c", CONSTRAINTS.name, *first)
    wanted = [f"--editable={member.parent.relative_to(ROOT)}" for member in members]
    wanted += [f"--group={group}" for group in groups]
    if not newest:
        wanted += ["-c", CONSTRAINTS.name]
    install: list[str | Path] = [python, "-m", "uv", "pip", "install", "-q", "--python", python]
    _run(*install, *wanted)
    if needs_torch:
        _run(*install, "--no-deps", "--group=vocabularies", "-c", CONSTRAINTS.name)
    stamp.write_text(digest)
    return python


def hand_over(python: Path, *arguments: str) -> int:
    """Run the environment's Python in this process's place, so that pipes and signals reach it."""
    if os.name == "nt":
        return subprocess.call([python, *arguments])
    os.execv(python, [str(python), *arguments])


def _run(*command: "str | Path") -> None:
    if subprocess.call(command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=sys.stderr):
        print(f"setting up failed at: {' '.join(map(str, command))}", file=sys.stderr)
        sys.exit(2)
