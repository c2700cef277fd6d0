"""Raw conversations against transformers' own `apply_chat_template`, and TRL's real preference trainers."""

import copy
import os
import random

import datasets
import pytest
import torch
import transformers
import trl

from json_regress.plugin import Executor
from json_regress_sft import AuditCallback, AuditFailed, audit, audit_trainer
from json_regress_sft.api import read_options
from json_regress_sft.auditing.engine import run_audit
from json_regress_sft.auditing.report import build_report
from json_regress_sft.plan import load_vocabulary
from tests.integration.chat_templates import CONVERSATIONS, TRL_TEMPLATES, healthy_rows, say
from tests.integration.test_sft_templates import PLAIN_MARKERS, REAL, vocabulary
from tests.sft_audit.test_raw import by_row, calling, talk

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FAMILIES = ["cohere2", "deepseekv3", "gemma4", "glm4moe", "gptoss", "llama3", "llama3_1", "mistral_nemo"]
FAMILIES += ["olmo3_think", "qwen2_5", "qwen3", "qwen3_training", "smollm3", "tinyllama"]
"""Set ALL_TEMPLATES to run every template that TRL ships, which takes some minutes."""
RAW = CONVERSATIONS | {
    "inline reasoning": {"conversation": talk("One?", "<think>\nHmm.\n</think>\n\nUno.", "Two?", "Dos.")},
    "spaced": {"conversation": talk(" Three?\n", "\nTres. ")},
}


def audited(rows, **keywords):
    """The report, and the ids that the audit gave each row."""
    options = read_options(keywords)
    done = run_audit(rows, options, load_vocabulary(options), Executor(1))
    columns = [rows.arrays["input_ids"] for piece in done.dataset.pieces for rows in piece.read(1 << 20)]
    return build_report(done), [each.row(at).tolist() for each in columns for at in range(len(each.present))]


def as_row(name, conversation, tools=None, **keywords):
    return {"id": name, "messages": conversation, "tools": tools, "chat_template_kwargs": keywords}


@pytest.mark.parametrize(
    ("name", "vocabulary_name"),
    [
        *(each for each in REAL if each[0] in TRL_TEMPLATES),
        *((name, "small") for name in (TRL_TEMPLATES if os.environ.get("ALL_TEMPLATES") else FAMILIES)),
    ],
)
def test_the_tokens_and_the_verdicts_are_transformers_own(name, vocabulary_name, tmp_path, tmp_path_factory):
    text = vocabulary(vocabulary_name, tmp_path_factory.getbasetemp())
    plain = PLAIN_MARKERS.get(name.removesuffix("_training"), ())
    healthy_rows(tmp_path, TRL_TEMPLATES[name].read_text("utf-8"), text, plain)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    report, ids = audited([as_row(key, **each) for key, each in RAW.items()], tokenizer=tmp_path)
    wanted = set()
    for (key, variables), actual in zip(RAW.items(), ids, strict=True):
        try:
            expected = tokenizer.apply_chat_template(**variables)["input_ids"]
        except Exception:
            wanted.add((key, "TEMPLATE_REFUSED"))
            continue
        assert actual == expected, f"the ids of {key} differ"
        wanted |= {(key, code) for code in lost_by_search(tokenizer, variables)}
    assert set(by_row(report)) == wanted


def lost_by_search(tokenizer, variables):
    """What the rendering lacks. The conversations' words are distinct enough to be searched for."""
    lost, messages = set(), variables["conversation"]
    text = tokenizer.apply_chat_template(**variables, tokenize=False)

    def is_kept_as_last(words, index):
        start = variables | {"conversation": messages[: index + 1]}
        return words in text or words in tokenizer.apply_chat_template(**start, tokenize=False)

    for index, message in enumerate(messages):
        thought, _, content = message["content"].rpartition("</think>")
        thought = message.get("thinking") or thought.removeprefix("<think>").strip()
        words = "".join(each if each.isalnum() else " " for each in content).split()
        if "tool_calls" in message:
            lost |= set() if is_kept_as_last(content, index) else {"CONTENT_DROPPED"}
        elif not all(word in text for word in words) or (words == ["rain", "0"] and text.count("rain") < 2):
            lost.add("CONTENT_DROPPED")
        for call in message.get("tool_calls", ()):
            city = call["function"]["arguments"]["city"]
            if text.count(city) <= sum(city in each["content"] and "Will it" in text for each in messages):
                lost.add("TOOL_CALL_DROPPED")
        if not is_kept_as_last(thought, index):
            lost.add("REASONING_DROPPED")
    if variables.get("tools") and "The forecast." not in text:
        lost.add("TOOLS_DROPPED")
    return lost


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(MODEL)


