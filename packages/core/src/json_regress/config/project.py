"""The project file: the rules under `[tool.json-regress]` in `pyproject.toml`."""

import os
from decimal import Decimal
from pathlib import Path

import msgspec

from json_regress.config.checks import check_shared, check_size, read_rules, without_remarks
from json_regress.config.layers import Fields
from json_regress.inputs import Source, as_utf8, fingerprint

FILE_NAME = "pyproject.toml"
_TABLE = "json-regress"
_MISSPELT = "json_regress"


class Project(msgspec.Struct, frozen=True):
    name: str
    """The file's path, for messages."""
    rules: Fields


def find_project(start: Path) -> Project | None:
    """The rules of the nearest `pyproject.toml` in `start` or above it, or None if it has none."""
    for folder in (start, *start.parents):
        if os.path.isfile(folder / FILE_NAME):
            return read_project(folder / FILE_NAME)
    return None


def read_project(path: Path) -> Project | None:
    """The checked rules of this file, or None if it has none. A bad one raises `Failure`."""
    source = Source("rules", _shown(path), path.absolute())
    fingerprint(source)
    check_size(source)
    text = as_utf8(source.read_bytes(), source)
    # Most projects have no rules, and importing the parser would slow every start.
    if _TABLE.encode() not in text and _MISSPELT.encode() not in text:
        return None
    import tomllib

    try:
        tools = tomllib.loads(text.decode(), parse_float=Decimal).get("tool")
    except (ValueError, RecursionError) as error:
        raise source.failure("invalid_rules", f"is not valid TOML: {error}") from None
    if not isinstance(tools, dict):
        return None
    if _MISSPELT in tools:
        raise source.failure("invalid_rules", f"[tool.{_MISSPELT}] must be spelt [tool.{_TABLE}]")
    if _TABLE not in tools:
        return None
    name = f"{source.name}, [tool.{_TABLE}]"
    rules = without_remarks(read_rules(Source("rules", name, None, tools[_TABLE])))
    check_shared({"schema_version": 1} | rules, name)
    return Project(source.name, rules) if rules else None


def _shown(path: Path) -> str:
    try:
        return os.path.relpath(path)
    except ValueError:
        # On Windows there is no way from one drive to another.
        return str(path)
