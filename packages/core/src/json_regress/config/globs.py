"""The globs of `ignore_files`."""

from collections.abc import Sequence
from fnmatch import fnmatchcase


def matches_any(globs: Sequence[str], relative: str) -> bool:
    """`*` stays within one name and `**` spans folders. A glob without `/` applies at any depth."""
    names = relative.split("/")
    for glob in globs:
        glob = glob.rstrip("/")
        parts = glob.removeprefix("./").removeprefix("/").split("/") if "/" in glob else ["**", glob]
        if _matches(parts, names):
            return True
    return False


def _matches(parts: list[str], names: list[str]) -> bool:
    reached = {0}
    for part in parts:
        if part == "**":
            reached = set(range(min(reached), len(names) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(names) and fnmatchcase(names[at], part)}
        if not reached:
            return False
    return len(names) in reached
