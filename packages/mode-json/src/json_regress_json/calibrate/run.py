"""From pairs of good runs to the rules that cover them."""

from typing import Any

import msgspec

from json_regress.jsontext import nonfinite
from json_regress.plugin import Calibration, Failure, Source
from json_regress.terminal import counted
from json_regress_json.calibrate.covering import TOO_NOISY
from json_regress_json.calibrate.evidence import Evidence
from json_regress_json.calibrate.merging import Proposal, RuleMerger
from json_regress_json.compare import raw
from json_regress_json.compare.inputs import Document, deep_recursion, locating_faults, read_both
from json_regress_json.compare.roots import walk_documents
from json_regress_json.rules import ArrayRule, JsonRules
from json_regress_json.rules.scopes import root_scope

Rerun = tuple[tuple[Source, Source], tuple[Document, Document]]

_EVERYTHING = ("", "$", "$[*]")
_PATHS_SHOWN = 5
_CAUSES = {
    "missing": "is not always there",
    "unexpected": "is not always there",
    "type_mismatch": "changes type",
    "non_finite": "is not always a finite number",
    "resized": "gains or loses elements",
}


def calibrate(pairs: list[tuple[Source, Source]], rules: JsonRules, margin: float) -> Calibration:
    """Rules, on top of the base `rules`, under which each pair matches with `margin` to spare."""
    with deep_recursion():
        reruns = []
        for sources in pairs:
            with locating_faults(sources, rules):
                reruns.append((sources, read_both(sources)))
        arrays, evidence = _resolve_order(reruns, rules)
        documents = [raw.decode(nonfinite.with_stand_ins(expected.text)) for _, (expected, _) in reruns]
        proposals = RuleMerger(documents, margin).merge(evidence.variations)
    _refuse_useless_rules(proposals)
    notes = [f"{rule.path}: the order varies" for rule in arrays] + list(map(_note, proposals))
    seen = f"from {counted(len(pairs), 'pair')}"
    lines = [f"{seen}:", *notes] if notes else [f"{seen}: nothing varies"]
    return Calibration(_changed_fields(rules, arrays, proposals), lines)


def _refuse_useless_rules(proposals: list[Proposal]) -> None:
    """Raise `Failure` if the reruns can be covered only by rules that would pass a broken run too."""
    if any(map(_passes_anything, proposals)):
        message = (
            "the root has another type or length in a rerun, or its elements another type, so the only rules "
            "that cover it would match anything"
        )
        raise Failure("invalid_input", message, {"path": ""})
    if moved := next(filter(_has_only_moved, proposals), None):
        message = (
            f"the texts at {moved.path} only change places, so the records' order varies, and no one member "
            "pairs them; give their array an `arrays` rule with its `keys` in the base rules"
        )
        raise Failure("invalid_input", message, {"path": moved.path})
    if paths := [proposal.path for proposal in proposals if proposal.rule == TOO_NOISY]:
        listed = ", ".join(path or "the root" for path in paths[:_PATHS_SHOWN])
        if len(paths) > _PATHS_SHOWN:
            listed += f" and {len(paths) - _PATHS_SHOWN:,} more"
        message = (
            f"any tolerance for {listed} would pass zeros too, because the good pairs differ by about as "
            "much as the values' size; check the pairs, or give each such path a matcher, a tolerance or "
            "an entry of `ignore_paths` in the base rules"
        )
        raise Failure("invalid_input", message, details={"paths": paths})


def _has_only_moved(proposal: Proposal) -> bool:
    """Whether a matcher would give up texts that the reruns all have, though in other places."""
    expected, actual = proposal.variation.expected, proposal.variation.actual
    if proposal.rule.field != "matchers" or "[*]" not in proposal.path:
        return False
    return set(map(type, expected + actual)) == {str} and sorted(expected) == sorted(actual)


def _passes_anything(proposal: Proposal) -> bool:
    """A matcher of type `array` on the root does too: every JSON Lines file is an array."""
    if proposal.rule.field == "ignore_paths":
        return proposal.path in _EVERYTHING
    return proposal.path in ("", "$") and "resized" in proposal.variation.codes


def _changed_fields(
    base: JsonRules, arrays: list[ArrayRule], proposals: list[Proposal]
) -> dict[str, list[Any]]:
    """Each list of rules that gains an entry, whole: the base's entries, and then the new ones."""
    fields: dict[str, list[Any]] = {}
    if arrays:
        fields["arrays"] = list(map(_as_written, (*base.arrays, *arrays)))
    widened = {proposal.path for proposal in proposals if proposal.rule.field == "tolerances"}
    kept = tuple(rule for rule in base.tolerances if rule.path not in widened)
    entries = {rule.path: rule for rule in base.tolerances}
    base = msgspec.structs.replace(base, tolerances=kept)
    for proposal in proposals:
        field, settings = proposal.rule
        if field not in fields:
            fields[field] = list(map(_as_written, getattr(base, field)))
        replaced = entries.get(proposal.path, proposal.variation.exceeded)
        if field == "tolerances" and replaced:
            # The numbers that passed so far may rely on its other limit, or on its `better`.
            settings = _as_written(msgspec.structs.replace(replaced, path=proposal.path)) | settings
        fields[field].append({"path": proposal.path, **settings} if settings else proposal.path)
    return fields


def _resolve_order(reruns: list[Rerun], rules: JsonRules) -> tuple[list[ArrayRule], Evidence]:
    """Re-pair reordered arrays, outermost first: until then, all that is in them seems to vary."""
    arrays: list[ArrayRule] = []
    tried: set[str] = set()
    evidence = _observe(reruns, rules)
    while untried := evidence.reordered.keys() - tried:
        path = min(untried, key=lambda path: (len(path), path))
        tried.add(path)
        rule = evidence.reordered[path]
        try:
            trial = _observe(reruns, msgspec.structs.replace(rules, arrays=(*rules.arrays, *arrays, rule)))
        except Failure:
            continue  # the key does not tell apart the records of every array there
        if path not in trial.variations or path in evidence.variations:
            arrays.append(rule)
            evidence = trial
    return arrays, evidence


def _observe(reruns: list[Rerun], rules: JsonRules) -> Evidence:
    evidence = Evidence()
    for sources, documents in reruns:
        with locating_faults(sources, rules):
            walk_documents(sources, documents, root_scope(rules), evidence)
    return evidence


def _as_written(rule: str | msgspec.Struct) -> Any:
    if isinstance(rule, str):
        return rule
    members = msgspec.structs.asdict(rule).items()
    # A bound of zero and the path of the root say something. All else that is empty is a default.
    return {
        name: value
        for name, value in members
        if value or (value is not None and name in ("path", "minimum", "maximum"))
    }


def _note(proposal: Proposal) -> str:
    field, settings = proposal.rule
    causes = sorted({_CAUSES[code] for code in proposal.variation.codes if code in _CAUSES})
    cause = (
        " and ".join(causes) or f"{len(proposal.variation.expected):,} of {proposal.reach:,} values varied"
    )
    if field == "tolerances":
        effect = " ".join(f"{name} {limit:g}" for name, limit in settings.items())
    elif field == "matchers":
        effect = f"any {settings['type']}"
        if "pattern" in settings:
            effect += " of that form"
    else:
        effect = "IGNORED, so check that it does not matter"
    return f"{proposal.path or '(root)'}: {cause}; {effect}"
