"""Showing where two texts differ, however long they are.

`differing_part` cuts out what lies from the first difference to the last, with some context. It is quick,
and its result is bounded, so a report can hold it. `diff_lines` turns that into lines for a person:

    >>> diff_lines(differing_part("one\\ntwo\\nthree", "one\\n2\\nthree"))
    ['@ line 1', '  one', '- two', '+ 2', '  three']
"""

import bisect
import re
from collections.abc import Iterator, Sequence

import msgspec

_CONTEXT = 200
_MAX_PART = 4000
_LINE_WIDTH = 160
_WORD = re.compile(r"\\(?:u[0-9a-f]{4}|.)|[0-9A-Za-z_À-ӿ]+|.", re.DOTALL)
"""An escape such as `\\r`, a word, or one character of anything else, as in a script without spaces."""


class TextPart(msgspec.Struct, frozen=True):
    """The same stretch of two texts."""

    start: int
    """How many characters, the same on both sides, precede it."""
    line: int
    """The line on which it starts, from 1."""
    expected: str
    actual: str
    after: int
    """How many characters of expected follow it."""
    differs_after: bool
    """Whether there was no room to go on to the last difference."""


def shared_start(expected: str, actual: str) -> int:
    """How many characters two texts have in common at their start."""
    lengths = range(1, min(len(expected), len(actual)) + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: expected[:length] != actual[:length])


def shared_ends(expected: str, actual: str) -> tuple[int, int]:
    """How many characters two texts have in common at their start, and of the rest, at their end."""
    start = shared_start(expected, actual)
    return start, shared_start(expected[start:][::-1], actual[start:][::-1])


def differing_part(expected: str, actual: str) -> TextPart:
    """The stretch in which the texts differ, or the first few thousand characters of it."""
    head, tail = shared_ends(expected, actual)
    start, tail = max(head - _CONTEXT, 0), max(tail - _CONTEXT, 0)
    if start and (line_break := expected.find("\n", start - 1, head)) >= 0:
        start = line_break + 1
    sides = [text[start : len(text) - tail] for text in (expected, actual)]
    is_cut = max(map(len, sides)) > _MAX_PART
    expected_part, actual_part = (side[:_MAX_PART] for side in sides)
    after = len(expected) - start - len(expected_part)
    return TextPart(start, expected.count("\n", 0, start) + 1, expected_part, actual_part, after, is_cut)


def excerpts(expected: str, actual: str, width: int) -> tuple[str, str]:
    """About `width` characters of each text, from shortly before their first difference."""
    same = shared_start(expected, actual)
    start = same - width // 4 if same > width // 2 and max(len(expected), len(actual)) > width else 0
    return _excerpt(expected, start, width), _excerpt(actual, start, width)


def _excerpt(text: str, start: int, width: int) -> str:
    return (
        ("..." if start else "") + text[start : start + width] + ("..." if start + width < len(text) else "")
    )


def words(text: str) -> list[str]:
    """The pieces by which a line is compared. Joined, they give the text."""
    return _WORD.findall(text)


def changes(expected: Sequence[str], actual: Sequence[str]) -> list[tuple[slice, slice]]:
    """Each run of pieces that was replaced, as a slice of each side. One of the two may be empty."""
    # The library takes long to import, and most runs have no text to compare.
    from difflib import SequenceMatcher

    # Its search takes the square of the number of pieces, unless it may pass over the common ones.
    matcher = SequenceMatcher(None, expected, actual, autojunk=len(actual) > 400)
    return [(slice(i, j), slice(k, m)) for kind, i, j, k, m in matcher.get_opcodes() if kind != "equal"]


def diff_lines(part: TextPart) -> list[str]:
    """The changes, by line if the text has lines and otherwise by word.

    A line starts with `-` for expected, `+` for actual, a space for both, or `@` for a place or a remark.
    """
    has_lines = part.line > 1 or "\n" in part.expected or "\n" in part.actual
    lines = list(_by_line(part) if has_lines else _by_word(part))
    if part.differs_after:
        lines.append(f"@ the texts differ further on too, of which {part.after:,} characters are left out")
    return lines


def _changes_in(part: TextPart, expected: list[str], actual: list[str]) -> list[tuple[slice, slice]]:
    found = changes(expected, actual)
    # Where the part is cut off, its two ends differ although the texts may not.
    if part.differs_after and len(found) > 1 and found[-1][0].stop == len(expected):
        found.pop()
    return found


def _by_line(part: TextPart) -> Iterator[str]:
    expected, actual = part.expected.split("\n"), part.actual.split("\n")
    shown_to = -1
    for removed, added in _changes_in(part, expected, actual):
        first = max(removed.start - 1, shown_to, 0)
        if first != shown_to:
            yield f"@ line {part.line + first:,}"
        yield from (f"  {_excerpt(line, 0, _LINE_WIDTH)}" for line in expected[first : removed.start])
        for sign, lines, others in (
            ("-", expected[removed], actual[added]),
            ("+", actual[added], expected[removed]),
        ):
            for index, line in enumerate(lines):
                other = others[index] if index < len(others) else ""
                yield f"{sign} {excerpts(line, other, _LINE_WIDTH)[0]}"
        shown_to = removed.stop + 1
        yield from (f"  {_excerpt(line, 0, _LINE_WIDTH)}" for line in expected[removed.stop : shown_to])


def _by_word(part: TextPart) -> Iterator[str]:
    expected, actual = words(part.expected), words(part.actual)
    shown_to = 0
    for removed, added in _changes_in(part, expected, actual):
        starts = len("".join(expected[: removed.start])), len("".join(actual[: added.start]))
        if len("".join(expected[: removed.stop])) < shown_to:
            continue
        yield f"@ character {part.start + starts[0] + 1:,}"
        before = min(_LINE_WIDTH // 4, *starts)
        yield f"- {_excerpt(part.expected, starts[0] - before, _LINE_WIDTH)}"
        yield f"+ {_excerpt(part.actual, starts[1] - before, _LINE_WIDTH)}"
        shown_to = starts[0] - before + _LINE_WIDTH
