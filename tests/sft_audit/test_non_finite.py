"""NaN and infinity, as `json.dump` writes them, in files that the audit reads."""

import json
from math import inf, nan
from pathlib import Path

import pytest

import json_regress
from json_regress.plugin import Failure
from json_regress_sft import audit
from tests.sft_audit.helpers import document, sample, save

TOKENIZER = Path(__file__).parents[2] / "examples/sft/tokenizer"
CHAT = [
    {"role": "user", "content": "Name a city."},
    {"role": "assistant", "content": "Lima."},
]


def saved(path, *rows):
    return save(path, document(*rows) if path.suffix == ".json" else rows)


@pytest.mark.parametrize("suffix", [".json", ".jsonl"])
def test_a_column_that_no_check_reads_may_hold_them(suffix, tmp_path):
    path = saved(tmp_path / f"data{suffix}", sample("a", score=nan), sample("NaN", scores=[inf, -inf]))
    assert audit(path).status == "pass"


@pytest.mark.parametrize("suffix", [".json", ".jsonl"])
@pytest.mark.parametrize("value", [nan, inf, -inf])
def test_each_equals_only_itself_in_mode_sft(value, suffix, tmp_path):
    expected = saved(tmp_path / f"expected{suffix}", sample(score=value))
    for other in (nan, inf, -inf, None, 0.5, json.dumps(value)):
        actual = document(sample(score=other)) if suffix == ".json" else [sample(score=other)]
        report = json_regress.compare(expected, actual, mode="sft")
        assert report.status == ("match" if repr(other) == repr(value) else "mismatch")


def test_a_further_field_of_a_document_may_hold_them(tmp_path):
    path = save(tmp_path / "data.json", document(sample()) | {"loss": nan})
    assert json_regress.compare(path, document(sample()) | {"loss": nan}, mode="sft")
    assert json_regress.compare(path, document(sample()) | {"loss": inf}, mode="sft").status == "mismatch"


@pytest.mark.parametrize("suffix", [".json", ".jsonl"])
@pytest.mark.parametrize("column", [{"id": nan}, {"labels": [nan]}, {"attention_mask": nan}])
def test_a_column_that_is_read_may_not(column, suffix, tmp_path):
    with pytest.raises(Failure, match=r"(line|sample) 2: .*\bnan\b"):
        audit(saved(tmp_path / f"data{suffix}", sample("a"), sample("b") | column))


@pytest.mark.parametrize("suffix", [".json", ".jsonl"])
def test_raw_rows_may_hold_them_but_not_as_an_answer(suffix, tmp_path):
    healthy = {"score": nan, "messages": CHAT}
    assert audit(save(tmp_path / f"healthy{suffix}", [healthy]), tokenizer=TOKENIZER).status == "pass"
    faulty = {"messages": [CHAT[0], {"role": "assistant", "content": nan}]}
    report = audit(save(tmp_path / f"faulty{suffix}", [healthy, faulty]), tokenizer=TOKENIZER)
    assert [finding["code"] for finding in report["findings"]] == ["MALFORMED_ROW"]


@pytest.mark.parametrize("row", [sample(), {"messages": CHAT}])
@pytest.mark.parametrize(
    ("member", "cause"),
    [('"x": "\\ud800"', "surrogate"), ('"x": 1e999', "large"), ('"s": 1', "repeated")],
)
def test_they_hide_no_other_fault(row, member, cause, tmp_path):
    path = tmp_path / "data.jsonl"
    line = json.dumps(row | {"s": nan})
    path.write_text(f"{line}\n{line[:-1]}, {member}}}\n")
    with pytest.raises(Failure, match=f"line 2, column .*{cause}"):
        audit(path, tokenizer=TOKENIZER)
