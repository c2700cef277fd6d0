"""Real output of TRL, transformers and unsloth-zoo on model-written chats. The answers are model-labelled."""

import json
from pathlib import Path

import datasets
import pytest
from huggingface_hub import snapshot_download

from json_regress_sft import Failure, audit
from json_regress_sft.cli import app

CASES = Path(__file__).parent / "sft_cases"
ANSWERS = json.loads((CASES / "answers.json").read_text())
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("answer", ANSWERS, ids=lambda answer: answer["file"])
def test_known_answers(answer, cli):
    run = cli(
        "sft", "audit", CASES / answer["file"], *answer["args"], "--tokenizer", MODEL, "--format", "json"
    )
    report = run.json["report"]
    assert (run.code, report.get("prediction_targets")) == (answer["exit"], answer.get("prediction_targets"))
    if "code" in answer:
        assert report["finding_counts"][answer["code"]]["samples"] == answer["samples_with_code"]
    else:
        assert (report["findings"], report["checks_not_run"]) == ([], [])


FAULTS = Path(__file__).parent / "audit_cases"
FAULT_CODES = {
    "answer_holes": "ANSWER_TOKENS_MASKED",
    "answers_truncated_away": "ONLY_PROMPT_TRAINED",
    "completion_mask": "LOSS_MASK_UNDECLARED",
    "cut_then_terminator": "ANSWER_CUT_AND_ENDED",
    "ends_mid_question": "ENDS_IN_QUESTION",
    "first_turn_only": "LAST_ANSWER_NOT_TRAINED",
    "header_space": "TEMPLATE_MISMATCH",
    "header_twice": "HEADER_REPEATED",
    "last_turn_only": "ANSWER_NOT_TRAINED",
    "llamafactory_packed": "SOURCES_NOT_ISOLATED",
    "loss_mask_inverted": "LOSS_MASK_MISMATCH",
    "mask_hides_terminators": "ATTENTION_HIDES_TEXT",
    "mask_is_loss_mask": "ATTENTION_HIDES_TEXT",
    "no_eos": "EOS_NOT_TRAINED",
    "pieces_tokenized_apart": "TOKENIZED_DIFFERENTLY",
    "positions_not_reset": "SOURCES_NOT_ISOLATED",
    "space_before_answer": "SPACE_BEFORE_ANSWER",
    "swapped_roles": "ANSWER_WITHOUT_QUESTION",
    "template_twice": "TEMPLATE_APPLIED_TWICE",
    "terminator_as_text": "MARKER_AS_TEXT",
    "wrong_terminator": "WRONG_TERMINATOR",
}


@pytest.fixture(scope="module")
def folder():
    return snapshot_download(MODEL, allow_patterns=["tokenizer*.json", "config.json"])


@pytest.mark.parametrize(
    "answer",
    json.loads((FAULTS / "answers.json").read_text()),
    ids=lambda answer: " ".join([answer["file"], *answer["args"]]),
)
def test_each_fault_is_named_and_healthy_rows_need_no_flag(answer, folder, capfd):
    path = FAULTS / answer["file"]
    arguments = ["audit", str(path), *answer["args"], "--tokenizer", folder, "--format", "json"]
    assert app(arguments, standalone_mode=False) in answer["exits"]
    counts = json.loads(capfd.readouterr().out)["report"]["finding_counts"]
    assert "SOURCE_NOT_SUPERVISED" not in counts
    assert counts == {} if answer["exits"] == [0] else FAULT_CODES[path.stem] in counts


def test_the_audit_imports_neither_torch_nor_transformers(cli):
    run = cli(
        "sft", "audit", CASES / "h02_packed_bfd", "--tokenizer", MODEL, env={"PYTHONPROFILEIMPORTTIME": "1"}
    )
    imported = {line.split("|")[-1].strip() for line in run.err.splitlines()}
    assert (run.code, "tokenizers" in imported) == (0, True)
    assert not imported & {"torch", "transformers", "pandas"}


def test_another_models_tokenizer_is_no_pass():
    other = snapshot_download("distilbert/distilgpt2", allow_patterns=["tokenizer*.json", "config.json"])
    report = audit(CASES / "h01_padded.jsonl", tokenizer=other, roles="all", unpacked=True)
    assert report.status == "review"
    assert "the tokenizer has no chat template" in report.summary()


def test_a_dataset_is_read_as_the_trainer_would_read_it(tmp_path):
    rows = [{"input_ids": [7, 8, number], "labels": [-100, 8, 5]} for number in range(10)]
    dataset = datasets.Dataset.from_list(rows)

    def faulty(source):
        report = audit(source, roles="all", unpacked=True)
        return report["sample_count"], [finding["sample_id"] for finding in report["findings"]]

    assert faulty(dataset.select([5, 2, 5])) == (3, ["row-2"])
    assert faulty(dataset.with_format("torch").select([5])) == (1, [])
    assert faulty(
        dataset.with_transform(lambda batch: batch | {"labels": [[-100, 8, -100]] * len(batch["labels"])})
    ) == (10, [])
    assert faulty(dataset.select([2, 5]).to_iterable_dataset()) == (2, ["row-1"])
    dataset.select([5, 5, 5, 1]).save_to_disk(tmp_path / "saved", num_shards=2)
    assert faulty(tmp_path / "saved") == (4, ["data-00001-of-00002.arrow:row-2"])
    with pytest.raises(Failure, match=r"splits \(train\)"):
        audit(datasets.DatasetDict(train=dataset))
