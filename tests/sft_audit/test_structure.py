"""Rows against their template. In each text «» enclose the labels, and ^ is before the finding."""

import pytest

from json_regress_sft import Failure, audit
from json_regress_sft.checks import text as text_checks
from tests.sft_audit.formats import FORMATS, PLAIN_FORMATS, Chats, load_tokenizer
from tests.sft_audit.helpers import EXAMPLES, X, found, save, spans
from tests.sft_audit.test_templates import roles_of

END = "<|im_end|>"
QUESTION = f"<|im_start|>user\nHi{END}\n"
HEADER = "<|im_start|>assistant\n"
ANSWER = f"{HEADER}«Lima{END}»\n"
BOS = "<|begin_of_text|>"
LLAMA_ASK = "<|start_header_id|>user<|end_header_id|>\n\nHi<|eot_id|>"
LLAMA_HEADER = "<|start_header_id|>assistant<|end_header_id|>\n\n"
LLAMA_ANSWER = f"{LLAMA_HEADER}«Lima<|eot_id|>»"
MISMATCH = "TEMPLATE_MISMATCH"
ALL_FORMATS = FORMATS | PLAIN_FORMATS


def findings_of(chats, text):
    """The row's findings, and the index of its ^. Healthy neighbours show that none reaches further."""
    healthy, _ = chats.chat(("user", "Hi"), ("assistant", "Lima"))
    report = audit([healthy, chats.marked(text.replace("^", "")), healthy], tokenizer=chats.folder)
    assert {finding["sample_id"] for finding in report["findings"]} <= {"row-2"}
    return report, len(chats.marked(text.partition("^")[0])["labels"])


