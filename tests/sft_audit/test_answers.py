"""The checks that need a tokenizer. In each text «» enclose the labels, and ^ is before the finding."""

import pyarrow as pa
import pytest

from json_regress_sft import audit, compare
from tests.sft_audit.formats import FORMATS, Chats
from tests.sft_audit.helpers import X, found

ASK = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
END = "<|im_end|>"
LLAMA = "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nHi<|eot_id|>"
LLAMA += "<|start_header_id|>assistant<|end_header_id|>\n\n«Lima<|eot_id|>»"


def check(chats, text, code, **more):
    row = chats.marked(text.replace("^", "")) | more
    wanted = [(code, len(chats.marked(text.partition("^")[0])["labels"]))] if code else []
    # Healthy neighbours show that nothing reaches from one row into the next.
    healthy = chats.stopped(chats.chat(("user", "Hi"), ("assistant", "Lima"))[0])
    report = audit([healthy, row, healthy], tokenizer=chats.folder, unpacked=True)
    assert found(report) == wanted
    assert {finding["sample_id"] for finding in report["findings"]} <= {"row-2"}
    return report


@pytest.mark.parametrize("pad", ["<pad>", END])
@pytest.mark.parametrize(
    ("text", "code"),
    [
        (f"{ASK}«Lima{END}»", None),
        (f"{ASK}«Lima{END}\n»PADPAD", None),
        (f"{ASK}«Lima{END}»PADPAD", None),
        (f"{ASK}Lima{END}\n{ASK}«Lima{END}»\n", None),
        (f"{ASK}«Lima{END}\n{END}»", None),
        (f"{ASK}<think></think>«Lima{END}»", None),
        (f"{ASK}^\t«Lima{END}»", "ANSWER_START_MASKED"),
        (f"{ASK}«<think></think>»^Lima«.{END}»", "ANSWER_START_MASKED"),
        (f"{ASK}«<think></think>»^\n«Lima{END}»", "ANSWER_TOKENS_MASKED"),
        (f"{ASK}<think></think>\n«Lima{END}»", None),
        (f"PADPAD{ASK}«Lima{END}»", None),
        (f"PAD«^PAD»{ASK}«Lima{END}»", "PADDING_SUPERVISED"),
        (f"{ASK}«Lima{END}»\n{ASK}^{END}", "LAST_ANSWER_NOT_TRAINED"),
        (f"{ASK}«Lima»^{END}«\n»", "END_OF_TURN_NOT_SUPERVISED"),
        (f"{ASK}«Lima»^{END}PADPAD", "END_OF_TURN_NOT_SUPERVISED"),
        (f"{ASK}«Lima^.»{ASK}«Lima{END}»", "END_OF_TURN_NOT_SUPERVISED"),
        (f"{ASK}«Lima^.»", "ANSWER_TRUNCATED"),
        (f"{ASK[:-1]}«^\n»", "ANSWER_TRUNCATED"),
        (f"{ASK}«Lima{END}»\n<|im_start|>user^\n", "ENDS_IN_QUESTION"),
        (f"{ASK}«Lima{END}»\n{ASK[:-1]}^\n", "ANSWER_TRUNCATED"),
        (f"{ASK}«Lima^.»<|im_start|>system\nHi{END}\n{ASK}«Lima{END}»", "ANSWER_TRUNCATED"),
        (f"{ASK}^Lima«.{END}»", "ANSWER_START_MASKED"),
        (f"{ASK}^Lima«{END}»", "ANSWER_START_MASKED"),
        (f"{ASK}^<think>«Hm</think>Lima{END}»", "ANSWER_START_MASKED"),
        (f"{ASK}<think></think>^Lima«.{END}»", "ANSWER_START_MASKED"),
        (f"{ASK}«^{END}»\n", "EMPTY_ANSWER"),
        (f"{ASK}«<think></think> ^{END}»\n", "EMPTY_ANSWER"),
        (f"{ASK}«Lima{END}\n»PAD«^PAD»", "PADDING_SUPERVISED"),
    ],
)
def test_chatml(text, code, pad, tmp_path):
    check(Chats(tmp_path, FORMATS["chatml"], pad), text.replace("PAD", pad), code)


