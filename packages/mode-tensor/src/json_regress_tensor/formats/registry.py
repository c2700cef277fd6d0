"""Finding the format of a file, among the built-in ones and those that plugins add."""

import contextlib
import functools
from collections.abc import Callable

import msgspec

from json_regress.plugin import Failure, Plugin, PluginGroup, Source, hookspec
from json_regress.terminal import warn
from json_regress_tensor.formats import TensorFormat, builtin, signs

_BUILTIN = "builtin"


class FormatHooks:
    @hookspec(firstresult=True)
    def json_regress_tensor_formats(self) -> list[TensorFormat] | None:
        """Return the file formats that the plugin adds to mode `tensor`.

        The module is imported whenever a mode is chosen for a file, so import heavy libraries in `read`.
        """


FORMATS = PluginGroup("json_regress.tensor_formats", FormatHooks, required=["tensor_formats"])
FORMATS.register(_BUILTIN, builtin)


class InstalledFormat(msgspec.Struct, frozen=True):
    format: TensorFormat
    plugin: Plugin

    def guard(self) -> contextlib.AbstractContextManager[None]:
        """Put this around a call of the format, so that a fault in it names its plugin."""
        return self.plugin.guard()


def claimed_format(source: Source) -> InstalledFormat | None:
    """The format that takes this file without being asked, if there is one."""
    if source.in_memory or (FORMATS.names() == [_BUILTIN] and not builtin.may_claim(source)):
        return None
    # Most files are not claimed, so the file system is asked last.
    return _first(lambda candidate: candidate.claims(source) and not source.is_folder)


def refuse_if_in_doubt(source: Source) -> None:
    """For a file that no format claims, raise the `Failure` of a broken plugin that might have claimed it.

    Core then lets another mode report a difference in the file, but not a match.
    """
    installed, broken = _load(tuple(FORMATS.names()))
    if broken:
        raise broken[0]
    for each in installed:
        if each.plugin.name != _BUILTIN:
            with each.guard():
                each.format.claims(source)


def format_of(source: Source) -> InstalledFormat | None:
    """The format of a file that is known to be for this mode. None means a JSON tensor."""
    claimed = claimed_format(source)
    if claimed or source.in_memory or source.has_text_suffix(".json"):
        return claimed
    start = signs.first_bytes(source)
    return _first(lambda candidate: candidate.recognises(start))


def _first(suits: Callable[[TensorFormat], bool]) -> InstalledFormat | None:
    for installed in _load(tuple(FORMATS.names()))[0]:
        try:
            if suits(installed.format):
                return installed
        except Exception as error:
            # This must not fail the claim of the whole mode, or an index would be compared as plain JSON.
            warn(f"the tensor format plugin '{installed.plugin.name}' failed: {error}; passing it over")
    return None


@functools.lru_cache(1)
def _load(names: tuple[str, ...]) -> tuple[list[InstalledFormat], list[Failure]]:
    """The formats, and each broken plugin's failure. A third party's come first, to take over a suffix."""
    found = []
    broken = []
    for name in sorted(names, key=lambda name: name == _BUILTIN):
        try:
            plugin = FORMATS.load(name)
            found += [InstalledFormat(each, plugin) for each in plugin.call("tensor_formats", list) or []]
        except Failure as failure:
            warn(f"{failure.message}; choosing among the other tensor formats")
            broken.append(failure)
    return found, broken
