"""Preference data: pairs and labelled completions, raw and tokenized."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from json_regress_sft import audit
from tests.sft_audit.formats import FORMATS, Chats
from tests.sft_audit.helpers import found, save
from tests.sft_audit.test_raw import by_row, say, talk


@pytest.fixture
def chats(tmp_path):
    return Chats(tmp_path / "tokenizer", FORMATS["chatml"])


def pair(form, chats, question, chosen, rejected, other_question=None):
    """One pair in any of TRL's forms. Only some can hold two different questions."""
    whole = {"chosen": talk(question, chosen), "rejected": talk(other_question or question, rejected)}
    if form == "whole":
        return whole
    if form == "whole, beside the question":
        return whole | {"prompt": question, "messages": whole["chosen"]}
    if form == "messages":
        return {"prompt": talk(question)} | {side: messages[1:] for side, messages in whole.items()}
    if form == "text":
        return {"prompt": question, "chosen": " " + chosen, "rejected": " " + rejected}
    if form == "alpaca":
        return {"instruction": question, "chosen": chosen, "rejected": rejected}
    if form == "sharegpt":
        answers = {side: {"from": "gpt", "value": messages[1]["content"]} for side, messages in whole.items()}
        return {"conversations": [{"from": "human", "value": question}]} | answers
    ids = {
        side: chats.chat(*((each["role"], each["content"]) for each in messages))[0]["input_ids"]
        for side, messages in whole.items()
    }
    if form == "reward ids":
        return {f"{side}_ids": ids[side] for side in ids}
    prompt = chats.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n")
    return {"prompt_ids": prompt} | {f"{side}_ids": ids[side][len(prompt) :] for side in ids}


FORMS = ["whole", "whole, beside the question", "messages", "text", "alpaca", "sharegpt", "reward ids", "ids"]


@pytest.mark.parametrize("form", FORMS)
def test_the_checks_of_pairs_in_every_form(form, chats, tmp_path):
    long = "a " * 60
    texts = [
        ("Lima?", "Peru.", "Chile."),
        ("Quito?", "Same.", "Same."),
        ("Lima?", "Peru.", "Cuba."),
        ("Lima?", "Chile.", "Peru."),
        ("Bern?", long + "Yes.", long + "No."),
        ("Oslo?", "Norway.", long),
    ]
    rows = [pair(form, chats, *each) for each in texts]
    assert audit([rows[0], rows[2]], tokenizer=chats.folder, max_length=50)
    report = audit(save(tmp_path / "pairs.parquet", rows), tokenizer=chats.folder, max_length=50)
    assert by_row(report) == [
        ("row-2/chosen", "SIDES_EQUAL"),
        ("row-4/chosen", "PAIR_REVERSED"),
        ("row-5/chosen", "SIDES_EQUAL_AFTER_CUT"),
        ("row-5/chosen", "ANSWER_CUT"),
        ("row-5/rejected", "ANSWER_CUT"),
        ("row-6/rejected", "ANSWER_CUT"),
    ]
    assert [finding["side"] for finding in report["findings"]] == ["chosen"] * 4 + ["rejected"] * 2


@pytest.mark.parametrize("form", ["whole", "reward ids"])
def test_prompts_that_differ(form, chats):
    report = audit([pair(form, chats, "Lima?", "Peru.", "Chile.", "Quito?")], tokenizer=chats.folder)
    assert by_row(report) == [("row-1/chosen", "PROMPTS_DIFFER")]
    assert report["examples"]["PROMPTS_DIFFER"][0]["detail"]


def test_sides_may_differ_from_an_earlier_answer_on(chats):
    row = {"chosen": talk("a", "b", "c", "d"), "rejected": talk("a", "x", "y", "z")}
    row["chosen"][0] = say("user", "a", score=1)
    assert audit([row], tokenizer=chats.folder)


def test_each_side_gets_the_checks_of_a_conversation(chats):
    raw = [pair("messages", chats, "a", "b", ""), {"prompt": talk("a"), "chosen": talk("b", "c")[1:]}]
    assert by_row(audit(raw, tokenizer=chats.folder)) == [
        ("row-1/rejected", "EMPTY_MESSAGE"),
        ("row-2", "MALFORMED_ROW"),
    ]
    row = pair("ids", chats, "Lima?", "Peru.", "Chile.")
    row["rejected_ids"] = row["rejected_ids"][:-2]
    assert by_row(audit([row], tokenizer=chats.folder)) == [("row-1/rejected", "ANSWER_TRUNCATED")]


