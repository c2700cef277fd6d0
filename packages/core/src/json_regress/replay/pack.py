"""Packing a failed comparison into one JSON file, in pieces, so that memory stays small.

A bundle travels, as a CI artifact or an attachment, so it holds nothing that the rules ignore. With
`"ignore_paths": ["$..token"]`, the input `{"token": "sk-1", "n": 2}` is packed as
`{"token": "<ignored>", "n": 2}`. The mode rewrites the file. Core then replays the result, and gives it out
only if the report is the recorded one.
"""

import base64
import codecs
import itertools
import os
import posixpath
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from json_regress import __version__, canonical
from json_regress.config.listing import is_listed, list_folder
from json_regress.config.plan import Resolution
from json_regress.config.resolve import Resolver
from json_regress.engine.comparison import Comparison
from json_regress.engine.moved_secrets import refuse_moved_in_bundle
from json_regress.engine.other_files import masked
from json_regress.engine.unapplied import without_ignored
from json_regress.errors import Failure
from json_regress.executor import Executor
from json_regress.inputs import Source, fingerprint, scratch_folder, unchanged
from json_regress.plugins.hooks import Stored
from json_regress.replay import KIND, MAX_INPUT_BYTES, SIDES
from json_regress.replay.drift import find_drift
from json_regress.replay.unpack import unpack
from json_regress.reporting.findings import listed_findings

# A multiple of three, so that the pieces of base64 join without padding.
_CHUNK = 3 << 18
_NOT_CONTROL = bytes(range(32, 256)) + b"\t\n\r"


class NoBundle(Failure):
    """A bundle would hold something that the rules ignore. The verdict stands without it."""


class _Contents(msgspec.Struct):
    """What goes into a bundle."""

    fields: dict[str, Any]
    whole: dict[str, Source]
    """Single files, under `expected`, `actual` or `rules`."""
    listed: dict[str, dict[str, Source | None]]
    """The files of a directory, or the parts of a file, by relative path. None keeps only the name."""

    def inputs(self) -> list[Source]:
        files = [file for side, file in self.whole.items() if side in SIDES]
        return files + [file for listed in self.listed.values() for file in listed.values() if file]


def can_bundle(comparison: Comparison) -> bool:
    """Whether the comparison failed, and all its inputs were there to be read."""
    codes = {finding["code"] for finding in listed_findings(comparison.report)}
    if comparison.report or codes & {"io_error", "usage_error"}:
        return False
    return all(
        side.path and os.access(side.path, os.R_OK) for side in (comparison.expected, comparison.actual)
    )


def pack(comparison: Comparison) -> Iterator[bytes]:
    """The bundle's text. Any reason to refuse it, such as `NoBundle`, is raised before this returns."""
    pieces = _pack(comparison)
    return itertools.chain([next(pieces)], pieces)


def _pack(comparison: Comparison) -> Iterator[bytes]:
    codes = {finding["code"] for finding in listed_findings(comparison.report)}
    if "invalid_rules" in codes and comparison.plan and comparison.plan.ignores_values:
        raise NoBundle("io_error", "the rules do not fit the inputs, so what they ignore may not be found")
    if comparison.hides_folders:
        raise NoBundle("io_error", "an ignored column is in the names of a table's folders")
    contents = _gather(comparison)
    originals = contents.inputs()
    _check_size(originals)
    with scratch_folder() as scratch, unchanged(*originals):
        _take_out_ignored(contents, comparison, scratch)
        if contents.inputs() == originals and not _lacks_part_of_folder(contents, comparison):
            yield from _document(contents)
            return
        # A copy of a compressed file is not compressed.
        _check_size(contents.inputs())
        draft = Source("bundle", "the bundle", scratch / "bundle.json")
        with (scratch / "bundle.json").open("xb") as file:
            file.writelines(_document(contents))
        _check_replay(draft, comparison)
        yield from draft.chunks()


