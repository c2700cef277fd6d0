"""TRL's real `SFTTrainer`, with the SmolLM2 tokenizer and a tiny random model."""

import copy
import random
import re
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers
import trl

from json_regress_sft import AuditCallback, AuditFailed, Failure, audit, audit_trainer
from tests.integration.chat_templates import TRL_TEMPLATES, healthy_rows, small_vocabulary

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYOUTS = {
    "padded": {},
    "padded to a multiple": {"pad_to_multiple_of": 32},
    "packed": {"packing": True},
    "packed and padded": {"packing": True, "pad_to_multiple_of": 32},
    "padding-free": {"padding_free": True, "max_length": None},
}


def chat(number):
    turns = [
        (f"What is {number} plus {step}?", "It is " + "surely " * step + f"{number + step}.")
        for step in range(number % 3 + 1)
    ]
    return [
        {"role": role, "content": text}
        for turn in turns
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]


CHATS = datasets.Dataset.from_list([{"messages": chat(number)} for number in range(11)])


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(autouse=True)
def remember_vocabularies(monkeypatch, _vocabularies={}):  # noqa: B006
    """Learn each tokenizer's template once. That is most of the time that an audit of a few rows takes."""
    from json_regress_sft import plan

    def load(options):
        tokenizer = options.tokenizer
        key = tokenizer and (tokenizer.chat_template, str(tokenizer.special_tokens_map), len(tokenizer))
        if key not in _vocabularies:
            _vocabularies[key] = plan.load_vocabulary(options)
        return _vocabularies[key]

    monkeypatch.setattr("json_regress_sft.trainers.trainer.load_vocabulary", load)


@pytest.fixture
def make_trainer(tokenizer, tmp_path):
    def make(dataset=CHATS, collator=None, callbacks=None, evaluation=None, **settings):
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
        defaults = {
            "assistant_only_loss": True,
            "max_length": 160,
            "per_device_train_batch_size": 3,
            "max_steps": 2,
        }
        quiet = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
        arguments = trl.SFTConfig(str(tmp_path), **quiet, **defaults | settings)
        return trl.SFTTrainer(
            model,
            arguments,
            collator,
            dataset,
            evaluation,
            processing_class=copy.deepcopy(tokenizer),
            callbacks=callbacks,
        )

    return make


def terms_in_the_loss(trainer):
    """Count the logits that the model's own loss reaches, over the trainer's own batches."""
    model = transformers.LlamaForCausalLM(trainer.model.config)
    terms = 0
    for batch in trainer.get_train_dataloader():
        output = model(input_ids=batch["input_ids"], labels=batch["labels"])
        (gradient,) = torch.autograd.grad(output.loss, output.logits)
        terms += int(gradient.abs().sum(-1).count_nonzero())
    return terms


@pytest.mark.parametrize("layout", LAYOUTS)
def test_healthy_layouts(layout, make_trainer, tmp_path):
    trainer = make_trainer(**LAYOUTS[layout])
    trainer.train_dataset.save_to_disk(tmp_path / "saved")
    collated, saved = audit_trainer(trainer), audit(tmp_path / "saved", tokenizer=MODEL)
    assert (collated.status, saved.status, collated["checks_not_run"]) == ("pass", "pass", [])
    assert collated["prediction_targets"] == saved["prediction_targets"] == terms_in_the_loss(trainer)


def test_packing_with_every_token_trained(make_trainer):
    trainer = make_trainer(packing=True, assistant_only_loss=False)
    collated = audit_trainer(trainer, roles="all")
    saved = audit(trainer.train_dataset, tokenizer=trainer.processing_class, roles="all")
    assert (collated.status, saved.status) == ("pass", "pass")
    assert collated["prediction_targets"] == saved["prediction_targets"] == terms_in_the_loss(trainer)
    assert list(audit_trainer(trainer, roles="assistant")["finding_counts"]) == ["ROLE_POLICY_VIOLATION"]


def dataset_of(make_row):
    return datasets.Dataset.from_list([make_row(number) for number in range(11)])