@pytest.mark.parametrize("pad", ["<pad>", END])
def test_a_trained_run_of_pads_whatever_the_mask_says(pad, tmp_path):
    chats = Chats(tmp_path, FORMATS["chatml"], pad)
    row = chats.marked(f"{ASK}«Lima{END}{pad * 3}»")
    size = len(row["labels"])
    for mask in (None, [1] * size, [1] * (size - 3) + [0] * 3):
        report = audit([row | {"attention_mask": mask}], tokenizer=tmp_path, unpacked=True)
        assert found(report) == [("PADDING_SUPERVISED", at) for at in range(size - 3, size)]
        assert report["targets_by_role"] == {"assistant": 2, "padding": 3}


def test_one_trained_pad_that_is_not_eos(tmp_path):
    check(Chats(tmp_path, FORMATS["chatml"]), f"{ASK}«Lima{END}^<pad>»", "PADDING_SUPERVISED")


def test_the_mask_tells_a_cut_answer_from_a_masked_terminator(tmp_path):
    chats = Chats(tmp_path, FORMATS["chatml"], END)
    size = len(chats.encode(ASK + "Lima"))
    check(chats, f"{ASK}«^Lima»{END}{END}", "ANSWER_TRUNCATED", attention_mask=[1] * size + [0, 0])
    check(chats, f"{ASK}«Lima»^{END}{END}", "END_OF_TURN_NOT_SUPERVISED", attention_mask=[1] * size + [1, 0])
    check(chats, f"{END}{END}{ASK}«Lima{END}»", None, attention_mask=[0, 0] + [1] * size + [1])


def test_pads_in_a_plain_corpus(tmp_path):
    chats = Chats(tmp_path, FORMATS["chatml"], END, chat_template=None)
    options = {"tokenizer": tmp_path, "roles": "all", "unpacked": True, "accept": "ROLE_PROVENANCE_MISSING"}
    assert audit([chats.marked(f"Lima«.{END}»{END}")], **options)
    assert found(audit([chats.marked(f"Lima«.{END}{END}»")], **options))[1:] == [("PADDING_SUPERVISED", 3)]


@pytest.mark.parametrize(
    ("name", "text", "code"),
    [
        ("llama", LLAMA + "«<eos>»", None),
        ("llama", "<|begin_of_text|>^" + LLAMA, "DOUBLE_BOS"),
        ("llama", LLAMA.replace("<|eot_id|>»", "»^<|eot_id|>«<eos>»"), "END_OF_TURN_NOT_SUPERVISED"),
        (
            "gemma",
            "<bos><start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n«Lima»^<end_of_turn>\n",
            "END_OF_TURN_NOT_SUPERVISED",
        ),
        ("mistral", "<s>[INST]Hi[/INST]«Lima»^</s>", "END_OF_TURN_NOT_SUPERVISED"),
        ("mistral", "<s>[INST]Hi«^[/INST]Lima</s>»", "ROLE_POLICY_VIOLATION"),
        ("mistral", "<s>[INST]Hi[/INST]^Lima«.</s>»", "ANSWER_START_MASKED"),
        ("mistral", "<s>[INST]Hi[/INST]«^</s>»", "EMPTY_ANSWER"),
        ("mistral", "<s>[INST]Hi[/INST]«^Lima»", "ANSWER_TRUNCATED"),
        ("unterminated", "<sop><|user|>Hi<|assistant|>«Lima<|user|>»Hi<|assistant|>«Lima<eos>»", None),
    ],
)
def test_other_formats(name, text, code, tmp_path):
    check(Chats(tmp_path, FORMATS[name]), text, code)


def test_a_bos_cuts_off_the_answer_before_it(tmp_path):
    row = Chats(tmp_path, FORMATS["mistral"]).marked("<s>[INST]Hi[/INST]«Lima»<s>[INST]Hi[/INST]«Lima</s>»")
    report = audit([row], tokenizer=tmp_path, unpacked=True)
    assert found(report) == [("ANSWER_TRUNCATED", 5), ("SOURCES_NOT_ISOLATED", 6)]


