"""Text for a terminal or a CI log, in which the user's data stays data."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator

from json_regress.canonical import LOG_COMMAND
from json_regress.errors import Failure

_STYLES = {
    "bold": 1,
    "dim": 2,
    "underline": 4,
    "reverse": 7,
    "red": 31,
    "green": 32,
    "yellow": 33,
    "blue": 34,
    "magenta": 35,
    "cyan": 36,
}
_NAMED = {"\n": "\\n", "\r": "\\r", "\t": "\\t"}
# GitHub Actions obeys `::` after any indent.
_LEADING_COMMAND = re.compile(r"^(\s*):(?=:)")
# Letters and marks that Python counts as printable, but that draw nothing.
_BLANK = re.compile("[\u034f\u115f\u1160\u17b4\u17b5\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]")


def visible(text: str) -> str:
    r"""Spell control and invisible characters as escapes, so that the text is one visible line.

    >>> print(visible("a\nb\x1b[2J"))
    a\nb\u001b[2J
    """
    if not text.isprintable():
        text = "".join(c if c.isprintable() else _spell(c) for c in text)
    return text if text.isascii() else _BLANK.sub(lambda match: _spell(match[0]), text)


def printable(text: str) -> str:
    r"""`visible`, with CI log commands disarmed too. Apply it to whole lines where you can.

    >>> print(printable("::error::x"))
    \u003a:error::x
    """
    return _LEADING_COMMAND.sub(r"\1\\u003a", LOG_COMMAND.sub(r"\\u0023", visible(text)))


def _spell(character: str) -> str:
    point = ord(character)
    return _NAMED.get(character) or (f"\\u{point:04x}" if point <= 0xFFFF else f"\\U{point:08x}")


def counted(number: int, noun: str) -> str:
    """`1 file`, `1,200 files`."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def use_colour() -> bool:
    """Whether standard output is a terminal that wants colour."""
    wanted = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return wanted and sys.stdout is not None and sys.stdout.isatty()


def paint(text: str, *styles: str) -> str:
    """Style text that is already `printable`, as in `paint(text, "bold", "red")`."""
    if not styles:
        return text
    codes = ";".join(str(_STYLES[style]) for style in styles)
    return f"\x1b[{codes}m{text}\x1b[0m"


def emit(text: str) -> None:
    """Write a command's result to standard output. One that was not delivered is a failure."""
    if sys.stdout is None:
        raise Failure("io_error", "standard output is closed")
    try:
        sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "backslashreplace"))
        sys.stdout.flush()
    except OSError as error:
        # Python would flush again on exit, complain, and change the exit code.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        warn(f"standard output: {error.strerror}")
        raise Failure("io_error", f"standard output: {error.strerror}") from error


def warn(line: str) -> None:
    """Write one line to standard error, if it is there to be written to."""
    with contextlib.suppress(OSError):
        os.write(2, f"json-regress: {printable(line)}\n".encode())


@contextlib.contextmanager
def output_to_stderr() -> Iterator[None]:
    """Send whatever is printed, by native code and child processes too, to standard error."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
