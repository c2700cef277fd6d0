"""Opens any input as a `Dataset`: pieces that each read themselves as `Rows`.

    a path --files--> shards --json_lines, parquet_files, arrow_files, document--> pieces --a worker--> Rows

Opening reads only what is needed to cut the pieces, such as a Parquet footer. Rows that come as JSON
or as Python objects pass through `records`, and Arrow's columns through `arrow_rows`.

If the first row has no `input_ids` but one of the `layouts`, such as chat messages, the pieces give
`objects` instead. They need a tokenizer to become `Rows`, which is the job of `raw`.
"""

import functools
import importlib
import io
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from json_regress.inputs import Snapshot
from json_regress.plugin import Executor, Failure, Source
from json_regress_sft.contract import ResourceLimits
from json_regress_sft.data import document, json_lines, objects
from json_regress_sft.data.files import format_of, id_prefixes, shards_of
from json_regress_sft.data.layouts import Layout
from json_regress_sft.data.records import read_objects
from json_regress_sft.data.rows import ARROW_DISCOUNT, TRAINING, Needs, Piece, Rows

PIECE_BYTES = 16 << 20
_OBJECT_PIECE_SHARE = 4
"""Raw rows take much longer for their size, so their pieces are this many times smaller."""
_TABLE_WORK = 8
"""At most about how many bytes of JSON cost as much to audit as one byte of Parquet."""


@dataclass(frozen=True)
class Dataset:
    formats: Sequence[str]
    pieces: Sequence[Piece]
    prefixes: Sequence[str] = ("",)
    """What the generated ids of each shard start with."""
    header: document.Header | None = None
    files: Sequence[Source] = ()
    """The shards that the pieces read, which another process could read too."""
    assumptions: Sequence[str] = ()
    layout: Layout | None = None
    """Set if the rows are raw, or are preference data. `raw.with_tokens` then makes the `pieces`."""
    object_pieces: Sequence[objects.ObjectPiece] = ()


def open_dataset(
    source: Any, limits: ResourceLimits, needs: Needs = TRAINING, executor: Executor | None = None
) -> Dataset:
    """Open `source`: a path, several paths, a document, rows, an Arrow table or a `datasets.Dataset`.

    `needs` names the columns that each row must have. If an `executor` is to read the pieces, pass it,
    so that its workers can start at the best moment.

        for piece in open_dataset("train.jsonl", LIMITS["default"]).pieces:
            row_count = sum(len(rows) for rows in piece.read(1 << 20))
    """
    if isinstance(source, Dataset):
        return source
    if _is_path(source):
        source = [source]
    if isinstance(source, list | tuple) and source and all(map(_is_path, source)):
        paths = [path if isinstance(path, Source) else Source.from_path("data", path) for path in source]
        return _open_files([shard for path in paths for shard in shards_of(path)], limits, needs, executor)
    if isinstance(source, Mapping):
        if hasattr(source, "with_format"):
            raise Failure(
                "usage_error", f"this holds splits ({', '.join(map(str, source))}): pass one of them"
            )
        header, piece = document.from_value(source, needs)
        return Dataset(["document"], [piece], header=header)
    if _is_arrow(source):
        return _open_table(source, needs)
    if hasattr(source, "columns"):
        kind = type(source).__name__
        raise Failure("usage_error", f"a {kind} is not read directly: pass pyarrow.table() of it")
    if isinstance(source, bytes) or not (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
        raise Failure("usage_error", f"a {type(source).__name__} is not a document, a path or rows")
    if limits.budget and isinstance(source, Iterator):
        # A budget is checked before the audit, which then reads the rows again.
        source = list(itertools.islice(source, limits.budget[0] + 1))
    rows = objects.Peeked(source)
    if rows.layout is not None:
        return _in_memory("rows", rows.layout, functools.partial(objects.read_in_memory, rows))
    return Dataset(["rows"], [Piece(0, 0, functools.partial(read_objects, rows, needs, "row"))])


def open_text(text: str, limits: ResourceLimits) -> Dataset:
    """JSON Lines that is already in memory."""
    # Nothing is read from the path. Having one makes messages give a line and a column.
    source = Source("data", "the text", Path())
    if limits.text_units and (
        len(text) > limits.text_units or json_lines.utf16_length(text) > limits.text_units
    ):
        raise _too_much_text(source, limits.text_units)
    data = text.removeprefix("\ufeff").encode(errors="surrogatepass")

    def read(batch_tokens: int) -> Iterator[Rows]:
        return json_lines.read_lines(io.BufferedReader(io.BytesIO(data)), source, TRAINING, batch_tokens)

    return Dataset(["jsonl"], [Piece(0, 0, read)])


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike | Source)


def _is_arrow(value: Any) -> bool:
    """Whether the rows are an Arrow table's, with no transform between it and the trainer."""
    if hasattr(value, "save_to_disk") and hasattr(value, "format"):
        return bool(value.format["type"] != "custom")
    return hasattr(value, "to_batches")