COMPLETIONS = dataset_of(lambda number: {"prompt": chat(number)[:-1], "completion": chat(number)[-1:]})
TEXTS = dataset_of(lambda number: {"text": f"{number} is {'very ' * number}small."})
WHOLE = {"assistant_only_loss": False}
LOSSES = {
    "whole text": (CHATS, WHOLE),
    "assistant only": (CHATS, {}),
    "completion only": (COMPLETIONS, WHOLE),
    "prompt and completion": (COMPLETIONS, WHOLE | {"completion_only_loss": False}),
    "plain text": (TEXTS, WHOLE),
    "plain completion": (
        dataset_of(lambda number: {"prompt": f"{number} is", "completion": " small."}),
        WHOLE,
    ),
}
PACKINGS = {
    "padded": {},
    "padding-free": LAYOUTS["padding-free"],
    "bfd": {"packing": True},
    "bfd_split": {"packing": True, "packing_strategy": "bfd_split"},
    "wrapped": {"packing": True, "packing_strategy": "wrapped", "max_length": 37, "shuffle_dataset": True},
    "wrapped, flat": {"packing": True, "packing_strategy": "wrapped", "max_length": 37, "padding_free": True},
}


@pytest.mark.parametrize(
    ("loss", "packing"),
    [
        *((loss, packing) for loss in LOSSES for packing in ("padded", "wrapped")),
        ("whole text", "padding-free"),
        ("whole text", "bfd_split"),
        ("assistant only", "wrapped, flat"),
        ("completion only", "bfd"),
        ("plain text", "bfd"),
    ],
)
def test_a_healthy_configuration_needs_no_keyword(loss, packing, make_trainer):
    dataset, settings = LOSSES[loss]
    held_out = dataset.select(range(8, 11))
    trainer = make_trainer(dataset.select(range(8)), evaluation=held_out, **settings | PACKINGS[packing])
    report = audit_trainer(trainer)
    assert (report.status, report["findings"]) == ("pass", []), report.summary()
    assert "evaluation set was searched" in report.summary()


@pytest.mark.parametrize("loss", ["whole text", "plain completion"])
def test_the_callback_needs_no_keyword(loss, make_trainer):
    dataset, settings = LOSSES[loss]
    callback = AuditCallback()
    make_trainer(dataset, callbacks=[callback], max_steps=1, **settings).train()
    assert callback.report.status == "pass", callback.report.summary()


@pytest.mark.parametrize("packing", ["bfd", "wrapped"])
def test_overlap_with_the_trainers_evaluation_sets(packing, make_trainer):
    held_out = {"new": CHATS.select([9, 10]), "seen": CHATS.select([8, 4])}
    trainer = make_trainer(CHATS.select(range(8)), evaluation=held_out, **PACKINGS[packing])
    assert audit_trainer(trainer)["finding_counts"] == {"EVAL_OVERLAP": {"findings": 1, "samples": 1}}
    assert audit_trainer(trainer, overlap=None)


def test_truncation_that_leaves_no_answer(make_trainer):
    whole = audit_trainer(make_trainer(max_length=28, **WHOLE))
    assert (whole.status, whole["finding_counts"]["ONLY_PROMPT_TRAINED"]["samples"]) == ("fail", 11)
    long = [{"role": "user", "content": "Why? " * 200}, {"role": "assistant", "content": "So."}]
    report = audit_trainer(make_trainer(CHATS.add_item({"messages": long}), shuffle_dataset=True))
    assert (list(report["finding_counts"]), report["sample_count"]) == (["ROWS_DROPPED"], 11)
    assert "the trainer dropped 1 row in which" in report.summary()
    trainer = make_trainer()
    trainer.train_dataset = trainer.train_dataset.select([1, 2])
    assert audit_trainer(trainer)


def test_the_context_and_the_stop_tokens_are_the_models(make_trainer):
    trainer = make_trainer()
    trainer.model.config.max_position_embeddings = 70
    assert list(audit_trainer(trainer)["finding_counts"]) == ["SOURCE_TOO_LONG"]
    trainer = make_trainer()
    trainer.processing_class.eos_token = "<|endoftext|>"
    assert audit_trainer(trainer)
    trainer.model.generation_config.eos_token_id = 0
    report = audit_trainer(trainer)
    assert list(report["finding_counts"]) == ["TERMINATOR_DOES_NOT_STOP"]
    assert 'ends in "<|im_end|>", and generation stops only at "<|endoftext|>"' in report.summary()


def test_a_completion_mask_that_the_trainer_ignores(make_trainer):
    rows = make_trainer(COMPLETIONS, **WHOLE).train_dataset
    rows = rows.map(
        lambda row: {"completion_mask": [int(label != -100) for label in row["labels"]]},
        remove_columns=[name for name in rows.column_names if name != "input_ids"],
    )
    assert "ROLE_POLICY_VIOLATION" in audit_trainer(make_trainer(rows, **WHOLE))["finding_counts"]
    assert audit_trainer(make_trainer(rows, completion_only_loss=True, **WHOLE))


