"""The lines that tell a person what broke in a tensor, where, and by how much."""

from collections.abc import Iterator
from decimal import ROUND_CEILING, Context, Decimal
from typing import Any

from json_regress.jsontext import shown_briefly
from json_regress.plugin import Summary, listed_findings
from json_regress.terminal import counted
from json_regress_tensor.model.dtypes import is_whole, may_stand_for
from json_regress_tensor.rules import Tolerances

_NORMS = ("relative_l2", "row_relative_l2")
_SAMPLES_SHOWN = 3
_FINDINGS_IN_FULL = 3
_FINDINGS_SHOWN = 12


def summarise(report: dict[str, Any]) -> Summary:
    summary = _verdict(report)
    if members := report["statistics"].get("uncompared_members"):
        return Summary(summary.headline, [*summary.lines, f"not compared: {', '.join(members)}"])
    return summary


def _verdict(report: dict[str, Any]) -> Summary:
    statistics, total = report["statistics"], report["findings_total"]
    findings = listed_findings(report)[:_FINDINGS_SHOWN]
    if "tensors" not in statistics:
        return _lone(statistics, findings)
    ignored = f", {statistics['ignored_tensors']:,} ignored" if statistics["ignored_tensors"] else ""
    if not total:
        sizes = f"{counted(statistics['tensors'], 'tensor')}, {counted(statistics['total'], 'value')}"
        return Summary(f"{sizes}{ignored}, largest error {figure(statistics['max_absolute_error'])}")
    lines = []
    for index, finding in enumerate(findings):
        name, code, details = finding["location"]["tensor"], finding["code"], finding["details"]
        if index < _FINDINGS_IN_FULL and code == "numeric_mismatch":
            lines += [f"tensor {name}  {kind(details, 'expected')}", *describe(code, details)]
        else:
            lines.append(f"tensor {name}: {one_line(code, details)}")
    if total > len(findings):
        lines.append(f"and {total - len(findings):,} more")
    lines += _advice(report)
    return Summary(
        f"{total:,} of {counted(statistics['tensors'], 'tensor')} differ{'s' * (total == 1)}{ignored}", lines
    )


def _advice(report: dict[str, Any]) -> Iterator[str]:
    if {"missing_tensor", "unexpected_tensor"} <= {finding["code"] for finding in report["findings"]}:
        yield 'if only the names changed, pair them: "rename": {"ACTUAL NAME": "EXPECTED NAME"}'
    changed = [f["details"] for f in report["findings"] if f["code"] == "dtype_mismatch"]
    if any(may_stand_for(details["expected_dtype"], details["actual_dtype"]) for details in changed):
        yield "to compare the values across floating dtypes, add --rule allow_dtype_change=true"
    exact = [f["details"] for f in report["findings"] if f["details"].get("allowed") == {}]
    is_tolerant = any(report["rules"].get(name) for name in Tolerances.__struct_fields__)
    if is_tolerant and any(is_whole(details["expected_dtype"]) for details in exact):
        yield "integer and bool tensors stay exact unless an override names them"
    if is_tolerant and any("param_groups" in f["location"].get("tensor", "") for f in report["findings"]):
        yield "an optimizer's param_groups stay exact unless an override names them"


def _lone(statistics: dict[str, Any], findings: list[dict[str, Any]]) -> Summary:
    if findings:
        return Summary(kind(statistics, "expected"), describe(findings[0]["code"], findings[0]["details"]))
    norm = "".join(f", {name} {figure(statistics[name])}" for name in _NORMS if name in statistics)
    largest = figure(statistics["max_absolute_error"])
    return Summary(f"{kind(statistics, 'expected')}, largest error {largest}{norm}")


def describe(code: str, details: dict[str, Any]) -> list[str]:
    """The indented lines for one tensor finding."""
    if code != "numeric_mismatch":
        return ["  " + one_line(code, details)]
    lines = [_share(details)]
    # Under a norm alone the first samples are any values that are not equal, and mostly noise.
    samples = details["samples"][:_SAMPLES_SHOWN]
    if details["allowed"] and details["allowed"].keys() <= set(_NORMS):
        samples = []
    lines += [_sample(sample, details) for sample in samples]
    if details["worst"] not in samples:
        lines.append("worst " + _sample(details["worst"], details))
    if details["passing_relative"] is None:
        lines.append("a NaN or an infinity differs, which no tolerance passes")
        if any(sample["expected"] == sample["actual"] == "NaN" for sample in details["samples"]):
            lines[-1] += "; equal_nan passes a NaN that both sides have"
    elif details["expected_dtype"] != "bool":
        passing = {name: details[f"passing_{name}"] for name in ("absolute", "relative")}
        ways = " or ".join(
            f"{name} {_upwards(value)}" for name, value in passing.items() if value is not None
        )
        cosine = "" if details["cosine"] is None else f", cosine {details['cosine']:g}"
        lines.append(f"would pass at {ways}; relative_l2 {figure(details['relative_l2'])}{cosine}")
    return ["  " + line for line in lines]


def one_line(code: str, details: dict[str, Any]) -> str:
    if code == "missing_tensor":
        return f"missing from actual, {kind(details, 'expected')}"
    if code == "unexpected_tensor":
        return f"only in actual, {kind(details, 'actual')}"
    if code == "numeric_mismatch":
        return f"{_share(details)}, worst error {figure(details['worst']['absolute_error'])}"
    if code == "value_mismatch":
        return "  ".join(f"{side} {shown_briefly(details[side], 60)}" for side in ("expected", "actual"))
    what = code.removesuffix("_mismatch")
    return f"{what} differs: expected {kind(details, 'expected')}, actual {kind(details, 'actual')}"


def kind(details: dict[str, Any], side: str) -> str:
    return f"{details[f'{side}_dtype']} {details[f'{side}_shape']}"


def figure(value: Any, digits: int = 3) -> str:
    """A number of a report, in few digits. Whole numbers keep them all."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, dict):
        return f"({figure(value['real'], digits)}, {figure(value['imag'], digits)}j)"
    return f"{float(value):.{digits}g}" if isinstance(value, float | Decimal) else str(value)


def format_distinct(expected: Any, actual: Any, fewest: int = 6) -> tuple[str, str]:
    """Two values with one digit more than it takes to show that they differ."""
    for digits in range(fewest, 17):
        if figure(expected, digits) != figure(actual, digits):
            return figure(expected, digits + 1), figure(actual, digits + 1)
    return figure(expected, 17), figure(actual, 17)


def _share(details: dict[str, Any]) -> str:
    limits = Tolerances(**details["allowed"])
    share = f"{details['mismatched']:,} of {counted(details['total'], 'value')}"
    each = Tolerances(limits.absolute, limits.relative)
    share += f" outside {each}" if each.stated() else " not equal"
    over = [
        "{} {} is over the limit of {}".format(name, *format_distinct(details[name], limit, fewest=2))
        for name, limit in limits.stated().items()
        if name in _NORMS and details["passing_relative"] is not None
    ]
    return f"{' and '.join(over)} ({share})" if over else share


def _sample(sample: dict[str, Any], details: dict[str, Any]) -> str:
    expected, actual = format_distinct(sample["expected"], sample["actual"])
    error = "" if details["expected_dtype"] == "bool" else f"  error {figure(sample['absolute_error'])}"
    return f"{sample['coordinate']}  expected {expected}  actual {actual}{error}"


def _upwards(value: float) -> str:
    """Rounded up, so that the tolerance passes as it is printed."""
    return f"{float(Context(3, ROUND_CEILING).create_decimal(str(value))):g}"
