"""The rule `rename`: applying its names and patterns, and finding the entry that was probably wanted.

A key is a name in actual, and its value the name in expected. Each `*` of a key stands for any text, which
goes where the value has its `*`:

    {"_orig_mod.*": "*"}           _orig_mod.h.0.bias  ->  h.0.bias
    {"*.gamma": "*.weight"}        ln.gamma            ->  ln.weight
    {"layers.*.ff.*": "h.*.mlp.*"} layers.3.ff.bias    ->  h.3.mlp.bias

A name is renamed once: by its exact entry, or else by the pattern that spells out the most of it.
"""

import re
from collections.abc import Collection, Iterator, Mapping

from json_regress.ordering import natural_order
from json_regress.plugin import Failure
from json_regress_tensor.rules import is_rename_pattern

_SAMPLES = 3
"""A suggestion tries this many unpaired names of actual, each against this many similar ones of expected."""
_SEPARATED = re.compile(r"[^./:]+|[./:]")


class Renamer:
    """The entries of one `rename` rule.

    >>> Renamer({"module.*": "*"}).renamed("module.fc.bias")
    'fc.bias'
    """

    def __init__(self, entries: Mapping[str, str]) -> None:
        self._entries = entries
        self._patterns = {
            key: _expression(key) for key, value in entries.items() if is_rename_pattern(key, value)
        }

    def renamed(self, name: str) -> str:
        """The name in expected with which this name in actual pairs."""
        if name in self._entries or not self._patterns:
            return self._entries.get(name, name)
        results = self._by_patterns(name)
        if not results:
            return name
        most = max(map(_spelled_out, results))
        first, *others = sorted(key for key in results if _spelled_out(key) == most)
        for other in others:
            if results[other] != results[first]:
                raise Failure(
                    "invalid_rules",
                    f"rename: {first!r} and {other!r} fit {name!r} equally well and differ; "
                    "make one longer, or add the exact name",
                )
        return results[first]

    def unused(self, names: Collection[str]) -> list[str]:
        """The keys that fit none of these names of actual."""
        known = set(names)
        return [
            key
            for key in self._entries
            if key not in known
            and not (key in self._patterns and any(map(self._patterns[key].fullmatch, known)))
        ]

    def _by_patterns(self, name: str) -> dict[str, str]:
        """What each pattern that fits the name makes of it."""
        results = {}
        for key, expression in self._patterns.items():
            if found := expression.fullmatch(name):
                first, *rest = self._entries[key].split("*")
                results[key] = first + "".join(map(str.__add__, found.groups(), rest))
        return results


def _expression(pattern: str) -> re.Pattern[str]:
    """Only the last star may backtrack, since letting all of them do so could take exponential time."""
    first, *middle, last = map(re.escape, pattern.split("*"))
    return re.compile(first + "".join(f"(?>(.*?){part})" for part in middle) + f"(.*){last}", re.DOTALL)


def suggest_rename(expected: Collection[str], actual: Collection[str]) -> dict[str, str]:
    """The one `rename` entry that pairs the most unpaired names, and parts no pair.

    Args:
        expected: All the names of that side.
        actual: All those of the other, as it was written.

    Returns:
        The entry, or nothing if none pairs over half of the unpaired names of the side that has fewer.

    Example:
        >>> suggest_rename(["fc.weight", "fc.bias"], ["module.fc.weight", "module.fc.bias"])
        {'module.*': '*'}
    """
    missing, unexpected = set(expected).difference(actual), set(actual).difference(expected)
    paired = set(actual) - unexpected
    best: dict[str, str] = {}
    most = min(len(missing), len(unexpected)) // 2
    for key, value in dict.fromkeys(_candidates(missing, unexpected)):
        renamed = Renamer({key: value}).renamed
        new_names = set(map(renamed, unexpected))
        gained = len(new_names & missing)
        is_clash = len(new_names) < len(unexpected) or not new_names.isdisjoint(paired)
        if gained > most and not is_clash and all(renamed(name) == name for name in paired):
            best, most = {key: value}, gained
    return best


def _candidates(missing: set[str], unexpected: set[str]) -> Iterator[tuple[str, str]]:
    """Entries that turn a few of the unexpected names into the missing ones that are most like them."""
    ordered = sorted(unexpected, key=natural_order)
    parts_of_missing = sorted(map(_SEPARATED.findall, missing))
    for name in ordered[:: len(ordered) // _SAMPLES + 1]:
        parts = _SEPARATED.findall(name)
        shared = [(_shared_ends(parts, other), other) for other in parts_of_missing]
        for (start, end), other in sorted(shared, key=lambda each: -sum(each[0]))[:_SAMPLES]:
            if start or end:
                before, after = "*" if start else "", "*" if end else ""
                key, value = (before + _middle(each, start, end) + after for each in (parts, other))
                yield key, value


def _shared_ends(actual: list[str], expected: list[str]) -> tuple[int, int]:
    """How many parts two names share at their starts, and how many more at their ends."""
    most = min(len(actual), len(expected))
    start = end = 0
    while end < most and actual[-1 - end] == expected[-1 - end]:
        end += 1
    while start + end < most and actual[start] == expected[start]:
        start += 1
    return start, end


def _middle(parts: list[str], start: int, end: int) -> str:
    """What lies between the shared ends, with the separators beside it, so that whole parts are matched."""
    stop = len(parts) - end
    if start and parts[start - 1] in "./:":
        start -= 1
    if end and parts[stop] in "./:":
        stop += 1
    return "".join(parts[start:stop])


def _spelled_out(pattern: str) -> int:
    return len(pattern) - pattern.count("*")