def test_a_fault_shows_through_wrapped_packing(make_trainer):
    trainer = make_trainer(**PACKINGS["wrapped"] | {"shuffle_dataset": False})
    trainer.train_dataset = trainer.train_dataset.map(
        lambda row: {"labels": [-100 if label == 2 else label for label in row["labels"]]}
    )
    assert audit_trainer(trainer)["finding_counts"]["END_OF_TURN_NOT_SUPERVISED"]["samples"] == 11


def test_plain_text_whose_eos_the_collator_masks(plain_trainer, tokenizer):
    rows = [tokenizer(row["text"] + tokenizer.eos_token) for row in TEXTS]
    masking = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    assert list(audit_trainer(plain_trainer(rows, masking))["finding_counts"]) == ["EOS_NOT_TRAINED"]
    assert audit_trainer(plain_trainer(rows, transformers.DataCollatorWithFlattening()))


@pytest.fixture
def pad_is_eos(make_trainer, tokenizer):
    """transformers' own collator masks every pad id, and SmolLM2's pad id ends its turns."""
    ids = [tokenizer.apply_chat_template(row["messages"])["input_ids"] for row in CHATS]
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    dataset = datasets.Dataset.from_dict({"input_ids": ids})
    settings = {"assistant_only_loss": False, "dataset_kwargs": {"skip_prepare_dataset": True}}
    return lambda **more: make_trainer(dataset, collator, **settings, **more)


def test_pad_is_eos_shows_only_through_the_collator(pad_is_eos):
    trainer = pad_is_eos()
    options = {"roles": "all", "accept": ["FIRST_TOKEN_NOT_PREDICTED"]}
    labelled = trainer.train_dataset.map(lambda row: {"labels": row["input_ids"]})
    assert audit(labelled, tokenizer=MODEL, **options).status == "pass"
    report = audit_trainer(trainer, **options)
    assert (report.status, report["finding_counts"]["END_OF_TURN_NOT_SUPERVISED"]["samples"]) == ("fail", 11)
    assert report["prediction_targets"] == terms_in_the_loss(trainer)


def test_the_callback_stops_a_run_before_its_first_step(pad_is_eos):
    trainer = pad_is_eos(callbacks=[AuditCallback(roles="all")])
    weights = copy.deepcopy(trainer.model.state_dict())
    with pytest.raises(AuditFailed, match="END_OF_TURN_NOT_SUPERVISED"):
        trainer.train()
    assert trainer.state.global_step == 0
    torch.testing.assert_close(trainer.model.state_dict(), weights, rtol=0, atol=0)


def test_the_callback_warns_on_review(make_trainer):
    trainer = make_trainer(callbacks=[AuditCallback()], max_length=48)
    with pytest.warns(UserWarning, match="REVIEW  sft audit"):
        trainer.train()
    assert trainer.state.global_step == 2


class Dropout:
    """A collator that draws from every generator, and counts its calls."""

    def __init__(self):
        self.inner = trl.trainer.sft_trainer.DataCollatorForLanguageModeling(2)
        self.calls = 0

    def __call__(self, features):
        self.calls += 1
        batch = self.inner(features)
        batch["input_ids"][:, 3] = (
            100 + random.randrange(50) + np.random.randint(50) + torch.randint(50, ()) + self.calls
        )
        return batch


@pytest.mark.parametrize("streamed", [False, True])
def test_an_audited_run_trains_exactly_as_one_that_is_not(streamed, make_trainer):
    def train(audited):
        callback = AuditCallback()
        dataset = CHATS.to_iterable_dataset() if streamed else CHATS
        trainer = make_trainer(dataset, Dropout(), [callback] * audited, max_length=None)
        if audited:
            fields = dict(vars(trainer))
            assert audit_trainer(trainer)["sample_count"] == (6 if streamed else 11)
            assert vars(trainer).keys() == fields.keys()
            assert all(getattr(trainer, name) is value for name, value in fields.items())
        trainer.train()
        assert bool(callback.report) == audited
        return trainer.model.state_dict(), random.random(), np.random.random(), torch.rand(1)

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


