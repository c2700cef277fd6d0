"""Which mode compares each pair of inputs in a run, and under which rules. `resolve.py` makes the plan.

    resolution = plan.for_inputs(expected, actual)        # the mode and rules of two files or values
    resolution = plan.for_files(expected, actual)         # or those of one file of two directories

A file of a directory gets the first of these:

1. The mode that a matching `files` entry names, or none if that is `bytes`.
2. The mode that the rules name, if it takes the file.
3. The mode with the highest claim, among those that take it.
4. None, and is compared byte for byte.

Its rules are the top-level ones and then its entries, less the fields that its mode lacks. Where the rules
name a mode, their top-level fields are that mode's alone, but for those that ignore values, which may be
secrets.

Everything downstream asks the plan, pair by pair: the comparison and its workers, calibration, the page and
the bundle.
"""

import functools
import glob
import posixpath
from collections.abc import Sequence
from typing import Any

import msgspec

from json_regress.config import layers
from json_regress.config.checks import (
    COMMON_FIELDS,
    check_rules,
    fields_of,
    share_of,
)
from json_regress.config.layers import Fields
from json_regress.config.listing import data_inside, is_listed, matches_any
from json_regress.config.modes import Claims, Pair, load_mode, means_bytes
from json_regress.config.rules import MAX_FINDINGS, Rules
from json_regress.errors import Failure
from json_regress.inputs import Source, fingerprint
from json_regress.inputs.source import COMPRESSED, JSON_LINES
from json_regress.plugins.hooks import MODES, Claim
from json_regress.plugins.manager import Plugin


class Resolution(msgspec.Struct, frozen=True):
    """The mode and the rules of one pair of inputs."""

    rules: Rules
    given: dict[str, Any]
    """The same rules as they were written, with no defaults filled in. Reports hold these."""
    doubt: Failure | None = None
    """Why a match must not be reported, if the mode was picked while a broken one could not be heard."""
    unapplied: tuple[str, ...] = ()
    """What the shared rules ignore, and this mode has no rule for."""

    @property
    def mode(self) -> Plugin:
        return load_mode(self.rules.mode)

    def takes(self, source: Source) -> bool:
        """Whether the mode reads this file, or this folder as one input."""
        mode = self.mode
        if mode.implements("takes"):
            return bool(mode.call("takes", bool, source=source, rules=self.rules))
        if source.is_folder:
            return False
        if not mode.implements("claim"):
            return True
        rule_names = frozenset(self.given) - {"schema_version", "mode"}
        claim = mode.call("claim", Claim, source=source, other=None, rule_names=rule_names)
        return claim is not None and claim >= Claim.FORMAT

    def parts_of(self, source: Source) -> dict[str, Source]:
        """The files that this one stands for, such as shards.

        Each is under its relative path: within the directory if `source` is a member of one, and otherwise
        from the folder that holds `source`.
        """
        return _parts(self.mode, source)


