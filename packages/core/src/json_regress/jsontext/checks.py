"""What makes JSON text acceptable, and saying where and why it is not.

msgspec checks the syntax without building any value. It leaves four things out, which are checked
here in bulk on the bytes:

    ["caf\\xe9"]           check_limits       the text is not UTF-8
    [[[[ ... ]]]]         check_limits       containers are nested too deep
    [1e999]               check_limits       a number is beyond a double's range
    {"a": 1, "a": 2}      check_unique_keys  a key is repeated, and msgspec would keep its last value

Each check first proves cheaply that nothing is wrong. Only if that fails does it search for the place.
"""

import re
from collections.abc import Iterator

import msgspec

from json_regress.errors import ErrorCode, Failure
from json_regress.inputs import Source
from json_regress.jsontext.nonfinite import with_words
from json_regress.jsontext.numbers import range_fault
from json_regress.jsontext.scanning import (
    all_bytes_but,
    chunks,
    count_members,
    mask_escapes,
    nesting,
    paused_gc,
)
from json_regress.values import MAX_DEPTH

_TOO_DEEP = f"containers are nested more than {MAX_DEPTH} deep"
_BRACES_AS_BRACKETS = bytes.maketrans(b"{", b"[")
_ALL_BUT_OPENINGS = all_bytes_but(b"[{\n")

# A number can leave a double's range only with an exponent of three digits or a run of 200 digits.
_NUMBER_SHAPE = bytes.maketrans(b"123456789+E[]}: \t\r\n", b"000000000-e,,,,,,,,")
_LONG_RUN = b"0" * 200
_LONG_EXPONENT = re.compile(rb"e000+(?:,|\Z)")
_NUMBER = re.compile(rb"-?\d++(?:\.\d++)?+(?:[eE][-+]?\d++)?+")

# With fewer bytes than this for each member, decoding everything is quicker than visiting each key.
_DENSE_BYTES = 100

skip_value = msgspec.json.Decoder(msgspec.Raw).decode

# What people write by mistake, by the text at the place where the parser stopped.
_MISTAKES = (
    (rb"(?:NaN|Infinity)\b", "NaN and Infinity are not JSON, and are not allowed here"),
    (rb"(?:inf|(?<=n)an)\b", "nan and inf are not JSON; data may spell them NaN and Infinity"),
    (rb"//|/\*|#", "comments are not JSON"),
    (rb"'", "strings need double quotes"),
    (rb"(?:True|False|None)\b", "Python's True, False and None are true, false and null in JSON"),
    (rb"\xef\xbb\xbf", "a byte-order mark in the middle of the text"),
    (rb"\A(?:version https://git-lfs)", "this is a Git LFS pointer; fetch the file with `git lfs pull`"),
    (rb"```", "a Markdown code fence is not JSON; remove it"),
    (rb"<<<<<<<", "an unresolved merge conflict"),
)
# This matches any escape. Group 1 is a surrogate that is not part of a pair.
_ESCAPE = rb"\\(?:u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|(u[dD][89a-fA-F][0-9a-fA-F]{2})|.)"


def check_json(text: bytes, source: Source, first_line: int = 1) -> None:
    """Refuse anything but one JSON value in UTF-8, within the limits of depth and number range.

    The `Failure` names `source`, a line and a column. `first_line` is the line on which `text` starts:
    `check_json(b"[1,]", source, 7)` fails with "line 7, column 4: trailing comma in array".
    """
    check_syntax(text, source, first_line)
    check_limits(text, source, first_line)


