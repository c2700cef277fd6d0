"""Proposing rules from pairs that are known to be good. The mode proposes; core checks the proposal."""

import math

from json_regress.config.rules import Rules
from json_regress.engine.comparison import Comparison, Setup
from json_regress.engine.directories import pair_files
from json_regress.engine.listing import takes
from json_regress.errors import Failure
from json_regress.executor import Executor
from json_regress.inputs import Source, unchanged
from json_regress.plugins.hooks import Calibration
from json_regress.plugins.manager import Plugin
from json_regress.reporting.summary import summarise

Pair = tuple[Source, Source]


def calibrate(pairs: list[Pair], setup: Setup, margin: float) -> Calibration:
    """Whole rules under which every pair matches, with the mode's notes on them."""
    if not (math.isfinite(margin) and margin >= 1):
        raise Failure("usage_error", "--margin must be 1 or more")
    sources = [source for pair in pairs for source in pair]
    plugin, rules = setup.settle(sources)
    assert setup.given is not None
    with unchanged(*sources):
        files = [found for pair in pairs for found in _files_in(pair, plugin, rules)]
        if not files:
            raise Failure("invalid_input", f"these directories share no file that mode '{plugin.name}' takes")
        proposal = plugin.call("calibrate", Calibration, pairs=files, rules=rules, margin=margin)
    if proposal is None:
        raise Failure("usage_error", f"mode '{plugin.name}' does not offer calibration")
    proposed = setup.given | proposal.rules
    with Executor() as executor:
        for expected, actual in pairs:
            source = Source("rules", "the proposed rules", None, proposed)
            report = Comparison(expected, actual, Setup(source), executor).report
            if not report:
                cause = "; ".join(line.strip() for line in summarise(report)[1:4])
                message = f"{expected.name} and {actual.name} differ in a way that calibration cannot cover"
                raise Failure("invalid_input", f"{message}: {cause}")
    return Calibration(proposed, proposal.notes)


def _files_in(pair: Pair, plugin: Plugin, rules: Rules) -> list[Pair]:
    if not all(side.is_folder and not takes(plugin, rules, side) for side in pair):
        return [pair]
    return [
        (found.expected, found.actual)
        for found in pair_files(plugin, *pair, rules)[0]
        if found.expected and found.actual and takes(plugin, rules, found.expected)
    ]
