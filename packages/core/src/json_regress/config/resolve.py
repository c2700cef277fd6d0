"""The one step that decides which mode compares a pair of inputs, and under which rules.

    resolver = Resolver(rules_file, {"absolute": 1e-6})   # what the user gave
    plan = resolver.plan([expected, actual])              # checked in full, before any data is read
    resolution = plan.for_inputs(expected, actual)        # the mode and rules of two files or values
    resolution = plan.for_files(old_npy, new_npy)         # or those of one file of two directories

Everything downstream asks the plan, pair by pair: the comparison and its workers, calibration, the page and
the bundle. None of them may assume that two pairs get the same answer. At present they do, except that
a file which the mode does not take gets None, and is compared byte for byte.
"""

import posixpath
from collections.abc import Sequence
from typing import Any

import msgspec

from json_regress.config.checks import check_rules, mode_named, read_rules
from json_regress.config.listing import Listing, list_folder
from json_regress.config.modes import load_mode, pick_mode
from json_regress.config.rules import Rules
from json_regress.errors import Failure
from json_regress.inputs import Source, fingerprint
from json_regress.plugins.hooks import MODES, Claim
from json_regress.plugins.manager import Plugin


class Resolution(msgspec.Struct, frozen=True):
    """The mode and the rules of one pair of inputs."""

    rules: Rules
    given: dict[str, Any]
    """The same rules as they were written, with no defaults filled in. Reports hold these."""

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
        if source.path is None or not self.mode.implements("parts"):
            return {}
        own_name = source.member or source.path.name
        parts = {}
        try:
            for name in self.mode.call("parts", list, source=source) or []:
                relative = posixpath.normpath(posixpath.join(posixpath.dirname(own_name), name))
                if relative != own_name:
                    parts[relative] = source.sibling(name)
        except Failure:
            # A file too broken to name its parts is reported when it is compared.
            return {}
        return parts


class Plan(msgspec.Struct, frozen=True):
    """Gives each pair of inputs in a run its `Resolution`. It can be sent to a worker."""

    whole: Resolution
    """That of the inputs as the user named them. For directories, only its common rules are of use."""
    doubt: Failure | None = None
    """Why a match must not be reported, if the mode was picked while a broken one could not be heard."""

    @property
    def max_findings(self) -> int:
        return self.whole.rules.max_findings

    @property
    def ignore_files(self) -> Sequence[str]:
        return self.whole.rules.ignore_files

    @property
    def works_in_other_processes(self) -> bool:
        """A mode that was registered in this process, and not installed, is unknown to a worker."""
        return MODES.is_installed(self.whole.rules.mode)

    def for_inputs(self, expected: Source, actual: Source) -> Resolution | None:
        """The resolution of two inputs that the user named, or None to compare them file by file."""
        if all(not side.is_folder or self.whole.takes(side) for side in (expected, actual)):
            return self.whole
        for side, other in ((expected, actual), (actual, expected)):
            fingerprint(side)
            if not side.is_folder:
                raise Failure("usage_error", f"{other.name} is a directory, but {side.name} is not")
        return None

    def for_files(self, expected: Source | None, actual: Source | None) -> Resolution | None:
        """The resolution of one relative path of two directories, or None to compare its bytes.

        A side that lacks the file is None. It is enough that the mode takes one side.
        """
        if any(side is not None and self.whole.takes(side) for side in (expected, actual)):
            return self.whole
        return None

    def parts_of(self, file: Source) -> dict[str, Source]:
        """The files of a directory that are read when `file` is compared, by their relative paths."""
        parts = self.whole.parts_of(file)
        try:
            # A file that is only compared as bytes stands for nothing, since its parts would go unread.
            return parts if parts and self.whole.takes(file) else {}
        except Failure:
            return {}

    def list_inputs(self, folder: Source) -> Listing:
        """What there is to compare in a directory. A part is left to the file that stands for it."""
        listing = list_folder(folder, self.ignore_files, is_one_input=self.whole.takes)
        parts = {name: self.parts_of(file) for name, file in listing.files.items()}
        named = {part for found in parts.values() for part in found}
        # Only a file that is sure to be compared can stand for others. Otherwise two files that name each
        # other would both drop out.
        covered = {part for name, found in parts.items() if name not in named for part in found}
        files = {name: file for name, file in listing.files.items() if name not in covered}
        return msgspec.structs.replace(listing, files=files)


class Resolver:
    """The rules that the user gave for one run, from which it makes the run's `Plan`.

    Args:
        source: A rules file, or a dict in memory. Without one, or `mode` below, the inputs pick the mode.
        overrides: Top-level fields to set over those, from `--rule` or keywords.
    """

    def __init__(self, source: Source | None = None, overrides: dict[str, Any] | None = None) -> None:
        self.source = source
        self.overrides = overrides or {}
        # Each of these is set once it proves valid, so that the report of a failure can say what is known.
        self.given: dict[str, Any] | None = None
        self.mode_name: str | None = None
        self._plan: Plan | None = None

    def plan(self, inputs: Sequence[Source]) -> Plan:
        """Check the rules in full, or raise `Failure`. Later calls give the same plan.

        `inputs` are one source, or the two sides of each pair in turn. They are looked at only when no
        rules name a mode.
        """
        if self._plan is None:
            self._plan = self._make_plan(inputs)
        return self._plan

    def _make_plan(self, inputs: Sequence[Source]) -> Plan:
        doubt = None
        if self.source is not None:
            fingerprint(self.source)
            self.given, rules_name = read_rules(self.source) | self.overrides, self.source.name
        elif "mode" in self.overrides:
            self.given, rules_name = {"schema_version": 1} | self.overrides, "rules"
        else:
            pick = pick_mode(self._candidates(inputs), frozenset(self.overrides))
            doubt = pick.doubt
            self.given = {"schema_version": 1, "mode": pick.mode} | self.overrides
            rules_name = "rules (without `mode`, the inputs pick one)"
        mode = load_mode(mode_named(self.given))
        self.mode_name = mode.name
        return Plan(Resolution(check_rules(self.given, mode, rules_name), self.given), doubt)

    def _candidates(self, inputs: Sequence[Source]) -> list[tuple[Source, Source | None]]:
        """What the modes may claim: each input with its other side, and every file of a directory."""
        # The rules cannot be checked before there is a mode, so this one may still be malformed.
        globs = self.overrides.get("ignore_files")
        ignore = [str(glob) for glob in globs] if isinstance(globs, list) else []
        candidates: list[tuple[Source, Source | None]] = []
        for index, source in enumerate(inputs):
            fingerprint(source)
            other = index + 1 if index % 2 == 0 else index - 1
            candidates.append((source, inputs[other] if other < len(inputs) else None))
            if source.is_folder:
                listing = list_folder(source, ignore)
                regular = (file for name, file in listing.files.items() if name not in listing.irregular)
                candidates += [(file, None) for file in regular]
        return candidates
