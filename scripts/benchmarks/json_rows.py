"""Mode `json`, beside the fastest native JSON differs and DeepDiff."""

import json
import math
import random
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from benchmarks.harness import Program, Row, command, in_process, script
from json_regress.jsontext import paused_gc

RECORDS = 100_000
"""About 70 MB for the two sides together."""


def record(rng: random.Random, number: int) -> dict[str, Any]:
    return {
        "id": number,
        "name": f"user {number}",
        "email": f"u{number}@example.com",
        "active": rng.random() < 0.5,
        "score": rng.random() * 100,
        "token": f"{rng.getrandbits(96):024x}",
        "tags": rng.sample(["new", "paid", "trial", "eu", "us"], 3),
        "address": {
            "city": rng.choice(["Paris", "Oslo", "Lima"]),
            "zip": f"{rng.randrange(100_000):05}",
            "geo": {"lat": round(rng.uniform(-90, 90), 5), "lon": round(rng.uniform(-180, 180), 5)},
        },
        "orders": [
            {"sku": f"S{rng.randrange(9999)}", "qty": rng.randrange(9), "price": round(rng.random() * 50, 2)}
            for _ in range(2)
        ],
        "seen": "2026-01-01T10:00:00Z",
    }


@paused_gc()
def records(count: float) -> list[dict[str, Any]]:
    rng = random.Random(1)
    return [record(rng, number) for number in range(max(int(count), 100))]


