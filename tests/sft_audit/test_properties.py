"""Random rows, in every format and split at random, against the plain reference."""

import itertools
import random
from collections import Counter

import pytest

from json_regress_sft import audit, compare
from tests.sft_audit import reference
from tests.sft_audit.helpers import X, save, segments, spans


def intervals(rng, n, names, fault):
    cuts = sorted({0, n, *(rng.randint(0, n) for _ in range(rng.randrange(3)))})
    parts = [(start, end, rng.choice(names[1:])) for start, end in itertools.pairwise(cuts) if not fault()]
    while fault():
        parts.insert(
            rng.randint(0, len(parts)), (rng.randint(-1, n), rng.randint(0, n + 1), rng.choice(names))
        )
    return parts


def random_row(rng, rate):
    def fault():
        return rng.random() < rate

    n = 0 if fault() and fault() else rng.randint(1, 9)
    ids = [-rng.choice([1, 100]) if fault() and fault() else rng.randrange(4) for _ in range(n)]
    labels = [rng.choice([X, id]) if not (fault() and fault()) else rng.randrange(4) for id in ids]
    if fault():
        labels = [rng.choice([X, id]) for id in ids[1:]] + [X][:n]
    row = {"input_ids": ids, "labels": labels + [5] * (fault() and fault())}
    if rng.random() < 0.7:
        row["attention_mask"] = [
            rng.choice([0, 0, 0, 9, -1]) if fault() else 1 for _ in range(n + (fault() and fault()))
        ]
    if rng.random() < 0.6:
        row["id"] = rng.choice(["", "twin", "row-2", "row-7"]) if fault() else f"s{rng.getrandbits(40)}"
    if rng.random() < 0.9:
        row["spans"] = spans(*intervals(rng, n, ["robot", "user", "assistant", "assistant", "tool"], fault))
    if rng.random() < 0.5:
        row["segments"] = segments(*intervals(rng, n, ["", "one", "two"], fault))
    lengths = [end - start for start, end, _ in intervals(rng, n, "ab", lambda: False)]
    row |= rng.choice(
        [{}, {"seq_lengths": lengths}, {"position_ids": [i for size in lengths for i in range(size)]}]
    )
    if fault():
        row["original_supervised_tokens"] = rng.randint(-1, 5)
    return row


@pytest.mark.parametrize("seed", range(60))
def test_agrees_with_the_reference(seed, split, tmp_path):
    rng = random.Random(seed)
    rate = rng.choice([0.02, 0.15, 0.3])
    rows = [random_row(rng, rate) for _ in range(rng.randint(1, 40))]
    roles, unpacked = rng.choice([["assistant"], ["tool", "assistant"]]), rng.random() < 0.5
    findings, counts = reference.audit(rows, roles, unpacked)

    split(rng.choice([1, 40, 150, 10_000]), rng.choice([300, 2000, 1 << 20]))
    suffix = rng.choice([None, ".jsonl", ".jsonl", ".parquet", ".arrow", ".feather"])
    source = save(tmp_path / f"data{suffix}", rows, rng.randint(1, 20)) if suffix else rows
    report = audit(source, roles=roles, unpacked=unpacked, max_findings=10_000)

    listed = iter((f["sample_id"], f["code"], f.get("token_index", -1)) for f in report["findings"])
    assert [sorted(itertools.islice(listed, len(own))) for own in findings] == findings
    assert not list(listed)
    totals = Counter(code for own in findings for _, code, _ in own)
    samples = Counter(code for own in findings for code in {code for _, code, _ in own})
    assert report["finding_counts"] == {
        code: {"findings": totals[code], "samples": samples[code]} for code in totals
    }
    assert [
        (s["id"], s["tokens"], s["supervised_tokens"], s.get("prediction_targets")) for s in report["samples"]
    ] == counts
    targets = [count[3] for count in counts]
    assert report.get("prediction_targets") == (None if None in targets else sum(targets))
    assert sum(report.get("targets_by_role", {}).values()) == report.get("prediction_targets", 0)
    assert report["supervised_tokens"] == sum(count[2] for count in counts)

    bound = rng.randint(0, 12)
    bounded = audit(source, roles=roles, unpacked=unpacked, max_findings=bound)
    assert bounded["findings"] == report["findings"][:bound]
    assert bounded["findings_truncated"] == (totals.total() > bound)
    assert bounded["examples"] == report["examples"]
    split(1 << 20)
    assert audit(source, roles=roles, unpacked=unpacked, max_findings=bound).to_json() == bounded.to_json()


@pytest.mark.parametrize("seed", range(20))
def test_comparison_agrees_with_the_reference(seed, split):
    rng = random.Random(seed)
    before = [random_row(rng, 0.15) | {"id": f"s{number}"} for number in range(15)]
    after = [
        row
        if rng.random() < 0.6
        else random_row(rng, 0.15) | {"id": rng.choice([row["id"], row["id"] + "+"])}
        for row in rng.sample(before, 13)
    ]
    split(rng.choice([1, 60, 10_000]))
    report = compare(before, after)
    old, new = ({*itertools.chain(*reference.audit(rows, ["assistant"])[0])} for rows in (before, after))
    for kind, wanted in (("new", new - old), ("resolved", old - new)):
        listed = [(f["sample_id"], f["code"], f.get("token_index", -1)) for f in report[f"{kind}_findings"]]
        assert sorted(listed) == sorted(wanted)
        assert (report[f"{kind}_findings_total"], report[f"{kind}_findings_truncated"]) == (
            len(wanted),
            False,
        )
    assert report.exit_code == (1 if new - old else 3)


@pytest.mark.parametrize("jobs", [2, 3])
def test_workers_and_shards_do_not_show_in_the_bytes(jobs, split, tmp_path):
    rng = random.Random(jobs)
    paths = [
        save(tmp_path / f"part{suffix}", [random_row(rng, 0.1) for _ in range(40)])
        for suffix in (".jsonl", ".parquet", ".arrow")
    ]
    whole = audit(paths, jobs=1, duplicates=True, max_findings=150)
    split(50, 500)
    shared = audit(paths, jobs=jobs, duplicates=True, max_findings=150)
    assert {"INVALID_SAMPLE_ID", "DUPLICATE_SAMPLE"} <= whole["finding_counts"].keys()
    assert shared.to_json() == whole.to_json()
    assert shared.summary() == whole.summary()