def test_one_whole_conversation_is_one_source(tmp_path):
    chats = Chats(tmp_path, FORMATS["llama"])
    bare = LLAMA.removeprefix("<|begin_of_text|>")
    report = audit(
        [chats.marked(text) for text in (LLAMA, LLAMA * 2, bare, bare + LLAMA)], tokenizer=tmp_path
    )
    assert report["finding_counts"]["SOURCE_PROVENANCE_MISSING"] == {"findings": 2, "samples": 2}
    assert report["layout"]["sources"] == {"opening": 2, "none": 2}


def test_each_packed_source_is_checked_on_its_own(tmp_path):
    chats = Chats(tmp_path, FORMATS["llama"])
    parts = [chats.marked(text) for text in (LLAMA.replace("<|eot_id|>»", "»"), "<|begin_of_text|>" + LLAMA)]
    row = {column: parts[0][column] + parts[1][column] for column in parts[0]}
    lengths = [len(part["labels"]) for part in parts]
    report = audit([row | {"seq_lengths": lengths}], tokenizer=tmp_path)
    assert found(report) == [("ANSWER_TRUNCATED", lengths[0] - 1), ("DOUBLE_BOS", lengths[0] + 1)]


def test_a_shifted_row_may_end_with_its_terminator_as_a_label(tmp_path):
    row = Chats(tmp_path, FORMATS["llama"]).marked(LLAMA)
    options = {"tokenizer": tmp_path, "contract": "causal-lm-shifted-v1"}
    ids, labels = row["input_ids"][:-1], row["labels"][1:]
    assert audit([{"tokens": ids, "labels": labels}], **options)["prediction_targets"] == 2
    assert audit([{"tokens": ids, "labels": labels}], **options)
    assert found(audit([{"tokens": ids, "labels": [*labels[:-1], X]}], **options)) == [
        ("ANSWER_TRUNCATED", len(ids) - 1)
    ]


def test_the_summary_marks_the_offending_text(tmp_path):
    chats = Chats(tmp_path, FORMATS["chatml"])
    summary = check(chats, f"{ASK}«Perú 🙂»^{END}\n", "END_OF_TURN_NOT_SUPERVISED").summary()
    assert "1 finding in 1 of 3 samples (33%)" in summary
    assert 'ú 🙂«<|im_end|>»\\n\n  the label of "<|im_end|>" is -100, and should be ' in summary
    assert "\n  fix: use a pad token" in summary


@pytest.mark.parametrize("pad", ["<eos>", "<|eot_id|>"])
def test_padding_with_another_id_than_the_saved_pad(pad, tmp_path):
    chats = Chats(tmp_path, FORMATS["llama"])
    check(chats, LLAMA + pad * 100, None)
    check(chats, f"{LLAMA}{pad}{pad}«^{pad}»", "PADDING_SUPERVISED")


def test_a_bos_in_second_place_is_not_a_double_one(tmp_path):
    report = audit(
        [Chats(tmp_path, FORMATS["llama"]).marked("Lima" + LLAMA)], tokenizer=tmp_path, unpacked=True
    )
    assert found(report) == ["ROLE_PROVENANCE_MISSING"]


def test_a_source_of_pads_is_no_source(tmp_path):
    chats = Chats(tmp_path, FORMATS["llama"])
    texts = (LLAMA, "<pad><pad>", LLAMA.replace("Hi", "Ho"), "<pad><pad>", LLAMA.replace("Hi", "Ha"))
    row = chats.marked("".join(texts)) | {
        "seq_lengths": [len(chats.marked(text)["labels"]) for text in texts]
    }
    assert found(audit([row], tokenizer=tmp_path, duplicates=True)) == []