def test_a_dataset_in_memory_and_as_datasets_saves_it(tokenizer, tmp_path):
    template = tmp_path / "qwen3.jinja"
    template.write_text(TRL_TEMPLATES["qwen3"].read_text("utf-8"))
    rows = [{"messages": each["conversation"], "tools": each.get("tools")} for each in CONVERSATIONS.values()]
    expected = [
        tokenizer.apply_chat_template(row["messages"], row["tools"], chat_template=template.read_text())[
            "input_ids"
        ]
        for row in rows
    ]
    for mixed in (None, "use_json"):
        dataset = datasets.Dataset.from_list(rows, on_mixed_types=mixed)
        dataset.to_parquet(tmp_path / "data.parquet")
        dataset.save_to_disk(tmp_path / f"saved-{mixed}")
        for source in (dataset, tmp_path / "data.parquet", tmp_path / f"saved-{mixed}"):
            report, ids = audited(source, tokenizer=tokenizer, chat_template=template)
            assert (by_row(report), list(map(tokenizer.decode, ids))) == (
                [],
                list(map(tokenizer.decode, expected)),
            )


@pytest.mark.parametrize("mixed", [None, "use_json"])
def test_nulls_in_arguments_are_found_where_transformers_writes_them(mixed, tokenizer):
    rows = [calling({"city": "Lima"}), calling({"a": 1, "b": 2})]
    dataset = datasets.Dataset.from_list(rows, on_mixed_types=mixed)
    template = TRL_TEMPLATES["qwen2_5"]
    text = tokenizer.apply_chat_template(
        dataset[0]["messages"], chat_template=template.read_text("utf-8"), tokenize=False
    )
    codes = list(audit(dataset, tokenizer=tokenizer, chat_template=template)["finding_counts"])
    assert ('"a": null' in text, codes) == ((False, []) if mixed else (True, ["NULLS_FILLED_IN"]))


def pairs(form, texts):
    if form == "text":
        return [
            {"prompt": question, "chosen": " " + one, "rejected": " " + other}
            for question, one, other in texts
        ]
    whole = [
        {"chosen": talk("Hi", "Hello.", q, one), "rejected": talk("Hi", "Hello.", q, other)}
        for q, one, other in texts
    ]
    if form == "whole":
        return whole
    return [{"prompt": row["chosen"][:-1]} | {side: row[side][-1:] for side in row} for row in whole]


HEALTHY = [(f"What is {n} plus 1?", f"It is {'surely ' * n}{n + 1}.", f"It is {n}.") for n in range(7)]
LONG = "very " * 90


@pytest.fixture
def make_trainer(tokenizer, tmp_path):
    def make(kind, rows, evaluation=None, callbacks=None, is_streamed=False, tokenizer=tokenizer, **settings):
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_labels=1, **sizes)
        quiet = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
        defaults = {"max_length": 100, "per_device_train_batch_size": 3, "max_steps": 1}
        arguments = getattr(trl, f"{kind}Config")(str(tmp_path), **quiet, **defaults | settings)
        if kind == "Reward":
            models = {"model": transformers.LlamaForSequenceClassification(config)}
        else:
            models = {name: transformers.LlamaForCausalLM(config) for name in ("model", "ref_model")}
        dataset = datasets.Dataset.from_list(rows)
        return getattr(trl, f"{kind}Trainer")(
            **models,
            args=arguments,
            train_dataset=dataset.to_iterable_dataset() if is_streamed else dataset,
            eval_dataset=evaluation and datasets.Dataset.from_list(evaluation),
            processing_class=copy.deepcopy(tokenizer),
            callbacks=callbacks,
        )

    return make


@pytest.mark.parametrize("form", ["messages", "whole", "text"])
@pytest.mark.parametrize("kind", ["DPO", "KTO", "Reward"])
def test_healthy_preference_trainers_pass_with_no_keyword(kind, form, make_trainer, tokenizer):
    rows = pairs(form, HEALTHY)
    trainer = make_trainer(kind, rows)
    report = audit_trainer(trainer)
    assert (report.status, report["sample_count"]) == ("pass", 14), report.summary()
    assert getattr(trainer.data_collator, "max_length", 100) == 100
    # The raw rows get the very tokens that the trainer gave them.
    raw, ids = audited(rows, tokenizer=tokenizer)
    sides = ["completion_ids"] if kind == "KTO" else ["chosen_ids", "rejected_ids"]
    expected = [row.get("prompt_ids", []) + row[side] for row in trainer.train_dataset for side in sides]
    assert (raw["status"], sorted(ids)) == ("pass", sorted(expected))
    if form != "text":
        assert audit(trainer.train_dataset, tokenizer=tokenizer, max_length=100)


def test_a_dpo_trainers_faults_name_their_side(make_trainer):
    faulty = [
        ("Same?", "Yes.", "Yes."),
        (HEALTHY[0][0], HEALTHY[0][2], HEALTHY[0][1]),
        ("Long?", LONG + "yes.", LONG + "no."),
        ("Longer?", "No.", LONG),
        (LONG, "Yes.", "No."),
    ]
    report = audit_trainer(
        make_trainer("DPO", pairs("messages", HEALTHY + faulty), pairs("messages", HEALTHY[1:2]))
    )
    assert by_row(report) == [
        ("", "ROWS_DROPPED"),
        ("row-2/chosen", "EVAL_OVERLAP"),
        ("row-2/rejected", "EVAL_OVERLAP"),
        ("row-8/chosen", "SIDES_EQUAL"),
        ("row-9/chosen", "PAIR_REVERSED"),
        ("row-10/chosen", "SIDES_EQUAL_AFTER_CUT"),
        ("row-10/chosen", "ANSWER_CUT"),
        ("row-10/rejected", "ANSWER_CUT"),
        ("row-11/rejected", "ANSWER_CUT"),
    ]


