"""Directories of torch files, compared by workers after torch has started its threads."""

import subprocess
import sys

import torch

SCRIPT = """
import torch
from concurrent.futures import ThreadPoolExecutor
from json_regress import compare_files

torch.ones(1000, 1000).exp().sum()
with ThreadPoolExecutor(2) as threads:
    print(*(report.status for report in threads.map(lambda actual: compare_files("e", actual), "ea")))
"""


def test_directories_with_sparse_tensors(cli, tmp_path):
    for side in "ea":
        (tmp_path / side).mkdir()
        for number in range(4):
            dense = torch.full((1 << 20,), float(side == "a" and number == 3))
            torch.save(
                {"dense": dense, "sparse": torch.eye(600).to_sparse()}, tmp_path / side / f"{number}.pt"
            )
    assert cli("compare", "e", "a").code == 1
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, timeout=300)
    assert done.stdout.split() == [b"match", b"mismatch"], done.stderr
