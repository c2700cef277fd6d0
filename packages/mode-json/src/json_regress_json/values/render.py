"""The wording of findings about arrays and types, beside that of findings about JSON."""

from json_regress_json.compare.findings import Finding
from json_regress_json.render import findings
from json_regress_json.render.findings import Described
from json_regress_json.values.kernel import load_kernel


def describe(finding: Finding, width: int) -> Described:
    details = finding.details
    if "expected_dtype" not in details:
        return findings.describe(finding, width)
    expected, actual = (
        f"{details[f'{side}_dtype']} {details.get(f'{side}_shape', '')}".strip()
        for side in ("expected", "actual")
    )
    if finding.code == "numeric_mismatch" and (kernel := load_kernel()):
        return Described(
            expected, actual, kernel.call("describe_arrays", str, code=finding.code, details=details)
        )
    return Described(
        expected, actual, "another shape" if finding.code == "shape_mismatch" else "another type"
    )
