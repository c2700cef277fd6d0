"""A pass means that the answers are trained, and can see what they should. «» enclose the labels."""

import random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from json_regress import compare
from json_regress_sft import Failure, audit
from json_regress_sft.checks import CODES
from tests.sft_audit.formats import FORMATS, Chats, Format
from tests.sft_audit.helpers import X, document, found, sample, save, spans

END = "<|im_end|>"
SYSTEM = f"<|im_start|>system\nBe brief{END}\n"
QUESTION = f"<|im_start|>user\nHi{END}\n"
ASK = f"{QUESTION}<|im_start|>assistant\n"
TRAINED = f"{ASK}«Lima.{END}»\n"
MASKED = f"{ASK}Lima.{END}\n"
CALL = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
RESULT = "<|im_start|>user\n<tool_response>\n7\n</tool_response>"


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return Chats(tmp_path_factory.mktemp("chatml"), FORMATS["chatml"])


def codes(chats, *rows, **options):
    rows = [chats.marked(row) if isinstance(row, str) else row for row in rows]
    return list(audit(rows, tokenizer=chats.folder, **options)["finding_counts"])


@pytest.mark.parametrize(
    "text",
    [
        f"{ASK}«4{END}»",
        f"{SYSTEM}{ASK}«no full stop{END}\n»",
        f"{ASK}«```\nif x:\n    y\n```{END}»\n",
        f"{ASK}«<think>Hm</think>Lima{END}»\n",
        f"{ASK}<think>Hm, so</think>«Lima{END}»\n",
        f"{ASK}<think>\nHm\n</think>\n\n«Lima{END}»\n",
        f"{ASK}«Wait.»<think>Hm</think>«Lima{END}»\n",
        f"{ASK}<thinking>Hm.</thinking>«Lima{END}»\n",
        f"{ASK}«{CALL}{END}»\n{RESULT}{END}\n<|im_start|>assistant\n«Seven{END}»\n",
        f"{ASK}«{CALL}{END}»\n{RESULT}{END}\n",
        f"<pad><pad>{TRAINED}<pad>",
        MASKED + TRAINED,
        TRAINED + MASKED + TRAINED,
    ],
)
def test_healthy_shapes_need_no_flag(text, chats):
    assert codes(chats, text) == []


@pytest.mark.parametrize(
    ("text", "options", "wanted"),
    [
        (f"«{SYSTEM}<|im_start|>user\nHi»", {"roles": "all"}, "ONLY_PROMPT_TRAINED"),
        (f"«{QUESTION}»", {"roles": "all"}, "ONLY_PROMPT_TRAINED"),
        (f"«{QUESTION}»<|im_start|>assistant\nLima{END}", {"roles": "all"}, "ONLY_PROMPT_TRAINED"),
        (TRAINED + QUESTION, {}, "ENDS_IN_QUESTION"),
        (f"{TRAINED}<|im_start|>user\nHi", {}, "ENDS_IN_QUESTION"),
        (f"{ASK}«{CALL}{END}»\n{RESULT}", {}, "ENDS_IN_QUESTION"),
        (f"{ASK}«Lima» is«.{END}»", {}, "ANSWER_TOKENS_MASKED"),
        (f"{ASK}«Lima».«{END}»", {}, "ANSWER_TOKENS_MASKED"),
        (f"{ASK}«<think>»Hm«</think>Lima{END}»", {}, "ANSWER_TOKENS_MASKED"),
        (f"{ASK}<think>Hm</think>Lima«.{END}»", {}, "ANSWER_START_MASKED"),
        (f"{ASK}<think>Hm</think>«{END}»", {}, "EMPTY_ANSWER"),
        (TRAINED + MASKED, {}, "LAST_ANSWER_NOT_TRAINED"),
        (MASKED + TRAINED, {"turns": "all"}, "ANSWER_NOT_TRAINED"),
        (TRAINED, {"max_length": 5}, "SOURCE_TOO_LONG"),
        (SYSTEM + TRAINED + SYSTEM + TRAINED, {}, "SOURCE_PROVENANCE_MISSING"),
        (SYSTEM + TRAINED + SYSTEM + TRAINED, {"unpacked": True}, "SOURCES_NOT_ISOLATED"),
    ],
)
def test_faults(text, options, wanted, chats):
    assert codes(chats, TRAINED, text, TRAINED, **options) == [wanted]


