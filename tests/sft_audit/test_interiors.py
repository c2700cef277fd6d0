"""What stands inside a message. In each text «» enclose the labels, and ^ is before the finding."""

import random

import pytest

from json_regress_sft import audit
from tests.sft_audit.formats import FORMATS, Chats, Format
from tests.sft_audit.helpers import found

_EACH = "{% for m in messages if m.role in ['user', 'assistant'] %}"
_REASONS = (
    _EACH + "<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}<think>\n"
    "{{ m.reasoning_content | default('') | trim }}\n</think>\n\n{% endif %}"
    "{{ m.content.split('</think>')[-1] | trim }}<|im_end|>\n{% endfor %}"
)
_CHANNELS = (
    _EACH + "<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last and m.role == 'assistant' else '<|end|>' }}{% endfor %}"
)
_STOPS_AT_USER = (
    "[gMASK]<sop>" + _EACH + "<|{{ m.role }}|>\n{{ m.content }}"
    "{{ '<|user|>' if loop.last and m.role == 'assistant' }}{% endfor %}"
)
_TRAILER = _EACH + "<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}{{ eos_token }}"
ALL_FORMATS = FORMATS | {
    "reasons": Format(_REASONS, "<|im_start|> <|im_end|> <think> </think>", None, eos="<|im_end|>"),
    "channels": Format(_CHANNELS, "<|start|> <|channel|> <|message|> <|end|>", None, eos="<|return|>"),
    "stops at user": Format(_STOPS_AT_USER, "[gMASK] <sop> <|user|> <|assistant|>", None),
    "trailer": Format(_TRAILER, "<|user|> <|assistant|> <|end|>", None),
}
CHATML = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n«{}<|im_end|>»\n".format
CHANNELS = "<|start|>user<|message|>{}<|end|><|start|>assistant«<|channel|>final<|message|>{}»".format
GLM = "[gMASK]<sop><|user|>{}<|assistant|>\n«{}»".format
PHI = "<|user|>\n{}<|end|>\n<|assistant|>\n«{}<|end|>»\n<eos>".format
THOUGHT = "<think>\nHm\n</think>"
MISMATCH = "TEMPLATE_MISMATCH"


def audit_text(folder, name, *texts):
    chats = Chats(folder, ALL_FORMATS[name])
    report = audit([chats.marked(text.replace("^", "")) for text in texts], tokenizer=folder)
    return report, len(chats.marked(texts[0].partition("^")[0])["labels"])


