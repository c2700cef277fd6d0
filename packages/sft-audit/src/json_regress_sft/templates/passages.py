"""Finding the template's own text where it has been changed, among text that may be anything.

A system turn holds the data's system prompt, and also what the template adds, with nothing between them
to tell which is which. But text that is all but a passage of the template's source is that passage:

    template   Valid channels: analysis, commentary, final. Channel must be included for every message.
    row        Valid channels: analysis, commentary, final. Channel must included for every message.
               |------ one end is whole ------|                          ^ the rest follows a short gap

This is only for passages that stand where no system prompt can. Any other may be the data's own copy.

A short text may stand anywhere by chance, so it is known by its company. One block of the source writes
several texts in order, with data between them. A turn that has all of them but one has lost that one:

    template   Current date: ... \\n\\n ... Reasoning: ... \\n\\n# Valid channels
    row        Current date: 2025-01-01\\n\\nReason: medium\\n\\n# Valid channels
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from json_regress_sft.contract import SYSTEM, USER
from json_regress_sft.templates.literals import shared_characters

SHORTEST = 12
"""A shorter passage may stand in a text by chance."""
_LONGEST_GAP = 16
EVIDENCE = 36
"""So many characters of a turn must be the template's, for a near miss to count."""


class Passages(NamedTuple):
    by_role: Mapping[int, tuple[str, ...]]
    """The passages to look for in the turns of each role."""
    known: tuple[str, ...]
    """All that the template has. One of its other branches may write nearly the same as a passage."""
    blocks: tuple[tuple[str, ...], ...] = ()
    """The texts that the template always writes together in a system turn."""
    openings: frozenset[str] = frozenset()
    """The passages that it writes only at the start of a turn."""
    lines: tuple[tuple[str, str], ...] = ()
    """The texts before and after a value that ends its line, such as a date. A later copy of the second, in
    the system prompt, is then not taken for it."""
    frames: tuple[tuple[str, str], ...] = ()
    """The texts before and after a system prompt. In a turn that has both, all between is the data's."""
    headings: tuple[tuple[str, str], ...] = ()
    """The heading of a system prompt, and the white space that the template writes after the prompt."""

    def has_system_texts(self, systems: Sequence[str]) -> bool:
        """Whether these turns have every passage that the template can write in a system turn."""
        return all(any(passage in text for text in systems) for passage in self.by_role.get(SYSTEM, ()))

    def first_change(self, text: str, role: int, others: Sequence[str]) -> tuple[int, str] | None:
        """Where a turn's text first differs, and the rest of the passage there.

        `others` has the texts of the conversation's system turns.
        """
        if role == SYSTEM and any(
            text.startswith(head) and text.endswith(tail) for head, tail in self.frames
        ):
            return None
        # If the template's passage is there, then what is like it is the prompt's own.
        turns = [text, *others] if role in (SYSTEM, USER) else []
        wanted = [one for one in self.by_role.get(role, ()) if all(one not in each for each in turns)]
        changes = [
            change
            for passage, change in near_misses(text, wanted, self.known)
            if passage not in self.openings or change[0] < len(passage)
        ]
        if role == SYSTEM:
            broken = (block for block in self.blocks if not any(has_in_order(each, block) for each in turns))
            changes += [change for block in broken if (change := lost_text(text, block))]
            for head, tail in self.lines:
                if head in text and not any(each.startswith(tail, end_of_line(each, head)) for each in turns):
                    changes.append((end_of_line(text, head), tail))
            changes += [(len(text), each[1]) for each in self.headings if lacks_tail(text, *each)]
        return min(changes, default=None)


