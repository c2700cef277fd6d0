"""For findings that share a cause, the rule that would say that the cause is intended."""

import json
from decimal import ROUND_CEILING, Context
from typing import Any, NamedTuple

# Fewer findings than this at one pattern are separate changes, not a habit of the data.
_MANY = 3
# Numbers further apart than this are not noise.
_NOISE = 0.01


class Advice(NamedTuple):
    observation: str
    condition: str
    rule: str
    """A member of the rules object, as JSON text."""


def advise(statistics: dict[str, Any]) -> list[Advice]:
    groups = statistics.get("patterns", [])
    advice = []
    for array in statistics.get("moved", []):
        elements = array["pattern"] + "[*]"
        inside = [group for group in groups if group["pattern"].startswith(elements)]
        if any(
            group["pattern"] != elements or group["code"] not in ("missing", "unexpected") for group in inside
        ):
            advice.append(_for_array(array["pattern"], array["elements"]))
            groups = [group for group in groups if group not in inside]
    return advice + [_for_group(group) for group in groups if group["count"] >= _MANY]


def round_up(number: float) -> float:
    """To two significant digits, and a little above the number even if it has no more."""
    return float(Context(prec=2, rounding=ROUND_CEILING).create_decimal_from_float(number * (1 + 1e-5)))


def _for_array(pattern: str, how: str) -> Advice:
    if how == "shifted":
        rule = _rule("arrays", {"path": pattern, "match": "aligned"})
        return Advice(
            f"an insertion or a removal shifts the elements of {pattern}", "to report only that", rule
        )
    rule = _rule("arrays", {"path": pattern, "match": "unordered"})
    return Advice(f"{pattern} has the same elements in another order", "if order does not matter", rule)


def _for_group(group: dict[str, Any]) -> Advice:
    pattern, code = group["pattern"], group["code"]
    observation = f"{group['count']:,} x {code} at {pattern}"
    if "max_absolute_error" in group:
        absolute, relative = group["max_absolute_error"], group["max_relative_error"]
        observation += f", errors up to {absolute:.3g} (relative {relative:.3g})"
        if 0 < relative < _NOISE or 0 < absolute < _NOISE:
            limit = (
                {"relative": round_up(relative)}
                if relative < min(absolute, _NOISE)
                else {"absolute": round_up(absolute)}
            )
            return Advice(observation, "if that is noise", _rule("tolerances", {"path": pattern, **limit}))
    if "type" in group:
        return Advice(
            observation, "if it may change", _rule("matchers", {"path": pattern, "type": group["type"]})
        )
    if code == "unexpected" and group.get("parent"):
        return Advice(observation, "if new members are welcome", _rule("allow_extra", group["parent"]))
    if pattern.endswith("[*]") or code == "matcher_mismatch":
        return Advice(observation, "", "")
    return Advice(observation, "if it does not matter", _rule("ignore_paths", pattern))


def _rule(field: str, entry: object) -> str:
    return f'"{field}": {json.dumps([entry], ensure_ascii=False)}'
