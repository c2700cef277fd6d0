"""Checking a test's values against baseline files, and writing those on request."""

import dataclasses
import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from json_regress.api import GivenRules, RegressionError, resolver_from
from json_regress.config.project import Project
from json_regress.config.resolve import Resolver
from json_regress.engine.baseline_contents import (
    changed_baseline,
    given_file,
    redacted,
    refuse_storing_secrets,
    stored_value,
    suffix_of,
    with_line_endings_of,
)
from json_regress.engine.baseline_names import baseline_suffixes, file_stem, is_data, link_targets, shown_path
from json_regress.engine.comparison import Comparison
from json_regress.engine.other_files import naming_format
from json_regress.errors import Failure
from json_regress.executor import Executor
from json_regress.inputs import JSON_LINES, Source, scratch_folder
from json_regress.outputs import replace_file, write_new
from json_regress.replay.pack import can_bundle, pack
from json_regress.reporting.findings import listed_findings
from json_regress.reporting.report import Report
from json_regress.reporting.result import failure_report
from json_regress.terminal import counted, printable

_CHANGES_SHOWN = 12
_NO_MATCH_WITH_ITSELF = "under these rules, the value does not match itself"
_LISTING_OPTIONS = re.compile(r"--(all|html|report)\b")
_HOW_TO_LIST_MORE = re.compile(
    r"--(all|html)( or --\w+)? (lists|shows|prints|names|has) (them|more|the rest).*"
)


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class Regress:
    """What the `regress` fixture gives a test.

    Args:
        folder: Where the test's baselines lie.
        test: The test's name, after those of its classes.
        update: Whether to write baselines that are missing or differ.
        repro: The folder for failure bundles, if any.
        accept: The command that updates this test's baselines.
        used: Gains the path of each file that a check reads or writes. For a check that fails, it gains the
            baseline's path less its suffix, which may not be known.
        changes: Gains a note of each file that is written or removed, in lines that are safe to print.
        project: Gives the rules of the project file, if it has any.
        is_expected_to_fail: Says whether the test has an `xfail` mark by now. Its value is then known to be
            wrong, and must not replace the baseline that says what is right.
    """

    folder: Path
    test: str
    update: bool = False
    repro: Path | None = None
    accept: str = "pytest --regress-update"
    used: set[str] = dataclasses.field(default_factory=set)
    changes: set[str] = dataclasses.field(default_factory=set)
    project: Callable[[], Project | None] = lambda: None
    is_expected_to_fail: Callable[[], bool] = lambda: False
    _names: set[str | None] = dataclasses.field(default_factory=set, init=False)

    def __call__(
        self, value: object, rules: GivenRules = None, *, name: str | None = None, **overrides: Any
    ) -> Report:
        """Raise `RegressionError` unless `value` matches its baseline.

            regress({"id": 7, "logits": logits}, name="output", ignore_paths=["/id"], absolute=1e-5)

        `value`, `rules` and the keywords are as for `compare`, so a `pathlib.Path` stands for that file.
        A test that checks several values gives each a `name`.
        """
        __tracebackhide__ = True
        if self.is_expected_to_fail() and not self.accept.endswith(" --runxfail"):
            self.accept += " --runxfail"
            if self.update:
                self.changes.add(printable(f"not updated, since it is expected to fail: {self.accept}"))
            self.update = False
        stem = file_stem(self.test, name)
        self.used.add(str(self.folder / stem))
        try:
            if name in self._names:
                raise Failure("usage_error", "each value that one test checks needs a `name` of its own")
            self._names.add(name)
            if isinstance(rules, str | os.PathLike):
                self._note_used(rules)
            if isinstance(value, os.PathLike):
                self._note_used(value)
            resolver = resolver_from(rules, overrides, self.project(), label=f"{self.folder.name}/{stem}")
            with scratch_folder() as scratch:
                report = self._check(value, resolver, stem, scratch)
            self.used.discard(str(self.folder / stem))
            return report
        except Failure as failure:
            file = Source.from_path("actual", os.fspath(value)) if isinstance(value, os.PathLike) else None
            report = failure_report(naming_format(failure, file, file) if file else failure)
        _fail(report, [])

    def _note_used(self, file: str | os.PathLike[str]) -> None:
        """Keep a file from being removed. If it is a link, what it leads to must stay as well."""
        self.used.update([os.path.abspath(file), os.path.realpath(file)])

    def _check(self, value: object, resolver: Resolver, stem: str, scratch: Path) -> Report:
        __tracebackhide__ = True
        if isinstance(value, os.PathLike):
            given = actual = given_file(os.fspath(value), resolver, scratch)
        else:
            given = Source.from_value("actual", value)
            actual = stored_value(given, resolver, scratch)
        path = self.folder / (stem + suffix_of(actual))
        self._refuse_if_in_doubt(path, given, resolver.source)
        is_new = not path.exists()
        # A value of another kind was stored under another suffix. Left there, it would still pass.
        others = self._baselines_of(stem) if is_new else []
        if is_new:
            comparison = _with_other_format(others, given, actual, resolver)
        else:
            comparison = Comparison(_baseline(path), actual, resolver, Executor(1))
        self._note_used(path)
        if comparison and comparison.report:
            assert comparison.expected.path is not None
            self._note_used(comparison.expected.path)
            if self.update:
                self._take_out_ignored(comparison, scratch)
            return comparison.report
        if comparison and not self.update:
            _fail(comparison.report, self._next_steps(comparison, stem))
        if not self.update:
            if not (own_report := _with_itself(actual, resolver)):
                _fail(own_report, _why_no_baseline(own_report, actual))
            cause = f"the baseline is of another kind, {others[0].name}" if others else "there is no baseline"
            raise _baseline(path).failure("io_error", f"{cause}; write it with {self.accept}")
        content, changes = actual, []
        if comparison:
            changes = _changes_in(comparison.report)
            if comparison.expected.path == path:
                content = changed_baseline(comparison, scratch) or actual
        elif outdated := others or self._data_beside(path):
            changes = _changes_since(_baseline(outdated[0]), actual, resolver)
        content = redacted(content, resolver, scratch)
        if comparison and comparison.report.status == "mismatch":
            refuse_storing_secrets(comparison, given, scratch / "trial")
        elif comparison and _may_store_secrets(comparison):
            _fail(
                comparison.report,
                [f"{shown_path(path)} was not written; delete it if the value may be stored"],
            )
        if content is not actual and not is_new:
            content = with_line_endings_of(_baseline(path), content, scratch)
        report = self._write(_baseline(path), content, actual, resolver, changes)
        if is_new:
            self._remove_outdated(path, others)
        return report

    def _refuse_if_in_doubt(self, path: Path, given: Source, rules: Source | None) -> None:
        """Raise `Failure` if the file at `path` may not be this check's current baseline."""
        if not path.exists():
            return
        if rules and rules.path and rules.path.exists() and path.samefile(rules.path):
            raise _baseline(path).failure("usage_error", "the rules have the baseline's name: rename them")
        # An update keeps the copy of a file when the format changes. Going back to it must not pass.
        if not given.in_memory and (rivals := self._data_beside(path)):
            cause = f"{rivals[0].name} may be this check's baseline too: delete the outdated one of the two"
            raise _baseline(path).failure("usage_error", cause)

    def _remove_outdated(self, written: Path, others: list[Path]) -> None:
        """Remove the baseline in another format that `written` replaces, if it is sure which that is."""
        if len(others) == 1 and str(others[0].resolve()) not in link_targets([self.folder.parent]):
            others[0].unlink()
            self.changes.add(printable(f"removed {shown_path(others[0])}"))
        # A check leaves only one baseline, so of several the rest are the user's. And a format in which no
        # mode stores values may be the copy of a file that the test wrote, or an input that it reads.
        kept = sorted({*self._data_beside(written), *(path for path in others if path.exists())})
        self.used.update(map(str, kept))
        if names := ", ".join(path.name for path in kept):
            self.changes.add(printable(f"kept {names}: delete the old baseline if it is among them"))

    def _data_beside(self, baseline: Path) -> list[Path]:
        """The files with the baseline's name and another suffix that a mode can read, and no check does."""
        stem = baseline.stem
        names = sorted(os.listdir(self.folder)) if self.folder.is_dir() else []
        paths = (self.folder / name for name in names if name.startswith(stem))
        namesakes = (path for path in paths if path.stem == stem and path != baseline)
        return [path for path in namesakes if str(path) not in self.used and is_data(path)]

    def _next_steps(self, failed: Comparison, stem: str) -> list[str]:
        """The lines that follow the summary of a failed check."""
        steps = [f"baseline: {failed.expected.name}", *self._leave_bundle(failed, stem)]
        # A summary is worded for the command line, whose options pytest does not have.
        summary = failed.report.summary()
        if _LISTING_OPTIONS.search(summary):
            bundle = "" if self.repro else ", for the bundle that pytest --regress-repro DIR leaves"
            steps.append(f"--all, --html and --report are options of json-regress replay{bundle}")
        if "--rule " in summary:
            steps.append("in a test, --rule NAME=VALUE is a keyword: regress(value, NAME=VALUE)")
        if not _with_itself(failed.actual, failed.resolver):
            return [*steps, f"an update would refuse it: {_NO_MATCH_WITH_ITSELF}"]
        return steps if _may_store_secrets(failed) else [*steps, f"if the change is meant: {self.accept}"]

    def _take_out_ignored(self, match: Comparison, scratch: Path) -> None:
        """A baseline that still matches keeps its values, so that it cannot creep within its tolerance.

        It only loses what the rules have come to ignore since it was written.
        """
        __tracebackhide__ = True
        baseline = match.expected
        content = redacted(baseline, match.resolver, scratch, match.actual)
        if content is baseline:
            return
        content = with_line_endings_of(baseline, content, scratch)
        if content.read_bytes() != baseline.read_bytes():
            changes = ["  took out what the rules ignore"]
            self._write(baseline, content, match.actual, match.resolver, changes)

    def _write(
        self, baseline: Source, content: Source, actual: Source, resolver: Resolver, changes: list[str]
    ) -> Report:
        """Make `content` the baseline, unless it would be one that the value does not match."""
        __tracebackhide__ = True
        assert baseline.path is not None
        report = Comparison(content, actual, resolver, Executor(1)).report
        if not report:
            _fail(report, [f"{baseline.name} was not written", *_why_no_baseline(report, actual)])
        verb = "updated" if baseline.path.exists() else "created"
        baseline.path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(baseline.path, content.chunks())
        lines = [printable(f"{verb} {baseline.name}"), *changes[:_CHANGES_SHOWN]]
        if len(changes) > _CHANGES_SHOWN:
            lines.append(f"  and {counted(len(changes) - _CHANGES_SHOWN, 'more line')}: see the file's diff")
        self.changes.add("\n".join(lines))
        return report

    def _baselines_of(self, stem: str) -> list[Path]:
        """The files that this check may have written. Notes and backups beside them are the user's."""
        paths = (self.folder / (stem + suffix) for suffix in baseline_suffixes())
        return [path for path in paths if path.is_file() and str(path) not in self.used]

    def _leave_bundle(self, comparison: Comparison, stem: str) -> list[str]:
        if self.repro is None or not can_bundle(comparison):
            return []
        self.repro.mkdir(parents=True, exist_ok=True)
        path = self.repro / f"{stem}.{os.urandom(4).hex()}.json"
        try:
            write_new({path: pack(comparison)})
        except Failure as failure:
            return [f"no bundle: {failure.message}"]
        return [f"replay it: json-regress replay {shlex.quote(shown_path(path))}"]


