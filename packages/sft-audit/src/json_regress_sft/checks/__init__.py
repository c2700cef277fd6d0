"""The checks. Each looks at a whole batch at once, and none depends on another."""

from json_regress_sft.batch import Batch
from json_regress_sft.checks import answers, labels, provenance
from json_regress_sft.checks.hits import Hits
from json_regress_sft.contract import CONTRACTS
from json_regress_sft.plan import Plan

_CHECKS = (
    labels.shapes,
    labels.values,
    labels.alignment,
    labels.padding,
    labels.amounts,
    provenance.roles,
    provenance.sources,
    answers.openings,
    answers.answers,
)


def run_checks(batch: Batch, plan: Plan) -> dict[str, Hits]:
    if plan.contract not in CONTRACTS:
        return {}
    return {code: hits for check in _CHECKS for code, hits in check(batch, plan) if hits}
