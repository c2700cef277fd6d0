"""Which files a folder holds, less those that the globs of `ignore_files` name."""

import os
import posixpath
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

import msgspec

from json_regress.inputs import Source

MAX_FOLDER_DEPTH = 64


class Listing(msgspec.Struct, frozen=True):
    """Relative paths with `/` between names. An ignored folder is named once, and not entered."""

    files: dict[str, Source]
    ignored: list[str]


def list_folder(
    folder: Source, ignore: Sequence[str] = (), is_one_input: Callable[[Source], bool] = lambda _: False
) -> Listing:
    """Every file below `folder`. Links are followed. Empty folders count for nothing, as in git.

    Args:
        folder: The folder to list.
        ignore: Globs, such as `*.log`, for the files and folders to leave out.
        is_one_input: Says whether a subfolder is listed as if it were a file, and not entered.
    """
    listing = Listing({}, [])

    def enter(here: Source, prefix: str, above: tuple[str, ...]) -> None:
        assert here.path is not None
        real = os.path.realpath(here.path)
        if real in above:
            raise here.failure("io_error", "is a link to a folder that contains it")
        if len(above) > MAX_FOLDER_DEPTH:
            raise here.failure("invalid_input", f"lies more than {MAX_FOLDER_DEPTH} folders deep")
        try:
            entries = sorted(os.scandir(here.path), key=lambda entry: entry.name)
        except OSError as error:
            raise here.failure("io_error", error.strerror or str(error)) from error
        for entry in entries:
            relative = prefix + entry.name
            name = os.path.join(here.name, entry.name)
            # Of a link, that is left to be asked later, since it may lead nowhere or in a circle.
            is_file = entry.is_file(follow_symlinks=False)
            source = Source(here.side, name, here.path / entry.name, member=relative, is_listed_file=is_file)
            if ignore and matches_any(ignore, relative):
                listing.ignored.append(relative)
            elif entry.is_dir() and not is_one_input(source):
                enter(source, relative + "/", (*above, real))
            else:
                listing.files[relative] = source

    enter(folder, "", ())
    return listing


def data_inside(folder: Source) -> list[str]:
    """The paths of a folder's files, from the top of its directory, less markers such as `_SUCCESS`."""
    names = list_folder(folder).files
    return [
        posixpath.join(folder.member, name)
        for name in names
        if not posixpath.basename(name).startswith(("_", "."))
    ]


def is_listed(globs: Sequence[str], relative: str) -> bool:
    """Whether a glob names this file, or a folder on the way to it."""
    steps = relative.split("/")
    return any(matches_any(globs, "/".join(steps[:end])) for end in range(1, len(steps) + 1))


def matches_any(globs: Sequence[str], relative: str) -> bool:
    """`*` stays within one name and `**` spans folders. A glob without `/` applies at any depth.

    >>> matches_any(["*.log"], "runs/1/train.log"), matches_any(["runs/*.log"], "runs/1/train.log")
    (True, False)
    """
    names = relative.split("/")
    for glob in globs:
        glob = glob.rstrip("/")
        parts = glob.removeprefix("./").removeprefix("/").split("/") if "/" in glob else ["**", glob]
        if _matches(parts, names):
            return True
    return False


def _matches(parts: list[str], names: list[str]) -> bool:
    # These are the numbers of leading names that the parts so far can match. Keeping all of them at
    # once avoids the backtracking that several `**` would cost.
    reached = {0}
    for part in parts:
        if part == "**":
            reached = set(range(min(reached), len(names) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(names) and fnmatchcase(names[at], part)}
        if not reached:
            return False
    return len(names) in reached
