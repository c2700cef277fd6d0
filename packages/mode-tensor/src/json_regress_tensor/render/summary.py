"""The lines that tell a person what broke in a tensor, where, and by how much."""

from collections.abc import Iterator
from decimal import ROUND_CEILING, Context, Decimal
from typing import Any

import msgspec

from json_regress.canonical import dumps_line
from json_regress.jsontext import shown_apart
from json_regress.ordering import natural_order
from json_regress.plugin import Summary, left_out_lines, listed_findings, shares
from json_regress.terminal import counted
from json_regress.values import is_small_setting
from json_regress_tensor.compare.findings import Attributes, Compared, FailedValue, Mismatch, Statistics
from json_regress_tensor.compare.names import OPTIMIZER_SETTING, Names, name_from_root
from json_regress_tensor.model.dtypes import is_whole, may_stand_for
from json_regress_tensor.rules import NumericRules, Tolerances

_NORMS = ("relative_l2", "row_relative_l2")
_SAMPLES_SHOWN = 3
_FINDINGS_IN_FULL = 3
_FINDINGS_SHOWN = 12
_UNDER_A_TOLERANCE = Names(NumericRules(schema_version=1, mode="tensor", absolute=1.0))


def summarise(report: dict[str, Any], in_full: bool) -> Summary:
    summary = _named(report, in_full) if "tensors" in report["statistics"] else _lone(report, in_full)
    if members := report["statistics"].get("uncompared_members"):
        return Summary(summary.headline, [*summary.lines, f"not compared: {', '.join(members)}"])
    return summary


def _named(report: dict[str, Any], in_full: bool) -> Summary:
    statistics, total = msgspec.convert(report["statistics"], Statistics), report["findings_total"]
    tensors = counted(statistics.tensors, "tensor")
    ignored = f", {statistics.ignored_tensors:,} ignored" if statistics.ignored_tensors else ""
    if not total:
        largest = figure(statistics.max_absolute_error)
        return Summary(f"{tensors}, {counted(statistics.total, 'value')}{ignored}, largest error {largest}")
    dealt = shares(report, None if in_full else _FINDINGS_SHOWN)
    findings = [finding for share in dealt for finding in share.findings]
    findings.sort(key=lambda finding: natural_order(finding["location"]["tensor"]))
    lines = []
    for index, finding in enumerate(findings):
        name, code, details = finding["location"]["tensor"], finding["code"], finding["details"]
        full_name = _full_name(finding)
        if (in_full or index < _FINDINGS_IN_FULL) and code == "numeric_mismatch":
            kind = msgspec.convert(details, Attributes).expected_kind
            lines += [f"tensor {name}  {kind}", *describe(code, details, in_full, full_name)]
        else:
            remarks = filter(None, [one_line(code, details), what_would_pass(code, details, full_name)])
            lines.append(f"tensor {name}: {'; '.join(remarks)}")
    lines += left_out_lines(report, dealt, in_full)
    differ = "differs" if total == 1 else "differ"
    return Summary(f"{total:,} of {tensors} {differ}{ignored}", [*lines, *_advice(report)])


def _full_name(finding: dict[str, Any]) -> str:
    return name_from_root(finding["location"]["path"], finding["location"]["tensor"])


def _advice(report: dict[str, Any]) -> Iterator[str]:
    findings = [finding for share in shares(report) for finding in share.findings]
    if entry := report["statistics"].get("suggested_rename"):
        yield f'if only the names changed, this pairs them: "rename": {dumps_line(entry)}'
    elif {"missing_tensor", "unexpected_tensor"} <= {finding["code"] for finding in findings}:
        yield 'if only the names changed, pair them: "rename": {"ACTUAL NAME": "EXPECTED NAME"}'
    changed = [finding["details"] for finding in findings if finding["code"] == "dtype_mismatch"]
    if any(may_stand_for(details["expected_dtype"], details["actual_dtype"]) for details in changed):
        yield "to compare the values across floating dtypes, add --rule allow_dtype_change=true"
    exact = [finding for finding in findings if finding["details"].get("allowed") == {}]
    is_tolerant = any(report["rules"].get(name) for name in Tolerances.__struct_fields__)
    if is_tolerant and any(is_whole(finding["details"]["expected_dtype"]) for finding in exact):
        yield "integer and bool tensors stay exact unless an override names them"
    if (is_tolerant or report["rules"].get("overrides")) and any(
        OPTIMIZER_SETTING.search(_full_name(finding)) for finding in exact
    ):
        yield "an optimizer's param_groups and learning rates stay exact unless an override names them"
    elif report["rules"].get("absolute"):
        last_names = (finding["location"]["tensor"].rpartition(".")[2] for finding in exact)
        if name := min(filter(is_small_setting, last_names), default=None):
            yield f"absolute does not reach {name} unless an override names it"


