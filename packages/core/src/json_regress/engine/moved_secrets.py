"""Noticing that an ignored value has moved to where the rules no longer select it, in any mode.

    with /user/token ignored,   {"user": {"token": ...}}   became   {"data": {"user": {"token": ...}}}

Only its mode can look into a file. So the mode redacts it under the rules, and again under changed ones:

    with `$..token` added          if the result differs, the file has a *namesake*, which the rules miss
    with `/user/token` misspelt    if the result is the same, the ignored member is gone

A namesake that both sides have is ordinary data. One that appears as the ignored member goes is not stored.
"""

import hashlib
import re
from collections.abc import Iterable

from msgspec.structs import replace

from json_regress.config.layers import SHARED_IGNORE_RULES, ignored_entries, last_word
from json_regress.config.plan import Resolution
from json_regress.engine.unapplied import may_hold, without_ignored
from json_regress.errors import Failure
from json_regress.inputs import Source
from json_regress.jsontext import REDACTED
from json_regress.plugins.hooks import Stored

_HIDE_BY_NAME = ("json", "values")
"""These modes replace a moved secret in a bundle themselves."""


def refuse_moved_in_update(
    baseline: Source, value: list[Source], redacted: Source, resolution: Resolution
) -> None:
    """Raise `Failure` if a value has lost an ignored member, and has a namesake that the baseline lacks.

    `value` has it as it was given and as it was stored, since either step may take the ignored part out.
    """
    names = _namesakes(redacted, None, resolution) - _namesakes(baseline, None, resolution)
    # JSON and stored values show what was ignored in them. Other baselines are stored without it.
    mode = resolution.rules.mode
    if names and (mode in _HIDE_BY_NAME or (mode == "tensor" and value[0].in_memory)):
        before, after = (file.read_bytes().count(REDACTED.encode()) for file in (baseline, redacted))
        names = names if after < before else set()
    else:
        names = {
            name for name in names if not any(_has_ignored(form, None, resolution, name) for form in value)
        }
    if names:
        cause = f"the value has a new {min(names)!r}, which may be the ignored one in a new place"
        advice = "correct the rule, or delete the baseline if it may be stored"
        raise baseline.failure("invalid_rules", f"{cause}; {advice}")


def refuse_moved_in_bundle(source: Source, other: Source, resolution: Resolution) -> None:
    """Raise `Failure` if `source` lacks an ignored member, and has a namesake that `other` does not."""
    if resolution.rules.mode in _HIDE_BY_NAME or not (names := _namesakes(source, other, resolution)):
        return
    for name in sorted(names - _namesakes(other, source, resolution)):
        if not _has_ignored(source, other, resolution, name):
            raise source.failure("invalid_rules", f"its {name!r} may be the ignored one in a new place")


def _namesakes(file: Source, other: Source | None, resolution: Resolution) -> set[str]:
    """The names of ignored members that the file also has where the rules do not select them."""
    paths = getattr(resolution.rules, "ignore_paths", None)
    entries = ignored_entries(resolution.given)
    names = {last_word(entry) for entry in entries if re.search(r"[^\W\d]\w*(['\"]\])?$", entry)}
    names = {name for name in names if f"$..{name}" not in entries and may_hold(file, name)}
    if paths is None or not names:
        return set()
    as_ruled = _redaction(file, other, resolution)
    return {
        name
        for name in names
        if _redaction(file, other, resolution, ignore_paths=(*paths, f"$..{name}")) != as_ruled
    }


def _has_ignored(source: Source, other: Source | None, resolution: Resolution, name: str) -> bool:
    """Whether the entries of the rules that end in this name select anything."""
    misspelt = {
        field: tuple(
            f"{name}_x".join(entry.rsplit(name, 1)) if last_word(entry) == name else entry
            for entry in entries
        )
        for field in SHARED_IGNORE_RULES
        if (entries := getattr(resolution.rules, field, ()))
    }
    return _redaction(source, other, resolution, **misspelt) != _redaction(source, other, resolution)


def _redaction(
    source: Source, other: Source | None, resolution: Resolution, **changes: object
) -> bytes | None:
    """A digest of what would be stored under the rules with these changes. None if that is refused."""
    mode, rules = resolution.mode, replace(resolution.rules, **changes)
    digest = hashlib.sha256()
    try:
        if source.in_memory:
            stored: Stored | None = mode.call("store", Stored, source=source, rules=rules)
        else:
            stored = without_ignored(source, other, replace(resolution, rules=rules))
        chunks: Iterable[bytes | memoryview] = stored.chunks if stored else ()
        with mode.guard():
            for chunk in chunks:
                digest.update(chunk)
    except Failure:
        return None
    return digest.digest()