class SystemBlock(NamedTuple):
    """The texts around a system prompt that the template puts inside a question, as Llama 2's `<<SYS>>`."""

    head: str
    tail: str

    def first_change(self, question: str) -> tuple[int, str] | None:
        """Where a question that starts or ends such a block differs, and what the template writes there."""
        start = len(question) - len(question.lstrip())
        if not question.startswith(self.head.strip(), start) and self.tail not in question:
            return None
        if self.head not in question:
            shared = shared_characters(self.head, question[start:])
            return start + shared, self.head[shared:]
        if self.tail not in question:
            before, _, _ = question.partition(self.tail.strip())
            return len(before), self.tail
        return None


def near_misses(
    text: str, wanted: Sequence[str], known: Sequence[str]
) -> Iterator[tuple[str, tuple[int, str]]]:
    """Each wanted passage that a turn's text nearly has, with where they differ and the rest of it."""
    near = [passage for passage in wanted if any(part in text for part in _outer_parts(passage))]
    if not near:
        return
    whole = [(at, at + len(passage)) for passage in known for at in _occurrences(passage, text)]
    evidence = sum(end - start for start, end in whole)
    for passage in near:
        if evidence + len(passage) >= EVIDENCE:
            yield from ((passage, change) for change in _gaps(passage, text, whole))


def is_nearly_in(passage: str, text: str) -> bool:
    """Whether a text has the passage, whole or with one short part changed."""
    return passage in text or any(_gaps(passage, text, ()))


def _gaps(passage: str, text: str, whole: Sequence[tuple[int, int]]) -> Iterator[tuple[int, str]]:
    """Each near miss outside the spans `whole`: where it differs, and the rest of the passage."""
    first, second = _outer_parts(passage)
    for at in _occurrences(first, text):
        if not _is_within(at, at + len(first), whole) and (gap := _gap(passage, text[at:])):
            yield at + gap.start, passage[gap.start :]
    for at in _occurrences(second, text):
        end = at + len(second)
        if not _is_within(at, end, whole) and (gap := _gap(passage[::-1], text[:end][::-1])):
            yield max(end - gap.stop, 0), passage[-gap.stop :]


def lacks_tail(text: str, head: str, tail: str) -> bool:
    return head in text and tail not in text.partition(head)[2]


def end_of_line(text: str, head: str) -> int:
    """Where the line ends that goes on after `head`; or the text, if it lacks either."""
    before, _, rest = text.partition(head)
    return min(len(before) + len(head) + len(rest.partition("\n")[0]), len(text))


def has_in_order(text: str, parts: Sequence[str]) -> bool:
    return _end_of_all(text, parts) is not None


def lost_text(text: str, block: Sequence[str]) -> tuple[int, str] | None:
    """The one short text of a block that a turn lacks, and where the text before it ends."""
    for index, part in enumerate(block):
        rest = [*block[:index], *block[index + 1 :]]
        if len(part) < EVIDENCE and sum(map(len, rest)) >= 2 * SHORTEST and has_in_order(text, rest):
            return _end_of_all(text, block[:index]) or 0, part
    return None


def _end_of_all(text: str, parts: Sequence[str]) -> int | None:
    end = 0
    for part in parts:
        if (at := text.find(part, end)) < 0:
            return None
        end = at + len(part)
    return end


def _outer_parts(passage: str) -> tuple[str, str]:
    """A gap of a quarter of the passage leaves one of these whole."""
    size = len(passage) * 3 // 8
    return passage[:size], passage[-size:]


def _occurrences(part: str, text: str) -> Iterator[int]:
    at = -1
    while (at := text.find(part, at + 1)) >= 0:
        yield at


def _is_within(start: int, end: int, spans: Sequence[tuple[int, int]]) -> bool:
    return any(first <= start and end <= last for first, last in spans)


def _gap(passage: str, text: str) -> range | None:
    """The one short stretch of the passage at which a text that starts like it differs."""
    start = shared_characters(passage, text)
    for stop in range(start + 1, min(start + min(_LONGEST_GAP, len(passage) // 4), len(passage)) + 1):
        if passage[stop:] in text[start : start + 2 * _LONGEST_GAP + len(passage) - stop]:
            return range(start, stop)
    return None
