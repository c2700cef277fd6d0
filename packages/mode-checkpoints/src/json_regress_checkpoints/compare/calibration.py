"""Proposing a `row_relative_l2` for each layer from pairs of runs that are known to be good."""

import msgspec

from json_regress.plugin import Calibration, Executor, Findings, Source
from json_regress_checkpoints.compare.metadata import differing_keys
from json_regress_checkpoints.compare.run import run_stages
from json_regress_checkpoints.format.reading import read_both
from json_regress_checkpoints.rules import CheckpointRules
from json_regress_tensor.api import calibrate_names, worst_errors

# Another model, input or weights more likely means two files that were paired by mistake.
_EXPECTED_TO_VARY = ("backend", "generator")


def calibrate(sources: list[tuple[Source, Source]], rules: CheckpointRules, margin: float) -> Calibration:
    """A pair that stops at an earlier stage adds no limits. Core's check of the proposal reports it."""
    runs = []
    variable = rules.variable_metadata
    with Executor() as executor:
        for pair in sources:
            expected, actual = read_both(*pair, executor)
            differing = set(differing_keys(expected.metadata, actual.metadata)).difference(variable)
            variable += tuple(key for key in _EXPECTED_TO_VARY if key in differing)
            widened = msgspec.structs.replace(rules, variable_metadata=variable, max_samples=0)
            _, compared = run_stages(expected, actual, widened, Findings(0), executor, row_norms=True)
            layers = (one.position.layer for one in compared)
            pairs, outcomes = (one.pair for one in compared), (one.outcome for one in compared)
            runs.append(worst_errors(layers, pairs, outcomes))
    proposal = calibrate_names(runs, "row_relative_l2", rules, margin)
    if added := variable[len(rules.variable_metadata) :]:
        note = f"added {' and '.join(added)} to variable_metadata"
        return Calibration({"variable_metadata": list(variable), **proposal.rules}, [*proposal.notes, note])
    return proposal
