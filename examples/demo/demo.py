"""Plant seven faults in two ports, locate each, and replay it after its inputs are deleted.

    python examples/demo/demo.py [NEW_FOLDER]

With a folder, each fault's report and failure bundle are kept there.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from types import ModuleType

import cart
import dynamics

TOLERANCE = {"schema_version": 1, "absolute": 1e-6, "relative": 1e-6}
RULES = {
    dynamics: {**TOLERANCE, "mode": "checkpoints", "variable_metadata": ["backend"]},
    cart: {**TOLERANCE, "mode": "trajectory"},
}
FAULTS = {
    dynamics: ["middle layer", "transposed layout", "wrong step", "missing checkpoint", "changed source"],
    cart: ["wrong reward", "shifted time"],
}


def json_regress(folder: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "json_regress", *arguments]
    return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True)


def show(subject: ModuleType, fault: str | None, root: Path) -> bool:
    """Compare one port with its reference, and return whether the outcome is the right one."""
    title = fault or f"correct {subject.__name__}"
    folder = root / title.replace(" ", "-")
    folder.mkdir(parents=True)
    inputs = {
        "expected.json": subject.reference(),
        "actual.json": subject.port(fault),
        "rules.json": RULES[subject],
    }
    for name, value in inputs.items():
        (folder / name).write_text(json.dumps(value))
    compared = json_regress(folder, "compare", *inputs, "--report", "report.json", "--repro", "failure.json")
    print(f"== {title}\n{compared.stdout}", end="")
    for name in inputs:
        (folder / name).unlink()
    if fault is None:
        print()
        return compared.returncode == 0
    replayed = json_regress(folder, "replay", "failure.json", "--format", "json")
    same = replayed.stdout == (folder / "report.json").read_text()
    print(f"replayed without its inputs: {'the same report' if same else 'ANOTHER REPORT'}\n")
    return compared.returncode != 0 and same


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(sys.argv[1] if len(sys.argv) > 1 else scratch)
        outcomes = [show(subject, fault, root) for subject in FAULTS for fault in (None, *FAULTS[subject])]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
