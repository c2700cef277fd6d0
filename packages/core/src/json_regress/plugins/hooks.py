"""The hooks that a plugin may implement, and what they return.

A mode needs `json_regress_rules` and `json_regress_compare`; a command needs `json_regress_command`.
An implementation names only the arguments that it uses. A hook reports a bad input by raising
`Failure`; any other exception, `SystemExit` included, becomes `plugin_error`.
"""

import enum
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from json_regress.config.rules import Rules
from json_regress.executor import Executor
from json_regress.inputs import Source
from json_regress.plugins.manager import PluginGroup, hookspec
from json_regress.reporting.findings import Findings

if TYPE_CHECKING:
    from json_regress.blocks import Block

_hookspec = hookspec(firstresult=True)


class Claim(enum.IntEnum):
    """How sure a mode is that an input is its own. The highest claim on either side wins."""

    FALLBACK = 1
    """It will try anything."""
    FORMAT = 3
    """It knows the file's suffix, or the value's type."""
    CONTENT = 4
    """It looked inside, and found its own mark."""


class Summary(msgspec.Struct, frozen=True):
    """Plain text. Core escapes it, and adds the status, the mode and the next command to run."""

    headline: str
    """What follows the status and the mode on the first line: `16 of 40 differ`."""
    lines: Sequence[str] = ()


class Calibration(msgspec.Struct, frozen=True):
    """A proposal of rules: `Calibration({"absolute": 2e-6}, ["the worst error was 1e-6"])`."""

    rules: dict[str, Any]
    """The top-level rule fields to set over the base rules."""
    notes: Sequence[str] = ()
    """Lines for the person who reviews them."""


class Stored(msgspec.Struct, frozen=True):
    """A file that a mode made, for core to write: `Stored(".txt", [b"hello"])`."""

    suffix: str
    """The file's suffix, with its dot."""
    chunks: Iterable[bytes | memoryview]
    """Its content. The same value always gives the same bytes."""

    def write(self, path: Path) -> None:
        """Write the content to a new file. The chunks may be made only now, so guard the call."""
        with path.open("xb") as file:
            file.writelines(self.chunks)


class Command(msgspec.Struct, frozen=True):
    """What runs as `json-regress NAME`."""

    app: Any
    """A `typer.Typer`. Each command returns its exit code, or raises `Failure`."""
    error_json: Callable[[str], dict[str, Any]] | None = None
    """Wraps an error's message for `--format json`, where the usual report does not suit."""


