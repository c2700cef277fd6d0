"""Which files a folder holds, and which of them a mode takes."""

import contextlib
import os
import posixpath
from collections.abc import Callable, Sequence

import msgspec

from json_regress.config.globs import matches_any
from json_regress.config.rules import Rules
from json_regress.errors import Failure
from json_regress.inputs import Source
from json_regress.plugins.hooks import Claim
from json_regress.plugins.manager import Plugin

MAX_FOLDER_DEPTH = 64


class Listing(msgspec.Struct, frozen=True):
    """Relative paths with `/` between names. An ignored folder is named once, and not entered."""

    files: dict[str, Source]
    ignored: list[str]


def list_folder(
    folder: Source, ignore: Sequence[str] = (), is_one_input: Callable[[Source], bool] = lambda _: False
) -> Listing:
    """Links are followed. Empty folders count for nothing, as in git."""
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
            source = Source(
                here.side, os.path.join(here.name, entry.name), here.path / entry.name, member=relative
            )
            if matches_any(ignore, relative):
                listing.ignored.append(relative)
            elif entry.is_dir() and not is_one_input(source):
                enter(source, relative + "/", (*above, real))
            else:
                listing.files[relative] = source

    enter(folder, "", ())
    return listing


def takes(plugin: Plugin, rules: Rules, source: Source) -> bool:
    """Whether the mode reads this file, or this folder as one input."""
    if plugin.implements("takes"):
        return bool(plugin.call("takes", bool, source=source, rules=rules))
    if source.is_folder:
        return False
    if plugin.implements("claim"):
        return bool(
            (plugin.call("claim", Claim, source=source, other=None, rule_names=frozenset()) or 0)
            >= Claim.FORMAT
        )
    return True


def parts_of(plugin: Plugin, relative: str, source: Source) -> dict[str, Source]:
    """The files that the file at `relative` stands for, by their own relative paths."""
    if plugin.implements("parts"):
        # A file too broken to name its parts is reported when it is compared.
        with contextlib.suppress(Failure):
            names = plugin.call("parts", list, source=source) or []
            folder = posixpath.dirname(relative)
            found = {posixpath.normpath(posixpath.join(folder, name)): source.sibling(name) for name in names}
            return {name: part for name, part in found.items() if name != relative}
    return {}