@pytest.mark.parametrize(
    ("name", "text", "code", "words"),
    [
        ("chatml", CHATML("Hi", "<think>Hm. Lima^"), MISMATCH, '"</think>" as the next tag after "<think>"'),
        ("chatml", CHATML("Hi", "Hm^</think>Lima"), MISMATCH, "as the first tag"),
        ("chatml", CHATML("Hi", "<think>Hm</think>^</think>Lima"), MISMATCH, 'next tag after "</think>"'),
        ("chatml", CHATML("Hi", "<tool_call>{}^"), MISMATCH, 'only "</tool_call>"'),
        ("chatml", CHATML("Hi", "<think>Hm</think><tool_call>{}^"), MISMATCH, 'only "</tool_call>"'),
        ("chatml", CHATML("Hi", "Add them. ^</think> It is 4."), MISMATCH, "as the first tag"),
        ("chatml", CHATML("Hi", "<think>Use `</think>` last.^</think>"), MISMATCH, 'after "</think>"'),
        ("chatml", CHATML("Hi", "Let me see. <tool_call> {}^"), MISMATCH, 'only "</tool_call>"'),
        ("chatml", CHATML("Hi", "Let me see. <tool_call> look(x=1)^"), MISMATCH, 'only "</tool_call>"'),
        ("chatml", CHATML("Hi", "现在<think>八点^"), MISMATCH, 'only "</think>"'),
        ("chatml", CHATML("Hi", "Да, <think>думаю^"), MISMATCH, 'only "</think>"'),
        ("chatml", CHATML("Hi", "先加十位^</think>答案是四"), MISMATCH, "as the first tag"),
        ("chatml", CHATML("Hi", "Use `<tool_call>`.<tool_call>{}^"), MISMATCH, 'only "</tool_call>"'),
        ("chatml", CHATML("Hi^<pad>", "Lima"), MISMATCH, "as the first tag"),
        ("reasons", CHATML("Hi", THOUGHT + "^\nLima"), MISMATCH, '"\n\n" after "</think>"'),
        ("reasons", CHATML("Hi", THOUGHT + "^\n\n\nLima"), MISMATCH, '"\n\n" after "</think>"'),
        ("reasons", CHATML("Hi", THOUGHT + "\n\nLima^\n"), MISMATCH, "white space after it"),
        ("channels", CHANNELS("Hi^<|channel|>", "Lima<|return|>"), MISMATCH, 'only "<|end|>"'),
        ("channels", CHANNELS("Hi", "Lima^<|message|>.<|return|>"), MISMATCH, 'next tag after "<|message|>"'),
        ("channels", CHANNELS("Hi", "Lima^<|end|>"), "WRONG_TERMINATOR", 'writes "<|return|>"'),
        ("stops at user", GLM("^Hi", "Lima<|user|>"), MISMATCH, 'writes "\n"'),
        ("trailer", PHI("Hi^<eos>", "Lima"), MISMATCH, 'only "<|end|>"'),
        ("trailer", PHI("Hi", "Lima^<eos>."), MISMATCH, 'only "<|end|>"'),
        ("mistral", "<s>[INST]Hi[/INST]«Lima</s>^</s>»", MISMATCH, "one token that stops"),
    ],
)
def test_each_fault_is_named_at_its_token(name, text, code, words, tmp_path):
    report, at = audit_text(tmp_path, name, text)
    assert found(report) == [(code, at)]
    assert words in report["examples"][code][0]["detail"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("chatml", CHATML("Reason after <think>\n", "<think>Hm</think> Lima<think></think>.\n")),
        ("chatml", CHATML("Hi", "<think>No <tool_call> here.</think> Lima")),
        ("chatml", CHATML("Hi", "It starts with `<think>`, and a call ends with '</tool_call>'.")),
        ("chatml", CHATML("Hi", "Put JSON in <tool_call></tool_call> tags, or in <tool_call> alone.")),
        ("chatml", CHATML("Hi", 'Use re.sub(r"<think>\\s*</think>", "", text).')),
        ("chatml", CHATML("Hi", "用 <think> 标签。")),
        ("chatml", CHATML("Hi", "Пишет <think> первым.")),
        ("chatml", CHATML("Hi", "The **<think>** tag, and `<tool_call>{...}</tool_call>` after it.")),
        ("chatml", CHATML("Hi", "So <think> Hm.\n</think>\nLima")),
        ("reasons", CHATML("Hi", "<think>\nThey want <think> tags.\n</think>\n\nSee `<think>`.")),
        ("reasons", CHATML("Hi", THOUGHT + "\n\nLima")),
        ("channels", CHANNELS("Hi", "Lima<|end|>") + CHANNELS("Hi", "Lima<|return|>")),
        ("stops at user", GLM("\nHi", "Lima<|user|>")),
        ("trailer", PHI("Hi", "Lima")),
        ("mistral", "<s>[INST]Hi[/INST]«Lima</s>»</s>"),
    ],
)
def test_what_the_template_writes_passes(name, text, tmp_path):
    assert found(audit_text(tmp_path, name, text)[0]) == []


@pytest.mark.parametrize(
    ("answer", "codes"),
    [
        ("Let me look.", ["ROLE_ORDER"]),
        ("<think>Use f(x).</think>Let me look.\n", ["ROLE_ORDER"]),
        ("Action: look.", []),
        ("[look()] One moment.", []),
        ("ls -la", []),
        ("cd ..", []),
        ("/search Who won?", []),
        ("It may be there.\ngo to the kitchen.", []),
    ],
)
def test_a_result_after_an_answer_that_calls_nothing(answer, codes, tmp_path):
    chats = Chats(tmp_path, FORMATS["llama"])
    row, _ = chats.chat(("user", "Hi"), ("assistant", answer), ("tool", "4"), ("assistant", "Lima"))
    assert list(audit([row], tokenizer=tmp_path)["finding_counts"]) == codes


