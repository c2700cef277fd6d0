"""JSON Lines is streamed, and must give the report that the same records give when they are held whole."""

import gzip
import json
import random
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

import json_regress
from json_regress_json.compare import run as running
from json_regress_json.streams import blocks
from tests.mode_json.conftest import found, full_rules, message, quick

LINES = (".jsonl", ".jsonl")
BY_KEY = [{"path": "", "match": "key", "keys": ["id"]}]
UNORDERED = [{"path": "", "match": "unordered"}]
PAIRINGS = [[], BY_KEY, UNORDERED, [{"path": "$", "match": "key", "keys": ["id", 'q"']}]]
RULES = [
    {},
    {"ignore_paths": ["$[*].at"]},
    {"ignore_paths": ["/1", "/4/x", "/3/nothing"]},
    {"ignore_paths": ["$[*]"]},
    {"ignore_paths": ["$..at"], "tolerances": [{"path": "$..x", "absolute": 1}]},
    {"tolerances": [{"path": "/2/x", "absolute": 5}], "allow_extra": ["$[*]"]},
    {"matchers": [{"path": "$[*].at", "type": "string", "pattern": "a"}, {"path": "$..no", "type": "null"}]},
    {"matchers": [{"path": "/2/at", "type": "null"}]},
    {"absolute": 0.6, "max_findings": 2},
]
SAVINGS = {
    "plain": lambda text: text.encode(),
    "unfinished": lambda text: text.rstrip("\n").encode(),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("}\n", "} \n\t\n", 2) + "\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
}
IDS = [
    "0",
    "1",
    "2.5",
    '"é"',
    '"0"',
    "null",
    "NaN",
    '{"a":1,"b":[2]}',
    "1e22",
    "123456789012345678901234567890",
]
RESPELLED = {"1": "1.0", '"é"': '"\\u00e9"', '{"a":1,"b":[2]}': '{"b":[2.0],"a":1}', "2.5": "25e-1"}
ODD_LINES = ["7", '{"x":1}', '{"id":0,"q\\"":0}', '{"id":77,"x":1,"x":2}', '{"id":78} 1', '{"x":1,}', "\f"]
ODD_LINES += ['{"id":1e99999999999999999999}', '{"id":79,"x":1e-999}', "[" * 129 + "]" * 129, "[1,\n2] 3"]


@st.composite
def sides(draw, is_shuffled):
    rng = draw(st.randoms(use_true_random=True))

    def record(key):
        x, at = rng.choice(["1", "1.5", "2.25", "NaN"]), rng.choice(['"a"', '"a"', '"b"'])
        more = rng.choice(["", "", ',"more":[1,2]'])
        return f'{{"id":{key},"q\\"":0,"x":{x},"at":{at}{more}}}'

    keys = rng.sample(IDS, rng.randint(1, len(IDS)))
    expected = [record(key) for key in keys]
    actual = [
        line if rng.random() < 0.6 else record(RESPELLED.get(key, key))
        for key, line in zip(keys, expected, strict=True)
    ]
    for lines in (expected, actual):
        if rng.random() < 0.3:
            del lines[rng.randrange(len(lines))]
    if rng.random() < 0.25:
        odd = rng.choice(ODD_LINES)
        for lines in rng.choice([[expected], [actual], [expected, actual]]):
            lines.insert(rng.randint(0, len(lines)), odd)
    if is_shuffled:
        rng.shuffle(actual)
    return ["".join(line + "\n" for line in lines) for lines in (expected, actual)]


@pytest.mark.parametrize("arrays", PAIRINGS)
@quick(60)
@given(data=st.data())
def test_streaming_changes_no_report(run, arrays, data):
    savings = [data.draw(st.sampled_from(list(SAVINGS))) for _ in range(2)]
    texts = [SAVINGS[how](text) for how, text in zip(savings, data.draw(sides(bool(arrays))), strict=True)]
    rules = {"arrays": arrays, **data.draw(st.sampled_from(RULES))}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "BLOCK_BYTES", data.draw(st.sampled_from([16, 100, 1 << 20])))
        streamed = run(*texts, LINES, **rules)
        patch.setattr(running, "_can_stream", lambda scope: False)
        held = run(*texts, LINES, **rules)
    if not arrays:
        # This advice is drawn from one part at a time.
        for report in (streamed, held):
            for advice in ("moved", "scrambled"):
                report["statistics"].pop(advice, None)
    assert streamed == held


