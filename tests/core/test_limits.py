"""Past a limit on size, the refusal comes before the memory is spent."""

import os
import resource
import sys

import pytest

from tests.core.support import write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and a cap on memory")


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))


@pytest.mark.parametrize(
    ("name", "start", "arguments", "limit"),
    [
        ("big.json", b"[111", "compare big.json big.json", "4 GiB"),
        ("big.json", b"{   ", "compare big.json big.json --rule mode=tensor", "4 GiB"),
        ("big.json", b"[   ", "compare big.json big.json --rule mode=trajectory", "4 GiB"),
        ("big.json", b"{   ", "compare big.json big.json --rule mode=checkpoints", "4 GiB"),
        ("big.json", b"{   ", "compare big.json big.json big.json", "16 MiB"),
        ("big.json", b"{   ", "replay big.json", "3 GiB"),
        ("big.json", b"{   ", "sft audit big.json", "2 GiB"),
        ("big.jsonl", b"[111", "compare big.jsonl big.jsonl", "256 MiB"),
        ("big.jsonl", b"{   ", "sft audit big.jsonl", "512 MiB"),
        (
            "big.safetensors",
            (4 << 30).to_bytes(8, "little") + b"{",
            "compare big.safetensors big.safetensors",
            "100",
        ),
        ("big.npy", b"\x93NUMPY\x02\x00\xff\xff\xff\x7f", "compare big.npy big.npy", "header"),
    ],
)
def test_five_gibibytes(cli, tmp_path, name, start, arguments, limit):
    write(tmp_path, {name: start})
    os.truncate(tmp_path / name, 5 << 30)
    run = cli(*arguments.split(), preexec_fn=capped)
    assert run.code == 2
    assert limit in run.out


@pytest.mark.parametrize("mode", ["json", "tensor", "trajectory", "checkpoints", "sft"])
def test_a_million_levels(cli, tmp_path, mode):
    write(tmp_path, {"deep.json": '{"samples":' + "[" * 10**6 + "]" * 10**6 + "}"})
    run = cli("compare", "deep.json", "deep.json", "--rule", f"mode={mode}", preexec_fn=capped)
    assert run.code == 2
    assert "128" in run.out
