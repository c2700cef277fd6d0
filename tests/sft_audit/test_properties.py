"""Random rows, in every format and split at random, against the plain reference."""

import itertools
from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from json_regress_sft import audit, compare
from tests.sft_audit import reference
from tests.sft_audit.helpers import X, save, segments, spans

# The fixtures hold nothing from one example to the next: each sets the split and writes its own files.
quick = settings(max_examples=100, deadline=None, suppress_health_check=list(HealthCheck))
TRUE_NOW_AND_THEN = st.sampled_from([False] * 7 + [True])
SUFFIXES = (".jsonl", ".parquet", ".arrow", ".feather")


def exactly(size, values):
    return st.lists(values, min_size=size, max_size=size)


@st.composite
def tilings(draw, size):
    """Intervals that cover a row of this size."""
    return list(itertools.pairwise(sorted({0, size, *draw(st.lists(st.integers(0, size), max_size=2))})))


@st.composite
def intervals(draw, size, names, bad_name):
    """Mostly a tiling, but some intervals may be left out, and others put in anywhere."""
    parts = [(*part, draw(st.sampled_from(names))) for part in draw(tilings(size))]
    if draw(TRUE_NOW_AND_THEN):
        stray = st.tuples(
            st.integers(-1, size), st.integers(0, size + 1), st.sampled_from([*names, bad_name])
        )
        kept = [part for part in parts if draw(st.booleans())]
        return draw(st.permutations(kept + draw(st.lists(stray, max_size=2))))
    return parts


@st.composite
def any_row(draw):
    def fault():
        return draw(TRUE_NOW_AND_THEN)

    ids = draw(st.lists(st.integers(-1 if fault() else 0, 3), min_size=0 if fault() else 1, max_size=9))
    size = len(ids)
    wanted = [*ids[1:], X][:size] if fault() else ids
    labels = [id if kept else X for id, kept in zip(wanted, draw(exactly(size, st.booleans())), strict=True)]
    if fault():
        labels = draw(st.lists(st.sampled_from([X, 0, 1]), min_size=size, max_size=size + 1))
    row = {"input_ids": ids, "labels": labels}
    if fault():
        row["attention_mask"] = draw(
            st.lists(st.sampled_from([1, 0, 9, -1]), min_size=size, max_size=size + 1)
        )
    elif draw(st.booleans()):
        attended = draw(st.integers(0, size))
        row["attention_mask"] = [1] * attended + [0] * (size - attended)
    if draw(st.booleans()):
        row["id"] = draw(st.sampled_from(["", "twin", "row-2", "row-7"]) | st.integers(0, 99).map(str))
    if not fault():
        row["spans"] = spans(*draw(intervals(size, ["assistant", "user", "tool"], "robot")))
    if draw(st.booleans()):
        row["segments"] = segments(*draw(intervals(size, ["one", "two"], "")))
    lengths = [end - start for start, end in draw(tilings(size))]
    positions = [index for length in lengths for index in range(length)]
    row |= draw(st.sampled_from([{}, {"seq_lengths": lengths}, {"position_ids": positions}]))
    if fault():
        row["original_supervised_tokens"] = draw(st.integers(-1, 5))
    return row


@quick
@given(
    rows=st.lists(any_row(), min_size=1, max_size=20),
    roles=st.sampled_from([["assistant"], ["tool", "assistant"]]),
    unpacked=st.booleans(),
    sizes=st.tuples(st.sampled_from([1, 40, 150, 10_000]), st.sampled_from([300, 2000, 1 << 20])),
    suffix=st.sampled_from([None, *SUFFIXES]),
    group=st.integers(1, 20),
    bound=st.integers(0, 12),
)
def test_agrees_with_the_reference(split, tmp_path, rows, roles, unpacked, sizes, suffix, group, bound):
    findings, counts = reference.audit(rows, roles, unpacked)

    split(*sizes)
    source = save(tmp_path / f"data{suffix}", rows, group) if suffix else rows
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

    bounded = audit(source, roles=roles, unpacked=unpacked, max_findings=bound)
    assert bounded["findings"] == report["findings"][:bound]
    assert bounded["findings_truncated"] == (totals.total() > bound)
    assert bounded["examples"] == report["examples"]
    split(1 << 20)
    assert audit(source, roles=roles, unpacked=unpacked, max_findings=bound).to_json() == bounded.to_json()


VERSIONS = st.dictionaries(st.sampled_from("abcdef"), any_row(), min_size=1)


@settings(quick, max_examples=30)
@given(rows=VERSIONS, changes=VERSIONS, batch_tokens=st.sampled_from([1, 60, 10_000]), data=st.data())
def test_comparison_agrees_with_the_reference(split, rows, changes, batch_tokens, data):
    before = [row | {"id": id} for id, row in rows.items()]
    after = [row | {"id": id} for id, row in (rows | changes).items()]
    after = data.draw(st.permutations(after))[: data.draw(st.integers(1, len(after)))]
    removed = rows.keys() - {row["id"] for row in after}
    split(batch_tokens)
    report = compare(before, after)
    old, new = ({*itertools.chain(*reference.audit(rows, ["assistant"])[0])} for rows in (before, after))
    for kind, wanted in (("new", new - old), ("resolved", old - new)):
        listed = [(f["sample_id"], f["code"], f.get("token_index", -1)) for f in report[f"{kind}_findings"]]
        assert sorted(listed) == sorted(wanted)
        assert (report[f"{kind}_findings_total"], report[f"{kind}_findings_truncated"]) == (
            len(wanted),
            False,
        )
    assert report.exit_code == (1 if new - old else 3 if removed else 0)


@pytest.mark.parametrize("jobs", [2, 3])
@settings(quick, max_examples=2)
@given(rows=exactly(12, any_row()))
def test_workers_and_shards_do_not_show_in_the_bytes(jobs, split, tmp_path, rows):
    rows = [*rows, {"id": "twin", "input_ids": [1, 2], "labels": [X, 2]}]
    paths = [save(tmp_path / f"part{suffix}", rows) for suffix in SUFFIXES[:3]]
    split(1 << 20)
    whole = audit(paths, jobs=1, duplicates=True, max_findings=150)
    split(50, 500)
    shared = audit(paths, jobs=jobs, duplicates=True, max_findings=150)
    assert {"INVALID_SAMPLE_ID", "DUPLICATE_SAMPLE"} <= whole["finding_counts"].keys()
    assert shared.to_json() == whole.to_json()
    assert shared.summary() == whole.summary()