def test_a_reward_trainers_faults(make_trainer):
    rows = pairs("whole", [*HEALTHY, ("Long?", LONG, "No.")])
    rows.append({"chosen": talk("Lima?", "Peru."), "rejected": talk("Quito?", "Chile.")})
    assert by_row(audit_trainer(make_trainer("Reward", rows))) == [
        ("", "ROWS_DROPPED"),
        ("row-8/chosen", "PROMPTS_DIFFER"),
    ]


@pytest.mark.parametrize(("kind", "codes"), [("Reward", []), ("DPO", ["EOS_NOT_TRAINED"])])
def test_only_a_model_that_generates_must_learn_to_stop(kind, codes, make_trainer, tokenizer):
    # To GPT-2 the markers of ChatML are ordinary text, so no answer ends in a token that stops the model.
    base = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    base.chat_template, base.pad_token = tokenizer.chat_template, base.eos_token
    trainer = make_trainer(kind, pairs("whole", HEALTHY), tokenizer=base, max_length=200)
    assert list(audit_trainer(trainer)["finding_counts"]) == codes


def test_rows_that_a_kto_trainer_drops_are_counted_or_named_as_unknown(make_trainer):
    rows = pairs("messages", [*HEALTHY, (LONG, "Yes.", "No.")])
    report = audit_trainer(make_trainer("KTO", rows))
    assert "ROWS_DROPPED (the trainer keeps no trace" in report.summary()
    report = audit_trainer(make_trainer("KTO", rows, loss_type="apo_zero_unpaired"))
    assert "the trainer dropped 2 rows" in report.summary()
    for trainer in (make_trainer("KTO", rows, max_length=None), make_trainer("DPO", rows[:-1])):
        assert "ROWS_DROPPED" not in audit_trainer(trainer).summary()


def test_a_kto_trainers_faults(make_trainer):
    answers = [("Peru.", True), ("Chile.", False), ("Peru.", False), (LONG, False)]
    rows = [
        {"prompt": talk("Lima?"), "completion": [say("assistant", text)], "label": label}
        for text, label in answers
    ]
    report = audit_trainer(make_trainer("KTO", rows))
    assert sorted(report["finding_counts"]) == ["ANSWER_CUT", "PAIR_REVERSED"]
    assert report["examples"]["ANSWER_CUT"][0]["side"] == "undesirable"


@pytest.mark.parametrize(("kind", "form"), [("DPO", "messages"), ("DPO", "text"), ("Reward", "whole")])
def test_the_callback_stops_a_preference_run(kind, form, make_trainer):
    rows = pairs(form, [*HEALTHY, ("Same?", "Yes.", "Yes.")])
    with pytest.raises(AuditFailed) as stopped:
        make_trainer(kind, rows, callbacks=[AuditCallback()]).train()
    assert by_row(stopped.value.report) == [("row-8/chosen", "SIDES_EQUAL")]


@pytest.mark.parametrize("kind", ["DPO", "KTO"])
def test_a_context_below_max_length_is_a_limit_too(kind, make_trainer):
    trainer = make_trainer(kind, pairs("messages", HEALTHY))
    trainer.model.config.max_position_embeddings = 16
    report = audit_trainer(trainer)
    assert list(report["finding_counts"]) == ["SOURCE_TOO_LONG"]
    assert "context of 16" in report.summary()


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_reward_trainers_plain_text_passes_streamed_and_under_the_callback(is_streamed, make_trainer):
    callback = AuditCallback()
    trainer = make_trainer("Reward", pairs("text", HEALTHY), callbacks=[callback], is_streamed=is_streamed)
    assert audit_trainer(trainer)
    trainer.train()
    assert callback.report, callback.report.summary()


@pytest.mark.parametrize("broken_letter", ["", "\ufffd"])
def test_answers_that_were_cut_inside_a_letter(broken_letter, tokenizer):
    sentences = [
        "我们一起去公园散步。",
        "这个问题需要更详细的解释。",
        "我们需要再次检查数据。",
        "结果取决于条件。",
    ]
    pick = random.Random(0)
    answers = ["".join(pick.choices(sentences, k=pick.randint(1, 10))) for _ in range(300)]
    cut = [
        tokenizer.decode(tokenizer.encode(text)[:128]).replace("\ufffd", broken_letter) for text in answers
    ]
    trimmed = [text.rpartition("。")[0] + "。" for text in cut]
    for texts in (answers, [text[:-1] for text in answers], trimmed, cut):
        report = audit([{"messages": talk("Why?", text)} for text in texts], tokenizer=tokenizer)
        assert list(report["finding_counts"]) == ["ANSWER_CUT_AND_ENDED"] * (texts is cut), report.summary()