def check_syntax(text: bytes, source: Source, first_line: int = 1) -> None:
    """The first half of `check_json`; `check_limits` is the second."""
    try:
        skip_value(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise _syntax_failure(error, text, source, first_line) from None


def _syntax_failure(error: Exception, text: bytes, source: Source, first_line: int) -> Failure:
    """The failure for what msgspec raised while decoding the whole of `text`."""
    _check_utf8(text, source, first_line)
    overflowed = isinstance(error, RecursionError)
    offset, cause = (len(text), _TOO_DEEP) if overflowed else _diagnose(str(error), text)
    # How deep msgspec goes before it gives up depends on the Python version; the report must not.
    too_deep = _too_deep_at(text[:offset]) if nesting(text[:offset]) > MAX_DEPTH else 0
    if overflowed or too_deep:
        return _failure_at(source, "invalid_input", _TOO_DEEP, text, too_deep, first_line)
    return _failure_at(source, "invalid_json", cause, text, offset, first_line)


def _diagnose(message: str, text: bytes) -> tuple[int, str]:
    """Turn msgspec's message into the offset of the fault, and a cause that a person can act on."""
    if not text.strip():
        return 0, "there is no JSON value: the input is empty"
    stated = re.fullmatch(r"JSON is malformed: (.*) \(byte (\d+)\)", message)
    if stated:
        offset, cause = int(stated[2]), stated[1]
    else:
        offset, cause = len(text), "the text ends before the value does"
    for escape in re.finditer(_ESCAPE, text):
        if escape.start() >= offset:
            break
        # msgspec has several messages for a lone surrogate, and some of them mislead.
        if escape[1]:
            return escape.start(), "a \\u escape is half of a surrogate pair, which is not a character"
    if cause == "trailing characters":
        offset -= 1  # msgspec has stepped over the first of them.
    inside_string = mask_escapes(text[:offset]).count(b'"') % 2 == 1
    if inside_string:
        if cause == "invalid character":
            cause = "a string holds a raw control character or line break"
        return offset, cause
    for pattern, mistake in _MISTAKES:
        if re.compile(pattern).match(text, offset):
            return offset, mistake
    if cause == "trailing characters":
        cause = "text follows the JSON value"
        if text[:offset].endswith(b"\r"):
            cause += ", after a carriage return alone; end each line with a line feed"
        elif text[:offset].rstrip(b" \t").endswith(b"\n") and text[offset : offset + 1] in b"[{":
            cause += "; a file of JSON Lines needs a name that ends in .jsonl or .ndjson"
    return offset, cause


def check_limits(text: bytes, source: Source, first_line: int = 1, *, depth: int = 0) -> None:
    """Refuse text that is not UTF-8, nests too deep or holds a number beyond a double.

    The syntax must be valid already. `text` may be several documents, one on each line, or
    values that lie `depth` containers down in a document.
    """
    _check_utf8(text, source, first_line)
    # Each level takes two brackets, so a short text needs no look.
    if depth + len(text) // 2 > MAX_DEPTH and depth + nesting(text) > MAX_DEPTH:
        raise _failure_at(source, "invalid_input", _TOO_DEEP, text, _too_deep_at(text), first_line)
    _check_numbers(text, source, first_line)


def check_line_limits(text: bytes, source: Source, first_line: int = 1, *, depth: int = 0) -> None:
    """As `check_limits`, but quicker, for text that has a whole value on each line."""
    # A line cannot nest deeper than it has opening brackets.
    if b"[" * (MAX_DEPTH + 1 - depth) in text.translate(_BRACES_AS_BRACKETS, _ALL_BUT_OPENINGS):
        check_limits(text, source, first_line, depth=depth)
    else:
        _check_utf8(text, source, first_line)
        _check_numbers(text, source, first_line)


def _check_utf8(text: bytes, source: Source, first_line: int) -> None:
    if text.isascii():
        return
    for start, chunk in chunks(text):
        try:
            chunk.decode()
        except UnicodeDecodeError as error:
            cause = "the text is not valid UTF-8; save the file as UTF-8"
            raise _failure_at(source, "invalid_json", cause, text, start + error.start, first_line) from None


def _too_deep_at(text: bytes) -> int:
    """The offset of the first bracket past the limit, or 0 if there is none."""
    depth = 0
    for token in re.finditer(rb'"[^"]*+"|([\[{])|([\]}])', mask_escapes(text)):
        if token[1]:
            depth += 1
        elif token[2]:
            depth -= 1
        if depth > MAX_DEPTH:
            return token.start()
    return 0


def _check_numbers(text: bytes, source: Source, first_line: int) -> None:
    """Only a chunk whose shape is suspect is searched: `-1.5E+308]` has the shape `0.0e000,`."""
    quotes = counted_to = 0
    for start, chunk in chunks(text):
        shape = chunk.translate(_NUMBER_SHAPE, b"+-")
        if _LONG_RUN not in shape and not _LONG_EXPONENT.search(shape):
            continue
        for suspect in _suspect_numbers(chunk):
            if fault := range_fault(suspect[0]):
                offset = start + suspect.start()
                quotes += mask_escapes(text[counted_to:offset]).count(b'"')
                counted_to = offset
                # After an odd number of quotes, the digits are only part of a string.
                if quotes % 2 == 0:
                    raise _failure_at(source, "invalid_input", fault, text, offset, first_line)


def _suspect_numbers(chunk: bytes) -> Iterator[re.Match[bytes]]:
    """The numbers with such a shape, in order."""
    # An exponent's sign is moved out of the way, since deleting it would change the offsets.
    shape = chunk.translate(_NUMBER_SHAPE).replace(b"e-", b"-e") + b","
    ends = {found.end() - 1 for found in _LONG_EXPONENT.finditer(shape)}
    end = 0
    while (run := shape.find(_LONG_RUN, end)) >= 0:
        end = shape.index(b",", run)
        ends.add(end)
    for end in sorted(ends):
        if number := _NUMBER.fullmatch(chunk, shape.rfind(b",", 0, end) + 1, end):
            yield number


def check_unique_keys(
    text: bytes, source: Source, first_line: int = 1, *, members: int | None = None, name_key: bool = True
) -> None:
    """Refuse a repeated key in any object of text that has passed `check_json`.

    `text` may be several documents, one on each line. A caller that has decoded it can pass how
    many `members` it got, which settles the matter with one count if that is all of them. Too
    low a figure only costs time; too high a one could hide a duplicate. Where keys may be
    secret, `name_key=False` leaves the key out of the message.
    """
    colons = text.count(b":")
    if colons < 2:
        return
    if members is not None and (colons == members or count_members(text) == members):
        return
    if len(text) < colons * _DENSE_BYTES:
        # Decoding keeps one member for each key, so a repeat shows as a member that went missing.
        with paused_gc():
            rewritten = msgspec.json.encode(msgspec.json.Decoder().decode_lines(text))
        if count_members(rewritten) == count_members(text):
            return
    if repeat := _first_repeat(text):
        offset, key = repeat
        subject = f"the key {msgspec.json.encode(key[:80]).decode()}" if name_key else "a key"
        cause = f"{subject} is repeated in one object"
        raise _failure_at(source, "invalid_input", cause, text, offset, first_line)


def _first_repeat(text: bytes) -> tuple[int, str] | None:
    """The offset and the text of the first repeated key. It steps from each string to the next."""
    masked = mask_escapes(text)
    not_braces = all_bytes_but(b"{}")
    colon_follows = re.compile(rb"\s*:").match
    open_objects: list[set[str]] = []
    end = 0
    while (start := masked.find(b'"', end)) >= 0:
        for brace in masked[end:start].translate(None, not_braces):
            if brace == ord("{"):
                open_objects.append(set())
            else:
                open_objects.pop()
        end = masked.index(b'"', start + 1) + 1
        if colon_follows(masked, end):
            key = msgspec.json.decode(text[start:end], type=str)
            if key in open_objects[-1]:
                return start, key
            open_objects[-1].add(key)
    return None


def _failure_at(
    source: Source, code: ErrorCode, cause: str, text: bytes, offset: int, first_line: int
) -> Failure:
    """A failure located at a byte of `text`. Columns count characters, as editors do."""
    if source.in_memory:
        return source.failure(code, cause)
    line = first_line + text.count(b"\n", 0, offset)
    before = with_words(text[text.rfind(b"\n", 0, offset) + 1 : offset])
    column = len(before.translate(None, bytes(range(0x80, 0xC0)))) + 1
    return source.failure(code, f"line {line}, column {column}: {cause}", line=line, column=column)
