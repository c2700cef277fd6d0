"""Turning the paths that users give, pipes and URLs among them, into sources that can be read again."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from json_regress.errors import Failure
from json_regress.inputs.source import COMPRESSED, JSON_LINES, Source, unchanged

MAX_PIPE_BYTES = 8 << 30
_STANDARD_INPUT = "-"
# In a host, only a port may follow a colon. Anything else there is the start of a password with a / in it.
_URL = (
    r"(?s)(?P<scheme>[A-Za-z][A-Za-z0-9+.-]*://)(?:[^/?#]*@)?"
    r"(?P<place>(?:\[[^/?#]*\]|[^/?#:@]*)(?::[0-9]+)?(?:/(?:(?!://)[^?#])*)?)(?:[?#].*)?"
)


@contextlib.contextmanager
def open_inputs(named: Sequence[tuple[str, str]], suffix: str | None = None) -> Iterator[list[Source]]:
    """Give a source for each (side, path) in `named`. A path may be a URL, a pipe, or `-` for stdin.

    A pipe or a URL is read once, into a file that lasts as long as the block:

        with open_inputs([("expected", "golden.json"), ("actual", "-")]) as (expected, actual):
            same = expected.read_bytes() == actual.read_bytes()

    A `suffix`, such as `.jsonl`, says what every input but the rules holds, whatever its name.
    """
    if sum(name == _STANDARD_INPUT for _, name in named) > 1:
        raise Failure("usage_error", "only one input can be '-', standard input")
    if not all(name for _, name in named):
        raise Failure("usage_error", "an input's path is empty")
    if suffix is not None:
        if not re.fullmatch(r"\.?\w+(\.\w+)*", suffix):
            raise Failure("usage_error", f"--as takes a suffix such as .jsonl, not '{suffix}'")
        suffix = "." + suffix.removeprefix(".").lower()
    pipes = {name for _, name in named if _is_pipe(name)}
    files = [shown_name(name) for side, name in named if side != "rules" and name not in pipes]
    with contextlib.ExitStack() as cleanup:
        sources = []
        for side, name in named:
            wanted = None if side == "rules" else suffix
            if name in pipes:
                folder = cleanup.enter_context(scratch_folder())
                source = Source(side, name, folder / f"piped{wanted or _suffix_of_pipe(name, files)}")
                _copy_pipe(source)
            elif is_url(name):
                source = _download(side, name, cleanup.enter_context(scratch_folder()))
            else:
                source = Source.from_path(side, name)
            if wanted and not source.has_text_suffix(wanted) and not source.has_suffix(wanted):
                source = _renamed(source, cleanup.enter_context(scratch_folder()) / f"input{wanted}")
            sources.append(source)
        yield sources


def is_url(name: str) -> bool:
    """Whether an argument is a URL, such as `s3://bucket/run/`, and not a path."""
    return "://" in name and not os.path.lexists(name)


def shown_name(name: str) -> str:
    """What any output may call an argument: a path as it is, and a URL without credentials or query.

    >>> shown_name("https://ci:hunter2@example.org/a.json?signature=1f3a")
    'https://example.org/a.json'
    """
    if not is_url(name):
        return name
    parts = re.fullmatch(_URL, name)
    return parts["scheme"] + parts["place"] if parts else name.partition("://")[0] + "://..."


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Give a private folder that is removed afterwards: `with scratch_folder() as folder`."""
    import tempfile

    with tempfile.TemporaryDirectory(prefix="json-regress-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def _download(side: str, url: str, folder: Path) -> Source:
    from json_regress.inputs.urls import download

    if not re.fullmatch(_URL, url) or "::" in url.partition("?")[0].rpartition("]")[2]:
        cause = "this is not one plain URL. In a password, write / as %2F, ? as %3F and # as %23"
        raise Failure("usage_error", f"{url.partition('://')[0]}://...: {cause}")
    return download(side, url, shown_name(url), folder)


def _is_pipe(name: str) -> bool:
    if name == _STANDARD_INPUT:
        return True
    return os.path.exists(name) and not os.path.isfile(name) and not os.path.isdir(name)


def _suffix_of_pipe(name: str, files: Sequence[str]) -> str:
    """A pipe seldom has a suffix to name its format, so it takes that of the file on the other side."""
    if own := Path(name).suffix:
        return own
    other = Path(files[0]).suffix if files else ""
    if other.lower() in COMPRESSED:
        other = Path(files[0]).with_suffix("").suffix
    if name == _STANDARD_INPUT and other.lower() not in JSON_LINES:
        return ""  # Standard input is always JSON text.
    return other


def _renamed(source: Source, path: Path) -> Source:
    """A copy of the file at `path`, since modes go by the suffix."""
    if source.is_folder:
        raise source.failure("usage_error", "is a directory, and --as is for files and pipes")
    with unchanged(source), path.open("xb") as copy:
        copy.writelines(source.chunks())
    return Source(source.side, source.name, path)


def _open_pipe(source: Source) -> BinaryIO:
    if source.name != _STANDARD_INPUT:
        return open(source.name, "rb")
    if sys.stdin is None or sys.stdin.closed:
        raise source.failure("io_error", "standard input is closed")
    return open(sys.stdin.fileno(), "rb", closefd=False)


def _copy_pipe(source: Source) -> None:
    """Fill the source's path from the pipe that its name stands for."""
    assert source.path is not None
    try:
        with _open_pipe(source) as pipe, source.path.open("xb") as copy:
            while chunk := pipe.read(1 << 20):
                if copy.tell() + len(chunk) > MAX_PIPE_BYTES:
                    raise source.failure("io_error", f"a pipe may carry at most {MAX_PIPE_BYTES >> 30} GiB")
                copy.write(chunk)
    except OSError as error:
        cause = f"cannot be copied to a temporary file: {error.strerror or error}"
        raise source.failure("io_error", cause) from error