def _with_itself(actual: Source, resolver: Resolver) -> Report:
    """A value that does not match itself, as one with a NaN may not, can be no baseline."""
    return Comparison(msgspec.structs.replace(actual, side="expected"), actual, resolver, Executor(1)).report


def _may_store_secrets(failed: Comparison) -> bool:
    """Whether the rules ignore something, and the value is refused, as CSV is that has lost its header."""
    if failed.report.status != "error" or not (failed.plan and failed.plan.ignores_values):
        return False
    return any(error["location"].get("side") == "actual" for error in listed_findings(failed.report))


def _why_no_baseline(own_report: Report, actual: Source) -> list[str]:
    if own_report["first_difference"]["code"] == "invalid_json" and not actual.has_suffix(
        ".json", *JSON_LINES
    ):
        return ["no mode reads this file, so it can be no baseline; to check its text, pass path.read_text()"]
    return [f"it can be no baseline: {_NO_MATCH_WITH_ITSELF}"]


def _changes_in(report: Report) -> list[str]:
    """A summary's lines for the note of an update, after which only the diff can show the rest."""
    lines = report.summary().splitlines()[1:]
    if report.status == "error":
        lines.insert(0, "  review the whole of it, since comparing it with the old baseline gave this error:")
    return [_HOW_TO_LIST_MORE.sub("see the file's diff", line) for line in lines]