def ten_changed(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    changed = list(items)
    for at in range(len(items) // 20, len(items), len(items) // 10)[:10]:
        changed[at] = items[at] | {"score": -1.5}
    return changed


@paused_gc()
def with_noise(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [item | {"score": item["score"] + 1e-7} for item in items]


def shuffled(items: list[Any]) -> list[Any]:
    return random.Random(2).sample(items, len(items))


def with_keys_reversed(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: with_keys_reversed(value[name]) for name in reversed(value)}
    return list(map(with_keys_reversed, value)) if isinstance(value, list) else value


def write(path: Path, value: object, indent: int = -1) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(value), indent=indent))


def ours(actual: str, differences: int, *more: str, expected: str = "e.json", **rules: object) -> Program:
    options = [part for field, value in rules.items() for part in ("--rule", f"{field}={json.dumps(value)}")]
    verdict = f"json  {differences:,} difference" if differences else "MATCH  json  no differences"
    return command(
        "compare",
        expected,
        actual,
        *options,
        *more,
        exit_code=int(differences > 0),
        prints=verdict,
        creates=more[1::2],
    )


def deepdiff_rs(actual: str, differs: bool, ignore_order: bool = False) -> Program:
    code = f"""
        from deepdiff_rs import diff_json
        found = diff_json(open("e.json").read(), open({actual!r}).read(), ignore_order={ignore_order})
        assert (found != "{{}}") == {differs}
    """
    return script("deepdiff-rs", code, once=ignore_order)


def native(actual: str, differs: bool = True) -> list[Program]:
    code = f"""
        import fastjsondiff
        found = fastjsondiff.compare(open("e.json", "rb").read(), open({actual!r}, "rb").read())
        assert (found.summary.total > 0) == {differs}
    """
    return [deepdiff_rs(actual, differs), script("fastjsondiff-zig", code)]


def once(programs: list[Program]) -> list[Program]:
    """For slow peers, but for those of the rows that matter most. It keeps the whole run short."""
    return [replace(program, once=True, shared_run=[]) for program in programs]


def loaded_into_numpy(actual: str) -> Program:
    """The native differs have no tolerance, so this is what is written in their place."""
    code = f"""
        import json, numpy
        e, a = (json.load(open(name))["values"] for name in ("e.json", {actual!r}))
        numpy.testing.assert_allclose(a, e, rtol=0, atol=1e-6)
    """
    return script("json.load and assert_allclose", code)


def on_objects(
    package: str, actual: str, differs: bool, options: str = "", expected: str = "e.json"
) -> Program:
    code = f"""
        import json
        from {package} import DeepDiff
        found = DeepDiff(json.load(open({expected!r})), json.load(open({actual!r})), {options})
        assert bool(found.to_dict()) == {differs}
    """
    return script(package, code, once=True)


def beside_deepdiff(name: str, actual: str, differences: int, options: str = "", **rules: object) -> Row:
    """DeepDiff would take minutes on all the records, so both programs get a tenth of them."""
    program = ours(f"tenth/{actual}", differences, expected="tenth/e.json", **rules)
    peer = on_objects("deepdiff", f"tenth/{actual}", differences > 0, options, expected="tenth/e.json")
    return Row(f"{name}, against DeepDiff, both on a tenth of the records", program, [peer], 10)


def duckdb_join(actual: str, differences: int, by_key: bool, tolerance: float = 0) -> Program:
    """The query that is written in place of a differ. It counts the records that differ."""
    columns = [name for name in record(random.Random(), 0) if not (tolerance and name == "score")]
    tests = [f"e.{name} IS DISTINCT FROM a.{name}" for name in columns]
    if tolerance:
        tests.append(f"abs(e.score - a.score) > {tolerance}")
    join = f"FULL JOIN '{actual}' a ON e.id = a.id" if by_key else f"POSITIONAL JOIN '{actual}' a"
    query = f"SELECT count(*) FROM 'e.jsonl' e {join} WHERE {' OR '.join(tests)}"
    code = f"import duckdb; assert duckdb.sql({query!r}).fetchall() == [({differences},)]"
    return script(f"a DuckDB {'full' if by_key else 'positional'} join", code)


@paused_gc()
def write_variants(folder: Path, items: list[dict[str, Any]]) -> None:
    folder.mkdir(exist_ok=True)
    changed = {"items": ten_changed(items)}
    write(folder / "e.json", {"items": items})
    write(folder / "sparse.json", changed)
    write(folder / "indented.json", changed, indent=2)
    write(folder / "reordered.json", with_keys_reversed(changed))
    write(folder / "noisy.json", {"items": with_noise(items)})


def nested_records(folder: Path, scale: float) -> Iterator[Row]:
    items = records(RECORDS * scale)
    write_variants(folder, items)
    write_variants(folder / "tenth", items[: max(len(items) // 10, 100)])
    name = "JSON, 70 MB of nested records, 10 values changed"
    sparse, indented, reordered = (ours(f"{each}.json", 10) for each in ("sparse", "indented", "reordered"))
    yield Row(name, sparse, native("sparse.json"), 8, max_memory_share=1 / 3)
    yield beside_deepdiff("the same", "sparse.json", 10)
    yield Row("the same, one side indented", indented, once(native("indented.json")), 3)
    yield beside_deepdiff("the same, indented", "indented.json", 10)
    yield Row("the same, keys in another order", reordered, once(native("reordered.json")), 2)
    yield beside_deepdiff("the same, reordered", "reordered.json", 10)
    peers = once(native("sparse.json"))
    yield Row("the same, ignoring `$..id`", ours("sparse.json", 10, ignore_paths=["$..id"]), peers)
    matcher = [{"path": "$..id", "type": "number"}]
    yield Row("the same, a matcher on `$..id`", ours("sparse.json", 10, matchers=matcher), peers)
    yield Row("the same, with a page", ours("sparse.json", 10, "--html", "page.html"), peers)
    for file, records_of_file in (("nan_e.json", items), ("nan_a.json", ten_changed(items))):
        with_nan = [item | {"active": math.nan} if item["id"] % 10 == 0 else item for item in records_of_file]
        (folder / file).write_text(json.dumps({"items": with_nan}, separators=(",", ":")))
    without_nan = replace(sparse, name="the same files without NaN")
    yield Row(
        "the same, NaN in every tenth record",
        ours("nan_a.json", 10, expected="nan_e.json"),
        [without_nan],
        0.5,
    )
    noise = [{"path": "$.items[*].score", "absolute": 1e-6}]
    tolerant = ours("noisy.json", 0, tolerances=noise)
    peers = once(native("noisy.json"))
    yield Row("JSON, a float changed in every record, under a tolerance", tolerant, peers, 2.5)
    yield Row(
        "the same, against turbodiff",
        tolerant,
        [on_objects("turbodiff", "noisy.json", False, "atol=1e-6")],
        10,
    )
    yield beside_deepdiff("the same", "noisy.json", 0, "math_epsilon=1e-6", tolerances=noise)
    yield Row("the same, exact: every record a finding", ours("noisy.json", len(items)), peers)
    calibration = command(
        "calibrate", "e.json", "noisy.json", "--out", "r.json", prints="score", creates=["r.json"]
    )
    yield Row("the same, calibrated", replace(calibration, once=True))
    load = "import json; e, a = json.load(open('e.json')), json.load(open('sparse.json'))\n"
    yield Row(
        "JSON records as Python values, in process",
        in_process("json-regress", load + "from json_regress import compare", "assert not compare(e, a)"),
        [in_process("deepdiff-rs", load + "from deepdiff_rs import DeepDiff", "assert DeepDiff(e, a)", 1)],
    )


def paired_arrays(folder: Path, scale: float) -> Iterator[Row]:
    items = records(RECORDS * scale)
    write(folder / "e.json", {"items": items})
    write(folder / "shuffled.json", {"items": shuffled(ten_changed(items))})
    write(folder / "noisy.json", {"items": shuffled(with_noise(items))})
    write(folder / "shifted.json", {"items": ten_changed(items)[1:]})
    write(folder / "tags.json", {"items": [item | {"tags": item["tags"][::-1]} for item in items]})
    unordered = [{"path": "/items", "match": "unordered"}]
    by_key = [{"path": "/items", "match": "key", "keys": ["id"]}]
    noise = [{"path": "$..score", "absolute": 1e-6}]
    peer = once([deepdiff_rs("shuffled.json", True, ignore_order=True)])
    yield Row(
        "JSON, 100,000 records shuffled, `unordered`", ours("shuffled.json", 20, arrays=unordered), peer, 5
    )
    yield Row("the same, by `key`", ours("shuffled.json", 10, arrays=by_key), peer, 5)
    yield Row(
        "the same, `unordered`, all under a tolerance",
        ours("noisy.json", 0, arrays=unordered, tolerances=noise),
    )
    aligned = ours("shifted.json", 11, arrays=[{"path": "/items", "match": "aligned"}])
    yield Row(
        "JSON, one of 100,000 records removed, `aligned`", aligned, [deepdiff_rs("shifted.json", True, True)]
    )
    small = ours(
        "tags.json", 0, arrays=[{"path": "$..tags", "match": "unordered"}], allow_extra=["$.items[*]"]
    )
    yield Row("JSON, 100,000 small `unordered` arrays", small, [deepdiff_rs("tags.json", False, True)])


def other_shapes(folder: Path, scale: float) -> Iterator[Row]:
    rng = random.Random(3)
    count = max(int(500_000 * scale), 100)

    def nested(value: object, depth: int) -> object:
        return nested({"level": depth, "next": value}, depth - 1) if depth else value

    numbers = [rng.random() for _ in range(2 * count)]
    items = records(RECORDS * scale / 4)
    chains = range(count // 250)
    shapes = {
        "a million numbers, all different": (numbers, [x + 1 for x in numbers], len(numbers)),
        "one object of 500,000 members, all different": (
            {f"key{n}": f"old{n}" for n in range(count)},
            {f"key{n}": f"new{n}" for n in range(count)},
            count,
        ),
        "2,000 values, each 127 deep": (
            [nested(n, 127) for n in chains],
            [nested(~n, 127) for n in chains],
            len(chains),
        ),
        "18 MB of records, 124 levels down": (nested(items, 124), nested(ten_changed(items), 124), 10),
    }
    for name, (expected, actual, differences) in shapes.items():
        write(folder / "e.json", expected)
        write(folder / "a.json", actual)
        target = 1 if name.endswith("127 deep") else None
        peers = native("a.json")[1:]
        yield Row(f"JSON, {name}", ours("a.json", differences), peers if target else once(peers), target)


def arrays_of_numbers(folder: Path, scale: float) -> Iterator[Row]:
    rng = random.Random(4)
    count = max(int(1_000_000 * scale), 2000)
    shapes = {
        "a million floats in one array": [count],
        "500,000 coordinates in rings": [count // 1000, 500, 2],
        "1,300 embeddings of 768 floats": [count // 768, 768],
    }

    def grid(shape: list[int], numbers: Iterator[str]) -> str:
        items = (grid(shape[1:], numbers) if shape[1:] else next(numbers) for _ in range(shape[0]))
        return f"[{','.join(items)}]"

    values = [rng.gauss(0, 1) for _ in range(count)]
    spellings = {
        "e.json": [repr(x) for x in values],
        "respelled.json": [f"{x:.17g}" for x in values],
        "noisy.json": [repr(x + 1e-9) for x in values],
    }
    noisy = ours("noisy.json", 0, tolerances=[{"path": "$..*", "absolute": 1e-6}])
    for name, shape in shapes.items():
        for file, numbers in spellings.items():
            (folder / file).write_text(f'{{"values":{grid(shape, iter(numbers))}}}')
        yield Row(
            f"JSON, {name}, spelled with 17 digits",
            ours("respelled.json", 0),
            native("respelled.json", False)[1:],
            1,
        )
        yield Row("the same, with noise under a tolerance", noisy, once([loaded_into_numpy("noisy.json")]))


def json_lines(folder: Path, scale: float) -> Iterator[Row]:
    items = records(RECORDS * min(scale, 1))
    repeats = round(30 * max(scale, 1))
    for name, block in {"e": items, "sparse": ten_changed(items), "noisy": with_noise(items)}.items():
        text = msgspec.json.Encoder().encode_lines(block)
        with (folder / f"{name}.jsonl").open("wb") as file:
            file.writelines([text] * repeats)
    sparse = ours("sparse.jsonl", 10 * repeats, expected="e.jsonl")
    yield Row("JSON Lines, 1 GB a side", replace(sparse, once=True), max_mib=200)
    noisy = ours("noisy.jsonl", 0, expected="e.jsonl", tolerances=[{"path": "$[*].score", "absolute": 1e-6}])
    yield Row("the same, a float changed in every record", replace(noisy, once=True), max_mib=200)


def joined_lines(folder: Path, scale: float) -> Iterator[Row]:
    items = records(7 * RECORDS * scale)
    changed = ten_changed(items)
    files = {
        "e": items,
        "sparse": changed,
        "shuffled": shuffled(changed),
        "noisy": shuffled(with_noise(items)),
    }
    for name, block in files.items():
        (folder / f"{name}.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(block))
    by_key = [{"path": "", "match": "key", "keys": ["id"]}]
    unordered = [{"path": "", "match": "unordered"}]
    noise = [{"path": "$[*].score", "absolute": 1e-6}]

    def lines(actual: str, differences: int, **rules: object) -> Program:
        return ours(f"{actual}.jsonl", differences, expected="e.jsonl", **rules)

    peers = [duckdb_join("sparse.jsonl", 10, by_key=False)]
    yield Row("JSON Lines, 500 MB, 10 records changed", lines("sparse", 10), peers, 2)
    peers = [duckdb_join("shuffled.jsonl", 10, by_key=True)]
    yield Row(
        "the same, shuffled, by `key`", lines("shuffled", 10, arrays=by_key), peers, 0.5, max_memory_share=1
    )
    yield Row(
        "the same, `unordered`", replace(lines("shuffled", 20, arrays=unordered), once=True), once(peers)
    )
    peers = once([duckdb_join("noisy.jsonl", 0, by_key=True, tolerance=1e-6)])
    for how, arrays in (("by `key`", by_key), ("`unordered`", unordered)):
        noisy = replace(lines("noisy", 0, arrays=arrays, tolerances=noise), once=True)
        yield Row(f"the same, {how}, a float changed in every record", noisy, peers, max_memory_share=1)


CASES = [nested_records, paired_arrays, arrays_of_numbers, other_shapes, json_lines, joined_lines]