def write_runs(folder, count, suffix, padding):
    """Two shuffled runs, in which every record has another time and a little noise. One answer differs."""
    rng = random.Random(1)
    paths = [folder / f"{side}{suffix}" for side in ("expected", "actual")]
    for noise, path in zip((0, 1e-9), paths, strict=True):
        records = [
            {"id": f"q{n}", "answer": f"{n}{padding}", "score": n / 7 + noise, "at": rng.random()}
            for n in range(count)
        ]
        records[5]["score"] = float("nan")
        records[9]["answer"] += str(noise)
        if noise:
            rng.shuffle(records)
        text = "".join(json.dumps(record) + "\n" for record in records).encode()
        path.write_bytes(gzip.compress(text, 0) if suffix.endswith(".gz") else text)
    return paths


NOISE = {"ignore_paths": ["$[*].at"], "tolerances": [{"path": "$[*].score", "absolute": 1e-6}]}


@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz"])
@pytest.mark.parametrize("arrays", [BY_KEY, UNORDERED])
def test_workers_give_the_report_of_records_that_are_held(tmp_path, monkeypatch, arrays, suffix):
    paths = write_runs(tmp_path, 3000, suffix, "x" * 1000)
    rules = full_rules({"arrays": arrays, **NOISE})
    streamed = json_regress.compare_files(*paths, rules, jobs=2).to_dict()
    monkeypatch.setattr(running, "_can_stream", lambda scope: False)
    assert streamed == json_regress.compare_files(*paths, rules).to_dict()
    assert len(found(streamed)) == (1 if arrays == BY_KEY else 2)


@pytest.mark.parametrize("arrays", [BY_KEY, UNORDERED])
def test_records_that_all_differ_are_not_held(tmp_path, monkeypatch, arrays):
    paths = write_runs(tmp_path, 400, ".jsonl", "x" * 20_000)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1 << 16)
    rules = full_rules({"arrays": arrays, **NOISE})
    json_regress.compare_files(*paths, rules, jobs=1)  # so that imports do not count
    tracemalloc.start()
    try:
        report = json_regress.compare_files(*paths, rules, jobs=1).to_dict()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert report["status"] == "mismatch"
    assert peak < paths[0].stat().st_size / 2


@pytest.mark.parametrize("key", ["short", "long " * 20])
@pytest.mark.parametrize("repeated", [0, 1, 2], ids=["in expected", "with a partner", "with none"])
def test_a_key_that_is_repeated_in_a_later_block_is_refused(run, monkeypatch, key, repeated):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 16)
    lines = [json.dumps({"id": f"{key}{n}"}) + "\n" for n in range(4)]
    expected, actual = lines[:2] + lines[3:], lines[1:]
    (actual if repeated else expected).append(lines[repeated])
    assert "has the same key" in message(run("".join(expected), "".join(actual), LINES, arrays=BY_KEY))


def test_a_repeated_key_is_refused_in_identical_files(run):
    text = '{"id":1}\n\n{"id":2}\n{"id":1.0}\n'
    report = run(text, text, LINES, arrays=BY_KEY)
    assert "/2 has the same key as the one at index 0" in message(report)
    assert report["first_difference"]["location"]["line"] == 4


@pytest.mark.parametrize(
    "rules", [{}, {"ignore": ["*.v"]}, {"ignore_paths": ["/1"]}, {"allow_extra": ["$[*]"]}]
)
@pytest.mark.parametrize(
    "record", ['{"id":%s}', '{"id":[%s]}', '{"id":2,"v":%s}', '{"id":2,"new":%s}', '{"id":3,"v":%s}', "%s"]
)
@pytest.mark.parametrize(
    "fault", ["1e999", "1e-999", "1e" + "9" * 30, "9" * 5000, "[" * 129 + "]" * 129], ids=len
)
def test_a_record_past_a_limit_is_refused_though_only_actual_has_it(run, rules, record, fault):
    expected = '{"id":0}\n{"id":2,"v":1}\n'
    report = run(expected, '{"id":0}\n' + record % fault, LINES, arrays=BY_KEY, **rules)
    assert "actual.jsonl: line 2, column" in message(report)


@pytest.mark.parametrize("name", ['a"b', "a\\b", "é", "a\nb"])
def test_any_name_can_be_that_of_the_key(run, name):
    lines = [json.dumps({name: n}) + "\n" for n in range(3)]
    arrays = [{"path": "", "match": "key", "keys": [name]}]
    assert run("".join(lines), "".join(lines[::-1]), LINES, arrays=arrays)["status"] == "match"


@pytest.mark.parametrize(
    "record", [b'{"id":"\xff"}', b'{"id":2,"\xff":1}', b'{"id":2,"v":"\xff"}', b'{"id":3,"v":"\xff"}']
)
def test_a_record_that_is_not_utf8_is_refused_though_only_actual_has_it(run, record):
    assert "not valid UTF-8" in message(run('{"id":2,"v":"x"}', record, LINES, arrays=BY_KEY, ignore=["*.v"]))
