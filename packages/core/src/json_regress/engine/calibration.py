"""Proposing rules from pairs that are known to be good. Modes propose; core checks the proposal.

Each file of a directory is calibrated on its own runs, since one file's noise says nothing of another's:

    file          /loss differs by    proposal
    train.json    0.1                 {"match": ["./train.json"], "tolerances": [/loss 0.2]}
    eval.json     nothing             none, so it stays exact
"""

import glob
import math
import os
from typing import Any

import msgspec

from json_regress.config.plan import Plan, Resolution
from json_regress.config.resolve import Resolver
from json_regress.engine.comparison import Comparison
from json_regress.engine.pairing import indexes_of_ignored, pair_files
from json_regress.engine.partitions import ignored_partitions, with_values_replaced
from json_regress.errors import Failure
from json_regress.executor import Executor
from json_regress.inputs import Source, unchanged
from json_regress.plugins.hooks import Calibration
from json_regress.terminal import counted

Pair = tuple[Source, Source]


class _Runs(msgspec.Struct):
    """The pairs that are calibrated together: the files that the user named, or one file of directories."""

    resolution: Resolution
    pairs: list[Pair]


class _Proposal(msgspec.Struct):
    """The rule fields that some files need. Files that need the same ones share a proposal."""

    mode: str
    fields: dict[str, Any]
    files: list[Source]
    notes: list[str]


def calibrate(pairs: list[Pair], resolver: Resolver, margin: float) -> Calibration:
    """Whole rules under which every pair matches, with the modes' notes on them.

    Args:
        pairs: The expected and the actual side of each good pair: files or directories.
        resolver: The rules to start from.
        margin: Each limit is this many times the worst error seen.
    """
    if not (math.isfinite(margin) and margin >= 1):
        raise Failure("usage_error", "--margin must be 1 or more")
    sources = [source for pair in pairs for source in pair]
    plan = resolver.plan(sources)
    with unchanged(*sources):
        groups = _group_runs(pairs, plan)
        calibrations = [_propose(runs, plan, margin) for runs in groups]
    if not any(calibrations):
        raise Failure("usage_error", f"mode '{groups[0].resolution.rules.mode}' does not offer calibration")
    proposals = _merge_alike(groups, calibrations)
    rules = dict(plan.of_inputs.given if plan.of_inputs else plan.given)
    first = proposals[0]
    is_for_all = len(proposals) == 1 and all(calibrations)
    if is_for_all and (plan.of_inputs or not plan.entries) and plan.named in (None, first.mode):
        rules |= {"mode": first.mode} | first.fields
        notes = first.notes
    else:
        # At the top level, a tolerance that these files need would loosen every other file too.
        entries, notes = _as_entries([proposal for proposal in proposals if proposal.fields], plan)
        if entries:
            rules["files"] = [*rules.get("files", ()), *entries]
    _check_all_match(pairs, rules)
    return Calibration(rules, notes)


def _group_runs(pairs: list[Pair], plan: Plan) -> list[_Runs]:
    """Every pair of files that a mode reads, grouped by its path in a directory, its mode and its rules."""
    by_name: dict[str, list[_Runs]] = {}

    def add(name: str, resolution: Resolution, pair: Pair) -> None:
        # Rules need not be hashable, so the groups of one name are a list.
        for runs in by_name.setdefault(name, []):
            if runs.resolution == resolution:
                runs.pairs.append(pair)
                return
        by_name[name].append(_Runs(resolution, [pair]))

    for expected, actual in pairs:
        if resolution := plan.for_inputs(expected, actual):
            add("", resolution, (expected, actual))
            continue
        files = pair_files(expected, actual, plan)[0]
        skipped = indexes_of_ignored(files, plan)
        for file in (file for file in files if file.name not in skipped):
            if file.expected and file.actual and (resolution := plan.for_files(file.expected, file.actual)):
                # No glob may spell an ignored partition's value, so files that differ only there share rules.
                keys = ignored_partitions([file.expected], plan)
                name = with_values_replaced(plan.known_as(file.expected, file.name), keys, lambda _: "*")
                add(name, resolution, (file.expected, file.actual))
    if not by_name:
        raise Failure("invalid_input", "these directories share no file that a mode takes")
    return [runs for groups in by_name.values() for runs in groups]


def _propose(runs: _Runs, plan: Plan, margin: float) -> Calibration | None:
    resolution, file = runs.resolution, runs.pairs[0][0]
    if resolution.doubt:
        raise resolution.doubt
    try:
        proposal: Calibration | None = resolution.mode.call(
            "calibrate", Calibration, pairs=runs.pairs, rules=resolution.rules, margin=margin
        )
    except Failure as failure:
        if not file.member or "side" in failure.location:
            raise
        name = with_values_replaced(file.member, ignored_partitions([file], plan), lambda _: "*")
        raise Failure(failure.code, f"{name}: {failure.message}", failure.location, failure.details) from None
    return proposal


def _merge_alike(groups: list[_Runs], calibrations: list[Calibration | None]) -> list[_Proposal]:
    """One proposal for each set of fields that is new to the rules, with the notes on its first file."""
    proposals: dict[str, _Proposal] = {}
    for runs, calibration in zip(groups, calibrations, strict=True):
        if calibration is None:
            continue
        mode, given = runs.resolution.rules.mode, runs.resolution.given
        # An empty list or a limit of zero is new only where the rules had something else.
        fields = {
            key: value
            for key, value in calibration.rules.items()
            if (value != given[key] if key in given else value)
        }
        proposal = proposals.setdefault(
            repr((mode, fields)), _Proposal(mode, fields, [], [*calibration.notes])
        )
        proposal.files += [expected for expected, _ in runs.pairs]
    return list(proposals.values())


def _as_entries(proposals: list[_Proposal], plan: Plan) -> tuple[list[dict[str, Any]], list[str]]:
    """A `files` entry for each proposal, and the notes, each after the files that it is about."""
    keys = ignored_partitions((file for proposal in proposals for file in proposal.files), plan)
    entries = []
    notes = []
    for proposal in proposals:
        paths = (plan.known_as(file, file.member or os.path.basename(file.name)) for file in proposal.files)
        names = list(dict.fromkeys(paths))
        globs = (with_values_replaced(glob.escape(name), keys, lambda _: "*") for name in names)
        entries.append({"match": [f"./{each}" for each in dict.fromkeys(globs)], **proposal.fields})
        label = with_values_replaced(names[0], keys, lambda _: "*")
        if len(names) > 1:
            label += f" and {counted(len(names) - 1, 'more file')}"
        notes += [f"{label}: {note}" for note in proposal.notes]
    return entries, notes


def _check_all_match(pairs: list[Pair], rules: dict[str, Any]) -> None:
    resolver = Resolver(Source("rules", "the proposed rules", None, rules))
    with Executor() as executor:
        for expected, actual in pairs:
            report = Comparison(expected, actual, resolver, executor).report
            if not report:
                cause = "; ".join(line.strip() for line in report.summary().splitlines()[1:4])
                message = f"{expected.name} and {actual.name} differ in a way that calibration cannot cover"
                raise Failure("invalid_input", f"{message}: {cause}")