def test_a_row_cut_at_the_generation_prompt_trains_only_its_prompt(chats):
    assert codes(chats, f"«{ASK}»", roles="all") == ["ANSWER_TRUNCATED", "ONLY_PROMPT_TRAINED"]


def test_a_policy_without_the_assistant_needs_no_answer(chats):
    assert codes(chats, f"<|im_start|>user\n«Hi{END}»\n", roles="user") == []


def test_the_summary_states_what_is_masked_on_purpose(chats):
    rows = [MASKED + TRAINED, TRAINED + MASKED + TRAINED, f"{ASK}<think>Hm</think>«Lima{END}»"]
    summary = audit(list(map(chats.marked, rows)), tokenizer=chats.folder).summary()
    assert summary.startswith("PASS")
    assert "  turns: only the last answer is trained in 1 conversation (" in summary
    assert "  turns: earlier answers are masked in 1 conversation (" in summary
    assert "  masked: 1 whole block of reasoning" in summary


def test_a_finding_says_what_the_tokens_are_and_should_be(chats):
    report = audit([chats.marked(f"{ASK}«Lima» is big«.{END}»")], tokenizer=chats.folder)
    detail = 'the labels of " is big" are -100, and should be its ids'
    assert report["examples"]["ANSWER_TOKENS_MASKED"][0]["detail"] == detail
    assert f"\n  {detail}\n" in report.summary()


@pytest.mark.parametrize("name", ["chatml", "mistral"])
def test_a_trained_result_inside_an_answer_is_a_warning(name, tmp_path):
    chats = Chats(tmp_path, FORMATS[name])
    ask, end = (ASK, END) if name == "chatml" else ("<s>[INST]Hi[/INST]", "</s>")
    block = "<tool_response>\n7\n</tool_response>"
    trained = f"{ask}«Wait.\n{block}\nSeven{end}»"
    assert codes(chats, trained) == ["TOOL_RESULT_TRAINED"]
    assert audit([chats.marked(trained)], tokenizer=tmp_path, accept="TOOL_RESULT_TRAINED")
    assert codes(chats, trained, roles="all") == []
    assert codes(chats, f"{ask}«Wait.\n»{block}«\nSeven{end}»") == []
    assert codes(chats, f"{ask}«It is in `<tool_response>...</tool_response>` blocks.{end}»") == []
    inline = f"{ask}«Wait. <tool_response> It is 7. </tool_response> So seven.{end}»"
    assert codes(chats, inline) == ["TOOL_RESULT_TRAINED"]
    assert codes(chats, f'{ask}«f(\\"<tool_response>\\" + r + \\"</tool_response>\\"){end}»') == []


SEVEN = "<tool_response>\n7\n</tool_response>"


@pytest.mark.parametrize(
    ("answer", "is_healthy"),
    [
        (f"Wait.\n»{SEVEN}\n{SEVEN}«\nSeven", True),
        (f"Wait.\n»{SEVEN}\n<think>\nHm\n</think>\n\n«Seven", True),
        (f"Let me look »{SEVEN}«\nSeven", True),
        ("Wait.\n»<think>It asks for `<think>`.</think>«Seven", True),
        (f"Wait.\n»{SEVEN}\nAgain.\n{SEVEN}«\nSeven", False),
        ("Wait.\n»<think>Hm</think>Split at `</think>«` now", False),
        (f"I wait for `»<tool_response>`.\n{SEVEN}«\nSeven", False),
        ("Put it in »<think> and </think>« tags", False),
        ('search("»<think>(.*?)</think>«", text)', False),
    ],
)
def test_a_masked_stretch_holds_nothing_but_blocks(chats, answer, is_healthy):
    assert codes(chats, f"{ASK}«{answer}{END}»\n") == ([] if is_healthy else ["ANSWER_TOKENS_MASKED"])


@pytest.mark.parametrize("space", ["\n", "\t"])
def test_white_space_that_starts_an_answer_needs_its_label(space, tmp_path):
    chats = Chats(tmp_path, FORMATS["unterminated"])
    ask = "<sop><|user|>Hi<|assistant|>"
    assert codes(chats, f"{ask}«Lima<eos>»", f"{ask}«{space}Lima<eos>»") == []
    assert codes(chats, f"{ask}«Lima<eos>»", f"{ask}{space}«Lima<eos>»") == ["ANSWER_START_MASKED"]


