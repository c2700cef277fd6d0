"""From the rules that the user gave, in all their layers, to the checked `Plan` of one run.

resolver = Resolver(rules_file, {"absolute": 1e-6}, project)   # what the user gave
plan = resolver.plan([expected, actual])                       # checked in full, before any data is read
"""

import glob
from collections.abc import Sequence
from typing import Any

from json_regress.config import layers
from json_regress.config.checks import (
    check_entries,
    check_rules,
    check_shared,
    fields_of,
    mode_named,
    read_rules,
    without_remarks,
)
from json_regress.config.layers import Fields
from json_regress.config.modes import load_mode
from json_regress.config.places import endings, place_of, project_root
from json_regress.config.plan import Plan, Resolution, is_modes_own
from json_regress.config.project import Project
from json_regress.inputs import Source, fingerprint

EVERY_FILE = "**"


class Resolver:
    """The rules that the user gave for one run, from which it makes the run's `Plan`.

    Args:
        source: A rules file, or a dict in memory. Without a `mode`, the inputs pick one.
        overrides: Top-level fields that replace those, from `--rule` or keywords.
        project: The rules that lie under both.
        one_mode: Compare as bytes every file that the named mode does not take, as 0.1.0 did for the
            reports in its bundles.
        label: The path by which `files` entries know an input that is a value in memory.
    """

    def __init__(
        self,
        source: Source | None = None,
        overrides: dict[str, Any] | None = None,
        project: Project | None = None,
        *,
        one_mode: bool = False,
        label: str = "",
    ) -> None:
        self.source = source
        self.overrides = overrides or {}
        self.project = project
        self.label = label
        self._one_mode = one_mode
        # Each of these is set once it is known, so that the report of a failure can give it.
        self.given: dict[str, Any] | None = None
        self.mode_name: str | None = None
        self.written: dict[str, Any] | None = None
        """What `source` holds."""
        self._plan: Plan | None = None

    def plan(self, inputs: Sequence[Source]) -> Plan:
        """Check the rules in full, or raise `Failure`. Later calls give the same plan.

        `inputs` are one source, or the two sides of each pair in turn. They are not read if rules name
        a mode.
        """
        if self._plan is None:
            self._plan = self._make_plan(inputs)
        return self._plan

    def also_ignoring(self, paths: Sequence[str]) -> Plan:
        """Replace the plan for two directories with one whose `ignore_files` has these relative paths too."""
        assert self._plan is not None
        globs = [*self._plan.ignore_files, *(f"/{glob.escape(path)}" for path in paths)]
        self.given = self._plan.given | {"ignore_files": globs}
        self._plan = Plan(self.given, self._one_mode)
        return self._plan

    def anew(self) -> "Resolver":
        """A resolver of the same rules, which has not picked a mode yet."""
        return Resolver(self.source, self.overrides, self.project, label=self.label)

    def _make_plan(self, inputs: Sequence[Source]) -> Plan:
        run = self._rules_of_run()
        name = self.source.name if self.source else "rules"
        # A rules file that names no mode is written for many kinds of file, as a project file is.
        is_shared = "mode" not in run and self.source is not None and not self.source.in_memory
        if "mode" in run or self._one_mode:
            self.mode_name = load_mode(mode_named(run)).name
        has_entries = not is_modes_own("files", run)
        top = layers.top_level(run) if has_entries else run
        if self.mode_name:
            check_rules(top, load_mode(self.mode_name), name)
        elif is_shared or any(source.is_folder for source in inputs):
            is_shared = True
            check_shared(top, name)
        if has_entries:
            check_entries(run, name)

        plan = Plan(self._with_project(run, inputs) if has_entries else run, self._one_mode)
        entries = self._entries_of(inputs, plan) if plan.entries else ()
        mode_name, doubt = plan.mode_for_inputs(inputs, entries)
        if mode_name and plan.entries and any(source.is_folder for source in inputs):
            entries = plan.with_entries_inside(inputs, entries)
            mode_name, doubt = plan.mode_for_inputs(inputs, entries)
        if mode_name is None:
            self.given = plan.given
            return plan
        mode = load_mode(mode_name)
        if "mode" not in run and not is_shared:
            self.given, self.mode_name = run | {"mode": mode_name}, mode_name
            if top.keys() - fields_of(mode):
                hint = "" if plan.named else " (without `mode`, the inputs pick one)"
                check_rules(top | {"mode": mode_name}, mode, name + hint)
        self.given, self.mode_name = plan.rules_for(mode, entries), mode_name
        # A mode that this run names sets aside what the project wrote for the file's usual one, and a test
        # may give the fixture values of several modes under one label.
        if "mode" not in run and not any(source.in_memory for source in inputs):
            plan.refuse_dropped(entries, self.given)
        if self.project or is_shared or entries:
            written = (plan.given, *(plan.entries[index] for index in entries))
            stricter = dict.fromkeys(rule for layer in written for rule in layers.stricter_rules(layer))
            plan.dropped = [rule for rule in stricter if rule[0] not in self.given]
        if not plan.names_mode(entries):
            self.given = (mode.call("implied_rules", dict, inputs=list(inputs)) or {}) | self.given
        plan.of_inputs = Resolution(
            check_rules(self.given, mode, name), self.given, doubt, plan.unapplied(self.given, entries)
        )
        return plan

    def _rules_of_run(self) -> Fields:
        run: Fields = {"schema_version": 1}
        if self.source is not None:
            fingerprint(self.source)
            self.written = read_rules(self.source)
            # A file is kept, so it must say which schema it follows. A dict need not.
            run = run | self.written if self.source.in_memory else self.written
        run = run | self.overrides
        if self.source is not None or self.overrides:
            self.given = run
        return run if is_modes_own("description", run) else without_remarks(run)

    def _with_project(self, run: Fields, inputs: Sequence[Source]) -> Fields:
        given = layers.stack(self.project.rules, run) if self.project else run
        if "mode" not in given:
            return given
        # The top level is the named mode's alone, so the shared rules that it lacks move to an entry.
        own = fields_of(load_mode(given["mode"])) | {"files"}
        foreign = {field: value for field, value in given.items() if field not in own}
        shared = self.project.rules if self.project and "mode" not in self.project.rules else {}
        if any(source.is_folder for source in inputs):
            # The project wrote these for every file, whichever mode this run names.
            names = [entry for entry in shared.get("ignore", ()) if glob.escape(entry) == entry]
            for field, entries in (("ignore", names), ("ignore_paths", shared.get("ignore_paths"))):
                if entries:
                    foreign.setdefault(field, entries)
        if not foreign:
            return given
        kept = {field: value for field, value in given.items() if field in own}
        return kept | {"files": [{"match": EVERY_FILE, **foreign}, *given.get("files", ())]}

    def _entries_of(self, inputs: Sequence[Source], plan: Plan) -> tuple[int, ...]:
        """The `files` entries that match the end of an input's place, or of the label of a value."""
        if all(source.in_memory for source in inputs):
            return plan.entries_for(endings(self.label))
        root = project_root(self.project, self.source)
        names: list[str] = []
        real_names: list[str] = []
        for source in inputs:
            place = self.label if source.in_memory else place_of(source, root)
            names += endings(plan.known_as(source, place))
            real_names += endings(place)
        return plan.entries_for(names, real_names)
