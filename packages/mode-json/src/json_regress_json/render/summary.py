"""The mode's lines of the text summary: the first findings, and the rules that would express an intent."""

import json
import re
from typing import Any, NamedTuple

import msgspec

from json_regress.plugin import Summary, left_out_lines
from json_regress.terminal import counted
from json_regress.values import is_small_setting
from json_regress_json.compare.findings import Group, MovedArray, Scrambled, Statistics
from json_regress_json.compare.numbers import round_up
from json_regress_json.render.findings import describe, in_natural_order, shares_by_pattern, summary_line
from json_regress_json.rules.paths import format_pattern, parse_path

_FINDINGS_SHOWN = 10
_FINDINGS_SHOWN_WITH_ADVICE = 5
_ADVICE_SHOWN = 5
_DIFF_LINES_SHOWN = 8
_VALUE_WIDTH = 60
# Fewer findings than this at one pattern are separate changes, and get no advice.
_MANY = 3
# Numbers further apart than this are not noise.
_NOISE = 0.01
_OWN_CODES = ("value_mismatch", "type_mismatch", "outside_tolerance", "missing", "unexpected")


class _Advice(NamedTuple):
    """For findings that share a cause, the rule that would say that the cause is intended."""

    observation: str
    condition: str = ""
    field: str = ""
    entry: object = None

    def lines(self) -> list[str]:
        if not self.field:
            return [self.observation]
        rule = f'"{self.field}": {json.dumps([self.entry], ensure_ascii=False)}'
        return [self.observation, f"  {self.condition}: {rule}"]


def summarise(report: dict[str, Any], in_full: bool) -> Summary:
    """The summary of one pair's report."""
    total = report["findings_total"]
    if not total:
        return Summary("no differences")
    statistics = msgspec.convert(report["statistics"], Statistics)
    groups = statistics.patterns or []
    advice = _for_spared_setting(groups, report["rules"])
    advice += _advise(groups, statistics.moved or [], statistics.scrambled or [])
    count = _FINDINGS_SHOWN
    if advice and total > _FINDINGS_SHOWN:
        count = min(max(_FINDINGS_SHOWN_WITH_ADVICE, len(groups)), _FINDINGS_SHOWN)
    shares = shares_by_pattern(report, None if in_full else count)
    lines = []
    for finding in in_natural_order(finding for share in shares for finding in share.findings):
        described = describe(finding, _VALUE_WIDTH)
        lines.append(summary_line(finding, groups, described))
        diff = described.diff if in_full else described.diff[:_DIFF_LINES_SHOWN]
        lines += [f"    {line}" for line in diff]
        if more := len(described.diff) - len(diff):
            lines.append(f"    and {counted(more, 'more line')}: --all or --html shows them")
    lines += left_out_lines(report, shares, in_full)
    for each in advice if in_full else advice[:_ADVICE_SHOWN]:
        lines += each.lines()
    return Summary(counted(total, "difference"), lines)


def _for_spared_setting(groups: list[Group], rules: dict[str, Any]) -> list[_Advice]:
    """Say why a setting such as `lr` differs, though the rules have an `absolute` for every number."""
    entries = [entry for entry in rules.get("tolerances", ()) if entry["path"].endswith("..*")]
    if not any(each.get("absolute") for each in (rules, *entries)):
        return []
    numbers = (group.pattern.rstrip("[*]'\"") for group in groups if group.type == "number")
    last_names = (re.split("[.'\"]", pattern)[-1] for pattern in numbers)
    setting = min(filter(is_small_setting, last_names), default=None)
    return [_Advice(f'"absolute" does not reach {setting}: name it in "tolerances"')] if setting else []


