"""Finding the baselines that no test uses any more, and deleting them on request.

That a run did not use a file proves little: its test may have been skipped, or not asked for. So a file is
called unused only if every test that could own it ran to its end. Say `test_a.py` has these baselines:

    test_sum.json         test_sum passed, and used it                        kept
    test_sum@old.json     test_sum passed, and checks no `old` any more       unused
    test_gone.json        the module was collected whole, and has no such test    unused
    test_gpu[x].json      some case of test_gpu was skipped                   kept
    test_slow.json        test_slow exists, but this run did not collect it   kept
    TestA.test_old.json   TestA has a base class, which may supply it elsewhere   kept
    notes.json            no test could have that name                        kept
    test_sum.rules.json   the fixture writes no such name                     kept
"""

import ast
import contextlib
import fnmatch
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import pytest

from json_regress.config.checks import check_shared, read_rules, without_remarks
from json_regress.engine.baseline_names import (
    baseline_suffixes,
    is_baseline_stem,
    is_data,
    link_targets,
    safe_name,
    shown_path,
)
from json_regress.errors import Failure
from json_regress.inputs import Source
from json_regress.terminal import counted, printable

_FILES_NAMED = 20
_BIND_ANY_NAME = ("globals", "locals", "setattr")


class RunRecord(Protocol):
    """What `pytest_plugin.Run` has recorded."""

    folders: set[str]
    modules: set[str]
    incomplete_modules: set[str]
    collected: set[tuple[str, str, str]]
    left_out: set[tuple[str, str]]
    passed: set[str]
    cut_short: set[str]
    used: set[str]


def review_baselines(run: RunRecord, config: pytest.Config, exit_status: int) -> list[str]:
    """Name the unused baselines, or under `--regress-prune` delete them. Returns the lines to print."""
    prune = config.getoption("--regress-prune")
    if reason := _why_not_whole(run, config, exit_status):
        return [f"nothing was pruned: {reason}"] if prune else []
    unused, in_doubt = _unused_files(run, config)
    if prune:
        kept = [f"kept {shown_path(path)}: delete it by hand if no machine has its test" for path in in_doubt]
        return [printable(line) for line in [*map(_delete, unused), *kept]]
    lines = [printable(f"unused {shown_path(path)}") for path in unused]
    if len(lines) > _FILES_NAMED and config.get_verbosity() < 1:
        lines[_FILES_NAMED:] = [f"and {len(lines) - _FILES_NAMED:,} more, which -v names"]
    if unused:
        lines.append(
            f"{counted(len(unused), 'baseline')} that no test used; to delete: pytest --regress-prune"
        )
    return lines


def _why_not_whole(run: RunRecord, config: pytest.Config, exit_status: int) -> str | None:
    if exit_status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
        return "the run did not pass"
    # These leave tests out before they are collected, so nothing else would show it.
    overrides = config.getoption("override_ini") or ()
    is_narrowed = (
        any("::" in argument for argument in config.args)
        or config.getoption("lf", False)
        or any(override.startswith(("python_functions", "python_classes")) for override in overrides)
    )
    started = run.passed | run.cut_short
    if is_narrowed or any(node_id not in started for _, _, node_id in run.collected):
        return "only some of the tests ran"
    return None


def _unused_files(run: RunRecord, config: pytest.Config) -> tuple[list[Path], list[Path]]:
    """The baselines that no test uses, and those whose missing test may exist on another machine."""
    collected: dict[str, set[str]] = defaultdict(set)
    unfinished: dict[str, set[str]] = defaultdict(set)
    for module, function, node_id in run.collected:
        collected[module].add(function)
        if node_id in run.cut_short:
            unfinished[module].add(safe_name(function).lower())
    # Under another configuration file these may be tests.
    for module, name in run.left_out:
        unfinished[module].update(_starts(name))
    # Case is folded, since some file systems find a file under either spelling.
    used = {path.lower() for path in run.used}
    # A test that did not run may need what a link leads to.
    used.update(path.lower() for path in link_targets(map(Path, run.folders)))
    suffixes = baseline_suffixes()
    unused: list[Path] = []
    in_doubt: list[Path] = []
    for folder in _vouched_folders(run, config):
        module, source = str(_module_of(folder)), _parse(_module_of(folder))
        # A method that was collected shows that its classes were.
        seen = {name.rsplit(".", cut)[0] for name in collected[module] for cut in range(name.count(".") + 1)}
        not_seen = {name for name, _ in _bindings(source)} - seen
        may_be_used = (*unfinished[module], *_starts(*not_seen))
        of_collected_tests = _starts(*collected[module])
        open_scopes = tuple(safe_name(scope).lower() for scope in _open_scopes(source))
        for path in folder.iterdir():
            name = path.name.lower()
            spellings = (path, path.with_suffix(""), folder.resolve() / path.name)
            if any(str(each).lower() in used for each in spellings) or name.startswith(may_be_used):
                continue
            if not (path.is_file() and _is_named_as_a_test(path.stem, config)):
                continue
            if (path.suffix not in suffixes and not is_data(path)) or _may_be_rules(path):
                continue
            if name.startswith(open_scopes) and not name.startswith(of_collected_tests):
                in_doubt.append(path)
            else:
                unused.append(path)
    return sorted(unused), sorted(in_doubt)


