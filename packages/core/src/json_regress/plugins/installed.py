"""The entry points of the installed distributions.

Importing `importlib.metadata` takes a fifth of a small comparison's time. Where distributions are plain
folders on `sys.path`, as every installer leaves them, their `entry_points.txt` is read here instead:

    [json_regress.modes]
    json = json_regress_json.plugin
"""

import functools
import importlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from importlib.metadata import Distribution


class EntryPoint(NamedTuple):
    group: str
    name: str
    value: str
    """As in `module:attribute [extra]`, where only the module is required."""
    distribution: Callable[[], "Distribution"]

    @property
    def module(self) -> str:
        return re.split(r"[\s:\[]", self.value)[0]

    def load(self) -> object:
        attributes = self.value.partition("[")[0].partition(":")[2].replace(".", " ").split()
        return functools.reduce(getattr, attributes, importlib.import_module(self.module))


@functools.cache
def entry_points() -> list[EntryPoint]:
    """Those of every group. Reading them opens a file of each distribution, so it is done once."""
    if _are_plain_folders():
        return [entry for folder in _metadata_folders() for entry in _listed_in(folder)]
    from importlib import metadata

    every = metadata.entry_points()
    return [
        EntryPoint(entry.group, entry.name, entry.value, functools.partial(getattr, entry, "dist"))
        for group in every.groups
        for entry in every.select(group=group)
    ]


def _are_plain_folders() -> bool:
    """Whether no distribution can be in an archive or an egg, or come from a finder of its own."""
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_distributions")]
    has_archive = any(os.path.isfile(entry) or str(entry).endswith(".egg") for entry in sys.path)
    return finders == [PathFinder] and not has_archive


def _metadata_folders() -> list[str]:
    """One for each distribution. Of two with the same name, the first on the path hides the other."""
    folders: dict[str, str] = {}
    for entry in sys.path:
        try:
            names = os.listdir(entry or ".")
        except OSError:
            continue
        for name in names:
            if name.lower().endswith((".dist-info", ".egg-info")):
                distribution = re.sub(r"[_.]+", "_", name.lower().rpartition(".")[0].partition("-")[0])
                folders.setdefault(distribution, os.path.abspath(os.path.join(entry, name)))
    return list(folders.values())


def _listed_in(folder: str) -> Iterator[EntryPoint]:
    try:
        with open(os.path.join(folder, "entry_points.txt"), "rb") as file:
            lines = file.read().decode(errors="replace").splitlines()
    except OSError:
        return
    group = ""
    for line in map(str.strip, lines):
        name, equals, value = line.partition("=")
        if line.startswith("["):
            group = line.strip("[]")
        elif equals and not line.startswith("#"):
            yield EntryPoint(group, name.strip(), value.strip(), functools.partial(_distribution_at, folder))


def _distribution_at(folder: str) -> "Distribution":
    from importlib.metadata import Distribution

    return Distribution.at(folder)
