"""Mode `trajectory`: from two inputs to findings and statistics, and to calibrated rules."""

from msgspec import UNSET
from msgspec.structs import replace

from json_regress.plugin import Calibration, Executor, FindingGroup, Findings, Source
from json_regress_tensor.api import Names, WorstError, calibrate_names, spell, worst_by_name
from json_regress_trajectory.compare.differences import Comparison, Cuts
from json_regress_trajectory.compare.findings import Location, Statistics
from json_regress_trajectory.compare.pairing import compare_windows
from json_regress_trajectory.compare.tally import Tally
from json_regress_trajectory.rules import TrajectoryRules


def compare(
    expected: Source, actual: Source, rules: TrajectoryRules, findings: Findings, executor: Executor
) -> Statistics:
    compared = compare_windows((expected, actual), rules, executor, lambda: Tally(rules, findings.room))
    tally = compared.collector
    if not tally.total:
        _refuse_partly_stated(tally.cuts, expected, actual)

    def reported(location: Location) -> Location:
        return location if compared.by_episode else replace(location, actual_row=UNSET)

    for code, location, details in tally.listed:
        findings.add(code, reported(location), details)
    findings.count(tally.total - len(tally.listed))
    groups = [
        FindingGroup(
            code,
            path,
            count,
            [
                {"code": code, "location": reported(each.location), "details": each.details}
                for each in examples
            ],
        )
        for code, path, count, examples in tally.groups()
    ]
    divergences = tally.divergences
    unused = Names(rules).unused(tally.tolerant_paths) if rules.overrides else []
    return Statistics(
        expected_steps=compared.expected.rows,
        actual_steps=compared.actual.rows,
        episodes=len(compared.expected.episodes.keys() | compared.actual.episodes.keys()),
        diverged_episodes=len(divergences.episodes),
        first_divergences=list(map(reported, divergences.first.values())),
        first_divergences_truncated=len(divergences.first) < len(divergences.episodes),
        ignored_fields=len(tally.ignored),
        max_absolute_error=spell(tally.largest_error() or 0.0),
        cuts_only_expected=tally.cuts.only_expected or UNSET,
        cuts_only_actual=tally.cuts.only_actual or UNSET,
        unused_rules=unused or UNSET,
        finding_groups=groups if len(tally.listed) < tally.total else UNSET,
    )


def _refuse_partly_stated(cuts: Cuts, expected: Source, actual: Source) -> None:
    """A file that has `cut` elsewhere could have had it here too, so its absence may mean something."""
    for source, lacking, own in (
        (actual, cuts.only_expected, cuts.only_actual),
        (expected, cuts.only_actual, cuts.only_expected),
    ):
        if lacking and (cuts.both or own):
            cause = f"it has 'cut' on some truncated steps, and not on {lacking:,} where the other has it"
            raise source.failure("invalid_trajectory", f"{cause}: write it on all of them, or ignore it")


class _WorstErrors(dict[tuple[str, str], WorstError]):
    """By field path and dtype."""

    def add(self, comparison: Comparison) -> None:
        for field in comparison.measured:
            error = WorstError(field.largest(), size=comparison.largest_value(field))
            key = field.path, field.label
            self[key] = error.merged(self.get(key))


def calibrate(pairs: list[tuple[Source, Source]], rules: TrajectoryRules, margin: float) -> Calibration:
    runs = []
    with Executor() as executor:
        for sources in pairs:
            errors = compare_windows(sources, rules, executor, _WorstErrors).collector
            runs.append(worst_by_name((path, label, error) for (path, label), error in errors.items()))
    return calibrate_names(runs, "absolute", rules, margin)