class Plan:
    """Gives each pair of inputs in a run its `Resolution`. It can be sent to a worker.

    Attributes:
        given: The rules in effect, with their `files` entries.
        named: The mode that their top level names, if it names one.
        of_inputs: The resolution of the inputs as the user named them, or None for directories.
        one_mode: Whether no mode but the named one may run.
        dropped: The `stricter_rules` that were written for those inputs, and that their mode lacks.
    """

    def __init__(self, given: Fields, one_mode: bool = False) -> None:
        self.given = given
        self.named: str | None = given.get("mode")
        self.of_inputs: Resolution | None = None
        self.one_mode = one_mode
        self.dropped: list[tuple[str, str | None]] = []
        self.entries: list[Fields] = [] if is_modes_own("files", given) else given.get("files", [])
        self._top = layers.top_level(given) if self.entries else given
        self._claims = Claims()
        self._resolutions: dict[tuple[str, tuple[int, ...]], Resolution] = {}

    @property
    def whole(self) -> Resolution:
        """`of_inputs`, for a caller that knows its inputs to be no directories."""
        assert self.of_inputs is not None
        return self.of_inputs

    @property
    def max_findings(self) -> int:
        if self.of_inputs:
            return self.of_inputs.rules.max_findings
        return int(self.given.get("max_findings", MAX_FINDINGS))

    @property
    def ignore_files(self) -> Sequence[str]:
        return tuple(self.given.get("ignore_files", ()))

    @property
    def works_in_other_processes(self) -> bool:
        """A mode that was registered in this process, and not installed, is unknown to a worker."""
        return all(map(MODES.is_installed, MODES.names()))

    @functools.cached_property
    def ignores_values(self) -> bool:
        """Whether the rules leave out something inside a file, which no output may then show."""
        return layers.ignores_values(self._top | {"files": self.entries})

    def for_inputs(self, expected: Source, actual: Source) -> Resolution | None:
        """The resolution of two inputs that the user named, or None to compare them file by file."""
        if self.of_inputs is not None:
            return self.of_inputs
        for side, other in ((expected, actual), (actual, expected)):
            fingerprint(side)
            if other.is_folder and not side.is_folder:
                raise Failure("usage_error", f"{other.name} is a directory, but {side.name} is not")
        if expected.is_folder:
            return None
        # Calibration may be given two files beside two directories.
        if resolution := self.resolution(self.named, ()) if self.named else self.for_files(expected, actual):
            return resolution
        raise expected.failure("invalid_input", "no mode takes this file: name one in the rules")

    def for_files(self, expected: Source | None, actual: Source | None) -> Resolution | None:
        """The resolution of one relative path of two directories, or None to compare its bytes.

        A side that lacks the file is None. It is enough that the mode takes one side. For a subfolder,
        None says that no mode reads it as one input.
        """
        sides = [side for side in (expected, actual) if side is not None]
        if not self.entries:
            return self._for_sides(sides, ())
        entries = self.entries_of(sides)
        resolution = self._for_sides(sides, entries)
        if resolution and any(side.is_folder for side in sides):
            return self._for_sides(sides, self.with_entries_inside(sides, entries))
        return resolution

    def _for_sides(self, sides: list[Source], entries: tuple[int, ...]) -> Resolution | None:
        by_entry = self._mode_of(entries)
        if means_bytes(by_entry):
            return None
        if named := by_entry or self.named:
            resolution = self.resolution(named, entries)
            if (by_entry and not sides[0].is_folder) or any(map(resolution.takes, sides)):
                return resolution
        if self.one_mode:
            return None
        return self._by_claim([(side, None) for side in sides], entries, any_side=True)

    def might_have_parts(self, file: Source) -> bool:
        """A quick test, which spares finding the mode of each file before the work is shared out."""
        modes = [load_mode(self.named)] if self.one_mode and self.named else self._claims.modes()
        return any(_parts(mode, file) for mode in modes if mode.implements("parts"))

    def known_as(self, file: Source, path: str) -> str:
        """The path by which `files` entries know the file that has this one.

        An index goes by the name that its shards would have as one file. So `*.safetensors` reaches
        weights however they are split, and a tolerance for `*.json` never does.
        """
        if file.path is not None:
            for mode in self._claims.modes():
                whole = mode.call("name_in_one_file", str, source=file)
                if whole and _parts(mode, file):
                    return posixpath.join(posixpath.dirname(path), whole)
        return path

    def with_entries_inside(self, inputs: Sequence[Source], entries: tuple[int, ...]) -> tuple[int, ...]:
        """For folders that are read as one input, add each entry that matches all their files."""
        folders = [source for source in inputs if source.is_folder]
        each = [set(self.entries_for([path])) for folder in folders for path in self.kept_inside(folder)]
        return tuple(sorted(set(entries).union(set.intersection(*each) if each else ())))

    def kept_inside(self, folder: Source) -> list[str]:
        """The paths of a folder's data, less those that `ignore_files` lists."""
        return [path for path in data_inside(folder) if not is_listed(self.ignore_files, path)]

    def treats_alike(self, folder: Source) -> bool:
        """Whether a subfolder can stay one input: no entry singles out one of its files."""
        if self.one_mode or not self.entries or not folder.is_folder:
            return True
        # An entry that names the folder itself would be lost on its files.
        if set(self.entries_for([folder.member])) - set(self.with_entries_inside([folder], ())):
            return True
        paths = self.kept_inside(folder)
        return len({self.entries_for([path]) for path in paths}) < 2

    def entries_for(self, names: Sequence[str], real_names: Sequence[str] = ()) -> tuple[int, ...]:
        """The index of each `files` entry with a glob that `reaches` a file of these relative paths."""
        return tuple(
            index
            for index, entry in enumerate(self.entries)
            if any(reaches(pattern, names, real_names) for pattern in layers.globs_of(entry))
        )

    def entries_of(self, sides: Sequence[Source]) -> tuple[int, ...]:
        """The same, for the sides of one file of two directories."""
        names = [self.known_as(side, side.member) for side in sides]
        return self.entries_for(names, [side.member for side in sides if side.member not in names])

    def refuse_dropped(self, entries: tuple[int, ...], given: Fields) -> None:
        """Refuse an entry for one file or one format, with a rule by path that the file's mode lacks.

        That rule may be a bound or a tighter tolerance, and it can be meant for no other kind of file.

        Args:
            entries: The entries that the file matches.
            given: The rules that it got, which are empty if no mode reads it.
        """
        # A suffix does not tell the mode if the rules name one, or if none reads the file: `*.bin` fits
        # weights and `training_args.bin` alike.
        suffix_decides = bool(given) and given["mode"] != self.named
        for entry in (self.entries[index] for index in entries):
            names = [posixpath.basename(each) for each in layers.globs_of(entry)]
            is_one_file = len(names) == 1 and glob.escape(names[0]) == names[0]
            if not (is_one_file or (suffix_decides and _are_one_format(names))):
                continue
            for field, _ in layers.rules_by_path(entry):
                if field not in given:
                    cause = f"its mode '{given['mode']}' has no such rule" if given else "no mode reads it"
                    message = f"the `files` entry for {names[0]} has `{field}`, but {cause}"
                    raise Failure("invalid_rules", message)

    def resolution(self, mode_name: str, entries: tuple[int, ...]) -> Resolution:
        """The checked rules of a file that has this mode and matches these entries."""
        if (mode_name, entries) not in self._resolutions:
            mode = load_mode(mode_name)
            given = self.rules_for(mode, entries)
            self._resolutions[mode_name, entries] = Resolution(
                check_rules(given, mode, "rules"), given, None, self.unapplied(given, entries)
            )
        return self._resolutions[mode_name, entries]

    def unapplied(self, given: Fields, entries: tuple[int, ...]) -> tuple[str, ...]:
        """`Resolution.unapplied`, for a file that matches these entries and got these rules."""
        return layers.unapplied(self._merged(entries, with_top=True), given) if self.ignores_values else ()

    def rules_for(self, mode: Plugin, entries: tuple[int, ...]) -> Fields:
        """The same rules, before they are checked."""
        return share_of(self._merged(entries, with_top=self.named in (None, mode.name)), mode)

    def mode_for_inputs(
        self, inputs: Sequence[Source], entries: tuple[int, ...]
    ) -> tuple[str | None, Failure | None]:
        """The mode of the inputs that the user named, and any doubt about it. Directories have none."""
        folders = [source for source in inputs if source.is_folder]
        if means_bytes(self._mode_of(entries)):
            if folders:
                return None, None
            cause = "a `files` entry has it compared byte for byte, which is done only in a directory"
            raise inputs[0].failure("invalid_rules", cause)
        if named := self._mode_of(entries) or self.named:
            if folders and not all(map(self.resolution(named, entries).takes, folders)):
                return None, None
            return named, None
        for source in inputs:
            fingerprint(source)
        if folders:
            found = self._by_claim([(folder, None) for folder in folders], entries, any_side=False)
            return (found.rules.mode, found.doubt) if found else (None, None)
        # The sides of a pair come in turn, so input 0 faces 1, and 2 faces 3.
        others = [inputs[index ^ 1] if index ^ 1 < len(inputs) else None for index in range(len(inputs))]
        pick = self._claims.pick(list(zip(inputs, others, strict=True)), self._rule_names(entries))
        if pick is None:
            raise Failure("invalid_rules", "no installed mode claims these inputs: name one in the rules")
        return pick.mode, pick.doubt

    def names_mode(self, entries: tuple[int, ...]) -> bool:
        """Whether the rules say which mode a file that matches these entries has."""
        return bool(self._mode_of(entries) or self.named)

    def _by_claim(self, sides: list[Pair], entries: tuple[int, ...], any_side: bool) -> Resolution | None:
        def takes(mode: str) -> bool:
            taken = (self.resolution(mode, entries).takes(side) for side, _ in sides)
            return any(taken) if any_side else all(taken)

        pick = self._claims.pick(sides, self._rule_names(entries), takes)
        if pick is None:
            return None
        resolution = self.resolution(pick.mode, entries)
        if pick.doubt is None:
            return resolution
        # The user has chosen a mode, so a file beside its own is compared in the way that misses nothing.
        return None if self.named else msgspec.structs.replace(resolution, doubt=pick.doubt)

    def _mode_of(self, entries: tuple[int, ...]) -> str | None:
        modes = [self.entries[index]["mode"] for index in entries if "mode" in self.entries[index]]
        return modes[-1] if modes else None

    def _rule_names(self, entries: tuple[int, ...]) -> frozenset[str]:
        return frozenset(self._merged(entries, with_top=not self.named)) - {"schema_version", "mode"}

    def _merged(self, entries: tuple[int, ...], with_top: bool) -> Fields:
        merged = self._top
        if not with_top:
            merged = {
                field: value
                for field, value in merged.items()
                if field in COMMON_FIELDS or layers.is_ignore_rule(field)
            }
        for index in entries:
            entry = {field: value for field, value in self.entries[index].items() if field != "match"}
            merged = layers.merge(merged, entry)
        return merged