def _lone(report: dict[str, Any], in_full: bool) -> Summary:
    if findings := listed_findings(report):
        code, details = findings[0]["code"], findings[0]["details"]
        kind = msgspec.convert(details, Attributes).expected_kind
        return Summary(kind, describe(code, details, in_full, name=""))
    statistics = msgspec.convert(report["statistics"], Compared)
    parts = [statistics.expected_kind, f"largest error {figure(statistics.max_absolute_error)}"]
    parts += [
        f"{name} {figure(report['statistics'][name])}" for name in _NORMS if name in report["statistics"]
    ]
    return Summary(", ".join(parts))


def describe(code: str, details: dict[str, Any], in_full: bool = False, name: str | None = None) -> list[str]:
    """The indented lines for one tensor finding, given its `code` and `details` as the report has them.

    For a `numeric_mismatch` they are the share of values that fail, the first few, and what would pass.
    `in_full` lists every value that the finding has. `name` is as for `where_to_set`.
    """
    if code != "numeric_mismatch":
        return ["  " + one_line(code, details)]
    mismatch = msgspec.convert(details, Mismatch)
    samples = mismatch.samples if in_full else mismatch.samples[:_SAMPLES_SHOWN]
    if mismatch.allowed and mismatch.allowed.keys() <= set(_NORMS):
        # Under a norm alone the first samples are any values that are not equal, and mostly noise.
        samples = []
    lines = [_what_fails(mismatch), *(_sample(sample, mismatch) for sample in samples)]
    if mismatch.worst not in samples:
        lines.append("worst " + _sample(mismatch.worst, mismatch))
    if mismatch.passing_relative is None:
        lines.append("a NaN or an infinity differs, which no tolerance passes")
        if any(sample.expected == sample.actual == "NaN" for sample in mismatch.samples):
            lines[-1] += "; equal_nan passes a NaN that both sides have"
    elif mismatch.expected_dtype != "bool":
        cosine = "" if mismatch.cosine is None else f", cosine {mismatch.cosine:g}"
        each = {rule: value for rule, value in passing_tolerances(mismatch).items() if rule not in _NORMS}
        ways = _would_pass(each, mismatch, name)
        lines.append(f"{ways}; relative_l2 {figure(mismatch.relative_l2)}{cosine}")
    return ["  " + line for line in lines]


def passing_tolerances(mismatch: Mismatch) -> dict[str, str]:
    """The least value of each rule under which the tensor passes: of the norms, those that it has."""
    if mismatch.passing_relative is None or mismatch.expected_dtype == "bool":
        return {}
    passing = {"absolute": mismatch.passing_absolute, "relative": mismatch.passing_relative}
    for name in _NORMS:
        if name in mismatch.allowed and (norm := getattr(mismatch, name)):
            # A report has a norm to six digits, which may be a little below the norm itself.
            passing[name] = float(norm) * (1 + 1e-5)
    return {name: upwards(value) for name, value in passing.items() if value}


def what_would_pass(code: str, details: dict[str, Any], name: str | None = None) -> str:
    """Such as `would pass at absolute 0.5 or relative 0.334`. Empty if the finding is not about numbers."""
    if code != "numeric_mismatch":
        return ""
    mismatch = msgspec.convert(details, Mismatch)
    if mismatch.passing_relative is None:
        return "no tolerance passes"
    return _would_pass(passing_tolerances(mismatch), mismatch, name)


