"""Packing a failed comparison, in pieces, so that memory stays small."""

import base64
import codecs
import os
from collections.abc import Iterator
from typing import Any

import msgspec

from json_regress import __version__, canonical
from json_regress.engine.comparison import Comparison, Setup
from json_regress.engine.listing import list_folder, parts_of
from json_regress.errors import Failure
from json_regress.inputs import fingerprint, unchanged
from json_regress.replay import KIND, MAX_INPUT_BYTES, SIDES
from json_regress.reporting.findings import listed_findings
from json_regress.source import Source

# A multiple of three, so that the pieces of base64 join without padding.
_CHUNK = 3 << 18
_NOT_CONTROL = bytes(range(32, 256)) + b"\t\n\r"
Files = dict[str, Source | None]


def can_bundle(comparison: Comparison) -> bool:
    """Whether the comparison failed, and all its inputs were there to be read."""
    codes = {finding["code"] for finding in listed_findings(comparison.report)}
    if comparison.report or codes & {"io_error", "usage_error"}:
        return False
    return all(
        side.path and os.access(side.path, os.R_OK) for side in (comparison.expected, comparison.actual)
    )


def pack(comparison: Comparison) -> Iterator[bytes]:
    """The bundle's text. The size is checked, and the files are listed, before this returns."""
    setup = comparison.setup
    fields: dict[str, Any] = {"schema_version": 1, "kind": KIND, "tool_version": __version__}
    manifest = {"rules_file": setup.source.name if setup.source and setup.source.path else None}
    whole: dict[str, Source] = {}
    listed: dict[str, Files] = {}
    for side, source in zip(SIDES, (comparison.expected, comparison.actual), strict=True):
        assert source.path is not None
        manifest[f"{side}_file"] = source.name
        if source.is_folder:
            listed[f"{side}_files"] = _folder_files(source, setup, comparison.by_file)
            continue
        whole[side] = source
        if source.path.name != os.path.basename(source.name):
            fields[f"{side}_name"] = source.path.name
        if setup.plugin and (parts := parts_of(setup.plugin, source.path.name, source)):
            listed[f"{side}_parts"] = _present(parts)
    if setup.source and setup.source.path and (setup.given is None or not setup.overrides):
        whole["rules"] = setup.source
    else:
        fields["rules_text"] = canonical.dumps(setup.given) if setup.given is not None else None
    fields |= {"source_manifest": manifest, "recorded_report": comparison.report}

    sources = [*whole.values(), *(file for files in listed.values() for file in files.values() if file)]
    size = sum(fingerprint(source)[1] for source in sources if source.side != "rules")
    if size > MAX_INPUT_BYTES:
        message = f"no bundle was written: the inputs take {size:,} bytes, and a bundle holds at most 1 GiB"
        raise Failure("io_error", message)
    return _document(fields, whole, listed, sources)


def _folder_files(folder: Source, setup: Setup, by_file: bool) -> Files:
    """Only the name is kept of what is ignored or is no file, such as a dangling link on one side."""
    listing = list_folder(folder, setup.rules.ignore_files if setup.rules and by_file else ())
    files: Files = dict.fromkeys([*listing.ignored, *listing.files]) | _present(listing.files)
    if setup.plugin:
        for name, source in listing.files.items():
            files |= _present(parts_of(setup.plugin, name, source))
    return files


def _present(parts: dict[str, Source]) -> Files:
    return {name: part for name, part in parts.items() if part.path and part.path.is_file()}


def _document(
    fields: dict[str, Any], whole: dict[str, Source], listed: dict[str, Files], sources: list[Source]
) -> Iterator[bytes]:
    with unchanged(*sources):
        yield canonical.dumps(fields).removesuffix("\n}\n").encode()
        for side, source in whole.items():
            yield from _member(f',\n  "{side}_', source)
        for key, files in listed.items():
            yield f',\n  "{key}": {{'.encode()
            for index, (name, file) in enumerate(files.items()):
                yield f"{',' if index else ''}\n    {canonical.dumps_line(name)}: ".encode()
                if file is None:
                    yield b"null"
                else:
                    yield from _member('{"', file)
                    yield b"}"
            yield b"\n  }"
    yield b"\n}\n"


def _member(opening: str, source: Source) -> Iterator[bytes]:
    """The file as a JSON member, whose key is `opening` followed by `text` or `base64`."""
    if _is_plain_text(source):
        yield f'{opening}text": "'.encode()
        yield from (
            msgspec.json.encode(text)[1:-1] for text in codecs.iterdecode(source.chunks(_CHUNK), "utf-8")
        )
    else:
        yield f'{opening}base64": "'.encode()
        yield from map(base64.b64encode, source.chunks(_CHUNK))
    yield b'"'


def _is_plain_text(source: Source) -> bool:
    """UTF-8 with no byte-order mark, and no control character but tab and line ends."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        for index, chunk in enumerate(source.chunks(_CHUNK)):
            if chunk.translate(None, _NOT_CONTROL) or (index == 0 and chunk.startswith(codecs.BOM_UTF8)):
                return False
            decoder.decode(chunk)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        return False
    return True
