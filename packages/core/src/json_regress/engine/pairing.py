"""Pairing the files of two directories.

Files pair by relative path. A part, such as a shard, is left to the file that stands for it, and that file
may pair with one that holds its parts itself:

    expected                    actual                               pairs
    config.json                 config.json                          config.json
    model.safetensors           model.safetensors.index.json         model.safetensors, with the index
                                model-00001-of-00002.safetensors
                                model-00002-of-00002.safetensors
"""

import contextlib
import posixpath

import msgspec

from json_regress.config.listing import Listing, data_inside, is_listed, list_folder
from json_regress.config.plan import Plan, Resolution
from json_regress.errors import Failure
from json_regress.inputs import Source
from json_regress.ordering import utf16_order

# Opening and parsing any file takes about as long as reading this much more.
_FILE_OVERHEAD = 32 << 10


class FilePair(msgspec.Struct, frozen=True):
    """One relative path of two directories. A side that lacks it is None."""

    name: str
    expected: Source | None
    actual: Source | None
    parts: list[tuple[str, Source]]
    """What the two files stand for, each with its relative path."""
    size: int
    """An estimate of the work in bytes, for sharing it out."""

    @property
    def sides(self) -> list[Source]:
        return [side for side in (self.expected, self.actual) if side is not None]


def pair_files(expected: Source, actual: Source, plan: Plan) -> tuple[list[FilePair], int]:
    """The files of both directories in the report's order, and how many names were ignored."""

    def is_one_input(folder: Source) -> bool:
        if plan.for_files(folder, None) is None:
            return False
        # Both sides are asked, so that a folder is never whole on one side only.
        paths = (side.path / folder.member for side in (expected, actual) if side.path)
        twins = [msgspec.structs.replace(folder, path=path) for path in paths if path.is_dir()]
        if any(twin.path != folder.path and plan.for_files(twin, None) is None for twin in twins):
            return False
        if plan.ignore_files and not all(map(plan.kept_inside, twins)):
            return False
        return all(map(plan.treats_alike, twins))

    listings = [list_folder(side, plan.ignore_files, is_one_input) for side in (expected, actual)]
    in_expected, in_actual = (listing.files for listing in listings)
    ignored = len({name for listing in listings for name in _ignored_names(listing, plan)})
    expected_parts = _parts_by_file(in_expected, in_actual, plan)
    actual_parts = _parts_by_file(in_actual, in_expected, plan)
    in_expected, in_actual = _uncovered(in_expected, expected_parts), _uncovered(in_actual, actual_parts)
    if not plan.one_mode:
        for index, whole in _in_one_file(expected_parts, in_expected, in_actual, plan):
            in_actual[index] = in_actual.pop(whole)
        for index, whole in _in_one_file(actual_parts, in_actual, in_expected, plan):
            in_actual[whole] = in_actual.pop(index)

    pairs = []
    for name in sorted(in_expected.keys() | in_actual.keys(), key=utf16_order):
        expected_file, actual_file = in_expected.get(name), in_actual.get(name)
        parts: list[tuple[str, Source]] = []
        for file, parts_of in ((expected_file, expected_parts), (actual_file, actual_parts)):
            if file and file.member in parts_of:
                parts += parts_of[file.member].items()
        size = _FILE_OVERHEAD
        if expected_file and actual_file:
            size += _size([expected_file, actual_file, *(part for _, part in parts)])
        pairs.append(FilePair(name, expected_file, actual_file, parts, size))
    if not pairs:
        left_out = ", apart from ignored ones" if ignored else ""
        message = f"nothing to compare: {expected.name} and {actual.name} hold no files{left_out}"
        raise Failure("invalid_input", message)
    return pairs, ignored


def _ignored_names(listing: Listing, plan: Plan) -> list[str]:
    """What `ignore_files` left out, also within the folders that are one input."""
    folders = [file for file in listing.files.values() if plan.ignore_files and file.is_folder]
    inside = (path for folder in folders for path in data_inside(folder))
    return [*listing.ignored, *(path for path in inside if is_listed(plan.ignore_files, path))]


def indexes_of_ignored(pairs: list[FilePair], plan: Plan) -> list[str]:
    """The name of each index whose shards are all in `ignore_files`. Comparing it would read them."""
    return [
        pair.name
        for pair in pairs
        if pair.parts
        and not plan.one_mode
        and all(is_listed(plan.ignore_files, path) for path, _ in pair.parts)
        # Only a file that is nothing but an index goes by another name.
        and all(plan.known_as(side, side.member) != side.member for side in pair.sides)
    ]


def resolution_if_any(file: Source, other: Source | None, plan: Plan) -> Resolution | None:
    """As `plan.for_files`, but None for a file that cannot be placed, which fails when it is compared."""
    with contextlib.suppress(Failure):
        return plan.for_files(file, other)
    return None


def _parts_by_file(
    files: dict[str, Source], others: dict[str, Source], plan: Plan
) -> dict[str, dict[str, Source]]:
    """Only the mode that will read a file can vouch for its parts, which would otherwise go unread."""
    found = {}
    for name, file in files.items():
        if plan.might_have_parts(file):
            resolution = resolution_if_any(file, others.get(name), plan)
            if resolution and (parts := resolution.parts_of(file)):
                found[name] = parts
    return found


def _uncovered(files: dict[str, Source], parts: dict[str, dict[str, Source]]) -> dict[str, Source]:
    named = {part for found in parts.values() for part in found}
    # Only a file that is sure to be compared can stand for others. Otherwise two files that name each other
    # would both drop out.
    covered = {part for name, found in parts.items() if name not in named for part in found}
    return {name: file for name, file in files.items() if name not in covered}


def _in_one_file(
    parts: dict[str, dict[str, Source]], files: dict[str, Source], others: dict[str, Source], plan: Plan
) -> list[tuple[str, str]]:
    """Each file with parts and no partner, with the other side's file that holds the same whole."""
    found: dict[str, str] = {}
    for name in parts:
        if (
            name not in files
            or name in others
            or not (resolution := resolution_if_any(files[name], None, plan))
        ):
            continue
        if whole := resolution.mode.call("name_in_one_file", str, source=files[name]):
            whole = posixpath.join(posixpath.dirname(name), whole)
            is_free = whole in others and whole not in files and whole not in found
            both = resolution_if_any(files[name], others[whole], plan) if is_free else None
            if both and both.mode is resolution.mode:
                found[whole] = name
    return [(name, whole) for whole, name in found.items()]


def _size(files: list[Source]) -> int:
    try:
        return sum(file.size() for file in files)
    except OSError:
        # A file that cannot be read fails in its turn.
        return 0
