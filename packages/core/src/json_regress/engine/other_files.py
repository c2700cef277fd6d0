"""Files that no mode reads: naming their format, and comparing them byte for byte."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import BinaryIO

import msgspec

from json_regress.config.plan import Plan
from json_regress.config.rules import BYTES
from json_regress.errors import Failure
from json_regress.inputs import COMPRESSED, Source, open_expanded, unchanged
from json_regress.reporting.findings import Findings
from json_regress.reporting.result import Result

_CHUNK = 1 << 18
_LINES_SHOWN = 3
_LINE_LENGTH = 160
# Logs hold tabs, backspaces and the escapes of colours, but none of these control characters.
_NOT_IN_TEXT = bytes([*range(0x07), *range(0x0E, 0x1B)])
_MASK = bytes(0 if byte in _NOT_IN_TEXT else byte if byte == ord("\n") else ord("x") for byte in range(256))
_DIFFERING = bytes.maketrans(b"x\0", b"y\1")
_PICKLE = "a pickle, which could run code if it were loaded"
_BY_START = {
    rb"\x89PNG": "a PNG image",
    rb"\xff\xd8\xff": "a JPEG image",
    rb"GIF8[79]a": "a GIF image",
    rb"%PDF-": "a PDF document",
    rb"\x89HDF": "HDF5",
    rb"GGUF": "GGUF",
    rb"PAR1": "Parquet",
    rb"ARROW1": "Arrow",
    rb"\x93NUMPY": "a numpy array",
    rb"SQLite format 3": "an SQLite database",
    # A masked copy keeps its signature. With all of `data.pkl`, a replay would try to read it as weights.
    rb"\x80[\x02-\x05]|PK\x03\x04.*?/data\.pk": _PICKLE,
    rb"PK\x03\x04": "a zip archive",
}
_BY_SUFFIX = {
    (".yaml", ".yml"): "YAML",
    (".toml",): "TOML",
    (".xml",): "XML",
    (".html", ".htm"): "HTML",
    (".svg",): "an SVG image",
    (".md",): "Markdown",
    (".csv",): "CSV",
    (".tsv",): "TSV",
    (".onnx",): "an ONNX model",
    (".tar", ".tgz"): "a tar archive",
}

Opener = Callable[[Source], contextlib.AbstractContextManager[BinaryIO]]


class _DifferingBytes(msgspec.Struct, omit_defaults=True):
    """The details of a `file_mismatch`. Of a compressed file, they are about its content."""

    offset: int
    expected_size: int
    actual_size: int
    line: int | None = None
    expected_lines: list[str] | None = None
    actual_lines: list[str] | None = None


def describe_format(source: Source) -> str | None:
    """What the file is, such as `a PNG image`, if it is something well known."""
    try:
        start = source.head(512)
    except Failure:
        return None
    if name := _format_by_start(start)[0]:
        return name
    return next((name for suffixes, name in _BY_SUFFIX.items() if source.has_text_suffix(*suffixes)), None)


def naming_format(failure: Failure, expected: Source, actual: Source) -> Failure:
    """The same failure, but if an input was not JSON because it is something else, saying what it is."""
    source = actual if failure.location.get("side") == "actual" else expected
    if failure.code != "invalid_json" or not (kind := describe_format(source)):
        return failure
    message = (
        f"{source.name}: this is {kind}, and not JSON. Unless a mode is installed that reads it, "
        "it can only be compared in a directory, byte for byte"
    )
    return Failure(failure.code, message, failure.location, failure.details)


def compare_bytes(expected: Source, actual: Source, plan: Plan) -> Result:
    """Compare two files that no mode takes. Two compressed files match if their contents do."""
    findings = Findings(plan.max_findings)
    opener: Opener = Source.open
    with unchanged(expected, actual):
        offset = _first_differing_byte(expected, actual, opener)
        # The header of a gzip file holds the time at which it was written.
        if offset is not None and expected.has_suffix(*COMPRESSED) and not plan.one_mode:
            opener = open_expanded
            offset = _first_differing_byte(expected, actual, opener)
        if offset is not None:
            details = _DifferingBytes(offset, _size(expected, opener), _size(actual, opener))
            texts = [_lines_from(side, offset, opener) for side in (expected, actual)]
            if texts[0] and texts[1]:
                details.line = texts[0][0]
                # No rule reaches into such a file, so a secret that they ignore elsewhere cannot be told.
                if not plan.ignores_values:
                    details.expected_lines, details.actual_lines = _differing(texts[0][1], texts[1][1])
            findings.add("file_mismatch", {}, details)
    return Result(findings, BYTES)


def masked(source: Source, other: Source | None) -> Iterator[bytes]:
    """A file for a bundle, with `x` for each character, and a zero for each byte that no text has.

    A value that the rules ignore may have been written to a log, a pickle or a picture's metadata too. The
    copy keeps the file's size and lines, the signature of its format, and the first place where it differs
    from `other`, so it gives the same report.
    """
    opener: Opener = open_expanded if source.has_suffix(*COMPRESSED) else Source.open
    offset = _first_differing_byte(source, other, opener) if other and source.side == "actual" else None
    position = 0
    with opener(source) as file:
        while original := file.read(_CHUNK):
            chunk = bytearray(original.translate(_MASK))
            if offset is not None and 0 <= (at := offset - position) < len(chunk):
                chunk[at : at + 1] = chunk[at : at + 1].translate(_DIFFERING)
            if position == 0:
                signature = _format_by_start(original)[1]
                chunk[: len(signature)] = signature
            position += len(chunk)
            yield bytes(chunk)


def _format_by_start(start: bytes) -> tuple[str | None, bytes]:
    """The name of a well-known binary format, and the first bytes that show it."""
    for sign, name in _BY_START.items():
        if found := re.match(sign, start[:512], re.DOTALL):
            return name, found[0]
    return None, b""


def _size(source: Source, opener: Opener) -> int:
    if opener is Source.open:
        return source.size()
    with opener(source) as file:
        return sum(map(len, iter(lambda: file.read(_CHUNK), b"")))


def _first_differing_byte(expected: Source, actual: Source, opener: Opener) -> int | None:
    offset = 0
    with opener(expected) as expected_file, opener(actual) as actual_file:
        while True:
            expected_chunk, actual_chunk = expected_file.read(_CHUNK), actual_file.read(_CHUNK)
            if expected_chunk != actual_chunk:
                break
            if not expected_chunk:
                return None
            offset += len(expected_chunk)
    shared_length = min(len(expected_chunk), len(actual_chunk))
    for index in range(shared_length):
        if expected_chunk[index] != actual_chunk[index]:
            return offset + index
    return offset + shared_length


def _lines_from(source: Source, offset: int, opener: Opener) -> tuple[int, list[str]] | None:
    """The number of the line that holds this offset and the first lines from there, or None if not text."""
    line, before = 1, b""
    with opener(source) as file:
        while offset and (chunk := file.read(min(offset, _CHUNK))):
            if _is_binary(chunk):
                return None
            offset -= len(chunk)
            line += chunk.count(b"\n")
            before = (before + chunk).rpartition(b"\n")[2][-_LINE_LENGTH:]
        after = file.read(_CHUNK)
    if _is_binary(after):
        return None
    # Of a long line, the part around the difference is kept.
    opening = b"..." + before[-_LINE_LENGTH // 2 :] if len(before) > _LINE_LENGTH // 2 else before
    lines = re.findall(rb"[^\n]*\n|[^\n]+", opening + after[: _LINES_SHOWN * 4096])[:_LINES_SHOWN]
    texts = (each.decode(errors="replace") for each in lines)
    return line, [text if len(text) <= _LINE_LENGTH else text[:_LINE_LENGTH] + "..." for text in texts]


def _is_binary(chunk: bytes) -> bool:
    return any(byte in chunk[:4096] for byte in _NOT_IN_TEXT)


def _differing(expected: list[str], actual: list[str]) -> tuple[list[str], list[str]]:
    """The lines of each side, up to the first at which the two agree again."""
    for count in range(1, min(len(expected), len(actual))):
        if expected[count] == actual[count]:
            return expected[:count], actual[:count]
    return expected, actual
