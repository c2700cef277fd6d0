"""Whether a replay still gives what was recorded."""

import contextlib
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from json_regress.canonical import dumps_line
from json_regress.errors import Failure
from json_regress.jsontext import escape_key
from json_regress.ordering import utf16_order
from json_regress.plugins.hooks import MODES
from json_regress.reporting.report import Report
from json_regress.reporting.summary import MIXED_MODES

# Wording changes between releases. Each mode names its own volatile fields.
# A rule may select nothing in a bundle only because what it selected lay inside an ignored value.
# Which examples a group has is a matter of presentation.
_VOLATILE = {"tool_version", "message", "unused_rules", "finding_groups"}
# Below these lies the user's own data, where those names mean nothing special and no field is added.
_VERBATIM = {"rules", "value"}
# These say that the replay could not run here, not that the result changed.
_NOT_A_RESULT = {"io_error", "plugin_error", "internal_error"}
_ABSENT = object()


def find_drift(recorded: dict[str, Any], report: Report) -> Failure | None:
    """The first recorded field, in the report's own order, that has another value now, or None.

    If `recorded` has `"findings_total": 3` and `report` has 2, the failure's path is `/findings_total`,
    unless a field before it changed too. A field that only `report` has is not drift.
    """
    current = report.to_exact_dict()
    first = current["first_difference"]
    if report.status == "error" and first["code"] in _NOT_A_RESULT:
        return None
    for path, was, now in _changes(recorded, current, "", _volatile_fields(current["mode"])):
        message = f"the failure did not reproduce: {path} was {_brief(was)} and is now {_brief(now)}"
        if report.status == "error" and "message" in first["details"]:
            message += f" ({first['code']}: {first['details']['message']})"
        details = {"field": path, "recorded": _brief(was), "current": _brief(now)}
        return Failure("replay_drift", message, {"path": path}, details)
    return None


def _volatile_fields(mode: str) -> set[str]:
    fields = set(_VOLATILE)
    for name in MODES.names():
        if mode in (name, MIXED_MODES):
            # A mode that is broken did not run.
            with contextlib.suppress(Failure):
                fields.update(MODES.load(name).call("volatile_fields", list) or ())
    return fields


def _changes(
    recorded: Any, current: Any, path: str, volatile: set[str] | None
) -> Iterator[tuple[str, Any, Any]]:
    """Each (path, recorded value, current value) that differs. `volatile` is None inside the user's data."""
    if isinstance(recorded, dict) and isinstance(current, dict):
        keys = recorded.keys() | current.keys() if volatile is None else recorded.keys() - volatile
        for key in sorted(keys, key=utf16_order):
            if key == "rules" and path and volatile is not None:
                # A file's share of the report's rules grows when its mode learns one of them.
                continue
            members = recorded.get(key, _ABSENT), current.get(key, _ABSENT)
            yield from _changes(*members, f"{path}/{escape_key(key)}", None if key in _VERBATIM else volatile)
    elif isinstance(recorded, list) and isinstance(current, list):
        for index, elements in enumerate(zip_longest(recorded, current, fillvalue=_ABSENT)):
            yield from _changes(*elements, f"{path}/{index}", volatile)
    elif recorded != current or isinstance(recorded, bool) != isinstance(current, bool):
        yield path, recorded, current


def _brief(value: object) -> str:
    if value is _ABSENT:
        return "absent"
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "an array"
    text = dumps_line(value)
    return text if len(text) <= 100 else text[:100] + "..."