def test_a_last_answer_without_the_marker_that_the_template_ends_it_with(tmp_path):
    report, at = audit_text(tmp_path, "stops at user", GLM("\nHi", "^Lima"))
    assert found(report) == [("EOS_NOT_TRAINED", at), (MISMATCH, at)]
    assert "stops the model" in report["examples"][MISMATCH][0]["detail"]


def test_a_row_that_is_cut_in_empty_reasoning_is_only_truncated(tmp_path):
    whole = CHATML("Hi", "<think>\n\n</think>\n\nLima")
    report, _ = audit_text(tmp_path, "reasons", whole.partition("</think>")[0])
    assert list(report["finding_counts"]) == ["ANSWER_TRUNCATED"]


def test_conversations_in_one_row_are_not_called_a_second_template(tmp_path):
    report, _ = audit_text(tmp_path, "stops at user", GLM("\nHi", "Lima<|user|>") * 2)
    assert list(report["finding_counts"]) == ["SOURCE_PROVENANCE_MISSING"]


@pytest.mark.parametrize(
    ("question", "answer", "codes"),
    [
        ("Hi\n", "Lima\n", ["SPACE_BEFORE_TERMINATOR"]),
        ("Hi", "Lima ", ["SPACE_BEFORE_TERMINATOR"]),
        ("Hi", "x = 1\n", []),
    ],
)
def test_white_space_that_ends_nearly_every_text(question, answer, codes, tmp_path):
    report, _ = audit_text(tmp_path, "chatml", *[CHATML(question, answer)] * 5)
    assert list(report["finding_counts"]) == codes


@pytest.mark.parametrize(
    ("ending", "others", "limit_is_known", "is_cut"),
    [("", ".", True, True), (".", ".", True, False), ("", "", True, False), ("", ".", False, False)],
)
def test_one_answer_that_stops_mid_sentence_at_the_limit(ending, others, limit_is_known, is_cut, tmp_path):
    chats = Chats(tmp_path, FORMATS["chatml"])
    answers = ["Lima" + " Lima" * (size % 5) + others for size in range(20)] + [
        "Lima" + " Lima" * 20 + ending
    ]
    rows = [chats.marked(CHATML("Hi", answer)[:-1]) for answer in answers]
    report = audit(rows, tokenizer=tmp_path, max_length=len(rows[-1]["labels"]) if limit_is_known else None)
    flagged = [(finding["code"], finding["sample_id"]) for finding in report["findings"]]
    assert flagged == ([("ANSWER_CUT_AND_ENDED", "row-21")] if is_cut else [])


@pytest.mark.parametrize(("limit", "greatest"), [(None, None), (40, None), (40, 52)])
def test_answers_cut_at_a_limit_below_the_greatest_length(limit, greatest, tmp_path):
    chats, pick = Chats(tmp_path, FORMATS["chatml"]), random.Random(0)
    words = ["Lima", "is", "the", "capital", "of", "Peru"]
    rows, cut, longest = [], [], set()
    for index in range(200):
        question, answer = (" ".join(pick.choices(words, k=pick.randint(1, most))) for most in (5, 40))
        row = chats.marked(CHATML(question + "?", answer + ".")[:-1])
        if limit and index % 4 == 0 and len(row["labels"]) > limit:
            row = {name: column[: limit - 1] + column[-1:] for name, column in row.items()}
            cut.append(f"row-{index + 1}")
        elif greatest and len(row["labels"]) >= greatest:
            row = {name: column[: greatest - 1] + column[-1:] for name, column in row.items()}
            longest.add(f"row-{index + 1}")
        rows.append(row)
    report = audit(rows, tokenizer=tmp_path)
    named = [each["sample_id"] for each in report["findings"] if each["code"] == "ANSWER_CUT_AND_ENDED"]
    assert bool(longest) == bool(greatest)
    assert longest <= set(named) <= longest | set(cut)
    assert len(named) - len(longest) == (20 if limit else 0)


