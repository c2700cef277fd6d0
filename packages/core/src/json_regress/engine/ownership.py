"""The list of the files that the fixture wrote, which are the only ones that it ever deletes.

A name proves nothing: `test_inputs.json` may be the baseline of a deleted test, or data that someone put
there. So beside each module's folder lies a list, which is committed with the baselines:

    __regress__/test_a.baselines            names test_gone.csv and test_sum.json
    __regress__/test_a/test_gone.csv        may be deleted once no test uses it
    __regress__/test_a/test_inputs.json     is never deleted
    __regress__/test_a/test_sum.json
"""

import os
from pathlib import Path

from json_regress.errors import Failure
from json_regress.outputs import replace_file

LIST_SUFFIX = ".baselines"
_HEADING = b"# The baselines that pytest --regress-update wrote. It deletes no others. Commit this file."


def list_of(folder: Path) -> Path:
    """Where the baselines in one module's folder are listed."""
    return folder.with_name(folder.name + LIST_SUFFIX)


def listed_names(folder: Path) -> set[str]:
    """The lines of the folder's list. Not each need name a file."""
    path = list_of(folder)
    return set(map(os.fsdecode, path.read_bytes().splitlines())) if path.is_file() else set()


def add_to_list(baseline: Path) -> bool:
    """Record that this file is the fixture's, and say whether that is new.

    It appends, since several workers of xdist may do so at once. `tidy_list` follows when they are done.
    """
    if baseline.name in listed_names(baseline.parent):
        return False
    path = list_of(baseline.parent)
    try:
        with path.open("ab") as file:
            file.write(b"\n" + os.fsencode(baseline.name))
    except OSError as error:
        raise Failure("io_error", f"{path} cannot be written: {error.strerror}") from error
    return True


def tidy_list(folder: Path) -> None:
    """Sort the list, and drop the files that are gone: another of the same name need not be ours."""
    path = list_of(folder)
    if not path.is_file():
        return
    present = os.listdir(folder) if folder.is_dir() else []
    names = sorted(listed_names(folder).intersection(present))
    lines = [_HEADING, *map(os.fsencode, names)]
    if not names:
        path.unlink()
    elif path.read_bytes().splitlines() != lines:
        replace_file(path, [line + b"\n" for line in lines])
