"""From the paths that a user gives to the shards that they stand for."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

from json_regress import jsontext
from json_regress.inputs import compression_of
from json_regress.ordering import natural_order
from json_regress.plugin import Source
from json_regress_sft.suffixes import (
    ARROW,
    COMPRESSED,
    DOCUMENT,
    FOREIGN,
    NAMED_FOREIGN,
    PARQUET,
    ROW_FILES,
    STATE,
)

_Index = TypeVar("_Index")
_SPLITS = "dataset_dict.json"
_NOT_DATA = re.compile(r"(readme|licen[cs]e)[^.]*(\.txt|\.rst)?|.*\.md|dataset_infos?\.json", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*-)([0-9]{5})-of-([0-9]{5})(?![0-9])")


class _Shard(msgspec.Struct):
    filename: str


class _State(msgspec.Struct):
    shards: list[_Shard] = msgspec.field(name="_data_files")


class _Splits(msgspec.Struct):
    splits: list[str] = []


def shards_of(source: Source) -> Iterator[Source]:
    """The file itself, or a folder's data files in the order in which they are read."""
    if source.path is None or not source.is_folder:
        yield source
    elif (source.path / STATE).is_file():
        state = _read_index(source.child(STATE), _State)
        yield from (source.child(shard.filename) for shard in state.shards)
    elif (source.path / _SPLITS).is_file():
        # Saving over an older dataset leaves the folders of splits that it no longer has.
        splits = _read_index(source.child(_SPLITS), _Splits).splits
        splits = splits or [name for name in _visible_names(source.path) if source.child(name).is_folder]
        if len(splits) != 1:
            cause = f"this folder holds splits ({', '.join(sorted(splits))}): name the folder of one"
            raise source.failure("usage_error", cause)
        yield from shards_of(source.child(splits[0]))
    else:
        names = _visible_names(source.path)
        _check_complete(source, names)
        for name in names:
            # An MDS folder starts with its `index.json`, which would be refused for another reason.
            _refuse_by_name(source.child(name))
        for name in names:
            child = source.child(name)
            if child.is_folder or child.has_suffix(*ROW_FILES):
                yield from shards_of(child)
            elif not _NOT_DATA.fullmatch(name):
                cause = "this does not look like a shard: name the shards themselves"
                raise child.failure("usage_error", cause)


def _visible_names(folder: Path) -> list[str]:
    """Like pyarrow, pass over `_temporary`, `_SUCCESS`, `.cache` and other names that start so."""
    return sorted((name for name in os.listdir(folder) if not name.startswith((".", "_"))), key=natural_order)


def _read_index(source: Source, kind: type[_Index]) -> _Index:
    try:
        return msgspec.convert(jsontext.parse_strict(source.read_bytes(), source), kind)
    except msgspec.ValidationError as error:
        raise source.failure("invalid_input", f"this is not what save_to_disk writes: {error}") from None


def _check_complete(folder: Source, names: Sequence[str]) -> None:
    """A name such as `train-00000-of-00003` says how many shards there are."""
    numbers: dict[tuple[str, str], set[str]] = defaultdict(set)
    for found in filter(None, map(_NUMBERED.match, names)):
        numbers[found[1], found[3]].add(found[2])
    for (stem, total), present in numbers.items():
        if len(present) < int(total):
            cause = f"it has {len(present):,} of the {int(total):,} shards {stem}*-of-{total}"
            raise folder.failure("invalid_input", f"{cause}; to audit only those, name them")


def _refuse_by_name(source: Source) -> None:
    for kind, suffixes in NAMED_FOREIGN.items():
        if source.has_suffix(*suffixes) and not source.is_folder:
            cause = (
                f"this looks like {kind}, which the audit does not read; audit the rows that it was made from"
            )
            raise source.failure("invalid_input", cause)


def format_of(source: Source) -> str:
    """`document`, `parquet`, `arrow` or `jsonl`, by the file's first bytes and its suffix."""
    if source.has_suffix(*FOREIGN):
        raise source.failure("invalid_input", "the audit reads JSON, JSON Lines, Parquet and Arrow files")
    first = source.head()
    if source.has_suffix(*DOCUMENT) and not compression_of(first):
        return "document"
    if first.startswith(b"PAR1") or source.has_suffix(*PARQUET):
        return "parquet"
    if first.startswith((b"ARROW1", b"\xff\xff\xff\xff")) or source.has_suffix(*ARROW):
        return "arrow"
    _refuse_by_name(source)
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