def _in_memory(kind: str, layout: Layout, read: Callable[[int], Iterator[objects.Objects]]) -> Dataset:
    return Dataset([kind], [], layout=layout, object_pieces=[objects.ObjectPiece(0, 0, read)])


def _open_table(table: Any, needs: Needs) -> Dataset:
    from json_regress_sft.data import arrow_objects, arrow_rows

    if hasattr(table, "format") and not table.format["output_all_columns"]:
        # A trainer does not see the columns that the format leaves out.
        table = table.select_columns(table.format["columns"])

    def batches() -> Iterable[Any]:
        if hasattr(table, "to_batches"):
            return list(table.to_batches())
        # A shuffled dataset gives each row as a chunk of its own, so the chunks are joined first.
        parts = table.with_format("arrow").iter(1000)
        return (batch for part in parts for batch in part.combine_chunks().to_batches())

    if layout := arrow_objects.layout_of_batches(batches()):
        return _in_memory("arrow", layout, lambda size: arrow_objects.read_batches(batches(), size))
    refuse = functools.partial(Failure, "invalid_input")
    return Dataset(
        ["arrow"], [Piece(0, 0, lambda size: arrow_rows.read_batches(batches(), needs, refuse, size))]
    )


def _open_files(
    shards: Sequence[Source], limits: ResourceLimits, needs: Needs, executor: Executor | None
) -> Dataset:
    formats = [format_of(shard) for shard in shards]
    if limits.text_units:
        texts = [shard for shard, kind in zip(shards, formats, strict=True) if kind in ("document", "jsonl")]
        _check_text_units(texts, limits.text_units)
    files = [Snapshot(shard) for shard in shards]
    if executor is not None and ("parquet" in formats or "arrow" in formats):
        # Forked workers inherit what is imported. But reading a footer starts pyarrow's threads, and
        # after that they could no longer be forked.
        importlib.import_module("pyarrow.parquet" if "parquet" in formats else "pyarrow")
        size = sum(file.size for file in files)
        executor.start(size // ARROW_DISCOUNT if formats == ["arrow"] else size * _TABLE_WORK)
    if (dataset := _open_objects(files, formats)) is not None:
        return dataset
    if "document" in formats:
        if len(shards) > 1:
            cause = "a .json file is a whole document, and cannot be one of several shards"
            raise shards[formats.index("document")].failure("usage_error", cause)
        header, piece = document.from_file(shards[0], needs)
        return Dataset(formats, [piece], header=header)
    pieces: list[Piece] = []
    for index, (file, kind) in enumerate(zip(files, formats, strict=True)):
        pieces += _pieces_of(file, kind, index, needs)
    return Dataset(sorted(set(formats)), pieces, id_prefixes(shards), files=shards)


def _open_objects(files: Sequence[Snapshot], formats: Sequence[str]) -> Dataset | None:
    """The dataset, if its first row has a layout. The same name, `.json`, serves arrays and lines."""
    shards = map(_open_shard, files, formats)
    # An empty shard says nothing, but a dataset of tokens must not be opened a second time in full.
    opened = list(itertools.islice(shards, 1))
    while opened and opened[-1].is_empty and len(opened) < len(files):
        opened.append(next(shards))
    if not opened or opened[-1].layout is None:
        return None
    layout = opened[-1].layout
    opened += shards
    size = max(PIECE_BYTES // _OBJECT_PIECE_SHARE, 1)
    pieces = [piece for index, shard in enumerate(opened) for piece in shard.pieces(index, size)]
    sources, kinds = [file.source for file in files], sorted({shard.format for shard in opened})
    return Dataset(kinds, [], id_prefixes(sources), files=sources, layout=layout, object_pieces=pieces)


def _open_shard(file: Snapshot, kind: str) -> objects.Shard:
    if kind not in ("parquet", "arrow"):
        return objects.open_shard(file)
    from json_regress_sft.data import arrow_objects

    return arrow_objects.open_shard(file, kind)


def _pieces_of(file: Snapshot, kind: str, shard: int, needs: Needs) -> list[Piece]:
    if kind == "jsonl":
        return json_lines.pieces(file, shard, needs, PIECE_BYTES)
    from json_regress_sft.data import arrow_files, parquet_files

    cut = parquet_files.pieces if kind == "parquet" else arrow_files.pieces
    return cut(file, shard, needs, PIECE_BYTES)


def _check_text_units(texts: Sequence[Source], limit: int) -> None:
    left = limit
    for text in texts:
        left -= json_lines.count_utf16_units(text, left)
        if left < 0:
            raise _too_much_text(text, limit)


def _too_much_text(source: Source, limit: int) -> Failure:
    return source.failure("invalid_input", f"the input exceeds the limit of {limit:,} UTF-16 code units")