def _advise(groups: list[Group], moved: list[MovedArray], scrambled: list[Scrambled]) -> list[_Advice]:
    """Arrays whose elements have moved come first, since they explain the groups inside them."""
    advice = []
    shifted = {array.pattern for array in moved if array.elements == "shifted"}
    for records in scrambled:
        inside = [group for group in groups if group.pattern.startswith(records.pattern + "[*]")]
        if records.key is None:
            if any(array.pattern == records.pattern for array in moved):
                continue
            # Noise in every number calls for tolerances. Matchers for every member would pass anything.
            inside = [group for group in inside if group.type and _for_group(group).field != "tolerances"]
        if inside and records.pattern not in shifted:
            advice.append(_for_records(records))
            groups = [group for group in groups if group not in inside]
    for array in moved:
        elements = array.pattern + "[*]"
        inside = [group for group in groups if group.pattern.startswith(elements)]
        # Elements that were only added or dropped at the end have shifted nothing.
        if any(group.pattern != elements or group.code not in ("missing", "unexpected") for group in inside):
            advice.append(_for_array(array))
            groups = [group for group in groups if group not in inside]
    containers = dict.fromkeys(group.container_tolerance for group in groups)
    advice += [_for_container(path, groups) for path in containers if path is not None]
    if any(group.are_exact_integers for group in groups):
        advice.append(_Advice('integers stay exact unless an entry of "tolerances" names their path'))
    recurring = (group for group in groups if group.count >= _MANY and group.container_tolerance is None)
    return advice + list(map(_for_group, recurring))


def _for_container(path: str, groups: list[Group]) -> _Advice:
    """For a tolerance that selects an object or an array, the pattern of the numbers in it that differ."""
    segments = parse_path(path)
    container = format_pattern(
        segment._replace(name=None) if segment.position is not None else segment for segment in segments
    )
    inside = [parse_path(group.pattern) for group in groups if group.container_tolerance == path]
    are_children = not any(segment.descends for segment in segments) and all(
        len(numbers) == len(segments) + 1 for numbers in inside
    )
    meant = container + ("[*]" if are_children else "..*")
    return _Advice(
        f"tolerances: {json.dumps(path, ensure_ascii=False)} selects a container, and so no number; "
        f"for the numbers in it, write {json.dumps(meant, ensure_ascii=False)}"
    )


def _for_records(records: Scrambled) -> _Advice:
    path = records.pattern
    if records.key is None:
        observation = f"every member differs in records of {path}, as if they faced the wrong partners"
        entry = {"path": path, "match": "key", "keys": ["NAME"]}
        return _Advice(observation, "to pair them by a member that names each", "arrays", entry)
    observation = f"the records of {path} are in another order"
    entry = {"path": path, "match": "key", "keys": [records.key]}
    return _Advice(observation, "to pair them by their key", "arrays", entry)


def _for_array(array: MovedArray) -> _Advice:
    path = array.pattern
    if array.elements == "shifted":
        observation = f"an insertion or a removal shifts the elements of {path}"
        return _Advice(observation, "to report only that", "arrays", {"path": path, "match": "aligned"})
    observation = f"{path} has the same elements in another order"
    return _Advice(observation, "if order does not matter", "arrays", {"path": path, "match": "unordered"})


def _for_group(group: Group) -> _Advice:
    path = group.pattern
    observation = f"{group.count:,} x {group.code} at {path}"
    absolute, relative = group.max_absolute_error, group.max_relative_error
    if absolute is not None and relative is not None:
        observation += f", errors up to {absolute:.3g} (relative {relative:.3g})"
        if 0 < relative < _NOISE or 0 < absolute < _NOISE:
            name, error = (
                ("relative", relative) if relative < min(absolute, _NOISE) else ("absolute", absolute)
            )
            return _Advice(
                observation, "if that is noise", "tolerances", {"path": path, name: round_up(error)}
            )
    if group.type == "number":
        # A matcher would pass any number at all, which suits only a clock or an id.
        if group.tolerance:
            return _Advice(f"{observation}: too far apart for noise")
        entry = {"path": path, "type": "number", "minimum": "LEAST", "maximum": "MOST"}
        return _Advice(
            observation, "that is more than noise; if any value in a range is right", "matchers", entry
        )
    if group.type:
        return _Advice(observation, "if it may change", "matchers", {"path": path, "type": group.type})
    if group.parent:
        return _Advice(observation, "if new members are welcome", "allow_extra", group.parent)
    # Ignoring every element, or a value that a rule is there to check, would give up too much.
    if path.endswith("[*]") or group.code not in _OWN_CODES:
        return _Advice(observation)
    return _Advice(observation, "if it does not matter", "ignore_paths", path)
