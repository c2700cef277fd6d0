"""Proposing rules from pairs that are known to be good. Modes propose; core checks the proposal."""

import glob
import math
import os
from typing import Any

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
        groups = _group_by_resolution(pairs, plan)
        proposals = [_propose(resolution, files, margin) for resolution, files in groups]
    if not any(proposals):
        raise Failure("usage_error", f"mode '{groups[0][0].rules.mode}' does not offer calibration")
    rules = dict(plan.of_inputs.given if plan.of_inputs else plan.given)
    notes: list[str] = []
    keys = ignored_partitions((file for _, files in groups for file, _ in files), plan)
    for (resolution, files), proposal in zip(groups, proposals, strict=True):
        if proposal is None:
            continue
        mode = resolution.rules.mode
        names = list(
            dict.fromkeys(
                plan.known_as(file, file.member or os.path.basename(file.name)) for file, _ in files
            )
        )
        if len(groups) == 1 and (plan.of_inputs or not plan.entries) and plan.named in (None, mode):
            rules |= {"mode": mode} | proposal.rules
            notes += proposal.notes
        elif fields := {
            key: value for key, value in proposal.rules.items() if value != resolution.given.get(key)
        }:
            # At the top level, a tolerance that these files need would loosen every other mode too.
            globs = (with_values_replaced(glob.escape(name), keys, lambda _: "*") for name in names)
            rules["files"] = [
                *rules.get("files", ()),
                {"match": [f"./{each}" for each in dict.fromkeys(globs)], **fields},
            ]
            names = [with_values_replaced(name, keys, lambda _: "*") for name in names]
            label = names[0] if len(names) == 1 else f"{counted(len(names), 'file')} of mode {mode}"
            notes += [f"{label}: {note}" for note in proposal.notes]
    _check_all_match(pairs, rules)
    return Calibration(rules, notes)


def _propose(resolution: Resolution, files: list[Pair], margin: float) -> Calibration | None:
    if resolution.doubt:
        raise resolution.doubt
    proposal: Calibration | None = resolution.mode.call(
        "calibrate", Calibration, pairs=files, rules=resolution.rules, margin=margin
    )
    return proposal


def _group_by_resolution(pairs: list[Pair], plan: Plan) -> list[tuple[Resolution, list[Pair]]]:
    """Every pair of files that a mode reads. Those with the same mode and rules are calibrated together."""
    # Rules need not be hashable, so the groups are a list.
    resolutions: list[Resolution] = []
    groups: list[list[Pair]] = []

    def add(resolution: Resolution, pair: Pair) -> None:
        if resolution not in resolutions:
            resolutions.append(resolution)
            groups.append([])
        groups[resolutions.index(resolution)].append(pair)

    for expected, actual in pairs:
        if resolution := plan.for_inputs(expected, actual):
            add(resolution, (expected, actual))
            continue
        files = pair_files(expected, actual, plan)[0]
        skipped = indexes_of_ignored(files, plan)
        for file in (file for file in files if file.name not in skipped):
            if file.expected and file.actual and (resolution := plan.for_files(file.expected, file.actual)):
                add(resolution, (file.expected, file.actual))
    if not groups:
        raise Failure("invalid_input", "these directories share no file that a mode takes")
    return list(zip(resolutions, groups, strict=True))


def _check_all_match(pairs: list[Pair], rules: dict[str, Any]) -> None:
    resolver = Resolver(Source("rules", "the proposed rules", None, rules))
    with Executor() as executor:
        for expected, actual in pairs:
            report = Comparison(expected, actual, resolver, executor).report
            if not report:
                cause = "; ".join(line.strip() for line in report.summary().splitlines()[1:4])
                message = f"{expected.name} and {actual.name} differ in a way that calibration cannot cover"
                raise Failure("invalid_input", f"{message}: {cause}")
