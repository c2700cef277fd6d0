"""Where an input lies, as the globs of `files` entries see it.

They see its path below the project's root, however the user typed it. So a verdict depends neither on the
working directory nor on where the project is checked out. For a project in /data/repo:

    input                       typed in               place
    m.json                      /data/repo/out/eval    out/eval/m.json
    /data/repo/out/eval/m.json  anywhere               out/eval/m.json
    /data/runs/m.json           anywhere               runs/m.json
    /old/repo/out/m.json        anywhere               out/m.json, if /old/repo is another checkout

A glob may start at any folder of a place: `eval/*.json` matches the first two, and `data/**` none.
"""

import os
import posixpath
from pathlib import Path

from json_regress.config.project import FILE_NAME, Project
from json_regress.inputs import Source


def project_root(project: Project | None, rules: Source | None) -> Path:
    """The folder of the project file, or else the one around the working directory that stands for it."""
    if project:
        return Path(os.path.abspath(project.name)).parent.resolve()
    here = Path.cwd()
    for folder in (here, *here.parents):
        if _is_root(folder):
            return folder
    if rules and rules.path and (folder := rules.path.parent.resolve()) in here.parents:
        return folder
    return here


def _is_root(folder: Path) -> bool:
    return os.path.exists(folder / FILE_NAME) or os.path.exists(folder / ".git")


def place_of(source: Source, root: Path) -> str:
    """The input's full path, less the project's root, the folders above it, or another checkout's root."""
    name = source.name.replace("\\", "/")
    # A URL or standard input has no place among the user's folders.
    if not os.path.lexists(source.name):
        return name
    full = Path(os.path.abspath(name))
    checkout = None
    for folder in (full, *full.parents):
        # The way to the project may lead through a link.
        real = Path(os.path.realpath(folder))
        if real == root:
            return full.relative_to(folder).as_posix()
        if root.is_relative_to(real):
            return full.relative_to(checkout or folder).as_posix()
        # A project with another name is no checkout of this one, and a glob may well name it.
        if folder.name == root.name and _is_root(folder):
            checkout = folder
    return full.as_posix()


def endings(path: str) -> list[str]:
    """`a/b/c`, `b/c` and `c`, for the path `a/b/c`."""
    steps = posixpath.normpath(path).split("/")
    return ["/".join(steps[start:]) for start in range(len(steps))]