def test_tokenized_pairs_need_no_tokenizer():
    rows = [{"prompt_ids": [1, 2], "chosen_ids": [3, 9], "rejected_ids": answer} for answer in ([4, 9], [])]
    assert by_row(audit(rows)) == [("row-2/rejected", "NO_SUPERVISION")]
    assert found(audit([{"chosen_input_ids": [1, 2, 3], "rejected_input_ids": [1, 2, 3]}])) == ["SIDES_EQUAL"]
    assert found(audit([rows[0] | {"chosen_ids": [1.5]}])) == ["MALFORMED_ROW"]


@pytest.mark.parametrize("form", ["messages", "text", "ids"])
def test_labelled_completions(form, chats):
    def labelled(answer, label):
        row = pair(form, chats, "Lima?", answer, "")
        del row["rejected_ids" if form == "ids" else "rejected"]
        return {key.replace("chosen", "completion"): value for key, value in row.items()} | {"label": label}

    rows = [labelled("Peru.", True), labelled("Chile.", False), labelled("Peru.", True)]
    assert audit(rows, tokenizer=chats.folder)
    report = audit([*rows, labelled("Peru.", False)], tokenizer=chats.folder)
    assert by_row(report) == [("row-4/undesirable", "PAIR_REVERSED")]


def test_show_takes_a_side(cli, chats, tmp_path):
    save(tmp_path / "pairs.jsonl", [pair("whole", chats, "a", "b", "c")])
    for name, shown, answer in (("row-1", "chosen", '"b"'), ("row-1/rejected", "rejected", '"c"')):
        text = cli("sft", "show", "pairs.jsonl", name, "--tokenizer", chats.folder).out
        assert text.startswith(f"sample row-1/{shown}") and answer in text


SIDE = st.lists(st.integers(1, 2), min_size=1, max_size=3)


@given(st.lists(st.tuples(SIDE, SIDE), min_size=1, max_size=12), st.integers(2, 5))
def test_equal_and_reversed_pairs_against_a_plain_loop(pairs, limit):
    expected = []
    for index, (chosen, rejected) in enumerate(pairs):
        name = f"row-{index + 1}/chosen"
        if chosen == rejected:
            expected.append((name, "SIDES_EQUAL"))
            continue
        if chosen[: limit - 1] == rejected[: limit - 1]:
            expected.append((name, "SIDES_EQUAL_AFTER_CUT"))
        if (rejected, chosen) in pairs[:index]:
            expected.append((name, "PAIR_REVERSED"))
    rows = [{"prompt_ids": [7], "chosen_ids": chosen, "rejected_ids": rejected} for chosen, rejected in pairs]
    assert [each for each in by_row(audit(rows, max_length=limit)) if each[1] != "ANSWER_CUT"] == expected


HH = "\n\nHuman: {}\n\nAssistant: {}\n\nHuman: {}\n\nAssistant: {}".format
CHATML = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}".format


@pytest.mark.parametrize(
    ("chosen", "rejected", "verdict"),
    [
        (HH("a", "b", "c", "yes"), HH("a", "b", "c", "no"), "same"),
        (HH("a", "b", "c", "yes"), HH("a", "x", "y", "no"), "same"),
        (HH("a", "b", "c", "yes"), HH("a", "b", "x", "no"), "differ"),
        (HH("a", "b", "c", "yes"), "\n\nHuman: a\n\nAssistant: b", "same"),
        (CHATML("Lima", "Peru"), CHATML("Lima", "Chile"), "same"),
        (CHATML("Lima", "Peru"), CHATML("La Paz", "Chile"), "differ"),
        ("[INST] Lima [/INST] Peru", "[INST] La Paz [/INST] Chile", "differ"),
        ("### Instruction:\na\n\n### Response:\nb", "### Instruction:\nx\n\n### Response:\nc", "differ"),
        ("### Instruction:\na\n\n### Response:\nb", "### Instruction:\na\n\n### Response:\nc", "same"),
        ("Where is Lima? In Peru.", "Where is Quito? In Chile.", "differ"),
        ("Where is Lima? In Peru.", "Where is Lima? In Chile.", "unknown"),
        ("The sky is blue.", "The sky is green.", "unknown"),
        ("Name the capital of Peru. Lima", "Name the capital of Chile. Quito", "unknown"),
    ],
)
def test_plain_text_with_no_prompt_column(chosen, rejected, verdict, chats):
    report = audit([{"chosen": chosen, "rejected": rejected}], tokenizer=chats.folder)
    assert list(report["finding_counts"]) == (["PROMPTS_DIFFER"] if verdict == "differ" else [])
    assert ("PROMPTS_DIFFER" in report["checks_not_run"]) == (verdict == "unknown")
    assert ("in 1 pair of plain text with no prompt column" in report.summary()) == (verdict == "unknown")