class ModeHooks:
    """The hooks of the entry-point group `json_regress.modes`."""

    @_hookspec
    def json_regress_rules(self) -> type[Rules] | None:
        """Return the mode's subclass of `Rules`."""

    @_hookspec
    def json_regress_compare(
        self, expected: Source, actual: Source, rules: Rules, findings: Findings, executor: Executor
    ) -> msgspec.Struct | dict[str, Any] | None:
        """Compare everything, add what differs to `findings`, and return the report's statistics.

        Adding nothing means a match. The same inputs and rules must give the same result, whatever
        their paths and however `executor` splits the work.
        """

    @_hookspec
    def json_regress_claim(
        self, source: Source, other: Source | None, rule_names: frozenset[str]
    ) -> Claim | None:
        """Bid for a file or a value when no rules name a mode.

        `other` is the other side of the pair, or None where there is none, as for a new baseline.
        `rule_names` are the rule fields that were given.

        Every installed mode is asked, so import nothing heavy. Leave complaints about a bad input
        to the comparison. Without this hook a mode runs only by name.
        """

    @_hookspec
    def json_regress_takes(self, source: Source, rules: Rules) -> bool | None:
        """Say whether the mode reads this file of a directory, or this whole folder as one input.

        It is enough that one side is taken. Other files go to other modes, or are compared byte for
        byte. Unless the rules name the mode, it is asked only about what it claims. Without this
        hook a mode takes the files that it claims by format or content, or, if it never claims, all.
        """

    @_hookspec
    def json_regress_parts(self, source: Source) -> list[str] | None:
        """Name the files that this one stands for, as `source.sibling` takes them.

        A failure bundle embeds them, and a directory comparison leaves them to this file.
        """

    @_hookspec
    def json_regress_name_in_one_file(self, source: Source) -> str | None:
        """Give the name that a file with parts would have if it held them itself.

        So `model.safetensors.index.json` pairs with the `model.safetensors` of the other directory.
        """

    @_hookspec
    def json_regress_summary(self, report: dict[str, Any], in_full: bool) -> Summary | None:
        """Describe the report of one pair of inputs: what broke, where and by how much.

        Core describes errors that carry a message, and any report for which this returns None. For
        directories it asks once for each file that it shows, with that file's own report. Numbers
        that a float cannot hold arrive as `Decimal`. `in_full` asks for every finding, as `--all` does.
        """

    @_hookspec
    def json_regress_view(
        self, expected: Source, actual: Source, rules: Rules, report: dict[str, Any]
    ) -> "list[Block] | None":
        """Give the charts and tables of the page for a match or a mismatch. Called only for a page.

        Core adds the status, the summary, the rules and, unless a `Table` here has
        `lists_findings`, a table of the findings.
        """

    @_hookspec
    def json_regress_calibrate(
        self, pairs: list[tuple[Source, Source]], rules: Rules, margin: float
    ) -> Calibration | None:
        """Propose rules under which these pairs of files, known to be good, match.

        Core then compares each pair under the proposal, and refuses it if one does not match.
        """

    @_hookspec
    def json_regress_store(self, source: Source, rules: Rules) -> Stored | None:
        """Turn a value in memory into a file that the mode reads, for the pytest fixture.

        The fixture stores every value, and compares that file with the baseline. Without this hook,
        or on None, the value is stored as indented JSON.
        """

    @_hookspec
    def json_regress_update(self, expected: Source, actual: Source, rules: Rules) -> Stored | None:
        """Give the baseline `expected` again, with only the changes that it needs to match `actual`.

        What still matches under the rules stays as it was, so that the diff shows what really changed.
        Without this hook, on None, or if the result does not match, `actual` replaces the baseline whole.
        """

    @_hookspec
    def json_regress_plugin_groups(self) -> dict[str, PluginGroup] | None:
        """Give the groups of plugins that extend this mode, each under a word for `json-regress plugins`."""

    @_hookspec
    def json_regress_stored_suffixes(self) -> list[str] | None:
        """Name the suffixes that `store` can give.

        An update removes an outdated baseline only if it has one of these, or `.json`.
        """

    @_hookspec
    def json_regress_redact(
        self, source: Source, rules: Rules, other: Source | None, matching: Source | None
    ) -> Stored | None:
        """Give this file again, in its own format, with a placeholder for whatever the rules ignore.

        Baselines and failure bundles are written from the result, so that an ignored secret never
        leaves the process. It is asked for each input and for each of its parts. Return None if the
        rules ignore nothing in the file, and raise `Failure` if the ignored part cannot be taken out.
        `other` is the file on the other side as it came, or None for a baseline or a file with no partner.
        `matching` is what a baseline is compared with during an update, or None. It may have names that
        `source` lacks, as when a plain tuple has become a named one.
        Core compares the results again, and writes no bundle unless they give the same report.
        """

    @_hookspec
    def json_regress_ignored_partitions(self, source: Source, rules: Rules) -> list[str] | None:
        """Give the key of each `key=value` folder in `source.member` whose value the rules ignore.

        It is asked for the files of a directory that lie in such folders. Reports then number those folders
        in place of their values, and no bundle is written.
        """

    @_hookspec
    def json_regress_implied_rules(self, inputs: list[Source]) -> dict[str, Any] | None:
        """Return rules that apply when these inputs picked the mode, and no rules named it.

        A user who names a mode may be asking for less than the whole of a file. One who names none is not.
        The report holds these rules, and any that the user gave replace them.
        """

    @_hookspec
    def json_regress_volatile_fields(self) -> list[str] | None:
        """Name the fields of findings and statistics that a replay is not held to.

        A sum of floats is one, since its last digit may differ between machines.
        """


class CommandHooks:
    """The hook of the entry-point group `json_regress.commands`."""

    @_hookspec
    def json_regress_command(self) -> Command | None:
        """Return the command that runs under the entry point's name."""


MODES = PluginGroup("json_regress.modes", ModeHooks, required=["rules", "compare"])
COMMANDS = PluginGroup("json_regress.commands", CommandHooks, required=["command"])
