"""The SFT audit, beside a Python loop over the tokens and beside only reading the file."""

import gzip
import json
import pydoc_data.topics
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import tokenizers

from benchmarks.harness import Program, Row, command, in_process, script

VOCABULARY = 50_000
START, END, PAD, NEWLINE, SYSTEM, USER, ASSISTANT, UNKNOWN = range(8)
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NO_EVIDENCE = ("--roles", "all", "--unpacked")
_GROUP_TOKENS = 2_000_000


def tables(tokens: float, turn: int = 100, leak: bool = False) -> Iterator[Any]:
    """Chats of five turns of about `turn` tokens, with labels on the answers, in the types that TRL saves."""
    rng = np.random.default_rng(0)
    for done in range(0, int(tokens), _GROUP_TOKENS):
        count = max(min(_GROUP_TOKENS, int(tokens) - done) // (5 * turn), 1)
        lengths = rng.integers(max(turn // 2, 6), turn * 3 // 2 + 1, 5 * count)
        edges = np.append(0, lengths.cumsum())
        starts, ends = edges[:-1], edges[1:]
        roles = np.tile([SYSTEM, USER, ASSISTANT, USER, ASSISTANT], count)
        ids = (UNKNOWN + 1 + (VOCABULARY - UNKNOWN - 1) * rng.random(edges[-1]) ** 3).astype(np.int32)
        ids[starts], ids[starts + 1], ids[starts + 2] = START, roles, NEWLINE
        ids[ends - 2], ids[ends - 1] = END, NEWLINE
        trained = np.repeat(roles == ASSISTANT, lengths)
        trained[starts] = trained[starts + 1] = trained[starts + 2] = False
        columns = {
            "input_ids": ids,
            "labels": ids + np.int64(1) if leak else np.where(trained, ids, np.int64(-100)),
            "attention_mask": np.ones(len(ids), np.int8),
        }
        offsets = edges[::5].astype(np.int32)
        yield pa.table({name: pa.ListArray.from_arrays(offsets, values) for name, values in columns.items()})


def write_lines(path: Path, parts: Iterator[Any], named: bool = False) -> None:
    with path.open("wb") as file:
        for number, row in enumerate(row for part in parts for row in part.to_pylist()):
            row = {"id": f"sample-{number}", **row} if named else row
            file.write(msgspec.json.format(msgspec.json.encode(row), indent=0) + b"\n")


def write_parquet(path: Path, parts: Iterator[Any]) -> None:
    first = next(parts)
    with pyarrow.parquet.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for part in parts:
            writer.write_table(part)


def write_arrow(path: Path, parts: Iterator[Any]) -> None:
    """A stream in batches of 1,000 rows, as `save_to_disk` writes."""
    first = next(parts)
    with pa.ipc.new_stream(path, first.schema) as writer:
        writer.write_table(first, 1000)
        for part in parts:
            writer.write_table(part, 1000)


def write_tokenizer(folder: Path) -> None:
    words = ["<|im_start|>", "<|im_end|>", "<pad>", "\n", "system", "user", "assistant", "<unk>"]
    words += [f"w{number}" for number in range(len(words), VOCABULARY)]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: id for id, word in enumerate(words)}, "<unk>")
    )
    # Decoding puts spaces between the words, so the audit's sample is tokenized again as it was.
    split = tokenizers.pre_tokenizers.Split
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [split(" ", "removed"), split("\n", "isolated")]
    )
    tokenizer.add_special_tokens(words[:3])
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"eos_token": words[END], "pad_token": words[PAD], "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "config.json").write_text(json.dumps({"vocab_size": VOCABULARY}))


def audit(*arguments: str, creates: tuple[str, ...] = ()) -> Program:
    return command("sft", "audit", *arguments, prints="PASS  sft audit", creates=creates)


def python_loop(name: str) -> Program:
    return script(
        "json.loads and a loop",
        f"""
        import gzip, json
        targets = faults = 0
        for line in (gzip.open if {name!r}.endswith(".gz") else open)({name!r}, "rt"):
            row = json.loads(line)
            tokens = zip(row["input_ids"], row["labels"], row["attention_mask"])
            for index, (id, label, mask) in enumerate(tokens):
                if id < 0 or mask not in (0, 1):
                    faults += 1
                if label != -100:
                    targets += index > 0
                    faults += label != id or mask == 0
        assert targets and not faults
        """,
        once=True,
    )