@pytest.mark.parametrize("pad", ["<pad>", "<eos>"])
def test_a_last_answer_that_has_no_terminator_must_train_a_token_to_stop_at(pad, tmp_path):
    chats = Chats(tmp_path, FORMATS["unterminated"], pad)
    ask = "<sop><|user|>Hi<|assistant|>"
    rows = [
        chats.marked(ask + text)
        for text in ("«Lima<eos>»", "«Lima<|user|>»", "«Lima»", "«Lima»<eos>", f"«Lima»{pad * 2}")
    ]
    last = len(rows[2]["labels"]) - 1
    findings = audit(rows, tokenizer=tmp_path)["findings"]
    assert [(each["sample_id"], each["code"], each["token_index"]) for each in findings] == [
        ("row-3", "EOS_NOT_TRAINED", last),
        ("row-4", "EOS_NOT_TRAINED", last + 1),
        ("row-5", "EOS_NOT_TRAINED", last + (pad == "<eos>")),
    ]
    shifted = {"input_ids": rows[2]["input_ids"], "labels": rows[1]["labels"][1:]}
    assert codes(chats, shifted, contract="causal-lm-shifted-v1") == []


def test_a_template_of_ordinary_text_that_writes_an_eos_only_at_the_end(tmp_path):
    turns = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    chats = Chats(tmp_path, Format(turns + "{{ eos_token }}", "", None))
    last = f"{ASK}«Lima.{END}\n<eos>»"
    assert codes(chats, last, SYSTEM + last, TRAINED + last) == []
    assert codes(chats, f"{ASK}«Lima.{END}\n»") == ["ANSWER_TRUNCATED"]
    assert codes(chats, f"{ASK}«Lima.{END}\n»<eos>") == ["END_OF_TURN_NOT_SUPERVISED"]
    assert codes(chats, f"{ASK}«Lima.»{END}\n{last}") == ["ANSWER_TOKENS_MASKED"]


WORDS = st.lists(st.sampled_from(["Lima", "is", "7", "big.", "x\n y", "(ok)"]), min_size=1, max_size=5)


@pytest.mark.parametrize("name", FORMATS)
def test_masking_any_one_token_of_an_answer_is_never_a_pass(name, tmp_path):
    chats = Chats(tmp_path, FORMATS[name])

    @settings(max_examples=4, deadline=None, suppress_health_check=list(HealthCheck))
    @given(st.lists(WORDS.map(" ".join), min_size=1, max_size=3))
    def check(answers):
        turns = [turn for text in answers for turn in (("user", "Hi"), ("assistant", f"Lima {text}"))]
        row = chats.stopped(chats.chat(*turns)[0])
        assert codes(chats, row) == []
        places = [
            at for at, label in enumerate(row["labels"]) if label != X and not _is_template(chats, row, at)
        ]
        broken = [row | {"labels": [*row["labels"][:at], X, *row["labels"][at + 1 :]]} for at in places]
        report = audit(broken, tokenizer=chats.folder)
        assert len({finding["sample_id"] for finding in report["findings"]}) == len(broken)

    check()


def _is_template(chats, row, at):
    """Whether this is the white space after a header or a terminator, which may be masked."""
    if row["labels"][at - 1] == X and row["input_ids"][at : at + 1] == chats.encode("\n"):
        return True
    ending = chats.encode(chats.format.turn("assistant", "")[2])
    return len(ending) > 1 and row["input_ids"][at - 1 : at + 1] == ending


def conversations(chats, count, seed, limit=None, answer_limit=None, ending="."):
    """Rows with questions and answers of many lengths, cut at a limit and ended again."""
    rng = random.Random(seed)
    words = ["Lima", "is", "the", "capital", "of", "Peru"]
    end = chats.encode(END)
    for _ in range(count):
        question, answer = (" ".join(rng.choices(words, k=rng.randint(1, most))) for most in (9, 40))
        prompt = chats.encode(ASK.replace("Hi", question))
        content = chats.encode(answer + ending)[: answer_limit or (limit and limit - len(prompt) - 1)] + end
        yield {"input_ids": prompt + content, "labels": [X] * len(prompt) + content}