@pytest.mark.parametrize(("prompt", "is_known"), [({}, False), ({"prompt_ids": [4]}, True)])
def test_tokens_with_no_template_show_no_prompt(prompt, is_known):
    report = audit([prompt | {"chosen_ids": [5, 6, 7], "rejected_ids": [5, 8, 9]}])
    assert ("PROMPTS_DIFFER" in report["checks_not_run"]) != is_known


@pytest.mark.parametrize(
    "with_prompt",
    [
        lambda text: {"question": text},
        lambda text: {"input": text},
        lambda text: {"messages": talk(text)},
        lambda text: {"prompt": "Is it?", "system": text},
        lambda text: {"prompt": talk("Is it?"), "system": text},
    ],
)
def test_a_prompt_counts_in_whichever_column_it_is(with_prompt, chats):
    yes, no = {"chosen": "Yes.", "rejected": "No."}, {"chosen": "No.", "rejected": "Yes."}
    rows = [yes | with_prompt("Lima"), no | with_prompt("Quito"), yes | with_prompt("a " * 80)]
    report = audit(rows, tokenizer=chats.folder, max_length=70)
    assert {name.partition("/")[0] for name, _ in by_row(report)} == {"row-3"}
    assert "ALL_ANSWERS_REMOVED" in report["finding_counts"]


def test_a_prompt_that_the_row_has_already_is_not_added_again(chats):
    whole = {"chosen": "Human: Is it?\n\nAssistant: Yes.", "rejected": "Human: Is it?\n\nAssistant: No."}
    split = {"prompt": "Be kind. Is it?", "chosen": " Yes.", "rejected": " No."}
    for row, more in (
        (whole, {"question": "Is it?"}),
        (whole, {"messages": talk("Is it?", "Yes.")}),
        (split, {"system": "Be kind."}),
    ):
        plain, fuller = (audit([each], tokenizer=chats.folder) for each in (row, row | more))
        assert (fuller.status, fuller["token_count"]) == ("pass", plain["token_count"])


def test_the_same_words_about_another_image_are_no_contradiction(chats):
    rows = [pair("messages", chats, "A cat?", *sides) for sides in (("Yes.", "No."), ("No.", "Yes."))]
    assert found(audit([row | {"images": []} for row in rows], tokenizer=chats.folder)) == ["PAIR_REVERSED"]
    report = audit([row | {"images": [f"{at}.png"]} for at, row in enumerate(rows)], tokenizer=chats.folder)
    assert report.status == "pass"
    assert "PAIR_REVERSED" in report["checks_not_run"]


def test_the_labels_of_a_tokenized_pair_are_audited(chats, tmp_path):
    split = pair("ids", chats, "Lima?", "Peru.", "Chile.")
    prompt = split["prompt_ids"]
    row = {"prompt_input_ids": prompt}
    for side in ("chosen", "rejected"):
        row[f"{side}_input_ids"] = prompt + split[f"{side}_ids"]
        row[f"{side}_labels"] = [-100] * len(prompt) + split[f"{side}_ids"]
    assert audit([row], tokenizer=chats.folder)
    masked = row | {"chosen_labels": [-100] * len(row["chosen_labels"])}
    assert found(audit(save(tmp_path / "a.parquet", [masked]), tokenizer=chats.folder)) == ["NO_SUPERVISION"]
    assert found(audit([row | {"chosen_labels": [1]}], tokenizer=chats.folder)) == ["MALFORMED_ROW"]