def _may_be_rules(path: Path) -> bool:
    """Whether this is a valid rules file, which a test that did not run may name."""
    try:
        given = without_remarks(read_rules(Source.from_path("rules", path)))
        check_shared(given, path.name)
    except Failure:
        return False
    return True


def _vouched_folders(run: RunRecord, config: pytest.Config) -> Iterator[Path]:
    """The folder of each module that was collected whole, or that is gone from a tested directory."""
    asked_for = [(config.invocation_params.dir / argument).resolve() for argument in config.args]
    for parent in map(Path, run.folders):
        is_tested = any(parent.parent.resolve().is_relative_to(path) for path in asked_for)
        stems = {path.stem for path in parent.parent.iterdir() if not path.is_dir()}
        linked = {os.path.realpath(folder) for folder in parent.iterdir() if folder.is_symlink()}
        for folder in parent.iterdir():
            # A linked folder may hold the baselines of other tests too.
            if not folder.is_dir() or os.path.realpath(folder) in linked or parent.is_symlink():
                continue
            module = str(_module_of(folder))
            is_gone = is_tested and folder.name not in stems
            if is_gone or (module in run.modules and module not in run.incomplete_modules):
                yield folder


def _parse(module: Path) -> ast.Module:
    return ast.parse(module.read_bytes() if module.is_file() else "")


def _bindings(node: ast.AST, classes: str = "") -> Iterator[tuple[str, ast.AST]]:
    """What a module's source defines, imports or assigns, and where, even under an `if` that did not run."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
            yield classes + child.name, child
        elif isinstance(child, ast.alias):
            yield classes + (child.asname or child.name), child
        elif isinstance(child, ast.Name | ast.Attribute) and isinstance(child.ctx, ast.Store):
            yield classes + ast.unparse(child), child
        elif isinstance(child, ast.ClassDef):
            yield classes + child.name, child
            yield from _bindings(child, f"{classes}{child.name}.")
        elif isinstance(child, ast.Tuple) or not isinstance(child, ast.expr):
            yield from _bindings(child, classes)


def _open_scopes(source: ast.Module) -> Iterator[str]:
    """Where tests may exist that the source does not name: "" for the module, or "TestA." for a class."""
    if any(isinstance(node, ast.Name) and node.id in _BIND_ANY_NAME for node in ast.walk(source)):
        yield ""
    for name, node in _bindings(source):
        if name == "*":
            yield ""
        elif isinstance(node, ast.alias | ast.expr) or (isinstance(node, ast.ClassDef) and node.bases):
            yield f"{name}."


def _starts(*names: str) -> tuple[str, ...]:
    """How the baselines of these functions or classes may begin, in lower case."""
    return tuple(safe_name(name).lower() + mark for name in names for mark in ".[@~")


def _module_of(folder: Path) -> Path:
    return folder.parent.parent / f"{folder.name}.py"


def _is_named_as_a_test(stem: str, config: pytest.Config) -> bool:
    """Each of pytest's patterns is a prefix or a glob."""
    patterns = [*config.getini("python_functions"), *config.getini("python_classes")]
    return is_baseline_stem(stem) and any(fnmatch.fnmatchcase(stem, pattern + "*") for pattern in patterns)


def _delete(path: Path) -> str:
    try:
        path.unlink()
    except OSError as error:
        return f"could not remove {shown_path(path)}: {error.strerror}"
    with contextlib.suppress(OSError):  # A folder goes only once it is empty.
        path.parent.rmdir()
        path.parent.parent.rmdir()
    return f"removed {shown_path(path)}"
