"""Checks of the dataset as a whole, and of whether each sample can be audited at all."""

from json_regress_sft.batch import Batch
from json_regress_sft.checks.base import Check, Code, Found, Overview
from json_regress_sft.checks.hits import WHOLE_DOCUMENT, Hits
from json_regress_sft.contract import CONTRACTS, ROLES
from json_regress_sft.data.rows import IDS
from json_regress_sft.plan import Plan

_ROLES = ", ".join(ROLES)


class Header(Check):
    on_raw = True
    UNSUPPORTED_CONTRACT = Code(
        "error",
        "the contract is not supported, so no sample was audited",
        fix=f"use {' or '.join(CONTRACTS)}",
    )
    EMPTY_POLICY = Code("error", "the policy allows no role", fix="allow at least one, such as assistant")
    INVALID_POLICY_ROLE = Code("error", "the policy names a role that does not exist", fix=f"use {_ROLES}")
    EMPTY_DATASET = Code("error", "the dataset has no samples", fix="check the filter or export that made it")

    def can_run(self, plan: Plan) -> bool:
        return True

    def in_dataset(self, dataset: Overview) -> Found:
        plan = dataset.plan
        if plan.contract not in CONTRACTS:
            yield self.UNSUPPORTED_CONTRACT, WHOLE_DOCUMENT
        if not plan.roles:
            yield self.EMPTY_POLICY, WHOLE_DOCUMENT
        if not set(plan.roles) <= set(ROLES):
            yield self.INVALID_POLICY_ROLE, WHOLE_DOCUMENT
        if not (dataset.sample_count or dataset.over_budget):
            yield self.EMPTY_DATASET, WHOLE_DOCUMENT

    def message(self, code: Code, dataset: Overview, about_document: bool) -> str:
        if code is self.INVALID_POLICY_ROLE:
            return f"{code.message}: {next(role for role in dataset.plan.roles if role not in ROLES)!r:.60}"
        return code.message


class Size(Check):
    on_raw = True
    RESOURCE_LIMIT = Code(
        "error", "a limit was exceeded", fix="split the input; for data that you trust, use --limits default"
    )

    def can_run(self, plan: Plan) -> bool:
        return True

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        if plan.contract in CONTRACTS:
            yield self.RESOURCE_LIMIT, Hits.in_rows(batch.tokens.oversized)

    def in_dataset(self, dataset: Overview) -> Found:
        if dataset.over_budget:
            yield self.RESOURCE_LIMIT, WHOLE_DOCUMENT

    def message(self, code: Code, dataset: Overview, about_document: bool) -> str:
        limits = dataset.plan.limits
        if about_document and limits.budget:
            return "the dataset has over {:,} samples or {:,} tokens, so none was audited".format(
                *limits.budget
            )
        return (
            f"the sample has over {limits.sample_tokens:,} tokens, over {limits.sample_intervals:,} spans or "
            f"segments, or over {limits.sample_interval_tokens:,} tokens in them all, so it was not audited"
        )


class SampleIds(Check):
    on_raw = True
    INVALID_SAMPLE_ID = Code(
        "error",
        "the id is empty, or an earlier sample has it",
        fix="give each sample its own id, or give none",
    )

    def in_dataset(self, dataset: Overview) -> Found:
        # Raw data often repeats the ids of its sources, which does harm only where samples are paired by id.
        if dataset.plan.layout is None or dataset.plan.keep != "nothing":
            yield self.INVALID_SAMPLE_ID, dataset.bad_ids()


class Lengths(Check):
    EMPTY_SAMPLE = Code("error", "the sample has no tokens", fix="filter out empty rows")
    LENGTH_MISMATCH = Code(
        "error", "the ids, labels and mask differ in length", fix="truncate and pad all the columns together"
    )

    def in_batch(self, batch: Batch, plan: Plan) -> Found:
        is_empty = batch.rows.arrays[IDS].lengths == 0
        for rows in batch.rows.remarks.values():
            # A row that could not be read has its own finding.
            is_empty[list(rows)] = False
        yield self.EMPTY_SAMPLE, Hits.in_rows(is_empty)
        yield self.LENGTH_MISMATCH, Hits.in_rows(batch.tokens.uneven)