def test_a_plain_trainer_with_a_list_of_rows(make_trainer, tokenizer, tmp_path):
    prepared = make_trainer()
    rows = [row | {"note": "dropped by the trainer"} for row in prepared.train_dataset]
    before = copy.deepcopy(rows)
    arguments = transformers.TrainingArguments(str(tmp_path), use_cpu=True, report_to=[])
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    model = transformers.LlamaForCausalLM(prepared.model.config)
    trainer = transformers.Trainer(model, arguments, collator, rows, processing_class=tokenizer)
    assert audit_trainer(trainer).status == "pass"
    assert rows == before
    trainer.model.resize_token_embeddings(9000)
    assert "TOKEN_OUT_OF_VOCAB" in audit_trainer(trainer)["finding_counts"]
    trainer.train_dataset = None
    with pytest.raises(Failure, match="no train_dataset"):
        audit_trainer(trainer)


@pytest.fixture
def plain_trainer(make_trainer, tokenizer, tmp_path):
    prepared = make_trainer()

    def make(dataset, collator=None, kind=transformers.Trainer, model=None, **settings):
        arguments = transformers.TrainingArguments(str(tmp_path), use_cpu=True, report_to=[], **settings)
        collator = collator or transformers.DataCollatorForSeq2Seq(tokenizer)
        model = model or transformers.LlamaForCausalLM(prepared.model.config)
        return kind(model, arguments, collator, dataset, processing_class=tokenizer)

    make.rows = [{key: row[key] for key in ("input_ids", "labels")} for row in prepared.train_dataset]
    return make


ROW_KINDS = {
    "list": list,
    "torch": lambda rows: datasets.Dataset.from_list(rows).with_format("torch"),
    "hidden by the format": lambda rows: datasets.Dataset.from_list(rows).with_format("torch", ["input_ids"]),
}


@pytest.mark.parametrize("kind", ROW_KINDS.values(), ids=ROW_KINDS)
@pytest.mark.parametrize("column", ["labels", "completion_mask", "assistant_masks", "loss_mask"])
def test_a_mask_that_the_collator_throws_away(column, kind, plain_trainer, tokenizer):
    padding = copy.deepcopy(tokenizer)
    padding.pad_token = "<|endoftext|>"
    collator = transformers.DataCollatorForLanguageModeling(padding, mlm=False)
    row = plain_trainer.rows[0]
    mask = row["labels"] if column == "labels" else [int(label != -100) for label in row["labels"]]
    trainer = plain_trainer(kind([{"input_ids": row["input_ids"], column: mask}]), collator)
    assert "ROLE_POLICY_VIOLATION" in audit_trainer(trainer)["finding_counts"]
    assert audit_trainer(trainer, roles="all").status == "pass"
    trainer.add_callback(AuditCallback())
    with pytest.raises(AuditFailed):
        trainer.train()
    whole = row["input_ids"] if column == "labels" else [1] * len(mask)
    trainer = plain_trainer(kind([{"input_ids": row["input_ids"], column: whole}]), collator)
    assert audit_trainer(trainer).status == "pass"


@pytest.mark.parametrize(
    ("column", "is_hidden"), [("completion_mask", True), ("assistant_masks", False), ("loss_mask", False)]
)
def test_a_mask_that_trl_does_not_apply(column, is_hidden, plain_trainer, make_trainer):
    def trainer(make_mask):
        rows = datasets.Dataset.from_list(
            [row | {"labels": row["input_ids"], column: make_mask(row)} for row in plain_trainer.rows]
        )
        return make_trainer(rows.with_format(None, ["input_ids", "labels"]) if is_hidden else rows, **WHOLE)

    report = audit_trainer(trainer(lambda row: [int(label != -100) for label in row["labels"]]))
    assert report.status == "fail" and column in report["examples"]["ROLE_POLICY_VIOLATION"][0]["message"]
    assert audit_trainer(trainer(lambda row: [1] * len(row["labels"])))


def test_a_null_mask_is_an_absent_one(plain_trainer, make_trainer):
    rows = [{"input_ids": row["input_ids"], "completion_mask": None} for row in plain_trainer.rows]
    assert audit_trainer(make_trainer(datasets.Dataset.from_list(rows), **WHOLE))


def test_labels_that_mask_only_left_padding_need_a_stated_policy(plain_trainer, make_trainer, tokenizer):
    ids, pads = plain_trainer.rows[0]["input_ids"], 60
    row = {
        "input_ids": [tokenizer.pad_token_id] * pads + ids,
        "attention_mask": [0] * pads + [1] * len(ids),
        "labels": [-100] * pads + ids,
    }
    trainer = make_trainer(datasets.Dataset.from_list([row]), **WHOLE)
    report = audit_trainer(trainer)
    assert report.status == "fail" and "mask only the padding on the left" in report.summary()
    assert audit_trainer(trainer, roles="all")


