"""The hooks of mode `tensor`. Each imports its work, so that a claim costs no numpy."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from json_regress.plugin import (
    Calibration,
    Claim,
    Executor,
    Findings,
    PluginGroup,
    Source,
    Stored,
    Summary,
    hookimpl,
)
from json_regress_tensor.formats.builtin import Torch
from json_regress_tensor.formats.registry import claimed_format, refuse_if_in_doubt
from json_regress_tensor.formats.shards import name_in_one_file

if TYPE_CHECKING:
    from json_regress.blocks import Block
    from json_regress_tensor.compare.findings import Attributes, Statistics
    from json_regress_tensor.rules import TensorRules


@hookimpl
def json_regress_rules() -> "type[TensorRules]":
    from json_regress_tensor.rules import TensorRules

    return TensorRules


@hookimpl
def json_regress_claim(source: Source, other: Source | None, rule_names: frozenset[str]) -> Claim | None:
    has_arrays = source.tree.has_arrays if source.in_memory else claimed_format(source)
    if not has_arrays:
        if not source.in_memory:
            refuse_if_in_doubt(source)
        return None
    from json_regress_tensor.values.claims import claim

    return claim(source, other, rule_names)


@hookimpl
def json_regress_implied_rules(inputs: list[Source]) -> dict[str, Any] | None:
    """Nobody asked for only the tensor of a JSON file that stands opposite an array."""
    from json_regress_tensor.values.claims import is_json_tensor

    has_json_tensor = any(
        is_json_tensor(source.tree.root) if source.in_memory else not claimed_format(source)
        for source in inputs
    )
    return {"other_members": "compare"} if has_json_tensor else None


@hookimpl
def json_regress_takes(source: Source, rules: "TensorRules") -> bool:
    claimed = claimed_format(source)
    if claimed and isinstance(claimed.format, Torch) and source.has_suffix(".bin"):
        from json_regress_tensor.formats.torch_files import is_pickled_object

        # Trainer saves its arguments so, beside the weights. They hold no tensor, and are compared as bytes.
        return not is_pickled_object(source)
    if claimed:
        return True
    if source.is_folder or not source.has_text_suffix(".json"):
        return False
    from json_regress_tensor.formats.json_document import holds_tensor

    return holds_tensor(source, rules)


@hookimpl
def json_regress_parts(source: Source) -> list[str] | None:
    claimed = claimed_format(source)
    return claimed.format.parts(source) if claimed else None


@hookimpl
def json_regress_name_in_one_file(source: Source) -> str | None:
    return name_in_one_file(source)


@hookimpl
def json_regress_compare(
    expected: Source, actual: Source, rules: "TensorRules", findings: Findings, executor: Executor
) -> "Attributes | Statistics":
    return _comparer()(expected, actual, rules, findings, executor)


@functools.cache
def _comparer() -> Callable[..., "Attributes | Statistics"]:
    """Imported late, since it loads numpy, and once, since an import is a twentieth of a small assert."""
    from json_regress_tensor.compare.run import compare

    return compare


@hookimpl
def json_regress_volatile_fields() -> list[str]:
    return ["relative_l2", "row_relative_l2", "cosine"]


@hookimpl
def json_regress_summary(report: dict[str, Any], in_full: bool) -> Summary:
    from json_regress_tensor.render.summary import summarise

    return summarise(report, in_full)


@hookimpl
def json_regress_view(
    expected: Source, actual: Source, rules: "TensorRules", report: dict[str, Any]
) -> "list[Block]":
    from json_regress_tensor.render.view import view

    return view(expected, actual, rules, report)


@hookimpl
def json_regress_calibrate(
    pairs: list[tuple[Source, Source]], rules: "TensorRules", margin: float
) -> Calibration:
    from json_regress_tensor.compare.run import calibrate

    return calibrate(pairs, rules, margin)


@hookimpl
def json_regress_store(source: Source, rules: "TensorRules") -> Stored | None:
    from json_regress_tensor.values.stored import store

    return store(source, rules)


@hookimpl
def json_regress_plugin_groups() -> dict[str, PluginGroup]:
    from json_regress_tensor.formats.registry import FORMATS

    return {"format": FORMATS}


@hookimpl
def json_regress_stored_suffixes() -> list[str]:
    return [".npy", ".npz", ".safetensors"]


@hookimpl
def json_regress_redact(source: Source, matching: Source | None, rules: "TensorRules") -> Stored | None:
    if not rules.ignores_values and not rules.pointer:
        return None
    from json_regress_tensor.formats.redaction import redact

    return redact(source, matching, rules)
