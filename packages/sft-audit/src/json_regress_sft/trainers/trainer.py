"""Auditing the batches that a transformers trainer's own collator makes."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from json_regress.plugin import Failure, Report
from json_regress_sft.api import audit_report, executor_for, read_options
from json_regress_sft.auditing.engine import run_audit
from json_regress_sft.contract import SHIFTED
from json_regress_sft.data import Dataset
from json_regress_sft.data.records import read_objects
from json_regress_sft.data.rows import IDS, LABELS, TOKENS_ONLY, Needs, Piece, Rows
from json_regress_sft.options import Options
from json_regress_sft.plan import Plan, TrainerSetup, load_vocabulary, make_plan
from json_regress_sft.trainers import models, policy, preference, wrapped
from json_regress_sft.trainers.collating import (
    Loading,
    collated_rows,
    columns_of,
    given_rows,
    loading_of,
    same_random_numbers,
)

_NEEDS = Needs([(IDS,), (LABELS,)])
_ROWS_TO_SEE_THE_LOSS = 128
_LOADER_METHODS = ("get_train_dataloader", "_get_dataloader")


class TrainingRun(NamedTuple):
    """What is known of a training run."""

    training: Loading
    arguments: Any
    tokenizer: Any
    model: Any
    completion_only: bool | None
    given_dataset: Any
    """The training set before its unused columns were removed, where that is known."""
    evaluation: list[Loading] | None = None
    """None if it cannot be seen."""
    uses_model_loss: bool = False
    """The trainer is known to have no loss of its own."""

    @property
    def packs(self) -> bool:
        return policy.is_trl(self.arguments) and bool(self.arguments.packing)


class AuditFailed(Exception):
    """The audit stopped a training run. The message is the report's summary."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return self.report.summary()


def audit_trainer(trainer: Any, **options: Any) -> Report:
    """Audit a trainer's training set as its collator will hand it to the model.

    The policy, the packing, the context length, the stop tokens and the evaluation set are read from
    the trainer. Neither the trainer nor any random number generator is changed.

    Args:
        trainer: A transformers `Trainer` of a causal language model, or a subclass such as TRL's.
            TRL's DPO, KTO and reward trainers are audited as preference data.
        **options: The keywords of `audit`. Each one overrides what the trainer says.

    Returns:
        The report, which is true only on a pass. A trainer that cannot be audited raises `Failure`.

    Example:
        report = audit_trainer(trainer)
        assert report, report.summary()
    """
    if trainer.train_dataset is None:
        raise Failure("usage_error", "the trainer has no train_dataset")
    if has_own_loader(trainer):
        raise Failure("usage_error", "the trainer makes its own loader, which only AuditCallback can see")
    held_out = trainer.eval_dataset
    evaluation = held_out.values() if isinstance(held_out, Mapping) else [held_out]
    has_own_loss = getattr(trainer, "compute_loss_func", None)
    run = TrainingRun(
        training=loading_of(trainer, trainer.train_dataset),
        arguments=trainer.args,
        tokenizer=trainer.processing_class,
        model=trainer.model,
        completion_only=getattr(trainer, "completion_only_loss", None),
        given_dataset=trainer.train_dataset,
        evaluation=[loading_of(trainer, dataset) for dataset in evaluation if dataset is not None],
        uses_model_loss=trainer.compute_loss.__module__.startswith("transformers.") and not has_own_loss,
    )
    return audit_run(run, options)


def has_own_loader(trainer: Any) -> bool:
    """Whether the trainer may load something other than its `train_dataset`."""
    makers = filter(None, (getattr(trainer, name, None) for name in _LOADER_METHODS))
    return not all(maker.__module__.startswith("transformers.") for maker in makers)


def audit_run(run: TrainingRun, keywords: Mapping[str, Any]) -> Report:
    """Audit a run's batches under the policy that its trainer states, unless the keywords give another."""
    if kind := preference.kind_of(run.arguments):
        with same_random_numbers():
            return _audit_preferences(kind, run, keywords)
    models.require_causal(run.model)
    with same_random_numbers():
        options, setup, notes = _read_settings(run, keywords)
        vocabulary = load_vocabulary(options)
        if vocabulary.tokenizer and vocabulary.tokenizer.settings.templates and not vocabulary.grammar:
            # Under a template that is not understood, a chat cannot be told from plain text.
            setup = dataclasses.replace(setup, takes_plain_text=False)
        plan = make_plan(options, None, vocabulary, trainer=setup)
        if "overlap" not in keywords:
            evaluation, note = _evaluation_set(run, plan)
            options = msgspec.structs.replace(options, overlap=evaluation)
            if note:
                notes.append(note)
        with executor_for(options) as executor:
            dataset = _training_set(run, plan, notes)
            return audit_report(run_audit(dataset, options, vocabulary, executor, trainer=setup))


