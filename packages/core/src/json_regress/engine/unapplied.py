"""Ignore rules that reach a mode which does not have them, as a third party's may not.

Such a mode would show and store what the rules name. With `"ignore_paths": ["$..token"]`, its inputs may
still match. But if one has the word `token`, a mismatch is not described, and no baseline or bundle
is written.
"""

from collections.abc import Iterable

from json_regress import values
from json_regress.config.layers import SHARED_IGNORE_RULES, ignored_entries, ignores_values, last_word
from json_regress.config.listing import list_folder
from json_regress.config.plan import Resolution
from json_regress.inputs import COMPRESSED, Source, open_expanded

_CHUNK = 1 << 20
_ZIP = b"PK\x03\x04"


def refuse_unapplied(source: Source, resolution: Resolution) -> None:
    """Raise `Failure` if the input may hold something that the rules ignore, and that its mode cannot."""
    advice = "name it in a rule of that mode, or move it to a `files` entry"
    _refuse(source, resolution.unapplied, f"mode '{resolution.rules.mode}' cannot leave that out; {advice}")


def refuse_to_store(source: Source, resolution: Resolution, in_bundle: bool = False) -> None:
    """The same for a file that is to be stored. A mode may also ignore a part that it cannot take out."""
    refuse_unapplied(source, resolution)
    if not resolution.mode.implements("redact"):
        cause = f"mode '{resolution.rules.mode}' has no `redact` hook to take that out before it is stored"
        rules = resolution.given
        if in_bundle:
            # A mode that was written for 0.1.0 has no such hook, and was promised a bundle for its own rules.
            rules = {field: value for field, value in rules.items() if field in SHARED_IGNORE_RULES}
        _refuse(source, ignored_entries(rules), cause)


def ignores_own_values(resolution: Resolution) -> bool:
    """Whether a rule that only this mode understands leaves something out."""
    own = {field: value for field, value in resolution.given.items() if field not in SHARED_IGNORE_RULES}
    return ignores_values(own | {"files": ()})


def _refuse(source: Source, entries: Iterable[str], cause: str) -> None:
    for entry in entries:
        if _may_hold(source, last_word(entry)):
            raise source.failure(
                "invalid_rules", f"it may hold {entry!r}, which the rules ignore, but {cause}"
            )


def _may_hold(source: Source, word: str) -> bool:
    if source.in_memory:
        paths = (path for path, _, _ in values.descend(source.tree.root))
        return any(word in name for path in paths for name in values.names(path[-1:], fields=True))
    if source.is_folder:
        return any(_may_hold(file, word) for file in list_folder(source).files.values())
    # Without its zero bytes, a word in UTF-16 or UTF-32 reads as it does in UTF-8.
    sought = word.encode()
    with open_expanded(source) if source.has_suffix(*COMPRESSED) else source.open() as file:
        text = file.read(_CHUNK)
        if text.startswith(_ZIP):
            return True
        while sought not in text.replace(b"\0", b""):
            if not (chunk := file.read(_CHUNK)):
                return False
            text = text[-4 * len(sought) :] + chunk
    return True
