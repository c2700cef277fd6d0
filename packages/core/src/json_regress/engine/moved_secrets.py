"""Noticing that an ignored value has moved to where the rules no longer select it, in any mode.

    with /user/token ignored,   {"user": {"token": ...}}   became   {"data": {"user": {"token": ...}}}

Only its mode can look into a file. So the mode redacts it twice: under the rules, and with `$..token` added.
If the two results differ, the file has a *namesake*: a `token` that the rules do not select. One that both
sides have is ordinary data. One that only one side has may be the secret, and is not stored.
"""

import hashlib
import re

import msgspec

from json_regress.config.layers import ignored_entries, last_word
from json_regress.config.plan import Resolution
from json_regress.engine.unapplied import may_hold, without_ignored
from json_regress.errors import Failure
from json_regress.inputs import Source
from json_regress.jsontext import REDACTED

_HIDE_BY_NAME = ("json", "values")
"""These modes replace a moved secret in a bundle themselves."""


def refuse_moved_in_update(baseline: Source, content: Source, resolution: Resolution) -> None:
    """Raise `Failure` if the redacted `content` has lost a placeholder and gained a namesake."""
    before, after = (file.read_bytes().count(REDACTED.encode()) for file in (baseline, content))
    # A table has no placeholders: it is stored without its ignored columns.
    if after >= before and resolution.rules.mode != "table":
        return
    if names := _namesakes(content, resolution) - _namesakes(baseline, resolution):
        cause = f"the value has a new {min(names)!r}, which may be the ignored one in a new place"
        raise baseline.failure(
            "invalid_rules", f"{cause}; correct the rule, or delete the baseline if it may be stored"
        )


def refuse_moved_in_bundle(source: Source, other: Source, resolution: Resolution) -> None:
    """Raise `Failure` if `source` has a namesake that the file on the other side lacks."""
    if resolution.rules.mode in _HIDE_BY_NAME or not (names := _namesakes(source, resolution, other)):
        return
    if names := names - _namesakes(other, resolution, source):
        raise source.failure("invalid_rules", f"its {min(names)!r} may be the ignored one in a new place")


def _namesakes(file: Source, resolution: Resolution, other: Source | None = None) -> set[str]:
    """The names of ignored members that the file also has where the rules do not select them."""
    rules = resolution.rules
    paths = getattr(rules, "ignore_paths", None)
    entries = ignored_entries(resolution.given)
    names = {last_word(entry) for entry in entries if re.search(r"[^\W\d]\w*(['\"]\])?$", entry)}
    names = {name for name in names if f"$..{name}" not in entries and may_hold(file, name)}
    if paths is None or not names:
        return set()

    def redacted(*more: str) -> bytes | None:
        wider = msgspec.structs.replace(
            resolution, rules=msgspec.structs.replace(rules, ignore_paths=(*paths, *more))
        )
        digest = hashlib.sha256()
        try:
            stored = without_ignored(file, other, wider)
            with resolution.mode.guard():
                for chunk in stored.chunks if stored else ():
                    digest.update(chunk)
        except Failure:  # There is something of that name, which cannot be taken out.
            return None
        return digest.digest()

    as_ruled = redacted()
    return {name for name in names if redacted(f"$..{name}") != as_ruled}