def test_a_mask_of_plain_text_that_the_collator_throws_away(plain_trainer, tokenizer):
    ids = tokenizer("Question: 1 + 1? Answer: 2")["input_ids"]
    rows = [{"input_ids": ids, "labels": [-100] * 4 + ids[4:]}]
    report = audit_trainer(
        plain_trainer(rows, transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False))
    )
    assert report.status == "fail" and "the collator replaces them" in report.summary()


@pytest.mark.parametrize("start", ["", "{{ eos_token }}"], ids=["no BOS", "a BOS that is the EOS"])
@pytest.mark.parametrize("ends_with_eos", [False, True])
def test_markers_that_are_not_in_the_vocabulary(ends_with_eos, start, plain_trainer, tokenizer):
    base = copy.deepcopy(tokenizer)
    base.bos_token = base.eos_token
    base.chat_template = start + tokenizer.chat_template.replace("<|im_", "<|turn_")
    base.pad_token = "<|endoftext|>"
    ending = [base.eos_token_id] if ends_with_eos else []
    rows = [{"input_ids": base.apply_chat_template(chat(1), return_dict=False) + ending}]
    trainer = plain_trainer(rows, transformers.DataCollatorForLanguageModeling(base, mlm=False))
    trainer.processing_class = base
    report = audit_trainer(trainer)
    assert list(report["finding_counts"]) == ([] if ends_with_eos else ["EOS_NOT_TRAINED"]), report.summary()
    saved = [{**rows[0], "labels": rows[0]["input_ids"]}]
    assert audit(saved, tokenizer=base, roles="all", unpacked=True).status == report.status
    assert "EOS_NOT_TRAINED" in audit([{"messages": chat(1)}], tokenizer=base)["finding_counts"]


@pytest.mark.parametrize("ending", ["<|endoftext|>", ""])
@pytest.mark.parametrize("is_chat", [False, True])
def test_wrapped_texts_whose_bos_is_the_eos(is_chat, ending, make_trainer, tokenizer):
    base = copy.deepcopy(tokenizer)
    base.bos_token = base.eos_token = "<|endoftext|>"
    base.chat_template = "{{ bos_token }}" + tokenizer.chat_template
    texts = [
        base.apply_chat_template(chat(n), tokenize=False) if is_chat else f"{base.bos_token}It is {n} now."
        for n in range(7)
    ]
    rows = datasets.Dataset.from_list([{"input_ids": base(text + ending)["input_ids"]} for text in texts])
    trainer = make_trainer(
        rows, assistant_only_loss=False, packing=True, packing_strategy="wrapped", max_length=32
    )
    trainer.processing_class = base
    trainer.model.generation_config.eos_token_id = tokenizer.eos_token_id
    report = audit_trainer(trainer)
    assert report["sample_count"] == len(texts)
    assert list(report["finding_counts"]) == ([] if ending or is_chat else ["EOS_NOT_TRAINED"]), (
        report.summary()
    )


def test_collated_rows_are_not_masked_again_by_their_seq_lengths(plain_trainer):
    ids = plain_trainer.rows[0]["input_ids"]
    row = {"input_ids": ids * 2, "labels": ids * 2, "seq_lengths": [len(ids)] * 2}
    trainer = plain_trainer([row], transformers.default_data_collator, remove_unused_columns=False)
    assert "PACKING_CROSS_SOURCE_TARGET" in audit_trainer(trainer, roles="all")["finding_counts"]


@pytest.mark.parametrize(("workers", "status"), [(0, "pass"), (2, "fail")])
def test_a_stream_is_read_as_the_workers_of_the_run_will_read_it(workers, status, plain_trainer):
    good = plain_trainer.rows[0]
    rows = datasets.Dataset.from_list([good] * 4 + [good | {"labels": good["input_ids"]}] * 4)
    settings = {"max_steps": 2, "per_device_train_batch_size": 2, "dataloader_num_workers": workers}
    report = audit_trainer(plain_trainer(rows.to_iterable_dataset(num_shards=2), **settings))
    assert (report.status, report["sample_count"]) == (status, 4)


def test_shift_labels_are_the_labels_that_the_loss_uses(plain_trainer, tokenizer):
    def collate(features):
        batch = transformers.DataCollatorForSeq2Seq(tokenizer)(features)
        return {
            **batch,
            "shift_labels": torch.nn.functional.pad(batch["input_ids"][:, 1:], (0, 1), value=-100),
        }

    trainer = plain_trainer(plain_trainer.rows, collate)
    with pytest.raises(Failure, match="shift_labels"):
        audit_trainer(trainer)
    assert (
        "ROLE_POLICY_VIOLATION" in audit_trainer(trainer, contract="causal-lm-shifted-v1")["finding_counts"]
    )