def _audit_preferences(kind: preference.Kind, run: TrainingRun, keywords: Mapping[str, Any]) -> Report:
    model, length = run.model, preference.cut_length(run.training.collator)
    defaults = {"tokenizer": run.tokenizer, "vocab_size": _vocab_size(model), "max_length": length}
    options = read_options({**defaults, **keywords})
    vocabulary = load_vocabulary(options)
    plan = make_plan(options, None, vocabulary)
    generates = kind != "Reward"
    setup = TrainerSetup(
        takes_plain_text=preference.is_plain_text(kind, run.training, run.given_dataset, model, plan),
        context_length=policy.context_length(model),
        generates=generates,
        stop_ids=policy.stop_ids(model, run.tokenizer) if generates else None,
        dropped_rows=preference.dropped_rows(kind, run.arguments, run.given_dataset),
    )
    notes = _reading_notes(run)
    if kind == "KTO":
        notes.append("the KTO trainer shuffles its rows, so their numbers are not those of the dataset")
    if setup.takes_plain_text:
        notes.append("the rows are plain text, to which the trainer applies no chat template")
    held_out = [each for each in run.evaluation or () if _has_known_rows(each.dataset)]
    if held_out and "overlap" not in keywords:
        options = msgspec.structs.replace(options, overlap=preference.as_dataset(kind, held_out, model))
        notes.append("the trainer's evaluation set was searched for overlap")
    dataset = preference.as_dataset(kind, [run.training], model, _batch_count(run), notes)
    with executor_for(options) as executor:
        return audit_report(run_audit(dataset, options, vocabulary, executor, trainer=setup))


def _read_settings(run: TrainingRun, keywords: Mapping[str, Any]) -> tuple[Options, TrainerSetup, list[str]]:
    """The options with the trainer's defaults, what else it tells, and notes on where they came from."""
    arguments, collator = run.arguments, run.training.collator
    tokenizer = run.tokenizer or getattr(policy.inner_collator(collator), "tokenizer", None)
    is_trl = policy.is_trl(arguments)
    takes_text = is_trl or policy.copies_ids(collator)
    defaults = {
        "tokenizer": tokenizer,
        "vocab_size": _vocab_size(run.model),
        "unpacked": takes_text and (not run.packs or policy.is_wrapped(arguments, run.packs)),
    }
    options = read_options({**defaults, **keywords})
    notes = []
    lost_mask = None
    if options.roles is None:
        first_rows = itertools.islice(
            collated_rows(run.training, run.model, _batch_count(run)), _ROWS_TO_SEE_THE_LOSS
        )
        given = given_rows(run.training._replace(dataset=run.given_dataset), _ROWS_TO_SEE_THE_LOSS)
        loss = policy.read_loss(arguments, given, collator, run.completion_only, first_rows)
        options = msgspec.structs.replace(options, roles=loss.roles)
        notes.append(f"the policy is {','.join(loss.roles)}, since {loss.reason}")
        lost_mask = loss.reason if loss.loses_mask else None
        if loss.roles == ("all",) and run.packs:
            notes.append(
                "packing drops every mask column unseen: if the rows had a completion_mask, "
                "set completion_only_loss=True, and if they had a loss_mask, put it in their labels"
            )
    if is_trl and policy.may_hide_completions(arguments):
        notes.append(
            "packing has dropped the columns, so completion_only_loss=False says that plain texts are "
            "prompts and completions: leave it unset for a corpus, on which it has no effect"
        )
    context = policy.context_length(run.model)
    if context and policy.is_wrapped(arguments, run.packs) and arguments.max_length <= context:
        # The model sees the rows, which fit, and never a whole conversation.
        context = None
    empty_completions: int | None = 0
    if is_trl:
        eos = getattr(getattr(tokenizer, "tokenizer", tokenizer), "eos_token", None) or ""
        empty_completions = policy.empty_completions(arguments, run.given_dataset, run.completion_only, eos)
    setup = TrainerSetup(
        takes_plain_text=takes_text and bool({"all", "text"} & set(options.roles or ())),
        has_completions=is_trl and policy.has_completions(arguments, columns_of(run.given_dataset)),
        empty_completions=empty_completions,
        lost_mask=lost_mask,
        context_length=context,
        stop_ids=policy.stop_ids(run.model, tokenizer),
        dropped_rows=policy.dropped_rows(arguments, run.given_dataset),
        is_collated=True,
    )
    return options, setup, notes


