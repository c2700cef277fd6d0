"""From the paths that a user gives to the shards that they stand for."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from json_regress import jsontext
from json_regress.ordering import natural_order
from json_regress.plugin import Source
from json_regress_sft.data import streams
from json_regress_sft.suffixes import ARROW, COMPRESSED, DOCUMENT, FOREIGN, PARQUET, ROW_FILES, STATE

_NOT_DATA = re.compile(r"(_|readme|licen[cs]e)[^.]*(\.txt|\.rst)?|.*\.md|dataset_infos?\.json", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*-)([0-9]{5})-of-([0-9]{5})(?![0-9])")


class _Shard(msgspec.Struct):
    filename: str


class _State(msgspec.Struct):
    shards: list[_Shard] = msgspec.field(name="_data_files")


def shards_of(source: Source) -> Iterator[Source]:
    """The file, or a folder's data files in order. Only hidden files and known notes are passed over."""
    if source.path is None or not source.is_folder:
        yield source
    elif (source.path / STATE).is_file():
        state = source.child(STATE)
        try:
            shards = msgspec.convert(jsontext.parse_strict(state.read_bytes(), state), _State).shards
        except msgspec.ValidationError as error:
            raise state.failure("invalid_input", f"this is not what save_to_disk writes: {error}") from None
        yield from (source.child(shard.filename) for shard in shards)
    elif (source.path / "dataset_dict.json").is_file():
        splits = sorted(path.name for path in source.path.iterdir() if path.is_dir())
        if len(splits) != 1:
            cause = f"this folder holds splits ({', '.join(splits)}): name the folder of one"
            raise source.failure("usage_error", cause)
        yield from shards_of(source.child(splits[0]))
    else:
        names = sorted((name for name in os.listdir(source.path) if name[0] != "."), key=natural_order)
        _check_complete(source, names)
        for name in names:
            child = source.child(name)
            if child.is_folder or child.has_suffix(*ROW_FILES):
                yield from shards_of(child)
            elif not _NOT_DATA.fullmatch(name):
                raise child.failure(
                    "usage_error", "this does not look like a shard: name the shards themselves"
                )


def _check_complete(folder: Source, names: Sequence[str]) -> None:
    """A name such as `train-00000-of-00003` says how many shards there are."""
    numbers: dict[tuple[str, str], set[str]] = defaultdict(set)
    for found in filter(None, map(_NUMBERED.match, names)):
        numbers[found[1], found[3]].add(found[2])
    for (stem, total), present in numbers.items():
        if len(present) < int(total):
            cause = f"it has {len(present):,} of the {int(total):,} shards {stem}*-of-{total}"
            raise folder.failure("invalid_input", f"{cause}; to audit only those, name them")


def format_of(source: Source) -> str:
    if source.has_suffix(*FOREIGN):
        raise source.failure("invalid_input", "the audit reads JSON, JSON Lines, Parquet and Arrow files")
    first = streams.head(source)
    if source.has_suffix(*DOCUMENT) and not streams.compression(first):
        return "document"
    if first.startswith(b"PAR1") or source.has_suffix(*PARQUET):
        return "parquet"
    if first.startswith((b"ARROW1", b"\xff\xff\xff\xff")) or source.has_suffix(*ARROW):
        return "arrow"
    if source.has_suffix(*COMPRESSED) and not first:
        raise source.failure("invalid_input", "the compressed file is cut: it is empty")
    return "jsonl"


def id_prefixes(shards: Sequence[Source]) -> list[str]:
    """What each shard's generated ids start with: its name, or as much of its path as tells it apart."""
    if len(shards) < 2:
        return [""] * len(shards)
    paths = [Path(os.path.abspath(shard.name)) for shard in shards]
    names = [path.name for path in paths]
    if len(set(names)) < len(names):
        # Paths on different drives have nothing in common.
        with contextlib.suppress(ValueError):
            common = os.path.commonpath([path.parent for path in paths])
            names = [path.relative_to(common).as_posix() for path in paths]
    return [f"{name}:" for name in names]