@pytest.mark.parametrize(
    "answers", [("Yes", "Lima", "of Peru", "17 or 25"), ("Yes.", "It is Lima.", "No.", "17")]
)
def test_prompts_that_were_shortened_to_fit_leave_the_answers_whole(answers, tmp_path):
    chats, pick = Chats(tmp_path, FORMATS["chatml"]), random.Random(0)
    rows = []
    for _ in range(100):
        row = chats.marked(CHATML("Peru" + " is" * pick.randint(1, 80), pick.choice(answers))[:-1])
        excess = max(len(row["labels"]) - 60, 0)
        rows.append({name: column[:8] + column[8 + excess :] for name, column in row.items()})
    assert "ANSWER_CUT_AND_ENDED" not in audit(rows, tokenizer=tmp_path)["finding_counts"]


def raw_codes(folder, format, *answers):
    Chats(folder, format)
    question = {"role": "user", "content": "Hi"}
    rows = [{"messages": [question, {"role": "assistant", "content": answer}]} for answer in answers]
    return list(audit(rows, tokenizer=folder)["finding_counts"])


@pytest.mark.parametrize(
    ("text", "answer", "is_dropped"),
    [
        ("m.content | replace('secret', '')", "The secret is out.", True),
        ("m.content.split('<think>')[-1]", "Well. <think>Hm</think> Lima", True),
        ("m.content | replace('/no_think', '')", "Lima /no_think it is.", False),
        ("m.content | replace('<image>', '')", "See <image> here.", True),
        ("m.content | replace('*', '')", "It is 2 * 3.", True),
        ("m.content | replace('/tmp', '')", "Look in /tmp first.", True),
        ("m.content | e", "If a < b, <b>stop</b>.", False),
        ("m.content | tojson(ensure_ascii=True)", 'A "naïve"\nanswer', False),
    ],
)
def test_text_that_a_template_removes_from_the_middle(text, answer, is_dropped, tmp_path):
    template = _EACH + "<|im_start|>{{ m.role }}\n{{ " + text + " }}<|im_end|>\n{% endfor %}"
    codes = raw_codes(tmp_path, FORMATS["chatml"]._replace(template=template), answer)
    assert codes == (["CONTENT_DROPPED"] if is_dropped else [])


@pytest.mark.parametrize(("limit", "codes"), [(None, []), (512, ["MEDIA_LENGTH_UNKNOWN"])])
def test_a_length_limit_cannot_be_checked_for_an_image(limit, codes, tmp_path):
    text = "{{ m.content if m.content is string else m.content[-1].text }}"
    template = _EACH + "<|im_start|>{{ m.role }}\n" + text + "<|im_end|>\n{% endfor %}"
    Chats(tmp_path, FORMATS["chatml"]._replace(template=template))
    question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Where?"}]}
    row = {"messages": [question, {"role": "assistant", "content": "Lima."}]}
    assert list(audit([row], tokenizer=tmp_path, max_length=limit)["finding_counts"]) == codes


def test_raw_answers_get_the_findings_that_their_tokens_would(tmp_path):
    assert raw_codes(tmp_path, FORMATS["chatml"], "Lima<unk>") == ["SPECIAL_TOKEN_IN_MESSAGE"]
    assert raw_codes(tmp_path, FORMATS["chatml"], " Lima", " Quito") == ["SPACE_BEFORE_ANSWER"]
    assert raw_codes(tmp_path, FORMATS["chatml"], "<think>Hm</think>Lima", " Quito") == []


@pytest.mark.parametrize(("question", "codes"), [("Peru?", []), ("Chile?", ["PROMPTS_DIFFER"])])
def test_dialogues_in_plain_text_share_their_first_question(question, codes, tmp_path):
    Chats(tmp_path, FORMATS["chatml"])
    pair = {
        "chosen": "\n\nHuman: Peru?\n\nAssistant: Lima",
        "rejected": f"\n\nHuman: {question}\n\nAssistant: No",
    }
    assert list(audit([pair], tokenizer=tmp_path)["finding_counts"]) == codes