@pytest.mark.parametrize("ending", [".", ""])
@pytest.mark.parametrize("count", [8, 400])
def test_uncut_answers_do_not_pile_up(count, ending, chats):
    rows = list(conversations(chats, count, 0, ending=ending))
    assert codes(chats, *rows) == []
    assert codes(chats, *(row for row in rows if len(row["labels"]) < 50)) == []


def test_data_of_one_length_is_not_cut(chats):
    grids = [" ".join(random.Random(seed).choices("123456789", k=20)) for seed in range(50)]
    assert codes(chats, *(f"{ASK}«{grid}{END}»" for grid in grids)) == []


@pytest.mark.parametrize("cut", [{"limit": 48}, {"answer_limit": 32}])
@pytest.mark.parametrize("batch_tokens", [1, 300, 1 << 20])
def test_answers_that_were_cut_and_then_ended(cut, batch_tokens, chats, split):
    split(batch_tokens)
    rows = list(conversations(chats, 40, 1, **cut))
    report = audit(rows, tokenizer=chats.folder)
    sizes = [len(row["labels"]) - (row["labels"].count(X) if "answer_limit" in cut else 0) for row in rows]
    assert [(finding["code"], finding["sample_id"]) for finding in report["findings"]] == [
        ("ANSWER_CUT_AND_ENDED", f"row-{number}")
        for number, size in enumerate(sizes, 1)
        if size == max(sizes)
    ]


@pytest.mark.parametrize("cut", [{"limit": 48}, {"answer_limit": 29}])
def test_cut_answers_that_end_as_the_others_do(cut, chats):
    assert codes(chats, *conversations(chats, 100, 1, ending="", **cut)) == ["ANSWER_CUT_AND_ENDED"]


@pytest.mark.parametrize("limit", [None, 20])
def test_ids_among_prose_are_not_cut(limit, chats):
    rows = [row for row in conversations(chats, 200, 0) if not limit or len(row["labels"]) < limit + 20]
    for seed in range(60):
        digits = random.Random(seed).choices("0123456789", k=32)
        prompt, ids = (
            chats.encode(ASK.replace("Hi", "Hi" + " is" * (seed % 9))),
            chats.encode("".join(digits) + END),
        )
        assert len(ids) == 33
        rows.append({"input_ids": prompt + ids, "labels": [X] * len(prompt) + ids})
    assert codes(chats, *rows) == []


def test_a_pile_that_its_endings_do_not_explain_is_named(chats):
    rows = [
        *conversations(chats, 200, 1, answer_limit=32, ending=""),
        *conversations(chats, 50, 2, ending=""),
    ]
    report = audit(rows, tokenizer=chats.folder)
    assert report and "ANSWER_CUT_AND_ENDED" in report["checks_not_run"]
    assert "answers have exactly 33 tokens, but their endings do not tell" in report.summary()
    assert "ANSWER_CUT_AND_ENDED" not in audit(rows[200:], tokenizer=chats.folder)["checks_not_run"]


def test_a_packed_row_must_fit_the_limit_too():
    row = {"labels": [X, 6, X, 8], "position_ids": [0, 1, 0, 1]}
    assert found(plain(row, max_length=3)) == [("ROW_TOO_LONG", 3)]
    assert list(plain(row, max_length=1)["finding_counts"]) == ["SOURCE_TOO_LONG"]
    assert plain(row, max_length=4)
    assert plain(row | {"cu_seq_lens_q": [0, 2, 4]}, max_length=3)
    padded = {"input_ids": [5, 6, 7, 8, 0, 0], "labels": [X, 6, X, 8, X, X], "position_ids": [0, 1] * 3}
    assert plain(padded, max_length=4)


def test_cut_answers_to_prompts_of_one_length(chats):
    prompt = chats.encode(ASK)
    answers = [
        [id for id in row["labels"] if id != X] for row in conversations(chats, 40, 1, answer_limit=32)
    ]
    rows = [{"input_ids": prompt + ids, "labels": [X] * len(prompt) + ids} for ids in answers]
    assert codes(chats, *rows) == ["ANSWER_CUT_AND_ENDED"]


