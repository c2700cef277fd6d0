"""Pairing the tensors of two inputs by name, under `rename` and `ignore`."""

from collections.abc import Iterable
from typing import NamedTuple

from json_regress.ordering import natural_order
from json_regress.plugin import Failure, Source, UnusedRule
from json_regress_tensor.compare.batch import Pair
from json_regress_tensor.compare.names import Names, with_lists_around
from json_regress_tensor.formats.reading import Inputs, read_pair
from json_regress_tensor.formats.safetensors import METADATA
from json_regress_tensor.formats.shards import SECTION
from json_regress_tensor.model.dtypes import is_floating
from json_regress_tensor.model.tensors import Setting, Tensor, Unreadable
from json_regress_tensor.rules import TensorRules
from json_regress_tensor.values.named import showable

LONE = ""
"""The name under which a lone tensor meets the rules."""


class Pairing(NamedTuple):
    """The tensors of both sides by their names after `rename`. A lone tensor is named `LONE`."""

    is_lone: bool
    names: list[str]
    """Of both sides, in natural order, without the ignored ones."""
    expected: dict[str, Tensor]
    actual: dict[str, Tensor]
    pairs: dict[str, Pair]
    """For the names that both sides have, in order."""
    ignored: int
    inputs: Inputs
    unused_rules: list[UnusedRule]


def pair_inputs(
    expected_source: Source, actual_source: Source, rules: TensorRules, cores: int = 1
) -> Pairing:
    inputs = read_pair(expected_source, actual_source, rules, cores)
    expected, actual = inputs.expected, inputs.actual
    is_lone = isinstance(expected, Tensor)
    if is_lone != isinstance(actual, Tensor):
        lone, several = (expected_source, actual_source) if is_lone else (actual_source, expected_source)
        raise lone.failure("invalid_input", f"it is a lone tensor, but {several.name} holds named tensors")
    names = Names(rules)
    ignored: set[str] = set()
    expected = _kept_tensors(expected, names, ignored, expected_source)
    actual = _kept_tensors(actual, names, ignored, actual_source)
    if rules.rename and isinstance(inputs.actual, dict) and not ignored.isdisjoint(expected):
        for old_name in inputs.actual:
            if (name := names.renamed(old_name)) in expected and name not in actual:
                names.refuse_ignoring_old_name(old_name, name)
    if _has_tensor(ignored) and not _has_tensor([*expected, *actual]):
        raise Failure("invalid_rules", "ignore: every tensor is left out, so nothing would be compared")
    if not expected and not actual:
        raise expected_source.failure(
            "invalid_input", "neither side holds a tensor: there is nothing to compare"
        )
    order = sorted(expected | actual, key=natural_order)
    # In a directory a lone tensor is one of several, and overrides know it by its file.
    file = expected_source.member
    alone = is_lone and not file
    is_nested = bool(rules.overrides) and inputs.is_nested and not is_lone
    ruled_as = {name: names.overridden_as(name) for name in order} if is_nested else {LONE: file}
    pairs = {}
    for name in order:
        if name in expected and name in actual:
            tensor = expected[name]
            tolerances = names.tolerances(
                ruled_as.get(name, name), tensor.dtype, alone=alone, is_scalar=not tensor.shape
            )
            pairs[name] = Pair(tensor, actual[name], tolerances)
    written_names = () if isinstance(inputs.actual, Tensor) else inputs.actual
    known = [name or file for name in (*order, *ignored)]
    if is_nested:
        known = [each for name in known for each in with_lists_around(name)]
    unused = names.unused(known, written_names)
    if rules.pointer and not inputs.follows_pointer:
        unused.append(UnusedRule("pointer", rules.pointer, "these inputs are compared whole"))
    return Pairing(is_lone, order, expected, actual, pairs, len(ignored), inputs, unused)


def _kept_tensors(
    found: Tensor | dict[str, Tensor], names: Names, ignored: set[str], source: Source
) -> dict[str, Tensor]:
    """One side's tensors under their new names. Those left out are added to `ignored`."""
    kept = {}
    for old_name, tensor in ({LONE: found} if isinstance(found, Tensor) else found).items():
        name = names.renamed(old_name) if source.side == "actual" and tensor is not found else old_name
        if names.ignores(name) or (name != old_name and names.ignores(old_name)):
            if name and _may_be_weights(tensor):
                names.refuse_wildcard_path(name)
            ignored.add(name)
        elif name in kept:
            raise Failure("invalid_rules", f"rename: two tensors of {source.name} would be named {name!r}")
        elif not isinstance(tensor, Unreadable):
            kept[name] = showable(tensor, names, {old_name, name}) if type(tensor) is Setting else tensor
        elif tensor is found:
            raise source.failure("invalid_input", tensor.cause)
        else:
            cause = f"{old_name!r}: {tensor.cause}; the rule `ignore` leaves it out"
            raise source.failure("invalid_input", cause, tensor=old_name)
    return kept


def _has_tensor(names: Iterable[str]) -> bool:
    """Equal metadata alone says nothing of the weights."""
    return any(not name.startswith((f"{METADATA}.", f"{SECTION}.")) for name in names)


def _may_be_weights(tensor: Tensor) -> bool:
    """A vector of floats, or a matrix of any dtype, since quantized weights are integers."""
    return len(tensor.shape) > 1 or (len(tensor.shape) == 1 and is_floating(tensor.dtype))