def test_a_prompt_is_read_though_both_answers_mention_it_or_it_is_messages(chats):
    texts = {"question": "Lima", "chosen": "Lima is in Peru.", "rejected": "It is Lima, Ohio."}
    messages = {
        "input": talk("Lima?"),
        "chosen": talk("Lima?", "Peru.")[1:],
        "rejected": talk("Lima?", "No.")[1:],
    }
    assert audit([texts], tokenizer=chats.folder)
    assert audit([messages], tokenizer=chats.folder)


def test_a_part_of_the_prompt_that_is_not_read_is_reported(chats):
    whole = {"chosen": talk("Lima?", "Peru."), "rejected": talk("Lima?", "Chile."), "system": "Be kind."}
    texts = {"question": "Where?", "input": "Lima", "chosen": " Peru.", "rejected": " Chile."}
    messages = texts | {"chosen": talk("?", "Peru.")[1:], "rejected": talk("?", "Chile.")[1:]}
    assert audit([messages | {"input": ""}, messages | {"input": "Where?"}], tokenizer=chats.folder)
    for row in (whole, texts, messages, texts | {"prompt": "", "input": ""}):
        assert list(audit([row], tokenizer=chats.folder)["finding_counts"]) == ["FIELD_NOT_READ"]


@pytest.mark.parametrize("labels", [(1, 0), (1.0, 0.0), (2, -1)])
def test_labels_may_be_numbers(labels, chats):
    rows = [{"prompt": "Lima?", "completion": " Peru.", "label": label} for label in labels]
    assert by_row(audit(rows, tokenizer=chats.folder)) == [("row-2/undesirable", "PAIR_REVERSED")]
    assert audit([rows[0], rows[1] | {"completion": " Chile."}], tokenizer=chats.folder)


@pytest.mark.parametrize(
    ("labels", "codes"),
    [
        ((1, None), []),
        ((None, 0), []),
        ((True, 1), []),
        ((1, False), ["PAIR_REVERSED"]),
        ((True, None), ["MIXED_FORMATS"]),
        ((None, False), ["MIXED_FORMATS"]),
    ],
)
def test_only_a_number_may_be_missing_from_some_rows(labels, codes, chats):
    rows = [{"prompt": "Lima?", "completion": " Peru.", "label": label} for label in labels]
    assert list(audit(rows, tokenizer=chats.folder)["finding_counts"]) == codes


def test_a_check_that_plain_text_rules_out_gives_that_reason(chats):
    report = audit([{"prompt": "Lima?", "completion": " Peru."}], tokenizer=chats.folder)
    (reason,) = (
        each["reason"] for each in report["not_run_because"] if "SPACE_BEFORE_ANSWER" in each["codes"]
    )
    assert "text" in reason and "tokenizer has no" not in reason


@pytest.mark.parametrize(
    "answers",
    [
        {"chosen": "Peru.", "rejected": "Chile."},
        {"chosen": talk("?", "Peru.")[1:], "rejected": talk("?", "Chile.")[1:]},
        {"completion": " Peru."},
    ],
)
@pytest.mark.parametrize("column", ["input", "question", "instruction"])
def test_a_column_beside_a_prompt_is_reported_unless_the_prompt_has_its_text(column, answers, chats):
    row = answers | {column: "Lima  and Cusco"}
    assert found(audit([row | {"prompt": "Where?"}], tokenizer=chats.folder))[0] == "FIELD_NOT_READ"
    assert audit([row | {"prompt": "Where are Lima and Cusco?"}], tokenizer=chats.folder)


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"messages": talk("Lima?", "Peru.")}, "label"),
        ({"instruction": "Lima?", "output": "Peru."}, "kto_tag"),
    ],
)
def test_an_undesirable_answer_does_not_pass_as_one_to_learn(row, column, chats, tmp_path):
    rows = save(tmp_path / "rows.parquet", [row | {column: label} for label in (True, False)])
    assert by_row(audit(rows, tokenizer=chats.folder)) == [("row-2", "FIELD_NOT_READ")]