def only_reading(name: str) -> Program:
    return script(
        "pyarrow, only reading",
        f"""
        import pyarrow.parquet
        assert sum(batch.num_rows for batch in pyarrow.parquet.ParquetFile({name!r}).iter_batches(4096))
        """,
    )


def json_lines(folder: Path, scale: float) -> Iterator[Row]:
    write_lines(folder / "a.jsonl", tables(50e6 * scale))
    yield Row(
        "audit, JSON Lines, 50 M tokens", audit("a.jsonl", *NO_EVIDENCE), [python_loop("a.jsonl")], 12, 400
    )


def json_shapes(folder: Path, scale: float) -> Iterator[Row]:
    write_lines(folder / "short.jsonl", tables(10e6 * scale, turn=8), named=True)
    ours = audit("short.jsonl", *NO_EVIDENCE)
    yield Row("audit, JSON Lines, 10 M tokens in samples of 45, with ids", ours, [python_loop("short.jsonl")])
    write_lines(folder / "long.jsonl", tables(10e6 * scale, turn=25_000))
    ours = audit("long.jsonl", *NO_EVIDENCE)
    yield Row("audit, JSON Lines, 10 M tokens in samples of 125,000", ours, [python_loop("long.jsonl")])
    with (folder / "long.jsonl").open("rb") as plain, gzip.open(folder / "a.jsonl.gz", "wb", 1) as packed:
        shutil.copyfileobj(plain, packed)
    yield Row("audit, the same in gzip", audit("a.jsonl.gz", *NO_EVIDENCE), [python_loop("a.jsonl.gz")])
    write_lines(folder / "small.jsonl", tables(10_000))
    yield Row("audit, JSON Lines, 20 samples", audit("small.jsonl", *NO_EVIDENCE))
    write_lines(folder / "rows.jsonl", tables(2e6 * scale))
    setup = (
        "import json; from json_regress_sft import audit; rows = list(map(json.loads, open('rows.jsonl')))"
    )
    ours = in_process("json-regress", setup, "assert audit(rows, roles='all', unpacked=True)")
    yield Row("audit, 2 M tokens in Python lists, in process", ours)


def parquet(folder: Path, scale: float) -> Iterator[Row]:
    write_parquet(folder / "a.parquet", tables(200e6 * scale))
    peer = only_reading("a.parquet")
    yield Row("audit, Parquet, 200 M tokens", audit("a.parquet", *NO_EVIDENCE), [peer], 1 / 2, 500)
    yield Row("audit, the same with --duplicates", audit("a.parquet", *NO_EVIDENCE, "--duplicates"), [peer])
    ours = command("sft", "compare", "a.parquet", "a.parquet", *NO_EVIDENCE, prints="PASS  sft compare")
    yield Row("sft compare, Parquet, 200 M tokens a side (the peer reads one)", ours, [peer])
    ours = command("compare", "a.parquet", "a.parquet", "--rule", "mode=sft", prints="MATCH  sft")
    yield Row("mode sft, the same", ours, [peer])


def one_row_group(folder: Path, scale: float) -> Iterator[Row]:
    pyarrow.parquet.write_table(pa.concat_tables(tables(100e6 * scale)), folder / "a.parquet")
    ours = audit("a.parquet", *NO_EVIDENCE)
    yield Row("audit, Parquet, 100 M tokens in one row group", ours, [only_reading("a.parquet")], 1 / 2, 500)


def every_token_a_finding(folder: Path, scale: float) -> Iterator[Row]:
    write_parquet(folder / "a.parquet", tables(50e6 * scale, leak=True))
    arguments = ("sft", "audit", "a.parquet", *NO_EVIDENCE)
    ours = command(*arguments, exit_code=1, prints="LABEL_TOKEN_MISMATCH")
    yield Row("audit, Parquet, 50 M tokens, each a finding", ours, [only_reading("a.parquet")], max_mib=500)
    ours = command(*arguments, "--html", "a.html", exit_code=1, prints="a.html", creates=["a.html"])
    yield Row("audit, the same with --html", ours, [only_reading("a.parquet")])


def with_tokenizer(folder: Path, scale: float) -> Iterator[Row]:
    write_tokenizer(folder / "tokenizer")
    for name, turn, target in (("100 M tokens", 100, 1 / 3), ("100 M tokens in turns of 20", 20, None)):
        write_arrow(folder / "a.arrow", tables(100e6 * scale, turn))
        plain = audit("a.arrow", *NO_EVIDENCE)
        peer = Program("the audit without it", plain.argv, prints=plain.prints)
        yield Row(
            f"audit, Arrow, {name}, with --tokenizer",
            audit("a.arrow", "--unpacked", "--tokenizer", "tokenizer"),
            [peer],
            target,
        )


