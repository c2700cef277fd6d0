"""A file again, with a placeholder for whatever the rules ignore, and everything else as it was written.

A baseline is redacted alone, and each placeholder is `"<ignored>"`. The two files of a failure bundle are
redacted together, since they must still give the same report. With `$..token` ignored:

    expected   [{"n": 1.50, "token": "a"}, {"n": 2, "token": "b"}]
    actual     [{"n": 2, "token": "b"}]
    become     [{"n": 1.50, "token": "<ignored 1>"}, {"n": 2, "token": "<ignored 2>"}]
               [{"n": 2, "token": "<ignored 2>"}]

Equal values get equal numbers, so elements are paired as before, even by an ignored key. The two files are
also walked once, to learn what one file cannot tell: which element of actual stands for an ignored element
of expected, and which values a report shows, and so hides secrets in by name.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec import Raw

from json_regress import jsontext
from json_regress.plugin import Source, Stored
from json_regress.values import hidden_text
from json_regress_json.compare import raw
from json_regress_json.compare.batch import ACTUAL, EXPECTED, Pairs
from json_regress_json.compare.children import Pairing
from json_regress_json.compare.inputs import (
    checked_lines,
    deep_recursion,
    is_lines,
    locating_faults,
    read_both,
)
from json_regress_json.compare.roots import walk_documents
from json_regress_json.compare.walk import Observer
from json_regress_json.redact.shown import Secrets, holds_ignored
from json_regress_json.rules import JsonRules
from json_regress_json.rules.paths import Segment, Step, at_any_depth, parse_path
from json_regress_json.rules.scopes import Scope, ignoring, root_scope

# From the end of one value, or the start of its container, to the start of the next value.
_TO_MEMBER = re.compile(rb'\s*[{,]\s*"(?:[^"\\]++|\\.)*+"\s*:\s*')
_TO_ELEMENT = re.compile(rb"\s*[\[,]\s*")
_TO_RECORD = re.compile(rb"\s*")
# The end of a key in JSON text that is itself inside a string.
_KEY_IN_TEXT = re.compile(rb"""(?:\\"|')\s*:|"base64:""")


def redact(source: Source, other: Source | None, rules: JsonRules) -> Stored | None:
    """The redacted `source`, or None if it has nothing to hide.

    `other` is the file that it is compared with, or None for a baseline. Raises `Failure` for text that
    is not valid, and where a secret cannot be taken out.
    """
    if not rules.ignores_values:
        return None
    with deep_recursion():
        chunks = _redact_alone(source, rules) if other is None else _redact_one_of_two(source, other, rules)
    if chunks is None:
        return None
    return Stored(".json" if source.path is None else source.path.suffix, chunks)


class _Hidden(NamedTuple):
    """A value to take out of a file."""

    start: int
    value: Raw
    steps: tuple[Step, ...]
    keys: tuple[str, ...]
    """If it is a record of an array that is paired by key, the members that identify it."""
    in_key: bool
    """Whether it is such a member, or lies inside one."""
    is_text: bool = False
    """Whether it is a string that is compared, and holds JSON of which a part is ignored."""


class _Notes:
    """What the walk learned about a node of one file, and about the nodes below it."""

    def __init__(self) -> None:
        self.partner_scope: Scope | None = None
        """For an element of actual that has moved, the scope of its partner, which replaces its own."""
        self.also_hide: list[Scope] = []
        self.children: dict[Step, _Notes] = {}

    def at(self, steps: list[Step]) -> "_Notes":
        notes = self
        for step in steps:
            notes = notes.children.setdefault(step, _Notes())
        return notes


_NO_NOTES = _Notes()


class _File:
    """The checked text of one input, in which hidden values are found by their offsets."""

    def __init__(self, source: Source, as_lines: bool) -> None:
        self._as_lines = as_lines
        self._records: list[Raw] = []
        if not as_lines:
            self.text = jsontext.read_data(source)
            jsontext.check_json(self.text, source)
            return
        pieces = []
        line = 1
        for batch in checked_lines(source):
            pieces += [b"\n" * (batch.first_line - line), batch.text]
            line = batch.first_line + batch.text.count(b"\n")
            self._records += [Raw(record.strip()) for record in batch.records()[1]]
        self.text = b"".join(pieces)

    @property
    def is_array(self) -> bool:
        return self._as_lines or self.text.lstrip().startswith(b"[")

    def hidden(self, scope: Scope, notes: _Notes = _NO_NOTES) -> Iterator[_Hidden]:
        """In the order of the text, each value that the scope ignores or the notes hide."""
        if not self._as_lines:
            value = raw.trimmed(self.text)
            start = _skip(_TO_RECORD, self.text, 0)
            return self._visit(_Hidden(start, value, (), (), False), [scope], notes)
        # The array of JSON Lines is not in the text, so if it is hidden, each record is.
        scopes = [scope, *notes.also_hide]
        if any(each.ignored for each in scopes):
            scopes = [ignoring([(Segment(),)])]
        root = _Hidden(0, Raw(b"[]"), (), (), False)
        return self._visit_children(root, dict(enumerate(self._records)), _TO_RECORD, scopes, notes)

    def replace(self, replacements: list[tuple[_Hidden, bytes]]) -> list[bytes | memoryview] | None:
        if not replacements:
            return None
        view = memoryview(self.text)
        chunks: list[bytes | memoryview] = []
        end = 0
        for hidden, placeholder in replacements:
            chunks += [view[end : hidden.start], placeholder]
            end = hidden.start + len(hidden.value)
        return [jsontext.nonfinite.with_words(b"".join([*chunks, view[end:]]))]

    def _visit(self, node: _Hidden, scopes: list[Scope], notes: _Notes) -> Iterator[_Hidden]:
        """The first scope is the one that the node is compared under."""
        scopes = [notes.partner_scope or scopes[0], *scopes[1:], *notes.also_hide]
        if any(scope.ignored for scope in scopes):
            yield node
            return
        kind = raw.kind(node.value)
        if kind == raw.STRING and holds_ignored(raw.decode(node.value), scopes):
            yield node._replace(is_text=True)
        if kind not in (raw.OBJECT, raw.ARRAY):
            return
        may_hide = any(raw.may_hold_key([node.value], scope.ignored_keys) for scope in scopes)
        if not (may_hide or notes.children or _KEY_IN_TEXT.search(memoryview(node.value))):
            return
        if kind == raw.ARRAY:
            elements = dict[Step, Raw](enumerate(raw.open_array(node.value)))
            yield from self._visit_children(node, elements, _TO_ELEMENT, scopes, notes)
            return
        members = raw.open_object(node.value)
        if not raw.keeps_members([node.value], [members]):
            raise raw.RepeatedKey
        yield from self._visit_children(node, dict[Step, Raw](members.items()), _TO_MEMBER, scopes, notes)

    def _visit_children(
        self,
        parent: _Hidden,
        children: dict[Step, Raw],
        to_next: re.Pattern[bytes],
        scopes: list[Scope],
        notes: _Notes,
    ) -> Iterator[_Hidden]:
        keys = tuple(key for rule in scopes[0].arrays for key in rule.keys)
        end = parent.start
        for step, value in children.items():
            start = _skip(to_next, self.text, end)
            end = start + len(value)
            inner = [scope.child(step) for scope in scopes]
            if step in notes.children or any(scope.ignored_keys for scope in inner):
                record_keys = keys if isinstance(step, int) else ()
                in_key = parent.in_key or step in parent.keys
                child = _Hidden(start, value, (*parent.steps, step), record_keys, in_key)
                yield from self._visit(child, inner, notes.children.get(step, _NO_NOTES))


def _skip(pattern: re.Pattern[bytes], text: bytes, offset: int) -> int:
    match = pattern.match(text, offset)
    assert match, "the text has been checked"
    return match.end()


def _redact_alone(source: Source, rules: JsonRules) -> list[bytes | memoryview] | None:
    with locating_faults([source], rules):
        file = _File(source, is_lines(source, source))
        hidden = list(file.hidden(root_scope(rules)))
        _refuse_moved_secrets(file, hidden, source, rules)
    for each in hidden:
        if each.is_text:
            path = jsontext.pointer(each.steps)
            message = (
                f"the text at {path!r} holds JSON of which the rules ignore a part, so it is not stored; "
                "parse it first, or ignore all of it; if that part is no secret, narrow the rule"
            )
            raise source.failure("invalid_rules", message, path=path)
        if each.in_key:
            path = jsontext.pointer(each.steps)
            message = (
                f"{path} is ignored, so it is not stored, but its array is paired by it; "
                'do not ignore it, or pair the array with "match": "unordered"'
            )
            raise source.failure("invalid_rules", message, path=path)
    return file.replace([(each, raw.encode(jsontext.REDACTED)) for each in hidden])


def _refuse_moved_secrets(file: _File, hidden: list[_Hidden], source: Source, rules: JsonRules) -> None:
    """Refuse if an ignored path selects nothing, and its member is now somewhere else along that path.

    With no other file to go by, a member of that name elsewhere in the document is taken for a namesake.
    """
    hidden_steps = {each.steps for each in hidden}

    def left_in(patterns: Iterable[tuple[Segment, ...]]) -> Iterator[str]:
        for each in file.hidden(ignoring(patterns)):
            if hidden_steps.isdisjoint(each.steps[:depth] for depth in range(len(each.steps) + 1)):
                yield jsontext.pointer(each.steps)

    nearby = {path: _along(parse_path(path), file.is_array) for path in rules.ignore_paths}
    # One pass for all the paths nearly always shows that none needs a pass of its own.
    if next(left_in(filter(None, nearby.values())), None) is None:
        return
    for path, pattern in nearby.items():
        if not pattern or any(file.hidden(ignoring([parse_path(path)]))):
            continue
        for place in left_in([pattern]):
            message = (
                f"the ignored path {path!r} selects nothing, and {place} may be the same secret in a "
                "new place; correct the path, or remove it if that value may be stored"
            )
            raise source.failure("invalid_rules", message, path=place)


def _along(segments: tuple[Segment, ...], root_is_array: bool) -> tuple[Segment, ...]:
    """Where a path's member may have moved to, if anywhere: `/user/token` gives `$.user..token`."""
    anywhere = at_any_depth(segments)
    if not anywhere:
        return ()
    if root_is_array and segments[0].is_key and not segments[0].descends:
        return anywhere  # the root itself has become a list
    return (segments[0], *anywhere) if len(anywhere) < len(segments) else ()


def _redact_one_of_two(source: Source, other: Source, rules: JsonRules) -> list[bytes | memoryview] | None:
    sources = (other, source) if source.side == "actual" else (source, other)
    scope = root_scope(rules)
    observer = _NoteTaker(Secrets(rules))
    placeholders = _NumberedPlaceholders()
    with locating_faults(sources, rules):
        walk_documents(sources, read_both(sources), scope, observer)
        if source.side == "actual":
            # The numbers run on from expected into actual, so expected's are given out first.
            for each in _File(other, is_lines(other, source)).hidden(scope, observer.notes[EXPECTED]):
                placeholders.replacing(each)
        file = _File(source, is_lines(source, other))
        notes = observer.notes[ACTUAL if source.side == "actual" else EXPECTED]
        replacements = [(each, placeholders.replacing(each)) for each in file.hidden(scope, notes)]
    return file.replace(replacements)


class _NoteTaker(Observer):
    """The walk's observer in a redaction. It notes, for each side, what a report would hide."""

    def __init__(self, secrets: Secrets) -> None:
        self.notes = _Notes(), _Notes()
        self._secrets = secrets

    def found(self, code: str, pairs: Pairs) -> None:
        if code in ("value_mismatch", "outside_tolerance") and not pairs.may_have_moved:
            return  # a report shows these two scalars as they are
        for position in range(len(pairs)):
            steps = pairs.steps_to(position, EXPECTED), pairs.steps_to(position, ACTUAL)
            scopes = self._secrets.of_finding(code, *steps)
            for side, values in enumerate((pairs.expected, pairs.actual)):
                if values[position] is not None:
                    self.notes[side].at(steps[side]).also_hide += scopes[side]

    def passed_over(self, pairs: Pairs) -> None:
        for side, values in ((EXPECTED, pairs.expected), (ACTUAL, pairs.actual)):
            for position, value in enumerate(values):
                if value is None:
                    continue
                steps = pairs.steps_to(position, side)
                by_name = self._secrets.by_name(steps)
                if pairs.scope.matchers:
                    by_name = by_name.contents  # a replay has to check the value itself again
                if by_name.ignored or raw.kind(value) in (raw.OBJECT, raw.ARRAY):
                    self.notes[side].at(steps).also_hide.append(by_name)

    def paired(self, arrays: Pairs, pairings: dict[int, Pairing]) -> None:
        indices = set(arrays.scope.indices)
        if not indices:
            return
        for position, pairing in pairings.items():
            notes = self.notes[ACTUAL].at(arrays.steps_to(position, ACTUAL))
            for i, j in pairing:
                if i is not None and j is not None and (i in indices or j in indices):
                    notes.at([j]).partner_scope = arrays.scope.child(i)


class _NumberedPlaceholders:
    """Gives out `<ignored 1>`, `<ignored 2>` and so on, with one number for equal values."""

    def __init__(self) -> None:
        self._numbers: dict[bytes, int] = {}

    def replacing(self, hidden: _Hidden) -> bytes:
        """The text to put in a value's place, on as many lines. A record keeps its key, hidden too."""
        if hidden.is_text:
            return raw.encode(hidden_text(raw.decode(hidden.value)))
        placeholder: str | dict[str, str] = self._for(hidden.value)
        if hidden.keys and raw.kind(hidden.value) == raw.OBJECT:
            members = raw.open_object(hidden.value)
            keys = {name: self._for(members[name]) for name in hidden.keys if name in members}
            placeholder = {jsontext.REDACTED: self._for(hidden.value), **keys}
        return raw.encode(placeholder) + b"\n" * bytes(hidden.value).count(b"\n")

    def _for(self, value: Raw) -> str:
        digest = hashlib.sha256(raw.canonical(value)).digest()
        return f"<ignored {self._numbers.setdefault(digest, len(self._numbers) + 1)}>"