def _lacks_part_of_folder(contents: _Contents, comparison: Comparison) -> bool:
    """Whether a file is left out of a folder that a mode reads as one input, and may have needed."""
    left_out = (name for files in contents.listed.values() for name, file in files.items() if file is None)
    return any(_is_in_one_input(name, comparison) for name in left_out)


def _is_in_one_input(name: str, comparison: Comparison) -> bool:
    return not comparison.by_file or any(
        str(each) in comparison.files for each in PurePosixPath(name).parents
    )


def _check_size(inputs: list[Source]) -> None:
    size = sum(fingerprint(source)[1] for source in inputs)
    if size > MAX_INPUT_BYTES:
        message = f"no bundle was written: the inputs take {size:,} bytes, and a bundle holds at most 1 GiB"
        raise Failure("io_error", message)


def _gather(comparison: Comparison) -> _Contents:
    resolver, plan = comparison.resolver, comparison.plan
    rules_file = resolver.source if resolver.source and resolver.source.path else None
    contents = _Contents({"schema_version": 1, "kind": KIND, "tool_version": __version__}, {}, {})
    manifest = {"rules_file": rules_file.name if rules_file else None}
    for side, source in zip(SIDES, (comparison.expected, comparison.actual), strict=True):
        assert source.path is not None
        manifest[f"{side}_file"] = source.name
        if source.is_folder:
            contents.listed[f"{side}_files"] = _folder_files(source, comparison)
            continue
        contents.whole[side] = source
        if source.path.name != os.path.basename(source.name):
            contents.fields[f"{side}_name"] = source.path.name
        if plan and plan.of_inputs and (parts := plan.of_inputs.parts_of(source)):
            contents.listed[f"{side}_parts"] = _present(parts)
    # The rules file goes in as it is if it says everything, or if it does not parse.
    if rules_file and resolver.given in (None, resolver.written):
        contents.whole["rules"] = rules_file
    else:
        contents.fields["rules_text"] = None if resolver.given is None else canonical.dumps(resolver.given)
    contents.fields |= {"source_manifest": manifest, "recorded_report": comparison.report}
    return contents


def _folder_files(folder: Source, comparison: Comparison) -> dict[str, Source | None]:
    """Only the name is kept of what is ignored or is no file, such as a dangling link on one side."""
    plan = comparison.plan
    ignored = plan.ignore_files if plan else ()
    listing = list_folder(folder, ignored)
    names = []
    for name in listing.ignored:
        if _is_in_one_input(name, comparison) and folder.child(name).is_folder:
            # A replay makes a file of each name, and the mode must still find a folder here.
            names += [f"{name}/{inner}" for inner in list_folder(folder.child(name)).files]
        else:
            names.append(name)
    files: dict[str, Source | None] = dict.fromkeys([*names, *listing.files])
    files |= _present(listing.files)
    for pair in comparison.files.values():
        parts = _present({name: part for name, part in pair.parts if part.side == folder.side})
        for name in parts:
            if is_listed(ignored, name):
                cause = f"`ignore_files` lists {name}, but it is compared as a part of {pair.name}"
                raise NoBundle("io_error", cause)
        files |= parts
    if plan and plan.of_inputs:
        for file in listing.files.values():
            files |= _present(plan.of_inputs.parts_of(file))
    return files


def _present(parts: dict[str, Source]) -> dict[str, Source | None]:
    return {name: part for name, part in parts.items() if part.path and part.path.is_file()}