def write_conversations(path: Path, count: int) -> None:
    """Chats of about 500 tokens of English, cut from Python's own documentation topics."""
    words = " ".join(pydoc_data.topics.topics.values()).split()
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        for starts in rng.integers(len(words) - 200, size=(count, 4)).tolist():
            texts = (" ".join(words[start : start + 20 + start % 120]) for start in starts)
            turns = zip(("user", "assistant") * 2, texts, strict=True)
            file.write(
                msgspec.json.encode({"messages": [{"role": r, "content": text} for r, text in turns]}) + b"\n"
            )


def raw_conversations(folder: Path, scale: float) -> Iterator[Row]:
    write_conversations(folder / "chats.jsonl", round(30_000 * scale))
    loading = f"transformers.AutoTokenizer.from_pretrained({CHAT_MODEL!r})"
    saving = f"import transformers; {loading}.save_pretrained('smol')"
    subprocess.run([sys.executable, "-c", saving], cwd=folder, check=True, capture_output=True)
    peer = script(
        "datasets.map(apply_chat_template) on every core",
        """
        import os, tempfile, datasets, transformers
        tokenizer = transformers.AutoTokenizer.from_pretrained("smol")
        def tokenize(batch):
            return {"input_ids": tokenizer.apply_chat_template(batch["messages"])["input_ids"]}
        with tempfile.TemporaryDirectory() as cache:
            chats = datasets.Dataset.from_json("chats.jsonl", cache_dir=cache)
            assert chats.map(tokenize, batched=True, num_proc=os.cpu_count(), remove_columns="messages")[0]
        """,
        once=True,
    )
    ours = audit("chats.jsonl", "--tokenizer", "smol", "--max-length", "4096")
    yield Row("audit, 30,000 raw conversations", ours, [peer], 1, 500)


def a_billion_tokens(folder: Path, scale: float) -> Iterator[Row]:
    write_parquet(folder / "0.parquet", tables(100e6 * scale))
    shards = [f"{number}.parquet" for number in range(10)]
    for name in shards[1:]:
        (folder / name).hardlink_to(folder / shards[0])
    tenth = audit(shards[0], *NO_EVIDENCE)
    peer = Program("the audit of a tenth", tenth.argv, prints=tenth.prints)
    yield Row(
        "audit, Parquet, a billion tokens",
        audit(*shards, *NO_EVIDENCE),
        [peer],
        1 / 11,
        max_memory_share=1.15,
    )


_SERVING = """
import atexit, json, random, subprocess, sys, urllib.request
server = subprocess.Popen(
    [sys.executable, "-m", "json_regress", "sft", "serve", {name!r}, "--tokenizer", "tokenizer"],
    stdout=subprocess.PIPE,
    text=True,
)
atexit.register(server.wait)
atexit.register(server.terminate)
url = next(line.split()[1] for line in server.stdout if line.startswith("Open "))
direct = urllib.request.build_opener(urllib.request.ProxyHandler({{}}))
random.seed(0)
"""
_OPENING = """
name = f"row-{{random.randrange({rows}) + 1}}"
assert json.load(direct.open(f"{{url}}audits/1/sample?id={{name}}"))["data"]["samples"][0]["id"] == name
"""


def serving(folder: Path, scale: float) -> Iterator[Row]:
    write_tokenizer(folder / "tokenizer")
    table = pa.concat_tables(tables(100e6 * scale, turn=20))
    pyarrow.parquet.write_table(table, folder / "a.parquet", row_group_size=len(table))
    write_lines(folder / "a.jsonl", iter(table.to_batches(10_000)))
    for name, kind in (("a.jsonl", "JSON Lines"), ("a.parquet", "Parquet in one row group")):
        ours = in_process("json-regress", _SERVING.format(name=name), _OPENING.format(rows=len(table)), 50)
        yield Row(f"sft serve, opening one of a million samples by id, {kind}", ours)


CASES = [
    json_lines,
    json_shapes,
    parquet,
    one_row_group,
    every_token_a_finding,
    with_tokenizer,
    raw_conversations,
    a_billion_tokens,
    serving,
]
