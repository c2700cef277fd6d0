"""Imports point one way."""

import ast
import graphlib
import re
import sys

import pytest

from tests.conftest import ROOT

MODULES = {
    ".".join(path.relative_to(source).with_suffix("").parts).removesuffix(".__init__"): path
    for source in ROOT.glob("packages/*/src")
    for path in source.rglob("*.py")
}
MAY_IMPORT = {
    "json_regress": set(),
    "json_regress_json": {"json_regress"},
    "json_regress_tensor": {"json_regress"},
    "json_regress_trajectory": {"json_regress", "json_regress_tensor"},
    "json_regress_checkpoints": {"json_regress", "json_regress_tensor"},
    "json_regress_table": {"json_regress", "json_regress_tensor"},
    "json_regress_sft": {"json_regress"},
}
CORE_LIBRARIES = {
    "aiohttp",
    "backports",
    "compression",
    "fsspec",
    "isal",
    "distributed",
    "msgspec",
    "pluggy",
    "pyarrow",
    "pytest",
    "rich",
    "typer",
}
# What docs/plugins.md offers a third party, and so all that a built-in mode may use.
PUBLIC = set(re.findall(r"^\| `json_regress\.([\w.]+)` \|", (ROOT / "docs/plugins.md").read_text(), re.M))


def imports(module):
    """Every module that this one imports, inside functions too."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for alias in node.names:
                below = f"{node.module}.{alias.name}"
                yield below if below in MODULES else node.module


def top(module):
    return module.partition(".")[0]


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_package_imports_only_what_lies_below_it(package):
    used = {name for module in MODULES if top(module) == package for name in imports(module)}
    assert {top(name) for name in used} & MAY_IMPORT.keys() <= MAY_IMPORT[package] | {package}
    if package == "json_regress":
        outside = {top(name) for name in used} - set(sys.stdlib_module_names) - {package}
        assert outside <= CORE_LIBRARIES
    else:
        assert {name.removeprefix("json_regress.") for name in used if top(name) == "json_regress"} <= PUBLIC


def test_no_modules_import_each_other():
    # A package's own __init__ only gathers names, some of them lazily.
    graph = {module: set(imports(module)) & MODULES.keys() - MAY_IMPORT.keys() for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_core_names_nothing_of_a_mode():
    # Docstrings may give a mode's rule as an example, so only the strings that code uses are searched.
    for module in MODULES:
        if top(module) == "json_regress":
            nodes = ast.walk(ast.parse(MODULES[module].read_text()))
            strings = {node.value for node in nodes if isinstance(node, ast.Constant)}
            assert not strings & {"invalid_trajectory", "relative_l2", "cosine", "trajectory", "checkpoints"}