def test_a_prompt_and_answer_without_a_template_must_train_an_eos(tmp_path):
    chats = Chats(tmp_path, FORMATS["chatml"], END, chat_template=None)
    options = {"roles": "all", "unpacked": True, "accept": "ROLE_PROVENANCE_MISSING"}
    for text, status in [
        (f"Q: Hi\nA:« Lima{END}»", "pass"),
        (f"Q: Hi\nA:« Lima{END}»{END}{END}", "pass"),
        ("«A long text, cut»", "pass"),
        ("Q: Hi\nA:« Lima»", "review"),
        (f"Q: Hi\nA:« Lima»{END}", "review"),
    ]:
        report = audit([chats.marked(text)], tokenizer=tmp_path, **options)
        assert (report.status, "EOS_NOT_TRAINED" in report["finding_counts"]) == (status, status == "review")


def test_a_prompt_without_a_template_must_be_followed_by_more_than_the_eos(tmp_path):
    chats = Chats(tmp_path, FORMATS["chatml"], END, chat_template=None)
    options = {"roles": "all", "unpacked": True, "accept": "ROLE_PROVENANCE_MISSING"}
    for answer, status in [(" Lima", "pass"), ("", "review"), (" ", "review"), (" \n", "review")]:
        report = audit([chats.marked(f"Q: Hi\nA:«{answer}{END}»")], tokenizer=tmp_path, **options)
        assert (report.status, "EMPTY_COMPLETION" in report["finding_counts"]) == (status, not answer.strip())


def plain(*rows, **options):
    rows = [{"input_ids": [5, 6, 7, 8]} | row for row in rows]
    return audit(rows, **{"roles": "all", "unpacked": True} | options)


def test_a_completion_mask_counts_once_it_is_declared():
    row = {"completion_mask": [0, 0, 1, 1]}
    assert (plain(row).status, found(plain(row))) == ("review", ["LOSS_MASK_UNDECLARED"])
    assert plain(row, loss_mask="completion_mask")
    assert plain(row | {"assistant_masks": [0, 0, 0, 1]})
    assert plain(row | {"labels": [5, 6, 7, 8]}, loss_mask="completion_mask")["prediction_targets"] == 2
    assert found(plain(row, loss_mask="loss_mask")) == ["LOSS_MASK_MISSING"]
    with pytest.raises(Failure, match="Expected assistant_masks or completion_mask or loss_mask"):
        plain(row, loss_mask="mask")


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
@pytest.mark.parametrize("kind", [int, float, bool])
def test_a_loss_mask_gives_the_labels_or_agrees_with_them(kind, suffix, tmp_path):
    def saved(**row):
        row |= {"input_ids": [5, 6, 7, 8], "loss_mask": list(map(kind, [0, 0, 1, 1]))}
        return audit(save(tmp_path / f"rows{suffix}", [row]), roles="all", unpacked=True)

    assert (saved().status, saved()["prediction_targets"]) == ("pass", 2)
    assert saved(labels=[X, X, 7, 8])
    assert found(saved(labels=[X, 6, 7, X])) == [("LOSS_MASK_MISMATCH", 1), ("LOSS_MASK_MISMATCH", 3)]


def test_a_loss_mask_beside_shifted_labels():
    row = {"labels": [X, 7, 8, 2], "loss_mask": [0, 1, 1, 1]}
    assert plain(row, contract="causal-lm-shifted-v1")
    row["labels"][0] = 6
    assert plain(row, contract="causal-lm-shifted-v1").status == "fail"
    assert plain(row, contract="causal-lm-shifted-v1", loss_mask="loss_mask")["prediction_targets"] == 3


def test_the_mode_takes_the_loss_mask():
    expected, actual = ([{"input_ids": [5, 6], "labels": [X, 6], "loss_mask": [0, on]}] for on in (1, 0))
    report = compare(expected, actual, mode="sft", loss_mask="loss_mask", max_length=8)
    assert [finding["code"] for finding in report["findings"]] == ["sample_changed", "new_finding"]
    assert report["findings"][0]["details"]["other_columns"] == ["loss_mask"]