def _batch_count(run: TrainingRun) -> int | None:
    """How many batches the run takes of a dataset that has no length."""
    if hasattr(run.training.dataset, "__len__"):
        return None
    arguments = run.arguments
    return int(max(arguments.max_steps, 0) * arguments.gradient_accumulation_steps * arguments.world_size)


def _reading_notes(run: TrainingRun) -> list[str]:
    size, count = run.training.batch_size, _batch_count(run)
    own = [f"the trainer's collator made the rows, from the training set in order and {size} at a time"]
    if count is not None:
        own.append(
            f"the dataset has no length, so it was read to its end or for the {count * size:,} samples "
            "that max_steps takes"
        )
    return own


def _training_set(run: TrainingRun, plan: Plan, notes: list[str]) -> Dataset:
    own, count, contract = _reading_notes(run), _batch_count(run), plan.options.contract
    is_wrapped = policy.is_wrapped(run.arguments, run.packs)
    if is_wrapped:
        own.append(
            "wrapped packing is meant: it cuts rows anywhere, and lets their conversations see each other. "
            "The rows were joined again, so the samples and counts are those of the conversations"
        )

    def check(batch: Mapping[str, Any]) -> None:
        if batch.get("shift_labels") is None:
            models.require_contract(run.model, run.arguments, contract, run.uses_model_loss)
        elif contract != SHIFTED:
            cause = f"the collator gives shift_labels, which the loss uses: pass contract={SHIFTED!r}"
            raise Failure("usage_error", cause)

    def read(batch_tokens: int) -> Iterator[Rows]:
        if is_wrapped:
            # A distributed run's loader may have only every nth row of a stream.
            loading = run.training if count is None else run.training._replace(dataset=run.given_dataset)
            rows: Iterator[Any] = wrapped.conversations(loading, run.model, plan, count, check)
        else:
            rows = collated_rows(run.training, run.model, count, check)
        return read_objects(rows, _NEEDS, "collated row", batch_tokens)

    return Dataset(["collator"], [Piece(0, 0, read)], assumptions=own + notes)


def _evaluation_set(run: TrainingRun, plan: Plan) -> tuple[Dataset | None, str | None]:
    """The trainer's evaluation sets as one dataset for `overlap`, and a note of what became of them."""
    if run.evaluation is None:
        has_one = getattr(run.arguments, "eval_strategy", "no") != "no"
        note = "the callback does not read the evaluation set: pass it as overlap" if has_one else None
        return None, note
    if not run.evaluation:
        return None, None
    # A trainer may evaluate in its own way, on rows that are not tokenized.
    if not all(_has_known_rows(each.dataset) and _is_tokenized(each.dataset) for each in run.evaluation):
        return None, "the evaluation set was not read: it is streamed, empty or not tokenized"
    packs = getattr(run.arguments, "eval_packing", None)
    is_wrapped = policy.is_wrapped(run.arguments, run.packs if packs is None else packs)

    def rows(loading: Loading) -> Iterator[Any]:
        if is_wrapped:
            return wrapped.conversations(loading, run.model, plan)
        return collated_rows(loading, run.model)

    def read(batch_tokens: int) -> Iterator[Rows]:
        every_row = itertools.chain.from_iterable(map(rows, run.evaluation or ()))
        return read_objects(every_row, TOKENS_ONLY, "collated row", batch_tokens)

    return Dataset(["collator"], [Piece(0, 0, read)]), "the trainer's evaluation set was searched for overlap"


def _has_known_rows(dataset: Any) -> bool:
    """Whether it has a length, and is not empty. A stream without one may never end."""
    return hasattr(dataset, "__len__") and len(dataset) > 0


def _is_tokenized(dataset: Any) -> bool:
    from torch.utils.data import IterableDataset

    return (
        not isinstance(dataset, IterableDataset) and isinstance(first := dataset[0], Mapping) and IDS in first
    )


def _vocab_size(model: Any) -> int | None:
    try:
        return int(model.get_input_embeddings().num_embeddings)
    except (AttributeError, NotImplementedError):
        return None
