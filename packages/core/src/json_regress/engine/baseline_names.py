"""What a baseline is called, and which files beside it may be baselines too.

test                  name        baseline
test_sum                          test_sum.json
test_sum[2]           "logits"    test_sum[2]@logits.safetensors
test_get[/users/7]                test_get[_users_7]~<digest>.json
"""

import contextlib
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

from json_regress.config.modes import load_mode
from json_regress.config.plan import Plan
from json_regress.errors import Failure
from json_regress.inputs import Source
from json_regress.plugins.hooks import MODES

_MAX_NAME = 120
_PLAIN_STEM = r"[a-z0-9_]+(\[[a-z0-9_.=+-]*\])?(@[a-z0-9_-]+)?"


def file_stem(test: str, name: str | None) -> str:
    """A name that any file system takes, and that no other check has, even where case is ignored."""
    whole = test if name is None else f"{test}@{name}"
    if re.fullmatch(_PLAIN_STEM, whole) and len(whole) <= _MAX_NAME:
        return whole
    digest = hashlib.sha256(ascii((test, name)).encode()).hexdigest()[:10]
    return f"{safe_name(whole)}~{digest}"


def is_baseline_stem(stem: str) -> bool:
    """Whether the fixture could have chosen this name, unlike `test_sum.rules` or `test_sum copy`."""
    return bool(re.fullmatch(rf"{_PLAIN_STEM}|.*~[0-9a-f]{{10}}", stem))


def safe_name(name: str) -> str:
    """How the baselines of a test with this name begin."""
    return re.sub(r"[^A-Za-z0-9_.=+@\[\]-]+", "_", name)[:_MAX_NAME]


def baseline_suffixes() -> list[str]:
    """The suffixes under which the installed modes store values."""
    suffixes = {".json"}
    for name in MODES.names():
        with contextlib.suppress(Failure):
            suffixes.update(load_mode(name).call("stored_suffixes", list) or ())
    return sorted(suffixes)


def is_data(path: Path) -> bool:
    """Whether a mode reads this file, as it does the fixture's copy of a CSV file. Notes are the user's."""
    try:
        return Plan({"schema_version": 1}).for_files(Source.from_path("expected", path), None) is not None
    except Failure:
        return False


def link_targets(folders: Iterable[Path]) -> set[str]:
    """Every file on the way from a link among the baselines of these `__regress__` folders to its end."""
    targets: set[str] = set()
    for path in (path for folder in folders for path in folder.glob("*/*")):
        while path.is_symlink():
            target = path.parent / path.readlink()
            path = target.parent.resolve() / target.name
            if str(path) in targets:
                break
            targets.add(str(path))
    return targets


def shown_path(path: Path) -> str:
    """The path from the working directory, if it lies below that."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
