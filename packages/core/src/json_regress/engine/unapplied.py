"""Ignore rules that reach a mode which does not have them, as a third party's may not.

Such a mode would show and store what the rules name. With `"ignore_paths": ["$..token"]`, its inputs may
still match. But if one has the word `token`, a mismatch is not described, and no baseline or bundle
is written.

A mode may also have an ignore rule of its own, and no `redact` hook. With `"ignore_columns": ["password"]`,
the column is then taken out of a stored file by a mode that has the hook and reads CSV too.
"""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from json_regress import values
from json_regress.config.checks import check_rules
from json_regress.config.layers import ignored_entries, is_ignore_rule, last_word, selectors
from json_regress.config.listing import list_folder
from json_regress.config.modes import Claims, load_mode
from json_regress.config.plan import Resolution
from json_regress.config.rules import Rules
from json_regress.errors import Failure
from json_regress.inputs import COMPRESSED, Source, open_expanded
from json_regress.plugins.hooks import Stored

_PLAIN_NAME = re.compile(r"[^\W\d][\w -]*")
_CHUNK = 1 << 20
_ZIP = b"PK\x03\x04"


def refuse_unapplied(source: Source, resolution: Resolution) -> None:
    """Raise `Failure` if the input may hold something that the rules ignore, and that its mode cannot."""
    advice = "name it in a rule of that mode, or move it to a `files` entry"
    _refuse(source, resolution.unapplied, f"mode '{resolution.rules.mode}' cannot leave that out; {advice}")


def refuse_misspelt_header(source: Source, resolution: Resolution) -> None:
    """`headers["Authorization"]` finds httpx's `authorization`, so users expect a rule to. It would not."""
    if not source.in_memory or not (entries := ignored_entries(resolution.given)):
        return
    headers = source.tree.header_names
    for path, _, _ in values.descend(source.tree.root) if headers else ():
        if path and path[-1] in headers:
            *above, name = values.names(path)
            spellings = [spelling for entry in entries if (spelling := _spelling(entry, above, name))]
            if spellings and not any(fnmatchcase(name, spelling) for spelling in spellings):
                cause = f"the rules ignore {spellings[0]!r}, but its headers spell that {name!r}"
                raise source.failure("invalid_rules", f"{cause}; name it so in the rule")


def _spelling(entry: str, above: list[str], name: str) -> str | None:
    """The last step of a path or a glob that, apart from case, may select `name` below these keys."""
    *firsts, last = re.findall(r"[^$/.'\"\[\]]+", entry) or ["*"]
    may_lead_there = all(step == "*" or any(fnmatchcase(key, step) for key in above) for step in firsts)
    return last if may_lead_there and last.strip("*") and fnmatchcase(name.lower(), last.lower()) else None


def without_ignored(
    source: Source, other: Source | None, resolution: Resolution, matching: Source | None = None
) -> Stored | None:
    """The file as a baseline or a bundle may hold it, or None if the rules ignore nothing in it.

    Raises `Failure` if what they ignore cannot be taken out.
    """
    refuse_unapplied(source, resolution)
    mode = resolution.mode
    if mode.implements("redact"):
        return _redact(source, other, resolution.rules, matching)
    cause = f"mode '{mode.name}' has no `redact` hook to take that out before it is stored"
    names = []
    for field, value in resolution.given.items():
        if not value or not is_ignore_rule(field):
            continue
        for entry in selectors(value):
            # Only the mode knows what a flag, a position or a pattern stands for.
            if entry is None or not _PLAIN_NAME.fullmatch(entry):
                raise source.failure("invalid_rules", f"it may hold what `{field}` ignores, but {cause}")
            names.append(entry)
    # A mode may find a column by the header of one file, and pass over that column in both.
    sides = [source] if other is None else [source, other]
    held = [name for name in names if any(may_hold(side, last_word(name)) for side in sides)]
    for name in held:
        if _without_names(source, other, [name]) is None:
            raise _may_hold_failure(source, name, cause)
    return _without_names(source, other, held, any_case=True) if held else None


def _without_names(
    source: Source, other: Source | None, names: list[str], any_case: bool = False
) -> Stored | None:
    """Have another mode that reads this format take out the members or columns of these names, if any."""
    pick = Claims().pick([(source, other)], frozenset(), lambda mode: load_mode(mode).implements("redact"))
    if pick is None:
        return None
    mode = load_mode(pick.mode)
    given = {"schema_version": 1, "mode": mode.name, "ignore_paths": [f"$..['{name}']" for name in names]}
    if any_case:
        globs = [re.sub(r"\w", lambda char: f"[{char[0].lower()}{char[0].upper()}]", name) for name in names]
        given["ignore"] = [*globs, *(f"*.{glob}" for glob in globs)]
    if mode.name == "table":
        given["skip_empty_rows"] = False  # The third party's mode may count such rows.
    try:
        return _redact(source, other, check_rules(given, mode, "rules"))
    except Failure:
        return None


def _redact(
    source: Source, other: Source | None, rules: Rules, matching: Source | None = None
) -> Stored | None:
    mode = load_mode(rules.mode)
    stored: Stored | None = mode.call(
        "redact", Stored, source=source, rules=rules, other=other, matching=matching
    )
    return stored


def _refuse(source: Source, entries: Iterable[str], cause: str) -> None:
    for entry in entries:
        if may_hold(source, last_word(entry)):
            raise _may_hold_failure(source, entry, cause)


def _may_hold_failure(source: Source, entry: str, cause: str) -> Failure:
    return source.failure("invalid_rules", f"it may hold {entry!r}, which the rules ignore, but {cause}")


def may_hold(source: Source, word: str) -> bool:
    """Whether the input may have a member of this name. It errs towards yes."""
    if source.in_memory:
        paths = (path for path, _, _ in values.descend(source.tree.root))
        return any(word in name for path in paths for name in values.names(path[-1:], fields=True))
    if source.is_folder:
        return any(may_hold(file, word) for file in list_folder(source).files.values())
    # Without its zero bytes, a word in UTF-16 or UTF-32 reads as it does in UTF-8.
    sought = word.encode().lower()
    with open_expanded(source) if source.has_suffix(*COMPRESSED) else source.open() as file:
        text = file.read(_CHUNK)
        if text.startswith(_ZIP):
            return True
        while sought not in text.replace(b"\0", b"").lower():
            if not (chunk := file.read(_CHUNK)):
                return False
            text = text[-4 * len(sought) :] + chunk
    return True
