"""Mode `checkpoints`: four stages, each of which runs only if those before it found nothing.

1. Each recording is valid (`format.reading`).
2. Both are runs of the same model on the same input (`metadata`).
3. Both hold the same checkpoints in the same order (`pairing`). The rule `unpaired` lets the run go on.
4. Each pair of tensors agrees, apart from its padding (`padding`, and mode `tensor`'s kernel).
"""

import re
from typing import NamedTuple

import msgspec
from msgspec import UNSET

from json_regress.jsontext import paused_gc
from json_regress.plugin import Executor, Findings, Source
from json_regress_checkpoints.compare.faults import CheckpointTolerances, add_faults, is_too_wide, worst_row
from json_regress_checkpoints.compare.findings import (
    Location,
    MetadataLocation,
    PairRow,
    Statistics,
    Tokens,
    TooWide,
)
from json_regress_checkpoints.compare.layers import Compared, add_layer_statistics
from json_regress_checkpoints.compare.metadata import compare_metadata, other_differences
from json_regress_checkpoints.compare.padding import without_padding
from json_regress_checkpoints.compare.pairing import Pairing
from json_regress_checkpoints.compare.partners import is_input
from json_regress_checkpoints.compare.tokens import Aligned, align_tokens
from json_regress_checkpoints.format.manifest import END_TO_END, Position, shared_prefixes
from json_regress_checkpoints.format.reading import Recording, read_both
from json_regress_checkpoints.rules import CheckpointRules
from json_regress_tensor.api import Names, Pair, compare_pairs, rounded, suggest_rename


class Result(NamedTuple):
    statistics: Statistics
    compared: list[Compared]
    """In execution order. Empty unless the last stage was reached."""


def compare(
    expected: Source, actual: Source, rules: CheckpointRules, findings: Findings, executor: Executor
) -> Statistics:
    with paused_gc():
        recordings = read_both(expected, actual, executor)
        statistics, compared = run_stages(*recordings, rules, findings, executor)
        if compared:
            add_layer_statistics(statistics, compared)
        if recordings[0].followed and not recordings[1].followed:
            add_faults(statistics, compared, rules.equal_nan)
        return statistics


def run_stages(
    expected: Recording,
    actual: Recording,
    rules: CheckpointRules,
    findings: Findings,
    executor: Executor,
    *,
    row_norms: bool = False,
) -> Result:
    """The stages after reading, which calibration and the page run too.

    The norm by rows is costly, so it is measured only if some layer has a limit on it, or for `row_norms`.
    """
    statistics = Statistics(len(expected.positions), len(actual.positions))
    if actual.followed and not expected.followed:
        raise actual.source.failure(
            "invalid_input", "it followed a port and carries the limits, so give it first"
        )
    if actual.followed:  # Two references are compared like any two runs.
        expected = msgspec.structs.replace(expected, followed=False)
    rules = _rules_in_force(rules, expected)
    if expected.followed:
        # A port comes from elsewhere. Other weights or inputs show as faulty layers, which says more.
        expected = msgspec.structs.replace(expected, file_metadata=None)
    else:
        compare_metadata(expected, actual, rules, findings)
    if findings.total:
        return Result(statistics, [])

    names = Names(rules)
    run = _Run(expected, actual, rules, names, findings, statistics)
    if rules.unpaired == "stop" or not run.pairing.partners:
        run.add_disagreements()
        if findings.total:
            statistics.finding_groups = findings.groups()
            return Result(statistics, [])

    compared = run.compare_values(executor, row_norms)
    # These come last, so that the first difference is the first layer to diverge whenever one does.
    for location, details in other_differences(run.expected, run.actual, run.pairing.partners, names):
        findings.add("value_mismatch", location, details)
        statistics.other_differences = (statistics.other_differences or 0) + 1
    if rules.unpaired != "stop":
        before = findings.total
        run.add_disagreements()
        statistics.pairing_differences = findings.total - before or UNSET
    statistics.finding_groups = findings.groups()
    return Result(statistics, compared)


def _rules_in_force(rules: CheckpointRules, expected: Recording) -> CheckpointRules:
    """The rules, with what follows from the kind of comparison filled in."""
    if expected.followed:
        return msgspec.structs.replace(rules, allow_dtype_change=True, unpaired=rules.unpaired or "allow")
    variable = rules.variable_metadata
    if rules.align == "tokens" and "input_sha256" not in variable:
        variable += ("input_sha256",)  # One side was given the prompt, and the other the whole sequence.
    unpaired = rules.unpaired or ("report" if rules.pairing == "values" else "stop")
    return msgspec.structs.replace(rules, variable_metadata=variable, unpaired=unpaired)


def _rename_into_wrapper(expected: set[str], actual: set[str]) -> dict[str, str]:
    """The entries for an expected model in a user's wrapper. A plain `*` would rename the outputs too.

    >>> _rename_into_wrapper({"net.h.0", "net.head", "(output)"}, {"h.0", "head", "(output)"})
    {'h*': 'net.h*', 'head*': 'net.head*'}
    """
    for prefix in shared_prefixes(expected)[1:]:
        inside = [layer for layer in actual - expected if prefix + layer in expected]
        if modules := sorted({re.split("[.:#]", layer)[0] for layer in inside}):
            return {f"{module}*": f"{prefix}{module}*" for module in modules}
    return {}


