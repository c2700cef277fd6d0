"""Where an input lies, as the globs of `files` entries see it.

They see its path below the project's root, however the user typed it. So a verdict depends neither on the
working directory nor on where the project is checked out. For a project in /data/repo:

    input                       typed in               place
    m.json                      /data/repo/out/eval    out/eval/m.json
    /data/repo/out/eval/m.json  anywhere               out/eval/m.json
    /data/runs/m.json           anywhere               runs/m.json

A glob may start at any folder of a place: `eval/*.json` matches the first two, and `data/**` none.
"""

import glob
import os
import posixpath
from collections.abc import Sequence
from pathlib import Path

from json_regress.config.listing import matches_any, steps_of
from json_regress.config.project import FILE_NAME, Project
from json_regress.inputs import Source


def project_root(project: Project | None, rules: Source | None) -> Path:
    """The folder of the project file, or else the one around the working directory that stands for it."""
    if project:
        return Path(os.path.abspath(project.name)).parent.resolve()
    here = Path.cwd()
    for folder in (here, *here.parents):
        if os.path.exists(folder / FILE_NAME) or os.path.exists(folder / ".git"):
            return folder
    if rules and rules.path and (folder := rules.path.parent.resolve()) in here.parents:
        return folder
    return here


def place_of(source: Source, root: Path) -> str:
    """The input's full path, less the project's root or the folders above it."""
    name = source.name.replace("\\", "/")
    # A URL or standard input has no place among the user's folders.
    if not os.path.lexists(source.name):
        return name
    full = Path(os.path.abspath(name))
    for folder in (full, *full.parents):
        # The way to the project may lead through a link.
        if root.is_relative_to(os.path.realpath(folder)):
            return full.relative_to(folder).as_posix()
    return full.as_posix()


def endings(path: str) -> list[str]:
    """`a/b/c`, `b/c` and `c`, for the path `a/b/c`."""
    steps = posixpath.normpath(path).split("/")
    return ["/".join(steps[start:]) for start in range(len(steps))]


def from_inside(pattern: str, folders: Sequence[Source], root: Path) -> list[str]:
    """The globs that say, within these directories, what `pattern` says from above them.

    For the directory `out/eval`, `eval/*.json` becomes `./*.json`. A glob that can be meant for a subfolder
    stays as it is: one that starts with a wildcard, or with a name that a directory holds.
    """
    steps = steps_of(pattern)
    first = next((step for step in steps if step != "**"), "*")
    is_inside = any(folder.path and os.path.lexists(folder.path / first) for folder in folders)
    if is_inside or glob.escape(first) != first:
        return [pattern]
    places = [ending for folder in folders for ending in endings(place_of(folder, root))]
    inside = []
    for end in range(steps.index(first) + 1, len(steps) + 1):
        head, tail = steps[:end], steps[end:]
        if head[-1] == "**":
            tail = ["**", *tail]
        if tail and any(matches_any(["./" + "/".join(head)], place) for place in places):
            inside.append("./" + "/".join(tail))
    # After a leading `**`, the name may also be that of a folder deep inside.
    if not inside or steps[0] == "**":
        inside.append(pattern)
    return list(dict.fromkeys(inside))
