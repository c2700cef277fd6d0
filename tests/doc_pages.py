"""Running the examples in a page of the manual, in order, in a scratch folder.

`python` blocks share a namespace. In a `console` block, the lines after each `$ command` start its
output, and `...` skips lines. `json` and `toml` blocks must parse.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from tests.conftest import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("packages/*/README.md")])
HEAVY = re.compile(
    r"^\s*(import|from) (torch|transformers|trl|datasets|\w+\.torch)\b|^\$ .*--tokenizer", re.M
)


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```$", page.read_text(), re.M | re.S)


def is_heavy(page):
    return any(HEAVY.search(code) for language, code in blocks(page) if language in ("python", "console"))


def name(page):
    return str(page.relative_to(ROOT))


def run_page(page, folder, monkeypatch):
    """Returns how many blocks were run."""
    shutil.copytree(ROOT / "examples", folder / "examples")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    namespace = {"__name__": "__main__"}
    runners = {
        "python": lambda code: exec(compile(code, name(page), "exec"), namespace),
        "console": run_console,
        "json": json.loads,
        "toml": tomllib.loads,
    }
    runnable = [(language, code) for language, code in blocks(page) if language in runners]
    for language, code in runnable:
        runners[language](code)
    return len(runnable)


def run_console(block):
    for command, shown in re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", block, re.M):
        done = subprocess.run(["bash", "-c", command], capture_output=True, text=True)
        lines = (line.rstrip() for line in shown.rstrip().splitlines())
        pattern = "".join(
            r"(.*\n)*" if line.strip() == "..." else re.escape(line) + r".*\n" for line in lines
        )
        assert re.match(pattern, done.stdout), f"{command}\n{done.stdout}{done.stderr}"
        assert done.returncode in (0, 1, 3) or shown.strip(), f"{command}\n{done.stdout}{done.stderr}"