def test_a_trainer_that_the_audit_would_misjudge_is_refused(plain_trainer):
    class OwnLoader(transformers.Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(self.train_dataset)

    with pytest.raises(Failure, match="AuditCallback"):
        audit_trainer(plain_trainer(plain_trainer.rows, kind=OwnLoader))
    config = transformers.T5Config(vocab_size=8, d_model=8, d_ff=8, d_kv=8, num_layers=1, num_heads=1)
    with pytest.raises(Failure, match="has an encoder"):
        audit_trainer(
            plain_trainer(plain_trainer.rows, model=transformers.T5ForConditionalGeneration(config))
        )


def test_a_dataset_is_read_as_its_format_shows_it(plain_trainer):
    dataset = datasets.Dataset.from_list(plain_trainer.rows)
    assert audit(dataset.with_format("torch", ["input_ids"], output_all_columns=True))["sample_count"] == 11
    with pytest.raises(Failure, match="there is no labels"):
        audit(dataset.with_format("torch", ["input_ids"]))
    with pytest.raises(Failure, match=r"DataFrame.*pyarrow\.table"):
        audit(dataset.to_pandas())
    with pytest.raises(Failure, match="holds splits"):
        audit(datasets.IterableDatasetDict(train=dataset.to_iterable_dataset()))


def test_padding_that_only_a_whole_batch_gets_is_seen(plain_trainer, tokenizer):
    def pad(columns):
        padded = tokenizer.pad({"input_ids": columns["input_ids"]}, return_tensors="pt")
        return {**padded, "labels": padded["input_ids"]}

    rows = datasets.Dataset.from_list(plain_trainer.rows).with_transform(pad)
    trainer = plain_trainer(rows, transformers.default_data_collator)
    assert "PADDING_SUPERVISED" in audit_trainer(trainer, roles="all")["finding_counts"]

    class OwnLoader(transformers.Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(rows, 3, collate_fn=transformers.default_data_collator)

    trainer = plain_trainer(rows, kind=OwnLoader, per_device_train_batch_size=1)
    trainer.add_callback(AuditCallback(roles="all"))
    with pytest.raises(AuditFailed, match="PADDING_SUPERVISED"):
        trainer.train()


@pytest.mark.parametrize("shape", [(1, -1), (-1,)])
def test_positions_that_the_model_broadcasts(shape, plain_trainer, tokenizer):
    def with_positions(*shape):
        def collate(features):
            batch = transformers.DataCollatorForSeq2Seq(tokenizer)(features)
            return {**batch, "position_ids": torch.arange(batch["input_ids"].shape[1]).reshape(shape)}

        return plain_trainer(plain_trainer.rows, collate)

    report = audit_trainer(with_positions(*shape))
    assert (report.status, report["layout"]["sources"]) == ("pass", {"position_ids": 11})
    with pytest.raises(Failure, match="position_ids has more axes"):
        audit_trainer(with_positions(1, 1, -1))


def test_a_loss_that_does_not_shift_needs_the_shifted_contract(plain_trainer, tokenizer):
    sizes = {"d_model": 8, "decoder_layers": 1, "decoder_attention_heads": 1, "decoder_ffn_dim": 8}
    bart = transformers.BartForCausalLM(transformers.BartConfig(vocab_size=len(tokenizer), **sizes))
    rows, contract = plain_trainer.rows, "causal-lm-shifted-v1"
    shifted = [row | {"labels": [*row["labels"][1:], -100]} for row in rows]
    for options in ({}, {"contract": "causal-lm-unshifted-v1"}):
        with pytest.raises(Failure, match=f"BartForCausalLM does not shift.*{contract}"):
            audit_trainer(plain_trainer(rows, model=bart), **options)
    assert audit_trainer(plain_trainer(rows, model=bart), contract=contract).status == "fail"
    assert audit_trainer(plain_trainer(shifted, model=bart), contract=contract).status == "pass"
    assert audit_trainer(plain_trainer(rows, model=bart, label_smoothing_factor=0.1)).status == "pass"
    with pytest.raises(Failure, match="LlamaForCausalLM shifts the labels itself"):
        audit_trainer(plain_trainer(shifted), contract=contract)
    trainer = plain_trainer(rows, model=bart)
    trainer.add_callback(AuditCallback())
    with pytest.raises(Failure, match="does not shift"):
        trainer.train()


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("BertForMaskedLM", "is a masked language model"),
        ("BertForTokenClassification", "does not predict the next token"),
        ("BertLMHeadModel", "attends to later tokens"),
    ],
)
def test_a_model_that_is_not_causal_is_refused(kind, cause, plain_trainer):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = type("Mine", (getattr(transformers, kind),), {"__module__": __name__})(
        transformers.BertConfig(**sizes)
    )
    with pytest.raises(Failure, match=cause):
        audit_trainer(plain_trainer(plain_trainer.rows, model=model))


