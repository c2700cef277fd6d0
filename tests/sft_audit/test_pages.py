"""What a reader gets of an audit without a browser: summaries, help, and the data in the page."""

import json
import re
import sys
from importlib import resources
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from json_regress_sft.templates.tokenizer import Settings, Tokenizer
from tests.conftest import ROOT
from tests.sft_audit.formats import load_tokenizer

EXAMPLES = ROOT / "examples/sft"
ALPHABET = "天气很好公园مرحبا👩‍👧 ab\n"


def small_tokenizer(has_byte_fallback):
    """One whose tokens straddle characters, or one that spells rare characters as bytes."""
    if has_byte_fallback:
        vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"a": 256, "天": 257}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
        backend.decoder = tokenizers.decoders.ByteFallback()
    else:
        spec = json.loads((EXAMPLES / "tokenizer/tokenizer.json").read_text("utf-8"))
        vocabulary, merges = spec["model"]["vocab"], spec["model"]["merges"]
        spelling = {id: piece for piece, id in vocabulary.items()}
        bytes_ = [spelling[id] for id in load_tokenizer(json.dumps(spec)).encode("天气很").ids]
        # Each character has three bytes. These join two within one, and two across the edge of another.
        for first, second in (bytes_[0:2], bytes_[2:4], bytes_[5:7]):
            merges.append([first, second])
            vocabulary[first + second] = len(vocabulary)
        backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
    return Tokenizer(backend, Settings({}, {}))


@pytest.fixture(scope="module", params=[False, True])
def tokenizer(request):
    return small_tokenizer(request.param)


@given(text=st.text(ALPHABET, max_size=30), edges=st.tuples(st.integers(0, 60), st.integers(0, 60)))
def test_the_tokens_texts_join_to_the_original_from_any_start(tokenizer, text, edges):
    ids = list(tokenizer.encode(text))
    pieces = tokenizer.pieces(ids)
    assert "".join(pieces) == text
    start, stop = sorted(min(edge, len(ids)) for edge in edges)
    assert tokenizer.pieces_within(np.array(ids, np.int64), start, stop) == pieces[start:stop]


def test_a_fault_of_six_tokens_is_named_as_six(cli, tmp_path):
    row = {"input_ids": [5] * 40, "labels": [-100] + [5] * 19 + [6] * 6 + [5] * 14}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    assert (
        "in row-1, tokens 20 to 25: ... 5 5 5 5 5 5 5 5 «5 5 5 5 5 5» 5"
        in cli("sft", "audit", "rows.jsonl").out
    )


@pytest.mark.parametrize("command", [["audit"], ["compare", EXAMPLES / "healthy.json"]])
def test_markdown(cli, command):
    done = cli("sft", *command, EXAMPLES / "role-leak.json", "--format", "markdown")
    heading, _, fence, *body, closing = done.out.splitlines()
    assert (done.code, heading, fence, closing) == (1, "### :x: json-regress: FAIL", "```text", "```")
    assert "role-leak.json" in body[0]
    assert "«" in done.out


@pytest.mark.parametrize("command", ["", "audit", "compare", "show", "serve"])
def test_help_has_an_example(cli, command):
    assert re.search(rf"Examples?:\n +json-regress sft {command}", cli("sft", *command.split(), "--help").out)


def test_a_comparison_says_how_many_samples_it_leaves_out(cli, tmp_path):
    for name, label in (("before.jsonl", -100), ("after.jsonl", 6)):
        (tmp_path / name).write_text(
            (json.dumps({"input_ids": [5, 6, 7], "labels": [-100, label, 7]}) + "\n") * 60
        )
    done = cli("sft", "compare", "before.jsonl", "after.jsonl", "--html", "page.html")
    assert "and 55 more; --html lists" in done.out
    assert "This page holds 50 of 60 samples" in (tmp_path / "page.html").read_text("utf-8")


def test_serve_names_its_extra(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    done = cli("sft", "serve")
    assert (done.code, "pip install '.[serve]'" in done.out) == (2, True)


def test_the_bundled_examples_are_those_of_the_repository():
    folder = Path(str(resources.files("json_regress_sft.serve"))) / "examples"
    copies = [path for path in folder.rglob("*") if path.is_file()]
    assert len(copies) > 8
    for copy in copies:
        assert copy.read_bytes() == (EXAMPLES / copy.relative_to(folder)).read_bytes()