def test_zeros_that_hide_text():
    labels = {"labels": [X, X, X, 8]}
    assert found(plain(labels | {"attention_mask": [1, 0, 1, 1]})) == [("ATTENTION_HIDES_TEXT", 1)]
    assert len(found(plain(labels | {"attention_mask": [0, 0, 0, 1]}))) == 3
    assert plain(labels | {"input_ids": [0, 0, 7, 8], "attention_mask": [0, 0, 1, 1]})


def test_positions_that_restart_under_a_mask_of_ones():
    row = {"labels": [X, 6, X, 8], "position_ids": [0, 1, 0, 1]}
    assert plain(row)
    assert plain(row | {"attention_mask": [1, 1, 2, 2]})
    assert found(plain(row | {"attention_mask": [1, 1, 1, 1]})) == [("SOURCES_NOT_ISOLATED", 2)]


def test_positions_that_never_restart(chats):
    row = chats.marked(SYSTEM + TRAINED + SYSTEM.replace("brief", "very brief") + TRAINED)
    assert codes(chats, row | {"position_ids": list(range(len(row["labels"])))}) == ["SOURCES_NOT_ISOLATED"]


@pytest.mark.parametrize("pads", [1, 5])
def test_attended_pads_that_each_restart_the_positions_are_padding(pads):
    row = {
        "input_ids": [5, 6] + [0] * pads,
        "labels": [X, 6] + [X] * pads,
        "attention_mask": [1] * (2 + pads),
        "position_ids": [0, 1] + [0] * pads,
    }
    assert plain(row)


def test_an_image_placeholder_is_no_invalid_id(chats):
    row = chats.marked(TRAINED)
    row["input_ids"][3] = -200
    assert codes(chats, row) == []
    row["labels"][3] = -200
    assert "INVALID_TOKEN_ID" in codes(chats, row)


def test_training_every_token_labels_the_first():
    assert plain({"labels": [5, 6, 7, 8]})
    assert plain({"labels": [5, 6, 7, 8]}, accept="FIRST_TOKEN_NOT_PREDICTED")


def test_declared_spans_are_judged_by_the_contract_alone(chats):
    assert audit(document(sample(attention_mask=[1, 0, 1, 1], loss_mask=[1, 1, 0, 0])))
    assert found(audit(document(sample(input_ids=[7, -200, 9, 2])))) == [("INVALID_TOKEN_ID", 1)]
    row = chats.marked(f"{ASK}«Lima» is«.{END}»\n{MASKED}{QUESTION}")
    report = audit([row | {"spans": spans((0, len(row["labels"]), "assistant"))}], tokenizer=chats.folder)
    assert report and "(spans are declared in 1 sample, and taken for true)" in report.summary()
    spared = {"ANSWER_TOKENS_MASKED", "ENDS_IN_QUESTION", "TEMPLATE_MISMATCH", "ATTENTION_HIDES_TEXT"}
    assert spared <= set(report["checks_not_run"]) <= CODES.keys()


def test_each_check_that_did_not_run_has_its_true_reason(chats, tmp_path):
    def reason(code, chats, text):
        report = audit([chats.marked(text)], tokenizer=chats.folder)
        (group,) = (group for group in report["not_run_because"] if code in group["codes"])
        assert f"({group['reason']})" in report.summary().partition("\n\n")[0]
        return group["reason"]

    assert "no config.json" in reason("TOKEN_OUT_OF_VOCAB", chats, TRAINED)
    assert "no row has an answer" in reason("EMPTY_ANSWER", chats, QUESTION)
    assert "another tokenizer" in reason("EMPTY_ANSWER", chats, "Lima")
    bare = Chats(tmp_path / "bare", FORMATS["chatml"], chat_template=None)
    assert "has no chat template" in reason("EMPTY_ANSWER", bare, TRAINED)
    glm = Chats(tmp_path / "glm", FORMATS["unterminated"])
    assert "no terminator" in reason("ANSWER_TRUNCATED", glm, "<sop><|user|>Hi<|assistant|>«Lima»")


def test_padding_on_the_left_counts_towards_the_limit():
    row = {"input_ids": [0, 0, 7, 8], "labels": [X, X, X, 8], "attention_mask": [0, 0, 1, 1]}
    assert found(plain(row, max_length=3)) == [("ROW_TOO_LONG", 3)]
    assert plain(row, max_length=4)