class _Run:
    """The last two stages. Making one pairs the checkpoints."""

    def __init__(
        self,
        expected: Recording,
        actual: Recording,
        rules: CheckpointRules,
        names: Names,
        findings: Findings,
        statistics: Statistics,
    ) -> None:
        self._rules = rules
        self._findings = findings
        self._statistics = statistics
        self._aligned: Aligned | None = None
        if rules.align == "tokens":
            self._aligned = align_tokens(expected, actual, names)
            expected, actual = self._aligned.expected, self._aligned.actual
            statistics.tokens = Tokens(self._aligned.full_tokens, self._aligned.decoded_tokens)
        self.expected, self.actual = expected, actual
        self.pairing = Pairing(expected, actual, rules, names)
        statistics.ignored_checkpoints = self.pairing.ignored
        self._layers = [{position.layer for position in side.positions} for side in (expected, actual)]
        renamed = self._layers[0].union(map(names.renamed, self._layers[1]))
        statistics.unused_rules = names.unused(renamed, self._layers[1]) or UNSET
        self._note_unpaired()
        self._note_pairs()

    def add_disagreements(self) -> None:
        findings, before = self._findings, self._findings.total
        if too_few := self.pairing.too_few():
            findings.add("too_few_pairs", MetadataLocation("/checkpoints"), too_few)
        for code, index, position, details in self.pairing.disagreements():
            if findings.wants(code):
                findings.add(code, self._location(index, position, code != "unexpected_checkpoint"), details)
            else:
                findings.count(code=code)
        if findings.total > before and not self._rules.rename and (too_few or not self.pairing.found):
            rename = suggest_rename(*self._layers) or _rename_into_wrapper(*self._layers)
            self._statistics.suggested_rename = rename or UNSET

    def compare_values(self, executor: Executor, row_norms: bool) -> list[Compared]:
        findings, partners = self._findings, self.pairing.partners
        pairs, left_out = self._tensor_pairs()
        row_norms = (
            row_norms or self.expected.followed or any(pair.tolerances.row_relative_l2 for pair in pairs)
        )
        positions, passed = [self.expected.positions[index] for index in partners], self.expected.passed
        unjudged = [pair for pair, at in zip(pairs, positions, strict=True) if at.id not in passed]
        measured = iter(
            compare_pairs(
                unjudged, self._rules, executor, detailed=findings.room, norms=True, row_norms=row_norms
            )
        )
        outcomes = (passed.get(position.id) or next(measured) for position in positions)
        compared = list(map(Compared, positions, pairs, outcomes, left_out))
        for (index, partner), one in zip(partners.items(), compared, strict=True):
            if self._aligned:
                cut = self._aligned.cuts[index if self._aligned.is_expected_cut else partner]
                one.tokens, one.token_axis = cut.tokens, cut.axis
            if self.expected.followed and not one.outcome.code and is_too_wide(one.position, one.pair):
                one.outcome.code = "limit_too_wide"
            if one.outcome.code and findings.room:
                self._add_finding(index, one)
            elif one.outcome.code:
                findings.count(code=one.outcome.code)
        return compared

    def _add_finding(self, index: int, one: Compared) -> None:
        assert one.outcome.code
        location = self._location(index, one.position, is_expected=True)
        if one.tokens:
            worst = worst_row(one, self._rules.equal_nan) if len(one.tokens) > 1 else None
            token = worst.token if worst and worst.token is not UNSET else one.tokens.start
            location = msgspec.structs.replace(location, token=token)
        error = rounded(one.outcome.row_relative_l2 or 0.0)
        self._findings.add(
            one.outcome.code, location, one.outcome.details or TooWide(one.position.limit or 0.0, error)
        )

    def _location(self, index: int, position: Position, is_expected: bool) -> Location:
        """It points into the file, so a step that was cut from a full pass is given as that pass."""
        if self._aligned and self._aligned.is_expected_cut == is_expected:
            cut = self._aligned.cuts[index]
            return msgspec.structs.replace(Location.of(cut.origin, position), checkpoint_id=cut.id)
        return Location.of(index, position)

    def _tensor_pairs(self) -> tuple[list[Pair], list[int]]:
        """Each pair under its layer's tolerances, and how many of its values lie at padding."""
        expected, actual = self.expected, self.actual
        tolerances = CheckpointTolerances(self._rules, expected.followed)
        pairs, left_out = [], []
        for index, partner in self.pairing.partners.items():
            found = self.pairing.found.get(index)
            tensors = expected.tensors[index], found.tensor if found else actual.tensors[partner]
            at_padding = 0
            if expected.masks or actual.masks:
                is_rearranged = found and found.partner and found.partner.shape is not None
                padding = expected.padding(index), None if is_rearranged else actual.padding(partner)
                if expected.followed and padding[0] is None:
                    padding = None, None  # A port with a wrong mask must not excuse its own values.
                unpadded = without_padding(*tensors, *padding)
                tensors, at_padding = unpadded[:2], unpadded.left_out
            pairs.append(Pair(*tensors, tolerances.of(expected.positions[index], tensors[0].dtype)))
            left_out.append(at_padding)
        return pairs, left_out

    def _note_unpaired(self) -> None:
        expected, actual = self.pairing.unpaired_layers()
        self._statistics.only_expected, self._statistics.only_actual = expected or UNSET, actual or UNSET

    def _note_pairs(self) -> None:
        """List each layer whose partner has another name or layout, once."""
        rows: dict[str, PairRow] = {}
        for index, (partner, _, _) in self.pairing.found.items():
            layer = self.expected.positions[index].layer
            if partner and layer not in rows and not is_input(layer) and not layer.startswith(END_TO_END):
                rows[layer] = PairRow(layer, list(partner.layers), partner.layout(), partner.by)
        self._statistics.pairs = list(rows.values()) or UNSET
