"""What findings have in common: the report's statistics, from which the summary advises."""

from operator import sub, truediv
from typing import Any

from json_regress_json.compare import raw
from json_regress_json.compare.batch import Pairs

_MAX_GROUPS = 1000
_SHOWN_GROUPS = 20


class Groups:
    """Findings by pattern and code. The parts of a streamed file each have one, merged in order."""

    def __init__(self) -> None:
        self.total = 0
        self._patterns: dict[tuple[str, str], dict[str, Any]] = {}
        self._moved: dict[str, str] = {}

    def add(self, group: dict[str, Any]) -> None:
        key = group["pattern"], group["code"]
        if known := self._patterns.get(key):
            known["count"] += group["count"]
            if known.get("tolerance") != group.get("tolerance"):
                known.pop("tolerance", None)
            if known.get("type") != group.get("type"):
                for field in ("type", "max_absolute_error", "max_relative_error"):
                    known.pop(field, None)
            for field in known.keys() & {"max_absolute_error", "max_relative_error"}:
                known[field] = max(known[field], group[field])
        elif len(self._patterns) < _MAX_GROUPS:
            self._patterns[key] = group

    def note_moved(self, pattern: str, how: str) -> None:
        if len(self._moved) < _SHOWN_GROUPS:
            self._moved.setdefault(pattern, how)

    def merge(self, other: "Groups") -> None:
        self.total += other.total
        for group in other._patterns.values():
            self.add(group)
        for pattern, how in other._moved.items():
            self.note_moved(pattern, how)

    def statistics(self) -> dict[str, Any]:
        if not self.total:
            return {}
        largest = sorted(
            self._patterns.values(), key=lambda group: (-group["count"], group["pattern"], group["code"])
        )
        moved = [{"pattern": pattern, "elements": how} for pattern, how in sorted(self._moved.items())]
        return {"patterns": largest[:_SHOWN_GROUPS], "moved": moved}


def group_of(code: str, pairs: Pairs) -> dict[str, Any]:
    group: dict[str, Any] = {"pattern": pairs.pattern(), "code": code, "count": len(pairs)}
    if code == "unexpected" and pairs.parent is not None and pairs.are_members:
        group["parent"] = pairs.parent.pattern()
    if code in ("value_mismatch", "outside_tolerance"):
        (kind,) = raw.kinds(pairs.expected[:1])
        if code == "outside_tolerance":
            rule = pairs.scope.tolerances[0]
            group["tolerance"] = {"absolute": float(rule.absolute), "relative": float(rule.relative)}
        group["type"] = raw.KIND_NAMES[kind]
        if kind == raw.NUMBER:
            xs, ys = raw.doubles(pairs.expected), raw.doubles(pairs.actual)
            errors = list(map(abs, map(sub, xs, ys)))
            shares = map(truediv, errors, map(max, map(abs, xs), map(abs, ys)))
            group["max_absolute_error"] = float(f"{min(max(errors), 1e308):.6g}")
            group["max_relative_error"] = float(f"{min(max(shares), 2):.6g}")
    return group
