"""Keeps an ignore rule that was written for some files of a directory from deciding about the others.

`"ignore": ["*rope*"]` is meant for the tensor `rope.inv_freq`, but it also fits `rope_theta` in
`config.json`. What it fits may be a secret, so no output shows that. If nothing else differs in the file,
though, nobody can know whether the change was meant to pass, so it is an `ignored_difference`.
"""

import contextlib
import glob

import msgspec

from json_regress.config.layers import SHARED_IGNORE_RULES, Fields
from json_regress.config.plan import Plan, Resolution
from json_regress.engine.pair import compare_pair
from json_regress.engine.pairing import FilePair
from json_regress.errors import Failure
from json_regress.executor import Executor
from json_regress.reporting.findings import Findings
from json_regress.reporting.result import Result


class Reach(msgspec.Struct, frozen=True):
    """The top-level ignore rules that are for the files of one `mode`, and the plan `without` them."""

    mode: str
    rules: Fields
    without: Plan

    def compare(self, pair: FilePair, resolution: Resolution, executor: Executor) -> Result:
        """As `compare_pair`. A file of another mode matches if, and only if, it does without the rules."""
        assert pair.expected is not None and pair.actual is not None
        sides, room = (pair.expected, pair.actual), self.without.max_findings
        mode = resolution.rules.mode
        is_other = mode != self.mode and (self.without.named or mode == "json")
        stricter = self.without.for_files(*sides) if is_other else None
        if stricter is None or stricter.given == resolution.given:
            return compare_pair(*sides, resolution, executor, room)
        # What this run finds is never reported, since it might show a value that the rules ignore.
        with contextlib.suppress(Failure):
            result = compare_pair(*sides, stricter, executor, room)
            if result.status == "match":
                return result
        result = compare_pair(*sides, resolution, executor, room)
        if result.status != "match":
            return result
        findings = Findings(room)
        findings.add("ignored_difference", {}, {"mode": self.mode, "rules": self.rules})
        return Result(findings, mode, resolution.given)


def reach_of(plan: Plan, pairs: list[FilePair]) -> Reach | None:
    """A named mode's ignore rules are its own. Without one, a glob beside tensor files may be for those."""
    if plan.named:
        rules = {field: plan.given[field] for field in SHARED_IGNORE_RULES if plan.given.get(field)}
        kept: Fields = {field: [] for field in rules}
    else:
        entries = plan.given.get("ignore", ())
        globs = [entry for entry in entries if glob.escape(entry) != entry]
        rules = {"ignore": globs} if globs and any(_holds_tensors(plan, pair) for pair in pairs) else {}
        kept = {"ignore": [entry for entry in entries if entry not in globs]}
    if not rules:
        return None
    return Reach(plan.named or "tensor", rules, Plan(plan.given | kept, plan.one_mode))


def _holds_tensors(plan: Plan, pair: FilePair) -> bool:
    try:
        resolution = plan.for_files(pair.expected, pair.actual)
    except Failure:
        return False  # It is reported when the file is compared.
    return resolution is not None and resolution.rules.mode == "tensor"