def _changes_since(outdated: Source, actual: Source, resolver: Resolver) -> list[str]:
    """What differs from a baseline in another format. It decides nothing, and is only for the note."""
    report = Comparison(outdated, actual, resolver.anew(), Executor(1)).report
    if report.status == "error":
        return [f"  it cannot be compared with {printable(outdated.name)}: review the whole of it"]
    return ["  the format changed, and the values still match"] if report else _changes_in(report)


def _baseline(path: Path) -> Source:
    return Source("expected", shown_path(path), path)


def _with_other_format(
    baselines: list[Path], value: Source, actual: Source, resolver: Resolver
) -> Comparison | None:
    """Compare a value with a baseline that was written for it in another format, if there is one.

    0.1.0 stored some arrays as the lists of a JSON file, and others as npy or npz. And a value whose only
    arrays lie in an ignored part is stored as JSON once those are gone.
    """
    if not value.in_memory:
        return None
    if value.tree.has_types and actual.has_suffix(".safetensors"):
        suffixes = [".json", ".npy", ".npz"]
    elif actual.has_suffix(".json") and resolver.plan([value]).ignores_values:
        suffixes = [".safetensors"]
    else:
        return None
    for baseline in map(_baseline, baselines):
        if baseline.has_suffix(*suffixes):
            # The mode that the value picks alone may not read that format.
            for_both = resolver.anew()
            for_both.plan([baseline, value])
            comparison = Comparison(baseline, actual, for_both, Executor(1))
            if comparison.report.status != "error":
                return comparison
    return None


def _fail(report: Report, steps: list[str]) -> NoReturn:
    __tracebackhide__ = True
    raise RegressionError("\n".join([report.summary().rstrip("\n"), *map(printable, steps)]), report)