def test_the_last_shifted_label_ends_only_the_last_answer(tmp_path):
    row = Chats(tmp_path, FORMATS["llama"]).marked(LLAMA)
    ids, labels = row["input_ids"][:-1], row["labels"][1:]
    packed = {"tokens": ids * 2, "labels": [*labels[:-1], X, *labels], "seq_lengths": [len(ids)] * 2}
    report = audit([packed], tokenizer=tmp_path, contract="causal-lm-shifted-v1")
    assert found(report) == [("ANSWER_TRUNCATED", len(ids) - 1)]


def test_one_trained_eos_is_padding_where_other_rows_have_more(tmp_path, split):
    split(1)
    chats = Chats(tmp_path, FORMATS["chatml"], END)
    rows = [chats.marked(f"{ASK}«Lima{END}\n{END * count}»") for count in (1, 0, 3, 1)]
    options = {"tokenizer": tmp_path, "unpacked": True}
    assert audit(rows[:2], **options)
    report = audit(rows, **options)
    assert report["finding_counts"] == {"PADDING_SUPERVISED": {"findings": 5, "samples": 3}}
    assert [finding["sample_id"][-1] for finding in report["findings"]] == list("13334")
    assert compare(rows[:2], rows, **options)["new_findings_total"] == 5


def test_a_shifted_row_padded_with_its_terminator(tmp_path):
    row = Chats(tmp_path, FORMATS["chatml"], END).marked(f"{ASK}«Lima{END}»{END}")
    size = len(row["labels"])
    row |= {"labels": [*row["labels"][1:], X], "attention_mask": [1] * (size - 2) + [0, 0]}
    options = {"tokenizer": tmp_path, "unpacked": True, "contract": "causal-lm-shifted-v1"}
    assert audit([row], **options)
    row["labels"][-2] = row["input_ids"][-1]
    assert audit([row], **options)["finding_counts"]["PADDING_SUPERVISED"]["findings"] == 2


def test_one_eos_is_no_run_whatever_the_row_before_ends_with(tmp_path):
    chats = Chats(tmp_path, FORMATS["unterminated"])
    rows = [chats.marked("<eos>")] * 2
    report = audit(rows, tokenizer=tmp_path, unpacked=True, duplicates=True)
    assert report["finding_counts"]["DUPLICATE_SAMPLE"] == {"findings": 1, "samples": 1}


def test_a_header_may_end_in_white_space_that_splits_only_before_a_word(tmp_path):
    chats = Chats(tmp_path, FORMATS["llama"])
    row = chats.marked(LLAMA.replace("«", "").replace("»", ""))
    row["labels"][-2:] = row["input_ids"][-2:]
    assert row["input_ids"][-4:-2] == chats.encode("\n") * 2
    assert audit([row], tokenizer=tmp_path)


def test_declared_spans_win_in_their_own_row_alone(tmp_path):
    chats = Chats(tmp_path, FORMATS["chatml"])
    row = chats.marked(ASK.replace("Hi", "«Hi»") + f"«Lima{END}»")
    declared = row | {"spans": [{"start": 0, "end": len(row["labels"]), "role": "assistant"}]}
    report = audit([declared, row], tokenizer=tmp_path, unpacked=True)
    assert {finding["sample_id"] for finding in report["findings"]} == {"row-2"}
    assert report["layout"]["roles"] == {"declared": 1, "template": 1}
    assert report["layout"]["sources"] == {"unpacked": 2}


@pytest.mark.parametrize("kind", ["int16", "int32"])
def test_narrow_ids_in_a_table_are_scanned_as_wide_ones(kind, tmp_path):
    row = Chats(tmp_path, FORMATS["chatml"]).marked(f"{ASK}«Lima»{END}")
    narrow = pa.table(
        {name: pa.array([values], pa.list_(pa.type_for_alias(kind))) for name, values in row.items()}
    )
    assert found(audit(narrow, tokenizer=tmp_path)) == found(audit([row], tokenizer=tmp_path)) != []


def test_a_label_on_the_white_space_after_a_terminator_trains_the_turn(tmp_path):
    row = Chats(tmp_path, FORMATS["chatml"]).marked(f"{ASK}Lima{END}«\n»")
    assert "END_OF_TURN_NOT_SUPERVISED" in audit([row], tokenizer=tmp_path)["finding_counts"]