def test_every_causal_model_of_transformers_whose_loss_does_not_shift_is_known():
    from transformers.models.auto import configuration_auto, modeling_auto

    from json_regress_sft.trainers.models import LOSS_DOES_NOT_SHIFT

    found = set()
    for model_type, name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
        module = configuration_auto.model_type_to_module_name(model_type)
        path = Path(transformers.__file__).parent / "models" / module / f"modeling_{module}.py"
        source = path.read_text("utf-8") if path.exists() else ""
        body = source.partition(f"\nclass {name}(")[2].partition("\nclass ")[0]
        code = re.sub(r'(?s)""".*?"""|#[^\n]*', "", body)
        if re.search("CrossEntropyLoss|cross_entropy|nll_loss", code) and not re.search(
            "shift_?l|shifted_", code
        ):
            found.add(model_type)
    assert "bart" in found
    assert found - {"musicgen", "musicgen_melody"} <= LOSS_DOES_NOT_SHIFT


@pytest.mark.parametrize("completion_only", [None, False])
@pytest.mark.parametrize("packing", ["padded", "bfd", "bfd_split"])
def test_a_completion_that_loses_its_eos_is_reported_under_any_loss(completion_only, packing, make_trainer):
    rows = [{"prompt": f"What follows {n}?", "completion": f" It is {n + 1}."} for n in range(4)]
    settings = {"assistant_only_loss": False, "completion_only_loss": completion_only} | PACKINGS[packing]
    assert audit_trainer(make_trainer(datasets.Dataset.from_list(rows), **settings))
    rows.append({"prompt": "Say more.", "completion": " more" * 300})
    report = audit_trainer(make_trainer(datasets.Dataset.from_list(rows), **settings))
    assert list(report["finding_counts"]) == ["EOS_NOT_TRAINED"]


@pytest.mark.parametrize("completion_only", [None, False])
@pytest.mark.parametrize("packing", ["padded", "bfd"])
@pytest.mark.parametrize("blank", ["", " ", "\n"])
def test_a_blank_completion_is_reported_or_named_as_not_run(blank, completion_only, packing, make_trainer):
    rows = [{"prompt": "What follows 1?", "completion": text} for text in (" It is 2.", blank)]
    settings = WHOLE | {"completion_only_loss": completion_only} | PACKINGS[packing]
    report = audit_trainer(make_trainer(datasets.Dataset.from_list(rows), **settings))
    is_hidden = (completion_only, packing) == (False, "bfd")
    assert list(report["finding_counts"]) == ([] if is_hidden else ["EMPTY_COMPLETION"])
    assert ("EMPTY_COMPLETION" in report["checks_not_run"]) == is_hidden


@pytest.mark.parametrize("family", ["glm4moe", "glm4_7", "glm5"])
@pytest.mark.parametrize(("name", "marker"), [("multi", "<|user|>"), ("call", "<|observation|>")])
def test_the_marker_that_ends_a_glm_answer_must_stop_the_model(family, name, marker, plain_trainer, tmp_path):
    template = TRL_TEMPLATES[f"{family}_training"].read_text("utf-8")
    row = healthy_rows(tmp_path, template, small_vocabulary())[name]
    glm = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    # TRL trains with its own template, and leaves the model's on the tokenizer.
    glm.chat_template = TRL_TEMPLATES[family].read_text("utf-8")
    trainer = plain_trainer([row], transformers.DataCollatorForSeq2Seq(glm))
    trainer.processing_class = glm
    trainer.model.generation_config.eos_token_id = [glm.eos_token_id]
    assert list(audit_trainer(trainer)["finding_counts"]) == ["TERMINATOR_DOES_NOT_STOP"]
    trainer.model.generation_config.eos_token_id.append(glm.convert_tokens_to_ids(marker))
    assert audit_trainer(trainer)


