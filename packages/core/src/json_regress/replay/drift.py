"""Whether a replay still gives what was recorded."""

from collections.abc import Iterator
from typing import Any

from json_regress.canonical import dumps_line
from json_regress.errors import Failure
from json_regress.jsontext import escape_key
from json_regress.ordering import utf16_order
from json_regress.reporting.report import Report

# Wording changes between releases, and sums of floats may differ in their last digit between machines.
_NEVER_DRIFT = {"tool_version", "message", "relative_l2", "cosine"}
# Below these lies the user's own data, where those names mean nothing special and no field is added.
_VERBATIM = {"rules", "value"}
# These say that the replay could not run here, not that the result changed.
_NOT_A_RESULT = {"io_error", "plugin_error", "internal_error"}
_ABSENT = object()


def find_drift(recorded: dict[str, Any], report: Report) -> Failure | None:
    """The first recorded field, in the report's own order, that has another value now."""
    current = report.to_exact_dict()
    first = current["first_difference"]
    if report.status == "error" and first["code"] in _NOT_A_RESULT:
        return None
    for path, was, now in _changes(recorded, current, "", verbatim=False):
        message = f"the failure did not reproduce: {path} was {_brief(was)} and is now {_brief(now)}"
        if report.status == "error" and "message" in first["details"]:
            message += f" ({first['code']}: {first['details']['message']})"
        details = {"field": path, "recorded": _brief(was), "current": _brief(now)}
        return Failure("replay_drift", message, {"path": path}, details)
    return None


def _changes(was: Any, now: Any, path: str, verbatim: bool) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(was, dict) and isinstance(now, dict):
        keys = was.keys() | now.keys() if verbatim else was.keys() - _NEVER_DRIFT
        for key in sorted(keys, key=utf16_order):
            below = f"{path}/{escape_key(key)}"
            yield from _changes(
                was.get(key, _ABSENT), now.get(key, _ABSENT), below, verbatim or key in _VERBATIM
            )
    elif isinstance(was, list) and isinstance(now, list):
        for index in range(max(len(was), len(now))):
            old, new = (items[index] if index < len(items) else _ABSENT for items in (was, now))
            yield from _changes(old, new, f"{path}/{index}", verbatim)
    elif was != now or isinstance(was, bool) != isinstance(now, bool):
        yield path, was, now


def _brief(value: object) -> str:
    if value is _ABSENT:
        return "absent"
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "an array"
    text = dumps_line(value)
    return text if len(text) <= 100 else text[:100] + "..."