def _would_pass(tolerances: dict[str, str], mismatch: Mismatch, name: str | None) -> str:
    if not tolerances:
        return ""
    ways = " or ".join(f"{rule} {value}" for rule, value in tolerances.items())
    return f"would pass at {ways}{where_to_set(name, str(mismatch.expected_dtype))}"


def where_to_set(name: str | None, dtype: str) -> str:
    """The words that follow a passing tolerance, if it would not reach this tensor as a top-level rule.

    `name` is empty for a tensor that is alone in its input, and None if only the dtype is known.
    """
    if _UNDER_A_TOLERANCE.tolerances(name or "", dtype).absolute:
        return ""
    if name == "":
        return " (within a directory, in an override for its file)"
    return " in an override that names it"


def one_line(code: str, details: dict[str, Any]) -> str:
    """A tensor finding in a few words, such as `shape differs: expected float32 [2], actual float32 [3]`."""
    if code == "numeric_mismatch":
        mismatch = msgspec.convert(details, Mismatch)
        if mismatch.passing_relative is None:
            return f"{_what_fails(mismatch)}, with a NaN or an infinity"
        return f"{_what_fails(mismatch)}, worst error {figure(mismatch.worst.absolute_error)}"
    sides = msgspec.convert(details, Attributes)
    if code == "missing_tensor":
        return f"missing from actual, {sides.expected_kind}"
    if code == "unexpected_tensor":
        return f"only in actual, {sides.actual_kind}"
    if code == "value_mismatch":
        return "expected {}  actual {}".format(*shown_apart(sides.expected, sides.actual, 60))
    what = code.removesuffix("_mismatch")
    return f"{what} differs: expected {sides.expected_kind}, actual {sides.actual_kind}"


def figure(value: Any, digits: int = 3) -> str:
    """A number of a report, in few digits. Whole numbers keep them all: `figure(0.12345)` is `0.123`."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, dict):
        return f"({figure(value['real'], digits)}, {figure(value['imag'], digits)}j)"
    return f"{float(value):.{digits}g}" if isinstance(value, float | Decimal) else str(value)


def format_distinct(expected: Any, actual: Any, fewest: int = 6) -> tuple[str, str]:
    """Two values with one digit more than it takes to show that they differ.

    `format_distinct(1.0, 1.00000012345)` is `("1", "1.00000012")`.
    """
    for digits in range(fewest, 17):
        if figure(expected, digits) != figure(actual, digits):
            return figure(expected, digits + 1), figure(actual, digits + 1)
    return figure(expected, 17), figure(actual, 17)


def _what_fails(mismatch: Mismatch) -> str:
    """Such as `1 of 8 values outside absolute 0.0001`, after any norm that is over its limit."""
    allowed = Tolerances(**mismatch.allowed)
    share = f"{mismatch.mismatched:,} of {counted(mismatch.total, 'value')}"
    each = Tolerances(allowed.absolute, allowed.relative)
    share += f" outside {each}" if each.stated() else " not equal"
    over = []
    for name in _NORMS:
        if name in mismatch.allowed and mismatch.passing_relative is not None:
            seen, limit = format_distinct(getattr(mismatch, name), mismatch.allowed[name], fewest=2)
            over.append(f"{name} {seen} is over the limit of {limit}")
    return f"{' and '.join(over)} ({share})" if over else share


def _sample(sample: FailedValue, mismatch: Mismatch) -> str:
    expected, actual = format_distinct(sample.expected, sample.actual)
    error = "" if mismatch.expected_dtype == "bool" else f"  error {figure(sample.absolute_error)}"
    return f"{sample.coordinate}  expected {expected}  actual {actual}{error}"


def upwards(value: float) -> str:
    """Rounded up, so that the tolerance passes as it is printed: `upwards(0.1231)` is `0.124`."""
    return f"{float(Context(3, ROUND_CEILING).create_decimal(str(value))):g}"