def _take_out_ignored(contents: _Contents, comparison: Comparison, scratch: Path) -> None:
    """Replace each input that holds something ignored with a copy in `scratch` that does not."""
    copies = (scratch / str(number) for number in itertools.count())

    def emptied(source: Source) -> Source:
        copy = next(copies)
        copy.touch()
        return msgspec.structs.replace(source, path=copy)

    def redacted(source: Source, other: Source | None, resolution: Resolution | None) -> Source:
        if comparison.plan is None:
            # Rules with a mistake in them may still name secrets. They fail before any data is read, so
            # the replay needs none.
            return emptied(source)
        copy = next(copies)
        if resolution is None:
            if not comparison.plan.ignores_values:
                return source
            Stored("", masked(source, other)).write(copy)
            return msgspec.structs.replace(source, path=copy)
        stored = without_ignored(source, other, resolution)
        if other is not None and comparison.plan.ignores_values:
            refuse_moved_in_bundle(source, other, resolution)
        if stored is None:
            return source
        with resolution.mode.guard():
            stored.write(copy)
        return msgspec.structs.replace(source, path=copy)

    whole, listed = dict(contents.whole), {key: dict(files) for key, files in contents.listed.items()}
    of_inputs = (
        None if comparison.by_file else comparison.resolution_of(comparison.expected, comparison.actual)
    )
    try:
        of_files, unpaired = _resolve_files(comparison), _unpaired_data(comparison)
        for side, other_side in itertools.permutations(SIDES):
            if side in whole:
                contents.whole[side] = redacted(whole[side], whole.get(other_side), of_inputs)
            for kind in ("files", "parts"):
                partners = listed.get(f"{other_side}_{kind}", {})
                for name, source in listed.get(f"{side}_{kind}", {}).items():
                    if source and unpaired.intersection([name, *map(str, PurePosixPath(name).parents)]):
                        contents.listed[f"{side}_{kind}"][name] = emptied(source)
                    elif source:
                        resolution = of_inputs or _enclosing(of_files, name)
                        contents.listed[f"{side}_{kind}"][name] = redacted(
                            source, partners.get(name), resolution
                        )
    except Failure as failure:
        message = f"what the rules ignore cannot be taken out of an input: {failure.message}"
        raise NoBundle("io_error", message) from failure


def _unpaired_data(comparison: Comparison) -> set[str]:
    """The data on one side only, if the rules ignore values. A replay needs only its name.

    A renamed file may have left the glob of its entry, and it has no partner to show that a secret has moved.
    """
    if comparison.plan is None or not comparison.plan.ignores_values:
        return set()
    names = set()
    for pair in comparison.files.values():
        if len(pair.sides) == 1:
            # An index stays, since only it says that its shards are not files of their own.
            names.update([name for name, _ in pair.parts] or [pair.sides[0].member])
    return names


def _resolve_files(comparison: Comparison) -> dict[str, Resolution]:
    """For directories, the resolution of each name that a mode reads. A part has that of its file."""
    plan = comparison.plan
    if plan is None or not comparison.by_file:
        return {}
    resolutions: dict[str, Resolution] = {}
    for pair in comparison.files.values():
        # A link that leads nowhere has no content to take anything from.
        sides = [
            side if side and side.path and side.path.exists() else None
            for side in (pair.expected, pair.actual)
        ]
        try:
            resolution = plan.for_files(*sides) if any(sides) else None
        except Failure:
            # A file too broken to be placed may still hold what the rules ignore.
            if plan.ignores_values:
                raise
            continue
        if resolution is not None:
            names = [*(side.member for side in pair.sides), *(name for name, _ in pair.parts)]
            resolutions |= dict.fromkeys(names, resolution)
    return resolutions


def _enclosing(resolutions: dict[str, Resolution], name: str) -> Resolution | None:
    """The resolution of a file, or of the folder above it that a mode reads as one input."""
    while name and name not in resolutions:
        name = posixpath.dirname(name)
    return resolutions.get(name)


def _check_replay(bundle: Source, recorded: Comparison) -> None:
    with scratch_folder() as folder, Executor() as executor:
        unpacked = unpack(bundle, folder)
        report = Comparison(unpacked.expected, unpacked.actual, Resolver(unpacked.rules), executor).report
    drift = find_drift(unpacked.recorded_report, report)
    if drift or report.status != recorded.report.status:
        field = drift.location["path"] if drift else "/status"
        message = f"without what the rules ignore, a replay would give another report, from {field} on"
        raise NoBundle("io_error", message)


def _document(contents: _Contents) -> Iterator[bytes]:
    yield canonical.dumps(contents.fields).removesuffix("\n}\n").encode()
    for side, source in contents.whole.items():
        yield from _member(f',\n  "{side}_', source)
    for key, files in contents.listed.items():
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