@pytest.mark.parametrize(
    ("name", "text", "code", "words"),
    [
        ("chatml", f"{QUESTION}<|im_start|>assistant^\t\n«Lima{END}»", MISMATCH, 'template writes "\n"'),
        ("chatml", f"<|im_start|>user^\tHi{END}\n{ANSWER}", MISMATCH, 'template writes "\n"'),
        ("chatml", f"{QUESTION[:-1]}^{ANSWER}", MISMATCH, 'writes "\n<|im_start|>assistant\n"'),
        ("chatml", f"{QUESTION}{ANSWER[:-1]}^{END}\n{QUESTION}{ANSWER}", MISMATCH, END),
        ("chatml", f"{QUESTION}{HEADER}«Lima^<unk>»", "WRONG_TERMINATOR", f'writes "{END}"'),
        ("chatml", f"{QUESTION}{HEADER}«Lima^<pad>»", "WRONG_TERMINATOR", '"<pad>"'),
        ("chatml", f"{QUESTION}{HEADER}«Lima^<unk>»\n{QUESTION}{ANSWER}", "WRONG_TERMINATOR", "<unk>"),
        ("llama", f"{BOS}{LLAMA_ASK}{LLAMA_HEADER}«Lima^<eos>»", "WRONG_TERMINATOR", '"<|eot_id|>"'),
        (
            "llama",
            f"{BOS}{LLAMA_ASK}{LLAMA_HEADER}«Lima^<eos>»{LLAMA_ASK}{LLAMA_ANSWER}",
            "WRONG_TERMINATOR",
            "<eos>",
        ),
        ("mistral", "<s>[INST]Hi[/INST]«Lima^[/INST]»", MISMATCH, '"</s>'),
        ("llama", f"^{LLAMA_ASK}{LLAMA_ANSWER}", "PREAMBLE_MISSING", f'writes "{BOS}'),
        ("chatml", f"<|im_start|>user\n^{QUESTION}{END}\n{ANSWER}", "TEMPLATE_APPLIED_TWICE", "own text"),
        ("mistral", "<s>[INST]^<s>[INST]Hi[/INST][/INST]«Lima</s>»", "TEMPLATE_APPLIED_TWICE", '"<s>"'),
        ("chatml", f"{QUESTION}{HEADER}«^{HEADER}Lima{END}»", "HEADER_REPEATED", "own text"),
        ("chatml", f"{QUESTION}{HEADER}<think></think>^{ANSWER}", "HEADER_REPEATED", "own text"),
        ("chatml", f"^{ANSWER}{QUESTION}{ANSWER}", "ANSWER_WITHOUT_QUESTION", "a question should"),
        (
            "chatml",
            f"{QUESTION}{HEADER}«Lima.»^{ANSWER}",
            "ANSWER_WITHOUT_QUESTION",
            "user, assistant, assistant",
        ),
        ("chatml", f"{QUESTION}^{QUESTION}{ANSWER}", "ROLE_ORDER", "an answer should"),
        ("chatml", f"^<|im_start|>user\n{END}\n{ANSWER}", "EMPTY_QUESTION", "no text"),
        ("chatml", f"{QUESTION}{HEADER}«Lima»«^<|im_»«end|>{END}»", "MARKER_AS_TEXT", f'"{END}" is spelled'),
        ("chatml", f"{QUESTION}{HEADER}«Lima^<unk>.{END}»", "SPECIAL_TOKEN_IN_ANSWER", "<unk>"),
        ("llama", f"{BOS}{LLAMA_ASK}{LLAMA_HEADER}«^{BOS}Lima<|eot_id|>»", "SPECIAL_TOKEN_IN_ANSWER", BOS),
        ("chatml", f"{QUESTION}{HEADER}«^L»«ima{END}»", "TOKENIZED_DIFFERENTLY", 'gives "Lima"'),
        ("llama2", "<s>[INST] Hi [/INST]« Lima^</s>»", MISMATCH, '" " first'),
        ("llama2", "^[INST] Hi [/INST]« Lima </s>»", "PREAMBLE_MISSING", '"<s>'),
        ("zephyr", "<|user|>\nHi</s>^<|assistant|>\n«Lima</s>»", MISMATCH, '"\n<|assistant|>\n"'),
        ("alpaca", "### Instruction:\nHi\n^### Response:\n«Lima</s>»", MISMATCH, '"\n\n" first'),
    ],
)
def test_each_fault_is_named_at_its_token(name, text, code, words, tmp_path):
    report, at = findings_of(Chats(tmp_path, ALL_FORMATS[name]), text)
    assert (code, at) in found(report)
    assert words in report["examples"][code][0]["detail"]
    assert report.status == "fail" or code != "WRONG_TERMINATOR"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("chatml", f"<|im_start|>system\nToday is 3 May.{END}\n{QUESTION}{ANSWER}"),
        ("chatml", f"{QUESTION}{HEADER}«Lima{END}»"),
        ("chatml", f"{QUESTION}{HEADER}«    Lima <|im <|a|>{END}»\n"),
        ("chatml", f"<|im_start|>user\n<unk>{END}\n{ANSWER}"),
        ("llama", f"{BOS}{LLAMA_ASK}{LLAMA_ANSWER}«<eos>»"),
        (
            "zephyr",
            "<s><|user|>\nWhat is <|assistant|>?</s>\n<|assistant|>\n«Like\n<|user|>\nbut later</s>»\n",
        ),
        ("alpaca", "Be brief.\n\n### Instruction:\nHi?\n\n### Response:\n«### Lima</s>»"),
    ],
)
def test_what_a_template_or_a_trainer_varies_is_no_fault(name, text, tmp_path):
    assert found(findings_of(Chats(tmp_path, ALL_FORMATS[name]), text)[0]) == []


def test_a_missing_preamble_is_found_whatever_the_flags():
    tokenizer = load_tokenizer((EXAMPLES / "tokenizer" / "tokenizer.json").read_text("utf-8"))
    prompt, answer = (list(tokenizer.encode(text).ids) for text in (QUESTION + HEADER, f"Lima{END}"))
    row = {"input_ids": prompt + answer, "labels": [X] * len(prompt) + answer}
    assert found(audit([row], tokenizer=EXAMPLES / "tokenizer", unpacked=True)) == [("PREAMBLE_MISSING", 1)]
    declared = row | {
        "spans": spans((0, len(prompt), "user"), (len(prompt), len(row["labels"]), "assistant"))
    }
    assert audit([declared], tokenizer=EXAMPLES / "tokenizer", unpacked=True)