@pytest.mark.parametrize(
    ("family", "last", "call"),
    [("glm4moe", "<|user|>", "<|observation|>"), ("gptoss", "<|return|>", "<|call|>")],
)
def test_the_end_of_an_earlier_call_must_stop_the_model(family, last, call, plain_trainer, tmp_path):
    template = TRL_TEMPLATES[f"{family}_training"].read_text("utf-8")
    row = healthy_rows(tmp_path, template, small_vocabulary())["tool"]
    own = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    trainer = plain_trainer([row], transformers.DataCollatorForSeq2Seq(own))
    trainer.processing_class = own
    trainer.model.generation_config.eos_token_id = [own.convert_tokens_to_ids(last)]
    assert f'the answer ends in "{call}", and generation stops only at' in audit_trainer(trainer).summary()
    trainer.model.generation_config.eos_token_id.append(own.convert_tokens_to_ids(call))
    assert audit_trainer(trainer)


def test_the_callback_reports_a_completion_that_loses_its_eos_under_a_loss_on_all_text(make_trainer):
    rows = [{"prompt": "Say more.", "completion": " more" * size} for size in (1, 2, 3, 300)]
    settings = {"assistant_only_loss": False, "completion_only_loss": False, "max_steps": 1}
    callback = AuditCallback()
    make_trainer(datasets.Dataset.from_list(rows[:3]), callbacks=[callback], **settings).train()
    assert callback.report
    with pytest.warns(UserWarning, match="EOS_NOT_TRAINED"):
        make_trainer(datasets.Dataset.from_list(rows), callbacks=[AuditCallback()], **settings).train()


def test_a_streamed_completion_that_loses_its_eos_is_reported(make_trainer):
    rows = [{"prompt": "Say more.", "completion": " more" * size} for size in (1, 2, 3, 300)]
    stream = datasets.Dataset.from_list(rows).to_iterable_dataset()
    trainer = make_trainer(stream, assistant_only_loss=False, completion_only_loss=False, max_steps=4)
    assert list(audit_trainer(trainer)["finding_counts"]) == ["EOS_NOT_TRAINED"]


@pytest.mark.parametrize("is_streamed", [True, False])
def test_a_plain_corpus_may_have_long_texts(is_streamed, make_trainer):
    corpus = datasets.Dataset.from_list([{"text": "Say" + " more" * size} for size in (1, 2, 3, 300)])
    settings = {"assistant_only_loss": False, "completion_only_loss": False}
    if is_streamed:
        trainer = make_trainer(corpus.to_iterable_dataset(), max_steps=4, **settings)
    else:
        trainer = make_trainer(corpus, packing=True, packing_strategy="bfd_split", **WHOLE)
    report = audit_trainer(trainer)
    assert report, report.summary()


@pytest.mark.parametrize("completion_only", [None, False])
def test_the_callback_tells_a_corpus_from_completions_by_its_columns(completion_only, make_trainer):
    corpus = datasets.Dataset.from_list([{"text": "Say" + " more" * size} for size in (1, 2, 3, 300)])
    callback = AuditCallback()
    make_trainer(corpus, callbacks=[callback], completion_only_loss=completion_only, **WHOLE).train()
    assert callback.report, callback.report.summary()


@pytest.mark.parametrize("max_steps", [2, 50])
@pytest.mark.parametrize("settings", [{}, {"shuffle_dataset": True}, {"dataloader_num_workers": 2}])
def test_only_neighbours_of_a_wrapped_stream_are_joined(settings, max_steps, make_trainer):
    settings = PACKINGS["wrapped"] | {"shuffle_dataset": False, "max_steps": max_steps} | settings
    report = audit_trainer(make_trainer(CHATS.to_iterable_dataset(num_shards=4), **settings))
    assert report, report.summary()
    if max_steps == 50:
        assert report["sample_count"] == len(CHATS)


@pytest.mark.parametrize(("place", "max_steps"), [(11, 50), (0, 1)])
def test_the_last_conversation_that_a_wrapped_stream_reaches_is_audited(place, max_steps, make_trainer):
    rows = list(CHATS)
    empty = [{"role": "user", "content": "Why? " * 80}, {"role": "assistant", "content": ""}]
    rows.insert(place, {"messages": empty})
    settings = PACKINGS["wrapped"] | {"shuffle_dataset": False, "max_steps": max_steps}
    report = audit_trainer(make_trainer(datasets.Dataset.from_list(rows).to_iterable_dataset(), **settings))
    assert (list(report["finding_counts"]), report["sample_count"]) == (["EMPTY_ANSWER"], place + 1)
