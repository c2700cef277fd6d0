"""Laying rules over each other: the project's, those of its `files` entries, and those of this run.

Lists of paths and of per-path rules add up, and for one path the nearer entry wins. Any other field comes
whole from the nearer layer:

    farther   ignore_paths ["/at"]         tolerances [/loss 0.1, /acc 0.1]   keys ["id", "day"]
    nearer    ignore_paths ["/id"]         tolerances [/loss 0.5]             keys ["id"]
    merged    ignore_paths ["/at", "/id"]  tolerances [/acc 0.1, /loss 0.5]   keys ["id"]

Core knows no mode's fields, so it goes by their shape. These are rules as they were written, not yet checked.
"""

import re
from collections.abc import Iterator
from typing import Any

from json_regress.values import parse_path, pointer

Fields = dict[str, Any]

_LISTS_OF_PATHS = ("ignore", "allow_")
SHARED_IGNORE_RULES = ("ignore", "ignore_paths")
_SELECTORS = ("path", "match", "column")


def merge(farther: Fields, nearer: Fields) -> Fields:
    """The fields of both layers, as the module's example shows."""
    merged = farther | nearer
    for field, value in nearer.items():
        if _adds_up(field, farther.get(field)) and _adds_up(field, value):
            merged[field] = _not_in(farther[field], value) + value
    return merged


def stack(project: Fields, run: Fields) -> Fields:
    """One set of rules that does what the two layers do, so that a replay needs no project file.

    A `files` entry goes over the top-level fields, but the run's fields must go over the project's entries.
    So each of those entries loses what the run sets.
    """
    entries = [_under(entry, run) for entry in project.get("files", ())] + run.get("files", [])
    stacked = merge(top_level(project), top_level(run))
    return stacked | {"files": entries} if entries else stacked


def top_level(rules: Fields) -> Fields:
    """The rules without their `files` entries."""
    return {field: value for field, value in rules.items() if field != "files"}


def globs_of(entry: Fields) -> list[str]:
    """The `match` of a `files` entry, which is one glob or several."""
    return [entry["match"]] if isinstance(entry["match"], str) else list(entry["match"])


def selector_of(item: object) -> str | None:
    """What one item of a rule selects: `/loss` for `{"path": "/loss", "absolute": 0.1}`, or for `"/loss"`."""
    if isinstance(item, dict):
        item = next((item[key] for key in _SELECTORS if key in item), None)
    return item if isinstance(item, str) else None


def selectors(value: object) -> Iterator[str | None]:
    """What each item of a rule selects. The rule is a list, a mapping by name, or one value."""
    return map(selector_of, value if isinstance(value, list | dict) else [value])


def rules_by_path(rules: Fields) -> list[tuple[str, str | None]]:
    """Each item of a list such as `matchers` or `overrides`, as the rule's name and what the item selects."""
    return [
        (field, selector_of(item))
        for field, value in top_level(rules).items()
        if _adds_up(field, value)
        for item in value
        if isinstance(item, dict)
    ]


def stricter_rules(rules: Fields) -> list[tuple[str, str | None]]:
    """The rules that may fail a file which passes without them: `rules_by_path`, and switches turned off."""
    return rules_by_path(rules) + [(field, "false") for field, value in rules.items() if value is False]


def is_ignore_rule(field: str) -> bool:
    """Whether a rule of this name leaves out something inside a file."""
    return field.startswith("ignore") and field != "ignore_files"


def last_word(entry: str) -> str:
    """The last name that a path or a glob spells out: `token` for `$..token[0]`. Empty if it has none."""
    words: list[str] = re.findall(r"[^\W\d]\w*", entry)
    return words[-1] if words else ""


def ignored_entries(rules: Fields) -> list[str]:
    """The paths and names in all the rules that leave out something inside a file."""
    return [entry for field in rules if is_ignore_rule(field) for entry in selectors(rules[field]) if entry]


def unapplied(shared: Fields, own: Fields) -> tuple[str, ...]:
    """The entries of `ignore` and `ignore_paths` that are not among a mode's `own` rules, by any name."""
    words = set(map(last_word, ignored_entries(own)))
    lost = (entry for field in SHARED_IGNORE_RULES if field not in own for entry in shared.get(field, ()))
    return tuple(entry for entry in lost if last_word(entry) not in words)


def ignores_values(rules: Fields) -> bool:
    """Whether a rule, in any `files` entry too, leaves out something inside a file. It may be a secret."""
    return any(
        value and is_ignore_rule(field)
        for layer in (rules, *rules.get("files", ()))
        for field, value in layer.items()
    )


def _adds_up(field: str, value: object) -> bool:
    if not isinstance(value, list):
        return False
    kind = str if field.startswith(_LISTS_OF_PATHS) else dict
    return all(isinstance(item, kind) and selector_of(item) is not None for item in value)


def _not_in(items: list[Any], nearer: list[Any]) -> list[Any]:
    taken = set(map(_place_of, nearer))
    return [item for item in items if _place_of(item) not in taken]


def _place_of(item: object) -> str | None:
    """`selector_of`, with one spelling for each `path`: `$.a[0]` and `$['a'][0]` both give `/a/0`."""
    selector = selector_of(item)
    if selector is None or not (isinstance(item, dict) and "path" in item):
        return selector
    try:
        segments = parse_path(selector)
    except ValueError:
        return selector  # The mode refuses it when the rules are checked.
    if not all(segment.is_literal and not segment.descends for segment in segments):
        return repr(segments)
    return pointer(str(segment.position) if segment.name is None else segment.name for segment in segments)


def _under(entry: Fields, run: Fields) -> Fields:
    kept = {}
    for field, value in entry.items():
        if field == "match" or field not in run:
            kept[field] = value
        elif _adds_up(field, value) and _adds_up(field, run[field]):
            # A path that both list stays here too, since the run's rules may be for another mode only.
            kept[field] = value if field.startswith(_LISTS_OF_PATHS) else _not_in(value, run[field])
    return kept
