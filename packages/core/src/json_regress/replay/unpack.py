"""Unpacking a bundle, which is untrusted, into a private folder."""

import base64
import errno
import json
from pathlib import Path, PureWindowsPath
from typing import Any, Literal

import msgspec

from json_regress.inputs import Source, stays_inside, unchanged
from json_regress.jsontext import parse_number
from json_regress.replay import KIND, MAX_BUNDLE_BYTES, SIDES
from json_regress.reporting.result import Status


class _Manifest(msgspec.Struct):
    expected_file: str
    actual_file: str
    rules_file: str | None


class _Report(msgspec.Struct):
    """What every recorded report has. With less, there would be nothing to hold a replay to."""

    schema_version: Literal[1]
    mode: str
    status: Status
    exit_code: int
    rules: dict[str, Any] | None
    findings_total: int
    findings: list[dict[str, Any]]
    findings_truncated: bool
    first_difference: dict[str, Any] | None
    statistics: dict[str, Any]


class _Envelope(msgspec.Struct):
    schema_version: Literal[1]
    tool_version: str
    source_manifest: _Manifest
    recorded_report: _Report


class Unpacked(msgspec.Struct):
    """All that a replay needs."""

    expected: Source
    actual: Source
    rules: Source | None
    recorded_report: dict[str, Any]
    one_mode: bool
    """Whether 0.1.0 wrote it, which ran only one mode in a directory."""


def unpack(bundle: Source, folder: Path) -> Unpacked:
    """Write the inputs that `bundle` holds below the empty `folder`, and nowhere else.

    Returns them as sources under their recorded names, with the rules and the recorded report. A bundle
    that is malformed, or that names a file outside `folder`, raises `Failure`.
    """
    with unchanged(bundle):
        if bundle.size() > MAX_BUNDLE_BYTES:
            raise bundle.failure("invalid_replay", f"a bundle takes at most {MAX_BUNDLE_BYTES >> 30} GiB")
        try:
            return _unpack(_parse(bundle), folder)
        except (ValueError, ArithmeticError, RecursionError, msgspec.ValidationError) as error:
            raise bundle.failure("invalid_replay", f"is not a valid failure bundle: {error}") from error


def _parse(bundle: Source) -> dict[str, Any]:
    # Not the reader of inputs: a report nests deeper than they may, and file names need not be Unicode.
    document = json.loads(
        bundle.read_bytes(), object_pairs_hook=_unique, parse_float=parse_number, parse_constant=_refuse
    )
    if not isinstance(document, dict) or document.get("kind") != KIND:
        raise ValueError(f'its `kind` is not "{KIND}"')
    return document


def _unique(members: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(members)) < len(members):
        raise ValueError("an object has a duplicate key")
    return found


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def _unpack(document: dict[str, Any], folder: Path) -> Unpacked:
    envelope = msgspec.convert(document, _Envelope)
    manifest = envelope.source_manifest
    names = (manifest.expected_file, manifest.actual_file)
    expected, actual = (
        Source(side, name, _unpack_side(document, side, name, folder / side))
        for side, name in zip(SIDES, names, strict=True)
    )
    rules = None
    # Null where there were no rules, and no mode could be picked either.
    if document.get("rules_text", "") is not None:
        path = _write(folder, "rules.json", _content(document, "rules_"))
        rules = Source("rules", manifest.rules_file or "rules", path)
    return Unpacked(expected, actual, rules, document["recorded_report"], envelope.tool_version == "0.1.0")


def _unpack_side(document: dict[str, Any], side: str, name: str, folder: Path) -> Path:
    """Write one side's directory, or its file with any parts beside it, and give the path to compare."""
    folder.mkdir()
    for key in (f"{side}_files", f"{side}_parts"):
        files = msgspec.convert(document.get(key, {}), dict[Any, dict[str, Any] | None])
        for relative, entry in files.items():
            _write(folder, relative, b"" if entry is None else _content(entry, ""))
    if f"{side}_files" in document:
        return folder
    # Modes go by the suffix, so the file keeps the last part of its name.
    last = PureWindowsPath(msgspec.convert(document.get(f"{side}_name", name), str)).name
    return _write(folder, last if stays_inside(last) else "input", _content(document, f"{side}_"))


def _content(holder: dict[str, Any], prefix: str) -> bytes:
    """The bytes of one embedded file. Its text is taken out of `holder`, which frees the memory."""
    text, encoded = holder.pop(f"{prefix}text", None), holder.pop(f"{prefix}base64", None)
    if isinstance(text, str) and encoded is None:
        return text.encode()
    if isinstance(encoded, str) and text is None:
        return base64.b64decode(encoded, validate=True)
    raise ValueError(f"it needs one string, under `{prefix}text` or `{prefix}base64`")


def _write(folder: Path, relative: str, content: bytes) -> Path:
    if not stays_inside(relative):
        raise ValueError(f"the file name {relative!r} leads out of its folder")
    path = folder / relative
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.write(content)
    except OSError as error:
        if error.errno in (errno.EEXIST, errno.ENOTDIR, errno.ENAMETOOLONG):
            raise ValueError(f"the file name {relative!r} is unusable: {error.strerror}") from error
        raise
    return path