@pytest.mark.parametrize("model", ["bytes", "pieces"])
@pytest.mark.parametrize(("spaced", "samples"), [(8, None), (9, 9)])
def test_white_space_before_nearly_every_text(spaced, samples, model, tmp_path):
    chats = Chats(tmp_path, FORMATS["chatml"], model=model)
    for role, code in (("user", "SPACE_BEFORE_QUESTION"), ("assistant", "SPACE_BEFORE_ANSWER")):
        turns = [
            [
                (each, "\nLima" if each == role and index < spaced else "Lima")
                for each in ("user", "assistant")
            ]
            for index in range(10)
        ]
        counts = audit([chats.chat(*chat)[0] for chat in turns], tokenizer=tmp_path)["finding_counts"]
        assert counts == ({code: {"findings": samples, "samples": samples}} if samples else {})


@pytest.mark.parametrize("model", ["bytes", "pieces"])
@pytest.mark.parametrize("name", PLAIN_FORMATS)
def test_plain_text_markers_give_roles(name, model, tmp_path):
    chats = Chats(tmp_path, PLAIN_FORMATS[name], model=model)
    turns = [("user", "Hi?"), ("assistant", "Lima."), ("user", "Why"), ("assistant", "Yes")]
    row, roles = chats.chat(*turns)
    given = roles_of(chats, row)
    assert None not in given
    assert [role for role, label in zip(given, row["labels"], strict=True) if label != X] == [
        role for role, label in zip(roles, row["labels"], strict=True) if label != X
    ]
    assert found(audit([row], tokenizer=tmp_path)) == []
    leaky = row | {"labels": [X, *row["input_ids"][1:]]}
    assert "ROLE_POLICY_VIOLATION" in audit([leaky], tokenizer=tmp_path)["finding_counts"]


def numbered(chats, count):
    return [
        chats.chat(("system", f"Be {min(n % 8, 4)}."), ("user", f"Hi {n}"), ("assistant", "Lima"))[0]
        for n in range(count)
    ]


def test_the_commonest_system_prompts_are_listed(tmp_path):
    summary = audit(numbered(Chats(tmp_path, FORMATS["chatml"]), 16), tokenizer=tmp_path).summary()
    assert 'system prompt: 8 times "Be 4."\n' in summary
    assert (summary.count("system prompt: 2 times"), summary.count("system prompt: 2 rarer ones")) == (2, 1)


def test_the_sample_is_spread_and_does_not_depend_on_the_split(tmp_path, split, monkeypatch):
    monkeypatch.setattr(text_checks, "SAMPLE_SIZES", range(20, 41))
    chats = Chats(tmp_path, FORMATS["chatml"])
    rows = [chats.marked(f"<|im_start|>user\n{n * n}{END}\n{HEADER}«L»«ima{END}»") for n in range(200)]
    path = save(tmp_path / "rows.jsonl", rows + rows[:1] * 200)
    whole = audit(path, tokenizer=tmp_path, jobs=1)
    assert "tokenized again: 40 of 400 conversations; --retokenize all" in whole.summary()
    taken = [int(finding["sample_id"][4:]) - 1 for finding in whole["findings"]]
    assert len(taken) == 40 and {row // 50 for row in taken} == {0, 1, 2, 3}
    split(500, 5000)
    assert audit(path, tokenizer=tmp_path, jobs=2).to_json() == whole.to_json()
    every = audit(path, tokenizer=tmp_path, jobs=2, retokenize="all")
    assert every["finding_counts"] == {"TOKENIZED_DIFFERENTLY": {"findings": 400, "samples": 400}}


@pytest.mark.parametrize(
    ("name", "words"), [("tokenizer.model", "sentencepiece"), ("tekken.json", "convert_tekken")]
)
def test_a_folder_that_needs_converting_says_how(name, words, tmp_path):
    (tmp_path / name).write_bytes(b"\n")
    with pytest.raises(Failure, match=f"only .*{name}.*{words}.*save_pretrained"):
        audit([], tokenizer=tmp_path)


def test_a_spelled_marker_is_found_far_into_a_batch(tmp_path):
    chats = Chats(tmp_path, FORMATS["chatml"])
    healthy, _ = chats.chat(("user", "Hi"), ("assistant", "Lima"))
    spelled = chats.marked(f"{QUESTION}{HEADER}«Lima»«<|im_»«end|>{END}»")
    report = audit([*[healthy] * 6000, spelled], tokenizer=chats.folder)
    assert [f["sample_id"] for f in report["findings"] if f["code"] == "MARKER_AS_TEXT"] == ["row-6001"]
