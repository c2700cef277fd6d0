"""Output files that appear whole or not at all, and never replace anything."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from json_regress.errors import Failure

Chunks = Iterable[bytes | memoryview]


def check_new(*paths: str | Path | None) -> None:
    """Refuse, before any work, output paths that exist, lack a folder, or name one file twice.

    None stands for an output that was not asked for: `check_new("report.json", None)`.
    """
    seen = set()
    for path in paths:
        if path is None:
            continue
        folder, name = os.path.split(path)
        if os.path.lexists(path):
            raise Failure("usage_error", f"{path} already exists, and is never overwritten")
        if name in ("", "-"):
            raise Failure("usage_error", f"the output '{path}' is not a file name")
        if not os.path.isdir(folder or "."):
            raise Failure("usage_error", f"{path} cannot be written: there is no folder {folder}")
        resolved = os.path.normcase(os.path.realpath(path))
        if resolved in seen:
            raise Failure("usage_error", f"{path} is named for two outputs")
        seen.add(resolved)


@contextlib.contextmanager
def new_file(path: str | Path) -> Iterator[BinaryIO]:
    """Write a file that gets its name only when the block ends without an exception.

    with new_file("report.json") as file:
        file.write(b"{}")
    """
    check_new(path)
    with _draft(path) as file:
        yield file
        _finish(file, path)
        _publish(file.name, path)


def write_new(files: Mapping[str | Path, Chunks]) -> None:
    """Write several files, of which either all appear or none.

    `files` gives the chunks of each path: `write_new({"a.json": [b"{", b"}"], "b.txt": [b"text"]})`.
    """
    with contextlib.ExitStack() as drafts, contextlib.ExitStack() as undo:
        names = {path: _fill(drafts.enter_context(_draft(path)), path, files[path]) for path in files}
        for path, name in names.items():
            _publish(name, path)
            undo.callback(os.unlink, path)
        undo.pop_all()


def replace_file(path: Path, chunks: Chunks) -> None:
    """Replace a file in one step. Only a baseline that the user asked to update is written so."""
    with _draft(path) as file:
        os.replace(_fill(file, path, chunks), path)


@contextlib.contextmanager
def _draft(path: str | Path) -> Iterator[BinaryIO]:
    """A hidden file beside `path`, so that it is on the same file system. It is gone afterwards."""
    name = Path(path).absolute().with_name(f".json-regress-{os.urandom(8).hex()}.partial")
    file = None
    try:
        with _writing(path):
            file = name.open("x+b")
        yield file
    finally:
        # By name, since an interrupt may come after the file is made and before it is held.
        with contextlib.suppress(OSError):
            if file is not None:
                file.close()
        with contextlib.suppress(OSError):
            name.unlink()


def _fill(file: BinaryIO, path: str | Path, chunks: Chunks) -> str:
    for chunk in chunks:
        with _writing(path):
            file.write(chunk)
    _finish(file, path)
    return file.name


def _finish(file: BinaryIO, path: str | Path) -> None:
    with _writing(path):
        file.flush()
        os.fsync(file.fileno())
        file.close()


def _publish(draft: str, path: str | Path) -> None:
    """Give the draft its name. A link fails if the name was taken meanwhile, where a rename would not."""
    with _writing(path):
        try:
            os.link(draft, path)
        except FileExistsError:
            raise
        except OSError:
            # FAT, exFAT and many network mounts have no hard links, and each system says so with
            # another error. There we claim the name first, and then move the content onto it.
            Path(path).touch(exist_ok=False)
            try:
                os.replace(draft, path)
            except OSError:
                os.unlink(path)
                raise


@contextlib.contextmanager
def _writing(path: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Failure("io_error", f"{path} cannot be written: {error.strerror or error}") from error