def reaches(pattern: str, names: Sequence[str], real_names: Sequence[str]) -> bool:
    """Whether an entry's glob fits one of the paths that files are `known_as`.

    The real path of an index counts only for a glob that spells out its name, or the `.index.` in it.
    """
    if real_names:
        last = posixpath.basename(pattern)
        if glob.escape(last) == last or ".index." in last:
            names = [*names, *real_names]
    return any(matches_any([pattern], name) for name in names)


def is_modes_own(field: str, given: Fields) -> bool:
    """Whether the named mode has a rule of this name, which core then leaves to it."""
    mode = given.get("mode")
    return field in given and isinstance(mode, str) and field in fields_of(load_mode(mode))


def _are_one_format(names: Sequence[str]) -> bool:
    """Whether these globs all spell out one suffix, as `*.csv` and `a.csv.gz` do.

    JSON does not count, since it may hold the data of any mode.
    """
    suffixes = set()
    for name in names:
        stem, suffix = posixpath.splitext(name.lower())
        suffixes.add(posixpath.splitext(stem)[1] if suffix in COMPRESSED else suffix)
    suffix = suffixes.pop()
    return not suffixes and glob.escape(suffix) == suffix and suffix not in ("", ".json", *JSON_LINES)


def _parts(mode: Plugin, source: Source) -> dict[str, Source]:
    if source.path is None:
        return {}
    parts = {}
    try:
        for name in mode.call("parts", list, source=source) or []:
            own_name = source.member or source.path.name
            relative = posixpath.normpath(posixpath.join(posixpath.dirname(own_name), name))
            if relative != own_name:
                parts[relative] = source.sibling(name)
    except Failure:
        # A file too broken to name its parts is reported when it is compared.
        return {}
    return parts
